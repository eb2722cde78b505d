"""Finds, before anything is queued, that the script which a command names is not among the files that are sent."""

import contextlib
import posixpath
import re
import shlex
from collections.abc import Collection
from pathlib import Path

from offsite.operations.inputs.snapshot import Snapshot
from offsite.shared.errors import UsageError
from offsite.shared.schema import Command
from offsite.shared.tree.entries import parents

from .resolved_job import ResolvedJob

_PREFIX = re.compile(r"\w+=.*|env|exec|time|nohup|srun|uv|poetry|run", re.DOTALL)
_LAUNCHERS = ("torchrun", "deepspeed", "accelerate")
_PLAIN_PATH = re.compile(r"[\w.][\w./+@, -]*")


def check_script(
    resolved: ResolvedJob, snapshot: Snapshot | None, root: Path, subfolder: str, continues: bool
) -> list[str]:
    """Refuses what is plainly a slip, and returns a warning for the rest. An earlier attempt may have left the file."""
    job = resolved.job
    script, is_module = script_of(resolved.command)
    start = job.cwd or subfolder
    if not snapshot or not script or not all(map(_PLAIN_PATH.fullmatch, [script, start or "."])):
        return []
    path, sent = posixpath.normpath(posixpath.join(start, script)), snapshot.entries
    if path.startswith("..") or path == "." or any(each in sent for each in [path, *parents(path)]):
        return []
    inside = (path + "/", path + ".") if is_module else path + "/"
    data = tuple(
        re.split(r"[*?\[]", posixpath.normpath(each))[0] for each in (*job.data, *job.inputs)
    )  # up to any wildcard
    if any(each.startswith(inside) for each in sent) or path.startswith(data):
        return []
    if is_module:
        if posixpath.normpath(posixpath.join(start, script.partition("/")[0], "__init__.py")) not in sent:
            return []  # it may be installed
        script, path = script + ".py", path + ".py"
    fact = f"The command runs {script}, which is not among the files that are sent."
    if is_here := (root / path).is_file():
        hint = f"It is not in {job.ref}." if job.ref else "It is ignored: take it out of .gitignore or .offsiteignore."
    elif near := _nearest(path, sent):
        hint = f"Did you mean {shlex.quote(posixpath.relpath('/' + near, '/' + start))}?"
    else:
        hint = "Check its name."
    preparation = [job.setup, job.prepare, job.mounts, job.container_args, job.environments]
    may_appear = continues or any(preparation) or re.search(r"\b(cd|pushd|cp|ln)\b", " ".join(job.activate))
    if (is_here or near) and not may_appear:
        raise UsageError(fact, "", hint, "no_script")
    return [f"warning: {fact} {hint}"]


def script_of(command: Command) -> tuple[str | None, bool]:
    """The file that the first program is given to run, and whether it is named as a module. None if in doubt."""
    words = _first_words(command) if isinstance(command, str) else list(command)
    while words and _PREFIX.fullmatch(words[0]):
        words.pop(0)
    if not words or words[0].startswith("-"):
        return None, False
    program, *rest = words
    name = posixpath.basename(program)
    if re.fullmatch(r"python[\d.]*", name):
        while rest and re.fullmatch(r"-[bBdEiIOPqsSuv]+|-[WX].*", rest[0]):
            del rest[: 2 if rest[0] in ("-W", "-X") else 1]
        if rest[:1] == ["-m"] and rest[1:]:
            if not rest[1].startswith("torch.distributed."):
                return rest[1].replace(".", "/"), True
            name, rest = "torchrun", rest[2:]
        else:
            return (rest[0] if rest else None), False
    if name in _LAUNCHERS:
        first = next((word for word in rest if re.fullmatch(r"[^-].*\.py|-m|--module|--no.python", word)), "")
        return first if first.endswith(".py") else None, False
    if name in ("bash", "sh", "zsh", "Rscript", "julia"):
        while rest and re.fullmatch(r"-[eluvx]+", rest[0]):
            rest.pop(0)
        return (rest[0] if rest else None), False
    return program if "/" in program and program.endswith((".py", ".sh")) else None, False


def _first_words(script: str) -> list[str]:
    """A later command may run what an earlier one made, and one that is followed by || is allowed to fail."""
    with contextlib.suppress(ValueError):
        if "||" not in script:
            return shlex.split(re.split(r"[;&|<>\n]", script.replace("\\\n", " ").strip())[0], comments=True)
    return []


def _nearest(path: str, sent: Collection[str]) -> str | None:
    """A file beside it with nearly that name, or one of that name in another folder."""
    import difflib

    folder, name = posixpath.split(path)
    stem = posixpath.splitext(name)[0].lower()
    scripts = [each for each in sent if each.endswith((".py", ".sh", ".R", ".jl", name))]
    beside = {Path(each).stem.lower(): each for each in scripts if posixpath.dirname(each) == folder}
    elsewhere = [each for each in scripts if posixpath.basename(each) == name]
    close = [beside[each] for each in difflib.get_close_matches(stem, beside, n=1, cutoff=0.65)]
    return next(iter([*sorted(elsewhere, key=len), *close]), None)

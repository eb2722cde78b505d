"""A first offsite.toml, from what the project's files and ~/.ssh/config show."""

import json
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from offsite.config.backends import backend_of, built_in
from offsite.config.directives import read_script
from offsite.config.documents import Table
from offsite.config.load import Config
from offsite.config.ssh_hosts import expand, known_aliases
from offsite.config.text import read_text
from offsite.shared.commands.scheduler_options import marker_of_script
from offsite.shared.errors import UsageError

MAX_SCRIPTS = 5
_SCRIPT_SUFFIXES = ("", ".sh", ".bash", ".sbatch", ".slurm", ".sl", ".pbs", ".sge", ".job", ".sub", ".batch", ".qsub")
_NOT_FOR_TRAINING = r"(?i)github|gitlab|bitbucket|codeberg|hf\.co|bastion|jump|gateway|[^\w.-]"
_LOGIN_NODE = r"(?i)login|hpc|cluster|slurm|pbs"


def draft_config(config: Config, files: Iterable[str], skipped: Iterable[str]) -> str:
    """`files` are those that would be sent and `skipped` those that would not, from the project's root.

    A guess that could make the first run fail is written as a comment.
    """
    root = config.project.root
    paths = sorted(map(PurePosixPath, files), key=lambda path: (len(path.parts), path))
    scripts = _batch_scripts(root, paths)
    taken = {host for target in config.targets.values() for host in target.hosts}
    hosts = [host for host in known_aliases() if host not in taken and not re.search(_NOT_FOR_TRAINING, host)]
    logins = [host for host in hosts if re.search(_LOGIN_NODE, host)]

    tables = ["# `offsite run JOB` runs a job; add --on TARGET to choose where. `offsite help keys` lists every key."]
    command = _training_command(paths)
    if command or not scripts:
        lines = [_line("command", command or "python3 train.py") + ("" if command else "  # put your command here")]
        tables.append(_table("jobs.train", [*lines, *_suggestions(root, paths, skipped)]))
    clusters = [target.name for target in config.targets.values() if "scheduler" in backend_of(target.kind).supports]
    cluster = clusters[0] if clusters else _unused("hpc", {*config.targets})
    names = {"train"} if command else set()
    for path in scripts:  # a script's own directives are read at each launch, so its job repeats none
        name = _unused(re.sub(r"[^A-Za-z0-9_-]", "-", path.stem).strip("-") or "batch", names)
        names.add(name)
        tables.append(_table(f"jobs.{name}", [_line("command", [f"./{path}"]), _line("on", cluster)]))
    if scripts and not clusters:
        path, keys = next(iter(scripts.items()))
        marker = marker_of_script(read_text(root / path, errors="replace"))
        kind = next(backend.kind for backend in built_in().values() if backend.directive == marker)
        host = _line("host", logins[0]) if logins else '# host = "LOGIN_NODE"  # unless you work on the login node'
        defaults = [f"# Defaults for jobs here, from {path}:", *(_line(*each) for each in keys.items())] if keys else []
        tables.append(_table(f"targets.{cluster}", [_line("kind", kind), host, *defaults]))
    servers = [host for host in hosts if host not in logins]
    if servers and "lab" not in config.targets and "lab" not in known_aliases():
        tables.append(_table("targets.lab", [_line("kind", "ssh"), _line("hosts", _pool(servers))]))
    return "\n\n".join(tables) + "\n"


def _unused(name: str, taken: set[str]) -> str:
    return _unused(name + "-batch", taken) if name in taken else name


def _table(name: str, lines: list[str]) -> str:
    return "\n".join([f"[{name}]", *lines])


def _line(key: str, value: object) -> str:
    return f"{key} = {json.dumps(value, ensure_ascii=False)}"


def _batch_scripts(root: Path, paths: list[PurePosixPath]) -> dict[PurePosixPath, Table]:
    candidates = [path for path in paths if path.suffix in _SCRIPT_SUFFIXES and str(path).isprintable()][:500]
    scripts = {}
    for path in candidates:
        with suppress(UsageError):  # a template, perhaps; `offsite run` explains if it is ever used
            if (keys := read_script(root / path)) is not None:
                scripts[path] = keys
    return dict(list(scripts.items())[:MAX_SCRIPTS])


def _training_command(paths: list[PurePosixPath]) -> str | None:
    for pattern in (r"train\.py", r"(\w+_)?(pre)?train\w*\.py|finetune\w*\.py", r"main\.py|run\.py"):
        for path in paths:
            if re.fullmatch(pattern, path.name) and not re.search(r"(^|/)tests?[/_]", str(path)):
                if path.parent.name and path.with_name("__init__.py") in paths:
                    return shlex.join(["python3", "-m", ".".join(path.with_suffix("").parts)])
                return shlex.join(["python3", str(path)])
    return None


def _suggestions(root: Path, paths: list[PurePosixPath], skipped: Iterable[str]) -> list[str]:
    names = {path.name for path in paths if len(path.parts) == 1}
    keys: Table = {"gpus": 1, "time": "12h"}
    for file in sorted(names & {"environment.yml", "environment.yaml"}):
        if conda := re.search(r"(?m)^name:\s*[\"']?([\w.-]+)", read_text(root / file, errors="replace")):
            keys["conda"] = conda[1]
    if "Dockerfile" in names:
        keys["dockerfile"] = "Dockerfile"
    if data := sorted({match[0] for path in skipped if (match := re.match(r"(?i)data(sets?)?(?=/)", path))}):
        keys["data"] = data
    return [f"# {_line(key, value)}" for key, value in keys.items()]


def _pool(servers: list[str]) -> list[str]:
    """The largest family of numbered names as a pattern, so that a new server joins by itself; else every name."""
    families: dict[str, list[str]] = {}
    for server in servers:
        families.setdefault(re.split(r"\d", server)[0], []).append(server)
    family = max(families.values(), key=len)
    pattern = re.split(r"\d", family[0])[0] + "*"
    if len(family) == 1:
        return servers
    return [pattern] if pattern != "*" and expand([pattern], known_aliases()) == family else family

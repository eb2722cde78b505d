"""Why a run failed: the cause, the lines that prove it, and the cure.

A command in a cure may be pasted, so it is quoted, and undoes nothing of the job.
"""

import hashlib
import json
import posixpath
import re
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from offsite.shared.calls import is_call
from offsite.shared.logs.failure_patterns import KNOWN_FAILURES, NAME_THE_ENVIRONMENT
from offsite.shared.logs.failures import Cause, cause_in_log, clipped, first_match, is_disk_to_blame
from offsite.shared.records.endings import CARRY_ON, ending_of
from offsite.shared.replies import AttemptFacts
from offsite.shared.schema import RunStatus, Spec

PULLED = "offsite-results"
LAST_ATTEMPT = f"That was its last attempt. {CARRY_ON}; add more --attempts or a longer --time."
_PACKAGES = {
    "yaml": "pyyaml",
    "cv2": "opencv(-contrib)?(-python)?(-headless)?",
    "sklearn": "scikit-learn",
    "skimage": "scikit-image",
    "pil": "pillow",
    "hydra": "hydra-core",
    "bs4": "beautifulsoup4",
    "torch": "(py)?torch",
    "dotenv": "python-dotenv",
    "absl": "absl-py",
    "faiss": "faiss(-cpu|-gpu)?",
}
_SCHEDULER_COMMANDS = ("srun", "sbatch", "salloc", "scontrol", "squeue", "sinfo", "qsub", "qstat", "pbsdsh", "aprun")
# Files in `data` are shared and are never results, so a folder that jobs write to must not become data.
_WRITTEN_TO = re.compile(r"(?i)(^|[/_-])(out(put)?|result|run|log|checkpoint|ckpt|exp(eriment)?|save|wandb|mlrun)s?$")
_SECRET = re.compile(r"(?i)secret|credential|netrc|\.pem$|\.key$")
MOST_NAMED = 8


class Details(NamedTuple):
    facts: AttemptFacts
    lines: list[str]  # the end of the log
    dependency_files: Mapping[str, bytes] = {}  # for a run that has gone wrong


class Diagnosis(Struct):
    code: str | None
    summary: str
    evidence: list[str]
    cure: str


def diagnose(status: RunStatus, details: Details | None) -> Diagnosis:
    """For a run that ended badly. Without details, from its status alone."""
    summary, *said = (status["message"] or f"The run is {status['state']}.").splitlines()
    reason, name = status["reason"], status["name"]
    if reason == "exited":
        return _from_log(status, details, re.split(r"(?<=\.) ", summary)[0])
    cure, end = ending_of(reason).cure, details.facts["end"] if details else None
    # Where the hint is not stored apart, it is the last line of an error's message.
    hint = end["hint"] if end and "hint" in end else "" if cure else "".join(said[-1:])
    evidence = [line for line in said if line not in hint.splitlines()]
    if cure and details and reason not in ("job_failed", "stalled"):
        evidence += clipped(details.lines[-2:])
    if reason == "time_limit" and details and details.facts["spec"]["job"]["checkpoint"]:
        cure = LAST_ATTEMPT
    if cure and status.get("is_hold"):
        cure = "`offsite resume {name} -d` queues the hold again."
    own = Diagnosis(reason, summary, evidence, hint or cure.format(name=name))
    if reason != "command_not_found":
        return own
    cause = first_match(KNOWN_FAILURES, [summary, *said])
    return _refined(_for_run(cause, name) if cause else own, details)


def match_hints(hints: dict[str, str], status: RunStatus, details: Details) -> list[Diagnosis]:
    lines = [*details.facts["notes"].splitlines(), *details.lines, *(status["message"] or "").splitlines()]
    return [
        Diagnosis("hint", f"The project knows this failure: {pattern}", clipped(matches[-1:]), cure)
        for pattern, cure in hints.items()
        if (matches := list(filter(re.compile(pattern).search, lines)))
    ]


def _for_run(cause: Cause, name: str) -> Diagnosis:
    return Diagnosis(cause.code, cause.summary, cause.evidence, cause.cure.format(name=name))


def _from_log(status: RunStatus, details: Details | None, exited: str) -> Diagnosis:
    # If the log is out of reach, the message still quotes it.
    quoted = re.findall(r"(?:Its last words|The log says): (.*)", status["message"] or "")
    cause = cause_in_log(details.lines if details and details.lines else quoted, status["exit_code"])
    evidence = [exited, *cause.evidence] if cause.summary and not cause.proof else cause.evidence
    free = details.facts["free_bytes"] if details else None
    if is_disk_to_blame(cause, free):
        full = next(known for known in KNOWN_FAILURES if known.code == "disk_full")
        return Diagnosis(full.code, full.summary, [*evidence, f"{free} bytes are free in its folder"], full.cure)
    cause = cause._replace(summary=cause.summary or exited, evidence=evidence)
    return _refined(_for_run(cause, status["name"]), details)


def _refined(cause: Diagnosis, details: Details | None) -> Diagnosis:
    """Adds what is known of the host, of the snapshot and of the project today."""
    if not details:
        return cause
    spec, python3 = details.facts["spec"], details.facts["python3"]
    if missing := re.fullmatch(r"There is no command (\S+) on the host\.", cause.summary):
        if missing[1] == "python" and python3 and not (details.facts["environment"] or {}).get("image"):
            cure = f"Write python3 in the command ({python3} is there), or name an environment with `venv` or `conda`."
            return Diagnosis(cause.code, "The host has python3, but no command called python.", cause.evidence, cure)
        cause.cure = _for_missing_command(missing[1]) or cause.cure
        return cause
    # A traceback's own lines and a job's last words name files that are not missing.
    complaints = cause.evidence if cause.code in ("missing_file", "missing_module") else []
    if cause.code in ("exception", "exited"):
        complaints = [line for line in cause.evidence[-1:] if re.search(r"(?i)not found|not exist|missing|open", line)]
    if unsent := _for_unsent_file(complaints, spec, as_modules=cause.code == "missing_module"):
        cause.code, (cause.summary, cause.cure) = "skipped_file", unsent
    elif cause.code == "exception":  # so that an editor here can open the file
        cause.evidence = [line.replace(f'File "{spec["work"]}/', 'File "') for line in cause.evidence]
        if is_call(spec["command"]):  # --sync would not replace a script's function
            cause.cure = "Fix it, then submit the call again."
    elif cause.code == "missing_module":
        module = cause.summary.split()[-1].rstrip(".")
        cause.cure = _for_missing_module(module, spec, details.dependency_files) or cause.cure
    return cause


def _for_missing_command(program: str) -> str | None:
    if program in _SCHEDULER_COMMANDS:
        return (
            f"{program} belongs to a cluster's scheduler, which is not there. Choose a cluster with --on, or take "
            f"{program} and its options out of the line. offsite has already allocated the GPUs."
        )
    if re.fullmatch(r"[\w.-]+\.(py|sh)", program):
        interpreter = "python" if program.endswith(".py") else "bash"
        return f"If it is a script in your project, write `{interpreter} {program}`."
    if program in ("module", "ml"):
        return "That shell has no environment modules. On a cluster, name them with the `modules` key."
    if program in ("conda", "mamba", "micromamba"):
        return "Name the environment with the `conda` key, and offsite activates it before the command."
    if program in ("git", "sudo", "mpirun", "mpiexec", "nvcc", "nvidia-smi", "gcc", "g++", "make", "wget", "curl"):
        return "It is not a Python package. Load it with `modules`, use an `image` that has it, or choose another host."
    return None


def _for_missing_module(module: str, spec: Spec, files: Mapping[str, bytes]) -> str | None:
    """`files` are the project's lists of dependencies as they are today."""
    sync = f"`offsite resume {spec['name']} --sync`"
    package, dot, _ = module.partition(".")
    if dot:
        return f"Python found {package}, but not that part of it. Check the spelling and its version, then run {sync}."
    name = re.sub(r"[-_]", "[-_.]", _PACKAGES.get(package.lower(), package))
    line = re.compile(rf"""(?im)^[^#\n]*?(?<![\w./-]){name}(?![\w./-])""")
    listing = [path for path, text in files.items() if line.search(text.decode(errors="replace").replace("\0", ""))]
    if not listing:
        return None
    built_from, sent = spec["job"]["requirements"], spec["dependency_files"]
    path = next((path for path in listing if path == built_from), listing[0])
    if path in sent and sent[path] != hashlib.sha256(files[path]).hexdigest():
        return f"{path} lists it today, but has changed since the launch. {sync} sends it, and builds from it."
    if not built_from:
        return (
            f"{path} lists it, but the job's environment was not built from that file. Add -o "
            f"{shlex.quote('requirements=' + path)} to {sync}, or install it in the environment that the job names."
        )
    return (
        f"{path} lists it, but it was not installed where the job looks. The environment was built from {built_from}. "
        "If it is in an extra, name that with `extras`. Check also that no marker leaves it out, and that the command "
        f"starts plain `python`, and not another by its path. Then run {sync}."
    )


def _for_unsent_file(lines: list[str], spec: Spec, as_modules: bool) -> tuple[str, str] | None:
    """The summary and the cure, if the lines name something that was left out of the snapshot."""
    text = "\n".join(lines)
    words = [*re.findall(r"'([^'\n]+)'", text), *re.findall(r'"([^"\n]+)"', text), *re.findall(r"[^\s'\":,()]+", text)]
    if as_modules:
        words = [name.replace(".", "/") + end for name in re.findall(r"named '?([\w.]+)", text) for end in ("", ".py")]
    paths = [posixpath.normpath(posixpath.join(spec["cwd"], word.rstrip("."))) for word in words]
    for path in paths:
        for skipped in (each.rstrip("/") for each in [*spec["skipped"], PULLED]):
            if (path + "/").startswith(posixpath.join(spec["work"], skipped, "")):
                return _for_ignored(skipped, posixpath.relpath(path, spec["work"]), spec)
    return None


def _for_ignored(ignored: str, wanted: str, spec: Spec) -> tuple[str, str]:
    """Both paths count from the project's top. `wanted` is the same as `ignored`, or lies inside it."""
    summary, name = f"{ignored} was not sent, because it is ignored.", posixpath.basename(ignored)
    if name == PULLED:
        summary = f"{wanted} was not sent: results that have been pulled are not code."
    if re.fullmatch(r"\.env(\..*)?|.*\.env", name):
        return summary, f"Pass --env-file {shlex.quote(ignored)}, which hands its variables to the job as secrets."
    if _SECRET.search(name) and not name.endswith(".py"):
        return summary, "Do not send a secret as data, which stays on the host. Pass it with --secret or --env-file."
    if name.endswith("venv"):
        return summary, "An environment cannot be copied. For each package that the job needs, " + NAME_THE_ENVIRONMENT
    job = spec["job"]
    written = [spec["output"], posixpath.join(spec["cwd"], job["checkpoint"] or "")]
    is_written = any((each + "/").startswith(posixpath.join(spec["work"], ignored, "")) for each in written)
    path = wanted if is_written or _WRITTEN_TO.search(ignored) else ignored
    if path == ignored and (is_written or name == PULLED):
        return summary, "Name each file or subfolder of it that the job reads with the `data` key, and not all of it."
    beside = [] if is_written else _ignored_beside(path, spec["skipped"])
    if beside:
        summary += f" Nor {'were' if beside[1:] else 'was'} {', '.join(map(posixpath.basename, beside))} beside it."
    paths = [*job["data"], path, *beside]  # the key's new value replaces the old
    data = json.dumps(paths, ensure_ascii=False)
    option = shlex.quote(f"data={data if paths[1:] or path[0] in '[{' else path}")
    again = f"`offsite resume {spec['name']} --sync -o {option}`"
    return summary, f"Set data = {data} for the job in offsite.toml, or run {again}. Data is sent once, and shared."


def _ignored_beside(path: str, skipped: list[str]) -> list[str]:
    """The rest of a data set. A trainer may do without such a file in silence, and train something else."""
    folder = posixpath.dirname(path)
    if path not in skipped or not re.search(r"(?i)data", folder) or _WRITTEN_TO.search(folder):
        return []
    files = [each for each in skipped if posixpath.dirname(each) == folder and each != path and each[-1] != "/"]
    files = [each for each in files if not _SECRET.search(each) and not re.search(r"/\.[^/]*$|\.(env|pyc|log)$", each)]
    return files if len(files) <= MOST_NAMED else []

"""The user's own batch script as a command: how it starts, its array as a sweep, and what of it cannot apply."""

import os
import posixpath
import re
import shlex
from collections.abc import Iterator

import msgspec

from offsite.config import directives
from offsite.config.backends import Backend
from offsite.config.keys import Job
from offsite.config.project import Project
from offsite.config.text import read_text
from offsite.shared.commands.grid_options import GPU_RESOURCES, MEMORY_RESOURCES, requested
from offsite.shared.commands.scheduler_options import directives_in, last_value, marker_of_script, unset_in_script
from offsite.shared.errors import UsageError
from offsite.shared.schema import BatchScript, Command

INDEX = "array_index"
_INDEX_VARIABLES = {
    "#SBATCH": ["SLURM_ARRAY_TASK_ID"],
    "#PBS": ["PBS_ARRAYID", "PBS_ARRAY_INDEX"],
    "#$": ["SGE_TASK_ID"],
}
# sbatch's -J names the job, and qsub's -a is a time of day.
_ARRAY_OPTION = re.compile(r"(?:^| )(?:--arr?a?y?[= ]|-a ?(?=\d+[-,%]|\d{1,3}\b)|-J ?(?=\d+-\d))(\S+)")
# Those that become job keys or variables, and so apply on any target.
_PORTABLE = {
    "#SBATCH": re.compile(
        r"-[AacDGJNnpqt]|--(account|array|chdir|workdir|cpus-per-\w+|export|gpus(-per-(node|task))?|gres|job-name"
        r"|mem(-per-\w+)?|nodes|ntasks(-per-node)?|partition|qos|time)"
    ),
    "#PBS": re.compile(r"-[AdJlNqtv]"),
    "#$": re.compile(r"-([NPqStv]|cwd|l|pe|tc|wd)"),
}


def read_batch_script(project: Project, word: str, name: str) -> BatchScript | None:
    """`name` is the script's path in the work folder."""
    path = project.find(word)
    keys = directives.read_script(path)
    if keys is None:
        return None
    text = read_text(path, errors="replace")
    marker = marker_of_script(text)
    options = directives_in(text, marker)
    interpreter = text.partition("\n")[0][2:].split() if text.startswith("#!") else []
    shell = last_value(options, "-S") if marker == "#$" else None  # which Grid Engine prefers to the first line
    if shell and posixpath.basename(shell) not in map(posixpath.basename, interpreter):
        interpreter = [shell]
    variables, unfilled = directives.variables_of(options)
    notices = [f"{word} takes {each} from the submitting shell. Pass it with --env or --secret." for each in unfilled]
    if folder := directives.folder_of(options, marker):
        here = project.find(folder)
        if here.is_dir() and here.resolve().is_relative_to(project.root):
            keys["cwd"] = here.resolve().relative_to(project.root).as_posix()
        else:
            notices.append(f"{word} asks to start in {folder}, which is not in the project. It starts in the copy.")
    return {
        "given": word,
        "path": name,
        "text": text,
        "keys": {**keys, "env": variables} if variables else keys,
        "start": [*(interpreter or ["bash"]), posixpath.relpath(name, project.subfolder or ".")],
        "array": directives.array_of(options, marker),
        "notices": notices,
    }


def script_command(command: Command, script: BatchScript, job: Job) -> Command:
    """With the words that run the script in place of its name. Its path is from the folder where the job starts."""
    start = script["start"]
    if job.cwd and not job.cwd.startswith(("/", "~", "$")):
        start = [*start[:-1], posixpath.relpath(script["path"], job.cwd)]
    if isinstance(command, str):
        return " ".join([shlex.join(start), *command.split(None, 1)[1:]])
    return [*start, *command[1:]]


def array_as_sweep(job: Job, script: BatchScript | None) -> tuple[Job, list[str]]:
    """One trial for each index. Returns notices too."""
    asked = _ARRAY_OPTION.findall(" ".join(job.scheduler_args))
    written = asked[-1] if asked else script and script.get("array")
    if not written:
        return job, []
    if own := next((name for names in _INDEX_VARIABLES.values() for name in names if name in job.env), None):
        return job, [f"The array {written} is left out, because you set {own} yourself."]
    array = directives.read_array(written)
    grid = {INDEX: list(map(str, array.indices)), **job.grid}
    markers = [marker_of_script(script["text"])] if script else list(_INDEX_VARIABLES)
    env = {name: "{{" + INDEX + "}}" for marker in markers for name in _INDEX_VARIABLES[marker]}
    first, last = str(array.indices[0]), str(array.indices[-1])
    if "#SBATCH" in markers:
        sizes = {"COUNT": str(len(array.indices)), "MIN": first, "MAX": last, "STEP": str(array.step)}
        env |= {f"SLURM_ARRAY_TASK_{name}": value for name, value in sizes.items()}
    if markers == ["#$"]:
        env |= {"SGE_TASK_FIRST": first, "SGE_TASK_LAST": last, "SGE_TASK_STEPSIZE": str(array.step)}
    job = msgspec.structs.replace(job, grid=grid, env=env | job.env, parallel=job.parallel or array.at_once)
    name = next((name for name in env if script and name in script["text"]), next(iter(env)))
    return job, [f"The array {written} runs as a sweep. Each trial has its index in {name}."]


def is_only_an_array(scheduler_args: list[str]) -> bool:
    return not _ARRAY_OPTION.sub("", " ".join(scheduler_args)).strip()


def unapplied_directives(script: BatchScript, job: Job, backend: Backend, target: str) -> Iterator[str]:
    """On a target that has another scheduler than the script was written for, or none."""
    marker = marker_of_script(script["text"])
    if backend.directive and directives_in(script["text"], backend.directive):
        return
    options = directives_in(script["text"], marker)
    left = [option.text for option in options if not _PORTABLE[marker].fullmatch(option.name)]
    if marker == "#$":
        for name, value in requested(options).items():
            is_count = name in GPU_RESOURCES and re.fullmatch(r"(?i)[\d.]*|true|false", value)
            if not is_count and name not in ("h_rt", "s_rt", *MEMORY_RESOURCES):
                left.append(f"-l {name}={value}".rstrip("="))
    if left:
        yield f"These {marker} options have no effect on {target}: {', '.join(left)}"
    # A single run says this itself, but a trial's notes are seen only in its log.
    unset = unset_in_script({"script_text": script["text"]}, job.env) if job.is_sweep else []  # type: ignore[typeddict-item]
    if folders := [name for name in unset if re.search("TMPDIR|SCRATCH|JOBFS", name)]:
        yield f"warning: The script reads {', '.join(folders)}, which {target} may not set. Name a folder with --env."


def check_several_nodes(script: BatchScript, job: Job, excerpts: dict[str, str], target: str) -> str:
    """Without its scheduler, a script cannot reach its other nodes. Returns the notice for one that does not try."""
    body = re.sub(r"(?m)^[ \t]*#.*", "", script["text"])
    if used := re.search(
        r"\b(srun|scontrol|pbsdsh|PBS_NODEFILE|qrsh|PE_HOSTFILE)\b", "\n".join([*excerpts.values(), body])
    ):
        fact = f"{script['given']} reaches its {job.nodes} nodes through {used[1]}, which {target} does not have."
        raise UsageError(fact, "", "Run it on a cluster of its own kind, or pass --nodes 1.", "unsupported")
    return f"{os.path.basename(script['path'])} starts once on each of the {job.nodes} nodes, not only on the first."

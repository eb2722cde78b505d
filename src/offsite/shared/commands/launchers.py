"""A command's launcher, such as torchrun: reading its options, fitting them to the run, and putting one in front.

A command is handled as one text, in which NUL stands between the words of a list.
"""

import os
import re
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

from offsite.shared.nvidia import MASK
from offsite.shared.schema import Command

from .placeholders import open_quote

Edit = Tuple[int, int, str]  # what takes the place of text[start:end]

_GAP = r"(?:[ \t\0]|\\\n)+"
_WORD = r"""(?:"[^"\0]*"|'[^'\0]*'|\$\([^)\0]*\)|[^\s\0;&|"'()])+"""
_ASSIGNMENT = r"\b\w+=" + _WORD + r"(?=[ \t])"
_SHELL = r"\b(?:ba|z|da)?sh(?: +-\w+)*? +-[a-z]*c"
_PROGRAMS = re.compile(
    r"(?<![\w.=-])(?:(?P<torchrun>torchrun|torch\.distributed\.(?:run|launch))"
    r"|(?P<accelerate>accelerate(?:" + _GAP + r"|-|\.commands\.)launch)"
    r"|(?P<deepspeed>deepspeed(?:\.launcher\.runner)?)"
    r"|(?P<mpirun>mpirun|mpiexec|horovodrun)"
    r"|(?P<srun>srun)|(?P<sbatch>sbatch|qsub))(?=[\s\0]|\\\n)"
)
_OPTION = _GAP + r"--?(\w[\w-]*)(?:(?:=|" + _GAP + r"(?!-|[^\s\0]*\.py\b))(" + _WORD + "))?"
# Other programs, such as `tune run`, pass this on to torchrun.
_PER_NODE = re.compile(_GAP + r"--nproc[-_]per[-_]node\b")
_BEFORE_PROGRAM = ("m", "module", "no_python")
# Programs and words of the shell that are followed by a command.
_WRAPPERS = (
    r"env|export|exec|time|timeout|nohup|nice|stdbuf|numactl|taskset|srun|if|then|else|do|[{!]"
    r"|uv|poetry|pdm|pixi|conda|mamba|micromamba|apptainer|singularity"
)
_ASSIGNED_MASK = re.compile(r"\b" + MASK + "=(" + _WORD + ")")
COUNT_OPTIONS = {
    "torchrun": ("nproc_per_node", "nproc"),
    "accelerate": ("num_processes",),
    "deepspeed": ("num_gpus", "num_accelerators"),
    "mpirun": ("np", "n"),
}
DEVICE_OPTIONS = {"accelerate": ("gpu_ids",), "deepspeed": ("include", "i", "exclude", "e")}
_PORT_OPTIONS = {"accelerate": "main_process_port", "deepspeed": "master_port"}
# With one of these, the user has arranged how the nodes meet.
ACROSS_NODES = ("machine_rank", "main_process_ip", "hostfile", "H", "node_rank")
_TORCHRUN = ["-m", "torch.distributed.run"]


class Setting(NamedTuple):
    """An option or an assignment, and where it is in the text."""

    written: str
    value: str
    start: int
    value_start: int
    end: int


class Launcher(NamedTuple):
    name: str
    end: int  # of the program's name
    options: Dict[str, Setting]

    def option(self, names: Sequence[str]) -> Optional[Setting]:
        return next((self.options[name] for name in names if name in self.options), None)

    @property
    def processes(self) -> Optional[Setting]:
        return self.option(COUNT_OPTIONS.get(self.name, ()))

    @property
    def devices(self) -> Optional[Setting]:
        setting = self.option(DEVICE_OPTIONS.get(self.name, ()))
        return setting if setting and setting.value != "all" and MASK not in setting.value else None


def as_text(command: Command) -> str:
    return command if isinstance(command, str) else "\0".join(command)


def edited(command: Command, edits: Sequence[Edit]) -> Command:
    text = as_text(command)
    for start, end, replacement in sorted(edits, reverse=True):
        text = text[:start] + replacement + text[end:]
    return text if isinstance(command, str) else text.split("\0")


def launchers_in(text: str) -> List[Launcher]:
    found = []
    for program in _PROGRAMS.finditer(text):
        if program.lastgroup != "torchrun" and not _is_run(text, program.start()):
            continue  # as in `train.py --strategy deepspeed`
        options = {}
        option = re.compile(_OPTION).match(text, program.end())
        while option:
            name = option.group(1).replace("-", "_")
            if name in _BEFORE_PROGRAM and option.group(2):
                break
            options[name] = _setting(option, 2)
            option = re.compile(_OPTION).match(text, option.end())
        found.append(Launcher(str(program.lastgroup), program.end(), options))
    known = {setting.start for launcher in found for setting in launcher.options.values()}
    for start in {match.start() for match in _PER_NODE.finditer(text)} - known:
        option = re.compile(_OPTION).match(text, start)
        if option and option.group(2):
            found.append(Launcher("torchrun", start, {"nproc_per_node": _setting(option, 2)}))
    return found


def masks_in(text: str) -> List[Setting]:
    """Those that name cards. One that hides all, or that is made from the given mask, takes nobody's."""
    masks = (_setting(match, 1) for match in _ASSIGNED_MASK.finditer(text))
    return [mask for mask in masks if mask.value not in ("", "-1") and MASK not in mask.value]


def device_choices(text: str) -> List[Setting]:
    """Every place where the text picks cards by their number on the host."""
    return [*masks_in(text), *filter(None, (launcher.devices for launcher in launchers_in(text)))]


def card_count(choices: Sequence[Setting]) -> Optional[int]:
    """How many cards they name, if all name the same ones by plain numbers."""
    values = {re.sub(r"^localhost:", "", choice.value) for choice in choices}
    if len(values) != 1 or any(re.match(r"--exclude|-e\b", choice.written) for choice in choices):
        return None
    (value,) = values
    return len(set(value.split(","))) if re.fullmatch(r"\d+(,\d+)*", value) else None


def can_ignore_choices(text: str) -> bool:
    """Whether the command can be given the allocated GPUs in place of its own choice, and mean the same."""
    is_assigned = all(_is_run(text, mask.start) for mask in masks_in(text))
    return is_assigned and card_count(device_choices(text)) is not None


def fitted(command: Command, gpu_count: Optional[int], port: Optional[int]) -> Command:
    """Keeps the command to the allocated GPUs, if there is an allocation, and its processes to the run's own port."""
    text = as_text(command)
    edits: List[Edit] = []
    ignores = gpu_count is not None and can_ignore_choices(text)
    if ignores:
        # Another name is valid wherever the assignment stands: after `env`, after `export`, or alone.
        edits += [(mask.start, mask.start, "IGNORED_") for mask in masks_in(text)]
    for launcher in launchers_in(text):
        if launcher.name not in _PORT_OPTIONS or launcher.option(ACROSS_NODES):
            continue
        dropped = [launcher.devices] if ignores else []
        # DeepSpeed discards the mask when it is given a count, and cannot read a mask of UUIDs.
        if launcher.name == "deepspeed" and gpu_count and "GPU-" not in os.environ.get(MASK, ""):
            dropped += [launcher.processes, launcher.option(["num_nodes"])]
        edits += [(setting.start, setting.end, "") for setting in dropped if setting]
        if port and _PORT_OPTIONS[launcher.name] not in launcher.options:
            gap = "\0" if text[launcher.end] == "\0" else " "
            edits.append((launcher.end, launcher.end, f"{gap}--{_PORT_OPTIONS[launcher.name]}={port}"))
    return edited(command, edits)


def _setting(match: "re.Match[str]", group: int) -> Setting:
    written = re.sub(_GAP, " ", match.group()).strip()
    return Setting(written, (match.group(group) or "").strip("\"'"), match.start(), match.start(group), match.end())


def _is_run(text: str, position: int) -> bool:
    """Whether the word there is a program or an assignment, and not an argument to one."""
    *words, before = text[:position].split("\0")
    if "\0" not in text or re.search(_SHELL + "$", " ".join(words[-4:])):
        if open_quote(before):
            inner = re.split(_SHELL + " +[\"']", before)
            if len(inner) == 1 or open_quote(inner[-1]):
                return False
            before = inner[-1]
        *words, before = re.split(r"\s", re.split(r"(?<!\\)\n|\(\)|[;&|(]", re.sub(_ASSIGNMENT, "", before))[-1])
    if re.search(r"[\s,=]", before):  # what is left is the folder of a program
        return False
    words = [word for word in words if not re.match(r"\w+=|\\?$", word)]
    if not words or words[-1] == "-m":
        return True
    is_inside = any(re.search(r"python[\d.]*$|\.(py|sh)$", word) for word in words)
    return not is_inside and bool(re.fullmatch(_WRAPPERS, os.path.basename(words[0])))


def words_under_torchrun(words: List[str]) -> List[str]:
    launcher, replaced = _torchrun_for(words)
    return [*launcher, *words[replaced:]]


def shell_under_torchrun(script: str) -> str:
    """Wraps the first Python or .py program, so that `cd x && A=1 python train.py` works. Else the first word."""
    if re.search(r"\btorchrun\b|torch\.distributed\.run", script):
        return script
    start = r"(?:^|[;&|\n])\s*(?:\w+=\S*\s+)*(?:exec\s+)?"
    python = r"(?:\S*python[\d.]*|\S+\.py)(?!\S)"
    program = re.search(f"{start}({python}.*)", script) or re.search(start + r"(\S.*)", script)
    assert program
    launcher, replaced = _torchrun_for(program.group(1).split())
    kept = program.group(1).split(None, replaced)[replaced:]
    return script[: program.start(1)] + " ".join(launcher + kept) + script[program.end(1) :]


def _torchrun_for(words: List[str]) -> Tuple[List[str], int]:
    """The words that start torchrun, and how many of the command's first words they replace."""
    program = os.path.basename(words[0])
    if program == "torchrun" or _TORCHRUN[1] in words:
        return [], 0
    if not program.startswith("python"):
        return ["python", *_TORCHRUN, *([] if program.endswith(".py") else ["--no-python"])], 0
    end = 1
    while end < len(words) and re.match(r"-[^mc-]", words[end]):
        end += 2 if re.fullmatch(r"-[a-zA-Z]*[WX]", words[end]) else 1
    if set(words[1:end]) <= {"-u"} and words[end : end + 1] != ["-c"]:
        return [*words[:end], *_TORCHRUN], end
    # torchrun starts its workers as `python -u SCRIPT`, which would lose the other options.
    return [*words[:end], *_TORCHRUN, "--no-python"], 0

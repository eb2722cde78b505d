"""Keeps the GPUs that are asked for and the command's own counts and choices in agreement."""

import re
from collections.abc import Iterator
from typing import Literal

from offsite.config.keys import Job
from offsite.shared.commands import launchers
from offsite.shared.commands.launchers import Launcher
from offsite.shared.nvidia import MASK
from offsite.shared.schema import Command, Gpus
from offsite.shared.shares import amount_of

# DeepSpeed's count is not corrected but dropped, on the host.
CORRECTED = ("torchrun", "accelerate")


def reconcile(
    command: Command, job: Job, excerpts: dict[str, str], is_local: bool
) -> tuple[Command, Gpus | None, list[str]]:
    """An explicit --gpus corrects the command. Otherwise the command says how many it needs. Returns notices too."""
    text = launchers.as_text(command)
    counting = [each for each in launchers.launchers_in(text) if each.name != "mpirun" and "cpu" not in each.options]
    written = next(filter(None, (_per_node(each, job.nodes, excerpts) for each in counting)), None)
    if job.gpus is None:
        chosen = None if is_local else launchers.card_count(launchers.device_choices(text))
        every: Literal["all", 0] = "all" if written and not is_local else 0
        if count := int(written) if written and written.isdigit() else chosen or every:
            return command, {"count": count, "type": None, "implied": True}, []
        wanted = job.gpu_ids or job.gpu_memory
        return command, {"count": len(job.gpu_ids) or 1, "type": None} if wanted else None, []
    asked: Gpus = {"count": job.gpus.count, "type": job.gpus.type}
    if job.gpus.fraction:
        asked["fraction"] = job.gpus.fraction
    edits, notices = [], []
    for launcher in counting if job.gpus.count else ():
        setting = launcher.processes
        is_per_node = launcher.name != "accelerate" or job.nodes == 1
        if setting and is_per_node and _per_node(launcher, job.nodes, {}) not in (None, str(job.gpus.count)):
            edits += [(setting.value_start, setting.end, "{{gpus}}")] if launcher.name in CORRECTED else []
            notices.append(f"The command's {setting.written} is changed to match --gpus {amount_of(asked)}.")
    return launchers.edited(command, edits), asked, notices


def conflicts(command: Command, excerpts: dict[str, str], gpus: Gpus | None, copies: int) -> Iterator[str]:
    """Notices, once it is known which `gpus` the run gets, and on how many nodes its command starts."""
    own = launchers.as_text(command)
    for where, text in {"The command": own, **excerpts}.items():
        used = launchers.launchers_in(text)
        if gpus is not None:
            yield from _device_conflicts(where, text, used, is_command=text is own)
        for launcher in used:
            written = _per_node(launcher, copies, excerpts)
            is_fitted = text is own and launcher.processes and launcher.name != "mpirun" and copies == 1
            count = gpus["count"] if gpus else 0
            if count and not is_fitted and written and written.isdigit() and count not in (int(written), "all"):
                yield (
                    f"{where} starts {written} processes with {launcher.name}, but the run has {count} "
                    f"GPU{'s' * (count != 1)} on each node. To give each process one, pass --gpus {written}."
                )
            if copies > 1 and _stays_on_node(launcher):
                yield (
                    f"{where} does not tell {launcher.name} of the other nodes, so each of the {copies} would train "
                    "alone. Start the trainer with a bare `torchrun`, which finds them by itself."
                )


def _device_conflicts(where: str, text: str, used: list[Launcher], is_command: bool) -> Iterator[str]:
    choices = [choice.written for choice in launchers.device_choices(text)]
    if is_command and launchers.can_ignore_choices(text):
        yield f"The command's {choices[0]} is ignored, and it gets the run's GPUs. --gpu-ids asks for certain cards."
        choices = []
    for launcher in (each for each in used if each.name == "deepspeed"):
        if launcher.processes and is_command and not launcher.option(launchers.ACROSS_NODES):
            yield f"{launcher.processes.written} is left out, because with it DeepSpeed ignores the run's {MASK}."
        elif launcher.processes:
            choices.append(launcher.processes.written)
    choices += re.findall(rf"""environ\[["']{MASK}["']\] *=(?!=)|(?:unset|-u)[ \0]{MASK}""", text)
    choices += re.findall(r"(?m)^gpu_ids: *['\"]?\d.*", text)
    if choices:
        shown = choices[0].replace("\0", " ").rstrip("= ")[:80]
        yield (
            f"{where} chooses GPUs by itself ({shown}), which overrides the run's {MASK}. It may use cards that "
            "others have claimed. Remove that choice, and ask for certain cards with --gpu-ids."
        )


def _per_node(launcher: Launcher, nodes: int, excerpts: dict[str, str]) -> str | None:
    """The launcher's number of processes on each node, or torchrun's `gpu` or `auto`."""
    value = launcher.processes.value if launcher.processes else ""
    config = launcher.option(["config_file"])
    if not value and config:
        value = "".join(re.findall(r"(?m)^num_processes: *(\d+)", excerpts.get(config.value, ""))[:1])
    if not re.fullmatch(r"[0-9]{1,6}|gpu|auto", value):
        return None
    return str(max(1, int(value) // nodes)) if launcher.name == "accelerate" and value.isdigit() else value


def _stays_on_node(launcher: Launcher) -> bool:
    if launcher.name == "torchrun":
        nodes = launcher.option(["nnodes"])
        return "standalone" in launcher.options or bool(nodes and nodes.value == "1")
    return launcher.name in launchers.COUNT_OPTIONS and not launcher.option(launchers.ACROSS_NODES)

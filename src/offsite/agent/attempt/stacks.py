"""Gathers what a job's processes on one node are doing: Python's stacks, and for the others what the kernel tells."""

import os
import re
import sys
import time
from typing import Dict, Iterable, List, NamedTuple, Optional

from offsite.agent import environments
from offsite.agent.environments.base import stacks_folder
from offsite.agent.environments.packages import PYTHON
from offsite.agent.runs.spec import marker_of
from offsite.shared import files, host, processes
from offsite.shared.compat import TypedDict
from offsite.shared.records.run_folder import Attempt, RunFolder, read_secrets
from offsite.shared.records.stalls import RankStack

from .rank_stacks import PythonProcess, is_loader_worker, main_thread, place_of, ranks_among
from .stack_hook import SIGNAL

ANSWER_SECONDS, ALL_ANSWERS_SECONDS = 5.0, 20.0
WRITING_SECONDS = 0.2  # a stack has no last line, so it is whole once it has not grown for this long
MOST_WITHOUT_STACK = 40
STATES = {"R": "running", "S": "sleeping", "D": "waiting for a disk or a driver", "T": "stopped by a signal"}
NOT_REGISTERED = (
    "This Python gave no stack. That happens with -I, -E or -S, while it shuts down, and when a script replaces "
    "PYTHONPATH: write PYTHONPATH=$PYTHONPATH:FOLDER there."
)


class NodeStacks(TypedDict):
    text: str  # for the log
    ranks: List[RankStack]
    world_size: int  # 0 if no rank tells


class _Registration(NamedTuple):
    path: str  # which a process shares with its forks
    numbers: Dict[str, int]


def main(arguments: List[str]) -> int:
    """On a node that a script has reached by itself, and that therefore has no supervisor."""
    path, number, node = arguments
    sys.stdout.buffer.write(b"\n" + files.json_bytes(gather(Attempt(RunFolder(path), int(number)), int(node))))
    return 0


def gather(attempt: Attempt, node: int) -> NodeStacks:
    job = _job_processes(attempt)
    registered = {pid: found for pid in job for found in [_registration(attempt, job, pid)] if found}
    states = {pid: _state(pid) for pid in job}  # before the signal wakes them
    dumps = _dumps(attempt, {pid: each.path for pid, each in registered.items()})
    pythons = [
        PythonProcess(pid, [*_ancestors(job, pid)], each.numbers, main_thread(dumps.get(pid, "")))
        for pid, each in registered.items()
    ]
    numbered = ranks_among(pythons, node)
    ranks: List[RankStack] = []
    titles = {each.pid: "Data loader worker" for each in pythons if is_loader_worker(each)}
    for rank, each in numbered:
        where, in_collective = place_of(each.frames, attempt.spec["work"])
        where = where or f"no answer ({states[each.pid]})"
        ranks.append(RankStack(rank=rank, node=node, pid=each.pid, where=where, in_collective=in_collective))
        titles[each.pid] = "Python" if rank is None else f"Rank {rank}"

    secrets = list(filter(None, read_secrets(attempt).values()))
    without = [pid for pid in job if pid not in registered]
    lines = [f"offsite: the job has stalled. These are its processes on {host.hostname()}."]
    first_with: Dict[str, int] = {}
    # The ranks come last, where a reader of the log looks first.
    last = [each.pid for _, each in numbered]
    for pid in [*without[:MOST_WITHOUT_STACK], *(pid for pid in registered if pid not in last), *last]:
        title = titles.get(pid, "Python" if pid in registered else "Program")
        lines.append(f"--- {title}, process {pid} (child of {job[pid].parent}), {states[pid]}")
        lines.append("--- $ " + _command_line(job[pid], secrets))
        if pid in dumps:
            first = first_with.setdefault(re.sub(r"0x\w+", "", dumps[pid]), pid)
            lines.append(dumps[pid].strip() if first == pid or pid in last else f"The same stacks as process {first}.")
        elif pid in registered:
            lines.append("It did not answer the request for its stack.")
        elif PYTHON.fullmatch(os.path.basename(host.read_link(f"/proc/{pid}/exe"))):
            lines.append(NOT_REGISTERED)
    if without[MOST_WITHOUT_STACK:]:
        lines.append(f"--- {len(without) - MOST_WITHOUT_STACK} more processes have no stack.")
    world_size = max((each.numbers.get("WORLD_SIZE", 0) for _, each in numbered if "RANK" in each.numbers), default=0)
    return {"text": "\n".join([*lines, ""]), "ranks": ranks, "world_size": world_size}


def _job_processes(attempt: Attempt) -> Dict[int, processes.Process]:
    """The oldest first."""
    marked = processes.marked(marker_of(attempt.spec, attempt.number))
    known = processes.table()
    tops = [*marked, *environments.inner_processes(attempt)]
    pids = {*tops, *(pid for top in [*tops, os.getpid()] for pid in processes.descendants(known, top))}
    found = (known[pid] for pid in pids - {os.getpid()} if pid in known)
    return {each.pid: each for each in sorted(found, key=lambda each: (each.born.zfill(20), each.pid))}


def _ancestors(job: Dict[int, processes.Process], pid: int) -> Iterable[int]:
    while job[pid].parent in job:
        pid = job[pid].parent
        yield pid


def _registration(attempt: Attempt, job: Dict[int, processes.Process], pid: int) -> Optional[_Registration]:
    """None unless the signal is safe to send. A process may have exec'd another program, or closed the file."""
    if processes.HAS_PROC and processes.catchers({}, [job[pid]], SIGNAL) != [pid]:
        return None
    for owner in [pid, *(_ancestors(job, pid) if processes.HAS_PROC else ())]:
        inner = re.findall(r"(?m)^NSpid:.*\s(\d+)$", files.text_or_empty(f"/proc/{owner}/status")) or [owner]
        name = "{}-{}".format(inner[0], job[owner].born if processes.HAS_PROC else "")
        path = os.path.join(stacks_folder(attempt), name)
        header = files.text_or_empty(path).partition("\n")[0]
        numbers = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", header)}
        if numbers:
            is_visible = os.access(f"/proc/{pid}/fd", os.R_OK)  # not for root's processes in a container
            is_open = host.read_link(f"/proc/{pid}/fd/{numbers['descriptor']}").endswith("/" + name)
            return _Registration(path, numbers) if is_open or not is_visible else None
    return None


def _dumps(attempt: Attempt, paths: Dict[int, str]) -> Dict[int, str]:
    """Processes that share a file are asked in turn. After one that is silent, a late answer would be misread."""
    dumps: Dict[int, str] = {}
    waiting, give_up = dict(paths), time.monotonic() + ALL_ANSWERS_SECONDS
    while waiting and time.monotonic() < give_up:
        turn = {path: pid for pid, path in reversed(list(waiting.items()))}
        answers = _ask(attempt, turn)
        dumps.update({turn[path]: text for path, text in answers.items() if text})
        waiting = {pid: path for pid, path in waiting.items() if pid not in dumps and answers[path]}
    return dumps


def _ask(attempt: Attempt, pids: Dict[str, int]) -> Dict[str, str]:
    """What each file gains once its process has had the signal."""
    before = {path: len(files.text_or_empty(path)) for path in pids}
    environments.send(attempt, list(pids.values()), SIGNAL)
    give_up = time.monotonic() + ANSWER_SECONDS
    earlier: Dict[str, str] = {}
    while True:
        time.sleep(WRITING_SECONDS)
        answers = {path: files.text_or_empty(path)[size:] for path, size in before.items()}
        if (answers == earlier and all(text.endswith("\n") for text in answers.values())) or time.monotonic() > give_up:
            return answers
        earlier = answers


def _state(pid: int) -> str:
    letter = files.text_or_empty(f"/proc/{pid}/stat").rpartition(")")[2][1:2].upper()
    call = files.text_or_empty(f"/proc/{pid}/wchan").strip("0\n") if letter in ("S", "D") else ""
    return STATES.get(letter, "alive") + (call and " in " + call)


def _command_line(process: processes.Process, secrets: List[str]) -> str:
    text = files.text_or_empty(f"/proc/{process.pid}/cmdline").replace("\0", " ")
    for secret in secrets:
        text = text.replace(secret, "***")
    return " ".join(text.split())[:200] or process.name

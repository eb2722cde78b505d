"""Tells a job's ranks from its launchers and workers, and reads from a stack where a rank is."""

import re
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

_FRAME = re.compile(r'(?m)^  File "(.*)", line (\S+) in (.*)$')
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python\d|^<frozen ")
_COLLECTIVE = re.compile(
    r"torch/distributed/(distributed_c10d|_functional_collectives)\.py|horovod/\w+/mpi_ops\.py|/multihost_utils\.py"
)
# DistributedDataParallel adds up the gradients in it.
_BACKWARD = r"torch/autograd/__init__\.py:backward"
_LAUNCHER = r"torch/distributed/(run|launch|elastic/agent/.*)\.py:"
_POOL = r"multiprocessing/(pool|managers|resource_tracker)\.py:(worker|serve_forever|main)|:_process_worker"
LONGEST_PLACE = 300


class Frame(NamedTuple):
    file: str
    line: str
    function: str


class PythonProcess(NamedTuple):
    pid: int
    ancestors: List[int]  # the parent first
    numbers: Dict[str, int]  # the variables that name a rank, as they were when Python started
    frames: List[Frame]  # of its main thread, the innermost first

    def is_in(self, pattern: str) -> bool:
        return _is_in(self.frames, pattern)


Numbered = List[Tuple[Optional[int], PythonProcess]]


def main_thread(dump: str) -> List[Frame]:
    """faulthandler lists it last."""
    return [Frame(*found) for found in _FRAME.findall(dump.strip().rpartition("\n\n")[2])]


def is_loader_worker(process: PythonProcess) -> bool:
    return process.is_in(r"utils/data/.*:_worker_loop")


def ranks_among(pythons: Sequence[PythonProcess], node: int) -> Numbered:
    """Of one node's processes, the oldest first. The number is None where several run side by side without one."""
    own = [each for each in pythons if not is_loader_worker(each) and not each.is_in(f"{_LAUNCHER}|{_POOL}")]
    # offsite's own step on a further node has one task, whose number is no rank.
    tasks = [each for each in own if each.numbers.get("SLURM_STEP_NUM_TASKS", 1) > 1]
    ranks = _named_by("RANK", own) or _of_lightning(own, node) or _of_multiprocessing(own, node)
    ranks = ranks or _named_by("OMPI_COMM_WORLD_RANK", own) or _named_by("PMI_RANK", own)
    ranks = ranks or _named_by("SLURM_PROCID", tasks)
    if ranks:
        return sorted(ranks, key=lambda pair: pair[0] or 0)
    parents = {pid for each in own for pid in each.ancestors}
    tops = _topmost([each for each in own if not (each.pid in parents and _is_in(each.frames[:1], "/subprocess.py"))])
    return [(node if len(tops) == 1 else None, each) for each in tops]


def place_of(frames: List[Frame], work: str) -> Tuple[str, bool]:
    """The job's own two innermost frames and what they wait in, and whether that is a collective."""
    own = [each for each in frames if not _LIBRARY.search(each.file)] or frames
    if not own:
        return "", False
    called = frames[: frames.index(own[0])]
    collectives = [each.function for each in frames if _COLLECTIVE.search(each.file)]
    inside = next((name for name in reversed(collectives) if not name.startswith(("_", "wrapper"))), None)
    inside = inside or ("backward" if _is_in(called, _BACKWARD) else None)
    where = ", from ".join(f"{each.file.replace(work + '/', '', 1)}:{each.line} in {each.function}" for each in own[:2])
    if inside:
        where += ", waiting in " + inside
    elif _is_in(called, r"utils/data/dataloader\.py:"):
        where += ", waiting for its data loader"
    elif called:
        where += f", inside {called[-1].function} of {called[-1].file.rpartition('/')[2]}"
    return where[-LONGEST_PLACE:], bool(inside)


def _is_in(frames: List[Frame], pattern: str) -> bool:
    return any(re.search(pattern, f"{each.file}:{each.function}") for each in frames)


def _topmost(pythons: List[PythonProcess]) -> List[PythonProcess]:
    pids = {each.pid for each in pythons}
    return [each for each in pythons if pids.isdisjoint(each.ancestors)]


def _named_by(variable: str, pythons: List[PythonProcess]) -> Numbered:
    """Whatever a rank starts inherits its variables."""
    return [(each.numbers[variable], each) for each in _topmost([each for each in pythons if variable in each.numbers])]


def _of_lightning(pythons: List[PythonProcess], node: int) -> Numbered:
    """A node's first rank starts the others, and names only them."""
    others = _topmost([each for each in pythons if each.numbers.get("LOCAL_RANK")])
    first = [each for each in pythons if others and [each.pid] == others[0].ancestors[:1]]
    local = [*((0, each) for each in first), *((each.numbers["LOCAL_RANK"], each) for each in others)]
    return [(node * len(local) + number, each) for number, each in local]


def _of_multiprocessing(pythons: List[PythonProcess], node: int) -> Numbered:
    """They get their ranks as arguments, in the order in which they are started."""
    started = _topmost([each for each in pythons if each.is_in(r"multiprocessing/process\.py:_bootstrap")])
    if not any(each.is_in(r"torch/multiprocessing/spawn\.py:_wrap|" + _COLLECTIVE.pattern) for each in started):
        return []
    return [(node * len(started) + number, each) for number, each in enumerate(started)]

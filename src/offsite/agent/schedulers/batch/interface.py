"""What a batch scheduler's back end supplies. It knows one scheduler's commands, and nothing of runs."""

import abc
import math
from typing import List, NamedTuple, Optional, Sequence, Tuple, Type

from offsite.agent.schedulers.base import Scheduler
from offsite.agent.schedulers.commands import Commands
from offsite.shared.commands.scheduler_options import Option
from offsite.shared.errors import OffsiteError
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import Spec, TargetKeys

from .allocation import BatchAllocation
from .job_evidence import BatchHandle
from .job_script import over_ssh
from .listing import ListedJob, Partition


class BatchRequest(NamedTuple):
    """What every job of a launch asks for."""

    name: str
    options: List[Option]
    notices: List[str]


class Slot(NamedTuple):
    """What sets one job of a launch apart from the others."""

    name: str
    tag: str
    indices: range  # more than one makes an array
    throttle: Optional[int]
    after: List[str]  # the jobs that must have ended, in whatever way, before it starts


class BatchInterface(Scheduler):
    """An instance talks to one cluster: the one that took the jobs of `handle`, or else the one that a job names."""

    submit_tool: str
    marker: str  # of a directive in a script
    array_index: str  # shell text for an element's index, in its job
    first_index = 0
    export_option = ""  # the one that names variables for the job to get from its submitter
    hold_option: Optional[Option] = None  # keeps a job from starting until `set_held` lets it go
    array_refusal = r"(?i)array"  # in a refusal that a smaller array may avoid
    lists_failed_starts = False  # if so, a job that leaves the queue without a trace was cancelled
    history_delay = 0.0  # how long after a job has left the queue its history may still say why
    refusals: Sequence[Tuple[str, Type[OffsiteError], str]] = ()  # a pattern, its kind and its cure; the first counts

    def __init__(self, target: TargetKeys, handle: Optional[BatchHandle] = None) -> None:
        super().__init__(target)
        self.handle = handle
        self.cluster: Optional[str] = handle["cluster"] if handle else target["defaults"].get("cluster")
        self._commands: Optional[Commands] = None

    @property
    def commands(self) -> Commands:
        self._commands = self._commands or self.open_commands()
        return self._commands

    @abc.abstractmethod
    def open_commands(self) -> Commands: ...

    @abc.abstractmethod
    def request(self, spec: Spec) -> BatchRequest: ...

    @abc.abstractmethod
    def job_options(self, asked: List[Option], slot: Slot) -> List[Option]:
        """The job must carry its tag. Its log must be TAG.log in the folder of submission, or TAG.log-INDEX."""

    @abc.abstractmethod
    def accepted(self, stdout: str) -> Optional[str]:
        """The new job's id."""

    @abc.abstractmethod
    def look_up(self, slot: Slot) -> Optional[str]:
        """The id of the live job with this tag."""

    @abc.abstractmethod
    def element(self, job_id: str, index: int) -> str:
        """The id of one element of an array."""

    @abc.abstractmethod
    def list_jobs(self, ids: Sequence[str], history: bool) -> List[ListedJob]:
        """At least those of `ids` that the scheduler knows. Raises UnreachableError unless that is certain."""

    @abc.abstractmethod
    def remove(self, ids: Sequence[str]) -> None: ...

    @abc.abstractmethod
    def partitions(self) -> List[Partition]: ...

    @abc.abstractmethod
    def allocation(self, attempt: Attempt) -> BatchAllocation: ...

    def submit_command(self, script: str, options: List[str]) -> List[str]:
        """The options are in the script too, but arguments outrank a profile's variables, and every qsub heeds them."""
        return [self.submit_tool, *options, script]

    def set_held(self, ids: Sequence[str], held: bool) -> None:
        """Holds waiting jobs, or releases them. An array is named as a whole."""
        raise NotImplementedError

    def has_arrays(self) -> bool:
        return True

    def deletes_dependants(self) -> bool:
        """Whether removing a waiting job also removes the jobs that come after it."""
        return False

    def default_partition(self) -> str:
        """Where the user's own settings send a job that names none."""
        return ""

    def complaint(self, said: str) -> str:
        """What is worth quoting of a refusal."""
        return said

    def extend_handle(self, handle: BatchHandle) -> BatchHandle:
        """Adds what it takes to reach this cluster again."""
        return handle

    def granted(self, seconds: float) -> float:
        """The time limit of a job that asks for this one."""
        return math.ceil(seconds)

    def cause_in_log(self, text: str) -> Optional[str]:
        """Why the scheduler ended a job, if it has written that to the job's log."""
        return None

    def cause_of_warning(self, job: ListedJob, spec: Spec) -> Optional[str]:
        """Why a job that is still listed as running has been sent SIGTERM, unless it was cancelled."""
        return None

    def join(self, spec: Spec, job_id: str, host: str, words: Sequence[str], terminal: bool) -> List[str]:
        return over_ssh(host, words, terminal)

"""What every scheduler answers."""

import abc
from typing import Callable, Dict, List, NamedTuple, Optional, Sequence

from offsite.shared import host
from offsite.shared.records.run_folder import Attempt
from offsite.shared.replies import Offer, Survey
from offsite.shared.schema import End, Gpus, JobKeys, Spec, TargetKeys


def keeper_command(run_path: str, number: str, launch: str) -> List[str]:
    """What a job script execs. The last three words are these arguments, so a script may compute them."""
    return host.agent_command("offsite.agent.attempt.keeper", run_path, number, launch)


def count_of(gpus: Optional[Gpus], available: int = 0) -> int:
    return 0 if gpus is None else available if gpus["count"] == "all" else gpus["count"]


def make_offer(capacity: int, room: int, why: str = "", gpus: Optional[Gpus] = None, waiting: int = 0) -> Offer:
    return Offer(capacity=capacity, room=room, why=why, gpus=gpus, preferred=True, waiting=waiting)


ANY_NUMBER = 1_000_000  # of runs, in the offer of a cluster that queues them


class JobObservation(NamedTuple):
    """What the scheduler knows of an attempt that has no recorded end."""

    alive: Optional[bool]  # False only on proof that it is gone; None if the scheduler did not answer
    message: Optional[str] = None  # why it waits, or why there was no answer
    end: Optional[End] = None  # if it is gone: what the scheduler says happened
    job_id: Optional[str] = None
    estimated_start: Optional[float] = None
    reason: Optional[str] = None  # a stable code for why it waits


class Allocation:
    """What an attempt has been given, on the node where this process runs."""

    counts_suspension = False  # whether the scheduler's time limit runs on while the job is suspended
    drops_early_warnings = False  # whether SIGUSR1 reaches the command only when it warns of the limit

    def __init__(self) -> None:
        self.gpu_count = 0
        self.gpu_ids: Optional[List[int]] = None  # as the host numbers them, where that is known
        self.gpu_uuids: Optional[List[str]] = None  # for container tools; None if the GPUs are not narrowed
        self.hosts: List[str] = []  # all nodes, if the scheduler chose them
        self.job_id: Optional[str] = None
        self.deadline: Optional[float] = None  # when the scheduler ends the job, by time.time()
        # Asks for the deadline anew, since the limit may have been raised. Only with `shared_end` does the answer
        # include the time spent suspended.
        self.ask_deadline: Callable[[], Optional[float]] = lambda: None
        self.shared_end: Optional[End] = None  # what to record at the deadline, if that is not the run's own limit
        self.warning_seconds: Optional[float] = None  # how long before that a signal of its own may warn of it
        self.descriptors: List[int] = []  # for the job to inherit
        self.starts_ranks = False  # whether `rank_command` reaches the other nodes, which then share the disks

    def adjust(self, env: Dict[str, str]) -> None:
        """Edits the variables that the job inherits, before offsite's and the user's are added."""

    def rank_command(self, rank: int, words: Sequence[str]) -> List[str]:
        """Words that run `words` on another node of the allocation."""
        raise NotImplementedError

    def preemption_descriptor(self) -> Optional[int]:
        """Readable when it is time to call `preemption`."""
        return None

    def preemption(self) -> Optional[float]:
        """The seconds left, if the scheduler is taking the allocation back and has told only the job's steps."""
        return None

    def take_warning(self) -> bool:
        """After `preemption`: whether the steps have got the signal that warns of the limit, since the last call."""
        return False

    def signal_steps(self, number: int) -> bool:
        """Signals what the job has started through the scheduler. False if there is no such way."""
        return False

    def has_run_out_of_memory(self) -> bool:
        """Whether the kernel is known to have killed one of its processes for that."""
        return False

    def release(self) -> None:
        """Called once every process of the attempt is gone."""


class Scheduler(abc.ABC):
    # Whether further attempts wait in the scheduler as jobs of their own, and so outlive a node. Otherwise the
    # keeper starts them.
    queues_attempts = True
    is_on_cluster = True  # whether the client reaches a login node, and not the machine on which attempts run
    uses_login_shell = True  # on a cluster: whether its jobs have the variables of one
    continues_first = False  # whether every process of a job gets SIGCONT before any gets the SIGTERM that ends it
    reserved_statuses: Sequence[int] = ()  # exit statuses that the scheduler would take for an order
    native_marker = ""  # a batch script with these directives gets all of its variables from the scheduler itself

    def __init__(self, target: TargetKeys) -> None:
        self.target = target
        self.timeout = target["timeout"]

    # On the host that the client reaches.

    @abc.abstractmethod
    def survey(self) -> Survey: ...

    @abc.abstractmethod
    def offer(self, job: JobKeys, gpus: Optional[Gpus], compare: bool) -> Offer:
        """On every launch's hot path. `room` need only be exact if `compare` is set."""

    def expect_launch(self) -> None:  # noqa: B027
        """There is room, so a launch may follow in a round trip. Whatever this starts must end with the agent."""

    def render(self, specs: Sequence[Spec]) -> Optional[str]:
        """The exact script that `submit` would hand over, for a dry run."""
        return None

    def reserve(self, spec: Spec, may_queue: bool) -> None:  # noqa: B027
        """Before any record is written. Raises BusyError if it cannot start now and may not queue."""

    @abc.abstractmethod
    def submit(self, attempts: Sequence[Attempt]) -> List[str]:
        """Takes the first attempts of one launch's runs, records the submission of each, and returns notices.

        Each attempt up to `last_attempt` must reach `keeper.keep`, as by `keeper_command`. If this raises,
        the launch is undone, and a job that starts after all finds no record of its launch and exits.
        While a spec has `needs`, its attempt must be given no resources.
        """

    @abc.abstractmethod
    def observe(self, attempts: Sequence[Attempt]) -> List[JobObservation]:
        """One query for all. An attempt with no submission has a launcher that died, perhaps after submitting."""

    def hold(self, attempts: Sequence[Attempt]) -> None:  # noqa: B027
        """For waiting runs, if the scheduler's own way of waiting no longer covers all that they need."""

    def release(self, attempts: Sequence[Attempt]) -> None:  # noqa: B027
        """Lets go what `submit` or `hold` has recorded as `held`, now that these runs have what they need."""

    def interrupt(self, attempts: Sequence[Attempt]) -> None:  # noqa: B027
        """May send SIGUSR2 to the keepers, so that they look for a stop request now. Otherwise they soon do."""

    @abc.abstractmethod
    def cancel(self, attempts: Sequence[Attempt], running_too: bool) -> None:
        """Removes what these attempts' launches still have waiting. What is already gone counts as done."""

    def recall(self, attempt: Attempt) -> List[str]:
        """For `show`: what the scheduler knows of an attempt's end that the attempt itself could not."""
        return []

    def join_command(self, attempt: Attempt, rank: int, words: Sequence[str], terminal: bool) -> List[str]:
        """Words that run `words` inside a live attempt's allocation, on one rank's node."""
        return list(words)

    # On the node, in the keeper.

    @abc.abstractmethod
    def allocate(self, attempt: Attempt) -> Optional[Allocation]:
        """Waits for the attempt's turn. None if it was withdrawn meanwhile."""

    def may_be_signalling(self, attempt: Attempt) -> bool:
        """Whether a command that has just exited may have got a signal that has yet to reach its supervisor."""
        return self.is_on_cluster

    def has_begun_to_end(self, attempt: Attempt) -> bool:
        """Whether the scheduler has said that it ends the job. It is asked often, so it must not ask the scheduler."""
        return False

    @abc.abstractmethod
    def explain_termination(self, attempt: Attempt) -> End:
        """For a SIGTERM that offsite did not send."""

    def explain_disappearance(self, attempt: Attempt) -> Optional[End]:
        """For an attempt that wrote no end, asked by the job that was queued to follow it."""
        return self.observe([attempt])[0].end

"""What the command runs inside."""

from typing import Dict, List, NamedTuple, Optional, Sequence

from ..records import Attempt


class Context(NamedTuple):
    """One node's part of an attempt. The keys are in `attempt.spec["job"]`, the paths in `attempt.spec`."""

    attempt: Attempt
    inherited: Dict[str, str]  # the host's variables, as the scheduler left them
    gpu_ids: Optional[List[int]]
    gpu_uuids: Optional[List[str]]  # None if the GPUs are not narrowed


class Command(NamedTuple):
    words: List[str]
    env: Dict[str, str]


class Environment:
    """The host as it is found."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def wrap(self, words: Sequence[str], variables: Dict[str, str], terminal: bool = False) -> Command:
        """What to exec, in the job's folder. `variables` are offsite's and the user's, secrets among them."""
        return Command(list(words), dict(self.context.inherited, **variables))


def prepare(context: Context, variables: Dict[str, str]) -> Environment:
    """Builds what is missing, in the runner, whose output goes to the attempt's notes. Raises OffsiteError."""
    return Environment(context)


def inner_processes(attempt: Attempt) -> List[int]:
    """The job's topmost processes, if they are not the supervisor's descendants: a container's. Signals go there."""
    return []


def clean_up(attempt: Attempt) -> None:
    """Removes the attempt's containers. May be called twice, by any process on the node."""

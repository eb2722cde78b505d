"""What the command runs inside. A job with no environment keys imports only this file and base.py."""

import os
from typing import Dict, List, Sequence

from offsite.shared import processes
from offsite.shared.records.run_folder import Attempt

from .base import Context as Context
from .base import Environment, container_record, uses_host_as_it_is
from .base import ExecCommand as ExecCommand


def prepare(context: Context, variables: Dict[str, str]) -> Environment:
    """Builds what is missing, in the runner, whose output goes to the attempt's notes. Raises OffsiteError."""
    if uses_host_as_it_is(context.attempt.spec):
        return Environment(context.attempt.spec, context.inherited)
    from . import assembly

    return assembly.prepare(context, variables)


def enter(attempt: Attempt, words: Sequence[str], variables: Dict[str, str], terminal: bool) -> ExecCommand:
    """What to exec on the attempt's node to get into its environment, or its running container. Builds nothing."""
    started = attempt.started()
    context = Context(attempt, dict(os.environ), started.get("gpu_ids"), started.get("gpu_uuids"))
    if uses_host_as_it_is(attempt.spec):
        return Environment(attempt.spec, context.inherited).wrap(words, variables, terminal)
    from . import assembly

    return assembly.join(context, variables).wrap(words, variables, terminal)


def inner_processes(attempt: Attempt) -> List[int]:
    """The job's topmost processes, if they are not the supervisor's descendants: a container's. Signals go there."""
    if not os.path.exists(container_record(attempt)):
        return []
    from .containers import container

    return container.inner_processes(attempt)


def send(attempt: Attempt, pids: List[int], number: int) -> None:
    """Signals the job's processes, also those that are root's in a container."""
    processes.send(pids, number)
    if pids and os.path.exists(container_record(attempt)):
        from .containers import container

        container.signal_roots(attempt, pids, number)


def clean_up(attempt: Attempt) -> None:
    """Removes the attempt's containers. May be called twice, by any process on the node."""
    if os.path.exists(container_record(attempt)):
        from .containers import container

        container.clean_up(attempt)

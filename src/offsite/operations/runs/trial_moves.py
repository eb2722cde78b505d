"""Ends a move of waiting trials between hosts that share no disk, so that each runs once whatever was cut short.

1. The source sets the trials aside. They cannot start there, but stay in its queue.
2. The destination starts them, as in any launch.
3. The destination says which it has, and takes no more. The source removes those, and queues the others again.

Any client that finds a move whose own client has gone does step 3.
"""

from collections.abc import Sequence

from offsite.channel import requests
from offsite.channel.endpoint import Endpoint
from offsite.shared.schema import RunRef, RunStatus, TrialMove

from .workspace import Workspace


def end_move(workspace: Workspace, source: Endpoint, move: TrialMove, trials: Sequence[RunStatus]) -> list[str]:
    """Step 3, which can be repeated. Returns the ids of those that have arrived."""
    refs = [RunRef(project=each["project"], name=each["name"], id=each["id"], rank=0) for each in trials]
    there = workspace.channel(workspace.endpoint_of(move["to"]))
    arrived = there.call(requests.pools.close_move(launch=trials[0]["_launch"], move=move["id"], refs=refs))
    stopped = workspace.channel(source).call(requests.pools.end_move(move=move["id"], refs=refs, arrived=arrived))
    workspace.index.note(source, [], gone=arrived)
    if stopped:
        there.call(requests.control.stop(refs=stopped))
    return arrived

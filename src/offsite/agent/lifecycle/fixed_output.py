"""Lets one run at a time write to a fixed output folder."""

import os
import time
from typing import Optional

from offsite.shared import files, host
from offsite.shared.errors import BusyError, OffsiteError
from offsite.shared.records.run_folder import Attempt, RunFolder
from offsite.shared.schema import OutputLock
from offsite.shared.tree.entries import OUTPUT_LOCK as LOCK

from . import run_status


def lock(attempt: Attempt, fresh: bool) -> None:
    """Held until `ending.release_launch`. With `fresh`, what the folder holds is set aside."""
    spec = attempt.spec
    path = os.path.join(spec["output"], LOCK)
    uid, user = os.getuid(), host.user_name(os.getuid())
    owner = OutputLock(
        run=attempt.run.path, name=spec["name"], launch=spec["launch"], machine=host.machine(), uid=uid, user=user
    )
    os.makedirs(spec["output"], exist_ok=True)
    while not files.create_json(path, owner):
        holder: Optional[OutputLock] = files.read_cache(path)
        if holder is None and not os.path.exists(path):
            continue
        # Of all who find a lock dead, only one may remove it: a second would remove its successor.
        if not (holder and _has_ended(holder) and files.create_json(f"{path}-{holder['launch']}", owner)):
            raise _in_use(spec["output"], holder)
        files.remove(path)
    if fresh and any(not name.startswith(LOCK) for name in os.listdir(spec["output"])):
        aside = spec["output"] + time.strftime("~%Y%m%d-%H%M%S")
        os.rename(spec["output"], aside)
        files.remove(os.path.join(aside, LOCK))
        attempt.note(f"The earlier output folder is now {aside}.")
        lock(attempt, fresh=False)


def require_free(output: str) -> None:
    """For one who writes there without a run that could hold the lock."""
    path = os.path.join(output, LOCK)
    holder: Optional[OutputLock] = files.read_cache(path)
    if not (_has_ended(holder) if holder else not os.path.exists(path)):
        raise _in_use(output, holder)


def _in_use(output: str, holder: Optional[OutputLock]) -> BusyError:
    who = "run {name} of {user} on {machine}".format(**holder) if holder else "another user's run"
    hint = f"Stop that run, or choose another `output`. If it is surely gone, delete {output}/{LOCK}."
    return BusyError("The output folder is in use.", f"{output} is held by {who}", hint, "output_locked")


def _has_ended(holder: OutputLock) -> bool:
    """Only on proof: its own records, or their absence where they would be seen."""
    run = RunFolder(holder["run"])
    try:
        if run.identity() is None:
            return holder["uid"] == os.getuid() and holder["machine"] == host.machine()
        return run.latest().spec["launch"] != holder["launch"] or run_status.observe([run])[0]["ended"]
    except (OffsiteError, OSError):
        return False

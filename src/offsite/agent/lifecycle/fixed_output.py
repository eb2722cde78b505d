"""A fixed output folder: one run at a time writes there, and it keeps each attempt's log and settings."""

import contextlib
import json
import os
import shutil
import time
from typing import Optional

from offsite.shared import files, host
from offsite.shared.errors import BusyError, OffsiteError
from offsite.shared.records.run_folder import Attempt, RunFolder
from offsite.shared.tree.entries import OUTPUT_LOCK as LOCK
from offsite.shared.wire import Json

from . import run_status


def lock(attempt: Attempt, fresh: bool) -> None:
    """Held from the launch until its last attempt ends. With `fresh`, what the folder holds is set aside."""
    spec = attempt.spec
    path = os.path.join(spec["output"], LOCK)
    owner = {"run": attempt.run.path, "name": spec["name"], "launch": spec["launch"], "machine": host.machine()}
    owner.update(uid=os.getuid(), user=host.user_name(os.getuid()))
    os.makedirs(spec["output"], exist_ok=True)
    while not files.create_json(path, owner):
        holder = files.read_cache(path)
        if holder is None and not os.path.exists(path):
            continue
        # Of all who find a lock dead, only one may remove it: a second would remove its successor.
        if not (holder and _has_ended(holder) and files.create_json("{}-{}".format(path, holder["launch"]), owner)):
            raise _in_use(spec["output"], holder)
        files.remove(path)
    if fresh and any(not name.startswith(LOCK) for name in os.listdir(spec["output"])):
        aside = "{}~{}".format(spec["output"], time.strftime("%Y%m%d-%H%M%S"))
        os.rename(spec["output"], aside)
        files.remove(os.path.join(aside, LOCK))
        attempt.note(f"The earlier output folder is now {aside}.")
        lock(attempt, fresh=False)


def require_free(output: str) -> None:
    """For one who writes there without a run that could hold the lock."""
    path = os.path.join(output, LOCK)
    holder = files.read_cache(path)
    if not (_has_ended(holder) if holder else not os.path.exists(path)):
        raise _in_use(output, holder)


def _in_use(output: str, holder: Optional[Json]) -> BusyError:
    who = "run {name} of {user} on {machine}".format(**holder) if holder else "another user's run"
    hint = f"Stop that run, or choose another `output`. If it is surely gone, delete {output}/{LOCK}."
    return BusyError("The output folder is in use.", f"{output} is held by {who}", hint, "output_locked")


def unlock(attempt: Attempt) -> None:
    path = os.path.join(attempt.spec["output"], LOCK)
    holder = files.read_cache(path) or {}
    if holder.get("launch") == attempt.spec["launch"] and holder.get("run") == attempt.run.path:
        with contextlib.suppress(OSError):
            os.unlink(path)


def copy_history(attempt: Attempt) -> None:
    folder = os.path.join(attempt.spec["output"], "logs")
    if not os.path.exists(attempt.log):
        return
    os.makedirs(folder, exist_ok=True)
    stem = "{}-{}".format(attempt.spec["id"], attempt.number)
    shutil.copyfile(attempt.log, os.path.join(folder, stem + ".log"))
    # Others may read this folder, and a webhook's address is a key to it.
    settings = {field: attempt.spec[field] for field in ("name", "id", "command", "vars", "gpus", "git", "place")}
    with open(os.path.join(folder, stem + ".json"), "w", encoding="ascii") as copy:
        json.dump(dict(settings, job=dict(attempt.spec["job"], notify=None)), copy, indent=2)
    files.remove(os.path.join(folder, "latest.log"))
    os.symlink(stem + ".log", os.path.join(folder, "latest.log"))


def _has_ended(holder: Json) -> bool:
    """Only on proof: its own records, or their absence where they would be seen."""
    run = RunFolder(holder["run"])
    try:
        if run.identity() is None:
            return bool(holder["uid"] == os.getuid() and holder["machine"] == host.machine())
        return bool(run.latest().spec["launch"] != holder["launch"] or run_status.observe([run])[0]["ended"])
    except (OffsiteError, OSError):
        return False

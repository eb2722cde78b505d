"""What offsite keeps in a fixed output folder: its lock, and each attempt's log and settings."""

import contextlib
import json
import os
import shutil
from typing import Optional

from offsite.shared import files
from offsite.shared.compat import TypedDict
from offsite.shared.records.run_folder import Attempt
from offsite.shared.tree.entries import OUTPUT_LOCK


class OutputLock(TypedDict):
    run: str  # its folder
    name: str
    launch: str
    machine: str
    uid: int
    user: str


def lock_holder(output: str) -> Optional[OutputLock]:
    return files.read_cache(os.path.join(output, OUTPUT_LOCK))


def unlock(attempt: Attempt) -> None:
    holder = lock_holder(attempt.spec["output"])
    if holder and holder.get("launch") == attempt.spec["launch"] and holder.get("run") == attempt.run.path:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(attempt.spec["output"], OUTPUT_LOCK))


def copy_history(attempt: Attempt) -> None:
    spec = attempt.spec
    folder = os.path.join(spec["output"], "logs")
    if not os.path.exists(attempt.log):
        return
    os.makedirs(folder, exist_ok=True)
    stem = f"{spec['id']}-{attempt.number}"
    shutil.copyfile(attempt.log, os.path.join(folder, stem + ".log"))
    # Others may read this folder, and a webhook's address is a key to it.
    settings = {field: spec[field] for field in ("name", "id", "command", "vars", "gpus", "git", "place")}
    with open(os.path.join(folder, stem + ".json"), "w", encoding="ascii") as copy:
        json.dump({**settings, "job": {**spec["job"], "notify": None}}, copy, indent=2)
    files.remove(os.path.join(folder, "latest.log"))
    os.symlink(stem + ".log", os.path.join(folder, "latest.log"))

"""Continues a run's W&B run in its later attempts.

W&B gives the id in WANDB_RUN_ID to every `wandb.init`, which would merge a job's folds or seeds into one. So the first
attempt gets none, and a later one gets the id only if the earlier attempts made exactly one W&B run.
"""

import os
import re
import time
from typing import Dict, List, Mapping, Optional, Set

from offsite.shared import files
from offsite.shared.compat import TypedDict
from offsite.shared.records.run_folder import Attempt

# W&B prints the run's folder, online and offline. A folder whose name is taken gets a counter.
_FOLDER = re.compile(rb"run-(\d{8}_\d{6})-([\w-]+?)(?:-\d)?(?![\w-])")


class EarlierRuns(TypedDict):
    """wandb.json, which is kept beside each attempt so that each log is read once."""

    ids: List[str]


def variables(attempt: Attempt, env: Mapping[str, str]) -> Dict[str, str]:
    """`env` is what the job gets otherwise."""
    if "WANDB_RUN_ID" in env or env.get("WANDB_RESUME") == "never":
        return {}
    ids = _earlier_ids(attempt, env)
    return {"WANDB_RUN_ID": min(ids), "WANDB_RESUME": env.get("WANDB_RESUME", "allow")} if len(ids) == 1 else {}


def _earlier_ids(attempt: Attempt, env: Mapping[str, str]) -> Set[str]:
    known = _recorded(attempt)
    if known:
        return set(known["ids"])
    ids: Set[str] = set()
    for number in sorted((n for n in attempt.run.numbers() if n < attempt.number), reverse=True):
        earlier = Attempt(attempt.run, number)
        known = _recorded(earlier)
        ids |= _in_log(earlier.log)
        if known:
            ids.update(known["ids"])
            break
    ids = ids or _in_folder(attempt, env)
    files.replace_json(attempt.file("wandb.json"), EarlierRuns(ids=sorted(ids)), sync=False)
    if len(ids) == 1:
        attempt.note(f"The W&B run {min(ids)} continues. With --env WANDB_RESUME=never a new one starts.")
    return ids


def _recorded(attempt: Attempt) -> Optional[EarlierRuns]:
    return files.read_cache(attempt.file("wandb.json"))


def _in_log(path: str) -> Set[str]:
    ids: Set[str] = set()
    if os.path.exists(path):
        with open(path, "rb") as log:
            while len(ids) < 2:
                text = log.read(2**20) + log.readline(2**12)
                if not text:
                    break
                for line in re.findall(rb"Run data is saved locally in .*", text):
                    ids.update(found.decode() for _, found in _FOLDER.findall(line)[-1:])
    return ids


def _in_folder(attempt: Attempt, env: Mapping[str, str]) -> Set[str]:
    """For a job that keeps W&B silent. Older folders came with the code, or belong to other runs."""
    spec = attempt.spec
    folder = os.path.normpath(os.path.join(spec["cwd"], env.get("WANDB_DIR", ""), "wandb"))
    if spec["in_place"] or not folder.startswith(spec["work"] + os.sep):
        return set()
    since = time.strftime("%Y%m%d_%H%M%S", time.localtime(spec["run_created"])).encode()
    found = _FOLDER.findall(os.fsencode("/".join(files.list_folder(folder))))
    return {name.decode() for made, name in found if made >= since}

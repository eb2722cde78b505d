"""The GPU time of a run, as its records give it, and the note of it that outlasts `rm`."""

import contextlib
import os
from typing import Any, Callable, Iterator, Mapping, Optional

from offsite.shared import files, paths
from offsite.shared.errors import OffsiteError
from offsite.shared.records.run_folder import Attempt, RunFolder
from offsite.shared.schema import IN_HOLD, Spec
from offsite.shared.shares import fraction_of
from offsite.shared.usage import LiveUse, RunUse

SIGNS_OF_LIFE = ("status.json", "log", "pulse", "gpu-use")


def use_of(run: RunFolder, count_all: Callable[[Spec], int] = lambda _: 0) -> RunUse:
    """`count_all` tells how many GPUs a run that waits for `all` would get."""
    latest, spans = run.latest(), []
    live: Optional[LiveUse] = None
    for attempt in [*(Attempt(run, number) for number in range(1, latest.number)), latest]:
        started, end = attempt.started(), attempt.end()
        since = started.get("at") if "keeper" in started else None
        if attempt is latest and not end:
            spec, deadline = attempt.spec, attempt.progress().get("deadline")
            limit = spec["job"]["time"] or (deadline - since if deadline and since else None)
            further = spec["last_attempt"] - attempt.number
            live = {"gpus": _gpus_of(attempt, count_all), "since": since, "limit": limit, "further": further}
        elif since:
            gpus = _gpus_of(attempt, count_all)
            if gpus:
                spans.append((since, max(since, _end_of(attempt, end["at"] if end else None)), gpus))
    return {"id": latest.spec["id"], "name": run.name, "attempt": latest.number, "spans": spans, "live": live}


def keep_use(root: str, project: str, run: RunFolder) -> None:
    """Before an ended run is removed. A damaged run must still go, and so must one on a full disk."""
    with contextlib.suppress(OffsiteError, OSError, KeyError, TypeError):
        use = use_of(run)
        if use["spans"]:
            files.make_private_folder(_folder(root, project))
            files.replace_json(os.path.join(_folder(root, project), "{id}.{attempt}".format_map(use)), use, sync=False)


def removed_since(root: str, project: str, since: float) -> Iterator[RunUse]:
    folder = _folder(root, project)
    for path in (os.path.join(folder, name) for name in files.list_folder(folder)):
        use = files.read_cache(path) if _written_at(path) >= since else None
        if use:
            yield use


def _folder(root: str, project: str) -> str:
    return os.path.join(paths.project_folder(root, project), "spent")


def _gpus_of(attempt: Attempt, count_all: Callable[[Spec], int]) -> float:
    spec, started = attempt.spec, attempt.started()
    # After a move, the last attempt's spec has the new host's target.
    is_on_machine = started.get("on_machine", bool(spec["target"]["machine_class"] and not spec["ran_at"]))
    if spec["scheduler"] == IN_HOLD or is_on_machine:
        return 0  # the hold or the machine counts
    asked = spec["gpus"]["count"] if spec["gpus"] else 0
    given = len(started.get("gpu_ids") or started.get("gpu_uuids") or [])
    count = given or (count_all(spec) if asked == "all" else asked)
    return count * _share_of(attempt) * spec["job"]["nodes"]


def _share_of(attempt: Attempt) -> float:
    """A cluster gives out whole GPUs, which the trials of one job divide among them."""
    fraction = fraction_of(attempt.spec["gpus"])
    handle: Mapping[str, Any] = (attempt.submission() or {}) if fraction else {}
    if "jobs" not in handle:  # no batch scheduler has it
        return fraction or 1
    return 1 / max(1, len(handle.get("pack", ())))


def _end_of(attempt: Attempt, recorded: Optional[float]) -> float:
    """The end of an attempt that was lost is recorded when somebody looks, which may be days later."""
    if recorded and os.path.exists(attempt.file("outcome.json")):
        return recorded
    last_sign = max(_written_at(attempt.file(name)) for name in SIGNS_OF_LIFE)
    return min(last_sign, recorded or last_sign)


def _written_at(path: str) -> float:
    try:
        return os.stat(path).st_mtime
    except OSError:
        return 0.0

"""A run's status as its records give it, and the copy of an ended run's status in summary.json."""

import contextlib
import os
import time
from typing import List, Optional

from offsite.agent.runs.spec import bucket_of
from offsite.agent.schedulers.base import JobObservation
from offsite.shared import agent_log, files, processes
from offsite.shared.commands.placeholders import fill_words
from offsite.shared.commands.words import split_command
from offsite.shared.records.labels import changes_of, labels_of
from offsite.shared.records.run_folder import FORMAT, UNARCHIVED, Attempt, RunFolder
from offsite.shared.schema import HOLD_COMMAND, End, RunStatus, Spec, Summary, Unarchived
from offsite.shared.shares import fraction_of

COMMAND_CHARACTERS = 4000  # that a status holds
MOVE_SECONDS = 60.0  # after which a move counts as abandoned, since an agent can outlive a cut link


def status_of(attempt: Attempt, observation: Optional[JobObservation] = None) -> RunStatus:
    spec, run = attempt.spec, attempt.run
    started, progress, end = attempt.started(), attempt.progress(), attempt.end()
    if end and end["next"]:
        return status_of(run.latest())
    observation = observation or JobObservation(True)
    ran = "keeper" in started
    is_explained = not ran or observation.reason in ("suspended", "node_silent")
    locations = spec["gang"].get("places", [spec["place"]])
    before = Attempt(run, attempt.number - 1).end() if attempt.number > spec["first_attempt"] else None
    labels = labels_of(attempt)
    status: RunStatus = {
        "id": spec["id"],
        "name": run.name if not spec["rank"] else spec["name"],
        "project": spec["project"],
        "state": progress.get("state", "preparing") if ran else "queued",
        "ended": False,
        "reason": observation.reason if is_explained else None,
        "message": observation.message if is_explained or observation.alive is None else None,
        "target": spec["place"]["target"],
        "host": spec["place"]["host"],
        "hosts": started.get("hosts") or [location["host"] for location in locations],
        "attempt": attempt.number,
        "exit_code": None,
        "gpu_ids": started.get("gpu_ids") if started.get("gpu_ids") is not None or not ran or spec["gpus"] else [],
        "gpu_fraction": fraction_of(spec["gpus"]),
        "job_id": started.get("job_id") or observation.job_id or progress.get("job_id"),
        "command_name": spec["command_name"],
        "tmux_name": None,
        "wandb_run_name": progress.get("wandb_run_name") or _earlier_wandb_name(attempt),
        "reachable": observation.alive is not None or end is not None,
        "created_at": spec["run_created"],
        "launched_at": spec["created"],
        "started_at": progress.get("running_at"),
        "ended_at": end["at"] if end else None,
        "deadline": None if end else progress.get("deadline"),
        "estimated_start": None if ran or end else observation.estimated_start,
        "last_attempt": spec["last_attempt"],
        "work_folder": spec["work"],
        "label": spec["label"],
        "settings": spec["settings"],
        "is_hold": spec["command"] == HOLD_COMMAND,
        "hold": spec["target"]["hold"]["name"] if spec["target"]["hold"] else None,
        "tags": labels["tags"],
        "note": labels["note"],
        # The client keeps these to itself.
        "_words": _words_of(spec),
        "_launch": spec["launch"],
        "_place": spec["place"],
        "_ranks": locations[1:],
        "_moved": run.top().moved(),
        "_follows": before["state"] if before else None,
    }
    if status["is_hold"] and not end:
        from offsite.agent.runs.holds import Hold

        status["_takes_runs"] = observation.alive is not False and not Hold(attempt).closing()
    if spec["pool"]:
        status["_pool"] = spec["pool"]
    if "moving" in started:
        status["_moving"] = started["moving"]
        status["_abandoned"] = (
            processes.is_alive(started["mover"]) is False or time.time() > started["at"] + MOVE_SECONDS
        )
    if spec["job"]["tmux"]:
        from offsite.agent.runs.tmux import session_name

        status["tmux_name"] = session_name(spec)
    status = {**with_end(status, end), "exit_code": end["exit_code"]} if end else status
    bucket = bucket_of(spec)
    lack: Optional[Unarchived] = files.read_cache(attempt.file(UNARCHIVED)) if bucket and end else None
    if lack:
        status.update({"_unarchived": True, "message": " ".join(filter(None, [status["message"], lack["message"]]))})
    return {**status, "_bucket": bucket} if bucket else status


def with_end(status: RunStatus, end: End) -> RunStatus:
    return {**status, "ended": True, "state": end["state"], "reason": end["reason"], "message": end["message"]}


def with_metric(run: RunFolder, status: RunStatus) -> RunStatus:
    """Adds the name of the job's metric, its last reading, and whether `max` or `min` is best."""
    with agent_log.logged("reading a run's metric"):  # which must not hide the run, or keep its end from being told
        has_run = status["started_at"] or status["attempt"] > 1
        metric = run.latest().spec["job"]["metric"] if has_run else None
        if metric:
            from offsite.agent.metrics.latest import last_reading
            from offsite.shared.metrics.readings import split_metric

            reading = last_reading(run.latest(), metric)
            if reading:
                return {**status, "_metric": [reading[0][:200], repr(reading[1]), split_metric(metric)[1] or "min"]}
    return {**status, "_metric": None}


def cached_status(run: RunFolder) -> Optional[RunStatus]:
    """It holds until the next slot is taken, or its labels change."""
    summary = _summary_of(run)
    return {**summary["view"], "name": run.name} if summary and summary.get("labels") == changes_of(run) else None


def summarise(run: RunFolder) -> RunStatus:
    """The status of an ended run, which is also cached so that listing thousands reads one file for each."""
    run.identity()  # refuses a newer format before anything is written
    top, labels = run.top().number, changes_of(run)
    status = with_metric(run, status_of(run.latest()))
    if status["ended"] and not status["_moved"] and "_moving" not in status:
        with contextlib.suppress(OSError):
            # A listing takes the file's time for that of the run's end, so a newer version keeps it.
            before = os.stat(run.summary) if _summary_of(run) else None
            summary = Summary(format=FORMAT, top=top, view=status, labels=labels)
            files.replace_json(run.summary, summary, sync=False)
            if before:
                os.utime(run.summary, ns=(before.st_atime_ns, before.st_mtime_ns))
    return status


def _summary_of(run: RunFolder) -> Optional[Summary]:
    summary: Optional[Summary] = files.read_cache(run.summary)
    return summary if summary and summary.get("format") == FORMAT and run.numbers()[-1:] == [summary["top"]] else None


def _words_of(spec: Spec) -> List[str]:
    """With the user's own placeholders filled. Those such as {{id}} would make every run look different."""
    words, room = [], COMMAND_CHARACTERS
    for word in fill_words(split_command(spec["command"]), spec["vars"], spec["words"]):
        if room > 0:
            words.append(word[:room])
        room -= len(word) + 1
    return words


def _earlier_wandb_name(attempt: Attempt) -> Optional[str]:
    earlier = (Attempt(attempt.run, number).progress() for number in range(attempt.number - 1, 0, -1))
    return next(filter(None, (progress.get("wandb_run_name") for progress in earlier)), None)

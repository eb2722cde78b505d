"""A run's status as its records give it, and the copy of an ended run's status in summary.json."""

import contextlib
from typing import Optional

from offsite.agent.schedulers.base import JobObservation
from offsite.shared import files
from offsite.shared.records.run_folder import FORMAT, Attempt, RunFolder
from offsite.shared.schema import End, RunStatus, Summary


def status_of(attempt: Attempt, observation: Optional[JobObservation] = None) -> RunStatus:
    spec, run = attempt.spec, attempt.run
    started, progress, end = attempt.started(), attempt.progress(), attempt.end()
    if end and end["next"]:
        return status_of(run.latest())
    observation = observation or JobObservation(True)
    ran = "keeper" in started
    locations = spec["gang"].get("places", [spec["place"]])
    before = Attempt(run, attempt.number - 1).end() if attempt.number > spec["first_attempt"] else None
    status: RunStatus = {
        "id": spec["id"],
        "name": run.name if not spec["rank"] else spec["name"],
        "project": spec["project"],
        "state": progress.get("state", "preparing") if ran else "queued",
        "ended": False,
        "reason": None if ran else observation.reason,
        "message": observation.message if not ran or observation.alive is None else None,
        "target": spec["place"]["target"],
        "host": spec["place"]["host"],
        "hosts": started.get("hosts") or [location["host"] for location in locations],
        "attempt": attempt.number,
        "exit_code": None,
        "gpu_ids": started.get("gpu_ids") if started.get("gpu_ids") is not None or not ran or spec["gpus"] else [],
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
        # The client keeps these to itself.
        "_launch": spec["launch"],
        "_place": spec["place"],
        "_ranks": locations[1:],
        "_moved": run.top().moved(),
        "_follows": before["state"] if before else None,
    }
    if spec["job"]["tmux"]:
        from offsite.agent.runs.tmux import session_name

        status["tmux_name"] = session_name(spec)
    return {**with_end(status, end), "exit_code": end["exit_code"]} if end else status


def with_end(status: RunStatus, end: End) -> RunStatus:
    return {**status, "ended": True, "state": end["state"], "reason": end["reason"], "message": end["message"]}


def cached_status(run: RunFolder) -> Optional[RunStatus]:
    """It holds until the next slot is taken."""
    summary: Optional[Summary] = files.read_cache(run.summary)
    if not summary or summary.get("format") != FORMAT or run.numbers()[-1:] != [summary["top"]]:
        return None
    return {**summary["view"], "name": run.name}


def summarise(run: RunFolder) -> RunStatus:
    """The status of an ended run, which is also cached so that listing thousands reads one file for each."""
    run.identity()  # refuses a newer format before anything is written
    top = run.top().number
    status = status_of(run.latest())
    if status["ended"] and not status["_moved"]:
        with contextlib.suppress(OSError):
            files.replace_json(run.summary, Summary(format=FORMAT, top=top, view=status), sync=False)
    return status


def _earlier_wandb_name(attempt: Attempt) -> Optional[str]:
    earlier = (Attempt(attempt.run, number).progress() for number in range(attempt.number - 1, 0, -1))
    return next(filter(None, (progress.get("wandb_run_name") for progress in earlier)), None)

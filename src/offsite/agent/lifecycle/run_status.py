"""What is true of runs now: their records, checked against their schedulers."""

import contextlib
import os
from typing import Dict, List, Optional, Sequence, Tuple

from offsite.agent.schedulers import scheduler_of
from offsite.agent.schedulers.base import JobObservation
from offsite.shared import files, processes
from offsite.shared.errors import OffsiteError, as_error
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import FORMAT, Attempt, RunFolder
from offsite.shared.wire import Json


def observe(runs: Sequence[RunFolder]) -> List[Json]:
    """One view for each run. An attempt that is proven gone gets its end recorded. Nothing is started."""
    views: Dict[str, Json] = {}
    live: Dict[Tuple[str, str], List[Attempt]] = {}
    for run in runs:
        try:
            summary = _summary(run)
            attempt = None if summary else run.latest()
            if attempt is None or attempt.end():
                views[run.path] = summary or summarise(run)
            elif attempt.submission() is None and processes.is_alive(attempt.spec["launcher"]):
                views[run.path] = status_of(attempt, JobObservation(True, "Being submitted.", reason="submitting"))
            else:
                live.setdefault((attempt.spec["scheduler"], attempt.spec["place"]["target"]), []).append(attempt)
        except (OffsiteError, KeyError, TypeError) as error:
            views[run.path] = _unreadable(run, error)
    for attempts in live.values():
        try:
            observations = scheduler_of(attempts[0].spec).observe(attempts)
        except OffsiteError as error:
            observations = [JobObservation(None, " ".join([error.fact, error.evidence]).strip())] * len(attempts)
        for attempt, observation in zip(attempts, observations):
            views[attempt.run.path] = _settled(attempt, observation)
    return [views[run.path] for run in runs]


def status_of(attempt: Attempt, observation: Optional[JobObservation] = None) -> Json:
    spec, run = attempt.spec, attempt.run
    started, status, end = attempt.started(), attempt.progress(), attempt.end()
    if end and end["next"]:
        return status_of(run.latest())
    observation = observation or JobObservation(True)
    ran = "keeper" in started
    hosts = [place["host"] for place in spec["gang"].get("places", [spec["place"]])]
    view = {
        "id": spec["id"],
        "name": run.name if not spec["rank"] else spec["name"],
        "project": spec["project"],
        "state": status.get("state", "preparing") if ran else "queued",
        "ended": end is not None,
        "reason": None if ran else observation.reason,
        "message": observation.message if not ran or observation.alive is None else None,
        "target": spec["place"]["target"],
        "host": spec["place"]["host"],
        "hosts": started.get("hosts") or hosts,
        "attempt": attempt.number,
        "exit_code": None,
        "gpu_ids": started.get("gpu_ids") if started.get("gpu_ids") is not None or not ran or spec["gpus"] else [],
        "job_id": started.get("job_id") or observation.job_id or status.get("job_id"),
        "command_name": spec["command_name"],
        "tmux_name": None,
        "wandb_run_name": status.get("wandb_run_name") or _earlier_wandb_name(attempt),
        "reachable": observation.alive is not None or end is not None,
        "created_at": spec["run_created"],
        "launched_at": spec["created"],
        "started_at": status.get("running_at"),
        "ended_at": end and end["at"],
        "deadline": None if end else status.get("deadline"),
        "estimated_start": None if ran or end else observation.estimated_start,
        "last_attempt": spec["last_attempt"],
        "work_folder": spec["work"],
        "label": spec.get("label"),
        "settings": spec.get("settings"),
        # The client keeps these to itself.
        "_launch": spec["launch"],
        "_place": spec["place"],
        "_ranks": spec["gang"].get("places", [])[1:],
        "_moved": run.top().moved(),
        "_follows": _state_before(attempt),
    }
    if spec["job"]["tmux"]:
        from offsite.agent.runs.tmux import session_name

        view["tmux_name"] = session_name(spec)
    if end:
        view.update({field: end[field] for field in ("state", "reason", "message", "exit_code")})
    return view


def _settled(attempt: Attempt, observation: JobObservation) -> Json:
    try:
        if observation.alive is False:
            from . import crashes
            from .ending import conclude_vanished

            if observation.job_id and not attempt.end():
                attempt.update_progress(job_id=observation.job_id)
            conclude_vanished(attempt, crashes.explain(attempt) or observation.end)
            return status_of(attempt.run.latest())
    except OSError as error:
        end = attempt.outcome() or observation.end or make_end("lost")
        message = "{} Its end could not be recorded: {}".format(end["message"] or "", error).strip()
        return dict(status_of(attempt), state=end["state"], reason=end["reason"], message=message, ended=True)
    except OffsiteError:
        raise
    except Exception as error:  # one run must not hide the host's others
        return dict(status_of(attempt), state="failed", reason="internal", message=str(as_error(error)), ended=True)
    return status_of(attempt, observation)


def _summary(run: RunFolder) -> Optional[Json]:
    """The cached view of an ended run, which holds until the next slot is taken."""
    summary = files.read_cache(run.summary)
    if not summary or summary.get("format") != FORMAT or run.numbers()[-1:] != [summary["top"]]:
        return None
    return dict(summary["view"], name=run.name)


def summarise(run: RunFolder) -> Json:
    """The view of an ended run, which is also cached so that listing thousands reads one file for each."""
    run.identity()  # refuses a newer format before anything is written
    top = run.top().number
    view = status_of(run.latest())
    if view["ended"] and not view["_moved"]:
        with contextlib.suppress(OSError):
            files.replace_json(run.summary, {"format": FORMAT, "top": top, "view": view}, sync=False)
    return view


def _unreadable(run: RunFolder, error: Exception) -> Json:
    """Its state is unknown, which is not the same as ended."""
    problem = error if isinstance(error, OffsiteError) else run.damaged(as_error(error).evidence)
    identity = files.read_cache(os.path.join(run.path, "run.json")) or {}
    return {
        "id": identity.get("id"),
        "name": run.name,
        "project": identity.get("project"),
        "created_at": identity.get("created"),
        "reason": problem.code,
        "message": str(problem),
        "reachable": True,
        "_unreadable": True,
    }


def _state_before(attempt: Attempt) -> Optional[str]:
    """How the attempt before it in the same launch ended."""
    if attempt.number <= attempt.spec["first_attempt"]:
        return None
    return (Attempt(attempt.run, attempt.number - 1).end() or {}).get("state")


def _earlier_wandb_name(attempt: Attempt) -> Optional[str]:
    earlier = (Attempt(attempt.run, number).progress() for number in range(attempt.number - 1, 0, -1))
    return next(filter(None, (status.get("wandb_run_name") for status in earlier)), None)

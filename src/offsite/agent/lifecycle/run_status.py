"""What is true of runs now: their records, checked against their schedulers."""

from typing import Dict, List, Sequence, Tuple, cast

from offsite.agent.schedulers import scheduler_of
from offsite.agent.schedulers.base import JobObservation
from offsite.shared import processes
from offsite.shared.errors import OffsiteError, as_error
from offsite.shared.records.endings import end_by_error, make_end
from offsite.shared.records.run_folder import Attempt, RunFolder
from offsite.shared.schema import BEING_SUBMITTED, RunStatus

from .summary import cached_status, status_of, summarise, with_end


def observe(runs: Sequence[RunFolder]) -> List[RunStatus]:
    """One status for each run. An attempt that is proven gone gets its end recorded. Nothing is started."""
    statuses: Dict[str, RunStatus] = {}
    live: Dict[Tuple[str, str], List[Attempt]] = {}
    for run in runs:
        try:
            cached = cached_status(run)
            attempt = None if cached else run.latest()
            if attempt is None or attempt.end():
                statuses[run.path] = cached or summarise(run)
            elif attempt.submission() is None and processes.is_alive(attempt.spec["launcher"]):
                statuses[run.path] = status_of(attempt, JobObservation(True, BEING_SUBMITTED, reason="submitting"))
            else:
                live.setdefault((attempt.spec["scheduler"], attempt.spec["place"]["target"]), []).append(attempt)
        except (OffsiteError, KeyError, TypeError) as error:
            statuses[run.path] = _unreadable(run, error)
    waiting = [attempt for attempts in live.values() for attempt in attempts if attempt.awaits_others()]
    if waiting:
        from . import needs

        verdicts = needs.check_waiting(waiting)
    for attempts in live.values():
        try:
            observations = scheduler_of(attempts[0].spec).observe(attempts)
        except OffsiteError as error:
            observations = [JobObservation(None, " ".join([error.fact, error.evidence]).strip())] * len(attempts)
        for attempt, observation in zip(attempts, observations):
            read = _record_end if observation.alive is False else status_of
            statuses[attempt.run.path] = read(attempt, observation)
    for attempt in waiting:
        status = statuses[attempt.run.path]
        if status["state"] == "queued":
            statuses[attempt.run.path] = needs.with_wait(status, attempt, verdicts[attempt.spec["launch"]])
    return [statuses[run.path] for run in runs]


def _record_end(attempt: Attempt, observation: JobObservation) -> RunStatus:
    try:
        from . import crashes, ending

        if observation.job_id and not attempt.end():
            attempt.update_progress(job_id=observation.job_id)
        ending.conclude_vanished(attempt, crashes.explain(attempt) or observation.end)
        return status_of(attempt.run.latest())
    except OSError as error:
        end = attempt.outcome() or observation.end or make_end("lost")
        message = f"{end['message'] or ''} Its end could not be recorded: {error}".strip()
        return with_end(status_of(attempt), {**end, "message": message})
    except OffsiteError:
        raise
    except Exception as error:  # one run must not hide the host's others
        return with_end(status_of(attempt), end_by_error(as_error(error)))


def _unreadable(run: RunFolder, error: Exception) -> RunStatus:
    """Its state is unknown, which is not the same as ended. The client fills in the other keys with None."""
    problem = error if isinstance(error, OffsiteError) else run.damaged(as_error(error).evidence)
    identity = run.identity_if_sound() or None
    status = {
        "id": identity and identity.get("id"),
        "name": run.name,
        "project": identity and identity.get("project"),
        "created_at": identity and identity.get("created"),
        "ended": None,
        "reason": problem.code,
        "message": str(problem),
        "reachable": True,
        "_unreadable": True,
    }
    return cast(RunStatus, status)

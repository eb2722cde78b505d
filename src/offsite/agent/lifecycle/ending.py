"""Ends an attempt: clears its node, saves its results, decides whether another follows, and records it."""

import contextlib
import os
import time
from typing import Optional

from offsite.agent import environments
from offsite.agent.results.checkpoints import blame_checkpoint, why_not_resumable
from offsite.agent.runs.spec import marker_of
from offsite.agent.schedulers import scheduler_of
from offsite.shared import files, processes
from offsite.shared.errors import OffsiteError, as_error
from offsite.shared.records.endings import ending_of, make_end
from offsite.shared.records.run_folder import Attempt, read_secrets
from offsite.shared.schema import End
from offsite.shared.wire import Json

from . import run_status

REMOVAL_SECONDS = 5.0  # well within the time that a client waits for an answer


def with_verdict(attempt: Attempt, end: End) -> Json:
    """Adds `next`: whether another attempt follows."""
    spec = attempt.spec
    if "next" in end:
        return end
    retried_by = ending_of(end["reason"]).retried_by
    is_retried = "host" in retried_by or ("scheduler" in retried_by and scheduler_of(spec).queues_attempts)
    has_more = attempt.number < spec["last_attempt"]
    blamed = blame_checkpoint(attempt, end)
    if blamed:
        return blamed
    if not has_more or not is_retried:
        return dict(end, next=False)
    why = end["state"] == "timed_out" and why_not_resumable(attempt)
    if why:
        return dict(end, reason="no_checkpoint", message="{} {}".format(end["message"], why), next=False)
    return dict(end, next=True)


def outcome(attempt: Attempt, fallback: End) -> Json:
    """What the supervisor saw, if it lived to write it down."""
    stop = attempt.stop_requested()
    written = attempt.outcome()
    end = with_verdict(attempt, written or (fallback if "next" in fallback else stop or fallback))
    return dict(stop, exit_code=end["exit_code"], next=False) if stop and end["next"] else end


def clear_node(attempt: Attempt, own_descendants: bool) -> None:
    # Before, because a client under sudo ends only with its container, and after, for one that was being made.
    _remove_containers(attempt)
    survivors = processes.kill_all(marker_of(attempt.spec, attempt.number), own_descendants)
    if own_descendants:
        processes.reap()
    if survivors:
        attempt.note(f"Processes {sorted(survivors)} would not die, and may still hold GPUs.")
    _remove_containers(attempt)


def _remove_containers(attempt: Attempt) -> None:
    try:
        environments.clean_up(attempt)
    except Exception as error:
        attempt.note(f"A container may be left: {as_error(error)}")


def conclude_vanished(attempt: Attempt, explanation: Optional[End]) -> Optional[Json]:
    """For an attempt that is proven gone and has no end. None while someone else is copying its results."""
    if not attempt.withdraw():
        keeper = attempt.started().get("keeper") or {}
        if processes.is_alive(keeper) is not None:
            clear_node(attempt, own_descendants=False)
    fallback = explanation or make_end("node_lost", "The job ended without leaving a record.")
    files.remove(attempt.file("reserve"))
    if not _has_results_to_save(attempt) and not _has_code_to_remove(attempt):
        return conclude(attempt, fallback)
    from offsite.agent.runs.saving_lock import turn_to_save

    # A copy can take hours. Removing code is brief, and until it is done the attempt would read as running.
    with turn_to_save(attempt, 0.0 if _has_results_to_save(attempt) else REMOVAL_SECONDS) as is_ours:
        return conclude(attempt, fallback) if is_ours else attempt.end()


def conclude(attempt: Attempt, fallback: End, cancel_rest: bool = True) -> Json:
    """Safe to call twice, and from two hosts: the first end to be written stands."""
    end = attempt.end()
    if end:
        return end
    spec = attempt.spec
    end = outcome(attempt, fallback)
    if _has_results_to_save(attempt):
        end = _save_results(attempt, end)
    # A cloud machine that is going down needs its last seconds for the upload.
    is_going = end["reason"] in ("preempted", "machine_gone") and not scheduler_of(spec).queues_attempts
    if _has_code_to_remove(attempt) and not is_going:
        _remove_code(attempt)
    secrets = {}
    if not end["next"]:
        secrets = read_secrets(attempt) if spec["job"]["notify"] else {}
        _let_go(attempt, cancel_rest)
    files.remove(attempt.file("reserve"))  # makes room for the record on a full disk
    if files.create_json(attempt.file("end.json"), dict(end, at=time.time())) and not end["next"]:
        _announce(attempt, secrets)
    return attempt.end() or end


def _has_results_to_save(attempt: Attempt) -> bool:
    spec = attempt.spec
    is_wanted = spec["rank"] == 0 and bool(spec["fixed_output"] or spec["archive"])
    return is_wanted and not attempt.started().get("withdrawn")


def _has_code_to_remove(attempt: Attempt) -> bool:
    return bool(attempt.spec["snapshot"]) and "keeper" in attempt.started()


def _remove_code(attempt: Attempt) -> None:
    """Before the end is recorded, because from then on the next attempt may be laying the code out."""
    from offsite.agent.results.code_removal import remove_code

    try:
        if not attempt.end():
            remove_code(attempt)
    except Exception as error:
        attempt.note("A copy of the code is left in {}: {}".format(attempt.spec["work"], as_error(error)))


def _save_results(attempt: Attempt, end: End) -> Json:
    spec = attempt.spec
    try:
        if spec["fixed_output"]:
            from . import fixed_output

            fixed_output.copy_history(attempt)
        if spec["archive"]:
            from offsite.agent.results import listing

            listing.archive(spec, attempt.run.path)
    except Exception as error:
        problem = "The results are in {}, but copying them failed. {}".format(spec["work"], as_error(error))
        attempt.note(problem)
        return dict(end, message=" ".join(filter(None, [end["message"], problem])))
    return end


def _let_go(attempt: Attempt, cancel_rest: bool) -> None:
    spec = attempt.spec
    files.remove(attempt.run.secrets_file(spec["launch"]))
    if spec["job"]["tmux"]:
        from offsite.agent.runs import tmux

        tmux.close_session(attempt)
    if spec["fixed_output"] and spec["rank"] == 0:
        from . import fixed_output

        fixed_output.unlock(attempt)
    if cancel_rest and spec["rank"] == 0 and attempt.number < spec["last_attempt"]:
        # If this fails, each waiting job still exits when it finds a final end.
        with contextlib.suppress(OffsiteError):
            scheduler_of(spec).cancel([attempt], running_too=False)


def _announce(attempt: Attempt, secrets: Json) -> None:
    view = run_status.summarise(attempt.run)
    if attempt.spec["job"]["notify"] and attempt.spec["rank"] == 0:
        from offsite.shared import notify

        try:
            notify.announce(attempt.spec["job"]["notify"], view, dict(os.environ, **secrets))
        except Exception as error:
            attempt.note(f"The notification was not sent. {as_error(error)}")

"""Ends an attempt: clears its node, saves its results, decides whether another follows, and records it."""

import contextlib
import json
import os
import time
from typing import TYPE_CHECKING, ContextManager, Dict, Iterator, Optional

from offsite.agent import environments
from offsite.agent.results.checkpoints import blame_checkpoint, why_not_resumable
from offsite.agent.runs.spec import bucket_of, marker_of
from offsite.agent.runs.turns import take_turn
from offsite.agent.schedulers import scheduler_of
from offsite.shared import agent_log, files, processes
from offsite.shared.errors import OffsiteError, as_error
from offsite.shared.logs.lines import cause_code
from offsite.shared.records.endings import end_by_error, make_end, who_retries
from offsite.shared.records.run_folder import Attempt, RunFolder, read_secrets
from offsite.shared.schema import End, OutputLock
from offsite.shared.tree.entries import OUTPUT_LOCK

from .summary import summarise

if TYPE_CHECKING:
    from .archiving import Archiver

REMOVAL_SECONDS = 5.0  # well within the time that a client waits for an answer


def with_next(attempt: Attempt, end: End) -> End:
    """Adds `next`: whether another attempt follows."""
    if "next" in end:
        return end
    end = blame_checkpoint(attempt, end) or end  # which rules out another attempt if there is no earlier checkpoint
    retriers = who_retries(end["reason"], attempt.number, attempt.spec["last_attempt"]) if end.get("next", True) else ()
    follows = "host" in retriers or ("scheduler" in retriers and scheduler_of(attempt.spec).queues_attempts)
    follows = follows or _is_retry_wanted(attempt, end)
    may_overwrite = follows or (retriers and "running_at" in attempt.progress())
    why = may_overwrite and end["state"] == "timed_out" and why_not_resumable(attempt)
    if why:
        return {**end, **make_end("no_checkpoint", f"{end['message']} {why}", end["exit_code"]), "next": False}
    return {**end, "next": follows}


def _is_retry_wanted(attempt: Attempt, end: End) -> bool:
    """Whether `retry_on` names the exit status of a failure, or its cause."""
    spec, reason = attempt.spec, end["reason"]
    wanted = spec["job"]["retry_on"]
    if not wanted or attempt.number >= spec["last_attempt"] or "next" in end or "keeper" not in attempt.started():
        return False
    if end["state"] != "failed":
        return reason == "vanished" and reason in wanted
    return str(end["exit_code"]) in wanted or cause_of(attempt, end) in wanted


def cause_of(attempt: Attempt, failure: End) -> str:
    """The word by which `show` names it."""
    if failure["reason"] == "exited":
        return cause_code(attempt.log, failure["exit_code"], files.free_bytes(attempt.spec["output"]))
    return "missing_command" if failure["reason"] == "command_not_found" else failure["reason"]


def outcome(attempt: Attempt, fallback: End) -> End:
    """What the supervisor saw, if it lived to write it down."""
    stop = attempt.stop_requested()
    end = with_next(attempt, attempt.outcome() or (fallback if "next" in fallback else stop or fallback))
    return {**stop, "exit_code": end["exit_code"], "next": False} if stop and end["next"] else end


def clear_node(attempt: Attempt, own_descendants: bool) -> None:
    # Before, because a client under sudo ends only with its container, and after, for one that was being made.
    with _noting_failure(attempt, "A container may be left:"):
        environments.clean_up(attempt)
    survivors = processes.kill_all(marker_of(attempt.spec, attempt.number), own_descendants)
    if own_descendants:
        processes.reap()
    if survivors:
        attempt.note(f"Processes {sorted(survivors)} would not die, and may still hold GPUs.")
    with _noting_failure(attempt, "A container may be left:"):
        environments.clean_up(attempt)


def conclude_after_error(attempt: Attempt, error: Exception) -> None:
    """For the dispatcher or the keeper that met the error while it was in charge of the attempt."""
    hide_secrets(attempt)
    if isinstance(error, (OffsiteError, OSError)):
        agent_log.record(error)
    else:
        # Not under this process's name: a dispatcher lives on, and has other runs.
        agent_log.record(error, "crash of " + " ".join(attempt.arguments))
    end: End = {**end_by_error(as_error(error)), "next": False}
    with agent_log.logged("ending an attempt after an error"):
        while attempt.is_followed() and not scheduler_of(attempt.spec).queues_attempts:
            attempt = attempt.follow_on()
        is_ours = attempt.started().get("keeper") == processes.identify()
        if not is_ours and not attempt.withdraw():
            return  # another keeper runs it
        if attempt.spec["leader_folder"]:  # rank 0 would take it for a lost node
            Attempt(RunFolder(attempt.spec["leader_folder"]), attempt.number).request_stop(end)
        if is_ours:
            clear_node(attempt, own_descendants=True)
        recorded = conclude(attempt, end)
        if recorded["reason"] != end["reason"]:  # the job had ended by itself
            attempt.note(str(end["message"]))
        if recorded["next"] and not scheduler_of(attempt.spec).queues_attempts and attempt.follow_on().withdraw():
            conclude(attempt.follow_on(), end)


def hide_secrets(attempt: Attempt) -> None:
    with contextlib.suppress(OffsiteError, OSError, ValueError):
        read_secrets(attempt)


def conclude_vanished(attempt: Attempt, explanation: Optional[End]) -> Optional[End]:
    """For an attempt that is proven gone and has no end. None while someone else is copying its results."""
    if not attempt.withdraw():
        keeper = attempt.started().get("keeper")
        if keeper and processes.is_alive(keeper) is not None:
            clear_node(attempt, own_descendants=False)
    fallback = explanation or make_end("node_lost", "The job ended without leaving a record.")
    files.remove(attempt.file("reserve"))
    has_to_copy = _has_results_to_save(attempt) or _has_to_upload(attempt)
    if not has_to_copy and not _has_code_to_remove(attempt):
        return conclude(attempt, fallback)
    # A copy can take hours. Removing code is brief, and until it is done the attempt would read as running.
    with turn_to_save(attempt, 0.0 if has_to_copy else REMOVAL_SECONDS) as is_ours:
        return conclude(attempt, fallback) if is_ours else attempt.end()


def conclude(attempt: Attempt, fallback: End, cancel_rest: bool = True) -> End:
    """Safe to call twice, and from two hosts: the first end to be written stands."""
    end = attempt.end()
    if end:
        return end
    spec = attempt.spec
    end = outcome(attempt, fallback)
    # A cloud machine that is going down needs its last seconds for the upload.
    is_going = end["reason"] in ("preempted", "machine_gone") and not scheduler_of(spec).queues_attempts
    removes_code = _has_code_to_remove(attempt) and not is_going
    if removes_code:
        _remove_code(attempt, only_after_power_cut=True)  # or what that emptied would be saved as results
    if _has_results_to_save(attempt):
        end = _save_results(attempt, end)
    archiver = archiver_for(attempt) if _has_to_upload(attempt) else None
    if archiver:
        end = archiver.finish(end)
    if removes_code:
        _remove_code(attempt)
    if os.path.exists(attempt.run.secrets_file(spec["launch"])) and os.path.exists(attempt.log):
        from offsite.shared.logs.secret_spans import keep_spans

        with agent_log.logged("finding the secrets in a log"):
            keep_spans(attempt)
    secrets = {}
    if not end["next"]:
        secrets = read_secrets(attempt) if spec["job"]["notify"] else {}
        release_launch(attempt, cancel_rest)
    files.remove(attempt.file("reserve"))  # makes room for the record on a full disk
    if files.create_json(attempt.file("end.json"), {**end, "at": time.time()}) and not end["next"]:
        _announce(attempt, secrets)
    return attempt.end() or end


def turn_to_save(attempt: Attempt, patience: float = 0.0) -> ContextManager[bool]:
    """Chooses who copies the results of an attempt that was found gone, since many may find it so."""
    return take_turn(attempt.file("saving"), patience)


def _has_results_to_save(attempt: Attempt) -> bool:
    spec = attempt.spec
    is_wanted = spec["rank"] == 0 and bool(spec["fixed_output"] or spec["archive"])
    return is_wanted and not attempt.started().get("withdrawn")


def archiver_for(attempt: Attempt) -> "Optional[Archiver]":
    if not bucket_of(attempt.spec):
        return None
    from .archiving import Archiver

    return Archiver.of(attempt)


def _has_to_upload(attempt: Attempt) -> bool:
    """The bucket knows nothing of a run that never started."""
    return bool(bucket_of(attempt.spec)) and (attempt.number > 1 or "keeper" in attempt.started())


def _has_code_to_remove(attempt: Attempt) -> bool:
    return bool(attempt.spec["snapshot"]) and "keeper" in attempt.started()


def _remove_code(attempt: Attempt, only_after_power_cut: bool = False) -> None:
    """Before the end is recorded, because from then on the next attempt may be laying the code out."""
    from offsite.agent.results.code_removal import may_have_lost_power, remove_code

    with _noting_failure(attempt, f"A copy of the code is left in {attempt.spec['work']}:"):
        if not attempt.end() and (not only_after_power_cut or may_have_lost_power(attempt)):
            remove_code(attempt)


def _save_results(attempt: Attempt, end: End) -> End:
    spec = attempt.spec
    try:
        if spec["fixed_output"]:
            _copy_history(attempt)
        if spec["archive"]:
            from offsite.agent.results import listing

            listing.archive(spec, attempt.run.path)
    except Exception as error:
        problem = f"The results are in {spec['work']}, but copying them failed. {as_error(error)}"
        attempt.note(problem)
        return {**end, "message": " ".join(filter(None, [end["message"], problem]))}
    return end


def _copy_history(attempt: Attempt) -> None:
    """A fixed output folder keeps each attempt's log and settings."""
    import shutil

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


def release_launch(attempt: Attempt, cancel_rest: bool) -> None:
    spec = attempt.spec
    files.remove(attempt.run.secrets_file(spec["launch"]))
    if spec["job"]["tmux"]:
        from offsite.agent.runs import tmux

        tmux.close_session(attempt)
    if spec["fixed_output"] and spec["rank"] == 0:
        lock = os.path.join(spec["output"], OUTPUT_LOCK)
        holder: Optional[OutputLock] = files.read_cache(lock)
        if holder and holder.get("launch") == spec["launch"] and holder.get("run") == attempt.run.path:
            with contextlib.suppress(OSError):
                os.unlink(lock)
    if cancel_rest and spec["rank"] == 0 and attempt.number < spec["last_attempt"]:
        # If this fails, each waiting job still exits when it finds a final end.
        with contextlib.suppress(OffsiteError):
            scheduler_of(spec).cancel([attempt], running_too=False)


def _announce(attempt: Attempt, secrets: Dict[str, str]) -> None:
    status = summarise(attempt.run)
    if attempt.spec["job"]["notify"] and attempt.spec["rank"] == 0:
        from offsite.shared import notify

        with _noting_failure(attempt, "The notification was not sent."):
            notify.announce(attempt.spec["job"]["notify"], status, {**os.environ, **secrets})


@contextlib.contextmanager
def _noting_failure(attempt: Attempt, consequence: str) -> Iterator[None]:
    """The end is recorded whatever becomes of such a step."""
    try:
        yield
    except Exception as error:
        attempt.note(f"{consequence} {as_error(error)}")

"""Holds an attempt's allocation, and cleans up after it whatever becomes of its supervisor."""

import contextlib
import json
import os
import select
import signal
import time
from typing import Callable, List, Optional, Set

from offsite.agent.lifecycle import crashes, ending
from offsite.agent.runs.needs import dependants_of
from offsite.agent.runs.shared_disk import disk_delay
from offsite.agent.schedulers import scheduler_of
from offsite.agent.schedulers.base import Allocation
from offsite.shared import agent_log, files, processes
from offsite.shared.errors import OffsiteError, as_error, internal_error
from offsite.shared.records.endings import end_by_error, make_end
from offsite.shared.records.run_folder import Attempt, RunFolder
from offsite.shared.schema import End, Started

from . import supervisor, watchdog
from .rank_group import Rendezvous, await_ranks

SAMPLE_SECONDS = 30.0
SETTLING_SECONDS = 30.0
PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
FAULTS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


def main(arguments: List[str]) -> int:
    for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    path, wanted, launch = arguments
    attempt = _await_turn(RunFolder(path), int(wanted), launch)
    if attempt and attempt.spec["needs"]:
        from .waiter import await_needs

        # The scheduler has done the waiting. What remains is for the end of another job to show on this node's disk.
        await_needs([attempt], patience=2 * disk_delay(path) + SETTLING_SECONDS)
        attempt = Attempt(attempt.run, attempt.number)
    return keep(attempt) if attempt and belongs_to(attempt, launch) and not attempt.spec["needs"] else 0


def belongs_to(attempt: Attempt, launch: str) -> bool:
    """False if the launch was undone, or the run removed."""
    try:
        return attempt.spec["launch"] == launch
    except OffsiteError:
        return False


def keep(
    attempt: Attempt, allocation: Optional[Allocation] = None, on_record: Optional[Callable[[], None]] = None
) -> int:
    """Runs the attempt, and those after it unless the scheduler does. Returns a status for the scheduler."""
    try:
        ending.hide_secrets(attempt)
        allocation = allocation or scheduler_of(attempt.spec).allocate(attempt)
        return _keep(attempt, allocation, on_record) if allocation else 0
    except Exception as error:
        ending.conclude_after_error(attempt, error)
        return 1


def _keep(attempt: Attempt, allocation: Allocation, on_record: Optional[Callable[[], None]]) -> int:
    scheduler = scheduler_of(attempt.spec)
    processes.adopt_orphans()
    rendezvous = Rendezvous(attempt.spec, allocation)
    while True:
        started: Started = {"keeper": processes.identify(), "hosts": allocation.hosts, "job_id": allocation.job_id}
        started.update({"gpu_ids": allocation.gpu_ids, "gpu_uuids": allocation.gpu_uuids})
        started["on_machine"] = bool(attempt.spec["target"]["machine_class"])
        ours = attempt.claim_start({**started, "leader": rendezvous.leader} if rendezvous.leader else started)
        if on_record:
            on_record()
            on_record = None
        if not ours:
            return 0
        watcher = watchdog.start(attempt)
        fallback = _supervised(attempt, allocation, rendezvous)
        ending.clear_node(attempt, own_descendants=True)  # which kills the watchdog too
        watcher.communicate()
        # Ranks that gave their GPUs back between attempts might never all hold them again.
        holds_on = rendezvous.size > 1 and ending.outcome(attempt, fallback)["next"]
        if not holds_on:
            allocation.release()
        end = ending.conclude(attempt, fallback)
        if not end["next"] and dependants_of(attempt.run):
            from offsite.agent.lifecycle.needs import end_dependants

            end_dependants([attempt.run])
        if not end["next"] or scheduler.queues_attempts:
            status = end["exit_code"] or (0 if end["state"] == "succeeded" else 1)
            return 1 if status in scheduler.reserved_statuses else status
        attempt = attempt.follow_on()
        renewed = allocation if holds_on else scheduler.allocate(attempt)
        if renewed is None:
            return 0
        allocation = renewed


def _await_turn(run: RunFolder, number: int, launch: str) -> Optional[Attempt]:
    """A job that was queued to follow another runs only if that one's end warrants it."""
    earlier = [Attempt(run, n) for n in run.numbers() if n <= number]
    if not earlier or not belongs_to(earlier[-1], launch):
        return None
    attempt = earlier[-1]
    while attempt.number < number:
        if not _await_end(attempt)["next"]:
            return None
        attempt = attempt.follow_on()
    return attempt


def _await_end(attempt: Attempt) -> End:
    """For the job that follows it. Someone else may be copying the results, which must not change meanwhile."""
    explanation = attempt.end() or crashes.explain(attempt)
    with contextlib.suppress(OffsiteError):
        explanation = explanation or scheduler_of(attempt.spec).explain_disappearance(attempt)
    while True:
        end = attempt.end() or ending.conclude_vanished(attempt, explanation)
        if end:
            return end
        time.sleep(1)


def _supervised(attempt: Attempt, allocation: Allocation, rendezvous: Rendezvous) -> End:
    """Returns the end to record if the supervisor has written none."""
    archiver = ending.archiver_for(attempt)
    if archiver:
        archiver.prepare()
    stop = attempt.stop_requested()
    if stop:
        return stop
    try:
        ranks = rendezvous.start_ranks(attempt)
    except Exception as error:
        return end_by_error(as_error(error))
    # Each sees the other's death as the end of a pipe.
    keeper_alive, keeper_holds = os.pipe()
    supervisor_alive, supervisor_holds = os.pipe()
    signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
    pid = os.fork()
    if pid == 0:
        try:
            os.close(keeper_holds)
            os.close(supervisor_alive)
            supervisor.supervise(attempt, allocation, rendezvous, keeper_alive, supervisor_holds)
        except Exception as error:
            os.write(supervisor_holds, files.json_bytes(end_by_error(as_error(error))))
        finally:
            os._exit(0)
    os.close(keeper_alive)
    os.close(supervisor_holds)
    for number in PASSED_ON:
        signal.signal(number, lambda n, _: processes.send([pid], n))
    if archiver:
        archiver.start()  # its threads come after the fork, and leave the signals to this one
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)
    reported: Set[str] = set()
    while not select.select([supervisor_alive], [], [], SAMPLE_SECONDS)[0]:
        from offsite.agent.gpus.usage import sample_gpus

        sample_gpus(attempt, allocation.gpu_uuids, reported)
    report = os.read(supervisor_alive, 2**16)
    for number in PASSED_ON:
        signal.signal(number, lambda *_: None)
    _, status = os.waitpid(pid, 0)
    os.close(keeper_holds)
    os.close(supervisor_alive)
    await_ranks(ranks)
    with contextlib.suppress(ValueError):
        end: End = json.loads(report.decode())
        return end
    if os.WIFSIGNALED(status) and os.WTERMSIG(status) in FAULTS:
        evidence = f"The run's supervisor died of {signal.Signals(os.WTERMSIG(status)).name}."
        return end_by_error(internal_error(evidence, agent_log.current()))
    return make_end("supervisor_killed", "The run's supervisor was killed, so its processes were ended.")

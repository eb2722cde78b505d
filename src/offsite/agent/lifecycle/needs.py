"""Runs that wait for other runs: lets them go once those have succeeded, and ends them otherwise."""

import contextlib
import os
import subprocess
from typing import Dict, Iterable, List, Mapping, Optional, Sequence

from offsite.agent.runs.needs import dependants_of, find_needed, still_waiting
from offsite.agent.schedulers import scheduler_of
from offsite.shared import files, host, paths
from offsite.shared.errors import OffsiteError, as_error
from offsite.shared.records import run_folder
from offsite.shared.records.endings import end_by_error
from offsite.shared.records.needs import Verdict, judge
from offsite.shared.records.run_folder import NEEDS_MET, Attempt, RunFolder
from offsite.shared.schema import End, InputCopy, Need, RunStatus, Spec
from offsite.shared.text import some_of
from offsite.shared.tools import start_detached

from .summary import cached_status, status_of


def needed_here(spec: Spec) -> List[RunFolder]:
    runs = (run for need in spec["needs"] if need["is_here"] for run in _folders(spec, need))
    return list(filter(None, runs))


def verdict_for(spec: Spec) -> Verdict:
    """By the records alone. Of a run that this host cannot see, only a client can say that it has succeeded."""
    here = [need for need in spec["needs"] if need["is_here"]]
    verdict = judge({need["name"]: list(map(_recorded, _folders(spec, need))) for need in here})
    elsewhere = some_of([need["name"] for need in spec["needs"] if not need["is_here"]], 4)
    if verdict.end or not elsewhere:
        return verdict
    wait = f"Waiting for {elsewhere}, which this host cannot see, so {_carries_on(spec)}"
    return Verdict(" ".join(filter(None, [verdict.wait, wait])))


def with_wait(status: RunStatus, attempt: Attempt, verdict: Verdict) -> RunStatus:
    """For a live attempt whose `awaits_others`."""
    is_held = (attempt.submission() or {}).get("held")
    wait = verdict.wait or (is_held and "What it needs has succeeded. " + _carries_on(attempt.spec))
    status = {**status, "_waits": True}
    return {**status, "reason": "waiting_for_runs", "message": wait, "estimated_start": None} if wait else status


def start_waiter(attempt: Attempt) -> None:
    """For its whole launch, if that is held and this host can tell when to release it."""
    spec = attempt.spec
    if (attempt.submission() or {}).get("held") and all(need["is_here"] for need in spec["needs"]):
        launch = [spec["root"], spec["project"], spec["name"].partition("/")[0], spec["launch"]]
        start_detached(host.agent_command("offsite.agent.attempt.waiter", *launch), subprocess.DEVNULL)


def admit(attempts: Sequence[Attempt], delivered: Mapping[str, InputCopy]) -> None:
    """Lets the runs of one launch start. The inputs that a client has not `delivered` are copied first.

    It can be repeated, and done by several processes at once. Raises if the scheduler does not answer.
    """
    from offsite.agent.results.inputs import take_input

    spec, copies = attempts[0].spec, dict(delivered)
    needed = {run["id"]: run for need in spec["needs"] for run in need["runs"]}
    store = paths.data_store(spec["scratch"], spec["project"])
    try:
        for path, wanted in spec["inputs"].items():
            if path not in spec["data"] and path not in copies:
                copies[path] = take_input(store, spec["project"], needed[wanted["id"]], wanted["pattern"])
    except (OffsiteError, OSError) as error:
        give_up(attempts, end_by_error(as_error(error)))
        return
    for attempt in attempts:
        if files.create_json(attempt.file(NEEDS_MET), {"inputs": copies}):
            for path in filter(lambda path: copies[path]["left_out"], copies):
                attempt.note(f"The input {path} lacks what these links lead to:\n{copies[path]['left_out']}")
    scheduler_of(spec).release(attempts)


def give_up(attempts: Sequence[Attempt], end: End) -> None:
    """Ends the waiting runs of one launch, and then those that wait for them."""
    end_dependants(_withdraw(attempts, end))


def end_dependants(runs: Iterable[RunFolder]) -> None:
    """After these have ended. Otherwise a job that can never run would still queue for GPUs, only to end there."""
    ended = list(runs)
    for run in ended:
        for dependant in dependants_of(run):
            with contextlib.suppress(OffsiteError, OSError):  # it still finds out by itself
                root = os.path.normpath(os.path.join(run.path, "../../../.."))
                named = run_folder.runs_called(root, run.latest().spec["project"], dependant["name"])
                waiting = still_waiting(named, dependant["launch"])
                end = verdict_for(waiting[0].spec).end if waiting else None
                ended += _withdraw(waiting, end) if end else []


def check_waiting(attempts: Iterable[Attempt]) -> Dict[str, Verdict]:
    """Ends those that can never start, and returns the verdict on each launch."""
    launches: Dict[str, List[Attempt]] = {}
    for attempt in attempts:
        launches.setdefault(attempt.spec["launch"], []).append(attempt)
    verdicts = {launch: verdict_for(own[0].spec) for launch, own in launches.items()}
    for launch, verdict in verdicts.items():
        if verdict.end:
            with contextlib.suppress(OSError):  # a full disk must not hide the host's runs
                give_up(launches[launch], verdict.end)
    return verdicts


def _withdraw(attempts: Sequence[Attempt], end: End) -> List[RunFolder]:
    from . import ending

    unmet = [attempt for attempt in attempts if not files.exists_now(attempt.file(NEEDS_MET)) and not attempt.end()]
    for attempt in unmet:
        attempt.request_stop(end)  # so that whoever finds it withdrawn records this end too
    withdrawn = [attempt for attempt in unmet if attempt.withdraw()]
    for attempt in withdrawn:
        ending.conclude(attempt, end, cancel_rest=False)
    if withdrawn:
        with contextlib.suppress(OffsiteError):  # a job that starts after all finds the end, and exits
            scheduler_of(withdrawn[0].spec).cancel(withdrawn, running_too=False)
    return [attempt.run for attempt in withdrawn]


def _folders(spec: Spec, need: Need) -> List[Optional[RunFolder]]:
    return [find_needed(spec["project"], run) for run in need["runs"]]


def _recorded(run: Optional[RunFolder]) -> Optional[RunStatus]:
    try:
        return cached_status(run) or status_of(run.latest()) if run else None
    except OffsiteError:
        return None


def _carries_on(spec: Spec) -> str:
    return f"`offsite wait {spec['name'].partition('/')[0]}` carries it over."

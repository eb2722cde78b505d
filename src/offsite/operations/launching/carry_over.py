"""What a client does for waiting runs: tells their host how the runs that they need have ended, and brings inputs."""

import contextlib
import time
from collections.abc import Sequence

from offsite.channel import requests
from offsite.channel.reporter import Reporter
from offsite.operations.results.inputs import deliver_input
from offsite.operations.runs.dependants import require_reachable, waiting_for
from offsite.operations.runs.find import LASTING_ERRORS, LocatedRun, by_endpoint, refresh, runs_named, select
from offsite.operations.runs.follow import wait
from offsite.shared.errors import OffsiteError, UnreachableError, UsageError
from offsite.shared.records.endings import WENT_WELL, end_by_error, outcome_of
from offsite.shared.records.needs import judge
from offsite.shared.schema import Need, Spec

LONGEST_PAUSE = 15.0  # a batch scheduler is a shared resource
# No later try can cure these.
FINAL_ERRORS = ("no_match", "input_missing", "machine_gone")


def wait_for(runs: Sequence[LocatedRun], reporter: Reporter, seconds: float | None = None) -> list[LocatedRun]:
    """The runs once all have ended, or as they are when `seconds` have passed."""
    began = time.monotonic()
    runs = carry_over(runs, reporter, seconds)
    return wait(runs, reporter, seconds and max(0, seconds - (time.monotonic() - began)))


def carry_over(runs: Sequence[LocatedRun], reporter: Reporter, seconds: float | None = None) -> list[LocatedRun]:
    """The runs once none of them waits for another run, or as they are when `seconds` have passed."""
    deadline, pause, said = None if seconds is None else time.monotonic() + seconds, 0.25, ""
    now = {run.status["id"]: run for run in runs}
    while waiting := [run for run in now.values() if run.status.get("_waits")]:
        try:
            has_acted = _advance(waiting, reporter)
        except UnreachableError as error:
            if error.code in LASTING_ERRORS:
                raise
            if error.fact != said:
                reporter.note(f"{error.fact} Trying again.")
            has_acted, said = False, error.fact
        if not has_acted:
            left = pause if deadline is None else deadline - time.monotonic()
            if left <= 0:
                break
            time.sleep(min(pause, left))
            pause = min(pause * 1.2, LONGEST_PAUSE)
        for run in _refreshed(waiting):
            reporter.changed(now[run.status["id"]].status, run.status)
            now[run.status["id"]] = run
    return list(now.values())


def before_relaunch(earlier: Sequence[LocatedRun], reporter: Reporter) -> None:
    """Ended runs are about to run again. Whatever waits for them first gets the results that it has waited for."""
    succeeded = {run.status["id"] for run in earlier if outcome_of(run.status) in WENT_WELL}
    for _, runs in waiting_for(earlier, force=True):
        waiting = [run for run in carry_over(runs, reporter, seconds=0) if run.status.get("_waits")]
        if not waiting:
            continue
        spec, name = waiting[0].spec(), waiting[0].group
        for path, source in spec["inputs"].items():
            if path not in spec["data"] and source["id"] in succeeded:
                fact = f"{name} has yet to take its input {path} from {source['run']}, whose results would change."
                raise UsageError(fact, "", f"Wait until {name} has started, or launch under another name.", "needed")
        waiting[0].channel.call(requests.needs.hold(refs=[run.ref for run in waiting], launch=spec["launch"]))


def _refreshed(runs: list[LocatedRun]) -> list[LocatedRun]:
    """One question for all the trials on a host."""
    fresh = []
    for group in by_endpoint(runs):
        listed = runs_named(group[0].workspace, group[0].group, [group[0].endpoint]).runs
        known = {run.status["id"]: run for run in listed}
        fresh += [known.get(run.status["id"]) or refresh(run) for run in group]
    return fresh


def _advance(waiting: list[LocatedRun], reporter: Reporter) -> bool:
    """Also the runs that these wait for, if they wait in turn. Returns whether any was let go or ended."""
    launches, seen, has_acted = _by_launch(waiting), {run.status["id"] for run in waiting}, False
    for runs in launches:
        spec = runs[0].spec()
        needed = {need["name"]: _locate(runs[0], need) for need in spec["needs"]}
        found = {run.status["id"]: run for own in needed.values() for run in own}
        wait, end = judge({name: [run.status for run in own] for name, own in needed.items()})
        if wait:
            launches += _by_launch([run for key, run in found.items() if run.status.get("_waits") and key not in seen])
            seen.update(found)
            continue
        refs, launch = [run.ref for run in runs], spec["launch"]
        try:
            if not end:
                _admit(runs, spec, found, reporter)
        except OffsiteError as error:
            if error.code not in FINAL_ERRORS:
                raise
            end = end_by_error(error)
        if end:
            runs[0].channel.call(requests.needs.give_up(refs=refs, launch=launch, end=end))
        has_acted = True
    return has_acted


def _admit(runs: list[LocatedRun], spec: Spec, found: dict[str, LocatedRun], reporter: Reporter) -> None:
    there, store = runs[0].channel, runs[0].channel.call(requests.needs.data_store(ref=runs[0].ref))
    delivered = {
        path: deliver_input(found[each["id"]], each["pattern"], there, store, reporter, spec["job"]["bwlimit"])
        for path, each in spec["inputs"].items()
        if path not in spec["data"]
    }
    there.call(requests.needs.admit(refs=[run.ref for run in runs], launch=spec["launch"], delivered=delivered))


def _locate(waiting: LocatedRun, need: Need) -> list[LocatedRun]:
    """By name, and else by id, since --fresh renames a run. One that is not found may be on a host unknown here."""
    known: dict[str, LocatedRun] = {}
    for wanted in (need["name"], *(run["id"] for run in need["runs"])):
        with contextlib.suppress(UsageError):
            runs = [] if wanted in known else select(waiting.workspace, wanted, exact=True)
            known.update((run.status["id"], run) for run in runs)
        if wanted != need["name"] and wanted not in known:
            fact = f"{waiting.group} waits for {need['name']}, which is on none of the hosts that this machine knows."
            hint = f"Add its target to your configuration. If it has been removed, `offsite stop {waiting.group}`."
            raise OffsiteError(fact, "", hint, "no_run")
    found = [known[run["id"]] for run in need["runs"]]
    return [run if outcome_of(run.status) in WENT_WELL else require_reachable(run) for run in found]


def _by_launch(runs: Sequence[LocatedRun]) -> list[list[LocatedRun]]:
    launches: dict[object, list[LocatedRun]] = {}
    for run in runs:
        launches.setdefault((run.endpoint, run.status["_launch"]), []).append(run)
    return list(launches.values())

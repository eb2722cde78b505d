"""Keeps a run from being removed while another waits for it."""

from collections.abc import Sequence

from offsite.channel import requests
from offsite.shared.errors import OffsiteError, UnreachableError, UsageError
from offsite.shared.schema import Dependant

from .find import LocatedRun, by_endpoint, runs_named
from .workspace import Workspace


def refuse_if_needed(runs: Sequence[LocatedRun], force: bool) -> None:
    """Unless the waiting runs are among these too. `force` passes over those that cannot be asked."""
    leaving, asked = {run.status["id"] for run in runs}, set[object]()
    for group in by_endpoint([run for run in runs if not run.status.get("_cached")]):
        marked = group[0].channel.call(requests.needs.dependants(refs=[run.ref for run in group]))
        for needed, dependant in ((name, each) for name, own in marked.items() for each in own):
            if str(dependant) in asked:
                continue
            asked.add(str(dependant))
            name = dependant["name"]
            try:
                waiting = _waiting(group[0].workspace, dependant)
            except OffsiteError as error:
                if force:
                    continue
                fact = f"{name} on {dependant['place']['host']} may still be waiting for {needed}."
                raise UsageError(
                    fact, error.fact, "Try again when that host answers, or pass --force.", "needed"
                ) from None
            if waiting - leaving:
                hint = f"Remove it once {name} has started, or `offsite stop {name}` first."
                raise UsageError(f"{name} is waiting for {needed}, which is therefore kept.", "", hint, "needed")


def _waiting(workspace: Workspace, dependant: Dependant) -> set[str]:
    runs, unreachable = runs_named(workspace, dependant["name"], [workspace.endpoint_of(dependant["place"])])
    for error in unreachable.values():
        raise error
    return {
        run.status["id"] for run in runs if run.status.get("_waits") and run.status["_launch"] == dependant["launch"]
    }


def require_reachable(run: LocatedRun) -> LocatedRun:
    if run.status.get("_cached"):
        fact = f"{run.name} is on {run.status['host']}, which does not answer."
        raise UnreachableError(fact, run.status["message"] or "", "Try again when it is back.", "unreachable")
    return run

"""The runs that still wait for a run, which is not removed meanwhile."""

from collections.abc import Iterator, Sequence

from offsite.channel import requests
from offsite.shared.errors import OffsiteError, UnreachableError, UsageError
from offsite.shared.schema import Dependant

from .find import LocatedRun, by_endpoint, runs_named
from .workspace import Workspace


def waiting_for(runs: Sequence[LocatedRun], force: bool = False) -> Iterator[tuple[list[str], list[LocatedRun]]]:
    """For each launch that still waits: the names of those that it needs, and its runs on one host.

    `force` passes over a launch whose host cannot be asked.
    """
    launches: dict[str, tuple[Dependant, list[str]]] = {}
    for group in by_endpoint([run for run in runs if not run.status.get("_cached")]):
        for name, own in group[0].channel.call(requests.needs.dependants(refs=[run.ref for run in group])).items():
            for dependant in own:
                launches.setdefault(str(dependant), (dependant, []))[1].append(name)
    for dependant, needed in launches.values():
        try:
            waiting = _waiting(runs[0].workspace, dependant)
        except OffsiteError as error:
            if force:
                continue
            fact = f"{dependant['name']} on {dependant['place']['host']} may still be waiting for {needed[0]}."
            raise UsageError(fact, error.fact, "Try again when that host answers, or pass --force.", "needed") from None
        if waiting:
            yield needed, waiting


def refuse_if_needed(runs: Sequence[LocatedRun], force: bool) -> None:
    """Unless the waiting runs are among these too."""
    leaving = {run.status["id"] for run in runs}
    for needed, waiting in waiting_for(runs, force):
        if any(run.status["id"] not in leaving for run in waiting):
            name = waiting[0].group
            hint = f"Remove it once {name} has started, or `offsite stop {name}` first."
            raise UsageError(f"{name} is waiting for {needed[0]}, which is therefore kept.", "", hint, "needed")


def _waiting(workspace: Workspace, dependant: Dependant) -> list[LocatedRun]:
    runs, unreachable = runs_named(workspace, dependant["name"], [workspace.endpoint_of(dependant["place"])])
    for error in unreachable.values():
        raise error
    return [run for run in runs if run.status.get("_waits") and run.status["_launch"] == dependant["launch"]]


def require_reachable(run: LocatedRun) -> LocatedRun:
    if run.status.get("_cached"):
        fact = f"{run.name} is on {run.status['host']}, which does not answer."
        raise UnreachableError(fact, run.status["message"] or "", "Try again when it is back.", "unreachable")
    return run

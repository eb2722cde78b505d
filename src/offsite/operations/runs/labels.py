"""Changes the tags and the note of runs, where their records are."""

from collections.abc import Sequence

from offsite.backends.provider import NewRecords
from offsite.channel import requests
from offsite.channel.endpoint import Endpoint
from offsite.channel.reporter import Reporter
from offsite.shared.errors import OffsiteError
from offsite.shared.records.labels import Change, check_labels
from offsite.shared.text import some_of

from .find import LocatedRun, accept
from .workspace import Workspace


def change_labels(runs: Sequence[LocatedRun], change: Change, reporter: Reporter) -> list[LocatedRun]:
    """The runs as they then are. A host that fails does not keep the change from the others."""
    check_labels(change.get("add", []), change.get("note"))
    groups: dict[tuple[Endpoint, str], list[LocatedRun]] = {}
    for run in runs:  # the saved runs of a cloud target have one endpoint, but may come from several machines
        groups.setdefault((run.endpoint, run.require_readable().status["host"]), []).append(run)
    done: list[LocatedRun] = []
    errors = []
    for group in groups.values():
        try:
            done += _change_at(group[0].workspace, group, change, reporter)
        except OffsiteError as error:
            errors.append(error)
    if errors and done:
        left = sorted({run.name for run in runs} - {run.name for run in done})
        errors[0].fact += f" The change is made, except for {some_of(left, 8)}."
    if errors:
        raise errors[0]
    return done


def _change_at(workspace: Workspace, runs: list[LocatedRun], change: Change, reporter: Reporter) -> list[LocatedRun]:
    provider = runs[0].provider
    changed: list[LocatedRun] = []

    def write(endpoint: Endpoint) -> NewRecords:
        replies = workspace.channel(endpoint).call(
            requests.labels.change(refs=[run.ref for run in runs], change=change)
        )
        workspace.adopt(provider, [endpoint])
        changed.extend(accept(workspace, endpoint, [reply["status"] for reply in replies]))
        return {reply["status"]["id"]: reply["records"] for reply in replies}

    provider.add_records(runs, write, reporter)
    return changed

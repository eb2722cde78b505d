"""Brings many runs up to date, with one question to each host."""

from collections.abc import Sequence

from offsite.channel import requests
from offsite.channel.parallel import in_parallel
from offsite.shared.errors import OffsiteError, UnreachableError

from .find import (
    LocatedRun,
    accept,
    by_endpoint,
    follow_move,
    is_pooled,
    last_seen_at,
    refresh,
    runs_named,
    statuses_from,
)


def refresh_all(runs: Sequence[LocatedRun]) -> list[LocatedRun]:
    """As `refresh` for each. Only those that may have left their hosts are looked for elsewhere."""
    if len(runs) == 1:
        return [refresh(runs[0])]

    def ask(group: list[LocatedRun]) -> list[LocatedRun]:
        request = requests.status.watch(refs=[run.ref for run in group], patience=0)
        return accept(group[0].workspace, group[0].endpoint, statuses_from(group[0].channel, request))

    now: dict[str, LocatedRun] = {}
    groups = [group for own in by_project(runs) for group in by_endpoint(own)]
    for group, answer in zip(groups, in_parallel(ask, groups), strict=True):
        if not isinstance(answer, OffsiteError):
            now.update((run.status["id"], follow_move(run)) for run in answer if run.status["reachable"])
        elif isinstance(answer, UnreachableError) and not group[0].provider.makes_machines:
            now.update((run.status["id"], run.unreached(answer)) for run in group if not is_pooled(run))
    for missing in {run.group: run for run in runs if run.status["id"] not in now}.values():
        for run in runs_named(missing.workspace, missing.group, missing.workspace.endpoints()).runs:
            now[run.status["id"]] = follow_move(run)
    return [now.get(run.status["id"]) or refresh(run) for run in runs]


def by_project(runs: Sequence[LocatedRun]) -> list[list[LocatedRun]]:
    """A program can change its folder, and so hold the runs of several."""
    groups: dict[str, list[LocatedRun]] = {}
    for run in runs:
        groups.setdefault(run.workspace.project.name, []).append(run)
    return list(groups.values())


def with_earlier_trials(runs: Sequence[LocatedRun]) -> list[LocatedRun]:
    """A launch may run only some of a sweep's trials. The others are added."""
    workspace, name = runs[0].workspace, runs[0].group
    own, endpoints = {run.name for run in runs}, last_seen_at(workspace, name)
    seen = {status["name"] for endpoint in endpoints for status in workspace.index.statuses(endpoint)}
    if not any(each.startswith(name + "/") for each in seen - own):
        return list(runs)
    others = [run for run in runs_named(workspace, name, endpoints).runs if run.name not in own]
    return sorted([*runs, *others], key=lambda run: run.name)

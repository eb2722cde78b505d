"""Finds the runs that already have a launch's name, and refuses them, sets them aside or carries them on."""

import contextlib
import re
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

from offsite.channel import requests
from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import Pending
from offsite.channel.reporter import Reporter
from offsite.operations.runs import copies, find, names
from offsite.operations.runs.find import LocatedRun
from offsite.operations.runs.workspace import Workspace, bucket_of
from offsite.shared.errors import UnreachableError, UsageError
from offsite.shared.records.endings import WENT_WELL, outcome_of
from offsite.shared.schema import PlannedRun, RunStatus
from offsite.shared.text import some_of

from .placement import HostPool

# A host that has nothing to do with this launch may hold it up no longer than this.
OTHER_HOSTS_SECONDS = 2.0


class NameSearch:
    """The launch's own hosts answer in their probes. Where the name was last seen must answer too, and others may."""

    def __init__(self, workspace: Workspace, name: str, pools: Sequence[HostPool], with_machines: bool) -> None:
        self.workspace, self.name, self.pools, self.with_machines = workspace, name, pools, with_machines
        self._deadline = time.monotonic() + OTHER_HOSTS_SECONDS
        probed = {endpoint.key for pool in pools for endpoint in pool.endpoints}
        self._others = {at: Pending(self._ask, at) for at in workspace.fixed_endpoints() if at.key not in probed}

    def existing(self) -> list[LocatedRun]:
        workspace = self.workspace
        answers = [(endpoint, probe["existing"]) for pool in self.pools for endpoint, probe in pool.answers()]
        for endpoint, pending in self._others.items():
            if pending.ends_by(self._deadline) and isinstance(statuses := pending.outcome(), list):
                answers.append((endpoint, statuses))
        runs = [run for at, statuses in answers if statuses for run in find.accept(workspace, at, statuses)]
        answered = {endpoint.key for endpoint, _ in answers}
        elsewhere = [*find.last_seen_at(workspace, self.name), *self._machines()]
        runs += find.runs_named(workspace, self.name, [each for each in elsewhere if each.key not in answered]).runs
        runs = find.distinct(runs)
        if any(bucket_of(pool.resolved.target) for pool in self.pools):
            runs = runs if workspace.client.options.dry_run else list(map(copies.give_way, runs))
            runs = copies.with_copies_named(workspace, self.name, find.RunListing(runs, {})).runs
        return list(map(find.follow_move, runs))

    def _ask(self, endpoint: Endpoint) -> list[RunStatus]:
        request = requests.status.named(project=self.workspace.project.name, name=self.name)
        with contextlib.closing(self.workspace.client.connect(endpoint)) as channel:
            channel.may_prompt = False
            return find.statuses_from(channel, request)

    def _machines(self) -> list[Endpoint]:
        if not self.with_machines:
            return []
        workspace = self.workspace
        providers = {each.target.name: each for each in workspace.providers() if each.makes_machines}
        if providers:
            used = {s["target"] for s in workspace.index.all_statuses() if s["name"].split("/")[0] == self.name}
            providers = {name: each for name, each in providers.items() if name in used}
        providers |= {pool.resolved.target.name: pool.resolved.provider for pool in self.pools if not pool.endpoints}
        return [endpoint for each in providers.values() for endpoint in workspace.adopt(each, each.endpoints())]


def check_replaceable(name: str, existing: list[LocatedRun], fresh: bool, replace: bool) -> list[LocatedRun]:
    """Returns those that must be stopped first."""
    for run in existing:
        if not fresh:
            copies.require_own(run)
        if not fresh or run.status["reason"] == "newer_format":
            run.require_readable()
        if not run.status["reachable"] and not (fresh and run.status["ended"]):
            fact = f"{run.name} is on {run.status['host']}, which does not answer."
            hint = "Try again later, or choose another name."
            hint += f" `offsite resume {name} --on TARGET` carries it on from its bucket." * bool(run.in_bucket)
            raise UnreachableError(fact, run.status["message"] or "", hint, "name_taken")
    live = [run for run in existing if run.status["ended"] is False]
    if live and not replace:
        status = live[0].status
        fact = f"The name {name} is taken by a live run, which is {status['state']} on {status['host']}."
        raise UsageError(fact, "", "Choose another name, or pass --replace to stop that run first.", "name_taken")
    return live


def set_aside(name: str, existing: list[LocatedRun], reporter: Reporter) -> None:
    suffix = time.strftime("%Y%m%d-%H%M%S-") + names.new_id()[:4]
    for runs in find.by_endpoint([run for run in existing if run.status["reachable"]]):
        runs[0].channel.call(requests.launch.set_aside(refs=[run.ref for run in runs], suffix=suffix))
        runs[0].workspace.index.note(runs[0].endpoint, [], gone=[run.status["id"] for run in runs])
        reporter.note(f"The earlier {name} on {runs[0].endpoint.host} is now {name}~{suffix}.")


def carry_on(
    name: str, existing: list[LocatedRun], planned: list[PlannedRun], dry_run: bool, reporter: Reporter
) -> list[LocatedRun]:
    """Makes `planned` the next attempts of the ended runs that have their names, and returns those runs."""
    earlier = list({run.name: run for run in existing}.values())
    if earlier and "/" in planned[0]["name"] and all("/" in run.name for run in earlier):
        earlier = _grow_sweep(name, earlier, planned, reporter)
    by_name = {each["name"]: each for each in planned}
    for position, run in enumerate(earlier):
        successor = by_name.get(run.name)
        if successor is None or ("/" not in run.name and run.status.get("settings") is not None):
            raise other_trials(name, run)
        if run.status.get("_moved") and not dry_run:
            from offsite.operations.results.move import finish_move

            earlier[position] = run = finish_move(run, reporter)
        successor.update({"id": run.status["id"], "after": run.status["attempt"]})
    return earlier


def is_done(status: RunStatus) -> bool:
    """Whether a sweep that grows leaves this trial as it is."""
    return outcome_of(status) in WENT_WELL


def other_trials(name: str, missing: LocatedRun) -> UsageError:
    values = some_of([f"{key}={value[:80]}" for key, value in (missing.status.get("settings") or {}).items()], 8)
    hint = "Choose another name, or pass --fresh to set the earlier one aside."
    hint += " To add trials to it, give all its earlier values too, and keep its --seed." * bool(values)
    evidence = f"{missing.name} ({values}) is not in this launch" if values else f"{missing.name} differs"
    return UsageError(f"The earlier {name} had other trials.", evidence, hint, "name_taken")


def _grow_sweep(
    name: str, earlier: list[LocatedRun], planned: list[PlannedRun], reporter: Reporter
) -> list[LocatedRun]:
    """`planned` must hold every earlier trial. If it holds more, only the new and the unfinished are left in it.

    Earlier trials keep their names, wherever their values now stand. Returns those that are to run again.
    """
    matches = _matches(name, earlier, planned)
    number = max(int(run.name.partition("/")[2]) for run in earlier)
    width = min(len(run.name.partition("/")[2]) for run in earlier)
    respelt: dict[str, None] = {}
    for trial, match in zip(planned, matches, strict=True):
        number += match is None
        trial["name"] = match.name if match else f"{name}/{number:0{width}}"
        then, now = (match and match.status.get("settings")) or {}, trial.get("settings") or {}
        respelt |= {f"{key}={now[key]} for {value}": None for key, value in then.items() if now[key] != value}
    if respelt:
        reporter.note(f"These count as the same numbers as before: {some_of(list(respelt), 6)}.")
    kept = {run.name: run.status["state"] for run in earlier if is_done(run.status)}
    if not (new := len(planned) - len(earlier)):
        if 0 < len(kept) < len(earlier):
            only = f"`offsite resume {name} --sync` runs only the {len(earlier) - len(kept)} that did not succeed."
            reporter.note(f"{name} gets no new trial, so all its {len(earlier)} run again. {only}")
        return earlier
    how = "succeeded or were pruned" if "stopped" in kept.values() else "succeeded"
    planned[:] = sorted((t for t in planned if t["name"] not in kept), key=lambda t: int(t["name"].partition("/")[2]))
    reporter.note(
        f"{name} gets {new} new trial{'s' * (new != 1)}. Of the earlier ones, {len(earlier) - len(kept)} run again, "
        f"and the {len(kept)} that {how} stay as they are, even if the code or the command has changed since. "
        "--fresh starts over."
    )
    return [run for run in earlier if run.name not in kept]


def _matches(name: str, earlier: list[LocatedRun], planned: list[PlannedRun]) -> list[LocatedRun | None]:
    """Each planned trial's earlier one: with the same text, or else with the same numbers, as 1e-4 and 0.0001 are."""
    matches: list[LocatedRun | None] = [None] * len(planned)
    left = sorted(earlier, key=lambda run: run.name)
    for read in (str, _as_number):
        unmatched: defaultdict[object, deque[LocatedRun]] = defaultdict(deque)
        for run in left:
            unmatched[_settings(run.status, read)].append(run)
        for position, trial in enumerate(planned):
            if not matches[position] and (same := unmatched[_settings(trial, read)]):
                matches[position] = same.popleft()
        if not (left := [run for same in unmatched.values() for run in same]):
            return matches
    raise other_trials(name, left[0])


def _settings(trial: PlannedRun | RunStatus, read: Callable[[str], object]) -> object:
    return frozenset((key, read(value)) for key, value in (trial.get("settings") or {}).items())


def _as_number(text: str) -> object:
    from decimal import Decimal

    return Decimal(text) if re.fullmatch(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?", text) else text

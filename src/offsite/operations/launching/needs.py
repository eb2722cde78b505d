"""The runs that a launch builds on: finds them, checks that it can wait for them, and tells its host of them."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from offsite.channel import requests
from offsite.channel.endpoint import Endpoint
from offsite.channel.reporter import Reporter
from offsite.config.keys import Job
from offsite.operations.planning.inputs import wanted_inputs
from offsite.operations.planning.resolved_job import ResolvedJob
from offsite.operations.results.inputs import as_needed, deliver_input, visible_on
from offsite.operations.runs.copies import or_its_copy
from offsite.operations.runs.dependants import require_reachable
from offsite.operations.runs.find import LocatedRun, by_endpoint, select
from offsite.operations.runs.workspace import Workspace
from offsite.shared.commands.placeholders import fill_text
from offsite.shared.errors import BusyError, UsageError
from offsite.shared.records.defaults import with_inputs
from offsite.shared.records.endings import outcome_of
from offsite.shared.records.needs import failures, judge
from offsite.shared.schema import ALL_RESULTS, Dependant, Input, LaunchFields, Need, Spec
from offsite.shared.text import some_of

from .placement import HostPool


class InputSource(NamedTuple):
    run: LocatedRun
    pattern: str


class Prerequisites:
    """`earlier` is the spec of the run that is resumed or repeated. It keeps what that has already got."""

    def __init__(self, workspace: Workspace, resolved: ResolvedJob, name: str, earlier: Spec | None) -> None:
        self.workspace, self.name, self._job = workspace, name, resolved.job
        self._target, self._found = resolved.target.name, dict[str, list[LocatedRun]]()
        self._wanted = wanted_inputs(resolved.job)
        self.kept = _kept_inputs(resolved.job, earlier) if earlier else {}
        self.awaited: dict[str, list[LocatedRun]] = {}
        self.sources: dict[str, InputSource] = {}
        self.notices: list[str] = []
        self._unmet = {run["id"] for need in earlier["needs"] for run in need["runs"]} if earlier else set()
        met = earlier["job"]["needs"] if earlier and not earlier["needs"] else []
        for written in (each for each in resolved.job.needs if each not in met):
            runs = self._find(fill_text(written, resolved.job.vars))
            if failures([run.status for run in runs]):
                self._await(runs)
        for path, wanted in self._wanted.items():
            if not any(_is_part(own, path) for own in self.kept):
                self._add_input(path, self._find(wanted.run), wanted.pattern)
        self._needed = {name: as_needed(runs) for name, runs in self.awaited.items()}
        self._needs_on: dict[Endpoint, list[Need]] = {}

    def refuse_circle(self) -> None:
        """Only a name that is in use can be waited for."""
        paths = [([self.name, name], runs[0]) for name, runs in self.awaited.items()]
        seen = set(self.awaited)
        for path, run in paths:
            for need in run.spec()["needs"] if run.status.get("_waits") else []:
                if need["name"].partition("/")[0] == self.name:
                    raise _circle([*path, need["name"]])
                if need["name"] not in seen:
                    seen.add(need["name"])
                    paths.append(([*path, need["name"]], self._find(need["name"])[0]))

    def check_pools(self, pools: Sequence[HostPool], may_queue: bool) -> None:
        if not self.awaited:
            return
        names = some_of(list(self.awaited), 4)
        if not may_queue:
            hint = "Leave out --no-queue to wait for that."
            raise BusyError(f"It cannot start now, because {names} has not succeeded.", "", hint, "waiting_for_runs")
        hint = f"Launch it after `offsite wait {next(iter(self.awaited))}`."
        if all(pool.resolved.provider.makes_machines for pool in pools):
            fact = f"A run cannot wait for {names} on {self._target}, whose machine would be billed meanwhile."
            raise UsageError(fact, "", hint, "unsupported")
        if self._job.nodes > 1 and any(host.hosts_needed > 1 for pool in pools for host in pool.fitting()):
            fact = f"A run on several plain hosts starts at once or not at all, so it cannot wait for {names}."
            raise UsageError(fact, "", hint, "unsupported")

    def seeing_pools(self, pools: Sequence[HostPool]) -> list[HostPool]:
        """With only the hosts that fit, and can do the waiting without a client."""
        seeing = []
        for pool in pools:
            hosts = [host.endpoint for host in pool.fitting()]
            if own := [host for host in hosts if all(need["is_here"] for need in self.needs_on(host))]:
                seeing.append(pool._replace(probes={host: pool.probes[host] for host in own}))
        return seeing

    def has_failed(self) -> bool:
        return bool(judge({name: [run.status for run in runs] for name, runs in self.awaited.items()}).end)

    def needs_on(self, endpoint: Endpoint) -> list[Need]:
        if self.awaited and endpoint not in self._needs_on:
            runs = [run for own in self._needed.values() for run in own]
            sources = {source.run.status["id"] for source in self.sources.values()}
            seen = visible_on(self.workspace.channel(endpoint), self.workspace.project.name, runs, sources)
            self._needs_on[endpoint] = [
                {"name": name, "runs": own, "is_here": all(run["id"] in seen for run in own)}
                for name, own in self._needed.items()
            ]
        return self._needs_on.get(endpoint, [])

    def notices_for(self, endpoint: Endpoint) -> Iterator[str]:
        if unseen := some_of([need["name"] for need in self.needs_on(endpoint) if not need["is_here"]], 4):
            yield (
                f"{endpoint.host} cannot see {unseen}, so {self.name} needs this machine to start. A launch without -d "
                f"does that. Otherwise `offsite wait {self.name}` carries it over, at any time."
            )

    def deliver(self, common: LaunchFields, endpoint: Endpoint, store: str, reporter: Reporter) -> LaunchFields:
        """Copies the inputs of runs that have ended. `common` has the kept inputs that could be had among its data."""
        for path, lost in self.kept.items():
            if path not in common["data"]:
                self.notices.append(f"The copy of the input {path} is gone, so it is taken from {lost['run']} anew.")
                self.sources[path] = InputSource(self._find(lost["id"])[0], lost["pattern"])
        dependant: Dependant = {"name": self.name, "launch": common["launch"], "place": endpoint.location()}
        for group in by_endpoint([run for runs in self.awaited.values() for run in runs]):
            group[0].channel.call(requests.needs.mark(refs=[run.ref for run in group], dependant=dependant))
        inputs, copies = dict(self.kept), {}
        awaited = {run.status["id"] for runs in self.awaited.values() for run in runs}
        there = self.workspace.channel(endpoint)
        for path, (run, pattern) in self.sources.items():
            inputs[path] = {"run": run.name, "id": run.status["id"], "pattern": pattern}
            if run.status["id"] not in awaited:
                copies[path] = copy = deliver_input(run, pattern, there, store, reporter, self._job.bwlimit)
                if copy["left_out"]:
                    self.notices.append(f"The input {path} lacks what these links lead to: {copy['left_out']}")
                if self.kept.get(path, copy)["checksum"] != copy["checksum"]:
                    self.notices.append(f"The input {path} is not the same as before: its checksum differs.")
        common = {**common, "needs": self.needs_on(endpoint), "inputs": inputs}
        return with_inputs(common, copies)

    def _find(self, name: str) -> list[LocatedRun]:
        if not name.strip():
            raise UsageError("--needs is given an empty name.", "", "Name a run or a sweep. See `offsite ps`.")
        if name.partition("/")[0] == self.name:  # also of a run that does not exist yet
            raise _circle([self.name, name])
        if name not in self._found:
            try:
                runs = select(self.workspace, name, exact=True)
            except UsageError as error:
                if error.code != "no_run" or self._target in self.workspace.config.targets:
                    raise
                runs = select(self.workspace, name, self._target, exact=True)  # a host that is new to this machine
            self._found[name] = [run.require_readable() for run in runs]
        if self._found[name][0].group == self.name:  # by its id
            raise _circle([self.name, name])
        return self._found[name]

    def _await(self, runs: list[LocatedRun]) -> None:
        self.awaited[runs[0].group if len(runs) > 1 else runs[0].name] = list(map(require_reachable, runs))

    def _add_input(self, path: str, runs: list[LocatedRun], pattern: str) -> None:
        is_sweep = "/" in runs[0].name and self._wanted[path].run == runs[0].group
        if is_sweep and pattern != ALL_RESULTS:
            hint = f"Name one trial, such as {runs[0].name}. `{runs[0].group}:.` takes all results of every trial."
            raise UsageError(f"The input {path} names {runs[0].group}, which is a sweep.", "", hint, "ambiguous")
        unfinished = [run for run in runs if run.status["state"] != "succeeded"]
        needed = self._unmet.union(run.status["id"] for own in self.awaited.values() for run in own)
        if any(not run.status["ended"] or run.status["id"] in needed for run in unfinished):
            self._await(runs)
        elif unfinished:
            names = some_of([f"{run.name} ({outcome_of(run.status)})" for run in unfinished], 4)
            self.notices.append(f"The input {path} comes from {names}, which did not succeed.")
        for run in runs:
            own = path + run.name.removeprefix(run.group) if is_sweep else path
            self.sources[own] = InputSource(require_reachable(or_its_copy(run, "attempt", "state")), pattern)


def _kept_inputs(job: Job, earlier: Spec) -> dict[str, Input]:
    """Those that it has got, and still asks for in the same words."""
    before = wanted_inputs(Job(inputs=earlier["job"]["inputs"], vars=earlier["job"]["vars"]))
    same = [path for path, wanted in wanted_inputs(job).items() if before.get(path) == wanted]
    copied = {path: each for path, each in earlier["inputs"].items() if "checksum" in each}
    return {own: each for own, each in copied.items() if any(_is_part(own, path) for path in same)}


def _is_part(own: str, path: str) -> bool:
    """An input from a sweep is one input for each trial."""
    return path in (own, own.rpartition("/")[0])


def _circle(names: Collection[str]) -> UsageError:
    return UsageError("Runs cannot wait for each other in a circle.", " needs ".join(names), "Leave out one.", "circle")

"""Launches a run or a sweep: claims its name, chooses hosts, and starts it there."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from offsite.channel import requests
from offsite.channel.endpoint import Endpoint
from offsite.channel.reporter import Reporter
from offsite.channel.transports.local import Local
from offsite.config.flags import merge
from offsite.config.keys import Target
from offsite.operations.inputs.git import TreeQuery, repository_top
from offsite.operations.planning import support
from offsite.operations.planning.resolved_job import JobRequest, ResolvedJob, resolve_job
from offsite.operations.runs import names
from offsite.operations.runs.find import LocatedRun, home_of, make_readable
from offsite.operations.runs.workspace import Workspace
from offsite.shared.commands.placeholders import PLACEHOLDER
from offsite.shared.errors import BusyError, UsageError
from offsite.shared.replies import Probe, Rendered
from offsite.shared.schema import HOLD_COMMAND, NO_SCHEDULER, Gpus, PlannedRun, Spec

from . import name_conflicts
from .placement import Candidate, HostPool, first_free, narrowed, probe_hosts, shortest_queue, why_nowhere
from .planned_runs import new_runs, planned_run, trial_fields_of

if TYPE_CHECKING:
    from offsite.operations.budgets.guard import Admission

    from .needs import Prerequisites
    from .spreading import Spread
    from .submission import LaunchSubmission


class LaunchOptions(NamedTuple):
    """What a launch may do. Unlike a job's keys, it is not stored."""

    fresh: bool = False
    replace: bool = False
    queue: bool = True
    dry_run: bool = False


class Preview(Rendered):
    host: str | None  # None for a machine that is yet to be made
    gpus: Gpus | None
    starts_now: bool


class Launch:
    """`plan` contacts hosts and changes nothing; `start` carries the plan out."""

    def __init__(self, workspace: Workspace, request: JobRequest, options: LaunchOptions, reporter: Reporter) -> None:
        self.workspace, self.request, self.options, self.reporter = workspace, request, options, reporter
        self.name = ""
        self.planned: list[PlannedRun] = []
        self.earlier: list[LocatedRun] = []  # the ended runs that it carries on
        self.pools: list[HostPool] = []
        self.resolved: ResolvedJob  # for the target that was chosen, or is the first choice
        self.runs: list[LocatedRun] = []
        self.spread: Spread | None = None  # of a sweep that has started
        self.storage: str | None = None  # where its host keeps the files, if that needs saying
        self._admission: Admission | None = None  # by the project's budget

    @functools.cached_property
    def submission(self) -> "LaunchSubmission":
        """It brings half of a launch's imports, so `plan` first sets the hosts to work."""
        from .submission import LaunchSubmission

        return LaunchSubmission(self.workspace, self.reporter, self.options.fresh)

    @property
    def notices(self) -> list[str]:
        notices = [*self.resolved.notices, *self.submission.notices]
        left = None if self.resolved.target.hold or not self.earlier else self.earlier[0].status["hold"]
        if left and self.resolved.target.name == self.earlier[0].status["target"]:
            notices.append(f"{self.name} was in the hold {left}, and now waits in the cluster's own queue.")
        if prerequisites := self.prerequisites:
            waiting = dict.fromkeys(run.endpoint for run in self.runs if run.status.get("_waits"))
            notices += [*prerequisites.notices, *(each for at in waiting for each in prerequisites.notices_for(at))]
        return list(dict.fromkeys(notices))

    @property
    def hosts(self) -> list[str]:
        """Where its runs are, or may start."""
        pooled = [place["host"] for run in self.runs for place in run.status.get("_pool") or []]
        usable = [host.endpoint.host for host in self.spread.hosts] if self.spread else []
        # In a hold, a trial that waits has the login node for its host, and one that runs has the hold's node.
        is_held = len(self.runs) > 1 and self.resolved.target.hold
        own = [host for run in self.runs for host in ([run.status["host"]] if is_held else run.status["hosts"])]
        return list(dict.fromkeys([*(host for host in usable if host in pooled), *own]))

    @property
    def has_separate_disks(self) -> bool:
        """After `start`: whether a sweep's trials are, or may move to be, on hosts that share no records."""
        return bool(self.spread and self.spread.has_separate_disks)

    @property
    def prerequisites(self) -> "Prerequisites | None":
        return self.submission.prerequisites(self.resolved, self.name.partition("/")[0])

    def plan(self) -> "Launch":
        workspace, of_sweep = self.workspace, list[str]()
        keys = merge(self.request.table, self.request.flags)
        owners = [each for each in workspace.providers() if each.has_machine(str(keys["vm"]))] if "vm" in keys else []
        on = owners[0].target.name if owners and "on" not in self.request.flags else keys.get("on")
        targets = workspace.find_targets(str(on) if on else None)
        if not on:  # this machine was nobody's choice, so a login node that offsite cannot submit from is refused
            targets = [replace(target, configured=False) for target in targets]
        choices = [resolve_job(workspace, self.request, target) for target in targets]
        first, name = choices[0], choices[0].job.name
        self.name = names.check_name(name) if name else names.new_name(is_one_of_many=bool(self.request.calls))
        self.planned = new_runs(self.name, first, workspace.project, of_sweep)
        with _early_listing(first, workspace.project.root) as begun:
            self._probe(choices)
            search = name and name_conflicts.NameSearch(workspace, name, self.pools, not self.options.dry_run)
            self.submission.notices += of_sweep
            self.submission.begun = begun
            self._check_inputs()
        existing = search.existing() if search else []
        self.submission.check_script(first, continues=bool(existing) and not self.options.fresh)
        self._check_needs(is_name_used=bool(existing))
        if search:
            self._claim_name(existing, choices)
        self._warn_of_reuse()
        return self

    def plan_resume(self, name: str, runs: list[LocatedRun], targets: list[Target], spec: Spec, sync: bool) -> "Launch":
        self.name, self.earlier = name, runs
        self.submission.kept = None if sync else spec
        self.submission.subfolder = spec["subfolder"]
        choices = [resolve_job(self.workspace, self.request, target, spec["gpus"]) for target in targets]
        self.planned = [
            planned_run(run.name, run.status["id"], run.status["attempt"], fields)
            for run, fields in zip(runs, trial_fields_of(runs, choices[0].job.vars), strict=True)
        ]
        self._probe(choices)
        self._check_inputs()
        self._check_needs(is_name_used=True)
        self._warn_of_reuse()
        return self

    def plan_like(self, name: str, choices: list[ResolvedJob], planned: list[PlannedRun]) -> "Launch":
        """New runs, which start from nothing. So their name must be free, or be freed."""
        self.name, self.planned = name, planned
        self._probe(choices)
        existing = name_conflicts.NameSearch(self.workspace, name, self.pools, not self.options.dry_run).existing()
        self._check_inputs()
        self._check_needs(is_name_used=bool(existing))
        if existing and not self.options.fresh:
            hint = "Choose another name, or pass --fresh to set that run aside."
            raise UsageError(f"There is already a run called {name}.", "", hint, "name_taken")
        self._claim_name(existing, choices)
        return self

    def start(self) -> list[LocatedRun]:
        self._choose_waiting_hosts()
        self._admit(self.planned, self.earlier)
        try:
            self._note_relaunch()
            with self._announced():
                self._start()
        finally:
            self._close_admission()
        if self.prerequisites and self.prerequisites.has_failed():  # which a host that cannot see it does not know
            from .carry_over import carry_over

            self.runs = carry_over(self.runs, self.reporter, seconds=0)
        pools = (narrowed([pool], run.endpoint) for run in self.runs for pool in self.pools)
        self._note_limits(next((probe for pool in pools if pool for _, probe in pool.answers()), None))
        if self.earlier:
            from .name_reuse import keep_pulled_copy

            keep_pulled_copy(self.name, self.earlier, self.reporter)
        return self.runs

    def preview(self) -> Preview:
        """Where it would go, and the script that a scheduler would be given."""
        self._choose_waiting_hosts()
        self._admit(self.planned, self.earlier)
        pools = self._fixed_pools()
        chosen = next(iter(self._current_hosts(pools).values()), None) or first_free(pools)
        if chosen is None and len(pools) < len(self.pools):
            self.resolved = resolved = self.pools[len(pools)].resolved
            self.submission.common(resolved, resolved.provider.endpoint("", Local()), NO_SCHEDULER, resolved.gpus)
            self._note_limits(None)
            return {"host": None, "gpus": resolved.gpus, "starts_now": True, "script": None}
        self.resolved, endpoint, probe, offer = chosen or shortest_queue(pools)
        common = self.submission.common(self.resolved, endpoint, probe["scheduler"], offer["gpus"])
        self._note_limits(probe)
        if prerequisites := self.prerequisites:
            common["needs"] = prerequisites.needs_on(endpoint)
            self.submission.notices += prerequisites.notices_for(endpoint)
        rendered = self.workspace.channel(endpoint).call(requests.launch.render(common=common, runs=self.planned))
        starts_now = bool(offer["room"]) and not common["needs"]
        return {"host": endpoint.host, "gpus": offer["gpus"], "starts_now": starts_now, **rendered}

    def _admit(self, planned: list[PlannedRun], earlier: list[LocatedRun], stopping: Sequence[LocatedRun] = ()) -> None:
        """Once for each launch. The runs in `stopping` are live, and it replaces them."""
        if self.workspace.config.budgets and not self._admission:
            from .budget import admit

            homes = [narrowed(self.pools, run.endpoint) for run in earlier] if len(planned) == 1 else []
            pools, ids = list(filter(None, homes)) or self.pools, {run.status["id"] for run in stopping}
            self._admission = admit(self.workspace, self.name, pools, planned, self.options.dry_run, ids)
            self.submission.notices += self._admission.notices

    def _close_admission(self) -> None:
        if self._admission:
            self._admission.close(self.runs)

    def _announced(self) -> contextlib.AbstractContextManager[None]:
        if not self.earlier or not self.workspace.buckets():
            return contextlib.nullcontext()
        from .buckets import announced

        return announced(self.earlier, self.submission.launch, self.reporter)

    def _note_relaunch(self) -> None:
        # Any other end has already ended whatever waited for it.
        if needed := [run for run in self.earlier if run.status["state"] == "succeeded" or "/" in run.name]:
            from .carry_over import before_relaunch

            before_relaunch(needed, self.reporter)

    def _warn_of_reuse(self) -> None:
        if self.earlier:
            from .name_reuse import warn_of_reuse

            warn_of_reuse(self.name, self.earlier, self.reporter)

    def _note_limits(self, probe: Probe | None) -> None:
        """Without a probe, the host is a machine that is yet to be made."""
        scheduler, is_cluster = (probe["scheduler"], probe["is_cluster"]) if probe else (NO_SCHEDULER, False)
        self.resolved.notices.extend(support.notices(self.resolved, scheduler, is_cluster, self.submission.gpus))
        if probe:
            self.resolved.notices.extend(probe.get("notices", []))
            self.storage = probe.get("storage")

    def _probe(self, choices: Sequence[ResolvedJob]) -> None:
        self.resolved = choices[0]
        endpoints = [[] if each.provider.makes_machines else each.provider.endpoints() for each in choices]
        compare = sum(map(len, endpoints)) > 1 or len(choices) > 1 or not self.options.queue
        pairs = zip(choices, endpoints, strict=True)
        self.pools = [probe_hosts(self.workspace, job, own, self.name, compare, self.reporter) for job, own in pairs]

    def _fixed_pools(self) -> list[HostPool]:
        """A target that makes machines can always start now, so none after it is reached."""
        return list(itertools.takewhile(lambda pool: not pool.resolved.provider.makes_machines, self.pools))

    def _check_inputs(self) -> None:
        """While the hosts are being asked, and before anything is stopped or made."""
        self.submission.secrets(self.resolved)
        for pool in self.pools:
            self.submission.check_bucket(pool.resolved, len(self.planned))
        self.submission.notices += support.check_resume_args(self.resolved)
        self.submission.notices += support.check_sweep_keys(self.resolved.job, self.planned, self.submission.earlier)
        self.submission.notices += support.unexpanded_variables(self.resolved.job, self.workspace.project)
        self.submission.snapshot(self.resolved)

    def _check_needs(self, is_name_used: bool) -> None:
        job = self.resolved.job
        swept = {key for each in self.planned for key in each.get("settings") or ()}
        if used := swept.intersection(PLACEHOLDER.findall(str([job.needs, job.inputs]))):
            fact = f"The trials of a sweep have the same needs and inputs, so those cannot use {{{{{min(used)}}}}}."
            raise UsageError(fact, "", "Take all that they need, as in --input all=RUN:., and choose in the command.")
        if prerequisites := self.prerequisites:
            if is_name_used:
                prerequisites.refuse_circle()
            prerequisites.check_pools(self.pools, self.options.queue)
            if job.inputs and self.submission.subfolder and not job.cwd:
                starts = f"the command starts in {self.submission.subfolder}"
                self.submission.notices.append(f"The paths of inputs count from the project's root, but {starts}.")

    def _choose_waiting_hosts(self) -> None:
        if self.prerequisites and self.prerequisites.awaited:
            self.pools = [pool for pool in self.pools if not pool.resolved.provider.makes_machines]
            if not self.earlier:  # which stay where they are
                self.pools = self.prerequisites.seeing_pools(self.pools) or self.pools

    def _claim_name(self, existing: list[LocatedRun], choices: Sequence[ResolvedJob]) -> None:
        options = self.options
        # Machines come and go, so their target stands for them.
        sites: set[object] = {endpoint.key for pool in self.pools for endpoint in pool.endpoints}
        sites |= {each.target.name for each in choices if each.provider.makes_machines}
        is_here = any(_site_of(run) in sites for run in existing)
        if (options.fresh or (options.replace and is_here)) and all(pool.endpoints for pool in self.pools):
            shortest_queue(self.pools)  # nothing is stopped or set aside for a request that cannot fit
        live = name_conflicts.check_replaceable(self.name, existing, options.fresh, options.replace)
        try:
            if self.workspace.config.budgets and (live or (existing and options.fresh)):  # nor for one over the budget
                self._admit_in_place_of(existing, live, sites, choices)
            self._take_name(existing, live, sites, choices)
        except BaseException:
            self._close_admission()
            raise

    def _admit_in_place_of(
        self, existing: list[LocatedRun], live: list[LocatedRun], sites: set[object], choices: Sequence[ResolvedJob]
    ) -> None:
        """With the runs and the hosts that the launch has once it has taken the name."""
        planned = [each.copy() for each in self.planned]
        earlier = [] if self.options.fresh else name_conflicts.carry_on(self.name, existing, planned, True, Reporter())
        if earlier and (home := self._home_for(earlier, sites, choices)):
            self._probe([home])
        self._admit(planned, earlier, live)

    def _take_name(
        self, existing: list[LocatedRun], live: list[LocatedRun], sites: set[object], choices: Sequence[ResolvedJob]
    ) -> None:
        options = self.options
        if live and not options.dry_run:
            from offsite.operations.runs.control import stop

            self.reporter.note(f"Stopping the live {self.name}.")
            stopped = {run.name: run for run in stop(live, self.reporter, release=False)}
            existing = [stopped.get(run.name, run) for run in existing]
        if not options.fresh:
            self.earlier = name_conflicts.carry_on(self.name, existing, self.planned, options.dry_run, self.reporter)
        elif not options.dry_run:
            name_conflicts.set_aside(self.name, existing, self.reporter)
        if not self.earlier:
            if existing and not options.dry_run:
                self._probe(choices)  # a replaced run's GPUs are free now
        elif home := self._home_for(self.earlier, sites, choices):
            self._probe([home])
        elif options.replace:
            self._probe(choices)

    def _home_for(
        self, earlier: list[LocatedRun], sites: set[object], choices: Sequence[ResolvedJob]
    ) -> ResolvedJob | None:
        """The job on the target where the name continues, if that is none of the `choices`."""
        used = set(map(_site_of, earlier))
        first, is_told, targets = earlier[0], "on" in self.request.flags, [each.target.name for each in choices]
        if used - sites and (is_told or len(used) > 1):
            fact = f"{self.name} has ended on {first.endpoint.host}, and a name continues where it is."
            hint = f"`offsite resume {self.name} --on {targets[0]} --sync` moves it; --fresh starts anew."
            raise UsageError(fact, "", hint, "name_elsewhere")
        if used - sites or not (is_told or first.status["target"] in targets or len(used) > 1):
            return resolve_job(self.workspace, self.request, home_of(first))
        return None

    def _current_hosts(self, pools: Sequence[HostPool]) -> dict[Endpoint, Candidate]:
        """Those of these pools that hold a run to carry on."""
        endpoints = dict.fromkeys(run.endpoint for run in self.earlier)
        return {endpoint: shortest_queue([pool]) for endpoint in endpoints if (pool := narrowed(pools, endpoint))}

    def _start(self) -> None:
        fixed = self._fixed_pools()
        if len(fixed) == len(self.pools):
            self.runs = self._start_in(fixed, self.options.queue)
            return
        if first_free(fixed):
            with contextlib.suppress(BusyError):
                self.runs = self._start_in(fixed, may_queue=False)
                return
        self.resolved, launch = self.pools[len(fixed)].resolved, self.submission.launch
        provider, run_names = self.resolved.provider, [each["name"] for each in self.planned]
        self.workspace.remember(provider)
        try:
            endpoints = provider.acquire(self.resolved.job, launch, run_names, self.reporter)
            self.pools = [probe_hosts(self.workspace, self.resolved, endpoints, self.name, compare=False)]
            self.runs = self._start_in(self.pools, self.options.queue)
        except BaseException:
            provider.abandon(launch, self.reporter)
            raise
        provider.launched(launch, self.runs, self.reporter)

    def _start_in(self, pools: Sequence[HostPool], may_queue: bool) -> list[LocatedRun]:
        hosts = self._current_hosts(pools)
        if any(run.endpoint not in hosts for run in self.earlier):
            self._move_earlier(pools, hosts, may_queue)
        if len(self.planned) == 1:
            return self._start_one(pools, next(iter(hosts.values()), None), may_queue)
        placed = {run.name: hosts[run.endpoint] for run in self.earlier}
        return sorted(self._spread(pools, placed, may_queue), key=lambda run: run.name)

    def _move_earlier(self, pools: Sequence[HostPool], hosts: dict[Endpoint, Candidate], may_queue: bool) -> None:
        """Those that are on none of `hosts` go to one more, which is added."""
        from offsite.operations.results.move import move_run

        chosen = _free_host(pools, may_queue) or shortest_queue(pools)
        for position, run in enumerate(self.earlier):
            if run.endpoint not in hosts:
                provider = run.provider
                source = make_readable(run, self.reporter)
                self.workspace.remember(chosen.resolved.provider, chosen.endpoint)
                if source.endpoint.key == chosen.endpoint.key:  # a stopped machine that has been started again
                    self.earlier[position] = source._replace(endpoint=chosen.endpoint)
                else:
                    self.earlier[position] = move_run(source, chosen.endpoint, self.reporter)
                    provider.release_machines([source], True, self.reporter)
                    self.submission.note_move(self.earlier[position], bool(source.in_bucket))
        hosts[chosen.endpoint] = chosen

    def _start_one(self, pools: Sequence[HostPool], current: Candidate | None, may_queue: bool) -> list[LocatedRun]:
        for host in [current] if current else (each for pool in pools for each in pool.free()):
            self.resolved = host.resolved
            if host.hosts_needed > 1:
                ranks = self._ranks_with(host)
                if len(ranks) == host.hosts_needed:
                    return self._start_ranks(ranks)
            elif current or (may_queue and len(pools) == 1 and len(pools[0].endpoints) == 1):
                return self.submission.start(host, self.planned, may_queue)
            else:
                try:
                    return self.submission.start(host, self.planned, may_queue=False)
                except BusyError as error:
                    is_only_host = sum(len(pool.endpoints) for pool in pools) == 1
                    if error.code == "output_locked" or is_only_host:
                        raise  # no other host can help
        chosen = shortest_queue(pools)
        if not may_queue or chosen.hosts_needed > 1:
            raise why_nowhere(pools)
        self.resolved = chosen.resolved
        return self.submission.start(chosen, self.planned, may_queue=True)

    def _start_ranks(self, ranks: list[Candidate]) -> list[LocatedRun]:
        if not self.earlier:
            return self.submission.start_ranks(ranks, self.planned[0])
        from offsite.operations.results.move import preparing_ranks

        others, keeps_code = [each.endpoint for each in ranks[1:]], bool(self.submission.kept)
        with preparing_ranks(self.earlier[0], others, keeps_code, self.reporter):
            return self.submission.start_ranks(ranks, self.planned[0])

    def _ranks_with(self, leader: Candidate) -> list[Candidate]:
        """Ranks go back to the hosts that they had, where their own files are."""
        former = [location["host"] for run in self.earlier for location in run.status.get("_ranks") or []]
        others = [each for each in self._pool_of(leader).free() if each.endpoint != leader.endpoint]
        others.sort(key=lambda each: former.index(each.endpoint.host) if each.endpoint.host in former else len(former))
        return [leader, *others][: leader.hosts_needed]

    def _pool_of(self, host: Candidate) -> HostPool:
        return next(pool for pool in self.pools if pool.resolved is host.resolved)

    def _spread(self, pools: Sequence[HostPool], placed: dict[str, Candidate], may_queue: bool) -> list[LocatedRun]:
        from .spreading import Spread

        if len(placed) < len(self.planned):
            free = _free_host(pools, may_queue)
            first = shortest_queue([self._pool_of(free)] if free else pools)
        else:
            first = next(iter(placed.values()))
        if first.hosts_needed > 1:
            hint = "Leave out --nodes, or use a cluster."
            raise UsageError("On plain hosts a sweep's trials use one node each.", "", hint)
        hosts = {host.endpoint: host for host in (*self._pool_of(first).fitting(), *placed.values())}
        self.resolved, self.spread = first.resolved, Spread(self.submission, self.name, list(hosts.values()))
        return self.spread.start(self.planned, placed, may_queue)


def _early_listing(resolved: ResolvedJob, root: Path) -> contextlib.AbstractContextManager[TreeQuery | None]:
    """git can work during the remaining imports, if the whole working tree is to be sent."""
    job = resolved.job
    is_whole = not (job.in_place or job.ref or job.data or job.inputs or resolved.request.calls)
    if is_whole and job.command != HOLD_COMMAND and repository_top(root):
        with contextlib.suppress(FileNotFoundError):
            return contextlib.closing(TreeQuery(root))
    return contextlib.nullcontext()


def _free_host(pools: Sequence[HostPool], may_queue: bool) -> Candidate | None:
    host = first_free(pools)
    if host is None and not may_queue:
        raise why_nowhere(pools)
    return host


def _site_of(run: LocatedRun) -> object:
    if run.status.get("_from_bucket"):
        return run.status["target"]
    return run.endpoint.target if run.provider.makes_machines else run.endpoint.key

"""Launches a run or a sweep: settles its name, chooses hosts, and starts it there."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from offsite.channel import requests
from offsite.channel.endpoint import Endpoint
from offsite.channel.reporter import Reporter
from offsite.channel.transports.local import Local
from offsite.config.flags import merge
from offsite.config.keys import Target
from offsite.operations.planning import support
from offsite.operations.planning.resolved_job import Request, ResolvedJob, read_secrets, resolve_job
from offsite.operations.planning.resume_args import check_resume_args
from offsite.operations.planning.script_check import check_script
from offsite.operations.runs import names
from offsite.operations.runs.find import LocatedRun, make_readable
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import BusyError, OffsiteError, UsageError
from offsite.shared.schema import NO_SCHEDULER, Spec
from offsite.shared.wire import Json

from . import placement, planned_runs
from .name_conflicts import NameSearch
from .placement import Candidate, Pool
from .submission import Submission


class LaunchOptions(NamedTuple):
    """What a launch may do. Unlike a job's keys, it is not stored."""

    fresh: bool = False
    replace: bool = False
    queue: bool = True
    dry_run: bool = False


class Launch:
    """`plan` contacts hosts and changes nothing; `start` carries the plan out."""

    def __init__(self, workspace: Workspace, request: Request, options: LaunchOptions, reporter: Reporter) -> None:
        self.workspace, self.request, self.options, self.reporter = workspace, request, options, reporter
        self.submission = Submission(workspace, reporter, None, options.fresh)
        self.name = ""
        self.entries: list[Json] = []  # each run's own fields
        self.earlier: list[LocatedRun] = []  # the ended runs that it carries on
        self.pools: list[Pool] = []
        self.resolved: ResolvedJob  # for the target that was chosen, or is the first choice
        self.runs: list[LocatedRun] = []

    def plan(self) -> "Launch":
        workspace = self.workspace
        keys = merge(self.request.table, self.request.flags)
        keepers = [each for each in workspace.providers() if each.has_machine(str(keys["vm"]))] if "vm" in keys else []
        on = keepers[0].target.name if keepers and "on" not in self.request.flags else keys.get("on")
        targets = workspace.config.find_targets(str(on) if on else None)
        if not on:  # this machine was nobody's choice, so a login node that offsite cannot submit from is refused
            targets = [replace(target, configured=False) for target in targets]
        resolved_jobs = [resolve_job(workspace, self.request, target) for target in targets]
        job = resolved_jobs[0].job
        self.name = names.check_name(job.name) if job.name else names.new_name()
        self.entries = planned_runs.new_runs(self.name, resolved_jobs[0], workspace.project, self.submission.notices)
        self._open_pools(resolved_jobs)
        search = job.name and NameSearch(workspace, self.name, self.pools, with_machines=not self.options.dry_run)
        self._check_inputs()
        holders = search.holders() if search else []
        self._check_script(continues=bool(holders) and not self.options.fresh)
        if search:
            self._settle_name(holders, targets, resolved_jobs)
        self._warn_of_reuse()
        return self

    def plan_resume(
        self, name: str, runs: Sequence[LocatedRun], targets: Sequence[Target], spec: Spec, sync: bool
    ) -> "Launch":
        self.name = name
        self.submission.earlier = None if sync else spec
        self.submission.subfolder = spec["subfolder"]
        resolved_jobs = [resolve_job(self.workspace, self.request, target, spec["gpus"]) for target in targets]
        self.earlier = list(runs)
        self.entries = planned_runs.resumed_runs(runs, resolved_jobs[0].job)
        self._open_pools(resolved_jobs)
        self._check_inputs()
        self._warn_of_reuse()
        return self

    def start(self) -> list[LocatedRun]:
        runs = self._start()
        probes = (pool.probe_of(found.endpoint) for found in runs for pool in self.pools)
        self._note_limits(next(filter(None, probes), None))
        if self.earlier:
            from .name_reuse import keep_pulled_copy

            keep_pulled_copy(self.name, self.earlier, self.reporter)
        return runs

    def _warn_of_reuse(self) -> None:
        if self.earlier:
            from .name_reuse import warn_of_reuse

            warn_of_reuse(self.name, self.earlier, self.reporter)

    def _start(self) -> list[LocatedRun]:
        pools = list(self.pools)
        # A target that makes machines can always start now, so none after it is reached.
        machines = next((pool for pool in pools if pool.resolved.provider.makes_machines), None)
        if machines is None:
            self.runs = self._start_in(pools, self.options.queue)
            return self.runs
        preferred = pools[: pools.index(machines)]
        if any(any(pool.free()) for pool in preferred):
            with contextlib.suppress(BusyError):
                self.runs = self._start_in(preferred, may_queue=False)
                return self.runs
        self.resolved, launch = machines.resolved, self.submission.launch
        provider = self.resolved.provider
        self.workspace.remember(provider)
        try:
            endpoints = provider.acquire(
                self.resolved.job, launch, [entry["name"] for entry in self.entries], self.reporter
            )
            self.pools = [
                Pool(self.workspace, self.resolved, self.workspace.adopt(provider, endpoints), self.name, False)
            ]
            self.runs = self._start_in(self.pools, self.options.queue)
        except BaseException:
            provider.abandon(launch, self.reporter)
            raise
        provider.launched(launch, self.runs, self.reporter)
        return self.runs

    def preview(self) -> Json:
        """Where it would go, and the script that a scheduler would be given."""
        pools = list(itertools.takewhile(lambda pool: not pool.resolved.provider.makes_machines, self.pools))
        home = self._homes(pools)
        chosen = next(iter(home.values()), None) or next((each for pool in pools for each in pool.free()), None)
        if chosen is None and len(pools) < len(self.pools):
            self.resolved = self.pools[len(pools)].resolved
            self.submission.common(
                self.resolved, self.resolved.provider.endpoint("", Local()), NO_SCHEDULER, self.resolved.gpus
            )
            self._note_limits(None)
            return {"host": None, "gpus": self.resolved.gpus, "starts_now": True, "script": None}
        chosen = chosen or placement.shortest_queue(pools)
        self.resolved = chosen.resolved
        common = self.submission.common(
            chosen.resolved, chosen.endpoint, chosen.probe["scheduler"], chosen.offer["gpus"]
        )
        self._note_limits(chosen.probe)
        rendered = self.workspace.channel(chosen.endpoint).call(
            requests.launch.render(common=common, runs=self.entries)
        )
        return {
            "host": chosen.endpoint.host,
            "gpus": chosen.offer["gpus"],
            "starts_now": bool(chosen.offer["room"]),
            **rendered,
        }

    def _note_limits(self, probe: Json | None) -> None:
        """Without a probe, the host is a machine that is yet to be made."""
        scheduler, is_cluster = (probe["scheduler"], probe["spreads"]) if probe else (NO_SCHEDULER, False)
        self.resolved.notices.extend(support.notices(self.resolved, scheduler, is_cluster, self.submission.gpus))

    def _open_pools(self, resolved_jobs: Sequence[ResolvedJob]) -> None:
        self.resolved = resolved_jobs[0]
        endpoints = [
            [] if resolved.provider.makes_machines else resolved.provider.endpoints() for resolved in resolved_jobs
        ]
        compare = sum(map(len, endpoints)) > 1 or len(resolved_jobs) > 1 or not self.options.queue
        self.pools = [
            Pool(self.workspace, resolved, self.workspace.adopt(resolved.provider, own), self.name, compare)
            for resolved, own in zip(resolved_jobs, endpoints, strict=True)
        ]

    def _check_inputs(self) -> None:
        """While the hosts are being asked, and before anything is stopped or made."""
        read_secrets(self.resolved.job, self.workspace.project)
        self.submission.notices += check_resume_args(self.resolved.command, self.resolved.job)
        self.submission.notices += support.unexpanded_variables(self.resolved.job, self.workspace.project)
        self.submission.snapshot(self.resolved)

    def _check_script(self, continues: bool) -> None:
        resolved, submission, root = self.resolved, self.submission, self.workspace.project.root
        submission.notices += check_script(
            resolved, submission.snapshot(resolved), root, submission.subfolder, continues
        )

    def _settle_name(
        self, holders: list[LocatedRun], targets: Sequence[Target], resolved_jobs: Sequence[ResolvedJob]
    ) -> None:
        is_here = any(self._pool_key(found) in self._keys_of(pool) for found in holders for pool in self.pools)
        if (self.options.fresh or (self.options.replace and is_here)) and all(pool.endpoints for pool in self.pools):
            placement.shortest_queue(self.pools)  # nothing is stopped or set aside for a request that cannot fit
        self.earlier = planned_runs.clear_name(self.name, holders, self.entries, self.options, self.reporter)
        if not self.earlier:
            if holders and not self.options.dry_run:
                self._open_pools(resolved_jobs)  # a replaced run's GPUs are free now
            return
        homes = {self._pool_key(found) for found in self.earlier}
        first, is_told = self.earlier[0], "on" in self.request.flags
        is_among = homes <= {key for pool in self.pools for key in self._keys_of(pool)}
        if not is_among and (is_told or len(homes) > 1):
            fact = f"{self.name} has ended on {first.endpoint.host}, and a name continues where it is."
            hint = f"`offsite resume {self.name} --on {targets[0].name} --sync` moves it; --fresh starts anew."
            raise UsageError(fact, "", hint, "name_elsewhere")
        is_same_target = first.status["target"] in [target.name for target in targets]
        if not is_among or not (is_told or is_same_target or len(homes) > 1):
            home = self.workspace.home_target(first.endpoint, first.status["_place"])
            self._open_pools([resolve_job(self.workspace, self.request, home)])
        elif self.options.replace:
            self._open_pools(resolved_jobs)

    def _pool_key(self, found: LocatedRun) -> object:
        return (
            found.endpoint.target if self.workspace.provider_of(found.endpoint).makes_machines else found.endpoint.key
        )

    def _keys_of(self, pool: Pool) -> list[object]:
        return (
            [pool.resolved.target.name]
            if pool.resolved.provider.makes_machines
            else [endpoint.key for endpoint in pool.endpoints]
        )

    def _homes(self, pools: Sequence[Pool]) -> dict[Endpoint, Candidate]:
        """For each place of these pools that holds a run to carry on: what it offers."""
        homes = {}
        for endpoint in dict.fromkeys(found.endpoint for found in self.earlier):
            alone = next(filter(None, (pool.narrowed(endpoint) for pool in pools)), None)
            if alone:
                homes[endpoint] = placement.shortest_queue([alone])
        return homes

    def _start_in(self, pools: Sequence[Pool], may_queue: bool) -> list[LocatedRun]:
        homes = self._homes(pools)
        if any(found.endpoint not in homes for found in self.earlier):
            homes = self._bring_over(pools, homes, may_queue)
        placed = {found.name: found.endpoint for found in self.earlier}
        if len(self.entries) == 1:
            return self._start_one(pools, next(iter(homes.values()), None), may_queue)
        started = []
        for endpoint, home in homes.items():
            self.resolved = home.resolved
            started += self.submission.start(
                home, [e for e in self.entries if placed.get(e["name"]) == endpoint], may_queue
            )
        waiting = [entry for entry in self.entries if entry["name"] not in placed]
        return sorted(
            started + (self._spread(pools, waiting, may_queue) if waiting else []), key=lambda found: found.name
        )

    def _bring_over(
        self, pools: Sequence[Pool], homes: dict[Endpoint, Candidate], may_queue: bool
    ) -> dict[Endpoint, Candidate]:
        from offsite.operations.results.move import carry

        chosen = next((each for pool in pools for each in pool.free()), None)
        if chosen is None and not may_queue:
            raise placement.why_nowhere(pools)
        chosen = chosen or placement.shortest_queue(pools)
        for position, found in enumerate(self.earlier):
            if found.endpoint not in homes:
                provider = self.workspace.provider_of(found.endpoint)
                source = make_readable(found, self.reporter)
                self.workspace.remember(chosen.resolved.provider, chosen.endpoint)
                if source.endpoint.key == chosen.endpoint.key:  # a stopped machine that has been started again
                    self.earlier[position] = source._replace(endpoint=chosen.endpoint)
                else:
                    self.earlier[position] = carry(source, chosen.endpoint, self.reporter)
                    provider.release_machines([source], True, self.reporter)
                    self.submission.note_move(self.earlier[position])
        return {**homes, chosen.endpoint: chosen}

    def _start_one(self, pools: Sequence[Pool], home: Candidate | None, may_queue: bool) -> list[LocatedRun]:
        free = (each for pool in pools for each in pool.free())
        for candidate in [home] if home else free:
            self.resolved = candidate.resolved
            if candidate.hosts_needed > 1:
                ranks = self._ranks_with(candidate, pools)
                if len(ranks) == candidate.hosts_needed:
                    return self._start_ranks(ranks)
            elif home or (may_queue and len(pools) == 1 and len(pools[0].endpoints) == 1):
                return self.submission.start(candidate, self.entries, may_queue)
            else:
                try:
                    return self.submission.start(candidate, self.entries, may_queue=False)
                except BusyError as error:
                    if error.code == "output_locked":
                        raise  # no other host can help
        chosen = placement.shortest_queue(pools)
        if not may_queue or chosen.hosts_needed > 1:
            raise placement.why_nowhere(pools)
        self.resolved = chosen.resolved
        return self.submission.start(chosen, self.entries, may_queue=True)

    def _start_ranks(self, ranks: list[Candidate]) -> list[LocatedRun]:
        if not self.earlier:
            return self.submission.start_ranks(ranks, self.entries[0])
        from offsite.operations.results.move import ranks_equipped

        others, keeps_code = [each.endpoint for each in ranks[1:]], bool(self.submission.earlier)
        with ranks_equipped(self.earlier[0], others, keeps_code, self.reporter):
            return self.submission.start_ranks(ranks, self.entries[0])

    def _ranks_with(self, leader: Candidate, pools: Sequence[Pool]) -> list[Candidate]:
        """Ranks go back to the hosts that they had, where their own files are."""
        pool = next(pool for pool in pools if pool.resolved is leader.resolved)
        former = [endpoint["host"] for found in self.earlier for endpoint in found.status.get("_ranks") or []]
        others = [each for each in pool.free() if each.endpoint != leader.endpoint]
        others.sort(key=lambda each: former.index(each.endpoint.host) if each.endpoint.host in former else len(former))
        return [leader, *others][: leader.hosts_needed]

    def _spread(self, pools: Sequence[Pool], waiting: list[Json], may_queue: bool) -> list[LocatedRun]:
        pool = next((pool for pool in pools if any(pool.free())), None)
        if pool is None and not may_queue:
            raise placement.why_nowhere(pools)
        first = placement.shortest_queue([pool] if pool else pools)
        if first.hosts_needed > 1:
            raise UsageError(
                "On plain hosts a sweep's trials use one node each.", "", "Leave out --nodes, or use a cluster."
            )
        self.resolved = first.resolved
        candidates = list(next(pool for pool in pools if pool.resolved is first.resolved).fitting())
        started: list[LocatedRun] = []
        for candidate, count, parallel in placement.share_out(candidates, len(waiting), self.resolved.job.parallel):
            try:
                started += self.submission.start(candidate, waiting[len(started) :][:count], True, parallel)
            except OffsiteError as error:
                if started:
                    error.hint += (
                        f" {len(started)} trials have started on other hosts; `offsite stop {self.name}` ends them."
                    )
                raise
        return started

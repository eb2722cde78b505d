"""Deals a sweep's trials out to a target's hosts. Plain hosts that share a disk get one list, and take from it."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from offsite.channel import requests
from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import in_parallel
from offsite.config.keys import Job
from offsite.config.targets import target_record
from offsite.operations.runs.find import LocatedRun, describe_problem
from offsite.shared.errors import OffsiteError
from offsite.shared.metrics import halving
from offsite.shared.schema import NO_SCHEDULER, PlannedRun, RunStatus

from .placement import Candidate
from .submission import LaunchSubmission


class Portion(NamedTuple):
    """Trials that were started by one request, and their part of `parallel`."""

    host: Candidate  # which has their code and data
    trials: list[PlannedRun]
    parallel: int | None


class Spread:
    def __init__(self, submission: LaunchSubmission, name: str, hosts: Sequence[Candidate]) -> None:
        self.submission, self.name, self.hosts = submission, name, list(hosts)
        self.job = hosts[0].resolved.job
        self.portions: list[Portion] = []
        # For each host, a number that is equal where the root is shared, and one for the scratch folder.
        self.disks = {host.endpoint: (number, number) for number, host in enumerate(hosts)}
        self.has_servers = len(hosts) > 1 and all(map(_is_lab_server, hosts))
        self.is_pool = self.has_servers and not self.job.tmux  # whose session is opened at the launch, on one host
        self.may_move = False

    @property
    def has_separate_disks(self) -> bool:
        used = self.hosts if self.may_move else [portion.host for portion in self.portions]
        return len({self.disk_of(host.endpoint) for host in used}) > 1

    def disk_of(self, endpoint: Endpoint) -> int:
        return self.disks[endpoint][0]

    def start(self, planned: list[PlannedRun], placed: Mapping[str, Candidate], may_queue: bool) -> list[LocatedRun]:
        """`placed` has the host of each trial that has run before."""
        prerequisites = self.submission.prerequisites(self.hosts[0].resolved, self.name)
        waits = bool(prerequisites and prerequisites.awaited)
        if self.has_servers:
            self._compare_disks([host.endpoint for host in placed.values()])
        self.may_move = self.is_pool and not waits and len(placed) < len(planned)
        # Earlier results, and inputs that are copied later, are in the scratch folder.
        sites = self._sites(needs_scratch=bool(placed) or (waits and bool(self.job.inputs)))
        dealt = [(site, own) for site, own in zip(sites, self._deal(sites, planned, placed), strict=True) if own]
        parts = self._parts([site for site, _ in dealt], [len(own) for _, own in dealt])
        started: list[LocatedRun] = []
        for (site, own), part in zip(dealt, parts, strict=True):
            try:
                started += self._start_on(site, Portion(site[0], own, part), may_queue)
            except OffsiteError as error:
                if started:
                    stop = f"`offsite stop {self.name}` ends them."
                    error.hint += f" {len(started)} trials have started on other hosts; {stop}"
                raise
        return started

    def _compare_disks(self, needed: Sequence[Endpoint]) -> None:
        workspace, numbers = self.submission.workspace, range(len(self.hosts))
        project, launch = workspace.project.name, self.submission.launch

        def leave(number: int) -> None:
            resolved, endpoint, _, _ = self.hosts[number]
            target = target_record(resolved.target)
            request = requests.pools.leave_marks(project=project, target=target, launch=launch, number=number)
            workspace.channel(endpoint).call(request)

        def take(number: int) -> tuple[list[int], list[int]]:
            if isinstance(error := left[number], OffsiteError):
                raise error
            resolved, endpoint, _, _ = self.hosts[number]
            target = target_record(resolved.target)
            request = requests.pools.take_marks(project=project, target=target, launch=launch, number=number)
            return workspace.channel(endpoint).call(request)

        left = in_parallel(leave, numbers)
        answers = in_parallel(take, numbers)
        seen = [answer for answer in answers if not isinstance(answer, OffsiteError)]
        for number, (host, answer) in enumerate(zip(list(self.hosts), answers, strict=True)):
            if not isinstance(answer, OffsiteError):
                root, scratch = (max((s[n] for s in seen if number in s[n]), key=len, default=[number]) for n in (0, 1))
                self.disks[host.endpoint] = min(root), min(scratch)
            elif host.endpoint in needed or not seen:
                raise answer
            else:
                self._skip(host, answer)

    def _skip(self, host: Candidate, error: OffsiteError) -> None:
        self.hosts = [each for each in self.hosts if each is not host]
        self.submission.notices.append(f"Skipped {describe_problem(host.endpoint, error)}")

    def _sites(self, needs_scratch: bool) -> list[list[Candidate]]:
        """The hosts that can take each other's trials. The first of each has room, if any has."""
        sites: dict[Hashable, list[Candidate]] = {}
        for host in self.hosts:
            disk = self.disks[host.endpoint][: 1 + needs_scratch]
            sites.setdefault((disk, host.endpoint.target) if self.is_pool else host.endpoint, []).append(host)
        return [sorted(site, key=lambda host: not host.offer["room"]) for site in sites.values()]

    def _deal(
        self, sites: list[list[Candidate]], planned: list[PlannedRun], placed: Mapping[str, Candidate]
    ) -> list[list[PlannedRun]]:
        if len(sites) == 1:
            return [planned]
        site_of = {host.endpoint: number for number, site in enumerate(sites) for host in site}
        # A sweep that grows adds to the groups that it has.
        earlier = (
            [] if self.submission.fresh else [(host, run) for host in self.hosts for run in host.probe["existing"]]
        )
        homes = {group_of(self.job, run): site_of[host.endpoint] for host, run in earlier if not run.get("_moved")}
        dealt: list[list[PlannedRun]] = [[] for _ in sites]
        free: dict[Hashable, list[PlannedRun]] = {}
        for trial in planned:
            group, host = group_of(self.job, trial), placed.get(trial["name"])
            if host or group in homes:
                dealt[site_of[host.endpoint] if host else homes[group]].append(trial)
            else:
                free.setdefault(group, []).append(trial)
        groups = iter(free.values())
        for own, count in zip(dealt, share_out(_weights(sites), len(free), self.job.parallel), strict=True):
            own += [trial for _ in range(count) for trial in next(groups)]
        return dealt

    def _parts(self, sites: list[list[Candidate]], counts: list[int]) -> Sequence[int | None]:
        parallel = self.job.parallel
        if not parallel or len(sites) == 1:
            return [parallel] * len(sites)
        if parallel < len(sites):
            fact = (
                f"The trials must stay on {len(sites)} hosts that share no disk, and each of those runs one at a time"
            )
            self.submission.notices.append(f"{fact}, although --parallel is {parallel}.")
        parts, weights = [1] * len(sites), _weights(sites)
        for _ in range(min(parallel, sum(counts)) - len(sites)):
            wanting = [number for number, count in enumerate(counts) if parts[number] < count]
            parts[max(wanting, key=lambda number: weights[number] / parts[number])] += 1
        return parts

    def _start_on(self, site: list[Candidate], portion: Portion, may_queue: bool) -> list[LocatedRun]:
        submission, (first, trials, parallel) = self.submission, portion
        again = any(trial["after"] for trial in trials)
        if again and submission.earlier:  # whose own data it knows only on that host
            first = next((host for host in site if host.endpoint.location() == submission.earlier["place"]), first)
        self.portions.append(portion._replace(host=first))
        others = [host for host in site if host is not first]
        pool = [host.endpoint.location() for host in (first, *others)] if self.is_pool else []
        started = submission.start(first, trials, may_queue or not again or first is not site[0], parallel, pool)
        for host in others:
            try:
                submission.join(host, first, trials[0], started[0], shares_scratch=self._shares_scratch(host, first))
            except OffsiteError as error:
                self._skip(host, error)
        return started

    def _shares_scratch(self, host: Candidate, other: Candidate) -> bool:
        is_same_path = host.probe["data_store"] == other.probe["data_store"]
        return is_same_path and self.disks[host.endpoint] == self.disks[other.endpoint]


def group_of(job: Job, trial: PlannedRun | RunStatus) -> Hashable:
    """Trials with the same answer must stay on one disk, where early stopping judges them together."""
    if not job.early_stop or not job.mean_over:
        return trial["name"]
    return halving.group_of(trial.get("settings"), job.mean_over)


def share_out(weights: Sequence[int], count: int, parallel: int | None) -> list[int]:
    """How many of `count` each gets. No more than `parallel` get any."""
    slots = [number for number, weight in enumerate(weights) for _ in range(min(weight, count))][:parallel]
    taken = [slots[turn % len(slots)] for turn in range(count)]
    return [taken.count(number) for number in range(len(weights))]


def _weights(sites: Iterable[list[Candidate]]) -> list[int]:
    """How many trials each can start now, or else could at best."""
    offers = [[host.offer for host in site] for site in sites]
    rooms = [sum(offer["room"] for offer in own) for own in offers]
    return rooms if any(rooms) else [sum(offer["capacity"] for offer in own) for own in offers]


def _is_lab_server(host: Candidate) -> bool:
    return host.probe["scheduler"] == NO_SCHEDULER and not host.resolved.provider.makes_machines

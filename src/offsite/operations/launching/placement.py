"""Asks hosts what they can do for a job, and chooses among them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from offsite.channel import requests
from offsite.channel.connection import error_from
from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import Pending
from offsite.channel.reporter import Reporter
from offsite.config.targets import target_record
from offsite.operations.planning import support
from offsite.operations.planning.resolved_job import ResolvedJob, job_record
from offsite.operations.runs.find import describe_problem
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import BusyError, OffsiteError, UnreachableError, UsageError, encode_error
from offsite.shared.replies import Offer, Probe
from offsite.shared.text import format_size


class Candidate(NamedTuple):
    resolved: ResolvedJob
    endpoint: Endpoint
    probe: Probe
    offer: Offer

    @property
    def hosts_needed(self) -> int:
        return 1 if self.probe["is_cluster"] else self.resolved.job.nodes


class HostPool(NamedTuple):
    """One target's hosts, all asked at once. An answer is waited for only when the choice depends on it."""

    resolved: ResolvedJob
    probes: dict[Endpoint, Pending[Probe]]

    @property
    def endpoints(self) -> list[Endpoint]:
        return list(self.probes)

    def answers(self) -> Iterator[tuple[Endpoint, Probe]]:
        for endpoint, pending in self.probes.items():
            if not isinstance(probe := pending.outcome(), OffsiteError):
                yield endpoint, probe

    def fitting(self) -> Iterator[Candidate]:
        """In order of preference. Where the default is a GPU, a host that has none is a last resort."""
        without_gpus = []
        any_gpus = False
        for endpoint, probe in self.answers():
            if (offer := probe.get("offer")) and offer["capacity"]:
                if offer["gpus"] is None:
                    without_gpus.append(Candidate(self.resolved, endpoint, probe, offer))
                else:
                    any_gpus = True
                    yield Candidate(self.resolved, endpoint, probe, offer)
        if not any_gpus:
            yield from without_gpus

    def free(self) -> Iterator[Candidate]:
        """Those that can start it now: first the ones that have the very GPUs asked for."""
        second_best = []
        for candidate in self.fitting():
            if candidate.offer["room"] and candidate.offer["preferred"]:
                yield candidate
            elif candidate.offer["room"]:
                second_best.append(candidate)
        yield from second_best

    def problems(self) -> Iterator[tuple[Endpoint, OffsiteError]]:
        """The hosts that are known by now to be of no use."""
        for endpoint, pending in self.probes.items():
            probe = pending.outcome() if pending.is_done else None
            if isinstance(probe, OffsiteError):
                yield endpoint, probe
            elif probe and "error" in probe:
                yield endpoint, error_from(endpoint, probe["error"])


def probe_hosts(
    workspace: Workspace,
    resolved: ResolvedJob,
    endpoints: list[Endpoint],
    name: str,
    compare: bool,
    reporter: Reporter | None = None,
) -> HostPool:
    """With a `reporter`, it waits for hosts that have yet to start."""
    job, target, gpus = job_record(resolved.job), target_record(resolved.target), resolved.gpus
    project = workspace.project.name
    request = requests.launch.probe(project=project, name=name, job=job, target=target, gpus=gpus, compare=compare)

    def ask(endpoint: Endpoint) -> Probe:
        if reporter:
            resolved.provider.await_host(endpoint, reporter)
        try:
            probe = workspace.channel(endpoint).call(request)
        except OffsiteError as error:
            if error.code != "unknown_host" or resolved.target.configured:
                raise
            near = workspace.config.near_target(endpoint.host)
            hint = f"Did you mean {near}?" if near else error.hint
            raise UsageError(error.fact, error.evidence, hint, error.code) from None
        try:
            support.check(resolved, probe)
        except UsageError as error:
            probe.pop("offer", None)
            probe["error"] = encode_error(error)
        return probe

    workspace.adopt(resolved.provider, endpoints)
    if endpoints and not endpoints[0].is_local:
        workspace.client.bundle(endpoints[0])  # in a thread, each system call would wait behind this one's imports
    return HostPool(resolved, {endpoint: Pending(ask, endpoint) for endpoint in endpoints})


def narrowed(pools: Sequence[HostPool], endpoint: Endpoint) -> HostPool | None:
    """The first pool that has this host, with its answer alone."""
    hosts = ((pool, own) for pool in pools for own in pool.probes if own.key == endpoint.key)
    return next((pool._replace(probes={own: pool.probes[own]}) for pool, own in hosts), None)


def first_free(pools: Sequence[HostPool]) -> Candidate | None:
    return next((candidate for pool in pools for candidate in pool.free()), None)


def shortest_queue(pools: Sequence[HostPool]) -> Candidate:
    """On the first target that fits. Raises the reason if none ever will."""
    for pool in pools:
        if candidates := list(pool.fitting()):
            return min(candidates, key=lambda each: each.offer["waiting"] / each.offer["capacity"])
    raise why_nowhere(pools)


def why_nowhere(pools: Sequence[HostPool]) -> OffsiteError:
    answers = [(endpoint, answer) for pool in pools for endpoint, answer in pool.answers() if "offer" in answer]
    skipped = {endpoint: error for pool in pools for endpoint, error in pool.problems()}
    if not answers and (len(skipped) == 1 or {error.code for error in skipped.values()} == {"unsupported"}):
        return next(iter(skipped.values()))
    lines = [f"{endpoint.host}: {answer['offer']['why'] or 'could take it'}" for endpoint, answer in answers]
    evidence = "\n".join([*lines, *(describe_problem(endpoint, error) for endpoint, error in skipped.items())])
    if not answers:
        return UnreachableError("No host can be used.", evidence, "`offsite doctor` checks each one.", "no_host")
    fits = sum(1 for _, answer in answers if answer["offer"]["capacity"])
    if fits >= (1 if answers[0][1]["is_cluster"] else pools[0].resolved.job.nodes):
        hint = "`offsite gpus` shows who has them. Without --no-queue, a run on one node waits its turn."
        return BusyError("It cannot start now.", evidence, hint, "no_free_gpus")
    hint = "Ask for less, or choose another target. `offsite gpus` shows what there is."
    request = _describe_request(pools[0].resolved)
    if skipped:
        return OffsiteError(f"{request} fits none of the hosts that answered.", evidence, hint, "never_fits")
    return UsageError(f"{request} can never fit.", evidence, hint, "never_fits")


def _describe_request(resolved: ResolvedJob) -> str:
    job, gpus = resolved.job, resolved.gpus or {"count": 1, "type": None}
    parts = [f"{gpus.get('fraction') or gpus['count']} x {gpus['type'] or 'GPU'}"]
    parts += [f"with {format_size(job.gpu_memory)}"] if job.gpu_memory else []
    parts += [f"with the ids {','.join(map(str, job.gpu_ids))}"] if job.gpu_ids and job.force else []
    parts += [f"on each of {job.nodes} nodes"] if job.nodes > 1 else []
    return f"The request for {' '.join(parts)}"

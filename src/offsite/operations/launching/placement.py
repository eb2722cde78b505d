"""Asks hosts what they can do for a job, and chooses among them."""

import copy
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from offsite.channel import requests
from offsite.channel.connection import error_from
from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import Pending
from offsite.config.units import format_size
from offsite.operations.planning import support
from offsite.operations.planning.resolved_job import ResolvedJob
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import BusyError, OffsiteError, UnreachableError, UsageError, encode_error
from offsite.shared.wire import Json


class Candidate(NamedTuple):
    resolved: ResolvedJob
    endpoint: Endpoint
    probe: Json  # see agent/ops/launch.py

    @property
    def offer(self) -> Json:
        """The fields of the scheduler's Offer."""
        return dict(self.probe["offer"])

    @property
    def hosts_needed(self) -> int:
        return 1 if self.probe["spreads"] else self.resolved.job.nodes


class Pool:
    """One target's hosts, all asked at once. An answer is waited for only when the choice depends on it."""

    def __init__(
        self, workspace: Workspace, resolved: ResolvedJob, endpoints: Sequence[Endpoint], name: str, compare: bool
    ) -> None:
        self.workspace, self.resolved, self.endpoints = workspace, resolved, list(endpoints)
        request = {"project": workspace.project.name, "name": name, "gpus": resolved.gpus, "compare": compare}
        request.update(resolved.keys())
        self._pending = [Pending(lambda p: self._probe(p, request), endpoint) for endpoint in endpoints]
        self.skipped: dict[Endpoint, OffsiteError] = {}

    def _probe(self, endpoint: Endpoint, request: Json) -> Json:
        answer: Json = self.workspace.channel(endpoint).call(requests.launch.probe(**request))
        try:
            support.check(self.resolved, answer)
        except UsageError as error:
            answer.pop("offer", None)
            answer["error"] = encode_error(error)
        return answer

    def probe_of(self, endpoint: Endpoint) -> Json | None:
        alone = self.narrowed(endpoint)
        return next((answer for _, answer in alone.answers()), None) if alone else None

    def answers(self) -> Iterator[tuple[Endpoint, Json]]:
        for endpoint, pending in zip(self.endpoints, self._pending, strict=True):
            answer = pending.outcome()
            if isinstance(answer, OffsiteError):
                self.skipped[endpoint] = self._with_suggestion(answer, endpoint)
                continue
            if "error" in answer:
                self.skipped[endpoint] = error_from(endpoint, answer["error"])
            yield endpoint, answer

    def fitting(self) -> Iterator[Candidate]:
        """In order of preference. Where the default is a GPU, a host that has none is a last resort."""
        without_gpus = []
        any_gpus = False
        for endpoint, answer in self.answers():
            if "offer" in answer and answer["offer"]["capacity"]:
                if answer["offer"]["gpus"] is None:
                    without_gpus.append(Candidate(self.resolved, endpoint, answer))
                else:
                    any_gpus = True
                    yield Candidate(self.resolved, endpoint, answer)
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

    def narrowed(self, endpoint: Endpoint) -> "Pool | None":
        """The same answers, from that one host, if it is in the pool."""
        for own, pending in zip(self.endpoints, self._pending, strict=True):
            if own.key == endpoint.key:
                alone = copy.copy(self)
                alone.endpoints, alone._pending, alone.skipped = [own], [pending], {}
                return alone
        return None

    def problems(self) -> dict[Endpoint, OffsiteError]:
        """The hosts that are known by now to be of no use."""
        for endpoint, pending in zip(self.endpoints, self._pending, strict=True):
            answer = pending.outcome() if pending.is_done else {}
            if isinstance(answer, OffsiteError) or "error" in answer:
                self.skipped.setdefault(
                    endpoint, answer if isinstance(answer, OffsiteError) else error_from(endpoint, answer["error"])
                )
        return self.skipped

    def _with_suggestion(self, error: OffsiteError, endpoint: Endpoint) -> OffsiteError:
        if error.code != "unknown_host" or self.resolved.target.configured:
            return error
        near = self.workspace.config.near_target(endpoint.host)
        return UsageError(error.fact, error.evidence, f"Did you mean {near}?" if near else error.hint, error.code)


def shortest_queue(pools: Sequence[Pool]) -> Candidate:
    """On the first target that fits. Raises the reason if none ever will."""
    for pool in pools:
        candidates = list(pool.fitting())
        if candidates:
            return min(candidates, key=lambda each: each.offer["waiting"] / each.offer["capacity"])
    raise why_nowhere(pools)


def share_out(
    candidates: Sequence[Candidate], count: int, parallel: int | None
) -> list[tuple[Candidate, int, int | None]]:
    """For a sweep: each host's number of trials and its part of `parallel`, by how many it can start now."""
    weights = [each.offer["room"] for each in candidates]
    if not any(weights):
        weights = [each.offer["capacity"] for each in candidates]
    slots = [host for host, weight in enumerate(weights) for _ in range(min(weight, count))][:parallel]
    shares = []
    for host in dict.fromkeys(slots[:count]):
        trials = sum(1 for trial in range(count) if slots[trial % len(slots)] == host)
        at_once = parallel and sum(1 for turn in range(parallel) if slots[turn % len(slots)] == host)
        shares.append((candidates[host], trials, at_once))
    return shares


def why_nowhere(pools: Sequence[Pool]) -> OffsiteError:
    answers = [(endpoint, answer) for pool in pools for endpoint, answer in pool.answers() if "offer" in answer]
    skipped = {endpoint: error for pool in pools for endpoint, error in pool.skipped.items()}
    if not answers and (len(skipped) == 1 or {error.code for error in skipped.values()} == {"unsupported"}):
        return next(iter(skipped.values()))
    lines = [f"{endpoint.host}: {answer['offer']['why'] or 'could take it'}" for endpoint, answer in answers]
    evidence = "\n".join([*lines, *(describe_skip(endpoint, error) for endpoint, error in skipped.items())])
    if not answers:
        return UnreachableError("No host can be used.", evidence, "`offsite doctor` checks each one.", "no_host")
    fits = sum(1 for _, answer in answers if answer["offer"]["capacity"])
    if fits >= (1 if answers[0][1]["spreads"] else pools[0].resolved.job.nodes):
        hint = "`offsite gpus` shows who has them. Without --no-queue, a run on one node waits its turn."
        return BusyError("It cannot start now.", evidence, hint, "no_free_gpus")
    hint = "Ask for less, or choose another target. `offsite gpus` shows what there is."
    request = _describe_request(pools[0].resolved)
    if skipped:
        return OffsiteError(f"{request} fits none of the hosts that answered.", evidence, hint, "never_fits")
    return UsageError(f"{request} can never fit.", evidence, hint, "never_fits")


def _describe_request(resolved: ResolvedJob) -> str:
    job, gpus = resolved.job, resolved.gpus or {"count": 1, "type": None}
    parts = [f"{gpus['count']} x {gpus['type'] or 'GPU'}"]
    parts += [f"with {format_size(job.gpu_memory)}"] if job.gpu_memory else []
    parts += [f"with the ids {','.join(map(str, job.gpu_ids))}"] if job.gpu_ids and job.force else []
    parts += [f"on each of {job.nodes} nodes"] if job.nodes > 1 else []
    return f"The request for {' '.join(parts)}"


def describe_skip(endpoint: Endpoint, error: OffsiteError) -> str:
    return f"{endpoint.host}: " + " ".join(
        [error.fact.removeprefix(f"{endpoint.host}: "), *error.evidence.splitlines()[-2:]]
    )

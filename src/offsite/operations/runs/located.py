"""A run and where its records can be read, and how several reports of one run become one."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

from offsite.backends.provider import Provider
from offsite.channel import requests
from offsite.channel.connection import Channel
from offsite.channel.endpoint import Endpoint
from offsite.shared.errors import OffsiteError, UnreachableError
from offsite.shared.replies import RunUpdate
from offsite.shared.schema import RunRef, RunStatus, Spec
from offsite.shared.wire import Request

from .workspace import Workspace

if TYPE_CHECKING:
    from offsite.backends.bucket_runs import BucketRuns

# Of a connection that only the user can mend, so the cure is given even where other problems get one line.
CURABLE_ERRORS = ("host_key_changed", "host_key_unknown", "address_closed", "ssh_proxy")
STORED_NAME = re.compile(r"[A-Za-z0-9_][\w.~-]*(/\d+)?", re.ASCII)
FIELDS = (
    *("id", "name", "state", "ended", "reason", "message", "target", "host", "hosts", "attempt", "exit_code"),
    *("gpu_ids", "gpu_fraction", "job_id", "command_name", "tmux_name", "wandb_run_name", "reachable"),
    *("created_at", "launched_at", "started_at", "ended_at", "deadline", "estimated_start", "note", "hold"),
)
UNKNOWN = cast(RunStatus, dict.fromkeys(FIELDS))  # a run whose records cannot be read has only a few of them


class LocatedRun(NamedTuple):
    """A run, and where its records can be read."""

    workspace: Workspace
    endpoint: Endpoint
    status: RunStatus
    copy: "LocatedRun | None" = None  # in its bucket, while its host does not answer
    problem: OffsiteError | None = None  # why its host did not answer

    @property
    def name(self) -> str:
        return self.status["name"]

    @property
    def group(self) -> str:
        """Its sweep's name, or else its own."""
        return self.name.partition("/")[0]

    @property
    def ref(self) -> RunRef:
        return {"project": self.workspace.project.name, "name": self.name, "id": self.status["id"], "rank": 0}

    @property
    def channel(self) -> Channel:
        return self.workspace.channel(self.endpoint)

    @property
    def provider(self) -> Provider:
        return self.workspace.provider_of(self.endpoint)

    @property
    def in_bucket(self) -> "tuple[BucketRuns, LocatedRun] | None":
        """If only its bucket speaks for it."""
        run = self.copy or self
        return (cast("BucketRuns", run.provider), run) if run.status.get("_from_bucket") else None

    def ranks(self) -> list[tuple[Endpoint, RunRef]]:
        """Each further rank that keeps records on a host of its own."""
        ranks = enumerate(self.status.get("_ranks") or [], 1)
        return [(self.workspace.endpoint_of(location), {**self.ref, "rank": rank}) for rank, location in ranks]

    def spec(self) -> Spec:
        """The latest attempt's settings."""
        return self.channel.call(requests.status.spec(ref=self.ref))

    def public(self) -> dict[str, object]:
        """The status, as --json has it."""
        return {key: value for key, value in self.status.items() if not key.startswith("_")}

    def unreached(self, error: OffsiteError) -> "LocatedRun":
        """Its last state stands."""
        cause = " ".join([error.fact, *error.evidence.splitlines()[-1:]])
        message = self.status["message"] if self.status["ended"] else cause
        status: RunStatus = {**self.status, "reachable": False, "message": message, "_cached": True}
        return self._replace(status=status, problem=error)

    def require_reachable(self) -> "LocatedRun":
        if self.status["reachable"]:
            return self
        if self.problem and self.problem.code in CURABLE_ERRORS:
            raise self.problem
        fact = f"{self.name} is on {self.status['host']}, which does not answer."
        raise UnreachableError(fact, self.status["message"] or "", "Try again when it is back.", "unreachable")

    def require_readable(self) -> "LocatedRun":
        if self.status.get("_unreadable"):
            raise OffsiteError(str(self.status["message"]), code=self.status["reason"] or "")
        return self


class RunListing(NamedTuple):
    runs: list[LocatedRun]  # oldest first
    unreachable: dict[Endpoint, OffsiteError]


def accept(
    workspace: Workspace, endpoint: Endpoint, statuses: Sequence[RunStatus], whole: bool = False
) -> list[LocatedRun]:
    """Takes in a host's statuses. A name becomes a folder here, so one that offsite would not make is dropped."""
    provider = workspace.provider_of(endpoint)
    valid = [each for each in statuses if isinstance(each, dict) and STORED_NAME.fullmatch(str(each.get("name")))]
    complete = [provider.add_cloud_status(endpoint, completed(status)) for status in valid]
    if not workspace.client.options.dry_run:
        workspace.index.note(endpoint, complete, whole=whole)
    return [LocatedRun(workspace, endpoint, status) for status in complete]


def completed(status: RunStatus) -> RunStatus:
    """That of an unreadable run lacks keys, and so does one that an older release put in the index."""
    return {**UNKNOWN, **status, "tags": status.get("tags") or [], "is_hold": bool(status.get("is_hold"))}


def statuses_from(channel: Channel, request: Request[None, RunUpdate]) -> list[RunStatus]:
    return [status for update, _ in channel.stream(request) for status in update["views"]]


def distinct(runs: Sequence[LocatedRun]) -> list[LocatedRun]:
    """Hosts that share a disk all report a run, and so do the two ends of a move."""

    def preference(run: LocatedRun) -> tuple[object, ...]:
        status = run.status
        current = not status.get("_moved") and not status.get("_moving") and status["reason"] != "relocated"
        # A silent host's last word on a trial may be older than what another reads from their disk.
        progress = progress_of(run) if is_pooled(run) else (status["attempt"] or 0, 0)
        return current, progress, bool(status["reachable"]), is_on_own_host(run)

    best = {run.status["id"] or (run.name, run.endpoint): run for run in sorted(runs, key=preference)}
    return sorted(best.values(), key=lambda run: (run.status["created_at"] or 0, run.name))


def progress_of(run: LocatedRun) -> tuple[int, int]:
    """Of two statuses of one run, the later never has less."""
    return run.status["attempt"] or 0, 2 if run.status["ended"] else int(run.status["state"] != "queued")


def is_pooled(run: LocatedRun) -> bool:
    """Whether it is a trial that any of several hosts may start, or might have."""
    return len(run.status.get("_pool") or []) > 1


def is_on_own_host(run: LocatedRun) -> bool:
    return run.status["host"] == run.endpoint.host


def is_called(status: RunStatus, name: str) -> bool:
    return status["name"] == name or status["name"].startswith(name + "/")

"""Fetches what ended calls have left. Nothing is unpickled until `Outcome.load`."""

import ast
import contextlib
import pickle
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec

from offsite.channel import requests
from offsite.channel.connection import Channel
from offsite.channel.reporter import Reporter
from offsite.operations.runs.find import LocatedRun, by_endpoint, make_readable
from offsite.shared.calls.runner import PYTHON
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.schema import RunRef
from offsite.shared.text import plain

LONGEST_HEADER = 2**20


class RemoteTraceback(Exception):
    """The cause of an exception that a call has raised. Its text is the traceback in the job."""


class Header(msgspec.Struct):
    kind: Literal["value", "error", "other_python"]
    attempt: int
    size: int
    python: str | None  # that it takes to load the pickle, or for other_python the job's
    wanted: str = ""
    summary: str = ""
    traceback: str = ""


class Outcome(NamedTuple):
    run: LocatedRun
    header: Header | None  # None unless the run's last attempt has left a whole one
    data: memoryview
    notices: Sequence[str] = ()  # as of a machine that could not be deleted

    @property
    def has_value(self) -> bool:
        """A stop or a time limit outranks a return, since a trainer may return on SIGTERM."""
        return self.run.status["state"] == "succeeded" and self.header is not None and self.header.kind == "value"

    def load(self) -> tuple[object, Exception | None]:
        """The value, or else what to raise."""
        try:
            return (self._unpickle(), None) if self.has_value else (None, self._error())
        except OffsiteError as error:
            return None, error

    def _error(self) -> Exception:
        run, header, status = self.run, self.header, self.run.status
        if header and header.kind == "other_python":
            fact = f"The call holds code for {header.wanted}, but on {status['host']} the job has {header.python}."
            evidence = "A lambda, and whatever the running script or a notebook defines, travels as bytecode."
            hint = "Move the function into a module of the project, and import it. Or give the job this `python`."
            return UsageError(fact, evidence, hint, "python_version")
        show = f"`offsite show {run.name}` tells more."
        error: Exception
        if status["state"] not in ("succeeded", "failed") or not header or header.kind != "error":
            if status["state"] == "succeeded":
                evidence = "It may have called os._exit, or the file may have been deleted on the host since."
                return OffsiteError(f"{run.name} has left no result.", evidence, show, "no_result")
            fact = f"{run.name} has no result, because it ended as {status['state']}."
            error = OffsiteError(fact, status["message"] or "", show, status["reason"] or "")
        else:
            error = OffsiteError(f"{run.name} raised {plain(header.summary)}", "", show, "call_failed")
            with contextlib.suppress(OffsiteError):  # as when its class needs arguments that pickle does not keep
                if header.size and isinstance(original := self._unpickle(), Exception):
                    error = original
        if header and header.traceback:
            error.__cause__ = RemoteTraceback(f"in {run.name} on {status['host']}\n\n{header.traceback.rstrip()}")
        return error

    def _unpickle(self) -> object:
        assert self.header
        fact = f"The result of {self.run.name} cannot be loaded here."
        if self.header.python not in (None, PYTHON):
            evidence = f"It holds code for {self.header.python}, and this is {PYTHON}."
            raise UsageError(fact, evidence, "Load it in that version, or return plain values.", "python_version")
        try:
            return pickle.loads(self.data)
        except Exception as error:
            hint = "Loading needs the modules that made it, and a tensor must be on a device that this machine has."
            raise OffsiteError(fact, f"{type(error).__name__}: {error}", hint, "cannot_unpickle") from error


def fetch_outcomes(runs: Sequence[LocatedRun], reporter: Reporter) -> list[Outcome]:
    """Of ended runs, in order, with one request to each host. The caller then releases their machines."""
    contents: dict[str, bytearray] = {}
    readable = [make_readable(run, reporter) for run in runs if run.status["started_at"]]
    for group in by_endpoint(readable):
        found = _read(group[0].channel, [run.ref for run in group])
        contents.update(zip((run.status["id"] for run in group), found, strict=True))
    contents |= {run.status["id"]: content for run in readable if (content := _of_failed_node(run))}
    return [_parse(run, contents.get(run.status["id"], bytearray())) for run in runs]


def _read(channel: Channel, refs: list[RunRef]) -> list[bytearray]:
    contents = [bytearray() for _ in refs]
    for position, piece in channel.stream(requests.calls.outcomes(refs=refs)):
        contents[position] += piece
    return contents


def _of_failed_node(run: LocatedRun) -> bytearray | None:
    """The node that failed first may have a disk of its own. Node 0 then only knows that it has lost a peer."""
    if run.status["state"] == "failed" and (node := re.match(r"Node (\d+) ", run.status["message"] or "")):
        for endpoint, ref in run.ranks()[int(node[1]) - 1 :][:1]:
            # A channel of its own, as another thread may be asking that host.
            with contextlib.suppress(OffsiteError), contextlib.closing(run.workspace.client.connect(endpoint)) as there:
                return _read(there, [ref])[0]
    return None


def _parse(run: LocatedRun, content: bytearray) -> Outcome:
    start = content.find(b"\n", 0, LONGEST_HEADER) + 1
    with contextlib.suppress(ValueError, TypeError, SyntaxError, msgspec.ValidationError):
        header = msgspec.convert(ast.literal_eval(content[:start].decode()), Header)
        if (header.attempt, header.size) == (run.status["attempt"], len(content) - start):
            return Outcome(run, header, memoryview(content)[start:])
    return Outcome(run, None, memoryview(b""))

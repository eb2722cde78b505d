"""Runs a command or a shell inside a live run, or on a kept machine."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from offsite.channel import requests
from offsite.channel.client import Client
from offsite.channel.endpoint import Endpoint
from offsite.channel.reporter import Reporter
from offsite.channel.tunnel import Tunnel
from offsite.operations.runs.find import LocatedRun
from offsite.operations.runs.machines import machine_endpoints
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import BusyError, OffsiteError, UnreachableError, UsageError
from offsite.shared.relay import PIECE, STDERR, STDIN, STDOUT, ExecOptions, in_background
from offsite.shared.schema import RunRef

from .terminal import raw_keys, terminal_size

# The user's .bashrc is read for its aliases. It may well activate another environment, so the job's is put back.
_BASH_RC = r"""
echo '[ -r ~/.bashrc ] && . ~/.bashrc'
echo 'unset VIRTUAL_ENV CONDA_PREFIX CONDA_DEFAULT_ENV PYTHONHOME'
export -p
printf 'cd %q; PS1=%q$PS1\n' "$PWD" "($0) "
"""
_SHELL = """
command -v bash >/dev/null || exec sh
[ -t 0 ] || exec bash
exec bash -c 'exec bash --rcfile <(eval "$1") -i' "$0" "$1"
"""
_STATUS_OF = {"command_not_found": 127, "not_executable": 126}

Outcome = int | Exception | None  # as `Tunnel.run` returns or raises it
Ends = queue.SimpleQueue[tuple[Tunnel, Outcome]]


class WorkerHandle(NamedTuple):
    """One worker of a run, or of a bare machine, which has no `ref`."""

    client: Client
    name: str
    endpoint: Endpoint
    ref: RunRef | None = None
    node: int = 0  # in a scheduler's allocation
    holds: bool = False  # whether the run ends with the session

    def open(self, words: Sequence[str], variables: dict[str, str], size: list[int] | None = None) -> Tunnel:
        timeout = 3 * self.endpoint.timeout
        options = ExecOptions(words=list(words), variables=variables, size=size, holds=self.holds, timeout=timeout)
        request = requests.inside.execute(ref=self.ref, node=self.node, options=options)
        return Tunnel(self.client.connect(self.endpoint), request)


def workers_of_run(run: LocatedRun) -> list[WorkerHandle]:
    name, status, client = run.name, run.status, run.workspace.client
    if status["ended"]:
        hint = f"`offsite pull {name}` fetches its files, and `offsite shell --on TARGET JOB` opens a new allocation."
        raise UsageError(f"{name} has ended ({status['state']}).", "", hint, "not_running")
    if status["state"] != "running" and status["reachable"]:
        hint = f"Try again once it runs; `offsite logs -f {name}` follows it."
        raise BusyError(f"{name} is still {status['state']}.", status["message"] or "", hint, "not_ready")
    if ranks := run.ranks():
        return [WorkerHandle(client, name, endpoint, ref) for endpoint, ref in [(run.endpoint, run.ref), *ranks]]
    return [WorkerHandle(client, name, run.endpoint, run.ref, node) for node in range(len(status["hosts"]))]


def workers_of_machine(workspace: Workspace, name: str, on: str | None) -> list[WorkerHandle]:
    return [WorkerHandle(workspace.client, name, endpoint) for endpoint in machine_endpoints(workspace, name, on)]


def choose(workers: list[WorkerHandle], wanted: str | None, several: bool) -> list[WorkerHandle]:
    """`wanted` is a number from 0, or "all" where `several` will do."""
    if wanted == "all" and several:
        return workers
    numbers = [str(number) for number in range(len(workers))]
    if (wanted or "0") not in numbers:
        hint = "Choose " + (f"0 to {numbers[-1]}" if len(workers) > 1 else "0") + (", or all." if several else ".")
        raise UsageError(f"--worker {wanted} is not one worker of {workers[0].name}.", "", hint, "no_worker")
    return [workers[int(wanted or 0)]]


def execute(workers: Sequence[WorkerHandle], words: Sequence[str], reporter: Reporter) -> int:
    """With this process's streams. On several workers there is no input, and each line gets its worker's number.

    Without `words` it opens a shell. Returns the first status that is not 0, in the workers' order.
    """
    words = words or ["sh", "-c", _SHELL, workers[0].name, _BASH_RC]
    size = terminal_size() if len(workers) == 1 else None
    variables = {"TERM": os.environ.get("TERM", "xterm-256color")} if size else {}
    tunnels = [worker.open(words, variables, size) for worker in workers]
    prefixes = [f"[{number}] " if len(workers) > 1 else "" for number in range(len(workers))]
    ends: Ends = queue.SimpleQueue()
    one_line = threading.Lock()
    for tunnel, prefix in zip(tunnels, prefixes, strict=True):
        start(tunnel, partial(_pass_streams, tunnel, prefix.encode(), one_line, bool(size)), ends)
    try:
        outcomes = _await_ends(tunnels, ends, size)
    finally:
        for leaving in [in_background(tunnel.leave) for tunnel in tunnels if not tunnel.closed]:
            leaving.join()
    statuses = [_status(outcomes[tunnel], prefix, reporter) for tunnel, prefix in zip(tunnels, prefixes, strict=True)]
    return next(filter(None, statuses), 0)


def start(tunnel: Tunnel, run: Callable[[], int | None], ends: Ends) -> None:
    """Runs a tunnel in a thread, so that this one can take Ctrl-C."""

    def work() -> None:
        try:
            ends.put((tunnel, run()))
        except Exception as error:
            ends.put((tunnel, error))

    in_background(work)


def _await_ends(tunnels: list[Tunnel], ends: Ends, size: list[int] | None) -> dict[Tunnel, Outcome]:
    """The first Ctrl-C goes to the command, and a second ends the session."""
    outcomes: dict[Tunnel, Outcome] = {}
    interrupted = is_raw = False
    with contextlib.ExitStack() as terminal:
        while len(outcomes) < len(tunnels):
            try:
                # Not sooner: ssh may have to ask for a password, and Ctrl-C must end a wait for the node.
                if size and not is_raw and tunnels[0].ready.is_set():
                    terminal.enter_context(raw_keys())
                    tunnels[0].relay.send(STDIN, _read_stdin)
                    is_raw = True
                if is_raw and (now := terminal_size()) and now != size:
                    size = now
                    tunnels[0].tell({"size": size})
                with contextlib.suppress(queue.Empty):
                    outcomes.update([ends.get(timeout=0.2 if is_raw or not size else 0.005)])
            except KeyboardInterrupt:
                if interrupted or not all(tunnel.ready.is_set() or tunnel.closed for tunnel in tunnels):
                    raise
                interrupted = True
                for tunnel in tunnels:
                    tunnel.tell({"interrupt": True})
    return outcomes


def _pass_streams(tunnel: Tunnel, prefix: bytes, one_line: threading.Lock, on_terminal: bool) -> int | None:
    outputs = {stream: _Output(stream, prefix, one_line, tunnel) for stream in (STDOUT, STDERR)}
    writers = [tunnel.relay.receive(stream, output.write, output.finish) for stream, output in outputs.items()]

    def send_input() -> None:
        if not on_terminal:
            tunnel.relay.send(STDIN, bytes if prefix else _read_stdin)

    try:
        status = tunnel.run(send_input)
    finally:
        for stream, writer in zip(outputs, writers, strict=True):
            tunnel.relay.dispatch({"data": stream}, b"")
            writer.join()
    for output in outputs.values():
        if output.failure:
            raise output.failure
    return status


def _status(outcome: Outcome, prefix: str, reporter: Reporter) -> int:
    if isinstance(outcome, int):
        return outcome
    if outcome is None:
        fact = "The command was ended, because its node was told to stop or heard nothing from here."
        hint = "Check the run and the network, or raise the target's `timeout`."
        outcome = UnreachableError(fact, "", hint, "cut_off")
    if isinstance(outcome, BrokenPipeError):
        return 141
    if not isinstance(outcome, OffsiteError):
        raise outcome
    outcome.exit_status = _STATUS_OF.get(outcome.code, outcome.exit_status)
    if not prefix:
        raise outcome
    reporter.note("\n".join(prefix + line for line in str(outcome).splitlines()))
    return outcome.exit_status


def _read_stdin() -> bytes:
    # Unbuffered, because a thread that waits in a buffered read aborts Python's exit.
    with open(STDIN, "rb", buffering=0, closefd=False) as source:
        while (piece := source.read(PIECE)) is None:
            time.sleep(0.01)  # someone has made it non-blocking
        return piece


class _Output:
    """This process's stdout or stderr. With a prefix only whole lines are written, so that workers do not mix."""

    def __init__(self, descriptor: int, prefix: bytes, one_line: threading.Lock, tunnel: Tunnel) -> None:
        self._descriptor, self._prefix, self._one_line, self._tunnel = descriptor, prefix, one_line, tunnel
        self._rest = b""
        self.failure: OSError | None = None

    def write(self, data: bytes) -> None:
        if not self._prefix:
            self._put(data)
            return
        *lines, self._rest = (self._rest + data).split(b"\n")
        if len(self._rest) > PIECE:
            lines, self._rest = [*lines, self._rest], b""
        with self._one_line:
            self._put(b"".join(self._prefix + line + b"\n" for line in lines))

    def finish(self) -> None:
        if self._rest:
            self.write(b"\n")

    def _put(self, data: bytes) -> None:
        try:
            with open(self._descriptor, "wb", buffering=0, closefd=False) as sink:
                while data:
                    written = sink.write(data)
                    data = data[written or 0 :]
                    if not written:
                        time.sleep(0.01)
        except OSError as error:
            self.failure = error
            self._tunnel.tell({"leave": True})
            raise

"""Runs a command or a shell in a live run, in an ended run's folder or on a kept machine. Attaches to terminals."""

import contextlib
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from offsite.channel import requests
from offsite.channel.client import Client
from offsite.channel.endpoint import Endpoint
from offsite.channel.reporter import Reporter
from offsite.channel.tunnel import Tunnel
from offsite.operations.runs.find import LocatedRun, select_one
from offsite.operations.runs.machines import machine_endpoints
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import BusyError, OffsiteError, UnreachableError, UsageError
from offsite.shared.relay import PIECE, STDERR, STDIN, STDOUT, ExecOptions, in_background
from offsite.shared.schema import RunRef

# The user's .bashrc is read for its aliases. It may well activate another environment, so the job's is put back.
# Many start tmux if they see ssh's variables, as Vast.ai's does.
_BASH_RC = r"""
echo 'unset SSH_CONNECTION SSH_TTY'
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
_LINE_EDITING, _KEYS_AS_CODES, _CODES_IN_OUTPUT = 0x7, 0x200, 0x5  # modes of a Windows console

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
    ended: bool = False  # whether only the run's folder is left

    def open(self, words: Sequence[str], variables: dict[str, str], size: list[int] | None = None) -> Tunnel:
        timeout = 3 * self.endpoint.timeout
        options = ExecOptions(words=list(words), variables=variables, size=size, holds=self.holds, timeout=timeout)
        request = requests.inside.execute(ref=self.ref, node=self.node, ended=self.ended, options=options)
        return Tunnel(self.client.connect(self.endpoint), request)


def workers_of_run(run: LocatedRun, or_ended: bool = False) -> list[WorkerHandle]:
    name, status, client = run.name, run.status, run.workspace.client
    if status["ended"] and or_ended:
        return _folders_of(run)
    if status["ended"]:
        hint = f"`offsite pull {name}` fetches its files, and `offsite shell {name}` opens its folder."
        raise UsageError(f"{name} has ended ({status['state']}).", "", hint, "not_running")
    if status["state"] != "running" and status["reachable"]:
        hint = f"Try again once it runs; `offsite logs -f {name}` follows it."
        raise BusyError(f"{name} is still {status['state']}.", status["message"] or "", hint, "not_ready")
    if ranks := run.ranks():
        return [WorkerHandle(client, name, endpoint, ref) for endpoint, ref in [(run.endpoint, run.ref), *ranks]]
    nodes = range(len(status["hosts"]))
    return [WorkerHandle(client, name, run.provider.way_in(run, node), run.ref, node) for node in nodes]


def _folders_of(run: LocatedRun) -> list[WorkerHandle]:
    """Of an ended run. The nodes of a cluster had one folder, which is seen from the login node."""
    if moved := run.status.get("_moved"):
        fact = f"{run.name} has moved to {moved['place']['host']}, where it cannot be found now."
        raise UnreachableError(fact, "", "Try again when that host answers.", "moved")
    run.provider.require_work_folder(run)
    ranks = [(run.provider.way_in(run, None), run.ref), *run.ranks()]
    return [WorkerHandle(run.workspace.client, run.name, endpoint, ref, ended=True) for endpoint, ref in ranks]


def find_workers(
    workspace: Workspace,
    name: str | None,
    vm: str | None,
    on: str | None,
    wanted: str | None,
    several: bool = False,
    or_ended: bool = False,
) -> list[WorkerHandle]:
    """Of a run or a kept machine. `wanted` is a number from 0, or "all" where `several` will do."""
    if vm and name:
        raise UsageError(f"Both the run {name} and --vm {vm} are given.", "", "Leave out one of the two.")
    if vm:
        workers = [WorkerHandle(workspace.client, vm, endpoint) for endpoint in machine_endpoints(workspace, vm, on)]
    else:
        workers = workers_of_run(select_one(workspace, name, on, exact=True), or_ended)
    if wanted == "all" and several:
        return workers
    numbers = [str(number) for number in range(len(workers))]
    if (wanted or "0") not in numbers:
        hint = "Choose " + (f"0 to {numbers[-1]}" if len(workers) > 1 else "0") + (", or all." if several else ".")
        raise UsageError(f"--worker {wanted} is not one worker of {workers[0].name}.", "", hint, "no_worker")
    return [workers[int(wanted or 0)]]


def attach(run: LocatedRun) -> int:
    """Returns when the user detaches, or the session ends."""
    name, session = run.name, run.status["tmux_name"]
    if run.status["ended"]:
        raise UsageError(f"{name} has ended.", "", f"See its output with `offsite logs {name}`.", "not_running")
    if not session or not re.fullmatch(r"[\w~-]+", session, re.ASCII):
        hint = f"Follow it with `offsite logs -f {name}`, or open a shell beside it with `offsite shell {name}`."
        raise UsageError(f"{name} was not started with --tmux.", "", hint, "no_tmux")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError("`attach` needs a terminal.", "", f"Follow the output with `offsite logs -f {name}`.")
    tmux = ["tmux", "attach-session", "-t", f"={session}:"]
    words = run.endpoint.transport.command(tmux, timeout=run.endpoint.timeout, terminal=True, prompt=True)
    return subprocess.call(words, env={name: value for name, value in os.environ.items() if name != "TMUX"})


def execute(workers: Sequence[WorkerHandle], words: Sequence[str], reporter: Reporter) -> int:
    """With this process's streams. On several workers there is no input, and each line gets its worker's number.

    Without `words` it opens a shell. Returns the first status that is not 0, in the workers' order.
    """
    words = words or ["sh", "-c", _SHELL, workers[0].name, _BASH_RC]
    size = _terminal_size() if len(workers) == 1 else None
    variables = {"TERM": os.environ.get("TERM", "xterm-256color")} if size else {}
    tunnels = [worker.open(words, variables, size) for worker in workers]
    prefixes = [f"[{number}] " if len(workers) > 1 else "" for number in range(len(workers))]
    ends: Ends = queue.SimpleQueue()
    one_line = threading.Lock()

    def run(tunnel: Tunnel, prefix: str) -> None:
        try:
            ends.put((tunnel, _pass_streams(tunnel, prefix.encode(), one_line, bool(size))))
        except Exception as error:
            ends.put((tunnel, error))

    for tunnel, prefix in zip(tunnels, prefixes, strict=True):
        in_background(partial(run, tunnel, prefix))  # so that this thread can take Ctrl-C
    try:
        outcomes = _await_ends(tunnels, ends, size)
    finally:
        for leaving in [in_background(tunnel.leave) for tunnel in tunnels if not tunnel.closed]:
            leaving.join()
    statuses = [_status(outcomes[tunnel], prefix, reporter) for tunnel, prefix in zip(tunnels, prefixes, strict=True)]
    return next(filter(None, statuses), 0)


def _await_ends(tunnels: list[Tunnel], ends: Ends, size: list[int] | None) -> dict[Tunnel, Outcome]:
    """The first Ctrl-C goes to the command, and a second ends the session."""
    outcomes: dict[Tunnel, Outcome] = {}
    interrupted = is_raw = False
    with contextlib.ExitStack() as terminal:
        while len(outcomes) < len(tunnels):
            try:
                # Not sooner: ssh may have to ask for a password, and Ctrl-C must end a wait for the node.
                if size and not is_raw and tunnels[0].ready.is_set():
                    terminal.enter_context(_raw_keys())
                    tunnels[0].relay.send(STDIN, _read_stdin)
                    is_raw = True
                if is_raw and (now := _terminal_size()) and now != size:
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


def _terminal_size() -> list[int] | None:
    """Columns and rows, unless a stream is redirected: a terminal would mix stderr into stdout, and alter bytes."""
    if not all(map(os.isatty, (0, 1, 2))):
        return None
    size = os.get_terminal_size(1)
    return [size.columns or 80, size.lines or 24]


@contextlib.contextmanager
def _raw_keys() -> Iterator[None]:
    """Every key goes to the other side, Ctrl-C too."""
    with contextlib.ExitStack() as undo:
        previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        undo.callback(signal.signal, signal.SIGTERM, previous)
        if sys.platform == "win32":
            import ctypes
            import msvcrt

            console = ctypes.windll.kernel32
            for descriptor, off, on in ((0, _LINE_EDITING, _KEYS_AS_CODES), (1, 0, _CODES_IN_OUTPUT)):
                handle, mode = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor)), ctypes.c_ulong()
                if console.GetConsoleMode(handle, ctypes.byref(mode)):
                    undo.callback(console.SetConsoleMode, handle, mode.value)
                    console.SetConsoleMode(handle, mode.value & ~off | on)
            yield
        else:
            import termios
            import tty

            before = termios.tcgetattr(0)
            tty.setraw(0, termios.TCSADRAIN)
            try:
                yield
            finally:
                with contextlib.suppress(termios.error):  # the terminal may have gone
                    termios.tcsetattr(0, termios.TCSADRAIN, before)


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

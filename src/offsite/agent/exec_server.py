"""The process on a run's node that runs a command and opens connections for a client, and ends with it.

Its stdin and stdout carry the messages of shared/relay.py. With the argument ENDED it serves an ended run's folder.
"""

import contextlib
import fcntl
import os
import select
import signal
import socket
import struct
import subprocess
import termios
import threading
import time
from typing import IO, TYPE_CHECKING, Dict, List, Optional, Union

from offsite.shared import files, host, processes
from offsite.shared.errors import BusyError, OffsiteError, as_error, encode_error
from offsite.shared.files import write_all
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import Attempt, RunFolder
from offsite.shared.relay import PIECE, STDERR, STDIN, STDOUT, Message, Relay, in_background, read_message
from offsite.shared.schema import HOLD_VARIABLE
from offsite.shared.text import plain
from offsite.shared.wire import FrameWriter

from .attempt.command import cannot_run, rescale, variables_for
from .environments import enter
from .environments.base import ExecCommand

if TYPE_CHECKING:
    from .attempt.visit import Visit

ENDED = "ended"
GREETING = b"offsite-exec-begins\n"
POLL_SECONDS = 0.5
LEAVE_SECONDS = 3.0
NOTICE_BYTES = 2000


def main(arguments: List[str]) -> int:
    source, sink = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sink.write(b"\n" + GREETING)
    server = _ExecServer(source, FrameWriter(sink))
    try:
        server.tell({"exit": server.visit() if ENDED in arguments else server.run()})
    except Exception as error:
        server.tell({"error": encode_error(as_error(error))})
    server.await_leave()
    os._exit(0)  # a thread may still be reading


def is_ending(attempt: Attempt) -> bool:
    return bool(attempt.end() or attempt.stop_requested() or os.path.exists(attempt.file("outcome.json")))


def has_ended(attempt: Attempt) -> OffsiteError:
    name = attempt.spec["name"]
    fact = f"Attempt {attempt.number} of {name} has ended."
    return OffsiteError(fact, "", f"`offsite show {name}` says why.", "run_ended")


class LiveJob:
    """A live attempt, on its node. `node` counts those of an allocation: on plain hosts a rank has its own records."""

    def __init__(self, path: str, number: int, node: int) -> None:
        attempt = Attempt(RunFolder(path), number)
        # A user's batch script has no part of offsite on its other nodes.
        has_keeper = not (node and attempt.spec["script"])
        if node and has_keeper:
            attempt = attempt.of_rank(node)
        self.attempt = attempt
        self.notices: List[str] = []
        self._keeper = attempt.started().get("keeper")
        given = attempt.given()
        if self.is_over():
            raise has_ended(attempt)
        if not given:
            raise BusyError(f"The job has not started on {host.hostname()} yet.", "", "Try again.", "not_ready")
        self._given = given
        if has_keeper:
            self._inherit()

    def command(self, words: List[str], more: Dict[str, str], terminal: bool) -> ExecCommand:
        """Also changes to the job's folder."""
        attempt, values = self.attempt, self._given["values"]
        os.chdir(attempt.spec["cwd"])
        os.environ["PWD"] = attempt.spec["cwd"]
        rescale(attempt, int(values["gpus"]))
        variables = {**variables_for(attempt, values, self._given["meeting"]), **more}
        image = (attempt.progress().get("environment") or {}).get("image")
        if image:
            variables["OFFSITE_IMAGE"] = image
        return enter(attempt, words, variables, terminal)

    def is_over(self) -> bool:
        return bool(self.attempt.end() or (self._keeper and processes.is_alive(self._keeper) is False))

    def why_over(self) -> Optional[OffsiteError]:
        return has_ended(self.attempt) if is_ending(self.attempt) else None

    def keep_holding(self) -> None:
        """For a run that only holds an allocation. The supervisor passes the signal on, also into a container."""
        time.sleep(1)
        while True:
            processes.signal_if_alive(self.attempt.progress()["supervisor"], signal.SIGUSR1)
            time.sleep(max(0.5, float(self.attempt.spec["job"]["env"][HOLD_VARIABLE]) / 10))

    def release(self) -> None:
        self.attempt.request_stop(make_end("released", "The session was closed."))
        if self._keeper:
            processes.signal_if_alive(self._keeper, signal.SIGUSR2)

    def _inherit(self) -> None:
        """The job got its variables from the keeper, which may have had a login shell and a scheduler behind it."""
        if not self._keeper or not processes.is_alive(self._keeper):
            fact = f"The run is on {self._keeper['machine'].split()[0] if self._keeper else '?'}, and not on this host."
            raise OffsiteError(fact, "", "Try again when that host answers.", "unreachable")
        inherited = files.bytes_or_empty(f"/proc/{self._keeper['pid']}/environ")
        if inherited:  # without /proc, the host's own will do
            pairs = [entry.partition(b"=") for entry in inherited.split(b"\0")]
            os.environ.clear()
            os.environb.update({name: value for name, _, value in pairs if name})
            host.restore_variables()
        for name, value in self._given["adjusted"].items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


class _ExecServer:
    def __init__(self, source: IO[bytes], writer: FrameWriter) -> None:
        self._source, self._writer = source, writer
        first = read_message(source)[0]
        self._options, self._job_address = first["start"], first["job"]
        self._relay = Relay(self.tell)
        self._marker = {"OFFSITE_VISIT": files.unique_word()}
        self._job: Union[LiveJob, "Visit", None] = None
        self._process: Optional["subprocess.Popen[bytes]"] = None
        self._terminal = -1
        self._heard_at = time.monotonic()
        self._finished = threading.Event()  # the command has ended, and all its output has been sent
        self._left = False
        self._listener: Optional[threading.Thread] = None

    def tell(self, message: Message, blob: bytes = b"") -> None:
        with contextlib.suppress(OSError):
            self._writer.write(message, blob)

    def await_leave(self) -> None:
        """Slurm can drop the last output of a step that exits, so the other side ends the session once it has all."""
        (self._listener or in_background(self._listen)).join(self._options["timeout"])

    def run(self) -> Optional[int]:
        job = self._job = LiveJob(*self._job_address) if self._job_address else None
        held = job if self._options["holds"] else None
        try:
            if held:
                in_background(held.keep_holding)
            return self._serve()
        finally:
            if held:
                held.release()

    def visit(self) -> Optional[int]:
        from .attempt.visit import Visit

        assert self._job_address
        visit = self._job = Visit(*self._job_address[:2])
        with visit.staying():
            try:
                return self._serve()
            finally:  # no end of a run would take what was left in the background
                processes.kill_all(self._marker, own_descendants=True, patience=LEAVE_SECONDS)

    def _serve(self) -> Optional[int]:
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "_left", True))
        processes.adopt_orphans()
        if self._options["words"]:
            self._start(self._options["words"])
        else:
            self.tell({"ready": True})
        self._heard_at = time.monotonic()
        self._listener = in_background(self._listen)
        return self._await_end()

    def _await_end(self) -> Optional[int]:
        job, process = self._job, self._process
        while not self._finished.wait(POLL_SECONDS):
            is_silent = time.monotonic() - self._heard_at > self._options["timeout"]
            if self._left or is_silent or (job and (not process or process.returncode is None) and job.is_over()):
                self._hang_up()
                break
        code = process.returncode if process and self._finished.is_set() else None
        status = 128 - code if code and code < 0 else code
        cause = job.why_over() if job and status in (None, 128 + signal.SIGKILL, 128 + signal.SIGTERM) else None
        if cause:
            raise cause
        return status

    def _start(self, words: List[str]) -> None:
        size, variables = self._options["size"], {**self._options["variables"], **self._marker}
        if self._job:
            command = self._job.command(words, variables, bool(size))
        else:
            command = ExecCommand(words, {**os.environ, **variables})
        if size:
            self._terminal, device = os.openpty()
            self._resize(size)
            ours, theirs = [os.dup(self._terminal), self._terminal], [device] * 3
        else:
            pipes = [os.pipe()[::-1], os.pipe(), os.pipe()]
            ours, theirs = [pipe[0] for pipe in pipes], [pipe[1] for pipe in pipes]
        notices = [plain(notice) + "\n" for notice in (self._job.notices if self._job else ())]
        # Ahead of the command's own output. Nothing reads yet, so it must fit a terminal's buffer.
        write_all(theirs[2], "".join(notices).encode()[:NOTICE_BYTES])
        try:
            process = self._process = subprocess.Popen(
                command.words,
                env=command.env,
                stdin=theirs[0],
                stdout=theirs[1],
                stderr=theirs[2],
                start_new_session=True,
                preexec_fn=(lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)) if size else None,
            )
        except OSError as error:
            problem = cannot_run(command.words[0], command.env, error, "Check the spelling.")
            problem.evidence = "".join([*notices, problem.evidence])
            raise problem from None
        for descriptor in set(theirs):
            os.close(descriptor)
        self._relay.receive(STDIN, lambda piece: write_all(ours[0], piece), lambda: os.close(ours[0]))
        self.tell({"ready": True})
        outputs = [self._send(stream, source, process) for stream, source in zip((STDOUT, STDERR), ours[1:])]

        def finish() -> None:
            process.wait()
            for output in outputs:
                output.join()
            self._finished.set()

        in_background(finish)

    def _send(self, stream: int, source: int, process: "subprocess.Popen[bytes]") -> threading.Thread:
        def read() -> bytes:
            while True:
                # What the command left in the background may keep its output open.
                ended = process.returncode is not None
                if select.select([source], [], [], 0.1)[0]:
                    return os.read(source, PIECE)
                if ended:
                    return b""

        return self._relay.send(stream, read)

    def _listen(self) -> None:
        try:
            while True:
                message, blob = read_message(self._source)
                self._heard_at = time.monotonic()
                self._relay.dispatch(message, blob)
                if "leave" in message:
                    return
                if "connect" in message:
                    self._connect(*message["connect"])
                elif "size" in message:
                    self._resize(message["size"])
                elif "interrupt" in message:
                    self._signal(signal.SIGINT)
        except (EOFError, OSError):
            pass
        finally:
            self._left = True

    def _connect(self, stream: int, port: int) -> None:
        for address in ("127.0.0.1", "::1", host.hostname()):
            with contextlib.suppress(OSError):
                connection = socket.create_connection((address, port), timeout=2)
                connection.settimeout(None)
                self._relay.bridge(stream, connection)
                return
        self.tell({"refused": port})
        self.tell({"drop": stream})
        self.tell({"data": stream})

    def _resize(self, size: List[int]) -> None:
        fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, struct.pack("HHHH", size[1], size[0], 0, 0))

    def _signal(self, number: int) -> None:
        """The variable also finds those in a container, which a signal to its tool would not reach."""
        processes.send(processes.family(self._marker, own_descendants=True), number)

    def _hang_up(self) -> None:
        """As on any terminal, what was started with nohup stays. It still ends with the run."""
        if not self._process:
            return
        on_terminal = self._terminal >= 0
        self._signal(signal.SIGHUP if on_terminal else signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(LEAVE_SECONDS)
        if not on_terminal or self._process.returncode is None:
            processes.kill_all(self._marker, own_descendants=True, patience=LEAVE_SECONDS)

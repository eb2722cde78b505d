"""The user's laptop in the random fault test. Its commands are forks of warm_client.py."""

import contextlib
import json
import os
import signal
import socket
import threading
from pathlib import Path

from lab.machine import BOARD
from lab.needs import PYTHON
from lab.process import PATIENCE, Result


class Command:
    """As a Process, with both outputs in files."""

    def __init__(self, laptop, words, stdout=None):
        self._machine, self._words, self._status = laptop.machine, words, None
        self._outputs = [os.memfd_create(name) for name in ("stdout", "stderr")]
        with socket.socket(socket.AF_UNIX) as line:
            line.connect(str(laptop.door))
            socket.send_fds(line, [json.dumps(words).encode()], [stdout or self._outputs[0], self._outputs[1]])
            replies = line.makefile("rb")
        self.pid = int(replies.readline())
        self._waiter = threading.Thread(target=self._await_status, args=(replies,), daemon=True)
        self._waiter.start()

    def _await_status(self, replies):
        with replies:
            self._status = int(replies.readline() or -signal.SIGKILL)

    @property
    def running(self):
        return self._status is None

    def kill(self):
        """Returns whether that is what ended it."""
        if self.running:
            self._machine.signal([self.pid])
        self._waiter.join()
        return self._status == -signal.SIGKILL

    def wait(self):
        self._waiter.join(PATIENCE)
        stdout, stderr = (os.pread(output, 2**24, 0).decode(errors="replace") for output in self._outputs)
        for output in self._outputs:
            os.close(output)
        result = Result(self._words, self._status, stdout, stderr)
        assert not self.running, f"after {PATIENCE} s still running: {result}"
        return result


class Laptop:
    def __init__(self, client):
        self.machine, self.door = client.machine, client.machine.lab.board / "laptop"
        server = client.start(PYTHON, Path(__file__).with_name("warm_client.py"), f"{BOARD}/laptop")
        self._server = int(server.wait_for("\n").stdout.split()[1])
        self._lister = self._line = None

    def spawn(self, *words):
        return Command(self, words)

    def run(self, *words):
        return self.spawn(*words).wait()

    def list_runs(self):
        """The runs as `ps --all --json` gives them, and the errors of the hosts that did not answer."""
        if not self._lister:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                ours.settimeout(PATIENCE)
                self._lister, self._line = Command(self, [], theirs.fileno()), ours.makefile("rwb")
        self._line.write(b"\n")
        self._line.flush()
        return json.loads(self._line.readline() or self._lister.wait().check().stdout)

    def close_lister(self):
        if self._lister:
            self._line.close()
            self._lister.wait().check()
            self._lister = None

    def kill_offsite(self):
        """Whatever it keeps in the background too."""
        spared = (self._server, self._lister and self._lister.pid)
        pids = [each.pid for each in self.machine.processes() if each.name.startswith("python")]
        self.machine.signal(pid for pid in pids if pid not in spared)

    @contextlib.contextmanager
    def frozen(self):
        stopped = self.machine.freeze(lambda each: each.pid != self._server)
        try:
            yield
        finally:
            self.machine.signal(stopped, signal.SIGCONT)

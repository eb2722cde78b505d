"""A PBS cluster: a login node "pbs" and two compute nodes, whose commands reach the stand-in in pbs_server.py."""

import json
import socketserver
import threading

import pytest

from .machine import BOARD
from .pbs_server import RefusalError, Server
from .process import wait_until
from .sites import Site

COMMANDS = ("pbsdsh", "pbsnodes", "qdel", "qhold", "qrls", "qselect", "qsig", "qstat", "qsub")
CLIENT = f"""\
#!/usr/bin/python3 -IS
import json, os, pwd, socket, sys
line = socket.socket(socket.AF_UNIX)
line.connect("{BOARD}/pbs")
request = [sys.argv, pwd.getpwuid(os.getuid()).pw_name, os.getcwd(), os.environ.get("PBS_JOBID")]
line.sendall(json.dumps(request).encode() + b"\\n")
status, stdout, stderr = json.load(line.makefile())
sys.stdout.write(stdout)
sys.stderr.write(stderr)
sys.exit(status)
"""


class Pbs:
    """`form` is "pro" or "torque". As at real sites, the commands are on PATH only in a login shell.

    Without `names_gpus`, `ngpus` is only a count, as on an OpenPBS that lacks the cgroups hook.
    `calls` are the command lines so far. `tamper[command]` is given each reply, and returns the one to send.
    """

    def __init__(self, lab, form="pro", history=False, names_gpus=True):
        files = {f"/etc/pbs/bin/{command}": CLIENT for command in COMMANDS}
        options = {"shared_home": "pbs", "files": files | {"/etc/profile.d/pbs.sh": "PATH=$PATH:/etc/pbs/bin\n"}}
        self.login = lab.add_host("pbs", **options)
        self.nodes = [lab.add_host(f"mom{n}", gpus=4, listed=False, **options) for n in (1, 2)]
        self.server = Server(self.login, self.nodes, form, history, names_gpus)
        self.calls, self.tamper = [], {}
        self._closed = threading.Event()
        self._socket = lab.board / "pbs"
        self._listener = socketserver.ThreadingUnixStreamServer(str(self._socket), self._answer)
        self._listener.daemon_threads = True
        self._socket.chmod(0o666)
        threading.Thread(target=self._listener.serve_forever, args=(0.05,), daemon=True).start()
        self._clock = threading.Thread(target=self._keep_time, daemon=True)
        self._clock.start()

    def sh(self, script):
        return self.login.run("bash", "-lc", script, user="alice")

    def jobs(self):
        """The state of each job that is not over, by id."""
        return {job.id: job.state for job in self.server.jobs if job.state != self.server.over}

    def lose(self, node):
        """Cut a node's power. The server must not see its tasks die while the node still counts as on."""
        with self.server.lock:
            node.power_off()

    def close(self):
        self._closed.set()
        self._clock.join()
        self._listener.shutdown()
        self._listener.server_close()
        self._socket.unlink()

    def _keep_time(self):
        while not self._closed.wait(0.05):
            with self.server.lock:
                self.server.tick()

    def _answer(self, connection, *_):
        with connection.makefile() as lines:
            (program, *words), user, folder, job_id = json.loads(lines.readline())
        command = program.rpartition("/")[2]
        self.calls.append(" ".join([command, *words]))
        try:
            if command == "pbsdsh":
                reply = self.server.pbsdsh(words, job_id)
            else:
                with self.server.lock:
                    reply = getattr(self.server, command)(words, user, folder)
        except RefusalError as refusal:
            reply = refusal.args[0], "", refusal.args[1]
        connection.sendall(json.dumps(self.tamper.get(command, tuple)(reply)).encode())


@pytest.fixture
def pbs(lab, request):
    """OpenPBS without history, unless the test is parametrized with other options."""
    cluster = Pbs(lab, **getattr(request, "param", {}))
    yield cluster
    try:
        wait_until(lambda: "R" not in cluster.jobs().values(), cluster.jobs, timeout=15)
    finally:
        cluster.close()


@pytest.fixture
def openpbs_site(client, pbs):
    client.configure('[targets.cluster]\nkind = "pbs"\nhost = "pbs"')
    return Site("openpbs", client, "cluster")

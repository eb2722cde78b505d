"""A PBS cluster: a login node "pbs" and two compute nodes.

Its commands reach the stand-in in pbs_server.py or, with OPENPBS=real, the server in openpbs.py.
"""

import json
import socketserver
import threading

import pytest

from .machine import BOARD
from .openpbs import EXEC, OpenPbs
from .pbs_server import RefusalError, Server
from .process import wait_until
from .sites import REAL_OPENPBS, Site

COMMANDS = ("pbsdsh", "pbsnodes", "qalter", "qdel", "qhold", "qrls", "qselect", "qsig", "qstat", "qsub")
CLIENT = f"""\
#!/usr/bin/python3 -IS
import json, os, pwd, socket, sys
{{ask}}
line = socket.socket(socket.AF_UNIX)
line.connect("{BOARD}/pbs")
line.sendall(json.dumps([os.path.basename(sys.argv[0]), sys.argv[1:], details]).encode() + b"\\n")
status, stdout, stderr = json.load(line.makefile())
sys.stdout.write(stdout)
sys.stderr.write(stderr)
sys.exit(status)
"""
ASK_STAND_IN = 'details = [pwd.getpwuid(os.getuid()).pw_name, os.getcwd(), os.environ.get("PBS_JOBID")]'
ASK_REAL = f"""\
import subprocess
name = os.path.basename(sys.argv[0])
real = subprocess.run([name, *sys.argv[1:]], executable="{EXEC}/bin/" + name, capture_output=True, text=True)
details = [real.returncode, real.stdout, real.stderr]"""


class Pbs:
    """As at real sites, the commands are on PATH only in a login shell.

    `calls` are the command lines so far. `tamper[command]` is given each reply, and returns the one to send.
    """

    def __init__(self, lab, commands, ask):
        files = {f"/etc/pbs/bin/{command}": CLIENT.format(ask=ask) for command in commands}
        files["/etc/profile.d/pbs.sh"] = f"PATH=$PATH:/etc/pbs/bin:{EXEC}/bin\n"
        options = {"shared_home": "pbs", "files": files}
        self.login = lab.add_host("pbs", **options)
        self.nodes = [lab.add_host(f"mom{n}", gpus=4, listed=False, **options) for n in (1, 2)]
        self.calls, self.tamper = [], {}
        self._socket = lab.board / "pbs"
        self._listener = socketserver.ThreadingUnixStreamServer(str(self._socket), self._answer)
        self._listener.daemon_threads = True
        self._socket.chmod(0o666)
        threading.Thread(target=self._listener.serve_forever, args=(0.05,), daemon=True).start()

    def sh(self, script):
        return self.login.run("bash", "-lc", script, user="alice")

    def close(self):
        self._listener.shutdown()
        self._listener.server_close()
        self._socket.unlink()

    def _answer(self, connection, *_):
        with connection.makefile() as lines:
            command, words, details = json.loads(lines.readline())
        self.calls.append(" ".join([command, *words]))
        reply = self._reply(command, words, *details)
        connection.sendall(json.dumps(self.tamper.get(command, tuple)(reply)).encode())


class StandIn(Pbs):
    """`form` is "pro" or "torque". Without `names_gpus`, `ngpus` is only a count, as without OpenPBS's cgroups hook."""

    def __init__(self, lab, form="pro", history=False, names_gpus=True, **_):
        super().__init__(lab, COMMANDS, ASK_STAND_IN)
        self.server = Server(self.login, self.nodes, form, history, names_gpus)
        self.names_uuids = form == "pro" and names_gpus
        self._closed = threading.Event()
        self._clock = threading.Thread(target=self._keep_time, daemon=True)
        self._clock.start()

    def jobs(self):
        """The state of each job that is not over, by id."""
        return {job.id: job.state for job in self.server.jobs if job.state != self.server.over}

    def lose(self, node):
        """Cut a node's power. The server must not see its tasks die while the node still counts as on."""
        with self.server.lock:
            node.power_off()

    def preempt(self):
        """Requeue each running job that may be rerun, and delete the others."""
        with self.server.lock:
            self.server.preempt()

    def admin(self, script):
        return self.login.run("bash", "-lec", script).check().stdout

    def close(self):
        self._closed.set()
        self._clock.join()
        super().close()

    def _keep_time(self):
        while not self._closed.wait(0.05):
            with self.server.lock:
                self.server.tick()

    def _reply(self, command, words, user, folder, job_id):
        try:
            if command == "pbsdsh":
                return self.server.pbsdsh(words, job_id)
            with self.server.lock:
                return getattr(self.server, command)(words, user, folder)
        except RefusalError as refusal:
            return refusal.args[0], "", refusal.args[1]


class Real(Pbs):
    names_uuids = False

    def __init__(self, lab, history=False, **_):
        super().__init__(lab, set(COMMANDS) - {"pbsdsh"}, ASK_REAL)
        self._server = OpenPbs(lab, self.login, self.nodes, history)
        self.jobs, self.admin = self._server.states, self._server.admin
        self.start_controller, self.stop_controller = self._server.start_server, self._server.stop_server

    def lose(self, node):
        node.halt()  # Its connections close. The server would take minutes to miss a silent node.

    def preempt(self):
        self.admin("qmgr -c 'create queue urgent queue_type=e, enabled=t, started=t, priority=200'")
        self.admin("qmgr -c 'set sched preempt_order = RD'")
        everything = "qsub -q urgent -l select=2:ncpus=16 -- /bin/true"
        self.login.run("bash", "-lc", everything, user="bob").check()

    def close(self):
        self._server.stop()
        super().close()

    def _reply(self, command, words, *reply):
        return reply


def may_be_real(options):
    return options.get("may_be_real", options.get("form", "pro") == "pro")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    config.addinivalue_line("markers", "openpbs: runs on a real OpenPBS when OPENPBS=real")
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        named = any(isinstance(value, str) and value == "openpbs" for value in given.values())
        if named or ("pbs" in item.fixturenames and may_be_real(given.get("pbs", {}))):
            item.add_marker("openpbs")


@pytest.fixture
def pbs(lab, request):
    """OpenPBS without history, unless the test is parametrized with other options."""
    options = getattr(request, "param", {})
    cluster = (Real if REAL_OPENPBS and may_be_real(options) else StandIn)(lab, **options)
    yield cluster
    try:
        wait_until(lambda: not {"R", "E"} & {*cluster.jobs().values()}, cluster.jobs, timeout=15)
    finally:
        cluster.close()


@pytest.fixture
def openpbs_site(client, pbs):
    client.configure('[targets.cluster]\nkind = "pbs"\nhost = "pbs"')
    return Site("openpbs", client, "cluster")

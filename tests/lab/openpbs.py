"""A real OpenPBS on the lab's hosts, built by scripts/setup-openpbs. Without its cgroups hook, GPUs are a count."""

import re
import shutil
import subprocess

from .needs import REPO, need_root
from .process import wait_until

BUILT = REPO / ".cache/openpbs"
EXEC, HOME = "/opt/pbs", "/var/spool/pbs"
DATABASE_UID = 102
CONF = f"PBS_SERVER=pbs\nPBS_EXEC={EXEC}\nPBS_HOME={HOME}\nPBS_START_SERVER=1\nPBS_START_MOM=0\nPBS_SCP=/bin/false\n"
ACCOUNTS = {
    "/etc/passwd": f"postgres:x:{DATABASE_UID}:{DATABASE_UID}::/tmp:/bin/bash\n",
    "/etc/group": f"postgres:x:{DATABASE_UID}:\n",
}
# Its installer takes far longer than a test, so it runs once.
INSTALL = rf"""
    {EXEC}/libexec/pbs_habitat
    cd {HOME}
    sed -i '/^resources:/ s/"$/, ngpus"/' sched_priv/sched_config
    echo '$usecp *:/home /home' >>mom_priv/config
    printf '$min_check_poll 1\n$max_check_poll 2\n' >>mom_priv/config
    echo 'fsync = off' >>datastore/postgresql.conf
"""
SETTINGS = """\
create resource ngpus type=long, flag=nh
set server flatuid = True
set server scheduler_iteration = 2, node_fail_requeue = 5, mailer = /bin/true, job_history_enable = {history}
"""
NODE = "create node {} resources_available.ncpus=16, resources_available.mem=64gb, resources_available.ngpus={}\n"


class OpenPbs:
    def __init__(self, lab, login, nodes, history):
        need_root("OpenPBS's daemons")
        assert BUILT.exists(), "OPENPBS=real needs a build: scripts/setup-openpbs SOURCE_FOLDER"
        self.login, self.nodes = login, nodes
        programs, home = lab.folder / "openpbs", lab.folder / "openpbs-home"
        if not programs.exists():
            shutil.copytree(BUILT, programs, symlinks=True)
            (programs / "sbin/pbs_iff").chmod(0o4755)  # It vouches for users. Only the lab's hosts can reach this copy.
        for host in (login, *nodes):
            host.write("/etc/pbs.conf", CONF)
            host.extra_mounts.append(("bind", str(programs), EXEC))
            host.reboot()
        for path, line in ACCOUNTS.items():
            login.write(path, login.path(path).read_text() + line)
        login.write("/etc/shadow", login.path("/etc/shadow").read_text() + "postgres:*:::::::\n")
        self.admin("install -d -o postgres /run/postgresql")
        if home.exists():
            copy(home, login.path(HOME))
        else:
            self.admin(INSTALL)
            wait_until(lambda: not login.strays(), login.strays)
            copy(login.path(HOME), home)
        for node in nodes:
            node.path(HOME).mkdir()
            for name in ("pbs_environment", "aux", "checkpoint", "mom_logs", "mom_priv", "spool", "undelivered"):
                copy(home / name, node.path(HOME))
        self._start(history)

    def admin(self, script):
        return self.login.run("bash", "-ec", f"PATH={EXEC}/bin:$PATH\n{script}").check().stdout

    def states(self):
        """The state of each job, or element of an array, that is not over, by id."""
        rows = re.findall(r"(?m)^(\d+(?:\[\d+\])?\.pbs) .* ([A-Z]) \S+ *$", self.admin("qstat -t"))
        return {job_id: state for job_id, state in rows if state != "X"}

    def start_server(self):
        server = self.login.serve(f"{EXEC}/sbin/pbs_server", "-N")
        wait_until(lambda: self.login.run(f"{EXEC}/bin/qstat", "-B").status == 0, server.result)
        self._server = server

    def stop_server(self):
        """Its jobs run on."""
        self.admin("qterm -t quick")
        wait_until(lambda: not self._server.running, "the server to end")

    def stop(self):
        """Ends what would count as strays: the database, and the helper that qsub leaves to speed up the next one."""
        daemons = ("pbs_ds_monitor", "qsub")
        self.login.signal(
            each.pid for each in self.login.strays() if each.uid == DATABASE_UID or each.name.startswith(daemons)
        )

    def _start(self, history):
        login = self.login
        for name in ("pbs_comm", "pbs_sched"):
            login.serve(f"{EXEC}/sbin/{name}", "-N")
        self.start_server()
        nodes = "".join(NODE.format(node.name, len(node.gpus)) for node in self.nodes)
        login.run(f"{EXEC}/bin/qmgr", input=SETTINGS.format(history=history) + nodes).check()
        for node in self.nodes:
            node.serve(f"{EXEC}/sbin/pbs_mom", "-N")
        wait_until(
            lambda: self.admin("pbsnodes -a").count("state = free") == len(self.nodes),
            lambda: self.admin("pbsnodes -a"),
        )


def copy(source, destination):
    subprocess.run(["cp", "-a", source, destination], check=True)

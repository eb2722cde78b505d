"""Debian's real Grid Engine: a login node with the qmaster, and two compute nodes. They share /home and /mnt.

As at most sites, only a login shell has its commands. It starts in about a second, so each test gets a new one.
"""

import functools

import pytest

from .needs import REPO, need, need_root
from .process import wait_until
from .sites import Site

UNPACKED = REPO / ".cache/gridengine"
ROOT = "/mnt/sge"
GPUS_PER_NODE = 4
COMMANDS = ("qacct", "qconf", "qdel", "qhold", "qrls", "qstat", "qsub")
VARIABLES = {"SGE_ROOT": ROOT, "SGE_CELL": "default", "SGE_QMASTER_PORT": 6444, "SGE_EXECD_PORT": 6445}
PROFILE = "".join(f"export {name}={value}\n" for name, value in VARIABLES.items())
PROFILE += f"PATH={ROOT}/counted:{ROOT}/bin/lx-amd64:$PATH\n"
BOOTSTRAP = f"""\
admin_user none
default_domain none
ignore_fqdn true
spooling_method berkeleydb
spooling_lib libspoolb
spooling_params /run/spooldb
binary_path {ROOT}/bin
qmaster_spool_dir {ROOT}/spool/qmaster
security_mode none
listener_threads 2
worker_threads 2
scheduler_threads 1
"""
SETTINGS = {
    "execd_spool_dir": "/var/spool/sge",
    "mailer": "/bin/true",
    "load_report_time": "00:00:02",
    # Without it, Grid Engine kills only a job's process group, and leaves the rest to offsite.
    "execd_params": "ENABLE_ADDGRP_KILL=false",
    "reporting_params": "accounting=true reporting=false flush_time=00:00:01 accounting_flush_time=00:00:00",
}
# The type of each, and how it is counted: for each slot, or once for a job.
RESOURCES = {"gpu": "INT <= YES YES", "gpu_card": "INT <= YES JOB", "m_mem_free": "MEMORY <= YES YES"}
RESOURCES["gpu_type"] = "RESTRING == YES NO"
NODE = f"slots=16,gpu={GPUS_PER_NODE},gpu_card={GPUS_PER_NODE},m_mem_free=64G,gpu_type=a100"
ENVIRONMENTS = {"smp": "$pe_slots", "mpi": "$fill_up", "mpi-2": "2"}
QUEUE = {"hostlist": "sge1 sge2", "slots": 16, "load_thresholds": "NONE", "pe_list": " ".join(ENVIRONMENTS)}
SCHEDULING = {"schedule_interval": "0:0:1", "flush_submit_sec": 1, "flush_finish_sec": 1, "schedd_job_info": "true"}
SCHEDULING["job_load_adjustments"] = "NONE"
PROGRAMS = UNPACKED / "usr/lib/gridengine"
DEFAULTS = UNPACKED / "usr/share/gridengine"


def with_values(text, values):
    """Edits a listing in the form of qconf's: a name and its value on each line."""
    lines = (line.split(None, 1) for line in text.replace("\\\n", "").splitlines() if line and line[0] != "#")
    return "".join(f"{name} {value}\n" for name, value in (dict(lines) | values).items())


class GridEngine:
    def __init__(self, lab):
        need_root("Grid Engine's daemons")
        need(PROGRAMS.exists(), "Grid Engine: scripts/setup unpacks it in .cache")
        # Users may ssh to the nodes, which is the one way into a job.
        ssh = "IdentityFile /etc/ssh/site_key\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nLogLevel ERROR\n"
        files = {"/etc/profile.d/sge.sh": PROFILE, "/etc/ssh/ssh_config": ssh, "/etc/ssh/site_key": lab.key.read_text()}
        options = {"shared_home": "sge", "files": files}
        self.login = lab.add_host("grid", **options)
        self.nodes = [lab.add_host(f"sge{n}", gpus=GPUS_PER_NODE, listed=False, **options) for n in (1, 2)]
        self.hosts = [self.login, *self.nodes]
        self._install()
        self.start_controller()
        self._configure()
        for node in self.nodes:
            node.on_boot.append(functools.partial(self._serve, node, "sge_execd"))
            node.on_boot[-1]()
        wait_until(lambda: "-NA-" not in self.admin("qstat -f"), lambda: self.admin("qstat -f -explain a"))

    def sh(self, script):
        """Run a script as alice, in a login shell on the login node."""
        return self.login.run("bash", "-lc", script, user="alice")

    def admin(self, script):
        """Run a script as the administrator. Its commands are not counted as calls."""
        env = VARIABLES | {"PATH": f"{PROGRAMS}:/usr/bin:/bin", "EDITOR": "true"}
        return self.login.run("bash", "-ec", script, env=env).check().stdout

    def jobs(self):
        """The state of each job in the queue, by id. An element of an array is ID.INDEX."""
        rows = (line.split() for line in self.admin("qstat -u alice -g d").splitlines()[2:])
        return {".".join([row[0], *row[8 + ("@" in row[7]) :]]): row[4] for row in rows}

    def set_queue(self, **values):
        self.admin("\n".join(f"qconf -mattr queue {name} '{value}' all.q" for name, value in values.items()))

    def calls(self):
        """The command lines of the calls that users have made on any host."""
        return self.login.path(f"{ROOT}/calls").read_text().splitlines()

    def forget_calls(self):
        self.login.write(f"{ROOT}/calls", "", mode=0o666)

    def start_controller(self):
        self._controller = self._serve(self.login, "sge_qmaster")
        wait_until(lambda: "grid" in self.admin("qconf -sh || true"), lambda: self._controller.output)

    def stop_controller(self):
        """After `start_controller`, the nodes take up to half a minute to find it again."""
        self._controller.kill()
        self._controller.wait()

    def _serve(self, host, daemon):
        env = VARIABLES | {"SGE_ND": 1, "LD_LIBRARY_PATH": PROGRAMS}  # SGE_ND keeps it in the foreground
        host.path("/var/spool/sge").mkdir(exist_ok=True)
        return host.serve(PROGRAMS / daemon, env=env)

    def _install(self):
        login = self.login
        for host in self.hosts:
            host.path("/usr/lib/gridengine").symlink_to(PROGRAMS)  # Debian's build looks for its libraries there
        login.write(f"{ROOT}/default/common/bootstrap", BOOTSTRAP)
        login.write(f"{ROOT}/default/common/act_qmaster", "grid\n")
        login.write(f"{ROOT}/settings", with_values((DEFAULTS / "default-configuration").read_text(), SETTINGS))
        for command in COMMANDS:
            script = f'#!/bin/sh\necho {command} "$@" >>{ROOT}/calls\nexec {PROGRAMS}/{command} "$@"\n'
            login.write(f"{ROOT}/counted/{command}", script, mode=0o755)
        self.forget_calls()
        for name, kind in RESOURCES.items():
            fields = ("name", "shortcut", "type", "relop", "requestable", "consumable", "default", "urgency")
            values = (name, name, *kind.split(), "NONE" if "STRING" in kind else 0, 0)
            login.write(f"{ROOT}/resources/{name}", with_values("", dict(zip(fields, values, strict=True))))
        self.admin(f"""
            cd {ROOT}
            mkdir -p /run/spooldb spool/qmaster bin lib utilbin
            for folder in bin lib utilbin; do ln -s {PROGRAMS} $folder/lx-amd64; done
            cp -n {DEFAULTS}/util/resources/centry/* resources
            export LD_LIBRARY_PATH={PROGRAMS}
            spoolinit berkeleydb libspoolb /run/spooldb init
            spooldefaults.bin configuration settings
            spooldefaults.bin complexes resources
            spooldefaults.bin usersets {DEFAULTS}/util/resources/usersets
            spooldefaults.bin managers root
        """)

    def _configure(self):
        def listing(name, text, values):
            self.login.write(f"{ROOT}/{name}.conf", with_values(text, values))
            return f"{ROOT}/{name}.conf"

        lines = ["qconf -as grid,sge1,sge2", "qconf -Msconf " + listing("s", self.admin("qconf -ssconf"), SCHEDULING)]
        unset = ("load_scaling", "user_lists", "xuser_lists", "projects", "xprojects", "usage_scaling")
        for node in self.nodes:
            values = {"hostname": node.name, "complex_values": NODE} | dict.fromkeys(
                (*unset, "report_variables"), "NONE"
            )
            lines.append("qconf -Ae " + listing(node.name, "", values))
        for name, rule in ENVIRONMENTS.items():
            values = {"pe_name": name, "allocation_rule": rule}
            lines.append("qconf -Ap " + listing(name, (DEFAULTS / "util/resources/pe/smp").read_text(), values))
        lines.append("qconf -Aq " + listing("queue", self.admin("qconf -sq"), {"qname": "all.q"} | QUEUE))
        self.admin("\n".join(lines))


@pytest.fixture
def sge(lab):
    return GridEngine(lab)


@pytest.fixture
def sge_site(client, sge):
    client.configure('[targets.grid]\nkind = "sge"\nhost = "grid"')
    return Site("sge", client, "grid")

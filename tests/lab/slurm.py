"""A real Slurm: a login node and two compute nodes that share /home and /mnt, with Lmod and Torque's commands."""

import functools
import os
from pathlib import Path

from .machine import SLURM_COMMANDS, TORQUE_COMMANDS
from .needs import PYTHON, need, need_commands, need_root
from .network import remove
from .process import wait_until

GPUS_PER_NODE = 4
SLURM_CONF = f"""\
ClusterName=lab
SlurmctldHost=hpc
SlurmUser=root
AuthInfo=cred_expire=5
StateSaveLocation=/var/spool/slurmctld
SlurmdSpoolDir=/run/slurmd
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
JobSubmitPlugins=pbs
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1000
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=5
GresTypes=gpu
EnforcePartLimits=ALL
NodeName=node[1-2] CPUs=16 RealMemory=64000 Gres=gpu:a100:{GPUS_PER_NODE}
PartitionName=gpu Nodes=ALL Default=YES MaxTime=2-00:00:00
PartitionName=debug Nodes=node1 MaxTime=00:30:00
"""
FILES = {
    "/etc/slurm/gres.conf": f"Name=gpu Type=a100 File=/run/nvidia[0-{GPUS_PER_NODE - 1}]\n",
    "/etc/slurm/cgroup.conf": "CgroupPlugin=cgroup/v1\n",
    "/etc/slurm/plugstack.conf": "required spank_pbs.so\n",
    "/etc/profile.d/site.sh": "export SCRATCH=/mnt/scratch/$USER DATA=/mnt/data/$USER\n",
    "/etc/lmod/modules/Python/3.lua": f'prepend_path("PATH", "{Path(PYTHON).parent}")\n',
    "/etc/lmod/modules/CUDA/12.4.lua": 'setenv("CUDA_HOME", "/opt/cuda-12.4")\n',
    "/etc/lmod/modules/cluster/alpha.lua": 'setenv("LAB_CLUSTER", "alpha")\n',
    "/etc/lmod/modules/cluster/beta.lua": 'setenv("LAB_CLUSTER", "beta")\n',
}


class Slurm:
    """`conf` adds lines to slurm.conf. Other options go to every Host."""

    def __init__(self, lab, conf="", **options):
        need_root("Slurm's daemons")
        need_commands("slurmctld slurmd slurm-client munge", "slurmctld", "slurmd", "sbatch", "munged")
        need_commands("slurm-wlm-torque", "qsub")
        need(Path("/etc/profile.d/lmod.sh").exists(), "Lmod: apt-get install lmod")
        files = FILES | {"/etc/slurm/slurm.conf": f"{SLURM_CONF}{conf}\n"} | options.pop("files", {})
        options |= {"shared_home": "hpc", "schedulers": True, "files": files}
        self.login = lab.add_host("hpc", **options)
        self.nodes = [lab.add_host(f"node{n}", gpus=GPUS_PER_NODE, listed=False, **options) for n in (1, 2)]
        self.is_changed = False
        self.hosts = [self.login, *self.nodes]
        self._calls = self.login.path("/mnt/scheduler.calls")
        self._prepare()
        key = os.urandom(128)
        for host in self.hosts:
            host.write("/etc/munge.key", key, mode=0o600)
            host.on_boot.append(functools.partial(self._start_daemons, host))
            self._start_daemons(host)
        wait_until(self._is_idle, lambda: f"idle nodes: {self._controller.output}")

    def sh(self, script, user="alice"):
        """Run a script in a login shell on the login node. `user=None` is the administrator."""
        return self.login.run("bash", "-lc", script, user=user)

    def jobs(self):
        """The state of each job in the queue, by id. The tests' own questions are not counted as calls."""
        listing = self.login.run("/usr/bin/squeue", "--noheader", "--format=%i %T").check().stdout
        return dict(line.split() for line in listing.splitlines())

    def calls(self, *commands):
        """The command lines of the scheduler calls made on any host, or only those of `commands`."""
        return [line for line in self._calls.read_text().splitlines() if not commands or line.split()[0] in commands]

    def forget_calls(self):
        self._calls.write_text("")
        self._calls.chmod(0o666)

    def intercept(self, command, script='exec "$real" "$@"'):
        """Run bash in place of a command, which is then `$real`. With no script, put the command back."""
        count = f"printf '%s\\n' \"{command} ${{*//$'\\n'/ }}\" >>/mnt/scheduler.calls"
        for host in self.hosts:
            # BASH_ENV would load Lmod for each call.
            host.install(command, f"#!/bin/bash -p\nreal=/usr/bin/{command}\n{count}\n{script}\n")

    def start_controller(self):
        self._controller = self.login.serve("slurmctld", "-D").wait_for("Running as primary controller")

    def add_settings(self, lines):
        """Add lines to slurm.conf. The cluster is not used by another test afterwards."""
        for host in self.hosts:
            host.write("/etc/slurm/slurm.conf", host.path("/etc/slurm/slurm.conf").read_text() + lines)
        self.stop_controller()
        self.start_controller()

    def stop_controller(self):
        """Slurm may go on counting the GPU of a job that ends meanwhile, so no other test gets this cluster."""
        self.is_changed = True
        self._controller.signal(15)
        self._controller.wait()

    def lose(self, node):
        """Cut a node's power, and have Slurm notice. `node.power_on()` brings it back."""
        node.power_off()
        self._mark_down(node)

    def is_pristine(self):
        untouched = all(host.is_on and host.boots == 1 and not host.strays() for host in self.hosts)
        return untouched and not self.is_changed and self._controller.running and not self.jobs() and self._is_idle()

    def wipe(self):
        """Forget what a test's users left."""
        for host in self.hosts:
            for path in [*host.path("/home").iterdir(), *host.path("/tmp").iterdir(), *host.path("/mnt").iterdir()]:
                if path.lstat().st_uid or path.name in ("scratch", "data"):
                    remove(path)
            host.gpus.repair()
            host.gpus.set(len(host.gpus))
        self.login.make_homes()
        self._prepare()

    def destroy(self):
        for host in self.hosts:
            host.halt()
            host.destroy()
        remove(self.login.disk.own["home"].parent)

    def _prepare(self):
        self.forget_calls()
        for command in SLURM_COMMANDS + TORQUE_COMMANDS:
            self.intercept(command)
        for user in self.login.users:
            for disk in ("scratch", "data"):
                folder = self.login.path(f"/mnt/{disk}/{user}")
                folder.mkdir(parents=True, exist_ok=True)
                os.chown(folder, self.login.lab.uid(user), self.login.lab.uid(user))

    def _start_daemons(self, host):
        host.path("/run/munge").mkdir()
        host.serve("munged", "--foreground", "--force", "--key-file=/etc/munge.key", "--seed-file=/run/munge/seed")
        wait_until(host.path("/run/munge/munge.socket.2").exists, f"munged on {host.name}")
        if host is self.login:
            host.path("/var/spool/slurmctld").mkdir(exist_ok=True)
            self.start_controller()
        else:
            for index in range(GPUS_PER_NODE):
                host.path(f"/run/nvidia{index}").symlink_to("/dev/null")  # Slurm ignores GPUs that are not devices.
            if host.boots > 1:
                self._mark_down(host)
            host.serve("slurmd", "-D", *(["-b"] if host.boots > 1 else []))

    def _mark_down(self, node):
        """What Slurm does by itself, but only after minutes of silence."""
        self.login.run("/usr/bin/scontrol", "update", f"NodeName={node.name}", "State=DOWN", "Reason=silent").check()

    def _is_idle(self):
        states = self.login.run("/usr/bin/sinfo", "--noheader", "--format=%a %t %D").stdout
        return {tuple(line.split()[:2]) for line in states.splitlines()} == {("up", "idle")}

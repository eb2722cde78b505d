"""A machine is a set of namespaces: its own network, mounts, processes, name and boot id."""

import contextlib
import json
import os
import shutil
import subprocess
import uuid
from pathlib import Path
from signal import SIGKILL, SIGSTOP, pidfd_send_signal
from typing import NamedTuple

from .gpus import Gpus
from .needs import IS_ROOT, PYTHON, SYSTEM_PATH, need_root, tool
from .process import PATIENCE, Process, wait_until

BOARD = "/run/board"
SLURM_COMMANDS = ("sacct", "salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")
TORQUE_COMMANDS = ("pbsnodes", "qalter", "qdel", "qhold", "qrerun", "qrls", "qstat", "qsub")
DAEMONS_CHILDREN = ("sshd", "sshd-session", "slurmscriptd")
NAMESPACES = ("--net", "--mount", "--uts", "--ipc", "--pid")


class Running(NamedTuple):
    pid: int  # As its machine sees it.
    parent: int
    uid: int
    name: str
    command: str


class Machine:
    namespaces = NAMESPACES
    prefix = ()  # A command through which its first process, and each that enters it, is started.

    def __init__(self, lab, name, address, disk, *, hide=(), schedulers=False):
        self.lab, self.name, self.address, self.disk = lab, name, address, disk
        self.state = disk.folder / "state"
        self.state.mkdir()
        self.gpus = Gpus(self)
        self.users = ()
        self.env = {}
        self.boots = 0
        self.on_boot = []
        self.extra_mounts = []
        self.pid = None
        self._init = None
        self._services = []
        disk.hide_commands(["nvidia-smi", *hide])
        if not schedulers:
            disk.hide_commands(SLURM_COMMANDS + TORQUE_COMMANDS)
            disk.hide("/etc/profile.d/lmod.sh")
            disk.hide("/usr/share/lmod")
        self.write("/etc/nsswitch.conf", "passwd: files\ngroup: files\nshadow: files\nhosts: files\n")
        self.write("/etc/hosts", "")
        self.write("/etc/machine-id", uuid.uuid4().hex + "\n")
        self.write("/etc/ssh/ssh_config", "")

    def __repr__(self):
        return self.name

    @property
    def is_on(self):
        return self.pid is not None

    def power_on(self):
        (self.state / "boot_id").write_text(f"{uuid.uuid4()}\n")
        mounts = [
            ("bind", str(self.state), "/run/lab"),
            ("bind", str(self.lab.board), BOARD),
            ("bind", str(self.lab.names), "/etc/hosts"),
            ("bind", str(self.state / "boot_id"), "/proc/sys/kernel/random/boot_id"),
            ("tmpfs", "mode=755", "/sys/fs/cgroup"),
            *self.extra_mounts,
        ]
        boot = [PYTHON, "-IS", str(Path(__file__).with_name("boot.py"))]
        words = [*self.prefix, *self.lab.as_root(), tool("unshare"), *self.namespaces, "--fork", "--kill-child", *boot]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._init = subprocess.Popen(words, cwd="/", text=True, start_new_session=True, **pipes)
        print(json.dumps({"name": self.name, "mounts": self.disk.mounts(mounts)}), file=self._init.stdin, flush=True)
        answer = self._init.stdout.readline()
        assert answer, f"{self.name} did not boot; its standard error says why"
        self.pid = int(answer)
        self.boots += 1
        self.lab.plug_in(self)
        for step in self.on_boot:
            step()

    def power_off(self):
        """A power cut: nothing is signalled, and no peer hears of it."""
        if self.is_on:
            self.partition()
            self.halt()

    def halt(self):
        if self.is_on:
            self._init.communicate()
            self.pid, self._services = None, []

    def reboot(self):
        self.power_off()
        self.power_on()

    def destroy(self):
        self.power_off()
        self.lab.forget(self)

    def partition(self):
        self.lab.connect(self, False)

    def heal(self):
        self.lab.connect(self, True)

    def spawn(self, *argv, user=None, env=None, cwd=None, terminal=False, input=None):
        """Start a command as root or as `user`, in a session of its own."""
        assert self.is_on, f"{self.name} is off"
        home = f"/home/{user}" if user else "/root"
        entry = [*self.prefix, tool("nsenter"), f"--target={self.pid}", *self.namespaces]
        entry += [] if IS_ROOT else ["--user", "--preserve-credentials"]
        entry += [tool("setsid"), *(["--ctty"] if terminal else [])]
        if user:
            uid = self.lab.uid(user)
            switch = [tool("setpriv"), f"--reuid={uid}", f"--regid={uid}", "--init-groups"]
            entry += switch if IS_ROOT else [tool("unshare"), f"--map-user={uid}", f"--map-group={uid}"]
        entry += [tool("env"), "--default-signal=INT,QUIT", f"--chdir={cwd or (home if user else '/')}"]
        variables = {"PATH": SYSTEM_PATH, "HOME": home, "USER": user or "root", "LANG": "C.UTF-8", **self.env}
        variables = {key: str(value) for key, value in (variables | (env or {})).items() if value is not None}
        return Process(entry, argv, variables, terminal=terminal, input=input)

    def run(self, *argv, timeout=PATIENCE, **options):
        return self.spawn(*argv, **options).wait(timeout)

    def sh(self, script, **options):
        return self.run("bash", "-c", script, **options)

    def serve(self, *argv, **options):
        """Start a daemon, which is not counted as a stray."""
        self._services.append(self.spawn(*argv, **options))
        return self._services[-1]

    def path(self, path, user="alice"):
        """A path on this machine, as the tests can reach it. Absolute links in it do not resolve."""
        path = Path(str(path).replace("~", f"/home/{user}", 1) if str(path).startswith("~") else path)
        mounted = any(path.is_relative_to(target) for _, _, target in self.extra_mounts)
        if self.is_on and (mounted or path.parts[1] not in self.disk.own):
            return Path(f"/proc/{self.pid}/root{path}")
        return self.disk.stored(path)

    def write(self, path, content, *, user=None, mode=0o644):
        """Write a file. One under `~` belongs to `user`, who is alice unless named."""
        user = user or ("alice" if str(path).startswith("~") else None)
        file = self.path(path, user)
        made = [file, *(parent for parent in file.parents if not parent.exists())]
        if not os.access(made[-1].parent, os.W_OK):
            need_root(f"writing {path} on a machine that is on")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.unlink(missing_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        file.chmod(mode)
        for new in made if user and IS_ROOT else ():
            shutil.chown(new, self.lab.uid(user), self.lab.uid(user))
        return file

    def install(self, command, script):
        self.write(
            f"/usr/local/bin/{command}", script if script.startswith("#!") else f"#!/bin/bash\n{script}\n", mode=0o755
        )

    def write_accounts(self, root_home="/root"):
        people = [(name, self.lab.uid(name)) for name in self.users]
        passwd = f"root:x:0:0::{root_home}:/bin/bash\nsshd:x:101:65534::/run/sshd:/usr/sbin/nologin\n"
        passwd += "nobody:x:65534:65534::/:/usr/sbin/nologin\n"
        passwd += "".join(f"{name}:x:{uid}:{uid}::/home/{name}:/bin/bash\n" for name, uid in people)
        groups = "root:x:0:\nnogroup:x:65534:\n" + ("tty:x:5:\n" if IS_ROOT else "")
        self.write("/etc/passwd", passwd)
        self.write("/etc/group", groups + "".join(f"{name}:x:{uid}:\n" for name, uid in people))

    def files_holding(self, text):
        """The files in the folders that users can write to, and the command lines, in which `text` appears."""
        folders = [*self.disk.own.values(), *([self.path("/dev/shm")] if self.is_on else [])]
        found = subprocess.run(
            ["grep", "-rlFs", "--devices=skip", "--", text, *folders], capture_output=True, text=True
        )
        return found.stdout.splitlines() + [each.command for each in self.processes() if text in each.command]

    def processes(self):
        found = []
        for folder in Path(f"/proc/{self.pid}/root/proc").glob("[0-9]*") if self.is_on else ():
            with contextlib.suppress(OSError):
                status = read_status(folder)
                command = (folder / "cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace").strip()
                if folder.name != "1" and status["State"][0] not in "ZX":
                    uid = int(status["Uid"].split()[0])
                    found.append(Running(int(folder.name), int(status["PPid"]), uid, status["Name"], command))
        return found

    def strays(self):
        services = set()
        for service in self._services:
            with contextlib.suppress(OSError):
                services.add(int(read_status(Path(f"/proc/{service.pid}"))["NSpid"].split()[-1]))
        return [each for each in self.processes() if each.pid not in services and each.name not in DAEMONS_CHILDREN]

    def signal(self, pids, number=SIGKILL):
        """Signal processes by the ids that this machine gives them."""
        for pid in pids:
            with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                handle = os.open(f"/proc/{self.pid}/root/proc/{pid}", os.O_DIRECTORY)
                try:
                    pidfd_send_signal(handle, number)
                finally:
                    os.close(handle)

    def freeze(self, chosen):
        """Stop the processes that are `chosen`, and those that they start meanwhile. Returns their ids."""
        stopped = set()

        def has_stopped_all():
            others = {each.pid for each in self.processes() if chosen(each)} - stopped
            self.signal(others, SIGSTOP)
            stopped.update(others)
            return not others

        wait_until(has_stopped_all, f"{self.name} to freeze")
        return stopped

    def kill(self, text, number=SIGKILL):
        """Signal this machine's processes whose command line holds `text`. There must be one."""
        pids = [each.pid for each in self.processes() if text in each.command]
        assert pids, f"nothing on {self.name} matches {text!r}: {self.processes()}"
        self.signal(pids, number)


def read_status(folder):
    lines = (folder / "status").read_text(errors="replace").splitlines()
    return {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}

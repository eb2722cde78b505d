"""One user of offsite, with a home, an ssh config and a project folder that nobody else has."""

import shutil
import subprocess
import textwrap
from pathlib import Path

from .host import Host
from .needs import IS_ROOT, PYTHON, REPO, SYSTEM_PATH
from .process import PATIENCE, wait_until

OFFSITE = str(Path(PYTHON).with_name("offsite"))


class Client:
    """`home` and `project` are paths for the test's use. On a laptop, commands see the same paths."""

    def __init__(self, machine, user, folder):
        self.machine, self.user = machine, user
        self._account = user if isinstance(machine, Host) else None
        self._home = Path(f"/home/{user}") if self._account else folder / "home"
        self.home = machine.path(self._home) if self._account else self._home
        self.project = self.home / "project"
        self._spawned = []
        for name in ("project", ".ssh"):
            (self.home / name).mkdir(mode=0o700, parents=True, exist_ok=True)
        (machine.state / folder.name).mkdir(mode=0o700)
        if self._account and IS_ROOT:
            shutil.chown(machine.state / folder.name, machine.lab.uid(user))
        shutil.copy(machine.lab.key, self.home / ".ssh/id_ed25519")
        (self.home / ".gitconfig").write_text(
            f"[user]\nname = {user}\nemail = {user}@example.org\n[init]\ndefaultBranch = main\n"
        )
        self.env = {
            "HOME": self._home,
            "XDG_RUNTIME_DIR": f"/run/lab/{folder.name}",
            "PATH": f"{Path(PYTHON).parent}:{SYSTEM_PATH}",
            "SHELL": "/bin/bash",
            "COLUMNS": "200",
            "OMP_NUM_THREADS": "1",  # on a busy machine, a trainer's threads spin while they wait for one another
            "OFFSITE_KEEP_CHANNEL": None if machine.lab.keeps_channels else "0",
        }

    def learn(self, hosts):
        """Write the ssh config. A test's own lines go in ~/.ssh/extra, which is read first."""
        ssh = self._home / ".ssh"
        lines = [f"Include {ssh}/extra"]
        for host in hosts:
            lines += [f"Host {host.name}", f"  HostName {host.address}", f"  Port {host.port}", f"  User {self.user}"]
            lines += [f"  HostKeyAlias {host.name}", *([f"  ProxyJump {host.behind.name}"] if host.behind else [])]
        lines += ["Host *", f"  IdentityFile {ssh}/id_ed25519", f"  UserKnownHostsFile {ssh}/known_hosts"]
        known = "".join(f"{host.name} {host.host_key}\n" for host in hosts)
        for name, text in (("config", "\n".join(lines) + "\n"), ("known_hosts", known)):
            (self.home / ".ssh/draft").write_text(text)
            (self.home / ".ssh/draft").rename(self.home / ".ssh" / name)

    def write(self, path, content, mode=None):
        """Write a file in the project, or under `~/`. Text loses its common indentation."""
        file = self.home / path[2:] if str(path).startswith("~/") else self.project / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(textwrap.dedent(content).encode() if isinstance(content, str) else content)
        if mode:
            file.chmod(mode)
        return file

    def copy_example(self, name):
        ignored = shutil.ignore_patterns("__pycache__", "offsite-results", "outputs")
        shutil.copytree(REPO / "examples" / name, self.project, ignore=ignored, dirs_exist_ok=True)

    def configure(self, text):
        """Add to the user's own config file."""
        file = self.home / ".config/offsite/config.toml"
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a") as config:
            config.write(textwrap.dedent(text) + "\n")

    def start(self, *argv, env=None, cwd=".", terminal=False, input=None):
        """Start any command in the project, or in its subfolder `cwd`. A variable set to None is removed."""
        if self._account and IS_ROOT:
            uid = self.machine.lab.uid(self.user)
            subprocess.run(["chown", "-R", f"{uid}:{uid}", self.home], capture_output=True)
        env = self.env | ({"TERM": "xterm"} if terminal else {}) | (env or {})
        cwd = self._home / "project" / (cwd or ".")
        self._spawned.append(
            self.machine.spawn(*argv, user=self._account, env=env, cwd=cwd, terminal=terminal, input=input)
        )
        return self._spawned[-1]

    def spawn(self, *args, **options):
        return self.start(OFFSITE, *args, **options)

    def run(self, *args, timeout=PATIENCE, **options):
        return self.spawn(*args, **options).wait(timeout)

    def json(self, command, *args, **options):
        return self.run(command, "--json", *args, **options).check().json()

    def python(self, code, *, timeout=PATIENCE, **options):
        return self.start(PYTHON, "-c", textwrap.dedent(code), **options).wait(timeout)

    def sh(self, script, *, timeout=PATIENCE, **options):
        return self.start("bash", "-c", script, **options).wait(timeout)

    def git(self, *args):
        return self.start("git", *args).wait().check().stdout.strip()

    def detach(self, *args, **options):
        return self.json("run", "-d", *args, **options)

    def result(self, run, path):
        return (self.project / "offsite-results" / run / path).read_text()

    def show(self, run):
        return self.json("show", run)

    def wait_for_state(self, run, *states):
        """Return the run's JSON once it is in one of `states`. Any other end fails at once."""
        seen = {}

        def settled():
            seen.update(self.show(run))
            return seen["state"] in states or seen["ended"]

        wait_until(settled, lambda: f"{states}: {seen}")
        assert seen["state"] in states, f"expected {states}: {seen}\n{self.run('logs', run).output}"
        return seen

    def wait_for_log(self, run, text):
        follower = self.spawn("logs", "-f", run).wait_for(text)
        follower.interrupt()
        return follower.wait().stdout

    def drop_connections(self):
        """End every ssh on this client's machine, shared connections included."""

        def connections():
            return [each.pid for each in self.machine.processes() if each.name == "ssh"]

        pids = connections()
        self.machine.signal(pids, 15)
        wait_until(lambda: not set(pids) & set(connections()), "ssh to end")

    def close(self):
        for process in self._spawned:
            process.kill()
        self.drop_connections()

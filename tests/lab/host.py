"""A machine that runs a real OpenSSH server."""

import contextlib
import os
import shlex
import subprocess
from pathlib import Path

from .machine import Machine
from .needs import IS_ROOT, need_root, python36, tool
from .process import wait_until

PASSWORD = "424242"
PASSWORD_HASH = "$5$lab$q3QlX877Li0Zl4OR/paTH.uR2UlQVcQC.rAP/t6lUn0"
LOGINS = {
    "key": "AuthenticationMethods publickey",
    "key+code": "AuthenticationMethods publickey,keyboard-interactive\nUsePAM yes",
    "password": "AuthenticationMethods password",
}
SSHD_CONFIG = """\
HostKey /run/lab/host_key
AuthorizedKeysFile /run/lab/keys/%u .ssh/authorized_keys
StrictModes no
PidFile none
LogLevel VERBOSE
PrintMotd no
PrintLastLog no
Subsystem sftp internal-sftp
"""
# The default key exchange costs 140 ms a login.
QUICK_KEY_EXCHANGE = "KexAlgorithms curve25519-sha256"
PAM_CONFIG = "auth required pam_unix.so nodelay\naccount required pam_permit.so\nsession required pam_permit.so\n"


def make_key(path):
    path.unlink(missing_ok=True)
    subprocess.run([tool("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path], check=True)
    return path.with_suffix(".pub").read_text().strip()


class Host(Machine):
    """`listed` puts it in the clients' ssh config and known_hosts. `files` are written before the first boot."""

    def __init__(
        self,
        lab,
        name,
        address,
        files_on,
        *,
        gpus=0,
        python="system",
        bashrc="",
        login="key",
        behind=None,
        disk=None,
        users=("alice", "bob"),
        authorized_keys=None,
        env=None,
        files=None,
        hide=(),
        schedulers=False,
        listed=True,
        used=True,
        sshd_config=QUICK_KEY_EXCHANGE,
    ):
        if login != "key":
            need_root("an sshd that checks passwords")
        hide = [*hide, *([] if python == "system" else ["python*"])]
        super().__init__(lab, name, address, files_on, hide=hide, schedulers=schedulers)
        self.behind, self.listed, self.bashrc, self.env = behind, listed, bashrc, dict(env or {})
        self.port = 22 if IS_ROOT else 2222
        self.host_key = make_key(self.state / "host_key")
        self._log = self.state / "sshd.log"
        self._log.touch()
        self._sshd = None
        self._has_agent = used and lab.agent_cache and python == "system" and not disk
        variables = " ".join(f'"{key}={value}"' for key, value in self.env.items())
        settings = [SSHD_CONFIG, f"Port {self.port}", LOGINS[login], sshd_config, variables and f"SetEnv {variables}"]
        (self.state / "sshd_config").write_text("\n".join(settings) + "\n")
        (self.state / "keys").mkdir()
        self.write("/etc/pam.d/sshd", PAM_CONFIG)
        if python == "3.6":
            self.path("/usr/local/bin/python3").unlink(missing_ok=True)
            self.path("/usr/local/bin/python3").symlink_to(python36())
        if disk:
            self.extra_mounts.append(("tmpfs", f"size={disk},mode=755", "/home"))
        self.extra_mounts.append(("tmpfs", "mode=755", "/run/sshd"))
        self.write_accounts()
        for user in users:
            self.add_user(user, [lab.public_key] if authorized_keys is None else authorized_keys)
        for path, content in (files or {}).items():
            self.write(path, content, mode=0o755 if content.startswith("#!") else 0o644)
        self.gpus.set(gpus)
        self.on_boot += [self.make_homes, self.start_sshd]

    def add_user(self, name, keys=()):
        self.users = tuple(dict.fromkeys([*self.users, name]))
        self.write_accounts()
        self.write("/etc/shadow", "".join(f"{user}:{PASSWORD_HASH}:::::::\n" for user in ("root", *self.users)))
        self.authorize(name, keys)
        if self.is_on:
            self.make_homes()

    def authorize(self, user, keys):
        (self.state / "keys" / user).write_text("".join(f"{key}\n" for key in keys))

    def make_homes(self):
        for user in self.users:
            if not self.path("~", user).exists():
                self.write("~/.bashrc", self.bashrc + "\n", user=user)
                self.write("~/.profile", '[ -z "$BASH" ] || . ~/.bashrc\n', user=user)
                if user == "alice" and self._has_agent:
                    self.lab.agent_cache.link_into(self.path("~"))

    def start_sshd(self):
        def listening():
            return self._count("Server listening on 0.0.0.0")

        before = listening()
        words = [tool("sshd"), "-D", "-4", "-f", "/run/lab/sshd_config", "-E", "/run/lab/sshd.log"]
        # In a namespace with one user id, sshd works only when it does not believe that it is root.
        self._sshd = self.serve(*words, user=None if IS_ROOT else (*self.users, "alice")[0], cwd="/")
        wait_until(lambda: listening() > before or not self._sshd.running, f"sshd on {self.name}")
        assert self._sshd.running, self._sshd.output + self._log.read_text()

    def stop_sshd(self):
        """Refuse new connections. Those that are open stay."""
        self._sshd.kill()

    def change_host_key(self):
        """As after a reinstall: the clients still know the old key."""
        self.stop_sshd()
        self.drop_connections()
        make_key(self.state / "host_key")
        self.start_sshd()

    def drop_connections(self):
        daemons = [each for each in self.processes() if each.name.startswith("sshd")]
        self.signal(each.pid for each in daemons if "[listener]" not in each.command)

    def logins(self):
        return self._count("Accepted ") - self._count("Accepted key ")

    def connections(self):
        """Also those whose login has failed."""
        return self._count("Connection from")

    def sessions(self):
        return self._count("Starting session")

    def _count(self, start):
        return sum(line.startswith(start) for line in self._log.read_text().splitlines())

    def refuse_locks(self):
        """From now on, python3 and all that it starts can neither lock files nor change their owner."""
        wrapper = Path(__file__).with_name("nas.py")
        self.install("python3", f'exec /usr/bin/python3 -IS {shlex.quote(str(wrapper))} /usr/bin/python3 "$@"')

    def fill_disk(self, leave=0):
        """Fill a home that was given a size with `disk`, but for `leave` bytes."""
        space = os.statvfs(self.path("/home"))
        assert space.f_blocks * space.f_frsize < 1 << 30, "only a small disk can be filled"
        with contextlib.suppress(OSError), self.path("/home/filler").open("ab") as filler:
            filler.write(bytes(max(0, space.f_bavail * space.f_frsize - leave)))

    def free_disk(self):
        self.path("/home/filler").unlink()

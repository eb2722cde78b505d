"""One VM or TPU worker: a real sshd host, set up from its metadata as Google's guest agent would."""

from signal import SIGHUP, SIGTERM

from lab.gpus import Gpu

from .compute import OS_LOGIN_USER

ATTEMPTS = ".offsite/projects/*/*/*/attempts/[0-9]*"


class Guest:
    def __init__(self, cloud, name, gpus, scopes):
        self.name, self.scopes = name, scopes
        self.metadata = {}
        self.attributes = {}  # what the guest has published
        self.preempted = False
        self._cloud = cloud
        env = {"GCE_METADATA_HOST": cloud.address}
        cards = [Gpu(name=gpu) for gpu in gpus]
        self.host = cloud.lab.add_host(name, gpus=cards, users=(), listed=False, env=env, **cloud.host_options)
        self.address = self.host.address
        (cloud.lab.board / f"{name}.address").write_text(self.address)

    def boot(self, metadata):
        if not self.host.is_on:
            self.host.power_on()
        self._route("del")
        self.preempted = False
        self._cloud.on_boot(self)
        self.configure(metadata)
        if "startup-script" in metadata:
            self.host.write("/var/startup-script", metadata["startup-script"], mode=0o755)
            self.host.run("/var/startup-script").check()

    def configure(self, metadata):
        self.metadata = metadata
        keys = {OS_LOGIN_USER: self._cloud.os_login_keys} if self._cloud.os_login else {}
        for line in () if self._cloud.os_login else filter(None, metadata.get("ssh-keys", "").splitlines()):
            user, _, key = line.partition(":")
            keys.setdefault(user, []).append(key)
        for user, lines in keys.items():
            self.host.add_user(user, lines)

    def published(self):
        kind, value = self.host.host_key.split()[:2]
        own = {f"hostkeys/{kind}": value, "deviceInfo/hostname": self.name} if self.metadata else {}
        pairs = ((path.split("/"), value) for path, value in (own | self.attributes).items())
        return [{"namespace": namespace, "key": key, "value": value} for (namespace, key), value in pairs]

    def replace_host_key(self):
        """As the guest agent does in a first boot, after cloud-init has published keys of its own."""
        self.host.change_host_key()
        self.host.host_key = (self.host.state / "host_key.pub").read_text()

    def login_processes(self):
        return [each.pid for each in self.host.processes() if each.uid]

    def has_live_run(self):
        attempts = (path for user in self.host.users for path in self.host.path("~", user).glob(ATTEMPTS))
        return any(not (attempt / "end.json").exists() for attempt in attempts)

    def end_logins(self):
        """As systemd does in a shutdown. A new session does not take a process out of its login's scope."""
        if self.host.is_on:
            self.host.stop_sshd()
            for pid in sorted(self.login_processes()):
                self.host.signal([pid], SIGTERM)
                self.host.signal([pid], SIGHUP)

    def shut_down(self):
        if self.host.is_on:
            self.host.stop_sshd()
            self.host.drop_connections()
            self.host.power_off()
            if not self._cloud.dies_silently:
                self._route("add")

    def _route(self, change):
        """Spares clients the ten seconds that it takes to give up on a silent address."""
        if (change == "add") != (self.address in self._cloud.refused):
            self._cloud.refused ^= {self.address}
            for laptop in self._cloud.lab.laptops:
                laptop.run("ip", "route", change, "unreachable", self.address)

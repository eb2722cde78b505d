"""A lab: machines on one unrouted network. All of it ends with the process that made it."""

import contextlib
import itertools
import shutil
import subprocess
import tempfile
from pathlib import Path

from .client import Client
from .disk import Disk
from .host import Host, make_key
from .machine import Machine
from .needs import IS_ROOT, PYTHON, can_make_namespaces, need, need_commands, need_root, tool
from .process import wait_until

NETWORK = "10.77.0"
HOST_NUMBERS, LAPTOP_NUMBERS = range(2, 128), range(128, 255)
# Large frames keep the relay, which handles each one in Python, from limiting bulk transfers.
MTU = 65000


def hardware_address(address):
    return f"02:00:00:00:00:{int(address.rpartition('.')[2]):02x}"


class Lab:
    """With `rtt_ms`, laptops are that far from the hosts, which stay close to each other."""

    address = f"{NETWORK}.1"

    def __init__(self, rtt_ms=0):
        need_commands("util-linux", "unshare", "nsenter", "setpriv")
        need_commands("iproute2", "ip")
        need_commands("openssh-server", "sshd", "ssh", "ssh-keygen")
        need(can_make_namespaces(), "root, or a kernel that lets ordinary users make namespaces")
        if rtt_ms:
            need_root("the tap devices that delay packets")
        self.rtt_ms = rtt_ms
        self.folder = Path(tempfile.mkdtemp(prefix="lab-", dir="/tmp"))
        sweep = ["sh", "-c", 'read -r _; chmod -R u+rwX "$0" 2>&-; rm -rf "$0"', self.folder]
        self._sweeper = subprocess.Popen(sweep, stdin=subprocess.PIPE, start_new_session=True)
        self.board = self.folder / "board"
        self.board.mkdir()
        self.board.chmod(0o777)
        self.names = self.folder / "names"
        self.key = self.folder / "key"
        self.public_key = make_key(self.key)
        self.hosts, self.laptops, self.clients = {}, [], []
        self.unnamed = []  # Machines that are reached by address, and that `reset` leaves to their owner.
        self.on_client = []
        self._aliases, self._uids = [], {}
        self.agent_cache = None
        self.keeps_channels = True  # Whether new clients leave spare agents on hosts, as users' do.
        self._serial = itertools.count(1)
        self._numbers = {numbers: itertools.cycle(numbers) for numbers in (HOST_NUMBERS, LAPTOP_NUMBERS)}
        self.publish()
        self.switch = Machine(self, "switch", self.address, self._disk("switch"))
        self.switch.power_on()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        for machine in [*self.machines, self.switch]:
            machine.halt()
        self._sweeper.communicate()

    @property
    def machines(self):
        return [*self.hosts.values(), *self.laptops, *self.unnamed]

    def add_host(self, name, *, shared_home=False, **options):
        """See Host for the options. Hosts with `shared_home` share /home and /mnt; a word names another group."""
        assert name not in self.hosts, f"{name} exists"
        shared = {top: self.folder / f"shared-{shared_home}" / top for top in ("home", "mnt") if shared_home}
        disk = self._disk(name, "home", "mnt", "tmp", **shared)
        host = self.hosts[name] = Host(self, name, self._free_address(HOST_NUMBERS), disk, **options)
        self.publish()
        host.power_on()
        return host

    def add_unnamed(self, kind, name, **shared):
        """A Machine of the class `kind`, still off. `shared` maps top-level folders to those that replace them."""
        self.unnamed.append(kind(self, name, self._free_address(HOST_NUMBERS), self._disk(name, **shared)))
        return self.unnamed[-1]

    def client(self, user="alice", machine=None):
        """A new client that logs in as `user`: on a new laptop, on another client's, or as `user` on a Host."""
        name = f"laptop-{next(self._serial)}"
        folder = self.folder / name
        if machine is None:
            machine = Machine(self, name, self._free_address(LAPTOP_NUMBERS), self._disk(name, "home"))
            machine.write_accounts(root_home=folder / "home")
            self.laptops.append(machine)
            machine.power_on()
        self.clients.append(Client(machine, user, folder))
        self.publish()
        for step in self.on_client:
            step(self.clients[-1])
        return self.clients[-1]

    def serve(self, *argv, **options):
        return self.switch.serve(*argv, **options)

    def add_name(self, name):
        self._aliases.append(name)
        self.publish()

    def open_gate(self, name="go"):
        (self.board / name).touch()

    def uid(self, user):
        return self._uids.setdefault(user, 1000 + len(self._uids)) if IS_ROOT else 1000

    def strays(self, patience=15):
        """Disconnect every client, and return the processes that do not go away, by machine."""
        for client in self.clients:
            client.close()
        for host in self.hosts.values():
            host.drop_connections()
        with contextlib.suppress(AssertionError):
            # Twice, since one look misses a process that starts a child and exits meanwhile.
            wait_until(lambda: not any(machine.strays() for machine in self.machines * 2), timeout=patience)
        return {machine.name: found for machine in self.machines if (found := machine.strays())}

    def reset(self, keep=()):
        """Remove all clients, all machines but `keep`, and what was left on the board."""
        self.clients, self.on_client = [], []
        for machine in self.machines:
            if machine not in [*keep, *self.unnamed]:
                machine.halt()
                self.forget(machine)
        kept = {source.parent for machine in keep for source in machine.disk.own.values()}
        for path in [*self.folder.glob("laptop-*"), *self.folder.glob("shared-*"), *self.board.iterdir()]:
            if path not in kept:
                remove(path)

    def forget(self, machine):
        if machine in self.unnamed:
            self.unnamed.remove(machine)
        else:
            self.hosts.pop(machine.name, None)
        self.laptops = [laptop for laptop in self.laptops if laptop is not machine]
        remove(machine.disk.folder)
        self.publish()

    def as_root(self):
        """The words that give an ordinary user the right to make this lab's machines."""
        if IS_ROOT:
            return []
        if not self.switch.is_on:
            return [tool("unshare"), "--map-root-user"]
        return [tool("nsenter"), f"--target={self.switch.pid}", "--user", "--preserve-credentials"]

    def plug_in(self, machine):
        if machine is self.switch:
            device = "far"
            self._make_bridges()
        else:
            device, port = "eth0", f"port{machine.pid}"
            self._ip(
                self.switch,
                f"link add {port} mtu {MTU} type veth peer name eth0 mtu {MTU} netns {machine.pid}",
                f"link set {port} master {self._bridge(machine)} up",
            )
        # With fixed neighbours, a machine that is off or cut off is silent, as one behind a router is.
        # "replace", because answering an early packet makes an entry first.
        others = [f"{NETWORK}.{number}" for number in range(1, 255)]
        self._ip(
            machine,
            "link set lo up",
            f"link set {device} address {hardware_address(machine.address)} up",
            f"address add {machine.address}/24 dev {device}",
            *(f"neighbour replace {other} lladdr {hardware_address(other)} dev {device}" for other in others),
            *([f"route add blackhole {NETWORK}.{LAPTOP_NUMBERS[0]}/25"] if getattr(machine, "behind", None) else []),
        )

    def connect(self, machine, connected):
        place = f"master {self._bridge(machine)}" if connected else "nomaster"
        self._ip(self.switch, f"link set port{machine.pid} {place}")

    def _bridge(self, machine):
        return "near" if self.rtt_ms and machine in self.laptops else "far"

    def _make_bridges(self):
        self._ip(self.switch, *(f"link add {side} up mtu {MTU} type bridge" for side in ("near", "far")))
        if self.rtt_ms:
            self.serve(PYTHON, "-IS", Path(__file__).with_name("relay.py"), self.rtt_ms / 2000).wait_for("ready")
            taps = [f"link set tap-{side} mtu {MTU} txqueuelen 10000 master {side} up" for side in ("near", "far")]
            self._ip(self.switch, *taps)

    def _ip(self, machine, *commands):
        entry = [tool("nsenter"), f"--target={machine.pid}", "--net"]
        entry += [] if IS_ROOT else ["--user", "--preserve-credentials"]
        subprocess.run([*entry, tool("ip"), "-batch", "-"], input="\n".join(commands) + "\n", text=True, check=True)

    def _disk(self, name, *own, **shared):
        folder = self.folder / f"disk-{next(self._serial)}-{name}"
        # Covering /root keeps the developer's own files out of reach.
        return Disk(folder, {top: folder / top for top in ("root", *own)} | shared)

    def _free_address(self, numbers):
        taken = {machine.address for machine in self.machines}
        addresses = (f"{NETWORK}.{number}" for number in self._numbers[numbers])
        return next(address for address in addresses if address not in taken)

    def publish(self):
        lines = ["127.0.0.1 localhost", " ".join([self.address, "switch", *self._aliases])]
        lines += [f"{machine.address} {machine.name}" for machine in self.machines if machine not in self.unnamed]
        self.names.touch()
        with self.names.open("r+") as names:  # It is mounted, so it cannot be replaced, and it must never be empty.
            names.write("".join(f"{line}\n" for line in lines))
            names.truncate()
        for client in self.clients:
            client.learn([host for host in self.hosts.values() if host.listed])


def remove(path):
    if not path.is_dir() or path.is_symlink():
        return path.unlink()
    if not IS_ROOT:
        subprocess.run(["chmod", "-R", "u+rwX", path], capture_output=True)
    return shutil.rmtree(path, ignore_errors=True)

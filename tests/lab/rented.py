"""A real container with a real sshd, set up as RunPod sets up a pod. crun runs it on a machine of the lab."""

import json
import os
import shutil
import uuid

import pytest

from .host import QUICK_KEY_EXCHANGE, SSHD_CONFIG, Host, make_key
from .machine import BOARD
from .needs import SYSTEM_PATH, need, need_commands, need_root
from .network import HOST_NUMBERS
from .process import wait_until
from .sites import Site

API_KEY = "rpa_key-of-the-provider"
ODD_VALUE = """it's "$HOME" `id` \\ é"""
IMAGE_VARIABLES = {
    "PATH": f"/opt/conda/bin:/usr/local/nvidia/bin:{SYSTEM_PATH}",
    "LD_LIBRARY_PATH": "/usr/local/nvidia/lib64",
    "ODD": ODD_VALUE,
    "RUNPOD_API_KEY": API_KEY,
    "CONTAINER_API_KEY": API_KEY,
    "JUPYTER_PASSWORD": API_KEY,
}
SSHD = "/usr/sbin/sshd -D -4 -f /etc/ssh/sshd_config -E /run/lab/sshd.log"
FIRST_PROCESSES = {"script": ["bash", "-c", SSHD + " & wait"], "sshd": SSHD.split()}
BASHRC = '[ -z "$PS1" ] && return\nexport FOR_PEOPLE_ONLY=1\n'
CAPABILITIES = [f"CAP_{name}" for name in "CHOWN DAC_OVERRIDE FOWNER KILL SETGID SETUID SYS_CHROOT".split()]  # noqa: SIM905


class Rental(Host):
    """`path`, `run` and `processes` are those of the machine underneath, where the volume is VOLUME.

    `volume` is "local", "network" (which ignores chmod, and shows everything as open to all) or None. The image's
    Python is /opt/conda/bin/python3, and `python=None` leaves no other.
    """

    VOLUME = "/mnt/volume"

    def __init__(self, lab, name, address, disk, *, volume="local", first="script", python=None, **options):
        self._fixed_name = options.pop("hostname", None)
        super().__init__(lab, name, address, disk, python=python, users=(), listed=False, hide=["podman"], **options)
        self.volume, self.first = volume, first
        self.variables = {**IMAGE_VARIABLES, "RUNPOD_POD_ID": uuid.uuid4().hex[:14]}
        self.image_files, self.hostname, self._mount = {}, None, None
        self.port = 40000
        self.authorize("root", [lab.public_key])
        self.write("/etc/shadow", "root:*:::::::\n")
        self.path(self.VOLUME).mkdir(exist_ok=True)
        self.on_boot = []
        nvidia = self.path("/usr/local/nvidia/bin")
        nvidia.mkdir(parents=True)
        if len(self.gpus):
            self.path("/usr/local/bin/nvidia-smi").rename(nvidia / "nvidia-smi")

    def start(self, new_port=True):
        """With a new disk, name and host key. The clients' ssh config is left as it was."""
        self.port += new_port
        self.hostname, self.host_key = self._fixed_name or uuid.uuid4().hex[:12], make_key(self.state / "host_key")
        if self.volume == "network" and not self._mount:
            options = ["--chmod-ignore", "--perms=a+rwx"]
            self._mount = self.serve("bindfs", "-f", *options, self.VOLUME, self.VOLUME)
            wait_until(lambda: self.VOLUME in self.sh("cat /proc/mounts").stdout, lambda: self._mount.output)
        self._unpack_image()
        self.write("/mnt/container/config.json", json.dumps(self._bundle()))
        before = self._count("Server listening")
        self._sshd = self.serve("crun", "--cgroup-manager=disabled", "run", "--bundle=/mnt/container", self.hostname)
        wait_until(lambda: self._count("Server listening") > before or not self._sshd.running, "the container's sshd")
        assert self._sshd.running, self._sshd.output + self._log.read_text()

    def stop(self):
        self.run("crun", "--cgroup-manager=disabled", "kill", self.hostname, "KILL").check()
        self._sshd.wait()
        shutil.rmtree(self.path("/mnt/container"))

    def reboot(self):
        """A stop and a start, after which every client's user has mended their ssh config."""
        self.stop()
        self.start()
        for client in self.lab.clients:
            self.introduce(client)

    def introduce(self, client, alias=None, trust=True):
        """What a user writes for it. The key goes in a file of its own, since the lab rewrites the usual one."""
        known = client.home / ".ssh/rentals"
        entry = f"Host {alias or self.name}\n  HostName {self.address}\n  Port {self.port}\n  User root\n"
        client.write(f"~/.ssh/{self.name}.rental", f"{entry}  UserKnownHostsFile {known}\n")
        client.write("~/.ssh/extra", f"Include {client.home}/.ssh/*.rental\n")
        with known.open("a") as file:
            file.write(f"[{self.address}]:{self.port} {self.host_key}\n" if trust else "")

    def inside(self, path):
        """A path on the container's own disk."""
        return self.path("/mnt/container/rootfs" + path)

    def strays(self):
        return [each for each in super().strays() if SSHD not in each.command]

    def _unpack_image(self):
        for folder in ("root", "tmp", "run/sshd", "var/tmp", "opt/conda/bin", "etc/ssh"):
            self.inside("/" + folder).mkdir(parents=True)
        for name in ("bin", "sbin", "lib", "lib64"):
            self.inside("/" + name).symlink_to(f"usr/{name}")
        for name in ("passwd", "group", "shadow", "nsswitch.conf", "profile", "ld.so.cache"):
            shutil.copy(self.path(f"/etc/{name}"), self.inside("/etc"))
        shutil.copy("/usr/bin/python3", self.inside("/opt/conda/bin/python3"))
        sshd_config = f"{SSHD_CONFIG}Port {self.port}\n{QUICK_KEY_EXCHANGE}\n"
        files = {"/.dockerenv": "", "/root/.bashrc": self.bashrc + "\n" + BASHRC, "/etc/ssh/sshd_config": sshd_config}
        files["/etc/hosts"] = f"127.0.0.1 localhost\n{self.address} {self.hostname}\n"
        for path, text in (files | self.image_files).items():
            self.write("/mnt/container/rootfs" + path, text, mode=0o755)

    def _bundle(self):
        shown = {path: (path, "ro") for path in ("/usr", "/etc/alternatives")}
        shown |= {
            "/run/lab": ("/run/lab", "rw"),
            BOARD: (BOARD, "rw"),
        }
        shown |= {"/workspace": (self.VOLUME, "rw")} if self.volume else {}
        mounts = [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
            {"destination": "/dev/shm", "type": "tmpfs", "source": "shm"},
            {"destination": "/dev/pts", "type": "devpts", "source": "devpts", "options": ["ptmxmode=0666", "gid=5"]},
            *({"destination": to, "source": at, "options": ["bind", mode]} for to, (at, mode) in shown.items()),
        ]
        process = {
            "args": FIRST_PROCESSES[self.first],
            "env": [f"{name}={value}" for name, value in self.variables.items()],
            "cwd": "/",
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), CAPABILITIES),
        }
        namespaces = [{"type": kind} for kind in ("pid", "mount", "uts", "ipc")]
        layout = {"root": {"path": "rootfs"}, "mounts": mounts, "linux": {"namespaces": namespaces}}
        return {"ociVersion": "1.0.0", "hostname": self.hostname, "process": process, **layout}


def rent(lab, name="pod", *, gpus=4, used=True, shared_volume=False, variables=None, image_files=None, **options):
    """A running Rental that the lab's clients know. See there for the options. A variable of None is removed."""
    need_root("a container with its own users")
    need_commands("crun", "crun")
    if options.get("volume") == "network":
        need_commands("bindfs", "bindfs")
        need(os.path.exists("/dev/fuse"), "FUSE")
    disk = lab._disk(name, "home", "mnt", "tmp")
    pod = lab.hosts[name] = Rental(lab, name, lab._free_address(HOST_NUMBERS), disk, gpus=gpus, **options)
    pod.variables = {key: value for key, value in (pod.variables | (variables or {})).items() if value is not None}
    pod.image_files = image_files or {}
    if shared_volume:
        pod.extra_mounts.append(("bind", str(shared_volume.path(pod.VOLUME)), pod.VOLUME))
    elif used and pod.volume:
        lab.agent_cache.link_into(pod.path(pod.VOLUME))
        for folder, _, _ in os.walk(pod.path(pod.VOLUME)):
            os.chown(folder, 0, 0)
    lab.publish()
    pod.power_on()
    pod.start()
    for client in lab.clients:
        pod.introduce(client)
    return pod


@pytest.fixture
def rented_site(lab, client):
    return Site("rented", client, rent(lab).name)

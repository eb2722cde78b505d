"""The cluster's machines and their daemons. All of them share their settings in CONFIG, and the claims in /mnt."""

import contextlib
import json
import re
import resource
import subprocess
from pathlib import Path

from lab.disk import interpreter_folders
from lab.machine import BOARD, NAMESPACES, Machine
from lab.needs import REPO, SYSTEM_PATH
from lab.network import MTU

from .cgroups import hierarchies

INSTALLED = REPO / ".cache/kubernetes"
PROGRAMS = INSTALLED / "bin"
CONFIG = "/run/kubernetes"
CERTIFICATE, KEY = f"{CONFIG}/certificate.pem", f"{CONFIG}/key.pem"
CPUS, MEMORY_GIB, GPUS, GPU_PRODUCT = 16, 64, 4, "NVIDIA-A100-SXM4-80GB"
# A silent node is marked unreachable after the first, and its pods are evicted after the second.
GRACE_SECONDS, TOLERATION_SECONDS = 24, 5


def flags(**values):
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]


class Member(Machine):
    """Its daemons are left out of `processes()`, and so of `kill` and `strays`."""

    def __init__(self, *args):
        super().__init__(*args)
        self.env = {"PATH": f"{PROGRAMS}:{SYSTEM_PATH}", "GOGC": "200"}
        self.daemons = {}
        self.write_accounts()

    def start(self, program, *words):
        self.daemons[program] = self.serve(program, *words)

    def halt(self):
        self.daemons = {}
        super().halt()

    def add_routes(self, routes):
        lines = [f"route replace {network} via {machine.address}\n" for network, machine in routes.items()]
        self.run("ip", "-batch", "-", input="".join(lines)).check()

    def processes(self):
        return []


class Control(Member):
    def start_etcd(self):
        self.start("etcd", "--unsafe-no-fsync", *flags(data_dir="/var/lib/etcd", log_level="warn"))

    def start_api(self):
        settings = flags(
            advertise_address=self.address,
            etcd_servers="http://127.0.0.1:2379",
            tls_cert_file=CERTIFICATE,
            tls_private_key_file=KEY,
            token_auth_file=f"{CONFIG}/tokens.csv",
            authorization_mode="Node,RBAC",
            service_cluster_ip_range="10.96.0.0/16",
            service_account_issuer="https://kubernetes.default.svc",
            service_account_key_file=CERTIFICATE,
            service_account_signing_key_file=KEY,
            kubelet_client_certificate=CERTIFICATE,
            kubelet_client_key=KEY,
            kubelet_preferred_address_types="InternalIP",
            default_unreachable_toleration_seconds=TOLERATION_SECONDS,
            enable_priority_and_fairness="false",
        )
        self.start("kube-apiserver", *settings)

    def start_controllers(self):
        """They need the API server."""
        common = flags(kubeconfig=f"{CONFIG}/admin.json", leader_elect="false", secure_port=0)
        settings = flags(
            root_ca_file=CERTIFICATE,
            service_account_private_key_file=KEY,
            node_monitor_grace_period=f"{GRACE_SECONDS}s",
            node_monitor_period="2s",
            node_eviction_rate=10,
            pvclaimbinder_sync_period="3s",
            kube_api_qps=200,
            kube_api_burst=400,
        )
        self.start("kube-controller-manager", *common, *settings)
        self.start("kube-scheduler", *common)
        # Other names are the lab's own.
        zones = f"cluster.local {{\nkubernetes {{\nkubeconfig {CONFIG}/admin.json\nttl 1\n}}\n}}\n"
        self.write("/run/Corefile", zones + ". {\nhosts {\nreload 1s\n}\n}\n")
        self.start("coredns", "-conf", "/run/Corefile")

    def stop_api(self):
        """The controllers go too: after a long silence they would take the nodes for dead."""
        for program in [name for name in self.daemons if name != "etcd"]:
            self.daemons.pop(program).kill()


class Node(Member):
    """`processes()` are those of its pods."""

    namespaces = (*NAMESPACES, "--cgroup")
    lost_touch = False  # If so, its kubelet may wait up to a minute before it asks for pods again.

    def join(self, cluster, cgroup, pod_network):
        self.cluster, self.pod_network = cluster, pod_network
        self._cgroup, self.prefix = cgroup, cgroup.prefix
        # Containers' overlays cannot lie on the machine's own.
        for name in ("containerd", "kubelet"):
            (self.disk.folder / name).mkdir()
            self.extra_mounts.append(("bind", str(self.disk.folder / name), f"/var/lib/{name}"))
        addresses = {"type": "host-local", "subnet": pod_network, "dataDir": "/run/pod-addresses"}
        bridge = {"type": "bridge", "isDefaultGateway": True, "mtu": MTU, "ipam": addresses}
        self.write(
            "/etc/pod-network/lab.conflist", json.dumps({"cniVersion": "1.0.0", "name": "lab", "plugins": [bridge]})
        )
        self.write("/etc/containerd/config.toml", CONTAINERD)
        self.write("/etc/containerd/spec.json", json.dumps(container_spec()))
        self.write("/etc/kubelet.json", json.dumps(kubelet_settings(cluster.control.address)))

    def partition(self):
        self.lost_touch = True
        super().partition()

    def start_runtime(self):
        self._cgroup.clear()
        self.run("bash", Path(__file__).with_name("node.sh"), CPUS, MEMORY_GIB, *hierarchies()).check()
        self.start("containerd")
        # A kubelet gives up at once on a runtime that is not ready.
        self.daemons["containerd"].wait_for("successfully booted").wait_for("Start streaming server")

    def load_images(self):
        script = 'for image; do ctr --namespace=k8s.io images import "$image" || exit; done'
        return self.spawn("sh", "-c", script, "sh", *INSTALLED.glob("images/*.tar"))

    def start_kubelet(self):
        settings = flags(
            config="/etc/kubelet.json",
            kubeconfig=f"{CONFIG}/{self.name}.json",
            node_ip=self.address,
            node_labels=f"nvidia.com/gpu.product={GPU_PRODUCT}",
            housekeeping_interval="60s",
        )
        self.start("kubelet", *settings)
        self.lost_touch = False

    def pod_of(self, process):
        """The uid of the pod that a process is in, or None."""
        with contextlib.suppress(OSError):
            found = re.search(r"/pod([0-9a-f-]{36})/", self.path(f"/proc/{process.pid}/cgroup").read_text())
            return found and found[1]
        return None

    def processes(self):
        return [each for each in Machine.processes(self) if each.name != "pause" and self.pod_of(each)]

    def strays(self):
        """The product leaves its access pod for a few minutes, on purpose."""
        found = self.processes()
        allowed = [pod["metadata"]["uid"] for pod in self.cluster.pods("offsite/role=access")] if found else []
        return [each for each in found if self.pod_of(each) not in (None, *allowed)]  # None once it has ended


CONTAINERD = f"""\
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
disable_apparmor = true
# The tests may lack the right to lower a score.
restrict_oom_score_adj = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{PROGRAMS}"
conf_dir = "/etc/pod-network"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "/etc/containerd/spec.json"
"""


def container_spec():
    """What every container starts from. The lab's folders come this way, since `restricted` forbids hostPath."""
    spec = json.loads(subprocess.run([PROGRAMS / "ctr", "oci", "spec"], capture_output=True, check=True).stdout)
    del spec["process"]["rlimits"]
    folders = {str(folder): "ro" for folder in interpreter_folders() if folder != Path("/usr")} | {BOARD: "rw"}
    for folder, mode in folders.items():
        spec["mounts"].append({"type": "bind", "source": folder, "destination": folder, "options": ["rbind", mode]})
    return spec


def kubelet_settings(name_server):
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "tlsCertFile": CERTIFICATE,
        "tlsPrivateKeyFile": KEY,
        "authentication": {"x509": {"clientCAFile": CERTIFICATE}},
        "clusterDNS": [name_server],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "nodeLeaseDurationSeconds": 16,  # It is renewed four times as often.
        "nodeStatusUpdateFrequency": "2s",
        "nodeStatusReportFrequency": "5m",
        # It must leave the real machine as it is.
        "protectKernelDefaults": True,
        "makeIPTablesUtilChains": False,
        "failSwapOn": False,
        "oomScoreAdj": int(Path("/proc/self/oom_score_adj").read_text()),
        "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        # However full the real disk is, no pod and no image goes.
        "evictionHard": {"memory.available": "0%"},
        "imageGCHighThresholdPercent": 100,
    }

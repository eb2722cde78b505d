"""Starting, breaking and ending the cluster."""

import base64
import json
import secrets
import subprocess

from lab.needs import need, need_commands, need_root, tool
from lab.network import remove
from lab.process import wait_until

from .cgroups import Cgroup, hierarchies
from .machines import CONFIG, GPUS, INSTALLED, Control, Node

USER = "researcher"


class Cluster:
    def __init__(self, lab):
        need_root("the nodes of a Kubernetes cluster")
        need("memory" in hierarchies(), "version 1 of cgroups, for the nodes of a Kubernetes cluster")
        need(
            (INSTALLED / "installed-by").exists(), "Kubernetes: scripts/setup fetches it where micromamba is installed"
        )
        need_commands("openssl", "openssl")
        self.lab, self.folder = lab, lab.folder / "kubernetes"
        self.config, self.volumes = self.folder / "config", self.folder / "mnt"
        self.config.mkdir(parents=True)
        self.control = lab.add_unnamed(Control, "control", mnt=self.volumes)
        self.nodes = [lab.add_unnamed(Node, f"node{number}", mnt=self.volumes) for number in (1, 2)]
        self.machines = [self.control, *self.nodes]
        self._cgroups, self._routes = [], {}
        try:
            self._start()
        except BaseException:
            self.destroy()
            raise

    def admin(self, *words, input=None):
        return self.control.run("kubectl", f"--kubeconfig={CONFIG}/admin.json", *words, input=input)

    def get(self, *words):
        return self.admin("get", "--output=json", *words).check().json()

    def node(self, node):
        """A node, given itself, its name or a pod that is on it."""
        name = node["spec"]["nodeName"] if isinstance(node, dict) else str(node)
        return {each.name: each for each in self.nodes}[name]

    def cut(self, node):
        """Its pods run on, and keep their claims and the board."""
        self.node(node).partition()

    def heal(self, node):
        self.node(node).heal()

    def power_off(self, node):
        self.node(node).power_off()

    def power_on(self, node):
        node = self.node(node)
        self._boot(node)
        node.start_kubelet()
        self._add_gpus(node)

    def stop_api(self):
        """Connections are refused, and open ones break. Pods run on, but cannot look up names."""
        self.control.stop_api()
        for node in self.nodes:
            node.lost_touch = True

    def start_api(self):
        """After a long stop, the nodes take up to a minute more to hear of new pods."""
        self.control.start_api()
        self.wait_for(lambda: self.admin("get", "--raw=/readyz").status == 0, "the API server")
        self.control.start_controllers()

    def reconnect(self):
        if "kube-apiserver" not in self.control.daemons:
            self.start_api()
        for node in self.nodes:
            if node.is_on:
                node.heal()

    def repair_nodes(self):
        for node in self.nodes:
            if node.lost_touch:
                node.power_off()
                self.power_on(node)

        def usable(node):
            conditions = {each["type"]: each["status"] for each in node["status"]["conditions"]}
            return conditions["Ready"] == "True" and not node["spec"].get("taints")

        self.wait_for(lambda: all(map(usable, self.get("nodes")["items"])), "nodes that take pods")

    def wait_for(self, condition, what):
        """As wait_until, but it fails at once when a daemon ends, and quotes the logs."""

        def daemons():
            return {f"{name} on {each}": daemon for each in self.machines for name, daemon in each.daemons.items()}

        def logs(chosen, size):
            return "".join(f"\n--- {name}\n{daemon.output[-size:]}" for name, daemon in chosen.items())

        def settled():
            ended = {name: daemon for name, daemon in daemons().items() if not daemon.running}
            assert not ended, f"a daemon ended during the wait for {what}{logs(ended, 4000)}"
            return condition()

        return wait_until(settled, lambda: what + logs(daemons(), 1500), timeout=180)

    def kubeconfig(self, user, namespace="default", token=None):
        authority = base64.b64encode((self.config / "certificate.pem").read_bytes()).decode()
        server = {"server": f"https://{self.control.address}:6443", "certificate-authority-data": authority}
        settings = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": server}],
            "users": [{"name": user, "user": {"token": token or self._tokens[user]}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": user, "namespace": namespace}}],
            "current-context": "lab",
        }
        return json.dumps(settings, indent=2)

    def destroy(self):
        for machine in self.machines:
            machine.halt()
        if self.lab.switch.is_on:
            for machine in self.machines:
                machine.destroy()
            for network in self._routes:
                self.lab.switch.run("ip", "route", "delete", network)
            remove(self.folder)
        for cgroup in self._cgroups:
            cgroup.remove()

    def _start(self):
        self._write_credentials()
        for number, node in enumerate(self.nodes, 1):
            self._cgroups.append(Cgroup(f"{self.lab.folder.name}-{node.name}"))
            node.join(self, self._cgroups[-1], f"10.79.{number}.0/24")
            self._routes[node.pod_network] = node
            self.lab.switch.run("ip", "route", "replace", node.pod_network, "via", node.address).check()
        for machine in self.machines:
            machine.extra_mounts.append(("bind", str(self.config), CONFIG))
        self.control.power_on()
        self.control.add_routes(self._routes)
        self.control.start_etcd()
        for node in self.nodes:
            self._boot(node)
        loaders = [node.load_images() for node in self.nodes]
        self.start_api()
        self.wait_for(lambda: not any(loader.running for loader in loaders), "the images")
        for node, loader in zip(self.nodes, loaders, strict=True):
            loader.wait().check()
            node.start_kubelet()
        for node in self.nodes:
            self._add_gpus(node)
        self.wait_for(lambda: self.get("clusterrole", "edit").get("rules"), "the rules of the role `edit`")

    def _boot(self, node):
        node.power_on()
        node.add_routes({network: other for network, other in self._routes.items() if other is not node})
        node.start_runtime()

    def _add_gpus(self, node):
        """They are only a count, which a kubelet clears as it starts."""
        self.wait_for(lambda: "Successfully registered node" in node.daemons["kubelet"].output, f"{node} to join")
        patch = {"status": {field: {"nvidia.com/gpu": str(GPUS)} for field in ("capacity", "allocatable")}}
        self.admin("patch", "node", node.name, "--subresource=status", "--patch", json.dumps(patch)).check()

    def _write_credentials(self):
        """One key does for every daemon. People and kubelets log in with tokens."""
        words = ["req", "-x509", "-noenc", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
        words += ["-subj", "/CN=lab/O=system:masters", "-addext", f"subjectAltName=IP:{self.control.address}"]
        words += ["-keyout", "key.pem", "-out", "certificate.pem"]
        subprocess.run([tool("openssl"), *words], cwd=self.config, capture_output=True, check=True)
        groups = {"admin": "system:masters", USER: "people"}
        groups |= {f"system:node:{node.name}": "system:nodes" for node in self.nodes}
        self._tokens = {user: secrets.token_hex() for user in groups}
        rows = [f"{self._tokens[user]},{user},{user},{group}\n" for user, group in groups.items()]
        (self.config / "tokens.csv").write_text("".join(rows))
        for user in groups:
            (self.config / f"{user.rpartition(':')[2]}.json").write_text(self.kubeconfig(user))

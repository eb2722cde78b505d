"""A real Kubernetes cluster of two nodes, and one test's namespace in it.

The fixture `kube` is a Kubernetes. Every client has `kubectl`, and logs in as a user with the role `edit` in
`kube.namespace`, which is new for each test and `restricted`. Containers see BOARD, PYTHON and VENV.
Pods reach one another, lab.address and its names. Only headless Services work, as there is no kube-proxy.
    nodes: "node1" and "node2", each with 16 CPUs, 64 GiB and 4 GPUs, all of which are only numbers
    PYTHON_IMAGE, BARE_IMAGE (busybox): both run as root unless told otherwise
    kubectl(*words, input=None) as the user, admin(*words, input=None) -> Result
    get(*words) -> JSON, pods(selector=""), jobs(selector="") -> lists, create(*objects)
    claims: a Path for "shared" (ReadWriteMany) and "single" (ReadWriteOnce, on node1)
    add_claim(name, mode=0o777, read_only=False, node=None) -> Path, files_holding(text)
    quota({"requests.nvidia.com/gpu": 0}), quota(None), evict(pod)
    cut(node), heal(node), power_off(node), power_on(node), node(node) -> Machine; a pod stands for its node
    stop_api(), start_api(), expire_token(), renew_token()
    processes(), kill(text, signal): in all pods
    calls(*words), forget_calls(), intercept(script): the clients' kubectl
"""

import contextlib
import itertools
import json
from signal import SIGKILL

from lab.network import remove
from lab.process import wait_until

from .cluster import USER, Cluster
from .machines import CONFIG, PROGRAMS

PYTHON_IMAGE, BARE_IMAGE = "localhost/python:3", "localhost/busybox:1"
CALLS = "/run/lab/kubectl.calls"
PASS_ON = 'exec "$real" "$@"'


def manifest(kind, name, version="v1", **fields):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}


class Kubernetes(Cluster):
    def __init__(self, lab):
        self.namespace = "default"
        self._serial = itertools.count(1)
        super().__init__(lab)

    def kubectl(self, *words, input=None):
        """The tests' own questions are not counted as calls."""
        login = [f"--kubeconfig={CONFIG}/{USER}.json", f"--namespace={self.namespace}"]
        return self.control.run("kubectl", *login, *words, input=input)

    def admin(self, *words, input=None):
        return super().admin(f"--namespace={self.namespace}", *words, input=input)

    def create(self, *objects):
        """As the administrator."""
        self.admin("create", "--validate=false", "--filename=-", input="\n".join(map(json.dumps, objects))).check()

    def pods(self, selector=""):
        return self.get("pods", f"--selector={selector}")["items"]

    def jobs(self, selector=""):
        return self.get("jobs", f"--selector={selector}")["items"]

    def evict(self, pod):
        """As draining its node does. `pod` is its name or its JSON."""
        name = pod["metadata"]["name"] if isinstance(pod, dict) else pod
        address = f"/api/v1/namespaces/{self.namespace}/pods/{name}/eviction"
        eviction = json.dumps(manifest("Eviction", name, "policy/v1"))
        self.admin("create", f"--raw={address}", "--filename=-", input=eviction).check()

    def quota(self, limits):
        """Set the namespace's limits, or lift them with None."""
        if not limits:
            self.admin("delete", "resourcequota", "quota", "--ignore-not-found").check()
            return
        hard = {name: str(limit) for name, limit in limits.items()}
        quota = json.dumps(manifest("ResourceQuota", "quota", spec={"hard": hard}))
        self.admin("apply", "--validate=false", "--filename=-", input=quota).check()

        def in_force():
            found = self.get("resourcequota", "quota")
            return found["status"].get("hard") == found["spec"]["hard"]

        self.wait_for(in_force, "the quota")

    def add_claim(self, name, **options):
        """Its folder belongs to root, with `mode`. With `node` it is ReadWriteOnce, and only there."""
        self.create(*self._claim(name, **options))
        self._wait_for_claims()
        return self.claims[name]

    def files_holding(self, text):
        """The files on the claims, and the pods' command lines, in which `text` appears."""
        return sorted({found for node in self.nodes for found in node.files_holding(text)})

    def processes(self):
        return [each for node in self.nodes for each in node.processes()]

    def kill(self, text, number=SIGKILL):
        """Signal the pods' processes whose command line holds `text`. There must be one."""
        matches = {node: [each.pid for each in node.processes() if text in each.command] for node in self.nodes}
        assert any(matches.values()), f"nothing in a pod matches {text!r}: {self.processes()}"
        for node, pids in matches.items():
            node.signal(pids, number)

    def calls(self, *words):
        """The command lines of the clients' kubectl, or only those that have one of `words`."""
        lines = [line for machine in self._laptops() for line in machine.path(CALLS).read_text().splitlines()]
        return [line for line in lines if not words or set(words) & set(line.split())]

    def forget_calls(self):
        for machine in self._laptops():
            machine.path(CALLS).write_text("")

    def intercept(self, script=PASS_ON):
        """Run bash in place of the clients' kubectl, which is then `$real`. With no script, put it back."""
        self._script = script
        for machine in self._laptops():
            self._install_kubectl(machine)

    def expire_token(self):
        """The clients now hold a token that the API server refuses. Open connections stay."""
        self._hand_out("expired")

    def renew_token(self):
        self._hand_out(None)

    def begin_test(self):
        self.namespace, self.claims = f"research-{next(self._serial)}", {}
        self._script, self._token = PASS_ON, None
        namespace = manifest("Namespace", self.namespace)
        levels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        namespace["metadata"]["labels"] = levels
        role = {"roleRef": {"kind": "ClusterRole", "name": "edit"}, "subjects": [{"kind": "User", "name": USER}]}
        binding = manifest("RoleBinding", USER, "rbac.authorization.k8s.io/v1", **role)
        self.create(namespace, binding, *self._claim("shared"), *self._claim("single", node="node1"))
        for client in self.lab.clients:
            self._equip(client)
        self.lab.on_client.append(self._equip)
        self.repair_nodes()
        self._wait_for_claims()
        # No pod starts without these two.
        defaults = ["serviceaccount/default", "configmap/kube-root-ca.crt"]
        self.wait_for(lambda: self.kubectl("get", *defaults).status == 0, "the namespace")

    def strays(self, patience):
        """Disconnect the clients, and return the pods' processes that do not go away."""

        def found():
            return [each for node in self.nodes for each in node.strays()]

        for client in self.lab.clients:
            client.close()
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not found(), timeout=patience)
        return found()

    def end_test(self):
        """Kill what runs. The cluster clears the rest away in its own time."""

        def all_killed():
            running = {node: [each.pid for each in node.processes()] for node in self.nodes}
            for node, pids in running.items():
                node.signal(pids)
            return not any(running.values())

        volumes = [f"persistentvolume/{self.namespace}-{name}" for name in self.claims]
        self.admin("delete", "--wait=false", "--ignore-not-found", f"namespace/{self.namespace}", *volumes).check()
        self.admin("delete", "--wait=false", "pods", "--all", "--force").check()
        self.wait_for(all_killed, "the pods to end")
        remove(self.volumes / self.namespace)

    def _claim(self, name, *, mode=0o777, read_only=False, node=None):
        self.claims[name] = self.volumes / self.namespace / name
        self.claims[name].mkdir(parents=True)
        self.claims[name].chmod(mode)
        path = f"{'/run/mnt-read-only' if read_only else '/mnt'}/{self.namespace}/{name}"
        size, access = {"storage": "100Gi"}, {"accessModes": ["ReadWriteOnce" if node else "ReadWriteMany"]}
        volume = {"capacity": size, "hostPath": {"path": path}, "claimRef": {"namespace": self.namespace, "name": name}}
        if node:
            there = {"key": "kubernetes.io/hostname", "operator": "In", "values": [str(node)]}
            volume["nodeAffinity"] = {"required": {"nodeSelectorTerms": [{"matchExpressions": [there]}]}}
        return [
            manifest("PersistentVolume", f"{self.namespace}-{name}", spec=access | volume),
            manifest("PersistentVolumeClaim", name, spec=access | {"resources": {"requests": size}}),
        ]

    def _wait_for_claims(self):
        def bound():
            claims = self.get("persistentvolumeclaims")["items"]
            return all(each["status"]["phase"] == "Bound" for each in claims if each["metadata"]["name"] in self.claims)

        self.wait_for(bound, "the claims")

    def _laptops(self):
        return list(dict.fromkeys(client.machine for client in self.lab.clients))

    def _equip(self, client):
        client.write("~/.kube/config", self.kubeconfig(USER, self.namespace, self._token), mode=0o600)
        if not client.machine.path(CALLS).exists():
            client.machine.write(CALLS, "", mode=0o666)
        self._install_kubectl(client.machine)

    def _install_kubectl(self, machine):
        count = f"printf '%s\\n' \"kubectl ${{*//$'\\n'/ }}\" >>{CALLS}"
        machine.install("kubectl", f"#!/bin/bash -p\nreal={PROGRAMS}/kubectl\n{count}\n{self._script}\n")

    def _hand_out(self, token):
        self._token = token
        for client in self.lab.clients:
            client.write("~/.kube/draft", self.kubeconfig(USER, self.namespace, token), mode=0o600)
            (client.home / ".kube/draft").rename(client.home / ".kube/config")

"""The Jobs that offsite makes. Neither a run's command nor its variables are in them: those are on the volume."""

import json
import math
import tempfile
from pathlib import Path
from typing import TypedDict

from offsite.config.text import read_text
from offsite.shared.errors import UsageError
from offsite.shared.schema import POD_VARIABLE
from offsite.shared.tree.entries import hash_text

from .agent.questions import Awaited, JobOrder
from .gpus import GPU, PRODUCT
from .kubectl import Kubectl, Object

MOUNT = "/volume"
HOME = f"{MOUNT}/offsite"
CONTAINER = "main"
USER_ID = 1000
ROLE, VOLUME, PROJECT, ACCESS = (f"offsite/{name}" for name in ("role", "volume", "project", "access"))
JOB, INDEX = "batch.kubernetes.io/job-name", "batch.kubernetes.io/job-completion-index"
RUN, AT_ONCE = "offsite/run", "offsite/parallelism"
QUEUE = "kueue.x-k8s.io/queue-name"
KEPT_SECONDS = 7 * 86400  # a finished Job's pods tell why one left no record
SPARE_PODS = 1000  # beyond one for each attempt: a pod that would have to wait exits, and is made again later
ACCESS_RESOURCES = {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"cpu": "2", "memory": "4Gi"}}


class PodSettings(TypedDict):
    image: str
    patch: str  # the path of the `pod` file, or empty
    node_selector: dict[str, str]
    queue: str
    access_resources: dict[str, str]


def label_for(text: str) -> str:
    """A label's value has at most 63 characters, of a few kinds."""
    return hash_text(text, 16)


class Manifests:
    def __init__(self, kubectl: Kubectl, volume: str, settings: PodSettings) -> None:
        self.kubectl, self.volume, self.settings = kubectl, volume, settings
        self._patch = read_text(Path(settings["patch"])) if settings["patch"] else ""
        # Environments are built in the access pod, so it must be like the job's.
        self.access_label = label_for(repr([volume, settings["image"], self._patch, settings["access_resources"]]))

    def access_job(self, words: list[str], on_one_node: bool, queued: bool) -> Object:
        """It asks for no GPU, and so goes where the job must only if the volume leaves no choice."""
        pod = self._pod({ROLE: "access", ACCESS: self.access_label}, words, {}, on_one_node, selects=on_one_node)
        own = self.settings["access_resources"]
        _main(pod)["resources"] = {side: usual | own for side, usual in ACCESS_RESOURCES.items()}
        pod["spec"].pop("resourceClaims", None)
        pod["spec"]["terminationGracePeriodSeconds"] = 1
        job = {"backoffLimit": 0, "ttlSecondsAfterFinished": 30, "template": pod}
        return _job({"generateName": "offsite-access-", "labels": self._queue_label() if queued else {}}, job)

    def run_job(self, order: JobOrder, products: list[str], on_one_node: bool) -> Object:
        """`products` are the values of the nodes' GPU label that will do, if it matters."""
        asked = {GPU: order["gpus"], "cpu": order["cpus"], "memory": order["memory"]}
        limits = {name: str(amount) for name, amount in asked.items() if amount}
        labels = {ROLE: "job", PROJECT: label_for(order["project"])}
        pod = self._pod(labels, order["words"], limits, on_one_node, selects=True)
        spec = pod["spec"]
        spec["terminationGracePeriodSeconds"] = max(
            math.ceil(order["grace"]), spec.get("terminationGracePeriodSeconds", 0)
        )
        if products:
            rules = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
            terms = rules.setdefault(_REQUIRED, {}).setdefault("nodeSelectorTerms", [{}])
            for term in terms:
                term.setdefault("matchExpressions", []).append(_one_of(PRODUCT, products))
        for awaited in order["after"]:
            _add_rule(pod, "podAntiAffinity", _while_running(awaited))
        # The pods of one run's nodes must come back together, and a sweep's trials each in their own time.
        backoff = "backoffLimit" if order["nodes"] > 1 else "backoffLimitPerIndex"
        retries = (order["attempts"] + SPARE_PODS) * (order["pods"] if order["nodes"] > 1 else 1)
        metadata = {
            "name": order["name"],
            # With the label of its pods, so that one selector finds both.
            "labels": {JOB: order["name"]} | self._queue_label(),
            "annotations": {RUN: order["run"], AT_ONCE: str(order["at_once"])},
        }
        job = {
            "completionMode": "Indexed",
            "completions": order["pods"],
            "parallelism": 0 if order["held"] else order["at_once"],
            backoff: retries,
            # Otherwise a pod on a dead node would never be replaced. Leases keep the two apart.
            "podReplacementPolicy": "TerminatingOrFailed",
            "ttlSecondsAfterFinished": KEPT_SECONDS,
            "template": pod,
        }
        return _job(metadata, job)

    def _queue_label(self) -> dict[str, str]:
        return {QUEUE: self.settings["queue"]} if self.settings["queue"] else {}

    def _pod(
        self, labels: dict[str, str], words: list[str], limits: dict[str, str], on_one_node: bool, selects: bool
    ) -> Object:
        variables = {"HOME": HOME, "USER": "offsite"}
        container = {
            "name": CONTAINER,
            "image": self.settings["image"],
            "command": [word.replace("$", "$$") for word in words],  # or the kubelet would expand them
            "env": [
                *({"name": name, "value": value} for name, value in variables.items()),
                {"name": POD_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
            ],
            "resources": {"requests": limits, "limits": limits},
            "volumeMounts": [{"name": "offsite", "mountPath": MOUNT}, {"name": "shm", "mountPath": "/dev/shm"}],
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }
        # No fsGroup, with which the kubelet would change the owner of everybody's files on the volume.
        user = {"runAsNonRoot": True, "runAsUser": USER_ID, "runAsGroup": USER_ID}
        spec = {
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "securityContext": {**user, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [container],
            "volumes": [
                {"name": "offsite", "persistentVolumeClaim": {"claimName": self.volume}},
                {"name": "shm", "emptyDir": {"medium": "Memory"}},  # as large as the pod's memory, and not 64 MiB
            ],
        }
        if selects and self.settings["node_selector"]:
            spec["nodeSelector"] = self.settings["node_selector"]
        pod: Object = {"metadata": {"labels": {**labels, VOLUME: label_for(self.volume)}}, "spec": spec}
        pod = self._patched(pod) if self._patch.strip() else pod
        if GPU not in limits:  # CUDA's images ask for every GPU of the node, and the runtime may well hand them over
            _main(pod).setdefault("env", []).insert(0, {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"})
        if on_one_node:
            together = {"matchLabels": {VOLUME: label_for(self.volume)}}
            _add_rule(pod, "podAffinity", {"labelSelector": together, "topologyKey": "kubernetes.io/hostname"})
        return pod

    def _patched(self, pod: Object) -> Object:
        path = self.settings["patch"]
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "pod")
            copy.write_text(self._patch, "utf-8")
            words = ["patch", "--local", "--filename=-", "--output=json", f"--patch-file={copy}"]
            done = self.kubectl.attempt(*words, send={"apiVersion": "v1", "kind": "Pod", **pod})
        shape = f"Write it as a part of a Pod, with `metadata` and `spec`. The job's container is called {CONTAINER}."
        if done.returncode:
            raise UsageError(f"kubectl cannot apply {path} to a pod.", done.stderr[-600:], shape, "bad_pod")
        patched: Object = json.loads(done.stdout)
        kind = patched.pop("apiVersion", None), patched.pop("kind", None)
        spec = patched.get("spec") or {}
        others = [each["name"] for each in spec.get("containers") or [] if each["name"] != CONTAINER]
        if unknown := [*patched.keys() - pod.keys(), *spec.keys() & {"template"}, *{str(kind[1])} - {"Pod"}]:
            raise UsageError(f"{path} is no patch for a pod.", f"It has `{unknown[0]}`.", shape, "bad_pod")
        if others:
            hint = f"Call the job's container {CONTAINER}. A sidecar belongs in initContainers, or its pod never ends."
            raise UsageError(f"{path} adds the container {others[0]}.", "", hint, "bad_pod")
        after = _decided(patched) if spec.get("containers") else {}
        if changed := [name for name, value in _decided(pod).items() if after.get(name) != value]:
            hint = "Leave it out. A job's own options give its command, image, GPUs, CPUs and memory."
            raise UsageError(f"{path} changes `{changed[0]}`, which offsite sets.", "", hint, "bad_pod")
        return patched


_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def _decided(pod: Object) -> Object:
    """What a patch must leave as it is."""
    container = _main(pod)
    own = {name: container.get(name) for name in ("image", "command", "args")}
    limits = {GPU: None, **(container.get("resources") or {}).get("limits", {})}
    return own | limits | {"restartPolicy": pod["spec"].get("restartPolicy")} | _own_labels(pod)


def _main(pod: Object) -> Object:
    container: Object = pod["spec"]["containers"][0]
    return container


def _own_labels(pod: Object) -> dict[str, str]:
    labels = (pod.get("metadata") or {}).get("labels") or {}
    return {name: value for name, value in labels.items() if name.startswith("offsite/")}


def _job(metadata: Object, spec: Object) -> Object:
    # Clusters that require a label or an annotation often require it of the Job too.
    for key in ("labels", "annotations"):
        metadata[key] = spec["template"]["metadata"].get(key, {}) | metadata.get(key, {})
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def _one_of(label: str, values: list[str]) -> Object:
    return {"key": label, "operator": "In", "values": values}


def _while_running(awaited: Awaited) -> Object:
    """All nodes have the same system, so a pod with this rule gets none of them while an awaited pod runs."""
    matches = [_one_of(JOB, [awaited["job"]])]
    matches += [_one_of(INDEX, list(map(str, awaited["indices"])))] if awaited["indices"] else []
    return {"labelSelector": {"matchExpressions": matches}, "topologyKey": "kubernetes.io/os"}


def _add_rule(pod: Object, kind: str, rule: Object) -> None:
    pod["spec"].setdefault("affinity", {}).setdefault(kind, {}).setdefault(_REQUIRED, []).append(rule)

"""Turns Jobs, pods and events into what the agent needs to know of them, and says why a pod waits."""

import functools
import re
from collections.abc import Sequence

from .agent.questions import ListedJob, ListedPod, Listing, Wait
from .kubectl import Kubectl, Object
from .manifests import CONTAINER, INDEX, JOB, QUEUE, ROLE

PATCH = "the target's `pod` file"
# What Kubernetes says, the code of the wait, its fact and its cure. The first that matches counts.
WAITS = (
    (r"must specify (limits|requests)", "quota", "The namespace's quota needs sizes.", "Give --cpus and --memory."),
    (
        r"exceeded quota",
        "quota",
        "It waits for the namespace's quota.",
        "It starts by itself once the quota allows, unless it asks for more than all of it.",
    ),
    # Not any "forbidden": a kubelet may be refused a new pod's claim for a moment.
    (
        r"^Error creating: .*(forbidden|denied)",
        "pod_refused",
        "The cluster refuses its pod.",
        f"Add what it needs in {PATCH}.",
    ),
    (
        r"(?i)ErrImage|ImagePull|InvalidImageName",
        "image",
        "Its image cannot be pulled.",
        f"Check the name. For a private registry, add imagePullSecrets in {PATCH}.",
    ),
    (
        r"(?i)persistentvolume|volume node affinity|Multi-Attach|FailedMount|FailedAttachVolume",
        "volume",
        "A volume cannot be mounted for it.",
        "See `kubectl describe pvc`. A claim with ReadWriteMany serves every node.",
    ),
    (r"CreateContainer", "pod_refused", "Its container cannot be made.", f"Check the image and {PATCH}."),
    (
        r"Insufficient nvidia\.com/gpu",
        "waiting_for_gpus",
        "It waits for a node with enough free GPUs.",
        "If no node has so many, ask for fewer on more --nodes.",
    ),
    (r"Insufficient", "resources", "It waits for a node with room.", "If none is so large, lower --cpus or --memory."),
    (
        r"match pod affinity",
        "volume",
        "Its volume serves one node at a time, and another pod has it on a node that does not suit.",
        "Leave offsite alone for five minutes, so that its access pod ends, or use a claim with ReadWriteMany.",
    ),
    (r"anti-affinity", "pending", "It waits for other pods to end.", ""),
    (
        r"nodes are available|no nodes available",
        "no_node",
        "No node suits it.",
        f"Check the type of GPU and `node_selector`. A node with a taint needs a toleration in {PATCH}.",
    ),
    (r"Pulling", "pulling", "Its image is being pulled.", ""),
)
_TOLD = ("Pulling", "FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")
_ROUTINE = ("Scheduled", "Pulling", "Pulled", "Created", "Started", "FailedScheduling")
MOST_NAMED = 200  # beyond which it is quicker to list all of offsite's Jobs


def wait_from(said: str) -> Wait:
    said = re.sub(r",? (no new claims to deallocate|preemption: 0/).*", "", said).strip()[:600]
    _, reason, fact, cure = next((each for each in WAITS if re.search(each[0], said)), ("", "pending", "It waits.", ""))
    return {"reason": reason, "message": " ".join(filter(None, [fact, f"Kubernetes says: {said.rstrip('.')}.", cure]))}


class Lister:
    """One look at the namespace. Its events are fetched only if something waits without saying why."""

    def __init__(self, kubectl: Kubectl) -> None:
        self.kubectl = kubectl

    def named(self, names: Sequence[str]) -> Listing:
        selector = f"{JOB} in ({','.join(names)})" if len(names) <= MOST_NAMED else f"{ROLE}=job"
        return {name: job for name, job in self.selected(selector).items() if name in names}

    def selected(self, selector: str) -> Listing:
        found = sorted(self.kubectl.get("jobs,pods", f"--selector={selector}"), key=_made_at)
        pods: dict[str, list[Object]] = {}
        for pod in (each for each in found if each["kind"] == "Pod"):
            pods.setdefault(pod["metadata"]["labels"].get(JOB, ""), []).append(pod)
        jobs = {job["metadata"]["name"]: job for job in found if job["kind"] == "Job"}
        return {name: self._job(job, pods.get(name, [])) for name, job in jobs.items()}

    def history(self, pods: Sequence[str]) -> list[str]:
        """What Kubernetes remembers of how these pods ended. It keeps events for an hour."""
        ends = [self._pod(pod) for pod in self.kubectl.get("pods", "--", *pods)]
        events = [each for each in self._events if each["involvedObject"]["name"] in pods]
        lines = [pod["said"] for pod in ends if pod["cause"]]
        lines += [f"{each['reason']}: {each.get('message', '')}" for each in events if each["reason"] not in _ROUTINE]
        return [f"Kubernetes says: {line[:400]}" for line in dict.fromkeys(lines)][-4:]

    @functools.cached_property
    def _events(self) -> list[Object]:
        events = self.kubectl.get_if_allowed("events") or []
        return sorted(events, key=lambda each: each.get("lastTimestamp") or _made_at(each))

    def _last_event(self, thing: Object, reasons: Sequence[str]) -> Object:
        own = (each for each in reversed(self._events) if each["involvedObject"].get("uid") == thing["metadata"]["uid"])
        return next((each for each in own if each["reason"] in reasons), {})

    def _job(self, job: Object, pods: list[Object]) -> ListedJob:
        spec, status, listed = job["spec"], job["status"], list(map(self._pod, pods))
        end = _condition(job, "Failed") or _condition(job, "Complete")
        spent = [*_indices(status.get("completedIndexes")), *_indices(status.get("failedIndexes"))]
        wanted = min(spec["parallelism"], spec["completions"] - len(spent))
        wait: Wait | None = None
        if spec.get("suspend"):
            queue = job["metadata"]["labels"].get(QUEUE)
            message = f"It waits in the queue {queue}. `kubectl describe workloads` says why." if queue else None
            wait = {"reason": "in_queue", "message": message or "Its Job is suspended. The cluster may need a `queue`."}
        elif not end and sum(not pod["is_leaving"] for pod in listed) < wanted:
            event = self._last_event(job, ["FailedCreate", "SuccessfulCreate"])
            wait = wait_from(event["message"]) if event.get("reason") == "FailedCreate" else None
        finished = f"{end.get('reason', end['type'])}: {end.get('message', '')}" if end else None
        return {"finished": finished, "spent": spent, "wait": wait, "pods": listed}

    def _pod(self, pod: Object) -> ListedPod:
        status, name = pod["status"], pod["metadata"]["name"]
        own: Object = next((each for each in status.get("containerStatuses", []) if each["name"] == CONTAINER), {})
        end = own.get("state", {}).get("terminated") or {}
        end = {} if end.get("reason") == "ContainerStatusUnknown" else end  # which the kubelet has only guessed
        disruption = _condition(pod, "DisruptionTarget") or (status if status.get("reason") else {})
        is_leaving = bool(end or pod["metadata"].get("deletionTimestamp")) or status["phase"] in ("Failed", "Succeeded")
        cause = None
        if end.get("reason") == "OOMKilled" and end["exitCode"] == 137:
            cause = "out_of_memory"
        elif disruption.get("reason") in ("DeletionByTaintManager", "DeletionByPodGC"):
            cause = "node_lost"
        elif disruption or pod["metadata"].get("deletionTimestamp"):
            cause = "preempted"
        said = [f"pod {name}", disruption.get("reason"), disruption.get("message")]
        said += [f"{end.get('reason')}, exit status {end['exitCode']}", end.get("message", "")[-600:]] if end else []
        return {
            "name": name,
            "index": int(pod["metadata"].get("annotations", {}).get(INDEX, 0)),
            "node": pod["spec"].get("nodeName"),
            "is_pending": status["phase"] == "Pending",
            "is_running": "running" in own.get("state", {}) and bool(_condition(pod, "Ready")),
            "is_leaving": is_leaving,
            "exit_code": end.get("exitCode"),
            "cause": cause,
            "said": ": ".join(filter(None, said)).strip(),
            "wait": self._why_pending(pod) if status["phase"] == "Pending" and not is_leaving else None,
        }

    def _why_pending(self, pod: Object) -> Wait | None:
        status = pod["status"]
        if unscheduled := _condition(pod, "PodScheduled", "False"):
            return wait_from(unscheduled.get("message") or unscheduled["reason"])
        for container in [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]:
            waiting = container["state"].get("waiting", {})
            if waiting.get("reason") not in (None, "ContainerCreating", "PodInitializing"):
                return wait_from(f"{waiting['reason']}: {waiting.get('message', '')}")
        event = self._last_event(pod, [*_TOLD, "Pulled"]) if pod["spec"].get("nodeName") else {}
        return wait_from(f"{event['reason']}: {event['message']}") if event.get("reason") in _TOLD else None


def _condition(thing: Object, kind: str, status: str = "True") -> Object:
    conditions = thing["status"].get("conditions") or []
    return next((each for each in conditions if (each["type"], each["status"]) == (kind, status)), {})


def _made_at(thing: Object) -> str:
    return str(thing["metadata"]["creationTimestamp"])


def _indices(text: str | None) -> list[int]:
    """From the form 1,3-5."""
    spans = [[int(end) for end in span.split("-")] for span in filter(None, (text or "").split(","))]
    return [index for span in spans for index in range(span[0], span[-1] + 1)]

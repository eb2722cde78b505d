"""The access pod: a small one with no GPU that mounts the volume, in which the client's agents run.

It stands where a cluster has its login node. It is made when a command needs it, and ends when none has for a while.
"""

import json
import math
import re
import time
from collections.abc import Callable

from offsite.shared.errors import OffsiteError, UnreachableError, UsageError

from .agent.questions import ListedJob
from .kubectl import Kubectl
from .listing import Lister
from .manifests import ACCESS, Manifests

IDLE_SECONDS = 180
# A shell, so that it is there to say that the image has no Python. Each session sends USR1, since it may be short.
_IDLE = f"""
trap 'exit 0' TERM
trap 'idle=0' USR1
idle=0
while [ $idle -lt {IDLE_SECONDS} ]; do
    sleep 2 & wait $! || wait $!
    set -- /proc/[0-9]*
    idle=$(($# > 1 ? 0 : idle + 2))
done
"""
# For the waits that do not pass by themselves: how long each is borne, in units of the target's `timeout`.
_BORNE = {"image": 0, "pod_refused": 0, "in_queue": 1, "volume": 5}
SIZE_HINT = 'Give that pod its size with the target\'s `access_resources`, as in { cpu = "1", memory = "2Gi" }.'
NEEDS = "offsite needs sh, bash and Python 3.6 or later on the image's PATH, for a user who is not root"


def is_for_one_node(kubectl: Kubectl, volume: str) -> bool:
    """Raises if the claim cannot serve at all."""
    claims = {claim["metadata"]["name"]: claim["spec"] for claim in kubectl.get("persistentvolumeclaims")}
    if volume not in claims:
        fact = f"The namespace {kubectl.namespace} has no PersistentVolumeClaim {volume}."
        hint = "Name one as the target's `volume`, or make one with ReadWriteMany."
        raise UsageError(fact, "It has " + (", ".join(sorted(claims)[:20]) or "none"), hint, "bad_volume")
    modes, form = claims[volume]["accessModes"], claims[volume].get("volumeMode", "Filesystem")
    if form != "Filesystem" or not {"ReadWriteMany", "ReadWriteOnce"}.intersection(modes):
        fact = f"The claim {volume} cannot hold runs, which several pods must write as a file system."
        raise UsageError(fact, ", ".join([*modes, form]), "Use a claim with ReadWriteMany.", "bad_volume")
    return "ReadWriteMany" not in modes


def access_pod(manifests: Manifests, patience: float, tell: Callable[[str], None]) -> str:
    """The name of one that runs. `tell` hears why it takes long."""
    try:
        return _await_pod(manifests, patience, tell, queued=False)  # so that it waits behind no job
    except OffsiteError as error:
        if error.code not in ("refused", "in_queue") or not manifests.settings["queue"]:
            raise
    return _await_pod(manifests, patience, tell, queued=True)  # some clusters admit nothing outside a queue


def _await_pod(manifests: Manifests, patience: float, tell: Callable[[str], None], queued: bool) -> str:
    kubectl, began, made, told = manifests.kubectl, time.monotonic(), "", ""
    while True:
        jobs = Lister(kubectl).selected(f"{ACCESS}={manifests.access_label}")
        pods = [pod for job in jobs.values() for pod in job["pods"] if not pod["is_leaving"]]
        if running := next((pod["name"] for pod in pods if pod["is_running"]), None):
            return running
        name = made or next((name for name, job in jobs.items() if _is_coming(job)), "")
        waited, why = time.monotonic() - began, ""
        if name in jobs:
            why = _check(kubectl, name, jobs[name], manifests.settings["image"], waited)
        if name not in jobs or jobs[name]["finished"]:
            job = manifests.access_job(["sh", "-c", _IDLE], is_for_one_node(kubectl, manifests.volume), queued)
            created = kubectl.run("create", "--filename=-", "--output=json", send=job)
            made = json.loads(created.stdout)["metadata"]["name"]
        if waited > patience:
            fact = f"The pod through which offsite reaches {kubectl.host} has not started within {patience:g} s."
            raise UnreachableError(fact, why, "It is left to start, so try again in a while.", "no_answer")
        if why and why != told and waited > 3:
            tell(f"Waiting for the pod through which offsite reaches {kubectl.host}. {(told := why)}")
        time.sleep(min(0.2 + waited / 10, 5))


def _is_coming(job: ListedJob) -> bool:
    """Not if it has ended, or has started on a node that is now silent."""
    return not job["finished"] and all(pod["is_pending"] for pod in job["pods"])


def _check(kubectl: Kubectl, name: str, job: ListedJob, image: str, waited: float) -> str:
    """Why it waits. Raises, and takes the Job away, if it never will start."""
    wait = next(filter(None, [job["wait"], *(pod["wait"] for pod in job["pods"])]), None)
    failed = [pod for pod in job["pods"] if pod["exit_code"] and not pod["cause"]]
    if failed:
        kubectl.delete("job", name)
        raise UsageError(
            f"The image {image} cannot run a shell.",
            failed[0]["said"],
            f"{NEEDS}. Choose another `image`.",
            "no_python",
        )
    if wait and waited >= _BORNE.get(wait["reason"], math.inf) * kubectl.timeout:
        kubectl.delete("job", name)
        fact = f"The pod through which offsite reaches {kubectl.host} cannot start, with the image {image}."
        hint = SIZE_HINT if re.search(r"\b(cpu|memory|storage)\b", wait["message"]) else ""
        raise OffsiteError(fact, wait["message"], hint, wait["reason"])
    return wait["message"] if wait else ""

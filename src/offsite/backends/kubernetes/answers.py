"""What the client does with its kubectl when the agent asks.

Whoever can write to the volume can change the agent. So it may ask for nothing but this, and only about offsite's Jobs.
"""

import json
import re

from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.replies import Survey

from . import gpus
from .access import is_for_one_node
from .agent.questions import JobOrder, Listing
from .kubectl import ANSWERS, Object
from .listing import Lister
from .manifests import AT_ONCE, INDEX, JOB, QUEUE, VOLUME, Manifests, label_for

QUESTIONS = ("survey", "most_gpus", "render", "create", "jobs", "events", "release", "delete")


def own_name(name: str) -> str:
    """Of a Job or a pod. It comes from a record, and goes on a command line."""
    if not re.fullmatch(r"offsite-[a-z0-9-]{1,80}", name):
        raise OffsiteError(f"{name[:80]!r} is not the name of one of offsite's Jobs or pods.", code="protocol")
    return name


class Answers:
    def __init__(self, manifests: Manifests) -> None:
        self._manifests, self._kubectl = manifests, manifests.kubectl
        self._selector = manifests.settings["node_selector"]

    def survey(self) -> Survey:
        return gpus.survey(self._kubectl, self._selector)

    def most_gpus(self, gpu_type: str | None) -> int:
        return gpus.most_on_a_node(self._kubectl, gpu_type, self._selector)

    def render(self, order: JobOrder) -> str:
        words = ["create", "--dry-run=client", "--filename=-", "--output=yaml"]
        return self._kubectl.run(*words, send=self._job(order)).stdout

    def create(self, order: JobOrder) -> list[str]:
        """Returns notices, among them the cluster's warnings."""
        job = self._job(order)
        try:
            said = self._kubectl.run("create", "--filename=-", send=job).stderr
        except OffsiteError as error:
            if error.code in ANSWERS or not self._kubectl.get("job", order["name"]):  # only the reply may be lost
                raise
            return []
        notices = [f"Kubernetes warns: {warning}" for warning in re.findall(r"(?m)^Warning: (.*)", said)]
        if QUEUE in job["metadata"]["labels"] and order["at_once"] > order["nodes"]:
            fact = f"Kueue admits this sweep only once its queue has room for {order['at_once']} pods at once."
            notices.append(f"{fact} A lower --parallel needs less.")
        return notices

    def jobs(self, names: list[str]) -> Listing:
        return Lister(self._kubectl).named(list(map(own_name, names)))

    def events(self, pods: list[str]) -> list[str]:
        return Lister(self._kubectl).history(list(map(own_name, pods)))

    def release(self, job: str) -> None:
        """A held Job has no parallelism. Its `suspend` is Kueue's to change."""
        for found in self._kubectl.get("jobs", self._only(job)):
            change = {"spec": {"parallelism": int(found["metadata"]["annotations"][AT_ONCE])}}
            self._kubectl.run("patch", "job", job, f"--patch={json.dumps(change)}")

    def delete(self, job: str, indices: list[int] | None) -> None:
        """The Job, or only some of its pods."""
        if indices is None:
            self._kubectl.delete("jobs", self._only(job))
        else:
            self._kubectl.delete("pods", f"{self._only(job)},{INDEX} in ({','.join(str(int(n)) for n in indices)})")

    def _only(self, job: str) -> str:
        return f"--selector={JOB}={own_name(job)},{VOLUME}={label_for(self._manifests.volume)}"

    def _job(self, order: JobOrder) -> Object:
        own_name(order["name"])
        volume = self._manifests.volume
        on_one_node = is_for_one_node(self._kubectl, volume)
        if on_one_node and order["nodes"] > 1:
            fact = f"--nodes does not work with the claim {volume}, which serves one node at a time."
            raise UsageError(fact, "It has ReadWriteOnce.", "Use a claim with ReadWriteMany.", "bad_volume")
        kind = order["gpu_type"] if order["gpus"] else None
        products = gpus.products_for(self._kubectl, kind, self._selector) if kind else []
        return self._manifests.run_job(order, products, on_one_node)

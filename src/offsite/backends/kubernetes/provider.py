"""A namespace and a volume, as the one host of a target."""

import contextlib
import json

from offsite.backends.provider import Provider, RunAt
from offsite.channel import requests
from offsite.channel.endpoint import Endpoint
from offsite.channel.reporter import Reporter
from offsite.config.keys import Job
from offsite.shared.commands.placeholders import fill_text
from offsite.shared.errors import OffsiteError
from offsite.shared.schema import RunRef

from . import KubernetesTarget
from .agent.questions import job_name
from .kubectl import Kubectl
from .manifests import PROJECT, VOLUME, label_for
from .transport import KubectlExec

PULL_SECONDS = 1800.0  # that a launch waits for its access pod, whose image may have tens of gigabytes


class KubernetesProvider(Provider):
    target: KubernetesTarget
    _image: str | None = None  # the job's own

    @property
    def is_here(self) -> bool:
        return False

    def adapt(self, job: Job) -> Job:
        self._image = job.image and fill_text(job.image, job.vars)
        return job

    def endpoints(self) -> list[Endpoint]:
        target = self.target
        settings = {
            "target": target.name,
            "image": self._image or target.defaults.get("image", ""),
            "patch": str(self.find_file(target.pod)) if target.pod else "",
            "node_selector": target.node_selector,
            "queue": target.queue or "",
            "access_resources": target.access_resources,
        }
        place = self.client.shared(_place, target.context or "", target.namespace or "", target.timeout)
        transport = KubectlExec([*place, target.volume or ""], settings)
        transport.may_run_image = self.may_run_image
        return [self.endpoint(target.name, transport)]

    def await_host(self, endpoint: Endpoint, reporter: Reporter) -> None:
        _transport(endpoint).find_pod(endpoint.timeout, PULL_SECONDS, reporter.note)

    def way_in(self, run: RunAt, node: int | None) -> Endpoint:
        status, transport = run.status, run.endpoint.transport
        if node is None:
            ref = RunRef(project=self.project, name=status["name"], id=status["id"], rank=0)
            spec = self.client.channel(run.endpoint).call(requests.status.spec(ref=ref))
            own = {"image": fill_text(spec["job"]["image"] or transport.settings["image"], spec["vars"])}
        else:
            own = {"pod": status["hosts"][node]}
        return run.endpoint._replace(transport=KubectlExec(transport.address, {**transport.settings, **own}))

    def clean_host(self, endpoint: Endpoint, dry_run: bool) -> list[str]:
        """Jobs without a live run. The host's own cleaning has just read from them whatever a run's end needed."""
        transport = _transport(endpoint)
        kubectl = transport.kubectl(endpoint.timeout)
        project = label_for(f"{self.project} {endpoint.root}")
        jobs = kubectl.get("jobs", f"--selector={PROJECT}={project},{VOLUME}={label_for(transport.address[2])}")
        # Second, since a launch records its runs before it makes their Job.
        listing = self.client.channel(endpoint).stream(requests.status.listing(project=self.project, recent=1))
        live = [status for update, _ in listing for status in update["views"] if not status["ended"]]
        if any(status.get("_unreadable") for status in live):
            return []
        needed = {job_name(status["name"], status["_launch"]) for status in live}
        names = sorted({job["metadata"]["name"] for job in jobs if not job["status"].get("active")} - needed)
        if names and not dry_run:
            kubectl.delete("jobs", *names)
        return [f"removed the Job {name}" for name in names]


def _transport(endpoint: Endpoint) -> KubectlExec:
    assert isinstance(endpoint.transport, KubectlExec)
    return endpoint.transport


def _place(context: str, namespace: str, timeout: float) -> tuple[str, str]:
    """Spelt out, so that a run is still found after the user has switched to another context."""
    if not (context and namespace):
        with contextlib.suppress(OffsiteError):  # the first connection says what is wrong
            config = Kubectl("", context, "", timeout).run("config", "view", "--minify", "--output=json").stdout
            (current,) = json.loads(config)["contexts"]
            return current["name"], namespace or current["context"].get("namespace") or "default"
    return context, namespace

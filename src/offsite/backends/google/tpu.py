"""TPU VMs and pods."""

import msgspec

from offsite.channel.reporter import Reporter
from offsite.config.keys import GpuRequest, Job
from offsite.shared.errors import UsageError

from .agent.rest import Rest
from .compute import catalog
from .compute.machine_request import Order, tpu_order
from .compute.nodes import Nodes
from .machine import Machine
from .provider import GoogleProvider
from .requests import cloud


class TpuProvider(GoogleProvider):
    def fleet(self, rest: Rest, project: str) -> Nodes:
        return Nodes(rest, project)

    def order(self, job: Job, runs: int) -> Order:
        return tpu_order(job, self.target, runs)

    def fit(self, job: Job, shape: str, is_new: bool) -> Job:
        workers = catalog.tpu_shape(shape).workers
        if workers > 1 and (job.sweep or job.grid):
            raise UsageError("A sweep cannot run on a pod.", f"A {shape} has {workers} workers.", "Use a TPU with one.")
        # One process at a time can open a TPU, and a container reaches it only when privileged.
        arguments = ["--privileged", *job.container_args]
        return msgspec.structs.replace(job, nodes=workers, gpus=GpuRequest(0), parallel=1, container_args=arguments)

    def equip(self, job: Job, machine: Machine, reporter: Reporter) -> None:
        super().equip(job, machine, reporter)
        # The driver pins memory, and the job is not root. A tool without root cannot raise the limit, and would fail.
        lacks_limit = (job.image or job.dockerfile) and not any("memlock" in word for word in job.container_args)
        if lacks_limit and all(self.machines.ask(machine, cloud.runs_containers_as_root(tool=job.container_tool))):
            job.container_args = [*job.container_args, "--ulimit=memlock=-1:-1"]
        if all(self.machines.ask(machine, cloud.has_free_tpu())):
            job.env.setdefault("JAX_PLATFORMS", "tpu,cpu")  # or JAX would fall back to the CPU with a mere warning

"""GPU VMs."""

import msgspec

from offsite.config.keys import GpuRequest, Job

from .agent.rest import Rest
from .compute.instances import Instances
from .compute.machine_request import Order, vm_order
from .provider import GoogleProvider


class GceProvider(GoogleProvider):
    def fleet(self, rest: Rest, project: str) -> Instances:
        return Instances(rest, project)

    def order(self, job: Job, runs: int) -> Order:
        return vm_order(job, self.target, runs)

    def fit(self, job: Job, shape: str, is_new: bool) -> Job:
        if not (is_new and job.gpus and job.gpus.type):
            return job
        # The type has chosen the machine, whose driver may spell it otherwise.
        return msgspec.structs.replace(job, gpus=GpuRequest(job.gpus.count))

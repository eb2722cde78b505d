"""TPU VMs and pods."""

import msgspec

from offsite.channel.reporter import Reporter
from offsite.config.keys import GpuRequest, Job
from offsite.shared.errors import UsageError

from . import GCE, TPU, TpuTarget
from .compute import catalog
from .compute.machine import Machine, MachineSettings
from .compute.machine_request import MachineRequest, bucket_url, lifetime_of, make_request
from .compute.nodes import Nodes
from .provider import GoogleProvider
from .requests import cloud

DISK_GIB = 100  # the TPU API has no setting for it


class TpuProvider(GoogleProvider):
    target: TpuTarget
    fleet_class = Nodes

    def request(self, job: Job, runs: int) -> MachineRequest:
        target = self.target
        if not job.tpu:
            hint = "Add one, as in `--tpu v4-8`."
            raise UsageError(f"Target {target.name!r} needs a TPU type.", "", hint, "tpu_type")
        shape = catalog.tpu_shape(job.tpu)
        shape = shape._replace(runtime=target.runtime or shape.runtime)
        if job.gpus and job.gpus.count:
            raise UsageError("A TPU has no GPUs.", "", "Leave out `gpus`, or give `--gpus 0`.")
        if fixed := [key for key in GCE.keys if key not in TPU.keys and target.backend_keys.get(key)]:
            evidence = f"Its machine comes with its type, its disk has {DISK_GIB} GiB, and `runtime` chooses its image."
            hint = f"Remove {' and '.join(f'`{key}`' for key in fixed)} from target {target.name!r}."
            raise UsageError(f"A TPU takes no `{fixed[0]}`.", evidence, hint)
        if job.nodes not in (1, shape.workers):
            fact = f"A {shape.type} has {shape.workers} workers."
            raise UsageError(fact, f"nodes = {job.nodes}", "Leave out `nodes`.")
        lifetime = lifetime_of(job, target, runs)
        can_stop = shape.workers == 1 and not job.spot and not target.queued
        if not (can_stop or job.keep or bucket_url(target)):
            evidence = "Pods, spot TPUs and queued TPUs cannot stop, so their disks go when they end."
            hint = 'Set archive = "gs://BUCKET".'
            raise UsageError("This TPU needs a bucket for its results.", evidence, hint, "no_bucket")
        prices = catalog.PRICES | target.prices
        chip = prices.get(shape.generation)
        hourly = prices.get(shape.type, None if chip is None else chip * shape.chips)
        settings = MachineSettings(shape=shape.type, lifetime=lifetime, hourly=hourly, can_stop=can_stop)
        options = ", spot" * job.spot + ", queued" * target.queued
        lines = [f"TPU {shape.type}, {shape.workers} worker(s), runtime {shape.runtime}{options}"]
        lines.append(f"disk: {DISK_GIB} GiB on each worker")
        return make_request(job, target, self.login, shape, settings, lines)

    def fit(self, job: Job, shape: str, is_new: bool) -> Job:
        workers = catalog.tpu_shape(shape).workers
        if workers > 1 and (job.sweep or job.grid):
            raise UsageError("A sweep cannot run on a pod.", f"A {shape} has {workers} workers.", "Use a TPU with one.")
        # One process at a time can open a TPU, and a container reaches it only when privileged.
        arguments = ["--privileged", *job.container_args]
        return msgspec.structs.replace(job, nodes=workers, gpus=GpuRequest(0), parallel=1, container_args=arguments)

    def prepare(self, job: Job, machine: Machine, reporter: Reporter) -> None:
        super().prepare(job, machine, reporter)
        # The driver pins memory, and the job is not root. A tool without root cannot raise the limit, and would fail.
        lacks_limit = (job.image or job.dockerfile) and not any("memlock" in word for word in job.container_args)
        if lacks_limit and all(self.machines.ask(machine, cloud.runs_containers_as_root(tool=job.container_tool))):
            job.container_args = [*job.container_args, "--ulimit=memlock=-1:-1"]
        if all(self.machines.ask(machine, cloud.has_free_tpu())):
            job.env.setdefault("JAX_PLATFORMS", "tpu,cpu")  # or JAX would fall back to the CPU with a mere warning

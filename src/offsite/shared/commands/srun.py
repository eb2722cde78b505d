"""How a step is started inside a Slurm job: for a further rank, for `exec`, and for a container of pyxis."""

from typing import List, Mapping

from offsite.shared.schema import Spec


def one_task_on(host: str, spec: Spec, srun: str = "srun") -> List[str]:
    one = ["--nodes=1", "--ntasks=1", "--ntasks-per-node=1", "--nodelist=" + host]
    target: Mapping[str, object] = spec["target"]
    if spec["gpus"] and spec["gpus"]["count"] and str(target.get("gpu_flag")).lstrip("-") == "gpus":
        # Or else the step asks this one node for the whole job's GPUs.
        one.append(f"--gpus={spec['gpus']['count']}")
    return [srun, "--overlap", "--export=ALL", "--mpi=none", "--quiet", *one]

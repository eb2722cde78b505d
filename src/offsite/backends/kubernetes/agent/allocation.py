"""What a pod has been given."""

import os
import re
from typing import List, Sequence

from offsite.agent.schedulers.base import Allocation, count_of
from offsite.shared import files
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import POD_VARIABLE

PODS_VARIABLE = "OFFSITE_PODS"  # on the first node: the names of all


class PodAllocation(Allocation):
    """The device plugin shows a container only its own GPUs, so there is nothing to claim or to mask."""

    def __init__(self, attempt: Attempt, job: str) -> None:
        super().__init__()
        self.job_id, self.starts_ranks = job, True
        self.hosts = os.environ.get(PODS_VARIABLE, os.environ[POD_VARIABLE]).split()
        self.gpu_count = count_of(attempt.spec["gpus"])
        if not self.gpu_count:
            self.gpu_ids, self.gpu_uuids = [], []

    def rank_command(self, rank: int, words: Sequence[str]) -> List[str]:
        return ["true"]  # the rank's pod is there already, and starts its keeper once it sees its spec

    def has_run_out_of_memory(self) -> bool:
        counters = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")
        return bool(re.search(r"(?m)^oom_kill [1-9]", "".join(map(files.text_or_empty, counters))))

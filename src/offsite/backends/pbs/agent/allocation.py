"""What a PBS job has been given."""

import os
from typing import List, Sequence

from offsite.agent.schedulers.batch.job_script import in_login_shell, over_ssh
from offsite.agent.schedulers.batch.suspension import follow_suspension
from offsite.backends.slurm.agent.common import SlurmOrPbsAllocation
from offsite.shared import files
from offsite.shared.records.run_folder import Attempt
from offsite.shared.tools import find_tool


class PbsAllocation(SlurmOrPbsAllocation):
    def __init__(self, attempt: Attempt, by_name: bool) -> None:
        """Torque's pbsdsh takes a host's name, and PBS Pro's a line of the node file."""
        follow_suspension(attempt)  # first, so that its processes inherit no claim and no thread
        self.by_name = by_name
        self.slots = files.text_or_empty(os.environ.get("PBS_NODEFILE", "")).split()
        here = os.uname().nodename.partition(".")[0]
        cards = (line.rpartition("-gpu") for line in files.text_or_empty(os.environ.get("PBS_GPUFILE", "")).split())
        own = ",".join(sorted((n for name, _, n in cards if name.partition(".")[0] == here), key=int))
        super().__init__(attempt, os.environ.get("PBS_JOBID", ""), list(dict.fromkeys(self.slots)), own)

    def rank_command(self, rank: int, words: Sequence[str]) -> List[str]:
        host, pbsdsh = self.hosts[rank], find_tool("pbsdsh")
        words = ["/usr/bin/env", *in_login_shell(words, "")]
        if not pbsdsh:
            return over_ssh(host, words, terminal=False)
        return [pbsdsh, *(["-h", host] if self.by_name else ["-n", str(self.slots.index(host)), "--"]), *words]

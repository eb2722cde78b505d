"""What a Grid Engine job has been given."""

import os
import re
import signal
from typing import Dict, List, Sequence

from offsite.agent.schedulers.batch.allocation import BatchAllocation
from offsite.agent.schedulers.batch.job_script import in_login_shell
from offsite.agent.schedulers.batch.suspension import follow_suspension
from offsite.shared import files, nvidia
from offsite.shared.errors import OffsiteError
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import HOLD_VARIABLE
from offsite.shared.tools import find_tool

from .replies import element_id

_ARRAY_VARIABLES = ("SGE_TASK_ID", "SGE_TASK_FIRST", "SGE_TASK_LAST", "SGE_TASK_STEPSIZE")


class SgeAllocation(BatchAllocation):
    counts_suspension = True

    def __init__(self, attempt: Attempt, gpus: int, gpu_names: Sequence[str]) -> None:
        # With -notify, SIGUSR2 comes before the kill. First, so that these processes inherit no claim and no thread.
        follow_suspension(attempt, last_warning=signal.SIGUSR2)
        self.gpus, env = gpus, os.environ
        index = int(env["SGE_TASK_ID"]) if env.get("SGE_TASK_ID", "").isdigit() else None
        lines = files.text_or_empty(env.get("PE_HOSTFILE", "")).splitlines()
        hosts = list(dict.fromkeys(line.split()[0] for line in lines if line.strip()))
        hosts = hosts or [env.get("HOSTNAME") or os.uname().nodename]
        granted = next(filter(None, (env.get("SGE_HGR_" + name) for name in gpu_names)), "")
        super().__init__(attempt, element_id(env.get("JOB_ID", ""), index), hosts, _cards(granted, attempt))
        # With -notify, SIGUSR1 also comes before a suspension. A trainer that saved and exited would pass for finished.
        self.drops_early_warnings = HOLD_VARIABLE not in self.spec["job"]["env"]  # which `shell` renews by that signal
        nodes = self.spec["job"]["nodes"]
        if self.spec["rank"] == 0 and nodes > 1 and len(hosts) != nodes:
            fact = f"The job was to have {nodes} nodes, but Grid Engine gave it {len(hosts)}."
            raise OffsiteError(fact, ", ".join(hosts), "Leave -pe out of `scheduler_args`.", "job_failed")

    def gpus_asked_for(self) -> int:
        return self.gpus

    def adjust(self, env: Dict[str, str]) -> None:
        super().adjust(env)
        env.update({name: self.spec["cwd"] for name in ("SGE_O_WORKDIR", "SGE_CWD_PATH") if name in env})
        # A script would take a trial's index in offsite's own array for an index of its own.
        env.update(dict.fromkeys(_ARRAY_VARIABLES, "undefined"))

    def rank_command(self, rank: int, words: Sequence[str]) -> List[str]:
        qrsh = find_tool("qrsh") or os.path.join(os.environ.get("SGE_BINARY_PATH", ""), "qrsh")
        task = [qrsh, "-inherit", "-nostdin", "-noshell", self.hosts[rank], "/usr/bin/env", *in_login_shell(words, "")]
        return ["sh", "-c", 'trap "" USR1 USR2; exec "$@"', "sh", *task]  # the job's warnings must not end qrsh


def job_setting(name: str) -> str:
    """From the file in which the node keeps what applies to this job."""
    text = files.text_or_empty(os.path.join(os.environ.get("SGE_JOB_SPOOL_DIR", ""), "config"))
    return str(dict(re.findall(r"(?m)^(\w+)=(.*)", text)).get(name, ""))


def _cards(granted: str, attempt: Attempt) -> str:
    """Sites call their cards 0 or gpu0, or give their UUIDs. Empty if offsite has to find the cards itself."""
    names = granted.split()
    cards = [re.sub(r"(?i)^(gpu|cuda|nvidia)_?(?=\d+$)", "", name) for name in names]
    if not cards or not all(re.fullmatch(r"\d+|(GPU|MIG)-\S+", card) for card in cards):
        return ""
    try:
        shown = nvidia.read_gpus(attempt.spec["target"]["timeout"])
    except OffsiteError:
        shown = []
    # A job that is confined to its cards sees only those, numbered from 0.
    return "" if len(shown) == len(cards) else ",".join(cards)

"""The commands of `spool`."""

import os
from typing import List, Optional, Sequence

from offsite.agent.schedulers.batch.allocation import BatchAllocation
from offsite.agent.schedulers.batch.interface import BatchRequest, Slot
from offsite.agent.schedulers.batch.listing import ENDED, RUNNING, WAITING, ListedJob, Node, Partition
from offsite.agent.schedulers.batch.scheduler import BatchScheduler
from offsite.agent.schedulers.commands import Commands
from offsite.shared import host, nvidia
from offsite.shared.commands.scheduler_options import Option
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import Spec, TargetKeys

from .replies import parse_jobs


class SpoolKeys(TargetKeys):
    spool_slots: int


class SpoolCommands(Commands):
    harmful = Commands.harmful + "|SPOOL_JOB|SPOOL_INDEX"


class Spool(BatchScheduler):
    target: SpoolKeys
    submit_tool = "spool"
    marker = "#SPOOL"
    array_index = "$SPOOL_INDEX"
    first_index = 1

    def open_commands(self) -> Commands:
        return SpoolCommands("spool", self.timeout, login=False)

    def request(self, spec: Spec) -> BatchRequest:
        return BatchRequest(spec["name"].partition("/")[0], [Option("--slots", str(self.target["spool_slots"]))], [])

    def job_options(self, asked: List[Option], slot: Slot) -> List[Option]:
        options = [*asked, Option("--name", f"{slot.name}.{slot.tag}"), Option("--log", slot.tag + ".log")]
        if len(slot.indices) > 1:
            options.append(Option("--array", f"1-{slot.indices[-1]}"))
        if slot.throttle:
            options.append(Option("--slots", str(min(slot.throttle, self.target["spool_slots"]))))
        if slot.after:
            options.append(Option("--after", ",".join(slot.after)))
        return options

    def submit_command(self, script: str, options: List[str]) -> List[str]:
        return ["sh", "-c", 'exec spool submit "$@" <"$0"', script, *options]

    def accepted(self, stdout: str) -> Optional[str]:
        return stdout.strip() if stdout.strip().isdigit() else None

    def look_up(self, slot: Slot) -> Optional[str]:
        live = (job for job in self.list_jobs([], history=False) if job.tag == slot.tag and job.phase != ENDED)
        return next((job.id.partition(".")[0] for job in live), None)

    def element(self, job_id: str, index: int) -> str:
        return f"{job_id}.{index}"

    def list_jobs(self, ids: Sequence[str], history: bool) -> List[ListedJob]:
        return parse_jobs(self.commands.answer("spool", "list"))

    def remove(self, ids: Sequence[str]) -> None:
        self.commands.answer("spool", "cancel", *ids)

    def partitions(self) -> List[Partition]:
        phases = [job.phase for job in self.list_jobs([], history=False)]
        gpus = nvidia.read_gpus(self.timeout)
        idle = sum(not gpu["processes"] for gpu in gpus)
        slots = max(0, self.target["spool_slots"] - phases.count(RUNNING))
        node = Node(host.hostname(), up=True, gpus={"": len(gpus)}, free_gpus={"": idle}, free_cpus=slots)
        return [Partition("spool", True, None, [node], phases.count(RUNNING), phases.count(WAITING))]

    def allocation(self, attempt: Attempt) -> BatchAllocation:
        return BatchAllocation(attempt, os.environ["SPOOL_JOB"], [host.hostname()])

    def join(self, spec: Spec, job_id: str, host: str, words: Sequence[str], terminal: bool) -> List[str]:
        return list(words)  # there is no other node


SCHEDULER = Spool

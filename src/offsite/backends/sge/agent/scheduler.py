"""Grid Engine's commands."""

import contextlib
import os
import re
import time
from typing import List, Optional, Sequence

from offsite.agent.schedulers.batch.interface import BatchRequest, Slot
from offsite.agent.schedulers.batch.job_evidence import BatchHandle
from offsite.agent.schedulers.batch.job_script import job_start
from offsite.agent.schedulers.batch.listing import ListedJob, Partition
from offsite.agent.schedulers.batch.scheduler import BatchScheduler
from offsite.agent.schedulers.commands import Commands, no_answer
from offsite.shared.commands.placeholders import fill_shell
from offsite.shared.commands.scheduler_options import Option
from offsite.shared.errors import BusyError, OffsiteError, UnreachableError, UsageError
from offsite.shared.host import user_name
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import Spec

from . import replies
from .allocation import SgeAllocation, job_setting
from .replies import Limits
from .request import SgeKeys, gpu_names, sge_request
from .site import Site

_CELL = '. "$SGE_ROOT"/{{cluster}}/common/settings.sh'
_REFUSALS = (
    (r"commlib|qmaster|failed receiving gdi", UnreachableError, "Try again later."),
    (r"jobs are allowed|job limit", BusyError, "Wait for some of your jobs to end, or queue fewer attempts."),
    (r"project", UsageError, "Check `account`, which is Grid Engine's project. `qconf -sprjl` lists them."),
    (r"unknown queue", UsageError, "Choose another --partition."),
    (r"parallel environment", UsageError, "`qconf -spl` lists the parallel environments."),
    (r"unknown resource", UsageError, "`qconf -sc` lists the resources."),
    (r"submit host", UsageError, "Set the target's `host` to a login node."),
    (
        r"no suitable queues",
        UsageError,
        "No queue can ever run it. Ask for fewer --gpus, --cpus or --nodes, or for less --memory or --time, or check "
        "`parallel_environment`. To queue it all the same, add -o scheduler_args='-w n'.",
    ),
)


class SgeCommands(Commands):
    harmful = (
        rf"{Commands.harmful}|SGE_(O_|TASK_|HGR_|STD|JOB_|CWD_|ACCOUNT|BINDING|RSH_|DEBUG).*|JOB_(ID|NAME|SCRIPT)"
        r"|N(SLOTS|HOSTS|QUEUES)|PE|PE_HOSTFILE|QUEUE|RESTARTED|ENVIRONMENT|TMP"
    )
    kept_in_job = rf"{Commands.kept_in_job}|SGE_\w+|HOSTNAME"
    if_missing = "Check the target's `kind` and `host`, or set `cluster_command` to what makes it available."


class Sge(BatchScheduler):
    target: SgeKeys
    submit_tool = "qsub"
    marker = native_marker = "#$"
    array_index = "$SGE_TASK_ID"
    first_index = 1
    export_option = "-v"
    hold_option = Option("-h")
    array_refusal = r"more than \d+ tasks"
    refusals = _REFUSALS
    reserved_statuses = (99, 100)  # the first queues the job again, and the second puts it in an error state
    lists_failed_starts = True
    history_delay = 15.0  # how long Grid Engine collects its accounting before it writes it, by default
    _gpus = 0

    def open_commands(self) -> Commands:
        selection = self.target["cluster_command"] or _CELL
        if "{{" in selection:
            selection = fill_shell(selection, {"cluster": self.cluster}, {}) if self.cluster else ""
        elif self.cluster and not self.handle:
            fact = f"`cluster_command` has no {{{{cluster}}}}, so it cannot choose {self.cluster}."
            raise UsageError(fact, selection, "Add it there, or leave `cluster` out.", "bad_value")
        return SgeCommands("qsub", self.timeout, "SGE_ROOT" not in os.environ, selection)

    def request(self, spec: Spec) -> BatchRequest:
        request, self._gpus = sge_request(spec, self.target, Site(self._qconf))
        return request

    def extend_handle(self, handle: BatchHandle) -> BatchHandle:
        return {**handle, "gpus": self._gpus}

    def job_options(self, asked: List[Option], slot: Slot) -> List[Option]:
        options = [Option("-N", f"{slot.name}.{slot.tag}")]
        options += [option for option in asked if not (slot.after and option.name == "-hold_jid")]
        log = slot.tag + ".log"
        if len(slot.indices) > 1:
            options.append(Option("-t", f"{slot.indices[0]}-{slot.indices[-1]}"))
            options += [Option("-tc", str(slot.throttle))] if slot.throttle else []
            log += "-$TASK_ID"
        if slot.after:
            options.append(Option("-hold_jid", ",".join(slot.after)))
        # A queue may ignore the script's first line, and run it with csh.
        fixed = {"-S": "/bin/bash", "-cwd": None, "-j": "y", "-o": log, "-r": "n", "-notify": None}
        options += [Option(*pair) for pair in fixed.items()]
        return sorted(options, key=lambda option: option.name.startswith("-soft"))  # which holds for all after it

    def submit_command(self, script: str, options: List[str]) -> List[str]:
        """With an empty -C the script's copy of the options is not read, which qsub would unquote in its own way."""
        against_defaults = ["-b", "n", "-sync", "n", "-now", "n"]  # which an sge_request file may have
        return ["qsub", "-terse", *against_defaults, "-C", "", *options, script]

    def accepted(self, stdout: str) -> Optional[str]:
        return replies.parse_submission(stdout)

    def complaint(self, said: str) -> str:
        return re.sub(r"(?m)^Exiting\.$|^Unable to run job: (error: )?", "", said).strip()

    def look_up(self, slot: Slot) -> Optional[str]:
        return next((job.id.partition(".")[0] for job in self.list_jobs([], False) if job.tag == slot.tag), None)

    def element(self, job_id: str, index: int) -> str:
        return replies.element_id(job_id, index)

    def list_jobs(self, ids: Sequence[str], history: bool) -> List[ListedJob]:
        jobs, wanted = replies.parse_jobs(self._qstat(user_name(os.getuid()))), set(ids)
        if not history:
            return jobs
        unexplained = _numbers([job.id for job in jobs if job.id in wanted and job.reason in ("pending", "blocked")])
        gone = wanted - {job.id for job in jobs}
        # These only add reasons. Accounting may be off or slow, and then what the job has left on the disk decides.
        with contextlib.suppress(OffsiteError):
            if unexplained:
                jobs = replies.with_details(jobs, self.commands.ask("qstat", "-j", ",".join(unexplained)).stdout)
            if gone:
                # qacct takes one job, or a pattern of names.
                numbers = _numbers(list(gone))
                which = numbers if len(numbers) == 1 else ["*.????????-*-*", "-o", user_name(os.getuid())]
                ended = replies.parse_accounting(self.commands.ask("qacct", "-j", *which).stdout)
                jobs += [job for job in ended if job.id in gone]
        return jobs

    def remove(self, ids: Sequence[str]) -> None:
        reply = self.commands.ask("qdel", *ids)
        if reply.status and re.sub(r"(?m).*(does not exist|delet).*", "", reply.words).strip():
            raise no_answer("qdel", reply)

    def set_held(self, ids: Sequence[str], held: bool) -> None:
        self.commands.answer("qhold" if held else "qrls", *ids)

    def partitions(self) -> List[Partition]:
        gpu = Site(self._qconf).first_of(gpu_names(self.target))
        return replies.parse_partitions(self._qstat("*", "-F", "h_rt" + (f",{gpu.name}" if gpu else "")), gpu)

    def allocation(self, attempt: Attempt) -> SgeAllocation:
        allocation = SgeAllocation(attempt, self.handle.get("gpus", 0) if self.handle else 0, gpu_names(self.target))
        if attempt.spec["rank"] > 0:
            return allocation
        try:
            hard, soft = self._limits()
        except OffsiteError as error:
            hard, soft = None, None
            if not attempt.spec["job"]["time"]:
                attempt.note(f"The queue's time limit is unknown, so give --time. {error.fact} {error.evidence}")
        if hard:
            allocation.deadline = job_start() + hard
            allocation.warning_seconds = hard - soft + 5 if soft else None
        elif attempt.spec["job"]["time"]:
            allocation.deadline = job_start() + attempt.spec["job"]["time"]
        return allocation

    def cause_of_warning(self, job: ListedJob, spec: Spec) -> Optional[str]:
        if "d" in job.state:
            return None
        if "R" in job.state:  # an administrator has sent it back to the queue
            return "preempted"
        with contextlib.suppress(OffsiteError):
            if time.time() + 5 >= job_start() + (self._limits().hard or float("inf")):
                return "time_limit"
        return "out_of_memory" if job_setting("h_vmem") not in ("", "INFINITY") else None

    def _limits(self) -> Limits:
        """In a job. After a soft limit's SIGUSR1, the manual allows it only the queue's `notify` time."""
        listing = self._qstat(user_name(os.getuid()), "-F", "h_rt,s_rt", "-q", os.environ.get("QUEUE", "*"))
        hard, soft = replies.parse_limits(listing, os.environ.get("JOB_ID", ""))
        return Limits(hard or (soft and soft + float(job_setting("notify") or 0)), soft)

    def _qstat(self, user: str, *options: str) -> str:
        """The user and the states are named, because a site's sge_qstat file may have other defaults."""
        return self.commands.answer("qstat", "-xml", "-r", "-s", "prs", "-u", user, *options)

    def _qconf(self, *options: str) -> str:
        reply = self.commands.ask("qconf", *options)
        if reply.status and not re.search(r"no parallel environment defined", reply.words):
            raise no_answer("qconf", reply)
        return "" if reply.status else reply.stdout


def _numbers(ids: Sequence[str]) -> List[str]:
    return sorted({job_id.partition(".")[0] for job_id in ids})


SCHEDULER = Sge

"""Slurm's commands."""

import contextlib
import os
import re
from typing import List, Optional, Sequence

from offsite.agent.schedulers.batch.allocation import BatchAllocation, SlurmAllocation, one_task_on, over_ssh
from offsite.agent.schedulers.batch.commands import STEERING, Commands, slurm_configuration, slurm_is_set_up
from offsite.agent.schedulers.batch.listing import ENDED, Listed, Partition
from offsite.agent.schedulers.batch.scheduler import BatchScheduler, no_answer
from offsite.agent.schedulers.batch.submission import Slot
from offsite.shared.commands.scheduler_options import Option, Request, last_value
from offsite.shared.errors import OffsiteError
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import Spec
from offsite.shared.wire import Json

from . import replies
from .grace import may_preempt
from .request import signal_for_steps, slurm_request, warning_seconds


class Slurm(BatchScheduler):
    marker = "#SBATCH"
    submit_words = ("sbatch", "--parsable")
    # Whether the cluster is named to each command, or chosen by `cluster_command`.
    names_cluster = True
    _needs_login = True

    def open_commands(self) -> Commands:
        # ssh starts no login shell, and a site's defaults may be in its profiles. On the login node the user has them.
        as_at_login = bool(self.target["hosts"]) and self._needs_login
        return Commands("sbatch", self.timeout, as_at_login or not slurm_is_set_up(), self.selection(), as_at_login)

    def site(self) -> Json:
        return dict(super().site(), preempts=self.may_preempt(), login=self.commands.differs_from_session("sbatch"))

    def at_site(self, handle: Json) -> "Slurm":
        other = super().at_site(handle)
        assert isinstance(other, Slurm)
        other._needs_login = handle.get("login", False)  # which most questions are spared
        return other

    def may_preempt(self) -> bool:
        is_elsewhere = self.cluster or self.commands.env.get(STEERING)
        return bool(is_elsewhere or may_preempt(slurm_configuration(self.commands.env)))

    def request(self, spec: Spec) -> Request:
        return slurm_request(spec)

    def job_options(self, asked: List[Option], slot: Slot) -> List[Option]:
        replaced = ("--comment", "--dependency") if slot.after else ("--comment",)
        options = [Option("--job-name", slot.name), *(option for option in asked if option.name not in replaced)]
        if slot.size > 1:
            options.append(Option("--array", slot.indices))
        if slot.after:
            options.append(Option("--dependency", ":".join(["afterany", *slot.after])))
        return [
            *options,
            Option("--comment", "{}.{}".format(last_value(asked, "--comment") or "offsite", slot.tag)),
            Option("--output", slot.tag + (".log-%a" if slot.size > 1 else ".log")),
            # A requeued job would be the same attempt again. The next link of the chain takes its place.
            Option("--no-requeue"),
        ]

    def accepted(self, stdout: str) -> Optional[str]:
        job_id, cluster = replies.parse_submission(stdout) or (None, None)
        if cluster and not self.target["cluster_command"]:
            self.cluster = cluster
        if cluster and (self.target["cluster_command"] or STEERING in self.commands.env):
            self.commands.steer(cluster)
        return job_id

    def look_up(self, slot: Slot) -> Optional[str]:
        jobs = (job for job in self.list_jobs([], history=False) if job.tag == slot.tag and job.phase != ENDED)
        return next((job.id.partition("_")[0] for job in jobs), None)

    def element(self, job_id: str, index: Optional[int]) -> str:
        return job_id if index is None else f"{job_id}_{index}"

    def list_jobs(self, ids: Sequence[str], history: bool) -> List[Listed]:
        # By user: asked for a forgotten id, squeue fails as it does when the controller is down.
        everything = [f"--user={os.getuid()}", "--states=all", "--all", "--array"]
        text = self.answer(*self._call("squeue"), "--noheader", *everything, "--format=" + replies.QUEUE_FORMAT)
        jobs = replies.parse_queue(text)
        forgotten = set(ids) - {job.id for job in jobs}
        if history and forgotten:
            # Accounting may be off, and then the job's own traces decide.
            with contextlib.suppress(OffsiteError):
                wanted = ["--jobs=" + ",".join(sorted(forgotten)), "--format=" + replies.ACCOUNTING_FORMAT]
                text = self.answer(*self._call("sacct"), "--noheader", "--parsable2", *wanted)
                jobs += [j for j in replies.parse_accounting(text) if j.id in forgotten and j.phase == ENDED]
        return jobs

    def remove(self, ids: Sequence[str]) -> None:
        reply = self.commands.ask(*self._call("scancel"), *ids)
        if reply.status and not re.search(r"already complet|Invalid job id", reply.words):
            raise no_answer("scancel", reply)

    def partitions(self) -> List[Partition]:
        nodes = self.answer(*self._call("sinfo"), "--noheader", "--Node", "--Format=" + replies.NODE_FORMAT)
        states = ["--array", "--states=PENDING,RUNNING", "--format=" + replies.LOAD_FORMAT]
        return replies.parse_partitions(nodes, self.answer(*self._call("squeue"), "--noheader", *states))

    def allocation(self, attempt: Attempt, handle: Json) -> BatchAllocation:
        allocation = SlurmAllocation(attempt, handle.get("preempts", False), signal_for_steps(attempt.spec))
        allocation.warning_seconds = warning_seconds(attempt.spec)
        return allocation

    def cause_in_log(self, text: str) -> Optional[str]:
        return replies.cause_in_log(text)

    def cause_of_warning(self, job: Listed, spec: Spec) -> Optional[str]:
        with contextlib.suppress(OffsiteError):
            if re.search(r"\bPreemptTime=\d", self.answer(*self._call("scontrol"), "show", "job", job.id)):
                return "preempted"
        return "time_limit" if warning_seconds(spec) and job.state == "RUNNING" else None

    def join(self, spec: Spec, job_id: str, host: str, words: Sequence[str], terminal: bool) -> List[str]:
        srun = self.commands.find("srun")
        if not srun:
            return over_ssh(host, words, terminal)
        if "_" in job_id:
            # srun takes only an element's own number.
            job_id = self.answer(*self._call("squeue"), "--noheader", "--jobs=" + job_id, "--format=%A").strip()
        site = [f"{k}={v}" for k, v in self.commands.env.items() if re.match(r"SLURM_(CONF|CLUSTERS)", k)]
        step = [*one_task_on(host, spec, srun), *self._call("srun")[1:], "--jobid=" + job_id]
        return ["env", "-u", STEERING, *site, *step, "--pty" if terminal else "--unbuffered", *words]

    def _call(self, tool: str) -> List[str]:
        named = self.cluster and self.names_cluster and not self.target["cluster_command"]
        cluster = self.cluster if named else self.commands.env.get(STEERING) if tool == "sacct" else None
        return [tool, f"--clusters={cluster}"] if cluster else [tool]


SCHEDULER = Slurm

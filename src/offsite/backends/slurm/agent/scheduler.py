"""Slurm's commands."""

import contextlib
import glob
import os
import re
from typing import List, Optional, Sequence

from offsite.agent.schedulers.batch.interface import BatchRequest, Slot
from offsite.agent.schedulers.batch.job_evidence import BatchHandle
from offsite.agent.schedulers.batch.listing import ENDED, ListedJob, Partition
from offsite.agent.schedulers.commands import Commands, no_answer
from offsite.agent.schedulers.detection import slurm_configuration, slurm_is_set_up
from offsite.shared import files
from offsite.shared.commands.scheduler_options import Option, last_value, one_task_on
from offsite.shared.compat import NotRequired
from offsite.shared.errors import OffsiteError
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import Spec
from offsite.shared.tools import find_tool

from . import replies
from .allocation import SlurmAllocation
from .common import CLUSTERS_VARIABLE, CommonHandle, SlurmOrPbs, array_range
from .request import signal_for_steps, slurm_request, warning_seconds


class SlurmHandle(CommonHandle):
    login: NotRequired[bool]  # whether Slurm is reached in another way without a login shell


class Slurm(SlurmOrPbs):
    handle: Optional[SlurmHandle]
    submit_tool = "sbatch"
    marker = native_marker = "#SBATCH"
    export_option = "--export"
    hold_option = Option("--hold")
    # Whether the cluster is named to each command, or chosen by `cluster_command`.
    names_cluster = continues_first = True

    def open_commands(self) -> Commands:
        # ssh starts no login shell, and a site's defaults may be in its profiles. On the login node the user has them.
        # Most questions about a job that is queued are spared that shell.
        as_at_login = bool(self.target["hosts"]) and (not self.handle or self.handle.get("login", False))
        return self.commands_for_cluster(as_at_login or not slurm_is_set_up(), as_at_login=as_at_login)

    def extend_handle(self, handle: BatchHandle) -> SlurmHandle:
        env, settings = self.commands.env, ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
        login = self.commands.find("sbatch") != find_tool("sbatch") or any(env.get(n) != os.getenv(n) for n in settings)
        return {**handle, "steering": env.get(CLUSTERS_VARIABLE, ""), "preempts": self.may_preempt(), "login": login}

    def may_preempt(self) -> bool:
        is_elsewhere = self.cluster or self.commands.env.get(CLUSTERS_VARIABLE)
        return bool(is_elsewhere) or may_preempt(slurm_configuration(self.commands.env))

    def request(self, spec: Spec) -> BatchRequest:
        return slurm_request(spec, self.target)

    def job_options(self, asked: List[Option], slot: Slot) -> List[Option]:
        replaced = ("--comment", "--dependency") if slot.after else ("--comment",)
        options = [Option("--job-name", slot.name), *(option for option in asked if option.name not in replaced)]
        if len(slot.indices) > 1:
            options.append(Option("--array", array_range(slot)))
        if slot.after:
            options.append(Option("--dependency", ":".join(["afterany", *slot.after])))
        return [
            *options,
            Option("--comment", "{}.{}".format(last_value(asked, "--comment") or "offsite", slot.tag)),
            Option("--output", slot.tag + (".log-%a" if len(slot.indices) > 1 else ".log")),
            # A requeued job would be the same attempt again. The next link of the chain takes its place.
            Option("--no-requeue"),
        ]

    def submit_command(self, script: str, options: List[str]) -> List[str]:
        return ["sbatch", "--parsable", *options, script]

    def accepted(self, stdout: str) -> Optional[str]:
        job_id, cluster = replies.parse_submission(stdout) or (None, None)
        if cluster and not self.target["cluster_command"]:
            self.cluster = cluster
        if cluster and (self.target["cluster_command"] or CLUSTERS_VARIABLE in self.commands.env):
            self.commands.env[CLUSTERS_VARIABLE] = cluster
        return job_id

    def look_up(self, slot: Slot) -> Optional[str]:
        jobs = (job for job in self.list_jobs([], history=False) if job.tag == slot.tag and job.phase != ENDED)
        return next((job.id.partition("_")[0] for job in jobs), None)

    def list_jobs(self, ids: Sequence[str], history: bool) -> List[ListedJob]:
        # By user: asked for a forgotten id, squeue fails as it does when the controller is down.
        everything = [f"--user={os.getuid()}", "--states=all", "--all", "--array"]
        text = self._answer("squeue", "--noheader", *everything, "--format=" + replies.QUEUE_FORMAT)
        jobs = replies.parse_queue(text)
        forgotten = set(ids) - {job.id for job in jobs}
        if history and forgotten:
            # Accounting may be off, and then what the job has left on the disk decides.
            with contextlib.suppress(OffsiteError):
                wanted = ["--jobs=" + ",".join(sorted(forgotten)), "--format=" + replies.ACCOUNTING_FORMAT]
                text = self._answer("sacct", "--noheader", "--parsable2", *wanted)
                jobs += [j for j in replies.parse_accounting(text) if j.id in forgotten and j.phase == ENDED]
        return jobs

    def remove(self, ids: Sequence[str]) -> None:
        reply = self.commands.ask(*self._call("scancel"), *ids)
        if reply.status and not re.search(r"already complet|Invalid job id", reply.words):
            raise no_answer("scancel", reply)

    def set_held(self, ids: Sequence[str], held: bool) -> None:
        self._answer("scontrol", "uhold" if held else "release", ",".join(ids))

    def partitions(self) -> List[Partition]:
        nodes = self._answer("sinfo", "--noheader", "--Node", "--Format=" + replies.NODE_FORMAT)
        states = ["--array", "--states=PENDING,RUNNING", "--format=" + replies.LOAD_FORMAT]
        return replies.parse_partitions(nodes, self._answer("squeue", "--noheader", *states))

    def allocation(self, attempt: Attempt) -> SlurmAllocation:
        allocation = SlurmAllocation(attempt, self.handle, signal_for_steps(attempt.spec))
        allocation.warning_seconds = warning_seconds(attempt.spec)
        return allocation

    def granted(self, seconds: float) -> float:
        return -(-seconds // 60) * 60  # whole minutes

    def cause_in_log(self, text: str) -> Optional[str]:
        return replies.cause_in_log(text)

    def cause_of_warning(self, job: ListedJob, spec: Spec) -> Optional[str]:
        with contextlib.suppress(OffsiteError):
            if re.search(r"\bPreemptTime=\d", self._answer("scontrol", "show", "job", job.id)):
                return "preempted"
        return "time_limit" if warning_seconds(spec) and job.state == "RUNNING" else None

    def join(self, spec: Spec, job_id: str, host: str, words: Sequence[str], terminal: bool) -> List[str]:
        srun = self.commands.find("srun")
        if not srun:
            return super().join(spec, job_id, host, words, terminal)
        if "_" in job_id:
            # srun takes only an element's own number.
            job_id = self._answer("squeue", "--noheader", "--jobs=" + job_id, "--format=%A").strip()
        site = [f"{k}={v}" for k, v in self.commands.env.items() if re.match(r"SLURM_(CONF|CLUSTERS)", k)]
        step = [*one_task_on(host, spec, srun), *self._call("srun")[1:], "--jobid=" + job_id]
        return ["env", "-u", CLUSTERS_VARIABLE, *site, *step, "--pty" if terminal else "--unbuffered", *words]

    def _answer(self, tool: str, *options: str) -> str:
        return self.commands.answer(*self._call(tool), *options)

    def _call(self, tool: str) -> List[str]:
        named = self.cluster and self.names_cluster and not self.target["cluster_command"]
        cluster = self.cluster if named else self.commands.env.get(CLUSTERS_VARIABLE) if tool == "sacct" else None
        return [tool, f"--clusters={cluster}"] if cluster else [tool]


def may_preempt(configuration: Optional[str]) -> bool:
    """False only if slurm.conf, with the files that it includes, can be read and turns no preemption on."""
    paths = [configuration or ""]
    for path in paths:
        text = re.sub("#.*", "", files.text_or_empty(path))
        if not os.access(path, os.R_OK) or re.search(r'(?i)\bPreemptType\s*=\s*"?(?!"|preempt/none|none)\S', text):
            return True
        for name in re.findall(r"(?im)^\s*include\s+(\S+)", text):
            pattern = os.path.join(os.path.dirname(paths[0]), name)
            paths += [each for each in glob.glob(pattern) or [pattern] if each not in paths]
    return False


SCHEDULER = Slurm

"""The commands of PBS Pro and OpenPBS, of Torque, and of the sites that put Torque's in front of Slurm."""

import contextlib
import os
import re
from typing import List, Optional, Sequence

from offsite.agent.schedulers.batch.allocation import BatchAllocation
from offsite.agent.schedulers.batch.interface import BatchRequest, Slot
from offsite.agent.schedulers.batch.job_evidence import BatchHandle
from offsite.agent.schedulers.batch.listing import ENDED, ListedJob, Partition
from offsite.agent.schedulers.commands import Commands, no_answer
from offsite.agent.schedulers.detection import GRID_ENGINE_VERSION
from offsite.backends.slurm.agent.allocation import SlurmAllocation
from offsite.backends.slurm.agent.common import CLUSTERS_VARIABLE, CommonHandle, SlurmKeys, SlurmOrPbs, array_range
from offsite.backends.slurm.agent.scheduler import Slurm
from offsite.shared.commands.scheduler_options import Option
from offsite.shared.errors import UnreachableError, UsageError
from offsite.shared.host import user_name
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import Spec

from . import replies
from .allocation import PbsAllocation
from .replies import ids_called, number_of
from .request import OVER_SLURM, PRO, TORQUE, as_ranges, is_dependency, pbs_request

_FORMS = {"pro": PRO, "pbspro": PRO, "openpbs": PRO, "torque": TORQUE, "slurm": OVER_SLURM}
_ALREADY_OVER = r"(?im).*(unknown job|has finished|invalid for (state|finished)).*"
_SWAP = "module swap cluster/{{cluster}} || module load cluster/{{cluster}}"


class PbsKeys(SlurmKeys):
    pbs_form: Optional[str]


class PbsHandle(CommonHandle):
    form: str


class Pbs(SlurmOrPbs):
    target: PbsKeys
    handle: Optional[PbsHandle]
    submit_tool = "qsub"
    marker = "#PBS"
    export_option = "-v"
    hold_option = Option("-h")
    _form: Optional[str] = None

    @property
    def form(self) -> str:
        if self.handle:
            return self.handle["form"]
        if self._form is None and self.target["pbs_form"]:
            if self.target["pbs_form"] not in _FORMS:
                raise UsageError("There is no such `pbs_form`.", self.target["pbs_form"], "Use pro, torque or slurm.")
            self._form = _FORMS[self.target["pbs_form"]]
        if self._form is None:
            version = self.commands.ask("qstat", "--version").words
            grid_engine = re.search(GRID_ENGINE_VERSION, version)
            if grid_engine:
                hint = 'Give the target kind = "sge".'
                evidence = version[grid_engine.start() :].splitlines()[0]
                raise UsageError("This host's qsub is Grid Engine's, not PBS's.", evidence, hint, "no_scheduler")
            self._form = replies.form_in(version)
        return self._form

    @property
    def slurm(self) -> Optional[Slurm]:
        """The scheduler behind the commands, if users may ask it. It knows why jobs wait and end, and they do not."""
        if self.form != OVER_SLURM or not all(map(self.commands.find, ("squeue", "scancel", "sinfo"))):
            return None
        behind = Slurm(self.target)
        behind._commands, behind.names_cluster = self.commands, False
        return behind

    def has_arrays(self) -> bool:
        return self.form != OVER_SLURM or self.slurm is not None

    def deletes_dependants(self) -> bool:
        return self.form != OVER_SLURM

    def open_commands(self) -> Commands:
        # On the login node, the cluster is the one that the user has swapped to.
        self.cluster = self.cluster or _loaded_cluster(os.environ.get("LOADEDMODULES", ""))
        commands = self.commands_for_cluster(True, _SWAP)
        self.cluster = self.cluster or _loaded_cluster(commands.env.get("LOADEDMODULES", ""))
        return commands

    def extend_handle(self, handle: BatchHandle) -> PbsHandle:
        clusters, preempts = self.commands.env.get(CLUSTERS_VARIABLE, ""), bool(self.slurm and self.slurm.may_preempt())
        return {**handle, "steering": clusters, "form": self.form, "preempts": preempts}

    def request(self, spec: Spec) -> BatchRequest:
        return pbs_request(spec, self.form, self.target["gpu_flag"])

    def job_options(self, asked: List[Option], slot: Slot) -> List[Option]:
        kept = [option for option in asked if not (slot.after and is_dependency(option))]
        options = [Option("-N", f"{slot.name}.{slot.tag}"), *kept]
        log = slot.tag + ".log"
        if len(slot.indices) > 1:
            options.append(Option("-J" if self.form == PRO else "-t", array_range(slot)))
            log += {PRO: "-^array_index^", TORQUE: "", OVER_SLURM: "-%a"}[self.form]
        if slot.after:
            arrays = [job_id for job_id in slot.after if self.form == TORQUE and "[]" in job_id]
            kinds = {"afterany": [job_id for job_id in slot.after if job_id not in arrays], "afteranyarray": arrays}
            options.append(Option("-W", "depend=" + ",".join(":".join([k, *ids]) for k, ids in kinds.items() if ids)))
        # PBS Pro refuses an array that may not be rerun. A rerun finds its attempt started, and exits.
        rerun = [] if len(slot.indices) > 1 and self.form == PRO else [Option("-r", "n")]
        return [*options, Option("-j", "oe"), Option("-o", log), *rerun]

    def accepted(self, stdout: str) -> Optional[str]:
        job_id = replies.parse_submission(stdout)
        return job_id and (number_of(job_id).rstrip("[]") if self.form == OVER_SLURM else job_id)

    def look_up(self, slot: Slot) -> Optional[str]:
        if self.slurm:
            return self.slurm.look_up(slot)
        if self.form == OVER_SLURM:
            jobs = replies.parse_jobs(self.commands.ask("qstat", "-f").stdout, self.form)
            return next((job.id for job in jobs if job.tag == slot.tag and job.phase != ENDED), None)
        ids = self.commands.answer("qselect", "-u", user_name(os.getuid()), "-N", f"{slot.name}.{slot.tag}").split()
        return re.sub(r"\[\d+\]", "[]", ids[0]) if ids else None

    def list_jobs(self, ids: Sequence[str], history: bool) -> List[ListedJob]:
        jobs: List[ListedJob] = []
        if self.slurm:
            try:
                jobs = self.slurm.list_jobs(ids, history)
            except UnreachableError as error:
                # A site may keep its users from squeue. An element of an array has no id that qstat knows.
                if not error.evidence or "contact" in error.evidence or any("_" in job_id for job_id in ids):
                    raise
            listed = {job.id for job in jobs}
            ids = [job_id for job_id in ids if job_id not in listed and "_" not in job_id]
        return jobs + (self._qstat(ids, history) if ids else [])

    def remove(self, ids: Sequence[str]) -> None:
        if self.slurm and any("_" in job_id for job_id in ids):
            self.slurm.remove(ids)
            return
        if self.form != PRO:
            self._qdel(*ids)
            return
        # The server of OpenPBS 23.06 can crash when one qdel names several elements.
        spans = as_ranges(ids)
        for span in spans:
            self._qdel(span)
        # A range can leave elements running.
        in_ranges = sorted(set(ids).difference(spans))
        for job in self._qstat(in_ranges, history=False) if in_ranges else ():
            if job.phase != ENDED:
                self._qdel(job.id)

    def set_held(self, ids: Sequence[str], held: bool) -> None:
        if self.slurm:
            self.slurm.set_held(ids, held)
        else:
            self.commands.answer("qhold" if held else "qrls", *ids)

    def partitions(self) -> List[Partition]:
        if self.slurm:
            return self.slurm.partitions()
        nodes, queues = self.commands.answer("pbsnodes", "-a"), self.commands.answer("qstat", "-f", "-Q")
        return replies.parse_partitions(nodes, queues)

    def allocation(self, attempt: Attempt) -> BatchAllocation:
        if self.form == OVER_SLURM and "SLURM_JOB_ID" in os.environ:
            return SlurmAllocation(attempt, self.handle)
        return PbsAllocation(attempt, by_name=self.form == TORQUE)

    def granted(self, seconds: float) -> float:
        return Slurm(self.target).granted(seconds) if self.form == OVER_SLURM else super().granted(seconds)

    def cause_in_log(self, text: str) -> Optional[str]:
        return replies.cause_in_log(text) or Slurm(self.target).cause_in_log(text)

    def cause_of_warning(self, job: ListedJob, spec: Spec) -> Optional[str]:
        return self.slurm.cause_of_warning(job, {**spec, "script_text": None}) if self.slurm else None

    def join(self, spec: Spec, job_id: str, host: str, words: Sequence[str], terminal: bool) -> List[str]:
        join = self.slurm.join if self.slurm else super().join
        return join(spec, job_id, host, words, terminal)

    def _qdel(self, *ids: str) -> None:
        reply = self.commands.ask("qdel", *ids)
        if reply.status and re.sub(_ALREADY_OVER, "", reply.words).strip():
            raise no_answer("qdel", reply)

    def _qstat(self, ids: Sequence[str], history: bool) -> List[ListedJob]:
        # Never -x first: where history is off, it answers nothing even for a running job.
        words = ["-f", *(["-t"] if any("[" in job_id for job_id in ids) else [])]
        reply = self.commands.ask("qstat", *words, *ids)
        jobs = replies.parse_jobs(reply.stdout, self.form)
        finished = ids_called(reply.stderr, "has finished")
        gone = finished | ids_called(reply.stderr, "Unknown Job") | replies.forgotten_ids(reply.stdout)
        missing = [n for n in ids if number_of(n) not in gone | {number_of(job.id) for job in jobs}]
        # A missing row proves nothing, except with Slurm's qstat, which never says more.
        if missing and not (self.form == OVER_SLURM and reply.status in (0, 153) and not reply.stderr.strip()):
            if reply.status or len(ids) == 1:
                raise no_answer("qstat", reply)
            jobs += [job for job_id in missing for job in self._qstat([job_id], history)]
        if history and finished:
            with contextlib.suppress(UnreachableError):
                text = self.commands.ask("qstat", "-x", *words, *(n for n in ids if number_of(n) in finished)).stdout
                jobs += replies.parse_jobs(text, self.form)
        return jobs


def _loaded_cluster(modules: str) -> Optional[str]:
    match = re.search(r"(?:^|:)cluster/([^:]+)", modules)
    return match.group(1) if match else None


SCHEDULER = Pbs

"""Queues one launch: an array for its runs, and after it one more for each further attempt.

An element of an array has one run, or a pack of trials that share its GPU.
"""

import contextlib
import os
import re
import time
from typing import List, Optional, Sequence, Tuple

from offsite.agent.schedulers.base import keeper_command
from offsite.shared import files, host
from offsite.shared.commands.scheduler_options import Option, clock
from offsite.shared.errors import BusyError, OffsiteError, UnreachableError, UsageError
from offsite.shared.schema import Spec
from offsite.shared.tools import Reply

from . import packing
from .interface import BatchInterface, Slot
from .job_evidence import BatchHandle, launch_folder
from .job_script import in_login_shell, job_script
from .listing import launch_tag

LARGEST_ARRAY = 1000
_NO_CONTACT = (r"timed out|connect|[Uu]nable to contact|[Cc]ommunication", UnreachableError, "Try again later.")
_OTHER = (r"", UsageError, "See the script with --dry-run. `scheduler_args` adds what the site requires.")


class ArrayRefusedError(Exception):
    pass


class BatchSubmission:
    def __init__(
        self, scheduler: BatchInterface, specs: Sequence[Spec], folders: Sequence[str], needed: Optional[List[str]]
    ) -> None:
        """`needed` are the jobs that it comes after. With None it is held, and offsite does the waiting."""
        self.scheduler, self.specs, self.folders = scheduler, specs, folders
        pack_size, runs = packing.pack_size(specs), range(len(specs))
        self.packs = [runs[start : start + pack_size] for start in runs[::pack_size]]
        self.spec = packing.job_spec(specs)
        self.request = scheduler.request(self.spec)
        self.notices = [*self.request.notices, *packing.notices(specs)]
        self.folder = launch_folder(self.spec)
        if "%" in self.folder:
            fact = "A scheduler reads % in a log's path as a pattern."
            raise UsageError(fact, self.folder, "Choose a `root` without it.", "bad_value")
        self.links = self.spec["last_attempt"] - self.spec["first_attempt"] + 1
        self.size = min(len(self.packs), LARGEST_ARRAY if scheduler.has_arrays() else 1)
        self.parts: List[Tuple[range, List[str]]] = []  # the packs of each array, and the ids of its chain
        self.is_held = needed is None or self._displaces_own_dependency(needed)
        self.needed = needed if needed and not self.is_held else []
        if self.is_held and not scheduler.hold_option:
            name = self.spec["needs"][0]["name"]
            fact = f"--needs {name} does not work on this target, whose scheduler cannot hold a job for that run."
            raise UsageError(fact, "", f"Run `offsite wait {name}` first.", "unsupported")

    def render(self) -> str:
        return self._job(range(self.size), 0, 0, self.needed)[2]

    def queue(self) -> List[BatchHandle]:
        """A handle for each run. No job gets past `allocate` until its handle is recorded."""
        files.make_private_folder(self.folder)
        start = 0
        while start < len(self.packs):
            packs = range(start, min(start + self.size, len(self.packs)))
            try:
                self._queue_part(packs)
                start = packs.stop
            except ArrayRefusedError:
                # Sites limit arrays in several ways, and not all of them can be asked.
                self.size = (len(packs) + 1) // 2
        cluster, name = self.scheduler.cluster, self.request.name
        handle = BatchHandle(cluster=cluster, name=name, at=time.time(), part=0, jobs=[], index=None)
        handle = self.scheduler.extend_handle({**handle, "held": True} if self.is_held else handle)
        handles: List[BatchHandle] = []
        for part, (packs, ids) in enumerate(self.parts):
            for index, pack in zip(self._indices(packs), self.packs[packs.start : packs.stop]):
                own: BatchHandle = {**handle, "part": part, "jobs": ids, "index": index if len(packs) > 1 else None}
                if len(pack) > 1:
                    own["pack"] = [self.specs[run]["name"] for run in pack]
                handles += [own.copy() for _ in pack]
        return handles

    def queued(self) -> List[str]:
        return [job_id for _, ids in self.parts for job_id in ids][::-1]

    def _displaces_own_dependency(self, needed: List[str]) -> bool:
        """A job has one dependency, and the user may have given it in `scheduler_args`."""
        alone = Slot(self.request.name, "", range(1), None, [])
        options = [self.scheduler.job_options(self.request.options, s) for s in (alone, alone._replace(after=needed))]
        return not set(options[0]).issubset(options[1])

    def _indices(self, packs: range) -> range:
        return range(self.scheduler.first_index, self.scheduler.first_index + len(packs))

    def _queue_part(self, packs: range) -> None:
        part = len(self.parts)
        parallel = self.spec["job"]["parallel"]
        # A throttle holds within one array, so only as many arrays run at once as fit under it.
        largest = max([len(packs)] + [len(each) for each, _ in self.parts])
        at_once = max(1, parallel // largest) if parallel else part + 1
        before = list(self.parts[part - at_once][1]) if part >= at_once else []
        ids: List[str] = []
        self.parts.append((packs, ids))
        try:
            for link in range(self.links):
                ids.append(
                    self._hand_over(*self._job(packs, part, link, ids or before or self.needed), may_split=not ids)
                )
        finally:
            if not ids:
                self.parts.pop()

    def _job(self, packs: range, part: int, link: int, after: List[str]) -> Tuple[Slot, List[Option], str]:
        parallel = self.spec["job"]["parallel"]
        tag = launch_tag(self.spec["launch"], part, link)
        throttle = parallel if parallel and parallel < len(packs) else None
        slot = Slot(self.request.name, tag, self._indices(packs), throttle, list(after))
        hold = self.scheduler.hold_option if self.is_held and not link else None
        options = self.scheduler.job_options([*self.request.options, *filter(None, [hold])], slot)
        # Over ssh the session's PATH is the site's own. On the login node it is the submitter's.
        path = self.scheduler.commands.folder
        path += os.pathsep + os.environ.get("PATH", os.defpath) if self.spec["target"]["hosts"] else ""
        words = [self._command(self.packs[number], link) for number in packs]
        commands = {index: in_login_shell(each, path) for index, each in zip(slot.indices, words)}
        directives = [f"{self.scheduler.marker} {option.text}" for option in options]
        return slot, options, job_script(directives, self.spec["root"], self.scheduler.array_index, commands)

    def _command(self, pack: range, link: int) -> List[str]:
        turns = [(self.folders[run], str(self.specs[run]["first_attempt"] + link)) for run in pack]
        if len(self.packs[0]) == 1:
            return keeper_command(*turns[0], self.spec["launch"])
        words = [word for turn in turns for word in turn]
        return host.agent_command("offsite.agent.attempt.pack", self.spec["launch"], *words)

    def _hand_over(self, slot: Slot, options: List[Option], script: str, may_split: bool) -> str:
        scheduler, name = self.scheduler, slot.tag + ".sh"
        files.replace_bytes(os.path.join(self.folder, name), os.fsencode(script), sync=False)
        files.touch(os.path.join(self.folder, "submitting"))
        lists = [option.value or "" for option in options if option.name == scheduler.export_option]
        exported = [item.partition("=")[0] for item in ",".join(lists).split(",")]
        env = scheduler.commands.submitter_variables(self.spec["job"]["secrets"], exported)
        words = scheduler.submit_command(name, [word for option in options for word in option.words])
        try:
            reply = scheduler.commands.run(words, env, self.folder)
        except UnreachableError as error:
            reply = Reply(1, "", error.fact + " The request timed out.")
        job_id = scheduler.accepted(reply.stdout) if reply.status == 0 else None
        if job_id:
            self.notices += [line for line in reply.stderr.splitlines() if line.strip() and line not in self.notices]
            return job_id
        if may_split and len(slot.indices) > 1 and re.search(scheduler.array_refusal, reply.words):
            raise ArrayRefusedError
        # A busy controller can report a failure for a job that it took.
        with contextlib.suppress(UnreachableError):
            job_id = scheduler.look_up(slot)
        if job_id:
            return job_id
        raise self._refusal(reply)

    def _refusal(self, reply: Reply) -> OffsiteError:
        tool, said = self.scheduler.submit_tool, self.scheduler.complaint(reply.words)
        if reply.status == 0:
            return OffsiteError(f"{tool} named no job, and none is queued.", said, "Try again.", "no_job_id")
        refusals = [_NO_CONTACT, *self.scheduler.refusals, _OTHER]
        kind, cure = next((kind, cure) for pattern, kind, cure in refusals if re.search(pattern, said))
        if kind is UnreachableError:
            fact = "The scheduler did not confirm the job. If it appears after all, it will exit at once."
            return UnreachableError(fact, said, cure, "no_answer")
        offered = self._inventory() if kind is UsageError else ""
        # A refusal is the site's answer, not a mistake on the command line.
        error = BusyError if kind is BusyError else OffsiteError
        return error(f"{tool} refused the job.", said, "\n".join(filter(None, (cure, offered))), "refused")

    def _inventory(self) -> str:
        lines = [
            f"  {each['name']}: {each['nodes']} nodes, {each['gpus_total']} GPUs"
            + (f" ({each['gpu_type']})" if each["gpu_type"] else "")
            + (", up to " + clock(each["time_limit"]) if each["time_limit"] else "")
            for each in self.scheduler.survey()["partitions"][:20]
        ]
        return "\n".join(["The cluster has:", *lines]) if lines else ""

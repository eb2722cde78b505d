"""Turns a run's settings into qsub's options. offsite's sizes are for a node, and most of Grid Engine's for a slot."""

import math
import re
from typing import List, NamedTuple, Optional, Sequence

from offsite.agent.schedulers.base import count_of
from offsite.agent.schedulers.batch.interface import BatchRequest
from offsite.agent.schedulers.batch.options import asked_keys, joined, left_out, overlay, written_options
from offsite.shared.commands.grid_options import GPU_RESOURCES, MEMORY_RESOURCES, requested, slots_in
from offsite.shared.commands.scheduler_options import Option, clock, in_units, last_value, marker_of_script
from offsite.shared.errors import UsageError
from offsite.shared.schema import Gpus, JobKeys, Spec, TargetKeys

from .site import Resource, Site

_OURS = ("-o", "-e", "-j", "-i", "-r", "-sync", "-b", "-C", "-t", "-tc", "-wd", "-hold_jid_ad", "-ckpt")
# These are dealt with in another way: by the client, by the options that every job gets, or by a notice.
_DONE = ("-cwd", "-notify", "-terse", "--array", "-S", "-V")
_READ_BY_CLIENT = ("-t", "-tc", "-wd", "-v")
_DONE_IN_SCRIPT = (*_DONE, *_READ_BY_CLIENT)
_ADDRESS_SPACE = ("h_vmem", "s_vmem", "h_data")
# Grid Engine multiplies these limits by the slots, even where it does not count them.
_LIMITS = (*_ADDRESS_SPACE, "h_rss")


class SgeKeys(TargetKeys):
    cluster_command: Optional[str]
    parallel_environment: Optional[str]
    gpu_resource: Optional[str]
    memory_resource: Optional[str]


class Asked(NamedTuple):
    request: BatchRequest
    gpus: int  # on each node


def sge_request(spec: Spec, target: SgeKeys, site: Site) -> Asked:
    return _Request(spec, target, site).build()


def gpu_names(target: SgeKeys) -> Sequence[str]:
    """What the resource that counts GPUs may be called."""
    items = [item.partition("=") for item in _pattern(target)]
    return [name for name, _, value in items if "{count}" in value] or GPU_RESOURCES


def _pattern(target: SgeKeys) -> List[str]:
    items = (target["gpu_resource"] or "").replace(",", " ").split()
    return [item if "=" in item else item + "={count}" for item in items]


class _Request:
    def __init__(self, spec: Spec, target: SgeKeys, site: Site) -> None:
        self.spec, self.target, self.site = spec, target, site
        self.nodes = spec["job"]["nodes"]
        self.script, raw = written_options(spec, "#$", "-l")
        if last_value(raw, "-t"):
            hint = "Write it as --array=1-10, which offsite runs as a sweep."
            raise UsageError(
                "`scheduler_args` cannot have -t, because offsite makes the arrays.", "", hint, "bad_value"
            )
        # A script's dependency names jobs of the day when it was written.
        unwanted = [o for o in self.script if o.name in (*_OURS, "-hold_jid") and o.name not in _DONE_IN_SCRIPT]
        self.notices = left_out(unwanted + [option for option in raw if option.name in _OURS])
        # Such a script's keys, array and folder were read from its lines for the other scheduler.
        self.is_for_two = bool(self.script) and marker_of_script(spec["script_text"] or "") != "#$"
        if self.is_for_two and any(option.name in _READ_BY_CLIENT for option in self.script):
            unread = ", ".join(option.text for option in self.script if option.name in _READ_BY_CLIENT)
            self.notices.append(f"Left out, because the script's lines for another scheduler come first: {unread}")
        if Option("-V") in self.script + raw:
            self.notices.append(
                "-V is left out: your shell's variables are not sent. Pass them with --env or --secret."
            )
        self.raw = [option for option in raw if option.name not in (*_OURS, *_DONE)]
        # Without `-w e`, a job that no queue can ever take would wait for ever.
        kept = [option for option in self.script if option.name not in (*_OURS, *_DONE_IN_SCRIPT, "-hold_jid")]
        self.options = overlay([Option("-w", "e")], kept, _subject)

    def build(self) -> Asked:
        anew = ("gpus", "cpus", "nodes", "memory", "time") if self.is_for_two else ()
        job = asked_keys(self.spec, self.script, anew)
        slots = self._place(job)
        if slots != slots_in(self.script):  # what the script asks for each slot would grow with them
            job = asked_keys(self.spec, self.script, ("gpus", "memory", *anew))
        if job["gpus"]:
            self._ask_for_gpus(job["gpus"], slots)
        if job["memory"]:
            self._ask_for_memory(job["memory"], slots)
        if job["time"]:
            self._replace(["h_rt", "s_rt"], ["h_rt=" + clock(job["time"])])
        if job["qos"]:
            self.notices.append("`qos` has no effect, because Grid Engine has none. Use `partition` or `account`.")
        named = [option for option in (Option("-q", job["partition"]), Option("-P", job["account"])) if option.value]
        self.options = overlay(overlay(self.options, named, _subject), self.raw, _subject)
        gpus = self._gpus_given(slots)
        name = last_value(self.options, "-N") or self.spec["name"].partition("/")[0]
        name = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:40]
        options = joined([option for option in self.options if option.name != "-N"], "-l")
        return Asked(BatchRequest(name if name[0].isalpha() else "run" + name, options, self.notices), gpus)

    def _place(self, job: JobKeys) -> int:
        """Returns the slots on each node."""
        named, written = self.target["parallel_environment"], last_value(self.script, "-pe")
        cpus = self.spec["job"]["cpus"] or 1
        if last_value(self.raw, "-pe"):
            return max(1, slots_in(self.raw) // self.nodes)
        if written and self.nodes == 1:
            if job["cpus"]:
                self.options = overlay(self.options, [Option("-pe", f"{written.split()[0]} {cpus}")], _subject)
            return slots_in(self.options)
        if not named and cpus == self.nodes == 1:
            return 1
        environment, slots = self.site.place(named, self.nodes, cpus)
        if slots != cpus:
            self.notices.append(
                f"The job gets {slots} CPUs on each node, as the parallel environment {environment} does."
            )
        self.options = overlay(self.options, [Option("-pe", f"{environment} {slots * self.nodes}")], _subject)
        return slots

    def _ask_for_gpus(self, gpus: Gpus, slots: int) -> None:
        names, count = gpu_names(self.target), count_of(gpus)
        written = [name for name in requested(self.script) if name in names]
        items = _pattern(self.target) if count else []
        if count and not items:
            found = self.site.first_of(written or names)
            if not found:
                raise self.site.lacks("offsite cannot tell how this cluster is asked for GPUs.", "gpu_resource")
            items = [found.name + "={count}"]
        if count and gpus["type"] and "{type}" not in "".join(items):
            self.notices.append(
                f"The job may get any type of GPU, because Grid Engine has no common word for {gpus['type']}. "
                "Choose it by `partition`, or put {type} in `gpu_resource`."
            )
        words = []
        for name, _, value in (item.partition("=") for item in items if gpus["type"] or "{type}" not in item):
            if "{count}" in value:
                value = value.replace(
                    "{count}", self._gpu_amount(self.site.resource(name, "gpu_resource"), count, slots)
                )
            words.append(f"{name}={value}".replace("{type}", gpus["type"] or ""))
        self._replace([*names, *GPU_RESOURCES], words)

    def _gpu_amount(self, resource: Resource, count: int, slots: int) -> str:
        if resource.counted == "JOB" and self.nodes > 1:
            fact = f"The cluster counts {resource.name} only on a job's first node, so the others would have no GPUs."
            raise UsageError(fact, "", "Use one node, or a `gpu_resource` that counts for each slot.", "unsupported")
        if resource.kind == "BOOL":
            if count > 1:
                self.notices.append(
                    f"warning: {resource.name} is only yes or no on this cluster, so it does not reserve {count} GPUs. "
                    f"If the site's guide says so, add `-pe gpu {count}` to `scheduler_args`."
                )
            return "true"
        if resource.counted != "YES":
            return str(count)
        if count % slots and resource.kind not in ("INT", "DOUBLE"):
            fact = f"The cluster gives each CPU a whole number of {resource.name}, so {slots} cannot share {count}."
            raise UsageError(fact, "", f"Use --cpus {count}.", "unsupported")
        # Rounded down, or the parts would add up to more than a node has.
        return f"{count * 10**6 // slots / 10**6:.12g}"

    def _ask_for_memory(self, size: int, slots: int) -> None:
        named = self.target["memory_resource"]
        names = [named] if named else [name for name in requested(self.script) if name in MEMORY_RESOURCES]
        resources = [self.site.resource(name, "memory_resource") for name in names]
        resources = resources or list(filter(None, [self.site.first_of(MEMORY_RESOURCES)]))
        if not resources:
            raise self.site.lacks("offsite cannot tell how this cluster is asked for memory.", "memory_resource")
        words = []
        for name, _, counted in resources:
            is_per_slot = counted == "YES" or (counted == "NO" and name in _LIMITS)
            words.append(name + "=" + in_units(math.ceil(size / slots) if is_per_slot else size, "M", "G"))
        if all(each.counted == "NO" and each.name not in _LIMITS for each in resources):
            self.notices.append(f"The cluster does not count {resources[0].name}, so other jobs may use that memory.")
        self._replace(MEMORY_RESOURCES, words)

    def _gpus_given(self, slots: int) -> int:
        """A script or `scheduler_args` may ask in the site's own way."""
        asked, count = requested(self.options), count_of(self.spec["gpus"])
        name = next((name for name in gpu_names(self.target) if re.fullmatch(r"\d*\.?\d+", asked.get(name, ""))), None)
        if name and name in self.site.resources():
            times = slots if self.site.resources()[name].counted == "YES" else 1
            given = math.ceil(round(float(asked[name]) * times, 2))
            if given != count and times > 1:
                self.notices.append(
                    f"The cluster counts {name} for each of the {slots} slots, so the job has {given} GPUs."
                )
            count = given
        for limit in (limit for limit in _ADDRESS_SPACE if limit in asked and count):
            self.notices.append(
                f"warning: {limit} limits address space, of which CUDA takes far more than it uses of memory. If CUDA "
                "fails to start, ask for much more, or set the target's `memory_resource` to another."
            )
        return count

    def _replace(self, names: Sequence[str], items: List[str]) -> None:
        kept = [option for option in self.options if _subject(option) not in ["-l " + name for name in names]]
        self.options = overlay(kept, [Option("-l", item) for item in items], _subject)


def _subject(option: Option) -> str:
    return option.name + (" " + (option.value or "").partition("=")[0] if option.name == "-l" else "")

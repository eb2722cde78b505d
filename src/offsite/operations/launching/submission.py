"""Sends one launch to chosen hosts: the code, the data, and the request to start."""

import contextlib
import functools
import json
import os
import posixpath
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from msgspec.structs import replace

from offsite.channel import requests
from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import all_of
from offsite.channel.reporter import Reporter
from offsite.config.flags import merge
from offsite.config.keys import Job
from offsite.config.project import Project
from offsite.config.targets import target_record
from offsite.operations.inputs.data import copy_versions, data_paths, send_data
from offsite.operations.inputs.dependency_files import dependency_files
from offsite.operations.inputs.environments import before_launch, choose_environment, default_index, paths_beside
from offsite.operations.inputs.git import TreeQuery
from offsite.operations.inputs.snapshot import Snapshot, send_snapshot, take_snapshot
from offsite.operations.planning.inputs import wanted_inputs
from offsite.operations.planning.resolved_job import ResolvedJob, job_record, read_secrets, sent_name, under_root
from offsite.operations.planning.script_check import check_script
from offsite.operations.runs import names
from offsite.operations.runs.find import LocatedRun, accept, runs_named
from offsite.operations.runs.workspace import Workspace, bucket_of
from offsite.shared.calls import CALLS, is_call
from offsite.shared.errors import OffsiteError, UnreachableError, UsageError
from offsite.shared.replies import Launched, RunDraft
from offsite.shared.schema import (
    BEING_SUBMITTED,
    HOLD_COMMAND,
    STORE_ACCESS,
    BatchScript,
    CodeFields,
    Git,
    Gpus,
    LaunchFields,
    Location,
    Original,
    PlannedRun,
    RankGroupSpec,
    Spec,
    Table,
)

from .placement import Candidate

if TYPE_CHECKING:
    from .needs import Prerequisites

LISTED_PATHS = 200


class LaunchSubmission:
    def __init__(self, workspace: Workspace, reporter: Reporter, fresh: bool) -> None:
        self.workspace, self.project, self.reporter, self.fresh = workspace, workspace.project, reporter, fresh
        self.kept: Spec | None = None  # of a run that is resumed with its own code
        self.earlier: Spec | None = None  # of a run that is resumed or repeated, whose inputs it keeps
        self.original: Original | None = None
        self._repeated: LocatedRun | None = None
        self.subfolder = self.project.subfolder
        self.begun: TreeQuery | None = None  # for the first snapshot
        self.launch = names.new_id()
        self.sent: list[int] = []  # the size of each file of code
        self.environment: str | None = None
        self.gpus: Gpus | None = None
        self.notices: list[str] = []
        self._snapshots: dict[str, Snapshot | None] = {}
        self._delivered: dict[Endpoint, LaunchFields] = {}
        self._prerequisites: dict[str, Prerequisites] = {}
        self._secrets: dict[str, dict[str, str]] = {}
        self._bucket_notices: dict[str, list[str]] = {}
        self._has_left_data = False

    def repeat(self, run: LocatedRun, spec: Spec, original: Original) -> None:
        """The code, the data and the inputs come from that run's host."""
        self.kept = self.earlier = spec
        self._repeated, self.original, self.subfolder = run, original, spec["subfolder"]

    def prerequisites(self, resolved: ResolvedJob, name: str) -> "Prerequisites | None":
        job = resolved.job
        key = repr((job.needs, job.inputs, job.vars))
        if (job.needs or job.inputs) and key not in self._prerequisites:
            from .needs import Prerequisites

            self._prerequisites[key] = Prerequisites(self.workspace, resolved, name, self.earlier)
        return self._prerequisites.get(key)

    def snapshot(self, resolved: ResolvedJob) -> Snapshot | None:
        job = resolved.job
        left_out = job.data, job.inputs, job.env_file
        key = repr((job.ref, job.in_place, left_out, job.config, job.requirements, job.cwd, job.command))
        if key not in self._snapshots:
            script, calls = resolved.request.script, resolved.request.calls
            not_code = calls.leave_out if calls else ()
            begun, self.begun = self.begun, None
            self._snapshots[key] = None if self.kept else snapshot_for(job, self.project, script, not_code, begun)
        return self._snapshots[key]

    def secrets(self, resolved: ResolvedJob) -> dict[str, str]:
        """Read once, so that a trial that moves later does not get what an `env_file` holds by then."""
        job = resolved.job
        key = repr((job.secrets, job.env_file, job.env, job.notify))
        if key not in self._secrets:
            self._secrets[key] = read_secrets(job, self.project)
        return self._secrets[key]

    def check_bucket(self, resolved: ResolvedJob, runs: int = 1) -> list[str]:
        """Once for each target. Returns the notices that apply if it is chosen."""
        name = resolved.target.name
        if name not in self._bucket_notices and bucket_of(resolved.target):
            from .buckets import check_bucket

            self._bucket_notices[name] = check_bucket(self.workspace, resolved, runs)
        return self._bucket_notices.get(name, [])

    def _host_secrets(self, resolved: ResolvedJob) -> dict[str, str]:
        """The job's, and the keys to its bucket, which the job does not get."""
        if not (keys := bucket_of(resolved.target)):
            return self.secrets(resolved)
        return {**self.secrets(resolved), STORE_ACCESS: json.dumps(self.workspace.bucket(keys).access())}

    def check_script(self, resolved: ResolvedJob, continues: bool) -> None:
        self.notices += check_script(resolved, self.snapshot(resolved), self.project.root, self.subfolder, continues)

    def note_move(self, arrived: LocatedRun, from_bucket: bool) -> None:
        """A move from a host brings the run's own versions of its data, which the next attempt then uses."""
        self._has_left_data |= from_bucket
        if self.earlier and self.earlier["data"]:
            spec = arrived.spec()
            self.earlier = {**self.earlier, "place": spec["place"], "data": spec["data"]}

    def common(self, resolved: ResolvedJob, endpoint: Endpoint, scheduler: str, gpus: Gpus | None) -> LaunchFields:
        request, script, target = resolved.request, resolved.request.script, resolved.target
        snapshot, code = self.snapshot(resolved), self._code(resolved)
        checkout = Path(snapshot.top) if snapshot else None
        job, self.environment = choose_environment(
            resolved.job, target, code["dependency_files"], self.project.root, code["subfolder"], self.kept, checkout
        )
        self.gpus = gpus
        self.notices += self.check_bucket(resolved)
        given = merge(merge(request.table, request.table.get("per_target", {}).get(target.name, {})), request.flags)
        return {
            **code,
            "project": self.project.name,
            "launch": self.launch,
            "place": endpoint.location(),
            "scheduler": scheduler,
            "job": job_record(job),
            "target": target_record(target),
            "request": {
                "job_name": request.job_name,
                "table": _less_grid(request.table),
                "flags": _less_grid(request.flags),
                "arguments": request.arguments,
                "script": script,
            },
            "command": resolved.command,
            "command_name": os.path.basename(script["path"]) if script else names.command_name(resolved.command),
            "script": script["path"] if script else None,
            "script_text": script["text"] if script else None,
            "from_script": [key for key in script["keys"] if key not in given] if script else [],
            "calls_srun": resolved.calls_srun,
            "excerpts": request.excerpts,
            "vars": job.vars,
            "words": {},
            "config_text": None,
            "gpus": gpus,
            "data": {},
            "needs": [],
            "inputs": {},
            "original": self.original,
            "default_index": default_index() if self.environment else None,
            "guessed_requirements": job.requirements != resolved.job.requirements,
            "rank": 0,
            "gang": {},
            "pool": [],
        }

    def start(
        self,
        host: Candidate,
        planned: list[PlannedRun],
        may_queue: bool,
        parallel: int | None = None,
        pool: Sequence[Location] = (),
    ) -> list[LocatedRun]:
        common = _for_portion(self.deliver(host, planned[0]), parallel, pool)
        if host.resolved.job.nodes > 1:
            common = {**common, "gang": {"token": os.urandom(16).hex()}}
        return accept(self.workspace, host.endpoint, self._request(host, common, planned, may_queue)["statuses"])

    def join(self, host: Candidate, first: Candidate, trial: PlannedRun, run: LocatedRun, shares_scratch: bool) -> None:
        """Lets a host take from the list of trials that `first` has recorded on their shared disk."""
        theirs = self._delivered[first.endpoint]
        if shares_scratch:
            common = self._like(theirs, host, theirs["data"], trial)
        else:
            host.probe["snapshots"] = [theirs["snapshot"] or ""]
            common = self.deliver(host, trial)
        prerequisites = self.prerequisites(host.resolved, run.group)
        if prerequisites and prerequisites.needs_on(host.endpoint) != theirs["needs"]:
            raise OffsiteError(f"It does not see the runs that {run.group} needs as {first.endpoint.host} does.")
        request = requests.pools.join(ref=run.ref, place=common["place"], data=common["data"], fresh=self.fresh)
        self.workspace.channel(host.endpoint).call(request)

    def deliver_from(self, run: LocatedRun, first: Candidate, host: Candidate, trial: PlannedRun) -> None:
        """As `deliver`, but from the host where `run` waits, because the working tree may have changed since."""
        if host.endpoint in self._delivered:
            return
        spec, there = run.spec(), self.workspace.channel(host.endpoint)
        if spec["snapshot"]:
            self._copy_code(run, spec, host)
        with contextlib.closing(self.workspace.client.connect(run.endpoint)) as channel:
            store, bwlimit = host.probe["data_store"], host.resolved.job.bwlimit
            data = copy_versions(channel, there, spec["data"], store, self.reporter, bwlimit) if spec["data"] else {}
        if gone := sorted(spec["data"].keys() - data.keys()):
            raise OffsiteError(f"The data {gone[0]} is no longer on {run.endpoint.host}.")
        there.call(requests.status.hello())  # all has arrived
        self._like(self._delivered[first.endpoint], host, data, trial)

    def start_moved(self, host: Candidate, planned: list[PlannedRun], parallel: int | None, move: str) -> None:
        common = _for_portion(self._delivered[host.endpoint], parallel, [host.endpoint.location()])
        secrets = self._host_secrets(host.resolved)
        request = requests.pools.arrive(move=move, common=common, runs=planned, secrets=secrets, fresh=self.fresh)
        self.workspace.channel(host.endpoint).call(request)

    def _like(self, theirs: LaunchFields, host: Candidate, data: dict[str, str], trial: PlannedRun) -> LaunchFields:
        """For a host that has been given the code and the data of another."""
        common: LaunchFields = {**theirs, "place": host.endpoint.location(), "data": data}
        self.workspace.remember(host.resolved.provider, host.endpoint)
        draft: RunDraft = {**common, **trial}
        before_launch(self.workspace.channel(host.endpoint), draft, self.reporter, self.secrets(host.resolved))
        self._delivered[host.endpoint] = common
        return common

    def start_ranks(self, hosts: Sequence[Candidate], planned: PlannedRun) -> list[LocatedRun]:
        """One run on several plain hosts: all of them, or none."""
        commons = all_of(lambda host: self.deliver(host, planned), hosts)
        group: RankGroupSpec = {"token": os.urandom(16).hex(), "places": [host.endpoint.location() for host in hosts]}
        reply = self._request(hosts[0], {**commons[0], "gang": group}, [planned], may_queue=False)
        (run,) = accept(self.workspace, hosts[0].endpoint, reply["statuses"])
        if run.status["ended"]:
            return [run]
        group.update(reply["gang"])
        follower: PlannedRun = {**planned, "after": run.status["attempt"] - 1}

        def start_rank(rank: int) -> None:
            self._request(hosts[rank], {**commons[rank], "gang": group, "rank": rank}, [follower], may_queue=False)

        try:
            all_of(start_rank, range(1, len(hosts)))
        except BaseException:
            from offsite.operations.runs.control import remove, stop

            with contextlib.suppress(OffsiteError):
                stopped = stop([run], self.reporter, release=False)
                if not planned["after"]:
                    remove(stopped, self.reporter, tell_provider=False)
            raise
        return [run]

    def deliver(self, host: Candidate, first: PlannedRun) -> LaunchFields:
        """Everything but the request to start."""
        resolved, endpoint, probe, offer = host
        if endpoint in self._delivered and self._delivered[endpoint]["target"]["hold"] == resolved.target.hold:
            return self._delivered[endpoint]
        channel, snapshot, kept = self.workspace.channel(endpoint), self.snapshot(resolved), self.kept
        common = self.common(resolved, endpoint, probe["scheduler"], offer["gpus"])
        self.workspace.remember(resolved.provider, endpoint)
        if keys := bucket_of(resolved.target):
            channel.call(requests.archive.check(access=self.workspace.bucket(keys).access()))
            self.workspace.index.remember_bucket(keys)
        common["data"] = self._data(host)
        if is_call(resolved.command) and CALLS not in common["data"]:
            common["data"][CALLS] = self._calls(host)
        if snapshot:
            self.sent += send_snapshot(channel, snapshot, probe["store"], probe["snapshots"], self.reporter)
        elif self._repeated and kept:
            self._copy_code(self._repeated, kept, host)
        if prerequisites := self.prerequisites(resolved, first["name"].partition("/")[0]):
            common["data"] |= self._earlier_versions(host, prerequisites.kept)
            common = prerequisites.deliver(common, endpoint, probe["data_store"], self.reporter)
        draft: RunDraft = {**common, **first}
        before_launch(channel, draft, self.reporter, self.secrets(resolved))
        if self._repeated and self._repeated.status["ended"]:  # its machine may have been started to be read
            self._repeated.provider.release_machines([self._repeated], False, self.reporter)
        self._delivered[endpoint] = common
        return common

    def _data(self, host: Candidate) -> dict[str, str]:
        """A run that keeps its code keeps its data too. A rerun does so also if more is added."""
        job, earlier, kept = host.resolved.job, self.earlier, dict[str, str]()
        if self.kept and earlier:
            before = earlier["job"]["data"]
            own = {path: at for path, at in earlier["data"].items() if path not in earlier["inputs"]}
            is_same = not self._repeated and before == job.data and earlier["place"] == host.endpoint.location()
            # A preempted machine has taken the data with it.
            if is_same and not (host.resolved.provider.makes_machines or self._has_left_data):
                return own
            if (self._repeated or is_same) and own:
                kept = self._earlier_versions(host, own) if set(before) <= set(job.data) else {}
                if kept.keys() == own.keys():
                    job = replace(job, data=[path for path in job.data if path not in before])
                elif job.data:
                    self.notices.append(f"The data of {earlier['name']} is gone or replaced, so today's is sent.")
        channel = self.workspace.channel(host.endpoint)
        return kept | send_data(channel, job, self.project, host.probe["data_store"], self.reporter)

    def _calls(self, host: Candidate) -> str:
        """Where the pickled calls are on the host. Those of an earlier run are never made anew, even with --sync."""
        from offsite.operations.inputs.call_files import CallFiles

        new, earlier = host.resolved.request.calls, self.earlier["data"].get(CALLS) if self.earlier else None
        files = CallFiles(new.id if new else posixpath.basename(earlier or "none"))
        if not new and not self.kept:
            self.notices.append(
                "--sync sends today's files. The call's arguments stay as they were submitted, and so does a function "
                "that was sent as bytecode, from a script or a notebook. To change those, submit the call again."
            )
        if files.folder.is_dir():
            channel, store = self.workspace.channel(host.endpoint), host.probe["data_store"]
            return files.send(channel, store, self.reporter, host.resolved.job.bwlimit)
        if earlier and (copied := self._earlier_versions(host, [CALLS])):
            return copied[CALLS]
        raise OffsiteError("The run's function and arguments are gone.", "", "Submit the call again.", "data_missing")

    def _earlier_versions(self, host: Candidate, paths: Collection[str]) -> dict[str, str]:
        """Copies the earlier run's own versions of these paths to the host, as far as they can be had."""
        if not paths or not self.earlier:
            return {}
        data, there = {path: self.earlier["data"][path] for path in paths}, self.workspace.channel(host.endpoint)
        source = self._repeated.endpoint if self._repeated else self.workspace.endpoint_of(self.earlier["place"])
        with contextlib.closing(self.workspace.client.connect(source)) as channel:
            return copy_versions(
                channel, there, data, host.probe["data_store"], self.reporter, host.resolved.job.bwlimit
            )

    def _copy_code(self, run: LocatedRun, spec: Spec, host: Candidate) -> None:
        from offsite.operations.results.move import copy_code

        if run.endpoint.key != host.endpoint.key:
            there, probe = self.workspace.channel(host.endpoint), host.probe
            with contextlib.closing(self.workspace.client.connect(run.endpoint)) as channel:
                copy_code(channel, there, spec, probe["store"], probe["snapshots"], self.reporter)

    def _code(self, resolved: ResolvedJob) -> CodeFields:
        if kept := self.kept:
            return cast(CodeFields, {key: value for key, value in kept.items() if key in CodeFields.__annotations__})
        snapshot = self.snapshot(resolved) or Snapshot()  # in place, nothing is sent
        self.notices += [notice for notice in snapshot.notices if notice not in self.notices]
        git: Git = {"commit": snapshot.commit, "changed": snapshot.changed[:LISTED_PATHS], **snapshot.git}
        return {
            "snapshot": snapshot.id or None,
            "git": git if snapshot.id else None,
            "skipped": snapshot.skipped[:LISTED_PATHS],
            "subfolder": self.subfolder,
            "nest": snapshot.nest,
            "config": config_name(resolved.job, self.project),
            "dependency_files": dependency_files(snapshot.entries),
        }

    def _request(self, host: Candidate, common: LaunchFields, runs: list[PlannedRun], may_queue: bool) -> Launched:
        secrets, fresh = self._host_secrets(host.resolved), self.fresh
        request = requests.launch.start(common=common, runs=runs, secrets=secrets, may_queue=may_queue, fresh=fresh)
        try:
            reply = self.workspace.channel(host.endpoint).call(request)
        except UnreachableError as error:
            reply = self._look_again(host.endpoint, runs, error)
        self.notices += reply["notices"]
        return reply

    def _look_again(self, endpoint: Endpoint, planned: list[PlannedRun], error: OffsiteError) -> Launched:
        """The reply was lost, so the launch may have happened. It is never sent a second time."""
        name, wanted = planned[0]["name"].partition("/")[0], {each["name"] for each in planned}
        give_up = time.monotonic() + endpoint.timeout
        while True:
            runs, unreachable = runs_named(self.workspace, name, [endpoint])
            ours = [run.status for run in runs if run.status.get("_launch") == self.launch and run.name in wanted]
            is_open = any(status["message"] == BEING_SUBMITTED for status in ours)
            if not is_open or time.monotonic() > give_up:
                break
            time.sleep(0.5)
        if 0 < len(ours) < len(planned):
            fact = f"The launch was cut off when {len(ours)} of its {len(planned)} trials had been recorded."
            hint = f"`offsite show {name}` tells what became of them. To add the rest, repeat it with --name {name}."
            raise UnreachableError(fact, error.fact, hint, error.code)
        if ours and not is_open and not ours[0].get("_ranks"):
            return {"statuses": ours, "notices": [], "gang": {}}
        hint = f"It may or may not have started. `offsite show {name}` will tell, once the host answers."
        raise UnreachableError(error.fact, error.evidence, hint if unreachable or ours else error.hint, error.code)


def _for_portion(common: LaunchFields, parallel: int | None, pool: Sequence[Location]) -> LaunchFields:
    return {**common, "job": {**common["job"], "parallel": parallel or common["job"]["parallel"]}, "pool": list(pool)}


def _less_grid(keys: Table) -> Table:
    """Each trial has its own settings. With the whole grid in each, records would grow quadratically."""
    return {key: value for key, value in keys.items() if key != "grid"}


def snapshot_for(
    job: Job, project: Project, script: BatchScript | None, not_code: Sequence[str] = (), begun: TreeQuery | None = None
) -> Snapshot | None:
    if job.in_place or job.command == HOLD_COMMAND:
        return None
    extra = {}
    if job.config:
        path = project.find(job.config)
        if not path.is_file():
            raise UsageError("The file for --config does not exist.", str(path), "Check the path.", "no_file")
        extra[sent_name(path, project)] = path
    if script and not job.ref:
        extra[script["path"]] = project.find(script["given"])
    private = [under_root(project.find(path), project) or str(project.find(path)) for path in job.env_file]
    leave_out = [*data_paths(job, project.root), *wanted_inputs(job), *private, *not_code]
    beside = functools.partial(paths_beside, job, project)
    return take_snapshot(
        project.root,
        ref=job.ref,
        limit=job.snapshot_limit,
        leave_out=leave_out,
        extra=extra,
        beside=beside,
        begun=begun,
    )


def config_name(job: Job, project: Project) -> str | None:
    """Where the file for {{config}} is in the work folder."""
    return sent_name(project.find(job.config), project) if job.config and not job.in_place else job.config or None

"""Sends one launch to chosen hosts: the code, the data, and the request to start."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from offsite.channel import requests
from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import all_of
from offsite.channel.reporter import Reporter
from offsite.operations.inputs.data import send_data
from offsite.operations.inputs.dependency_files import dependency_files
from offsite.operations.inputs.environments import before_launch, choose_environment, default_index
from offsite.operations.inputs.snapshot import Snapshot, send_snapshot
from offsite.operations.planning import resolved_job
from offsite.operations.runs import names
from offsite.operations.runs.find import LocatedRun, accept, runs_named
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import OffsiteError, UnreachableError
from offsite.shared.schema import Gpus, LaunchFields, Spec
from offsite.shared.wire import Json

from .placement import Candidate


class Submission:
    """`earlier` is the spec of a resumed run, whose code is kept."""

    def __init__(self, workspace: Workspace, reporter: Reporter, earlier: Spec | None, fresh: bool) -> None:
        self.workspace, self.reporter, self.earlier, self.fresh = workspace, reporter, earlier, fresh
        self.subfolder = workspace.project.subfolder
        self.launch = names.new_id()
        self.sent_files = self.sent_bytes = 0
        self.environment: str | None = None
        self.gpus: Gpus | None = None
        self.notices: list[str] = []
        self._snapshots: dict[str, Snapshot | None] = {}
        self._delivered: dict[Endpoint, Json] = {}

    def snapshot(self, resolved: resolved_job.ResolvedJob) -> Snapshot | None:
        job = resolved.job
        key = repr((job.ref, job.in_place, job.data, job.env_file, job.config, job.requirements, job.cwd, job.command))
        if key not in self._snapshots:
            project = self.workspace.project
            self._snapshots[key] = (
                None if self.earlier else resolved_job.snapshot_for(job, project, resolved.request.script)
            )
        return self._snapshots[key]

    def note_move(self, arrived: LocatedRun) -> None:
        """A move brings the run's own versions of its data, which the next attempt then uses."""
        if self.earlier and self.earlier["data"]:
            spec = arrived.spec()
            self.earlier = {**self.earlier, "place": spec["place"], "data": spec["data"]}

    def common(self, resolved: resolved_job.ResolvedJob, endpoint: Endpoint, scheduler: str, gpus: Gpus | None) -> Json:
        """The fields that the launch's runs share on one host."""
        project, snapshot = self.workspace.project, self.snapshot(resolved)
        if self.earlier:
            code = {field: self.earlier[field] for field in ("snapshot", "git", "skipped", "subfolder", "config")}
            code["dependency_files"] = self.earlier["dependency_files"]
            code["nest"] = self.earlier.get("nest", "")
        else:
            code, sent = (
                resolved_job.code_fields(resolved.job, project, snapshot),
                snapshot.entries if snapshot else {},
            )
            code["subfolder"] = self.subfolder
            if snapshot:
                code.update(git=code["git"] | snapshot.git, nest=snapshot.nest)
                self.notices += [notice for notice in snapshot.notices if notice not in self.notices]
            code["dependency_files"] = dependency_files(sent)
        checkout = Path(snapshot.top) if snapshot else None
        job, self.environment = choose_environment(
            resolved.job,
            resolved.target,
            code["dependency_files"],
            project.root,
            code["subfolder"],
            self.earlier,
            checkout,
        )
        self.gpus = gpus
        fields = resolved_job.common_fields(resolved._replace(job=job), project)
        return {
            **fields,
            **code,
            "default_index": default_index() if self.environment else None,
            "guessed_requirements": job.requirements != resolved.job.requirements,
            "launch": self.launch,
            "place": endpoint.location(),
            "scheduler": scheduler,
            "gpus": gpus,
        }

    def start(
        self, candidate: Candidate, runs: Sequence[Json], may_queue: bool, parallel: int | None = None
    ) -> list[LocatedRun]:
        common = self.deliver(candidate, runs[0])
        if parallel:
            common = {**common, "job": {**common["job"], "parallel": parallel}}
        if candidate.resolved.job.nodes > 1:
            common = {**common, "gang": {"token": os.urandom(16).hex()}}
        return accept(self.workspace, candidate.endpoint, self._request(candidate, common, runs, may_queue)["views"])

    def start_ranks(self, candidates: Sequence[Candidate], run: Json) -> list[LocatedRun]:
        """One run on several plain hosts: all of them, or none."""
        commons = all_of(lambda each: self.deliver(each, run), candidates)
        gang = {"token": os.urandom(16).hex(), "places": [each.endpoint.location() for each in candidates]}
        reply = self._request(candidates[0], {**commons[0], "gang": gang}, [run], may_queue=False)
        (found,) = accept(self.workspace, candidates[0].endpoint, reply["views"])
        if found.status["ended"]:
            return [found]
        gang.update(leader=reply["leader"], folder=reply["folder"], work=reply["work"])
        follower = {**run, "after": found.status["attempt"] - 1}

        def start_rank(rank: int) -> None:
            self._request(candidates[rank], {**commons[rank], "gang": gang, "rank": rank}, [follower], may_queue=False)

        try:
            all_of(start_rank, range(1, len(candidates)))
        except BaseException:
            from offsite.operations.runs.control import remove, stop

            with contextlib.suppress(OffsiteError):
                stopped = stop([found], self.reporter, settle=False)
                if not run["after"]:
                    remove(stopped, self.reporter, tell_provider=False)
            raise
        return [found]

    def deliver(self, candidate: Candidate, run: Json) -> Json:
        """Everything but the request to start. Returns the shared fields of the spec."""
        resolved, endpoint, probe = candidate
        if endpoint in self._delivered:
            return self._delivered[endpoint]
        channel, snapshot = self.workspace.channel(endpoint), self.snapshot(resolved)
        common = self.common(resolved, endpoint, probe["scheduler"], candidate.offer["gpus"])
        self.workspace.remember(resolved.provider, endpoint)
        common["data"] = self._data(candidate)
        if snapshot:
            sent = send_snapshot(channel, snapshot, probe["store"], probe["known"], self.reporter)
            self.sent_files += sent.files
            self.sent_bytes += sent.bytes
        first = {**common, **run}
        before_launch(channel, first, self.reporter, resolved_job.read_secrets(resolved.job, self.workspace.project))
        common.update({field: first[field] for field in first if field not in run})
        self._delivered[endpoint] = common
        return common

    def _data(self, candidate: Candidate) -> Json:
        resolved, endpoint, probe = candidate
        earlier = self.earlier
        if earlier and earlier["job"]["data"] == resolved.job.data and earlier["place"] == endpoint.location():
            return dict(earlier["data"])
        return send_data(
            self.workspace.channel(endpoint), resolved.job, self.workspace.project, probe["data_store"], self.reporter
        )

    def _request(self, candidate: Candidate, common: LaunchFields, runs: Sequence[Json], may_queue: bool) -> Json:
        secrets = resolved_job.read_secrets(candidate.resolved.job, self.workspace.project)
        request = {
            "common": common,
            "runs": list(runs),
            "secrets": secrets,
            "may_queue": may_queue,
            "fresh": self.fresh,
        }
        try:
            reply: Json = self.workspace.channel(candidate.endpoint).call(requests.launch.start(**request))
        except UnreachableError as error:
            reply = self._look_again(candidate.endpoint, runs, error)
        self.notices += reply["notices"]
        return reply

    def _look_again(self, endpoint: Endpoint, runs: Sequence[Json], error: OffsiteError) -> Json:
        """The reply was lost, so the launch may have happened. It is never sent a second time."""
        name = runs[0]["name"].partition("/")[0]
        listing = runs_named(self.workspace, name, [endpoint])
        ours = [found.status for found in listing.runs if found.status.get("_launch") == self.launch]
        if ours and not ours[0].get("_ranks"):
            return {"views": ours, "notices": []}
        hint = f"It may or may not have started. `offsite show {name}` will tell, once the host answers."
        raise UnreachableError(error.fact, error.evidence, hint if listing.silent or ours else error.hint, error.code)

"""Builds a job's environment ahead of time, as a run that does nothing. It is then built where jobs run."""

from offsite.config.flags import merge
from offsite.config.keys import TRIAL_KEYS, UNJUDGED
from offsite.operations.planning.resolved_job import JobRequest, new_request, resolve_job
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import UsageError
from offsite.shared.schema import Table

BUILD_SECONDS = 3600
# They would make it a sweep, tie it to a real run's name, output or inputs, or change its command.
UNWANTED_KEYS = (
    *("name", "output", *TRIAL_KEYS, "launcher", "checkpoint", "resume_args", "notify", "metric", "tmux"),
    *("needs", "inputs", "tags", "note"),
)


def job_or_first(workspace: Workspace, name: str | None) -> str | None:
    return name or next(iter(workspace.config.job_names), None)


def build_requests(workspace: Workspace, job_name: str | None, flags: Table, fresh: bool) -> list[JobRequest]:
    """One for each host of a pool, and one for a cluster."""

    def trimmed(table: Table) -> Table:
        return {key: value for key, value in table.items() if key not in UNWANTED_KEYS}

    fixed: Table = {"command": ["true"], "sweep": "", **UNJUDGED}
    fixed["env"] = {"OFFSITE_REBUILD": "1"} if fresh else {}
    request = new_request(workspace, job_name, merge(flags, fixed), [])
    variants = {target: trimmed(table) for target, table in request.table.get("per_target", {}).items()}
    request = request._replace(table={**trimmed(request.table), "per_target": variants})
    requests = []
    for target in workspace.find_targets(merge(request.table, flags).get("on")):
        resolved = resolve_job(workspace, request, target)
        if resolved.provider.makes_machines and not resolved.job.vm:
            hint = "Name a kept machine with --vm."
            raise UsageError(f"{target.name} makes new machines for each launch, so a build would be lost.", "", hint)
        own: Table = {"output": ""}
        if (resolved.job.time or 0) > BUILD_SECONDS and "time" not in flags:
            own["time"] = "1h"  # a short job waits less
        # A cluster's GPU nodes may have other CPUs, and often admit only jobs that ask for a GPU.
        if not {"scheduler", "machines"} & resolved.provider.backend.supports and not resolved.job.partition:
            own |= {"gpus": "0", "gpu_ids": [], "gpu_memory": "", "nodes": 1}
        choices: list[Table] = [
            {"on": target.name, "hosts": [host]} if target.configured else {"on": host} for host in target.hosts
        ]
        for choice in [{"on": target.hold["name"]}] if target.hold else choices or [{"on": target.name}]:
            requests.append(request._replace(flags=merge(request.flags, {**own, **choice})))
    return requests

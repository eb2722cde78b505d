"""Asks targets whether they are ready."""

from collections.abc import Iterator
from functools import partial

import msgspec

from offsite.backends.provider import Provider
from offsite.channel import requests
from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import Pending
from offsite.config.keys import Job, Target
from offsite.config.targets import target_record
from offsite.operations.runs.workspace import Workspace, bucket_of
from offsite.shared.errors import OffsiteError
from offsite.shared.replies import Finding, HostFindings, fault_from, finding
from offsite.shared.schema import JobKeys, Table


def check_targets(workspace: Workspace, on: str | None) -> Iterator[HostFindings]:
    """All hosts are asked at once. By default, those of every configured target."""
    config = workspace.config
    pending: list[Pending[HostFindings]] = []
    for name in [on] if on else config.target_names or ["local"]:
        try:
            providers = workspace.providers(name)
        except OffsiteError as error:
            if on:
                raise
            yield _entry(name, None, [fault_from("config", error)])
            continue
        for provider in providers if on else map(workspace.unnamed, providers):
            if provider.makes_machines:
                pending.append(Pending(partial(_check_cloud, workspace), provider))
            else:
                endpoints = workspace.adopt(provider, provider.endpoints())
                pending += [Pending(partial(_check_host, workspace), endpoint) for endpoint in endpoints]
    for each in pending:
        outcome = each.outcome()
        if isinstance(outcome, OffsiteError):
            raise outcome
        yield outcome


def _check_host(workspace: Workspace, endpoint: Endpoint) -> HostFindings:
    target = workspace.target_of(endpoint)
    tables = [{**target.defaults, **table} for table in _jobs_for(workspace, endpoint)] or [target.defaults]
    in_containers = [table for table in tables if table.get("image") or table.get("dockerfile")]
    job: JobKeys = msgspec.to_builtins(Job())
    job["container_tool"] = (in_containers or tables)[0].get("container_tool")
    request = requests.doctor.examine(target=target_record(target), job=job, needs_container=bool(in_containers))
    checks: list[Finding] = []
    try:
        channel = workspace.channel(endpoint)
        channel.call(requests.status.hello())
        checks.append(finding("login", "ok", endpoint.transport.describe(endpoint.host)))
        for item, _ in channel.stream(request):
            checks.append(item)
        checks += _check_bucket(workspace, target, endpoint)
    except OffsiteError as error:
        checks.append(fault_from("python" if error.code == "no_python" else "host" if checks else "login", error))
    return _entry(endpoint.target, endpoint.host, checks)


def _jobs_for(workspace: Workspace, endpoint: Endpoint) -> list[Table]:
    """The tables of the jobs that go there by default, or that name no target."""
    tables = map(workspace.config.job_table, workspace.config.job_names)
    return [
        {**table, **table.get("per_target", {}).get(endpoint.target, {})}
        for table in tables
        if not table.get("on") or {endpoint.target, endpoint.host} & set(str(table["on"]).split(","))
    ]


def _check_bucket(workspace: Workspace, target: Target, endpoint: Endpoint | None) -> list[Finding]:
    """From this machine, and then from the host."""
    if not (keys := bucket_of(target)):
        return []
    bucket = workspace.bucket(keys, target.timeout)
    try:
        bucket.store().check()
        access = bucket.access()
        if endpoint:
            workspace.channel(endpoint).call(requests.archive.check(access=access))
    except OffsiteError as error:
        return [fault_from("archive", error)]
    return [finding("archive", "ok", f"{bucket.url} can be written at {access['origin']}")]


def _check_cloud(workspace: Workspace, provider: Provider) -> HostFindings:
    try:
        checks = [finding("cloud", "ok", line) for line in provider.check()]
        checks += [finding("cloud", "warning", warning.fact, warning.hint) for warning in provider.warnings()]
    except OffsiteError as error:
        checks = [fault_from("cloud", error)]
    return _entry(provider.target.name, None, checks + _check_bucket(workspace, provider.target, None))


def _entry(target: str, host: str | None, checks: list[Finding]) -> HostFindings:
    return {"target": target, "host": host, "ok": all(each["status"] != "fault" for each in checks), "checks": checks}

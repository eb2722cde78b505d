"""Works out the most that a launch could take, and puts that to the project's budgets."""

import math
import re
from collections.abc import Collection, Sequence

from offsite.channel import requests
from offsite.config.targets import target_record
from offsite.operations.budgets.guard import Admission, limits_of
from offsite.operations.budgets.tally import Demand
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import UsageError
from offsite.shared.schema import PlannedRun
from offsite.shared.shares import fraction_of, how_many

from .placement import Candidate, HostPool, why_nowhere

ASKS_FOR_GPUS = re.compile(r"^(--gpus|-G)|gres=.*gpu|\bgpu:|\bn?gpus=")


def admit(
    workspace: Workspace,
    name: str,
    pools: Sequence[HostPool],
    planned: Sequence[PlannedRun],
    dry_run: bool,
    stopping: Collection[str],
) -> Admission:
    """A waiting run may move, so the host counts on which it would take the most."""
    runs = {each["id"]: each["after"] + 1 for each in planned}
    demands, counts_nothing = list[Demand](), False
    timed = [(file, key) for file, key, _, _ in limits_of(workspace.config.budgets) if key != "live_runs"]
    for pool in pools:
        job, target, provider = pool.resolved.job, pool.resolved.target, pool.resolved.provider
        if timed and not job.time and not target.hold:  # a hold's own limit covers its runs
            fact, where = "Under this project's budget, a run needs a time limit.", "`{1}` is set in {0}."
            raise UsageError(fact, where.format(*timed[0]), "Give one with --time, as in --time 2h.", "no_limit")
        if timed and not pool.resolved.gpus and (asking := next(filter(ASKS_FOR_GPUS.search, job.scheduler_args), "")):
            fact = "The budget cannot count GPUs that are asked for in `scheduler_args`."
            raise UsageError(fact, asking, "Ask for them with --gpus.", "uncounted_gpus")
        places = [(host.endpoint.host, _gpus_on(workspace, host, len(runs))) for host in pool.fitting()]
        counts_nothing |= not target.hold and any(host.offer["gpus"] is None for host in pool.fitting())
        for site, gpus in [(target.name, 0.0)] if provider.makes_machines else places:
            demands.append(Demand(name=name, runs=runs, gpus=gpus, limit=job.time, attempts=job.attempts, sites=[site]))
        if provider.makes_machines:  # which can always start it, so no later target is reached
            demands[-1].machine = provider.quote(job, len(runs))
            break
    if not demands:
        raise why_nowhere(pools)
    most = max(demands, key=lambda each: each.gpus * (each.limit or 0) * each.attempts)
    most.machine, most.sites = demands[-1].machine, [site for each in demands for site in each.sites]
    admission = Admission(workspace, most, dry_run, stopping)
    if counts_nothing and not most.gpus and any(key == "gpu_hours" for _, key in timed):
        admission.notices.append(f"{name} asks for no GPUs, so it takes no GPU-hours. If it uses any, pass --gpus.")
    return admission


def _gpus_on(workspace: Workspace, host: Candidate, runs: int) -> float:
    """For each run."""
    resolved, gpus, job = host.resolved, host.offer["gpus"], host.resolved.job
    if not gpus or resolved.target.hold:
        return 0
    if fraction := fraction_of(gpus):
        if not host.probe["is_cluster"]:
            return fraction * job.nodes
        is_apart = job.nodes > 1 or resolved.request.script or resolved.calls_srun
        return math.ceil(runs / (1 if is_apart else min(how_many(fraction), job.parallel or runs))) / runs * job.nodes
    if gpus["count"] == "all":
        survey = workspace.channel(host.endpoint).call(requests.status.survey(target=target_record(resolved.target)))
        return len(survey["gpus"]) * job.nodes
    return gpus["count"] * job.nodes

"""What the user is told of a launch, on the command line and in Python."""

from offsite.operations.runs.find import describe_problem
from offsite.shared.schema import Command

from .launch import Launch, Preview


class Plan(Preview):
    """The keys are those of --dry-run --json."""

    name: str
    target: str
    command: Command
    trials: list[dict[str, str]]
    files: list[str]
    skipped: list[str]
    details: list[str]


def plan_of(launch: Launch) -> Plan:
    preview = launch.preview()
    resolved, snapshot = launch.resolved, launch.submission.snapshot(launch.resolved)
    return {
        "name": launch.name,
        "target": resolved.target.name,
        "command": resolved.command,
        **preview,
        "trials": [run["settings"] or {} for run in launch.planned if "settings" in run],
        "files": snapshot.paths if snapshot else [],
        "skipped": snapshot.skipped if snapshot else [],
        "details": resolved.provider.describe(resolved.job, len(launch.planned)),
    }


def notices_of(launch: Launch) -> list[str]:
    job, notices = launch.resolved.job, launch.notices
    notices += [f"Skipped {describe_problem(*each)}" for pool in launch.pools for each in pool.problems()]
    if job.attempts > 1 and not job.checkpoint:
        notices.append("There is no --checkpoint, so each attempt trusts the command to resume by itself.")
    if job.early_stop and launch.runs and launch.runs[0].name != launch.name:
        from offsite.operations.runs.refreshing import with_earlier_trials

        from .disks import separate_disks

        notices += separate_disks(with_earlier_trials(launch.runs), job, launch.has_separate_disks)
    return list(dict.fromkeys(notices))

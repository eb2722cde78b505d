"""An earlier step's files are on this machine. A job step that names them gets them as data, at the same path."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from offsite.config.flags import merge, parse_overrides
from offsite.config.keys import Job, Target
from offsite.config.pipelines import Step
from offsite.operations.runs.workspace import Workspace
from offsite.shared.commands.placeholders import fill_text
from offsite.shared.errors import UsageError
from offsite.shared.schema import Table

from .plan import Placeholders, mentions, option_words

_READ_HERE = ("config", "sweep", "env_file", "name", "data")  # job keys that never name a path on the host


def with_inputs(
    workspace: Workspace, earlier: Sequence[Step], step: Step, given: Placeholders, where: str
) -> tuple[Step, Placeholders]:
    """The job step with those files added to its `data`, and their paths from the project's top."""
    table = workspace.config.job_table(step.job or "")
    keys = {key: value for key, value in merge(table, step.options).items() if key not in _READ_HERE}
    sent_by_user = str([step.options.get("data"), *(each.push for each in earlier)])
    sources = [
        each
        for each in earlier
        if (each.job or each.pull) and each.name in given.lists and mentions(str([keys, step.args]), each.name)
        if not mentions(sent_by_user, each.name)
    ]
    if not sources:
        return step, given
    root, jobs = workspace.project.root, _jobs(workspace, step, table, given)
    is_local = all(target.kind == "local" for _, target in jobs)
    lists, data = dict(given.lists), [path for job, _ in jobs for path in job.data]
    count = len(data)
    for source in sources:
        if is_local and (jobs[0][0].in_place or _is_absolute(source, given.texts)):
            continue
        if obstacle := _obstacle(workspace, source, [job for job, _ in jobs], given.texts):
            fact = f"{where}: step {step.name} uses {{{{{source.name}}}}}, a path on this machine that cannot be sent."
            raise UsageError(fact, *obstacle)
        lists[source.name] = [Path(os.path.relpath(root / path, root)).as_posix() for path in lists[source.name]]
        data += [path for path in lists[source.name] if path != "."]
    if len(data) > count:
        step = msgspec.structs.replace(step, options={**step.options, "data": list(dict.fromkeys(data))})
    return step, given._replace(lists=lists)


def _is_absolute(source: Step, texts: Mapping[str, str]) -> bool:
    """Whether a pull prints a path that holds from any folder on this machine."""
    pull, to = fill_text(source.pull or "", texts), fill_text(source.to or "", texts)
    return bool(pull) and (os.path.isabs(os.path.expanduser(to)) if to else ":" not in pull)


def _jobs(workspace: Workspace, step: Step, table: Table, given: Placeholders) -> list[tuple[Job, Target]]:
    """The step's job on each target that it may run on."""
    flags = parse_overrides(option_words(step, given))
    on = fill_text(step.on, given.texts) if step.on else merge(table, flags).get("on")
    return [workspace.config.build(target, table, flags) for target in workspace.config.find_targets(on or None)]


def _obstacle(workspace: Workspace, source: Step, jobs: list[Job], texts: Mapping[str, str]) -> tuple[str, str] | None:
    """The evidence and the next step."""
    root, placeholder = workspace.project.root, "{{" + source.name + "}}"
    if source.job:
        keys = merge(workspace.config.job_table(source.job), source.options)
        if keys.get("in_place") or str(keys.get("pull")).lower() in ("false", "no", "off", "0"):
            hint = f'Fetch them in a step with pull = "{{{{{source.name}.run}}}}", and use that step\'s name.'
            return f"The results of step {source.name} are not brought home.", hint
    elif not Path(os.path.abspath(root / os.path.expanduser(fill_text(source.to or "", texts)))).is_relative_to(root):
        return f"Step {source.name} puts its files outside the project.", "Choose a `to` inside the project."
    if any(job.in_place for job in jobs):
        hint = f'Add a step with push = "{placeholder}" and `to` before it.'
        return "Nothing is sent to a job with `in_place`.", hint
    if any(os.path.normpath(job.cwd or ".") != "." for job in jobs):
        hint = f'Add options.data = ["{placeholder}"] to the step, and write the path as in ../{placeholder}.'
        return "The path counts from the project's top, and the job starts in its `cwd`.", hint
    return None

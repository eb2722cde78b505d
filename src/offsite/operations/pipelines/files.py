"""How the files of earlier steps reach a job step."""

import os
import posixpath
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from offsite.config.flags import merge, parse_overrides
from offsite.config.keys import Job, Target
from offsite.config.pipelines import Step
from offsite.operations.results.pull import RESULTS
from offsite.operations.runs.workspace import Workspace
from offsite.shared.commands.placeholders import fill_text
from offsite.shared.errors import UsageError
from offsite.shared.schema import ALL_RESULTS, Table

from .steps import Placeholders, mentions, option_words

_READ_HERE = ("config", "sweep", "env_file", "name", "data")  # job keys that never name a path on the host


class JobStep(NamedTuple):
    """A job step, with what it takes for the earlier steps' files to arrive."""

    step: Step
    given: Placeholders
    jobs: list[tuple[Job, Target]]  # on each target that it may run on
    pulled: list[str]  # the steps whose files it gets from this machine


def with_files(
    workspace: Workspace, earlier: Sequence[Step], step: Step, given: Placeholders, direct: Container[str], where: str
) -> JobStep:
    """The results of the steps in `direct` become inputs, and other files become data. Both keep their paths."""
    table = workspace.config.job_table(step.job or "")
    keys = merge(table, step.options)
    root, jobs = workspace.project.root, _jobs(workspace, step, table, given)
    on_host = str([{key: value for key, value in keys.items() if key not in _READ_HERE}, step.args])
    sent_by_user = str([step.options.get("data"), *(each.push for each in earlier)])
    is_local = all(target.kind == "local" for _, target in jobs)
    lists, inputs, data = dict(given.lists), dict[str, str](), [path for job, _ in jobs for path in job.data]
    count, pulled = len(data), []
    for source in (each for each in earlier if (each.job or each.pull) and each.name in given.lists):
        name = source.name
        is_read_here = mentions(str([keys.get(key) for key in _READ_HERE]), name)
        pulled += [name] * is_read_here
        if not mentions(on_host, name) or mentions(sent_by_user, name):
            continue
        is_data = is_read_here or any(path.startswith(RESULTS) for path in data)
        if name in direct and not is_data and (above := _way_to_root(jobs)):
            inputs |= {
                path: f"{run}:{ALL_RESULTS}" for path, run in zip(lists[name], lists[name + ".run"], strict=True)
            }
            lists[name] = [posixpath.normpath(posixpath.join(above, path)) for path in lists[name]]
            continue
        pulled.append(name)
        if is_local and (jobs[0][0].in_place or _is_absolute(source, given.texts)):
            continue
        if obstacle := _obstacle(workspace, source, [job for job, _ in jobs], given.texts):
            fact = f"{where}: step {step.name} uses {{{{{name}}}}}, a path on this machine that cannot be sent."
            raise UsageError(fact, *obstacle)
        lists[name] = [Path(os.path.relpath(root / path, root)).as_posix() for path in lists[name]]
        data += [path for path in lists[name] if path != "."]
    options = merge(step.options, {"inputs": inputs}) if inputs else step.options
    if len(data) > count:
        options = {**options, "data": list(dict.fromkeys(data))}
    return JobStep(msgspec.structs.replace(step, options=options), given._replace(lists=lists), jobs, pulled)


def _way_to_root(jobs: list[tuple[Job, Target]]) -> str | None:
    """From where the job starts to the top of its work folder, if that is the same on each of its targets."""
    start, *others = {posixpath.normpath(job.cwd or ".") for job, _ in jobs}
    if others or start.startswith(("/", "~", "$", "..")) or any(job.in_place for job, _ in jobs):
        return None
    return "." if start == "." else "../" * (start.count("/") + 1)


def _is_absolute(source: Step, texts: Mapping[str, str]) -> bool:
    """Whether a pull prints a path that holds from any folder on this machine."""
    pull, to = fill_text(source.pull or "", texts), fill_text(source.to or "", texts)
    return bool(pull) and (os.path.isabs(os.path.expanduser(to)) if to else ":" not in pull)


def _jobs(workspace: Workspace, step: Step, table: Table, given: Placeholders) -> list[tuple[Job, Target]]:
    """The step's job on each target that it may run on."""
    flags = parse_overrides(option_words(step, given))
    on = fill_text(step.on, given.texts) if step.on else merge(table, flags).get("on")
    targets = workspace.find_targets(on or None)
    for target in targets:
        workspace.config.check_bucket(target, step.options, f"The step {step.name}")
    return [workspace.config.build(target, table, flags) for target in targets]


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

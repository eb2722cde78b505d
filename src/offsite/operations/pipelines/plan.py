"""A pipeline as a list of tasks, and the command that each task is."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from offsite.config.documents import flatten
from offsite.config.flags import merge, parse_overrides
from offsite.config.keys import Job, Target
from offsite.config.pipelines import Item, Pipeline, Step
from offsite.config.text import suggestion
from offsite.operations.runs.workspace import Workspace
from offsite.shared.commands.placeholders import fill_shell, fill_text, fill_words
from offsite.shared.errors import UsageError
from offsite.shared.schema import Table

_READ_HERE = ("config", "sweep", "env_file", "name", "data")  # job keys that never name a path on the host


class Task(NamedTuple):
    """A step, for one item if it repeats."""

    step: Step
    item: Item

    @property
    def name(self) -> str:
        return f"{self.step.name}/{self.item['item']}" if self.item else self.step.name


class Selection:
    """With --only, a task needs its step among the steps named and its item among the items named, if any are."""

    def __init__(self, pipeline: Pipeline, skip: Sequence[str], only: Sequence[str]) -> None:
        every = [Task(step, item) for step in pipeline.steps for item in step.each or [{}]]
        steps = [step.name for step in pipeline.steps]
        items = [item["item"] for each in pipeline.lists.values() for item in each]
        items = list(dict.fromkeys([*items, *(task.item["item"] for task in every if task.item)]))
        known = {*steps, *items, *(task.name for task in every)}
        for name in (*skip, *only):
            if name not in known:
                raise UsageError(f"The pipeline has no step or item `{name}`.", hint=suggestion(name, [*steps, *items]))
        self._skip = set(skip)
        self._only_items = set(only) & set(items) - set(steps)
        self._only_steps = set(only) - self._only_items
        self.tasks = [task for task in every if self._wants(task)]
        if not self.tasks:
            raise UsageError("--skip and --only leave nothing to run.", hint=f"The steps are: {', '.join(steps)}.")

    def items(self, items: list[Item]) -> list[str]:
        names = [item["item"] for item in items if item["item"] not in self._skip]
        return [name for name in names if name in self._only_items or not self._only_items]

    def _wants(self, task: Task) -> bool:
        names = {task.name, task.step.name}
        if names & self._skip or (task.item and not self.items([task.item])):
            return False
        return not self._only_steps or bool(names & self._only_steps)


class Placeholders(NamedTuple):
    values: Mapping[str, str]
    lists: Mapping[str, Sequence[str]]

    @property
    def texts(self) -> dict[str, str]:
        return {**self.values, **{name: " ".join(words) for name, words in self.lists.items()}}


def step_words(step: Step, run_name: str, given: Placeholders, job_text: str) -> list[str]:
    """For a local step, the command itself; else the words after `offsite`. `job_text` shows the job's placeholders."""
    if isinstance(step.local, str):
        return ["bash", "-c", fill_shell(step.local, *given)]
    if step.local:
        return fill_words(step.local, *given)
    texts = given.texts
    options = {"on": step.on, "to": step.to, "latest": step.latest}
    words = [f"--{name}={fill_text(value, texts)}" for name, value in options.items() if value]
    if not step.job:
        return ["push" if step.push else "pull", *words, "--", fill_text(step.push or step.pull or "", texts)]
    words += [word for pair in _option_words(step, given) for word in ("-o", pair)]
    own = flatten(step.options.get("vars", {}))
    words += [f"--set={key}={value}" for key, value in texts.items() if _mentions(job_text, key) and key not in own]
    args = fill_words(step.args, *given)
    return ["run", step.job, f"--name={run_name}", *words, *(["--", *args] if args else [])]


def _option_words(step: Step, given: Placeholders) -> list[str]:
    """A job step's options, as -o takes them."""
    return [f"{key}={_override(value, given)}" for key, value in flatten(step.options).items()]


def _mentions(text: str, placeholder: str) -> bool:
    return bool(re.search(r"\{\{\s*" + re.escape(placeholder) + r"\s*\}\}", text))


def _override(value: object, given: Placeholders) -> str:
    if isinstance(value, list):
        return json.dumps(fill_words([str(each) for each in value], *given), ensure_ascii=False)
    return fill_text(value, given.texts) if isinstance(value, str) else json.dumps(value)


def with_inputs(
    workspace: Workspace, earlier: Sequence[Step], step: Step, given: Placeholders, where: str
) -> tuple[Step, Placeholders]:
    """An earlier step's files are on this machine. A job step that names them gets them as data, at the same path."""
    table = workspace.config.job_table(step.job or "")
    keys = {key: value for key, value in merge(table, step.options).items() if key not in _READ_HERE}
    sent_by_user = str([step.options.get("data"), *(each.push for each in earlier)])
    sources = [
        each
        for each in earlier
        if (each.job or each.pull) and each.name in given.lists and _mentions(str([keys, step.args]), each.name)
        if not _mentions(sent_by_user, each.name)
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
    flags = parse_overrides(_option_words(step, given))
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

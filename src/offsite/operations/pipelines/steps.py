"""Which tasks a pipeline has, and the command of each."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from offsite.config.documents import flatten
from offsite.config.pipelines import Item, Pipeline, Step
from offsite.config.text import suggestion
from offsite.shared.commands.placeholders import fill_shell, fill_text, fill_words
from offsite.shared.errors import UsageError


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
    words += [word for pair in option_words(step, given) for word in ("-o", pair)]
    own = flatten(step.options.get("vars", {}))
    words += [f"--set={key}={value}" for key, value in texts.items() if mentions(job_text, key) and key not in own]
    args = fill_words(step.args, *given)
    return ["run", step.job, f"--name={run_name}", *words, *(["--", *args] if args else [])]


def option_words(step: Step, given: Placeholders) -> list[str]:
    """A job step's options, as -o takes them."""
    return [f"{key}={_override(value, given)}" for key, value in flatten(step.options).items()]


def mentions(text: str, placeholder: str) -> bool:
    return bool(re.search(r"\{\{\s*" + re.escape(placeholder) + r"\s*\}\}", text))


def _override(value: object, given: Placeholders) -> str:
    if isinstance(value, list):
        return json.dumps(fill_words([str(each) for each in value], *given), ensure_ascii=False)
    return fill_text(value, given.texts) if isinstance(value, str) else json.dumps(value)

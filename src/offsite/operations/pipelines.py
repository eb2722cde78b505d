"""Runs a pipeline's tasks in order. Each is one command, and a file on this machine says how far they got."""

import contextlib
import hashlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

import msgspec

from offsite.channel.reporter import Reporter
from offsite.config.documents import flatten
from offsite.config.flags import merge, parse_overrides
from offsite.config.folders import user_folder
from offsite.config.keys import Job, Target
from offsite.config.pipelines import Item, Pipeline, Step, read_pipeline
from offsite.config.text import suggestion
from offsite.shared import files
from offsite.shared.commands.placeholders import PLACEHOLDER, fill_shell, fill_text, fill_words
from offsite.shared.errors import BusyError, OffsiteError, UsageError
from offsite.shared.schema import Table

from .launching.follow_launch import bring_home
from .results.pull import RESULTS
from .runs import names
from .runs.find import LocatedRun, select
from .runs.follow import OutputFollower, exit_status, wait
from .runs.workspace import Workspace

FORMAT = 1
_READ_HERE = ("config", "sweep", "env_file", "name", "data")  # job keys that never name a path on the host
_OFFSITE = (sys.executable, "-P", "-m", "offsite")  # -P keeps the project's modules from standing in for offsite's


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


class TaskRecord(TypedDict):
    """It counts only while the task's words are the same. One that has lost its words still lends its values."""

    words: list[str] | None
    made: dict[str, str]  # under "" the value of {{STEP}}, and under ".run" that of {{STEP.run}}
    done: bool


_NOT_RUN: TaskRecord = {"words": None, "made": {}, "done": True}


class PipelineRun:
    def __init__(
        self,
        workspace: Workspace,
        name: str,
        skip: Sequence[str],
        only: Sequence[str],
        values: dict[str, str],
        fresh: bool,
    ) -> None:
        config = workspace.config
        if name not in config.pipelines:
            raise UsageError(f"There is no pipeline named `{name}`.", hint=suggestion(name, config.pipelines))
        self._workspace, self._name, self._values = workspace, name, values
        self._where = config.where("pipelines", name)
        self._pipeline = read_pipeline(config.pipelines[name], self._where)
        self._selection = Selection(self._pipeline, skip, only)
        self._jobs = {step.job: config.job_table(step.job) for step in self._pipeline.steps if step.job}
        key = hashlib.sha256(os.fsencode(f"{workspace.project.root}\0{name}")).hexdigest()[:24]
        self._file = os.path.join(user_folder("state"), "pipelines", f"{key}.json")
        saved = files.read_cache(self._file) or {}
        self._records: dict[str, TaskRecord] = saved["tasks"] if saved.get("format") == FORMAT else {}
        if fresh:
            _expire(self._records, self._selection.tasks)

    def preview(self) -> list[tuple[str, list[str]]]:
        """Each task's command, or no words if it is done. Raises if any task would lack a value."""
        shown = []
        for task, record, _ in self._tasks(dict(self._records)):
            words = record["words"] or []
            shown.append((task.name, [] if record["done"] else words if task.step.local else ["offsite", *words]))
            if task.step.pull and not record["done"]:
                record["made"] = {"": f"<what {task.name} fetches>"}
        return shown

    def execute(self, reporter: Reporter) -> int:
        """Returns the exit status of the first task that fails."""
        count = len(self.preview())
        for number, (task, record, earlier) in enumerate(self._tasks(self._records), 1):
            reporter.note(f"[{number}/{count}] {task.name}" + " is done (--fresh repeats it)" * record["done"])
            if record["done"]:
                continue
            if status := self._run_task(task, record, earlier, reporter):
                what = "was interrupted" if status == 130 else f"failed with exit status {status}"
                reporter.note(f"Step {task.name} {what}. The same command continues there.")
                return status
            record["done"] = True
            self._save()
        _expire(self._records, self._selection.tasks)
        self._save()
        return 0

    def _tasks(self, records: dict[str, TaskRecord]) -> Iterator[tuple[Task, TaskRecord, TaskRecord]]:
        """Yields each task with its record and its earlier one, and keeps `records` current."""
        steps = self._pipeline.steps
        for task in self._selection.tasks:
            earlier = records.get(task.name, _NOT_RUN)
            record = self._record(task, records, earlier["made"].get(".run"))
            if record["words"] != earlier["words"]:
                record = self._record(task, records, None)
            elif earlier["done"]:
                record = earlier
            if not record["done"]:
                later = steps[steps.index(task.step) + 1 :]
                _expire(records, (Task(step, item) for step in later for item in step.each or [{}]))
            records[task.name] = record
            yield task, record, earlier

    def _record(self, task: Task, records: dict[str, TaskRecord], run_name: str | None) -> TaskRecord:
        step, given = task.step, self._placeholders(task, records)
        made = {}
        if step.job:
            own = step.options.get("name") or self._jobs[step.job].get("name")
            made_up = re.sub(r"[^A-Za-z0-9_.]+", "-", f"{self._name}-{task.name}").strip(".-")[:56] or "step"
            run_name = fill_text(str(own), given.texts) if own else run_name or f"{made_up}-{names.new_id()[:4]}"
            made = {"": f"{RESULTS}/{run_name}", ".run": names.check_name(run_name)}
            step, given = _with_inputs(self._workspace, self._before(step), step, given, self._where)
        words = _step_words(step, run_name or "", given, str([self._jobs.get(step.job or ""), step.options]))
        self._check_filled(task, words, given)
        return {"words": words, "made": made, "done": False}

    def _before(self, step: Step) -> list[Step]:
        return self._pipeline.steps[: self._pipeline.steps.index(step)]

    def _placeholders(self, task: Task, records: dict[str, TaskRecord]) -> Placeholders:
        lists = {name: self._selection.items(items) for name, items in self._pipeline.lists.items()}
        values = {**self._pipeline.vars, **task.item, **self._values}
        for step in self._before(task.step):
            items = self._selection.items(step.each)
            items = [task.item["item"]] if task.item.get("item") in items else items
            sources = [f"{step.name}/{item}" for item in items] if step.each else [step.name]
            for part in ("", ".run"):
                made = [records.get(source, _NOT_RUN)["made"].get(part, "") for source in sources]
                if all(made) and step.name + part not in {*values, *lists}:
                    lists[step.name + part] = made
        return Placeholders(values, {name: words for name, words in lists.items() if name not in values})

    def _check_filled(self, task: Task, words: list[str], given: Placeholders) -> None:
        """A job has placeholders of its own, so there only an earlier step's name must have a value."""
        steps = [step.name for step in self._before(task.step)]
        for name in PLACEHOLDER.findall(" ".join(words)):
            if name.startswith(".") or name in given.texts:  # {{.Name}} is a Go template
                continue
            fact = f"{self._where}: step {task.name} uses {{{{{name}}}}}, which has no value."
            if name.removesuffix(".run") in steps:
                raise UsageError(fact, hint=f"Run that job or pull first, or pass --set {name}=VALUE.")
            if not task.step.job:
                raise UsageError(fact, suggestion(name, given.texts), f"Add it to `vars`, or pass --set {name}=VALUE.")

    def _run_task(self, task: Task, record: TaskRecord, earlier: TaskRecord, reporter: Reporter) -> int:
        words = record["words"] or []
        runs = [] if earlier["done"] else self._runs_of(earlier)
        is_live = any(not run.status["ended"] for run in runs)
        is_same = earlier["words"] == words
        if is_live and not is_same:
            name = runs[0].group
            fact = f"Step {task.name} would start anew, but its earlier run {name} is still live."
            raise BusyError(fact, hint=f"Wait for it, or `offsite stop {name}`.")
        self._save()
        if runs and is_same and (is_live or all(run.status["state"] == "succeeded" for run in runs)):
            return _rejoin(runs, reporter)
        if len(runs) > 1 and is_same:
            words = ["resume", "--sync", record["made"][".run"]]
        status, printed = self._call(words if task.step.local else [*_OFFSITE, *words], bool(task.step.pull))
        if printed:
            reporter.output(printed)
            record["made"] = {"": os.fsdecode(printed).splitlines()[-1]}
        return status

    def _runs_of(self, record: TaskRecord) -> list[LocatedRun]:
        with contextlib.suppress(UsageError):  # it never started
            if ".run" in record["made"]:
                return select(self._workspace, record["made"][".run"], exact=True)
        return []

    def _call(self, words: list[str], capture: bool) -> tuple[int, bytes]:
        try:
            stdout = subprocess.PIPE if capture else None
            child = subprocess.Popen(words, cwd=self._workspace.project.root, stdout=stdout)
        except OSError as error:
            raise OffsiteError(f"Cannot run {words[0]}.", str(error), "Check the step's `local` command.") from None
        try:
            printed = child.communicate()[0] or b""
        except KeyboardInterrupt:
            child.wait()  # Ctrl-C has reached it too, and it may have a run to stop
            return 130, b""
        return (child.returncode if child.returncode >= 0 else 128 - child.returncode), printed

    def _save(self) -> None:
        files.make_private_folder(os.path.dirname(self._file))
        files.replace_json(self._file, {"format": FORMAT, "tasks": self._records})


def _step_words(step: Step, run_name: str, given: Placeholders, job_text: str) -> list[str]:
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


def _with_inputs(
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


def _expire(records: dict[str, TaskRecord], tasks: Iterable[Task]) -> None:
    for name in (task.name for task in tasks if task.name in records):
        records[name] = {**records[name], "words": None}


def _rejoin(runs: list[LocatedRun], reporter: Reporter) -> int:
    reporter.note(f"Rejoining {runs[0].group}.")
    if len(runs) > 1:
        runs = wait(runs, reporter)
    else:
        runs = [OutputFollower(runs[0], reporter, runs[0].status["attempt"]).follow()]
    job = runs[0].spec()["job"]
    bring_home(runs, reporter, job["pull"] and not job["in_place"])
    return exit_status(runs)

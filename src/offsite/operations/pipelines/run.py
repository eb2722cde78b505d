"""Runs a pipeline's tasks in order. Each is one command, and a file on this machine says how far they got."""

import contextlib
import hashlib
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypedDict

from msgspec.structs import replace

from offsite.channel.reporter import Reporter
from offsite.config.folders import user_folder
from offsite.config.keys import Job, Target
from offsite.config.pipelines import Step, read_pipeline
from offsite.config.text import suggestion
from offsite.operations.launching.carry_over import carry_over
from offsite.operations.launching.follow_launch import bring_home
from offsite.operations.planning.resolved_job import is_bayes
from offsite.operations.results.pull import RESULTS
from offsite.operations.runs import names
from offsite.operations.runs.control import stop
from offsite.operations.runs.find import LocatedRun, select
from offsite.operations.runs.follow import OutputFollower, exit_status, wait
from offsite.operations.runs.workspace import Workspace
from offsite.shared import files
from offsite.shared.commands.placeholders import PLACEHOLDER, fill_text
from offsite.shared.errors import BusyError, OffsiteError, UsageError
from offsite.shared.records.needs import failures
from offsite.shared.text import some_of

from .files import JobStep, with_files
from .steps import Placeholders, Selection, Task, step_words

FORMAT = 1
LIVE = "is live, with the code and the job that it was launched with. To launch it anew, stop it first."
_OFFSITE = (sys.executable, "-P", "-m", "offsite")  # -P keeps the project's modules from standing in for offsite's


class TaskRecord(TypedDict):
    """It counts only while the task's words are the same. One that has lost its words still lends its values."""

    words: list[str] | None
    made: dict[str, str]  # under "" the value of {{STEP}}, and under ".run" that of {{STEP.run}}
    done: bool


class Turn(NamedTuple):
    task: Task
    record: TaskRecord
    earlier: TaskRecord  # what it was before
    job: JobStep | None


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
        self._on_machines: set[str] = set()  # the steps so far that run on cloud machines
        self.begun: dict[str, TaskRecord] = {}  # the tasks that this command has run, rejoined or queued
        key = hashlib.sha256(os.fsencode(f"{workspace.project.root}\0{name}")).hexdigest()[:24]
        self._file = os.path.join(user_folder("state"), "pipelines", f"{key}.json")
        saved = files.read_cache(self._file) or {}
        self._records: dict[str, TaskRecord] = saved["tasks"] if saved.get("format") == FORMAT else {}
        if fresh:
            _expire(self._records, self._selection.tasks)

    def preview(self) -> list[tuple[str, list[str]]]:
        """Each task's command, or no words if it is done. Raises if any task would lack a value."""
        shown = []
        for task, record, _, _ in self._tasks(dict(self._records)):
            words = record["words"] or []
            shown.append((task.name, [] if record["done"] else words if task.step.local else ["offsite", *words]))
            if task.step.pull and not record["done"]:
                record["made"] = {"": f"<what {task.name} fetches>"}
        return shown

    def execute(self, reporter: Reporter) -> int:
        """Returns the exit status of the first task that fails."""
        count = len(self.preview())
        for number, (task, record, earlier, job) in enumerate(self._tasks(self._records), 1):
            reporter.note(f"[{number}/{count}] {task.name}" + " is done (--fresh repeats it)" * record["done"])
            if record["done"]:
                continue
            if status := self._run_task(Turn(task, record, earlier, job), reporter):
                return _stopped_at(task, status, reporter)
            record["done"] = True
            self._save()
        _expire(self._records, self._selection.tasks)
        self._save()
        return 0

    def queue(self, reporter: Reporter) -> int:
        """Launches the job steps, each waiting for the one before it, up to the first that needs this machine."""
        count, queued, left = len(self.preview()), dict[str, str](), []
        for number, (task, record, earlier, job) in enumerate(self._tasks(self._records), 1):
            if record["done"]:
                continue
            if not job or self._needs_this_machine(job, queued):
                left = [each.name for each in self._selection.tasks[number - 1 :]]
                break
            reporter.note(f"[{number}/{count}] {task.name}")
            needs = [*job.jobs[0][0].needs, *list(queued.values())[-1:]] if queued else []
            options = ["-d", *(f"--needs={run}" for run in needs)]
            if status := self._run_task(Turn(task, record, earlier, job), reporter, options):
                return _stopped_at(task, status, reporter)
            queued[task.name] = record["made"][".run"]
        if left and not queued:
            fact = f"Step {left[0]} needs this machine, so there is nothing for -d to queue."
            raise UsageError(fact, "", "Leave out -d.", "nothing_to_queue")
        rest = f"runs the steps that are not queued: {some_of(left, 6)}" if left else "brings their results home"
        reporter.note(f"The same command without -d follows these runs, and {rest}.")
        return 0

    def _needs_this_machine(self, job: JobStep, queued: Mapping[str, str]) -> bool:
        """A cloud machine is not made to wait, and a pulled file is not here until its step has been followed."""
        is_unpulled = any(name.partition("/")[0] in job.pulled for name in queued)
        return is_unpulled or self._is_bayes(job) or bool(queued and self._makes_machines(job.jobs))

    def _is_bayes(self, job: JobStep) -> bool:
        project, sweep = replace(self._workspace.project, subfolder=""), job.jobs[0][0].sweep  # steps run at the root
        return bool(sweep and project.find(sweep).is_file()) and is_bayes(sweep, project)

    def _makes_machines(self, jobs: Sequence[tuple[Job, Target]]) -> bool:
        return any(self._workspace.provider(target).makes_machines for _, target in jobs)

    def _tasks(self, records: dict[str, TaskRecord]) -> Iterator[Turn]:
        """Keeps `records` current."""
        for task in self._selection.tasks:
            earlier = records.get(task.name, _NOT_RUN)
            record, job = self._record(task, records, earlier["made"].get(".run"))
            if record["words"] != earlier["words"]:
                record, job = self._record(task, records, None)
            elif earlier["done"]:
                record = earlier
            if not record["done"]:  # a later task that is only queued may still be rejoined
                _expire(records, (each for each in self._later(task) if records.get(each.name, _NOT_RUN)["done"]))
            records[task.name] = record
            if job and self._makes_machines(job.jobs):
                self._on_machines.add(task.step.name)
            yield Turn(task, record, earlier, job)

    def _direct_sources(self, task: Task, records: dict[str, TaskRecord]) -> list[str]:
        """The earlier job steps whose results are taken from their hosts.

        A cloud machine is gone by then, a step on this machine may have changed the pulled files, and the run of a step
        that is left out may have been removed long ago.
        """
        chosen, root = {each.step.name for each in self._selection.tasks}, self._workspace.project.root
        given, direct = self._placeholders(task, records).lists, list[str]()
        for step in self._before(task.step):
            is_home = step.name not in chosen and all((root / path).is_dir() for path in given.get(step.name, []))
            if not step.job:
                direct = []
            elif step.name + ".run" in given and step.name not in self._on_machines and not is_home:
                direct.append(step.name)
        return direct

    def _record(
        self, task: Task, records: dict[str, TaskRecord], run_name: str | None
    ) -> tuple[TaskRecord, JobStep | None]:
        step, given = task.step, self._placeholders(task, records)
        made, job = {}, None
        if step.job:
            own = step.options.get("name") or self._jobs[step.job].get("name")
            made_up = re.sub(r"[^A-Za-z0-9_.]+", "-", f"{self._name}-{task.name}").strip(".-")[:56] or "step"
            run_name = fill_text(str(own), given.texts) if own else run_name or f"{made_up}-{names.new_id()[:4]}"
            made = {"": f"{RESULTS}/{run_name}", ".run": names.check_name(run_name)}
            direct = self._direct_sources(task, records)
            job = with_files(self._workspace, self._before(step), step, given, direct, self._where)
            step, given = job.step, job.given
        words = step_words(step, run_name or "", given, str([self._jobs.get(step.job or ""), step.options]))
        self._check_filled(task, words, given)
        return {"words": words, "made": made, "done": False}, job

    def _later(self, task: Task) -> Iterator[Task]:
        later = self._pipeline.steps[self._pipeline.steps.index(task.step) + 1 :]
        return (Task(step, item) for step in later for item in step.each or [{}])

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
                has_items = any(
                    step.each and step.name == name.removesuffix(".run") for step in self._before(task.step)
                )
                why = "Each item of that step must have run. To leave one out everywhere, use --skip ITEM." * has_items
                raise UsageError(fact, why, f"Run that job or pull first, or pass --set {name}=VALUE.")
            if not task.step.job:
                raise UsageError(fact, suggestion(name, given.texts), f"Add it to `vars`, or pass --set {name}=VALUE.")

    def _run_task(self, turn: Turn, reporter: Reporter, detached: Sequence[str] = ()) -> int:
        """`detached` are the options that queue a job, and return."""
        task, record, earlier, job = turn
        self.begun[task.name] = record
        words = record["words"] or []
        runs = [] if earlier["done"] else self._runs_of(earlier)
        is_same = earlier["words"] == words
        if not is_same and any(run.status.get("_waits") for run in runs):  # for a step that has since been repeated
            runs = stop(runs, reporter)
        is_live = any(not run.status["ended"] for run in runs)
        if is_live and not is_same:
            name = runs[0].group
            fact = f"Step {task.name} would start anew, but its earlier run {name} is still live."
            raise BusyError(fact, hint=f"Wait for it, or `offsite stop {name}`.")
        if job and self._is_bayes(job):
            runs = []  # it may lack trials, and only its own command adds those
        if runs and is_same and (is_live or not failures([run.status for run in runs])):
            self._save()
            if not detached:
                return _rejoin(runs, reporter)
            reporter.note(f"{runs[0].group} " + (LIVE if is_live else "has succeeded (--fresh repeats it)."))
            return 0
        _expire(self._records, self._later(task))
        self._save()
        if len(runs) > 1 and is_same:
            words = ["resume", "--sync", record["made"][".run"]]
        words = [*words[:2], *detached, *words[2:]]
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


def _expire(records: dict[str, TaskRecord], tasks: Iterable[Task]) -> None:
    for name in (task.name for task in tasks if task.name in records):
        records[name] = {**records[name], "words": None}


def _stopped_at(task: Task, status: int, reporter: Reporter) -> int:
    what = "was interrupted" if status == 130 else f"failed with exit status {status}"
    reporter.note(f"Step {task.name} {what}. The same command continues there.")
    return status


def _rejoin(runs: list[LocatedRun], reporter: Reporter) -> int:
    reporter.note(f"Rejoining {runs[0].group}.")
    runs = carry_over(runs, reporter)
    if len(runs) > 1:
        runs = wait(runs, reporter)
    else:
        runs = [OutputFollower(runs[0], reporter, runs[0].status["attempt"]).follow()]
    job = runs[0].spec()["job"]
    bring_home(runs, reporter, job["pull"] and not job["in_place"])
    return exit_status(runs)

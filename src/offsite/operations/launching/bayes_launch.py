"""A sweep with `method: bayes`. Its client launches a few trials, and adds more as their results come in."""

import math
import time
from collections.abc import Sequence
from statistics import fmean

from offsite.config.sweeps.trials import trials_per_sample
from offsite.operations.metrics.ranking import TrialResult, rank_trials
from offsite.operations.planning.bayes import Chooser, Outcome, is_sampled, require_optuna
from offsite.operations.planning.resolved_job import ResolvedJob
from offsite.operations.planning.trials import BAYES_AT_ONCE, sweep_of, trials_of
from offsite.operations.runs.find import LocatedRun
from offsite.shared.errors import BusyError, OffsiteError, UsageError
from offsite.shared.metrics.readings import split_metric
from offsite.shared.schema import PlannedRun, RunStatus, Spec

from .carry_over import wait_for
from .follow_launch import carry_on
from .launch import Launch, LaunchOptions
from .name_conflicts import check_replaceable, is_done, other_trials
from .planned_runs import job_with_command, planned_run, planned_trial, trial_fields_of

SILENT_TRIALS = 3  # if this many end and none has reported the metric, the search gives up
# How long the client watches before it looks for room. A batch scheduler is a shared resource.
SHORTEST_WATCH, SCHEDULER_WATCH, LONGEST_WATCH = 0.5, 10.0, 30.0


class BayesLaunch(Launch):
    """`plan` and `start` are for the first trials. `runs` then has every trial of the sweep, earlier ones too."""

    failure: OffsiteError | None = None  # why it ended before it had all its trials
    _source: tuple[LocatedRun, Spec]  # a trial whose code the later ones get

    def plan(self) -> "Launch":
        self._existing: list[LocatedRun] = []
        self._results: dict[str, TrialResult] = {}
        self._has_all = False
        super().plan()
        self.submission.notices.append(
            f"This command adds trials as results come in, up to {self._sweep.samples * self._each:,} in all. "
            f"If it is interrupted, run it again with --name {self.name}. "
            "`offsite wait` and --needs cover only the trials that exist when you give them."
        )
        return self

    def start(self) -> list[LocatedRun]:
        if self.planned:
            started = {run.name: run for run in super().start()}
            self.runs = [*started.values(), *(run for run in self._existing if run.name not in started)]
        else:
            self.runs = sorted(self._existing, key=lambda run: (run.status["ended"], -(run.status["launched_at"] or 0)))
        self._source = self.runs[0], self.runs[0].spec()
        return self.runs

    def follow(self, to_the_end: bool = True) -> list[LocatedRun]:
        """Returns once every trial has ended, or else once the last has been launched."""
        since = time.monotonic()
        while True:
            self._add_trials()
            live = _live(self.runs)
            if not live or (self._has_all and not to_the_end):
                self.runs.sort(key=_number)
                return self.runs
            shortest = SCHEDULER_WATCH if _has_own_job(live[0]) else SHORTEST_WATCH
            seconds = min(max((time.monotonic() - since) / 20, shortest), LONGEST_WATCH)
            # One at a time, since each trial is a launch of its own.
            now = {run.name: carry_on([run], self.reporter)[0] for run in wait_for(live, self.reporter, seconds)}
            self.runs = [now.get(run.name, run) for run in self.runs]
            if stopped := [run for run in now.values() if run.status["state"] == "stopped" and not is_done(run.status)]:
                self._give_up(f"{stopped[0].name} was stopped.")
            since = time.monotonic() if len(_live(self.runs)) < len(live) else since

    def _check_inputs(self) -> None:
        self._job = job = job_with_command(self.resolved)
        self._sweep = sweep_of(job, self.workspace.project)
        self._each, self._chooser = trials_per_sample(self._sweep), Chooser(self._sweep)
        require_optuna(str(job.sweep))
        if not job.metric:
            raise UsageError(f"{job.sweep} has `method: bayes`, but no `metric`.", "", "Add one, or pass --metric.")
        for target in (pool.resolved.target.name for pool in self.pools if pool.resolved.provider.makes_machines):
            fact = f"`method: bayes` cannot run on {target}, which makes a machine for each launch."
            raise UsageError(fact, "", "Use `method: random`, or another target.", "unsupported")
        super()._check_inputs()

    def _claim_name(self, existing: list[LocatedRun], choices: Sequence[ResolvedJob]) -> None:
        """Unlike another sweep, it may be live, and its trials are not known in advance."""
        if self.options.fresh or not existing:
            return super()._claim_name(existing, choices)
        live = check_replaceable(self.name, existing, fresh=False, replace=True)
        self._check_same_search(existing)
        self._existing = existing
        if live and not self.options.replace:
            self.planned = []
            self.reporter.note(f"Rejoining {self.name}, which is live. Its new trials get its code, and not today's.")
            return None
        again = [run for run in existing if not is_done(run.status)]
        self.planned = [
            planned_run(run.name, run.status["id"], 0, fields)
            for run, fields in zip(again, trial_fields_of(again, self._job.vars), strict=True)
        ]
        super()._claim_name(again, choices)
        self.planned += [] if again else self._next_trials(existing)
        self.reporter.note(
            f"{self.name} carries on from its {len(existing)} trials. Of those, {len(again)} run again, and the others "
            "stay as they are, even if the code or the command has changed since. --fresh starts over."
        )
        return None

    def _check_same_search(self, existing: list[LocatedRun]) -> None:
        def shape(trial: PlannedRun | RunStatus) -> object:
            settings, space = trial.get("settings") or {}, self._sweep.space
            fixed = {key: value for key, value in settings.items() if not is_sampled(key, space)}
            return frozenset(fixed.items()), all(any(is_sampled(key, [name]) for key in settings) for name in space)

        now, then = set(map(shape, self.planned)), {shape(run.status): run for run in existing}
        if now != then.keys() or "/" not in existing[0].name:
            raise other_trials(self.name, next((run for key, run in then.items() if key not in now), existing[0]))

    def _add_trials(self) -> None:
        source, spec = self._source
        # Trials that claim no GPUs on a plain host have nothing else to keep them from all starting at once.
        is_queued = _has_own_job(source) or (spec["gpus"] and spec["gpus"]["count"])
        at_once = self._job.parallel or (BAYES_AT_ONCE if is_queued else 1)
        while not self._has_all and len(_live(self.runs)) <= max(0, at_once - self._each):
            try:
                if planned := self._next_trials(self.runs):
                    self.runs += self._launch(planned, source, spec)
            except OffsiteError as error:
                if error.code == "over_budget" and _live(self.runs):
                    return  # a trial that ends may leave room
                self._give_up(error.fact, error.evidence, error.hint, error.code == "over_budget")

    def _launch(self, planned: list[PlannedRun], source: LocatedRun, spec: Spec) -> list[LocatedRun]:
        launch = Launch(self.workspace, self.request, LaunchOptions(), self.reporter)
        launch.submission.kept = launch.submission.earlier = spec
        if spec["snapshot"]:
            launch.submission.repeat(source, spec, {"name": source.name, "id": spec["id"], "packages": None})
            launch.submission.original = None  # it has that trial's code, but is no rerun of it
        runs = launch.plan_like(planned[0]["name"], [pool.resolved for pool in self.pools], planned).start()
        for run in runs:
            values = (run.status.get("settings") or {}).items()
            varied = [
                f"{key}={value}" for key, value in values if is_sampled(key, [*self._sweep.space, *self._sweep.axes])
            ]
            self.reporter.note(f"{run.name} is added: {' '.join(varied)}")
            self.reporter.changed({**run.status, "ended": False}, run.status)
        return runs

    def _next_trials(self, runs: list[LocatedRun]) -> list[PlannedRun]:
        outcomes = self._outcomes(runs)
        if len(outcomes) >= self._sweep.samples:
            self._has_all = True
            return []
        results = self._results.values()
        if len(results) >= SILENT_TRIALS and not any(each.not_finite or each.value is not None for each in results):
            hint = f"Have the program print it, or set `metrics_file`. `offsite logs {runs[0].name}` shows its output."
            raise OffsiteError(f"No trial has reported the metric {self._job.metric}.", "", hint)
        if (sample := self._chooser.next_sample(outcomes)) is None:
            self.reporter.note(f"The search has only {len(outcomes):,} different samples, and has tried them all.")
            self._has_all = True
            return []
        trials = trials_of(self._job, self._sweep, [sample], first=max(map(_number, runs)) + 1)
        return [planned_trial(self.name, self._job, trial) for trial in trials]

    def _outcomes(self, runs: list[LocatedRun]) -> list[Outcome]:
        """Where a grid gives a sample several trials, their mean counts."""
        if unread := [run for run in runs if run.status["ended"] and run.name not in self._results]:
            ranking = rank_trials(unread, self._job.metric)
            for error in (each for each in ranking.errors if each.code != "unread"):
                raise error
            self._results |= {each.status["name"]: each for each in ranking.trials}
        samples: dict[frozenset[tuple[str, str]], list[LocatedRun]] = {}
        for run in sorted(runs, key=_number):
            settings = (run.status.get("settings") or {}).items()
            samples.setdefault(frozenset(s for s in settings if is_sampled(s[0], self._sweep.space)), []).append(run)
        sign, outcomes = -1 if split_metric(str(self._job.metric))[1] == "max" else 1, []
        for sample, own in samples.items():
            if _live(own):
                outcomes.append(Outcome(dict(sample), "live", None))
                continue
            values = [self._results[run.name].value if is_done(run.status) else None for run in own]
            loss = sign * fmean(math.nan if value is None else value for value in values)
            is_whole = all(run.status["state"] == "succeeded" for run in own)
            outcomes.append(
                Outcome(dict(sample), "finished" if is_whole else "cut_short", None if math.isnan(loss) else loss)
            )
        return outcomes

    def _give_up(self, why: str, evidence: str = "", hint: str = "", is_over_budget: bool = False) -> None:
        wanted = self._sweep.samples * self._each
        if not self._has_all and len(self.runs) < wanted:
            self.reporter.note(f"{why} No more trials are added.")
            fact = f"{self.name} has only {len(self.runs):,} of its {wanted:,} trials. {why}"
            again = f"The same command with --name {self.name} carries on."
            kind, code = (BusyError, "over_budget") if is_over_budget else (OffsiteError, "search_unfinished")
            self.failure = kind(fact, evidence, f"{hint} {again}".strip(), code)
        self._has_all = True


def _live(runs: Sequence[LocatedRun]) -> list[LocatedRun]:
    return [run for run in runs if not run.status["ended"]]


def _has_own_job(run: LocatedRun) -> bool:
    """A hold's runs have its job's id, but start as on a plain host."""
    return bool(run.status["job_id"] and not run.status["hold"])


def _number(run: LocatedRun) -> int:
    return int(run.name.partition("/")[2])

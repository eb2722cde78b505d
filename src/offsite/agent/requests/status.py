"""Requests that read runs."""

import os
import time
from typing import Dict, List, Optional

from offsite.agent.lifecycle import run_status
from offsite.agent.lifecycle.summary import status_of, with_metric
from offsite.agent.schedulers import choose_scheduler, scheduler_named, scheduler_of
from offsite.shared import files
from offsite.shared.logs.excerpts import Excerpt, last_lines
from offsite.shared.records import run_folder
from offsite.shared.records.run_folder import Attempt, RunFolder
from offsite.shared.replies import OutputPosition, RunUpdate, Survey
from offsite.shared.schema import RunRef, RunStatus, Spec, TargetKeys, TrialFields

from .server import Session, request

CHUNK = 2**20
LOOK_SECONDS = 0.03
# How often a follower asks whether the job is still there. A batch scheduler is a shared resource.
OBSERVE_SECONDS = {False: 1.0, True: 15.0}


@request
def hello(session: Session) -> None:
    """Answers once every request before it has been carried out."""


@request
def survey(session: Session, *, target: TargetKeys) -> Survey:
    session.answer_soon()
    return scheduler_named(choose_scheduler(target), target).survey()


@request
def listing(session: Session[RunUpdate], *, project: str, recent: Optional[int]) -> None:
    """Streams every live run, and the `recent` last to end, or all. A sweep counts once."""
    session.answer_soon()
    runs = run_folder.folders_in(run_folder.runs_folder(session.root, project))
    if recent is not None:
        dated = [(ended_at(run), run.name.split("/")[0]) for run in runs]
        groups = {name: at for at, name in sorted((at, name) for at, name in dated if at is not None)}
        shown = {name for at, name in dated if at is None}.union(sorted(groups, key=groups.__getitem__)[-recent:])
        runs = [run for run in runs if run.name.split("/")[0] in shown]
    _send_statuses(session, runs)


@request
def named(session: Session[RunUpdate], *, project: str, name: str) -> None:
    """Streams the run of that name, or the trials of that sweep."""
    session.answer_soon()
    _send_statuses(session, run_folder.runs_called(session.root, project, name))


@request
def spec(session: Session, *, ref: RunRef) -> Spec:
    return run_folder.locate(session.root, ref).latest().spec


@request
def trial_fields(session: Session[TrialFields], *, refs: List[RunRef]) -> None:
    """Streams what sets each trial apart from the others."""
    for ref in refs:
        own = run_folder.locate(session.root, ref).latest().spec
        session.send(
            {
                "label": own["label"],
                "settings": own["settings"],
                "words": own["words"],
                "config_text": own["config_text"],
            }
        )


@request
def watch(session: Session[RunUpdate], *, refs: List[RunRef], patience: Optional[float]) -> None:
    """Streams the status of each run when it changes, until all have ended or `patience` seconds have passed."""
    watcher = _Watcher(session, [run_folder.locate(session.root, ref) for ref in refs], patience)
    while watcher.report():
        session.pause(0.1 + len(watcher.live) / 1000)


@request
def follow(
    session: Session[RunUpdate],
    *,
    ref: RunRef,
    position: OutputPosition,
    last: Optional[int],
    live: bool,
    patience: Optional[float],
) -> None:
    """Streams output from `position` to the end of attempt `last`. `live` waits for more, and adds changed statuses."""
    run = run_folder.locate(session.root, ref)
    watcher = _Watcher(session, [run], patience)
    while True:
        # Looking first and reading second leaves nothing unread behind an end.
        attempt = Attempt(run, position["attempt"])
        is_over = bool(attempt.moved() or attempt.end())
        while _send_output(session, attempt, position) and not watcher.is_late():
            pass
        if is_over and attempt.number < (last or run.latest().number):
            position = {"attempt": attempt.number + 1, "notes": 0, "log": 0}
            continue
        goes_on = live and watcher.report()
        if is_over or not live or watcher.is_late():
            return
        if goes_on:
            session.pause(LOOK_SECONDS)
        elif not attempt.end():
            return


@request
def tail(session: Session, *, ref: RunRef, attempt: int, lines: int) -> int:
    """The offset at which the last lines of a log begin, found without reading the rest."""
    try:
        with open(Attempt(run_folder.locate(session.root, ref), attempt).log, "rb") as log:
            start = max(0, log.seek(0, os.SEEK_END) - max(CHUNK, min(lines * 1024, 16 * CHUNK)))
            log.seek(start)
            text = log.read(16 * CHUNK)
    except FileNotFoundError:
        return 0
    cut = len(text) - text.endswith(b"\n")
    for _ in range(lines):
        cut = text.rfind(b"\n", 0, max(cut, 0))
    return start + min(cut + 1, len(text))


@request
def excerpts(session: Session, *, ref: RunRef, attempt: int, lines: int, most: int) -> Dict[str, Excerpt]:
    """The last lines of an attempt's log and of offsite's notes on it, each in at most `most` characters."""
    own = Attempt(run_folder.locate(session.root, ref), attempt)
    for stream in ("log", "notes"):
        files.exists_now(own.file(stream))  # for its size, on a network disk
    return {stream: last_lines(own.file(stream), lines, most) for stream in ("log", "notes")}


class _Watcher:
    def __init__(self, session: Session[RunUpdate], runs: List[RunFolder], patience: Optional[float]) -> None:
        self.session = session
        self.live = runs
        self.deadline = None if patience is None else time.monotonic() + patience
        self.interval = OBSERVE_SECONDS[scheduler_of(runs[0].latest().spec).is_on_cluster]
        self.observed_at = float("-inf")
        self.observations = 0
        self.sent: Dict[str, RunStatus] = {}
        self.stamps: Dict[str, List[object]] = {}

    def is_late(self) -> bool:
        return self.deadline is not None and time.monotonic() > self.deadline

    def report(self) -> bool:
        """Sends what has changed. False when there is nothing more to wait for."""
        if time.monotonic() - self.observed_at > min(self.interval, 2.0**self.observations):
            self.stamps = {run.path: _stamp(run) for run in self.live}
            statuses = list(zip(self.live, run_status.observe(self.live)))
            self.observed_at = time.monotonic()
            self.observations = min(self.observations + 1, 8)
        else:
            changed = [run for run in self.live if self.stamps[run.path] != _stamp(run)]
            self.stamps.update((run.path, _stamp(run)) for run in changed)
            statuses = [(run, status_of(run.latest())) for run in changed]
        fresh = [status for run, status in statuses if status != self.sent.get(run.path)]
        self.sent.update((run.path, status) for run, status in statuses)
        if fresh:
            self.session.send({"views": fresh})
        self.live = [run for run in self.live if self.sent[run.path].get("ended") is False]
        return bool(self.live) and not self.is_late()


def _stamp(run: RunFolder) -> List[object]:
    """Changes when the records have news that a scheduler need not be asked about."""
    attempt = run.top()
    status = attempt.progress()
    return [attempt.number, bool(attempt.started()), status.get("state"), status.get("wandb_run_name"), attempt.end()]


def _send_output(session: Session[RunUpdate], attempt: Attempt, position: OutputPosition) -> bool:
    sent = False
    for stream in ("notes", "log"):
        if not files.exists_now(attempt.file(stream)):  # also for its size
            continue
        try:
            with open(attempt.file(stream), "rb", buffering=0) as file:
                file.seek(position[stream])
                data = file.read(CHUNK)
        except FileNotFoundError:
            continue
        if data:
            position[stream] += len(data)
            session.send({"stream": stream, "position": position}, data)
            sent = True
    return sent


def _send_statuses(session: Session[RunUpdate], runs: List[RunFolder]) -> None:
    statuses = [
        status if "_metric" in status or status.get("_unreadable") else with_metric(run, status)
        for run, status in zip(runs, run_status.observe(runs))
    ]
    for start in range(0, len(statuses), 2000):
        session.send({"views": statuses[start : start + 2000]})


def ended_at(run: RunFolder) -> Optional[float]:
    """Without opening a file: a summary holds if no slot has been taken since it was written."""
    try:
        written = os.stat(run.summary).st_mtime
        return written if written > os.stat(run.path + "/attempts").st_mtime else None
    except OSError:
        return None

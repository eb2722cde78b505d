"""The first process of a job's pod. It starts a keeper for each of its runs whose turn has come.

A Job may start a pod at any time, also beside an earlier one, so the records alone decide what a pod does. It exits
with 0 when its runs need no further pod, and otherwise with AGAIN. It never waits long, since it holds GPUs.
"""

import os
import queue
import signal
import subprocess
import threading
import time
from typing import Dict, List, Optional

from offsite.agent.attempt.keeper import PASSED_ON, belongs_to
from offsite.agent.attempt.pack import conclude_if_killed
from offsite.agent.lifecycle import crashes, ending, needs
from offsite.agent.runs.shared_disk import HEARTBEAT_SECONDS, age_of, disk_delay
from offsite.agent.schedulers.base import keeper_command
from offsite.agent.schedulers.batch.job_evidence import has_run
from offsite.shared import agent_log, files, processes
from offsite.shared.errors import OffsiteError
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import Attempt, RunFolder
from offsite.shared.schema import POD_VARIABLE

from . import lease
from .allocation import PODS_VARIABLE
from .gathering import is_behind_another
from .launches import GONE, Plan, lease_file, lease_seconds, may_be_running
from .questions import AGAIN, INDEX_VARIABLE

LOOK_SECONDS = 0.1
PRESENT_SECONDS = 3 * HEARTBEAT_SECONDS  # within which a pod that is there has touched its file


def main(arguments: List[str]) -> int:
    plan: Optional[Plan] = files.read_json(arguments[0])
    assert plan, "the pod's command has looked for it"
    pack, rank = divmod(int(os.environ[INDEX_VARIABLE]), plan["nodes"])
    pod = Pod()
    turns = [Turn(pod, RunFolder(path), plan["launch"], rank) for path in plan["packs"][pack]]
    threads = [threading.Thread(target=turn.take, daemon=True) for turn in turns]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        pod.reap()
        time.sleep(LOOK_SECONDS)
    return 0 if all(turn.is_spent for turn in turns) else AGAIN


class Pod:
    """Process 1 inherits every orphan, and gets only the signals that it handles."""

    def __init__(self) -> None:
        self.is_leaving = False
        self._keepers: Dict[int, "queue.Queue[int]"] = {}
        self._starting = threading.Lock()
        for number in PASSED_ON:
            signal.signal(number, lambda n, _: self._pass_on(n))

    def keep(self, attempt: Attempt, variables: Dict[str, str]) -> None:
        """Returns once the attempt's processes in this pod are gone."""
        ended: "queue.Queue[int]" = queue.Queue()
        with lease.holding(lease_file(attempt), lease_seconds(attempt.spec)):
            with self._starting:
                keeper = subprocess.Popen(keeper_command(*attempt.arguments), env={**os.environ, **variables})
                self._keepers[keeper.pid] = ended
            if self.is_leaving:
                processes.send([keeper.pid], signal.SIGTERM)
            keeper.returncode = ended.get()
            conclude_if_killed(attempt, keeper.pid)

    def reap(self) -> None:
        with self._starting:
            for pid, code in processes.reap().items():
                if pid in self._keepers:
                    self._keepers.pop(pid).put(code)

    def _pass_on(self, number: int) -> None:
        self.is_leaving = self.is_leaving or number in (signal.SIGTERM, signal.SIGINT)
        processes.send(list(self._keepers), number)


class Turn:
    """One pod's part in one run."""

    def __init__(self, pod: Pod, run: RunFolder, launch: str, rank: int) -> None:
        self.pod, self.run, self.launch, self.rank = pod, run, launch, rank
        self.is_spent = False  # whether the run needs no further pod of this index
        self._began = time.monotonic()

    def take(self) -> None:
        with agent_log.logged("running a pod"):
            if self.rank:
                self._follow()
            else:
                self._lead()
            self.is_spent = self._needs_no_pod()

    def _lead(self) -> None:
        for attempt in iter(self._look, None):
            if attempt.started():
                if not self._awaits_end(attempt):
                    return
            elif attempt.spec["needs"]:
                if not self._awaits_needs(attempt):
                    return
            elif attempt.submission() and not self._overlaps(attempt):
                others = self._other_pods(attempt)
                if None not in others:
                    names = [os.environ[POD_VARIABLE], *filter(None, others)]
                    self.pod.keep(attempt, {PODS_VARIABLE: " ".join(names)})
                    return

    def _follow(self) -> None:
        """A further node says that it is there, and then waits for the spec that the first node writes for it."""
        mark = None
        for attempt in iter(self._look, None):
            if self._joins_or_is_spent():
                return
            if attempt.spec["needs"] and needs.verdict_for(attempt.spec).wait and self._late():
                break
            if not attempt.started():
                mark = _mark_of(attempt, self.rank)
                if (age_of(mark) or PRESENT_SECONDS) > HEARTBEAT_SECONDS:
                    files.replace_json(mark, {"pod": os.environ[POD_VARIABLE]}, sync=False)
        if mark and not self.pod.is_leaving:
            # The first node may have seen the mark just now, and would wait for this pod in vain.
            files.remove(mark)
            give_up = time.monotonic() + PRESENT_SECONDS
            while time.monotonic() < give_up and not self._joins_or_is_spent():
                time.sleep(LOOK_SECONDS)

    def _joins_or_is_spent(self) -> bool:
        # In this order, or a last attempt that starts with this pod between the two looks would be left without it.
        is_spent, attempt = self._needs_no_pod(), self._live()
        return not attempt or self._joins(attempt) or is_spent

    def _joins(self, attempt: Attempt) -> bool:
        """Runs this pod's rank, if the attempt has started with this pod."""
        own = attempt.of_rank(self.rank)
        if os.environ[POD_VARIABLE] not in attempt.started().get("hosts", []) or own.started():
            return False
        give_up = time.monotonic() + lease_seconds(attempt.spec)
        while not files.exists_now(own.file("spec.json")) and not attempt.end() and time.monotonic() < give_up:
            time.sleep(LOOK_SECONDS)
        if not attempt.end():
            self.pod.keep(own, {})
        give_up = time.monotonic() + PRESENT_SECONDS  # for the first node to say whether another attempt follows
        while not (attempt.outcome() or attempt.end()) and time.monotonic() < give_up:
            time.sleep(LOOK_SECONDS)
        return True

    def _look(self) -> Optional[Attempt]:
        """The launch's live attempt, for as long as this pod may wait."""
        waited, attempt = time.monotonic() - self._began, self._live()
        if not attempt or self.pod.is_leaving or self._has_waited_enough(attempt, waited):
            return None
        if waited < LOOK_SECONDS:
            return attempt
        time.sleep(min(1.0, waited / 10))
        return self._live()

    def _has_waited_enough(self, attempt: Attempt, waited: float) -> bool:
        spec = attempt.spec
        is_gathering = spec["job"]["nodes"] > 1 and not spec["needs"] and not attempt.started()
        gives_way = is_gathering and is_behind_another(spec, PRESENT_SECONDS)
        return waited > (2 * PRESENT_SECONDS if gives_way else 1.5 * lease_seconds(spec) + disk_delay(attempt.path))

    def _live(self) -> Optional[Attempt]:
        try:
            attempt = self.run.latest()
        except OffsiteError:  # the launch was undone, or the run removed
            return None
        return attempt if belongs_to(attempt, self.launch) and not attempt.end() else None

    def _late(self) -> bool:
        """Whether all that was on the volume when this pod began has had time to show."""
        return time.monotonic() > self._began + disk_delay(self.run.path)

    def _needs_no_pod(self) -> bool:
        attempt = self._live()
        if not attempt or not attempt.started():
            return not attempt
        outcome = attempt.outcome()
        return attempt.number == attempt.spec["last_attempt"] or bool(outcome and outcome.get("next") is False)

    def _awaits_end(self, attempt: Attempt) -> bool:
        """Of an attempt that another pod has begun. False if this pod should leave."""
        if attempt.number == attempt.spec["last_attempt"]:
            return False  # if that pod is gone, a client can learn why, and this one cannot
        told = attempt.progress().get("ending")
        if not has_run(attempt) or not may_be_running(attempt):
            ending.conclude_vanished(attempt, crashes.explain(attempt) or told or make_end("node_lost", GONE))
            return True
        # A pod that Kubernetes has given up may well train on, and is left to it.
        is_well = (age_of(lease_file(attempt)) or 0) < PRESENT_SECONDS and not told and not attempt.outcome()
        return not is_well or time.monotonic() < self._began + 2 * PRESENT_SECONDS

    def _awaits_needs(self, attempt: Attempt) -> bool:
        """False if this pod should leave."""
        wait, end = needs.verdict_for(attempt.spec)
        if end:
            needs.give_up([attempt], end)
        elif not wait:
            needs.admit([attempt], {})
        return not wait or not self._late()

    def _overlaps(self, attempt: Attempt) -> bool:
        """Whether a further node of the attempt before may still run, although the first has recorded the end."""
        before = Attempt(self.run, attempt.number - 1)
        ranks = [before.of_rank(int(rank)) for rank in files.list_folder(before.file("ranks"))]
        return any(has_run(rank) and not rank.end() and may_be_running(rank) for rank in ranks)

    def _other_pods(self, attempt: Attempt) -> List[Optional[str]]:
        """The name of each further node's pod, or None where there is none."""
        marks = [_mark_of(attempt, rank) for rank in range(1, attempt.spec["job"]["nodes"])]
        ages = [age_of(mark) if files.exists_now(mark) else None for mark in marks]
        present = [age is not None and age < PRESENT_SECONDS for age in ages]
        return [(files.read_cache(mark) or {}).get("pod") if there else None for mark, there in zip(marks, present)]


def _mark_of(attempt: Attempt, rank: int) -> str:
    return attempt.file(f"pod-{rank}")

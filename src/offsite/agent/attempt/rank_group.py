"""Keeps the ranks of an attempt together: all prepared before any starts, and the first failure ends all.

This module has the case of one node, and what a keeper needs. `ranks.py` has the conversation between several.
"""

import os
import socket
import subprocess
import time
from typing import List, Optional, Sequence

from offsite.agent.runs.spec import starts_own_tasks
from offsite.agent.schedulers.base import Allocation
from offsite.shared import files, host
from offsite.shared.records.run_folder import FORMAT, Attempt, RunFolder
from offsite.shared.schema import End, Spec
from offsite.shared.wire import Json


class RankGroup:
    """The supervisor's view of the other ranks. Here there are none."""

    alone = True
    keeps_time = True  # rank 0 does so for all
    shares_work = False  # whether rank 0 has laid out this rank's work folder
    tick = 1.0  # the longest that the supervisor may sleep

    def __init__(self) -> None:
        self.verdict: Optional[End] = None  # an end that another rank imposes
        self.time_left: Optional[float] = None  # the grace, once rank 0 has said that the time is up
        self.has_started = False
        self.ready = False
        self.checkpoint: Optional[str] = None

    @property
    def is_gentle(self) -> bool:
        """Whether the verdict leaves time to save. After a failure the others only hang in a collective."""
        return bool(self.verdict and self.verdict["state"] in ("stopped", "timed_out", "preempted"))

    def descriptors(self) -> List[int]:
        return []

    def listen(self, readable: Sequence[int]) -> None:
        """Called on every turn of the supervisor's loop."""

    def may_prepare(self) -> bool:
        return True

    def is_ready(self, checkpoint: Optional[str]) -> None:
        self.ready, self.checkpoint = True, checkpoint

    def start(self) -> Optional[Json]:
        """Once, when every rank is ready: rank 0's `address` and `port`, and its `checkpoint`."""
        if not self.ready or self.has_started:
            return None
        self.has_started = True
        return {"address": "127.0.0.1", "port": free_port(), "checkpoint": self.checkpoint}

    def time_is_up(self, grace: float) -> None:
        """Each rank whose command still runs is to end as timed out."""

    def ends(self, end: End) -> None:
        """This rank's job has ended or is being ended."""

    def may_part(self, end: End) -> bool:
        return True

    def part(self, end: End) -> Json:
        """The end to record, now that this rank's processes are gone."""
        return end


class Rendezvous:
    """Rank 0's listening socket. The keeper holds it, so that it stays the same from one attempt to the next."""

    def __init__(self, spec: Spec, allocation: Allocation) -> None:
        self.allocation = allocation
        self.size = 1 if starts_own_tasks(spec) and allocation.starts_ranks else spec["job"]["nodes"]
        self.listener: Optional[socket.socket] = None
        self.card: Json = {}
        if self.size > 1 and spec["rank"] == 0:
            from .rendezvous import own_addresses

            self.listener = socket.socket()
            self.listener.bind(("", 0))
            self.listener.listen(self.size + 16)
            self.card = {"leader": {"addresses": own_addresses(), "port": self.listener.getsockname()[1]}}

    def start_ranks(self, attempt: Attempt) -> "List[subprocess.Popen[bytes]]":
        """Under a scheduler. On plain hosts the client has started them."""
        if not self.listener or not self.allocation.starts_ranks:
            return []
        started = []
        for rank in range(1, self.size):
            run = RunFolder(attempt.file(os.path.join("ranks", str(rank))))
            gang = dict(attempt.spec["gang"], **self.card)
            spec = dict(
                attempt.spec, rank=rank, gang=gang, leader_folder=attempt.run.path, first_attempt=attempt.number
            )
            files.make_private_folder(os.path.join(run.path, "attempts"))
            files.replace_json(os.path.join(run.path, "run.json"), {"format": FORMAT, "id": spec["id"]})
            run.take_slot(attempt.number, "spec.json", spec)
            keeper = host.agent_command(
                "offsite.agent.attempt.keeper", run.path, str(attempt.number), attempt.spec["launch"]
            )
            with open(attempt.notes, "ab") as notes:
                words = self.allocation.rank_command(rank, keeper)
                started.append(subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=notes, stderr=notes))
        return started

    def join(self, attempt: Attempt, log: int) -> RankGroup:
        if self.size == 1:
            return RankGroup()
        from . import rendezvous

        return (
            rendezvous.Leader(attempt, self.listener, self.size, log) if self.listener else rendezvous.Follower(attempt)
        )


def await_ranks(ranks: "Sequence[subprocess.Popen[bytes]]", patience: float = 15.0) -> None:
    """Lets the other nodes clean up before their launchers are killed."""
    deadline = time.monotonic() + patience
    while any(rank.poll() is None for rank in ranks) and time.monotonic() < deadline:
        time.sleep(0.02)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])

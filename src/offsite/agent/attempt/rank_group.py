"""Keeps the ranks of an attempt together: all prepared before any starts, and the first failure ends all.

This module has the case of one node, and what a keeper needs. rank_protocol.py has the case of several.
"""

import os
import re
import socket
import subprocess
import time
from typing import Any, Dict, List, Optional, Sequence

from offsite.agent.runs.spec import starts_own_tasks
from offsite.agent.schedulers.base import Allocation, keeper_command
from offsite.shared import files, host
from offsite.shared.records.run_folder import FORMAT, Attempt
from offsite.shared.schema import End, JobStart, Leader, RunIdentity, Spec

CLEAN_UP_SECONDS = 15.0


class RankGroup:
    """The other ranks, as the supervisor knows them. Here there are none."""

    alone = True
    keeps_time = True  # rank 0 does so for all
    shares_work = False  # whether rank 0 has laid out this rank's work folder
    tick = 1.0  # the longest that the supervisor may sleep

    def __init__(self) -> None:
        self.imposed_end: Optional[End] = None  # by another rank
        self.time_left: Optional[float] = None  # the grace, once rank 0 has said that the time is up
        self.has_started = False
        self.ready = False
        self.checkpoint: Optional[str] = None
        self.answers: Dict[int, Any] = {}  # by rank, to rank 0's last question

    def descriptors(self) -> List[int]:
        return []

    def exchange(self, readable: Sequence[int]) -> None:
        """Called on every turn of the supervisor's loop."""

    def may_prepare(self) -> bool:
        return True

    def mark_ready(self, checkpoint: Optional[str]) -> None:
        self.ready, self.checkpoint = True, checkpoint

    def start(self) -> Optional[JobStart]:
        """Not None once, when every rank is ready."""
        return self._start_at("127.0.0.1") if self.ready and not self.has_started else None

    def _start_at(self, address: str) -> JobStart:
        self.has_started = True
        with socket.socket() as probe:
            probe.bind(("", 0))
            return {"address": address, "port": probe.getsockname()[1], "checkpoint": self.checkpoint}

    def announce_time_limit(self, grace: float) -> None:
        """Each rank whose command still runs is to end as timed out."""

    def announce_end(self, end: End) -> None:
        """This rank's job has ended or is being ended."""

    def ask(self, question: str) -> None:
        """Rank 0 puts one question at a time to the others."""

    def have_answered(self) -> bool:
        return True

    def take_question(self) -> Optional[str]:
        return None

    def answer(self, value: Any) -> None:
        """It reaches rank 0 after what this rank has logged so far."""

    def others_are_gone(self) -> bool:
        return True

    def finish(self, end: End) -> End:
        """The end to record, now that this rank's processes are gone."""
        return end


class Rendezvous:
    """Rank 0's listening socket. The keeper holds it, so that it stays the same from one attempt to the next."""

    def __init__(self, spec: Spec, allocation: Allocation) -> None:
        self.allocation = allocation
        self.size = 1 if starts_own_tasks(spec) and allocation.starts_ranks else spec["job"]["nodes"]
        self.listener: Optional[socket.socket] = None
        self.leader: Optional[Leader] = None
        if self.size > 1 and spec["rank"] == 0:
            self.listener = socket.socket()
            self.listener.bind(("", 0))
            self.listener.listen(self.size + 16)
            self.leader = {"addresses": _own_addresses(), "port": self.listener.getsockname()[1]}

    def start_ranks(self, attempt: Attempt) -> "List[subprocess.Popen[bytes]]":
        """Under a scheduler. On plain hosts the client has started them."""
        if not self.listener or not self.allocation.starts_ranks:
            return []
        spec: Spec = {**attempt.spec, "leader_folder": attempt.run.path, "first_attempt": attempt.number}
        spec["gang"] = {**spec["gang"], "leader": self.leader}
        started = []
        for rank in range(1, self.size):
            run = attempt.of_rank(rank).run
            files.make_private_folder(os.path.join(run.path, "attempts"))
            files.replace_json(os.path.join(run.path, "run.json"), RunIdentity(format=FORMAT, id=spec["id"]))
            run.take_slot(attempt.number, "spec.json", {**spec, "rank": rank})
            words = self.allocation.rank_command(rank, keeper_command(run.path, str(attempt.number), spec["launch"]))
            with open(attempt.notes, "ab") as notes:
                started.append(subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=notes, stderr=notes))
        return started


def await_ranks(ranks: "Sequence[subprocess.Popen[bytes]]") -> None:
    """Lets the other nodes clean up before their launchers are killed."""
    deadline = time.monotonic() + CLEAN_UP_SECONDS
    while any(rank.poll() is None for rank in ranks) and time.monotonic() < deadline:
        time.sleep(0.02)


def _own_addresses() -> List[str]:
    addresses = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    addresses += re.findall(r"([\d.]+)\n\s+/32 host LOCAL", files.text_or_empty("/proc/net/fib_trie"))
    addresses = [address for address in addresses if not address.startswith("127.")] + [host.hostname(), "127.0.0.1"]
    return sorted(set(addresses), key=addresses.index)

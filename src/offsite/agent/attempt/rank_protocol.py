"""What rank 0 and the other ranks tell each other: lines of JSON over TCP, after both prove the launch's token."""

import contextlib
import hashlib
import hmac
import json
import os
import select
import socket
import time
from typing import Any, Dict, List, Optional, Sequence

from offsite.shared import files, host
from offsite.shared.compat import TypedDict
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import End, JobStart

from .rank_group import RankGroup

HEARTBEAT_SECONDS = 1.0
LONGEST_LINE = 2**20
LONGEST_ARCHIVE_SECONDS = 3600
# In units of the target's `timeout`.
SILENCE, JOINING = 6, 30


class RankMessage(TypedDict, total=False):
    """An empty one is a heartbeat."""

    hello: str  # the proof
    end: End  # a follower's job is ending, and why; from the leader, end yours
    # From a follower.
    rank: int
    host: str
    state: str  # "ready", or "gone" once its processes are
    log: str
    notes: str
    answer: Any
    # From the leader.
    prepare: bool
    go: JobStart
    question: str
    time_left: float  # the limit has come
    final: End  # the end to record


class Peer:
    def __init__(self, connection: socket.socket, timeout: float) -> None:
        connection.settimeout(timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection
        self.received_at = self.sent_at = self.looked_at = time.monotonic()
        self.broken = False
        self.state = "joined"
        self.name = ""  # for messages, once it has proven itself
        self._partial = b""

    def send(self, message: RankMessage) -> None:
        self.sent_at = time.monotonic()
        try:
            if not self.broken:
                self.connection.sendall(files.json_bytes(message))
        except OSError:
            self.broken = True

    def receive(self) -> List[RankMessage]:
        try:
            data = self.connection.recv(2**16)
            *lines, self._partial = (self._partial + data).split(b"\n")
            messages: List[Any] = [dict(json.loads(line.decode())) for line in lines]
        except (OSError, ValueError, TypeError, RecursionError):
            data, messages = b"", []
        self.received_at = time.monotonic()
        self.broken = self.broken or not data or len(self._partial) > LONGEST_LINE
        return messages

    def exchange(self, readable: Sequence[int], silence: float) -> List[RankMessage]:
        # A scheduler suspends all ranks together, so a long gap in this process is no silence of the other.
        gap, self.looked_at = time.monotonic() - self.looked_at, time.monotonic()
        if gap > 3 * HEARTBEAT_SECONDS:
            self.received_at = min(self.looked_at, self.received_at + gap)
        messages = self.receive() if not self.broken and self.connection.fileno() in readable else []
        if time.monotonic() - self.sent_at > HEARTBEAT_SECONDS:
            self.send({})
        # What arrived while this process was held up is not silence.
        if time.monotonic() - self.received_at > silence and not select.select([self.connection], [], [], 0)[0]:
            self.broken = True
        return messages


class _Rank(RankGroup):
    alone = False

    def __init__(self, attempt: Attempt) -> None:
        super().__init__()
        self.attempt = attempt
        self.timeout = attempt.spec["target"]["timeout"]
        self.join_by = time.monotonic() + JOINING * self.timeout

    def proof(self, role: str, rank: object) -> str:
        claim = f"{role} {rank} {self.attempt.number}".encode()
        return hmac.new(self.attempt.spec["gang"]["token"].encode(), claim, hashlib.sha256).hexdigest()

    def is_proven(self, message: RankMessage, role: str, rank: object) -> bool:
        offered = str(message.get("hello")).encode("utf-8", "replace")
        return hmac.compare_digest(offered, self.proof(role, rank).encode())

    def impose(self, end: Optional[End]) -> None:
        self.imposed_end = self.imposed_end or end


class LeaderRank(_Rank):
    def __init__(self, attempt: Attempt, listener: socket.socket, size: int, log: int) -> None:
        super().__init__(attempt)
        self.listener, self.size, self.log = listener, size, log
        self.unproven: List[Peer] = []
        self.peers: Dict[int, Peer] = {}
        self.ending: Optional[End] = None

    def descriptors(self) -> List[int]:
        peers = [peer for peer in [*self.unproven, *self.peers.values()] if not peer.broken]
        return [self.listener.fileno(), *(peer.connection.fileno() for peer in peers)]

    def exchange(self, readable: Sequence[int]) -> None:
        self._admit(readable)
        for rank, peer in self.peers.items():
            for message in peer.exchange(readable, SILENCE * self.timeout):
                self._handle(rank, peer, message)
            if peer.broken and peer.state != "gone":
                peer.state = "gone"
                self.impose(make_end("node_lost", f"{peer.name} stopped answering."))
        missing = [rank for rank in range(1, self.size) if rank not in self.peers]
        if missing and time.monotonic() > self.join_by and any(map(self._waits_for_gpus, missing)):
            self.join_by = time.monotonic() + JOINING * self.timeout
        if missing and time.monotonic() > self.join_by:
            problem = "Nodes {} never reached node 0 at {}. A firewall between the hosts is the usual cause."
            address = f"{host.hostname()}:{self.listener.getsockname()[1]}"
            self.impose(make_end("node_unreachable", problem.format(missing, address)))

    def mark_ready(self, checkpoint: Optional[str]) -> None:
        super().mark_ready(checkpoint)
        self._broadcast({"prepare": True})

    def start(self) -> Optional[JobStart]:
        ready = [peer for peer in self.peers.values() if peer.state == "ready"]
        if not self.ready or self.has_started or len(ready) < self.size - 1:
            return None
        addresses = [peer.connection.getsockname()[0] for peer in ready]
        start = self._start_at(next((address for address in addresses if not address.startswith("127.")), addresses[0]))
        self._broadcast({"go": start})
        return start

    def announce_time_limit(self, grace: float) -> None:
        self._broadcast({"time_left": grace})

    def announce_end(self, end: End) -> None:
        if end["state"] != "succeeded":
            self.ending = end
            self._broadcast({"end": end})

    def ask(self, question: str) -> None:
        self.answers = {}
        self._broadcast({"question": question})

    def have_answered(self) -> bool:
        return all(rank in self.answers or peer.state == "gone" for rank, peer in self.peers.items())

    def others_are_gone(self) -> bool:
        return all(peer.state == "gone" for peer in self.peers.values())

    def finish(self, end: End) -> End:
        # A rank that has not come yet is waited for briefly, so that it need not time out to learn of the end.
        deadline = time.monotonic() + self.timeout
        while time.monotonic() < deadline and not (self.others_are_gone() and len(self.peers) == self.size - 1):
            self.exchange(select.select(self.descriptors(), [], [], 0.1)[0])
        self._broadcast({"final": end})
        return end

    def _waits_for_gpus(self, rank: int) -> bool:
        progress = self.attempt.of_rank(rank).progress()
        return bool(progress.get("waits") and not progress.get("state"))

    def _admit(self, readable: Sequence[int]) -> None:
        for peer in self.unproven:
            hello = peer.receive()[:1] if peer.connection.fileno() in readable else []
            rank = hello[0].get("rank") if hello else None
            if rank in range(1, self.size) and rank not in self.peers and self.is_proven(hello[0], "follower", rank):
                assert isinstance(rank, int)
                self.peers[rank], peer.name = peer, f"Node {rank} ({hello[0].get('host')})"
                peer.send({"hello": self.proof("leader", rank)})
                peer.send({"end": self.ending} if self.ending else {"prepare": self.ready})
            elif hello or peer.broken or time.monotonic() - peer.sent_at > self.timeout:
                peer.connection.close()
        self.unproven = [p for p in self.unproven if p not in self.peers.values() and p.connection.fileno() >= 0]
        if self.listener.fileno() in readable:
            with contextlib.suppress(OSError):
                self.unproven.append(Peer(self.listener.accept()[0], SILENCE * self.timeout))
            if len(self.unproven) > self.size + 64:
                self.unproven.pop(0).connection.close()

    def _handle(self, rank: int, peer: Peer, message: RankMessage) -> None:
        label = f"[node {rank}] ".encode()
        log, notes = (
            b"".join(label + line for line in text.encode("latin-1").splitlines(True))
            for text in (message.get("log", ""), message.get("notes", ""))
        )
        if log:
            with contextlib.suppress(OSError):
                os.write(self.log, log)
        if notes:
            self.attempt.note(notes.decode("utf-8", "replace").rstrip("\n"))
        if "end" in message and message["end"]["state"] != "succeeded":
            self.impose({**message["end"], "message": f"{peer.name}: {message['end']['message'] or ''}"})
        if "answer" in message:
            self.answers[rank] = message["answer"]
        peer.state = message.get("state", peer.state)

    def _broadcast(self, message: RankMessage) -> None:
        for peer in self.peers.values():
            peer.send(message)


class FollowerRank(_Rank):
    keeps_time = False
    tick = 0.1  # its log travels on each turn

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self.shares_work = bool(attempt.spec["leader_folder"] or attempt.spec["gang"].get("shares_work"))
        self.leader: Optional[Peer] = None
        self.received: RankMessage = {}  # all of the leader's messages, merged
        self.sent = {"log": 0, "notes": 0}
        self._unproven: Dict[str, Peer] = {}
        self._tried = 0
        self._next_try = 0.0

    def descriptors(self) -> List[int]:
        peers = [self.leader] if self.leader else self._unproven.values()
        return [peer.connection.fileno() for peer in peers if not peer.broken]

    def exchange(self, readable: Sequence[int]) -> None:
        if self.leader is None:
            self._connect(readable)
            return
        self._handle(self.leader.exchange(readable, SILENCE * self.timeout))
        self._send_output(whole=False)
        if self.leader.broken:
            self.impose(make_end("node_lost", "Node 0 stopped answering."))

    def may_prepare(self) -> bool:
        return self.leader is not None and bool(self.received.get("prepare") or not self.shares_work)

    def mark_ready(self, checkpoint: Optional[str]) -> None:
        self._send({"state": "ready"})

    def start(self) -> Optional[JobStart]:
        if self.has_started or "go" not in self.received:
            return None
        self.has_started = True
        return self.received["go"]

    def announce_end(self, end: End) -> None:
        self._send_output(whole=False)
        self._send({"end": end})

    def take_question(self) -> Optional[str]:
        return self.received.pop("question", None)

    def answer(self, value: Any) -> None:
        while self._send_output(whole=False):
            pass
        self._send({"answer": value})

    def finish(self, end: End) -> End:
        while self._send_output(whole=True):
            pass
        self._send({"state": "gone"})
        while self.leader and not self.leader.broken and "final" not in self.received:
            self.exchange(select.select(self.descriptors(), [], [], HEARTBEAT_SECONDS)[0])
        return self.received.get("final") or {**end, "next": False}

    def _connect(self, readable: Sequence[int]) -> None:
        """Tries each of rank 0's addresses, and keeps the connection on which the right process answers.

        One that is accepted but not answered is left open: rank 0's keeper may be archiving the last attempt.
        """
        endpoint, rank = self.attempt.spec["gang"]["leader"], self.attempt.spec["rank"]
        assert endpoint
        for address, peer in list(self._unproven.items()):
            messages = peer.receive() if peer.connection.fileno() in readable else []
            if messages and self.is_proven(messages[0], "leader", rank):
                self.leader = peer
                self._handle(messages)
                return
            if messages or peer.broken:
                self._unproven.pop(address).connection.close()
        if time.monotonic() > self.join_by + (LONGEST_ARCHIVE_SECONDS if self._unproven else 0):
            problem = f"Node 0 could not be reached at {endpoint['addresses']}, port {endpoint['port']}."
            self.impose(make_end("node_lost", problem))
        if time.monotonic() < self._next_try:
            return
        address = endpoint["addresses"][self._tried % len(endpoint["addresses"])]
        self._tried += 1
        if self._tried % len(endpoint["addresses"]) == 0:
            self._next_try = time.monotonic() + 1
        with contextlib.suppress(OSError):
            if address not in self._unproven:
                peer = Peer(socket.create_connection((address, endpoint["port"]), 2), SILENCE * self.timeout)
                peer.send({"hello": self.proof("follower", rank), "rank": rank, "host": host.hostname()})
                self._unproven[address] = peer

    def _handle(self, messages: List[RankMessage]) -> None:
        for message in messages:
            self.received.update(message)
        self.time_left = self.received.get("time_left")
        self.impose(self.received.get("end") or self.received.get("final"))

    def _send_output(self, whole: bool) -> bool:
        """Sends whole lines, so that ranks do not cut into each other's. True if anything was sent."""
        before = dict(self.sent)
        for stream, offset in before.items():
            with contextlib.suppress(FileNotFoundError), open(self.attempt.file(stream), "rb") as file:
                file.seek(offset)
                text = file.read(LONGEST_LINE // 8)
                cut = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
                if not cut and (whole or len(text) == LONGEST_LINE // 8):
                    cut = len(text)
                if cut:
                    self.sent[stream] += cut
                    ended = text[:cut].decode("latin-1") + ("" if text[cut - 1 : cut] in b"\r\n" else "\n")
                    self._send({"log": ended} if stream == "log" else {"notes": ended})
        return self.sent != before

    def _send(self, message: RankMessage) -> None:
        if self.leader:
            self.leader.send(message)

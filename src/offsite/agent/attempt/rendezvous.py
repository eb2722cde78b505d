"""The conversation between rank 0 and the other ranks: lines of JSON over TCP, after both prove the launch's token.

follower: hello, ready, log, end (its job is ending, and why), gone (its processes are)
leader:   hello, prepare, go, time_left (the limit has come), end (end yours), final (the end to record)
Either side also sends an empty heartbeat.
"""

import contextlib
import hashlib
import hmac
import json
import os
import re
import select
import socket
import time
from typing import Dict, List, Optional, Sequence

from offsite.shared import files, host
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import Attempt, RunFolder
from offsite.shared.schema import End
from offsite.shared.wire import Json

from .rank_group import RankGroup, free_port

BEAT_SECONDS = 1.0
LONGEST_LINE = 2**20
LONGEST_ARCHIVE_SECONDS = 3600
# In units of the target's `timeout`.
SILENCE, GATHERING = 6, 30


def own_addresses() -> List[str]:
    addresses = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    with contextlib.suppress(OSError), open("/proc/net/fib_trie", encoding="ascii") as routes:
        addresses += re.findall(r"([\d.]+)\n\s+/32 host LOCAL", routes.read())
    addresses = [address for address in addresses if not address.startswith("127.")] + [host.hostname(), "127.0.0.1"]
    return sorted(set(addresses), key=addresses.index)


class Peer:
    def __init__(self, connection: socket.socket, timeout: float) -> None:
        connection.settimeout(timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection
        self.heard_at = self.spoke_at = self.looked_at = time.monotonic()
        self.broken = False
        self.state = "joined"
        self._partial = b""

    def say(self, **message: object) -> None:
        self.spoke_at = time.monotonic()
        try:
            if not self.broken:
                self.connection.sendall(files.json_bytes(message))
        except OSError:
            self.broken = True

    def hear(self) -> List[Json]:
        try:
            data = self.connection.recv(2**16)
            *lines, self._partial = (self._partial + data).split(b"\n")
            messages = [dict(json.loads(line.decode())) for line in lines]
        except (OSError, ValueError, TypeError, RecursionError):
            data, messages = b"", []
        self.heard_at = time.monotonic()
        self.broken = self.broken or not data or len(self._partial) > LONGEST_LINE
        return messages

    def exchange(self, readable: Sequence[int], silence: float) -> List[Json]:
        # A scheduler suspends all ranks together, so a long gap in this process is no silence of the other.
        gap, self.looked_at = time.monotonic() - self.looked_at, time.monotonic()
        if gap > 3 * BEAT_SECONDS:
            self.heard_at = min(self.looked_at, self.heard_at + gap)
        messages = self.hear() if not self.broken and self.connection.fileno() in readable else []
        if time.monotonic() - self.spoke_at > BEAT_SECONDS:
            self.say()
        # What arrived while this process was held up is not silence.
        if time.monotonic() - self.heard_at > silence and not select.select([self.connection], [], [], 0)[0]:
            self.broken = True
        return messages


class _Rank(RankGroup):
    alone = False

    def __init__(self, attempt: Attempt) -> None:
        super().__init__()
        self.attempt = attempt
        self.timeout: float = attempt.spec["target"]["timeout"]
        self.gather_by = time.monotonic() + GATHERING * self.timeout

    def proof(self, role: str, rank: object) -> str:
        claim = f"{role} {rank} {self.attempt.number}".encode()
        return hmac.new(self.attempt.spec["gang"]["token"].encode(), claim, hashlib.sha256).hexdigest()

    def is_proven(self, message: Json, role: str, rank: object) -> bool:
        return hmac.compare_digest(
            str(message.get("hello")).encode("utf-8", "replace"), self.proof(role, rank).encode()
        )

    def lose(self, message: str) -> None:
        self.verdict = self.verdict or make_end("node_lost", message)


class Leader(_Rank):
    def __init__(self, attempt: Attempt, listener: socket.socket, size: int, log: int) -> None:
        super().__init__(attempt)
        self.listener, self.size, self.log = listener, size, log
        self.strangers: List[Peer] = []
        self.peers: Dict[int, Peer] = {}
        self.names: Dict[int, str] = {}
        self.ending: Optional[Json] = None

    def descriptors(self) -> List[int]:
        peers = [peer for peer in [*self.strangers, *self.peers.values()] if not peer.broken]
        return [self.listener.fileno(), *(peer.connection.fileno() for peer in peers)]

    def listen(self, readable: Sequence[int]) -> None:
        self._admit(readable)
        for rank, peer in self.peers.items():
            for message in peer.exchange(readable, SILENCE * self.timeout):
                self._handle(rank, peer, message)
            if peer.broken and peer.state != "gone":
                peer.state = "gone"
                self.lose(f"Node {rank} ({self.names[rank]}) stopped answering.")
        missing = [rank for rank in range(1, self.size) if rank not in self.peers]
        if missing and time.monotonic() > self.gather_by and any(map(self._waits_for_gpus, missing)):
            self.gather_by = time.monotonic() + GATHERING * self.timeout
        if missing and time.monotonic() > self.gather_by:
            problem = "Nodes {} never reached node 0 at {}. A firewall between the hosts is the usual cause."
            address = f"{host.hostname()}:{self.listener.getsockname()[1]}"
            self.verdict = self.verdict or make_end("node_unreachable", problem.format(missing, address))

    def is_ready(self, checkpoint: Optional[str]) -> None:
        super().is_ready(checkpoint)
        self._tell(prepare=True)

    def start(self) -> Optional[Json]:
        ready = [peer for peer in self.peers.values() if peer.state == "ready"]
        if not self.ready or self.has_started or len(ready) < self.size - 1:
            return None
        self.has_started = True
        addresses = [peer.connection.getsockname()[0] for peer in ready]
        address = next((address for address in addresses if not address.startswith("127.")), addresses[0])
        go = {"address": address, "port": free_port(), "checkpoint": self.checkpoint}
        self._tell(go=go)
        return go

    def time_is_up(self, grace: float) -> None:
        self._tell(time_left=grace)

    def ends(self, end: End) -> None:
        if end["state"] != "succeeded":
            self.ending = end
            self._tell(end=end)

    def may_part(self, end: End) -> bool:
        return all(peer.state == "gone" for peer in self.peers.values())

    def part(self, end: End) -> Json:
        # A rank that has not come yet is waited for briefly, so that it need not time out to learn of the end.
        deadline = time.monotonic() + self.timeout
        while time.monotonic() < deadline and not (self.may_part(end) and len(self.peers) == self.size - 1):
            self.listen(select.select(self.descriptors(), [], [], 0.1)[0])
        self._tell(final=end)
        return end

    def _waits_for_gpus(self, rank: int) -> bool:
        """Under a scheduler, whose ranks keep their records inside rank 0's."""
        records = RunFolder(self.attempt.file(os.path.join("ranks", str(rank))))
        status = Attempt(records, self.attempt.number).progress()
        return bool(status.get("waits") and not status.get("state"))

    def _admit(self, readable: Sequence[int]) -> None:
        for peer in self.strangers:
            hello = peer.hear()[:1] if peer.connection.fileno() in readable else []
            rank = hello[0].get("rank") if hello else None
            if rank in range(1, self.size) and rank not in self.peers and self.is_proven(hello[0], "follower", rank):
                assert isinstance(rank, int)
                self.peers[rank], self.names[rank] = peer, str(hello[0].get("host"))
                peer.say(hello=self.proof("leader", rank))
                peer.say(**({"end": self.ending} if self.ending else {"prepare": self.ready}))
            elif hello or peer.broken or time.monotonic() - peer.spoke_at > self.timeout:
                peer.connection.close()
        self.strangers = [p for p in self.strangers if p not in self.peers.values() and p.connection.fileno() >= 0]
        if self.listener.fileno() in readable:
            with contextlib.suppress(OSError):
                self.strangers.append(Peer(self.listener.accept()[0], SILENCE * self.timeout))
            if len(self.strangers) > self.size + 64:
                self.strangers.pop(0).connection.close()

    def _handle(self, rank: int, peer: Peer, message: Json) -> None:
        label = f"[node {rank}] ".encode()
        for stream in {"log", "notes"}.intersection(message):
            text = b"".join(label + line for line in message[stream].encode("latin-1").splitlines(True))
            if stream == "notes":
                self.attempt.note(text.decode("utf-8", "replace").rstrip("\n"))
            else:
                with contextlib.suppress(OSError):
                    os.write(self.log, text)
        if "end" in message and message["end"]["state"] != "succeeded" and not self.verdict:
            where = f"Node {rank} ({self.names[rank]}): "
            self.verdict = dict(message["end"], message=where + (message["end"]["message"] or ""))
        peer.state = message.get("state", peer.state)

    def _tell(self, **message: object) -> None:
        for peer in self.peers.values():
            peer.say(**message)


class Follower(_Rank):
    keeps_time = False
    tick = 0.1  # its log travels on each turn

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self.shares_work = bool(attempt.spec.get("leader_folder") or attempt.spec["gang"].get("shares_work"))
        self.leader: Optional[Peer] = None
        self.told: Json = {}
        self.sent = {"log": 0, "notes": 0}
        self._calls: Dict[str, Peer] = {}
        self._tried = 0
        self._next_try = 0.0

    def descriptors(self) -> List[int]:
        peers = [self.leader] if self.leader else self._calls.values()
        return [peer.connection.fileno() for peer in peers if not peer.broken]

    def listen(self, readable: Sequence[int]) -> None:
        if self.leader is None:
            self._connect(readable)
            return
        self._note(self.leader.exchange(readable, SILENCE * self.timeout))
        self._send_output(whole=False)
        if self.leader.broken:
            self.lose("Node 0 stopped answering.")

    def may_prepare(self) -> bool:
        return self.leader is not None and bool(self.told.get("prepare") or not self.shares_work)

    def is_ready(self, checkpoint: Optional[str]) -> None:
        self._say(state="ready")

    def start(self) -> Optional[Json]:
        if self.has_started or "go" not in self.told:
            return None
        self.has_started = True
        return dict(self.told["go"])

    def ends(self, end: End) -> None:
        self._send_output(whole=False)
        self._say(end=end)

    def part(self, end: End) -> Json:
        while self._send_output(whole=True):
            pass
        self._say(state="gone")
        while self.leader and not self.leader.broken and "final" not in self.told:
            self.listen(select.select(self.descriptors(), [], [], BEAT_SECONDS)[0])
        return dict(self.told.get("final") or dict(end, next=False))

    def _connect(self, readable: Sequence[int]) -> None:
        """Calls each of rank 0's addresses, and keeps the line on which the right process answers.

        A call that is taken but not answered is left open: rank 0's keeper may be archiving the last attempt.
        """
        card, rank = self.attempt.spec["gang"]["leader"], self.attempt.spec["rank"]
        for address, peer in list(self._calls.items()):
            messages = peer.hear() if peer.connection.fileno() in readable else []
            if messages and self.is_proven(messages[0], "leader", rank):
                self.leader = peer
                self._note(messages)
                return
            if messages or peer.broken:
                self._calls.pop(address).connection.close()
        if time.monotonic() > self.gather_by + (LONGEST_ARCHIVE_SECONDS if self._calls else 0):
            self.lose("Node 0 could not be reached at {addresses}, port {port}.".format(**card))
        if time.monotonic() < self._next_try:
            return
        address = card["addresses"][self._tried % len(card["addresses"])]
        self._tried += 1
        if self._tried % len(card["addresses"]) == 0:
            self._next_try = time.monotonic() + 1
        with contextlib.suppress(OSError):
            if address not in self._calls:
                peer = Peer(socket.create_connection((address, card["port"]), 2), SILENCE * self.timeout)
                peer.say(hello=self.proof("follower", rank), rank=rank, host=host.hostname())
                self._calls[address] = peer

    def _note(self, messages: List[Json]) -> None:
        for message in messages:
            self.told.update(message)
        self.time_left = self.told.get("time_left")
        self.verdict = self.verdict or self.told.get("end") or self.told.get("final")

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
                    ended = text[:cut] if text[cut - 1 : cut] in b"\r\n" else text[:cut] + b"\n"
                    self._say(**{stream: ended.decode("latin-1")})
        return self.sent != before

    def _say(self, **message: object) -> None:
        if self.leader:
            self.leader.say(**message)

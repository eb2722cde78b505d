"""Joins the two halves of the tree sync, either of which may be on a host."""

import contextlib
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from offsite.shared.tree.entries import Listing, Row, listing_packets, read_tree, refusal
from offsite.shared.tree.packets import Listed, Packet, Want, WantRows, covered, read_wants, want_packets
from offsite.shared.tree.receiver import Outcome, Receiver
from offsite.shared.tree.source import Source
from offsite.shared.wire import Request

from . import requests
from .connection import Channel
from .reporter import Reporter

if TYPE_CHECKING:
    from .lanes import Lanes

LANES_FROM_BYTES = 32 * 2**20
LANES_FROM_SECONDS = 0.015  # at a shorter round trip, one session fills a gigabit link

Facts = TypeVar("Facts", bound=Listed)


class RemoteSource(Source, Generic[Facts]):
    """What a `list_` request offers. `facts` is its reply."""

    def __init__(self, channel: Channel, request: Request[Facts, list[Row]]) -> None:
        self._channel = channel
        stream = channel.stream(request)
        super().__init__(read_tree(stream), str)
        self.facts = stream.reply
        self.problems = {str(path): str(why) for path, why in self.facts["problems"].items()}

    def read(self, wants: list[Want]) -> Iterator[Packet]:
        if not wants:
            return
        with _lanes(self._channel, sum(self.entries[want.path].size - want.kept for want in wants), True) as lanes:
            packets = self._channel.stream(requests.tree.read(hub=lanes.hub if lanes else None), want_packets(wants))
            yield from lanes.gather(packets) if lanes else packets


class RemoteReceiver:
    """The receiver that a `plan_` request makes. `folder` is where, once planned."""

    def __init__(self, channel: Channel, request: Request[str, WantRows]) -> None:
        self._channel, self._request = channel, request
        self.folder = ""
        self.expected = 0  # bytes

    def plan(self, listing: Listing) -> list[Want]:
        stream = self._channel.stream(self._request, listing_packets(listing))
        wants = list(read_wants(stream))
        self.folder = str(stream.reply)
        return wants

    def receive(self, packets: Iterable[Packet]) -> Outcome:
        with _lanes(self._channel, self.expected, to_client=False) as lanes:
            request = requests.tree.receive(hub=lanes.hub if lanes else None)
            return Outcome(*self._channel.call(request, lanes.spread(packets) if lanes else packets))


@contextlib.contextmanager
def _lanes(channel: Channel, size: int, to_client: bool) -> "Iterator[Lanes | None]":
    """If one session would hold the transfer back."""
    for _ in range(2):  # the earlier requests may have been slow for other reasons
        if size >= LANES_FROM_BYTES and channel.round_trip >= LANES_FROM_SECONDS:
            channel.call(requests.status.hello())
    if size < LANES_FROM_BYTES or channel.round_trip < LANES_FROM_SECONDS:
        yield None
        return
    from .lanes import Lanes

    with contextlib.closing(Lanes(channel, to_client)) as lanes:
        yield lanes


class Transferred(NamedTuple):
    """`bytes` is the size of the files, and `sent` how much of that had to travel."""

    files: int
    bytes: int
    sent: int
    problems: dict[str, str]
    paths: list[str]


def transfer(
    source: Source,
    receiver: Receiver | RemoteReceiver,
    reporter: Reporter,
    label: str,
    bwlimit: int | None = None,
    dry_run: bool = False,
) -> Transferred:
    wants = receiver.plan(source.listing())
    paths = [want.path for want in wants]
    if unknown := [path for path in paths if path not in source.entries]:
        raise refusal(unknown[0])
    total = sum(source.entries[path].size for path in paths)
    if dry_run:
        return Transferred(len(paths), total, 0, source.problems, paths)
    if isinstance(receiver, RemoteReceiver):
        receiver.expected = total - sum(want.kept for want in wants)
    sent = 0

    def read() -> Generator[Packet, None, None]:
        yield from source.read(wants)

    def metered(packets: Iterator[Packet], advance: Callable[[int], None]) -> Iterator[Packet]:
        nonlocal sent
        for item, blob in rate_limited(packets, bwlimit) if bwlimit else packets:
            yield item, blob
            sent += len(blob)
            advance(covered(item))

    # Closed here, since a traceback that is kept would keep the source's connections open.
    with reporter.transfer(label, total) as advance, contextlib.closing(read()) as packets:
        outcome = receiver.receive(metered(packets, advance))
    return Transferred(outcome.files, outcome.bytes, sent, source.problems | outcome.problems, paths)


def rate_limited(packets: Iterator[Packet], rate: int) -> Iterator[Packet]:
    due = time.monotonic()
    for item, blob in packets:
        # A pause earns no burst.
        due = max(due, time.monotonic() - 0.1) + len(blob) / rate
        yield item, blob
        time.sleep(max(0, due - time.monotonic()))

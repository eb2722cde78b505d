"""What the two halves say to each other: what else there is to know of a listing, what is wanted, and the content."""

from typing import Callable, Dict, Iterable, Iterator, List, NamedTuple, Sequence, Tuple, Union

from offsite.shared.compat import TypedDict

from . import delta
from .entries import CHUNK, Row, in_batches, refusal


class Listed(TypedDict):
    """What the reply to any `list_` request has."""

    problems: Dict[str, str]  # each path that could not be listed, and why


class ListingReply(Listed, total=False):
    latest: str  # the newest match, if one was asked for
    passed: Dict[str, str]  # why each newer one was passed over
    ended: bool  # of a run's results
    location: str  # of a path
    is_folder: bool


class Want(NamedTuple):
    """A file asked for, and what the receiver has that may spare bytes."""

    path: str
    have: str = ""  # SHA-256 of a small file of the same size
    kept: int = 0  # length of an interrupted copy
    kept_hash: str = ""
    block: int = 0
    signature: str = ""  # of an older version, in base64


WantRows = Sequence[Union[str, Tuple[str, str], Want]]
SmallFile = Tuple[str, str, int, int, str, int]  # a Row, and how many bytes of the blob are the file's


class PacketHeader(TypedDict, total=False):
    """Small files come whole. A large one is `open`, any number of `data` and `copy`, and then `close`."""

    files: List[SmallFile]
    open: str  # a path
    size: int
    keep: int  # bytes of an interrupted copy
    data: int  # the blob's length
    copy: int  # bytes of the older version, from `offset`
    offset: int
    close: Row
    drop: str  # a path, in place of its file or of `close`
    why: str
    lane: int  # the further connection on which its blob travels


Packet = Tuple[PacketHeader, bytes]


def dealt_out(
    packets: Iterable[Packet], lanes: Callable[[], Iterable[int]], send: Callable[[int, bytes], None]
) -> Iterator[Packet]:
    """What stays on a transfer's own channel, which is lane 0. Large blobs take turns on it and the `lanes`."""
    dealt = 0
    for header, blob in packets:
        choices = [0, *lanes()]
        is_large = len(blob) >= CHUNK // 8
        dealt += is_large
        lane = choices[dealt % len(choices)] if is_large else 0
        if lane:
            yield {**header, "lane": lane}, b""
            send(lane, blob)
        else:
            yield header, blob


def covered(header: PacketHeader) -> int:
    """How many bytes of files a packet stands for."""
    if "files" in header:
        return sum(row[2] for row in header["files"])
    return int(header.get("data") or header.get("copy") or header.get("keep") or 0)


def want_packets(wants: Iterable[Want]) -> Iterator[Tuple[WantRows, bytes]]:
    for batch in in_batches(wants):
        # Most are new files, and a bare path is the quickest to send and to check.
        yield [want[:2] if want.have else want.path for want in batch if not want.kept and not want.block], b""
        yield from (([want], b"") for want in batch if want.kept or want.block)


def read_wants(packets: Iterable[Tuple[Iterable[object], bytes]]) -> Iterator[Want]:
    for row in (row for rows, _ in packets for row in rows):
        if isinstance(row, str):
            yield Want(row)
            continue
        want = Want(*row) if isinstance(row, list) and 1 < len(row) <= len(Want._fields) else None
        if not want or tuple(map(type, want)) != (str, str, int, str, int, str):
            raise refusal(row)
        if want.signature and not delta.SMALLEST_BLOCK <= want.block <= delta.LARGEST_BLOCK:
            raise refusal(want.block)
        yield want

"""Finds the blocks of an older version in a large file, also where they have shifted.

A rolling checksum is too slow in Python. Instead each block's first bytes are an anchor for bytes.find.
"""

import hashlib
from typing import IO, Dict, Iterator, Optional, Tuple

from .entries import CHUNK

ANCHOR = 16
RECORD = ANCHOR + 16
SMALLEST_BLOCK, LARGEST_BLOCK = 2**15, 2**22


def block_size(size: int) -> int:
    return min(max(SMALLEST_BLOCK, 1 << (size >> 14).bit_length()), LARGEST_BLOCK)


def _fingerprint(block: bytes) -> bytes:
    return hashlib.sha256(block).digest()[: RECORD - ANCHOR]


def signature(file: IO[bytes], block: int) -> bytes:
    blocks = iter(lambda: file.read(block), b"")
    return b"".join(data[:ANCHOR].ljust(ANCHOR) + _fingerprint(data) for data in blocks)


def compare(parts: Iterator[bytes], block: int, old: bytes) -> Iterator[Tuple[Optional[int], bytes]]:
    """Cuts the stream into pieces, each with its offset in the older version, or None if it is new."""
    count = len(old) // RECORD
    known: Dict[bytes, int] = {old[i * RECORD + ANCHOR : (i + 1) * RECORD]: i for i in range(count)}
    window, at, expected, misses = b"", 0, 0, 0

    def next_known() -> int:
        # The nearest blocks follow an insertion; the farther ones catch up with a deletion.
        for ahead in sorted({0, 1, 2, misses, 2 * misses, 2 * misses + 1}):
            start = (expected + ahead) * RECORD
            if start < len(old):
                found = window.find(old[start : start + ANCHOR], at + 1, at + block + ANCHOR - 1)
                if found >= 0 and _fingerprint(window[found : found + block]) in known:
                    return found
        return at + block

    while True:
        while len(window) - at < 2 * block:
            more = next(parts, b"")
            if not more:
                break
            window, at = window[at:] + more, 0
        piece = window[at : at + block]
        if not piece:
            return
        mark = _fingerprint(piece)
        in_order = old[expected * RECORD + ANCHOR : (expected + 1) * RECORD] == mark
        index = expected if in_order else known.get(mark)
        if index is None:
            misses += 1
            piece = window[at : next_known()]
        else:
            expected, misses = index + 1, 0
        yield None if index is None else index * block, piece
        at += len(piece)


def joined(pieces: Iterator[Tuple[Optional[int], bytes]]) -> Iterator[Tuple[Optional[int], int, bytes]]:
    """Neighbouring old pieces as one: (offset, length, no bytes), or (None, length, the new bytes)."""
    start, length = 0, 0
    for offset, piece in pieces:
        if length and (offset != start + length or length >= 64 * CHUNK):
            yield start, length, b""
            length = 0
        if offset is None:
            yield None, len(piece), piece
        else:
            start, length = start if length else offset, length + len(piece)
    if length:
        yield start, length, b""

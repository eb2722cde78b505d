"""Frames: two lengths, one JSON object, and a blob of raw bytes. Both ends use this module."""

import contextlib
import json
import struct
import sys
import threading
from typing import IO, Any, Dict, Generic, Mapping, Tuple, TypeVar

from .errors import OffsiteError

Frame = Tuple[Any, bytes]  # whoever reads a message knows its type

HEADER = struct.Struct("!II")
MAX_PART = 32 * 2**20
BULK = 2**18
F_SETPIPE_SZ = 1031

Reply = TypeVar("Reply", covariant=True)
Item = TypeVar("Item", covariant=True)


class Request(Generic[Reply, Item]):
    """A call of one of the agent's functions, which streams any number of `Item`s and then returns a `Reply`."""

    def __init__(self, name: str, arguments: Dict[str, object]) -> None:
        self.name = name
        self.arguments = arguments


def encode_frame(message: Mapping[str, object], blob_length: int = 0) -> bytes:
    """All of a frame that precedes its blob."""
    text = json.dumps(message, separators=(",", ":")).encode("ascii")
    if max(len(text), blob_length) > MAX_PART:
        size = f"{max(len(text), blob_length)} bytes; the limit is {MAX_PART}"
        raise OffsiteError("A message is too large to send.", size, "Ask for less at once.", "protocol")
    return HEADER.pack(len(text), blob_length) + text


def read_frame(source: IO[bytes]) -> Frame:
    """Raises EOFError when the peer has gone."""
    text_length, blob_length = HEADER.unpack(_read_exactly(source, HEADER.size))
    if max(text_length, blob_length) > MAX_PART:
        raise _garbled(f"a frame of {max(text_length, blob_length)} bytes; the limit is {MAX_PART}")
    text = _read_exactly(source, text_length)
    try:
        message = json.loads(text.decode("ascii"))
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict):
        raise _garbled(repr(text[:80]))
    _widen(source, blob_length)
    return message, _read_exactly(source, blob_length)


class FrameWriter:
    """Writes whole frames, from any thread."""

    def __init__(self, sink: IO[bytes]) -> None:
        self._sink = sink
        self._lock = threading.Lock()

    def write(self, message: Mapping[str, object], blob: bytes = b"") -> None:
        head = encode_frame(message, len(blob))
        with self._lock:
            _widen(self._sink, len(blob))
            self._sink.write(head)
            self._sink.write(blob)
            self._sink.flush()


def _widen(pipe: IO[bytes], blob_length: int) -> None:
    """A wide pipe keeps ssh busy meanwhile. Only for bulk: past 64 MB of them, Linux shrinks a user's new pipes."""
    if blob_length >= BULK and sys.platform == "linux":
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            fcntl.fcntl(pipe, F_SETPIPE_SZ, 2**20)


def _read_exactly(source: IO[bytes], length: int) -> bytes:
    data = source.read(length) if length else b""
    if len(data) < length:
        raise EOFError
    return data


def _garbled(evidence: str) -> OffsiteError:
    hint = "Check that nothing on the host writes to the output of ssh commands."
    return OffsiteError("The other side sent something that is not offsite's protocol.", evidence, hint, "protocol")

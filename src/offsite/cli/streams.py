"""Under --json, keeps stdout free of what other programs print."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

KEPT_BYTES = 2**14


@contextlib.contextmanager
def redirected(descriptor: int, to: int) -> Iterator[None]:
    """Also for child processes."""
    own = os.dup(descriptor)
    os.dup2(to, descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(own, descriptor)
        os.close(own)


class Tail:
    def __init__(self) -> None:
        self.data, self.size = b"", 0

    def read(self, descriptor: int) -> None:
        with open(descriptor, "rb", buffering=0) as source:
            while piece := source.read(2**16):
                self.data, self.size = (self.data + piece)[-KEPT_BYTES:], self.size + len(piece)


@contextlib.contextmanager
def tail_of(descriptor: int) -> Iterator[Tail]:
    """Keeps the end of what is written to it, which is complete after the block."""
    tail, (source, sink) = Tail(), os.pipe()
    reader = threading.Thread(target=tail.read, args=[source], daemon=True)
    reader.start()
    try:
        with redirected(descriptor, sink):
            yield tail
    finally:
        os.close(sink)
    reader.join()

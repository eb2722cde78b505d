"""Where operations tell the user what they are doing. The command line overrides this; a program sees nothing."""

import contextlib
from collections.abc import Callable, Iterator


class Reporter:
    def note(self, text: str) -> None:
        """One message, on stderr."""

    def output(self, data: bytes) -> None:
        """The job's own output."""

    @contextlib.contextmanager
    def transfer(self, label: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
        """Yields a function to call with each number of bytes moved."""
        yield lambda _: None

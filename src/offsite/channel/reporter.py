"""Where operations tell the user what they are doing. The command line overrides this; a program sees nothing."""

import contextlib
from collections.abc import Callable, Iterator

from offsite.shared.schema import RunStatus


class Reporter:
    def note(self, text: str) -> None:
        """One message, on stderr."""

    def output(self, data: bytes) -> None:
        """The job's own output."""

    def notes(self, data: bytes) -> None:
        """What the host says about an attempt, such as the output of building its environment."""

    def changed(self, before: RunStatus, now: RunStatus) -> None:
        """A followed run's status has changed."""

    @contextlib.contextmanager
    def transfer(self, label: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
        """Yields a function to call with each number of bytes moved."""
        yield lambda _: None

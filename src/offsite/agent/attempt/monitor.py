"""What the supervisor asks of whatever judges a running command."""

import abc
from typing import Optional

from offsite.shared.schema import End


class Monitor(abc.ABC):
    look_at = 0.0  # when `look` is next due, by time.monotonic()
    watches_other_nodes = False  # whether it still looks once this node's command has succeeded

    @abc.abstractmethod
    def look(self) -> Optional[End]:
        """The end that the attempt should come to now, with its grace. It must move `look_at` on."""

    def finish(self, end: End) -> None:  # noqa: B027
        """Once the command has gone, however it ended."""

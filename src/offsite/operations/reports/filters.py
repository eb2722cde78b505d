"""Chooses among runs, for `ps`."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from offsite.config.text import suggestion
from offsite.operations.metrics.settings import settings_in
from offsite.shared.errors import UsageError
from offsite.shared.records.endings import ENDINGS
from offsite.shared.schema import RunStatus

STATES = ["queued", "preparing", "running", "succeeded", *sorted({ending.state for ending in ENDINGS.values()})]
_OTHER_TOOLS_STATES = {
    **dict.fromkeys(("pending", "waiting"), "queued"),
    **dict.fromkeys(("completed", "finished", "done", "ok"), "succeeded"),
    **dict.fromkeys(("cancelled", "canceled", "killed"), "stopped"),
    **dict.fromkeys(("error", "crashed"), "failed"),
}


class RunFilter(NamedTuple):
    """A run must have every tag and every text, and one of the states."""

    tags: Sequence[str]
    states: Sequence[str]
    since: float | None  # seconds: it has been live at some time within them
    texts: Sequence[str]

    def accepts(self, status: RunStatus) -> bool:
        if not {*self.tags} <= {*status["tags"]} or (self.states and status["state"] not in self.states):
            return False
        last_live = status["ended_at"] or status["launched_at"] or status["created_at"] or 0
        if self.since is not None and status["ended"] is not False and last_live < time.time() - self.since:
            return False
        searched = _searched(status) if self.texts else ""
        return all(text.casefold() in searched for text in self.texts)


def read_states(given: Sequence[str]) -> list[str]:
    states = [word.strip().lower() for text in given for word in text.split(",")]
    for word in (word for word in states if word not in STATES):
        hint = suggestion(_OTHER_TOOLS_STATES.get(word, word), STATES)
        raise UsageError(f"There is no state {word[:80]!r}.", "", hint, "bad_state")
    return states


def _searched(status: RunStatus) -> str:
    """`--lr 0.1` is also found as lr=0.1, which is how the table shows it."""
    words = status.get("_words") or []
    settings = [*settings_in(words).items(), *(status.get("settings") or {}).items()]
    pairs = [f"{key}={value}" for key, value in settings if key != "command"]
    texts = [status["name"], " ".join(words), *pairs, status.get("label"), *status["tags"], status["note"]]
    return "\n".join(filter(None, texts)).casefold()

"""Asks many hosts at once. The threads are daemons, so that neither Ctrl-C nor a hanging host holds up the exit."""

import threading
import time
from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import Generic, TypeVar

from offsite.shared.errors import OffsiteError

Result = TypeVar("Result")
Subject = TypeVar("Subject")


class Pending(Generic[Result]):
    def __init__(self, task: Callable[[Subject], Result], subject: Subject) -> None:
        self._outcome: Result | Exception

        def work() -> None:
            try:
                self._outcome = task(subject)
            except Exception as error:
                self._outcome = error

        self._thread = threading.Thread(target=copy_context().run, args=[work], daemon=True)  # with the same lease
        self._thread.start()

    @property
    def is_done(self) -> bool:
        return not self._thread.is_alive()

    def ends_by(self, deadline: float) -> bool:
        self._thread.join(max(0, deadline - time.monotonic()))
        return self.is_done

    def outcome(self) -> Result | OffsiteError:
        self._thread.join()
        if isinstance(self._outcome, Exception) and not isinstance(self._outcome, OffsiteError):
            raise self._outcome
        return self._outcome


def in_parallel(task: Callable[[Subject], Result], subjects: Sequence[Subject]) -> list[Result | OffsiteError]:
    """Each subject's result or error, in order."""
    return [pending.outcome() for pending in [Pending(task, subject) for subject in subjects]]


def all_of(task: Callable[[Subject], Result], subjects: Sequence[Subject]) -> list[Result]:
    """Lets every task finish, and then raises the first error."""
    results = []
    for outcome in in_parallel(task, subjects):
        if isinstance(outcome, OffsiteError):
            raise outcome
        results.append(outcome)
    return results

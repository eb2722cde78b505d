"""Google allows ten queries a minute for one VM's guest attributes. The client and the VM share them."""

import time
from typing import List

PAUSES = (1.0, 4.0, 12.0)  # after the first query of a minute, the second, and each further one


class RateLimit:
    def __init__(self) -> None:
        self._times: List[float] = []

    def is_due(self) -> bool:
        now = time.monotonic()
        self._times = [at for at in self._times if now - at < 60]
        return not self._times or now - self._times[-1] >= PAUSES[min(len(self._times), len(PAUSES)) - 1]

    def count(self) -> None:
        self._times.append(time.monotonic())

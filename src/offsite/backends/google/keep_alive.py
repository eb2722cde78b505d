"""Keeps a machine from ending itself while this client still needs it."""

import contextlib
import threading

from offsite.channel.client import Client
from offsite.channel.endpoint import Endpoint
from offsite.shared.errors import OffsiteError

from .agent.monitor_files import HOLD_SECONDS
from .requests import cloud


class KeepAlive:
    """Has a channel of its own, since the usual one may be busy for hours. It ends with the process, or on release."""

    def __init__(self, client: Client, endpoint: Endpoint) -> None:
        self._client = client
        self.endpoint = endpoint
        self.channel = client.connect(endpoint)
        self._released = threading.Event()

    def keep_up(self) -> None:
        """From here on, the channel belongs to the thread."""
        threading.Thread(target=self._renew, daemon=True).start()

    def release(self) -> None:
        self._released.set()
        self.channel.close()

    def _renew(self) -> None:
        while not self._released.wait(HOLD_SECONDS / 4):
            with contextlib.suppress(OffsiteError):
                if self.channel.closed:
                    self.channel = self._client.connect(self.endpoint)
                self.channel.call(cloud.hold())

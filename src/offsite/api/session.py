"""The one client that all calls share, and where their notices go."""

import atexit
import os
import warnings

from offsite.channel.client import Client
from offsite.channel.reporter import Reporter
from offsite.operations.launching.launch import Launch

client = Client()
atexit.register(client.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=client.reset)


class Collector(Reporter):
    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.said: list[str] = []

    def note(self, text: str) -> None:
        self.said.append(text)

    def output(self, data: bytes) -> None:
        self.pieces.append(data)


def warn_of(launch: Launch) -> None:
    for notice in launch.notices:
        warnings.warn(notice, stacklevel=3)

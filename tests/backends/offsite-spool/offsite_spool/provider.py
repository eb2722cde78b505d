"""Reaches a spool's host in a way of its own: through ssh, with a variable that shows it."""

from collections.abc import Sequence

from offsite.backends.provider import Provider
from offsite.channel.endpoint import Endpoint
from offsite.channel.transports.ssh import Ssh


class MarkedSsh(Ssh):
    def command(self, words: Sequence[str], *, timeout: float, terminal: bool, prompt: bool) -> list[str]:
        return super().command(["env", "CAME_BY=marked-ssh", *words], timeout=timeout, terminal=terminal, prompt=prompt)

    def describe(self, host: str) -> str:
        return f"marked ssh {host}"


class SpoolProvider(Provider):
    def endpoints(self) -> list[Endpoint]:
        return [self.endpoint(host, MarkedSsh(["--", host])) for host in self.target.hosts] or super().endpoints()

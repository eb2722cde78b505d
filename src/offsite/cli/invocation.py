"""What one command owns. Each part is made at its first use, so that `--help` loads none."""

import contextlib
import functools
import os
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from offsite.channel.client import Client
    from offsite.operations.runs.workspace import Workspace


class Invocation:
    @functools.cached_property
    def client(self) -> "Client":
        from offsite.channel.client import Client

        return Client()

    @functools.cached_property
    def workspace(self) -> "Workspace":
        from offsite.operations.runs.workspace import Workspace

        from .console import warn

        workspace = Workspace(self.client)
        for notice in workspace.config.notices:
            warn(notice)
        return workspace

    def finish(self) -> None:
        """Every command mentions what costs money unattended."""
        if "workspace" in vars(self):
            from offsite.shared.errors import OffsiteError

            from .console import warn

            with contextlib.suppress(OffsiteError):
                providers = [provider for provider in self.workspace.providers() if provider.makes_machines]
                for line in dict.fromkeys(line for provider in providers for line in provider.reminders()):
                    warn(line)
        if "client" in vars(self):
            self.client.close()
            if not self.client.options.dry_run:
                self.client.options.spares.leave()


def set_debug(ctx: click.Context, _: click.Parameter, value: bool) -> None:
    """As a variable, so that the commands of a pipeline's steps inherit it."""
    if value:
        os.environ["OFFSITE_DEBUG"] = "1"

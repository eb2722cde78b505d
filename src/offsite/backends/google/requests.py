"""What the client may ask of a machine that it has made. See channel/requests.py."""

from typing import TYPE_CHECKING

from offsite.channel.requests import RequestsOf

__all__ = ["cloud"]

if TYPE_CHECKING:
    from .agent import requests as cloud
else:
    cloud = RequestsOf(f"{__package__}.agent.requests")

"""Follows docs/targets/grid-engine.md as its reader does, on a real Grid Engine."""

import re

from docs.test_tutorial import follow, steady
from lab import REPO


def without_the_wait(output):
    """What the client sees of it depends on when it looks."""
    return re.sub(r"(?m)^first(:| has started on) .*\n| is queued", "", steady(output))


def test_the_page_prints_what_it_shows(client, sge):
    follow(REPO / "docs/targets/grid-engine.md", client, client.project, without_the_wait)

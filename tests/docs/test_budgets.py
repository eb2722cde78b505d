"""Follows docs/how-to/budgets.md as its reader does, on a real SSH host."""

import re

from docs.test_tutorial import follow, steady
from lab import REPO


def in_whole_hours(output):
    """The run takes some seconds while the page is followed."""
    return re.sub(" +", " ", re.sub(r"\b\d+\.\d\d?\b", lambda hours: str(round(float(hours[0]))), steady(output)))


def test_a_budget_refuses_a_sweep_until_there_is_room(client, host):
    follow(REPO / "docs/how-to/budgets.md", client, client.project, in_whole_hours)

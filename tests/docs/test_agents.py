"""Follows docs/how-to/agents.md as its reader does, on a real SSH host."""

import re

from docs.test_tutorial import follow, steady
from lab import REPO


def without_news(output):
    """On a busy machine, `wait` may begin before the run has."""
    return re.sub(r"(?m)^fit(: .*| has started on .*)\n", "", steady(output))


def test_the_skill_is_installed_and_the_agents_commands_print_what_the_page_shows(client, host):
    follow(REPO / "docs/how-to/agents.md", client, client.project, without_news)

"""Follows the quick pages whose output is shortened. A line `...` on a page stands for any lines."""

import re

import pytest
from docs.test_tutorial import BLOCK, steady
from lab import REPO

# The page, the page that gives its train.py, and how many of its console blocks need nothing else.
PAGES = [("sweeps", "tutorial", 2), ("batch-scripts", "tutorial", 3), ("searching", "how-to/searching", 1)]


def blocks(page):
    return list(BLOCK.finditer((REPO / f"docs/{page}.md").read_text()))


def in_any_order_of_ending(output):
    """Trials run side by side."""
    return re.sub(r"(?m)^\w+/\d+ succeeded$", "TRIAL succeeded", steady(output))


@pytest.mark.parametrize(("page", "source", "count"), PAGES)
def test_a_page_gives_the_files_that_its_commands_need(client, host, page, source, count):
    own = blocks(f"how-to/{page}")
    for block in blocks(source) + own:
        if block["name"] and block["name"] != "offsite.toml":
            client.write(block["name"], block["text"])
    for block in [block for block in own if block["language"] == "console"][:count]:
        for command in re.split(r"(?m)^\$ ", block["text"])[1:]:
            line, shown = command.split("\n", 1)
            printed = client.sh(f"{line} 2>&1").check().stdout.replace(str(client.home), "/home/alice")
            parts = re.split(r"(?m)^\.\.\.\n", in_any_order_of_ending(shown))
            assert re.fullmatch(r"(?:.*\n)*?".join(map(re.escape, parts)), in_any_order_of_ending(printed)), printed

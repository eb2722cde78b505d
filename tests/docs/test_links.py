"""MkDocs checks the links inside docs/. These are the pages outside it."""

import inspect
import re

import pytest
from lab import REPO

READMES = [REPO / "README.md", *sorted(REPO.glob("examples/*/README.md"))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", READMES, ids=lambda page: str(page.relative_to(REPO)))
def test_relative_links_resolve(page):
    links = [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]
    assert [link for link in links if not resolves(page, link)] == []


@pytest.mark.parametrize("page", ["architecture.md", "extending.md"])
def test_the_contributors_pages_name_files_that_exist(page):
    """A bare name is left out, since it counts from a folder that the text has named. So is the reader's own spool."""
    paths = re.findall(r"`((?:[\w.-]+/)+(?:\w+\.py)?)`", prose(REPO / "docs" / page))
    tops = [REPO, *(REPO / "src/offsite" / part for part in ("", "agent", "operations"))]
    missing = [path for path in paths if not any((top / path).exists() for top in tops)]
    assert paths and [path for path in missing if not re.match(r"offsite_spool|backends/spool", path)] == []


def test_the_guide_to_adding_a_scheduler_has_todays_imports_and_fields():
    text, names = (REPO / "docs/architecture.md").read_text(), {}
    exec("\n".join(re.findall(r"(?m)^from offsite.*", text)), names)
    described = re.findall(r"(?m)^\| `([A-Z]\w+)\(([\w, ]+)\)` \|", text)
    assert len(described) == 7
    for name, fields in described:
        assert ", ".join(inspect.signature(names[name]).parameters).startswith(fields)

"""The generated pages, and the descriptions and headings that they are made from."""

import re
import runpy

import pytest
from lab import REPO
from msgspec.structs import asdict

from offsite.cli.common import OPTION_GROUPS
from offsite.config.backends import built_in
from offsite.config.files import written_keys
from offsite.config.keys import Job, Target
from offsite.config.pipelines import Pipeline, Step
from offsite.config.reference.descriptions import DESCRIPTIONS, PIPELINE_DESCRIPTIONS
from offsite.config.values import read_value


@pytest.fixture(scope="module")
def pages():
    return {
        path.name: text for path, text in runpy.run_path(str(REPO / "scripts/reference_pages.py"))["pages"]().items()
    }


def test_the_generated_pages_are_up_to_date(pages):
    stale = [name for name, text in pages.items() if (REPO / "docs/reference" / name).read_text() != text]
    assert not stale, "Run scripts/reference, and commit what it writes."


def test_every_key_is_described(pages):
    assert DESCRIPTIONS.keys() == {*written_keys([]), "extends", "per_target"}
    assert PIPELINE_DESCRIPTIONS.keys() == {*Pipeline.__struct_fields__, *Step.__struct_fields__}
    for backend in built_in().values():
        assert backend.descriptions.keys() == backend.keys.keys()
    for key in {*written_keys(built_in().values()), *PIPELINE_DESCRIPTIONS}:
        assert re.search(rf"(?m)^\| `{key}` \| [^|]+ \| [A-Z`][^|]+\. \|", pages["keys.md"]), key


def test_a_description_gives_the_default_that_the_code_has():
    defaults = asdict(Job()) | asdict(Target(name="", kind=""))
    for key, kind in written_keys([]).items():
        if defaults[key]:
            stated = re.search(r"Default: `(.*)`\.$", DESCRIPTIONS[key])
            assert stated and read_value(stated[1], kind) == defaults[key], key


def test_every_option_of_a_command_that_takes_a_job_is_under_a_heading(pages):
    helps = [text for text in pages["commands.md"].split("```") if "  --partition NAME" in text]
    commands = {re.search(r"Usage: offsite (.*) \[OPTIONS", text)[1] for text in helps}
    assert commands >= {"run", "resume", "shell", "jupyter", "env build"}
    for text in helps:
        headings = re.findall(r"(?m)^(\w.*):$", text)
        assert headings[0] == "Common options" and set(headings) <= OPTION_GROUPS.keys()
    shown = set(re.findall(r"(?m)^  (?:-\w, )?(-[\w-]+)", "".join(helps)))
    assert sorted(shown) == sorted(" ".join(OPTION_GROUPS.values()).split())

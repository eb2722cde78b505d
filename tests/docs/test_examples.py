"""Every example of offsite.toml in the manual is one that offsite accepts."""

import re
import tomllib
from pathlib import Path

import jsonschema
import pytest

from offsite.config.pipelines import read_pipeline
from offsite.config.reference.schema import json_schema

DOCS = Path(__file__).parents[2] / "docs"
PYPROJECT = re.compile(r"(?m)^\[+(project|tool|build-system|dependency-groups)\b")
SECTION = re.compile(r"(?m)^\[(jobs|targets|environments|pipelines|budget)\b")


def examples():
    for page in sorted(DOCS.rglob("*.md")):
        for number, text in enumerate(re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL), 1):
            if not PYPROJECT.search(text):
                # Keys that are shown without a table are a job's.
                whole = text if SECTION.search(text) else "[jobs.example]\n" + text
                yield pytest.param(whole, id=f"{page.relative_to(DOCS)}-{number}")


def test_the_examples_are_found():
    assert list(examples())


@pytest.mark.parametrize("example", list(examples()))
def test_the_manuals_examples_load_and_fit_the_schema(configure, example):
    jsonschema.validate(tomllib.loads(example), json_schema())
    config = configure(example)
    for name in config.job_names:
        config.build(config.find_targets(None)[0], config.job_table(name), {})
    for name, table in config.pipelines.items():
        assert read_pipeline(table, name).steps


@pytest.mark.parametrize("job", [{"gpuz": 1}, {"time": 90}, {"attempts": 0}, {"host": "a"}, {"launcher": "mpi"}])
def test_the_schema_refuses_what_loading_refuses(job):
    assert not jsonschema.Draft7Validator(json_schema()).is_valid({"jobs": {"train": job}})

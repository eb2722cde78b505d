import re
import tomllib
from pathlib import Path

import jsonschema
import pytest

from offsite.config.descriptions import DESCRIPTIONS, PIPELINE_DESCRIPTIONS
from offsite.config.files import written_keys
from offsite.config.pipelines import read_pipeline
from offsite.config.schema import json_schema

DOCS = Path(__file__).parents[2] / "docs"
PAGES = {"configuration.md": DESCRIPTIONS, "sweeps.md": PIPELINE_DESCRIPTIONS}


def test_every_key_is_described_and_in_the_manual():
    assert DESCRIPTIONS.keys() == {*written_keys(), "extends", "per_target"}
    for page, descriptions in PAGES.items():
        text = (DOCS / page).read_text()
        assert [key for key, line in descriptions.items() if f"| `{key}` | {line} |" not in text] == []


@pytest.mark.parametrize("page", PAGES)
def test_the_manuals_examples_load_and_fit_the_schema(configure, page):
    examples = re.findall(r"```toml\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        jsonschema.validate(tomllib.loads(example), json_schema())
        config = configure(example)
        for name in config.job_names:
            assert config.build(config.find_targets(None)[0], config.job_table(name), {})[0].command
        for name, table in config.pipelines.items():
            assert read_pipeline(table, name).steps


@pytest.mark.parametrize("job", [{"gpuz": 1}, {"time": 90}, {"attempts": 0}, {"host": "a"}, {"launcher": "mpi"}])
def test_the_schema_refuses_what_loading_refuses(job):
    assert not jsonschema.Draft7Validator(json_schema()).is_valid({"jobs": {"train": job}})

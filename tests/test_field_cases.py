"""Tests name the known failures that they cover, as `@pytest.mark.case("F22")`."""

import re

import pytest
from lab import REPO, SAMPLES


def test_every_known_failure_has_a_test():
    table = SAMPLES.parent / "field-cases.md"
    if not table.exists():
        pytest.skip("the list of known failures is not here")
    known = set(re.findall(r"^\| ([FT]\d+) ", table.read_text(), re.MULTILINE))
    tests = "".join(path.read_text() for path in REPO.glob("tests/*/*.py"))
    marks = " ".join(re.findall(r"mark\.case\((.*?)\)", tests))
    assert known and known <= set(re.findall(r"[FT]\d+", marks))

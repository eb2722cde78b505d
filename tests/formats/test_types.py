"""mypy, as this project configures it, checks the keys of records and the arguments of requests."""

import importlib.util
import re
import subprocess
import sys

from lab import REPO, need

SNIPPET = """\
from offsite.channel import requests
from offsite.shared.schema import RunRef, Spec


def use(spec: Spec, ref: RunRef) -> None:
    spec["name"]
    spec.get("name")
    requests.control.stop(refs=[ref])
    spec["misspelt"]
    spec.get("misspelt")
    requests.control.stop(refs=[ref], misspelt=True)
"""


def test_mypy_rejects_a_misspelt_key_or_argument(tmp_path):
    need(importlib.util.find_spec("mypy"), "mypy: scripts/setup installs it")
    (tmp_path / "snippet.py").write_text(SNIPPET)
    words = [sys.executable, "-m", "mypy", "--cache-dir", tmp_path / "cache", "src", tmp_path / "snippet.py"]

    output = subprocess.run(words, cwd=REPO, capture_output=True, text=True).stdout

    errors = re.findall(r"snippet\.py:(\d+): error: (.*)", output)
    misspelt = [number for number, line in enumerate(SNIPPET.splitlines(), 1) if "misspelt" in line]
    assert [int(number) for number, _ in errors] == misspelt, output
    assert all("misspelt" in message for _, message in errors)

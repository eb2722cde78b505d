"""A small file can stand for a vast sweep. Each is refused, or read, within a cap on memory and on CPU time."""

import json
import subprocess
import sys

import pytest


def table(count, prefix="k"):
    return {f"{prefix}{number}": 1 for number in range(count)}


def grid(count):
    return {"grid": {"seed": list(range(count))}}


def doubling(first, then):
    return f"base:\n  a0: &a0 {first}\n" + "".join(f"  a{n + 1}: &a{n + 1} {then(f'*a{n}')}\n" for n in range(5))


def tenfold(alias):
    return f"[{', '.join([alias] * 10)}]"


TOO_LARGE = {
    "aliases.yaml": lambda: doubling("x" * 100_000, tenfold) + "grid: {s: [1]}",
    "merges.yaml": lambda: doubling(json.dumps(table(20_000)), lambda a: f"{{<<: {tenfold(a)}}}") + "grid: {s: [1]}",
    "wide base.json": lambda: json.dumps({"base": table(50_000), "configs": [{"a": n} for n in range(9000)]}),
    "long key.json": lambda: json.dumps({"base": {"a": {"k" * 10**6: table(50_000)}}, **grid(2)}),
    "long label.json": lambda: json.dumps({"configs": [{"_name": "x" * 10**6}], **grid(10_000)}),
    "long list.json": lambda: json.dumps({"base": {"a": [1] * 100_000}, **grid(10_000)}),
    "wide characters.json": lambda: json.dumps({"base": {"a": "\U0001f600" * 50_000}, **grid(100)}),
    "many axes.json": lambda: json.dumps({"grid": {**table(50_000), "seed": list(range(10_000))}}),
    "many values.json": lambda: '{"base": {"a": [' + "1," * 4_000_000 + "1]}}",
    "many tables.toml": lambda: "".join(f"k{n}{'.a' * 30}=1\n" for n in range(100_000)),
    "many cells.csv": lambda: ",".join(table(400)) + ("\n" + "1," * 399 + "1") * 10_000,
}
WITHIN = {
    "wide entry.json": lambda: json.dumps([table(100_000)]),
    "dotted keys.json": lambda: json.dumps({"base": {"a": table(20_000)}, "configs": [table(20_000, "a.n")]}),
    "own keys.json": lambda: json.dumps([table(3, f"t{n}_") for n in range(10_000)]),
    "backslashes.json": lambda: json.dumps([{"a": "\\" * 500_000 + " x"}]),
}
READ = """
import pathlib, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2_000_000 * 1024,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
from offsite.shared.errors import UsageError
from offsite.config.keys import Job
from offsite.config.project import Project
from offsite.config.sweeps.trials import parse_grid
from offsite.operations.planning.trials import trials_for
job = Job(sweep=sys.argv[1] or None, grid=parse_grid(sys.argv[2:]), command="train")
try:
    print(len(trials_for(job, Project("p", pathlib.Path.cwd(), ""), [])), "trials")
except UsageError as error:
    print(error)
"""


def outcome(folder, name, text="", *options):
    if name:
        (folder / name).write_text(text)
    return subprocess.run([sys.executable, "-c", READ, name, *options], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_sweep_past_the_limit_is_refused(tmp_path, name):
    assert "limit of 32 MB" in outcome(tmp_path, name, TOO_LARGE[name]()).stdout


def test_a_long_value_in_the_grid_counts_for_every_trial(tmp_path):
    seeds = "seed=" + ",".join(map(str, range(10_000)))
    assert "limit of 32 MB" in outcome(tmp_path, "", "", "text=" + "x" * 100_000, seeds).stdout


@pytest.mark.parametrize("name", WITHIN)
def test_a_wide_sweep_within_the_limit_is_read(tmp_path, name):
    assert outcome(tmp_path, name, WITHIN[name]()).stdout.endswith(" trials\n")

"""How many faults each variant gets, and the count of those that fired. A plugin of pytest.

FAULTS=10000 asks for at least that many in all. SEED says where the seeds begin.
"""

import os
import shlex
from collections import Counter
from typing import NamedTuple

import pytest


class Share(NamedTuple):
    by_default: int  # how many of its faults get a turn when FAULTS is not set
    in_10_000: int
    per_seed: int


# The cheaper a variant's faults are, the more of them it gets.
VARIANTS = {
    "ssh, shares": Share(12, 4500, 100),
    "ssh, chain": Share(8, 600, 50),
    "ssh, pruned sweep, separate disks": Share(4, 50, 10),
    "ssh, pruned sweep, one disk": Share(4, 50, 10),
    "ssh, archive in S3": Share(7, 120, 30),
    "local": Share(6, 3000, 100),
    "rented container": Share(8, 300, 50),
    "Slurm": Share(10, 300, 30),
    "Slurm, chain": Share(5, 60, 20),
    "Slurm, caching disk": Share(4, 60, 20),
    "Slurm, hold": Share(8, 120, 30),
    "Slurm, pruned sweep, packed": Share(3, 20, 10),
    "Slurm, pruned sweep, held": Share(3, 20, 10),
    "PBS": Share(5, 500, 50),
    "Grid Engine": Share(5, 100, 20),
    "Kubernetes": Share(5, 100, 10),
    "Google Cloud stand-in": Share(6, 100, 10),
}


def seeds(*variants):
    """Runs a test that uses `play` for each seed of each variant. It gets the arguments `variant` and `seed`."""
    first = int(os.environ.get("SEED", 0))
    cases = [(variant, first + n) for variant in variants for n in range(len(_faults_by_seed(variant)))]
    ids = [f"{variant.replace(',', '').replace(' ', '_')}-{seed}" for variant, seed in cases]
    return lambda test: pytest.mark.timeout(1500)(pytest.mark.parametrize(("variant", "seed"), cases, ids=ids)(test))


def _faults_by_seed(variant):
    share = VARIANTS[variant]
    if "FAULTS" not in os.environ:
        return [share.by_default]
    total = -(-int(os.environ["FAULTS"]) * share.in_10_000 // sum(each.in_10_000 for each in VARIANTS.values()))
    return [min(share.per_seed, total - done) for done in range(0, total, share.per_seed)]


@pytest.fixture
def play(request, variant, seed):
    def play(chaos):
        wanted = _faults_by_seed(variant)[seed - int(os.environ.get("SEED", 0))]
        try:
            while (chaos.fired.total() if "FAULTS" in os.environ else chaos.turns) < wanted:
                chaos.step()
            chaos.wind_up()
        except BaseException as error:
            settings = [f"{name}={os.environ[name]}" for name in ("FAULTS", "SEED") if name in os.environ]
            again = shlex.join([*settings, "scripts/test", request.node.nodeid])
            error.add_note(f"Seed {seed} of {variant!r} failed. The same choices are made by:\n{again}")
            raise
        finally:
            request.node.user_properties.append(("faults", (variant, dict(+chaos.fired))))

    return play


def pytest_terminal_summary(terminalreporter):
    by_variant, by_fault, failed = Counter(), Counter(), 0
    for report in (report for outcome in ("passed", "failed") for report in terminalreporter.getreports(outcome)):
        if counted := dict(getattr(report, "user_properties", ())).get("faults"):
            variant, fired = counted
            by_variant[variant] += sum(fired.values())
            by_fault.update(fired)
            failed += report.failed
    if by_variant:
        terminalreporter.section("random faults that fired")
        for counts in (by_variant, by_fault):
            for name, count in counts.most_common():
                terminalreporter.line(f"{count:6}  {name}")
            terminalreporter.line("")
        terminalreporter.line(f"{by_fault.total():6}  in all, and {failed} of the seeds failed")

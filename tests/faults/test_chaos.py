"""Seeded random use under faults.

FAULTS=500 sets how many must strike in each variant, and SEED where the seeds begin.
"""

import os

import pytest
from lab.chaos import Chaos

PER_SEED = 10
FIRST_SEED = int(os.environ.get("SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("FAULTS", 20)) // PER_SEED)


@pytest.mark.parametrize("chain", [False, True], ids=["apart", "chain"])
@pytest.mark.parametrize("seed", SEEDS)
def test_no_fault_breaks_a_promise_on_plain_hosts(lab, client, seed, chain):
    hosts = [lab.add_host(name, gpus=2) for name in ("east", "west")]
    client.configure('[targets.east]\narchive = "~/archive"\n[targets.west]')
    chaos = Chaos(lab, client, hosts, ["east", "west"], seed, chain=chain)
    while chaos.hits.total() < PER_SEED:
        chaos.step()
    chaos.wind_up()


@pytest.mark.parametrize("chain", [False, True], ids=["apart", "chain"])
@pytest.mark.parametrize("seed", SEEDS[::5])
def test_no_fault_breaks_a_promise_under_slurm(lab, client, slurm, seed, chain):
    lone = lab.add_host("lone", gpus=2)
    client.configure(
        '[targets.hpc]\nhost = "hpc"\nscratch = "$SCRATCH/offsite"\narchive = "$DATA/runs"\n[targets.lone]'
    )
    faults = ("die", "kill_all", "cut_link", "kill_client", "stop_scheduler")
    chaos = Chaos(lab, client, [*slurm.hosts, lone], ["hpc", "lone"], seed, faults, slurm, chain)
    try:
        while chaos.hits.total() < PER_SEED // 2:
            chaos.step()
        chaos.wind_up()
    finally:
        for host in slurm.hosts:
            host.path("/usr/local/bin/python3").unlink()


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_no_fault_breaks_a_promise_in_a_hold(lab, client, slurm, seed):
    client.configure('[targets.hpc]\nkind = "slurm"\nhost = "hpc"')
    faults = ("die", "die", "kill_all", "cut_link", "kill_client", "cancel_hold")
    chaos = Chaos(lab, client, slurm.hosts, ["dev", "dev", "dev", "hpc"], seed, faults, slurm, shares=True)
    try:
        while chaos.hits.total() < PER_SEED:
            chaos.step()
        chaos.wind_up()
    finally:
        for host in slurm.hosts:
            host.path("/usr/local/bin/python3").unlink()

"""Seeded random use under faults.

FAULTS=200 sets how many must strike in each variant on plain hosts, and the others get fewer.
SEED sets where the seeds begin.
"""

import os

import pytest
from lab.chaos import Chaos
from lab.sweep_chaos import SweepChaos

PER_SEED = 10
FIRST_SEED = int(os.environ.get("SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("FAULTS", 20)) // PER_SEED)
UNDER_SLURM = ("die", "kill_all", "cut_link", "kill_client", "stop_scheduler")
IN_A_HOLD = ("die", "die", "kill_all", "cut_link", "kill_client", "cancel_hold")


@pytest.fixture
def cluster(client, slurm):
    client.configure('[targets.hpc]\nhost = "hpc"\nscratch = "$SCRATCH/offsite"\narchive = "$DATA/runs"')
    yield slurm
    for host in slurm.hosts:
        host.path("/usr/local/bin/python3").unlink(missing_ok=True)


def play(chaos, faults):
    while chaos.hits.total() < faults:
        chaos.step()
    chaos.wind_up()


@pytest.mark.parametrize("variant", ["shares", "chain"])
@pytest.mark.parametrize("seed", SEEDS)
def test_no_fault_breaks_a_promise_on_plain_hosts(lab, client, seed, variant):
    hosts = [lab.add_host(name, gpus=2) for name in ("east", "west")]
    client.configure('[targets.east]\narchive = "~/archive"\n[targets.west]')
    play(Chaos(lab, client, hosts, ["east", "west"], seed, **{variant: True}), PER_SEED)


@pytest.mark.parametrize("chain", [False, True], ids=["apart", "chain"])
@pytest.mark.parametrize("seed", SEEDS[::5])
def test_no_fault_breaks_a_promise_under_slurm(lab, client, cluster, seed, chain):
    hosts = [*cluster.hosts, lab.add_host("lone", gpus=2)]
    play(Chaos(lab, client, hosts, ["hpc", "lone"], seed, UNDER_SLURM, cluster, chain), PER_SEED // 2)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_no_fault_breaks_a_promise_in_a_hold(lab, client, cluster, seed):
    targets = ["dev", "dev", "dev", "hpc"]
    play(Chaos(lab, client, cluster.hosts, targets, seed, IN_A_HOLD, cluster, shares=True), PER_SEED)


@pytest.mark.parametrize("disk", [None, "lab"], ids=["separate disks", "one disk"])
@pytest.mark.parametrize("seed", SEEDS[::2])
def test_no_fault_breaks_a_promise_of_a_pruned_sweep_on_a_pool(lab, client, seed, disk):
    hosts = [lab.add_host(name, gpus=1, shared_home=disk) for name in ("east", "west")]
    client.configure('[targets.lab]\nkind = "ssh"\nhosts = ["east", "west"]')
    play(SweepChaos(lab, client, hosts, ["lab"], seed), PER_SEED // 2)


@pytest.mark.parametrize("target", ["hpc", "dev"], ids=["packed", "held"])
@pytest.mark.parametrize("seed", SEEDS[::5])
def test_no_fault_breaks_a_promise_of_a_pruned_sweep_on_a_cluster(lab, client, cluster, seed, target):
    faults = IN_A_HOLD if target == "dev" else UNDER_SLURM
    play(SweepChaos(lab, client, cluster.hosts, [target], seed, faults, cluster), PER_SEED // 2)

"""Seeded random use of batch schedulers under faults."""

import contextlib
import os

import pytest
from lab.caching_disk import caching
from lab.chaos.plan import seeds
from lab.chaos.sweeps import SweepChaos
from lab.chaos.user import FAULTS, Chaos, wait_briefly

UNDER_SLURM = (*FAULTS, "stop_scheduler")
IN_A_HOLD = (*FAULTS, "cancel_hold", "cancel_hold")
WITHOUT_REBOOTS = tuple(fault for fault in FAULTS if fault != "reboot")


@pytest.fixture
def cluster(slurm):
    yield slurm
    for host in slurm.hosts:
        host.path("/usr/local/bin/python3").unlink(missing_ok=True)


@pytest.fixture
def hpc(client, cluster):
    client.configure('[targets.hpc]\nhost = "hpc"\nscratch = "$SCRATCH/offsite"\narchive = "$DATA/runs"')
    return cluster


@seeds("Slurm", "Slurm, chain")
def test_no_fault_breaks_a_promise_under_slurm(lab, client, hpc, play, variant, seed):
    hosts = [*hpc.hosts, lab.add_host("lone", gpus=2)]
    play(Chaos(lab, client, hosts, ["hpc", "hpc", "lone"], seed, UNDER_SLURM, hpc, chain="chain" in variant))


@seeds("Slurm, hold")
def test_no_fault_breaks_a_promise_in_a_hold(lab, client, hpc, play, seed):
    play(Chaos(lab, client, hpc.hosts, ["dev", "dev", "dev", "hpc"], seed, IN_A_HOLD, hpc, shares=True))


@seeds("Slurm, pruned sweep, packed", "Slurm, pruned sweep, held")
def test_no_fault_breaks_a_promise_of_a_pruned_sweep_on_a_cluster(lab, client, hpc, play, variant, seed):
    target, faults = ("dev", IN_A_HOLD) if "held" in variant else ("hpc", UNDER_SLURM)
    play(SweepChaos(lab, client, hpc.hosts, [target], seed, faults, hpc))


class CachingChaos(Chaos):
    """The login node's view of the root is cached for an hour."""

    RECORDS = ("started.json", "status.json", "outcome.json", "end.json", "log")

    def stale_view(self, command):
        """The login node looks at the records just before they change. It counts if it then remembers wrongly."""
        login = self.cluster.login
        attempts = login.path("/mnt/cached").glob("offsite/projects/*/runs/*/attempts/[0-9]*")
        files = [attempt / name for attempt in attempts for name in self.RECORDS]
        seen = {file: f"/proc/{login.pid}/root/mnt/{file.relative_to(login.path('/mnt'))}" for file in files}

        def is_stale():
            return [file for file in files if _size(file) != _size(seen[file])]

        is_stale()
        self.trap.disarm()
        return wait_briefly(is_stale, 2)


def _size(path):
    with contextlib.suppress(FileNotFoundError):
        return os.stat(path).st_size
    return None


@seeds("Slurm, caching disk")
def test_no_fault_breaks_a_promise_on_a_disk_that_shows_changes_late(lab, client, cluster, play, seed):
    # A job that is killed on such a disk is given up only after a minute, so those faults are left to other variants.
    faults = ("stale_view", "stale_view", "kill_client", "cut_link")
    hosts = [*cluster.hosts, lab.add_host("lone", gpus=2)]
    with caching(client, cluster.login):
        play(CachingChaos(lab, client, hosts, ["cluster"] * 3 + ["lone"], seed, faults, cluster))


class PbsChaos(Chaos):
    def _jobs_started(self):
        return sum(state == "R" for state in self.cluster.jobs().values())


@seeds("PBS")
def test_no_fault_breaks_a_promise_under_pbs(lab, client, pbs, play, seed):
    client.configure('[targets.pbs]\nkind = "pbs"\nhost = "pbs"\narchive = "~/archive"')
    pbs.hosts = [pbs.login, *pbs.nodes]
    hosts = [*pbs.hosts, lab.add_host("lone", gpus=2)]
    play(PbsChaos(lab, client, hosts, ["pbs", "pbs", "lone"], seed, WITHOUT_REBOOTS, pbs, chain=seed % 4 == 1))


class GridChaos(Chaos):
    def _jobs_started(self):
        return sum("qw" not in state for state in self.cluster.jobs().values())


@seeds("Grid Engine")
def test_no_fault_breaks_a_promise_under_grid_engine(lab, client, sge, play, seed):
    client.configure('[targets.grid]\nkind = "sge"\nhost = "grid"\narchive = "~/archive"')
    hosts = [*sge.hosts, lab.add_host("lone", gpus=2)]
    faults = (*WITHOUT_REBOOTS, "stop_scheduler")
    play(GridChaos(lab, client, hosts, ["grid", "grid", "lone"], seed, faults, sge, chain=seed % 4 == 0))

"""Seeded random use of Grid Engine under faults. test_chaos.py says how to ask for more."""

import pytest
from faults.test_chaos import PER_SEED, SEEDS, UNDER_SLURM, play
from lab.chaos import Chaos


class GridChaos(Chaos):
    def _holds_nothing(self):
        return sum("qw" not in state for state in self.slurm.jobs().values()) <= (not self.runs["a"]["ended"])


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_no_fault_breaks_a_promise_under_grid_engine(lab, client, sge, seed):
    client.configure('[targets.grid]\nkind = "sge"\nhost = "grid"\narchive = "~/archive"')
    hosts = [*sge.hosts, lab.add_host("lone", gpus=2)]
    play(
        GridChaos(lab, client, hosts, ["grid", "grid", "lone"], seed, UNDER_SLURM, sge, chain=seed % 4 == 0),
        PER_SEED // 2,
    )

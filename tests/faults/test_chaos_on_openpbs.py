"""Seeded random use of a real OpenPBS under faults. test_chaos.py says how to ask for more."""

import pytest
from faults.test_chaos import PER_SEED, SEEDS, UNDER_SLURM, play
from lab.chaos import Chaos
from lab.sites import REAL_OPENPBS

__test__ = REAL_OPENPBS


class PbsChaos(Chaos):
    def _holds_nothing(self):
        return sum(state not in "QH" for state in self.slurm.jobs().values()) <= (not self.runs["a"]["ended"])


@pytest.mark.parametrize("chain", [False, True], ids=["apart", "chain"])
@pytest.mark.parametrize("seed", SEEDS[::2])
def test_no_fault_breaks_a_promise_under_openpbs(lab, client, pbs, seed, chain):
    client.configure('[targets.cluster]\nkind = "pbs"\nhost = "pbs"\narchive = "~/archive"')
    hosts = [pbs.login, *pbs.nodes, lab.add_host("lone", gpus=2)]
    play(PbsChaos(lab, client, hosts, ["cluster", "cluster", "lone"], seed, UNDER_SLURM, pbs, chain), PER_SEED // 2)

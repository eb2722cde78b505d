"""Follows docs/how-to/functions.md on a login node, where its script for submitit runs too."""

import re

from docs.test_tutorial import follow
from lab import REPO


def without_sacct(output):
    """submitit complains that the lab's Slurm has no accounting."""
    return re.sub(r"(?m)^(Slurm accounting|submitit WARNING).*\n", "", output)


def test_functions_run_and_a_submitit_script_moves_by_the_lines_shown(lab, slurm, host):
    client = lab.client("bob", slurm.login)
    client.configure('[targets.lab]\nkind = "ssh"\nhosts = ["gpu-1"]\n[targets.hpc]\nkind = "slurm"')
    follow(REPO / "docs/how-to/functions.md", client, client.project, without_sacct)
    assert "submitit" not in (client.project / "array_job.py").read_text()
    assert len(slurm.calls("sbatch")) == 2

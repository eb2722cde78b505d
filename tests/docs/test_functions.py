"""Follows docs/how-to/functions.md on a login node, where its script for submitit runs too."""

from docs.test_tutorial import follow
from lab import REPO


def test_functions_run_and_a_submitit_script_moves_by_the_lines_shown(lab, slurm, host):
    client = lab.client("bob", slurm.login)
    client.configure('[targets.lab]\nkind = "ssh"\nhosts = ["gpu-1"]\n[targets.hpc]\nkind = "slurm"')
    follow(REPO / "docs/how-to/functions.md", client, client.project)
    assert "submitit" not in (client.project / "array_job.py").read_text()
    assert len(slurm.calls("sbatch")) == 2

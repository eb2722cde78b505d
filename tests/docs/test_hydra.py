"""Follows docs/how-to/hydra.md as its reader does, on the login node of a real Slurm, first with the real submitit."""

import re

from docs.test_tutorial import follow, steady
from lab import REPO, VENV


def without_times(output):
    output = re.sub(r"(?m)^.*(sacct|accounting storage).*\n", "", output)  # submitit misses the lab's accounting
    output = re.sub(r"later/0. succeeded", "later/NN succeeded", output)
    return steady(re.sub(r"\d{4}-\d\d-\d\d[ /][\d:,-]+", "MOMENT", output))


def test_a_multirun_moves_from_submitit_by_one_word(lab, host, slurm):
    client = lab.client(machine=slurm.login)
    host.sh(f"ln -s {VENV} /home/alice/venv").check()
    follow(REPO / "docs/how-to/hydra.md", client, client.project, without_times)

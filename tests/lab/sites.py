"""The kinds of target that the behaviour suite runs on.

To add one, write a fixture named KIND_site that returns a Site, and name the kind in KINDS.
"""

import os
from dataclasses import dataclass

from .client import Client

REAL_OPENPBS = os.environ.get("OPENPBS") == "real"
EXTRA_KINDS = ["openpbs"] if REAL_OPENPBS else []
KINDS = ["local", "ssh", "rented", "slurm", "pbs", "sge", "kubernetes", "gce", "tpu", "spool", *EXTRA_KINDS]


@dataclass
class Site:
    """A client and a target with at least two free GPUs, unless `gpus` says otherwise.

    Whatever else the kind needs, such as a lifetime, belongs in the target's table in the user's config.
    """

    kind: str
    client: Client
    target: str
    gpus: int = 2

    def run(self, *args, **options):
        return self.client.run("run", "--on", self.target, *args, **options)

    def spawn(self, *args, **options):
        return self.client.spawn("run", "--on", self.target, *args, **options)

    def detach(self, *args, **options):
        return self.client.detach("--on", self.target, *args, **options)

import pytest
from lab import wait_until
from lab.fixtures import FAILED


@pytest.fixture
def hpc(client, slurm, request):
    """A client with the targets `hpc`, which is Slurm, and `torque`, which is Torque's commands in front of it."""
    client.configure("""
        [targets.hpc]
        kind = "slurm"
        host = "hpc"
        [targets.torque]
        kind = "pbs"
        host = "hpc"
    """)
    yield client
    wait_until(lambda: request.node.stash[FAILED] or not slurm.jobs(), slurm.jobs, timeout=20)

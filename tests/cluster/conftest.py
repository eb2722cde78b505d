import pytest
from lab import wait_until


@pytest.fixture
def hpc(client, slurm):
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
    wait_until(lambda: not slurm.jobs(), slurm.jobs, timeout=20)

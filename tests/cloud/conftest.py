import pytest
from lab.google import ARCHIVE


@pytest.fixture
def targets(client, cloud):
    """`plain` has no bucket."""
    client.configure(f"""
        [targets.plain]
        kind = "gce"
        gpus = "l4"
        time = "1h"

        [targets.vm]
        kind = "gce"
        gpus = "l4"
        time = "1h"
        archive = "{ARCHIVE}"

        [targets.pod]
        kind = "tpu"
        tpu = "v4-16"
        time = "1h"
        archive = "{ARCHIVE}"
    """)

"""`cloud` is the stand-in, with `client` aimed at it."""

import pytest

from lab.sites import Site

from . import ARCHIVE, Cloud


@pytest.fixture
def cloud(lab, client):
    cloud = Cloud(lab)
    cloud.connect(client)
    yield cloud
    cloud.close()
    assert not cloud.complaints, "\n".join(cloud.complaints)


@pytest.fixture
def gce_site(client, cloud):
    client.configure(
        f'[targets.vm]\nkind = "gce"\nmachine_type = "a2-highgpu-2g"\nlifetime = "1h"\narchive = "{ARCHIVE}"'
    )
    return Site("gce", client, "vm")


@pytest.fixture
def tpu_site(client, cloud):
    client.configure(f'[targets.vm]\nkind = "tpu"\ntpu = "v4-8"\nlifetime = "1h"\narchive = "{ARCHIVE}"')
    return Site("tpu", client, "vm", gpus=0)

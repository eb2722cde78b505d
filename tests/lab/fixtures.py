"""The lab as pytest fixtures. Hosts boot in milliseconds, so each test gets new ones; only Slurm is kept."""

import os

import pytest

from .agent_cache import AgentCache
from .needs import find_python36
from .network import Lab
from .sites import KINDS, Site
from .slurm import Slurm

FAILED = pytest.StashKey[bool]()
# The other folders' tests run as on Windows, where there are none. Each spare that no command takes costs time.
WITH_SPARES = ("behaviour", "docs", "speed")


class Kept:
    """What outlives a test."""

    def __init__(self, lab):
        self.lab, self.slurm = lab, None

    def drop_slurm(self):
        if self.slurm:
            self.slurm.destroy()
            self.slurm = None


def pytest_configure(config):
    config.addinivalue_line("markers", "without_spares: the test counts offsite's processes or sessions on a host")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    item.stash[FAILED] = item.stash.get(FAILED, False) or not report.passed
    return report


@pytest.fixture(scope="session")
def kept():
    with Lab() as lab:
        lab.agent_cache = AgentCache(lab.folder / "offsite", lab.uid("alice"))
        yield Kept(lab)


@pytest.fixture
def lab(kept, request):
    if kept.slurm:
        kept.slurm.login.listed = False  # Only a test that asks for the cluster finds it in its ssh config.
    wants_spares = request.path.parent.name in WITH_SPARES or "LAB_SPARES" in os.environ
    kept.lab.keeps_channels = wants_spares and not request.node.get_closest_marker("without_spares")
    yield kept.lab
    failed = request.node.stash.get(FAILED, True)
    try:
        strays = kept.lab.strays(0 if failed else 15)
        assert failed or not strays, f"processes were left behind: {strays}"
    finally:
        if kept.slurm and (failed or not kept.slurm.is_pristine()):
            kept.drop_slurm()
        kept.lab.reset(keep=kept.slurm.hosts if kept.slurm else ())


@pytest.fixture
def client(lab):
    return lab.client()


@pytest.fixture
def host(lab):
    return lab.add_host("gpu-1", gpus=4)


@pytest.fixture
def pool(lab):
    return [lab.add_host(f"gpu-{number}", gpus=2) for number in (1, 2, 3)]


@pytest.fixture
def slurm(kept, lab):
    if kept.slurm:
        kept.slurm.wipe()
        kept.slurm.login.listed = True
        lab.publish()
    else:
        kept.slurm = Slurm(lab)
    yield kept.slurm
    for host in kept.slurm.hosts:
        if host.is_on:
            host.heal()


@pytest.fixture(params=KINDS)
def site(request):
    return request.getfixturevalue(f"{request.param}_site")


@pytest.fixture
def local_site(client):
    client.machine.gpus.set(4)
    return Site("local", client, "local")


@pytest.fixture
def ssh_site(lab, client):
    """Its agent runs on the oldest Python that offsite supports, wherever that is installed."""
    host = lab.add_host("gpu-1", gpus=4, python="3.6" if find_python36() else "system")
    return Site("ssh", client, host.name)


@pytest.fixture
def slurm_site(client, slurm):
    client.configure('[targets.cluster]\nkind = "slurm"\nhost = "hpc"')
    return Site("slurm", client, "cluster")


@pytest.fixture
def pbs_site(client, slurm):
    client.configure('[targets.cluster]\nkind = "pbs"\nhost = "hpc"')
    return Site("pbs", client, "cluster")

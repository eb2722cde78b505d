"""The cluster as a fixture. It is dear to start and to keep, so its tests run first and in a row.

xdist's `worksteal` gives the first worker the start of the list, and others take from its end only when they are idle.
"""

import pytest

from lab.fixtures import FAILED
from lab.sites import Site

from . import PYTHON_IMAGE, Kubernetes

CLUSTER = pytest.StashKey[Kubernetes]()


def uses_cluster(item):
    """By name, or through a parameter that names the kind or a fixture."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    words = {*getattr(item, "fixturenames", ()), *(value for value in parameters if isinstance(value, str))}
    return bool(words & {"kube", "kubernetes", "kubernetes_site"})


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not uses_cluster(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    try:
        return (yield)
    finally:
        if not uses_cluster(nextitem):
            drop_cluster(item.config)


def drop_cluster(config):
    if cluster := config.stash.get(CLUSTER, None):
        del config.stash[CLUSTER]
        cluster.destroy()


@pytest.fixture
def kube(lab, request):
    stash = request.config.stash
    if CLUSTER not in stash:
        stash[CLUSTER] = Kubernetes(lab)
    cluster = stash[CLUSTER]
    try:
        cluster.begin_test()
        yield cluster
        failed = request.node.stash.get(FAILED, True)
        cluster.reconnect()
        strays = [] if failed else cluster.strays(patience=30)
        cluster.end_test()
    except BaseException:
        drop_cluster(request.config)
        raise
    assert not strays, f"pods were left running: {strays}"


@pytest.fixture
def kubernetes_site(client, kube):
    client.configure(f"""
        [targets.kube]
        kind = "kubernetes"
        namespace = "{kube.namespace}"
        volume = "shared"
        image = "{PYTHON_IMAGE}"
    """)
    return Site("kubernetes", client, "kube")

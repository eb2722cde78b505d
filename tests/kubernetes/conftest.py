import pytest


@pytest.fixture
def user(kubernetes_site):
    """A client whose target `kube` is the lab's cluster."""
    return kubernetes_site.client

import pytest
from lab.containers import CONTAINER_TOOLS
from lab.packages import Index


@pytest.fixture
def index(lab):
    served = Index(lab)
    yield served
    served.close()


@pytest.fixture
def bare(lab, index):
    """A host with Python, pip and the index, and no container tool."""
    host = lab.add_host("bare", hide=CONTAINER_TOOLS)
    index.offer_to(host)
    return host

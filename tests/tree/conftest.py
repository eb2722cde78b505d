import contextlib

import pytest
from tree.helpers import Run

from offsite.channel.client import Client
from offsite.channel.endpoint import Endpoint
from offsite.channel.transports.local import Local


@pytest.fixture(autouse=True)
def own_client_folders(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("client")
    for name in ("XDG_CACHE_HOME", "XDG_STATE_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(folder / name))


@pytest.fixture(scope="session")
def place(tmp_path_factory):
    """A real agent behind a pipe."""
    return Endpoint("local", "local", "local", str(tmp_path_factory.mktemp("root")), None, Local(), 30.0)


@pytest.fixture(scope="session")
def own_client():
    with contextlib.closing(Client()) as client:
        yield client


@pytest.fixture
def channel(own_client, place):
    return own_client.channel(place)


@pytest.fixture
def run(tmp_path, channel):
    return lambda *args, **keys: Run(tmp_path, channel, *args, **keys)

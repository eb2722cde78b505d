"""A kind of target from another package: offsite-spool/ is its back end, and `spool` the scheduler that it drives."""

import shutil
import subprocess
from pathlib import Path

import pytest
from lab import BOARD, PYTHON, REPO, Site, need
from lab.needs import find_python36

HERE = Path(__file__).parent


def pytest_collection_modifyitems(items):
    """No release can launch on it, so it is left out of the tests that upgrade from one on every kind of site."""

    def is_impossible(item):
        on_spool = hasattr(item, "callspec") and item.callspec.params.get("site") == "spool"
        return on_spool and "released" in item.fixturenames

    items[:] = [item for item in items if not is_impossible(item)]


@pytest.fixture(scope="session")
def spool_package(kept):
    """A folder into which it has been built and installed, with no network."""
    wheels, folder = REPO / ".cache/wheels", kept.lab.folder / "offsite-spool"
    need(any(wheels.glob("hatchling-*")), "hatchling's wheels: scripts/test fetches them")
    offline = ["--quiet", "--no-config", "--no-cache", "--no-index", "--find-links", wheels, "--no-deps"]
    install = [PYTHON, "-m", "uv", "pip", "install", *offline, "--python", PYTHON, "--target", folder]
    subprocess.run([*install, HERE / "offsite-spool"], check=True)
    return folder


@pytest.fixture
def spool_host(lab):
    files = {"/usr/local/bin/spool": (HERE / "spool").read_text()}
    return lab.add_host("box", gpus=4, python="3.6" if find_python36() else "system", files=files)


@pytest.fixture
def spool_site(lab, client, spool_host, spool_package):
    """Only this client has the package."""
    shutil.copytree(spool_package, lab.board / spool_package.name)
    client.env["PYTHONPATH"] = f"{BOARD}/{spool_package.name}"
    client.configure('[targets.queue]\nkind = "spool"\nhost = "box"\nspool_slots = 2')
    return Site("spool", client, "queue")

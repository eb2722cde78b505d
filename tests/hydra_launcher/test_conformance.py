"""Hydra's own suites for launchers, unmodified, on the local target of a home folder that is the test's own."""

import os

import pytest
from hydra.core.plugins import Plugins
from hydra.extra.pytest_plugin import hydra_restore_singletons, hydra_sweep_runner
from hydra.test_utils.launcher_common_tests import BatchedSweeperTestSuite, IntegrationTestSuite, LauncherTestSuite

from offsite.api.session import client

__all__ = ["hydra_restore_singletons", "hydra_sweep_runner"]
# Without `on`, a developer's login node would send these to its cluster.
HERE = "hydra.launcher.on=local"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    Plugins.instance()  # before a test saves the state to restore, since Hydra 1.4 registers them only once
    client.close()  # its connections belong to a home
    yield tmp_path_factory.mktemp("home")
    client.close()


@pytest.fixture(autouse=True)
def away_from_the_real_home(home, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("HOME", str(home))
    for name in [name for name in os.environ if name.startswith(("XDG_", "OFFSITE_"))]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path_factory.mktemp("project"))


@pytest.mark.parametrize("launcher_name, overrides", [("offsite", [HERE])])
class TestLauncher(LauncherTestSuite):
    pass


@pytest.mark.parametrize("launcher_name, overrides", [("offsite", [HERE, "hydra.sweeper.max_batch_size=2"])])
class TestBatches(BatchedSweeperTestSuite):
    pass


@pytest.mark.parametrize("task_launcher_cfg, extra_flags", [({}, ["-m", "hydra/launcher=offsite", HERE])])
class TestIntegration(IntegrationTestSuite):
    pass

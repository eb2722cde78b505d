import pytest

from offsite.config.load import load, user_config_path

SSH_CONFIG = """
Host lab_4090_228 lab_4090_230 "lab_a100_130"  # the group's
  HostName 10.0.0.1
host=login
Host *.example.org !bastion
Include conf.d/*
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty project, for a user with an ssh config of their own."""
    home = tmp_path / "home"
    (home / ".ssh/conf.d").mkdir(parents=True)
    (home / ".ssh/config").write_text(SSH_CONFIG)
    (home / ".ssh/conf.d/more").write_bytes(
        b"# caf\xe9\r\nHost gpu-1 gpu-11\r\n ControlPath none\r\nInclude config\r\n"
    )
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    (tmp_path / "proj").mkdir()
    return tmp_path / "proj"


@pytest.fixture
def configure(project):
    def write_and_load(shared="", user=""):
        (project / "offsite.toml").write_bytes(shared if isinstance(shared, bytes) else shared.encode())
        user_config_path().parent.mkdir(parents=True, exist_ok=True)
        user_config_path().write_text(user)
        return load(project)

    return write_and_load

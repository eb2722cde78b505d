import platformdirs
import pytest

from offsite.config.folders import user_folder


@pytest.mark.parametrize("kind", ["config", "state", "cache"])
@pytest.mark.parametrize("chosen", ["", "/elsewhere/x", "relative"])
def test_the_folders_are_those_of_platformdirs(monkeypatch, tmp_path, kind, chosen):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(f"XDG_{kind.upper()}_HOME", chosen)
    assert user_folder(kind) == getattr(platformdirs, f"user_{kind}_path")("offsite", appauthor=False)

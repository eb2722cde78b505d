"""The runs of an earlier release are compared, and that release does not mind what has been cached for them."""

import pytest
from formats.conftest import scene, version
from formats.releases import as_released, recordings

__all__ = ["scene", "version"]


@pytest.mark.parametrize("scene", ["move", "cloud"], indirect=True)
def test_stored_runs_are_compared(scene, version, tmp_path):
    seen = scene.restore(recordings(version) / scene.archive, tmp_path)

    rows = scene.client.json("compare", *seen, "--metric", "attempt")

    assert {row["name"]: row["metrics"]["attempt"]["last"] for row in rows} == {
        n: r["attempt"] for n, r in seen.items()
    }
    old = as_released(scene.client, version)
    assert {run["name"]: run["state"] for run in old.json("ps")} == {name: run["state"] for name, run in seen.items()}
    old.run("rm", *seen).check()
    assert old.json("ps") == []

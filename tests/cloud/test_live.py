"""The only test that talks to Google. It costs money, and runs only when a project is named.

See docs/reference/cloud-details.md.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

PROJECT = os.environ.get("OFFSITE_LIVE_PROJECT")

pytestmark = [pytest.mark.skipif(not PROJECT, reason="needs OFFSITE_LIVE_PROJECT"), pytest.mark.timeout(3600)]


@pytest.mark.parametrize("has_bucket", [False, True])
@pytest.mark.parametrize(("kind", "flag"), [("gce", "gpus"), ("tpu", "tpu")])
def test_a_machine_ends_itself_and_its_run_can_still_be_read(kind, flag, has_bucket, tmp_path):
    """Without a bucket, this rests on the guest attributes of a stopped machine, which Google does not promise."""
    size = os.environ.get(f"OFFSITE_LIVE_{flag.upper()}", "0" if kind == "gce" else "")
    if not size:
        pytest.skip("needs OFFSITE_LIVE_TPU")
    name = f"live-{os.urandom(3).hex()}"
    project = tmp_path / name
    project.mkdir()
    (project / "offsite.toml").write_text(
        f'[targets.{name}]\nkind = "{kind}"\ngcp_project = "{PROJECT}"\nlifetime = "30m"\n'
        f'zones = ["{os.environ["OFFSITE_LIVE_ZONE"]}"]\n'
        + f'archive = "{os.environ["OFFSITE_LIVE_BUCKET"]}"\n'
        * has_bucket
    )

    def offsite(*words):
        command = [Path(sys.executable).with_name("offsite"), *words]
        env = os.environ | {"XDG_STATE_HOME": str(tmp_path / "state")}
        return subprocess.run(command, cwd=project, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout

    def machines():
        listed = json.loads(offsite("vm", "list", "--on", name, "--json"))
        return {vm["name"]: vm["state"] for vm in listed if vm["target"] == name}

    try:
        offsite("run", "--on", name, f"--{flag}", size, "--name", name, "-d", "sh", "-c", "echo 42 | tee answer")
        give_up = time.monotonic() + 900
        while list(machines().values()) != ([] if has_bucket else ["stopped"]):
            assert time.monotonic() < give_up, "the machine did not end itself"
            time.sleep(15)
        assert json.loads(offsite("show", name, "--json"))["state"] == "succeeded"
        assert "42" in offsite("logs", name)
        offsite("pull", name)
        assert (project / "offsite-results" / name / "answer").read_text() == "42\n"
        assert not machines()
        if kind == "tpu" and has_bucket:
            job = ["sh", "-c", "pip install --user 'jax[tpu]' && python -c 'import jax; print(jax.devices())'"]
            assert "TpuDevice" in offsite("run", "--on", name, "--tpu", size, "--image", "python:3.12-slim", *job)
    finally:
        for machine in machines():
            offsite("vm", "delete", machine)

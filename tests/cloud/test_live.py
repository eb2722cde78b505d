"""The only test that talks to Google. It costs money, and runs only when a project is named; see docs/cloud.md."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

PROJECT = os.environ.get("OFFSITE_LIVE_PROJECT")

pytestmark = [pytest.mark.skipif(not PROJECT, reason="needs OFFSITE_LIVE_PROJECT"), pytest.mark.timeout(3600)]


@pytest.mark.parametrize(("kind", "flag"), [("gce", "gpus"), ("tpu", "tpu")])
def test_a_machine_uploads_its_results_and_deletes_itself(kind, flag, tmp_path):
    size = os.environ.get(f"OFFSITE_LIVE_{flag.upper()}", "0" if kind == "gce" else "")
    if not size:
        pytest.skip("needs OFFSITE_LIVE_TPU")
    name = f"live-{os.urandom(3).hex()}"
    project = tmp_path / name
    project.mkdir()
    (project / "offsite.toml").write_text(
        f'[targets.{name}]\nkind = "{kind}"\ngcp_project = "{PROJECT}"\nlifetime = "30m"\n'
        f'zones = ["{os.environ["OFFSITE_LIVE_ZONE"]}"]\narchive = "{os.environ["OFFSITE_LIVE_BUCKET"]}"\n'
    )

    def offsite(*words):
        command = [Path(sys.executable).with_name("offsite"), *words]
        env = os.environ | {"XDG_STATE_HOME": str(tmp_path / "state")}
        return subprocess.run(command, cwd=project, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout

    def machines():
        return [vm["name"] for vm in json.loads(offsite("vm", "list", "--on", name, "--json")) if vm["target"] == name]

    try:
        offsite("run", "--on", name, f"--{flag}", size, "--name", name, "-d", "sh", "-c", "echo 42 | tee answer")
        give_up = time.monotonic() + 900
        while machines():
            assert time.monotonic() < give_up, "the machine did not delete itself"
            time.sleep(15)
        assert json.loads(offsite("show", name, "--json"))["state"] == "succeeded"
        assert "42" in offsite("logs", name)
        offsite("pull", name)
        assert (project / "offsite-results" / name / "answer").read_text() == "42\n"
    finally:
        for machine in machines():
            offsite("vm", "delete", machine)

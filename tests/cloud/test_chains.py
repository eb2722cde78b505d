"""Runs that build on runs, where one of them is on a cloud machine."""

import pytest
from lab import bash, gate


@pytest.mark.parametrize("target", ["plain", "vm"])
def test_a_machines_result_reaches_a_waiting_run_and_a_rerun(lab, client, cloud, targets, host, target):
    client.write("job.sh", f"{gate()}; echo weights | tee outputs/last.pt")
    client.detach("--on", target, "--name", "pre", "bash", "job.sh")
    client.run("run", "--on", target, "--needs", "pre", "true").refused(2, "cannot wait for pre", "offsite wait pre")
    client.detach("--on", host.name, "--name", "fine", "--input", "init.pt=pre:*.pt", "cat", "init.pt")
    lab.open_gate()
    client.run("wait", "fine", timeout=200).check()
    assert client.run("logs", "fine").stdout == "weights\n"

    client.write("job.sh", "exit 1")
    assert client.run("rerun", "pre", "--on", host.name, timeout=200).check().stdout == "weights\n"
    back = client.run("run", "--on", target, "--input", "w=pre:*.pt", *bash("cat w"), timeout=200).check()
    assert back.stdout == "weights\n"
    client.run("pull", "pre", timeout=200).check()
    assert client.run("vm", "list", "--json").check().json() == []

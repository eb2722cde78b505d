"""A power cut leaves empty the files that were not synced, such as the copy of the code."""

import pytest
from lab import gate

SEEN = '{"state": "succeeded", "reason": "exited", "message": "", "exit_code": 0}'


@pytest.mark.parametrize("outcome", [None, "", SEEN], ids=["while running", "its outcome too", "while ending"])
def test_emptied_code_is_neither_saved_as_a_result_nor_run(lab, client, host, outcome):
    client.configure('[targets.gpu-1]\narchive = "~/archive"')
    client.write("job.sh", f"echo weights > outputs/model; echo trained\n{gate()}\n")
    client.detach("--on", "gpu-1", "--name", "r", "bash", "job.sh")
    client.wait_for_log("r", "trained")

    host.power_off()
    (code,) = host.path("~/.offsite").glob("projects/*/work/*/job.sh")
    code.write_text("")
    if outcome is not None:
        host.write("~/.offsite/projects/project/runs/r/attempts/1/outcome.json", outcome)
    host.power_on()
    client.drop_connections()

    assert client.show("r")["ended"]
    assert host.path("~/archive/r/outputs/model").exists() and not host.path("~/archive/r/job.sh").exists()
    lab.open_gate()
    assert client.run("resume", "r").check().stdout == "trained\n"

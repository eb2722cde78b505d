"""What earlier releases stored must open whole. The archives here are never rewritten.

When the format's number changes, running these tests once adds the archive for the new number. Commit it.
"""

import subprocess
from pathlib import Path

import pytest
from lab import bash

from offsite.shared.records.run_folder import FORMAT

HERE = Path(__file__).parent
INDEX = ".local/state/offsite/index"
JOB = 'echo "attempt $OFFSITE_ATTEMPT with $*"; echo $OFFSITE_ATTEMPT >outputs/$OFFSITE_ATTEMPT.pt; exit 3\n'


@pytest.fixture
def host(lab):
    host = lab.add_host("gpu-1", gpus=2)
    host.write("/etc/machine-id", "0" * 32)
    return host


def test_this_format_has_an_archive(request):
    if not (HERE / f"format-{FORMAT}").exists():
        record(request.getfixturevalue("client"), request.getfixturevalue("host"), HERE / f"format-{FORMAT}")
        pytest.fail(f"Wrote the archive of format {FORMAT}. Commit it.")


def record(client, host, folder):
    client.write("job.sh", JOB)
    resuming = ["--checkpoint", "outputs/*.pt", "--resume-args", "{{checkpoint}}", "-o", "pull=false"]
    client.run("run", "--on", "gpu-1", "--name", "failed", *resuming, "bash", "job.sh").check(3)
    client.run("resume", "failed").check(3)
    client.run("run", "--on", "gpu-1", "--name", "grid", "--grid", "n=0,1", *bash("exit {{n}}")).check(1)
    client.detach("--on", "gpu-1", "--name", "live", "sleep", "1000")
    host.power_off()
    folder.mkdir()
    for name, top, part in (("root", host.path("~"), ".offsite/projects"), ("index", client.home, INDEX)):
        words = ["tar", "--format=posix", "--numeric-owner", "-czf", folder / f"{name}.tar.gz", "-C", top, part]
        subprocess.run(words, check=True)


@pytest.mark.parametrize("folder", sorted(HERE.glob("format-*")), ids=lambda folder: folder.name)
def test_stored_runs_are_listed_read_pulled_and_resumed(client, host, folder):
    host.write("~/root.tar.gz", (folder / "root.tar.gz").read_bytes())
    host.sh("tar -xzf root.tar.gz", user="alice").check()
    subprocess.run(["tar", "--no-same-owner", "-xzf", folder / "index.tar.gz", "-C", client.home], check=True)

    host.stop_sshd()  # so that this is the index alone
    last_seen = {run["name"]: (run["state"], run["reachable"]) for run in client.json("ps")}
    assert last_seen["failed"] == ("failed", False) and last_seen["live"] == ("running", False)
    host.start_sshd()

    states = {run["name"]: (run["state"], run["attempt"]) for run in client.json("ps")}
    assert states == {
        "failed": ("failed", 2),
        "grid/00": ("succeeded", 1),
        "grid/01": ("failed", 1),
        "live": ("lost", 1),
    }
    assert client.run("logs", "failed", "--attempt", "2").stdout == "attempt 2 with outputs/1.pt\n"
    assert client.show("failed")["exit_code"] == 3
    assert client.run("resume", "failed", "-o", "pull=true").check(3).stdout == "attempt 3 with outputs/2.pt\n"
    pulled = client.project / "offsite-results/failed"
    assert sorted(path.name for path in pulled.glob("[!.]*/*")) == ["1.pt", "2.pt", "3.pt"]
    assert not (pulled / "job.sh").exists()
    assert [run["name"] for run in client.json("resume", "grid", "-d")] == ["grid/01"]
    client.run("wait", "grid").check(1)
    client.run("rm", "failed", "grid", "live").check()

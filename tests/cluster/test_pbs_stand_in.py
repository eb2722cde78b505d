"""Holds the stand-in to what a real OpenPBS 23.06 answered."""

import re

import pytest
from lab import SAMPLES, wait_until
from lab.pbs_server import record

pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the captured replies are not part of the project")


def capture(name):
    text = (SAMPLES / "openpbs-23.06" / f"{name}.txt").read_text()
    return re.fullmatch(r"(?s)\$ (.*?)\n--- exit (\d+)\n--- stdout\n(.*)--- stderr\n(.*)", text).groups()


def gist(text):
    """Without ids, times and all attributes but those that tell a job's fate."""
    lines = re.sub(r"\d+(\[\])?\.(gpu2|pbs)", r"ID\1", text.replace("\n\t", "")).splitlines()
    fate = r"\s+(job_state|Exit_status|Hold_Types)"
    return sorted(line for line in lines if not line.startswith(" ") or re.match(fate, line))


@pytest.mark.parametrize("pbs", [{"may_be_real": False}], indirect=True, ids=["stand-in"])
def test_replies_match(pbs):
    def same(name, command=None):
        asked, status, stdout, stderr = capture(name)
        reply = pbs.sh(command or asked)
        assert (reply.status, gist(reply.stdout)) == (int(status), gist(stdout)), name
        assert gist(reply.stderr.partition("\n")[0]) == gist(stderr.partition("\n")[0]), name

    for name in ("ok", "arr"):
        pbs.login.write(f"~/{name}.pbs", "#!/bin/sh\npwd\n")
    pbs.login.write("~/w/long.pbs", "#!/bin/sh\npwd\nsleep 250\n")
    for name in ("version", "qsub", "qsub-array", "qsub-array-of-one", "qsub-bad-queue", "qsub-bad-resource"):
        same(name)
    for name in ("qsub-torque-array", "unknown.qstat-f", "qdel-unknown"):
        same(name)
    same("qsub-torque-gpus", "qsub -l nodes=1:ppn=4:gpus=1 ok.pbs")
    wait_until(lambda: not pbs.jobs())
    same("history-off-finished.qstat-f")
    same("history-off-finished.qstat-x-f")
    pbs.server.history = True
    same("finished.qstat-f", "qstat -f 0.pbs")
    same("finished.qstat-x-f", "qstat -x -f 0.pbs")
    same("qdel-finished", "qdel 0.pbs")
    pbs.sh("qsub -h ok.pbs; qsub -l select=1:ngpus=99 ok.pbs; cd w; qsub long.pbs; qsub -l walltime=00:00:01 long.pbs")
    wait_until(lambda: pbs.jobs() == {"2.pbs": "H", "3.pbs": "Q", "4.pbs": "R"})
    for number, name in enumerate(["held.qstat-f", "never-fits.qstat-f", "running.qstat-f", "walltime.qstat-x-f"], 2):
        same(name, f"qstat -x -f {number}.pbs")
    assert not pbs.login.path("~/w/long.pbs.o4").exists()
    same("qdel-running", "qdel 3.pbs 4.pbs")
    wait_until(lambda: len(pbs.jobs()) == 1)
    same("deleted-queued.qstat-x-f", "qstat -x -f 3.pbs")
    same("deleted-running.qstat-x-f", "qstat -x -f 4.pbs")
    assert pbs.login.path("~/w/long.pbs.o4").read_text() == "/home/alice\n"
    comment = "Can Never Run: Insufficient amount of resource: ngpus (R: 99 A: 4 T: 4)"
    assert record("", {"comment": comment}).rstrip() in capture("never-fits.qstat-f")[2]

"""The order in which a job's processes are signalled."""

import os
import signal
import subprocess

from offsite.shared import processes

DEPTH = 40
NESTED = """
trap 'echo "saved $1"; exit 9' INT
echo $$
if [ "$1" -gt 1 ]; then bash -c "$0" "$0" $(($1 - 1)); else echo ready; read -r; fi
"""


def test_shells_are_signalled_before_their_children_so_every_trap_runs(tmp_path):
    marker = {"TEST_FAMILY": str(tmp_path)}
    words = ["env", "--default-signal=INT", "bash", "-c", NESTED, NESTED, str(DEPTH)]
    with subprocess.Popen(
        words, env=os.environ | marker, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as top:
        outermost_first = [int(line) for line in iter(top.stdout.readline, "ready\n")]
        assert processes.family(marker, own_descendants=False) == outermost_first
        processes.send(outermost_first, signal.SIGINT)
        said = top.communicate()[0]
    assert said.splitlines() == [f"saved {level}" for level in range(1, DEPTH + 1)]

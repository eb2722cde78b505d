"""What really happened, by the job's own journal and the kernel's locks. Nothing here asks offsite."""

import contextlib
import fcntl
import os
import re
from pathlib import Path

from lab.machine import BOARD

SECRET = "hunter2-of-the-chaos"
# With no umask, the locks that root makes can be taken by alice after a move. `pause` starts no process.
WITNESS = f"""
id=$1; note() {{ echo "$1 $id $OFFSITE_ATTEMPT" >>{BOARD}/journal; }}
pause() {{ read -t $1 <>{BOARD}/silence; }}
umask 0
exec 8>>{BOARD}/locks/run-$id
note start
flock -n 8 || note overlap
case $OFFSITE_GPU_FRACTION in 0.25) quarters=1 ;; 0.5) quarters=2 ;; 0.75) quarters=3 ;; *) quarters=4 ;; esac
for n in 1 2 3 4; do
    [ $quarters = 0 ] && break
    exec {{lock}}>>{BOARD}/locks/gpu-$(</proc/sys/kernel/hostname)-$CUDA_VISIBLE_DEVICES-$n
    flock -n $lock && quarters=$((quarters - 1))
done
[ $quarters = 0 ] || note shared-gpu
[ -n "$TOKEN" ] || note no-secret
[ $OFFSITE_RUN != c ] || grep -qx "done $(cat given)" {BOARD}/journal || note too-early
setsid sleep 1000 &
umask 022
result=$OFFSITE_OUTPUT_DIR/result-$OFFSITE_ATTEMPT
echo "$id $OFFSITE_ATTEMPT" >"$result" && sync "$result" && note saved
"""
JOB = f"""{WITNESS}
until [ -e {BOARD}/finish-$id-$OFFSITE_ATTEMPT ]; do pause 0.05; done
note done
"""


class Witness:
    def __init__(self, board):
        self._board = board
        (board / "locks").mkdir()
        (board / "journal").touch()
        os.mkfifo(board / "silence")
        for name in ("locks", "journal", "silence"):
            (board / name).chmod(0o777)

    def journal(self):
        """Each line is an event, a run's id and an attempt."""
        return [tuple(line.split()) for line in (self._board / "journal").read_text().splitlines()]

    def count(self, event):
        return sum(line[0] == event for line in self.journal())

    def let_finish(self, run):
        (self._board / f"finish-{run['id']}-{run['attempt']}").touch()

    def has_processes(self, run_id):
        with contextlib.suppress(FileNotFoundError), (self._board / f"locks/run-{run_id}").open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False


def claimed_gpus(machine):
    return set(re.findall(r"/GPU-[\w-]{36}", Path(f"/proc/{machine.pid}/net/unix").read_text()))


def is_working(machine):
    """Whether any of its threads is running, or waits for a CPU or a disk."""
    top = f"/proc/{machine.pid}/root/proc"
    for pid in filter(str.isdigit, _names(top)):
        for thread in _names(f"{top}/{pid}/task"):
            with contextlib.suppress(OSError), open(f"{top}/{pid}/task/{thread}/stat", "rb", buffering=0) as status:
                if status.read(200).rpartition(b") ")[2][:1] in (b"R", b"D"):
                    return True
    return False


def _names(folder):
    with contextlib.suppress(OSError):
        return os.listdir(folder)
    return []

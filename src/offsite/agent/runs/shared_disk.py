"""What hosts can tell of each other through a network disk, whose cache can be a minute behind."""

import contextlib
import os
import re
import threading
import time
from typing import Optional

from offsite.shared import files, host, paths
from offsite.shared.records.run_folder import Attempt

# NFS may take this long to show a file that another host wrote.
NETWORK_DELAY = 60.0
_DELAYING_DISKS = re.compile(r"nfs|cifs|smb|afs|fuse\b|beegfs")
HEARTBEAT_SECONDS = 2.0


def disk_delay(path: str) -> float:
    mounts = [line.split()[1:3] for line in files.text_or_empty("/proc/self/mounts").splitlines()]
    if not mounts:
        return NETWORK_DELAY
    real = os.path.realpath(path)
    holders = [(len(point), n, kind) for n, (point, kind) in enumerate(mounts) if paths.is_inside(real, point)]
    return NETWORK_DELAY if holders and _DELAYING_DISKS.match(max(holders)[2]) else 0.0


def refresh_results(attempt: Attempt) -> None:
    """Before they are listed. Otherwise they can seem gone, or a file's last change can be missed."""
    spec, keeper = attempt.spec, attempt.started().get("keeper")
    if not keeper or keeper["machine"] == host.machine():
        return
    end = attempt.end()
    has_just_ended = end and time.time() - (end["at"] or 0) < 2 * NETWORK_DELAY
    for name in files.list_folder(attempt.run.path):
        files.look_up_again(os.path.join(attempt.run.path, name))
    folders = [spec["work"], *([] if paths.is_inside(spec["output"], spec["work"]) else [spec["output"]])]
    for folder in filter(None, [*folders, spec["archive"]]):
        if (os.path.isdir(folder) or files.exists_now(folder)) and has_just_ended and disk_delay(folder):
            _refresh_tree(folder)


def _refresh_tree(top: str) -> None:
    for folder, subfolders, names in os.walk(top):
        for path in (os.path.join(folder, name) for name in subfolders + names):
            files.look_up_again(path)
            with contextlib.suppress(OSError):
                if os.path.isfile(path):
                    os.close(os.open(path, os.O_RDONLY))  # which makes NFS ask its server


def start_heartbeat(path: str, stop: threading.Event) -> None:
    """The file's age shows other hosts that this process is alive."""

    def beat() -> None:
        while not stop.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(path)

    files.touch(path)
    threading.Thread(target=beat, daemon=True).start()


def age_of(path: str) -> Optional[float]:
    try:
        # Opening a file makes NFS ask its server.
        with open(path, "rb") as file:
            return max(0.0, time.time() - os.fstat(file.fileno()).st_mtime)
    except OSError:
        return None

"""Tells a container that has been stopped from one that only shares the volume.

Neither the boot id nor the host name can: the first is that of the machine underneath, and the second may change.
"""

import contextlib
import os
import signal
import threading
import time

from offsite.shared import files, host
from offsite.shared.schema import ProcessId

from . import container, is_on_volume, volume_kind

BEAT_SECONDS = 10.0
SILENT_SECONDS = 300.0  # far more than a network disk's cache can hide
LOCAL_DISKS = ("ext4", "xfs", "btrfs", "zfs", "overlay")  # on which one kernel sees every lock


def is_from_another_start(process: ProcessId) -> bool:
    here = container()
    if not here:
        return False
    if "container" in process:
        return process["container"]["start"] != here["start"]
    return process.get("space") != host.pid_space()  # release 0.1


def may_be_next_door(process: ProcessId) -> bool:
    """In another container on this volume, which can have this one's host name and boot id."""
    return is_from_another_start(process) and is_on_volume(host.agent_folder())


def has_gone(process: ProcessId) -> bool:
    """Whether its container is this one before a stop, or another whose processes are gone or long silent."""
    import fcntl  # which Windows lacks

    here, theirs = container(), process["container"]
    if not here or theirs["start"] == here["start"]:
        return False
    if here["rental"] and here["rental"] == theirs["rental"]:
        return True
    path = _beat_file(theirs["start"])
    try:
        with open(path, "rb") as file:  # opening it makes a network disk ask its server
            if volume_kind(path) in LOCAL_DISKS:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            return time.time() - os.fstat(file.fileno()).st_mtime > SILENT_SECONDS
    except OSError:
        return False


def keep_beating(start: str) -> None:
    """For as long as this process lives. On a local disk, holding a lock is enough."""
    import fcntl

    path = _beat_file(start)

    with contextlib.suppress(OSError):
        files.make_private_folder(os.path.dirname(path))
        files.touch(path)
        if volume_kind(path) in LOCAL_DISKS:
            fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_SH)
            return

    def beat() -> None:
        while True:
            time.sleep(BEAT_SECONDS)
            files.touch(path)

    mask = signal.pthread_sigmask(signal.SIG_BLOCK, range(1, 32))  # or the thread could take the main one's signals
    threading.Thread(target=beat, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _beat_file(start: str) -> str:
    return os.path.normpath(os.path.join(host.agent_folder(), "../../../containers", start))  # in the root

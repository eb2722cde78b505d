"""Process 1 of a machine: lays out its mounts, reaps orphans, and ends when the tests close its input."""

import ctypes
import json
import os
import signal
import sys

BIND, RECURSIVE = 0x1000, 0x4000
libc = ctypes.CDLL(None, use_errno=True)


def mount(source, target, kind="", flags=0, options=""):
    if libc.mount(os.fsencode(source), os.fsencode(target), kind.encode(), flags, os.fsencode(options)):
        sys.exit(f"cannot mount {kind or source} on {target}: {os.strerror(ctypes.get_errno())}")


def main():
    plan = json.loads(sys.stdin.readline())
    outer_pid = os.readlink("/proc/self")
    os.umask(0o022)
    # Opened first, because earlier mounts cover the sources of later ones.
    sources = {source: os.open(source, os.O_PATH) for kind, source, _ in plan["mounts"] if kind == "bind"}
    mount("proc", "/proc", "proc")
    for kind, source, target in plan["mounts"]:
        if not os.path.exists(target):
            os.makedirs(target)
        if kind == "bind":
            mount(f"/proc/self/fd/{sources[source]}", target, flags=BIND | RECURSIVE)
        else:
            mount(kind, target, kind, options=source)
    libc.sethostname(plan["name"].encode(), len(plan["name"]))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print(outer_pid, flush=True)
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    main()

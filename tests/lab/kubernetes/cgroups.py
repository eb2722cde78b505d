"""Control groups (version 1) for the nodes, below the tests' own. They go when the tests do, however those end."""

import subprocess
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
# A group can go only once its last process has.
SWEEP = """
read -r _
for group; do
    for _ in $(seq 300); do [ -d "$group" ] && ! find "$group" -depth -type d -delete 2>&- || break; sleep 0.1; done
done
"""


def hierarchies():
    """The folder of this process's group in each hierarchy, by the options that mount it."""
    rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    return {options: ROOT / options.removeprefix("name=") / path[1:] for _, options, path in rows if options}


class Cgroup:
    """One group of the same name in every hierarchy."""

    def __init__(self, name):
        self.folders = [parent / name for parent in hierarchies().values()]
        words = ["sh", "-c", SWEEP, "sweep", *self.folders]
        self._sweeper = subprocess.Popen(words, stdin=subprocess.PIPE, start_new_session=True)
        for folder in self.folders:
            folder.mkdir()
            if (folder / "cpuset.cpus").exists():
                for setting in ("cpuset.cpus", "cpuset.mems"):
                    (folder / setting).write_text((folder.parent / setting).read_text())
            if (folder / "cpu.shares").exists():
                # Otherwise a whole node gets as much of a busy processor as one process outside it does.
                (folder / "cpu.shares").write_text("4096")

    @property
    def prefix(self):
        """The words that run a command in the group."""
        script = 'while [ "$1" != -- ]; do echo 0 >"$1/cgroup.procs" || exit; shift; done; shift; exec "$@"'
        return ["/bin/sh", "-c", script, "join", *self.folders, "--"]

    def clear(self):
        """Remove the groups within it, as a real reboot does. A kubelet spends seconds on each that is left."""
        subprocess.run(["find", *self.folders, "-mindepth", "1", "-depth", "-type", "d", "-delete"], check=True)

    def remove(self):
        self._sweeper.communicate()

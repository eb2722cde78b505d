"""Clocks, medians and the table's rows."""

import contextlib
import os
import statistics
import threading
import time
from pathlib import Path
from typing import NamedTuple

from lab import BOARD
from lab.machine import read_status

MB = 10**6


class Timing(NamedTuple):
    began: float
    ended: float
    output: str

    @property
    def seconds(self):
        return self.ended - self.began


def timed(client, command):
    """The clock is read on the client's machine, so that getting into it does not count."""
    script = f"began=$EPOCHREALTIME; {{ {command}; }} >~/output 2>&1 && echo $began $EPOCHREALTIME"
    result = client.sh(script, timeout=600)
    output = (client.home / "output").read_text()
    assert result.status == 0, f"{command[:200]} failed:\n{output[-2000:]}"
    return Timing(*map(float, result.stdout.split()), output)


def stopwatch(client, command, expect=""):
    """A contender that is timed until it returns."""

    def sample():
        timing = timed(client, command)
        assert expect in timing.output, f"expected {expect!r} from {command[:200]}:\n{timing.output[-2000:]}"
        return timing.seconds

    return sample


def settle():
    """Waits up to 3 s for the cores to be idle, so that no contender pays for what the last one left running."""

    def idle_ticks():
        return sum(map(int, Path("/proc/stat").read_text().split()[4:6]))

    for _ in range(30):
        before = idle_ticks()
        time.sleep(0.1)
        if idle_ticks() - before >= 9 * os.cpu_count():
            return


def medians(repeats, *contenders, warm_up=True):
    """They take turns, so that a slow spell of the machine falls on all alike."""
    rounds = [[settle() or sample() for sample in contenders] for _ in range(repeats + warm_up)]
    return [statistics.median(samples) for samples in zip(*rounds[warm_up:], strict=True)]


def client_sharing_logins(lab):
    client = lab.client()
    client.write("~/.ssh/extra", "ControlMaster auto\nControlPath /run/lab/%C\nControlPersist 1h\n")
    return client


def peer_script(client, name):
    """Puts one of peers/ where the client can run it."""
    client.write(f"~/{name}", (Path(__file__).with_name("peers") / name).read_bytes())
    return f"~/{name}"


def read_stamp(lab, name):
    """The time that a job wrote to the board with `stamp`, once it has."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        written = float((lab.board / name).read_text())
        (lab.board / name).unlink()
        return written
    return None


def stamp(name):
    return f"echo $EPOCHREALTIME >{BOARD}/{name}"


def python_folders(machine):
    """The folders in /proc of a machine's Python processes, which are all offsite's."""
    found = [each for each in machine.processes() if each.name.startswith(("python", "offsite"))]
    return [Path(f"/proc/{machine.pid}/root/proc/{each.pid}") for each in found]


class PeakMemory(threading.Thread):
    """While it is entered: the most that any of offsite's processes on these machines has held, in MB."""

    def __init__(self, *machines):
        super().__init__(daemon=True)
        self.machines, self.megabytes, self._done = machines, 0.0, threading.Event()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self.join()

    def run(self):
        while not self._done.wait(0.05):
            for folder in (folder for machine in self.machines for folder in python_folders(machine)):
                with contextlib.suppress(OSError, KeyError):
                    self.megabytes = max(self.megabytes, int(read_status(folder)["VmHWM"].split()[0]) * 1024 / MB)


def duration(seconds):
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.2f} s"


def compared(what, ours, other, theirs, at_most=None):
    """A row whose goal is a ratio of times. `theirs` is None for a peer that is not installed."""
    if theirs is None:
        return what, duration(ours), f"{other}: not installed", "", "", ""
    goal = (f"{at_most:g}", _verdict(ours / theirs <= at_most)) if at_most else ("", "")
    return what, duration(ours), f"{other}: {duration(theirs)}", f"{ours / theirs:.2f}", *goal


def bounded(what, ours, unit, at_most):
    shown = f"{ours:.0f}" if abs(ours) >= 10 else f"{ours:.2g}"
    return what, f"{shown} {unit}".strip(), "", "", f"{at_most:g} {unit}".strip(), _verdict(ours <= at_most)


def _verdict(is_met):
    return "met" if is_met else "**missed**"

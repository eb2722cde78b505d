"""The test's side of tripwire.py."""

from pathlib import Path

from lab.machine import BOARD


class Trap:
    def __init__(self, board):
        self._folder = board / "trip"
        self._folder.mkdir()
        self._folder.chmod(0o777)
        (self._folder / "tripwire.py").write_text(Path(__file__).with_name("tripwire.py").read_text())
        self.clear()

    @staticmethod
    def wrapper(disk=""):
        """A script to stand in for `python3`. Machines that name the same disk find it full together."""
        return f'#!/bin/sh\nTRIPWIRE=$0 TRIPWIRE_DISK={disk} exec /usr/bin/python3 -IS {BOARD}/trip/tripwire.py "$@"\n'

    def install(self, machine):
        machine.install("python3", self.wrapper(machine.disk.own["home"].parent.name))

    def clear(self):
        for name in ("steps", "hit", "fired"):
            (self._folder / name).write_text("")
            (self._folder / name).chmod(0o666)

    def arm(self, step, fault, length):
        (self._folder / "draft").write_text(f"{step} {fault} {length}")
        (self._folder / "draft").rename(self._folder / "armed")

    def disarm(self):
        (self._folder / "armed").unlink(missing_ok=True)

    @property
    def steps(self):
        return (self._folder / "steps").stat().st_size

    @property
    def hit(self):
        """The machine's name, and then the step. Empty if the step has not come."""
        return (self._folder / "hit").read_text().strip()

    @property
    def fired(self):
        return (self._folder / "fired").read_text().partition("\n")[0]

"""Small jobs that a test can hold at a known point."""

from .machine import BOARD

# Under load a job needs seconds to reach its first line, and again to save.
SHORT_SECONDS = 8
SHORT_LIMIT = ["--time", f"{SHORT_SECONDS}s", "-o", "grace=3s"]


def gate(name="go"):
    """Bash that waits until the test calls `lab.open_gate(name)`."""
    return f"until [ -e {BOARD}/{name} ]; do sleep 0.1; done"


def bash(*lines):
    return ["bash", "-c", "\n".join(lines)]


def held(name="go"):
    """A command that prints "ready", and succeeds once the gate is open."""
    return bash("echo ready", gate(name))

"""Records an attempt's installed packages. The supervisor does it beside the command, which therefore does not wait.

A script can activate any environment, so unless the command names its Python, the job's processes are looked at.
"""

import os
import re
import time
from typing import Dict, List, NamedTuple, Optional

from offsite.agent.environments.base import ExecCommand, container_listing, container_record
from offsite.agent.environments.packages import LISTER, PYTHON, guess_python, read_listing
from offsite.agent.runs.spec import marker_of
from offsite.shared import agent_log, files, host, processes
from offsite.shared.history import Packages
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import Original
from offsite.shared.text import plain
from offsite.shared.tools import find_tool, try_tool

from .shared_listing import SharedListing

# The supervisor hears no signal meanwhile, so a slow disk gets its second chance only after the job.
PATIENCE, LAST_PATIENCE = 3.0, 15.0
FIRST_PAUSE = 0.02
SETTLED_SECONDS = 10.0  # a Python that has run this long is the job's own
NEVER = float("inf")
_TOOL = re.compile(r"(?:.*/)?(?:conda|mamba|poetry|pipenv|pdm|hatch|pip[\d.]*|venv|virtualenv|ensurepip)")


class _Python(NamedTuple):
    path: str
    env: Dict[str, str]
    cwd: str
    guessed: bool


class PackageRecorder:
    """Whatever goes wrong here only leaves the record out."""

    def __init__(self, attempt: Attempt) -> None:
        self.look_at = NEVER
        self._attempt = attempt
        self._command: Optional[ExecCommand] = None
        self._began = self._seen_at = 0.0
        self._seen: Optional[processes.Process] = None
        self._python: Optional[_Python] = None
        self._is_foreign = False  # the job has started a container of its own
        self._recorded: Optional[Packages] = None

    def expect(self, command: ExecCommand) -> None:
        """What the runner is about to start, before any container is put around it."""
        if self._attempt.spec["rank"] == 0:
            self._command = command
            self._began = self.look_at = time.monotonic()

    def look(self) -> None:
        now = time.monotonic()
        if now < self.look_at or not self._command:
            return
        self.look_at = NEVER
        with agent_log.logged("listing a job's packages"):
            if os.path.exists(container_record(self._attempt)):
                is_done = self._read_containers()
            elif self._python is None and guess_python(*self._command).is_certain:
                self._list(self._guessed(), PATIENCE)
                is_done = True
            else:
                is_done = self._observe(now)
            if not is_done:
                self.look_at = time.monotonic() + max(FIRST_PAUSE, (now - self._began) / 6)

    def finish(self, may_wait: bool) -> None:
        if not self._command:
            return
        with agent_log.logged("listing a job's packages"):
            if os.path.exists(container_record(self._attempt)):
                self._read_containers()
            elif may_wait and not self._recorded and not self._is_foreign:
                self._list(self._python or self._guessed(), LAST_PATIENCE)
            original = self._attempt.spec["original"]
            if original and original["packages"] and not self._recorded:
                self._attempt.note(
                    f"The installed packages could not be listed, so they may differ from {original['name']}'s."
                )

    def _read_containers(self) -> bool:
        assert self._command
        printed = files.text_or_empty(container_listing(self._attempt))
        self._record(read_listing(printed, not guess_python(*self._command).is_certain))
        return bool(self._recorded)

    def _guessed(self) -> Optional[_Python]:
        assert self._command
        env, cwd = self._command.env, self._attempt.spec["cwd"]
        guess = guess_python(*self._command)
        program = _located(guess.program or "", env, cwd)
        names = [*(_interpreter_of(program) if program else ()), *guess.pythons]
        path = next(filter(None, (_located(os.path.expanduser(name), env, cwd) for name in names)), None)
        return _Python(path, env, cwd, not guess.is_certain and names == guess.pythons) if path else None

    def _observe(self, now: float) -> bool:
        """True once there is no more to learn."""
        if self._seen and processes.look_up(self._seen.pid) == self._seen:
            return now - self._seen_at > SETTLED_SECONDS
        pids = processes.marked(marker_of(self._attempt.spec, self._attempt.number)) if processes.HAS_PROC else []
        pythons = (pid for pid in pids if PYTHON.fullmatch(os.path.basename(host.read_link(f"/proc/{pid}/exe"))))
        for process in sorted(filter(None, map(processes.look_up, pythons)), key=lambda each: int(each.born)):
            if _is_in_container(process.pid):
                self._is_foreign = True
                continue
            python = _python_of(process.pid)
            if python:
                self._seen, self._seen_at = process, now
                self._list(python, PATIENCE)
                break
        return not processes.HAS_PROC

    def _list(self, python: Optional[_Python], patience: float) -> None:
        self._python = python
        if not python:
            return
        shared = SharedListing(self._attempt, python.path, python.env)
        packages = shared.read()
        if not packages:
            cwd = python.cwd if os.path.isdir(python.cwd) else "/"
            reply = try_tool([python.path, "-c", LISTER], patience, python.env, cwd)
            packages = None if reply.status else read_listing(reply.stdout, python.guessed)
            shared.write(packages, reply.stdout)
        self._record(packages and {**packages, "guessed": python.guessed})

    def _record(self, packages: Optional[Packages]) -> None:
        if not packages or packages == self._recorded:
            return
        before, self._recorded = self._recorded, packages
        original = self._attempt.spec["original"]
        if original and original["packages"] is not None and (not before or before["versions"] != packages["versions"]):
            changes = _changes(original, packages["versions"])
            if changes:
                self._attempt.note(
                    plain(
                        "\n  ".join(
                            [f"The packages of {packages['python']} differ from {original['name']}'s:", *changes]
                        )
                    )
                )
            elif before:
                self._attempt.note(
                    plain(f"The job has gone on to {packages['python']}, whose packages are {original['name']}'s.")
                )
        files.replace_json(self._attempt.file("packages"), packages, sync=False)


def _changes(original: Original, now: Dict[str, str]) -> List[str]:
    then = original["packages"] or {}

    def change(name: str) -> str:
        if name not in now:
            return f"{name} {then[name]} is gone"
        return f"{name} is {now[name]}, and was {then[name]}" if name in then else f"{name} {now[name]} is new"

    return [change(name) for name in sorted({*then, *now}) if then.get(name) != now.get(name)]


def _located(program: str, env: Dict[str, str], cwd: str) -> Optional[str]:
    """Links are not followed, since a venv is known by the path of its Python."""
    folders = [""] if "/" in program else env.get("PATH", os.defpath).split(":")
    return find_tool(program, ":".join(os.path.join(cwd, folder) for folder in folders)) if program else None


def _interpreter_of(program: str) -> List[str]:
    """The Python in a script's first line, if it names one."""
    with open(program, "rb") as file:
        line = os.fsdecode(file.readline(500))
    words = line[2:].split() if line.startswith("#!") else []
    return [word for word in words if PYTHON.fullmatch(os.path.basename(word))]


def _is_in_container(pid: int) -> bool:
    try:
        return not os.path.samefile(f"/proc/{pid}/root", "/")
    except OSError:
        return False


def _python_of(pid: int) -> Optional[_Python]:
    """None for a packaging tool, which has a Python of its own, and for a process that has overwritten its words."""
    words, rows = (
        os.fsdecode(files.bytes_or_empty(f"/proc/{pid}/{name}")).split("\0") for name in ("cmdline", "environ")
    )
    env = {name: value for name, _, value in (row.partition("=") for row in rows) if name}
    cwd, program = host.read_link(f"/proc/{pid}/cwd"), host.read_link(f"/proc/{pid}/exe")
    path = _located(words[0], env, cwd)
    script = next((word for word in words[1:] if not word.startswith("-")), "")
    if not path or os.path.realpath(path) != program or _TOOL.fullmatch(script):
        return None
    return _Python(path, env, cwd, False)

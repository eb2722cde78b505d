"""Stops and continues the job together with its keeper.

PBS suspends a job by signalling the processes of its session. The command has left that session, and so have
torchrun's workers and a container's processes. So one idle process stays in the session, and its parent, which has
left, learns from the kernel whenever it is stopped or continued.
"""

import os
import signal
from typing import List

from offsite.agent.runs.spec import marker_of
from offsite.shared import agent_log, processes
from offsite.shared.records.run_folder import Attempt


def follow_session(attempt: Attempt) -> None:
    """Both processes end with the keeper, and are among what it kills after the attempt."""
    keeper_alive, _keeper_holds = os.pipe()
    if os.fork():
        os.close(keeper_alive)
        return
    try:
        os.close(_keeper_holds)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        idle = os.fork()
        if idle == 0:
            os.read(keeper_alive, 1)
        else:
            os.setsid()
            with agent_log.logged("following the job's suspension"):
                _mirror(attempt, idle)
    finally:
        os._exit(0)


def _mirror(attempt: Attempt, idle: int) -> None:
    stopped: List[int] = []
    while True:
        status = os.waitpid(idle, os.WUNTRACED | os.WCONTINUED)[1]
        if os.WIFSTOPPED(status):
            _stop_all(attempt, stopped)
            continue
        processes.send(stopped[::-1], signal.SIGCONT)
        stopped = []
        if not os.WIFCONTINUED(status):
            return


def _stop_all(attempt: Attempt, stopped: List[int]) -> None:
    """Looks until it finds no more, since a process may fork before it is stopped."""
    supervisor = attempt.progress().get("supervisor")
    while True:
        found = processes.descendants(processes.table(), supervisor["pid"]) if supervisor else []
        found += processes.family(marker_of(attempt.spec, attempt.number), own_descendants=False)
        running = [pid for pid in found if pid not in stopped]
        if not running:
            return
        processes.send(running, signal.SIGSTOP)
        stopped += running

"""Stops and continues a job's command together with its keeper.

PBS suspends a job by signalling the processes of its session, and Grid Engine those of its process group. The command
has left both, and so have torchrun's workers and a container's processes. So one idle process stays, and its parent,
which has left, learns from the kernel whenever it is stopped or continued.
"""

import os
import signal
from typing import List, Optional

from offsite.agent.runs.spec import marker_of
from offsite.shared import agent_log, processes
from offsite.shared.records.run_folder import Attempt


def follow_suspension(attempt: Attempt, last_warning: Optional[int] = None) -> None:
    """Both processes end with the keeper, and are among what it kills after the attempt.

    If the scheduler sends the signal `last_warning` before it kills a job, the keeper gets SIGTERM for it.
    """
    keeper = os.getpid()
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
            if last_warning:
                signal.signal(last_warning, lambda *_: processes.send([keeper], signal.SIGTERM))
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
        pids = processes.descendants(processes.table(), supervisor["pid"]) if supervisor else []
        pids += processes.family(marker_of(attempt.spec, attempt.number), own_descendants=False)
        running = [pid for pid in pids if pid not in stopped]
        if not running:
            return
        processes.send(running, signal.SIGSTOP)
        stopped += running

"""What a PBS job has been given, and how it is stopped and continued together with its keeper.

PBS suspends a job by signalling the processes of its session. The command has left that session, and so have
torchrun's workers and a container's processes. So one idle process stays in the session, and its parent, which has
left, learns from the kernel whenever it is stopped or continued.
"""

import os
import signal
from typing import List, Sequence

from offsite.agent.runs.spec import marker_of
from offsite.agent.schedulers.batch.job_script import in_login_shell, over_ssh
from offsite.backends.slurm.agent.common import SlurmOrPbsAllocation
from offsite.shared import agent_log, files, processes
from offsite.shared.records.run_folder import Attempt
from offsite.shared.tools import find_tool


class PbsAllocation(SlurmOrPbsAllocation):
    def __init__(self, attempt: Attempt, by_name: bool) -> None:
        """Torque's pbsdsh takes a host's name, and PBS Pro's a line of the node file."""
        _follow_session(attempt)  # first, so that its processes inherit no claim and no thread
        self.by_name = by_name
        self.slots = files.text_or_empty(os.environ.get("PBS_NODEFILE", "")).split()
        here = os.uname().nodename.partition(".")[0]
        cards = (line.rpartition("-gpu") for line in files.text_or_empty(os.environ.get("PBS_GPUFILE", "")).split())
        own = ",".join(sorted((n for name, _, n in cards if name.partition(".")[0] == here), key=int))
        super().__init__(attempt, os.environ.get("PBS_JOBID", ""), list(dict.fromkeys(self.slots)), own)

    def rank_command(self, rank: int, words: Sequence[str]) -> List[str]:
        host, pbsdsh = self.hosts[rank], find_tool("pbsdsh")
        words = ["/usr/bin/env", *in_login_shell(words, "")]
        if not pbsdsh:
            return over_ssh(host, words, terminal=False)
        return [pbsdsh, *(["-h", host] if self.by_name else ["-n", str(self.slots.index(host)), "--"]), *words]


def _follow_session(attempt: Attempt) -> None:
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
        pids = processes.descendants(processes.table(), supervisor["pid"]) if supervisor else []
        pids += processes.family(marker_of(attempt.spec, attempt.number), own_descendants=False)
        running = [pid for pid in pids if pid not in stopped]
        if not running:
            return
        processes.send(running, signal.SIGSTOP)
        stopped += running

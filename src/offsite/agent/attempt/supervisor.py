"""Watches one attempt on one node: starts the job, times it, ends it, and says how it ended."""

import contextlib
import json
import os
import select
import signal
import socket
import time
from typing import Dict, List, Optional, Set

from offsite.agent import environments
from offsite.agent.lifecycle import ending
from offsite.agent.runs.spec import grace_of
from offsite.agent.schedulers import scheduler_of
from offsite.agent.schedulers.base import Allocation
from offsite.agent.schedulers.batch.listing import end_by
from offsite.shared import files, processes
from offsite.shared.errors import as_error
from offsite.shared.logs.lines import WandbNameFinder, has_lost_another_rank, why_it_failed
from offsite.shared.records.endings import end_by_error, make_end
from offsite.shared.records.run_folder import Attempt, read_secrets
from offsite.shared.schema import HOLD_COMMAND, End, Progress

from . import runner
from .monitor import Monitor
from .monitors import monitors_for
from .package_record import PackageRecorder
from .rank_group import RankGroup, Rendezvous

SIGNALS = (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCONT)
IDLE_SECONDS, ENDING_SECONDS = 1.0, 0.05
LEFTOVER_GRACE = 5.0
CANCEL_SECONDS = 5.0
FIRST_FAILURE_SECONDS = 15.0
HOLD_ASKS_SECONDS = (5.0, 300.0)  # the least and the most between a hold's questions about its limit
NEVER = float("inf")
TIME_LIMIT = make_end("time_limit", "The attempt reached its time limit.")
RAISED = "The scheduler allows the job more time than was asked for, so its limit applies."


def supervise(
    attempt: Attempt, allocation: Allocation, rendezvous: Rendezvous, keeper_alive: int, to_keeper: int
) -> None:
    processes.adopt_orphans()
    try:
        end = Supervisor(attempt, allocation, rendezvous, keeper_alive, to_keeper).run()
    except Exception as error:
        end = end_by_error(as_error(error))
    with contextlib.suppress(OSError):  # on a full disk the keeper still gets it
        files.replace_json(attempt.file("outcome.json"), end, sync=False)
    try:
        os.write(to_keeper, files.json_bytes(end))
    except BrokenPipeError:
        ending.clear_node(attempt, own_descendants=True)
        allocation.release()
        ending.conclude(attempt, {**end, "next": False})


class Supervisor:
    def __init__(
        self, attempt: Attempt, allocation: Allocation, rendezvous: Rendezvous, keeper_alive: int, to_keeper: int
    ) -> None:
        self.attempt, self.allocation = attempt, allocation
        self.job = attempt.spec["job"]
        self.grace = grace_of(self.job)
        self.keeper_alive: Optional[int] = keeper_alive
        self.to_keeper = to_keeper
        self.signals = _signal_pipe()
        self.log = os.open(attempt.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        files.write_new(attempt.file("reserve"), bytes(16384), sync=False)
        total = max(1, allocation.gpu_count) * self.job["nodes"]
        attempt.update_progress(state="preparing", supervisor=processes.identify(), gpu_total=total, message=None)
        self.ranks = RankGroup()
        if rendezvous.size > 1:
            from .rank_protocol import FollowerRank, LeaderRank

            listener = rendezvous.listener
            self.ranks = LeaderRank(attempt, listener, rendezvous.size, self.log) if listener else FollowerRank(attempt)
        self.terminal = None
        if self.job["tmux"]:
            from offsite.agent.runs import tmux

            self.terminal = tmux.Terminal(attempt, self.log)
        self.wandb = WandbNameFinder(attempt.log)
        self.packages = PackageRecorder(attempt)
        self.monitors = monitors_for(attempt, self.log, allocation, self.ranks)
        self.new_progress: Progress = {}
        self.pid = 0
        self.runner_pipe: Optional[socket.socket] = None
        self.partial_report = b""
        self.running = False
        self.exit_code: Optional[int] = None
        self.end: Optional[End] = None  # set once it is clear that the attempt ends, and why
        self.asked: Set[int] = set()
        self.warned = self.was_continued = False
        self.warned_by_scheduler = False
        self.steps_are_told = False
        self.time_is_up = False
        self.turn_at = time.monotonic()
        self.suspended = 0.0  # seconds, which the scheduler does not count
        self.ask_at = self.limit_at = self.term_at = self.kill_at = self.kill_leftovers_at = NEVER
        self.last_ask_at = self.own_limit_at = NEVER
        self.own_end_at = 0.0  # when the command's exit counts, unless another rank has failed by then
        self.end_at_limit = TIME_LIMIT
        self._set_time_limit(None)

    def run(self) -> End:
        while not self._is_over():
            if not self.pid and not self.end and self.ranks.may_prepare():
                self._start_runner()
            self._wait()
            self._decide()
            self._signal()
            if self.running and not self.end:
                self.packages.look()
        if self.terminal:
            self.terminal.close()
        self._report()
        assert self.end
        if self.running:
            for monitor in self.monitors:
                monitor.finish(self.end)
            self.packages.finish(may_wait=self.end["reason"] == "exited")
        code = self.exit_code if self.end["exit_code"] is None and self.running else self.end["exit_code"]
        return self.ranks.finish(ending.with_next(self.attempt, {**self.end, "exit_code": code}))

    def _is_over(self) -> bool:
        if self.end is None:
            return False
        if time.monotonic() >= self.kill_at:
            processes.send(processes.descendants(processes.table(), os.getpid()), signal.SIGKILL)
            return True
        done = (self.exit_code is not None or not self.pid) and not self._tops(processes.table())
        return done and self.ranks.others_are_gone()

    def _start_runner(self) -> None:
        self.runner_pipe, theirs = socket.socketpair()
        self.pid = os.fork()
        if self.pid == 0:
            os.close(self.to_keeper)
            self.runner_pipe.close()
            output = self.terminal.job_side if self.terminal else self.log
            runner.become_job(self.attempt, self.allocation, theirs, output, self.ranks.shares_work)
        theirs.close()

    def _wait(self) -> None:
        sources = [self.signals, *self.ranks.descriptors(), *(self.terminal.descriptors() if self.terminal else [])]
        preemption = None if self.end else self.allocation.preemption_descriptor()
        from_runner = self.runner_pipe.fileno() if self.runner_pipe else None
        sources += filter(None, (self.keeper_alive, from_runner, preemption))
        pause = ENDING_SECONDS if self.end and self.end["state"] != "succeeded" else min(IDLE_SECONDS, self.ranks.tick)
        if not self.time_is_up:
            pause = min(pause, max(0.0, self.limit_at - time.monotonic()))
        looks = [self.packages.look_at] if self.running and not self.end else []
        for look_at in [*looks, *(monitor.look_at for monitor in self.monitors if self._heeds(monitor))]:
            pause = min(pause, max(0.0, look_at - time.monotonic()))
        due = [at - time.monotonic() for at in (self.ask_at, self.term_at, self.kill_at)]
        ready = select.select(sources, [], [], min([pause, *(wait for wait in due if wait > 0)]))[0]
        if self.terminal:
            self.terminal.relay(ready)
        if from_runner in ready:
            self._read_runner()
        if self.keeper_alive in ready:
            self.keeper_alive = None
            self._end_by(make_end("supervisor_killed", "The run's keeper was killed, so the job was ended."), 0)
        if preemption in ready:
            self._ask_scheduler()
        self.ranks.exchange(ready)

    def _read_runner(self) -> None:
        assert self.runner_pipe
        data = self.runner_pipe.recv(2**16)
        if not data:  # closed by the exec
            self.runner_pipe.close()
            self.runner_pipe = None
            if not self.end and self.ranks.has_started:
                self.running = True
                self.new_progress.update(Progress(state="running", running_at=time.time(), deadline=self._deadline()))
        *lines, self.partial_report = (self.partial_report + data).split(b"\n")
        for line in lines:
            report: runner.RunnerReport = json.loads(line.decode())
            if "failed" in report:
                self._end_by(report["failed"], 0)
            elif "starts" in report:
                self.packages.expect(environments.ExecCommand(*report["starts"]))
            else:
                self.ranks.mark_ready(report["checkpoint"])

    def _decide(self) -> None:
        looked_at = time.monotonic()  # first, since what follows can stall while the command ends in time
        code = processes.reap().get(self.pid)
        if code is not None:
            self.exit_code = code
            while self.runner_pipe and select.select([self.runner_pipe], [], [], 0)[0]:
                self._read_runner()
        received = self._received()
        if code is not None and not self.end:
            received |= self._late_signals(code, received)
        self.was_continued |= signal.SIGCONT in received
        self._follow_scheduler(was_continued=signal.SIGCONT in received)
        if files.exists_now(self.attempt.file("end.json")):
            # The attempt has been given up for lost, so the next may already be running.
            self._end_by(make_end("given_up", "The attempt's end had already been recorded."), 0)
            self.kill_at = time.monotonic()
        stop = self.attempt.stop_requested()
        if stop:
            self._end_by(stop, self.grace)
        is_signalled_step = signal.SIGTERM in received and self.attempt.spec["rank"] > 0
        imposed = self.ranks.imposed_end
        if (is_signalled_step or (imposed and imposed["state"] == "preempted")) and not self.end:
            self._ask_scheduler()  # every rank has the whole grace, whichever hears of it first
        if received & {signal.SIGTERM, signal.SIGINT} and not self.end:
            self._end_by(scheduler_of(self.attempt.spec).explain_termination(self.attempt), self.grace)
        if self.terminal and self.terminal.abandoned:
            self._end_by(make_end("tmux_closed", "Its tmux session was closed."), self.grace)
        if code is not None and not self.end:
            self._ask_scheduler()  # which may be why it exited, whatever its status
        if self.ranks.time_left is not None and not self.time_is_up and self.limit_at == NEVER:
            self.limit_at, self.kill_at = looked_at, min(self.kill_at, time.monotonic() + self.ranks.time_left)
        if imposed:
            # After a failure there is nothing to save: the others only hang in a collective.
            may_save = imposed["state"] in ("stopped", "timed_out", "preempted") or imposed["reason"] == "stalled"
            self._end_by(imposed, self.grace if may_save else LEFTOVER_GRACE)
        if self.allocation.drops_early_warnings and not self._is_time_for_warning():
            received.discard(signal.SIGUSR1)
        if signal.SIGUSR1 in received and self._warn(signal.SIGUSR1) and self._is_time_for_warning():
            self.warned_by_scheduler = True
        # A job that saves and exits when it is warned has not finished, whatever its status.
        has_heeded = self.warned_by_scheduler and self.exit_code is not None
        if code and not self.end and not self.ranks.alone and has_lost_another_rank(self.attempt.log):
            # The launcher of the rank that failed first may be the slower to exit.
            self.own_end_at = looked_at + FIRST_FAILURE_SECONDS
        is_due = looked_at >= min(self.own_end_at, self.limit_at)
        # Before the limit is looked at: a command that we never signalled ended by itself, however late we see it.
        if self.exit_code is not None and not self.end and not has_heeded and is_due:
            self._end_by(_own_end(self.attempt, self.exit_code, self.running, self.allocation), LEFTOVER_GRACE)
        if (looked_at >= self.limit_at or has_heeded) and not self.time_is_up:
            self._time_out()
        for monitor in self.monitors:
            verdict = monitor.look() if self._heeds(monitor) and time.monotonic() >= monitor.look_at else None
            if verdict:
                self._end_by(verdict, self.grace)
        start = None if self.end else self.ranks.start()
        if start and self.runner_pipe:
            self._set_time_limit(self.job["time"])
            self.runner_pipe.sendall(files.json_bytes(start))
        self._report()

    def _late_signals(self, code: int, received: Set[int]) -> Set[int]:
        """A scheduler signals every process, and the job may exit before our own signal has arrived."""
        scheduler = scheduler_of(self.attempt.spec)
        if not scheduler.may_be_signalling(self.attempt):
            return set()
        is_quiet = scheduler.continues_first and code == 0 and not self.was_continued and received <= {signal.SIGCHLD}
        time.sleep(0.02 if is_quiet else 0.2)
        return self._received()

    def _heeds(self, monitor: Monitor) -> bool:
        awaits_others = self.end and self.end["state"] == "succeeded" and not self.ranks.others_are_gone()
        return self.running and (not self.end or bool(awaits_others and monitor.watches_other_nodes))

    def _time_out(self) -> None:
        self.time_is_up = True
        left = min(self.kill_at - time.monotonic(), self.grace)
        self.ranks.announce_time_limit(left)
        if self.end and self.end["state"] == "succeeded" and not self.ranks.alone:
            self.kill_at = NEVER  # each of the other ranks judges its own command, and says if it was too late
        else:
            self._end_by(self.end_at_limit, left)

    def _ask_scheduler(self) -> None:
        left = self.allocation.preemption()
        if self.allocation.take_warning() and self._is_time_for_warning():
            self.warned_by_scheduler = True
        if left is None:
            return
        if not left and self.attempt.spec["rank"] == 0 and self._termination_follows():
            self._end_by(scheduler_of(self.attempt.spec).explain_termination(self.attempt), self.grace)
            return
        self.steps_are_told = True
        if any(child.name == "srun" for child in processes.children(processes.table(), os.getpid())):
            self.asked.update(environments.inner_processes(self.attempt))  # a container that is a step
        # By default the job has as long as the scheduler allows, as it would without offsite.
        allowed = left - self._margin(left) if self.job["grace"] is None else 0
        self._end_by(end_by("preempted"), max(allowed, self.grace))

    def _termination_follows(self) -> bool:
        """Where no grace is known, the steps' signal may be a cancel's, which reaches us a moment after them."""
        give_up = time.monotonic() + CANCEL_SECONDS
        while select.select([self.signals], [], [], max(0.0, give_up - time.monotonic()))[0]:
            if signal.SIGTERM in self._received():
                return True
        return False

    def _follow_scheduler(self, was_continued: bool) -> None:
        """A scheduler's end moves when it suspends the job, or when someone raises the limit. Ours moves with it."""
        gap, self.turn_at = time.monotonic() - self.turn_at, time.monotonic()
        if self.allocation.deadline is None or self.time_is_up:
            return
        if was_continued and not self.allocation.counts_suspension:
            pause = max(0.0, gap - IDLE_SECONDS)
            self.suspended += pause
            self.own_limit_at += pause
            self._postpone(pause)
        if time.monotonic() >= self.ask_at and not self.end:
            more = (self.allocation.ask_deadline() or 0) - self.allocation.deadline
            # A hold that lasts longer does not raise a run's own limit.
            more = min(more, self.own_limit_at - self.kill_at) if self.allocation.shared_end else more + self.suspended
            if more > 1:
                self._postpone(more)
                if not self.allocation.shared_end:
                    self.attempt.note(RAISED)
                elif self.kill_at > self.own_limit_at - 1:
                    self.end_at_limit = TIME_LIMIT
            self.ask_at = self._next_question() if more > 1 or self.ask_at < self.last_ask_at else NEVER

    def _next_question(self) -> float:
        """A hold asks all along, because its runs go by its deadline, and each has to begin saving at another time."""
        if self.attempt.spec["command"] != HOLD_COMMAND:
            return self.last_ask_at
        now, (least, most) = time.monotonic(), HOLD_ASKS_SECONDS
        return min(self.last_ask_at, now + max(least, min(most, (self.last_ask_at - now) / 4)))

    def _postpone(self, seconds: float) -> None:
        assert self.allocation.deadline is not None
        self.allocation.deadline += seconds
        self.ask_at, self.limit_at, self.kill_at = (at + seconds for at in (self.ask_at, self.limit_at, self.kill_at))
        self.last_ask_at += seconds
        self.new_progress["deadline"] = self._deadline()

    def _end_by(self, end: End, grace: float) -> None:
        """The first cause stands, except that a success lasts only if the other ranks succeed too."""
        if self.end and (self.end["state"] != "succeeded" or end["state"] == "succeeded" or self.ranks.alone):
            return
        self.end = end
        if end["state"] != "succeeded":
            self.new_progress["ending"] = end
        now = time.monotonic()
        self.term_at = now
        if end["state"] == "succeeded" and not self.ranks.alone:
            self.kill_leftovers_at = now + grace
        else:
            self.kill_at = min(self.kill_at, now + (grace if self.running else min(grace, 1.0)))
        self.ranks.announce_end(end)

    def _signal(self) -> None:
        is_at_limit = self.end and self.end["reason"] == self.end_at_limit["reason"]
        if is_at_limit and self.job["warn_signal"] and not self.warned:
            self.warned = True
            if self._warn(getattr(signal, self.job["warn_signal"])):
                self.term_at = self.kill_at - min(LEFTOVER_GRACE, (self.kill_at - time.monotonic()) / 4)
        if not self.end or time.monotonic() < self.term_at:
            return
        known = processes.table()
        # Each process is asked once. Those whose parent has gone come to the top, and are asked in their turn.
        # What a shell's trap starts is left alone.
        tops = [top for top in self._tops(known) if top.pid not in self.asked]
        pids = [pid for pid in processes.through_shells(known, tops) if pid not in self.asked]
        self.asked.update(pids)
        launchers = [pid for pid in pids if known[pid].name == "srun"]
        if launchers and self._tell_steps():
            pids = [pid for pid in pids if pid not in launchers]
        environments.send(self.attempt, [pid for pid in pids if not processes.is_filter(known[pid])], signal.SIGTERM)
        if time.monotonic() >= self.kill_leftovers_at:
            processes.send(processes.descendants(known, os.getpid()), signal.SIGKILL)

    def _tell_steps(self) -> bool:
        """srun answers SIGTERM by killing its tasks, so they are asked through the scheduler. Other ranks are steps."""
        if not self.steps_are_told and self.ranks.alone:
            self.steps_are_told = self.allocation.signal_steps(signal.SIGTERM)
        return self.steps_are_told

    def _warn(self, number: int) -> bool:
        known = processes.table()
        pids = processes.catchers(known, self._tops(known), number) if self.running else []
        if not pids:
            self.attempt.note(f"No process of the job handles {signal.Signals(number).name}, so it was not sent.")
        environments.send(self.attempt, pids, number)
        return bool(pids)

    def _is_time_for_warning(self) -> bool:
        """SIGUSR1 has other senders too: a user who wants a checkpoint, and `shell`, which renews its lease."""
        deadline, lead = self.allocation.deadline, self.allocation.warning_seconds
        return deadline is not None and lead is not None and time.time() >= deadline - lead

    def _tops(self, known: Dict[int, processes.Process]) -> List[processes.Process]:
        inner = environments.inner_processes(self.attempt) if self.exit_code is None and self.running else []
        return [known[pid] for pid in inner if pid in known] or processes.children(known, os.getpid())

    def _set_time_limit(self, limit: Optional[float]) -> None:
        """The job's limit counts from its command's start. A scheduler's counts from now, and needs a margin."""
        self.own_limit_at = time.monotonic() + (limit or NEVER)
        if self.allocation.deadline is not None:
            left = self.allocation.deadline - time.time()
            shared_end, allowed = self.allocation.shared_end, max(left - self._margin(left), 0.1)
            if limit and left > limit + 60 and not shared_end:  # more than rounding: it was raised while the job waited
                self.attempt.note(RAISED)
                limit = None
            self.end_at_limit = shared_end if shared_end and allowed < (limit or NEVER) else TIME_LIMIT
            limit = min(limit or NEVER, allowed)
        if limit is not None and self.ranks.keeps_time:
            self.kill_at = time.monotonic() + limit
            self.limit_at = self.kill_at - grace_of(self.job, limit)
            # Early enough that a slow answer does not use up the grace.
            self.last_ask_at = self.limit_at - min(self.attempt.spec["target"]["timeout"], limit / 10)
            self.ask_at = self._next_question()

    def _margin(self, left: float) -> float:
        """What is kept back of the scheduler's time, to clean up and to archive."""
        return min(left / 5, 15 + (min(left / 10, 600) if self.attempt.spec["target"]["archive"] else 0))

    def _deadline(self) -> Optional[float]:
        return None if self.kill_at == NEVER else time.time() + self.kill_at - time.monotonic()

    def _received(self) -> Set[int]:
        try:
            return set(os.read(self.signals, 4096))
        except BlockingIOError:
            return set()

    def _report(self) -> None:
        """A disk with no room for the status must not end the job, so what is new waits until it has."""
        with contextlib.suppress(OSError):
            name = self.wandb.look()
            if name:
                self.new_progress["wandb_run_name"] = name
            if self.new_progress:
                self.attempt.update_progress(**self.new_progress)
                self.new_progress = {}


def _signal_pipe() -> int:
    """Signals arrive as bytes to read, so that one loop handles everything."""
    source, sink = os.pipe()
    os.set_blocking(source, False)
    os.set_blocking(sink, False)
    for number in SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.set_wakeup_fd(sink)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    return source


def _own_end(attempt: Attempt, code: int, command_ran: bool, allocation: Allocation) -> End:
    if allocation.has_run_out_of_memory():
        if code == 128 + signal.SIGKILL:
            return end_by("out_of_memory")
        attempt.note("A process of the job was killed for using more memory than the job was given. Raise --memory.")
    if not command_ran:
        return make_end("preparation_killed", "The job was killed while it was being prepared.")
    if code == 0:
        return make_end("exited", "", 0)
    name = next((number.name for number in signal.Signals if number == code - 128), None)
    message = "The command exited with status {}{}.".format(code, f" ({name})" if name else "")
    cause = why_it_failed(attempt.log, code, read_secrets(attempt).values())
    return make_end("exited", f"{message} {cause}".strip(), code)

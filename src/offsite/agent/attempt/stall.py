"""Ends an attempt that has printed nothing and changed no result for too long.

Rank 0 keeps the time. Once its log, which has every node's lines, has been quiet for a while, it asks each node for
a fingerprint of its output. Only fingerprints are compared, so the clocks of nodes and of disks do not matter.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import threading
import time
from typing import Any, Callable, Dict, List, Optional

from offsite.agent.environments.base import stacks_folder
from offsite.agent.runs.spec import starts_own_tasks
from offsite.agent.schedulers.base import Allocation
from offsite.shared import agent_log, files, host
from offsite.shared.records import stalls
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import End
from offsite.shared.text import format_duration
from offsite.shared.tools import try_tool

from .monitor import Monitor
from .rank_group import RankGroup

BUSY_TICK_SECONDS = 0.05
LONGEST_TICK = 3.0  # after a longer one, the job has been suspended together with this process
FIRST_LOOK, FURTHER_LOOKS = 0.1, 0.25  # at the results, as parts of the limit
STACKS_SECONDS = 60.0
FINGERPRINT, STACKS = "fingerprint", "stacks"
# These change while a job hangs. What the job itself saves in W&B's folder does count.
_NO_PROGRESS = re.compile(
    r"(^|/)(\.offsite|\.nfs\w+$|mlruns/.*/metrics/system/|\.?wandb/(debug[^/]*\.log$"
    r"|[^/]*run-[^/]*/(logs/|tmp/|[^/]*\.wandb|files/(wandb-|output\.log$|config\.yaml$))))"
)


class _Task(threading.Thread):
    """A large folder or a stuck process must not hold up the supervisor. The result is None after an error."""

    def __init__(self, work: Callable[[], Any]) -> None:
        super().__init__(daemon=True)
        self.work = work
        self.result: Any = None
        self.start()

    def run(self) -> None:
        with agent_log.logged("looking for a stall"):
            self.result = self.work()


class StallMonitor(Monitor):
    watches_other_nodes = True

    def __init__(self, attempt: Attempt, log: int, allocation: Allocation, ranks: RankGroup) -> None:
        self._attempt, self._log, self._allocation, self._ranks = attempt, log, allocation, ranks
        self._limit = attempt.spec["job"]["stall"] or 0.0
        self._question: Optional[str] = None
        self._task: Optional[_Task] = None
        self._looked_at: Optional[float] = None
        self._log_size = 0
        self._fingerprints: Dict[int, Any] = {}
        # In seconds for which the command has run.
        self._now = self._active_at = self._asked_at = 0.0
        self._ask_at = self._limit * FIRST_LOOK

    def look(self) -> Optional[End]:
        end = None
        if self._ranks.keeps_time:
            end = self._judge()
        else:
            self._answer()
        self.look_at = time.monotonic() + (BUSY_TICK_SECONDS if self._task else self._ranks.tick)
        return end

    def finish(self, end: End) -> None:
        with contextlib.suppress(OSError):
            files.remove_tree(stacks_folder(self._attempt))

    def _judge(self) -> Optional[End]:
        now = time.monotonic()
        tick, self._looked_at = now - (self._looked_at or now), now
        self._now += tick if tick < LONGEST_TICK else self._ranks.tick
        size = os.fstat(self._log).st_size
        if size != self._log_size:
            self._log_size, self._active_at = size, self._now
            self._ask_at = self._now + self._limit * FIRST_LOOK
        if not self._task:
            if self._now >= self._ask_at:
                self._ask(FINGERPRINT)
            return None
        is_late = self._question == STACKS and self._now > self._asked_at + STACKS_SECONDS
        if (self._task.is_alive() or not self._ranks.have_answered()) and not is_late:
            return None
        answers, self._task = {0: self._task.result, **self._ranks.answers}, None
        if self._question == STACKS:
            return self._conclude(answers)
        if answers != self._fingerprints:
            self._fingerprints, self._active_at = answers, self._now
        due = self._active_at + self._limit
        if self._asked_at >= due:
            self._ask(STACKS)
        elif self._ask_at <= self._asked_at:  # or the log has put it off meanwhile
            self._ask_at = min(due, self._now + self._limit * FURTHER_LOOKS)
        return None

    def _ask(self, question: str) -> None:
        self._asked_at = self._now
        self._ranks.ask(question)
        self._start(question)

    def _answer(self) -> None:
        question = None if self._task else self._ranks.take_question()
        if question:
            self._start(question)
        elif self._task and not self._task.is_alive():
            self._ranks.answer(self._task.result)
            self._task = None

    def _start(self, question: str) -> None:
        self._question, self._task = question, _Task(self._stacks if question == STACKS else self._fingerprint)

    def _fingerprint(self) -> str:
        from offsite.agent.results.listing import list_results

        entries = list_results(self._attempt.spec, self._attempt.run.path, resumable=True).entries
        # A further node's line reaches rank 0 only once it is whole.
        digest = hashlib.sha256(b"" if self._ranks.keeps_time else b"%d" % os.fstat(self._log).st_size)
        for path in sorted(path for path in entries if not _NO_PROGRESS.search(path)):
            digest.update(ascii((path, entries[path].size, entries[path].mtime)).encode())
        return digest.hexdigest()

    def _stacks(self) -> List[Any]:
        """Writes them to the log, and returns the rest of each node's `NodeStacks`."""
        from .stacks import gather

        spec, allocation = self._attempt.spec, self._allocation
        nodes = [gather(self._attempt, spec["rank"])]
        self._write("\n" + nodes[0]["text"])
        others = range(1, len(allocation.hosts)) if starts_own_tasks(spec) and allocation.starts_ranks else ()
        for node, task in [(node, _Task(functools.partial(self._stacks_on, node))) for node in others]:
            task.join()
            if task.result:
                self._write(re.sub(r"(?m)^(?=.)", f"[node {node}] ", task.result["text"]))
                nodes.append(task.result)
        return [{**each, "text": ""} for each in nodes]

    def _stacks_on(self, node: int) -> Any:
        words = host.agent_command("offsite.agent.attempt.stacks", *self._attempt.arguments[:2], str(node))
        # With these, Slurm refuses a step beside one that has the job's memory.
        env = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_MEM_PER_")}
        reply = try_tool(self._allocation.rank_command(node, words), STACKS_SECONDS / 2, env)
        if reply.status or not reply.stdout.strip():
            self._write(f"offsite: {self._allocation.hosts[node]} gave no stacks. {reply.words}\n")
            return None
        return json.loads(reply.stdout.splitlines()[-1])

    def _conclude(self, answers: Dict[int, Any]) -> End:
        nodes = [node for _, answer in sorted(answers.items()) for node in answer or []]
        world_size = max((node["world_size"] for node in nodes), default=0)
        stall = stalls.compare([rank for node in nodes for rank in node["ranks"]], world_size)
        fact = f"The job printed nothing and changed no result for {format_duration(self._limit)}."
        message = f"{fact} {stalls.finding(stall) or 'No Python stack could be read.'}"
        with contextlib.suppress(OSError):
            files.replace_json(self._attempt.file(stalls.RECORD), stall, sync=False)
        self._write(f"offsite: {message}\n")
        return make_end("stalled", message)

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # on a full disk the attempt still ends
            files.write_all(self._log, text.encode("utf-8", "replace"))

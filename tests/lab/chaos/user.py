"""A user who launches, stops, resumes, moves and pulls at random while things break, and the invariants to keep.

The runs are a and b. With `chain` they are a and c, which needs a and takes its newest result as an input. With
`shares` they ask for parts of a GPU too. If "dev" is among the targets, it is a hold that is made and ended at random.
"""

import math
import random
import time
from collections import Counter

from lab.process import PATIENCE, wait_until

from .harms import ON_THE_COMMAND, Harms
from .laptop import Laptop
from .trap import Trap
from .tripwire import OWN
from .witness import JOB, SECRET, Witness, claimed_gpus, is_working

FAULTS = (*OWN, *ON_THE_COMMAND, "kill_all", "reboot")
KILLING = ("die", "die_in_write", "kill_all", "reboot", "power_cut")
IN_RECOVERY = (*OWN, "kill_all", "kill_client")
# A first guess at how many steps each action takes.
STEPS = {"launch": 75, "replace": 85, "resume": 60, "move": 150, "stop": 35, "finish": 25, "pull": 40}
STEPS |= {"hand_over": 55, "carry": 30, "remove": 4, "clean": 6, "hold": 50, "release": 40, "sweep": 330, "show": 12}
STARTING = ("launch", "replace", "resume", "move")
FOLLOWING = ("finish", "hand_over", "sweep")  # which may not end while the disk is full
# What each may exit with when no fault has struck. A run that needs a failed one ends at once.
STATUSES = {"finish": (0, 125), "hand_over": (75, 125), "carry": (75, 125), "remove": (2,), "show": (0, 2, 125)}


class Chaos(Harms):
    settles_within = PATIENCE

    def __init__(self, lab, client, hosts, targets, seed, faults=FAULTS, cluster=None, chain=False, shares=False):
        self.sizes, self.hold = ("1", "0.75", "0.5", "0.5") if shares else ("1",), None
        self.names = "ac" if chain else "ab"
        self.lab, self.client, self.hosts, self.targets, self.cluster = lab, client, hosts, targets, cluster
        self.random, self.faults = random.Random(seed), faults
        self.history, self.fired, self.runs = [f"seed {seed}"], Counter(), {}
        self.told_to_stop = set()  # attempts; if the client was killed, the stop may still be on its way
        self.removed, self.turns = set(), 0
        self._action = None
        self.trap, self.witness = Trap(lab.board), Witness(lab.board)
        self._deck, self._misses, self._lengths, self._silent = [], 0, {}, []
        for host in hosts:
            self.trap.install(host)
        client.write("job.sh", JOB)
        client.env["TOKEN"] = SECRET
        self.laptop, self.other_client = Laptop(client), None

    def step(self):
        if "dev" in self.targets and (not self._has_hold() or self.random.random() < 0.1):
            # Most holds are made in peace, or few runs would ever get into one.
            act = self.act_with_fault if self._has_hold() or self.random.random() < 0.3 else self.act
            act("release" if self._has_hold() else "hold", "dev")
            return
        in_chain = "c" in self.names and self.random.random() < 0.75
        action, name = self._next_in_chain() if in_chain else self._any_action()
        sets_the_scene = in_chain and (action, name) == ("launch", "a")
        (self.act if sets_the_scene else self.act_with_fault)(action, name)

    def act_with_fault(self, action, name):
        """The faults take turns, so that even a short test has each. One that misses gets further chances."""
        self._deck = self._deck or self.random.sample(self.faults, len(self.faults))
        self._misses = 0 if self.act(action, name, self._deck[-1]) else (self._misses + 1) % 5
        if not self._misses:
            self._deck.pop()
            self.turns += 1

    def act(self, action, name, fault=None):
        """Returns whether the fault fired."""
        before = self.runs
        has_fired = self._perform(action, name, fault)
        if has_fired and fault in KILLING and name in before:
            # Whoever looks next may have to record the end and save the results, and can be cut short too.
            self._perform("show", name, self.random.choice([each for each in self.faults if each in IN_RECOVERY]))
        self.check()
        if action == "remove" and "a" not in self.runs:  # which is allowed once the fault has ended c
            self.removed.add(before["a"]["id"])
        was_lost = {run["id"] for run in before.values() if run["state"] == "lost"}
        for run in self.runs.values():
            is_newly_lost = run["hold"] and run["state"] == "lost" and run["id"] not in was_lost
            assert not is_newly_lost or fault != "cancel_hold", f"lost with its hold: {self.story()}"
        return has_fired

    def _perform(self, action, name, fault):
        key = (action, name == "c", fault in ON_THE_COMMAND)
        length = self._lengths.get(key, STEPS[action])
        step = math.ceil(self.random.random() * length)
        self.history.append(f"{action} {name}" + (f", {fault} at step {step}" if fault else ""))
        self._action = action, name
        self.trap.clear()
        if fault:
            self.trap.arm(step, fault, self.random.choice([1, 9, 9, 40, 300]))
        self._expect(action, name)
        saved = self.witness.count("saved")
        command = self.laptop.spawn(*self._words(action, name))
        has_fired = fault and self._spring(fault, command, action, name, saved)
        self.trap.disarm()
        wait_until(lambda: not command.running, lambda: f"the command to end: {self.trap.hit} {self.story()}")
        result = command.wait()
        self.history.append(f"  hit {self.trap.hit!r} {self.trap.fired}: {result.status} {result.stderr[-300:]!r}")
        self._check_explained(result)
        is_needy = name == "c" and "It needs a" in result.stderr
        is_excused = self.trap.fired if fault in OWN else self.trap.hit
        assert is_excused or result.status in STATUSES.get(action, (0, 125 if is_needy else 0)), self.story()
        if not fault:
            return False
        # The guess creeps up, so that an action's last steps are reached, and a miss shows where they end.
        self._lengths[key] = length * 1.05 if self.trap.hit else (length + self.trap.steps + 1) / 2
        has_fired = bool(has_fired or self.trap.fired)
        self.fired[fault] += has_fired
        return has_fired

    def _spring(self, fault, command, action, name, saved):
        """Waits for the fault's step, and does the harm. The steps go on after a command that only starts a job."""

        def has_struck():
            return self.trap.fired if fault in OWN else self.trap.hit

        wait_until(lambda: not command.running or has_struck(), self.story)
        if fault not in ON_THE_COMMAND:
            if action in STARTING and name != "c":
                wait_briefly(lambda: has_struck() or self.witness.count("saved") > saved)
            wait_briefly(lambda: has_struck() or self._is_quiet())
        if fault not in OWN:
            return bool(self.trap.hit) and getattr(self, fault)(command)
        wait_until(lambda: not command.running or action in FOLLOWING, self.story)
        self._await_quiet()
        return bool(self.trap.fired)

    def _expect(self, action, name):
        if action in ("stop", "replace") and name in self.runs:
            self.told_to_stop.add((self.runs[name]["id"], self.runs[name]["attempt"]))

    def _check_explained(self, result):
        assert "Traceback" not in result.stderr and "unexpectedly" not in result.stderr, f"{result} {self.story()}"

    def _is_quiet(self):
        """Twice, since one look misses work that passes from one process to another meanwhile."""
        return not any(map(is_working, [*self.lab.hosts.values(), self.client.machine] * 2))

    def _await_quiet(self):
        wait_briefly(self._is_quiet)

    def check(self):
        """Once all is quiet, each run's state is what its job says it is."""
        wait_until(self._is_settled, self.story, self.settles_within)
        journal = self.witness.journal()
        assert {event for event, *_ in journal} <= {"start", "saved", "done"}, self.story()
        assert len(journal) == len(set(journal)), f"an attempt started twice: {self.story()}"
        if self._waits("c"):
            assert "a" in self.runs, f"a needed run is gone: {self.story()}"
            wait_until(self._holds_nothing, self.story)
        for run in self.runs.values():
            if run["state"] == "succeeded":
                assert ("done", run["id"], str(run["attempt"])) in journal, self.story()

    def wind_up(self):
        """Every run can still be carried on, no result is lost, and nothing is left."""
        if "c" in self.runs and "a" not in self.runs:
            self.act("launch", "a")
        for name, run in sorted(self.runs.items()):
            if not self.runs[name]["ended"] and (run["id"], run["attempt"]) in self.told_to_stop:
                self.act("stop", name)
            if self._waits(name):
                self.act("carry", name)
            if self.runs[name]["ended"]:
                self.act("resume", name)
            self.act("finish", name)
            assert self.runs[name]["state"] == "succeeded", self.story()
            self.laptop.run("pull", name, "--to", f"../final-{name}").check()
            self._check_results(run, self.client.home / f"final-{name}")
        self._check_nothing_is_left()

    def _check_results(self, run, pulled):
        for event, run_id, attempt in self.witness.journal():
            if event == "saved" and run_id == run["id"]:
                result = pulled / f"outputs/result-{attempt}"
                assert result.exists() and result.read_text() == f"{run_id} {attempt}\n", self.story()

    def _check_nothing_is_left(self):
        if self._has_hold():
            self.act("release", "dev")
        started = {run_id for _, run_id, _ in self.witness.journal()} - self.removed
        assert started == {run["id"] for run in self.runs.values()}, f"a run is orphaned: {self.story()}"
        for machine in (*self.hosts, self.client.machine):
            assert not machine.files_holding(SECRET), self.story()
        wait_until(lambda: not any(map(claimed_gpus, (*self.hosts, self.client.machine))), "claims to go")
        self.laptop.close_lister()
        states = {run["id"]: run["state"] for run in self.client.json("ps", "--all") if not run["is_hold"]}
        assert states == {run["id"]: run["state"] for run in self.runs.values()}, f"{states} {self.story()}"

    def story(self):
        keys = ("id", "host", "attempt", "state", "reason", "message", "reachable")
        runs = [f"{name}: {[run[key] for key in keys]}" for name, run in self.runs.items()]
        ending = [*runs, f"silent: {self._silent}", f"{self.witness.journal()[-9:]}"]
        return "\n".join(["", *self.history[:1], *self.history[1:][-16:], *ending])

    def _any_action(self):
        name = self.random.choice(self.names) if "a" in self.runs else "a"
        run = self.runs.get(name)
        if not run:
            return "launch", name
        if run["ended"]:
            return self.random.choice(["launch", "resume", "move", "move", "pull"]), name
        if self._waits(name):
            return self.random.choice(["stop", "replace", "remove", "clean"]), name
        return self.random.choice(["stop", "finish", "finish", "replace", "pull"]), name

    def _next_in_chain(self):
        """Chance alone would seldom have c waiting at the moment when a succeeds."""
        is_live = {name: name in self.runs and not self.runs[name]["ended"] for name in "ac"}
        if self._waits("c"):
            return self.random.choice(["hand_over", "hand_over", "finish"]) if is_live["a"] else "carry", "a"
        return ("replace" if is_live["c"] else "launch", "c") if is_live["a"] else ("launch", "a")

    def _words(self, action, name):
        run = self.runs.get(name)
        if action in ("hold", "release"):
            return ["stop", name] if action == "release" else ["hold", "-d", "--on", "hpc", "--name", name, "--gpus=2"]
        if action in ("launch", "replace"):
            on = [] if run else ["--on", self.random.choice(self.targets)]
            options = ["-d", "--name", name, "--secret", "TOKEN", "-o", "grace=1s", *on]
            options += ["--gpus", self.random.choice(self.sizes) if len(self.sizes) > 1 else "1"]
            options += ["--needs", "a", "--input", "given=a:result-*"] if name == "c" else []
            return ["run", *options, *(["--replace"] if action == "replace" else []), "bash", "job.sh", "{{id}}"]
        if action == "move":
            return ["resume", name, "-d", "--on", self.random.choice([t for t in self.targets if t != run["host"]])]
        if action in ("remove", "clean"):
            return ["rm", "--force", "a"] if action == "remove" else ["clean"]
        if action in ("finish", "hand_over"):
            # `wait` only keeps the test company: the steps are those of the attempt's end.
            self.witness.let_finish(run)
        if action in ("finish", "hand_over", "carry"):
            return ["wait", name] if action == "finish" else ["wait", "c", "--timeout", "2s"]
        return [action, name, *(["-d"] if action == "resume" else [])]

    def _list_runs(self):
        """None while a host does not answer."""
        listed, self._silent = self.laptop.list_runs()
        return None if self._silent else listed

    def _is_settled(self):
        self._await_quiet()  # an agent may still be at work on what a killed client asked
        listed = self._list_runs()
        if listed is None:
            return False
        self.hold = next((run for run in listed if run["is_hold"]), None)
        if self._has_hold() and not self._hold_takes_runs():
            return False
        listed = [run for run in listed if not run["is_hold"]]
        self.runs = {run["name"]: run for run in listed}
        assert len(listed) == len(self.runs), f"two runs have one name: {listed} {self.story()}"
        saved = self.witness.journal()
        for run in listed:
            attempt = (run["id"], str(run["attempt"]))
            is_busy = run["state"] == "running" and ("saved", *attempt) in saved and ("done", *attempt) not in saved
            is_waiting = self._waits(run["name"]) and (
                "carries it over" in run["message"] or not self.runs["a"]["ended"]
            )
            if not run["reachable"] or not (run["ended"] or is_busy or is_waiting):
                return False
            is_held = self.witness.has_processes(run["id"])
            assert not (run["ended"] and is_held), f"{run['name']} has ended, but its processes live: {self.story()}"
            if is_busy and not is_held:
                return False
        return True

    def _has_hold(self):
        return bool(self.hold) and not self.hold["ended"]

    def _hold_takes_runs(self):
        is_running = self.cluster.jobs().get(self.hold["job_id"]) == "RUNNING"
        return is_running and self.laptop.run("gpus", "--json", "--on", "dev").check().json()[0]["error"] is None

    def _waits(self, name):
        return name in self.runs and self.runs[name]["reason"] == "waiting_for_runs"

    def _holds_nothing(self):
        """Only the run that is waited for may have a GPU. Slurm miscounts GPUs after a restart, so its jobs count."""
        plain = [host for host in self.hosts if not self.cluster or host not in self.cluster.hosts]
        busy = sum(len(claimed_gpus(host)) for host in plain) + self._jobs_started()
        return busy <= (not self.runs["a"]["ended"])

    def _jobs_started(self):
        return sum(state != "PENDING" for state in self.cluster.jobs().values()) if self.cluster else 0


def wait_briefly(condition, seconds=5):
    """For what need not come about. Returns whether it did."""
    give_up = time.monotonic() + seconds
    return wait_until(lambda: (condition() and "met") or time.monotonic() > give_up) == "met"

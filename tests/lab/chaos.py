"""A user who launches, stops, resumes, moves and pulls at random while things break, and the invariants to keep.

The runs are a and b. With `chain` they are a and c, which needs a and takes its newest result as an input. With
`shares` they ask for parts of a GPU too. If "dev" is among the targets, it is a hold that is made and ended at random.

The job itself is the witness. It keeps a journal on the board, and holds kernel locks there for its run and its GPU.
"""

import fcntl
import random
import shlex
from collections import Counter
from pathlib import Path

from .client import OFFSITE
from .machine import BOARD
from .needs import PYTHON
from .process import wait_until

TRIPWIRE = str(Path(__file__).with_name("tripwire.py"))
SECRET = "hunter2-of-the-chaos"
FAULTS = ("die", "kill_all", "reboot", "cut_link", "kill_client", "full_disk")
WITNESS = f"""
id=$1; note() {{ echo "$1 $id $OFFSITE_ATTEMPT" >>{BOARD}/journal; }}
exec 8>>{BOARD}/locks/run-$id
note start
flock -n 8 || note overlap
case $OFFSITE_GPU_FRACTION in 0.25) quarters=1 ;; 0.5) quarters=2 ;; 0.75) quarters=3 ;; *) quarters=4 ;; esac
for n in 1 2 3 4; do
    [ $quarters = 0 ] && break
    exec {{lock}}>>{BOARD}/locks/gpu-$(hostname)-$CUDA_VISIBLE_DEVICES-$n
    flock -n $lock && quarters=$((quarters - 1))
done
[ $quarters = 0 ] || note shared-gpu
[ -n "$TOKEN" ] || note no-secret
[ $OFFSITE_RUN != c ] || grep -qx "done $(cat given)" {BOARD}/journal || note too-early
setsid sleep 1000 &
echo "$id $OFFSITE_ATTEMPT" >"$OFFSITE_OUTPUT_DIR/result-$OFFSITE_ATTEMPT" && note saved
"""
JOB = f"""{WITNESS}
until [ -e {BOARD}/finish-$id-$OFFSITE_ATTEMPT ]; do sleep 0.05; done
note done
"""
# About how many steps each action takes.
STEPS = {"launch": 50, "replace": 70, "resume": 40, "move": 90, "stop": 16, "finish": 22, "pull": 14}
STEPS |= {"hand_over": 55, "carry": 30, "remove": 4, "clean": 6, "hold": 50, "release": 40}
# What each may exit with when no fault has struck. A run that needs a failed one ends at once.
STATUSES = {"finish": (0, 125), "hand_over": (75, 125), "carry": (75, 125), "remove": (2,)}


class Chaos:
    def __init__(self, lab, client, hosts, targets, seed, faults=FAULTS, slurm=None, chain=False, shares=False):
        self.sizes, self.hold = ("1", "0.75", "0.5", "0.5") if shares else ("1",), None
        self.names = "ac" if chain else "ab"
        self.lab, self.client, self.hosts, self.targets, self.slurm = lab, client, hosts, targets, slurm
        self.random, self.faults = random.Random(seed), faults
        self.history, self.hits, self.runs = [f"seed {seed}"], Counter(), {}
        self.told_to_stop = set()  # attempts; if the client was killed, the stop may still be on its way
        self.trip = lab.board / "trip"
        for folder in (self.trip, lab.board / "locks"):
            folder.mkdir()
            folder.chmod(0o777)
        self._empty(lab.board / "journal")
        for host in hosts:
            wrapper = f"/usr/bin/python3 -IS {shlex.quote(TRIPWIRE)}"
            host.install("python3", f'#!/bin/sh\nTRIPWIRE=/usr/local/bin/python3 exec {wrapper} "$@"\n')
        client.write("job.sh", JOB)
        client.env["TOKEN"] = SECRET

    def step(self):
        if "dev" in self.targets and (not self._has_hold() or self.random.random() < 0.1):
            action = "release" if self._has_hold() else "hold"
            # Most holds are made in peace, or few runs would ever get into one.
            fault = self.random.choice(self.faults) if action == "release" or self.random.random() < 0.3 else None
            self.act(action, "dev", fault, self.random.randint(1, STEPS[action]))
            return
        in_chain = "c" in self.names and self.random.random() < 0.75
        action, name = self._next_in_chain() if in_chain else self._any_action()
        if in_chain and (action, name) == ("launch", "a"):  # which only sets the scene
            self.act(action, name)
            return
        self.act(action, name, self.random.choice(self.faults), self.random.randint(1, STEPS[action]))

    def act(self, action, name, fault=None, step=0):
        """Returns whether the fault struck."""
        self.history.append(f"{action} {name}, {fault} at step {step}")
        for file in ("steps", "hit"):
            self._empty(self.trip / file)
        if fault:
            (self.trip / "armed").write_text(f"{step} {fault}")
        if action in ("stop", "replace") and name in self.runs:
            self.told_to_stop.add((self.runs[name]["id"], self.runs[name]["attempt"]))
        process = self.client.start(PYTHON, TRIPWIRE, OFFSITE, *self._words(action, name))
        if fault in ("die", "full_disk"):
            wait_until(lambda: not process.running or self._hit(), self.story)
            wait_until(lambda: not process.running or action in ("finish", "hand_over", "sweep"), self.story)
        else:
            wait_until(lambda: not process.running or self._hit(), self.story)
            if self._hit():
                self._harm(fault, process)
        (self.trip / "armed").unlink(missing_ok=True)
        result = process.wait()
        self.history.append(f"  hit {self._hit()!r}: status {result.status} {result.stderr[-300:]!r}")
        assert "Traceback" not in result.stderr and "unexpectedly" not in result.stderr, self.story()
        is_needy = name == "c" and "It needs a" in result.stderr
        assert self._hit() or result.status in STATUSES.get(action, (0, 125 if is_needy else 0)), self.story()
        self.hits[fault] += bool(self._hit())
        was_lost = {run["id"] for run in self.runs.values() if run["state"] == "lost"}
        self.check()
        for run in self.runs.values():
            is_newly_lost = run["hold"] and run["state"] == "lost" and run["id"] not in was_lost
            assert not is_newly_lost or fault != "cancel_hold", f"lost with its hold: {self.story()}"
        return bool(self._hit())

    def check(self):
        """Once all is quiet, each run's state is what its job says it is."""
        wait_until(self._is_settled, self.story)
        journal = self._journal()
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
        for name, run in sorted(self.runs.items()):
            if not self.runs[name]["ended"] and (run["id"], run["attempt"]) in self.told_to_stop:
                self.act("stop", name)
            if self._waits(name):
                self.act("carry", name)
            if self.runs[name]["ended"]:
                self.act("resume", name)
            self.act("finish", name)
            assert self.runs[name]["state"] == "succeeded", self.story()
            self.client.run("pull", name, "--to", f"../final-{name}").check()
            self._check_results(run, self.client.home / f"final-{name}")
        self._check_nothing_is_left()

    def _check_results(self, run, pulled):
        for event, run_id, attempt in self._journal():
            if event == "saved" and run_id == run["id"]:
                result = pulled / f"outputs/result-{attempt}"
                assert result.exists() and result.read_text() == f"{run_id} {attempt}\n", self.story()

    def _check_nothing_is_left(self):
        if self._has_hold():
            self.act("release", "dev")
        started = {run_id for _, run_id, _ in self._journal()}
        assert started == {run["id"] for run in self.runs.values()}, f"a run is orphaned: {self.story()}"
        for machine in (*self.hosts, self.client.machine):
            assert not machine.files_holding(SECRET), self.story()
        for host in self.hosts:
            wait_until(lambda host=host: "/GPU-" not in host.run("cat", "/proc/net/unix").stdout, "claims to go")

    def story(self):
        return "\n".join(
            ["", *self.history[:1], *self.history[1:][-16:], f"runs: {self.runs}", f"{self._journal()[-9:]}"]
        )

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
            (self.lab.board / f"finish-{run['id']}-{run['attempt']}").touch()
        if action in ("finish", "hand_over", "carry"):
            return ["wait", name] if action == "finish" else ["wait", "c", "--timeout", "2s"]
        return [action, name, *(["-d"] if action == "resume" else [])]

    def _harm(self, fault, process):
        host = next((host for host in self.hosts if host.name == self._hit().split()[0]), None)
        if fault == "kill_client" or (fault == "kill_all" and not host):
            process.kill()
        elif fault == "kill_all":
            host.kill("tripwire.py")
        elif fault == "cancel_hold":
            self.slurm.sh("scancel --name=dev").check()
        elif fault == "stop_scheduler":
            self.slurm.stop_controller()
            (self.trip / "armed").unlink()
            self.client.run("ps")
            self.slurm.start_controller()
        else:
            if fault == "reboot" and host:
                host.reboot()
            self.client.drop_connections()

    def _is_settled(self):
        listed = self.client.json("ps", "--all")
        self.hold = next((run for run in listed if run["is_hold"]), None)
        if self._has_hold() and not self._hold_takes_runs():
            return False
        listed = [run for run in listed if not run["is_hold"]]
        self.runs = {run["name"]: run for run in listed}
        assert len(listed) == len(self.runs), f"two runs have one name: {listed} {self.story()}"
        saved = self._journal()
        for run in listed:
            attempt = (run["id"], str(run["attempt"]))
            is_busy = run["state"] == "running" and ("saved", *attempt) in saved and ("done", *attempt) not in saved
            is_waiting = self._waits(run["name"]) and (
                "carries it over" in run["message"] or not self.runs["a"]["ended"]
            )
            if not run["reachable"] or not (run["ended"] or is_busy or is_waiting):
                return False
            is_held = self._is_held(run["id"])
            assert not (run["ended"] and is_held), f"{run['name']} has ended, but its processes live: {self.story()}"
            if is_busy and not is_held:
                return False
        return True

    def _has_hold(self):
        return bool(self.hold) and not self.hold["ended"]

    def _hold_takes_runs(self):
        is_running = self.slurm.jobs().get(self.hold["job_id"]) == "RUNNING"
        return is_running and self.client.json("gpus", "--on", "dev")[0]["error"] is None

    def _waits(self, name):
        return name in self.runs and self.runs[name]["reason"] == "waiting_for_runs"

    def _holds_nothing(self):
        """Only the run that is waited for may have a GPU. Slurm miscounts GPUs after a restart, so its jobs count."""
        plain = [host for host in self.client.json("gpus") if not host.get("partitions")]
        busy = sum(not gpu["free"] for host in plain for gpu in host["gpus"])
        busy += sum(state != "PENDING" for state in self.slurm.jobs().values()) if self.slurm else 0
        return busy <= (not self.runs["a"]["ended"])

    def _is_held(self, run_id):
        path = self.lab.board / f"locks/run-{run_id}"
        if not path.exists():
            return False
        with path.open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def _journal(self):
        return [tuple(line.split()) for line in (self.lab.board / "journal").read_text().splitlines()]

    def _hit(self):
        return (self.trip / "hit").read_text().strip()

    @staticmethod
    def _empty(path):
        path.write_text("")
        path.chmod(0o666)

"""A user who launches, stops, resumes, moves and pulls at random while things break, and the invariants to keep.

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
JOB = f"""
id=$1; note() {{ echo "$1 $id $OFFSITE_ATTEMPT" >>{BOARD}/journal; }}
exec 8>>{BOARD}/locks/run-$id 9>>{BOARD}/locks/gpu-$(hostname)-$CUDA_VISIBLE_DEVICES
note start
flock -n 8 || note overlap
flock -n 9 || note shared-gpu
[ -n "$TOKEN" ] || note no-secret
setsid sleep 1000 &
echo "$id $OFFSITE_ATTEMPT" >"$OFFSITE_OUTPUT_DIR/result-$OFFSITE_ATTEMPT" && note saved
until [ -e {BOARD}/finish-$id-$OFFSITE_ATTEMPT ]; do sleep 0.05; done
note done
"""
# About how many steps each action takes.
STEPS = {"launch": 50, "replace": 70, "resume": 40, "move": 90, "stop": 16, "finish": 22, "pull": 14}


class Chaos:
    def __init__(self, lab, client, hosts, targets, seed, faults=FAULTS, slurm=None):
        self.lab, self.client, self.hosts, self.targets, self.slurm = lab, client, hosts, targets, slurm
        self.random, self.faults = random.Random(seed), faults
        self.history, self.hits, self.runs = [f"seed {seed}"], Counter(), {}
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
        name = self.random.choice("ab")
        run = self.runs.get(name)
        if not run:
            action = "launch"
        elif run["ended"]:
            action = self.random.choice(["launch", "resume", "move", "move", "pull"])
        else:
            action = self.random.choice(["stop", "finish", "finish", "replace", "pull"])
        self.act(action, name, self.random.choice(self.faults), self.random.randint(1, STEPS[action]))

    def act(self, action, name, fault=None, step=0):
        """Returns whether the fault struck."""
        self.history.append(f"{action} {name}, {fault} at step {step}")
        for file in ("steps", "hit"):
            self._empty(self.trip / file)
        if fault:
            (self.trip / "armed").write_text(f"{step} {fault}")
        process = self.client.start(PYTHON, TRIPWIRE, OFFSITE, *self._words(action, name))
        if fault in ("die", "full_disk"):
            wait_until(lambda: not process.running or self._hit(), self.story)
            wait_until(lambda: not process.running or action == "finish", self.story)
        else:
            wait_until(lambda: not process.running or self._hit(), self.story)
            if self._hit():
                self._harm(fault, process)
        (self.trip / "armed").unlink(missing_ok=True)
        result = process.wait()
        self.history.append(f"  hit {self._hit()!r}: status {result.status} {result.stderr[-300:]!r}")
        assert "Traceback" not in result.stderr and "unexpectedly" not in result.stderr, self.story()
        assert self._hit() or result.status in (0, 125 if action == "finish" else 0), self.story()
        self.hits[fault] += bool(self._hit())
        self.check()
        return bool(self._hit())

    def check(self):
        """Once all is quiet, each run's state is what its job says it is."""
        wait_until(self._is_settled, self.story)
        journal = self._journal()
        assert {event for event, *_ in journal} <= {"start", "saved", "done"}, self.story()
        assert len(journal) == len(set(journal)), f"an attempt started twice: {self.story()}"
        for run in self.runs.values():
            if run["state"] == "succeeded":
                assert ("done", run["id"], str(run["attempt"])) in journal, self.story()

    def wind_up(self):
        """Every run can still be carried on, no result is lost, and nothing is left."""
        for name, run in list(self.runs.items()):
            if run["ended"]:
                self.act("resume", name)
            self.act("finish", name)
            assert self.runs[name]["state"] == "succeeded", self.story()
            self.client.run("pull", name, "--to", f"../final-{name}").check()
            for event, run_id, attempt in self._journal():
                if event == "saved" and run_id == run["id"]:
                    result = self.client.home / f"final-{name}/outputs/result-{attempt}"
                    assert result.exists() and result.read_text() == f"{run_id} {attempt}\n", self.story()
        started = {run_id for _, run_id, _ in self._journal()}
        assert started == {run["id"] for run in self.runs.values()}, f"a run is orphaned: {self.story()}"
        for machine in (*self.hosts, self.client.machine):
            assert not machine.files_holding(SECRET), self.story()
        for host in self.hosts:
            wait_until(lambda host=host: "@offsite/" not in host.run("cat", "/proc/net/unix").stdout, "claims to go")

    def story(self):
        return "\n".join(
            ["", *self.history[:1], *self.history[1:][-16:], f"runs: {self.runs}", f"{self._journal()[-9:]}"]
        )

    def _words(self, action, name):
        run = self.runs.get(name)
        if action in ("launch", "replace"):
            on = [] if run else ["--on", self.random.choice(self.targets)]
            options = ["-d", "--name", name, "--gpus", "1", "--secret", "TOKEN", "-o", "grace=1s", *on]
            return ["run", *options, *(["--replace"] if action == "replace" else []), "bash", "job.sh", "{{id}}"]
        if action == "move":
            return ["resume", name, "-d", "--on", self.random.choice([t for t in self.targets if t != run["host"]])]
        if action == "finish":
            # `wait` only keeps the test company: the steps are those of the attempt's end.
            (self.lab.board / f"finish-{run['id']}-{run['attempt']}").touch()
            return ["wait", name]
        return [action, name, *(["-d"] if action == "resume" else [])]

    def _harm(self, fault, process):
        host = next((host for host in self.hosts if host.name == self._hit().split()[0]), None)
        if fault == "kill_client" or (fault == "kill_all" and not host):
            process.kill()
        elif fault == "kill_all":
            host.kill("tripwire.py")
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
        self.runs = {run["name"]: run for run in listed}
        assert len(listed) == len(self.runs), f"two runs have one name: {listed} {self.story()}"
        saved = self._journal()
        for run in listed:
            attempt = (run["id"], str(run["attempt"]))
            is_busy = run["state"] == "running" and ("saved", *attempt) in saved and ("done", *attempt) not in saved
            if not run["reachable"] or not (run["ended"] or is_busy):
                return False
            is_held = self._is_held(run["id"])
            assert not (run["ended"] and is_held), f"{run['name']} has ended, but its processes live: {self.story()}"
            if is_busy and not is_held:
                return False
        return True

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

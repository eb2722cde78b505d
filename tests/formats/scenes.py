"""Runs of each kind, for a release to leave behind, and the archives that keep them.

An archive has a folder for each machine, with its part of alice's home; `bucket`; and `seen.json`, which is what the
release itself reported of the runs.
"""

import json
import re
import shutil
import subprocess

from lab import SHORT_LIMIT
from lab.containers import IMAGE, add_podman, stop_podman
from lab.google import ARCHIVE

# It fails until attempt $NEEDS.
JOB = """
    echo "attempt $OFFSITE_ATTEMPT with ${*:-nothing}"
    echo "$OFFSITE_ATTEMPT on node $OFFSITE_NODE_RANK" > outputs/$OFFSITE_ATTEMPT.state
    [ "$OFFSITE_NODE_RANK" = 0 ] || exit 0
    [ "$OFFSITE_ATTEMPT" != "$HANGS" ] || sleep 600
    sleep "${PAUSE:-0}"
    [ "$OFFSITE_ATTEMPT" -ge "$NEEDS" ] || exit 3
"""
PROJECT = """
    [jobs.fit]
    command = "bash job.sh"
    checkpoint = "outputs/*.state"
    resume_args = "{{checkpoint}}"
    vars = { needs = "2" }
    env = { NEEDS = "{{needs}}" }

    [pipelines.report]
    steps = [
        { job = "fit", options = { on = "gpu-1", vars = { needs = "1" } } },
        { name = "publish", local = "cp {{fit}}/outputs/1.state published/" },
    ]
"""
SWEEP = ("--name", "grid", "--grid", "needs=1,2")
CHAIN = ("--name", "chain", "--attempts", "3", *SHORT_LIMIT, "--set", "needs=3", "--env", "HANGS=1")
FIELDS = ("id", "state", "reason", "attempt", "exit_code", "target", "hosts", "gpu_ids", "job_id", "started_at")
ON_LAPTOP = ("project", ".config/offsite", ".local/state/offsite")
ON_HOST = (".offsite/projects",)


class Scene:
    """`fixture` returns a fixture by its name. The laptop is a host, so that its paths are the same in every lab."""

    def __init__(self, fixture):
        self.fixture, self.lab, self.machines, self.bucket = fixture, fixture("lab"), {}, None
        self.client = self.lab.client(machine=self.add_host("laptop", listed=False))
        self.build()

    def add_host(self, name, **options):
        self.machines[name] = self.lab.add_host(name, **options)
        self.machines[name].write("/etc/machine-id", name.encode().hex().ljust(32, "0"))
        return self.machines[name]

    def build(self):
        self.add_host("gpu-1", gpus=2)

    def play(self, client):
        raise NotImplementedError

    def close(self):
        pass

    def record(self, released, archive, folder):
        released.write("job.sh", JOB)
        released.write("offsite.toml", PROJECT)
        self.play(released)
        for name, machine in self.machines.items():
            (folder / name).mkdir()
            parts = [
                part for part in (ON_LAPTOP if name == "laptop" else ON_HOST) if machine.path(f"~/{part}").exists()
            ]
            subprocess.run(["cp", "-a", "--parents", *parts, folder / name], cwd=machine.path("~"), check=True)
        for name, data in self.bucket.objects.items() if self.bucket else ():
            (folder / "bucket" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / "bucket" / name).write_bytes(data)
        (folder / "seen.json").write_text(json.dumps(observe(released), indent=1))
        for key in folder.glob("laptop/.local/state/offsite/machines/*/key*"):
            key.unlink()
        for spec in folder.rglob("spec.json"):
            spec.write_text(re.sub(r'("token": ?")\w+', r"\1blank", spec.read_text()))
        options = ["--format=posix", "--owner=0", "--group=0", "--numeric-owner", "--sort=name"]
        subprocess.run(["tar", *options, "-czf", archive, "-C", folder, "."], check=True)

    def restore(self, archive, folder):
        """Returns what the release reported."""
        subprocess.run(["tar", "--no-same-owner", "-xzf", archive, "-C", folder], check=True)
        for name, machine in self.machines.items():
            subprocess.run(["cp", "-a", *(folder / name).iterdir(), machine.path("~")], check=True)
            machine.run("chown", "-R", "alice:", "/home/alice").check()
        for file in (path for path in (folder / "bucket").rglob("*") if path.is_file()):
            self.bucket.put(str(file.relative_to(folder / "bucket")), file.read_bytes())
        return json.loads((folder / "seen.json").read_text())


def observe(client):
    """Each run's state, the log of each attempt, and its results."""
    seen = {}
    for name in (run["name"] for run in client.json("ps")):
        run = client.show(name)
        logs = [client.run("logs", name, "--attempt", n).check().stdout for n in range(1, run["attempt"] + 1)]
        client.run("pull", name, "--to", "../pulled").check()
        seen[name] = {field: run[field] for field in FIELDS} | {"logs": logs, "results": files(client.home / "pulled")}
        shutil.rmtree(client.home / "pulled")
    return seen


def files(folder):
    """Less offsite's own hidden notes and records."""
    paths = (path for path in folder.rglob("*") if path.is_file() and "/." not in f"/{path.relative_to(folder)}")
    return {str(path.relative_to(folder)): path.read_text() for path in paths}


class SlurmArrayAndChain(Scene):
    def build(self):
        self.machines["hpc"] = self.fixture("slurm").login

    def play(self, client):
        client.run("run", "fit", "--on", "hpc", "--gpus", "1", *SWEEP).check(3)
        client.run("run", "fit", "--on", "hpc", "--gpus", "1", *CHAIN).check(3)


class PbsArrayAndChain(Scene):
    def build(self):
        self.machines["pbs"] = self.fixture("pbs").login

    def play(self, client):
        client.configure('[targets.cluster]\nkind = "pbs"\nhost = "pbs"')
        client.run("run", "fit", "--on", "cluster", "--gpus", "1", *SWEEP).check(3)
        client.run("run", "fit", "--on", "cluster", "--gpus", "1", *CHAIN).check(3)


class TwoHosts(Scene):
    def build(self):
        self.add_host("gpu-1", gpus=2)
        self.add_host("gpu-2", gpus=2)


class Move(TwoHosts):
    def play(self, client):
        client.run("run", "fit", "--on", "gpu-1", "--name", "moved", "--set", "needs=3").check(3)
        client.run("resume", "moved", "--on", "gpu-2").check(3)


class TwoNodes(TwoHosts):
    def play(self, client):
        client.run("run", "fit", "--on", "gpu-*", "--name", "pair", "--nodes", "2", "--env", "PAUSE=1").check(3)


class Container(Scene):
    def build(self):
        add_podman(self.add_host("gpu-1", gpus=2, hide=["docker"]))

    def play(self, client):
        client.run("run", "fit", "--on", "gpu-1", "--name", "boxed", "--image", IMAGE).check(3)

    def close(self):
        stop_podman(self.machines["gpu-1"])


class Pipeline(Scene):
    def play(self, client):
        client.run("pipeline", "report").check(1)


class Cloud(Scene):
    """A run whose VM is gone, and a kept VM that is stopped. Only the index still knows the target."""

    TARGET = f'[targets.vm]\nkind = "gce"\ngpus = "l4"\ntime = "1h"\narchive = "{ARCHIVE}"'

    def build(self):
        self.cloud = self.fixture("cloud")
        self.cloud.connect(self.client)
        self.bucket = self.cloud.storage

    def play(self, client):
        client.configure(self.TARGET)
        client.run("run", "fit", "--on", "vm", "--name", "rented").check(3)
        self.cloud.wait_for()
        client.run("vm", "create", "box").check()
        client.run("vm", "stop", "box").check()
        (client.home / ".config/offsite/config.toml").unlink()


SCENES = {
    "slurm": SlurmArrayAndChain,
    "pbs": PbsArrayAndChain,
    "move": Move,
    "two-nodes": TwoNodes,
    "container": Container,
    "pipeline": Pipeline,
    "cloud": Cloud,
}

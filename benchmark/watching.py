"""Looking at runs and hosts, and what a run costs while it lives."""

import re
import shlex
import statistics
import time

from lab import PYTHON, Lab, gate, wait_until

from .launching import RTT_MS
from .measure import (
    MB,
    PeakMemory,
    bounded,
    client_sharing_logins,
    compared,
    duration,
    medians,
    python_folders,
    read_stamp,
    stamp,
    stopwatch,
    timed,
)

LIVE_RUNS = 20
IDLE_SECONDS = 10
# 1 MB, with a reading in each line.
TRAINER = """
    for step in range(1, 20_001):
        print(f"step {step:5} loss={1 / step:.6f} accuracy={step / 20_000:.4f} lr=3e-04")
"""


def usage(repeats=21):
    with Lab() as lab:
        client = lab.client()
        ours, bare = medians(repeats, stopwatch(client, "offsite --help"), stopwatch(client, f"{PYTHON} -c pass"))
        yield compared("`--help`", ours, "`python -c pass`", bare, 5)


def ps(repeats=9):
    with Lab(RTT_MS) as lab:
        host, client, sharing = lab.add_host("gpu-1"), lab.client(), client_sharing_logins(lab)
        client.run("run", "--on", "gpu-1", "--name", "ended-first", "true").check()
        client.python(f"import offsite\nfor _ in range({LIVE_RUNS}): offsite.run(['sleep', '600'], on='gpu-1')").check()
        everything = {}
        for total in (100, 1000):
            _copy_ended_run(host, client.show("ended-first")["id"], total - LIVE_RUNS - 1)
            with PeakMemory(client.machine, host) as peak:
                assert len(client.json("ps", "--all")) == total
            (everything[total],) = medians(repeats, stopwatch(client, "offsite ps --all"))
        ours, floor = medians(repeats, stopwatch(client, "offsite ps", "running"), stopwatch(sharing, "ssh gpu-1 true"))
        yield compared("`ps` with 1,000 runs, 20 live", ours, "warm `ssh true`", floor, 2)
        yield compared("`ps --all` with 1,000 runs", everything[1000], "100 runs", everything[100], 10)
        yield bounded("Memory for that, at either end", peak.megabytes, "MB", 150)


def compare(repeats=9):
    with Lab(RTT_MS) as lab:
        host, client = lab.add_host("gpu-1"), lab.client()
        client.write("train.py", TRAINER)
        client.run("run", "--on", "gpu-1", "--name", "ended-first", "python3", "train.py", "--lr", "0.1").check()
        ours, read = {}, 0
        for total in (100, 1000):
            _copy_ended_run(host, client.show("ended-first")["id"], total)
            command = f"offsite compare ended-{{0..{total - 1}}} --metric loss"
            with PeakMemory(client.machine, host) as peak:
                first, read = timed(client, command).seconds / (total - read), total
            contenders = stopwatch(client, command, f"ended-{total - 1} "), stopwatch(client, "offsite ps", "succeeded")
            ours[total], listing = medians(repeats, *contenders)
        yield compared("`compare` on 1,000 runs with 1 MB of log each", ours[1000], "`ps`", listing, 5)
        yield compared("The same", ours[1000], "100 runs", ours[100], 10)
        yield "The first reading of such a log", duration(first), "", "", "", ""
        yield bounded("Memory for that, at either end", peak.megabytes, "MB", 150)


def _copy_ended_run(host, run_id, count):
    """Launching them all would take minutes, so the records of a real run are copied under new names and ids."""
    (first,) = host.path("~/.offsite/projects").glob("*/runs/ended-first")
    records = {file.relative_to(first): file.read_bytes() for file in first.rglob("*") if file.is_file()}
    for number in range(count):
        folder = f"~/{first.parent.relative_to(host.path('~'))}/ended-{number}"
        new_id = f"{number:0{len(run_id)}x}"
        for path, content in records.items():
            if path.name != "summary.json" and not host.path(f"{folder}/{path}").exists():
                renamed = content.replace(b"ended-first", f"ended-{number}".encode())
                host.write(f"{folder}/{path}", renamed.replace(run_id.encode(), new_id.encode()))


def gpus(repeats=3):
    with Lab(RTT_MS) as lab:
        names = [lab.add_host(f"gpu-{number}", gpus=4).name for number in range(30)]
        client, sharing = lab.client(), client_sharing_logins(lab)
        client.configure('[targets.lab]\nkind = "ssh"\nhosts = ["gpu-*"]\ntimeout = "60s"')
        assert all(len(host["gpus"]) == 4 for host in client.json("gpus", "--on", "lab"))
        timed(sharing, f"for host in {' '.join(names)}; do ssh $host true & done; wait")
        query = "nvidia-smi --query-gpu=index,memory.used --format=csv,noheader,nounits"
        script = stopwatch(sharing, f"for host in {' '.join(names)}; do ssh $host {query}; done")
        ours, theirs = medians(repeats, stopwatch(client, "offsite gpus --on lab", "free"), script, warm_up=False)
        yield compared("`gpus` on 30 hosts", ours, "script, shared logins", theirs, 0.3)


def follow(repeats=5):
    with Lab(RTT_MS) as lab:
        lab.add_host("gpu-1")
        job = f"sleep 1; for _ in $(seq {repeats * 8}); do echo $EPOCHREALTIME; sleep 0.107; done"
        reader = 'while read -r line; do echo "$line $EPOCHREALTIME"; done'
        lines = lab.client().sh(f"offsite run --on gpu-1 bash -c {shlex.quote(job)} | {reader}").stdout.splitlines()
        delays = [1000 * (float(seen) - float(written)) for written, seen in map(str.split, lines)]
        yield bounded("A log line reaches a follower, median", statistics.median(delays), "ms", 150)
        yield bounded(f"The slowest of {len(delays)} lines", max(delays), "ms", 150)


def printing(repeats=5):
    with Lab(RTT_MS) as lab:
        host, client = lab.add_host("gpu-1"), lab.client()
        line = "step 1000 loss 0.1234 accuracy 0.9876 learning rate 0.0003"
        job = f"{gate()}; {stamp('began')}; yes {line} | head -c 1GB; {stamp('ended')}"

        def seconds_printing(wait):
            lab.open_gate()
            wait().check()
            (lab.board / "go").unlink()
            return read_stamp(lab, "ended") - read_stamp(lab, "began")

        def under_offsite():
            name = client.detach("--on", "gpu-1", "bash", "-c", job)["name"]
            seconds = seconds_printing(client.spawn("wait", name).wait)
            client.run("rm", name).check()
            return seconds

        def to_a_file():
            return seconds_printing(host.spawn("bash", "-c", f"({job}) >log; rm log", user="alice").wait)

        ours, theirs = medians(repeats, under_offsite, to_a_file)
        yield compared("A job prints 1 GB", ours, "to a file", theirs, 1.1)


def resident(repeats=1):
    with Lab(RTT_MS) as lab:
        host, client = lab.add_host("gpu-1", gpus=2), lab.client()
        name = client.detach("--on", "gpu-1", "sleep", "600")["name"]
        client.drop_connections()
        wait_until(lambda: len(python_folders(host)) == 2, "only the keeper and the supervisor to be left")
        folders = python_folders(host)

        def processor_seconds():
            return sum(int((folder / "schedstat").read_text().split()[0]) for folder in folders) / 1e9

        def percent_of_a_core():
            before = processor_seconds()
            time.sleep(IDLE_SECONDS)
            return 100 * (processor_seconds() - before) / IDLE_SECONDS

        (percent,) = medians(repeats, percent_of_a_core, warm_up=False)
        shares = [re.search(r"Pss: *(\d+)", (folder / "smaps_rollup").read_text())[1] for folder in folders]
        yield bounded("Memory on the host for one run (PSS)", sum(map(int, shares)) * 1024 / MB, "MB", 30)
        yield bounded("Processor time for it", percent, "% of a core", 0.5)
        client.run("stop", name).check()
        yield bounded("Processes left after its end", len(lab.strays().get(host.name, [])), "", 0)

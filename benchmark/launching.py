"""From the command to a job that runs or is queued."""

import random
import sys
from pathlib import Path

from lab import Lab, Slurm, wait_until
from lab.packages import Index

from .measure import (
    PeakMemory,
    bounded,
    client_sharing_logins,
    compared,
    medians,
    peer_script,
    read_stamp,
    stamp,
    stopwatch,
    timed,
)

RTT_MS = 50
HOSTS = ["gpu-1", "gpu-2", "gpu-3"]
CLUSTER = '[targets.cluster]\nkind = "slurm"\nhost = "hpc"'


def write_project(client, files=500, repository=True):
    """10 kB of text in each file. Peers get no repository, which some of them would copy."""
    chance = random.Random(0)
    words = [chance.randbytes(4).hex() for _ in range(2000)]
    for number in range(files - 1):
        client.write(f"part{number // 25}/module{number}.py", " ".join(chance.choices(words, k=1111)).encode())
    client.write("train.sh", stamp("started") + "\n")
    if repository:
        client.sh("git init -q && git add . && git commit -qm first").check()
    return client


def launcher(client, command, *, cold=False, until_start=True):
    """A contender that edits one file and launches. It is timed until the job's first line, or until it returns."""
    lab = client.machine.lab

    def sample():
        with (client.project / "part0/module0.py").open("a") as file:
            file.write("# edited\n")
        if cold:
            client.drop_connections()
        timing = timed(client, command)
        started = wait_until(lambda: read_stamp(lab, "started"), f"the job of {command}")
        wait_until(lambda: not any(map(has_job, lab.hosts.values())), "the job to be cleared away")
        return started - timing.began if until_start else timing.seconds

    return sample


def has_job(host):
    others = [each for each in host.processes() if "sys.stdin.buffer" not in each.command]  # than a spare agent
    return any(each.name.startswith(("python", "slurmstepd", "tmux")) for each in others)


def pool(repeats=7):
    """Only the last host, behind the jump host, has a free GPU. So every contender must hear from all three."""
    for rtt_ms in (RTT_MS, 0):
        with Lab(rtt_ms) as lab:
            jump = lab.add_host("jump", sshd_config="")
            for name in HOSTS:
                host = lab.add_host(name, gpus=2, behind=jump if name == HOSTS[-1] else None, sshd_config="")
                host.gpus.occupy(*([0] if host.behind else [0, 1]))
            ours = write_project(lab.client())
            ours.configure(f'[targets.lab]\nkind = "ssh"\nhosts = {HOSTS}')
            launch = "offsite run -d --on lab --gpus 1 bash train.sh"
            sharing = write_project(client_sharing_logins(lab), repository=False)
            script = f"bash {peer_script(sharing, 'pool.sh')} {' '.join(HOSTS)}"
            contenders = launcher(ours, launch), launcher(sharing, script), stopwatch(sharing, "ssh gpu-1 true")
            warm, theirs, floor = medians(repeats, *contenders)
            what = f"Command to job start on a pool, warm, {rtt_ms} ms"
            yield compared(what, warm, "script, shared logins", theirs, 0.3 if rtt_ms else 1)
            if rtt_ms:
                yield compared("The same", warm, "warm `ssh true`", floor, 2)
                contenders = launcher(ours, f"OFFSITE_KEEP_CHANNEL=0 {launch}"), launcher(sharing, script)
                unkept, theirs = medians(repeats, *contenders)
                yield compared("The same with no spare agent", unkept, "script, shared logins", theirs)
                plain = write_project(lab.client(), repository=False)
                peer_script(plain, "pool.sh")
                contenders = launcher(ours, launch, cold=True), launcher(plain, script)
                cold, theirs = medians(repeats, *contenders, warm_up=False)
                yield compared("The same with no connection open", cold, "plain script", theirs, 0.4)


def slurm(repeats=5):
    with Lab(RTT_MS) as lab:
        cluster = Slurm(lab)
        ours = write_project(lab.client())
        ours.configure(CLUSTER)
        sharing = write_project(client_sharing_logins(lab), repository=False)
        commands = {
            "offsite": (ours, "offsite run -d --on cluster --gpus 1 --time 5m bash train.sh"),
            "script": (sharing, f"bash {peer_script(sharing, 'slurm.sh')} hpc"),
            **_peer(sharing, "slurmpilot"),
        }
        times = _submit_times(repeats, commands)
        what = "Submit to Slurm, warm"
        yield compared(what, times["offsite"], "script, shared logins", times["script"], 1)
        yield compared(what, times["offsite"], "slurmpilot, shared logins", times.get("slurmpilot"), 0.5)

        there = write_project(lab.client("bob", cluster.login), repository=False)
        there.configure('[targets.cluster]\nkind = "slurm"')
        launch = 'offsite run -d --on cluster --in-place "$PWD" --gpus 1 --time 5m bash train.sh'
        times = _submit_times(repeats, {"offsite": (there, launch), **_peer(there, "submitit")})
        yield compared("Submit on the login node, no upload", times["offsite"], "submitit", times.get("submitit"), 1)


def _peer(client, name):
    python = Path(sys.prefix).with_name(name) / "bin/python"
    is_installed = python.exists() and client.start(python, "-c", f"import {name}").wait().status == 0
    return {name: (client, f"{python} {peer_script(client, f'with_{name}.py')}")} if is_installed else {}


def _submit_times(repeats, commands):
    contenders = [launcher(client, command, until_start=False) for client, command in commands.values()]
    return dict(zip(commands, medians(repeats, *contenders), strict=True))


def venv(repeats=9):
    with Lab(RTT_MS) as lab:
        Index(lab).offer_to(lab.add_host("gpu-1", gpus=2))
        clients = [write_project(lab.client()) for _ in range(2)]
        clients[0].write("requirements.txt", "labmath\n")
        clients[0].run("run", "--on", "gpu-1", "python", "-c", "import labmath").check()
        launch = "offsite run -d --on gpu-1 bash train.sh"
        built, bare = medians(repeats, *(launcher(client, launch) for client in clients))
        yield bounded("A cached venv adds to a launch", (built - bare) * 1000, "ms", 50)


def sweep(repeats=3):
    """Nothing can start, so that the submission alone is timed."""
    with Lab(RTT_MS) as lab:
        cluster = Slurm(lab)
        cluster.sh("scontrol update PartitionName=gpu State=DOWN", user=None).check()
        hosts = {"a host": lab.add_host("gpu-1", gpus=2), "Slurm": cluster.login}
        hosts["a host"].gpus.occupy(0, 1)
        client = write_project(lab.client())
        client.configure(CLUSTER)

        def trials(target, count):
            def sample():
                grid = f"--grid n={','.join(map(str, range(count)))}" if count > 1 else ""
                client.sh("rm -rf ~/.local/state/offsite").check()  # or one run pays for the index of earlier trials
                return timed(client, f"offsite run -d --on {target} --gpus 2 {grid} true").seconds

            return sample

        for (where, host), target in zip(hosts.items(), ("gpu-1", "cluster"), strict=True):
            trials(target, 1)()
            contenders = [trials(target, count) for count in (1, 100, 1000)]
            one, hundred, thousand = medians(repeats, *contenders, warm_up=False)
            yield compared(f"Submit 1,000 trials to {where}", thousand, "one run", one, 5)
            yield compared(f"Submit 1,000 trials to {where}", thousand, "100 trials", hundred, 10)
            with PeakMemory(client.machine, host) as peak:
                trials(target, 1000)()
            yield bounded("Memory for that, at either end", peak.megabytes, "MB", 150)


def files(repeats=5):
    with Lab(RTT_MS) as lab:
        host = lab.add_host("gpu-1", gpus=2)
        clients = [write_project(lab.client(), count) for count in (5000, 500)]
        clients[0].write("offsite.toml", 'project = "larger"')
        contenders = [launcher(client, "offsite run -d --on gpu-1 bash train.sh") for client in clients]
        with PeakMemory(clients[0].machine, host) as peak:
            contenders[0]()
        larger, usual = medians(repeats, *contenders)
        yield compared("Command to job start with 5,000 files", larger, "500 files", usual, 10)
        yield bounded("Memory for their first launch, at either end", peak.megabytes, "MB", 150)


def many_files(repeats=3):
    """Both copies of the project are in memory, or the disk's moods would decide."""
    with Lab(RTT_MS) as lab:
        host = lab.add_host("gpu-1", gpus=2, disk="3g")
        small, large = write_project(lab.client()), lab.client()
        top = large.machine.path("/dev/shm/large")
        for number in range(100_000):
            (top / f"part{number // 500}").mkdir(parents=True, exist_ok=True)
            (top / f"part{number // 500}/module{number}.py").write_text(f"# {number}\n" * 20)
        (top / "train.sh").write_text(stamp("started") + "\n")
        large.write("part0/module0.py", "")  # for `launcher` to edit; the command edits the real one
        there = "cd /dev/shm/large;"
        timed(large, f"{there} sleep 1; git init -q && git add . && git -c gc.auto=0 commit -qm first")
        launch = "offsite run -d --on gpu-1 bash train.sh"
        contenders = launcher(large, f"{there} echo >>part0/module0.py; {launch}"), launcher(small, launch)
        with PeakMemory(large.machine) as here, PeakMemory(host) as on_host:
            contenders[0]()
        ours, usual, status = medians(repeats, *contenders, stopwatch(large, f"{there} git status"))
        what = "Command to job start, one of 100,000 files changed"
        yield compared(what, ours, "twice `git status`, and 500 files", 2 * status + usual, 1)
        yield bounded("Memory for their first launch, on the client", here.megabytes, "MB", 150)
        yield bounded("The same on the host", on_host.megabytes, "MB", 150)

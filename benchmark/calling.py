"""Python functions, called from a cluster's login node."""

import sys

from lab import Lab, Slurm, wait_until

from .launching import write_project
from .measure import compared, medians, peer_script, timed

CALLS, HOLD_GPUS = 200, 4
MAP = f"""\
import sys

import offsite

from work import square

results = list(offsite.Executor(on=sys.argv[1], gpus=1, time="5m").map(square, range({CALLS})))
assert results == [x * x for x in range({CALLS})]
"""


def maps(repeats=3):
    """From the start of the script to its end. Each call has one GPU, and does no work."""
    with Lab() as lab:
        cluster = Slurm(lab)
        client = lab.client("bob", cluster.login)
        client.configure('[targets.cluster]\nkind = "slurm"')
        client.write("work.py", "def square(x):\n    return x * x\n")
        client.write("map.py", MAP)
        client.write(".offsiteignore", "submitit-logs\n")
        peer = peer_script(client, "map_with_submitit.py")

        def on_an_idle_cluster(command, in_hold=False):
            def sample():
                wait_until(lambda: not cluster.jobs(), "an empty queue")
                if in_hold:
                    client.sh(f"offsite hold -d --on cluster --name dev --gpus {HOLD_GPUS} --time 1h").check()
                    client.wait_for_state("dev", "running")
                seconds = timed(client, f"PYTHONPATH=$PWD {sys.executable} {command}").seconds
                if in_hold:
                    client.run("stop", "dev").check()
                return seconds

            return sample

        commands = ["map.py cluster", f"{peer} {CALLS}", "map.py dev"]
        for project in ("2 files", "a repository of 22 files"):
            ours, theirs, held = medians(
                repeats, *map(on_an_idle_cluster, commands, [False, False, True]), warm_up=False
            )
            yield compared(f"`map` over {CALLS} calls on Slurm, {project}", ours, "submitit's `map_array`", theirs, 1)
            yield compared(f"The same in a hold with {HOLD_GPUS} GPUs", held, "submitit's `map_array`", theirs, 0.2)
            if not (client.project / ".git").exists():
                client.sh("mv .offsiteignore .gitignore").check()
                write_project(client, 20)

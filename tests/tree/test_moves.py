import re

import pytest
from lab.needs import PYTHON
from tree.helpers import contents

COUNT = "echo $OFFSITE_ATTEMPT $(uname -n) $(cat data/input) | tee -a outputs/attempts; echo x >> table.csv"


def test_a_run_ends_with_the_same_weights_after_a_lab_host_slurm_and_this_machine(client, host, slurm):
    pytest.importorskip("torch")
    client.configure('[targets.cluster]\nkind = "slurm"\nhost = "hpc"')
    client.copy_example("digits")
    keys = ["--checkpoint", "outputs/last.pt", "--resume-args", "--resume", "-o", "requirements=false"]
    train = [PYTHON, "train.py", "--steps", "300", "--save-every", "50"]
    unbroken = client.start(*train, "--output", client.home / "unbroken")

    client.run("run", "--on", host.name, "--name", "r", "-d", *keys, *train, "--step-delay", "0.2").check()
    client.wait_for_log("r", "starting from step 0")
    client.run("stop", "r").check()
    client.run("resume", "r", "--on", "cluster", "-d").check()
    client.wait_for_log("r", "resumed from step")
    client.run("stop", "r").check()
    last = client.run("resume", "r", "--on", "local", "--", "--step-delay", "0").check().stdout

    assert re.search(r"final weights \w+", unbroken.wait().check().stdout).group() in last
    stopped = [re.search(r"stopped at step (\d+)", client.run("logs", "r", "--attempt", n).stdout)[1] for n in "12"]
    assert int(stopped[0]) < int(stopped[1]) and f"resumed from step {stopped[1]}\n" in last
    assert [(run["target"], run["attempt"]) for run in client.json("ps")] == [("local", 3)]


# Dies as a killed client does, just before a chosen request; all earlier ones have been answered.
DYING = """
    import os, sys
    from offsite.channel.connection import Channel
    from offsite.cli import main

    request = Channel._send

    def dying(self, asked, *rest):
        if asked.name == {op!r}:
            os.kill(os.getpid(), 9)
        request(self, asked, *rest)

    Channel._send = dying
    sys.argv = ["offsite", "resume", "r", "--on", {on!r}]
    main()
"""


def start(client, on):
    client.write("table.csv", "")
    client.write("data/input", "in")
    client.write("offsite.toml", f"[jobs.count]\ncommand = '{COUNT}'\ndata = ['data']\ngpus = 0")
    client.run("run", "count", "--on", on, "--name", "r").check()


def can_continue(machine):
    folder = machine.path("/home/alice/.offsite/projects/project/runs/r/attempts")
    slots = sorted(folder.glob("[0-9]*"), key=lambda slot: int(slot.name))
    return bool(slots) and not (slots[-1] / "moved.json").exists()


def history(client):
    results = contents(client.project / "offsite-results/r")
    lines = results.pop("outputs/attempts").decode().splitlines()
    assert results == {"table.csv": b"x\n" * len(lines)}
    return lines


def test_a_run_takes_its_results_from_a_lab_host_to_slurm_and_to_this_machine(client, host, slurm):
    start(client, host.name)
    client.run("resume", "r", "--on", "hpc").check()
    client.run("resume", "r", "--on", "local").check()
    first, second, third = history(client)
    assert (first, third) == ("1 gpu-1 in", f"3 {client.machine.name} in")
    assert second in ("2 node1 in", "2 node2 in")


def test_a_move_killed_at_any_step_leaves_one_place_that_can_continue(lab, client):
    hosts = {"a": lab.add_host("a", python="3.6"), "b": lab.add_host("b")}
    start(client, "a")
    here, there, expected = "a", "b", ["1 a in"]

    def killed_before(op):
        assert client.python(DYING.format(op=op, on=there)).status != 0, op
        return [name for name, host in hosts.items() if can_continue(host)]

    for op in ("move.lay_out", "tree.receive", "move.seal", "move.depart"):
        assert killed_before(op) == [here]
    client.run("resume", "r").check()
    expected.append("2 a in")
    # Marked at its source but not yet named at its destination, it can only be carried on there.
    for op, ready in (("move.arrive", False), ("move.confirm", True), ("launch.start", True)):
        assert killed_before(op) == [there] * ready
        client.run("resume", "r").check()
        expected.append(f"{len(expected) + 1} {there} in")
        assert [name for name, host in hosts.items() if can_continue(host)] == [there]
        here, there = there, here
    assert history(client) == expected
    assert client.run("logs", "r", "--attempt", "1").stdout == "1 a in\n"

    # There and back with no attempt between, and then with what was copied lost.
    assert killed_before("launch.start") == [there]
    assert client.json("pull", "r", "--to", "between")["files"] == 2
    here, there = there, here
    assert killed_before("move.arrive") == []
    hosts[there].sh("rm -r /home/alice/.offsite/projects/project/runs/.arriving-*").check()
    client.run("resume", "r").check()
    assert history(client) == [*expected, f"6 {there} in"]


def test_targets_that_share_a_disk(lab, client):
    for name in "ab":
        lab.add_host(name, shared_home=True)
    client.configure("""
        [targets.own-scratch]
        kind = "ssh"
        hosts = ["b"]
        scratch = "/tmp/scratch"
        [targets.own-root]
        kind = "ssh"
        hosts = ["a"]
        root = "~/other"
        scratch = "~/.offsite"
    """)
    start(client, "a")
    for target in ("b", "own-root", "own-scratch", "a"):
        client.run("resume", "r", "--on", target).check()
    assert history(client) == ["1 a in", "2 b in", "3 a in", "4 b in", "5 a in"]


def test_a_move_that_cannot_be_made_leaves_the_run_where_it_is(lab, client):
    source, full = lab.add_host("a"), lab.add_host("full", disk="8m")
    start(client, "a")
    [work] = source.path("/home/alice/.offsite/projects/project/work").iterdir()
    (work / "big").write_bytes(bytes(10 * 2**20))
    client.run("resume", "r", "--on", "full").refused(125, "not enough room")
    assert can_continue(source) and not can_continue(full)

    client.run("run", "--on", "a", "--name", "p", "--gpus", "0", "--in-place", "/tmp", "true").check()
    client.run("resume", "p", "--on", "full").refused(2, "cannot move")


def test_each_rank_finds_its_own_files_on_its_new_host(lab, client):
    for name in ("old-1", "old-2", "new-1", "new-2"):
        lab.add_host(name)
    client.write("job.sh", "echo $OFFSITE_NODE_RANK $(uname -n | cut -c1-3) >> outputs/shard")
    client.run("run", "--on", "old-*", "--name", "r", "--nodes", "2", "--gpus", "0", "sh", "job.sh").check()
    client.run("resume", "r", "--on", "new-*").check()
    shards = {"outputs/shard": b"0 old\n0 new\n", "nodes/1/outputs/shard": b"1 old\n1 new\n"}
    assert contents(client.project / "offsite-results/r") == shards

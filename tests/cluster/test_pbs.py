"""OpenPBS and Torque. The host is given bare, and has its commands only in a login shell."""

import pytest
from lab import SHORT_LIMIT, bash, gate, wait_until

FORMS = pytest.mark.parametrize("pbs", [{"form": "pro"}, {"form": "torque"}], indirect=True, ids=["pro", "torque"])


@FORMS
def test_two_nodes(client, pbs):
    command = 'echo "$(hostname) $OFFSITE_NODE_RANK $OFFSITE_GPUS $CUDA_VISIBLE_DEVICES $(cat word)"'
    client.write("word", "sent")
    result = client.run("run", "--on", "pbs", "--nodes", "2", "--gpus", "2", "bash", "-c", command).check()
    for rank, node in enumerate(pbs.nodes):
        mask = f"{node.gpus[0].uuid},{node.gpus[1].uuid}" if pbs.names_uuids else "0,1"
        assert f"{node.name} {rank} 2 {mask} sent" in result.stdout


@FORMS
def test_a_sweep_of_chains(client, pbs):
    command = "echo {{x}} $OFFSITE_ATTEMPT; [ {{x}}$OFFSITE_ATTEMPT != b1 ] || sleep 600"
    words = ["--name", "s", "--grid", "x=a,b", "--parallel", "1", "--attempts", "3", *SHORT_LIMIT]
    client.run("run", "--on", "pbs", *words, "bash", "-c", command).check()
    assert {run["name"]: run["attempt"] for run in client.json("ps", "--all")} == {"s/00": 1, "s/01": 2}
    assert sum(call.startswith("qsub") for call in pbs.calls) == 3
    wait_until(lambda: not pbs.jobs(), pbs.jobs)


def test_a_script_for_torque_has_a_line_of_the_node_file_for_each_core(client, pbs):
    client.write("job", "#!/bin/bash\n#PBS -l nodes=2:ppn=2\necho $(cat $PBS_NODEFILE)\n")
    assert client.run("run", "--on", "pbs", "job").check().stdout == "mom1 mom1 mom2 mom2\n"
    ranks = client.run("run", "--on", "pbs", "--nodes", "2", "-o", "scheduler_args=-lselect=2:mpiprocs=2", "hostname")
    assert "mom2" in ranks.check().stdout


def test_a_run_outlasts_the_unused_attempts_of_the_run_that_it_needs(lab, client, pbs):
    client.detach("--on", "pbs", "--name", "pre", "--attempts", "2", "--time", "1h", *bash(gate()))
    client.detach("--on", "pbs", "--name", "fine", "--needs", "pre", "true")
    lab.open_gate()
    wait_until(lambda: not pbs.jobs(), pbs.jobs)
    assert any(call.startswith("qdel") for call in pbs.calls)
    client.run("wait", "fine").check()


def test_a_preempted_job_saves_and_is_followed_whether_it_is_requeued_or_deleted(client, pbs):
    first = "trap 'sleep 1; touch outputs/saved; exit' TERM; echo ready; sleep 600 & wait"
    words = ["--on", "pbs", "--attempts", "2", "--time", "1h"]
    command = bash("[ $OFFSITE_ATTEMPT = 1 ] || exec ls outputs/saved", first)
    client.detach(*words, "--name", "one", *command)
    client.detach(*words, "--name", "many", "--grid", "x=0,1", *command)
    names = ("one", "many/00", "many/01")
    for name in names:
        client.wait_for_log(name, "ready")
    pbs.preempt()
    for name in names:
        run = client.wait_for_state(name, "succeeded", "stopped", "failed")
        assert (run["state"], run["attempt"]) == ("succeeded", 2)


@pytest.mark.parametrize("pbs", [{"history": True}], indirect=True)
def test_the_rerun_of_a_trial_whose_node_was_lost_is_not_taken_for_its_end(lab, client, pbs):
    words = ["--name", "s", "--grid", "x=0,1", "--gpus", "4", "--attempts", "2", "--time", "1h"]
    client.detach("--on", "pbs", *words, *bash("echo ready", gate()))
    for name in ("s/00", "s/01"):
        client.wait_for_log(name, "ready")
    pbs.lose(pbs.nodes[0])
    lab.open_gate()
    client.run("wait", "s").check()
    assert [client.show(name)["attempt"] for name in ("s/00", "s/01")] == [2, 1]


@pytest.mark.parametrize("pbs", [{"history": True}], indirect=True)
def test_the_trials_of_a_held_array_and_one_that_is_deleted(client, pbs):
    def delete_it(reply):
        """Between offsite's look at the queue and its own qdel."""
        pbs.tamper.clear()
        pbs.sh("qdel '0[1].pbs'").check()
        return reply

    client.detach("--on", "pbs", "--name", "s", "--grid", "x=0,1,2", "-o", "scheduler_args=-h", "true")
    assert {run["reason"] for run in client.json("ps", "--all")} == {"held"}
    pbs.sh("qdel '0[0].pbs'").check()
    assert client.show("s/00")["reason"] == "settling"
    pbs.tamper["qstat"] = delete_it
    assert "qdel" not in client.run("stop", "s/01").check().stderr
    pbs.sh("qdel '0[2].pbs'").check()
    for name in ("s/00", "s/02"):
        assert client.wait_for_state(name, "stopped", "failed", "lost")["state"] == "stopped"


def test_each_qdel_names_one_job_or_one_range(client, pbs):
    words = ["--name", "s", "--grid", "x=0,1,2,3", "--attempts", "2", "--time", "1h", "--gpus", "99"]
    client.detach("--on", "pbs", *words, "true")
    client.run("stop", "s/01").check()
    client.run("stop", "s").check()
    assert pbs.jobs() == {}
    deleted = [call.removeprefix("qdel ").removesuffix(".pbs") for call in pbs.calls if call.startswith("qdel")]
    assert deleted == ["1[1]", "0[1]", "1[0]", "1[2-3]", "0[0]", "0[2-3]"]


def test_waiting_and_a_server_that_errs(client, pbs):
    assert "Unknown queue" in client.run("run", "--on", "pbs", "--partition", "nope", "true").check(125).stderr
    pbs.tamper["qsub"] = lambda reply: (1, "", "qsub: cannot connect to server pbs (errno=15010)\n")
    for name in ("one", "two"):
        client.json("run", "-d", "--on", "pbs", "--name", name, "--gpus", "99", "true")
    pbs.calls.clear()
    assert [run["reason"] for run in client.json("ps")] == ["blocked", "blocked"]
    assert len(pbs.calls) == 1
    (host,) = client.json("gpus", "--on", "pbs")
    assert host["partitions"][0].items() >= {"name": "workq", "gpus_free": 8, "pending": 2}.items()
    pbs.tamper["qstat"] = lambda reply: (0, "", "")
    assert [(run["state"], run["reachable"]) for run in client.json("ps")] == [("queued", False)] * 2
    pbs.tamper.clear()
    client.run("stop", "--all").check()
    assert pbs.jobs() == {}


@pytest.mark.parametrize("pbs", [{"history": True}], indirect=True)
def test_a_lost_node_is_followed_and_a_qdel_is_not(client, pbs):
    command = "echo started $OFFSITE_ATTEMPT; sleep 600"
    client.json("run", "-d", "--on", "pbs", "--name", "long", "--attempts", "3", "--time", "1h", "bash", "-c", command)
    client.wait_for_log("long", "started 1")
    pbs.lose(pbs.nodes[0])
    client.wait_for_log("long", "started 2")
    pbs.sh(f"qdel {client.show('long')['job_id']}").check()
    assert client.wait_for_state("long", "stopped")["attempt"] == 2
    wait_until(lambda: not pbs.jobs(), pbs.jobs)


@pytest.mark.parametrize("pbs", [{"form": "torque", "history": True}], indirect=True)
def test_a_qdel_that_kills_before_the_end_is_written_is_no_lost_node(client, pbs):
    pbs.tamper["qstat"] = lambda reply: (reply[0], reply[1].replace("exit_status", "untold"), reply[2])
    command = "trap 'echo deaf' TERM; echo started; while :; do sleep 0.1; done"
    client.json("run", "-d", "--on", "pbs", "--name", "deaf", "--attempts", "2", "bash", "-c", command)
    client.wait_for_log("deaf", "started")
    pbs.server.jobs[1].options["-h"] = ""  # Held, or it would clear up after the first.
    pbs.sh("qdel 0.pbs").check()
    wait_until(lambda: not pbs.nodes[0].strays(), pbs.nodes[0].strays)
    del pbs.server.jobs[1].options["-h"]
    assert client.wait_for_state("deaf", "stopped")["attempt"] == 1
    wait_until(lambda: not pbs.jobs(), pbs.jobs)

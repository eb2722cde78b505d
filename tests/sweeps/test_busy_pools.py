"""A sweep on several plain hosts keeps them all busy, and lets other users in."""

import os

import pytest
from formats.releases import as_released
from lab import BOARD, bash, gate, held, need, need_commands, need_root, wait_until
from lab.altered import alter_agent

# A trial notes where it starts, and ends once its own gate or that of all is open.
TRIAL = f"""
    echo $1 $(hostname) >> {BOARD}/starts
    echo "on $(hostname)" | tee outputs/where
    [ ! -e data/rows ] || cat data/rows > outputs/rows
    until [ -e {BOARD}/go -o -e {BOARD}/go-$1 ]; do sleep 0.05; done
    [ ! -e {BOARD}/fail-$1 ]
"""


def servers(lab, client, shared_home, count=2, gpus=1, keys=""):
    client.write("trial.sh", TRIAL)
    client.configure(f'[targets.lab]\nhosts = ["gpu-*"]\ntimeout = "6s"\n{keys}')
    return [lab.add_host(f"gpu-{n}", gpus=gpus, shared_home=shared_home) for n in range(1, count + 1)]


def sweep(count, *options):
    grid = ["--grid", "n=" + ",".join(map(str, range(count)))]
    return ["--on", "lab", "--name", "s", *grid, *options, "sh", "trial.sh", "{{n}}"]


def starts(lab):
    """The host of each trial. None may have started twice."""
    file = lab.board / "starts"
    rows = [line.split() for line in file.read_text().splitlines()] if file.exists() else []
    assert len(dict(rows)) == len(rows), rows
    return dict(rows)


def await_starts(lab, count):
    wait_until(lambda: len(starts(lab)) >= count, lambda: f"{count} starts: {starts(lab)}")
    return starts(lab)


def listed(client, *options):
    return [(run["state"], run["host"]) for run in sorted(client.json("ps", *options), key=lambda run: run["name"])]


def await_listing(client, expected):
    wait_until(lambda: listed(client) == expected, lambda: listed(client))


def await_quiet(hosts):
    wait_until(lambda: not any(host.strays() for host in hosts), lambda: [host.strays() for host in hosts])


@pytest.mark.parametrize("keys", ["", 'scratch = "/tmp/scratch"'], ids=["one disk", "own scratch"])
def test_a_host_that_comes_free_takes_trials_with_the_laptop_off(lab, client, keys):
    hosts = servers(lab, client, shared_home=True, keys=keys)
    for host in hosts:
        host.refuse_locks()
    hosts[1].gpus.occupy(0)
    client.write("data/rows", "rows\n")
    launched = client.run("run", "-d", *sweep(4, "--data", "data")).check()
    assert "s on gpu-1, gpu-2 (4 trials)" in launched.stderr
    client.machine.power_off()

    hosts[1].gpus.release(0)
    await_starts(lab, 2)
    lab.open_gate("go-1")
    assert await_starts(lab, 3) == {"0": "gpu-1", "1": "gpu-2", "2": "gpu-2"}

    other = lab.client()
    other.configure(f'[targets.lab]\nhosts = ["gpu-*"]\n{keys}')
    await_listing(other, [("running", "gpu-1"), ("succeeded", "gpu-2"), ("running", "gpu-2"), ("queued", "gpu-1")])
    assert other.run("exec", "s/02", "--", "hostname").check().stdout == "gpu-2\n"
    assert other.run("logs", "s/02").check().stdout == "on gpu-2\n"
    other.run("clean").check()
    follower = other.spawn("logs", "-f", "s/03")
    assert other.json("stop", "s/02")["host"] == "gpu-2"
    follower.wait_for("on gpu-2")
    lab.open_gate()
    assert "another machine" not in follower.wait().check().stderr
    other.run("wait", "s").check(125)
    await_quiet(hosts)
    assert other.run("resume", "s/02").check().stdout == "on gpu-2\n"
    other.run("pull", "s").check()
    assert [other.result(f"s/0{n}", "outputs/where") for n in range(4)] == [f"on gpu-{n}\n" for n in (1, 2, 2, 2)]
    assert other.result("s/03", "outputs/rows") == "rows\n"
    other.run("rm", "s").check()
    assert not [path for host in hosts for top in ("~", "/tmp") for path in host.path(top).rglob("where")]
    hosts[0].stop_sshd()
    other.drop_connections()
    assert other.json("ps", "--all") == []


def test_parallel_holds_across_a_shared_disk_also_when_the_sweep_is_resumed(lab, client):
    hosts = servers(lab, client, shared_home=True, gpus=2)
    job = f"""
        mkdir {BOARD}/live-$1; ls -d {BOARD}/live-* | wc -l >> {BOARD}/counts
        echo $1.$OFFSITE_ATTEMPT $(hostname) >> {BOARD}/starts
        {gate("go-$OFFSITE_ATTEMPT")}; rmdir {BOARD}/live-$1
        [ -e outputs/tried ] || {{ touch outputs/tried; exit 3; }}
    """
    client.write("trial.sh", job)
    for attempt, command, status in ((1, ["run", *sweep(8, "--parallel", "3")], 3), (2, ["resume", "s"], 0)):
        follower = client.spawn(*command)
        before = 8 * (attempt - 1)
        assert set(list(await_starts(lab, before + 3).values())[before:]) == {"gpu-1", "gpu-2"}
        assert [state for state, _ in listed(client)].count("queued") == 5
        lab.open_gate(f"go-{attempt}")
        follower.wait().check(status)
    assert max(map(int, (lab.board / "counts").read_text().split())) == 3
    assert [host for _, host in listed(client)] == [starts(lab)[f"{n}.2"] for n in range(8)]
    await_quiet(hosts)


def test_hosts_that_cache_their_disk_take_turns_and_one_has_an_old_python(lab, client):
    need_commands("bindfs", "bindfs")
    need(os.path.exists("/dev/fuse"), "FUSE")
    hosts = servers(lab, client, shared_home=True, count=1, keys='root = "/mnt/cached/offsite"')
    hosts.append(lab.add_host("gpu-2", gpus=1, shared_home=True, python="3.6"))
    hosts[0].sh("install -d -o alice -g alice /mnt/cached").check()
    options = "allow_other,attr_timeout=3600,entry_timeout=3600,negative_timeout=3600"
    for host in hosts:
        host.serve("bindfs", "-f", "-o", options, "/mnt/cached", "/mnt/cached")
    wait_until(lambda: all("/mnt/cached" in host.sh("cat /proc/mounts").stdout for host in hosts), "the mounts")
    follower = client.spawn("run", *sweep(8, "--parallel", "2"))
    await_starts(lab, 2)

    lab.open_gate()

    follower.wait().check()
    where = [starts(lab)[str(n)] for n in range(8)]
    assert listed(client) == [("succeeded", host) for host in where]
    assert [client.result(f"s/0{n}", "outputs/where") for n in range(8)] == [f"on {host}\n" for host in where]
    await_quiet(hosts)


def test_waiting_trials_outlive_any_one_host_and_are_lost_with_the_last(lab, client):
    first, second = servers(lab, client, shared_home=True)
    client.detach(*sweep(5))
    await_starts(lab, 2)
    follower = client.spawn("wait", "s")
    await_listing(client, [("running", "gpu-1"), ("running", "gpu-2"), *[("queued", "gpu-1")] * 3])

    first.power_off()
    follower.wait_for("Trying again")
    lab.open_gate("go-1")
    assert await_starts(lab, 3)["2"] == "gpu-2"
    follower.wait_for("s/01 succeeded")
    seen = [(run["state"], run["reachable"]) for run in client.json("ps")]
    assert seen == [("running", False), ("succeeded", True), ("running", True), ("queued", True), ("queued", True)]
    first.power_on()
    await_listing(client, [("lost", "gpu-1"), ("succeeded", "gpu-2"), ("running", "gpu-2"), *[("queued", "gpu-1")] * 2])
    assert client.show("s/04")["message"] == "Waiting for its turn on gpu-2."

    second.reboot()
    follower.wait().check(125)
    assert [run["reason"] for run in client.json("ps")] == ["rebooted", "exited", *["rebooted"] * 3]


def test_pooled_shares_are_listed_under_their_trials_and_attempts_keep_their_secrets(lab, client):
    hosts = servers(lab, client, shared_home=True)
    client.write("trial.sh", f'[ $OFFSITE_ATTEMPT = 1 ] || exec test "$KEY" = k3y\n{TRIAL}\nexit 75')
    options = ["--gpus", "0.5", "--attempts", "2", "-o", "retry_on=75", "--secret", "KEY"]
    client.detach(*sweep(6, *options), env={"KEY": "k3y"})

    assert sorted(await_starts(lab, 4).values()) == ["gpu-1", "gpu-1", "gpu-2", "gpu-2"]
    shown = client.run("gpus").check().stdout
    assert all(f"s/0{n}" in shown for n in starts(lab)), shown
    lab.open_gate()
    assert [(run["state"], run["attempt"]) for run in client.json("wait", "s")] == [("succeeded", 2)] * 6
    await_quiet(hosts)


BREAKS = {
    "missing_module": ("[ $(hostname) = gpu-1 ] || exec python3 -c 'import no_torch'\n", []),
    "activation_failed": ("", ["-o", "activate=[ $(hostname) = gpu-1 ] || exit 1"]),
}


@pytest.mark.parametrize("cause", BREAKS)
def test_a_host_that_cannot_run_the_command_leaves_the_trials_to_the_others(lab, client, cause):
    hosts = servers(lab, client, shared_home=True)
    client.write("trial.sh", BREAKS[cause][0] + TRIAL)
    client.detach(*sweep(8, *BREAKS[cause][1]))
    said = f"Waiting for its turn on gpu-1. gpu-2 takes no trials, because its last ones could not run there ({cause})."
    wait_until(lambda: client.show("s/07")["message"] == said, lambda: listed(client))

    lab.open_gate()

    client.run("wait", "s")
    assert sorted(listed(client)) == [("failed", "gpu-2")] * 2 + [("succeeded", "gpu-1")] * 6
    client.run("resume", "s", "--on", "gpu-1").check()
    await_quiet(hosts)


def test_every_trial_is_tried_when_the_first_ones_fail_on_every_host(lab, client):
    hosts = servers(lab, client, shared_home=True)
    client.write("trial.sh", "[ $1 -ge 6 ] || exec python3 -c 'import no_lion'")
    client.run("run", *sweep(8)).check(1)
    assert [state for state, _ in listed(client)] == ["failed"] * 6 + ["succeeded"] * 2
    await_quiet(hosts)


def test_no_trial_moves_to_a_host_that_cannot_run_the_command(lab, client):
    servers(lab, client, shared_home=False)
    client.write("trial.sh", BREAKS["missing_module"][0] + TRIAL)
    follower = client.spawn("run", *sweep(6))
    follower.wait_for("No trial moves to gpu-2, because its last one could not run there (missing_module).")
    lab.open_gate()
    follower.wait().check(1)
    assert listed(client) == [("succeeded", "gpu-1")] * 3 + [("failed", "gpu-2")] * 3


def test_a_sweep_is_stopped_as_far_as_its_hosts_answer(lab, client):
    first, second = servers(lab, client, shared_home=True)
    client.detach(*sweep(4))
    await_starts(lab, 2)
    second.halt()
    second.power_on()
    second.stop_sshd()

    client.run("stop", "s").refused(125, "gpu-2")

    assert [state for state, _ in listed(client) if state == "stopped"] == ["stopped"] * 3
    client.run("stop", "s", "--force", "--on", "gpu-1").check()
    assert listed(client)[1] == ("lost", "gpu-2")
    await_quiet([first])


def test_clean_keeps_the_data_that_a_host_has_for_trials_that_it_may_yet_take(lab, client):
    hosts = servers(lab, client, shared_home=True, keys='scratch = "/tmp/$HOSTNAME"')
    hosts[1].gpus.occupy(0)
    client.write("data/rows", "first\n")
    client.detach(*sweep(2, "--data", "data"))
    hosts[1].sh("touch -d '3 days ago' /tmp/gpu-2/projects/*/data/*/*/*").check()
    client.write("data/rows", "second\n")
    client.run("run", "--on", "gpu-2", "--gpus", "0", "--data", "data", "true").check()

    client.run("clean", "--on", "gpu-2").check()

    assert "first" in hosts[1].sh("find /tmp/gpu-2/projects/*/data -name rows -exec cat {} +").check().stdout
    client.run("stop", "s").check()
    await_quiet(hosts)


def test_the_released_client_reads_and_stops_pooled_trials(lab, client):
    hosts = servers(lab, client, shared_home=True, keys='kind = "ssh"')
    released = as_released(client, "0.1.0")
    client.detach(*sweep(4))
    await_starts(lab, 2)
    hosts[0].reboot()

    await_listing(released, [("lost", "gpu-1"), ("running", "gpu-2"), *[("queued", "gpu-1")] * 2])
    released.run("rm", "s/02").refused(2, "still queued")
    released.run("clean").check()
    assert released.json("stop", "s/03")["state"] == "stopped"
    lab.open_gate()
    client.run("wait", "s/02").check()
    assert listed(released)[1:] == [("succeeded", "gpu-2"), ("succeeded", "gpu-2"), ("stopped", "gpu-1")]
    await_quiet(hosts)


def test_pooled_trials_wait_for_their_input_and_lock_their_own_outputs(lab, client):
    hosts = servers(lab, client, shared_home=True)
    client.detach("--on", "gpu-1", "--gpus", "0", "--name", "a", *bash(gate("made"), "echo made > outputs/rows"))
    client.write(
        "trial.sh", f"echo $1 $(hostname) >> {BOARD}/starts; {gate()}; ls -A $OFFSITE_OUTPUT_DIR | grep lock; cat rows"
    )
    client.detach(*sweep(2, "--input", "rows=a:rows", "-o", "output=/tmp/out/{{name}}"))

    lab.open_gate("made")

    assert set(await_starts(lab, 2).values()) == {"gpu-1", "gpu-2"}
    lab.open_gate()
    client.run("wait", "s").check()
    assert [client.run("logs", f"s/0{n}").stdout for n in (0, 1)] == [".offsite-lock\nmade\n"] * 2
    await_quiet(hosts)


def test_a_follower_moves_waiting_trials_with_the_launchs_own_code_data_and_secrets(lab, client):
    hosts = servers(lab, client, shared_home=False)
    hosts[1].gpus.occupy(0)
    client.write("data/rows", "then\n")
    client.write(".env", "WHEN=then")
    client.write("trial.sh", f"[ $WHEN = then ] || exit 8\n{TRIAL}")
    follower = client.spawn("run", *sweep(5, "--data", "data", "--env-file", ".env")).wait_for("5 trials")
    client.write(".env", "WHEN=later")
    onlooker = client.spawn("wait", "s")
    client.write("trial.sh", "exit 9")
    client.write("data/rows", "changed\n")

    hosts[1].gpus.release(0)

    follower.wait_for("2 trials have moved from gpu-1 to gpu-2")
    for n in range(1, 5):
        lab.open_gate(f"go-{n}")
    assert await_starts(lab, 5) == {"0": "gpu-1", **dict.fromkeys("1234", "gpu-2")}
    lab.open_gate()
    follower.wait().check()
    onlooker.wait().check()
    assert {client.result(f"s/0{n}", "outputs/rows") for n in range(5)} == {"then\n"}
    assert listed(client, "--on", "gpu-1") == [("succeeded", "gpu-1")]
    await_quiet(hosts)


def test_moves_keep_within_parallel(lab, client):
    hosts = servers(lab, client, shared_home=False, count=3)
    hosts[1].gpus.occupy(0)
    hosts[2].gpus.occupy(0)
    follower = client.spawn("run", *sweep(5, "--parallel", "2")).wait_for("5 trials")

    hosts[1].gpus.release(0)
    follower.wait_for("to gpu-2")
    await_starts(lab, 2)
    hosts[2].gpus.release(0)
    asked = len(hosts[2].gpus.calls())
    wait_until(lambda: len(hosts[2].gpus.calls()) >= asked + 2, "the third host to be found free")

    assert sorted(starts(lab).values()) == ["gpu-1", "gpu-2"]
    lab.open_gate()
    follower.wait().check()
    assert len(starts(lab)) == 5


def test_a_group_of_seeds_stays_on_one_disk(lab, client):
    hosts = servers(lab, client, shared_home=False, count=3)
    hosts[2].gpus.occupy(0)
    grid = ["--grid", "seed=1,2", "--grid", "lr=a,b,c", "--early-stop", "--mean-over", "seed", "-o", "metric=loss"]
    follower = client.spawn("run", "--on", "lab", "--name", "s", *grid, "sh", "trial.sh", "{{lr}}{{seed}}")
    await_starts(lab, 2)

    hosts[2].gpus.release(0)

    follower.wait_for("2 trials have moved from gpu-1 to gpu-3")
    lab.open_gate()
    follower.wait().check()
    assert starts(lab) == {lr + seed: f"gpu-{n}" for lr, n in zip("abc", (1, 3, 2), strict=True) for seed in "12"}


# The client halts before or after it has asked the destination to start the trials.
HALT = f"""
import os, time
_start_moved = LaunchSubmission.start_moved
def _halting(*arguments):
    if os.environ["HALT"] == "after":
        _start_moved(*arguments)
    open("{BOARD}/halted", "w").close()
    while not os.path.exists("{BOARD}/carry-on"):
        time.sleep(0.05)
    if os.environ["HALT"] == "before":
        _start_moved(*arguments)
LaunchSubmission.start_moved = _halting
"""


def halted_move(lab, client, when):
    hosts = servers(lab, client, shared_home=False, keys='kind = "ssh"')
    hosts[1].gpus.occupy(0)
    alter_agent(client, "operations/launching/submission", HALT)
    follower = client.spawn("run", *sweep(2), env={"HALT": when}).wait_for("2 trials")
    hosts[1].gpus.release(0)
    wait_until((lab.board / "halted").exists, lambda: follower.output)
    return hosts, follower


@pytest.mark.parametrize(("when", "host"), [("before", "gpu-1"), ("after", "gpu-2")])
def test_a_client_that_is_killed_in_a_move_loses_no_trial(lab, client, when, host):
    hosts, follower = halted_move(lab, client, when)
    follower.kill()
    assert listed(as_released(client, "0.1.0"), "--on", "gpu-1")[1] == ("queued", "gpu-1")
    lab.open_gate()

    client.run("wait", "s").check()

    assert starts(lab) == {"0": "gpu-1", "1": host}
    wait_until(lambda: listed(client) and not any(each.strays() for each in hosts), "the first host to let go")


def test_a_link_that_is_cut_in_a_move_loses_no_trial(lab, client):
    hosts, follower = halted_move(lab, client, "before")
    hosts[1].partition()
    lab.open_gate("carry-on")
    follower.wait_for("For now no trial moves to gpu-2")
    lab.open_gate()
    follower.wait_for("s/00 succeeded")

    hosts[1].heal()

    follower.wait().check()
    assert len(starts(lab)) == 2
    await_quiet(hosts)


def test_a_trial_that_is_stopped_in_a_move_stays_stopped(lab, client):
    hosts, follower = halted_move(lab, client, "before")
    client.run("stop", "s").check()

    lab.open_gate("carry-on")

    follower.wait().check(125)
    assert [state for state, _ in listed(client)] == ["stopped"] * 2
    await_quiet(hosts)


@pytest.mark.parametrize("gpus", ["1", "2"])
def test_another_user_gets_in_when_the_running_trials_end(lab, client, gpus):
    need_root("two users on one host")
    hosts = servers(lab, client, shared_home=True, gpus=2)
    hosts[1].gpus.occupy(0, 1)
    client.detach(*sweep(20))
    await_starts(lab, 2)
    bob = lab.client("bob")
    bob.detach("--on", "gpu-1", "--name", "b", "--gpus", gpus, *held("bob"))
    wait_until(lambda: "Waiting for GPUs" in bob.show("b")["message"], "a place in the queue")

    for n in range(int(gpus)):
        lab.open_gate(f"go-{n}")

    bob.wait_for_state("b", "running")
    assert len(starts(lab)) == 2
    lab.open_gate("bob")
    await_starts(lab, 2 + int(gpus))
    client.run("stop", "s").check()
    await_quiet(hosts)

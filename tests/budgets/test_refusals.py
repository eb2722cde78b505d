"""What a budget lets through."""

from api.programs import run_program
from budgets.figures import about, backdate, set_budget, taken
from lab import bash, held, wait_until

ON = ("--on", "gpu-1")


def test_a_launch_that_could_pass_the_budget_is_refused_with_the_figures(client, host):
    set_budget(client, "gpu_hours = 4")
    client.run("run", *ON, "true").refused(2, "needs a time limit", "--time")
    client.detach(*ON, "--name", "a", "--gpus", "2", "--time", "1h", *held())
    too_much = ("run", *ON, "--name", "b", "--time", "1h", "--attempts", "3")
    client.run(*too_much, "true").refused(75, "4 GPU-hours in 7d", "reserved (a)", "2 left", "could take 3.")
    client.run(*too_much, "--dry-run", "true").refused(75, "2 left")
    client.run(*too_much, "-o", "budget.gpu_hours=9", "true").refused(2, "whole project")
    client.run("run", *ON, "--gpus", "all", "--time", "2h", "true").refused(75, "could take 8.", "whole budget")
    client.run("run", *ON, "--grid", "n=1,2,3", "--time", "1h", "true").refused(75, "could take 3.")
    client.run("run", *ON, "--time", "1h", "-o", "scheduler_args=--gres=gpu:8", "true").refused(2, "cannot count")
    assert "would leave 0." in client.run("run", *ON, "--time", "2h", "--dry-run", "true").check().stderr
    client.detach(*ON, "--name", "b", "--time", "2h", *held())  # exactly what is left
    assert "asks for no GPUs" in client.run("run", "--time", "1h", "true").check().stderr
    client.run("stop", "a", "b").check()
    for command in (["resume", "a"], ["rerun", "a"], ["shell", *ON, "--gpus", "2"]):
        client.run(*command, "--time", "3h", input="").refused(75, "could take 6.")
    assert len(client.json("ps")) == 3


def test_each_file_holds_over_its_own_period(client, host):
    client.run("run", *ON, "--name", "old", "true").check()
    backdate(host, "old", 60, 52)
    client.configure('[budget]\ngpu_hours = 10\nper = "7d"')
    set_budget(client, "gpu_hours = 5", 'per = "1d"')
    refusal = client.run("run", *ON, "--time", "3h", "true").refused(75, "10 GPU-hours in 7d", "8 spent", "config.toml")
    assert "offsite.toml" not in refusal.stderr
    set_budget(client, "gpu_hours = 1", 'per = "1d"')
    client.run("run", *ON, "--time", "90m", "true").refused(75, "1 GPU-hour in 1d", "offsite.toml")
    assert [each["left"] for each in client.json("usage")["budget"]] == [about(2), about(1)]


def test_nothing_is_stopped_or_set_aside_for_a_refused_launch_and_a_replaced_run_frees_its_room(client, host):
    set_budget(client, "gpu_hours = 4", "live_runs = 1")
    client.detach(*ON, "--name", "r", "--time", "3h", *held())
    client.run("run", *ON, "--time", "1s", "true").refused(75, "1 live run", "(r)")
    # Without --on, it continues on its host, where it gets a GPU.
    client.run("run", "--name", "r", "--replace", "--time", "5h", "true").refused(75, "could take 5.")
    client.run("run", *ON, "--name", "r", "--replace", "--fresh", "--time", "5h", "true").refused(75)
    client.run("run", *ON, "--name", "r", "--replace", "--time", "3h", "--dry-run", "true").check()
    assert [(run["name"], run["ended"]) for run in client.json("ps")] == [("r", False)]
    client.run("run", "--name", "r", "--replace", "--time", "3h", "true").check()
    client.run("run", *ON, "--name", "r", "--fresh", "--time", "5h", "true").refused(75)
    assert [(run["name"], run["attempt"]) for run in client.json("ps")] == [("r", 2)]


def test_a_sweep_that_grows_asks_only_for_its_new_trials(client, host):
    set_budget(client, "gpu_hours = 2.5")
    sweep = ("run", *ON, "--name", "s", "--time", "1h", "--grid")
    client.run(*sweep, "n=1,2", "true").check()
    client.run(*sweep, "n=1,2,3,4,5", "true").refused(75, "could take 3.")
    client.run(*sweep, "n=1,2,3,4", "true").check()


def test_a_bayes_search_waits_for_room_and_ends_if_there_is_none(client, host):
    client.write("s.yaml", "method: bayes\nrun_cap: 3\nmetric: {name: loss}\nparameters: {x: {min: 0.0, max: 1.0}}")
    search = ("run", *ON, "--sweep", "s.yaml", "--time", "1h", "--parallel")
    trial = bash("case $OFFSITE_RUN in */01) sleep 3;; esac", "echo loss={{x}}")
    set_budget(client, "gpu_hours = 2")
    client.run(*search, "2", *trial).check()
    first, second, third = client.json("ps")
    assert third["created_at"] > max(first["ended_at"], second["ended_at"])
    set_budget(client, f"gpu_hours = {1 + taken(client) + 0.000002}")  # room for one trial that takes no time
    client.run(*search, "1", *trial).refused(75, "only 1 of its 3 trials", "could take 1.")


def test_processes_and_threads_that_launch_together_do_not_pass_it_together(client, host):
    set_budget(client, "gpu_hours = 3")
    threads = f"""
import offsite
from concurrent.futures import ThreadPoolExecutor

def launch(_):
    try:
        return offsite.run({held()!r}, on="gpu-1", time="1h") and "started"
    except offsite.BusyError as error:
        return error.code

print(*ThreadPoolExecutor(3).map(launch, range(3)))
"""
    launches = [client.spawn("run", "-d", *ON, "--time", "1h", *held()) for _ in range(3)]
    outcomes = client.python(threads).check().stdout.split()
    outcomes += [{0: "started", 75: "over_budget"}[each.wait().status] for each in launches]
    assert sorted(outcomes) == ["over_budget"] * 3 + ["started"] * 3
    assert len(client.json("ps")) == 3
    client.run("stop", "--all").check()


def test_a_launch_under_way_keeps_its_room_until_it_is_killed(client, host):
    set_budget(client, "gpu_hours = 1")
    client.write("data/large", "".join(f"{number * 2654435761 % 2**32:x}" for number in range(200_000)))
    slow = client.spawn("run", *ON, "--name", "slow", "--time", "1h", "--data", "data", "-o", "bwlimit=1KB", "true")
    wait_until(lambda: taken(client) == 1, "the reservation")
    client.run("run", *ON, "--time", "1h", "true").refused(75, "reserved (slow)")
    slow.kill()
    slow.wait()
    client.run("run", *ON, "--time", "1h", "true").check()


def test_a_silent_host_counts_as_it_was_last_seen(client, pool):
    client.configure('[targets.one]\nhost = "gpu-1"\ntimeout = "3s"')
    client.run("run", "--on", "one", "--name", "done", "true").check()
    backdate(pool[0], "done", 2, 0)
    set_budget(client, "gpu_hours = 6")
    client.run("run", "--on", "one", "--name", "quick", "--time", "3h", "true").check()
    client.detach("--on", "one", "--name", "live", "--time", "3h", *held())
    pool[0].power_off()

    launch = ("run", "--on", "gpu-2", "--time", "2h", "true")
    client.run(*launch).refused(75, "gpu-1 does not answer", "last known figures", "reserved (live)")
    assert client.json("usage")["reachable"] is False
    client.run("rm", "--force", "live").check()
    assert "gpu-1 does not answer" in client.run(*launch).check().stderr
    assert taken(client) == about(2)
    pool[0].power_on()


def test_an_old_run_object_keeps_to_todays_budget(client, host):
    run_program(
        client,
        """
        run, file = offsite.run("true", on="gpu-1", time="2h").wait(), pathlib.Path("offsite.toml")
        file.write_text("budget.gpu_hours = 1")
        assert refusal(run.rerun) == "over_budget"
        file.write_text("budget.gpu_hours = 3\\ntargets.new.host = 'gpu-1'")
        assert run.resume(on="new").wait().info()["attempt"] == 2
        """,
    )

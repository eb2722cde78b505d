import csv
import io
import json

from lab import BOARD, wait_until

# A trial notes its start, waits for `go` and fails while its own `fail-N` exists.
TRIAL = f"""
    echo $1 >> {BOARD}/starts
    until [ -e {BOARD}/go ]; do sleep 0.05; done
    [ ! -e {BOARD}/fail-$1 ] || exit 3
    echo "train_loss=0 loss=100"; echo "loss: $1"; echo $1 > result.txt
"""


def starts(lab):
    file = lab.board / "starts"
    return sorted(file.read_text().split()) if file.exists() else []


def test_trials_fill_a_pool_without_the_laptop_and_only_the_failed_run_again(lab, client, pool):
    client.write("trial.sh", TRIAL)
    (lab.board / "fail-3").touch()
    grid = ["--grid", "n=8,7,6,5,4,3,2,1e-4", "-o", "metric=loss"]
    follower = client.spawn("run", "--on", "gpu-*", "--name", "s", *grid, "sh", "trial.sh", "{{n}}")
    follower.wait_for("8 trials")
    wait_until(lambda: len(starts(lab)) == 6, "a trial on each of the six GPUs")
    running = [each for each in client.json("ps", "s") if each["state"] != "queued"]
    assert len({(each["host"], *each["gpu_ids"]) for each in running}) == len(running) == 6
    follower.kill()
    client.drop_connections()
    (lab.board / "go").touch()
    wait_until(lambda: len(starts(lab)) == 8, "the queued trials to start by themselves")
    client.run("wait", "s").check(3)

    (lab.board / "fail-3").unlink()
    client.run("resume", "s").check()
    assert starts(lab) == ["1e-4", "2", "3", "3", "4", "5", "6", "7", "8"]
    ranked = client.json("show", "s")
    assert [(each["rank"], each["name"], each["value"]) for each in ranked[:3]] == [
        (1, "s/07", 1e-4),
        (2, "s/06", 2),
        (3, "s/05", 3),
    ]
    client.run("pull", "s").check()
    assert (client.project / "offsite-results/s/07/result.txt").read_text() == "1e-4\n"


def test_a_sweep_file_reaches_each_trial_as_json_and_is_ranked(site):
    configs = [{"_name": "=1+1", "acc": -0.5}, {"_name": "bad", "acc": 0.99, "fail": True}, {"acc": 0.75}]
    site.client.write("sweep.json", json.dumps({"base": {"optim": {"lr": 1}}, "configs": configs}))
    site.client.write(
        "train.py",
        """
        import json, sys
        config = json.load(open(sys.argv[1]))
        assert config["optim"] == {"lr": 1} and sys.argv[2] == "optim.lr=1"
        print({"acc": config["acc"]})
        sys.exit(4 if config.get("fail") is True else 0)
        """,
    )
    options = ["--name", "s", "--sweep", "sweep.json", "-o", "metric=max:acc"]
    ended = site.run(*options, "python3", "train.py", "{{config}}", "{{overrides}}").check(4)
    assert [line.split()[:2] for line in ended.stdout.splitlines()[-3:]] == [
        ["1", "s/02"],
        ["2", "s/00"],
        ["-", "s/01"],
    ]
    rows = list(csv.reader(io.StringIO(site.client.run("show", "s", "--csv").check().stdout)))
    assert [row[:5] + row[6:] for row in rows] == [
        ["rank", "trial", "label", "state", "acc", "optim.lr", "acc", "fail"],
        ["1", "s/02", "", "succeeded", "0.75", "1", "0.75", ""],
        ["2", "s/00", "'=1+1", "succeeded", "-0.5", "1", "-0.5", ""],
        ["", "s/01", "bad", "failed", "0.99", "1", "0.99", "true"],
    ]


def test_more_values_run_only_the_new_and_the_unfinished_trials(lab, client):
    client.write("trial.sh", TRIAL)
    (lab.board / "go").touch()
    (lab.board / "fail-3").touch()

    def sweep(values, *options):
        grid = ["--grid", f"n={values}", "-o", "metric=loss"]
        return client.run("run", "--name", "s", *grid, *options, "sh", "trial.sh", "{{n}}")

    sweep("2,3").check(3)
    assert "`offsite resume s --sync` runs only the 1" in sweep("2,3", "--dry-run").check().stderr
    (lab.board / "fail-3").unlink()
    assert "1 new trial" in sweep("1,2,3").check().stderr
    ranking = sweep("1,2,3,4").check().stdout.splitlines()[-4:]
    assert [row.split()[1] for row in ranking] == ["s/02", "s/00", "s/01", "s/03"]
    assert starts(lab) == ["1", "2", "3", "3", "4"]
    sweep("1,2,5,6,7").refused(2, "had other trials", "(n=3) is not in this launch")
    sweep("1,2").refused(2, "had other trials")
    assert "n=3e0 for 3" in sweep("4,3e0,2,1,5").check().stderr
    assert starts(lab) == ["1", "2", "3", "3", "4", "5"]
    same = sweep("5,4,3,2,1", "--dry-run").check()
    assert "already succeeded" in same.stderr and "s/00  sh trial.sh 2\n" in same.stdout
    sweep("2", "--fresh").check()
    assert starts(lab).count("2") == 2


def test_a_dry_run_shows_the_first_commands_and_the_warnings(client):
    for number in range(150):
        client.write(f"many/{number}.txt", "")
    client.write("offsite.toml", 'jobs.train = { command = ["echo", "{{name}}"], env.SEED = "{{seed}}" }')
    grid = ["--name", "s", "--grid", "lr=1e-4,a b", "--grid", "seed=1,2,range(3)", "--dry-run"]
    plan = client.run("run", "train", *grid, "--", "{{flags}}").check()
    assert "s/00  SEED=1 echo s/00 --lr=1e-4 --seed=1\n" in plan.stdout and "'--lr=a b'" in plan.stdout
    assert "and 1 more" in plan.stdout and "and 51 more (--json lists all)" in plan.stdout
    assert "seed=range(3) is one value" in plan.stderr and "never reach" not in plan.stderr
    assert "values of `lr` never reach the command" in client.run("run", "train", *grid).check().stderr
    assert "values of `n` never reach" in client.run("run", "--grid", "n=1,2", "true").check().stderr


def test_a_diverged_trial_shows_as_nan(client):
    script = "echo loss=0.1; echo loss={{loss}}"
    ended = client.run("run", "--name", "s", "--grid", "loss=NaN,2,-Infinity", "-o", "metric=loss", "sh", "-c", script)
    rows = [row.split()[:4] for row in ended.check().stdout.splitlines()[-3:]]
    assert [(row[0], row[3]) for row in rows] == [("1", "2"), ("-", "NaN"), ("-", "-Infinity")]
    cells = list(csv.reader(io.StringIO(client.run("show", "s", "--csv").stdout)))
    assert [row[4] for row in cells[2:]] == ["NaN", "-Infinity"]
    assert [each["value"] for each in client.json("show", "s")] == [2, None, None]


def test_a_sweep_says_why_one_of_its_trials_failed(client):
    client.write("train.py", "import sys\nprint(1 / int(sys.argv[1]))")
    launch = client.run("run", "--name", "s", "--grid", "n=1,0,x", "python3", "train.py", "{{n}}")
    for result in (launch, client.run("wait", "s")):
        (reason,) = [line for line in result.check(1).stderr.splitlines() if line.startswith("The reason for")]
        assert "s/01" in reason and "ZeroDivisionError" in reason
        assert "`offsite show s/01`" in result.stderr and "`offsite ps s`" in result.stderr


def test_stopped_trials_are_told_from_failed_ones(lab, client):
    wait = f"until [ {{{{n}}}} = 1 -o -e {BOARD}/go ]; do sleep 0.05; done"
    client.detach("--name", "s", "--grid", "n=1,2", "sh", "-c", wait)
    client.wait_for_state("s/00", "succeeded")
    assert client.run("stop", "s").check().stderr == "s/01 stopped\n1 had ended earlier.\n"
    assert "No trial failed" in client.run("wait", "s").check(125).stderr
    assert "stopped run again too: s/01" in client.run("resume", "s", "--dry-run").check().stderr


def test_parallel_limits_the_trials_and_stop_ends_them_all(lab, client, host):
    client.write("trial.sh", TRIAL)
    options = ["-d", "--on", host.name, "--name", "s", "--parallel", "2", "--grid", "n=1,2,3,4"]
    client.run("run", *options, "sh", "trial.sh", "{{n}}").check()
    wait_until(lambda: len(starts(lab)) >= 2, "two trials")
    assert [each["state"] for each in client.json("ps", "s")] == ["running", "running", "queued", "queued"]
    client.run("stop", "s").check()
    assert {each["state"] for each in client.json("ps", "s")} == {"stopped"}
    assert starts(lab) == ["1", "2"]


def test_on_slurm_a_sweep_is_one_array(lab, client, slurm):
    client.write("trial.sh", TRIAL)
    (lab.board / "go").touch()
    options = ["--on", "hpc", "--name", "s", "--time", "2m", "--gpus", "1", "--grid", "n=1,2,3"]
    client.run("run", *options, "sh", "trial.sh", "{{n}}").check()
    assert starts(lab) == ["1", "2", "3"]
    arrays = {each["job_id"].partition("_")[0] for each in client.json("ps", "s")}
    assert len(arrays) == 1
    assert (client.project / "offsite-results/s/02/result.txt").read_text() == "3\n"

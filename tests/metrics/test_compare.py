"""`compare` and `plot`, through real hosts."""

import csv
import io

import pytest
from lab import bash, gate
from speed.test_counts import counted

TRAIN = """
    import argparse, os
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.5)
    parser.add_argument("--seed", type=int, default=0)
    given, _ = parser.parse_known_args()
    for step in range(1, 5):
        loss = float("nan") if given.lr > 1 and step > 2 else given.lr * abs(step - 3) + given.seed
        print(f"step {step} loss={loss} accuracy={step % 4 / 4}")
"""


def figures(rows, metric):
    return {row["name"]: tuple(row["metrics"][metric].values()) for row in rows}


def cache_files(host):
    return sorted(host.path("~/.offsite/projects").glob("*/runs/*/.metrics/*"))


def test_separate_runs_are_told_apart_on_an_old_host_and_from_pulled_folders(lab, client):
    host = lab.add_host("old", python="3.6")
    client.write("train.py", TRAIN)
    client.run("run", "--on", "old", "--name", "a", "python3", "train.py", "--lr", "0.5", "depth=2").check()
    client.write("train.py", TRAIN + "    # edited\n")
    options = ["--env", "MODE==1+1", "--time", "5m", "-o", "metric=max:accuracy"]
    client.run("run", "--on", "old", "--name", "b", *options, "python3", "train.py", "--lr=2", "depth=2").check()

    a, b = rows = client.json("compare", "a", "b", "--metric", "loss", "--metric", "accuracy")
    assert figures(rows, "loss") == {"a": (0.5, 0, 4), "b": ("NaN", 2, 4)}
    assert figures(rows, "accuracy") == {"a": (0, 0.75, 4), "b": (0, 0.75, 4)}
    assert a["settings"].pop("code") != b["settings"].pop("code")
    assert a["settings"] == {"lr": "0.5", "MODE": None, "time": None}
    assert b["settings"] == {"lr": "2", "MODE": "=1+1", "time": "5m"}

    header, *lines = client.run("compare", "a", "b", "--metric", "loss").check().stdout.splitlines()
    assert header.split()[:6] == ["RUN", "STATE", "loss", "MIN", "COUNT", "lr"]
    assert lines[1].split()[:6] == ["b", "succeeded", "NaN", "2", "4", "2"]
    _, cells = csv.DictReader(io.StringIO(client.run("compare", "a", "b", "--metric", "max:loss", "--csv").stdout))
    assert (cells["loss"], cells["loss_best"], cells["MODE"]) == ("NaN", "4.0", "'=1+1")

    unasked = client.run("compare", "a", "b").check()
    assert unasked.stdout.split()[:4] == ["RUN", "STATE", "accuracy", "loss"] and "accuracy, loss" in unasked.stderr
    assert client.run("plot", "a").check().stdout == "loss\naccuracy\n"
    assert "Did you mean `loss`?" in client.run("compare", "a", "b", "--metric", "los").check().stderr
    client.run("plot", "a", "--metric", "los").refused(2, "nothing to draw", "loss, accuracy")
    client.run("compare", "a", "nobody").refused(2, "no run called nobody")
    client.run("compare", "a", "--html", "no/page.html").refused(2, "no folder")
    assert "needs a name" in client.run("compare", "a", "--metric", "max:").check(2).stderr
    assert "only one of" in client.run("compare", "a", "--metric", "max:loss", "--metric", "min:loss").check(2).stderr
    assert "Choose one" in client.run("compare", "a", "--csv", "--json").check(2).stderr

    drawn = client.run("plot", "a", "b", "--metric", "loss").check().stdout
    assert all(text in drawn for text in ("step", "***", "ooo", "NaN first at step 3")) and "\x1b" not in drawn
    assert "\x1b[" in client.spawn("plot", "a", "b", "--metric", "loss", terminal=True).wait().check().stdout

    on_the_host = client.json("compare", "a", "b")
    host.power_off()
    client.drop_connections()
    folders = ["offsite-results/a", "offsite-results/b"]
    assert client.json("compare", *folders) == on_the_host
    assert client.run("plot", *folders, "--metric", "loss").check().stdout == drawn
    client.sh("rm -r offsite-results/a").check()
    partly = client.run("compare", "a", folders[1], "--json").check(125)
    assert figures(partly.json(), "loss")["a"] == (None, None, 0) and "old does not answer" in partly.stderr
    client.run("compare", "a").refused(125, "old does not answer")


def test_a_sweep_is_averaged_over_seeds_and_many_names_take_two_requests(client, host):
    client.write("train.py", TRAIN)
    grid = ["--grid", "lr=0.5,2", "--grid", "seed=0,1,2"]
    client.run(
        "run", "--on", "gpu-1", "--name", "s", *grid, "python3", "train.py", "--lr={{lr}}", "--seed={{seed}}"
    ).check()

    low, high = client.json("compare", "s", "--metric", "loss", "--mean-over", "seed")
    assert (low["name"], low["settings"]) == ("s/00,s/01,s/02", {"lr": "0.5"})
    assert low["metrics"]["loss"] == {"mean": 1.5, "std": pytest.approx(1), "n": 3}
    assert high["metrics"]["loss"] == {"mean": "NaN", "std": "NaN", "n": 3}
    assert client.json("compare", "offsite-results/s", "--metric", "loss", "--mean-over", "seed") == [low, high]
    assert "No two runs differ in seed alone" in client.run("compare", "s/00", "s/04", "--mean-over", "seed").stderr
    client.run("compare", "s", "--mean-over", "sed").refused(2, "Did you mean seed?")

    names = [f"s/0{number}" for number in (5, 4, 3, 2, 1)]
    assert counted(client, "compare", *names, "--metric", "loss")[0] == {"gpu-1": ["status.listing", "metrics.read"]}
    assert [row["name"] for row in client.json("compare", *names, "s")] == [*names, "s/00"]


@pytest.mark.parametrize("target", ["gpu-*", "hpc"])
def test_series_are_kept_apart_on_two_nodes(client, request, target):
    request.getfixturevalue("slurm" if target == "hpc" else "pool")
    client.write(
        "job.sh",
        """
        for step in 1 2 3; do
            echo "step $step speed=$OFFSITE_NODE_RANK$step"
            [ $OFFSITE_NODE_RANK = 0 ] || { echo "val acc $step"; continue; }
            [ $2 = quiet ] || echo "iter $step: loss 3.$step, time 20ms"
            echo "step $step: val loss 2.$step, train loss 1.$step"
        done
        """,
    )
    run = ["run", "--on", target, "--nodes", "2", "--metric", "loss", "--name"]
    for name in ("all", "quiet"):
        client.run(*run, name, "bash", "job.sh", "--name", name).check()

    for names in (["all", "quiet"], ["offsite-results/all", "offsite-results/quiet"]):
        result = client.run("compare", *names, "--metric=loss", "--metric=speed", "--metric=acc", "--json").check()
        assert figures(result.json(), "loss") == {"all": (3.3, 3.1, 3), "quiet": (2.3, 2.1, 3)}
        assert "`loss` is read as `val loss` for quiet," in result.stderr
        assert "`loss` leaves out `val loss`, `train loss`" in result.stderr
        assert figures(result.json(), "speed")["all"] == (3, 1, 3) and "leaves out `[node 1] speed`" in result.stderr
        assert figures(result.json(), "acc")["all"] == (3, 1, 3) and "as `[node 1] val acc`" in result.stderr
    listed = client.run("ps").stdout
    assert " loss=3.3" in listed and "val loss=2.3" in listed
    assert client.run("compare", "all", "quiet", "--csv").stdout.startswith("name,state,setting.name,loss,")


def test_metrics_files_are_read_for_the_ranking_too_and_old_ones_in_the_code_are_not(client, host):
    client.write("logs/version_9/metrics.csv", "step,score\n0,99\n1,99\n2,99\n")
    write = r"printf 'step,score\n0,0\n1,{{x}}\n' > logs/version_0/metrics.csv"
    job = bash("mkdir logs/version_0", write, "echo score=7 speed=3.5")
    keys = ["-o", "metrics_file=logs/*/metrics.csv", "-o", "metric=max:score"]
    client.run("run", "--on", "gpu-1", "--name", "s", "--grid", "x=1,2,nan", *keys, *job).check()
    client.run("run", "--on", "gpu-1", "--name", "none", "-o", "metrics_file=nothing.csv", "echo", "score=5").check()

    assert [(each["rank"], each["name"], each["value"]) for each in client.json("show", "s")] == [
        (1, "s/01", 2),
        (2, "s/00", 1),
        (None, "s/02", None),
    ]
    for sweep in ("s", "offsite-results/s"):
        result = client.run("compare", sweep, "none", "--metric", "score", "--metric", "speed", "--json").check()
        expected = {"s/00": (1, 1, 2), "s/01": (2, 2, 2), "s/02": ("NaN", 0, 2), "none": (5, 5, 1)}
        assert figures(result.json(), "score") == expected
        assert figures(result.json(), "speed")["s/00"] == (3.5, 3.5, 1)
        assert "(nothing.csv) matches no file of none" in result.stderr and "`speed` for none" in result.stderr


def test_runs_that_share_a_folder_each_get_their_own_file(client, host):
    host.write("~/shared/keep", "")
    for number in (1, 2):
        job = bash(f"mkdir v{number}", f"""echo '{{"step": 0, "loss": {number}}}' > v{number}/log.jsonl""")
        keys = ["--in-place", "~/shared", "-o", "metrics_file=log.jsonl"]
        client.run("run", "--on", "gpu-1", "--name", f"r{number}", *keys, *job).check()
    assert figures(client.json("compare", "r1", "r2"), "loss") == {"r1": (1, 1, 1), "r2": (2, 2, 1)}


def test_a_live_log_is_read_on_and_the_cache_never_matters(lab, client, pool):
    def loss():
        return figures(client.json("compare", "r", "--metric", "loss"), "loss")["r"]

    first = ["echo step 1 loss=9", "printf 'step 2 loss=1'", gate(), "echo 1", "echo step 3 loss=0"]
    client.write("job.sh", "\n".join(["if [ $OFFSITE_ATTEMPT = 2 ]; then echo step 3 loss=5; exit; fi", *first]))
    client.detach("--on", "gpu-1", "--name", "r", "bash", "job.sh")
    client.wait_for_log("r", "loss=1")
    assert loss() == (9, 9, 1)
    lab.open_gate()
    client.run("wait", "r").check()
    assert loss() == (0, 0, 3)

    (cache,) = cache_files(pool[0])
    sound = cache.read_bytes()
    for damaged in (b"", sound[:-9], sound.replace(b'"count":3', b'"count":7')):
        cache.write_bytes(damaged)
        assert loss() == (0, 0, 3) and cache.read_bytes() == sound
    cache.unlink()
    cache.parent.rmdir()
    cache.parent.write_text("in the way")
    assert loss() == (0, 0, 3)
    cache.parent.unlink()
    assert loss() == (0, 0, 3)

    client.run("resume", "r", "--on", "gpu-2").check()
    assert not cache_files(pool[1])
    assert loss() == (5, 5, 3)


def test_a_metrics_file_is_read_from_the_archive_once_the_work_folder_is_purged(client, host):
    client.configure('[targets.box]\nkind = "ssh"\nhosts = ["gpu-1"]\narchive = "~/archive"')
    keys = ["-o", "output=~/elsewhere", "-o", "metrics_file={{output}}/m.csv"]
    client.run("run", "--on", "box", "--name", "r", *keys, *bash(r"printf 'loss\n2\n' > {{output}}/m.csv")).check()
    assert figures(client.json("compare", "offsite-results/r"), "loss") == {"r": (2, 2, 1)}
    assert figures(client.json("compare", "r"), "loss") == {"r": (2, 2, 1)}
    host.path("~/elsewhere/m.csv").unlink()
    assert figures(client.json("compare", "r"), "loss") == {"r": (2, 2, 1)}


def test_inputs_and_data_are_settings_and_a_token_is_blanked(client):
    client.run("run", "--name", "pre", *bash("echo 1 > outputs/1.pt", "echo 2 > outputs/2.pt")).check()
    for number in (1, 2):
        client.write("table.txt", "x" * number)
        sent = ["--input", f"start.pt=pre:outputs/{number}.pt", "--data", "table.txt"]
        token = ["--env", "HF_TOKEN=hf_0123456789"] * (number - 1)
        client.run("run", "--name", f"r{number}", *sent, *token, "bash", "-c", f"echo --width {number}").check()

    first, second = (row["settings"] for row in client.json("compare", "r1", "r2"))

    assert first.keys() == {"width", "table.txt", "start.pt", "HF_TOKEN"}
    assert first["start.pt"].startswith("pre:outputs/1.pt ") and len(first["table.txt"]) == 8
    assert (second["width"], second["HF_TOKEN"]) == ("2", "***")

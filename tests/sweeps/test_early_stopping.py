import csv
import io

import pytest
from lab import BOARD, SHORT_LIMIT, gate, wait_until

from offsite.shared.metrics.halving import place_of, places_that_go_on, rungs

# Reports its loss three times, and goes on to its fifth report once it may. A trial that is to be pruned never may.
TRIAL = f"""
    trap 'echo saved > saved.txt; exit 0' TERM
    for epoch in 1 2 3; do echo "epoch $epoch loss=$1"; done
    until [ -e {BOARD}/go-$1 ]; do sleep 0.05; done
    for epoch in 4 5; do echo "epoch $epoch loss=$1"; done
"""
STOPPING = ["--name", "s", "--metric", "loss", "--early-stop"]
IN_TURN = [*STOPPING, "--parallel", "1"]
TOGETHER = [*STOPPING, "--parallel", "2"]
COMMAND = ["bash", "trial.sh", "{{loss}}"]


@pytest.fixture
def let_finish(lab, client):
    client.write("trial.sh", TRIAL)
    return lambda *losses: [lab.open_gate(f"go-{loss}") for loss in losses]


def outcomes(client, name="s"):
    trials = sorted(client.json("ps", name), key=lambda each: each["name"])
    return ["pruned" if each["reason"] == "pruned" else each["state"] for each in trials]


def standings(client):
    return sorted(path.name for path in client.home.glob(".offsite/projects/*/sweeps/*"))


def entries(client, pattern):
    return list(client.home.glob(f".offsite/projects/*/sweeps/s/{pattern}=*"))


def test_the_rule():
    assert [rung for rung, _ in zip(rungs(3, 3), range(4), strict=False)] == [3, 9, 27, 81]
    assert [rung for rung, _ in zip(rungs(1, 1.5), range(5), strict=False)] == [1, 2, 3, 4, 5]
    assert [place_of(2, [1, 1.5, 2, 3, float("nan")], goal) for goal in (None, "max")] == [3, 2]
    assert [places_that_go_on(81, 3, reached) for reached in (1, 2, 3, 4, 5)] == [27, 9, 3, 1, 1]
    assert places_that_go_on(4, 3, 1) == 2


def test_trials_are_pruned_on_every_target_with_the_laptop_off(lab, site):
    client = site.client
    client.write("trial.sh", TRIAL.replace("exit 0", f"touch {BOARD}/cut-$1; exit 0"))
    lab.open_gate("go-1")
    site.run("-d", *STOPPING, "--grid", "loss=1,2", "--attempts", "2", *COMMAND).check()
    client.drop_connections()
    wait_until((lab.board / "cut-2").exists, "the worse trial to be pruned")
    assert "1 succeeded, 1 pruned" in client.run("wait", "s").check().stderr
    pruned = client.show("s/01")
    assert (pruned["state"], pruned["reason"], pruned["attempt"]) == ("stopped", "pruned", 1)
    assert pruned["message"] == "Pruned at report 3, where loss was 2: place 2 of 2, and only the best goes on."
    client.run("pull", "s").check()
    assert client.result("s/01", "saved.txt") == "saved\n"


def test_a_pruned_trial_fails_nothing_and_is_resumed_only_by_name(client, let_finish):
    let_finish(1, 0.5)
    client.run("run", "-d", *IN_TURN, "--grid", "loss=1,2,nan,0.5", *COMMAND).check()
    client.run("run", "--name", "after", "--needs", "s", "true").check()
    shown = client.run("show", "s").check()
    assert [row.split()[:4] for row in shown.stdout.splitlines()[1:]] == [
        ["1", "s/03", "succeeded", "0.5"],
        ["2", "s/00", "succeeded", "1"],
        ["-", "s/01", "pruned", "2"],
        ["-", "s/02", "pruned", "NaN"],
    ]
    assert "Pruned trials have no rank" in shown.stderr and "loss was NaN" in client.show("s/02")["message"]
    row = next(row for row in client.run("ps").stdout.splitlines() if row.startswith("s/*"))
    assert row.split()[1] == "succeeded" and "2 pruned" in row
    assert "s/01 was pruned" in client.run("run", "--needs", "s/01", "true").check(125).stderr
    client.run("resume", "s").refused(2, "was pruned", "by its name")

    resumed = client.spawn("resume", "s/01").wait_for("epoch 3")
    let_finish(2)
    assert "does not judge it again" in resumed.wait().check().stderr
    assert outcomes(client) == ["succeeded", "succeeded", "pruned", "succeeded"]


def test_resuming_a_sweep_leaves_the_pruned_alone_and_a_failure_still_counts(client):
    script = "echo loss={{loss}}; [ {{loss}} = nan ] && sleep 600; [ $OFFSITE_ATTEMPT = 2 ] || exit 3"
    client.run("run", *STOPPING, "--grid", "loss=nan,1", "sh", "-c", script).check(3)
    assert "pruned stay as they are: s/00" in client.run("resume", "s").check().stderr
    assert outcomes(client) == ["pruned", "succeeded"]


def test_a_pipeline_and_confirm_go_on_after_pruning(client, let_finish):
    let_finish(1)
    client.run("run", "--confirm", "60s", *IN_TURN, "--grid", "loss=1,2", *COMMAND).check()
    assert outcomes(client) == ["succeeded", "pruned"]
    client.write(
        "offsite.toml",
        """
        [jobs.search]
        command = "bash trial.sh {{loss}}"
        grid.loss = [1, 2]
        metric = "loss"
        early_stop = true
        [pipelines.all]
        steps = [{ name = "search", job = "search" }, { name = "report", local = "touch reported" }]
        """,
    )
    assert "1 pruned" in client.run("pipeline", "all").check().stderr
    assert (client.project / "reported").exists()


def test_a_sweep_in_which_every_trial_diverges_has_not_succeeded(client, let_finish):
    ended = client.run("run", *STOPPING, "--metric", "max:loss", "--grid", "loss=nan,-inf", *COMMAND).check(125)
    assert "Every trial was pruned" in ended.stderr and "-Infinity" in ended.stdout


def test_the_first_to_reach_a_rung_is_pruned_once_others_beat_it(lab, client):
    client.write("trial.sh", f"if [ $1 = 2 ]; then echo loss=2; sleep 600; fi; {gate()}; echo loss=1; echo loss=0")
    client.detach(*TOGETHER, "-o", "early_stop_after=1", "--grid", "loss=2,1", *COMMAND)
    wait_until(lambda: entries(client, "*/1/00"), "the first to be judged")
    lab.open_gate()
    client.run("wait", "s").check()
    assert outcomes(client) == ["pruned", "succeeded"]


def test_a_trial_is_not_pruned_at_its_last_report(lab, client):
    """The second is still saving when the third is pruned, one report earlier."""
    script = f"""
        [ $1 != 3 ] || {{ {gate("third")}; echo loss=3; sleep 600; }}
        env printf 'loss=%s\\nloss=%s\\n' $1 $1
        [ $1 = 1 ] || {gate()}
    """
    client.write("trial.sh", script)
    options = [*TOGETHER, "-o", "early_stop_after=1", "-o", "early_stop_factor=4"]
    client.run("run", *options, "--grid", "loss=1", *COMMAND).check()
    client.detach(*options, "--grid", "loss=1,2,3", *COMMAND)
    wait_until(lambda: entries(client, "*/1/01"), "the second to be judged")
    lab.open_gate("third")
    client.wait_for_state("s/02", "stopped")
    lab.open_gate()
    client.run("wait", "s").check()
    assert outcomes(client) == ["succeeded", "succeeded", "pruned"]


def test_a_grown_sweep_is_judged_by_its_earlier_trials_and_a_new_one_is_not(client, let_finish):
    let_finish(1)
    client.run("run", "--name", "s", "--grid", "loss=1", *COMMAND).check()
    client.run("run", *STOPPING, "--grid", "loss=1,2", *COMMAND).check()
    assert "0 run again" in client.run("run", *STOPPING, "--grid", "loss=1,2,3", *COMMAND).check().stderr
    assert outcomes(client) == ["succeeded", "pruned", "pruned"]
    client.run("rerun", "s/01", "--name", "alone", "--dry-run").check()

    let_finish(5)
    client.run("run", *TOGETHER, "--fresh", "--grid", "loss=6,5", *COMMAND).check()
    assert "loss was 6: place 2 of 2" in client.show("s/00")["message"]
    new, aside = standings(client)
    client.run("rm", "s/01").check()
    assert not entries(client, "*/*/01")
    for name in (new, aside):
        client.run("rm", name).check()
    assert standings(client) == []


def test_further_attempts_count_their_reports_on(lab, client):
    """The second attempt repeats an epoch, so its second report is the trial's third."""
    script = """
        if [ $1 = 1 ]; then for epoch in 1 2 3 4 5; do echo "epoch $epoch loss=1"; done; exit; fi
        if [ $OFFSITE_ATTEMPT = 1 ]; then echo "epoch 1 loss=9"; echo "epoch 2 loss=8"; touch saved
        else echo "epoch 2 loss=7"; echo "epoch 3 loss=6"; fi
        sleep 600
    """
    client.write("trial.sh", script)
    options = [*SHORT_LIMIT, "--attempts", "3", "--checkpoint", "saved"]
    client.run("run", *STOPPING, *options, "--grid", "loss=1,2", *COMMAND).check()
    pruned = client.show("s/01")
    assert pruned["attempt"] == 2 and "at report 3, where loss was 6" in pruned["message"]


def test_a_trial_that_starts_over_counts_from_the_start_and_leaves_its_nan_behind(lab, client):
    script = """
        [ $1 != 1 ] || { printf 'loss=1\\n%.0s' 1 2 3 4 5; exit; }
        [ $OFFSITE_ATTEMPT != 1 ] || { printf 'loss=9\\nloss=nan\\n'; exit 1; }
        echo loss=8; echo loss=7; echo loss=6; sleep 600
    """
    client.write("trial.sh", script)
    client.run("run", "--name", "s", "--parallel", "1", "--grid", "loss=1,2", *COMMAND).check(1)
    client.run("resume", "s", "--metric", "loss", "--early-stop").check()
    assert "at report 3, where loss was 6" in client.show("s/01")["message"]


@pytest.mark.parametrize(
    "report",
    [
        'echo "step $((n % 2 * 9 + 1)) loss=$loss"',
        """echo '{"loss": '$loss} >> m.jsonl""",
        """echo '{"loss": '$loss} >> anew.jsonl; echo loss=$loss""",
    ],
    ids=["steps that start over", "a file that grows", "a file that is begun anew"],
)
def test_trials_that_are_launched_again_are_judged_by_their_new_reports(client, report):
    """The first trial is the better one each time."""
    script = f"""
        loss=$(($1 + $2)); if [ -e anew.jsonl ]; then rm anew.jsonl; sleep 1; fi
        for n in 0 1 2 3; do {report}; done
        [ $1 = 2 ] && sleep 600; n=4; {report}
    """
    client.write("trial.sh", script)
    for more in (10, 20):
        client.run("run", *TOGETHER, "-o", "metrics_file=*.jsonl", "--grid", "loss=1,2", *COMMAND, str(more)).check()
        assert f"at report 3, where loss was {2 + more}: place 2 of 2" in client.show("s/01")["message"]


def test_a_metrics_file_is_read_and_a_missing_metric_is_named(lab, client):
    script = "printf 'step,acc\\n1,0\\n2,0\\n3,{{acc}}\\n' > m.csv; [ {{acc}} = 2 ] || sleep 600; echo 4,3 >> m.csv"
    options = ["--early-stop", "--grid", "acc=2,1", "-o", "metrics_file=m.csv"]
    client.run("run", "--name", "s", "--metric", "max:acc", *options, "sh", "-c", script).check()
    assert outcomes(client) == ["succeeded", "pruned"]
    ended = client.run("run", "--name", "none", "--metric", "acc", *options, "echo", "{{acc}}").check()
    assert "with the lowest acc" in ended.stderr
    assert "--early-stop pruned no trial" in ended.stderr and "No trial's log has a number" in ended.stderr
    assert "this one has none" in client.run("show", "none/00").stdout


def test_a_running_mean_counts_only_when_its_bar_is_complete(lab, client):
    """As Keras draws it. The first drawing would be pruned for its value, and the last is."""
    script = f"""
        [ $1 != 1 ] || {{ echo loss=1; echo loss=1; exit; }}
        printf 'Epoch 1/2\\n1/9 - 1s 2ms/step - loss: 7.0\\r'; touch {BOARD}/drawn; {gate()}
        printf '9/9 - 1s 2ms/step - loss: 2.0\\n'; sleep 600
    """
    client.write("trial.sh", script)
    client.detach(*IN_TURN, "-o", "early_stop_after=1", "--grid", "loss=1,2", *COMMAND)
    wait_until((lab.board / "drawn").exists, "the bar")
    client.wait_for_log("s/01", "loss: 7.0")
    lab.open_gate()
    assert "loss was 2:" in client.wait_for_state("s/01", "stopped")["message"]


def groups(client, *losses):
    """Each row of `losses` is a group, with a loss for each seed."""
    table = " ".join(f"{lr}.{seed}) loss={loss};;" for lr, row in enumerate(losses) for seed, loss in enumerate(row))
    client.write("seeded.sh", f"case $1.$2 in {table} esac; exec bash trial.sh $loss")
    grid = ["--grid", "lr=" + ",".join(map(str, range(len(losses)))), "--grid", "seed=0,1"]
    return [*grid, "--mean-over", "seed", "bash", "seeded.sh", "{{lr}}", "{{seed}}"]


def test_groups_in_turn_follow_their_first_member_and_are_ranked_by_their_means(client, let_finish):
    let_finish(1, 9, 0.5, 2.5)
    ended = client.run("run", *IN_TURN, *groups(client, (1, 9), (6, 0), ("nan", 0), (0.5, 2.5))).check()
    assert outcomes(client) == ["succeeded"] * 2 + ["pruned"] * 4 + ["succeeded"] * 2
    assert [row.split()[:4] for row in ended.stdout.splitlines()[1:3]] == [
        ["1", "s/06,07", "succeeded", "1.5"],
        ["2", "s/00,01", "succeeded", "5"],
    ]
    assert "where loss was NaN in s/04" in client.show("s/05")["message"]
    ranked = [(each["name"], each["rank"], each["value"], each["mean"]) for each in client.json("show", "s")[:3]]
    assert ranked == [("s/06", 1, 0.5, 1.5), ("s/07", 1, 2.5, 1.5), ("s/00", 2, 1, 5)]
    for text in (client.run("show", "s", "--csv").stdout, client.result("s", ".offsite/trials.csv")):
        assert [(row["rank"], row["loss_mean"]) for row in csv.DictReader(io.StringIO(text))][:2] == [("1", "1.5")] * 2


def test_members_that_run_together_are_judged_by_their_mean(lab, client, let_finish):
    let_finish(3, 4)
    client.run("run", *STOPPING, *groups(client, (3, 4))).check()
    options = groups(client, (3, 4), (9, 1))
    client.write("trial.sh", f"{gate('start-$1')}\n" + TRIAL)
    client.detach(*TOGETHER, *options)
    wait_until(lambda: len(entries(client, "members/0[23]")) == 2, "both to start")
    lab.open_gate("start-9")
    wait_until(lambda: entries(client, "*/3/02"), "the first to reach the rung")
    lab.open_gate("start-1")
    client.run("wait", "s").check()
    messages = {client.show(name)["message"] for name in ("s/02", "s/03")}
    assert len(messages) == 1 and "the mean loss of 2 trials was 5: place 2 of 2" in messages.pop()


def test_hosts_with_separate_disks_rank_their_own_and_the_launch_says_so(lab, client, let_finish):
    for name in ("own-1", "own-2", "nas-1", "nas-2"):
        lab.add_host(name, gpus=1, shared_home=name.startswith("nas"))
    let_finish(1)
    launched = client.run("run", "--on", "nas-*", *STOPPING, "--grid", "loss=1,2", *COMMAND).check()
    assert "separate disks" not in launched.stderr and outcomes(client) == ["succeeded", "pruned"]
    let_finish(2)
    apart = client.run("run", "--on", "own-*", *STOPPING, "--name", "t", "--grid", "loss=1,2", *COMMAND).check()
    assert "each ranks only its own trials: own-1, own-2." in apart.stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--early-stop", "--grid", "n=1,2"], "needs a metric"),
        (["--early-stop", "--metric", "loss"], "single run"),
        (["--mean-over", "seed"], "single run"),
        ([*STOPPING, "--grid", "n=1,2", "-o", "early_stop_factor=1"], "above 1"),
        (["--grid", "seed=1,2", "--mean-over", "sead"], "Did you mean `seed`?"),
    ],
)
def test_what_cannot_be_done_is_refused(client, options, words):
    client.run("run", *options, "true").refused(2, words)
    assert client.json("ps", "--all") == []

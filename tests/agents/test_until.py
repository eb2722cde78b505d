"""`wait --until`."""

import math

import pytest
from lab import bash, gate, wait_until

from offsite.operations.metrics.condition import parse_condition
from offsite.shared.errors import UsageError


def until(client, run, condition, *options, status=0):
    value = client.run("wait", run, "--json", "--until", condition, *options).check(status).json()
    return value["until"] if isinstance(value, dict) else value


def looks(waiting, count):
    """Until it has asked for the metric so many more times. It needs --debug."""
    wanted = waiting.stderr.count("metrics.extremes answered") + count
    wait_until(lambda: waiting.stderr.count("metrics.extremes answered") >= wanted or not waiting.running, "a look")
    assert waiting.running, waiting.result()


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("val_loss<0.5", ("val_loss", "<", 0.5)),
        (" val/loss <= 1e-3 ", ("val/loss", "<=", 0.001)),
        ("max:top-1 accuracy>=.9", ("top-1 accuracy", ">=", 0.9)),
        ("'reward>-10'", ("reward", ">", -10)),
        ("\u2018reward \u2265 \u221210\u2019", ("reward", ">=", -10)),
        ("step=>10_000", ("step", ">=", 10000)),
    ],
)
def test_a_condition_as_people_type_it(text, meant):
    assert parse_condition(text)[:3] == meant


@pytest.mark.parametrize(
    "text",
    [
        "",
        "accuracy",
        "<0.5",
        "0.5>loss",
        "loss<",
        "loss<0,5",
        "acc>90%",
        "loss=0.5",
        "loss!=nan",
        "loss<nan",
        "a<1 and b>2",
        "a" * 999,
    ],
)
def test_a_condition_that_could_be_misread_is_refused(text):
    with pytest.raises(UsageError, match="The condition"):
        parse_condition(text)


def test_nan_meets_only_its_own_condition():
    assert parse_condition("loss == NaN").is_met_by(math.nan)
    assert not any(parse_condition(text).is_met_by(math.nan) for text in ("loss<1", "loss>=1"))


def test_it_returns_at_the_reading_and_leaves_the_run_going(site):
    client, lab = site.client, site.client.machine.lab
    job = bash("echo step 1 val_loss=0.9", gate(), "echo step 2 val_loss=0.4; echo step 3 val_loss=0.8", gate("end"))
    site.detach("--name", "r", *job)
    waiting = client.spawn("--debug", "wait", "r", "--json", "--until", "val_loss<0.5")
    looks(waiting, 2)
    lab.open_gate()
    run = waiting.wait().check().json()
    assert (run["name"], run["ended"], run["until"]["value"], run["until"]["step"]) == ("r", False, 0.4, 2)

    waiting = client.spawn("--debug", "wait", "r", "--until", "val_loss<0.4")
    looks(waiting, 1)
    lab.open_gate("end")
    waiting.wait().refused(125, "r succeeded", "without reaching val_loss<0.4", "nearest was val_loss=0.4 at step 2")


def test_one_reading_in_a_long_log_counts_after_the_run_has_failed(client):
    client.write(
        "train.py",
        """
        for step in range(50_000):
            print(f"step {step} loss={0.25 if step == 31_337 else 'nan' if step == 40_001 else 1.5} train_loss=0")
        raise SystemExit(3)
    """,
    )
    client.run("run", "--name", "r", "python3", "train.py").check(3)
    assert until(client, "r", "loss<=0.25") == {
        "condition": "loss<=0.25",
        "reached": True,
        "metric": "loss",
        "value": 0.25,
        "last": 1.5,
        "step": 31_337,
        "epoch": None,
        "attempt": 1,
        "metrics_found": None,
    }
    assert until(client, "r", "loss<0.25", status=125)["reached"] is False
    assert until(client, "r", "loss>1.5", status=125)["value"] == 1.5
    diverged = until(client, "r", "loss=nan")
    assert (diverged["value"], diverged["step"]) == ("NaN", 40_001)
    client.run("wait", "r", "--until", "loss<1", "--until", "loss>1").refused(2, "once")


def test_half_a_line_and_a_running_mean_are_not_readings(lab, client):
    keras = r"printf 'Epoch 1/2\n\r1/9 - 1s/step - acc: 1.0\r2/9 - 1s/step - acc: 0.95\r'"
    job = bash(keras, gate(), r"printf '9/9 - 1s/step - acc: 0.6\nloss=0'", gate("digits"), "echo .7")
    client.detach("--name", "r", *job)
    client.wait_for_log("r", "0.95")
    assert until(client, "r", "acc>0.9", "--timeout", "0s", status=75)["value"] is None
    lab.open_gate()
    client.wait_for_log("r", "loss=0")
    assert until(client, "r", "loss<0.5", "--timeout", "0s", status=75)["value"] is None
    lab.open_gate("digits")
    assert until(client, "r", "acc>0.9", status=125)["value"] == 0.6


def test_a_misspelt_metric_is_named_while_it_waits_and_at_the_end(lab, client):
    client.detach("--name", "r", *bash("echo epoch 1 val_loss=0.3 accuracy=0.8", gate()))
    waiting = client.spawn("wait", "r", "--json", "--until", "val_los<0.5").wait_for("Did you mean `val_loss`?")
    assert waiting.running
    lab.open_gate()
    result = waiting.wait().refused(125, "no reading of `val_los`.", "val_loss, accuracy")
    assert result.json()["until"]["metrics_found"] == ["val_loss", "accuracy"]


@pytest.mark.parametrize("place", ["log", "file"])
def test_resuming_keeps_the_readings_and_a_new_launch_does_not(lab, client, place):
    def job(*values):
        rows = [f'echo \'{{"step": {step}, "loss": {value}}}\'' for step, value in enumerate(values)]
        return bash(*(row + " >> outputs/m.jsonl" * (place == "file") for row in rows))

    options = ["--name", "r", "-o", "metrics_file=m.jsonl"]
    client.run("run", *options, *job(0.9, 0.1)).check()
    client.run("resume", "r").check()
    assert until(client, "r", "loss<0.5")["value"] == 0.1

    client.detach(*options, *bash(gate(), job(0.9, 0.8)[-1]))
    assert until(client, "r", "loss<0.5", "--timeout", "0s", status=75)["value"] is None
    lab.open_gate()
    assert until(client, "r", "loss<0.5", status=125)["value"] == 0.8


def test_any_trial_of_a_sweep_in_a_pool_will_do(lab, client, pool):
    job = bash(gate(), "echo loss={{x}}", gate("end"))
    client.detach("--on", "gpu-*", "--name", "s", "--gpus", "2", "--grid", "x=0.7,0.8,0.2,0.9", *job)
    waiting = client.spawn("--debug", "wait", "s", "--json", "--limit", "1", "--until", "loss<0.5")
    looks(waiting, 2)
    lab.open_gate()
    (trial,) = waiting.wait().check().json()
    assert (trial["name"], trial["until"]["value"], trial["ended"]) == ("s/02", 0.2, False)
    lab.open_gate("end")
    trials = until(client, "s", "loss<0.1", status=125)
    assert [each["until"]["value"] for each in trials] == [0.7, 0.8, 0.2, 0.9]


def test_it_carries_a_waiting_run_over_and_outlasts_a_dropped_connection(lab, client, host):
    client.detach("--name", "first", *bash(gate("first")))
    client.detach("--on", host.name, "--name", "r", "--needs", "first", *bash(gate(), "echo loss=0.1"))
    waiting = client.spawn("wait", "r", "--until", "loss<0.5")
    lab.open_gate("first")
    client.wait_for_state("r", "running")
    host.partition()
    client.drop_connections()
    waiting.wait_for("Trying again")
    lab.open_gate()
    host.heal()
    assert waiting.wait().check().stderr.count("has reached") == 1


def test_it_follows_further_attempts_and_spares_the_scheduler(lab, client, slurm):
    client.configure('[targets.hpc]\nkind = "slurm"\nhost = "hpc"')
    job = bash('[ "$OFFSITE_ATTEMPT" = 1 ] && echo loss=0.9 && exit 7', "echo again", gate(), "echo loss=0.1")
    client.detach("--on", "hpc", "--name", "r", "--attempts", "2", "-o", "retry_on=[7]", *job)
    waiting = client.spawn("--debug", "wait", "r", "--json", "--until", "loss<0.5")
    client.wait_for_log("r", "again")
    slurm.forget_calls()
    looks(waiting, 12)
    assert len(slurm.calls("squeue", "scontrol", "sacct")) <= 5
    lab.open_gate()
    assert waiting.wait().check().json()["until"]["attempt"] == 2

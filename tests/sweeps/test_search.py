"""--search, --trials and --seed."""

import math
from collections import Counter

import pytest
from lab import BOARD

from offsite.config.keys import Job
from offsite.config.project import Project
from offsite.operations.planning.trials import trials_for
from offsite.shared.errors import UsageError

LR = {"lr": "loguniform:1e-5,1e-2"}


def sampled(folder, search, trials, notices=None, **keys):
    job = Job(command="train {{flags}}", search=search, trials=trials, **keys)
    return [trial.vars for trial in trials_for(job, Project("p", folder, ""), notices)]


def test_a_seed_gives_these_very_values(tmp_path):
    """Sweeps that were launched by an earlier release can grow only while this holds."""
    values = sampled(tmp_path, {**LR, "layers": "int:1,4"}, 3, seed=0)
    assert [tuple(each.values()) for each in values] == [("0.005301", "3"), ("4.165e-05", "1"), ("0.001518", "3")]
    assert sampled(tmp_path, LR, 3) == sampled(tmp_path, LR, 3, seed=0) != sampled(tmp_path, LR, 3, seed=1)


def test_more_trials_or_keys_leave_the_earlier_values(tmp_path):
    more = sampled(tmp_path, {"a": "uniform:0,1", **LR}, 30)
    assert [each["lr"] for each in more[:10]] == [each["lr"] for each in sampled(tmp_path, LR, 10)]


def test_the_samples_follow_their_distributions(tmp_path):
    search = {**LR, "u": "Uniform: -1, 3", "n": "int:-1,1", "c": "choice:a,[1,2],1e-4", "ema": "uniform:0.9999,0.99999"}
    values = sampled(tmp_path, search, 1200)
    for classes, expected in [
        ([math.floor(math.log10(float(each["lr"]))) for each in values], {-5, -4, -3}),
        ([min(math.floor(float(each["u"])), 2) for each in values], {-1, 0, 1, 2}),
        ([each["n"] for each in values], {"-1", "0", "1"}),
        ([each["c"] for each in values], {"a", "[1,2]", "1e-4"}),
    ]:
        assert dict(Counter(classes)) == pytest.approx(dict.fromkeys(expected, 1200 / len(expected)), rel=0.2)
    ema = {float(each["ema"]) for each in values}
    assert len(ema) > 1000 and min(ema) >= 0.9999 and max(ema) <= 0.99999


def test_each_sample_meets_the_whole_grid_and_file(tmp_path):
    (tmp_path / "s.yaml").write_text("configs: [{width: 1}, {width: 2}]\ngrid: {lr: [7, 8]}")
    notices = []
    values = sampled(tmp_path, LR, 2, notices, grid={"seed": ["1", "2"]}, sweep="s.yaml")
    assert [tuple(each.values()) for each in values] == [
        (width, lr, seed) for lr in ("0.005301", "4.165e-05") for width in "12" for seed in "12"
    ]
    assert "`lr` is sampled, and its values in" in notices[0]


def test_a_small_space_is_run_once(tmp_path):
    notices, search = [], {"a": "int:1,3", "b": "choice:x,y"}
    values = sampled(tmp_path, search, 20, notices)
    assert len(values) == len({str(each) for each in values}) == 6
    assert values[:5] == sampled(tmp_path, search, 5)
    assert notices == ["The search has only 6 different samples, not 20. Each runs once."]


@pytest.mark.parametrize(
    ("search", "trials", "keys", "words"),
    [
        (LR, None, {}, "needs a number of trials"),
        (LR, 10**8, {}, "over the limit"),
        (LR, 2, {"grid": {"lr": ["1"]}}, "both in the grid and in the search"),
        ({}, 2, {"grid": {"lr": ["1"]}}, "there is no search"),
        ({}, None, {"seed": 0}, "there is no search"),
        ({"a": "loguniform:-5,-2"}, 2, {}, "above 0"),
        ({"a": "uniform:2,1"}, 2, {}, "above the upper"),
        ({"a": "uniform:0,inf"}, 2, {}, "not a finite number"),
        ({"a": "uniform:0,1,0,5"}, 2, {}, "two bounds"),
        ({"a": "int:0.5,3"}, 2, {}, "whole numbers"),
        ({"a": "choice:"}, 2, {}, "no values"),
        ({"a": "normal:0,1"}, 2, {}, "no distribution"),
        ({"a": "1,2"}, 2, {}, "is not KEY=KIND"),
    ],
)
def test_what_cannot_be_meant_is_refused(tmp_path, search, trials, keys, words):
    with pytest.raises(UsageError, match=words):
        sampled(tmp_path, search, trials, **keys)


def test_a_search_grows_from_the_command_line_and_from_python(lab, client):
    command = ["sh", "-c", f"echo {{{{lr}}}} >> {BOARD}/starts"]
    options = ["--name", "s", "--search", "lr=loguniform:1e-5,1e-2", "--trials"]
    client.run("run", *options, "2", "--seed", "0", *command).check()
    client.run("run", *options, "3", "--seed", "1", *command).refused(2, "had other trials", "--seed")
    grow = f"import offsite; offsite.run({command}, name='s', search={LR}, trials=3, seed=0).wait()"
    assert "s gets 1 new trial" in client.python(grow).check().stderr
    assert (lab.board / "starts").read_text().split() == ["0.005301", "4.165e-05", "0.001518"]
    client.run("resume", "s/00", "-o", "trials=4").refused(2, "does not go with resume")
    client.run("rerun", "s", "-o", "seed=4").refused(2, "does not go with rerun")
    client.run("run", "--search", "a=int:1,2", "--search", "a=int:1,3", "true").refused(2, "twice")
    client.run("run", "--seed", "0", "true").refused(2, "no search")
    assert len(client.json("rerun", "s", "--dry-run")["trials"]) == 3

"""Sweeps that would run and be ranked, though they are not the experiment that was meant."""

import json

import pytest

from offsite.config.keys import Job
from offsite.config.project import Project
from offsite.config.sweeps.trials import parse_grid
from offsite.operations.planning.trials import trials_for
from offsite.shared.errors import UsageError


def read(folder, text=None, name="s.yaml", grid=(), command="train {{flags}}", **keys):
    if text:
        (folder / name).write_text(text)
    warnings = []
    job = Job(sweep=text and name, grid=parse_grid(grid), command=command, **keys)
    return trials_for(job, Project("p", folder, ""), warnings), "\n".join(warnings)


@pytest.mark.parametrize(
    ("tool", "name", "text"),
    [
        ("W&B", "s.yaml", "a: {values: [1, 2]}"),
        ("W&B", "s.yaml", "grid: {optim: {a: {values: [1, 2]}}}"),
        ("Hydra", "s.yaml", "defaults: [_self_, base]\nlr: 1"),
        ("Hydra", "s.yaml", "defaults:\n- override hydra/sweeper: optuna"),
        ("Hydra", "s.yaml", "layers: [1, 2]\nhydra: {sweeper: {params: {lr: 'range(1,3)'}}}"),
        ("Optuna", "s.yaml", "n_trials: 20\ndirection: minimize\nwidth: [1, 2]"),
        ("Optuna", "s.yaml", "width: [1, 2]\nlr: {type: float, low: 0.1, high: 1}"),
        ("Ray Tune", "s.yaml", "tags: [a]\nppo: {run: PPO, config: {lr: {grid_search: [1, 2]}}}"),
        ("NNI", "s.json", '{"lr": {"_type": "choice", "_value": [1, 2]}}'),
        ("Determined", "s.yaml", "labels: [a]\nsearcher: {name: grid}\nhyperparameters: {lr: 1}"),
        ("another tool", "s.yaml", "command: [python, t.py]\nlr: [1, 2]"),
        ("another tool", "s.yaml", "strategy: tpe\ntags: [a, b]\nparams: {lr: [1, 2]}"),
    ],
)
def test_another_tools_file_is_not_taken_for_a_grid(tmp_path, tool, name, text):
    with pytest.raises(UsageError) as refusal:
        read(tmp_path, text, name)
    assert tool in refusal.value.fact and ": [" in refusal.value.hint


@pytest.mark.parametrize(
    "text",
    [
        "method: [grid, random]\nprogram: a.py",
        "method: random\nmetric: loss\nlr: [1, 2]\nn_trials: 3",
        "lr: [1, 2]\nparameters: {depth: 3}\nhydra: {run: {dir: out}}",
        "grid: {command: [fit, test]}",
        "grid: {table.values: [1, 2]}",
    ],
)
def test_settings_may_have_the_same_names(tmp_path, text):
    assert len(read(tmp_path, text)[0]) == 2


def test_annotations_are_not_settings(tmp_path):
    model = {"_target_": "Net", "_name": "bert", "_comment": "small"}
    entry = {"_name": "a", "_note": "first try", "_owner": "me", "_seed": 3, "lr": 1, "model": model}
    text = json.dumps(
        {"_comment": ["a", "b"], "base": {"_note": "x"}, "configs": [entry], "grid": {"_why": ["a", "b"]}}
    )
    (trial,), warnings = read(tmp_path, text, "s.json", command="train {{flags}} {{_seed}}")
    assert trial.words["flags"] == ["--_seed=3", "--lr=1", "--model._target_=Net", "--model._name=bert"]
    assert trial.label == "a" and "first try" not in trial.config_text
    assert warnings.endswith("not passed as settings: `_owner`.")
    assert [each.vars for each in read(tmp_path, "_note,lr\nx,1", "s.csv")[0]] == [{"lr": "1"}]


@pytest.mark.parametrize(
    ("keys", "unused"),
    [
        ({"command": "train"}, "`lr`, `seed`"),
        ({"command": ["train", "{{ lr }}", "{{sed}}"]}, "`seed`"),
        ({"command": "train {{config}}", "config": "own.yaml"}, "`lr`, `seed`"),
        ({"command": "train", "env": {"ARGS": "{{flags}}", "LR": "{{lr}}"}}, "`seed`"),
        ({"command": "train", "env": {"LR": "{{lr}}"}, "output": "out/{{seed}}"}, None),
        ({"command": "train", "env": {"FILE": "{{config}}"}}, None),
        ({"command": "train {{overrides}}"}, None),
        ({"command": "train {{lr}}", "image": "img:{{seed}}"}, None),
    ],
)
def test_values_that_never_reach_the_command_get_a_warning(tmp_path, keys, unused):
    _, warnings = read(tmp_path, grid=["lr=0.1,0.2", "seed=1,2"], **keys)
    assert f"values of {unused} never reach the command" in warnings if unused else not warnings


@pytest.mark.parametrize(
    "values",
    [
        *("range(1,4)", "1..3", "{1..3}", "0.1..0.5", "1,2,...,9", "1-3", "0:10:2", "1 2 3", "[1,2,3]", "7,range(3)"),
        *("loguniform(1e-5,1e-2)", "np.logspace(-5, -2)", "tag(log,interval(1,9))", "uniform:0,1", "choice(a,b)"),
    ],
)
def test_a_range_gets_a_warning(tmp_path, values):
    assert "literal text" in read(tmp_path, grid=[f"x={values}"])[1]


def test_a_range_in_a_file_gets_a_warning_and_ordinary_values_get_none(tmp_path):
    assert "seed=range(1,4) is one value" in read(tmp_path, "- seed: range(1,4)")[1]
    assert "not a range" in read(tmp_path, "seed: [1, 2]\nlr: {min: 0.1, max: 1}")[1]
    usual = ["a=1e-4,../data,normal,2026-01-02,1.2.3,orange(1),..", "b=[1,2],[3]", "c=4:3,16:9", "d=1e-5", "e=1-2,3-4"]
    assert not read(tmp_path, grid=usual)[1]

"""The sweep files of W&B, run as they are."""

import json
import math
import statistics

import pytest
import yaml

from offsite.config.keys import Job
from offsite.config.project import Project
from offsite.config.sweeps.wandb_files import wandb_file
from offsite.config.sweeps.wandb_jobs import job_keys
from offsite.operations.planning.trials import trials_for
from offsite.shared.commands.placeholders import fill_words
from offsite.shared.errors import UsageError

GRID = "program: t.py\nmethod: grid\n"
ONE = "\nparameters: {a: {value: 1}}"


def read(folder, text, **keys):
    """The job, its trials and its notices."""
    (folder / "s.yaml").write_text(text)
    file, notices = wandb_file(folder / "s.yaml"), []
    job = Job(sweep="s.yaml", **(job_keys(file, {}, False) if file else {}) | keys)
    return job, trials_for(job, Project("p", folder, ""), notices), "\n".join(notices)


def test_a_grid_has_every_combination_up_to_its_cap(tmp_path):
    text = GRID + "parameters: {n: {min: 1, max: 3}, q: {distribution: q_uniform, min: 0.1, max: 0.4, q: 0.1}}"
    assert [tuple(each.vars.values()) for each in read(tmp_path, text)[1]] == [
        (n, q) for n in "123" for q in ("0.1", "0.2", "0.3")
    ]
    _, capped, notices = read(tmp_path, text + "\nrun_cap: 4")
    assert len(capped) == 4 and "Only the first 4" in notices
    assert len(read(tmp_path, text + "\nrun_cap: 4", trials=5)[1]) == 5


@pytest.mark.parametrize(
    ("described", "low", "median", "high", "step"),
    [
        ("min: 1, max: 9", 1, 5, 9, 1),
        ("min: 1, max: 9.0", 1, 5, 9, None),
        ("min: 1e-4, max: 1", 1e-4, 0.5, 1, None),
        ("distribution: q_uniform, min: 0, max: 1, q: 0.25", 0, 0.5, 1, 0.25),
        ("distribution: log_uniform, min: -4, max: -2", 0.0183, math.exp(-3), 0.1354, None),
        ("distribution: log_uniform_values, min: 1e-4, max: 1e-2", 1e-4, 1e-3, 1e-2, None),
        ("distribution: q_log_uniform, min: 3, max: 5, q: 2", 20, 54, 148, 2),
        ("distribution: q_log_uniform_values, min: 16, max: 256, q: 8", 16, 64, 256, 8),
        ("distribution: inv_log_uniform, min: 2, max: 4", 0.0183, math.exp(-3), 0.1354, None),
        ("distribution: inv_log_uniform_values, min: 0.1, max: 10", 0.1, 1, 10, None),
        ("distribution: normal, mu: 10, sigma: 2", 0, 10, 20, None),
        ("distribution: q_normal, mu: 50, sigma: 9, q: 5", 0, 50, 100, 5),
        ("distribution: log_normal", 0, 1, 100, None),
        ("distribution: q_log_normal, mu: 4, sigma: 0.2", 20, 55, 150, 1),
        ("distribution: beta, a: 2, b: 5", 0, 0.2644, 1, None),
        ("distribution: beta, a: 0.2, b: 0.5", 0, 0.093, 1, None),
        ("distribution: q_beta, a: 5, b: 2, q: 0.25", 0, 0.75, 1, 0.25),
        ("values: [1, 2, 3, 4], probabilities: [0, 0.1, 0.1, 0.8]", 2, 4, 4, 1),
    ],
)
def test_distributions(tmp_path, described, low, median, high, step):
    text = f"method: random\nrun_cap: 600\nparameters: {{x: {{{described}}}, other: {{min: 0.0, max: 1.0}}}}"
    values = [json.loads(trial.vars["x"]) for trial in read(tmp_path, text)[1]]
    assert len(values) == 600 and low <= min(values) < max(values) <= high
    assert statistics.median(values) == pytest.approx(median, rel=0.25)
    assert {type(value) for value in values} == {int if isinstance(step, int) else float}
    assert not step or not any(value % step for value in values)


@pytest.mark.parametrize(
    ("macro", "words"),
    [
        ("args", ["--amp=True", "--ema=False", "--lr=1e-5", "--opt={'b': None}"]),
        ("args_no_hyphens", ["amp=True", "ema=False", "lr=1e-5", "opt={'b': None}"]),
        ("args_no_boolean_flags", ["--amp", "--lr=1e-5", "--opt={'b': None}"]),
        ("args_no_equals", ["--amp", "True", "--ema", "False", "--lr", "1e-5", "--opt", "{'b': None}"]),
        ("args_append_hydra", ["+amp=True", "+ema=False", "+lr=1e-5", "+opt={'b': None}"]),
        ("args_override_hydra", ["++amp=True", "++ema=False", "++lr=1e-5", "++opt={'b': None}"]),
        ("args_json", ['{"amp": true, "ema": false, "lr": 1e-05, "opt": {"b": null}}']),
    ],
)
def test_macros_give_the_words_that_wandb_gives(tmp_path, macro, words):
    text = "parameters: {lr: {values: [1e-5]}, amp: {value: true}, ema: {value: no}, opt: {parameters: {b: {value: }}}}"
    command = f"\ncommand: ['${{env}}', '${{interpreter}}', '${{program}}', 7, '${{{macro}}}']"
    job, (trial,), notices = read(tmp_path, GRID + text + command)
    assert fill_words(job.command, {}, trial.words) == ["python3", "t.py", "7", *words] and not notices
    assert yaml.safe_load(trial.config_text)["lr"] == {"value": 1e-5}


@pytest.mark.parametrize(
    ("rule", "after", "factor"),
    [("min_iter: 5", 5, 3), ("max_iter: 27, s: 2", 3, 3), ("max_iter: 8, s: 9, eta: 2", 1, 2)],
)
def test_hyperband_becomes_early_stopping(tmp_path, rule, after, factor):
    job = read(
        tmp_path, f"{GRID}metric: {{name: acc, goal: maximize}}\nearly_terminate: {{type: hyperband, {rule}}}{ONE}"
    )[0]
    assert (job.metric, job.early_stop, job.early_stop_after, job.early_stop_factor) == ("max:acc", True, after, factor)


def test_what_is_not_done_is_named(tmp_path):
    text = "method: random\nrun_cap: 2\nmetric: {name: loss, target: 1}\nearly_stop: 3\ncommand: [t]\n"
    notices = read(tmp_path, text + "parameters: {lr: {distribution: log_uniform, min: 0.001, max: 0.1}}")[2]
    for words in ("`early_stop`, `metric.target`", "log_uniform_values", "only through wandb.config", "wandb.log"):
        assert words in notices


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("method: random\nparameters: {a: {min: 1, max: 9}}", "no `run_cap`"),
        ("method: custom" + ONE, "`method`"),
        ("program: t.py" + ONE, "`method`"),
        ("sweep: {method: grid, parameters: {a: {value: 1}}}", "inside another table"),
        (GRID + "job: a/b" + ONE, "`job`"),
        (GRID + "command: [t, '${arg}']" + ONE, "has no value"),
        (GRID + "command: python t.py" + ONE, "not a list of words"),
        (GRID + "metric: {name: a, goal: up}" + ONE, "`metric`"),
        (GRID + "metric: {name: , goal: maximize}" + ONE, "`metric`"),
        (GRID + "early_terminate: {type: hyperband, max_iter: 9}" + ONE, "when to stop"),
        (GRID + "parameters: {a: [1, 2]}", "not a table"),
        (GRID + "parameters: {a: {values: 1}}", "not a list"),
        (GRID + "parameters: {a: {min: 1}}", "no `max`"),
        (GRID + "parameters: {a: {min: 1, max: 3, q: 2}}", "`q` does not go with"),
        (GRID + "parameters: {a: {min: 0.1, max: 0.3}}", "a grid cannot have"),
        (GRID + "parameters: {a: {min: 1, max: 1000000000}}", "limit"),
        (GRID + "parameters: {a: {distribution: gamma}}", "no distribution `gamma`"),
        (GRID + "parameters: {a: {distribution: beta, a: 0}}", "out of range"),
        (GRID + "parameters: {a: {distribution: log_uniform, min: 1, max: 1000}}", "exponents"),
        (GRID + "parameters: {a: {values: [1, 2], probabilities: [1]}}", "do not fit"),
    ],
)
def test_what_cannot_be_done_is_refused(tmp_path, text, words):
    with pytest.raises(UsageError, match=words):
        read(tmp_path, text)


FILE = """
program: train.py
project: demo
method: random
run_cap: 2
metric: {name: acc, goal: maximize}
parameters:
  lr: {values: [0.25, 0.5]}
  text: {value: "it's $HOME"}
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - <${envvar:WHERE}>
  - ${args}
"""
TRAINER = """
import json, os, sys
config = json.load(open(os.environ["WANDB_SWEEP_PARAM_PATH"]))
lr = config["lr"]["value"]
assert sys.argv[1:] == ["<a b>", f"--lr={lr}", "--text=it's $HOME"] and os.environ["WANDB_PROJECT"] == "demo"
print(f"acc={lr} loss={lr}")
"""


def test_a_file_runs_as_it_is_and_is_not_needed_afterwards(client, host):
    client.write("sweep.yaml", FILE)
    client.write("train.py", TRAINER)
    client.write("offsite.toml", 'jobs.tune = { sweep = "sweep.yaml", env.WHERE = "a b" }')
    client.run("run", "tune", "--on", host.name, "--name", "s").check()
    assert [each["value"] for each in client.json("show", "s")] == [0.5, 0.25]
    (client.project / "sweep.yaml").unlink()
    assert "acc=" in client.run("resume", "s/00", "--sync").check().stdout
    client.run("rerun", "s").check()


def test_flags_and_job_keys_outrank_the_file(client):
    client.write("sweep.yaml", FILE)
    client.write("offsite.toml", 'jobs.j = { sweep = "sweep.yaml", per_target.local.metric = "loss" }')
    options = ["--name", "s", "--grid", "lr=3,1,2", "-o", 'command=["cat", "{{config}}"]']
    assert "wandb.config does not get" in client.run("run", "j", *options).check().stderr
    assert {each["metric"] for each in client.json("show", "s")} == {"loss"}
    assert json.loads(client.run("logs", "s/00").stdout) == {"lr": 3, "text": "it's $HOME"}
    client.write("offsite.toml", 'jobs.j = { command = "true", per_target.local.sweep = "sweep.yaml" }')
    client.run("run", "j").refused(2, "Pass it with --sweep")


def test_trials_in_one_folder_each_get_their_own_values(client):
    script = 'touch {{a}}; until [ -e 1 -a -e 2 ]; do sleep 0.05; done; cat "$WANDB_SWEEP_PARAM_PATH"'
    client.write("sweep.yaml", "method: grid\nparameters: {a: {values: [1, 2]}}")
    options = ["--name", "s", "--sweep", "sweep.yaml", "--in-place", "~/project", "--parallel", "2"]
    client.run("run", *options, "sh", "-c", script).check()
    assert [json.loads(client.run("logs", name).stdout)["a"]["value"] for name in ("s/00", "s/01")] == [1, 2]

"""`method: bayes`, with the real Optuna."""

import math
import statistics

from lab import BOARD, wait_until

from offsite.config.keys import Job
from offsite.config.sweeps.trials import read_sweep
from offsite.config.sweeps.value_text import as_texts
from offsite.operations.planning.bayes import Chooser, Outcome

FILE = """
method: bayes
run_cap: 5
metric: {name: score, goal: maximize}
parameters:
  x: {min: 0.0, max: 1.0}
command: [sh, trial.sh, "${args_no_equals}"]
"""
# A trial waits for a file with its number, or for `go`.
TRIAL = f"""
    echo $OFFSITE_RUN >> {BOARD}/starts
    until [ -e {BOARD}/go -o -e {BOARD}/${{OFFSITE_RUN##*/}} ]; do sleep 0.05; done
    echo score=$2
"""


def starts(lab):
    file = lab.board / "starts"
    return sorted(file.read_text().split()) if file.exists() else []


def write(client, text=FILE, trial=TRIAL):
    client.write("sweep.yaml", text)
    client.write("trial.sh", trial)


def test_later_samples_gather_near_the_best_and_away_from_failures(tmp_path):
    (tmp_path / "s.yaml").write_text(
        "method: bayes\nrun_cap: 60\nparameters:\n  lr: {distribution: log_uniform_values, min: 1e-8, max: 1}\n"
        "  net: {values: [{kind: a}, {kind: b}, {kind: c}]}\n  n: {distribution: q_normal, mu: 9, sigma: 3}"
    )
    chooser, outcomes = Chooser(read_sweep(tmp_path / "s.yaml", Job(seed=2**32))), []
    for _ in range(60):
        settings = as_texts(chooser.next_sample(outcomes))
        loss = abs(math.log10(float(settings["lr"])) + 6) if settings["net.kind"] == "b" else None
        outcomes.append(Outcome(settings, "cut_short" if loss is None else "finished", loss))
    losses = [each.loss for each in outcomes[30:] if each.loss is not None]
    assert len(losses) > 18 and statistics.median(losses) < 1  # at random, about 10 and 2


def test_trials_are_added_with_the_first_code_and_a_second_client_carries_on(lab, client, pool):
    write(client)
    command = ["run", "--on", "gpu-*", "--name", "s", "--parallel", "2", "--sweep", "sweep.yaml"]
    follower = client.spawn(*command)
    wait_until(lambda: len(starts(lab)) == 2, "the first trials")
    write(client, trial="exit 9")
    (lab.board / "01").touch()
    follower.wait_for("s/02 is added")
    follower.interrupt()
    assert "run the same command with --name s" in follower.wait().check(130).stderr
    assert [each["ended"] for each in client.json("ps", "s")] == [False, True, False]

    follower = client.spawn(*command)
    follower.wait_for("Rejoining s")
    (lab.board / "go").touch()
    follower.wait().check()
    assert starts(lab) == [f"s/0{number}" for number in range(5)]
    values = [each["value"] for each in client.json("show", "s")]
    assert values == sorted(set(values), reverse=True)
    assert (client.project / "offsite-results/s/04").is_dir()


def test_a_stop_ends_the_search_until_it_is_run_again(lab, client):
    write(client)
    options = ["run", "--name", "s", "--parallel", "2", "--sweep", "sweep.yaml", "--trials", "2", "--grid", "seed=1,2"]
    follower = client.spawn(*options)
    wait_until(lambda: len(starts(lab)) == 2, "the first trials")
    client.run("stop", "s").check()
    assert "s has only 2 of its 4 trials" in follower.wait().check(125).stderr
    (lab.board / "go").touch()
    client.run(*options[:-1], "seed=3").refused(2, "had other trials")
    client.run(*options).check()
    settings = [each["settings"] for each in client.json("ps", "s")]
    assert [each["seed"] for each in settings] == ["1", "2", "1", "2"]
    assert settings[0]["x"] == settings[1]["x"] != settings[2]["x"] == settings[3]["x"]


def test_hyperband_prunes_added_trials_and_the_search_grows_past_them(lab, client):
    """Each trial is worse than the one before, and only the first may finish."""
    trial = f"""
        echo $OFFSITE_RUN >> {BOARD}/starts; echo score=-${{OFFSITE_RUN##*/}}
        [ $OFFSITE_RUN = s/00 ] || sleep 600; echo score=1
    """
    write(client, FILE + "early_terminate: {type: hyperband, min_iter: 1, eta: 9}", trial)
    command = ["run", "--name", "s", "--parallel", "1", "--sweep", "sweep.yaml", "--trials"]
    assert "1 succeeded, 2 pruned" in client.run(*command, "3").check().stderr
    assert "1 succeeded, 4 pruned" in client.run(*command, "5").check().stderr
    assert starts(lab) == [f"s/0{number}" for number in range(5)]
    assert "place 5 of 5" in client.show("s/04")["message"]


def test_a_search_runs_in_a_hold_with_no_job_of_its_own(client, slurm):
    write(client, trial="echo score=$2")
    client.json("hold", "-d", "--on", "hpc", "--name", "dev", "--time", "5m")
    client.run("run", "--on", "dev", "--name", "s", "--sweep", "sweep.yaml").check()
    assert [each["hold"] for each in client.json("ps", "s")] == ["dev"] * 5 and len(slurm.calls("sbatch")) == 1
    client.run("stop", "dev").check()


def test_a_search_that_never_sees_its_metric_gives_up(client):
    write(client, trial="true")
    ended = client.run("run", "--name", "s", "--sweep", "sweep.yaml", "--trials", "50").check(125)
    assert "No trial has reported the metric" in ended.stderr and len(client.json("ps", "s")) == 4


def test_it_needs_a_following_client_a_metric_and_optuna(client):
    write(client)
    client.run("run", "-d", "--sweep", "sweep.yaml").refused(2, "cannot be detached")
    client.run("run", "--sweep", "sweep.yaml", "-o", "metric=").refused(2, "no `metric`")
    without = "import sys; sys.modules['optuna'] = None; import offsite; offsite.run(sweep='sweep.yaml')"
    assert "offsite[optuna]" in client.python(without).check(1).stderr
    assert client.json("ps") == []


def test_python_launches_every_trial_on_slurm(lab, client, slurm):
    write(client)
    (lab.board / "go").touch()
    launch = "offsite.run(sweep='sweep.yaml', name='s', on='hpc', time='2m', trials=2, parallel=1)"
    done = client.python(f"import offsite; {launch}; print([run.wait().state for run in offsite.runs('s')])").check()
    assert done.stdout == "['succeeded', 'succeeded']\n"


def test_an_interrupted_pipeline_step_gets_all_its_trials(lab, client, host):
    write(client)
    job = f'jobs.tune = {{ sweep = "sweep.yaml", on = "{host.name}", name = "s", trials = 2, parallel = 1 }}'
    client.write("offsite.toml", job + '\npipelines.p.steps = [{ job = "tune" }]')
    client.run("pipeline", "p", "-d").refused(2, "needs this machine")
    follower = client.spawn("pipeline", "p")
    follower.wait_for("This command adds trials")
    follower.interrupt()
    follower.wait().check(130)
    (lab.board / "go").touch()
    client.wait_for_state("s/00", "succeeded")
    client.run("pipeline", "p").check()
    assert starts(lab) == ["s/00", "s/01"]

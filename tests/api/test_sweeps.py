"""Sweeps and comparisons as objects."""

import json

import pytest
from api.programs import run_program
from sweeps.test_bayes import write

TRIAL = "echo epoch 1 loss={{lr}} acc=0.{{seed}}; echo {{lr}} > outputs/lr; [ {{lr}}$OFFSITE_ATTEMPT != 31 ]"


@pytest.mark.parametrize("kind", ["ssh", "slurm", "gce"])
def test_a_sweep_is_resumed_grown_found_again_repeated_and_removed(request, kind):
    site = request.getfixturevalue(f"{kind}_site")
    launch = f"offsite.sweep({TRIAL!r}, name='s', metric='loss', on={site.target!r}, gpus=0, vars=dict(seed=1)"
    run_program(
        site.client,
        f"""
        sweep = {launch}, grid=dict(lr=[3, 2])).wait()
        assert repr(sweep) == "<Sweep s: 1 failed, 1 succeeded>" and (sweep.state, sweep.ended) == ("failed", True)
        assert sweep.resume().wait().state == "succeeded"
        assert [trial.info()["attempt"] for trial in sweep] == [2, 1]

        grown = {launch}, grid=dict(lr=[3, 2, 1]))
        assert [trial.settings["lr"] for trial in grown] == [3, 2, 1] and grown[:2] == list(sweep)
        assert sweep.wait().best() == grown[2] and len(sweep) == 3 and sweep.best("max:loss").name == "s/00"
        """,
    )
    run_program(
        site.client,
        """
        sweep = offsite.get_sweep("s").tag("a").note("why")
        assert offsite.runs(tag="a", grep="why") == list(sweep)
        assert [path.read_text() for path in sorted(sweep.pull().glob("*/outputs/lr"))] == ["3\\n", "2\\n", "1\\n"]
        sweep[0].remove()
        again = sweep.rerun(name="t").wait()
        assert [trial.logs() for trial in again] == [trial.logs() for trial in sweep] and len(again) == 2
        sweep.remove()
        assert offsite.runs() == list(again)
        """,
    )


def test_what_is_no_sweep_is_refused_and_a_replaced_sweep_leaves_its_successor_alone(client):
    run_program(
        client,
        """
        live = offsite.run(HELD, name="one")
        assert refusal(offsite.sweep, "true", name="one", replace=True) == "no_trials" and not live.ended
        assert refusal(offsite.get_sweep, "one") == "no_sweep"
        live.remove(force=True)

        old = offsite.sweep("echo 1 > outputs/n", grid=dict(a=[1]), name="s").wait()
        assert refusal(offsite.get_sweep, "s/00") == "no_sweep"
        assert (refusal(old.best), refusal(old.best, "loss")) == ("no_metric", "no_winner")
        assert (old.pull("there") / "00/outputs/n").exists() and os.path.isdir("there/00")

        new = offsite.sweep(HELD, grid=dict(a=[1, 2]), name="s", fresh=True, parallel=1)
        assert refusal(old.remove, force=True) == refusal(old.stop) == "no_run"
        assert refusal(new.wait, 0.1) == "timeout" and refusal(new.remove) == "live"
        assert not new.ended and new.stop().state == "stopped"
        """,
    )


def test_a_bayes_sweep_has_all_its_trials(lab, client):
    write(client)
    lab.open_gate()
    run_program(
        client,
        """
        assert len(offsite.plan(sweep="sweep.yaml")["trials"]) >= 1 and not offsite.runs()
        sweep = offsite.sweep(sweep=pathlib.Path("sweep.yaml"), trials=3).wait()
        assert len(sweep) == 3 and sweep.state == "succeeded"
        assert sweep.best().settings["x"] == max(trial.settings["x"] for trial in sweep)
        """,
    )


def test_metrics_and_comparisons_have_the_figures_of_the_command(client, host):
    printed = run_program(
        client,
        f"""
        import pandas
        sweep = offsite.sweep({TRIAL!r}, grid=dict(lr=[0.5, "nan"], seed=[1, 3]), name="s", on="gpu-1").wait()
        with said() as notices:
            print(json.dumps(sweep[0].metrics()))
            compared = offsite.compare(sweep[:2], "s/02", sweep[3].pull(), metric=["loss", "max:acc"])
        assert not notices
        frame = pandas.DataFrame(compared)
        assert frame.equals(compared.to_pandas()) and frame.seed.dtype == int and frame.loss.dtype == float
        assert list(frame.lr) == ["0.5", "0.5", "nan", "nan"] and list(frame.loss.isna()) == [False, False, True, True]
        print(",".join(frame.columns))

        means = sweep.compare("acc", mean_over="seed")
        assert [(row["name"], row["acc_mean"], row["acc_n"]) for row in means][0] == ("s/00,s/01", 0.2, 2)
        with said() as notices:
            assert sweep[0].metrics(["los"]) == dict(los=dict(last=None, best=None, count=0))
        assert "Did you mean `loss`?" in notices[0]
        assert refusal(sweep.compare, mean_over="sed") == "no_setting" and refusal(offsite.compare, []) == "no_run"
        assert refusal(offsite.compare, sweep, metric="max:") == refusal(offsite.compare, 3) == "bad_argument"
        """,
    ).stdout.splitlines()
    assert json.loads(printed[0]) == client.json("compare", "s/00")[0]["metrics"] != {}
    table = client.run("compare", "s", "--metric", "loss", "--metric", "max:acc", "--csv").check()
    assert printed[1] == table.stdout.splitlines()[0]


def test_no_column_hides_another_and_a_thinned_curve_says_so(client):
    run_program(
        client,
        """
        job = "seq 2000 | sed 's/.*/step & acc=& acc_best=7/' # {{name}} {{version}}"
        sweep = offsite.sweep(job, grid=dict(version=["1.1", "1.10"])).wait()
        row = sweep.compare(["max:acc", "acc_best"])[1]
        assert (row["version"], row["acc.best"], row["acc_best"]) == ("1.10", 2000, 7)
        with said() as notices:
            curve = sweep[0].curve("acc")
        assert curve[0] == dict(step=1, acc=1) and curve[-1] == dict(step=2000, acc=2000)
        assert f"This curve has {len(curve)} of the 2,000 readings of `acc`." in notices
        """,
    )

"""Early stopping on a real small model: the GPU time that it saves, and whether it still finds the best trials."""

import json
import math
import random
import re
import sys
from collections import Counter
from pathlib import Path

from lab import PYTHON, Lab

from .measure import _verdict, duration

TRIALS, GPUS = 81, 2
AFTER, FACTOR = 3, 3  # offsite's defaults, which Optuna is given too
BEST = 3


def sample(seed):
    chance = random.Random(seed)
    return [
        {
            "lr": 10 ** chance.uniform(-4, -1),
            "decay": 10 ** chance.uniform(-4, 0),
            "momentum": 1 - 10 ** chance.uniform(-2, -0.3),
            "width": chance.choice([32, 64, 128, 256]),
            "init": seed,
        }
        for _ in range(TRIALS)
    ]


def early_stopping(repeats=5):
    """Each of the `repeats` is a seed, which draws the trials and their first weights."""
    with Lab() as lab:
        host, client = lab.add_host("gpu-1", gpus=GPUS), lab.client()
        client.write("train.py", (Path(__file__).with_name("peers") / "language_model.py").read_bytes())
        client.write("letters.bin", _letters())
        seconds, reports, found = Counter(), Counter(), Counter()
        for seed in range(repeats):
            client.write("trials.json", json.dumps(sample(seed)))
            whole, curves = _sweep(client, host, f"whole-{seed}")
            stopped, parts = _sweep(client, host, f"stopped-{seed}", "--early-stop")
            assert all(part == curve[: len(part)] for part, curve in zip(parts, curves, strict=True))
            winner = next(number for number, trial in enumerate(stopped) if trial["rank"] == 1)
            optuna_reports, optuna_winner = _with_optuna(curves)
            seconds.update(whole=_gpu_seconds(host, f"whole-{seed}"), ours=_gpu_seconds(host, f"stopped-{seed}"))
            reports.update(whole=sum(map(len, curves)), ours=sum(map(len, parts)), optuna=optuna_reports)
            found.update(ours=_is_among_best(whole[winner]), optuna=_is_among_best(whole[optuna_winner]))
            print(f"After seed {seed}: {seconds['ours']:.0f} of {seconds['whole']:.0f} s", file=sys.stderr)
    share, needed = seconds["ours"] / seconds["whole"], math.ceil(repeats * 4 / 5)
    what = f"GPU time of {TRIALS} trials with `--early-stop`, mean of {repeats} seeds"
    ours, whole = (duration(seconds[key] / repeats) for key in ("ours", "whole"))
    yield what, ours, f"without: {whole}", f"{share:.2f}", "0.33", _verdict(share <= 1 / 3)
    ours, theirs = (f"{reports[key] / reports['whole']:.0%}" for key in ("ours", "optuna"))
    ratio = reports["ours"] / reports["optuna"]
    yield "The share of the training steps that ran", ours, f"Optuna, same curves: {theirs}", f"{ratio:.2f}", "", ""
    ours, theirs, goal = (f"{count} of {repeats}" for count in (found["ours"], found["optuna"], needed))
    what = f"The winner is among the true best {BEST}"
    yield what, ours, f"Optuna, same curves: {theirs}", "", goal, _verdict(found["ours"] >= needed)


def _letters():
    """Python's own manual, with a number for each character."""
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics.values()).split()).lower().encode("ascii", "ignore")
    return bytes(map(sorted(set(text)).index, text))


def _sweep(client, host, name, *options):
    """Each trial's place in the ranking, and its curve."""
    options = ["--on", host.name, "--name", name, "--sweep", "trials.json", "--metric", "val_loss", *options]
    client.detach(*options, "--env", "OMP_NUM_THREADS=1", PYTHON, "train.py", "{{flags}}")
    client.run("wait", name, timeout=1800).check()
    logs = client.run("logs", name).check().stdout.split("==> ")[1:]
    curves = [list(map(float, re.findall(r"val_loss=(\S+)\n", log))) for log in logs]
    return sorted(client.json("show", name), key=lambda trial: trial["name"]), curves


def _gpu_seconds(host, name):
    """From the moment that a trial is given its GPU until its end is recorded, so start-up and grace count too."""
    attempts = list(host.path("~/.offsite/projects").glob(f"*/runs/{name}+*/attempts/*"))
    assert len(attempts) == TRIALS
    moments = (
        [json.loads((each / file).read_text())["at"] for file in ("started.json", "end.json")] for each in attempts
    )
    return sum(ended - started for started, ended in moments)


def _is_among_best(trial):
    return bool(trial["rank"]) and trial["rank"] <= BEST


def _with_optuna(curves):
    """How many reports it lets the trials make, one trial after another and stopping each at once, and its winner."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=AFTER, reduction_factor=FACTOR)

    def objective(trial):
        for step, value in enumerate(curves[trial.number], 1):
            trial.report(value, step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return value

    study = optuna.create_study(pruner=pruner)
    study.optimize(objective, n_trials=len(curves))
    return sum(len(trial.intermediate_values) for trial in study.trials), study.best_trial.number

"""What is read from logs and files. The trainers are real: Keras's output was captured, and the others run here."""

import json
import math
import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lab import PYTHON

from offsite.operations.metrics.settings import settings_in
from offsite.shared.metrics import series
from offsite.shared.metrics.in_files import names_in_file
from offsite.shared.metrics.in_logs import likeliest_first, names_in_log
from offsite.shared.metrics.series import Series
from offsite.shared.metrics.sources import existing

HERE = Path(__file__).parent
KERAS = HERE / "keras-3.16"


def read(name, *paths, attempts=None, is_finished=True):
    sources = existing(map(str, paths), paths[0].suffix in (".log", ".txt"), is_finished)
    return Series(name, attempts or len(paths)).updated(sources)


def curve(name, *paths, **options):
    found = read(name, *paths, **options).curve(1000)
    return found["axis"], [at for _, at, _ in found["points"]], [value for _, _, value in found["points"]]


def names(path):
    return likeliest_first((names_in_log if path.suffix in (".log", ".txt") else names_in_file)(path.read_bytes()))


@pytest.fixture
def write(tmp_path):
    def write(name, *lines, end="\n"):
        (tmp_path / name).write_bytes(("\n".join(lines) + end).encode("utf-8", "surrogateescape"))
        return tmp_path / name

    return write


def test_real_trainers_are_read_as_they_themselves_count(tmp_path):
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
    subprocess.run([PYTHON, HERE / "trainers.py"], cwd=tmp_path, env=env, check=True)

    def truth(trainer, name):
        return pytest.approx(json.loads((tmp_path / f"{trainer}.json").read_text())[name], rel=0.005)

    tqdm, lightning, rich, trainer = (tmp_path / f"{name}.log" for name in ("tqdm", "lightning", "rich", "trainer"))
    assert curve("loss", tqdm)[::2] == ("epoch", truth("tqdm", "loss"))
    assert names(tqdm) == ["loss", "lr"]

    assert curve("val_loss", lightning) == ("epoch", [1, 2, 3], truth("lightning", "val_loss"))
    assert curve("val_acc", lightning) == ("epoch", [1, 2, 3], [0.5] * 3)
    assert curve("train/loss", lightning) == ("epoch", [n / 4 for n in range(1, 13)], truth("lightning", "train/loss"))
    assert curve("test_loss", lightning)[2] == truth("lightning", "test_loss")
    assert not any(read(name, lightning).summary()["is_mixed"] for name in ("train/loss", "val_loss"))
    assert set(names(lightning)) == {"train/loss", "val_loss", "val_acc", "test_loss"}
    table = tmp_path / "rich/version_0/metrics.csv"
    assert curve("val_loss", table) == ("step", [3, 7, 11], truth("rich", "val_loss"))
    assert set(names(table)) == {"train/loss", "val_loss", "val_acc", "test_loss"}
    # Without a terminal, the rich bar is drawn once, at the end.
    assert curve("val_loss", rich)[2] == pytest.approx(curve("val_loss", table)[2][-1:], abs=0.001)

    assert curve("loss", trainer) == ("epoch", [0.5, 1, 1.5, 2, 2.5, 3], truth("trainer", "loss"))
    assert curve("eval_loss", trainer) == ("epoch", [1, 2, 3], truth("trainer", "eval_loss"))
    assert set(names(trainer)[:3]) == {"loss", "eval_loss", "train_loss"}


@pytest.mark.parametrize("file", ["bars.txt", "lines.txt", "history.csv"])
def test_keras_is_read_as_its_history_has_it(file):
    history = json.loads((KERAS / "history.json").read_text())
    assert set(names(KERAS / file)) == set(history)
    for name, values in history.items():
        epochs = [0, 1, 2] if file.endswith(".csv") else [1, 2, 3]
        assert curve(name, KERAS / file) == ("epoch", epochs, pytest.approx(values, abs=0.0001))


def test_plain_prints(write):
    log = write(
        "a.log",
        "step 1: loss 1, val_loss 9",
        "\x1b[1mloss\x1b[0m=\x1b[32m2.0\x1b[0m\r",
        "loss=9\rloss=8\rloss=3e0",
        "{'loss': '4', 'train/loss': 9, \"loss\": 5.}",
        "\udcff --loss=9 loss_scale=9 loss is high, loss information",
        "loss: tensor(6.0) | loss | -inf",
    )
    assert curve("loss", log)[2] == [1, 2, 3, 4, 5, 6, -math.inf]


@pytest.mark.parametrize(
    ("line", "axis"),
    [
        ("step {} loss 0.5", "step"),
        ("iter {}: loss 0.5, time 3.1ms", "step"),
        ("12/31/2026 INFO Step [{}/100] max_step=7 loss: 0.5", "step"),
        ('{{"loss": 0.5, "global_step": {}, "epoch": 0}}', "step"),
        ("Epoch: [0][{}/500] loss 0.5 (0.6)", "step"),
        ("--- step {} ---\nloss=0.5", "step"),
        ("Epoch {}/100\nloss=0.5 time/step=3", "epoch"),
    ],
)
def test_steps_and_epochs_are_known(write, line, axis):
    assert curve("loss", write("a.log", *map(line.format, (10, 20, 30)))) == (axis, [10, 20, 30], [0.5] * 3)


@pytest.mark.parametrize(
    ("printed", "values"),
    [
        ("x=1,234,500 x 12,345.6, x=1,y=2", [1234500, 12345.6, 1]),
        ("x=900k x=1.1M x=2B x 20ms x=3MB x=95%", [9e5, 1.1e6, 2e9, 20, 3, 95]),
        ("x=tensor([0.5], device='cuda:0') x: 1.", [0.5, 1]),
        ("x=0,51 x 1.2.3 x 00:01:21 x: 2d_focal saved m,x=0.12.ckpt m,x=1e-5.pt m,x=5.pt", []),
        ('x=3\n  File "a.py", line 9, in f\n    x = 1 - dice(y)\n  File "<string>", line 1, in g\nx=4', [3, 4]),
        ('[rank0]:   File "a.py", line 9, in f\n[rank0]:     x = 0.5 * y', []),
    ],
)
def test_a_number_is_read_whole_or_not_at_all(write, printed, values):
    assert curve("x", write("a.log", printed))[2] == values


def test_a_word_such_as_val_makes_another_metric(write):
    log = write("a.log", "train loss 1, val   loss 2, best val loss 3", "INFO loss 4, interval loss 5", "val", "loss 6")
    assert [curve(name, log)[2] for name in ("loss", "val loss", "best val loss")] == [[4, 5, 6], [2], [3]]
    assert read("loss", log).summary()["longer_names"] == ["val loss", "train loss", "best val loss"]


@pytest.mark.parametrize(
    ("draws", "values"),
    [
        ("\r 1%| | {0}/4 [00:01<00:01, 2it/s]loss=0.5\n", [0.5] * 3),
        ("\rloss 0.{0}:  1%| | {0}/4 [00:01<00:01, 2it/s]" * 2, [0.1, 0.2, 0.3]),
        ("\r 1%| | {0}/4 [00:01<00:01, 2it/s, shape=[2], loss=0.5]saved\n", [0.5]),
    ],
)
def test_a_metric_before_inside_and_after_a_bar(write, draws, values):
    assert curve("loss", write("a.log", "".join(map(draws.format, (1, 2, 3)))))[2] == values


@pytest.mark.parametrize(
    ("lines", "is_mixed"),
    [
        ([f"03:00:01,123 [rank{rank}] step {step} loss=1" for step in (1, 2) for rank in (0, 1)], True),
        (["Epoch: [0][ 1/9] loss 1", "Epoch: [0][ 9/9] loss 1", "Test: [1/2] loss 1"], True),
        ([f"fold {fold} epoch {epoch} loss=1" for fold in (0, 1) for epoch in (1, 2)], True),
        (["step 1 loss=1", "step 2 loss=1", "done at step 2, loss=1", "wandb: loss 1"], False),
        ([f"epoch {epoch} loss=1" for epoch in (1, 1, 2, 2)], False),
    ],
)
def test_series_that_share_a_name_are_noticed(write, lines, is_mixed):
    assert read("loss", write("a.log", *lines)).summary()["is_mixed"] == is_mixed


def test_prose_and_settings_are_not_taken_for_metrics(write):
    prose = ["Python 3.11 on 2 nodes", "batch_size: 32", "Error: 404", "took 3.5 seconds", "Total params: 4"]
    lines = [f"step {n}: train loss 4.{n}, val loss 5.{n}, gap={n}" for n in (1, 2)]
    assert names(write("a.log", *prose, *lines, "final=0.5")) == ["train loss", "val loss", "gap", "final"]


def test_a_resumed_attempt_replaces_the_steps_that_it_repeats(write):
    def attempt(number, steps):
        return write(f"{number}.log", *(f"step {step} loss={number}" for step in steps))

    assert curve("loss", attempt(1, range(6)), attempt(2, [3, 4]))[1:] == ([0, 1, 2, 3, 4], [1, 1, 1, 2, 2])
    logs = attempt(1, range(5000)), write("quiet.log"), attempt(2, range(4000, 9000)), attempt(3, range(3000, 3500))
    summary = read("loss", *logs).summary()
    assert [summary[key] for key in ("count", "lowest", "highest", "last")] == [3500, 1, 3, 3]
    # Nor does a setting.
    logs = (write(f"{number}.log", "Namespace(epoch=100)", f"loss={number}") for number in (1, 2))
    assert curve("loss", *logs)[2] == [1, 2]
    # Steps that start over by themselves do not say what was repeated.
    assert curve("loss", attempt(1, [0, 1, 2] * 2), attempt(2, [0]))[::2] == (None, [1] * 6 + [2])
    assert curve("loss", write("1.log", "loss=1"), write("2.log", "loss=2"))[2] == [1, 2]


def test_a_resumed_bar_that_counts_from_zero_again_is_put_in_its_place(write):
    def attempt(number, total, last):
        draws = (f"\r 1%| | {n}/{total} [00:01<00:01, 2it/s, loss={number}.{n}]" for n in range(1, last + 1))
        return write(f"{number}.log", "".join(draws), end="")

    assert curve("loss", attempt(1, 5, 4), attempt(2, 3, 3))[1:] == ([1, 2, 3, 4, 5], [1.1, 1.2, 2.1, 2.2, 2.3])


def test_files_as_they_are_found(write):
    table = write(
        "a.csv", '\ufeff"step", "loss",note\r', '1,0.5,"a,b"\r', "2,,\r", "3,nan,\r", "4,0.25,\r", "5,0.1", end=""
    )
    for is_finished in (False, True):
        assert str(curve("loss", table, is_finished=is_finished)) == "('step', [1.0, 3.0, 4.0], [0.5, nan, 0.25])"
    assert curve("loss", write("b.csv", "loss", "1", "2.5", end=""), is_finished=False)[2] == [1]
    assert curve("loss", write("b.csv", "loss", "1", "2.5", end=""))[2] == [1, 2.5]
    assert curve("loss", write("a.tsv", "epoch\tloss", "1\t3", "loss\tepoch", "2\t2")) == ("epoch", [1, 2], [3, 2])

    rows = [
        '{"step": 1, "eval": {"loss": 2}}',
        "[]",
        '{"step": 2, "eval.loss": NaN}',
        '{"eval.loss": null, "ok": true}',
    ]
    lines = write("a.jsonl", *rows, '{"step": 3, "eval": {"loss": 1}', end="")
    assert str(curve("eval.loss", lines)) == "('step', [1.0, 2.0], [2.0, nan])"
    assert names(lines) == ["eval.loss"]

    appended = write("c.csv", "step,loss", "1,1", "2,1", "3,1", "2,2", "3,2")
    assert curve("loss", appended, attempts=2)[1:] == ([1, 2, 3], [1, 2, 2])
    assert curve("loss", appended, attempts=1)[2] == [1, 1, 1, 2, 2]


@pytest.mark.parametrize(
    "content",
    [
        "sep=;\nstep;loss\n1;0,5\n2;2",
        '#{"t_start": 1.5, "env_id": "A"}\nstep,loss,t\n1,0.5,0\n2,2,0',
        "# step,loss\n1,0.5\n2,2",
        "Results\nlr,0.1\n\nstep,loss\n1,0.5\n2,2",
        "train,step,loss\ntrain,1,0.5\nval,,\ntrain,2,2",
        'step,loss\n1,"tensor(0.5, grad_fn=<A>)"\n2,np.float32(2.0)',
        '[\n{"step": 1, "loss": 0.5},\n{"step": 2, "loss": "2%"}\n]',
    ],
)
def test_files_as_people_and_tools_write_them(write, content):
    assert curve("loss", write("a.csv", content)) == ("step", [1, 2], [0.5, 2])


def test_a_long_curve_is_thinned_and_keeps_what_is_notable(write):
    special = {1234: "-5", 4321: "99", 7777: "nan"}
    found = read("loss", write("a.log", *(f"step {n} loss={special.get(n, 1)}" for n in range(10_000))))
    steps = [at for _, at, _ in found.curve(100)["points"]]
    assert 50 < len(steps) <= 104 and {0, *special, 9999} <= set(steps) and steps == sorted(steps)
    assert found.summary()["count"] == 10_000 and len(json.dumps(vars(found))) < 20_000


def test_reading_goes_on_after_a_deadline_and_starts_again_when_the_file_is_written_anew(write, monkeypatch):
    monkeypatch.setattr(series, "PIECE_BYTES", 32)
    sources = existing([str(write("a.csv", "step,loss", *(f"{n},1" for n in range(50))))], False, False)
    found = Series("loss", 1).updated(sources, deadline=0)
    assert 0 < found.summary()["count"] < 50 and not found.is_complete
    found = found.updated(sources)
    assert found.summary()["count"] == 50 and found.is_complete

    sources = existing([str(write("a.csv", "acc,loss,step", *(f"0,2,{n}" for n in range(60))))], False, False)
    assert [found.updated(sources).summary()[key] for key in ("count", "lowest")] == [60, 2]


@settings(max_examples=60, deadline=None, database=None)
@given(st.sampled_from(["bars.txt", "history.csv"]), st.lists(st.floats(0, 1), max_size=6), st.integers(200, 900))
def test_reading_a_file_as_it_grows_gives_what_reading_it_at_once_does(tmp_path_factory, file, shares, piece):
    content, path = (KERAS / file).read_bytes(), tmp_path_factory.mktemp("growing") / file
    grown = Series("loss", 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(series, "PIECE_BYTES", piece)
        for share in [*sorted(shares), 1]:
            path.write_bytes(content[: round(share * len(content))])
            grown = grown.updated(existing([str(path)], file.endswith(".txt"), False))
            vars(grown).update(json.loads(json.dumps(vars(grown))))
    whole = read("loss", KERAS / file)
    assert (grown.summary(), grown.curve(99)) == (whole.summary(), whole.curve(99))


def test_settings_in_a_command():
    words = "python -u t.py cfg.py --lr 1 --amp --layers 1 -2 +a.b=x --set k=v --lr=3e-4 --tag a --tag b"
    assert settings_in(words.split()) == {
        "command": "python t.py cfg.py",
        "u": "true",
        "lr": "3e-4",
        "amp": "true",
        "layers": "1 -2",
        "a.b": "x",
        "set": "true",
        "k": "v",
        "tag": "a b",
    }

import itertools

import pytest

from offsite.agent.requests import metrics


def test_readings_are_found_as_trainers_print_them(tmp_path, monkeypatch):
    lines = [
        b"step 1: loss 1, val_loss 9",
        b"\x1b[1mloss\x1b[0m=\x1b[32m2.0\x1b[0m\r[00:01, loss=3e0]\r",
        b"{'loss': '4', 'train/loss': 9, \"loss\": 5.}",
        b"\xff --loss=9 loss_scale=9 loss is high, loss information",
        b"loss: tensor(6.0) | loss | -inf",
    ]
    (tmp_path / "log").write_bytes(b"\n".join(lines))
    monkeypatch.setattr(metrics, "_PIECE_BYTES", 64)
    assert list(metrics.read_metric(str(tmp_path / "log"), "min:loss")) == [1, 2, 3, 4, 5, 6, float("-inf")]
    monkeypatch.setattr(metrics, "SCAN_BYTES", 40)
    assert list(metrics.read_metric(str(tmp_path / "log"), "loss")) == [6, float("-inf")]


@pytest.mark.parametrize("count", [1, 9, 10, 11, 10_000])
def test_a_series_is_thinned_evenly_and_ends_with_the_latest(count):
    values = metrics.thinned(iter(range(count)), 10)
    assert min(count, 5) <= len(values) <= 10
    assert (values[0], values[-1]) == (0, count - 1)
    assert len({later - earlier for earlier, later in itertools.pairwise(values[:-1])}) <= 1
    assert metrics.thinned(iter(range(count)), 1) == [count - 1]

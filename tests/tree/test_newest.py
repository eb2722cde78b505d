"""Which saved file or folder counts as the newest whole one."""

import io
import json
import os
import struct
import zipfile

import pytest
from tree.helpers import write

from offsite.shared.tree.newest import first_whole, is_truncated, newest_first, saved_at


def archive(size):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        file.writestr("data", bytes(size))
    return buffer.getvalue()


def tensors(size):
    header = json.dumps({"__metadata__": {}, "w": {"data_offsets": [0, size]}}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(size)


def pick(folder, files, doubt=True):
    """`files` are written a second apart."""
    write(folder, files)
    for second, path in enumerate(files, 1000):
        os.utime(folder / path, (second, second))
    ordered = newest_first([saved_at(each.name, str(each)) for each in folder.iterdir()])
    chosen, passed = first_whole(ordered, {}, doubt)
    return chosen and chosen.path, list(passed)


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.pt", archive(99)), ("a.safetensors", tensors(99)), ("a.json", b'{"log": [{"loss": NaN}, {"a": "b"}]}')],
)
def test_a_file_that_stops_anywhere_shows_it(tmp_path, name, content):
    for length in range(9, len(content) + 1):
        write(tmp_path, {name: content[:length]})
        assert is_truncated(str(tmp_path / name)) is (length < len(content)), length


@pytest.mark.parametrize("content", ['{"a": 1}\n{"a": 2}\n', "{'a': 1}", "", "text"])
def test_other_text_under_the_name_of_json_is_not_taken_for_cut(tmp_path, content):
    write(tmp_path, {"a.json": content})
    assert not is_truncated(str(tmp_path / "a.json"))


WHOLE = {"c1/model.safetensors": tensors(500), "c1/optimizer": bytes(900), "c1/state.json": "{}"}
CUT = {
    "missing file": {**WHOLE, "c2/model.safetensors": tensors(500)},
    "temporary name": {**WHOLE, "c2/.tmpAb3x": tensors(500)[:99]},
    "short last file": {**WHOLE, "c2/model.safetensors": tensors(500), "c2/state.json": "{}", "c2/optimizer": "x"},
    "short by format": {**WHOLE, "c2/model.safetensors": tensors(500)[:-1], "c2/optimizer": "", "c2/state.json": "{}"},
    "archive": {"c1": archive(500), "c2": archive(500)[:-9]},
    "raw": {"c1": bytes(500), "c2": bytes(250)},
    "empty": {"c1": "x", "c2": ""},
}


@pytest.mark.parametrize("case", CUT)
def test_a_cut_one_is_passed_over(tmp_path, case):
    assert pick(tmp_path, CUT[case]) == ("c1", ["c2"])


SECOND = {path.replace("c1", "c2"): content for path, content in WHOLE.items()}
GOOD = {
    "smaller, and whole by its format": {"c1": archive(5000), "c2": archive(5)},
    "slightly smaller": {"c1": bytes(500), "c2": bytes(490)},
    "smaller than another kind of file": {"best": bytes(500), "c2": bytes(5)},
    "all empty": {"c1": "", "c2": ""},
    "an earlier one evaluated later": {**WHOLE, **SECOND, "c1/scores.csv": "1"},
    "one earlier one with more": {
        **{p.replace("c1", "c0"): c for p, c in WHOLE.items()},
        **WHOLE,
        "c1/x": "",
        **SECOND,
    },
    "fewer ranks": {"c1/rank0": "x", "c1/rank1": "x", "c2/rank0": "x"},
    "another layout": {"c1/rng_0": "x", "c1/rng_1": "x", "c2/rng": "x"},
    "steps in inner names": {"c1/step1/model": "x", "c2/step2/model": "x"},
    "a trace that is never closed": {"c1/trace.json": "[1,", "c2/trace.json": "[1,"},
}


@pytest.mark.parametrize("case", GOOD)
def test_a_good_one_is_taken(tmp_path, case):
    assert pick(tmp_path, GOOD[case]) == ("c2", [])


def test_the_last_of_a_job_that_finished_may_hold_less(tmp_path):
    assert pick(tmp_path, CUT["missing file"], doubt=False) == ("c2", [])


def test_a_link_shares_the_verdict_of_what_it_leads_to(tmp_path):
    (tmp_path / "most-recent").symlink_to("c2")
    assert pick(tmp_path, CUT["missing file"]) == ("c1", ["c2"])

import shlex
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offsite.config.backends import built_in
from offsite.config.directives import read_script
from offsite.config.documents import parse_toml
from offsite.config.files import written_keys
from offsite.config.flags import parse_overrides
from offsite.config.keys import GpuRequest
from offsite.config.units import format_duration, format_size, parse_duration, parse_gpus, parse_size
from offsite.config.values import read_value
from offsite.operations.inputs.env_files import read_env_file
from offsite.shared.errors import UsageError

quick = settings(max_examples=60, deadline=None, database=None)
NEAR_VALID = st.text("0123456789 .,:-=[]{}\"'\\#\nhmsgbae_*²", max_size=14) | st.text(max_size=8)


def test_durations():
    written = ["45s", "1d12h", "12:00:00", "2-0:00:01", "1 Hour 30 min", "1.5H", "1 day, 2 hours and 1s"]
    assert [parse_duration(each) for each in written] == [45, 129600, 43200, 172801, 5400, 5400, 93601]
    assert [format_duration(each) for each in (0, 59.6, 200, 3605, 129661)] == ["0s", "1m", "3m20s", "1h", "1d12h"]
    for ambiguous in ["29", 29, "01:00", "1h30", "1,5h", "-1h", "1:99:00", "2 months", ""]:
        with pytest.raises(UsageError):
            parse_duration(ambiguous)


def test_sizes_and_gpus():
    assert {parse_size(each) for each in ["32gb", "32G", "32 GiB", "32768MB", "32GB/s"]} == {32 * 2**30}
    assert [format_size(each) for each in (0, 1023, 1536, 2**30)] == ["0 B", "1023 B", "1.5 KB", "1 GB"]
    requests = {0: (0,), "ALL": ("all",), "L4": (1, "l4"), "a100:4": (4, "a100"), "4090": (1, "4090")}
    assert [parse_gpus(each) for each in requests] == [GpuRequest(*each) for each in requests.values()]
    for wrong in ["-1", "1.5", "0,1", "a100:", "a100:0", "a100:x", True, "a;b"]:
        with pytest.raises(UsageError):
            parse_gpus(wrong)


@quick
@given(st.integers(0, 400), st.integers(0, 59), st.integers(0, 59), st.integers(0, 2**50))
def test_spellings_of_one_amount_agree(hours, minutes, seconds, size):
    total = hours * 3600 + minutes * 60 + seconds
    assert parse_duration(f"{hours}:{minutes:02}:{seconds:02}") == total
    assert parse_duration(f"{hours} Hours {minutes}min{seconds} s") == total
    assert 0.95 * total <= parse_duration(format_duration(total)) <= total
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.05)


@quick
@given(st.recursive(NEAR_VALID | st.integers() | st.booleans(), lambda x: st.lists(x) | st.dictionaries(NEAR_VALID, x)))
def test_any_value_of_any_key_is_read_or_refused_and_never_crashes(value):
    for kind in written_keys(built_in().values()).values():
        with suppress(UsageError):
            read_value(value, kind)
    with suppress(UsageError):
        assert "a" in parse_toml(f"a = {value}", "file")


@quick
@given(NEAR_VALID)
def test_an_override_of_a_variable_keeps_its_text(text):
    assert parse_overrides([f"env.A={text}", f"vars.a.b={text}"]) == {"env": {"A": text}, "vars": {"a.b": text}}


def test_env_files(tmp_path):
    path = tmp_path / "vars.env"
    lines = ["# note", "", "export A=1", " B = two words # note", 'C="x\\"y # z"', "D='$A", "b'", "E=", "F=a#b=c"]
    path.write_text("\r\n".join([*lines, '$env:G = "C:\\data"']), encoding="utf-16")
    expected = {"A": "1", "B": "two words", "C": 'x"y # z', "D": "$A\nb", "E": "", "F": "a#b=c", "G": "C:\\data"}
    assert read_env_file(path) == expected
    for wrong in ["hunter2", "KEY='hunter2", "1KEY=hunter2", 'KEY="hunter2" more']:
        path.write_text(f"A=1\n{wrong}\n")
        with pytest.raises(UsageError, match="line 2") as refusal:
            read_env_file(path)
        assert "hunter2" not in str(refusal.value)


@quick
@given(value=NEAR_VALID.filter(lambda text: not set(text) & set("'\r\0")))
def test_a_value_quoted_for_the_shell_comes_back(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "quoted.env"
    path.write_text(f"export A={shlex.quote(value)}\n", encoding="utf-8")
    assert read_env_file(path) == {"A": value}


@pytest.mark.parametrize(
    ("directives", "expected"),
    [
        (
            "#SBATCH --gres=gpu:a100:2 -t 29 # minutes\n#SBATCH --mem 4096 -c8\n##SBATCH -p no\n#SBATCH -p gpu",
            {"gpus": "a100:2", "time": "00:29:00", "memory": "4GB", "cpus": 8, "partition": "gpu"},
        ),
        (
            "#SBATCH -N 2 --gpus=8 --ntasks-per-node=4 --mem-per-cpu=1G --time=1-12 --exclusive -A lab --qos=long",
            {"nodes": 2, "gpus": 4, "cpus": 4, "memory": "4GB", "time": "36:00:00", "account": "lab", "qos": "long"},
        ),
        ("#SBATCH --gres=gpu --time=01:00 --mem=0\necho\n#SBATCH -N 2", {"gpus": 1, "time": "00:01:00"}),
        (
            "#PBS -l nodes=2:ppn=8:gpus=4,walltime=29\n#PBS -q batch -l mem=1048576",
            {"nodes": 2, "cpus": 8, "gpus": 4, "time": "00:00:29", "partition": "batch", "memory": "1MB"},
        ),
        (
            "#PBS -l select=1:ncpus=8:ngpus=1:mem=64gb\n#PBS -l walltime=72:00:00",
            {"nodes": 1, "cpus": 8, "gpus": 1, "memory": "64GB", "time": "72:00:00"},
        ),
        ("#SBATCH --job-name=x", {}),
        ("# no directives", None),
    ],
)
def test_directives_are_read_in_their_own_units(tmp_path, directives, expected):
    (tmp_path / "job.sh").write_text(f"#!/bin/bash\n{directives}\n\npython train.py\n")
    assert read_script(tmp_path / "job.sh") == expected


def test_a_batch_script_with_windows_line_endings_is_refused(tmp_path):
    (tmp_path / "job.sh").write_bytes(b"#!/bin/bash\r\n\r\n#SBATCH -t 5\r\ntrue\r\n")
    with pytest.raises(UsageError, match="CRLF"):
        read_script(tmp_path / "job.sh")

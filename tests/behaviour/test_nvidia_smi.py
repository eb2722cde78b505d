"""The agent's judgement of GPUs, on output captured from real ones where a copy lies beside the checkout."""

import csv
import os
import re

import pytest
from lab import SAMPLES

from offsite.agent.gpus.availability import is_type, read_gpus
from offsite.agent.gpus.claims import HOST
from offsite.shared.errors import OffsiteError
from offsite.shared.nvidia import GPU_FIELDS, PROCESS_FIELDS

HEADLESS = {
    "titanx-old.gpu.csv": "index,uuid,name,temperature.gpu,utilization.gpu,memory.used,memory.total",
    "titanx-old.apps.csv": "gpu_uuid,pid,used_memory",
}


def sample(name):
    if not SAMPLES.is_dir():
        pytest.skip("the captured output is not beside the checkout")
    file = SAMPLES / "nvidia-smi" / name
    return file.read_text() if file.exists() else ""


def requery(name, fields):
    """What the captured GPU would answer for these fields, with no header and no units."""
    lines = sample(name).splitlines()
    header = HEADLESS.get(name) or (lines.pop(0) if lines else "")
    columns = re.sub(r" |\[.*?\]", "", header).replace("used_gpu_memory", "used_memory").split(",")
    rows = csv.DictReader(lines, columns, skipinitialspace=True)
    cells = ([re.sub(" (MiB|%)$", "", row.get(field, "[N/A]")) for field in fields.split(",")] for row in rows)
    return "".join(", ".join(row) + "\n" for row in cells)


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(cards, processes="", modes="", status=0):
        for name, text in (("cards", cards), ("processes", processes), ("modes", modes)):
            (tmp_path / name).write_text(text)
        (tmp_path / "nvidia-smi").write_text(
            f"#!/bin/sh\ncd {tmp_path}\n"
            f"case $1 in *apps*) cat processes;; *mig*) cat modes;; *) cat cards;; esac\nexit {status}\n"
        )
        (tmp_path / "nvidia-smi").chmod(0o755)
        return read_gpus(timeout=60, busy_percent=10, scope=HOST, sharer="0")

    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    return read


@pytest.mark.parametrize(
    ("capture", "expected"),
    [
        ("h200-590-busy", [("NVIDIA H200", 32362, 3, False)]),
        ("h100-mig-590-idle", [("NVIDIA H100 80GB HBM3", 59, 0, False)]),
        ("l40s-595-idle", [("NVIDIA L40S", 0, 0, True)]),
        ("rtx4080-595-desktop", [("NVIDIA GeForce RTX 4080 SUPER", 596, 1, True)]),
        ("titanx-old", [("GeForce GTX TITAN X", used, 2, False) for used in (8000, 9000, 8520)]),
        ("gb10", [("NVIDIA GB10", 0, 0, True)]),
    ],
)
def test_captured_gpus(read, capture, expected):
    cards, modes = (requery(f"{capture}.gpu.csv", fields) for fields in (GPU_FIELDS, "uuid,mig.mode.current"))
    gpus = read(cards, requery(f"{capture}.apps.csv", PROCESS_FIELDS), modes)

    assert [(gpu["name"], gpu["memory_used_mib"], len(gpu["processes"]), gpu["free"]) for gpu in gpus] == expected
    assert all(bool(gpu["why"]) != gpu["free"] for gpu in gpus)
    assert ("MIG" in (gpus[0]["why"] or "")) == ("mig" in capture)


def test_a_captured_broken_driver_is_quoted(read):
    words = sample("driver-mismatch.txt")
    with pytest.raises(OffsiteError) as caught:
        read(words, words, status=18)
    assert "Driver/library version mismatch" in caught.value.evidence


def test_a_captured_lost_gpu_does_not_shift_the_others(read):
    complaint = sample("lost-gpu.list.txt").splitlines()[0]
    gpus = read(f"{complaint}\n1, GPU-b, RTX 2080 Ti, 11264, 0, 0\n2, GPU-c, RTX 2080 Ti, 11264, 9000, 0\n", status=15)
    assert [(gpu["index"], gpu["free"]) for gpu in gpus] == [(1, True), (2, False)]


def test_unknown_is_neither_zero_nor_free(read):
    [gpu] = read("0, GPU-a, A100, [N/A], [Insufficient Permissions], [N/A]\n")
    assert (gpu["memory_used_mib"], gpu["free"]) == (None, False) and "unknown" in gpu["why"]


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("NVIDIA A100-SXM4-80GB", "a100 A100 a100-80gb", "a10 a100-40gb h100"),
        ("NVIDIA L40S", "l40s", "l4"),
        ("NVIDIA GeForce RTX 4090", "4090 rtx4090 rtx_4090", "409 3090"),
    ],
)
def test_types(name, right, wrong):
    assert [kind for kind in f"{right} {wrong}".split() if is_type(name, kind)] == right.split()

"""Bulk data, beside rsync over the same ssh. Both ends are in memory, or the disk's moods would decide."""

import os
import random
import shutil
from functools import partial

from lab import Lab

from .launching import RTT_MS
from .measure import MB, PeakMemory, bounded, client_sharing_logins, compared, medians, timed

DATA = "/dev/shm/data"
ONE_LOGIN = "OFFSITE_MORE_LOGINS=0"


def large_file(repeats=3):
    yield from _race(repeats, 0, "one file of 2,000 MB", partial(_write_large, 2000), {"": 1.25})


def far_file(repeats=1):
    """With a second factor, a transfer has only the one login."""
    goals = {"": 0.5, ONE_LOGIN: 0.8}
    yield from _race(repeats, 100, "one file of 1,000 MB", partial(_write_large, 1000), goals)


def _write_large(megabytes, folder):
    with (folder / "weights").open("wb") as file:
        file.writelines([random.randbytes(MB)] * megabytes)  # neither tool compresses


def small_files(repeats=3):
    def write(folder):
        for part in range(100):
            (folder / str(part)).mkdir()
            for number in range(1000):
                (folder / f"{part}/{number}").write_bytes(random.randbytes(1000))

    for rtt_ms in (0, RTT_MS):
        yield from _race(repeats, rtt_ms, "100,000 files of 1 kB", write, {"": 1})


def _race(repeats, rtt_ms, what, write, goals):
    """`goals` has a ratio for each setting of offsite's variables."""
    with Lab(rtt_ms) as lab:
        host, client = lab.add_host("gpu-1", disk="3g"), client_sharing_logins(lab)
        data = client.machine.path(DATA)
        data.mkdir()
        write(data)
        client.run("gpus", "--on", "gpu-1").check()
        expected = _sizes(data)

        def copier(command, copy):
            def sample():
                shutil.rmtree(copy, ignore_errors=True)
                seconds = timed(client, command).seconds
                assert _sizes(copy) == expected, f"{command} did not copy everything"
                return seconds

            return sample

        ways = (
            ("Push", host.path("~/copy"), f"push {DATA} --on gpu-1 --to '~/copy'", f"{DATA}/ gpu-1:copy"),
            ("Pull", data, f"pull gpu-1:copy --to {DATA}", f"gpu-1:copy/ {DATA}"),
        )
        with PeakMemory(client.machine, host) as peak:
            for verb, copy, *words in ways:
                contenders = [copier(f"{setting} offsite {words[0]}", copy) for setting in goals]
                *ours, theirs = medians(repeats, *contenders, copier(f"rsync -a {words[1]}", copy), warm_up=False)
                for own, (setting, goal) in zip(ours, goals.items(), strict=True):
                    title = "The same on one login" if setting else f"{verb} {what}, {rtt_ms} ms"
                    yield compared(title, own, "rsync", theirs, goal)
        yield bounded("Memory for those, at either end", peak.megabytes, "MB", 150)


def _sizes(folder):
    return sorted(os.path.getsize(f"{parent}/{name}") for parent, _, names in os.walk(folder) for name in names)

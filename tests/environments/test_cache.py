"""Locks and collection in the cache of builds."""

import json
import os
import shutil
import threading
import time

from lab import wait_until

from offsite.agent.environments import cache
from offsite.shared import processes


def built_entry(scratch, name, say=print):
    def make(folder):
        os.makedirs(folder + "/lib/__pycache__")
        for path in ("python", "lib/rarely_read.py", "lib/__pycache__/a.pyc"):
            open(f"{folder}/{path}", "w").close()
        os.utime(folder + "/lib", (5, 5))
        return {}

    entry = cache.CacheEntry(str(scratch), name)
    entry.build(make, lambda: not entry.ready(), say)
    return entry


def test_another_hosts_lock_holds_while_it_beats_and_a_dead_local_one_does_not(tmp_path, monkeypatch):
    folder = tmp_path / "environments/a"
    folder.mkdir(parents=True)
    (folder / "lock.1").write_text(json.dumps(dict(processes.identify(), born="another process")))
    assert built_entry(tmp_path, "a").ready()

    (folder / "ready.json").unlink()
    (folder / "lock.1").write_text(json.dumps(dict(processes.identify(), machine="node7", boot="other", space="other")))
    os.utime(folder / "lock.1", (0, 0))  # its clock is far off
    said = []
    builder = threading.Thread(target=built_entry, args=(tmp_path, "a", said.append))
    builder.start()
    wait_until(lambda: said, "a wait")
    assert said == ["Waiting for another run on node7 to build a."]
    assert not (folder / "ready.json").exists()
    monkeypatch.setattr(cache, "STALE_SECONDS", 0)
    builder.join()
    assert (folder / "ready.json").exists()
    assert not list(folder.glob("lock.*"))


def test_a_purged_build_is_not_ready(tmp_path):
    entry = built_entry(tmp_path, "a")
    lib = entry.ready()["folder"] + "/lib/"
    shutil.rmtree(lib + "__pycache__")
    assert entry.ready()
    os.rename(lib + "rarely_read.py", lib + "added.py")
    assert entry.ready() is None and entry.lost == lib + "rarely_read.py"
    assert entry.ready(whole=False)


def test_only_long_unused_builds_without_a_live_run_are_collected(tmp_path):
    entries = {name: built_entry(tmp_path, name) for name in ("recent", "old", "old-but-live")}
    for name, entry in entries.items():
        (tmp_path / name).mkdir()
        entry.mark_used(str(tmp_path / name))
        if name != "old-but-live":
            (tmp_path / name / "end.json").touch()
        if name != "recent":
            os.utime(entry.path + "/ready.json", (time.time() - 31 * 86400,) * 2)

    assert len(cache.collect(str(tmp_path), dry_run=True)) == 1
    assert all(entry.ready() for entry in entries.values())
    cache.collect(str(tmp_path), dry_run=False)
    assert sorted(os.listdir(tmp_path / "environments")) == ["old-but-live", "recent"]

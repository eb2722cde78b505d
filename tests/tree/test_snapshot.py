import os
import subprocess

import pytest
from tree.helpers import contents, write

from offsite.channel import requests
from offsite.channel.reporter import Reporter
from offsite.operations.inputs.snapshot import send_snapshot, take_snapshot
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.tree import snapshots as code


def git(folder, *words):
    options = ["-c", "user.name=t", "-c", "user.email=t@example.invalid", "-c", "protocol.file.allow=always"]
    return subprocess.run(["git", *options, *words], cwd=folder, check=True, capture_output=True, text=True).stdout


def repository(folder, files):
    write(folder, files)
    git(folder, "init", "-q")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "first")
    return folder


def take(root, ref=None, limit=2**30, leave_out=(), extra=None):
    return take_snapshot(root, ref=ref, limit=limit, leave_out=leave_out, extra=extra or {})


def text(snapshot, path):
    return b"".join(snapshot.read(path)).decode()


@pytest.mark.parametrize("in_git", [True, False])
def test_ignore_rules_are_gits(tmp_path, in_git):
    root = tmp_path / "my work"
    kept = [".gitignore", ".offsiteignore", "scripts/run.sh", "src/.gitignore", "src/dataset/a.py", "src/keep.bin"]
    left = ["dataset/a/1", "dataset/2", "scripts/b.sh", "src/x.bin", "notes/a.md", ".env", "offsite-results/r/a", "d/x"]
    write(root, dict.fromkeys([*kept, *left, "local.bin"], "x"))
    ignore = "dataset/*\nscripts/*\n!scripts/run.sh\n*.bin\n"
    write(
        root, {".gitignore": ignore, "src/.gitignore": "!keep.bin\n", ".offsiteignore": "notes/\r\n".encode("utf-16")}
    )
    if in_git:
        repository(root, {})
    snapshot = take(root, leave_out=["./d/"], extra={"local.bin": root / "local.bin"})
    assert snapshot.paths == sorted([*kept, "local.bin"])
    assert snapshot.skipped == [".env", "dataset/", "notes/", "offsite-results/", "scripts/b.sh", "src/x.bin"]


def test_working_tree_and_commit_with_submodules(tmp_path):
    library = repository(tmp_path / "library", {"lib.py": "lib 1"})
    root = repository(tmp_path / "top", {"app/train.py": "old", "app/gone.py": "gone", "other.py": ""})
    git(root, "submodule", "add", str(library), "app/vendor")
    git(root, "commit", "-qm", "second")
    write(root, {"app/train.py": "new", "app/new file.py": "", "app/vendor/lib.py": "lib 2"})
    repository(root / "app/cloned", {"c.py": ""})
    (root / "app/gone.py").unlink()
    before = git(root, "status", "--porcelain")

    now = take(root / "app")
    assert now.paths == ["cloned/c.py", "new file.py", "train.py", "vendor/lib.py"]
    assert (text(now, "train.py"), text(now, "vendor/lib.py")) == ("new", "lib 2")
    assert now.changed == ["gone.py", "new file.py", "train.py", "vendor/lib.py"]
    assert now.commit == git(root, "rev-parse", "HEAD").strip()

    committed = take(root / "app", ref="HEAD")
    assert committed.paths == ["gone.py", "train.py", "vendor/lib.py"]
    assert (text(committed, "train.py"), text(committed, "vendor/lib.py"), committed.changed) == ("old", "lib 1", [])
    assert git(root, "status", "--porcelain") == before
    with pytest.raises(UsageError, match="no commit"):
        take(root, ref="--nonsense")


def test_a_folder_that_an_outer_repository_ignores_is_its_own_project(tmp_path):
    repository(tmp_path / "home", {".gitignore": "/*\n!.gitignore\n", "code/project/train.py": ""})
    assert take(tmp_path / "home/code/project").paths == ["train.py"]


def test_a_checkout_as_windows_makes_it(tmp_path):
    root = tmp_path / "p"
    write(root, {"tool": "binary", "run.sh": "#!/bin/sh\r\necho hi\r\n", "table.csv": "a\r\n"})
    (root / "tool").chmod(0o755)
    (root / "link").symlink_to("tool")
    repository(root, {})
    git(root, "config", "core.filemode", "false")
    git(root, "config", "core.symlinks", "false")
    (root / "tool").chmod(0o644)
    (root / "link").unlink()
    write(root, {"link": "tool"})
    snapshot = take(root)
    kinds = {path: entry.kind for path, entry in snapshot.entries.items()}
    assert kinds == {"tool": "x", "run.sh": "x", "link": "l", "table.csv": "f"}
    assert (text(snapshot, "run.sh"), text(snapshot, "table.csv")) == ("#!/bin/sh\necho hi\n", "a\r\n")


def test_the_limit_names_the_largest_files(tmp_path):
    write(tmp_path / "p", {"big.bin": "x" * 5000, "small": "x"})
    with pytest.raises(UsageError, match=r"(?s)over the limit.*big\.bin.*small"):
        take(tmp_path / "p", limit=1000)


def send(channel, snapshot, store):
    sent = send_snapshot(channel, snapshot, str(store), code.known_snapshots(str(store)), Reporter())
    channel.call(requests.status.hello())
    return sent


def test_only_an_edit_travels_and_costs_no_round_trip(tmp_path, channel, monkeypatch):
    root, store = tmp_path / "p", tmp_path / "store"
    write(root, {**{f"src/{n}.py": f"file {n}" for n in range(50)}, "empty": "", "big": os.urandom(700_000)})
    assert len(send(channel, take(root), store)) == 52
    write(root, {"src/1.py": "edited"})
    (root / "src/2.py").rename(root / "moved.py")
    snapshot = take(root)
    with monkeypatch.context() as patch:
        patch.setattr(channel, "stream", None)
        assert send_snapshot(channel, snapshot, str(store), code.known_snapshots(str(store)), Reporter()) == [6]
    channel.call(requests.status.hello())
    code.lay_out(str(store), snapshot.id, str(tmp_path / "work"), str(tmp_path), print)
    assert contents(tmp_path / "work") == contents(root)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "second laptop"))
    write(root, {"src/3.py": "again"})
    assert send(channel, take(root), store) == [5]


def test_a_file_edited_after_hashing_is_never_stored_under_the_old_hash(tmp_path, channel):
    root, store = tmp_path / "p", tmp_path / "store"
    write(root, {"small.py": "one", "log": b"a" * 400_000, "big": b"b" * 400_000})
    snapshot = take(root)
    write(root, {"small.py": "two", "log": b"a" * 500_000})
    send(channel, snapshot, store)
    code.lay_out(str(store), snapshot.id, str(tmp_path / "work"), str(tmp_path), print)
    assert contents(tmp_path / "work") == {"small.py": b"one", "log": b"a" * 400_000, "big": b"b" * 400_000}

    snapshot = take(root)
    write(root, {"log": b"c" * 500_000})
    with pytest.raises(OffsiteError, match="log changed"):
        send(channel, snapshot, store)
    assert not code.has_snapshot(str(store), snapshot.id)


def test_purged_or_damaged_code_is_sent_again_and_collection_spares_what_is_needed(tmp_path, channel):
    root, store = tmp_path / "p", tmp_path / "store"
    snapshots = []
    for number in range(6):
        write(root, {"train.py": f"version {number}", "same.py": "same"})
        snapshots.append(take(root))
        send(channel, snapshots[-1], store)
    assert code.collect(str(store), []) == 0
    for file in store.glob("*/*"):
        age = next((n for n, snapshot in enumerate(snapshots) if snapshot.id == file.name), 0)
        os.utime(file, (1000 + age,) * 2)
    would_go = code.collect(str(store), [snapshots[1].id], dry_run=True)
    assert code.collect(str(store), [snapshots[1].id]) == would_go > 0
    assert [code.has_snapshot(str(store), s.id) for s in snapshots] == [False, True, False, True, True, True]

    [pack] = [file for file in store.glob("packs/*") if b"same" in file.read_bytes()]
    pack.write_bytes(pack.read_bytes().replace(b"same", b"sane"))
    with pytest.raises(OffsiteError, match="damaged"):
        code.lay_out(str(store), snapshots[5].id, str(tmp_path / "work"), str(tmp_path), print)
    assert len(send(channel, snapshots[5], store)) == 2
    code.lay_out(str(store), snapshots[5].id, str(tmp_path / "work"), str(tmp_path), print)
    assert contents(tmp_path / "work") == contents(root)

"""Both halves of the sync in one process, so that the packets between them can be counted, cut and spoiled."""

import contextlib
import hashlib
import itertools
import os
import random
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tree.helpers import contents, write

from offsite.channel.reporter import Reporter
from offsite.channel.transfer import transfer
from offsite.operations.results.results_folder import PullReceiver, set_aside_another, windows_name
from offsite.shared.errors import OffsiteError
from offsite.shared.tree.entries import STAGING, Entry, glob_matcher, read_tree
from offsite.shared.tree.receiver import Receiver
from offsite.shared.tree.source import source_of

MB = 2**20
BIG = random.Random(1).randbytes(8 * MB)


def sync(there, receiver, tamper=None):
    source = source_of(str(there))
    if tamper:
        read = source.read
        source.read = lambda wants: tamper(read(wants))
    return transfer(source, receiver, Reporter(), "test")


@pytest.fixture
def there(tmp_path):
    (tmp_path / "there").mkdir()
    return tmp_path / "there"


@pytest.fixture
def here(tmp_path):
    return tmp_path / "here"


def test_a_tree_arrives_whole_and_only_once(there, here):
    write(there, {"a b/c\nd": "x", "empty": "", "big": BIG, "run": "#!", os.fsdecode(b"\xff"): "latin"})
    for program in ("run", "big"):
        (there / program).chmod(0o755)
    (there / "hollow").mkdir()
    (there / "link").symlink_to("big")
    os.mkfifo(there / "pipe")
    assert sync(there, Receiver(str(here))).files == 5
    assert contents(here) == contents(there)
    assert [bool((here / name).stat().st_mode & 0o100) for name in ("run", "big", "empty")] == [True, True, False]
    assert (here / "hollow").is_dir() and not (here / STAGING).exists()
    assert sync(there, Receiver(str(here))).files == 0
    for name in ("run", "big"):
        os.utime(there / name, (5, 5))
    assert sync(there, Receiver(str(here))).sent == 0


@pytest.mark.parametrize(
    "edited",
    [
        BIG[:MB] + b"x" * 100 + BIG[MB + 100 :],
        BIG + b"appended",
        b"in front" + BIG,
        BIG[:MB] + b"y" * 100_001 + BIG[MB:],
        BIG[:MB] + BIG[MB + 100_001 :],
        BIG[: 3 * MB + 5],
    ],
    ids=["overwritten", "appended", "prefixed", "inserted", "deleted", "cut"],
)
def test_only_the_change_in_a_large_file_travels(there, here, edited):
    write(here, {"big": BIG})
    os.utime(here / "big", (5, 5))
    write(there, {"big": edited})
    assert sync(there, Receiver(str(here))).sent < 250_000
    assert (here / "big").read_bytes() == edited


@settings(max_examples=25, deadline=None, suppress_health_check=list(HealthCheck), database=None)
@given(st.lists(st.tuples(st.integers(0, MB), st.integers(0, 300_000), st.booleans()), max_size=5))
def test_any_rearrangement_arrives_intact(there, here, pieces):
    write(here, {"big": BIG[:MB] + bytes(100_000)})
    os.utime(here / "big", (5, 5))
    edited = b"".join(bytes(length) if zeros else BIG[start : start + length] for start, length, zeros in pieces)
    write(there, {"big": edited})
    assert not sync(there, Receiver(str(here))).problems
    assert (here / "big").read_bytes() == edited


def cut_after(limit):
    def tamper(packets):
        passed = 0
        for item, blob in packets:
            if (passed := passed + len(blob)) > limit:
                raise ConnectionError
            yield item, blob

    return tamper


@pytest.mark.parametrize("meanwhile", ["nothing", "source changes", "old writer lives"])
def test_an_interrupted_file_resumes_and_never_shows_half(there, here, meanwhile):
    write(there, {"big": BIG})
    write(here, {"big": "older"})
    with pytest.raises(ConnectionError):
        sync(there, Receiver(str(here)), cut_after(6 * MB))
    assert (here / "big").read_bytes() == b"older"
    [partial] = (here / STAGING).iterdir()
    write(here / STAGING, {"small.killed": "half", "writer.killed": ""})
    with open(partial.with_stem("writer"), "wb") as held:
        if meanwhile == "source changes":
            write(there, {"big": b"x" + BIG[1:]})
        if meanwhile == "old writer lives":
            fcntl = pytest.importorskip("fcntl")
            fcntl.flock(held, fcntl.LOCK_EX)
        assert sync(there, Receiver(str(here))).sent == (8 if meanwhile == "source changes" else 2) * MB
    assert (here / "big").read_bytes() == (there / "big").read_bytes()
    assert partial.exists() == (here / STAGING).exists() == (meanwhile == "old writer lives")


@pytest.mark.parametrize("other", ["finishes", "takes over"])
def test_a_copy_that_builds_on_another_writers_outlasts_that_writer(there, here, other):
    write(there, {"big": BIG})
    source, first, second = source_of(str(there)), Receiver(str(here)), Receiver(str(here))
    planned = []

    def pausing(packets):
        for number, packet in enumerate(packets):
            if number == 5:
                planned.extend(second.plan(source.listing()))
                if other == "takes over":
                    return
            yield packet

    sync(there, first, pausing)
    assert planned[0].kept
    if other == "takes over":
        sync(there, Receiver(str(here)), lambda packets: itertools.islice(packets, 3))
    assert not second.receive(source.read(planned)).problems
    assert (here / "big").read_bytes() == BIG


def test_spoiled_bytes_and_files_that_change_while_read_are_not_kept(there, here):
    write(there, {"small": "small", "big": BIG})

    def spoil(packets):
        return ((item, blob and b"?" + blob[1:]) for item, blob in packets)

    assert sync(there, PullReceiver(here, "run"), spoil).problems == dict.fromkeys(
        ["small", "big"], "its checksum differs"
    )

    def rewrite(packets):
        for packet in packets:
            with open(there / "big", "r+b") as file:
                file.write(b"new")
            yield packet

    assert sync(there, PullReceiver(here, "run"), rewrite).problems == {"big": "it was being written"}
    assert contents(here) == {"small": b"small"}


def test_a_checkpoint_that_is_replaced_by_rename_while_read_arrives_whole(there, here):
    write(there, {"big": BIG})

    def replace(packets):
        for packet in packets:
            write(there, {"new": "next"})
            os.replace(there / "new", there / "big")
            yield packet

    sync(there, PullReceiver(here, "run"), replace)
    assert contents(here) == {"big": BIG}


def test_a_local_edit_is_never_overwritten(there, here, monkeypatch, tmp_path):
    write(there, {"log.txt": "one", "plain": "one"})
    sync(there, PullReceiver(here, "run"))
    write(here, {"log.txt": "mine", "new": "mine too"})
    for version in ("two", "three"):
        write(there, {"log.txt": version, "plain": version, "new": version})
        assert not sync(there, PullReceiver(here, "run")).problems
        theirs = dict.fromkeys(["log.remote.txt", "plain", "new.remote"], version.encode())
        assert contents(here) == {"log.txt": b"mine", "new": b"mine too", **theirs}
    assert sync(there, PullReceiver(here, "run")).files == 0

    before = contents(here)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "ledger lost"))
    sync(there, PullReceiver(here, "run"))
    assert contents(here) == before
    write(there, {"plain": "another run's"})
    sync(there, PullReceiver(here, "other run"))
    assert contents(here) == {**before, "plain.remote": b"another run's"}


def test_the_ledger_holds_any_name_and_ends_with_its_folder(there, here):
    names = ['a "b"\\', "c\nd", "é", os.fsdecode(b"\xff")]
    for origin in ('the "first"', "the second"):
        for version in ("one", "other"):
            write(there, dict.fromkeys(names, version))
            assert sync(there, PullReceiver(here, origin)).files == 4
            assert contents(here) == contents(there)
        assert sync(there, PullReceiver(here, origin)).files == 0
        assert set_aside_another(here, origin, None) is None
        shutil.rmtree(here)


@pytest.mark.parametrize("path", ["../x", "a/../../x", "/etc/x", "", "a//b", "./a", "a\0", STAGING + "/x", 5, None])
def test_a_path_that_could_escape_is_refused(path):
    with pytest.raises(OffsiteError, match="unsafe"):
        read_tree([([[path, "f", 0, 0, ""]], b"")])


def test_nothing_is_written_through_a_link_or_unasked(here, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    here.mkdir()
    (here / "mine").symlink_to(outside)
    links = {"abs": str(outside), "up": "../outside", "a/self": "..", "a/chain": "self/..", "a/fine": "../b"}
    receiver = PullReceiver(here, "run")
    receiver.plan({**{path: Entry("l", content=to) for path, to in links.items()}, "mine/x": Entry("f", 1)}.items())
    row = ["mine/x", "f", 1, 0, hashlib.sha256(b"x").hexdigest(), 1]
    assert list(receiver.receive([({"files": [row]}, b"x")]).problems) == ["mine/x"]
    assert sorted(receiver.skipped_links) == ["a/chain", "abs", "up"]

    for packets in (
        [({"files": [["unasked", *row[1:]]]}, b"x")],
        [({"open": "asked", "size": 5, "keep": 0}, b""), ({"data": 9}, b"endless..")],
        [({"files": 7}, b"")],
    ):
        receiver = PullReceiver(here, "run")
        receiver.plan({"asked": Entry("f", 5), "a/self/x": Entry("f", 1)}.items())
        with pytest.raises(OffsiteError, match="unsafe"):
            receiver.receive(packets)
    assert not list(outside.iterdir())
    assert contents(here) == {"mine": str(outside), "a/self": "..", "a/fine": "../b"}


def test_names_that_windows_cannot_hold():
    names = ["12:00/a?.pt", "..\\x", "C:x", "nul", "a/COM1.txt", "end./x ", "console/epoch=3.ckpt"]
    fixed = ["12%3A00/a%3F.pt", "..%5Cx", "C%3Ax", "%6Eul", "a/%43OM1.txt", "end%2E/x%20", "console/epoch=3.ckpt"]
    assert [windows_name(name) for name in names] == fixed


def test_room_is_checked_before_anything_is_written(there, here):
    write(there, {"small": "x"})
    with contextlib.suppress(OSError), open(there / "sparse", "wb") as file:
        file.truncate(shutil.disk_usage(there).total)
    with pytest.raises(OffsiteError, match="not enough room"):
        sync(there, Receiver(str(here)))
    assert not here.exists()


def test_globs():
    paths = ["a.pt", "out/a.pt", "out/x/a.pt", "out/[b].pt", "outer/a.txt"]
    for pattern, expected in {
        "*.pt": paths[:4],
        "./*.pt": paths[:1],
        "out/*.pt": ["out/a.pt", "out/[b].pt"],
        "out/**/a.pt": paths[1:3],
        "out/": paths[1:4],
        "out/[a-c].p?": ["out/a.pt"],
        "out/[b].pt": ["out/[b].pt"],
        "[z-a]": [],
    }.items():
        assert list(filter(glob_matcher([pattern]), paths)) == expected, pattern

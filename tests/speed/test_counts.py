"""What makes offsite quick, guarded by counts. The clocks are in benchmark/."""

import fcntl
import json
import os
import re

import pytest
from lab import BOARD, PYTHON, held, wait_until

from offsite.operations.results.results_folder import PullReceiver
from offsite.shared.tree.entries import CHUNK
from offsite.shared.tree.receiver import copy
from offsite.shared.tree.source import source_of
from offsite.shared.wire import FrameWriter, read_frame

# Runs the real command, and notes each wait for a host's reply and the bytes that were written to hosts.
COUNTING = """
    import json, os, sys
    from offsite.shared.wire import FrameWriter, encode_frame
    from offsite.channel.connection import Channel
    from offsite.cli import offsite

    waits, sizes = {}, []
    stream, write = Channel.stream, FrameWriter.write

    def counted_stream(channel, request, *items):
        waits.setdefault(channel.endpoint.host, []).append(request.name)
        return stream(channel, request, *items)

    def counted_write(writer, message, blob=b""):
        sizes.append(len(encode_frame(message)) + len(blob))
        write(writer, message, blob)

    Channel.stream, FrameWriter.write = counted_stream, counted_write
    assert not offsite.main(json.loads(os.environ["WORDS"]), standalone_mode=False)
    print(json.dumps([waits, sum(sizes)]))
"""
SLOW_TO_IMPORT = {"asyncio", "http", "logging", "pathspec", "rich", "ssl", "textual", "yaml"}


def counted(client, *words):
    return json.loads(client.python(COUNTING, env={"WORDS": json.dumps(words)}).check().stdout.splitlines()[-1])


def imported(report):
    return {line.rpartition("|")[2].strip() for line in report.splitlines() if line.startswith("import time:")}


def imported_by(client, *words):
    env = {"PYTHONPROFILEIMPORTTIME": 1}
    by_python = imported(client.start(PYTHON, "-c", "pass", env=env).wait().stderr)
    return imported(client.run(*words, env=env).check().stderr) - by_python


def own(modules, package="offsite"):
    return {name.partition(".")[2] for name in modules if name.startswith(package + ".")}


def write_code(client, files):
    for number in range(files):
        client.write(f"code/{number}.py", f"# {number}\n" * 1000)


@pytest.mark.without_spares
def test_a_warm_launch_is_two_round_trips_no_login_and_one_file(client, pool):
    client.configure('[targets.lab]\nkind = "ssh"\nhosts = ["gpu-*"]')
    for host in pool[:2]:
        host.gpus.occupy(0, 1)
    write_code(client, 300)
    client.run("run", "--on", "lab", "true").check()
    client.write("code/0.py", "#" * 10_000)
    sessions, readings = [host.sessions() for host in pool], len(pool[2].gpus.calls())

    waits, sent = counted(client, "run", "-d", "--on", "lab", "true")

    assert waits == {"gpu-1": ["launch.probe"], "gpu-2": ["launch.probe"], "gpu-3": ["launch.probe", "launch.start"]}
    assert 10_000 < sent < 22_000
    assert [host.logins() for host in pool] == [1, 1, 1]
    assert [host.sessions() for host in pool] == [count + 1 for count in sessions]
    # Cards and processes, once to choose the host and once to claim.
    assert len(pool[2].gpus.calls()) - readings == 4
    assert counted(client, "ps")[0] == {host.name: ["status.listing"] for host in pool}
    assert counted(client, "gpus")[0] == {host.name: ["status.survey"] for host in pool}


def test_a_launch_asks_git_for_the_status_once(client, host):
    write_code(client, 3)
    client.sh("git init -q && git add . && git commit -qm first").check()
    client.run("run", "--on", host.name, "true").check()

    client.run("run", "-d", "--on", host.name, "true", env={"GIT_TRACE": f"{BOARD}/git"}).check()

    called = re.findall(r"built-in: git (\S+)", (host.lab.board / "git").read_text())
    assert sorted(called) == ["config", "for-each-ref", "ls-files", "remote", "rev-parse", "status"]


def test_the_files_of_a_new_folder_take_one_rename(tmp_path, monkeypatch):
    for number in range(100):
        (tmp_path / f"from/{number % 2}").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"from/{number % 2}/{number}").write_text(str(number))
        os.utime(tmp_path / f"from/{number % 2}/{number}", (1e9, 1e9))  # a fresh file is sent after the others
    renames = []
    for real in (os.rename, os.replace):
        monkeypatch.setattr(os, real.__name__, lambda *paths, real=real: (renames.append(paths), real(*paths)))

    outcome = copy(
        source_of(str(tmp_path / "from")),
        PullReceiver(tmp_path / "to", "x", ledger=tmp_path / "ledger", whole_folders=True),
    )

    assert (outcome.files, outcome.problems, len(renames)) == (100, {}, 2)
    assert (tmp_path / "to/1/99").read_text() == "99" and sorted(os.listdir(tmp_path / "to")) == ["0", "1"]


def test_a_refused_launch_leaves_no_git_behind(client):
    for number in range(1500):
        client.write(f"a-name-that-helps-to-fill-a-pipe-{number}", "")
    client.sh("git init -q && git add .").check()
    script = """
        import offsite, subprocess
        try:
            offsite.run("true", secrets=["UNSET"])
        except offsite.UsageError:
            subprocess.run(["pgrep", "-c", "-x", "git"])
    """
    assert client.python(script).check().stdout == "0\n"


def test_the_dispatcher_starts_at_the_probe_and_goes_if_no_launch_follows(client, pool):
    def dispatchers(host):
        return [each for each in host.processes() if "dispatcher" in each.command]

    pool[1].gpus.occupy(0, 1)
    follower = client.spawn("run", "--on", "gpu-*", *held()).wait_for("ready")
    wait_until(lambda: dispatchers(pool[2]), "a dispatcher on the free host that was not chosen")
    assert not dispatchers(pool[1])

    client.machine.lab.open_gate()
    follower.wait().check()
    wait_until(lambda: not any(map(dispatchers, pool)), "every dispatcher to end")


def test_a_sweep_costs_the_round_trips_and_scheduler_calls_of_one_run(client, slurm):
    write_code(client, 20)
    for trials in ([], ["--grid", "n=" + ",".join(map(str, range(100)))]):
        slurm.forget_calls()
        waits, sent = counted(client, "run", "-d", "--on", "hpc", "-o", "scheduler_args=--hold", *trials, "true")
        assert waits == {"hpc": ["launch.probe", "launch.start"]}
        assert [call.split()[0] for call in slurm.calls()] == ["sbatch"]
    assert sent < 100 * 400
    specs = slurm.login.path("~/.offsite/projects").glob("*/runs/*/attempts/1/spec.json")
    sizes = [spec.stat().st_size for spec in specs]
    assert max(sizes) - min(sizes) < 300  # a trial's record does not grow with the sweep

    slurm.forget_calls()
    assert len(client.json("ps")) == 101
    assert [call.split()[0] for call in slurm.calls()] == ["squeue"]
    slurm.forget_calls()
    client.run("stop", "--all").check()
    assert len(slurm.calls()) == 5  # one to list, and for each launch one to check and one to cancel


def test_many_files_travel_in_three_round_trips_and_only_once(client, host):
    write_code(client, 300)
    client.run("gpus", "--on", host.name).check()

    first, again = (counted(client, "push", "code", "--on", host.name) for _ in range(2))

    assert first[0] == {host.name: ["tree.plan_push", "status.hello", "tree.receive"]}
    assert first[1] > 1_500_000
    assert again[1] < 300 * 100


def test_either_end_widens_its_pipe_and_only_for_bulk():
    ends = os.pipe()
    with open(ends[0], "rb") as source, open(ends[1], "wb") as sink:
        usual = fcntl.fcntl(sink, fcntl.F_GETPIPE_SZ)
        FrameWriter(sink).write({}, b"a line")
        read_frame(source)
        assert fcntl.fcntl(sink, fcntl.F_GETPIPE_SZ) == usual
        FrameWriter(sink).write({}, bytes(CHUNK))
        assert fcntl.fcntl(sink, fcntl.F_GETPIPE_SZ) == 2**20
        fcntl.fcntl(sink, fcntl.F_SETPIPE_SZ, 2**19)
        read_frame(source)
        assert fcntl.fcntl(sink, fcntl.F_GETPIPE_SZ) == 2**20


def test_commands_import_only_what_they_use(client, host):
    client.configure('[targets.lab]\nkind = "ssh"\nhosts = ["gpu-1"]')
    host.install("python3", f'exec /usr/bin/python3 -X importtime "$@" 2>>{BOARD}/imports')

    usage = imported_by(client, "--help")
    launch = imported_by(client, "run", "-d", "--on", "lab", "true")
    listing = imported_by(client, "ps")

    assert own(usage) == {"cli", "cli.invocation"}
    assert not usage & {"json", "msgspec", "platformdirs", "subprocess"}
    assert not (usage | launch | listing) & {*SLOW_TO_IMPORT, "platformdirs"}
    assert not [name for name in own(launch | listing) if "agent" in name.split(".")]
    assert not [name for name in own(listing) if name.startswith("shared.tree")]
    on_the_host = imported((client.machine.lab.board / "imports").read_text())
    assert "offsite.shared.records.run_folder" in on_the_host
    assert not on_the_host & SLOW_TO_IMPORT

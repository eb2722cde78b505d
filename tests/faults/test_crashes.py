"""A crash of offsite's own processes on a host is logged, and reported as offsite's fault."""

import re
import subprocess

import pytest
from lab import PYTHON, bash, held
from lab.altered import alter_agent

from offsite.shared import agent_log

SECRET = "s3cr3t\\word"


def failing(function, condition="True"):
    """Replaces a function of the altered module by one that raises, and that quotes a secret if it can."""
    return f"""
        _sound = {function}
        def _broken(*args, **options):
            if {condition}:
                import glob, json, os
                paths = glob.glob(os.path.expanduser("~/.offsite/projects/*/runs/*/secrets-*"))
                raise ZeroDivisionError("planted %r" % [json.load(open(path)) for path in paths])
            return _sound(*args, **options)
        {function} = _broken
    """


def assert_reported(client, log, evidence="ZeroDivisionError: planted", name="r"):
    run = client.show(name)
    assert (run["state"], run["reason"], run["cause"]["code"]) == ("failed", "internal", "internal")
    shown = client.run("show", name).check().output
    assert "fault of its own" in shown and evidence in shown and "agent.log" in shown
    assert "s3cr3t" not in shown + log.read_text()


FAULTS = {
    "keeper-before-its-claim": ("shared/records/run_folder", failing("Attempt.claim_start", "'keeper' in args[1]")),
    "keeper-after-its-claim": ("agent/attempt/keeper", failing("_supervised")),
    "keeper-on-import": ("agent/attempt/keeper", "import sys\nassert len(sys.argv) < 2, 'planted'"),
    "supervisor": ("agent/attempt/supervisor", failing("Supervisor._decide", "args[0].running")),
    "supervisor-before-its-loop": ("agent/attempt/supervisor", failing("supervise")),
    "runner": ("agent/attempt/runner", failing("_lay_out")),
}


@pytest.mark.parametrize(
    ("kind", "fault"),
    [("ssh", fault) for fault in FAULTS] + [("slurm", fault) for fault in FAULTS if fault.startswith("keeper")],
)
def test_a_crash_ends_the_run_as_offsites_own_fault(request, kind, fault):
    site = request.getfixturevalue(f"{kind}_site")
    host = site.client.machine.lab.hosts["gpu-1" if kind == "ssh" else "hpc"]
    alter_agent(site.client, *FAULTS[fault])

    result = site.run("--name", "r", "--secret", "TOKEN", "--attempts", "2", *held(), env={"TOKEN": SECRET})

    log = host.path("~/.offsite/agent.log")
    assert result.status == 125 and "fault of its own" in result.stderr, result
    assert re.search(r"Traceback \(most recent call last\):\n(.*\n)+\w+Error: planted", log.read_text())
    assert_reported(site.client, log, "Error: planted")
    assert not list(host.path("~/.offsite/projects").glob("*/runs/*/secrets-*"))


def test_a_crash_of_the_keeper_ends_its_running_job_and_frees_the_gpus(client, host):
    alter_agent(client, "agent/attempt/keeper", "SAMPLE_SECONDS = 0.1")
    alter_agent(client, "agent/gpus/usage", failing("sample_gpus"))
    client.run("run", "--on", "gpu-1", "--name", "r", *held()).check(125)

    assert_reported(client, host.path("~/.offsite/agent.log"))
    assert all(gpu["free"] for gpu in client.json("gpus", "--on", "gpu-1")[0]["gpus"])


def test_a_crash_while_one_trial_waits_spares_the_others(client, host):
    alter_agent(client, "agent/schedulers/direct", failing("Direct.allocate", "args[1].run.name == 'r/01'"))
    client.run("run", "--on", "gpu-1", "--name", "r", "--grid", "n=1,2,3", "echo", "{{n}}").check(125)

    assert [run["state"] for run in client.json("ps")] == ["succeeded", "failed", "succeeded"]
    assert_reported(client, host.path("~/.offsite/agent.log"), name="r/01")


def test_a_crash_in_recording_the_end_does_not_hide_the_hosts_runs(client, host):
    alter_agent(client, "agent/lifecycle/ending", failing("conclude", "args[0].run.name == 'r'"))
    client.run("run", "--on", "gpu-1", "--name", "sound", "true").check()
    client.run("run", "--on", "gpu-1", "--name", "r", "true").check(125)

    assert [(run["state"], run["reason"]) for run in client.json("ps")] == [
        ("succeeded", "exited"),
        ("failed", "internal"),
    ]


def test_a_fatal_signal_in_the_supervisor_leaves_its_stack(client, host):
    alter_agent(
        client, "agent/attempt/supervisor", "Supervisor._decide = lambda _: os.kill(os.getpid(), signal.SIGSEGV)"
    )
    client.run("run", "--on", "gpu-1", "--name", "r", *held()).check(125)

    log = host.path("~/.offsite/agent.log")
    assert_reported(client, log, "SIGSEGV")
    assert "Segmentation fault" in log.read_text() and "supervisor.py" in log.read_text()


def test_a_crash_on_a_further_node_of_a_cluster_is_the_runs_cause(client, slurm):
    alter_agent(client, "agent/attempt/keeper", failing("_supervised", "args[0].spec['rank']"))
    client.run("run", "--on", "hpc", "--name", "r", "--nodes", "2", *held()).check(125)

    assert_reported(client, slurm.login.path("~/.offsite/agent.log"))


def test_a_crash_in_a_request_is_logged_without_its_secrets_unless_it_is_a_dry_run(client, host):
    alter_agent(
        client, "agent/requests/launch", "def start(session, **request):\n    raise KeyError(request)\nrender = start"
    )
    log, words = host.path("~/.offsite/agent.log"), ["--on", "gpu-1", "--secret", "TOKEN", "true"]

    client.run("run", "--dry-run", *words, env={"TOKEN": SECRET}).check(125)
    assert not log.exists()
    alter_agent(client, "agent/requests/launch", "def start(session, secrets, **_):\n    raise KeyError(secrets)")
    result = client.run("run", *words, env={"TOKEN": SECRET}).check(125)
    assert "KeyError: {'TOKEN': '***'}" in log.read_text() and "s3cr3t" not in result.output


def test_the_log_is_capped_and_keeps_the_newest_of_errors_and_stderr(tmp_path):
    program = f"""if True:
        import sys, threading
        from offsite.shared import agent_log
        agent_log.start({str(tmp_path)!r}, "test")
        agent_log.take_stderr()
        agent_log.hide(["first line\\nsecond line"])
        for number in [*range(2000), *[2000] * 50]:
            with agent_log.logged("counting"):
                raise ValueError("{{}} <{{}}>".format("x" * 1500, number))
        thread = threading.Thread(target=int, args=["second line https://me:pass@host"])
        thread.start()
    """
    assert not subprocess.run([PYTHON, "-c", program], capture_output=True, check=True).stderr

    text = (tmp_path / "agent.log").read_text()
    assert len(text) <= agent_log.MOST_BYTES and (tmp_path / "agent.log").stat().st_mode & 0o777 == 0o600
    assert [text.count(f"<{number}>") for number in (0, 1999, 2000)] == [0, 1, 1]
    assert text.endswith("'*** https://***@host'\n")


def test_debug_prints_each_request_with_its_time_and_no_secret(client, host):
    words = ["run", "--on", "gpu-1", "--secret", "TOKEN", *bash("true")]
    assert "debug" not in client.run(*words, env={"TOKEN": SECRET}).check().stderr

    stderr = client.run("--debug", *words, env={"TOKEN": SECRET}).check().stderr

    requests = re.findall(r"^debug: gpu-1 (\S+) answered after \d+\.\d+ s$", stderr, re.MULTILINE)
    assert {"launch.probe", "tree.add_snapshot", "launch.start", "status.follow"} <= set(requests)
    assert "s3cr3t" not in stderr

"""What must hold for a run to save its work, and to be found and carried on where it left off."""

import signal

import pytest
from lab import BOARD, SHORT_LIMIT, SHORT_SECONDS, bash, gate, held, wait_until

from offsite.agent.runs.spec import grace_of

COUNT = "echo $WHERE $PWD; echo . >>outputs/count; wc -l <outputs/count"


def test_a_run_resumes_on_its_own_target_and_in_its_own_folder(client, host):
    client.configure("""
        [targets.big]
        host = "gpu-1"
        scratch = "~/big"
        env.WHERE = "big"
        [targets.lab]
        host = "gpu-1"
        env.WHERE = "lab"
    """)
    where, folder, _ = client.run("run", "--on", "lab", "--name", "t", *bash(COUNT)).check().stdout.split()
    assert client.run("resume", "t").check().stdout.split() == [where, folder, "2"]
    assert client.run("run", "--name", "t", *bash(COUNT)).check().stdout.split() == ["lab", folder, "3"]
    assert client.run("resume", "t", "--on", "big").check().stdout.split() == ["big", folder, "4"]


def test_a_trap_and_a_piped_trainer_both_get_to_save(client):
    trainer = "import signal as s; s.signal(15, lambda *_: (print('bye'), open('saved', 'w'))); print('up'); s.pause()"
    client.write("train.py", trainer)
    job = bash("trap 'sleep 0.5 && touch trapped' TERM", "python train.py 2>&1 | tee log")
    client.detach("--name", "t", *job)
    client.wait_for_log("t", "up")
    client.run("stop", "t").check()
    client.run("pull", "t").check()
    assert [client.result("t", name) for name in ("saved", "trapped", "log")] == ["", "", "up\nbye\n"]


def test_resume_arguments_reach_the_trainer_from_the_runs_own_subfolder(client):
    client.write("offsite.toml", """
        [jobs.chain]
        command = "touch $OFFSITE_OUTPUT_DIR/a.pt && echo ${PWD##*/} {{resume_args}} | cat && echo evaluated"
        checkpoint = "$OFFSITE_OUTPUT_DIR/*.pt"
        resume_args = "--resume"
        [jobs.piped]
        extends = "chain"
        command = "echo train | tee log"
    """)  # fmt: skip
    client.write("sub/keep", "")
    assert client.run("run", "chain", "--name", "t", cwd="sub").check().stdout == "sub\nevaluated\n"
    client.run("run", "--name", "other", "true").check()
    assert client.run("resume", "t", "--sync").check().stdout == "sub --resume\nevaluated\n"
    assert client.json("show")["name"] == "t"
    client.run("run", "piped").refused(2, "{{resume_args}}")
    client.run("resume", "t", "--in-place", ".").refused(2, "--sync")
    client.run("resume", "t", "python", "new.py").refused(2, "after --")


def test_a_users_device_mask_cannot_undo_a_claim(client, host):
    host.gpus.occupy(0)
    client.write(".env", "CUDA_VISIBLE_DEVICES=0\n")
    result = client.run("run", "--on", host.name, "--env-file", ".env", *bash("echo $CUDA_VISIBLE_DEVICES")).check()
    assert result.stdout == "1\n" and "--gpu-ids" in result.stderr


def test_a_name_is_taken_on_every_configured_host(lab, client, host):
    second = lab.client()
    second.configure("[targets.gpu-1]")
    client.detach("--on", host.name, "--name", "n", *held())
    second.run("run", "--name", "n", "true").refused(2, "taken", host.name)
    client.run("stop", "n").check()
    client.run("resume", "n", "--on", "local", "-d").check()
    client.run("run", "--on", host.name, "--name", "n", "--replace", "--fresh", "true").check()


@pytest.mark.without_spares
def test_a_waiting_run_moves_with_its_own_code_and_its_watchers(lab, client, pool):
    for host in pool:
        host.gpus.occupy(0, 1)
    client.write("version", "old")
    client.run("run", "true").check()
    launch = client.spawn("run", "--on", "gpu-*", "--name", "r", "cat", "version").wait_for("queued")
    watchers = [client.spawn("wait", "r"), client.spawn("logs", "-f", "r")]
    wait_until(lambda: sum("exec(eval" in each.command for each in pool[0].processes()) >= 3, "the watchers")
    client.write("version", "edited")
    pool[2].gpus.release(0)
    assert launch.wait().check().stdout == "old"
    assert [watcher.wait().check().stdout for watcher in watchers] == ["", "old"]


@pytest.mark.parametrize(("limit", "grace"), [(None, 30), (3600, 30), (10, 2)])
def test_the_default_grace_is_at_most_a_fifth_of_the_limit(limit, grace):
    assert grace_of({"grace": None}, limit) == grace


# Until the supervisor lists the attempt's folder, which it does just after it has found the job still running.
UNTIL_MID_TURN = """
folder=$(dirname "$(readlink /proc/$$/fd/1)"); touch "$folder"/padding-{1..3000}
while kill -CONT $PPID; do for fd in /proc/$PPID/fd/*; do [ "$fd" -ef "$folder" ] && break 2; done; done
""".strip()


@pytest.mark.parametrize("pause", ["true", UNTIL_MID_TURN], ids=["at once", "mid-turn"])
@pytest.mark.parametrize(("code", "state"), [(0, "succeeded"), (3, "failed")])
def test_a_command_that_ends_in_time_has_not_timed_out_however_late_that_is_seen(client, code, state, pause):
    job = bash(pause, "kill -STOP $PPID", f"(sleep {SHORT_SECONDS + 1}; kill -CONT $PPID) &", f"exit {code}")
    client.run("run", "--name", "t", *SHORT_LIMIT, "--attempts", "2", *job).check(code)
    assert client.show("t").items() >= {"state": state, "attempt": 1}.items()


def test_ranks_wait_for_a_first_node_that_is_slow_between_attempts(lab, client, pool):
    client.configure('[targets.pair]\nhosts = ["gpu-1", "gpu-2"]\ntimeout = "3s"')
    job = bash(f"touch {BOARD}/up-$OFFSITE_ATTEMPT-$OFFSITE_NODE_RANK", f"[ $OFFSITE_ATTEMPT = 2 ] || {gate('never')}")
    client.detach("--on", "pair", "--name", "t", "--nodes", "2", *SHORT_LIMIT, "--attempts", "2", *job)
    keeper = min(each.pid for each in pool[0].processes() if "entry.py" in each.command)
    pool[0].signal([keeper], signal.SIGSTOP)
    wait_until(lambda: list(pool[1].path("~/.offsite").glob("projects/*/ranks/*/attempts/2/log")), "node 1 to go on")
    pool[1].run("sleep", "4")  # longer than a call to node 0 may take to be accepted
    pool[0].signal([keeper], signal.SIGCONT)
    assert client.json("wait", "t")["attempt"] == 2


def test_a_run_on_a_host_that_is_gone_can_be_given_up(lab, client, host):
    client.detach("--on", host.name, "--name", "t", "-o", "timeout=3s", *held())
    host.power_off()
    client.drop_connections()
    assert host.name in client.show("t")["message"]
    host.write("/etc/machine-id", "f" * 32)  # as when a pod is made anew around the same home
    host.power_on()
    assert (client.show("t")["state"], client.show("t")["reachable"]) == ("running", False)
    assert client.json("stop", "t", "--force")["state"] == "lost"
    host.power_off()
    client.drop_connections()
    client.run("rm", "--force", "t").check()
    listing = client.run("ps", "--json").check()
    assert listing.json() == [] and not listing.stderr


def test_a_program_can_interrupt_a_wait_and_change_its_variables(client):
    program = """
        import os, signal, offsite
        for seed in "12":
            os.environ["SEED"] = seed
            print(offsite.run("echo $SEED").wait().logs(), end="")
        run = offsite.run(["sleep", "1000"])
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(1)
        try:
            run.wait()
        except KeyboardInterrupt:
            print(run.stop().state)
    """
    assert client.python(program).check().stdout == "1\n2\nstopped\n"

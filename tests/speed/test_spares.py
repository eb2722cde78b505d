"""The agent that a command leaves on a host for the next one."""

import signal

import pytest
from lab import BOARD, PASSWORD, gate, wait_until
from lab.altered import alter_agent

SIGNING = """
    _unsigned = probe

    def probe(session, **arguments):
        with open("/run/board/agent", "w") as file:
            file.write(str(os.getpid()))
        return _unsigned(session, **arguments)
"""
TELLING = """
    _untold = wait

    def wait(offer, read_hello, busy):
        def read():
            open(f"/run/board/ready-{os.getpid()}", "w").close()
            hello = read_hello()
            os.unlink(f"/run/board/ready-{os.getpid()}")
            return hello

        return _untold(offer, read, busy)
"""


@pytest.fixture
def client(lab):
    client = lab.client()
    alter_agent(client, "agent/requests/launch", SIGNING)
    alter_agent(client, "agent/spare", TELLING)
    return client


def agents(host):
    return [each.pid for each in host.processes() if "sys.stdin.buffer" in each.command and "python" in each.name]


def holders(client):
    return [each.pid for each in client.machine.processes() if "spare_holder" in each.command]


def await_spare(client, host):
    """Its id, once it has its imports done."""

    def waiting():
        ready = [pid for pid in agents(host) if (host.lab.board / f"ready-{pid}").exists()]
        return len(ready) == 1 == len(holders(client)) and ready[0]

    return wait_until(waiting, lambda: f"a spare: {host.processes()}")


def printed(client, host, script, **options):
    return client.run("run", "--on", host.name, "bash", "-c", script, **options).check().stdout


def served_by(host):
    return int((host.lab.board / "agent").read_text())


@pytest.fixture
def warm(client, host):
    printed(client, host, "true")
    return await_spare(client, host)


def test_each_command_takes_the_spare_and_leaves_one_and_it_ends_with_the_login(client, host, warm):
    sessions = host.sessions()

    assert printed(client, host, "echo trained") == "trained\n"

    assert served_by(host) == warm != await_spare(client, host)
    assert (host.logins(), host.sessions()) == (1, sessions + 1)
    client.sh("ssh -O exit -S $XDG_RUNTIME_DIR/offsite/*[0-9a-f][0-9a-f][0-9a-f] any").check()
    wait_until(lambda: not agents(host) and not holders(client), "the spare to end")
    assert printed(client, host, "echo again") == "again\n"


def test_it_ends_by_itself_on_either_side(client, host):
    alter_agent(client, "channel/spares", "IDLE_SECONDS = 1")
    printed(client, host, "true")
    wait_until(lambda: not holders(client) and not agents(host), "the spare to end")
    sessions = host.sessions()

    alter_agent(client, "channel/spares", "IDLE_SECONDS, GRACE_SECONDS = 600, -597")
    printed(client, host, "true")
    wait_until(lambda: host.sessions() >= sessions + 2, "a spare")
    client.machine.partition()
    wait_until(lambda: not agents(host), "the spare to end without a word from the client")


@pytest.mark.parametrize("edit", ["export ADDED=1", "", "export OLD=2", "export OLD=1; umask 077"])
def test_a_job_gets_what_the_start_up_files_say_now(client, host, edit):
    host.write("~/.bashrc", ". ~/.included\n")
    host.write("~/.included", "export OLD=1\n")
    script = 'echo "$OLD $ADDED $(umask)"'
    before = printed(client, host, script)
    await_spare(client, host)

    host.write("~/.included", edit + "\n")

    after = printed(client, host, script)
    assert before != after == printed(client, host, script, env={"OFFSITE_KEEP_CHANNEL": "0"})


def test_an_edit_while_the_spare_starts_is_seen_too(lab, client, host):
    host.write("~/.included", "export MODE=old\n")
    hold = f"if [[ $BASH_EXECUTION_STRING == *'; exit' ]]; then touch {BOARD}/read; {gate()}; fi"
    host.write("~/.bashrc", f". ~/.included\n{hold}\n")
    printed(client, host, "true")
    wait_until((lab.board / "read").exists, "the spare's shell to have read the file")

    host.write("~/.included", "export MODE=new\n")
    lab.open_gate()

    assert printed(client, host, "echo $MODE") == "new\n"


def test_a_host_that_changes_at_every_look_is_left_without(client, host):
    host.write("~/.bashrc", "export TOKEN=$RANDOM$RANDOM\n")
    tokens = {printed(client, host, "echo $TOKEN") for _ in range(2)}
    wait_until(lambda: not holders(client) or printed(client, host, "true"), "no more spares")
    sessions = host.sessions()

    tokens.add(printed(client, host, "echo $TOKEN"))

    assert len(tokens) == 3 and host.sessions() == sessions + 1 and not holders(client)


def test_new_code_another_root_and_new_ssh_settings_each_get_a_new_agent(lab, client, host, warm):
    def is_served_anew(*options, **more):
        spare = await_spare(client, host)
        client.run("run", "--on", host.name, *options, "true", **more).check()
        return served_by(host) != spare

    alter_agent(client, "agent/requests/status", "# an upgrade")
    assert is_served_anew() and not is_served_anew()
    client.write("~/.ssh/extra", "SendEnv MODE\n")
    assert is_served_anew(env={"MODE": "a"}) and not is_served_anew(env={"MODE": "a", "OTHER": "b"})
    assert is_served_anew()
    assert is_served_anew("-o", "root=~/elsewhere") and host.path("~/elsewhere/projects").is_dir()
    assert host.logins() == 1

    await_spare(client, host)
    other = lab.add_host("gpu-2", gpus=1)
    client.write("~/.ssh/extra", f"HostName {other.address}\nHostKeyAlias gpu-2\n")
    assert printed(client, host, "uname -n") == "gpu-2\n"


@pytest.mark.parametrize(
    "harm", ["reboot", "kill the agent", "kill the holder", "freeze the holder", "remove the root"]
)
def test_a_command_goes_on_whatever_has_become_of_the_spare(client, host, warm, harm):
    holder = holders(client)
    {
        "reboot": host.reboot,
        "kill the agent": lambda: host.signal([warm]),
        "kill the holder": lambda: client.machine.signal(holder),
        "freeze the holder": lambda: client.machine.signal(holder, signal.SIGSTOP),
        "remove the root": lambda: host.sh("rm -r ~/.offsite", user="alice").check(),
    }[harm]()

    assert printed(client, host, "echo once >> ~/starts; cat ~/starts") == "once\n"
    client.machine.signal(holder, signal.SIGCONT)


def test_there_is_none_when_switched_off_in_a_dry_run_or_on_the_users_own_login(client, host, warm):
    printed(client, host, "true", env={"OFFSITE_KEEP_CHANNEL": "0"})
    assert served_by(host) != warm
    wait_until(lambda: not agents(host) and not holders(client), "the spare to be ended")

    client.run("run", "--dry-run", "--on", host.name, "true").check()
    assert not holders(client)
    client.write("~/.ssh/extra", "ControlMaster auto\nControlPath /run/lab/%C\n")
    printed(client, host, "true")
    assert not holders(client)


def test_a_server_with_a_second_factor_and_few_sessions_sees_one_login(lab, client):
    host = lab.add_host("guarded", gpus=1, login="key+code", sshd_config="MaxSessions 2")
    first = client.spawn("gpus", "--on", host.name, terminal=True).wait_for("assword:")
    first.type(PASSWORD + "\n")
    first.wait().check()
    connections = host.connections()

    for root in ("a", "a", "b", "b"):
        client.run("run", "--on", host.name, "-o", f"root=~/{root}", "true").check()

    assert host.connections() == connections

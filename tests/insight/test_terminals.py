"""Colour, width, pipes, other people's escape codes, and completion in real shells."""

import re
import shutil

import pytest
from lab import bash

COLOUR = re.compile(r"\x1b\[[0-9;]*m")
EVIL = "\x1b]0;owned\x07\x1b[2J\u009b"


def test_what_reaches_a_terminal_and_a_pipe(client):
    client.machine.gpus.set(1)
    client.machine.gpus.change(0, name=f"A100{EVIL}", processes=((4_000_000, EVIL, 100),))
    client.write(f"train{EVIL}.sh", f"echo 'wandb: Syncing run w{EVIL}'; echo 'CUDA out of memory {EVIL}'; exit 1")
    client.run("run", "--name", "x", "--env", f"A={EVIL}", "bash", f"train{EVIL}.sh").check(1)
    assert "\x1b" not in client.run("run", "--name", f"y{EVIL}", "true").refused(2).output
    reports = "offsite ps; offsite show; offsite gpus; offsite doctor"

    def on_terminal(script):
        return client.sh(script, terminal=True).stdout

    coloured = on_terminal(reports)
    assert COLOUR.search(coloured) and not re.search("[\x1b\x07\x9b]", COLOUR.sub("", coloured))
    narrow = on_terminal("stty cols 40; unset COLUMNS; export NO_COLOR=1; offsite ps; offsite show")
    assert "\x1b" not in narrow and "failed" in narrow
    assert not [line for line in narrow.splitlines() if len(line) > 40 and len(line.split()) > 2]
    piped = client.sh("offsite ps | cat; offsite show | true")
    assert "\x1b" not in piped.stdout and "exited with status 1." in piped.stdout and not piped.stderr


BASH = """
eval "$(offsite completion bash)"
COMP_WORDS=($1); [[ $1 = *" " ]] && COMP_WORDS+=(""); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
$(complete -p offsite | sed -E 's/.*-F ([^ ]+).*/\\1/') offsite; echo "${COMPREPLY[*]}"
"""


def test_bash_completes_from_local_files(client, host):
    client.write("offsite.toml", '[jobs.train]\ncommand = "true"\n[targets.lab]\nkind = "ssh"\nhosts = ["gpu-*"]')
    client.run("run", "--on", "lab", "--name", "brisk-otter", *bash("true")).check()
    sessions = host.sessions()
    expected = {
        "offsite do": "doctor",
        "offsite run t": "train",
        "offsite run --gpu-m": "--gpu-memory",
        "offsite run --on ": "lab local gpu-1",
        "offsite run --on lab,g": "lab,gpu-1",
        "offsite show b": "brisk-otter",
    }
    asked = {line: client.start("bash", "-c", BASH, "bash", line) for line in expected}
    assert {line: shell.wait().check().stdout.strip() for line, shell in asked.items()} == expected
    assert host.sessions() == sessions

    client.write("offsite.toml", "[jobs")
    assert client.start("bash", "-c", BASH, "bash", "offsite run t").wait().output.strip() == ""


@pytest.mark.parametrize("command", ["run", "pipeline", "show", "exec", "tensorboard"])
def test_completion_loads_nothing_that_reaches_a_host(client, command):
    asking = {"_OFFSITE_COMPLETE": "bash_complete", "COMP_WORDS": f"offsite {command} a", "COMP_CWORD": 2}
    imported = client.run(env={**asking, "PYTHONPROFILEIMPORTTIME": 1}).check().stderr
    assert "offsite.config.load" in imported and "offsite.channel.connection" not in imported


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_complete_a_job(client, shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    client.write("offsite.toml", '[jobs.smoke-test]\ncommand = "true"')
    if shell == "fish":
        script = "offsite completion fish | source; complete -C 'offsite run smo'"
        assert client.start("fish", "-c", script).wait().check().stdout.split() == ["smoke-test"]
        return
    client.write("~/.zshrc", 'autoload -U compinit; compinit -u; eval "$(offsite completion zsh)"; PS1=ready')
    zsh = client.start("zsh", "-d", terminal=True).wait_for("ready")
    zsh.type("offsite run smo\t")
    zsh.wait_for("ke-test")

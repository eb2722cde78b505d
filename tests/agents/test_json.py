"""With --json, stdout is one value of a bounded size, whatever happens."""

import re

import click
import pytest
from lab import bash, held
from lab.client import OFFSITE

from offsite.cli import offsite
from offsite.cli.json_request import asks_for_json
from offsite.shared.errors import UsageError

# They need a terminal, stay open, or print text that is their whole result.
WITHOUT_JSON = {"top", "shell", "attach", "forward", "tensorboard", "jupyter", "vm ssh"}
WITHOUT_JSON |= {"plot", "help", "schema", "completion", "env export"}


def commands(group=offsite, before=""):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        yield from commands(command, f"{name} ") if isinstance(command, click.Group) else [(before + name, command)]


def error(result, status):
    (problem,) = result.refused(status).json().values()
    assert problem.keys() == {"code", "fact", "evidence", "hint"}
    return problem


def test_every_other_command_has_json():
    assert {name for name, each in commands() if "as_json" not in [p.name for p in each.params]} == WITHOUT_JSON


@pytest.mark.parametrize(
    ("line", "is_ours"),
    [
        ("run --json python train.py", True),
        ("run --gpu 2 --json python train.py", True),
        ("run train --on lab --json", True),
        ("--json ps", True),
        ("nonsense r --json", True),
        ("vm list --json", True),
        ("exec r --json ls", True),
        ("run python train.py --json", False),
        ("run --detatch ./train.sh --json", False),
        ("run train -- --json", False),
        ("run -- train --json", False),
        ("run --note --json true", False),
        ("resume r -- --json", False),
        ("exec r ls --json", False),
        ("exec --vm box ls --json", False),
    ],
)
def test_whose_json_it_is(line, is_ours):
    assert asks_for_json(offsite, line.split(), lambda: ["train"]) == is_ours


def test_whose_json_it_is_when_the_jobs_cannot_be_read():
    def broken():
        raise UsageError("broken")

    lines = ("run fit --json", "run sh --json", "run ./fit --json", "run accelerate-x launch --json")
    assert [asks_for_json(offsite, line.split(), broken) for line in lines] == [True, False, False, False]


def test_an_error_is_one_value_with_the_same_status_and_text(client):
    for words, status, code in [
        ("show nothing", 2, "no_run"),
        ("wait --timeout 5", 2, "usage"),
        ("ps --bogus", 2, "usage"),
        ("status", 2, "usage"),
        ("gpus --limit 0", 2, "usage"),
    ]:
        plain, result = client.run(*words.split()), client.run(*words.split(), "--json")
        problem = error(result, status)
        assert (problem["code"], plain.status, plain.stdout, plain.stderr) == (code, status, "", result.stderr)
        assert problem["fact"] in result.stderr
    client.run("ps", "--limit", "3").refused(2, "--json")
    assert client.run("run", "--gpus", "many", "true", "--json").refused(2).stdout == ""
    client.write("offsite.toml", "[jobs.fit\n")
    assert "offsite.toml" in error(client.run("run", "fit", "--json"), 2)["fact"]


@pytest.mark.parametrize(
    ("broken", "key"), [("find.list_runs", "error"), ("control.remove", "error"), ("status", "name")]
)
def test_an_internal_error_is_a_value_unless_one_has_been_printed(client, broken, key):
    client.run("run", "--name", "r", "true").check()
    words = {"find.list_runs": ["ps"], "control.remove": ["rm", "r"], "status": ["wait", "r"]}[broken]
    result = client.python(f"""
        import sys
        from offsite.cli import main
        from offsite.operations.runs import control, find, follow
        {broken.replace("status", "follow.exit_status")} = None
        sys.argv[1:] = {[*words, "--json"]}
        main()
    """)
    value = result.refused(125, "fault of its own").json()
    assert key in value and value.get("error", {"code": "internal"})["code"] == "internal"


def test_ctrl_c_is_a_value_that_says_what_became_of_the_run(client, host):
    launch = client.spawn("run", "--json", "--on", host.name, "--name", "r", *held()).wait_for("ready")
    launch.interrupt()
    assert error(launch.wait(), 130)["fact"] == "Detached. r carries on."
    waiting = client.spawn("--debug", "wait", "r", "--json").wait_for("status.named answered")
    waiting.interrupt()
    assert error(waiting.wait(), 130)["code"] == "interrupted"
    client.run("stop", "r").check()


def test_a_huge_log_and_an_endless_line_give_their_end(client):
    client.write(
        "train.py",
        """
        import os, sys
        print("first", flush=True)
        os.ftruncate(1, 2**30)
        os.lseek(1, 0, os.SEEK_END)
        sys.stdout.write("x" * 5_000_000 + "the end")
        sys.exit(1)
    """,
    )
    launch = client.run("run", "--json", "--confirm", "60s", "--name", "r", "python3", "train.py").check(1)
    logs = client.run("logs", "r", "--json").check()
    assert logs.json()["log"].endswith("xthe end") and "the end of 1 GB" in logs.json()["cut"][0]
    for result in (launch, logs, client.run("show", "r", "--json").check(), client.run("wait", "r", "--json").check(1)):
        assert len(result.output) < 25_000


def test_a_log_is_given_as_a_terminal_shows_it_and_stays_whole_without_json(client):
    job = bash("seq 3000", r"printf '\033[31m10%%\r100%%\033[0m\r\n\nbad \377\n'")
    client.run("run", "--name", "r", *job).check()
    assert client.json("logs", "r", "-n", "4")["log"] == "3000\n100%\n\nbad \ufffd\n"
    assert len(client.json("logs", "r")["log"].splitlines()) == 100
    assert "cut" not in client.json("logs", "r", "-n", "3003")
    assert client.run("logs", "r").check().stdout.startswith("1\n2\n")
    assert error(client.run("logs", "r", "-f", "--json"), 2)["code"] == "usage"


def test_limit_keeps_what_matters_and_says_what_it_left_out(client):
    client.run("run", "--name", "s", "--grid", "x=0,00,000,3", *bash("echo trial {{x}}; exit {{x}}")).check(3)
    (failed,) = client.run("wait", "s", "--json", "--limit", "1").check(3).json()
    assert (failed["name"], failed["cut"]) == ("s/03", ["This list has 1 of 4 entries. Raise --limit for more."])
    assert [each["log"] for each in client.json("logs", "s", "--limit", "2")] == ["trial 0\n", "trial 3\n"]
    assert client.json("ps", "--limit", "4") == client.json("ps")

    for number in range(300):
        client.write(f"code/{number}.py", "x = 1\n" * (1900 if number == 0 else 1))
    plan = ["--dry-run", "--grid", "x=" + ",".join(map(str, range(2000))), "echo", "{{x}}"]
    whole, short = client.json("run", *plan), client.json("run", "--limit", "60", *plan)
    assert (len(whole["files"]), len(whole["trials"]), "cut" in whole) == (300, 2000, False)
    assert (len(short["files"]), len(short["trials"])) == (60, 60) and "60 of 2,000" in str(short["cut"])

    client.run("run", "--name", "r", "true").check()
    assert [run["name"] for run in client.json("ps", "--limit", "1")] == ["r"]
    differences = client.json("diff", "s/00", "r")
    assert len(differences["code"]) == 100 and "`code[].diff` has the first 10,000" in str(differences["cut"])
    assert "cut" not in client.json("diff", "s/00", "r", "--limit", "300")


def test_limit_also_holds_for_the_news_of_trials(lab, client):
    launch = client.spawn("run", "--json", "--limit", "2", "--grid", "n=1,2,3,4", *held()).wait_for("4 trials")
    lab.open_gate()
    told = launch.wait().check().stderr
    assert len(re.findall(r"/0\d succeeded", told)) == 2 and told.count("left out, because of --limit") == 1


def test_exec_gives_the_ends_of_both_streams(lab, client):
    client.detach("--name", "r", *held())
    client.wait_for_state("r", "running")
    result = client.run("exec", "r", "--json", *bash("seq 1000000; echo oops >&2; exit 4")).check(4).json()
    assert (result["exit_code"], result["stderr"]) == (4, "oops\n") and "`stdout` is the end of" in result["cut"][0]
    assert result["stdout"].endswith("\n1000000\n") and len(result["stdout"]) < 20_000
    assert client.run("exec", "r", "echo", "--json").check().stdout == "--json\n"
    assert client.run("exec", "r", "--json", "no-such-program").check(127).json()["error"]["hint"]
    assert client.sh(f"{OFFSITE} exec r --json cat <&-").check().json()["stdout"] == ""
    assert client.json("tag", "r", "good")["tags"] == ["good"] and client.json("note", "r", "why")["note"] == "why"
    lab.open_gate()
    client.run("wait", "r").check()


def test_a_pipeline_keeps_its_steps_off_stdout(client):
    assert client.json("init", "--dry-run")["path"].endswith("offsite.toml")
    client.write(
        "offsite.toml",
        """
        [jobs.fit]
        command = "echo fitting"
        name = "fit"

        [pipelines.all]
        steps = [{ name = "train", job = "fit" }, { name = "check", local = "echo checking; exit 5" }]
    """,
    )
    assert [step["step"] for step in client.json("pipeline", "all", "--dry-run")] == ["train", "check"]
    result = client.run("pipeline", "all", "--json").refused(5, "fitting", "checking")
    assert result.json() == [
        {"step": "train", "run": "fit", "done": True},
        {"step": "check", "run": None, "done": False},
    ]


def test_a_kept_machine_is_reported_at_each_step(client, cloud):
    client.configure('[targets.vm]\nkind = "gce"\ngpus = "l4"')
    client.run("vm", "create", "box", "--lifetime", "1h").check()
    stopped, started = (client.run("vm", verb, "box", "--json").check().json() for verb in ("stop", "start"))
    assert (stopped["state"], started["state"]) == ("stopped", "running")
    assert client.run("vm", "delete", "box", "--json").check().json() == [{"name": "box"}]

"""What offsite tells a user is true, and can be followed to the letter."""

import ast
import re

import pytest
from lab import REPO, held

from offsite.cli import COMMANDS
from offsite.cli.commands.help import topics
from offsite.operations.planning.script_check import script_of


def test_one_gpu_is_not_shown_as_none_and_pasting_the_banner_stops_nothing(client, host):
    banner = client.run("run", "-d", "--on", "gpu-1", "--name", "x", *held()).check().stderr
    assert client.wait_for_state("x", "running")["gpu_ids"] == [0]
    for shown in (banner, client.run("show", "x").stdout):
        assert re.search(r"GPUs +1 \(#0\)", shown)
    assert " 1(#0) " in client.run("ps").stdout
    assert re.search(r"next +(.*)", banner)[1] == "offsite logs -f x"
    client.sh(banner[banner.index("  next") :])
    assert client.show("x")["state"] == "running"
    client.run("stop", "x").check()


def test_an_unknown_command_points_to_the_right_one(client):
    for word, meant in {"status": "ps", "ls": "ps", "kill": "stop", "cancle": "stop", "resum": "resume"}.items():
        assert f"Did you mean `offsite {meant}`?" in client.run(word).check(2).stderr
    assert "offsite --help" in client.run("python", "train.py").check(2).stderr


def test_messages_point_to_real_topics_and_never_to_a_folder_that_is_not_installed():
    known = {*topics().values(), *(name for group in COMMANDS.values() for name in group)}
    for file in (REPO / "src").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        docstrings = [node.value for node in nodes if isinstance(node, ast.Expr)]
        texts = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
        assert not [text for text in texts if re.search(r"(?<![\w/.])docs/[\w/-]+\.md", str(text))], file
        assert set(re.findall(r"`offsite help ([a-z/-]+)`", file.read_text())) <= known, file


def test_resume_after_an_edit_says_to_add_sync(client):
    client.write("bug.py", "raise SystemExit(3)")
    client.run("run", "--name", "x", "python3", "bug.py").check(3)
    assert "changed" not in client.run("resume", "x").check(3).stderr
    client.write("bug.py", "pass")
    said = client.run("resume", "x").check(3).stderr
    assert "bug.py has changed since" in said and "add --sync" in said
    assert "changed since" not in client.run("resume", "x", "--sync").check().stderr


def test_a_script_that_is_not_sent_is_caught_before_anything_starts(client):
    for name in ("train.py", "tools/prepare.sh", "pkg/__init__.py", "pkg/fit.py", "private.py", "offsite.toml"):
        client.write(name, "")
    client.write(".gitignore", "private.py\n")
    client.run("run", "python3", "-u", "trian.py").refused(2, "trian.py", "Did you mean train.py?")
    client.run("run", "bash", "prepare.sh").refused(2, "Did you mean tools/prepare.sh?")
    client.run("run", "python3", "train.py", cwd="tools").refused(2, "Did you mean ../train.py?")
    client.run("run", "python3", "-m", "pkg.fitt").refused(2, "Did you mean pkg/fit.py?")
    client.run("run", "python3", "private.py").refused(2, "It is ignored")
    assert client.json("ps") == []
    assert "warning: The command runs other.py" in client.run("run", "--dry-run", "python3", "other.py").check().stderr
    for words in (["python3", "-m", "pkg.fit"], ["python3", "-m", "json.tool"], ["python3", "pkg"]):
        assert "warning" not in client.run("run", "--dry-run", *words).check().stderr
    client.run("run", "--name", "x", "cp", "train.py", "train2.py").check()
    client.run("run", "--name", "x", "python3", "train2.py").check()


@pytest.mark.parametrize(
    ("command", "script"),
    [
        ("A=1 python3.12 -X dev -u 'my fit.py' --lr 1 | tee log", "my fit.py"),
        (["torchrun", "--nproc_per_node", "2", "fit.py", "conf.py"], "fit.py"),
        (["uv", "run", "python", "-m", "torch.distributed.run", "--standalone", "fit.py"], "fit.py"),
        (["accelerate", "launch", "-m", "pkg.fit", "conf.py"], None),
        (["./fit.sh"], "./fit.sh"),
        ("cd src && python fit.py", None),
        ("make fit.py; python fit.py", None),
        ("python old.py || python new.py", None),
        (["uv", "run", "--directory", "src", "python", "fit.py"], None),
        (["mytool", "fit.py"], None),
    ],
)
def test_only_the_first_programs_script_is_looked_for(command, script):
    assert script_of(command)[0] == script

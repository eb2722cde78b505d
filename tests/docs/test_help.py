import re
import tomllib

import pytest
import yaml
from lab import REPO

from offsite.cli import COMMANDS
from offsite.cli.commands.help import topics

DOCS = REPO / "docs"


def test_the_topics_are_the_users_pages_and_the_wheel_has_just_those():
    entries = [
        entry
        for section in yaml.safe_load((REPO / "mkdocs.yml").read_text())["nav"]
        for title, entries in section.items()
        if title != "Contributing"
        for entry in entries
    ]
    for_users = {DOCS / (entry if isinstance(entry, str) else next(iter(entry.values()))) for entry in entries}
    wheel = tomllib.loads((REPO / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    shipped = set()
    for source, destination in wheel["force-include"].items():
        assert destination == source.replace("docs", "offsite/manual", 1)
        shipped.update((REPO / source).rglob("*") if (REPO / source).is_dir() else [REPO / source])
    assert topics().keys() == for_users == shipped
    assert len(set(topics().values())) == len(for_users)
    assert not set(topics().values()) & {name for group in COMMANDS.values() for name in group}


def test_a_pipe_gets_plain_pages_whose_links_can_be_typed(client):
    assert re.search(r"(?m)^  help ", client.run("--help").check().stdout)
    listed = re.findall(r"(?m)^  (\S+)", client.run("help").check().stdout)
    assert listed == list(topics().values())
    text = (
        client.python(f"""
        from offsite.cli import offsite
        for topic in {listed}:
            offsite.main(["help", topic], standalone_mode=False)
    """)
        .check()
        .stdout
    )
    assert "\n# Slurm\n" in text and "Python API (`offsite help reference/python`)" in text
    assert "Testing (in offsite's repository)" in text
    assert not re.findall(r"\]\((?!http).*|\x1b|<!--", text)


def test_a_terminal_gets_a_rendered_page_in_its_pager(client):
    shown = client.run("help", "keys", terminal=True, env={"PAGER": "tee paged", "COLUMNS": "80"}).check().stdout
    paged = (client.project / "paged").read_text()
    assert "gpu_busy_percent" in shown and "gpu_busy_percent" in paged
    assert "|---" not in paged and "…" not in paged


@pytest.mark.parametrize("words", [["run"], ["vm", "create"]])
def test_a_commands_name_gives_its_options(client, words):
    assert client.run("help", *words).check().stdout == client.run(*words, "--help").stdout


def test_asking_for_help_runs_nothing(client):
    assert "Usage: offsite run" in client.run("help", "run", "true").check().stdout
    assert client.json("ps") == []


def test_an_unknown_topic_gets_the_nearest(client):
    for words, meant in {
        "slrum": "slurm",
        "nodes": "several-nodes",
        "resme": "resume",
        "vm crate": "vm create",
    }.items():
        client.run("help", *words.split()).refused(2, f"Did you mean `offsite help {meant}`?")
    for topic in ("../pyproject.toml", "testing"):
        client.run("help", topic).refused(2, "no topic")


def test_an_option_takes_the_next_word_as_its_value_and_cannot_do_without(client):
    client.run("run", "--dry-run", "--name").refused(2, "--name", "requires an argument")
    client.run("run", "--resume-args", "--resume", "--name", "r", "true").check()
    assert client.json("show", "r")["options"]["resume_args"] == "--resume"

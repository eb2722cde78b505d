"""The skill: its format, its commands and its installation."""

import json
import re

import yaml

from offsite.operations import skill

COPIES = (".agents/skills/offsite/SKILL.md", ".claude/skills/offsite/SKILL.md")
TRAINER = """
    import os, time
    print("step 1 val_loss=0.4")
    open("outputs/model.txt", "w").write("weights")
    while (os.environ["OFFSITE_RUN"], os.environ["OFFSITE_ATTEMPT"]) == ("fit", "1"):
        time.sleep(0.1)
"""


def test_it_has_the_agent_skills_format_and_is_short():
    before, front, body = skill.text().split("---\n", 2)
    fields = yaml.safe_load(front)
    assert not before and fields.keys() == {"name", "description"}
    assert re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", fields["name"]) and all(f"/{fields['name']}/" in c for c in COPIES)
    assert 0 < len(fields["description"]) <= 1024 and not {"<", ">"} & set(fields["description"])
    assert len(body.splitlines()) < 100 and len(body) < 5000


def test_every_command_in_it_works(client, pool):
    client.configure('[targets.lab]\nkind = "ssh"\nhosts = ["gpu-*"]')
    client.write("train.py", TRAINER)
    blocks = re.findall(r"(?ms)^```sh\n(.*?)^```$", skill.text())
    lines = "".join(blocks).splitlines()
    in_prose = re.findall(r"`(offsite [^`]+)`", skill.text())
    printed = {}
    for line in [*in_prose, *lines]:
        stdout = client.sh(line).check().stdout
        printed.setdefault(line.split()[1], json.loads(stdout) if "--json" in line else stdout)
    assert printed["wait"]["until"]["value"] == 0.4 and printed["wait"]["ended"] is False
    assert "val_loss=0.4" in printed["logs"]["log"] and "A100" in printed["exec"]["stdout"]
    assert [row["name"] for row in printed["compare"]] == ["fit", "lr/00", "lr/01"]
    assert client.result("fit", "outputs/model.txt") == "weights"


def test_installing_twice_is_fine_and_an_edit_is_kept(client):
    client.git("init")
    client.write("src/model.py", "")
    assert [copy["changed"] for copy in client.json("skill", "--install", cwd="src")] == [True, True]
    first, second = (client.project / copy for copy in COPIES)
    assert first.read_text() == second.read_text() == client.run("skill").check().stdout

    first.write_bytes(first.read_bytes().replace(b"\n", b"\r\n"))  # as git may check it out
    assert [copy["changed"] for copy in client.json("skill", "--install")] == [False, False]
    first.write_text(skill._stamped("An earlier release's text.\n"))
    assert [copy["changed"] for copy in client.json("skill", "--install")] == [True, False]

    second.write_text(edited := skill.text() + "Use only gpu-2.\n")
    client.run("skill", "--install").refused(2, "edited", COPIES[1], "--force")
    assert second.read_text() == edited
    client.run("skill", "--install", "--force").check()
    assert first.read_text() == second.read_text() == skill.text()


def test_a_link_between_the_folders_stays_and_one_out_of_the_project_is_refused(client):
    (client.project / ".claude").symlink_to(client.home)
    client.run("skill", "--install").refused(2, "out of the project")
    assert not (client.home / "skills").exists()
    (client.project / ".claude").unlink()
    (client.project / ".claude").symlink_to(".agents")
    client.run("skill", "--install").check()
    assert (client.project / ".claude").is_symlink() and (client.project / COPIES[1]).read_text() == skill.text()

"""Follows docs/how-to/python.md as its reader does, on a real SSH host, and holds the reference to the code."""

import inspect
import re

from docs.test_tutorial import File, follow, steps
from lab import PYTHON, REPO

import offsite

PAGE = REPO / "docs/how-to/python.md"


def test_every_script_prints_what_the_page_shows(client, host):
    follow(PAGE, client, client.project)


def test_a_users_type_checker_accepts_the_scripts_and_finds_mistakes(client):
    scripts = [step for step in steps(PAGE) if isinstance(step, File) and step.name != "train.py"]
    for script in scripts:
        client.write(script.name, script.text)
    wrong = ["offsite.sweeep()", "offsite.get().wait().stat", "offsite.sweep()[0].metrics()['loss']['lats']"]
    client.write("wrong.py", "\n".join(["import offsite", *wrong]))
    names = " ".join(script.name for script in scripts)
    options = "--config-file= --ignore-missing-imports --follow-imports=silent --no-error-summary"
    result = client.sh(f"{PYTHON} -m mypy {options} {names} wrong.py", timeout=200)
    assert re.findall(r"(?m)^(\S+): error", result.stdout) == ["wrong.py:2", "wrong.py:3", "wrong.py:4"], result.output


def test_the_reference_has_every_name_with_its_signature():
    page = (REPO / "docs/reference/python.md").read_text()
    public = {name: getattr(offsite, name) for name in offsite.__all__}
    members = [
        (name, value)
        for kind in (offsite.Run, offsite.Sweep, offsite.Comparison, offsite.Executor)
        for name, value in inspect.getmembers(kind)
        if not name.startswith("_") and name not in ("count", "index")
    ]
    for name, value in [*public.items(), *members]:
        assert value.__doc__, name
        if not inspect.isfunction(value):
            assert f"`{name}`" in page
            continue
        given = [each for each in inspect.signature(value).parameters.values() if each.name != "self"]
        bare = inspect.Signature([each.replace(annotation=each.empty) for each in given])
        assert f"{name}{bare}`" in page

"""A build is found by its name. If these change, every host builds again, and a resumed run gets other versions."""

import os

import pytest

from offsite.agent.environments.builder import BuildRequest, EnvironmentBuilder
from offsite.agent.environments.building import Build
from offsite.shared.dependencies.manifests import image_inputs
from offsite.shared.dependencies.project import ProjectReader
from offsite.shared.records.defaults import JOB
from offsite.shared.tree.entries import hash_inputs

FILES = {
    "requirements.txt": "-c pins.txt\n--pre\n-e .[dev]\n./vendor\n",
    "pins.txt": "a<2",
    "vendor/setup.py": "",
    "pyproject.toml": "[project]\nname = 'me'\ndependencies = ['a']\noptional-dependencies.dev = ['b']",
    "environment.yml": "name: x\ndependencies:\n- python\n- pip:\n  - -r requirements.txt\n",
    "Dockerfile": "FROM x\nCOPY . .\nRUN pip install -c pins.txt a",
    **dict.fromkeys(("uv.lock", "poetry.lock", "pixi.toml"), ""),
}


@pytest.fixture
def project(tmp_path):
    (tmp_path / "vendor").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
        os.utime(tmp_path / name, (1, 1))
    return ProjectReader(str(tmp_path))


@pytest.mark.parametrize(
    ("requirements", "key"),
    [
        ("requirements.txt", "2c31dc284b17"),
        ("environment.yml", "301e0a9cd0b9"),
        ("uv.lock", "05d2ffbdd592"),
        ("poetry.lock", "9708b31a8c4b"),
        ("pixi.toml", "a77ef34dfe19"),
        (None, "dfa65c0e72cc"),
    ],
)
def test_each_installer_names_its_builds_as_before(project, tmp_path, requirements, key):
    job = {**JOB, "requirements": requirements, "extras": ["dev"], "pip_args": ["--pre"], "setup": ["cat pins.txt"]}
    spec = {"job": job, "target": {"scratch": None}, "command": ["true"]}
    spec |= dict.fromkeys(("scratch", "work", "cwd"), str(tmp_path))
    builder = EnvironmentBuilder(BuildRequest(spec, project, {}, {}, [], print, "", False), job)
    builder.inputs = []  # those of this machine
    builder.obtain = lambda entry, *_: {"folder": entry.name}

    Build(builder).apply()

    assert builder.facts["built"].split("-")[1] == key


def test_an_image_is_named_as_before(project):
    assert hash_inputs(image_inputs(project, "Dockerfile")) == "6e4e38f91467"

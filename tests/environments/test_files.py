"""Reading a project's dependency files."""

import tomllib

import pytest
from lab import REPO

from offsite.agent.environments.base import KEYS
from offsite.config.keys import EnvironmentTable, Job, Target
from offsite.config.project import Project
from offsite.operations.inputs.dependency_files import dependency_files
from offsite.operations.inputs.environments import choose_environment, paths_beside
from offsite.operations.inputs.requirements import Export, requirements_text
from offsite.shared.dependencies import manifests, toml
from offsite.shared.dependencies.project import ProjectReader
from offsite.shared.dependencies.requirements import Requirements, split_pip
from offsite.shared.errors import OffsiteError
from offsite.shared.tree.entries import Entry

AWKWARD_TOML = r'''
top = "a # b \" \u00e9 \\"  # comment
'quoted.key' . inner = 'C:\dir'
long = """
one \
   two "" \n"""""
raw = LITERAL
list = [ # why
  "a", ["b"], { k = true, d.e = false }, "",
]
[[package]]
name = "x"
[package.source]
url = "u"
[[package]]
[[package.wheels]]
[tool . "a b"]
empty = {}
'''.replace("LITERAL", "'''\nit's\\n'''")


def project_with(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return ProjectReader(str(folder))


def read(folder, files, extras=()):
    return Requirements(project_with(folder, files), next(iter(files)), extras)


def numbers_as_text(value):
    if isinstance(value, dict):
        return {key: numbers_as_text(item) for key, item in value.items()}
    return (
        list(map(numbers_as_text, value))
        if isinstance(value, list)
        else value
        if isinstance(value, bool)
        else str(value)
    )


@pytest.mark.parametrize("text", [AWKWARD_TOML, (REPO / "pyproject.toml").read_text()], ids=["awkward", "ours"])
def test_toml_is_read_as_the_standard_library_reads_it(text):
    assert toml.parse(text) == numbers_as_text(tomllib.loads(text))


@pytest.mark.parametrize("text", ["a = [", "a = {", "[a", "a", "a = 1\n[a.b]", "a = " + "[" * 5000, 'a = "open'])
def test_broken_toml_names_its_line(text):
    with pytest.raises(ValueError, match=r"line \d+ is not valid"):
        toml.parse(text)


def test_a_requirements_file_is_read_for_its_packages_options_and_own_code(tmp_path):
    listing = "-r more/gpu.txt\r\nnumpy==2 \\\r\n --hash=sha256:ab # why\r\n-e .[dev]\r\n./vendor/kernels\r\n"
    files = {
        "requirements.txt": listing.encode("utf-16"),
        "more/gpu.txt": "--extra-index-url=http://wheels/cu124\n-c pins.txt\n-r ../requirements.txt\n"
        "-e git+http://code/x.git#egg=x\ny @ http://code/y.whl\n",
        "more/pins.txt": "torch<3",
        "vendor/kernels/setup.py": "",
        "pyproject.toml": "[project]\nname = 'me'\ndependencies = ['a']\n"
        "[project.optional-dependencies]\ndev = ['b', 'Me[plot]']\nplot = ['c']\nother = ['d']",
    }

    needs = read(tmp_path, files)

    assert list(dict.fromkeys(needs.lines)) == [
        *("git+http://code/x.git#egg=x", "y @ http://code/y.whl", "numpy==2   --hash=sha256:ab", "a", "b", "c")
    ]
    assert (needs.options, needs.constraints) == (["--extra-index-url", "http://wheels/cu124"], ["torch<3"])
    assert needs.paths == {".": True, "vendor/kernels": False}
    assert needs.arguments == ["--requirement", "requirements.txt"]


def test_local_code_is_found_from_any_member_of_a_workspace(tmp_path):
    files = {
        "pyproject.toml": "[tool.uv.workspace]\nmembers = ['libs/*']\nexclude = ['libs/old']",
        "libs/a/pyproject.toml": "[tool.uv.sources]\nx = [{ path = '../../../x', marker = 'm' }]",
        "libs/b/pyproject.toml": "[tool.poetry.dependencies]\npath = '^16'\ny = { path = 'y', develop = true }",
        "libs/old/pyproject.toml": "",
    }
    project = project_with(tmp_path / "top", files)
    found = {".": True, "libs/a": True, "libs/b": True, "libs/b/y": True, "../x": False}
    assert manifests.local_paths(project, "libs/b") == manifests.local_paths(project, ".") == found
    assert manifests.local_paths(project, "libs/old") == {"libs/old": True}


@pytest.mark.parametrize(
    ("files", "extras", "words"),
    [
        ({"requirements.txt": "-r ignored.txt"}, [], "ignored.txt is not among the project's files"),
        ({"requirements.txt": "-e gone"}, [], "gone/pyproject.toml is not among"),
        ({"requirements.txt": "-f 'open"}, [], "cannot be read"),
        ({"pyproject.toml": "[project\n"}, [], "pyproject.toml cannot be read"),
        ({"pyproject.toml": "[project]\nname = 'a'\ndependencies = [[]]"}, [], "pyproject.toml cannot be read"),
        ({"pyproject.toml": "[project]\nname = 'a'"}, ["gpu"], "has no extra `gpu`"),
    ],
)
def test_bad_dependency_files_are_named(tmp_path, files, extras, words):
    with pytest.raises(OffsiteError, match=words):
        read(tmp_path, files, extras)


def test_the_pip_section_is_taken_out_of_a_conda_file():
    text = "name: a\ndependencies:\n- pip\n- pip:\n  # c\n  - '-e .'\n\n  - b>=1 # d\n- numpy\nprefix: /home/x\n"
    assert split_pip(text) == ("dependencies:\n- pip\n- numpy\n", ["-e .", "b>=1"])


def test_an_image_depends_on_what_its_steps_read_and_not_on_code(tmp_path):
    dockerfile = "FROM x\nCOPY --chown=1 site.conf train.py \\\n /app/\nCOPY . .\nRUN python fetch.py\n"
    names = ["site.conf", "train.py", "fetch.py", "requirements-gpu.txt", "model.py", "README.md"]
    project = project_with(tmp_path, {"Dockerfile": dockerfile, **dict.fromkeys(names, "")})
    _, counted = manifests.image_inputs(project, "Dockerfile")
    assert sorted(counted) == ["fetch.py", "requirements-gpu.txt", "site.conf"]


def test_export_leaves_out_whole_names_only(tmp_path):
    wanted = ["jax[cuda]>=0.4", "jaxtyping", "PyYAML", "numpy", "numpyro", "ml_dtypes", "python-dotenv", "flax"]
    modules = "Python/3.12\njax/0.4.25-gfbf  # provides: ml-dtypes\n# flax/0.8\nSciPy-bundle/2024\n"
    project_with(tmp_path, {"pyproject.toml": f"[project]\nname = 'a'\ndependencies = {wanted}", "m.txt": modules})
    text = requirements_text(tmp_path, Job(modules_file="m.txt", modules=["PyYAML/6"]), [])
    assert text.splitlines()[2:] == ["jaxtyping", "numpyro", "python-dotenv", "flax"]


def test_export_does_not_replace_a_file_written_by_hand(tmp_path):
    (tmp_path / "requirements.txt").write_text("mine\n")
    with pytest.raises(OffsiteError, match="written by hand"):
        Export("new\n", tmp_path / "requirements.txt").write(forced=False)
    assert (tmp_path / "requirements.txt").read_text() == "mine\n"


@pytest.mark.parametrize(
    ("kind", "keys", "paths", "chosen"),
    [
        ("ssh", {}, ["requirements.txt", "uv.lock"], "uv.lock"),
        ("slurm", {}, ["pyproject.toml", "environment.yml"], "environment.yml"),
        ("ssh", {"setup": ["true"]}, ["requirements.txt"], "requirements.txt"),
        ("ssh", {}, ["pyproject.toml"], None),
        ("ssh", {"conda": "mine"}, ["requirements.txt"], None),
        ("ssh", {"requirements": False}, ["requirements.txt"], False),
        ("local", {}, ["requirements.txt"], None),
    ],
)
def test_which_file_is_built_from_unasked(tmp_path, kind, keys, paths, chosen):
    (tmp_path / "pyproject.toml").write_text("[tool.ruff]")
    job, line = choose_environment(Job(**keys), Target(name="t", kind=kind), paths, tmp_path)
    assert job.requirements == chosen
    assert ("requirements=false" in (line or "")) == bool(chosen)


LISTED = "[project]\nname = 'a'\ndependencies = ['b']\n"
POETRY = "[tool.poetry.dependencies]\nb = '*'"


@pytest.mark.parametrize(
    ("files", "subfolder", "chosen", "passed_over"),
    [
        ({"a/pyproject.toml": LISTED, "a/uv.lock": "", "requirements.txt": ""}, "a/b", "a/uv.lock", "requirements.txt"),
        ({"a/pyproject.toml": LISTED, "a/uv.lock": ""}, "", None, "a/pyproject.toml, a/uv.lock (to build from one"),
        ({"pyproject.toml": POETRY, "poetry.lock": ""}, "", "pyproject.toml", None),
        ({"pyproject.toml": POETRY, "requirements.txt": ""}, "", "requirements.txt", "pyproject.toml"),
        ({"pixi.toml": "", "pixi.lock": "", "pyproject.toml": "[tool.ruff]"}, "", "pixi.toml", None),
        ({"pyproject.toml": "[tool.uv.workspace]\nmembers = []"}, "", "pyproject.toml", None),
        ({"pyproject.toml": LISTED, "pdm.lock": ""}, "", "pyproject.toml", "pdm.lock"),
        ({"Pipfile": "", "Pipfile.lock": ""}, "", None, "Pipfile, Pipfile.lock (export it as requirements.txt"),
        ({"setup.py": "setup(install_requires=[])"}, "", None, "setup.py (to build from one: -o requirements=setup.py"),
        ({"pyproject.toml": "[project]\ndynamic = ['version']"}, "", None, "pyproject.toml (to build from one"),
        ({"conda_gpu.yaml": "dependencies: []", "conf/env.yaml": "gravity: 1"}, "", None, "conda_gpu.yaml ("),
        (
            {"requirements.txt": "-r requirements/a.txt", "requirements/a.txt": "", "requirements/b.txt": ""},
            *("", "requirements.txt", "requirements/b.txt"),
        ),
    ],
)
def test_the_nearest_file_is_used_and_every_other_is_named(tmp_path, files, subfolder, chosen, passed_over):
    project_with(tmp_path, files)
    sent = dependency_files(dict.fromkeys([*files, "train.py"], Entry("f")))

    job, summary = choose_environment(Job(), Target(name="t", kind="ssh"), sent, tmp_path, subfolder)

    assert job.requirements == chosen
    assert summary.partition("passed over: ")[2].startswith(passed_over) if passed_over else "passed" not in summary


@pytest.mark.parametrize(
    ("tool", "files", "chosen"),
    [
        ("uv", {"pyproject.toml": LISTED}, "pyproject.toml by uv"),
        ("poetry", {"pyproject.toml": POETRY, "requirements.txt": ""}, "pyproject.toml by Poetry"),
        ("pixi", {"pyproject.toml": LISTED, "uv.lock": "", "pixi.toml": ""}, "pixi.toml by pixi"),
    ],
)
def test_the_tool_that_the_command_begins_with_does_the_building(tmp_path, tool, files, chosen):
    project_with(tmp_path, files)
    _, summary = choose_environment(Job(command=f"{tool} run fit"), Target(name="t", kind="ssh"), files, tmp_path)
    assert summary.startswith(f"built from {chosen}")


@pytest.mark.parametrize(
    "files",
    [
        {"top/requirements.txt": "-f ../2nd\nb"},
        {"top/pyproject.toml": LISTED + "[tool.uv]\nfind-links = ['../2nd']"},
        {
            "top/pyproject.toml": LISTED + "[tool.uv.sources]\nb.path = '3rdparty/b'",
            "top/3rdparty/b/pyproject.toml": "[tool.uv.sources]\nc.path = '../../../2nd'\na.path = '../../../top'",
        },
    ],
)
def test_wheel_folders_and_the_paths_of_path_dependencies_are_sent(tmp_path, files):
    project_with(tmp_path, {**files, "2nd/b.whl": ""})
    assert paths_beside(Job(), Project("p", tmp_path / "top", "")) == ["../2nd"]


def test_an_ignored_lock_and_an_absolute_path_are_named(tmp_path):
    project_with(tmp_path, {"pyproject.toml": LISTED + "[tool.uv.sources]\nb.path = '/opt/b'", "uv.lock": ""})
    _, summary = choose_environment(Job(), Target(name="t", kind="ssh"), ["pyproject.toml"], tmp_path)
    assert "uv.lock is ignored and so not sent" in summary and "/opt/b is an absolute path" in summary


def test_a_path_that_only_the_lock_names_counts_among_the_local_code(tmp_path):
    lock = 'source = { directory = "b" }\nsource = { directory = "gone" }\nsource = { registry = "http://c" }'
    project = project_with(tmp_path, {"pyproject.toml": LISTED, "uv.lock": lock, "b/setup.py": ""})
    assert manifests.local_paths(project, ".") == {".": True, "b": False}


def test_a_path_outside_the_project_is_sent_or_else_the_launch_is_refused(tmp_path):
    project_with(tmp_path, {"top/requirements.txt": "-e ../lib\n../w.whl", "lib/setup.py": ""})
    root = tmp_path / "top"
    assert paths_beside(Job(), Project("p", root, "")) == ["../lib"]
    assert paths_beside(Job(requirements=False), Project("p", root, "")) == []
    with pytest.raises(OffsiteError, match=r"depends on \.\./w\.whl, which does not exist"):
        choose_environment(Job(), Target(name="t", kind="ssh"), ["requirements.txt"], root)


def test_a_resumed_run_keeps_its_file_whatever_has_become_of_it_at_home(tmp_path):
    earlier = {"job": {"requirements": "pyproject.toml"}}
    job, _ = choose_environment(Job(), Target(name="t", kind="ssh"), ["pyproject.toml"], tmp_path, "", earlier)
    assert job.requirements == "pyproject.toml"


def test_export_refuses_a_package_that_is_tied_to_an_index(tmp_path):
    project_with(tmp_path, {"pyproject.toml": LISTED + "[tool.uv.sources]\nb = { index = 'cu118' }"})
    with pytest.raises(OffsiteError, match="cannot say where b comes from"):
        requirements_text(tmp_path, Job(), [])
    assert requirements_text(tmp_path, Job(), ["b"]).splitlines()[1:] == ["# From modules: b"]


def test_the_agent_knows_every_environment_key():
    assert set(KEYS) == set(EnvironmentTable.__struct_fields__)

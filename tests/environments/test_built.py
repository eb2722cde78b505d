"""Environments that offsite builds."""

import shlex
import shutil

import pytest
from formats.releases import as_released
from lab import BOARD, gate, python36, wait_until
from lab.packages import add_uv, conda_channel

VERSION = ("python", "-c", "import labmath, click; print('labmath', labmath.VERSION)")
PYPROJECT = """
    [project]
    name = "mine"
    version = "0.3"
    dependencies = ["labmath"]
    optional-dependencies.plot = ["labplot"]
    scripts.train = "mine:main"
"""
PACKAGE = """
    import importlib.metadata, labmath, labplot
    def main():
        print("{}", importlib.metadata.version("mine"), labmath.VERSION)
"""


def builds_on(host):
    return sorted(host.path("~/.offsite/environments").glob("env-*/" + "[0-9a-f]" * 8))


def test_ten_simultaneous_runs_cause_one_build(lab, client, bare):
    client.write("requirements.txt", "labmath==1.0\n")
    hold = f"echo built >>{BOARD}/builds; until [ -e {BOARD}/go ]; do sleep 0.05; done"
    grid = "n=" + ",".join(map(str, range(10)))
    sweep = client.spawn("run", "--on", "bare", "--grid", grid, "--parallel", "10", "-o", f"setup={hold}", *VERSION)

    def waiting():
        notes = bare.path("~/.offsite/projects").glob("*/runs/*/attempts/1/notes")
        return sum("Waiting for another run" in file.read_text() for file in notes)

    wait_until(lambda: waiting() == 9, "nine runs to wait for the tenth")
    lab.open_gate()

    assert "built from requirements.txt" in sweep.wait().check().stderr
    logs = bare.path("~/.offsite/projects").glob("*/runs/*/attempts/1/log")
    assert [log.read_text() for log in logs] == ["labmath 1.0\n"] * 10
    assert (lab.board / "builds").read_text() == "built\n"
    assert len(builds_on(bare)) == 1


@pytest.mark.parametrize("has_uv", [True, False])
def test_a_lock_is_kept_and_own_code_stays_out_of_the_environment(client, bare, index, has_uv):
    if has_uv:
        add_uv(bare)
    index.add("labplot", "1.0")
    client.write("pyproject.toml", PYPROJECT)
    client.write("src/mine/__init__.py", PACKAGE.format("first"))
    client.sh(f"uv lock -q --default-index {index.url}").check()
    index.add("labmath", "3.0")
    launch = ("run", "--on", "bare", "-o", "extras=plot", "train")

    first = client.run(*launch).check()
    client.write("src/mine/__init__.py", PACKAGE.format("second"))
    client.write("pyproject.toml", PYPROJECT + "    [tool.ruff]\n    line-length = 99\n")
    second = client.run(*launch).check()

    assert (first.stdout, second.stdout) == ("first 0.3 2.0\n", "second 0.3 2.0\n")
    assert "Installing with uv" in first.stderr
    assert ("Sending it from here" in first.stderr, "Sending it" in second.stderr) == (not has_uv, False)
    assert "Building" not in second.stderr
    assert len(list(client.home.glob(".cache/offsite/unaided/*"))) == 1
    (build,) = builds_on(bare)
    assert not list(build.rglob("mine/__init__.py"))


def test_dependencies_in_setup_py_are_installed_without_the_project(client, bare, index):
    index.add_tools()
    client.write(
        "setup.py",
        "from setuptools import setup\nsetup(name='mine', py_modules=['mine'], install_requires=['labmath<2'])",
    )
    client.write("mine.py", "import labmath; print(labmath.VERSION, __file__)")
    client.write("scripts/go.py", "import mine")
    client.write("requirements.txt", "-e .\n")

    version, file = client.run("run", "--on", "bare", "python", "scripts/go.py").check().stdout.split()

    assert version == "1.0"
    assert "/work/" in file
    assert not list(builds_on(bare)[0].rglob("mine.py"))


def test_a_failed_or_killed_build_is_never_used(lab, client, bare):
    client.write("requirements.txt", "labmath==9\n")
    failed = client.run("run", "--on", "bare", "--name", "bad", "touch", f"{BOARD}/ran").check(125)
    assert "did not install" in failed.stderr
    assert "labmath==9" in client.show("bad")["message"]
    assert not builds_on(bare)
    assert (
        "No module named"
        in client.run("run", "--on", "bare", "-o", "requirements=false", "python3", *VERSION[1:]).output
    )

    client.write("requirements.txt", "labmath\n")
    hold = f'touch {BOARD}/held; until [ -e {BOARD}/go ]; do sleep 0.05; done; touch "$OFFSITE_ENV_DIR/whole"'
    launch = ("run", "--on", "bare", "-o", f"setup={hold}")
    killed = client.spawn(*launch, "--name", "killed", "touch", f"{BOARD}/ran")
    wait_until((lab.board / "held").exists, "the build to be half done")
    assert client.show("killed")["state"] == "preparing"
    client.run("stop", "killed").check()
    killed.wait()
    (half,) = builds_on(bare)
    lab.open_gate()

    client.run(*launch, "sh", "-c", 'test -e "$OFFSITE_ENV_DIR/whole"').check()
    assert not (lab.board / "ran").exists()
    assert half.name in client.run("clean", "--on", "bare").check().output
    assert [(build / "whole").exists() for build in builds_on(bare)] == [True]


def test_prepare_runs_once_for_each_version_of_the_code(lab, client):
    client.write("engine/source.txt", "one")
    client.write("offsite.toml", f"""
        [jobs.t]
        prepare = ["echo x >>{BOARD}/prepared", "cd engine", "mkdir -p target && cp source.txt target/program"]
        command = "cat engine/target/program"
    """)  # fmt: skip

    assert [client.run("run", "t", "--name", name).check().stdout for name in "ab"] == ["one", "one"]
    assert (lab.board / "prepared").read_text() == "x\n"
    client.write("engine/source.txt", "two")
    assert [client.run("run", "t", "--name", name).check().stdout for name in "cb"] == ["two", "two"]
    assert (lab.board / "prepared").read_text() == "x\nx\n"
    failed = client.run("run", "t", "-o", "prepare=echo no compiler; false").check(125)
    assert "A `prepare` line failed.\nno compiler" in failed.stderr


@pytest.mark.parametrize("cached", [True, False])
def test_prepare_loses_no_result(lab, client, cached):
    hosts = [lab.add_host(name) for name in "ab"]
    client.write("start", "one\n")
    client.write("offsite.toml", """
        [jobs.t]
        prepare = ["cp start model", "mkdir -p build && cp start build/program"]
        command = "echo step >> model; cat build/program model | xargs"
        on = "a"
    """)  # fmt: skip

    def prime(host):
        if cached:
            client.run("run", "t", "--on", host, "-o", "pull=false").check()

    assert client.run("run", "t", "--name", "r").check().stdout == "one one step\n"
    prime("b")
    assert client.run("resume", "r", "--on", "b").check().stdout == "one one step step\n"
    for folder in hosts[1].path("~/.offsite").glob("projects/*/work/*/build"):
        shutil.rmtree(folder)
    assert client.run("resume", "r").check().stdout == "one one step step step\n"

    client.write("start", "two\n")
    prime("b")
    synced = client.run("resume", "r", "--sync").check()
    assert synced.stdout == "two two step\n" and "The result model was in the way" in synced.stderr
    (aside,) = client.project.glob("offsite-results/r/offsite-set-aside/*/*")
    assert aside.read_text() == "one\n" + "step\n" * 3


def test_a_partly_purged_environment_is_built_again_without_uvs_purged_cache(client, bare, index):
    add_uv(bare)
    client.write("pyproject.toml", "[project]\nname = 'mine'\nversion = '1'\ndependencies = ['labmath==1.0']")
    client.sh(f"uv lock -q --default-index {index.url}").check()
    client.run("run", "--on", "bare", *VERSION).check()
    bare.sh("find /home/alice -name 'labmath.py' -delete -o -path '*/labmath/*.py' -delete").check()

    again = client.run("run", "--on", "bare", *VERSION).check()

    assert again.stdout == "labmath 1.0\n"
    assert "build has lost files" in again.stderr and "cache may have lost files" in again.stderr


def test_python_3_6_builds_from_wheels_that_the_client_sends(lab, client, index):
    lab.add_host("old", python="3.6", files={"/etc/pip.conf": ""})  # so it tries pip's default index
    index.offer_to(client.machine)
    index.add("plain", "1.0", requires=["modern; python_version > '3.6'"])
    client.write("pyproject.toml", "[project]\nname = 'mine'\ndependencies = ['plain']")

    result = client.run("run", "--on", "old", "python", "-c", "import plain, sys; print(sys.version[:3])").check()

    assert result.stdout == "3.6\n"


def test_the_python_that_the_project_pins_is_used_or_else_named(client, bare):
    client.write("requirements.txt", "")
    client.write(".python-version", "3.6.15\n")
    launch = ("run", "--on", "bare", "python", "-c", "import pkg_resources, sys; print(sys.version)")

    lacking = client.run(*launch).check()
    bare.install("python3.6", f'exec {python36()} "$@"')

    assert ".python-version asks for Python 3.6, which this host lacks" in lacking.stderr
    assert client.run(*launch).check().stdout.startswith("3.6")


def test_env_build_prepares_each_host_of_a_pool_for_a_folder_used_in_place(lab, client, index):
    hosts = [lab.add_host(name) for name in ("a", "b")]
    index.offer_to(*hosts)
    for host in hosts:
        host.write("~/code/needs.txt", "labmath\n")
    client.write("offsite.toml", """
        jobs.t = { on = "pool", in_place = "~/code", requirements = "needs.txt", name = "mine", command = "false" }
        targets.pool = { kind = "ssh", hosts = ["a", "b"] }
    """)  # fmt: skip

    assert [run["host"] for run in client.run("env", "build", "--json").check().json()] == ["a", "b"]
    assert [len(builds_on(host)) for host in hosts] == [1, 1]
    assert client.json("ps", "--all") == []

    index.add("labmath", "3.0", requires=["click"])
    launch = ("run", "t", "--on", "b", "-o", f"command={shlex.join(VERSION)}")
    assert client.run(*launch).check().stdout == "labmath 2.0\n"
    client.run("env", "build", "--on", "b", "--fresh").check()
    assert client.run(*launch).check().stdout == "labmath 3.0\n"
    assert sorted(path.name for path in hosts[1].path("~/code").iterdir()) == ["needs.txt", "outputs"]


def test_a_build_with_nothing_to_build_says_so(client):
    client.write("offsite.toml", 'jobs.t.command = "true"')
    client.write("requirements.txt", "labmath\n")
    assert "No packages were installed" in client.run("env", "build").check().stderr


def test_a_conda_file_with_a_pip_section(lab, client, bare):
    client.write("environment.yml", f"""
        name: theirs
        channels: ["{conda_channel(lab)}", nodefaults]
        dependencies:
          - labtool
          - pip:
              - labmath==1.0
    """)  # fmt: skip
    command = "labtool; echo $LABTOOL; python -c 'import labmath; print(labmath.VERSION)'"

    assert client.run("run", "--on", "bare", "sh", "-c", command).check().stdout == "labtool works\nactivated\n1.0\n"


def test_the_login_node_builds_for_compute_nodes_that_have_no_network(slurm, slurm_site, index):
    client = slurm_site.client
    index.add_tools()
    index.offer_to(slurm.login)
    index.cut_off(*slurm.nodes)
    backend = "build-system = { requires = ['hatchling'], build-backend = 'hatchling.build' }\n"
    client.write(
        "pyproject.toml", backend + PYPROJECT.replace('"labmath"', '"labmath", "labplot"') + "[tool.uv]\nsources = {}"
    )
    client.write("src/mine/__init__.py", PACKAGE.format("own"))
    index.add("labplot", "1.0")
    for node in slurm.nodes:
        node.sh("echo 'model : 999' >/run/cpu && mount --bind /run/cpu /proc/cpuinfo").check()
    try:
        result = slurm_site.run("-o", "scratch=$SCRATCH/offsite", "uv", "run", "--extra=plot", "train").check()
    finally:
        for node in slurm.nodes:
            node.sh("umount /proc/cpuinfo")

    assert result.stdout == "own 0.3 2.0\n"
    assert result.stderr.count("made for another CPU type") == 2
    assert index.downloads("labmath", slurm.login)
    assert slurm.login.path("/mnt/scratch/alice/offsite/caches/uv").is_dir()
    assert not slurm.login.path("~/.cache/uv").exists()
    assert not slurm.login.path("~/.offsite/environments").exists()


def test_an_env_file_reaches_the_build_on_the_login_node(slurm_site):
    slurm_site.client.write("keys.env", "TOKEN=sesame\n")

    result = slurm_site.run("--env-file", "keys.env", "-o", f'setup=test -n "$TOKEN"; hostname >>{BOARD}/built', "true")

    assert "probably fail" not in result.check().stderr
    assert (slurm_site.client.machine.lab.board / "built").read_text() == "hpc\n"


def test_a_requirements_file_gives_the_same_on_a_host_with_uv_and_on_one_without(lab, client, bare, index):
    other = lab.add_host("other")
    add_uv(other)
    index.offer_to(other)
    client.write("requirements.txt", f"--prefer-binary\nlabmath==1.0 --index-url {index.url}cu118\n")

    for host in ("bare", "other"):
        result = client.run("run", "--on", host, *VERSION).check()
        assert result.stdout == "labmath 1.0\n"
        assert "pip ignores an index or --pre after a package" in result.stderr


def test_a_run_of_the_first_release_is_joined_and_resumed_in_the_build_that_it_has(lab, client, bare, index):
    add_uv(bare)
    client.write("requirements.txt", "labmath\n")
    command = f"{shlex.join(VERSION)}; {gate('go')}"
    as_released(client, "0.1.0").detach("--on", "bare", "--name", "old", "bash", "-c", command)
    client.wait_for_log("old", "labmath 2.0")
    index.add("labmath", "3.0", requires=["click"])

    assert client.run("exec", "old", *VERSION).check().stdout == "labmath 2.0\n"
    lab.open_gate()
    client.run("wait", "old").check()
    assert client.run("resume", "old").check().stdout == "labmath 2.0\n"

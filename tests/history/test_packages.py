"""The installed packages are those of the Python that the command really uses."""

import json

import pytest
from lab import bash
from lab.containers import IMAGE, add_podman, stop_podman
from lab.packages import add_uv

VENV = """
    python3 -m venv --without-pip ~/$0
    cd ~/$0/lib/python*/site-packages && mkdir $@
"""


# A Python that stays until it has been seen.
STAY = """
    import os, pathlib, time
    record = pathlib.Path.home() / ".offsite/projects/project/runs" / os.environ["OFFSITE_RUN"] / "attempts/1/packages"
    while not (record.exists() and "math" in record.read_text()):
        time.sleep(0.02)
"""


def add_venv(host, name, *folders):
    host.run("sh", "-c", VENV, name, *folders, user="alice").check()


def packages_of(client, run):
    return json.loads(client.result(run, ".offsite/run.json"))["packages"]


def test_they_are_those_of_the_python_that_runs(client, host):
    add_venv(host, "mine", "Lab_Math-1.0.dist-info", "legacy-0.1-py3.11.egg-info")
    client.write("stay.py", STAY)
    client.write("script.sh", ". ~/mine/bin/activate\npython stay.py\n")
    host.write("~/mine/bin/tool", "#!/home/alice/mine/bin/python\n", mode=0o755)
    commands = {
        "key": ["-o", "venv=~/mine", "python", "-c", "pass"],
        "path": ["/home/alice/mine/bin/python", "-c", "pass"],
        "tool": ["/home/alice/mine/bin/tool"],
        "script": ["sh", "script.sh"],
        "quick": bash(". ~/mine/bin/activate && python -c pass"),
    }
    for name, words in commands.items():
        client.run("run", "--on", host.name, "--name", name, *words).check()
        found = packages_of(client, name)
        assert found["python"].startswith("/home/alice/mine/bin/python"), name
        assert found["versions"].keys() == {"python", "lab-math", "legacy"}
        assert not found["guessed"] or name == "quick"
    assert "lab-math==1.0\n" in client.result("key", ".offsite/packages.txt")

    client.run("run", "--on", host.name, "--name", "none", "true").check()
    assert packages_of(client, "none")["guessed"]


def test_a_python_that_fails_or_is_too_old_for_much_fails_no_run(lab, client):
    host = lab.add_host("old", python="3.6")
    host.write("~/broken/python", '#!/bin/sh\n[ "$1" != -c ]\n', mode=0o755)
    client.run("run", "--on", "old", "--name", "broken", "/home/alice/broken/python", "train.py").check()
    client.run("run", "--on", "old", "--name", "old", "python3", "-c", "pass").check()
    assert packages_of(client, "broken") is None
    assert packages_of(client, "old")["versions"]["python"].startswith("3.6.")
    assert "none are recorded for broken" in client.run("diff", "old", "broken").check().stdout


def test_under_uv_run_they_are_the_projects(client, bare, index):
    add_uv(bare)
    client.write("pyproject.toml", f"""
        [project]
        name = "p"
        version = "1"
        dependencies = ["labmath==1.0"]
        [[tool.uv.index]]
        url = "{index.url}"
        default = true
    """)  # fmt: skip
    client.write("stay.py", STAY)
    client.run("run", "--on", bare.name, "--name", "r", "uv", "run", "python", "stay.py").check()
    assert packages_of(client, "r")["versions"]["labmath"] == "1.0"


@pytest.fixture
def boxed(lab):
    host = lab.add_host("boxed", hide=["docker"])
    add_podman(host)
    yield host
    stop_podman(host)


def test_in_a_container_they_are_the_images(client, boxed):
    client.write("site/inside-2.0.dist-info/METADATA", "")
    words = ["--image", IMAGE, "--env", "PYTHONPATH=site", "python3", "-c", "import sys; print(sys.executable)"]
    printed = client.run("run", "--on", boxed.name, "--name", "r", *words).check().stdout
    found = packages_of(client, "r")
    assert (found["python"] + "\n", found["versions"]["inside"], found["guessed"]) == (printed, "2.0", False)


def test_a_rerun_names_each_package_that_differs_also_if_its_job_is_brief(client, host):
    add_venv(host, "mine", "labmath-1.0.dist-info", "old-1.dist-info", "same-1.dist-info")
    client.run("run", "--on", host.name, "--name", "r", "-o", "venv=~/mine", "python", "-c", "pass").check()
    assert "packages" not in client.run("rerun", "r").check().stderr
    change = "cd ~/mine/lib/*/site-packages; rmdir lab* old*; mkdir labmath-2.0.dist-info fresh-3.dist-info"
    host.sh(change, user="alice").check()
    printed = client.run("rerun", "r").check().stderr
    assert "differ from r's:\n  fresh 3 is new\n  labmath is 2.0, and was 1.0\n  old 1 is gone\n" in printed


def test_in_a_batch_script_they_are_those_of_its_step(client, slurm):
    add_venv(slurm.login, "mine", "labmath-1.0.dist-info")
    client.write("stay.py", STAY)
    client.write("job.sh", "#!/bin/bash\n#SBATCH -t 5\n. ~/mine/bin/activate\nsrun python stay.py\n")
    client.run("run", "--on", "hpc", "--name", "r", "job.sh").check()
    found = packages_of(client, "r")
    assert (found["versions"].get("labmath"), found["guessed"]) == ("1.0", False)


def test_trials_share_one_list_only_until_a_package_comes_or_goes(client, host):
    add_venv(host, "mine", "old-1.0.dist-info")
    code = """
        import json, os, pathlib, site, sys, time
        record = pathlib.Path.home() / f".offsite/projects/project/runs/s+0{sys.argv[1]}/attempts/1/packages"
        while not record.exists():
            time.sleep(0.02)
        if sys.argv[1] == "1":
            os.rename(*(f"{site.getsitepackages()[0]}/old-{n}.0.dist-info" for n in (1, 2)))
    """
    client.write("trial.py", code)
    options = "--on", host.name, "--name", "s", "--grid", "n=0,1,2", "--parallel", "1"
    client.run("run", *options, "/home/alice/mine/bin/python", "trial.py", "{{n}}").check()
    assert [packages_of(client, f"s/0{n}")["versions"]["old"] for n in range(3)] == ["1.0", "1.0", "2.0"]
    assert host.path("~/.offsite/projects/project/runs/s+00/.packages").exists()

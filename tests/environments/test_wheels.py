"""Wheels that the client fetches for a host."""

import importlib.metadata
import os
from unittest.mock import MagicMock
from urllib.parse import urlsplit

import pytest
from lab.containers import CONTAINER_TOOLS
from lab.packages import write_wheel

from offsite.operations.inputs.environments import before_launch, default_index
from offsite.operations.inputs.wheels import download, fetch_uv
from offsite.shared.errors import UsageError

ARM_HOST = {"machine": "aarch64", "glibc": "2.28", "macos": "", "python": "3.9.2", "options": []}


@pytest.fixture
def shelf(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path


def test_files_and_dependencies_are_chosen_for_the_host_and_not_for_this_machine(shelf):
    requires = ["theirs; platform_machine == 'aarch64' and python_version < '3.10'", "ours; python_version >= '3.10'"]
    for tag in ("manylinux2014_aarch64", "manylinux_2_34_aarch64", "manylinux2014_x86_64"):
        write_wheel(shelf, "fast", "1", {}, requires, f"cp39-cp39-{tag}")
    write_wheel(shelf, "theirs", "1", {})

    download(ARM_HOST, ["fast>=1"], [], shelf / "out")

    assert sorted(os.listdir(shelf / "out")) == [
        "fast-1-cp39-cp39-manylinux2014_aarch64.whl",
        "theirs-1-py3-none-any.whl",
    ]


def test_no_code_of_a_package_runs_on_the_client(shelf):
    (shelf / "source").mkdir()
    (shelf / "source/setup.py").write_text(f"open({str(shelf / 'ran')!r}, 'w')")
    write_wheel(shelf, "indirect", "1", {}, [f"source @ {(shelf / 'source').as_uri()}"])

    for line in (str(shelf / "source"), "-e source", "a\n--no-binary :all:", "a @ git+http://code/a", "indirect"):
        with pytest.raises(UsageError, match="could not be fetched" if line == "indirect" else "Only wheels"):
            download(ARM_HOST, [line], [], shelf / "out")
    assert not (shelf / "ran").exists()


def test_a_host_with_no_installer_is_sent_pip(lab, client, index):
    host = lab.add_host("spare", hide=CONTAINER_TOOLS)
    host.sh("for f in /usr/lib/python3/dist-packages /usr/share/python-wheels; do mount -t tmpfs none $f; done")
    index.repack("pip")
    index.offer_to(host, client.machine)
    client.write("requirements.txt", "labmath\n")

    result = client.run("run", "--on", "spare", "python", "-c", "import labmath").check()

    assert "spare: This host has no pip." in result.stderr
    assert index.downloads("pip", client.machine) and index.downloads("labmath", host) == 1


def test_uv_is_fetched_for_a_host_of_another_platform(shelf):
    version = importlib.metadata.version("uv")
    for machine in ("ppc64le", "s390x"):
        program = {f"uv-{version}.data/scripts/uv": f"for {machine}"}
        write_wheel(shelf, "uv", version, program, tag=f"py3-none-manylinux2014_{machine}")

    program = fetch_uv({**ARM_HOST, "machine": "ppc64le", "python": "3.6.8"}) / "uv"

    assert program.read_text() == "for ppc64le" and os.access(program, os.X_OK)


def test_the_default_index_is_pips_own_and_not_this_machines_mirror(shelf, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", "https://mirror.example.org/other")
    address = urlsplit(default_index())
    assert (address.scheme, address.path) == ("https", "/simple")


def test_a_host_that_still_lacks_uv_is_reported(shelf, monkeypatch):
    missing = {"is_uv": True, "wanted": ARM_HOST, "folder": "/scratch/uv-1", "why": "This host has no uv."}
    channel, reporter = MagicMock(), MagicMock()
    channel.endpoint.host, channel.stream.return_value.reply = "spare", {"missing": missing, "builds": False}
    job = {"requirements": "uv.lock", "environments": {}}
    monkeypatch.setattr("offsite.operations.inputs.wheels.send_uv", MagicMock())

    before_launch(channel, {"job": job, "place": {}, "dependency_files": {}, "command": ["true"]}, reporter, {})

    assert reporter.note.call_args.args[0].startswith("spare does not find the uv that was sent.\n/scratch/uv-1\n")

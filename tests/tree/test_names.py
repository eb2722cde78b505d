"""A file's name is the same bytes on both sides, whatever their locales."""

import codecs
import errno
import os
import subprocess

import pytest
from lab import PYTHON, need_commands
from tree.helpers import contents, write

from offsite.operations.results import results_folder
from offsite.shared.tree.receiver import Receiver, copy
from offsite.shared.tree.source import source_of

OLD = os.fsdecode(b"caf\xe9.txt")  # as Latin-1 writes it
NAMES = ["entrée.txt", "结果/模型.pt", OLD]
SENT = {name: os.fsencode(name) for name in NAMES}


def locale_for(client, encoding):
    """Variables that select a locale, which is compiled here because few machines have one."""
    need_commands("libc-bin", "localedef")
    rows = "".join(f"<U{code:04X}> /x{code:02x}\n" for code in range(256))
    charmap = client.write("~/charmap", f"<code_set_name> {encoding}\n<escape_char> /\nCHARMAP\n{rows}END CHARMAP\n")
    source = client.write("~/source", "LC_CTYPE\nEND LC_CTYPE\n")
    subprocess.run(["localedef", "-c", "-f", charmap, "-i", source, client.home / "own"], capture_output=True)
    env = {"LOCPATH": client.home, "LC_ALL": "own"}
    found = client.python("import sys; print(sys.getfilesystemencoding())", env=env).stdout
    assert found == codecs.lookup(encoding).name + "\n"
    return env


@pytest.fixture
def latin_1(client):
    return locale_for(client, "ISO-8859-1")


def write_project(client):
    write(client.project / "code", SENT)
    write(client.project / "données", SENT)
    (client.project / "code/link").symlink_to("entrée.txt")
    client.write(
        "offsite.toml", '[jobs.copy]\ncommand = "cp -rL données outputs/ && cp -r code outputs/"\ndata = ["données"]'
    )
    code = {f"code/{name}": content for name, content in SENT.items()} | {"code/link": "entrée.txt"}
    return code | {f"données/{name}": content for name, content in SENT.items()}


def every_way(client, host, env):
    expected, results = write_project(client), client.project / "offsite-results/r/outputs"
    client.run("run", "copy", "--on", host.name, "--name", "r", env=env).check()
    assert contents(results) == expected
    client.run("resume", "r", "--on", "local", "-o", "pull=false", "--", "-n", env=env).check()
    client.run("resume", "r", "--on", host.name, "-o", "pull=false", env=env).check()
    client.run("pull", "r", "--to", "moved", env=env).check()
    assert contents(client.project / "moved/outputs") == expected

    assert client.run("run", "--on", host.name, "cat", "code/结果/模型.pt", env=env).check().stdout == "结果/模型.pt"
    client.run("push", "données", "--on", host.name, env=env).check()
    assert contents(host.path("/home/alice/données")) == SENT
    for pattern in ("模型.pt", "caf*"):
        client.sh(f'''test -f "$({PYTHON} -m offsite pull r --latest '{pattern}')"''', env=env).check()


def test_a_laptop_whose_locale_is_not_utf_8(client, host, latin_1):
    every_way(client, host, latin_1)


def test_words_and_folders_in_the_laptops_own_encoding(client, host, latin_1):
    folder = os.fsdecode(b"jos\xe9/th\xe8se")
    write(client.project / folder, {"offsite.toml": "", f"{OLD}.d/{OLD}": "x"})
    words = ["--on", host.name, "--name", "r", "--env", f"COPY={OLD}.copy", "sh", "-c", f"cp {OLD} $COPY"]
    for command in (["run", *words], ["show", "r"], ["ps"], ["resume", "r"]):
        client.run(*command, env=latin_1, cwd=f"{folder}/{OLD}.d").check()
    assert contents(client.project / folder / "offsite-results/r") == {f"{OLD}.d/{OLD}.copy": b"x"}


def test_a_utf_8_word_under_a_locale_with_several_bytes_to_a_character(client):
    assert client.run("run", "echo", "模型", env=locale_for(client, "EUC-JP")).check().stdout == "模型\n"


def test_a_host_with_python_3_6_and_no_utf_8_locale(lab, client):
    host = lab.add_host("old", python="3.6")
    host.power_off()
    host.disk.hide("/usr/lib/locale")
    host.power_on()
    assert host.sh("LC_ALL=C.UTF-8 python3 -c 'import sys; print(sys.getfilesystemencoding())'").stdout == "ascii\n"
    every_way(client, host, {})


def test_a_program_whose_locale_is_not_utf_8(client, host, latin_1):
    expected = write_project(client)
    program = """
        import offsite
        run = offsite.run(job="copy", on="gpu-1", name="r").wait()
        assert run.state == "succeeded", run.logs()
        assert run.pull(latest="*.pt").is_file()
        run.pull()
    """
    client.python(program, env=latin_1).check()
    assert contents(client.project / "offsite-results/r/outputs") == expected


@pytest.mark.parametrize("code", [errno.EILSEQ, errno.EINVAL, errno.ENOENT, errno.ENAMETOOLONG])
def test_a_name_that_the_disk_refuses_holds_up_no_other(tmp_path, monkeypatch, code):
    write(tmp_path / "there", {"a": "x", "b:": "x", "c:/d": "x", "e": "x", ".OFFSITE-PARTIAL": "x"})

    def refusing(call):
        def refuse(*arguments):
            if ":" in str(arguments[-1]):
                raise OSError(code, os.strerror(code))
            return call(*arguments)

        return refuse

    for name in ("replace", "mkdir", "lstat"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    problems = copy(source_of(str(tmp_path / "there")), Receiver(str(tmp_path / "here"))).problems
    assert sorted(contents(tmp_path / "here")) == ["a", "e"]
    assert sorted(problems) == ["b:", "c:/d"] and f"under that name in {tmp_path}/here" in problems["b:"]


def test_a_name_that_macos_cannot_hold(monkeypatch):
    monkeypatch.setattr(results_folder.sys, "platform", "darwin")
    assert [results_folder.local_name(name) for name in NAMES] == ["entrée.txt", "结果/模型.pt", "caf%E9.txt"]

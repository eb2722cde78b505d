"""`diff`, and `pull --code`."""

import hashlib
import shutil

from history.test_packages import add_venv
from history.test_record import commit
from lab import REPO
from tree.helpers import contents


def test_diff_says_the_same_between_hosts_from_another_laptop_and_with_the_hosts_gone(lab, client, pool):
    add_venv(pool[0], "v", "labmath-1.0.dist-info", "old-1.dist-info")
    add_venv(pool[1], "v", "labmath-2.0.dist-info")
    for path, text in {
        "train.py": "lr = 1\nprint(lr)\n",
        "gone.py": "x\n",
        "w.bin": "\0a",
        "huge": "a" * 2**21,
    }.items():
        client.write(path, text)
    commit(client)
    client.write("train.py", "lr = 2\nprint(lr)\n")
    both = ["-o", "venv=~/v", "python", "train.py", "{{n}}"]
    client.run("run", "--on", "gpu-1", "--name", "a", "--set", "n=1", "--env", "SEED=1", *both).check()
    for path, text in {"train.py": "lr = 3  # \x1b[2J\x07\nprint(lr)\n", "w.bin": "\0b", "huge": "b" * 2**21}.items():
        client.write(path, text)
    (client.project / "gone.py").unlink()
    client.run("run", "--on", "gpu-2", "--name", "b", "--set", "n=2", "--time", "1h", *both).check()
    client.write("train.py", "today's\n")

    found = client.json("diff", "a", "b")
    printed = client.run("diff", "a", "b").check().stdout

    assert found["command"] == ["python train.py 1", "python train.py 2"]
    assert found["options"] == {"on": ["gpu-1", "gpu-2"], "time": [None, "1h"]}
    assert (found["values"], found["variables"], found["inputs"]) == ({"n": ["1", "2"]}, {"SEED": ["1", None]}, {})
    assert found["packages"] == {"labmath": ["1.0", "2.0"], "old": ["1", None]} and not found["not_compared"]
    notes = {each["path"]: (each["change"], (each["note"] or "").split(" (")[0]) for each in found["code"]}
    assert notes == {
        "gone.py": ("removed", ""),
        "huge": ("changed", "too large to show"),
        "train.py": ("changed", ""),
        "w.bin": ("changed", "binary"),
    }
    assert "-lr = 2\n+lr = 3" in printed and not {"\x1b", "\x07", "\0"} & set(printed)

    other = lab.client()
    assert other.json("diff", "a", "b", "--on", "gpu-*") == found
    for host in pool:
        host.power_off()
    shutil.copytree(client.project / "offsite-results", other.project / "copy")
    assert other.json("diff", "copy/a", "copy/b") == found


def test_diff_of_trials_and_of_what_cannot_be_compared(client):
    client.write("job.py", "")
    client.run("run", "--name", "s", "--grid", "x=1,2", "python3", "job.py", "{{flags}}").check()
    client.run("run", "--name", "there", "--in-place", str(client.project), "python3", "job.py").check()

    for first, second in (("s/00", "s/01"), ("offsite-results/s/00", "offsite-results/s/01")):
        found = client.json("diff", first, second)
        assert (found["values"], found["code"], found["packages"]) == ({"x": ["1", "2"]}, [], {})
    assert client.json("diff", "there", "there")["code"] is None
    printed = client.run("diff", "s/00", "there").check().stdout
    assert "there ran in place" in printed and "The same: variables, inputs, packages.\n" in printed
    client.run("diff", "s", "there").refused(2, "several runs", "s/00")
    client.run("diff", "there", "nope").refused(2, "no run called nope")
    client.run("diff", "there", ".").refused(2, ".offsite/run.json")
    client.run("pull", "there", "--code", "--to", "x").refused(125, "ran in place")
    client.write("offsite-results/there/.offsite/run.json", '{"format": 1}')
    client.run("diff", "s/00", "offsite-results/there").refused(2, "damaged")


def test_diff_calls_nothing_the_same_that_may_differ(client):
    for name, time, memory, key in (("a", "25h", "1G", "secret-one"), ("b", "25h10m", "1030M", "secret-two")):
        client.write("private.env", f"LR={key}\n")
        options = ["--time", time, "-o", f"memory={memory}", "--env-file", "private.env"]
        client.run("run", "--name", name, *options, "true", "--api-key", key).check()

    found = client.json("diff", "a", "b")
    assert found["command"] == ["true --api-key ***"] * 2 and "secret-" not in str(found)
    assert found["options"] == {"memory": ["1 GB", "1030 MB"], "time": ["1d1h", "90600s"]}
    for pair in (("a", "b"), ("offsite-results/a", "b")):
        assert client.json("diff", *pair)["same"] == ["values", "inputs", "packages", "code"]

    client.write("d/x", "")
    for _ in range(2):
        client.run("run", "--name", "c", "--in-place", str(client.project), "--data", "d", "true").check()
    found = client.json("diff", "c", "c")
    assert "inputs" not in found["same"] and "c was launched more than once" in found["not_compared"][-1]


def test_the_code_comes_from_the_pulled_folder_if_the_host_has_lost_it(client, host):
    for name in "ab":
        client.write("job.sh", f"echo {name}\n")
        client.run("run", "--on", host.name, "--name", name, "sh", "job.sh").check()
    client.write("job.sh", "")
    host.sh("rm -r .offsite/projects/project/code", user="alice").check()

    assert "-echo a\n+echo b" in client.run("diff", "a", "b").check().stdout
    client.run("pull", "a", "--code", "--to", "~/code").check()
    assert contents(client.home / "code") == {"job.sh": b"echo a\n"}


def test_runs_of_format_1_have_a_record_a_diff_and_their_code(client, host):
    host.write("~/root.tar.gz", (REPO / "tests/formats/format-1/root.tar.gz").read_bytes())
    host.sh("tar -xzf root.tar.gz", user="alice").check()
    client.write("job.sh", "true\n")
    client.run("run", "--on", host.name, "--name", "new", "bash", "job.sh").check()
    assert "record" not in client.run("pull", "failed").check().stderr
    assert client.result("failed", ".offsite/attempt-2.log").startswith("attempt 2 with")

    for old in ("failed", "offsite-results/failed"):
        found = client.json("diff", old, "new")
        assert found["packages"] is None and "+true\n" in found["code"][0]["diff"]
    client.run("pull", "failed", "--code", "--to", "old").check()
    assert "exit 3" in (client.project / "old/job.sh").read_text()


def test_pull_code_gives_what_ran_and_overwrites_nothing(client, host):
    client.write("a/train.py", "first\n")
    client.write("run.sh", "true\n", mode=0o755)
    client.write("large", bytes(2**21))
    client.write("empty", "")
    (client.project / "link").symlink_to("a/train.py")
    ran = contents(client.project)
    client.run("run", "--on", host.name, "--name", "r", "sh", "-c", "echo x >a/train.py; touch result").check()
    client.sh("rm large; echo later >a/train.py; mkdir ~/code; echo mine >~/code/notes").check()

    client.run("pull", "r", "--code").refused(2, "--to")
    client.run("pull", "r", "--code", "--to", ".").refused(2, "nothing was written", "a/train.py")
    assert not (client.project / "large").exists()
    assert client.json("pull", "r", "--code", "--to", "~/code", "--dry-run")["files"] == 4
    assert client.json("pull", "r", "--code", "--to", "~/code")["complete"]
    assert contents(client.home / "code") == {**ran, "notes": b"mine\n"}
    assert (client.home / "code/run.sh").stat().st_mode & 0o100
    assert client.json("pull", "r", "--code", "--to", "~/code")["files"] == 0

    client.run("rm", "r").check()
    partial = client.run("pull", "r", "--code", "--to", "~/again").check(125)
    assert "large: the pulled folder has only its checksum" in partial.stderr
    assert contents(client.home / "again").keys() == ran.keys() - {"large"}


def test_inputs_tags_and_the_note_are_in_the_record_and_inputs_in_the_diff(client):
    for name in ("one", "two"):
        client.run("run", "--name", name, "sh", "-c", f"echo {name} >w.pt").check()
        labels = ["--tag", "paper", "--note", "a <b>|\x1b[2J"]
        client.run("run", "--name", f"uses-{name}", "--input", f"init.pt={name}:*.pt", *labels, "true").check()
    checksum, source = hashlib.sha256(b"one\n").hexdigest(), client.show("one")["id"]

    readme = client.result("uses-one", ".offsite/README.md")
    assert f"| init.pt | one | {source} | w.pt | {checksum} |" in readme
    assert "- Tags: paper\n" in readme and "- Note: a \\<b>\\|" in readme and "\x1b" not in readme
    inputs = client.json("diff", "offsite-results/uses-one", "uses-two")["inputs"]
    assert inputs.keys() == {"init.pt"}
    assert inputs["init.pt"][0] == {"run": "one", "id": source, "match": "w.pt", "checksum": checksum}

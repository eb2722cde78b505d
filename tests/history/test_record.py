"""The record that a pull leaves beside the results."""

import csv
import json
import re
import zipfile

import pytest
from lab import bash, gate, wait_until
from speed.test_counts import counted
from tree.helpers import contents

from offsite.operations.inputs.blanking import Blanker
from offsite.shared.records.defaults import load_spec
from offsite.shared.tree.entries import CHUNK

SELECT = """
    import json, sys
    from offsite.channel.client import Client
    from offsite.cli.console import Console
    from offsite.operations.runs.pulled import select_any
    from offsite.operations.runs.workspace import Workspace
    print(json.dumps([[run.name, type(run).__name__] for run in select_any(Workspace(Client()), {}, None, Console())]))
"""


def record_of(client, run):
    return client.project / "offsite-results" / run / ".offsite"


def commit(client):
    client.sh("git init -q && git add -A && git commit -qm first").check()
    return client.git("rev-parse", "HEAD")


def everything_in(folder):
    """Also what its archives hold."""
    found = [file.read_bytes() for file in folder.rglob("*") if file.is_file()]
    for archive in map(zipfile.ZipFile, folder.rglob("*.zip")):
        found += map(archive.read, archive.namelist())
    return b"\n".join(found).decode(errors="replace")


def test_the_patch_turns_the_commit_into_the_code_that_ran_also_for_a_laptop_with_no_clone(lab, client, host):
    files = {
        "lib/old.py": "old\n",
        "lib/same.py": "same\n",
        "app/tool.sh": "true\n",
        "app/train.py": "print('first')\n",
    }
    files |= {"app/offsite.toml": 'project = "p"\n', **{f"app/many/{number}": "1\n" for number in range(250)}}
    for path, text in files.items():
        client.write(path, text)
    first = commit(client)
    client.write("app/train.py", "print('loss=0.5')")
    client.write('app/new "one"/é.bin', bytes(range(256)))
    client.sh("chmod +x tool.sh; ln -s train.py link; rm many/99; sed -i s/1/2/ many/*", cwd="app").check()
    words = ["--on", host.name, "--name", "r", "--set", "lr=0.1", "--time", "1h", "python3", "train.py", "--lr={{lr}}"]
    client.run("run", *words, cwd="app").check()
    ran = {path: data for path, data in contents(client.project / "app").items() if "offsite-results" not in path}

    other = lab.client()
    other.write("offsite.toml", 'project = "p"\n')
    assert other.json("pull", "r", "--on", host.name, "--to", "mine")["files"] == 0
    for record in (client.project / "app/offsite-results/r/.offsite", other.project / "mine/.offsite"):
        readme = (record / "README.md").read_text()
        assert all(
            text in readme for text in ("python3 train.py --lr=0.1", "| time | 1h |", first, "succeeded", "gpu-1")
        )
        assert (record / "attempt-1.log").read_text() == "loss=0.5\n"
        client.write("~/edits.patch", (record / "uncommitted.patch").read_bytes())
        client.sh("cd; rm -rf clone; git clone -q project clone; cd clone; git apply ../edits.patch").check()
        assert contents(client.home / "clone/app") == ran
        assert (client.home / "clone/app/tool.sh").stat().st_mode & 0o100


def test_no_secret_reaches_the_record(lab, client, host):
    secrets = ["shell-secret-1", "file-secret-2", "hook-secret-3", "index-secret-4", "env-secret-5", "flag-secret-6"]
    hook = "http://127.0.0.1:1/hook-secret-3"
    client.configure(f'[targets.lab]\nkind = "ssh"\nhosts = ["gpu-1"]\nnotify = "{hook}/of-target"')
    client.write("requirements.txt", "--extra-index-url https://me:index-secret-4@127.0.0.1:1/simple\n")
    commit(client)
    client.write("requirements.txt", (client.project / "requirements.txt").read_text() + "# edited\n")
    client.write("private.env", "FROM_FILE=file-secret-2\nSEED=1\n")
    client.write("offsite.toml", f"""
        [jobs.j]
        command = 'echo "loss=1 $FROM_SHELL $FROM_FILE $HF_TOKEN" --api-key flag-secret-6; {gate()}; exit 1'
        on = "lab"
        notify = "{hook}"
        secrets = ["FROM_SHELL"]
        env_file = "private.env"
        requirements = false
        pip_args = ["--index-url", "https://me:index-secret-4@127.0.0.1:1/simple"]
    """)  # fmt: skip
    client.detach("j", "--name", "r", "--env", "HF_TOKEN=env-secret-5", env={"FROM_SHELL": secrets[0]})
    client.wait_for_log("r", "loss")
    (client.project / "private.env").unlink()  # so that only the host knows them

    client.run("pull", "r", "--to", "live").check()
    lab.open_gate()
    client.run("wait", "r").check(1)
    client.run("pull", "r", "--to", "ended").check()

    assert (
        "holds a secret or cannot be read: requirements.txt" in (client.project / "live/.offsite/README.md").read_text()
    )
    for folder in (client.project / "live", client.project / "ended"):
        text = everything_in(folder)
        assert [secret for secret in secrets if secret in text] == []
        assert (folder / ".offsite/attempt-1.log").read_text().startswith("loss=1 **************")
    client.sh("git clone -q . ../clone; cd ../clone; git apply ../project/ended/.offsite/uncommitted.patch").check()


def test_nor_does_one_of_an_earlier_launch_of_an_address_or_of_the_code(client):
    filler = "pass\n" * 9
    client.write(".env", "K=SEKRET-removed\n")
    client.write("far.py", f'login(token="hf_SEKRETabcdefghijklmnop")\n{filler}lr = 1\n')
    commit(client)
    client.git("rm", ".env")
    client.write("far.py", (client.project / "far.py").read_text().replace("lr = 1", "lr = 2"))
    client.write("env.sh", "export WANDB_API_KEY=SEKRET0123456789abcdef\n")
    client.write("job.sh", 'S=SEK; echo $HF_TOKEN "https://x/y?token=${S}RET-one&n=1&X-Amz-Signature=${S}RET-two"\n')
    client.run("run", "--name", "r", "--env", "HF_TOKEN=SEKRET-env", "sh", "job.sh", "--api-key", "SEKRET-flag").check()
    client.run("run", "--name", "r", "true").check()

    client.run("pull", "r", "--to", "~/r").check()

    assert "SEKRET" not in everything_in(client.home / "r")
    assert "&n=1&" in (client.home / "r/.offsite/attempt-1.log").read_text()
    client.sh("git clone -q . ../clone; cd ../clone; git apply ../r/.offsite/uncommitted.patch").check()
    assert (client.home / "clone/far.py").read_text() == (client.project / "far.py").read_text()


@pytest.mark.parametrize(
    "text",
    [
        "token = self.tokenizer_for_the_2nd_language.eos",
        "api_key = read_the_key_of_account_2(path)",
        "commit = '877f793fff5844205d2dd2ffa27b1e31975954b7'",
        "get('https://x/y?key=%s' % key); auto &key=other",
        "stop = 'endoftext'",
    ],
)
def test_ordinary_code_is_not_blanked(text):
    spec = load_spec({"job": {}, "target": {}, "command": ["train", "--eos_token", "endoftext"]})
    assert Blanker(spec, None).value(text) == text


def test_the_patch_has_what_git_status_overlooks_and_its_gaps_are_no_notice(client):
    client.write("conf.yaml", "lr: 1\n")
    client.write("crlf.sh", "true\r\n")
    client.write(".gitignore", "local.yaml\n")
    client.write("sub/code.py", "")
    client.sh("cd sub; git init -q && git add -A && git commit -qm first").check()
    commit(client)
    client.run("run", "--name", "clean", "true").check()
    assert "There were no uncommitted edits" in client.result("clean", ".offsite/README.md")

    client.sh("git update-index --assume-unchanged conf.yaml; echo 'lr: 2' >conf.yaml; echo a >local.yaml").check()
    client.run("run", "--name", "r", "-o", "config=local.yaml", "true", "{{config}}").check()
    assert re.findall(r"(?m)^\+\+\+ b/(.*)", client.result("r", ".offsite/uncommitted.patch")) == [
        "conf.yaml",
        "local.yaml",
    ]

    client.write("sub/code.py", "edited")
    assert "record" not in client.run("run", "--name", "s", "true").check().stderr
    readme = client.result("s", ".offsite/README.md")
    assert "changes to submodules: sub/code.py" in readme and "--code --to" in readme and "git apply" not in readme
    client.run("pull", "offsite-results/s/.offsite/..", "--code", "--to", "~/code").check()
    assert (client.home / "code/sub/code.py").read_text() == "edited"


def test_a_record_that_was_copied_is_kept_up_to_date(client):
    client.write("job.sh", "echo one\n")
    commit(client)
    client.write("job.sh", "echo two\n")
    client.run("run", "--name", "r", "sh", "job.sh").check()
    client.sh("cp -r offsite-results/r ~/kept; git checkout job.sh").check()
    client.run("run", "--name", "r", "sh", "job.sh").check()

    assert "beside" not in client.run("pull", "r", "--to", "~/kept").check().stderr

    assert not (client.home / "kept/.offsite/uncommitted.patch").exists()
    client.run("pull", "../kept", "--code", "--to", "~/code").check()
    assert (client.home / "code/job.sh").read_text() == "echo one\n"


def test_a_sweeps_table_mixes_neither_metrics_nor_sweeps(client):
    def sweep(*words):
        client.run("run", "--name", "s", *words, "sh", "job.sh", "{{x}}").check()
        return [row[1:2] + row[4:5] for row in csv.reader(client.result("s", ".offsite/trials.csv").splitlines())]

    client.write("job.sh", "echo loss=$1 acc=0.$1\n")
    sweep("-o", "metric=loss", "--grid", "x=1,2")
    grown = sweep("-o", "metric=max:acc", "--grid", "x=1,2,3")
    assert grown == [["trial", "acc"], ["s/02", "0.3"], ["s/00", ""], ["s/01", ""]]
    client.run("pull", "s", "--code", "--to", "~/code").check()

    assert sweep("--fresh", "-o", "metric=loss", "--grid", "x=7,8")[1:] == [["s/00", "7.0"], ["s/01", "8.0"]]
    assert (record_of(client, "s/02.1") / "attempt-1.log").read_text() == "loss=3 acc=0.3\n"


def test_a_log_travels_once_and_an_edited_record_is_kept(lab, client, host):
    client.detach(
        "--on", host.name, "--name", "r", *bash("head -c 6000000 /dev/urandom", "touch a", gate(), "echo more")
    )
    wait_until(lambda: client.json("pull", "r", "--dry-run")["files"], "the log to be written")
    assert not (client.project / "offsite-results").exists()
    client.run("pull", "r", "--latest", "a").check()
    record = record_of(client, "r")
    assert not record.exists()
    client.run("pull", "r").check()
    assert json.loads((record / "run.json").read_text())["status"]["state"] == "running"
    (record / "README.md").write_text("my notes")
    lab.open_gate()
    client.run("wait", "r").check()

    script = """
        from offsite.channel import process
        from offsite.cli import offsite
        read, sizes = process.read_frame, []
        process.read_frame = lambda source: (frame := read(source), sizes.append(len(frame[1])))[0]
        offsite.main(["pull", "r"], standalone_mode=False)
        print(sum(sizes))
    """
    second = client.python(script).check()

    assert int(second.stdout.split()[-1]) < CHUNK
    assert (record / "attempt-1.log").stat().st_size == 6_000_005
    assert (record / "README.md").read_text() == "my notes" and "README.remote.md" in second.stderr
    assert "succeeded" in (record / "README.remote.md").read_text()
    assert counted(client, "pull", "r")[0] == {host.name: ["status.named", "tree.list_results", "history.read"]}


def test_a_record_that_cannot_be_written_is_a_notice_and_follows_no_link(client):
    client.run("run", "--name", "r", "-o", "pull=false", "touch", "a").check()
    client.sh("mkdir mine elsewhere; ln -s ../elsewhere mine/.offsite").check()
    pulled = client.run("pull", "r", "--to", "mine", "--json").check()
    assert pulled.json()["complete"] and pulled.json()["files"] == 1
    assert "The record of r is not complete" in pulled.stderr and not any((client.project / "elsewhere").iterdir())

    client.run("run", "--name", "other", "true").check()
    client.run("pull", "r", "--to", "both").check()
    assert "another run's record" in client.run("pull", "other", "--to", "both").check().stderr
    assert sorted(file.read_text()[:3] for file in (client.project / "both").rglob("README.md")) == ["# o", "# r"]


def test_a_sweep_has_one_table_one_copy_of_its_code_and_few_requests(client, host):
    client.write("score.sh", "echo score=$1; [ $1 != 9 ]\n")
    commit(client)
    client.write("new.py", "")
    words = ["--on", host.name, "--gpus", "0", "--name", "s", "-o", "metric=max:score", "--grid", "x=1,3,9,2"]
    client.run("run", *words, "-o", "pull=false", "sh", "score.sh", "{{x}}").check(1)

    asked = counted(client, "pull", "s")[0][host.name]
    client.run("pull", "s/00").check()  # which leaves the others in the table

    for_records = [name for name in asked if name not in ("status.named", "tree.list_results", "tree.read")]
    assert len(for_records) == len(set(for_records)) <= 4
    table = list(csv.DictReader((record_of(client, "s") / "trials.csv").read_text().splitlines()))
    ranking = [(row["rank"], row["trial"], row["x"], row["score"]) for row in table]
    assert ranking == [
        ("1", "s/01", "3", "3.0"),
        ("2", "s/03", "2", "2.0"),
        ("3", "s/00", "1", "1.0"),
        ("", "s/02", "9", "9.0"),
    ]
    folder = client.project / "offsite-results/s"
    assert len(list(folder.rglob("*.zip"))) == len(list(folder.rglob("*.patch"))) == 1
    assert (record_of(client, "s/03") / "attempt-1.log").read_text() == "score=2\n"


def test_a_name_falls_back_to_its_folder(client, host):
    for name in ("a", "a2", "a3", "b"):
        client.run("run", "--on", host.name, "--name", name, "true").check()
    client.run("rm", "a").check()
    run_id = client.show("b")["id"]
    assert client.show(run_id[:4])["name"] == "b" and client.run("show", run_id[:3]).status == 2

    for names in (["a"], ["a", "a2", "offsite-results/b"]):
        found = client.python(SELECT.format(names)).check()
        assert found.json() == [["a", "PulledRun"], ["a2", "LocatedRun"], ["b", "PulledRun"]][: len(names)]
        assert "No host that answered has a" in found.stderr
    host.stop_sshd()
    client.drop_connections()
    found = client.python(SELECT.format(["b"])).check()
    assert found.json() == [["b", "PulledRun"]] and "gpu-1 does not answer" in found.stderr


def test_a_name_that_runs_again_or_anew_gets_todays_record(client):
    client.write("job.sh", "echo one\n")
    commit(client)
    client.write("job.sh", "echo two\n")
    client.run("run", "--name", "r", "sh", "job.sh").check()
    client.git("checkout", "job.sh")
    client.run("run", "--name", "r", "sh", "job.sh", "again").check()
    record = record_of(client, "r")
    assert [(record / f"attempt-{number}.log").read_text() for number in (1, 2)] == ["two\n", "one\n"]
    assert not (record / "uncommitted.patch").exists()
    assert zipfile.ZipFile(record / "code.zip").read("job.sh") == b"echo one\n"

    client.run("run", "--name", "r", "--fresh", "echo", "three").check()
    assert (record / "attempt-1.log").read_text() == "three\n"
    assert (record_of(client, "r.1") / "attempt-2.log").exists()


def test_a_cloud_machine_goes_only_once_its_record_is_home(client, cloud):
    def states():
        return [vm["state"] for vm in client.run("vm", "list", "--json").check().json()]

    client.configure('[targets.vm]\nkind = "gce"\ngpus = "l4"\ntime = "1h"')
    client.write("job.py", "print('done')")
    client.write("offsite-results/r/.offsite", "in the way")
    assert "record of r is not" in client.run("run", "--on", "vm", "--name", "r", "python3", "job.py").check().stderr
    wait_until(lambda: states() == ["stopped"], "the VM to stop")

    record_of(client, "r").unlink()
    client.run("pull", "r").check()
    assert client.result("r", ".offsite/attempt-1.log") == "done\n" and states() == []
    assert client.json("diff", "r", "offsite-results/r")["packages"] == {}
    client.run("pull", "r", "--code", "--to", "~/code").check()
    assert contents(client.home / "code") == {"job.py": b"print('done')"}

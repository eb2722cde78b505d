"""What the commands do with a run, from Python."""

import json

from api.programs import run_program


def test_runs_are_inputs_even_after_another_has_taken_their_name(client, host):
    run_program(
        client,
        """
        old = offsite.run("echo old > outputs/n", on="gpu-1", name="pre").wait()
        new = offsite.run(HELD + "; echo new > outputs/n", on="gpu-1", name="pre", fresh=True)
        inputs = {"a": (old, "outputs/n"), pathlib.Path("b"): new}
        fine = offsite.run("cat a b/outputs/n", on="gpu-1", inputs=inputs, needs=[new])
        assert fine.inputs()["b"]["id"] == new.id and "checksum" not in fine.inputs()["b"]
        assert refusal(new.remove, force=True) == "needed"
        open_gate()
        assert fine.wait().logs() == "old\\nnew\\n"
        assert (fine.inputs()["a"]["id"], fine.inputs()["a"]["match"]) == (old.id, "outputs/n")
        """,
    )


def test_the_record_of_a_run_is_kept_searched_repeated_and_compared(client):
    client.write("train.py", "import sys; print('first', *sys.argv[1:]); import no_such_module\n")
    client.write("offsite.toml", 'jobs.train.command = ["python3", "train.py"]')
    printed = run_program(
        client,
        """
        import datetime, msgspec
        a = offsite.run(job="train", arguments=["--lr", 1], name="a", time=datetime.timedelta(days=2)).wait()
        assert a.cause().code == "missing_module" and a.details().command == "python3 train.py --lr 1"
        pathlib.Path("train.py").write_text("print('second')\\n")
        b, c = offsite.run(job="train", name="b").wait(), a.rerun("--more", name="c").wait()
        assert b.cause() is None and c.logs().startswith("first --lr 1 --more") and c.details().rerun_of == a.id
        assert "first" in (a.pull("~/code", code=True) / "train.py").read_text()
        print(json.dumps(msgspec.to_builtins(offsite.diff(a, "b"))))

        a.tag("x", "y").note("The Baseline"), b.tag("x", "y").tag("y", remove=True)
        assert offsite.runs(tag="x") == [a, b] and offsite.runs(tag=["x", "y"]) == offsite.runs(grep="baseline") == [a]
        assert offsite.runs(state="failed", since=datetime.timedelta(hours=1)) == [a, c] and not offsite.runs(since=0)
        assert a.note("").info()["note"] is None
        assert refusal(offsite.runs, state="done") == "bad_state" and refusal(a.tag, ["x"]) == "bad_argument"
        with said() as notices:
            b.resume().wait()
            a.resume().wait()
        assert notices[0].startswith("b has already succeeded") and "train.py has changed since" in notices[1]
        """,
    )
    assert json.loads(printed.stdout)["code"] == client.json("diff", "a", "b")["code"] != []


def test_a_plan_is_the_commands_and_leaves_nothing(client, host):
    client.write("train.py", "")
    printed = run_program(
        client,
        """
        keys = dict(on="gpu-1", name="s", root="~/new", grid=dict(a=[1, 2]))
        print(json.dumps(offsite.plan(["echo", "{{a}}"], **keys)))
        assert refusal(offsite.run, "true", dry_run=True) and not offsite.runs()
        assert offsite.run("true").wait() in offsite.runs()
        """,
    )
    options = ["--on", "gpu-1", "--name", "s", "-o", "root=~/new", "--grid", "a=1,2", "--dry-run"]
    same_id = {"work": ""}
    assert json.loads(printed.stdout) | same_id == client.json("run", *options, "echo", "{{a}}") | same_id
    assert not host.path("~/new").exists()


def test_files_are_pushed_to_each_host_that_answers_and_pulled_back(client, pool):
    client.write("data/rows.txt", "rows")
    pool[0].change_host_key()
    run_program(
        client,
        """
        assert list(offsite.push("data/rows.txt", on="gpu-2", to="one.txt")) == ["gpu-2"]
        try:
            offsite.push(pathlib.Path("data"), on="gpu-*")
        except offsite.OffsiteError as error:
            assert "except on gpu-1" in error.fact
        else:
            raise AssertionError
        assert (offsite.pull("data", on="gpu-3", to="back") / "rows.txt").read_text() == "rows"
        assert offsite.pull("one.txt", on="gpu-2").read_text() == "rows"
        assert refusal(offsite.pull, "data", on="gpu-*") == "ambiguous" and refusal(offsite.push, "none", on="gpu-2")
        """,
    )


def test_runs_start_inside_a_hold(client, slurm):
    run_program(
        client,
        """
        dev = offsite.hold(on="hpc", gpus=1, time="10m", idle="5m")
        run = offsite.run("true", on=dev, gpus=1).wait()
        assert (run.state, run.info()["hold"]) == ("succeeded", dev.name)
        assert dev.stop().state == "stopped"
        """,
    )

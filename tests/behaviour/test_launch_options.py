"""Names, code sources, variables, terminals and confirmation, on a plain host."""

from lab import VENV, bash, gate, held, need_commands, wait_until

ON = ("--on", "gpu-1")


def test_fresh_sets_the_old_folder_aside_and_replace_stops_the_old_run(client, host):
    old = client.detach(*ON, "--name", "n", *bash("echo old-weights | rev > outputs/model", "echo ready", gate()))
    client.wait_for_log("n", "ready")

    replaced = client.run("run", *ON, "--name", "n", "--replace", "ls", "outputs").check()
    assert replaced.stdout == "model\n"
    assert (client.show("n")["id"], client.show("n")["attempt"]) == (old["id"], 2)

    assert client.run("run", *ON, "--name", "n", "--fresh", "ls", "outputs").check().stdout == ""
    assert client.show("n")["id"] != old["id"] and client.show("n")["attempt"] == 1
    assert host.files_holding("old-weights"[::-1])


def test_an_ended_name_continues_on_its_host_and_a_second_laptop_finds_it(lab, client, pool):
    pool[0].gpus.occupy(0, 1)
    job = ["--on", "gpu-*", "--name", "stay", *bash("hostname >> outputs/hosts", "cat outputs/hosts")]
    client.run("run", *job).check()
    pool[0].gpus.release(0, 1)

    second = lab.client()
    assert second.run("run", *job).check().stdout == "gpu-2\ngpu-2\n"
    assert client.show("stay")["attempt"] == 2
    second.write("offsite.toml", 'project = "another"')
    assert second.run("run", *job).check().stdout == "gpu-1\n"


def test_in_place_copies_and_deletes_nothing(client, host):
    host.write("~/my code/train.sh", "pwd; echo done > result")
    client.write("only-here", "x")

    result = client.run("run", *ON, "--name", "p", "--in-place", "~/my code", "bash", "train.sh").check()

    assert result.stdout == "/home/alice/my code\n"
    client.run("rm", "p").check()
    client.run("clean").check()
    assert {path.name for path in host.path("~/my code").iterdir()} - {"outputs"} == {"train.sh", "result"}
    client.run("run", *ON, "--in-place", "~/absent", "true").refused(2, "/home/alice/absent")


def test_ref_runs_a_commit_and_leaves_the_working_tree(client, host):
    client.git("init")
    client.write("version", "committed")
    client.git("add", ".")
    client.git("commit", "-m", "One")
    client.write("version", "edited")

    assert client.run("run", *ON, "--ref", "main", "cat", "version").check().stdout == "committed"
    assert client.run("run", *ON, "cat", "version").check().stdout == "edited"
    client.run("run", *ON, "--ref", "nowhere", "true").refused(2, "nowhere")


def test_a_named_job_with_variables_a_config_and_an_existing_environment(client, host):
    client.write(
        "offsite.toml",
        f"""
        [jobs.train]
        command = "printf '%s|' {{{{lr}}}} {{{{note}}}} $A $B $C $(cat {{{{config}}}}) $VIRTUAL_ENV"
        on = "gpu-1"
        venv = "{VENV}"
        vars = {{ lr = "3e-4", note = "none" }}
        env = {{ A = "job", B = "job" }}
        """,
    )
    client.write("vars.env", "export C=file\n")
    settings = client.write("~/settings.yaml", "outside")
    flags = ["--set", "note=a b; c(4,2*7)", "--env", "B=flag", "--env-file", "vars.env", "--config", settings]

    result = client.run("run", "train", *flags, "--", "$x y").check()

    assert result.stdout == f"3e-4|a b; c(4,2*7)|job|flag|file|outside|{VENV}|$x y|"
    assert client.show(client.json("ps")[0]["name"])["host"] == "gpu-1"


def test_a_dry_run_changes_nothing_and_a_late_on_is_warned_of(client, host):
    client.write("train.py", "")

    plan = client.run("run", *ON, "--dry-run", "python3", "train.py").check()

    assert "train.py" in plan.stdout and "gpu-1" in plan.stdout
    assert client.json("ps", "--all", *ON) == [] and not list(host.path("~").rglob("train.py"))
    late = client.run("run", "echo", "--on", "gpu-1").check()
    assert late.stdout == "--on gpu-1\n" and "--on" in late.stderr
    assert client.json("ps")[0]["target"] == "local"


def test_a_tmux_run_can_be_attached_to_and_only_its_own_session_ends(client, host):
    need_commands("tmux", "tmux")
    host.run("tmux", "new-session", "-d", "-s", "mine", "sleep 600", user="alice").check()
    job = bash("test -t 0 && echo on a terminal", "read -r word", 'echo "heard $word"', gate("never"))
    run = client.detach(*ON, "--name", "tm", "--tmux", *job)
    client.wait_for_log("tm", "on a terminal")
    assert run["tmux_name"] and run["tmux_name"] == client.show("tm")["tmux_name"]

    attached = client.spawn("attach", "tm", terminal=True).wait_for("on a terminal")
    attached.type("hello\r")
    attached.wait_for("heard hello")
    attached.type("\x02d")
    attached.wait().check()

    assert "heard hello" in client.run("logs", "tm").stdout and client.show("tm")["state"] == "running"
    client.run("stop", "--all").check()
    wait_until(lambda: host.sh("tmux ls -F '#S'", user="alice").stdout == "mine\n", "only the user's own session")
    host.run("tmux", "kill-server", user="alice").check()
    client.run("run", *ON, "--tmux", *bash("exit 4")).check(4)


def test_confirm_reports_the_tracker_name_or_an_early_failure(lab, client, host):
    client.write(
        "src/train/bc.py", "import time; print('wandb: Syncing run \\x1b[33mmisty-lake-7\\x1b[0m'); time.sleep(600)"
    )

    run = client.detach(*ON, "--confirm", "80s", "python3", "-m", "src.train.bc")

    assert (run["state"], run["wandb_run_name"], run["command_name"]) == ("running", "misty-lake-7", "src.train.bc")
    assert (run["host"], run["gpu_ids"]) == ("gpu-1", [0])
    assert client.show("misty-lake-7")["id"] == run["id"]
    early = client.run("run", *ON, "-d", "--json", "--confirm", "80s", "python3", "-c", "import no_such_module")
    assert early.status != 0 and early.json()["state"] == "failed" and "no_such_module" in early.json()["message"]
    quiet = client.detach(*ON, "--confirm", "1s", *held())
    assert not quiet["ended"] and quiet["wandb_run_name"] is None
    client.run("stop", "--all").check()


def test_pull_during_a_run_the_latest_file_and_local_edits(lab, client, host):
    job = bash(
        "mkdir -p outputs/a outputs/b; echo 1 > outputs/a/last.pt; touch -d yesterday outputs/a/last.pt",
        "echo 2 > outputs/b/last.pt; echo early > outputs/notes; echo ready",
        gate(),
        "echo late > outputs/notes",
    )
    client.detach(*ON, "--name", "p", *job)
    client.wait_for_log("p", "ready")

    latest = client.run("pull", "p", "--latest", "*last*.pt").check().stdout.strip()

    assert (client.project / latest).read_text() == "2\n"
    assert not (client.project / "offsite-results/p/outputs/a").exists()
    client.run("pull", "p").check()
    client.write("offsite-results/p/outputs/notes", "my edit")
    client.run("rm", "p").refused(2, "stop")
    lab.open_gate()
    client.run("wait", "p").check()
    assert "notes" in client.run("pull", "p").stderr
    assert client.result("p", "outputs/notes") == "my edit"


def test_the_python_api_stops_resumes_and_lists_gpus(client, host):
    script = f"""
        import offsite
        job = "echo attempt $OFFSITE_ATTEMPT on $CUDA_VISIBLE_DEVICES; [ $OFFSITE_ATTEMPT = 2 ] || {gate()}"
        run = offsite.run(job, on="gpu-1", gpus=2)
        assert [gpu["free"] for gpu in offsite.gpus(on="gpu-1")[0]["gpus"]] == [False, False, True, True]
        run.stop()
        assert run.state == "stopped"
        run.resume().wait()
        assert run.state == "succeeded" and "attempt 2 on 0,1" in run.logs()
        try:
            offsite.run("true", on="gpu-1", time=90)
        except offsite.OffsiteError as error:
            print(error)
    """
    assert "90" in client.python(script).check().stdout


def test_debug_among_the_options_of_run_traces_each_request(client):
    assert "launch.start answered" in client.run("run", "--debug", "true").check().stderr

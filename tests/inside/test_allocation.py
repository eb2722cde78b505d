"""`shell --on`: an allocation that lasts as long as somebody is inside."""

from lab import bash, gate, wait_until

JOB = """
    [jobs.train]
    command = "python train.py"
    name = "the-real-one"
    modules = ["CUDA/12.4"]
    attempts = 3
    env = { MUJOCO_GL = "egl" }
"""
BRIEF_HOLD = ("--env", "OFFSITE_HOLD_SECONDS=3")


def test_a_shell_on_a_cluster_has_the_jobs_code_and_environment_and_is_released(client, slurm, slurm_site):
    client.write("offsite.toml", JOB)
    client.write("train.py", "the code")
    slurm.login.write("~/.bashrc", "alias hello='echo from my bashrc'; export MUJOCO_GL=glfw; cd /")

    shell = client.spawn("shell", "--on", "cluster", "train", "--gpus", "2", terminal=True).wait_for("(shell-")
    assert len(slurm.jobs()) == 1
    shell.type(
        'hello; echo "$(cat train.py)|$MUJOCO_GL|$CUDA_VISIBLE_DEVICES|$LOADEDMODULES|$(stty size)|$(uname -n)"\r'
    )
    shell.wait_for("|40 160|node")
    assert "from my bashrc" in shell.stdout and "the code|egl|0,1|" in shell.stdout and "CUDA/12.4" in shell.stdout
    shell.type("echo made > outputs/note; bash -c 'echo $((6 * 7))-asleep; exec sleep 777'\r")
    shell.wait_for("42-asleep").type("\x03")
    shell.wait_for("^C").type("exit 5\r")

    shell.wait().check(5)
    (run,) = client.json("ps")
    assert run["name"].startswith("shell-") and (run["state"], run["reason"]) == ("stopped", "released")
    assert client.result(run["name"], "outputs/note") == "made\n"
    wait_until(lambda: not slurm.jobs(), slurm.jobs)


def test_it_is_held_while_somebody_is_inside_and_released_however_they_go(lab, client, host):
    def open_shell(name, *options):
        return client.spawn("shell", "--on", "gpu-1", "--name", name, *BRIEF_HOLD, *options, terminal=True)

    client.detach("--on", "gpu-1", "--name", "other", "--gpus", "2", *bash(gate()))
    killed = open_shell("killed").wait_for("(killed) ")
    killed.type("sleep 4; echo $((6 * 7))-held\r")
    cut_off = open_shell("cut-off", "-o", "timeout=2s").wait_for("(cut-off) ")
    client.run("shell", "--on", "gpu-1", "--no-queue").refused(75)
    impatient = open_shell("impatient").wait_for("is queued")
    impatient.interrupt()
    impatient.wait().check(130)
    assert client.show("impatient")["state"] == "stopped"
    open_shell("never-entered").wait_for("is queued").kill()

    killed.wait_for("42-held").kill()
    assert client.wait_for_state("killed", "stopped")["reason"] == "released"
    host.partition()
    wait_until(lambda: not any("OFFSITE_HOLD" in each.command for each in host.processes()), "both holders to end")
    assert "gpu-1" in cut_off.wait().check(125).stdout
    host.heal()
    client.drop_connections()

    assert client.wait_for_state("cut-off", "stopped")["reason"] == "released"
    client.wait_for_state("never-entered", "succeeded")
    assert "Nobody was inside for 3 s" in client.run("logs", "never-entered").stdout
    client.run("stop", "other").check()
    host.drop_connections()


def test_a_cloud_machine_goes_with_its_shell_once_the_results_are_home(client, cloud):
    client.configure('[targets.vm]\nkind = "gce"\ngpus = "l4"\ntime = "1h"')
    shell = client.run("shell", "--on", "vm", "--name", "try", input="echo $OFFSITE_GPUS > outputs/note").check()
    assert client.result("try", "outputs/note") == "1\n" and "Starting" not in shell.stderr
    assert cloud.machines() == {}


def test_entering_a_live_run_does_not_load_what_launches_one(client):
    client.detach("--name", "x", *bash(gate()))
    for words in (["exec", "x", "true"], ["shell", "x"]):
        imported = client.run(*words, env={"PYTHONPROFILEIMPORTTIME": 1}).check().stderr
        assert "offsite.channel.tunnel" in imported and "offsite.operations.launching" not in imported
    client.run("stop", "x").check()

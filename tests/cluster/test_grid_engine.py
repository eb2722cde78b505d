"""Grid Engine, on Debian's real daemons."""

import re

import pytest
from lab import BOARD, bash, gate, held, wait_until
from lab.needs import captured

from offsite.backends.sge.agent import replies
from offsite.shared.errors import UnreachableError

SCRIPT = """\
#!/bin/sh
#$ -S /bin/bash
#$-cwd -N tune -o logs/out
#$ -pe smp 2
#$ -l h_rt=0:5:, m_mem_free=1G  # for each slot
#$ -soft -l gpu_type=h100 -hard
#$ -t 2-6:2 -tc 1
cd $SGE_O_WORKDIR
#$ -l gpu=0.5 -v WHO=me
cards=(${CUDA_VISIBLE_DEVICES//,/ })
echo $(ls job.sh) $JOB_NAME $SGE_TASK_ID/$SGE_TASK_LAST $NSLOTS $(cut -d' ' -f2 $PE_HOSTFILE) ${#cards[@]} $WHO
"""


@pytest.fixture
def grid(sge_site):
    return sge_site.client


def asked(client, *options):
    plan = client.run("run", "--on", "grid", "--dry-run", *options, "true").check()
    return " ".join(re.findall(r"(?m)^#\$ (-(?:pe|l|q|P) .*)", plan.output))


def running(sge, command):
    return [each for node in sge.nodes for each in node.processes() if each.command == command]


def is_paused(sge):
    return any("T" in node.run("ps", "-C", "bash", "-o", "s=").stdout for node in sge.nodes)


def test_sizes_are_asked_for_as_the_site_counts_them(grid, sge):
    def run(*options):
        return grid.run("run", "--on", "grid", *options, "true")

    sizes = ["--gpus", "a100:1", "--cpus", "3", "--memory", "12GB"]
    options = asked(grid, *sizes, "--time", "90m", "--partition", "all.q", "-o", "account=p")
    assert options == "-pe smp 3 -q all.q -P p -l gpu=0.333333,m_mem_free=4G,h_rt=01:30:00"
    options = asked(grid, *sizes, "-o", "gpu_resource=gpu_card,gpu_type={type}", "-o", "memory_resource=h_vmem")
    assert options == "-pe smp 3 -l gpu_card=1,gpu_type=a100,h_vmem=4G"
    assert asked(grid, "--gpus", "8", "--cpus", "3") == "-pe smp 3 -l gpu=2.666666"
    said = run(*sizes, "-o", "qos=high", "-o", "memory_resource=h_vmem").check().stderr
    assert "any type of GPU" in said and "`qos` has no effect" in said and "h_vmem limits address space" in said
    run("--cpus", "4", "-o", "parallel_environment=mpi").refused(2, "mpi is not sure", "`parallel_environment` to smp")
    run("--nodes", "2", "--cpus", "4").refused(2, "2 nodes with 4 CPUs", "allocation_rule 4")
    run("--nodes", "2", "--gpus", "1", "-o", "gpu_resource=gpu_card").refused(2, "first node")
    run("--gpus", "1", "-o", "gpu_resource=cards").refused(2, "no resource called cards", "gpu, gpu_card")
    run("--gpus", "5").refused(125, "no suitable queues", "all.q: 2 nodes, 8 GPUs")
    run("-o", "cluster=other").refused(2, "cluster could not be chosen")
    assert set(sge.jobs()) <= {"1"} and len(grid.json("ps", "--all")) == 1


def test_a_bare_login_node_queues_and_statuses_99_and_100_stay_the_commands(lab, client, sge):
    job = bash(f"echo $(hostname) $SGE_TASK_ID >>{BOARD}/starts", "exit {{status}}")

    client.run("run", "--on", "grid", "--name", "s", "--grid", "status=99,100", *job)

    assert [client.show(f"s/0{n}")["exit_code"] for n in (0, 1)] == [99, 100]
    wait_until(lambda: not sge.jobs(), sge.jobs)
    assert re.fullmatch(r"(sge\d undefined\n){2}", (lab.board / "starts").read_text())
    assert re.findall(r"exit_status +(\d+)", sge.admin("qacct -j")) == ["1", "1"]


def test_a_script_and_its_array_run_here_and_on_a_plain_host(grid, sge, host):
    grid.write("job.sh", SCRIPT)
    for target, notice in (("grid", "itself: -o logs/out"), ("gpu-1", "gpu-1: -o logs/out, -soft -l gpu_type=h100")):
        assert notice in grid.run("run", "--on", target, "--name", "on-" + target, "job.sh").check().stderr
        assert re.fullmatch(r"job.sh tune\S* 4/6 2 2 1 me\n", grid.run("logs", f"on-{target}/01").check().stdout)
    (call,) = (call for call in sge.calls() if call.startswith("qsub"))
    assert "-pe smp 2 -l h_rt=0:5:,m_mem_free=1G,gpu=0.5 -t 1-3 -tc 1" in call and "-soft -l gpu_type=h100 " in call
    more = grid.run("run", "--on", "grid", "--cpus", "4", "--dry-run", "job.sh").check().output
    assert "-pe smp 4" in more and "gpu=0.25,m_mem_free=512M" in more


def test_scripts_as_other_sites_have_them_and_a_user_s_defaults(lab, grid, sge, host):
    def plan(target, *lines):
        grid.write("job.sh", "\n".join(lines) + "\n")
        return grid.run("run", "--on", target, "--dry-run", "job.sh").check().output

    for count, lines in ((2, "-l gpu=true -pe gpu 2"), (3, "-pe gpu-a100 3"), (2, "-l cuda=2,h_vmem=INFINITY")):
        assert re.search(rf"GPUs +{count}", plan("gpu-1", "#$ " + lines))
    assert "no effect on gpu-1: -l gpu=A100" in plan("gpu-1", "#$ -l gpu=A100")
    writer = plan("grid", "#SBATCH --gres=gpu:2 -t 5", "cat >next.sh <<END", "#$ -l h_rt=1", "END")
    assert "#$ -l gpu=2,h_rt=00:05:00" in writer
    both = plan("grid", "#SBATCH --gres=gpu:2 -p other", "#$ -q all.q -t 1-2")
    assert "#$ -l gpu=2" in both and "#$ -q all.q" in both
    assert "come first: -t 1-2" in grid.run("run", "--on", "grid", "job.sh").check().stderr
    assert "`partition`" in grid.run("run", "--on", "grid", "-o", "queue=all.q", "--dry-run", "true").check().output

    sge.login.write("~/.sge_request", "-sync y -now y -V -S /bin/csh -e /nowhere/x -wd /tmp\n")
    grid.detach("--on", "grid", "--name", "r", *held())
    lab.open_gate()
    grid.run("wait", "r").check()
    wait_until(lambda: not sge.jobs(), sge.jobs)
    sge.stop_controller()
    grid.run("run", "--on", "grid", "true").refused(125, "did not confirm", "qmaster", "Try again")


def test_waits_are_explained_and_needs_and_silence_are_kept_to(lab, grid, sge):
    def launch(name, *options):
        return grid.detach("--on", "grid", "--name", name, *options)

    everything = ["--nodes", "2", "--gpus", "4"]
    launch("all", *everything, *bash("echo rank $OFFSITE_NODE_RANK $(hostname) $CUDA_VISIBLE_DEVICES", gate()))
    launch("next", "--gpus", "1", "true")
    launch("after", "--needs", "all", "true")
    for rank in (0, 1):
        grid.wait_for_log("all", f"rank {rank} ")
    wait_until(lambda: grid.show("next")["reason"] == "resources", lambda: grid.show("next"))
    assert "offers only hc:gpu=0" in grid.show("next")["message"]
    hosts = grid.show("all")["hosts"]
    assert f"rank 1 {hosts[1]} 0,1,2,3" in grid.run("logs", "all").stdout
    assert grid.run("exec", "all", "--worker", "1", "hostname").check().stdout == hosts[1] + "\n"
    (queue,) = grid.json("gpus", "--on", "grid")[0]["partitions"]
    assert [queue[key] for key in ("gpus_total", "gpus_free", "running", "pending")] == [8, 0, 1, 2]
    assert "8 in all.q" in grid.run("doctor", "--on", "grid").output
    sge.forget_calls()
    states = {run["name"]: run["state"] for run in grid.json("ps")}
    assert states == {"all": "running", "next": "queued", "after": "queued"}
    assert [call.split()[:2] for call in sge.calls()] == [["qstat", "-xml"], ["qstat", "-j"]]
    lab.open_gate()
    for name in states:
        grid.run("wait", name).check()

    launch("alone", *held("again"))
    grid.wait_for_log("alone", "ready")
    sge.stop_controller()
    assert [grid.show("alone")[key] for key in ("state", "reachable")] == ["running", False]
    lab.open_gate("again")
    grid.run("wait", "alone").check()


def test_a_job_in_the_error_state_fails_its_run_with_the_reason(grid, sge):
    result = grid.run("run", "--on", "grid", "--name", "r", "--attempts", "2", "-o", "root=/tmp/own", "true")

    result.refused(125, "cannot see or write /tmp/own", "state Eqw", "No such file or directory", "`root`")
    assert not sge.jobs()


def test_a_queues_own_limit_and_qdel_leave_time_to_save(grid, sge):
    save = "trap 'echo saved >outputs/$OFFSITE_ATTEMPT.pt; exit 0' TERM USR1"
    job = bash(save, "echo round $OFFSITE_ATTEMPT", gate())
    sge.set_queue(h_rt="0:0:10", notify="0:0:5")
    grid.detach("--on", "grid", "--name", "r", "--attempts", "3", "--checkpoint", "outputs/*.pt", *job)
    grid.wait_for_log("r", "round 1")
    sge.set_queue(h_rt="INFINITY")
    grid.wait_for_log("r", "round 2")
    job_id = grid.show("r")["job_id"]
    sge.sh(f"qmod -sj {job_id}").check()  # its warning must not make the job finish
    wait_until(lambda: is_paused(sge), "the pause")
    sge.sh(f"qmod -usj {job_id}").check()
    wait_until(lambda: not is_paused(sge), "the job to carry on")

    sge.sh(f"qdel {job_id}").check()

    run = grid.wait_for_state("r", "stopped")
    assert (run["reason"], run["attempt"]) == ("cancelled", 2)
    grid.run("pull", "r").check()
    assert grid.result("r", "outputs/1.pt") == grid.result("r", "outputs/2.pt") == "saved\n"
    wait_until(lambda: not sge.jobs(), sge.jobs)


def test_a_kill_without_warning_leaves_nothing_and_only_the_limit_is_followed_by_an_attempt(grid, sge):
    sge.set_queue(notify="0:0:0")
    job = bash("touch outputs/1.pt", "setsid -f sleep 700$OFFSITE_ATTEMPT", "echo round $OFFSITE_ATTEMPT", gate())
    grid.detach("--on", "grid", "--name", "r", "--time", "10s", "--attempts", "3", "--checkpoint", "outputs/*", *job)
    grid.wait_for_log("r", "round 1")
    sge.sh(f"qmod -sj {grid.show('r')['job_id']}").check()  # so that it cannot end by itself
    wait_until(lambda: grid.show("r")["reason"] == "suspended", "the suspension")
    grid.wait_for_log("r", "round 2")
    assert not running(sge, "sleep 7001")

    sge.sh(f"qdel {grid.show('r')['job_id']}").check()

    run = grid.wait_for_state("r", "stopped")
    assert (run["reason"], run["attempt"]) == ("cancelled", 2)
    wait_until(lambda: not running(sge, "sleep 7002") and not sge.jobs(), sge.jobs)


def test_the_next_attempt_follows_a_lost_node_and_a_deleted_waiting_job_is_a_stop(lab, grid, sge):
    grid.detach("--on", "grid", "--name", "w", "-o", "scheduler_args=-h", "true")
    assert grid.show("w")["reason"] == "held"
    sge.sh("qdel 1").check()
    assert grid.show("w")["reason"] == "settling"
    grid.detach("--on", "grid", "--name", "r", "--attempts", "2", *bash("echo round $OFFSITE_ATTEMPT", gate()))
    grid.wait_for_log("r", "round 1")

    lab.hosts[grid.show("r")["hosts"][0]].power_off()
    sge.admin("qmod -d all.q@" + grid.show("r")["hosts"][0] + "; qdel -f 2")
    lab.open_gate()

    grid.run("wait", "r").check()
    assert [each["reason"] for each in grid.show("r")["earlier_attempts"]] == ["node_lost"]
    assert grid.wait_for_state("w", "stopped")["reason"] == "cancelled"


def test_holds_and_shares_keep_to_the_cards_that_the_site_names(lab, grid, sge):
    for node in sge.nodes:  # Debian's Grid Engine cannot name cards, as Altair's does
        node.write("/etc/profile.d/cards.sh", "export SGE_HGR_gpu=gpu2\n")
    show = bash("echo $JOB_ID $CUDA_VISIBLE_DEVICES $OFFSITE_GPU_FRACTION")
    grid.run("run", "--on", "grid", "--name", "s", "--gpus", "0.5", "--grid", "n=1,2", *show).check()
    assert {grid.run("logs", f"s/0{n}").stdout for n in (0, 1)} == {"1 2 0.5\n"}

    grid.run("hold", "--on", "grid", "--name", "dev", "--gpus", "1", "--time", "10m", "-d").check()
    grid.detach("--on", "dev", "--name", "inside", "--gpus", "1", *held())
    grid.wait_for_log("inside", "ready")
    assert grid.show("inside")["gpu_ids"] == [2] and list(sge.jobs()) == ["2"]
    grid.detach("--on", "grid", "--name", "after", "--needs", "inside", "true")
    assert sge.jobs()["3"] == "hqw"
    lab.open_gate()
    grid.run("wait", "after").check()
    grid.run("stop", "dev").check()
    wait_until(lambda: not sge.jobs(), sge.jobs)


def test_captured_replies_are_read_and_a_cut_one_is_no_answer():
    listing = captured("gridengine/running.txt").read_text()
    jobs = replies.with_details(replies.parse_jobs(listing), captured("gridengine/error-state.txt").read_text())
    by_id = {job.id: job for job in jobs}
    assert [by_id[each].phase for each in ("3", "7.2", "7.3")] == ["running", "waiting", "waiting"]
    assert by_id["8"].error.startswith("can't open output file")
    for name, cause in (("deleted", "cancelled"), ("killed-by-limit", "time_limit"), ("failed", None)):
        assert [job.cause for job in replies.parse_accounting(captured(f"gridengine/{name}.txt").read_text())] == [
            cause
        ]
    with pytest.raises(UnreachableError):
        replies.parse_jobs(listing[: listing.rindex("</job_info>")])

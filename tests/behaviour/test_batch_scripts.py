"""A batch script that was written for one scheduler does the same work on any target."""

import pytest
from lab.sites import EXTRA_KINDS

PLACES = pytest.mark.parametrize("site", ["local", "ssh", "slurm", "pbs", *EXTRA_KINDS], indirect=True)


@PLACES
@pytest.mark.parametrize(
    ("directive", "folder", "cpus"),
    [
        ("#PBS -l nodes=1:ppn=2", "PBS_O_WORKDIR", "$(wc -l <$PBS_NODEFILE)"),
        ("#SBATCH -c 2", "SLURM_SUBMIT_DIR", "$SLURM_CPUS_PER_TASK"),
    ],
)
def test_it_finds_its_folder_and_its_counts(site, directive, folder, cpus):
    site.client.write("~/fit.sh", "echo stale")
    site.client.write("sub/fit.sh", 'echo "sent $1"')
    site.client.write("sub/job", f"#!/bin/bash\n{directive}\nset -u\ncd ${folder}\nbash fit.sh {cpus}\n")
    assert site.run("job", cwd="sub").check().stdout == "sent 2\n"


@PLACES
def test_an_array_is_a_sweep_with_the_scripts_own_indices(site):
    site.client.write("settings.txt", "".join(f"lr={n}\n" for n in range(1, 8)))
    script = """\
        #!/bin/bash
        #SBATCH --array=3-5:2,7%2
        #SBATCH --time=5
        srun bash -c 'echo $(sed -n ${SLURM_ARRAY_TASK_ID}p settings.txt) of $SLURM_ARRAY_TASK_COUNT'
    """
    site.client.write("many.sh", script)
    result = site.run("--name", "many", "many.sh").check()
    assert "runs as a sweep" in result.stderr and "Left out" not in result.stderr
    logs = [site.client.run("logs", f"many/0{n}").stdout for n in range(3)]
    assert logs == ["lr=3 of 3\n", "lr=5 of 3\n", "lr=7 of 3\n"]


def test_a_pbs_array_resumes_with_its_index_and_yields_to_the_users_own(client):
    client.write(
        "many.pbs", '#PBS -t 1-2\necho "$PBS_ARRAYID $PBS_ARRAY_INDEX"; [ $OFFSITE_ATTEMPT$PBS_ARRAYID != 12 ]'
    )
    client.run("run", "--name", "a", "many.pbs").check(1)
    client.run("resume", "a").check()
    assert client.run("logs", "a/01").stdout == "2 2\n"
    own = client.run("run", "--grid", "i=8,9", "--env", "PBS_ARRAYID={{i}}", "--dry-run", "--json", "many.pbs")
    assert own.json()["trials"] == [{"i": "8"}, {"i": "9"}] and "you set PBS_ARRAYID yourself" in own.stderr


@pytest.mark.parametrize("option", ["--array=1-2", "-a 1-2", "-a1,2", "--arr 1-2", "-J 1-2"])
def test_an_array_may_be_given_as_it_is_to_the_scheduler(client, option):
    client.write("job.sh", "#SBATCH -J 7-layers\necho $SLURM_ARRAY_TASK_ID")
    plan = client.run("run", "--dry-run", "--json", "-o", f"scheduler_args={option}", "job.sh").check()
    assert plan.json()["trials"] == [{"array_index": "1"}, {"array_index": "2"}] and "no effect" not in plan.stderr


def test_directives_after_the_first_command_are_named_as_such(client):
    client.write("job.sh", "#!/bin/bash\nset -e\n#SBATCH --array=1-2\ntrue", mode=0o755)
    assert "before its first command" in client.run("run", "--dry-run", "./job.sh").check().stderr


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("#SBATCH --array=1-", ["array", "cannot be read"]),
        ("#SBATCH -a 0-999999999", ["over the limit"]),
        ("#SBATCH --exclusive\n#SBATCH hetjob\n#SBATCH -N 1", ["hetjob", "Heterogeneous"]),
    ],
)
def test_directives_that_cannot_be_followed_are_refused(client, lines, words):
    client.write("job.sh", f"#!/bin/bash\n{lines}\ntrue\n")
    client.run("run", "job.sh").refused(2, *words)


def test_srun_without_slurm_starts_the_tasks_on_the_claimed_gpus(client, host):
    host.gpus.occupy(0, 1)
    script = """\
        #!/bin/bash
        #SBATCH --ntasks-per-node=2 --gpus-per-task=1
        srun -u --cpu-bind=none bash -c 'echo $SLURM_PROCID of $SLURM_NTASKS on $CUDA_VISIBLE_DEVICES' | sort
        srun -n 1 -w $(scontrol show hostnames $SLURM_JOB_NODELIST) --jobid $SLURM_JOB_ID --wait 60 -J first uname -n
        srun --ntasks=1 --gres gpu:a100:2 --gpu-bind=closest -m block --exclusive -p gpu -o step.log echo whole
        exec srun bash -c 'exit $((SLURM_PROCID * 7))'
    """
    client.write("job.sh", script)
    lines = client.run("run", "--on", "gpu-1", "job.sh").check(7).stdout.splitlines()
    assert lines[:3] == ["0 of 2 on 2", "1 of 2 on 3", "gpu-1"]
    assert "step.log is not written" in lines[3] and lines[4] == "whole"


def test_srun_without_slurm_ends_the_other_tasks_at_a_bad_exit_if_asked(client):
    task = "[ $SLURM_PROCID = 0 ] && exec sleep 1000; exit 3"
    client.write("job.sh", f"#SBATCH -n 2\nsrun -K true && srun --kill-on-bad-exit=1 bash -c '{task}'")
    client.run("run", "job.sh").check(3)


def test_an_array_is_told_at_launch_of_a_scratch_folder_that_it_will_lack(client):
    client.write("job.sh", "#SBATCH -a 1-2\ncd $SLURM_TMPDIR")
    assert "reads SLURM_TMPDIR" in client.run("run", "--dry-run", "job.sh").check().stderr
    assert "TMPDIR" not in client.run("run", "--dry-run", "--env", "SLURM_TMPDIR=/tmp", "job.sh").check().stderr


def test_a_step_that_needs_slurm_fails_the_run_though_the_script_would_carry_on(client):
    client.write("steps.sh", 'START="srun --multi-prog"\ntrain() { $START steps.conf | cat; }')
    client.write("job.sh", "#SBATCH -t 5\n. ./steps.sh; trap : TERM; train; echo done")
    result = client.run("run", "job.sh")
    assert result.status and "done" not in result.stdout and "srun's --multi-prog needs Slurm" in result.stderr


def test_a_script_that_needs_its_scheduler_for_other_nodes_is_refused_on_plain_hosts(client, pool):
    client.write("job.sh", "#!/bin/bash\n#SBATCH -N 2\nsrun hostname\n")
    client.run("run", "--on", "gpu-*", "job.sh").refused(2, "srun", "--nodes 1")


def test_the_other_directives_apply_or_are_named(client):
    client.write("exp/here.txt", "in exp")
    script = """\
        #!/bin/bash
        #SBATCH --export=ALL,LR=0.1,SIZES=1,2,TOKEN --chdir=exp
        #SBATCH --dependency=afterok:7 --constraint=fast
        echo $LR $SIZES $(cat here.txt) $(ls $SLURM_SUBMIT_DIR/job.sh | wc -l) $SLURM_TMPDIR
    """
    client.write("job.sh", script)
    result = client.run("run", "job.sh").check()
    assert result.stdout == "0.1 1,2 in exp 1\n"
    for notice in (
        "no effect on local: --dependency=afterok:7, --constraint=fast",
        "takes TOKEN",
        "reads SLURM_TMPDIR",
    ):
        assert notice in result.stderr


def test_a_script_behind_bash_stays_in_the_copy_and_its_directives_are_named(client):
    client.write("job.sh", "#SBATCH --array=1-2\ncd $SLURM_SUBMIT_DIR; ls job.sh\n")
    result = client.run("run", "bash", "job.sh").check()
    assert result.stdout == "job.sh\n" and "#SBATCH lines of job.sh are not read" in result.stderr


@pytest.mark.parametrize(
    ("directive", "folder", "index"),
    [("#$ -t 1-3", "SGE_O_WORKDIR", "SGE_TASK_ID"), ("#BSUB -J a[1-3]", "LS_SUBCWD", "LSB_JOBINDEX")],
)
def test_another_schedulers_array_script_stays_in_the_copy_and_is_told_of_its_index(client, directive, folder, index):
    client.write("job.sh", f"{directive}\ncd ${folder}; echo $(ls job.sh) ${index}\n")
    result = client.run("run", "bash", "job.sh").check()
    assert result.stdout == "job.sh\n" and f"--env '{index}={{{{i}}}}'" in result.stderr
    result = client.run("run", "--grid", "i=2", "--env", index + "={{i}}", "bash", "job.sh").check()
    assert result.stdout.startswith("job.sh 2\n") and "array's index" not in result.stderr


def test_resume_with_sync_reads_the_directives_again(client):
    client.write("job.sh", "#SBATCH -c 2\necho $SLURM_CPUS_PER_TASK; false")
    client.run("run", "--name", "r", "job.sh").check(1)
    client.write("job.sh", "#SBATCH -c 3\necho $SLURM_CPUS_PER_TASK; false")
    assert client.run("resume", "r").check(1).stdout == "2\n"
    assert client.run("resume", "r", "--sync").check(1).stdout == "3\n"

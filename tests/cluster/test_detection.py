"""Login nodes are recognised by their commands, and a site's settings are found in its profiles."""

import pytest

GRID_ENGINE_QSTAT = "echo SGE 8.1.9; echo 'usage: qstat [options]'; exit 1"
SIGNS = {
    "LSF": {"bsub": "exit 255"},
    "HTCondor": {"condor_submit": "exit 1", "condor_q": "echo 'Total for query: 0 jobs'"},
}
IN_A_JOB = {"LSF": "LSB_JOBID", "HTCondor": "_CONDOR_JOB_AD"}


def install_for_login_shells(host, commands):
    for name, script in commands.items():
        host.write(f"/etc/site/bin/{name}", f"#!/bin/sh\n{script}\n", mode=0o755)
    host.write("/etc/profile.d/site.sh", "PATH=/etc/site/bin:$PATH\n")


@pytest.mark.parametrize("scheduler", SIGNS)
def test_another_schedulers_login_node_is_trained_on_only_on_request(lab, client, host, scheduler):
    client.run("run", "--on", "gpu-1", "true").check()
    install_for_login_shells(host, SIGNS[scheduler])
    train = ["touch", "/tmp/trained"]

    client.run("run", "--on", "gpu-1", *train).refused(2, scheduler, "/etc/site/bin/", "-o kind=ssh")
    there = lab.client(machine=host)
    there.run("run", *train).refused(2, scheduler, "--on local")
    assert not host.path("/tmp/trained").exists()

    client.run("run", "--on", "gpu-1", "-o", "kind=ssh", "--name", "r", "true").check()
    client.run("resume", "r").check()
    assert "login node" in there.run("run", "--on", "local", "true").check().stderr
    assert "login node" not in there.run("run", "true", env={IN_A_JOB[scheduler]: "7"}).check().stderr


def test_grid_engine_is_not_taken_for_pbs(client, host):
    install_for_login_shells(host, {"qsub": "exit 1", "qstat": GRID_ENGINE_QSTAT})
    client.run("run", "--on", "gpu-1", "-o", "kind=pbs", "true").refused(2, "Grid Engine", "SGE 8.1.9", '"sge"')


def test_a_desktop_that_only_serves_a_pool_is_no_login_node(client, host):
    host.install("condor_submit", "exit 1")
    host.install("condor_q", 'echo "Error: Can\'t find address of local schedd" >&2; exit 1')
    client.run("run", "--on", "gpu-1", "true").check()


def test_the_defaults_and_the_sbatch_of_a_login_shell_are_used(hpc, slurm):
    slurm.is_changed = True
    wrapper = 'exec /usr/local/bin/sbatch --account=from-wrapper "$@"'
    slurm.login.write("/etc/site/bin/sbatch", f"#!/bin/sh\n{wrapper}\n", mode=0o755)
    defaults = "export SBATCH_PARTITION=debug SBATCH_TIMELIMIT=15 PATH=/etc/site/bin:$PATH\n"
    slurm.login.write("/etc/profile.d/defaults.sh", defaults)
    show = ["bash", "-c", "squeue -h -j $SLURM_JOB_ID -o '%P %l %a'"]
    assert hpc.run("run", "--on", "hpc", *show).check().stdout == "debug 15:00 from-wrapper\n"
    chosen = hpc.run("run", "--on", "hpc", "--partition", "gpu", "--time", "1h", *show).check()
    assert chosen.stdout == "gpu 1:00:00 from-wrapper\n"

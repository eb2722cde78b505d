"""What is asked of each scheduler."""

import msgspec
import pytest

from offsite.backends.pbs.agent.request import pbs_request
from offsite.backends.slurm.agent.request import slurm_request
from offsite.config.keys import Job
from offsite.shared.errors import UsageError

SIZES = {"gpus": {"count": 2, "type": None}, "nodes": 2, "cpus": 8, "memory": 2**34, "time": 29.2}
KEYS = ("gpus", "nodes", "cpus", "memory", "time", "partition", "account", "qos")


def asked(form, script="", gpu_flag=None, flags=None, **job):
    """`job` is what the script's directives came to, and `flags` override it."""
    job = msgspec.structs.asdict(Job()) | job | (flags or {})
    spec = {"name": "7 c(4,2*7)/00", "job": job, "gpus": job["gpus"], "script_text": script}
    spec["from_script"] = set(KEYS) - set(flags or ())
    target = {"gpu_flag": gpu_flag, "cluster_command": None}
    request = slurm_request(spec, target) if form == "sbatch" else pbs_request(spec, form, gpu_flag)
    return request._replace(options=" ".join(option.text for option in request.options))


@pytest.mark.parametrize(
    ("form", "gpu_flag", "expected"),
    [
        ("sbatch", None, "--nodes=2 --ntasks-per-node=1 --cpus-per-task=8 --mem=16G --time=00:00:30 --gres=gpu:2"),
        ("sbatch", "gpus", "--nodes=2 --ntasks-per-node=1 --gpus=4 --cpus-per-task=8 --mem=16G --time=00:00:30"),
        ("pro", None, "-l select=2:ncpus=8:ngpus=2:mem=16gb,place=scatter,walltime=00:00:30"),
        ("torque", None, "-l mem=32gb,nodes=2:ppn=8:gpus=2,walltime=00:00:30"),
        ("slurm", None, "-l mem=16gb,nodes=2:ppn=8:gpus=2,walltime=00:00:30"),
    ],
)
def test_only_what_was_asked_for(form, gpu_flag, expected):
    assert asked(form, gpu_flag=gpu_flag, **SIZES).options == expected
    assert asked(form, gpu_flag=gpu_flag).options == ""
    assert asked(form, gpu_flag=gpu_flag, gpus={"count": 0, "type": None}).options == ""


def test_typed_gpus_and_raw_options():
    a100 = {"count": 1, "type": "a100"}
    assert asked("pro", gpu_flag="ngpus={count}:model={type}", gpus=a100).options == "-l select=1:ngpus=1:model=a100"
    assert "GPU's type" in asked("torque", gpus=a100).notices[0]
    raw = ["--mem-per-gpu", "9G", "--exclusive", "-o", "x"]
    request = asked("sbatch", gpus=a100, memory=2**30, scheduler_args=raw)
    assert request.options == "--mem-per-gpu=9G --exclusive --gres=gpu:a100:1"
    assert request.notices[0].endswith("--output=x")


def test_flags_override_an_sbatch_script():
    script = "#!/bin/sh\n#SBATCH -J mine -N2 -n 8 -c2 # four a node\n#SBATCH --gres=gpu:4,nvme:1 --mem-per-cpu 1G\n"
    script += "#SBATCH -C 'a|b' -a 0-9 -d afterok:3 --requeue\nsrun x\n#SBATCH --late\n"
    job = SIZES | {"time": None}
    kept = asked("sbatch", script, **job)
    assert kept.options == "--nodes=2 --ntasks=8 --cpus-per-task=2 --mem-per-cpu=1G -C 'a|b' --gres=gpu:4,nvme:1"
    assert kept.name == "mine"
    assert kept.notices[0].endswith(": --dependency=afterok:3, --requeue")
    changed = asked("sbatch", script, flags={"nodes": 1, "cpus": 16, "memory": 2**30, "gpus": SIZES["gpus"]}, **job)
    assert changed.options == "-C 'a|b' --nodes=1 --ntasks=4 --cpus-per-task=4 --mem=1G --gres=nvme:1,gpu:2"


def test_flags_override_a_pbs_script():
    script = "#PBS -l select=2:ncpus=8:mpiprocs=4:ngpus=4\n#PBS -l walltime=1:00:00,place=excl -m ae -o x\n"
    flags = {"gpus": {"count": 1, "type": None}, "time": 60}
    expected = "-m ae -l place=excl,select=2:ncpus=8:mpiprocs=4:ngpus=1,walltime=00:01:00"
    assert asked("pro", script, flags=flags, **SIZES).options == expected
    assert asked("torque", script, **SIZES).options == "-m ae -l walltime=1:00:00,mem=32gb,nodes=2:ppn=8:gpus=2"


def test_what_pbs_pro_refuses_beside_select_goes_into_it():
    options = asked("pro", "#PBS -l ncpus=4,vmem=2gb,ompthreads=2\n", flags={"gpus": SIZES["gpus"]}).options
    assert options == "-l select=1:ncpus=4:vmem=2gb:ompthreads=2:ngpus=2"


def test_text_stays_text():
    assert asked("pro").name == "run7_c_4_2_7_"
    assert asked("sbatch", account="a b; c").options == "--account='a b; c'"
    for form, account in (("slurm", "a b; c"), ("sbatch", "a\necho b")):
        with pytest.raises(UsageError, match="value"):
            asked(form, account=account)

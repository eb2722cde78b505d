import os

from slurmpilot import JobCreationInfo, SlurmPilot

job = JobCreationInfo(
    f"train-{os.urandom(4).hex()}", "train.sh", "hpc", src_dir=os.getcwd(), n_gpus=1, max_runtime_minutes=5
)
SlurmPilot(clusters=["hpc"]).schedule_job(job)

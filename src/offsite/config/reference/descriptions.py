"""What each key means, for editors and for the manual. A last sentence "Default: ..." goes in the manual's column."""

SECTION_DESCRIPTIONS = {
    "project": "The project's name. Default: the name of its git remote, or else of its folder.",
    "jobs": "What to run, by name.",
    "targets": "Where to run, by name. A job's key here is a default for every job on the target.",
    "environments": "Environments that a job can try in order, by name.",
    "pipelines": "Lists of steps that `offsite pipeline NAME` runs in order.",
    "budget": "Limits on what the project may spend.",
}

BUDGET_DESCRIPTIONS = {
    "gpu_hours": "The most GPU-hours that the project may use in a period.",
    "cost": "The most US dollars that its cloud machines may cost in a period.",
    "live_runs": "The most runs that may be queued or running at once. Each trial is a run.",
    "per": "The length of the period, which always ends now. Default: `7d`.",
}

GROUPS: dict[str, dict[str, str]] = {
    "What runs": {
        "command": "The command. A string is run by bash, and a list is used as the exact words.",
        "extends": "The name of another job. This job starts with all of that job's keys.",
        "per_target": "Tables of keys that apply only on one target or host, each under its name.",
        "on": "Where the job runs: a target, an SSH host, the unique ending of a host's name, or a pattern of hosts. "
        "Of several, with commas between them, the first that can start the job is used. Default: `local`.",
        "name": "The run's name. If a run of that name has ended, the job continues in its folder. Default: generated.",
        "cwd": "The folder in which the command starts, relative to the project's root. Default: the one you are in.",
        "vars": "Values for the placeholders in the job, such as `{{lr}}`. They keep their spelling.",
        "env": "Environment variables for the command. `$NAME` and `~` are not expanded in them.",
        "secrets": "Names of variables that are read from your shell and never recorded. Also spelled `secret`.",
        "env_file": "Files of `NAME=VALUE` lines. Each line sets a variable, which is treated as a secret.",
        "config": "A file that is sent with the code. Its path fills the placeholder `{{config}}`.",
        "tmux": "Run the command in a tmux session, which `offsite attach` opens.",
    },
    "Code and data": {
        "ref": "A git branch, tag or commit to send instead of the working tree.",
        "in_place": "An existing folder on the target to run in. No code is sent, and nothing there is deleted.",
        "snapshot_limit": "A launch is refused if its code is larger than this. Default: `500MB`.",
        "data": "Files and folders of the project that are sent once and shared by its runs. "
        "The job finds them at the same paths, and cannot change them.",
        "needs": "Runs or sweeps that must succeed first. The job waits for them, and holds no GPU meanwhile.",
        "inputs": "Results of other runs. Each key is a path in the work folder, and its value is `RUN:GLOB`. "
        "The newest match among that run's results appears at the path. The job waits for a run that is live.",
        "bwlimit": "The most that a transfer sends in a second. Default: no limit.",
    },
    "Resources": {
        "gpus": "The GPUs for each node. `0` hides all GPUs from the job, and `0.25` is a share of one. "
        "Default: as the command says, or else one on an SSH host with GPUs.",
        "gpu_memory": "Use only GPUs that have at least this much memory.",
        "gpu_ids": "The indexes of the GPUs that you prefer.",
        "force": "Take GPUs even when they are busy, or claimed by another run.",
        "nodes": "The number of nodes. Default: `1`.",
        "cpus": "The CPU cores to ask a cluster for, on each node. Default: the site's.",
        "memory": "The memory to ask a cluster for, on each node. Default: the site's.",
        "launcher": "Start the script through torchrun whenever the run has several GPUs or nodes.",
        "scale_with_gpus": "Names of entries in `env` or `vars`. "
        "If the run resumes with four times as many GPUs, for example, their values are multiplied by four.",
    },
    "Time and attempts": {
        "time": "The time limit for each attempt. Default: none, or the site's.",
        "grace": "The time between the signal that asks the command to stop and the one that kills it. "
        "The first comes this long before the time limit. Default: `30s`, or a fifth of a shorter limit.",
        "warn_signal": "A signal, such as `USR1`, that warns the job of its time limit before SIGTERM does.",
        "attempts": "The most attempts that one launch may use. "
        "Another follows a time limit or a preemption. Default: `1`.",
        "stall": "End an attempt that has printed nothing and changed no result for this long. "
        "The Python stacks of its processes go to the log.",
        "retry_on": "Exit statuses, or causes as `offsite show` names them, after which a further attempt follows.",
        "checkpoint": "A glob that matches the job's checkpoints. The newest complete one fills `{{checkpoint}}`.",
        "resume_args": "Arguments that are added to the command once a checkpoint exists. "
        "Without `checkpoint`, they are added from the second attempt on.",
    },
    "Results": {
        "output": "The output folder on the target. One outside the work folder can be used by one run at a time. "
        "Default: `outputs` in the work folder.",
        "results": "Globs for the files that count as results. "
        "Default: all that the run writes, except caches, environments and build folders.",
        "pull": "Copy the results to your machine when a run that you are following ends. Default: `true`.",
        "metric": "The name of a number that the command prints. Trials are ranked by it, lowest first. "
        "For highest first, write `max:accuracy`.",
        "metrics_file": "A glob for the CSV or JSON-lines files that hold the job's metrics. "
        "Default: they are read from the log.",
        "tags": "Words by which `offsite ps --tag` finds the run.",
        "note": "A remark that is kept with the run.",
        "hints": "Your own cures for known failures. Each is shown if its key, a regular expression, matches the log.",
        "notify": "A webhook that the target calls when the run ends. `$NAME` takes the address from a secret.",
    },
    "Sweeps": {
        "sweep": "A JSON, YAML, TOML or CSV file that lists the trials of a sweep, or a W&B sweep file.",
        "grid": "A list of values for each setting. Every combination of them is a trial.",
        "search": "A distribution for each setting that is sampled: "
        "`loguniform:LOW,HIGH`, `uniform:LOW,HIGH`, `int:LOW,HIGH` or `choice:A,B`.",
        "trials": "How many samples a search draws. Each is crossed with the grid. "
        "Default: the `run_cap` of a W&B sweep file.",
        "seed": "The seed of a search. The same seed gives the same trials. Default: `0`.",
        "parallel": "The most trials that run at once. Default: as many as fit.",
        "mean_over": "Settings such as the seed. Trials that differ only in them are ranked and stopped as one.",
        "early_stop": "Stop the trials whose `metric` falls behind the others'.",
        "early_stop_after": "How many readings of the metric a trial reports before it is first judged. Default: `3`.",
        "early_stop_factor": "One trial in this many goes on each time, and runs this many times as long before it "
        "is judged again. Default: `3`.",
    },
    "Environment": {
        "python": "A Python interpreter that is already on the target, by name or path.",
        "venv": "The path of a virtual environment that is already on the target.",
        "conda": "A conda environment that is already on the target, by name or path.",
        "modules": "Environment modules to load, such as `CUDA/12.4`.",
        "modules_file": "A file that lists modules to load, one on each line.",
        "activate": "Lines that bash runs on the host before the command, without `set -eu`. "
        "The variables that they export reach the job.",
        "requirements": "The dependency file to build the environment from, such as `requirements.txt` or `uv.lock`. "
        "With `false`, nothing is built. Default: the project's, on a remote target.",
        "extras": "Optional dependencies of the project that are installed too.",
        "pip_args": "More arguments for pip or uv.",
        "setup": "Shell lines that run once for each environment, after its packages are installed.",
        "prepare": "Shell lines that run once for each version of the code, for example to compile it.",
        "image": "A container image to run the command in.",
        "dockerfile": "A Dockerfile from which each host builds the image.",
        "build_args": "Build arguments for the Dockerfile.",
        "mounts": "More folders to mount in the container, each as `SOURCE[:DESTINATION][:ro]`.",
        "container_args": "More arguments for the container tool.",
        "container_tool": "The container tool, such as `podman` or `sudo docker`. Default: the first that works.",
        "numa_node": "Keep the job on the CPUs of the NUMA node with this number.",
        "environments": "Names of `[environments.NAME]` tables. Each host uses the first that it can provide.",
    },
    "Clusters": {
        "partition": "The Slurm partition or the queue of PBS or Grid Engine. Default: the site's.",
        "account": "The account that is charged for the job. Default: the site's.",
        "qos": "The job's quality of service (QOS). Default: the site's.",
        "cluster": "The cluster to use, if the login node serves several.",
        "idle": "How long a hold keeps its allocation with no live run in it. Default: `30m`.",
        "scheduler_args": "More arguments for `sbatch` or `qsub`.",
    },
    "Cloud machines": {
        "tpu": "The type of TPU to run on, such as `v4-32`.",
        "spot": "Use a cheaper machine, which the cloud may take away at any time.",
        "keep": "Keep the machine after the run, so that you can use it again.",
        "vm": "The name of a kept machine to run on. With `keep`, the name for the new one.",
    },
    "Targets": {
        "kind": "`local`, `ssh`, `slurm`, `pbs`, `sge`, `kubernetes`, `gce`, `tpu`, or a kind that another package "
        "adds. Default: the target's name if that is a built-in kind, or else detected.",
        "hosts": "SSH hosts in order of preference, or patterns for those in `~/.ssh/config`. For a cluster, give its "
        "login node. Also spelled `host`. Default: the target's name for kind `ssh`, or else this machine.",
        "root": "The folder on the target for records, logs and code. Default: `~/.offsite`.",
        "scratch": "The folder on the target for work folders, environments and caches. Default: the root.",
        "archive": "A folder on the target to which results are copied whenever an attempt ends. "
        "On any target it can be `s3://BUCKET/FOLDER`, and on Google Cloud `gs://BUCKET/FOLDER`.",
        "s3_endpoint": "The server of an `s3://` archive, such as `https://minio.example.org`. Default: AWS's setting.",
        "timeout": "How long a host, a scheduler or `nvidia-smi` may take to answer. Default: `10s`.",
        "gpu_busy_percent": "A GPU counts as busy if this share of its memory is in use. Default: `10`.",
    },
}

DESCRIPTIONS = {key: text for group in GROUPS.values() for key, text in group.items()}

PIPELINE_DESCRIPTIONS = {
    "steps": "The steps, in order. Each is a table.",
    "vars": "Values for the placeholders in every step. `--set` changes them.",
    "lists": "Named lists of values or tables, for steps to repeat over.",
    "name": "The step's name. Default: its job's name, or else `push`, `pull` or `local`.",
    "each": "Repeat the step for each item of a list. Give the name of one of `lists`, or write the list here.",
    "job": "The name of a job to run and wait for.",
    "options": "Keys that change the job for this step.",
    "args": "More arguments for the job's command.",
    "local": "A command to run on your machine. A string is run by bash, and a list is used as the exact words.",
    "push": "A file or folder to send to a target.",
    "pull": "What to fetch: a run's results, by its name or its W&B name, or any `HOST:PATH`.",
    "on": "The target of a job, a push or a pull.",
    "to": "Where a push or a pull puts its files.",
    "latest": "Pull only the newest file or folder that matches this glob.",
}

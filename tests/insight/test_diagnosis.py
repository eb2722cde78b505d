"""Causes read from logs. Failures that need a GPU are given as the text that the frameworks print."""

import hashlib
import shlex

import pytest

from offsite.operations.reports.diagnosis import Details, diagnose
from offsite.shared.logs.lines import log_lines

SPEC = {"name": "x", "work": "/w", "cwd": "/w/src", "skipped": [".env", "data/", "src/my set.bin", "src/secret.py"]}
SPEC |= {"output": "/w/outputs", "dependency_files": {}, "job": {"checkpoint": None, "data": [], "requirements": None}}
SPEC |= {"command": "python train.py"}
LAUNCHER = """Traceback (most recent call last):
  File "/v/bin/torchrun", line 8, in <module>
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
Root Cause (first observed failure):
  exitcode  : {} (pid: 7)
"""
NCCL = "torch.distributed.DistBackendError: NCCL error in: ProcessGroupNCCL.cpp:1970, remote process exited"
CUDA_OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."


def raised(error, prefix=""):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 3, in <module>', "    step()", error]
    return "".join(f"{prefix}{line}\n" for line in lines)


def cause_of(log, status=1, reason="exited", free=2**30, spec=SPEC, files=None):
    view = {"name": "x", "state": "failed", "reason": reason, "exit_code": status, "message": "It ended."}
    facts = {"spec": spec, "end": None, "python3": None, "environment": None, "free_bytes": free}
    return diagnose(view, Details(facts, log_lines(log.encode()), files or {}))


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("gpu_out_of_memory", CUDA_OOM),
        ("gpu_out_of_memory", "jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying"),
        ("host_out_of_memory", "RuntimeError: [enforce fail] DefaultCPUAllocator: can't allocate memory: you tried"),
        ("killed", "RuntimeError: DataLoader worker (pid 9) is killed by signal: Killed."),
        ("shared_memory_full", "RuntimeError: unable to write to file </torch_1_2>: No space left on device (28)"),
        ("disk_full", "OSError: [Errno 122] Disk quota exceeded: 'last.pt'"),
        ("damaged_bytecode", "EOFError: marshal data too short"),
        ("nccl", NCCL),
        ("tpu_memory_lock", "RuntimeError: TPU initialization failed: Couldn't mmap: Resource temporarily unavailable"),
        ("rendezvous", "torch.distributed.DistStoreError: Timed out after 901 seconds waiting for clients."),
        ("port_in_use", "torch.distributed.DistNetworkError: port: 29500, name: EADDRINUSE, address already in use"),
        ("driver_mismatch", "RuntimeError: The NVIDIA driver on your system is too old (found version 11040)."),
        ("gpu_unsupported", "RuntimeError: CUDA error: no kernel image is available for execution on the device"),
        ("no_gpu", "RuntimeError: CUDA error: invalid device ordinal"),
        ("missing_library", "ImportError: libcudnn.so.9: cannot open shared object file: No such file or directory"),
        ("missing_file", "FileNotFoundError: [Errno 2] No such file or directory: '/mnt/data/a.bin'"),
        ("missing_file", "FileNotFoundError: [Errno 2] No such file or directory: 'data/a.bin'"),
        ("skipped_file", "FileNotFoundError: [Errno 2] No such file or directory: '../data/a.bin'"),
        ("skipped_file", "FileNotFoundError: [Errno 2] No such file or directory: '/w/src/my set.bin'"),
        ("skipped_file", "OSError: ../data/a.txt not found."),
        ("skipped_file", "ModuleNotFoundError: No module named 'secret'"),
        ("exception", "ValueError: ../data/a.bin has 3 columns"),
    ],
)
def test_an_error_is_found_behind_the_launchers_report(code, error):
    cause = cause_of("step 1\n" + raised(error, "[rank1]: ") + LAUNCHER.format(1))
    assert (cause.code, cause.evidence[-1]) == (code, error)
    assert cause.cure and "{" not in cause.summary + cause.cure


@pytest.mark.parametrize(("status", "code"), [(-11, "segfault"), (-4, "illegal_instruction"), (-9, "killed")])
def test_a_workers_signal_outranks_its_echo_in_other_ranks(status, code):
    assert cause_of(raised(NCCL) + LAUNCHER.format(status)).code == code


def test_what_the_job_survived_is_not_blamed():
    survived = "UserWarning: No module named 'apex'\n" + raised(CUDA_OOM) + "trying a smaller batch\n"
    cause = cause_of(survived + raised("KeyError: 'label'") + raised(NCCL))
    assert (cause.summary, cause.evidence[0]) == (
        "The program raised KeyError.",
        'File "train.py", line 3, in <module>',
    )
    assert cause_of(survived + "step\n" * 500 + "giving up\n").code == "exited"
    assert cause_of(survived, status=139).code == "segfault"


@pytest.mark.parametrize("count", [200, 5000])
@pytest.mark.parametrize("noise", ["closing worker 3", "ERROR: worker 3 is shutting down", "rank 1: step 7 loss 0.5"])
@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("gpu_out_of_memory", CUDA_OOM + "\n"),
        ("gpu_out_of_memory", raised(CUDA_OOM)),
        ("exception", raised("KeyError")),
    ],
)
def test_a_cause_is_found_behind_any_output(code, error, noise, count):
    ignored = "Exception ignored in: <function _close>\n" + raised("AttributeError: x")
    cause = cause_of("step\n" + error + f"{noise}\n" * count + ignored + LAUNCHER.format(1))
    assert (cause.code, cause.evidence[-1]) == (code, error.splitlines()[-1])


def test_an_early_error_counts_only_if_nothing_speaks_against_it():
    missing, noise = "run.sh: line 2: nvcc: command not found\n", "closing\n" * 200
    assert cause_of(missing + noise).code == "missing_command"
    assert cause_of(missing + "epoch 1 loss 2\n" + noise).code == "exited"
    assert cause_of(CUDA_OOM + "\n" + noise + "train.py: error: bad config\n").code == "exited"
    assert cause_of("FATAL: the labels are corrupt\n" + noise).evidence[0] == "FATAL: the labels are corrupt"
    assert cause_of(raised("KeyError") + noise + "cp: last.pt: No such file or directory\n").code == "exception"


@pytest.mark.parametrize(
    ("end", "reason", "cure"),
    [
        ({}, "job_failed", "Check your login files"),
        ({"hint": ""}, "job_failed", "Check your login files"),
        ({"hint": "Ask the site."}, "job_failed", "Ask the site."),
        ({"hint": ""}, "os_error", ""),
    ],
)
def test_a_line_of_output_is_never_the_cure(end, reason, cure):
    message = "\n".join(["It ended early.", "lmod: cannot load StdEnv", *filter(None, end.values())])
    view = {"name": "x", "state": "failed", "reason": reason, "message": message}
    cause = diagnose(view, Details({"end": end}, []))
    assert cause.evidence == ["lmod: cannot load StdEnv"] and cause.cure.startswith(cure) and "lmod" not in cause.cure


@pytest.mark.parametrize(
    ("file", "text", "built_from", "sent", "cure"),
    [
        ("requirements.txt", b"numpy  # not pyyaml\npyyaml-include", None, None, "list it in requirements.txt"),
        ("requirements.txt", b"PyYAML>=6", "requirements.txt", b"", "has changed since the launch"),
        ("pyproject.toml", b'dev = ["pyyaml"]', "pyproject.toml", b'dev = ["pyyaml"]', "name that with `extras`"),
        ("exp/pixi.toml", b'pyyaml = "*"', None, None, "was not built from that file"),
    ],
)
def test_a_package_that_is_listed_need_not_be_listed(file, text, built_from, sent, cure):
    hashes = {} if sent is None else {file: hashlib.sha256(sent).hexdigest()}
    spec = SPEC | {"dependency_files": hashes, "job": SPEC["job"] | {"requirements": built_from}}
    said = cause_of(raised("ModuleNotFoundError: No module named 'yaml'"), spec=spec, files={file: text}).cure
    assert cure in said and "--sync" in said and ("list it in" in said) == ("list it in" in cure)


@pytest.mark.parametrize("said", ["sh: 1:", "/w/.batch/srun: 43: exec:", "job.sh: line 4: exec:"])
def test_a_shell_names_the_command_that_it_lacks(said):
    assert cause_of(f"{said} nvcc: not found", status=127).summary == "There is no command nvcc on the host."


def test_a_schedulers_command_or_a_script_is_not_a_package():
    assert "`python fit.py`" in cause_of("job.sh: line 4: fit.py: command not found", status=127).cure
    cure = cause_of("job.sh: line 4: srun: command not found", status=127).cure
    assert "cluster" in cure and "requirements" not in cure


@pytest.mark.parametrize(
    ("missing", "option"),
    [
        ("offsite-results/pre/outputs/last.pt", 'data=["own", "offsite-results/pre/outputs/last.pt"]'),
        ("outputs/old.pt", 'data=["own", "outputs/old.pt"]'),
        ("my set; $(x)/a.bin", 'data=["own", "my set; $(x)"]'),
    ],
)
def test_the_cure_for_an_unsent_file_sends_no_results_and_keeps_the_jobs_data(missing, option):
    spec = SPEC | {"cwd": "/w", "skipped": ["outputs/", "my set; $(x)/"], "job": SPEC["job"] | {"data": ["own"]}}
    cure = cause_of(raised(f"FileNotFoundError: No such file or directory: '{missing}'"), spec=spec).cure
    assert shlex.split(cure.split("`")[1]) == ["offsite", "resume", "x", "--sync", "-o", option]


def test_the_cure_for_an_unsent_file_sends_the_rest_of_its_data_set():
    skipped = [f"data/text/{name}" for name in ("meta.pkl", "train.bin", ".DS_Store", "secret.json", "cache/")]
    log = raised("FileNotFoundError: No such file or directory: 'data/text/train.bin'")
    cure = cause_of(log, spec=SPEC | {"cwd": "/w", "skipped": skipped}).cure
    assert 'Set data = ["data/text/train.bin", "data/text/meta.pkl"]' in cure


def test_a_run_that_has_checkpoints_is_not_told_to_use_them():
    cure = cause_of("", reason="time_limit", spec=SPEC | {"job": SPEC["job"] | {"checkpoint": "*.pt"}}).cure
    assert "offsite resume x" in cure and "--checkpoint" not in cure


def test_a_chained_error_is_followed_to_its_root():
    chain = "\nThe above exception was the direct cause of the following exception:\n\n"
    assert cause_of(raised(CUDA_OOM) + chain + raised("RuntimeError: trial failed")).code == "gpu_out_of_memory"


def test_a_full_disk_is_blamed_when_the_log_could_not_say_so():
    assert cause_of("step 1\nste", free=0).code == "disk_full"


def test_an_env_file_is_not_sent_as_data():
    assert "--env-file .env" in cause_of(raised("FileNotFoundError: No such file or directory: '../.env'")).cure


@pytest.mark.parametrize("reason", ["preempted", "node_lost", "lifetime"])
def test_an_interruption_is_cured_by_resuming(reason):
    cause = cause_of(raised(CUDA_OOM), reason=reason)
    assert cause.code == reason and "offsite resume x" in cause.cure


def test_a_log_reads_as_a_terminal_left_it():
    assert log_lines(b"10%\r50%\r\x1b[32m100%\x1b[0m\r\n\0\0caf\xe9\x1b]0;title\x07\n") == ["100%", "caf\ufffd"]

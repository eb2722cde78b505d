"""What known failures look like, and what cures them. {name} is the run; other fields are the pattern's groups."""

from typing import NamedTuple, Optional

from offsite.shared.records.endings import MORE_MEMORY


class KnownFailure(NamedTuple):
    code: str
    regex: str
    summary: str
    cure: str
    signal: Optional[int] = None  # the exit status proves it even if the log is silent


def _died_of(number: int, name: str) -> str:
    """How torchrun, torch.multiprocessing and data loaders report a worker's death."""
    return rf"exitcode\s*: -{number}\b|Signal {number} \({name}\)|with signal {name}|died with <Signals\.{name}"


NAME_THE_ENVIRONMENT = (
    "list it in requirements.txt or pyproject.toml, or name an environment that has it: "
    "`venv`, `conda`, `modules` or `image` (for one run: -o venv=PATH)."
)
MORE_DISK = (
    "Free some space with `offsite clean`, or with `offsite rm RUN` for runs that you have pulled. Or keep fewer "
    "checkpoints, or set the target's `scratch` to a larger disk. `offsite doctor` shows what is left."
)

# The first that matches is the cause.
KNOWN_FAILURES = (
    KnownFailure(
        "needs_slurm",
        r"no Slurm here, so srun cannot do (?P<option>-\S+)\. ",
        "srun's {option} needs Slurm, so offsite ended the script there.",
        "Take that option out of the line, or choose a Slurm cluster with --on.",
    ),
    KnownFailure(
        "crlf_script",
        r"\\r['\"\u2019]?: |\^M: bad interpreter|unexpected token .*\\r|first line is .*\\r\\n",
        "A script has Windows line ends (CRLF).",
        "Save it with LF line ends, or run `dos2unix FILE`. `* text=auto eol=lf` in .gitattributes keeps them so.",
    ),
    KnownFailure(
        "debugger",
        r"\bBdbQuit\b|^(\(Pdb\+*\)|ipdb>)$|Quitting pdb|EOFError: EOF when reading a line",
        "The program stopped at a breakpoint or asked for input, and had no terminal.",
        "On a plain host, `offsite resume {name} --tmux -d` gives it one, which `offsite attach {name}` opens. On a "
        "cluster, start it inside `offsite shell --on TARGET`. --env PYTHONBREAKPOINT=0 passes over breakpoints.",
    ),
    KnownFailure(
        "tpu_memory_lock",
        r"(TPU initialization failed|backend 'tpu').*Couldn't mmap",
        "The TPU's driver may not lock enough memory.",
        "In a container, add --ulimit=memlock=-1:-1 to `container_args`. Otherwise `ulimit -l` must be unlimited.",
    ),
    KnownFailure(
        "gpu_out_of_memory",
        r"(CUDA|HIP|CUDA error:|CUDA failure \d*) '?out of memory|CUDA_ERROR_OUT_OF_MEMORY|CU\w+_STATUS_ALLOC_FAILED"
        r"|RESOURCE_EXHAUSTED: .*(memory|allocat)|OOM when allocating tensor|cudaErrorMemoryAllocation",
        "The GPU ran out of memory.",
        "Lower the batch size (accumulate gradients to make up for it), use mixed precision, "
        "or ask for a larger card with --gpu-memory.",
    ),
    KnownFailure(
        "shared_memory_full",
        r"insufficient shared memory|out of shared memory|unable to (write to|allocate shared memory).*torch_"
        r"|creating shared memory segment",
        "Shared memory (/dev/shm) is full.",
        "Use fewer data loader workers or smaller batches. In a container, raise --shm-size in `container_args`.",
    ),
    KnownFailure(
        "disk_full",
        r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing",
        "A disk or a quota is full.",
        MORE_DISK,
    ),
    KnownFailure(
        "damaged_bytecode",
        r"EOFError: marshal data too short|ValueError: bad marshal data",
        "One of Python's cached .pyc files is damaged, as a full disk can leave it.",
        "Delete the __pycache__ folders of the code and the environment on the host, or have Python pass them over: "
        "`offsite resume {name} --env PYTHONPYCACHEPREFIX=__pycache__`.",
    ),
    KnownFailure(
        "host_out_of_memory",
        r"\bMemoryError\b|ArrayMemoryError|DefaultCPUAllocator: (can't allocate|not enough)|std::bad_alloc"
        r"|Cannot allocate memory|oom[-_]kill|memory allocation of \d+ bytes failed|job killed: v?mem",
        "The host ran out of memory (RAM, not the GPU's).",
        MORE_MEMORY,
    ),
    KnownFailure(
        "driver_mismatch",
        r"CUDA driver version is insufficient|NVIDIA driver on your system is too old|Driver/library version mismatch"
        r"|unsupported display driver / cuda driver|forward compatibility was attempted|unsupported toolchain",
        "The host's NVIDIA driver does not fit the job's CUDA version.",
        "Install a build of the framework for a CUDA version no newer than the one that nvidia-smi shows there. "
        "If the driver has just been updated, the host needs a reboot.",
    ),
    KnownFailure(
        "gpu_unsupported",
        r"no kernel image is available|is not compatible with the current PyTorch",
        "The framework was not built for this model of GPU.",
        "Install a build that supports the card, or choose another with --gpus TYPE.",
    ),
    KnownFailure(
        "no_gpu",
        r"No CUDA GPUs are available|Found no NVIDIA driver|invalid device ordinal|no CUDA-capable device"
        r"|not compiled with CUDA enabled",
        "The job asked for a GPU that it cannot see.",
        "Ask for enough with --gpus, number them from 0 whichever were given, and use a CUDA build of the framework.",
    ),
    KnownFailure(
        "missing_library",
        r"(?<![\w.+-])(?P<library>[\w.+-]{1,80}\.so[\d.]*): cannot open shared object file",
        "The library {library} is not on the host's library path.",
        "Load it with `modules`, install it in the environment, or add its folder to LD_LIBRARY_PATH with --env.",
    ),
    KnownFailure(
        "missing_module",
        r"No module named '?(?P<module>[\w.]+)",
        "The job's Python has no module {module}.",
        "Check the spelling. If it is a package, "
        + NAME_THE_ENVIRONMENT
        + " After an edit, `offsite resume {name} --sync` sends today's files.",
    ),
    KnownFailure(
        "missing_command",
        r"(?:^|: )(?P<program>[^\s:]+): command not found"
        r"|(?:sh: \d+|\d: exec): (?P<program_>[^\s:]+): not found"
        r"|env: \W?(?P<program__>[\w.-]+)\W?: No such file",
        "There is no command {program} on the host.",
        "Check the spelling. If a Python package provides it, " + NAME_THE_ENVIRONMENT,
    ),
    KnownFailure(
        "port_in_use",
        r"(?i:address already in use)|EADDRINUSE",
        "A port that the job wants is taken.",
        "Remove any fixed --master_port. offsite gives each attempt a free one, in MASTER_PORT.",
    ),
    KnownFailure(
        "illegal_instruction",
        r"Illegal instruction|" + _died_of(4, "SIGILL"),
        "The job ran an instruction that this CPU lacks.",
        "Something was compiled for another CPU. Build it on this kind of node, and without -march=native.",
        signal=4,
    ),
    KnownFailure(
        "segfault",
        r"Segmentation fault|" + _died_of(11, "SIGSEGV"),
        "Native code crashed with a segmentation fault.",
        "`offsite resume {name} --env PYTHONFAULTHANDLER=1` shows where. "
        "The usual cause is a package that was built for another version of the framework or of CUDA.",
        signal=11,
    ),
    KnownFailure(
        "killed",
        r"\d Killed\b|^Killed$|killed by signal: Killed|" + _died_of(9, "SIGKILL"),
        "The job was killed with SIGKILL, most likely because the host ran out of memory.",
        MORE_MEMORY + " `dmesg` on the host can confirm it.",
        signal=9,
    ),
    KnownFailure(
        "missing_file",
        r"No such file or directory|FileNotFoundError|(?i:(file|path|directory|folder).{0,200} (not found|not exist))",
        "A file that the job needs is not on the host.",
        "Check the path; after an edit, `offsite resume {name} --sync` sends today's code. Only the project's folder "
        "is sent: for other files, use the `data` key or `offsite push`.",
    ),
)

# One rank's failure shows as these in the others, so they are the cause only when nothing else is.
SECONDARY_FAILURES = (
    KnownFailure(
        "nccl",
        r"NCCL (error|WARN|timeout|communicator was aborted)|nccl\w+Error|DistBackendError"
        r"|Watchdog caught collective operation timeout",
        "The ranks failed to communicate through NCCL.",
        "`offsite resume {name} --env NCCL_DEBUG=INFO` shows more. Between nodes, name the network with "
        "NCCL_SOCKET_IFNAME; within one, try NCCL_P2P_DISABLE=1. A timeout means that one rank fell behind or hung.",
    ),
    KnownFailure(
        "rendezvous",
        r"DistNetworkError|DistStoreError|Rendezvous\w+Error|client socket has (timed out|failed)"
        r"|gloo.*(Connection (closed|reset) by peer|Broken pipe)",
        "The ranks could not reach each other.",
        "Leave MASTER_ADDR and the port to offsite, and check that no firewall stands between the nodes.",
    ),
)

# Jobs print these and carry on, so they are the cause only near the end, or where no training follows them.
OFTEN_SURVIVED = (
    *("missing_file", "missing_module", "missing_command", "missing_library"),
    *("no_gpu", "driver_mismatch", "gpu_unsupported", "port_in_use", "debugger"),
)

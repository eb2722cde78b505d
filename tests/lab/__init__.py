"""Real hosts, a real Slurm, a real Kubernetes and isolated clients, in a network of their own with no route out.

Fixtures (lab/fixtures.py). What a test adds is removed after it, and any stray process fails it:
    lab      the Lab                   client   a Client, on a laptop of its own, that logs in as alice
    host     "gpu-1" with 4 GPUs       pool     "gpu-1" to "gpu-3" with 2 GPUs each
    slurm    a Slurm, wiped            site     a Site for each kind of target in lab.sites.KINDS
    kube     a Kubernetes with a new namespace: lab/kubernetes/__init__.py lists its methods
    sge      a new GridEngine, which can stand beside the Slurm (lab/gridengine.py)
lab.rented.rent(lab) starts a container as RunPod does, "pod", which has stop() and start().
`minio` is a real S3 server, with a new bucket that `client` has the keys to: see lab/minio.py.
The kind `spool` comes from another package: see backends/fixtures.py.

Lab(rtt_ms=0), also a context manager:
    add_host(name, gpus=0 | 4 | [Gpu(...)], shared_home=False, python="system" | "3.6" | None, bashrc="",
             login="key" | "key+code" | "password", behind=HOST, disk="4m", users=("alice", "bob"),
             authorized_keys=None, env={}, files={}, hide=(), listed=True, used=True) -> Host
        With `used`, the system's Python and no `disk`, alice already has the agent there.
    client(user="alice", machine=None) -> Client      hosts[name]      clients
    serve(*argv) -> Process: a server at lab.address  add_name(name): a name for lab.address
    switch: the Machine that has lab.address          board: a folder that every machine sees as BOARD
Machine (a laptop or a Host):
    run(*argv, user=None) -> Result, sh(script) -> Result, spawn(*argv) -> Process, serve(*argv) -> Process
    path("~/x") -> Path for the test's use, write(path, text), install(command, script)
    processes(), kill(text, signal), strays(), files_holding(text), address
    power_off(), power_on(), reboot(), partition(), heal(), destroy(), is_on
    gpus.set(4 | [Gpu(...)]), gpus.change(index, used_mib=...), gpus.occupy(0, 1), gpus.release(0),
    gpus.break_driver(), gpus.hang(), gpus.repair(), gpus[0].uuid, gpus.calls()
Host:
    add_user(name, keys), authorize(user, keys), host_key, change_host_key(), logins(), sessions(),
    drop_connections(), fill_disk(), free_disk(), refuse_locks(). The password and the code are PASSWORD.
    `python3` is the system's. PYTHON (it has torch) and VENV have the same path on every machine.
Client:
    run(*args, env={}, cwd=None, input=None) -> Result: the real `offsite`. json(*args): the same with --json.
    spawn(*args, terminal=False) -> Process           python(code) -> Result, sh(script), git(*args)
    write(path, text), copy_example("digits"), configure(toml): add to the user's config
    detach(*args) -> the JSON of `run -d`, result(run, path) -> a pulled file's text
    show(run), wait_for_state(run, *states), wait_for_log(run, text), drop_connections()
    project, home, env, machine
Result: status, stdout, stderr, output, json(), check(status=0) -> itself.
Process: stdout, stderr, output so far; wait_for(text), type(text), interrupt(), kill(), wait() -> Result.
Slurm: login ("hpc"), nodes ("node1", "node2", 4 a100 each), partitions "gpu" and "debug", Torque's commands,
    modules Python/3, CUDA/12.4, cluster/alpha and cluster/beta, $SCRATCH and $DATA in login shells, no sacct.
    sh(script), jobs(), calls(*commands), forget_calls(), intercept(command, script),
    stop_controller(), start_controller(), lose(node)
GridEngine: login ("grid"), nodes ("sge1", "sge2", 4 GPUs each), the queue "all.q", parallel environments smp, mpi and
    mpi-2. sh(script), admin(script), jobs(), set_queue(**values), calls(), forget_calls(), stop_controller(), ...
bash(*lines) is a command. gate(name) is a line that waits for lab.open_gate(name); held(name) is such a command.
SHORT_LIMIT is the options for a job that is to time out, within SHORT_SECONDS.
wait_until(condition, what) returns the first true value. need(present, what) skips, or fails when CI is set.
Result.refused(status, *words) checks for one clear error.
"""

from .client import Client
from .gpus import Gpu
from .host import PASSWORD, Host
from .jobs import SHORT_LIMIT, SHORT_SECONDS, bash, gate, held
from .machine import BOARD, Machine
from .needs import PYTHON, REPO, SAMPLES, VENV, need, need_commands, need_root, python36
from .network import Lab
from .process import Process, Result, wait_until
from .sites import Site
from .slurm import Slurm

__all__ = [
    "BOARD",
    "PASSWORD",
    "PYTHON",
    "REPO",
    "SAMPLES",
    "SHORT_LIMIT",
    "SHORT_SECONDS",
    "VENV",
    "Client",
    "Gpu",
    "Host",
    "Lab",
    "Machine",
    "Process",
    "Result",
    "Site",
    "Slurm",
    "bash",
    "gate",
    "held",
    "need",
    "need_commands",
    "need_root",
    "python36",
    "wait_until",
]

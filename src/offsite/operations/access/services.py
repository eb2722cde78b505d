"""Brings a port of a run's node to this machine, and starts JupyterLab there."""

import functools
import os
import re
import socket
import time
from collections.abc import Callable

from offsite.channel import requests
from offsite.channel.parallel import Pending
from offsite.channel.reporter import Reporter
from offsite.channel.tunnel import LOOPBACK, Tunnel
from offsite.shared.errors import OffsiteError
from offsite.shared.relay import STDERR, STDIN, STDOUT

from .commands import WorkerHandle, execute

JUPYTER_PORT = 8888
_ANY_PYTHON = ["sh", "-c", 'exec "$(command -v python3 || echo python)" "$@"', "sh", "-c"]
# Options outrank the user's Jupyter settings, which may turn the token off. These never reach a command line.
_JUPYTER = """
import os, socket, sys, threading, time
try:
    from jupyterlab.labapp import main
except ImportError as error:
    sys.exit("{}: {}".format(sys.executable, error))
with socket.socket() as probe:
    probe.bind(("127.0.0.1", 0))
    address = probe.getsockname()
def announce():
    while True:
        with socket.socket() as probe:
            if probe.connect_ex(address) == 0:
                return print("offsite-port", address[1], flush=True)
        time.sleep(0.05)
threading.Thread(target=announce, daemon=True).start()
token = os.environ.pop("JUPYTER_TOKEN")
options = dict(ip=address[0], port=address[1], port_retries=0, token=token, open_browser=False, allow_root=True,
               root_dir=os.getcwd(), base_url="/", certfile="", keyfile="", sock="")
main(["--IdentityProvider.token=" + token] + ["--ServerApp.{}={}".format(*item) for item in options.items()])
"""
# A portal starts the kernel without the job's modules, so it keeps the paths that they set. The run's own are left out.
_INSTALL_KERNEL = """
import os, re, sys
project, cluster, target, work, *own = sys.argv[1:]
if "OFFSITE_IMAGE" in os.environ:
    sys.exit("The job runs in a container, whose kernel a portal cannot start. Use `offsite jupyter` itself.")
try:
    from ipykernel.kernelspec import install
except ImportError as error:
    sys.exit("{}: {}. Add ipykernel to the job's environment.".format(sys.executable, error))
cluster = cluster or os.environ.get("VSC_INSTITUTE_CLUSTER") or os.environ.get("SLURM_CLUSTER_NAME") or target
names = ["PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "EBPYTHONPREFIXES", "VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME"] + own
env = {name: os.environ.get(name, "") for name in names}
env = {name: ":".join(part for part in value.split(":") if not work or work not in part) for name, value in env.items()}
name = re.sub(r"[^a-z0-9._-]+", "-", "{}_{}".format(project, cluster).lower())
folder = install(user=True, kernel_name=name, display_name="{} ({})".format(project, cluster),
                 env={name: value for name, value in env.items() if value})
print("Installed the kernel {} in {}".format(name, folder))
"""


def announce(reporter: Reporter, port: int, path: str = "") -> None:
    reporter.output(f"http://{LOOPBACK}:{port}{path}{os.linesep}".encode())
    reporter.note("Open it in a browser on this machine. Ctrl-C closes it.")


def forward(worker: WorkerHandle, port: int, listener: socket.socket, reporter: Reporter) -> None:
    """Until Ctrl-C, or the run's end."""
    tunnel = worker.open([], {})

    def begin() -> None:
        tunnel.forward(listener, port)
        announce(reporter, listener.getsockname()[1])

    @functools.cache  # so that it is said once
    def warn() -> None:
        reporter.note(f"Nothing listens on port {port} of {worker.name} yet. The forward stays open.")

    if _serve(tunnel, reporter, begin, warn) is None:
        fact = f"The forward was closed, because {worker.name} heard nothing from here."
        raise OffsiteError(fact, "", "Start it again.", "cut_off")


def jupyter(worker: WorkerHandle, listener: socket.socket, reporter: Reporter) -> None:
    """Until Ctrl-C, its own shutdown, or the run's end."""
    token = "t" + os.urandom(24).hex()  # with a letter first, no version of Jupyter takes it for a number
    tunnel = worker.open([*_ANY_PYTHON, _JUPYTER], {"JUPYTER_TOKEN": token})
    printed = {STDOUT: b"", STDERR: b""}
    is_up = False

    def collect(stream: int, piece: bytes) -> None:
        nonlocal is_up
        printed[stream] = (printed[stream] + piece)[-4096:]
        if not is_up and (match := re.search(rb"offsite-port (\d+)\n", printed[STDOUT])):
            is_up = True
            tunnel.forward(listener, int(match[1]))
            announce(reporter, listener.getsockname()[1], f"/lab?token={token}")

    tunnel.relay.receive(STDOUT, lambda piece: collect(STDOUT, piece), bool)
    stderr_reader = tunnel.relay.receive(STDERR, lambda piece: collect(STDERR, piece), bool)
    if _serve(tunnel, reporter, lambda: tunnel.tell({"data": STDIN})) != 0:
        stderr_reader.join(1)
        evidence = "\n".join(printed[STDERR].decode(errors="replace").replace(token, "****").splitlines()[-8:])
        if is_up:
            raise OffsiteError("JupyterLab has stopped.", evidence, "Start it again.", "jupyter_failed")
        hint = "It must be in the job's environment: add jupyterlab to its requirements, or load it with `modules`."
        raise OffsiteError("JupyterLab did not start.", evidence, hint, "no_jupyter")


def install_kernel(worker: WorkerHandle, reporter: Reporter) -> int:
    assert worker.ref
    spec = worker.client.channel(worker.endpoint).call(requests.status.spec(ref=worker.ref))
    job, project = spec["job"], spec["project"].rpartition("/")[2]
    facts = [project, job["cluster"] or "", worker.endpoint.target, "" if spec["in_place"] else spec["work"]]
    own = [name for name in job["env"] if not name.startswith("OFFSITE_") and name not in job["secrets"]]
    return execute([worker], [*_ANY_PYTHON, _INSTALL_KERNEL, *facts, *own], reporter)


def _serve(tunnel: Tunnel, reporter: Reporter, *callbacks: Callable[[], None]) -> int | None:
    """As `Tunnel.run`. Ctrl-C and the run's end are both good ends for a service."""
    session = Pending(lambda each: each.run(*callbacks), tunnel)
    try:
        while not session.ends_by(time.monotonic() + 0.5):  # on Windows, Ctrl-C does not end a wait
            pass
    except KeyboardInterrupt:
        tunnel.leave()
        return 0
    end = session.outcome()
    if not isinstance(end, OffsiteError):
        return end
    if end.code != "run_ended":
        raise end
    reporter.note(end.fact)
    return 0

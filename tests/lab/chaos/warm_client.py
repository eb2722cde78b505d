"""Runs on a laptop. Imports offsite once, and forks for each command, since imports are most of a command's time.

A caller sends the words, with a stdout and a stderr. It gets a line with the process's id, and then its status.
With no words, the process instead answers each line on its stdout, which is a socket, with what `ps --all` would list.
"""

import atexit
import gc
import importlib
import json
import os
import pkgutil
import select
import socket
import sys

import tripwire

from offsite import cli
from offsite.channel.client import Client
from offsite.operations.runs.find import list_runs
from offsite.operations.runs.workspace import Workspace

MODULES = ["cli.commands", "channel", "config", "shared.tree", "backends"]
MODULES += [f"operations.{part}" for part in ("budgets", "inputs", "launching", "planning", "results", "runs")]


def import_ahead():
    for name in MODULES:
        package = importlib.import_module(f"offsite.{name}")
        for module in pkgutil.iter_modules(package.__path__, package.__name__ + "."):
            importlib.import_module(module.name)
    gc.freeze()


def serve(path):
    """Returns only in a new process, with its words."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen()
    print("ready", os.getpid(), flush=True)
    children = {}
    while True:
        ready = select.select([listener, *children], [], [])[0][0]
        if ready is not listener:
            pid, caller = children.pop(ready)
            with caller:
                caller.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os.close(ready)
            continue
        caller = listener.accept()[0]
        words, outputs, _, _ = socket.recv_fds(caller, 2**16, 2)
        pid = os.fork()
        for number, output in enumerate(outputs, 1):
            if not pid:
                os.dup2(output, number)
            os.close(output)
        if not pid:
            os.setsid()
            for each in (listener, caller, *(other for _, other in children.values())):
                each.close()
            return json.loads(words)
        caller.sendall(b"%d\n" % pid)
        children[os.pidfd_open(pid)] = pid, caller


def run_command():
    """It ends as usual, but for taking the modules apart, which in a fork copies every page."""
    status = None

    @atexit.register  # first, so that it runs last
    def leave():
        if status is not None:
            sys.stdout.flush()
            os._exit(status)

    sys.addaudithook(tripwire.listen)
    try:
        cli.main()
    except SystemExit as end:
        status = end.code
        raise


def answer_questions():
    """The connections are kept, as `top` keeps them. The configuration and the index are read each time."""
    client = Client()
    while os.read(1, 1):
        found, unreachable = list_runs(Workspace(client), None, True)
        print(json.dumps([[run.public() for run in found], list(map(str, unreachable.values()))]), flush=True)
        if unreachable:
            client.close()
            client = Client()
    client.close()


if __name__ == "__main__":
    import_ahead()
    sys.argv = ["offsite", *serve(sys.argv[1])]
    if sys.argv[1:]:
        run_command()
    else:
        answer_questions()

"""Windows and macOS clients, as far as Linux can stand in for them."""

from lab import bash

# The standard library is imported first, as it would be built for the platform; then offsite is told that it is there.
AS_WINDOWS = """
import asyncio, os, pathlib, shutil, signal, socket, ssl, subprocess, sys, tempfile, urllib.request, uuid, webbrowser
import click, filelock, platformdirs, plotext, rich.console, textual.app
for name in ("resource", "fcntl", "pwd", "grp", "termios", "tty", "pty"):
    sys.modules[name] = None
disk = shutil.disk_usage(".")
shutil.disk_usage = lambda _: disk  # Windows has its own, without statvfs
calls = "getuid geteuid getgid uname fork setsid killpg statvfs fchmod chown mkfifo sysconf"
for name in [*calls.split(), "O_NOFOLLOW", "O_NONBLOCK", "O_DIRECTORY"]:
    delattr(os, name)
for name in "SIGKILL SIGHUP SIGUSR1 SIGUSR2 SIGCHLD SIGPIPE SIGWINCH".split():
    delattr(signal, name)
del socket.AF_UNIX
sys.platform = "win32"
"""
EVERY_CLIENT_MODULE = """
import importlib, offsite
top = pathlib.Path(offsite.__file__).parent
for file in top.rglob("*.py"):
    parts = file.relative_to(top).with_suffix("").parts
    if not {"agent", "__main__"} & {*parts}:
        importlib.import_module(".".join(["offsite", *parts]).removesuffix(".__init__"))
        print(file.name)
"""


def test_every_client_module_imports_without_unix(client):
    assert "connection.py" in client.python(AS_WINDOWS + EVERY_CLIENT_MODULE).check().stdout


def test_a_client_without_unix_runs_a_crlf_checkout_and_pulls(client, host):
    client.machine.install("ssh", '#!/bin/sh\necho "$*" >> ~/ssh-calls; exec /usr/bin/ssh -F ~/.ssh/config "$@"')
    client.write("go.sh", b"#!/bin/bash\r\nset -eu\r\necho done > outputs/result\r\n", mode=0o644)

    def offsite(*words):
        return client.python(f"{AS_WINDOWS}\nsys.argv[1:] = {list(words)}\nfrom offsite.cli import main\nmain()")

    offsite("run", "--on", "gpu-1", "--name", "x", "./go.sh").check()

    assert client.result("x", "outputs/result") == "done\n"
    (call,) = (client.home / "ssh-calls").read_text().splitlines()
    assert "Control" not in call and "ConnectTimeout" not in call
    offsite("run", *bash("true")).refused(2, "WSL")

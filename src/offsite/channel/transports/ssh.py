"""Drives the user's own ssh, and explains its failures."""

import functools
import hashlib
import os
import re
import stat
import subprocess
import sys
from pathlib import Path

from offsite.channel.endpoint import Endpoint
from offsite.config import ssh_hosts
from offsite.shared.errors import OffsiteError, UnreachableError
from offsite.shared.host import NO_PYTHON

KEEP_LOGIN_SECONDS = 1800
# A socket's path holds 104 bytes on macOS. ssh adds 17 while binding, and the name takes 49.
LONGEST_SOCKET_FOLDER = 37
CHANGED_KEY = "REMOTE HOST IDENTIFICATION HAS CHANGED"


def ssh_command(endpoint: Endpoint, *options: str, prompt: bool = False) -> list[str]:
    """Words up to and including the destination. Without `prompt`, ssh fails where it would ask."""
    settings = ["ServerAliveInterval=5", "ServerAliveCountMax=3"]
    if sys.platform != "win32":  # before 8.5, its OpenSSH waits out the whole limit even when the host answers
        settings.append(f"ConnectTimeout={max(1, round(endpoint.timeout))}")
    # A host's entry may be written for interactive logins.
    settings += ["RemoteCommand=none", "PermitLocalCommand=no", "ForwardX11=no"]
    if not {"-L", "-R", "-O"}.intersection(options):
        settings.append("ClearAllForwardings=yes")
    if not prompt:
        settings.append("BatchMode=yes")
    settings += _sharing(endpoint)
    return ["ssh", *_config_words(), *options, *(f"-o{setting}" for setting in settings), *endpoint.ssh]


def needs_person(stderr: str) -> bool:
    """Whether a prompt could get past this failure."""
    if CHANGED_KEY in stderr:
        return False
    return "Host key verification failed" in stderr or "Permission denied (" in stderr


def is_crowded(stderr: str) -> bool:
    """sshd drops some logins at random when many come at once."""
    return bool(re.search(r"exchange_identification: (read: )?Connection (reset|closed)", stderr)) and not re.search(
        r"stdio forwarding failed|UNKNOWN port|connect to host", stderr
    )


def explain(endpoint: Endpoint, stderr: str) -> OffsiteError:
    host = endpoint.host
    evidence = "\n".join([line for line in stderr.splitlines() if line.strip(" @\r")][-4:])
    if NO_PYTHON in stderr:
        hint = "offsite needs Python 3.6 or later there, as python3 on the PATH of `ssh HOST COMMAND`."
        return UnreachableError(
            f"{host} has no Python.", "tried python3, platform-python and python", hint, "no_python"
        )
    for sign, code, fact, hint in (
        (
            CHANGED_KEY,
            "host_key_changed",
            f"The host key of {host} has changed.",
            "Ask its administrator whether that is expected. If it is, remove the old key with `ssh-keygen -R`.",
        ),
        (
            "Host key verification failed",
            "host_key_unknown",
            f"The host key of {host} is not known yet.",
            f"Run `ssh {host}` once and check the fingerprint.",
        ),
        (
            "Traceback (most recent call last)",
            "agent_failed",
            f"offsite's agent failed on {host}.",
            "Check that `root` can be read and written there. If it can, please report this as a bug.",
        ),
        (
            "Could not resolve hostname",
            "unknown_host",
            f"{host} is neither a configured target nor a host that ssh can find.",
            "Check the spelling, or add it to ~/.ssh/config or offsite.toml.",
        ),
        (
            "Permission denied (",
            "login_needed",
            f"{host} refused the login, and there is no terminal to ask for a password or a code.",
            f"Log in once from a terminal with `offsite gpus --on {host}`; later commands share that login.",
        ),
    ):
        if sign in stderr:
            return UnreachableError(fact, evidence, hint, code)
    hint = f"Check that `ssh {host}` works." if endpoint.ssh else "Check `root` and the disk that it is on."
    return UnreachableError(f"There is no connection to {host}.", evidence, hint, "unreachable")


@functools.cache
def _config_words() -> tuple[str, ...]:
    """ssh finds its folder through the password file, while offsite reads host names under $HOME."""
    if sys.platform == "win32":
        return ()
    import pwd

    path = ssh_hosts.ssh_config_path()
    try:
        usual = Path(pwd.getpwuid(os.getuid()).pw_dir, ".ssh", "config")
    except KeyError:
        return ()
    return ("-F", str(path)) if path != usual and path.is_file() else ()


def _sharing(endpoint: Endpoint) -> list[str]:
    if sys.platform == "win32":
        return []  # its OpenSSH cannot multiplex
    if _has_own_socket(endpoint.ssh):
        return ["ControlMaster=auto", f"ControlPersist={KEEP_LOGIN_SECONDS}"]
    folder = _socket_folder()
    if folder is None:
        return []
    # %C covers the address and the user, but two aliases can differ in their proxy or key alone.
    alias = hashlib.sha256(repr((str(Path.home()), endpoint.ssh)).encode()).hexdigest()[:8]
    return ["ControlMaster=auto", f"ControlPath={folder}/{alias}%C", f"ControlPersist={KEEP_LOGIN_SECONDS}"]


@functools.cache
def _has_own_socket(words: tuple[str, ...]) -> bool:
    """The user's own shared login may already be past a second factor."""
    if not ssh_hosts.mentions("controlpath"):
        return False
    command = ["ssh", *_config_words(), "-G", *words]
    settings = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False).stdout
    return bool(re.search(rb"^controlpath (?!none$)", settings, re.MULTILINE))


@functools.cache
def _socket_folder() -> str | None:
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    for folder in (f"{runtime}/offsite" if runtime else "", f"/tmp/offsite-{os.getuid()}"):
        if not re.fullmatch(r"[\w/.-]+", folder, re.ASCII) or len(folder) > LONGEST_SOCKET_FOLDER:
            continue
        try:
            Path(folder).mkdir(0o700, exist_ok=True)
            status = os.lstat(folder)
        except OSError:
            continue
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077:
            return folder
    return None

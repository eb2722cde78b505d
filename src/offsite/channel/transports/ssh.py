"""Drives the user's own ssh, and explains its failures."""

import hashlib
import os
import re
import shlex
import stat
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from offsite.config import ssh_hosts
from offsite.shared import rented
from offsite.shared.errors import UnreachableError

from .base import Failure, Transport, last_lines

KEEP_LOGIN_SECONDS = 1800
# A socket's path holds 104 bytes on macOS. ssh adds 17 while binding, and the name takes 49.
LONGEST_SOCKET_FOLDER = 37
CHANGED_KEY = "REMOTE HOST IDENTIFICATION HAS CHANGED"

# What ssh prints, the error's code, its fact and its hint.
FAILURES = (
    (
        CHANGED_KEY,
        "host_key_changed",
        "The host key of {} has changed.",
        "Ask its administrator whether that is expected.",
    ),
    (
        "Host key verification failed",
        "host_key_unknown",
        "The host key of {} is not known yet.",
        "Run `ssh {}` once and check the fingerprint.",
    ),
    (
        "Could not resolve hostname",
        "unknown_host",
        "{} is neither a configured target nor a host that ssh can find.",
        "Check the spelling, or add it to ~/.ssh/config or offsite.toml.",
    ),
    (
        "Permission denied (",
        "login_needed",
        "{} refused the login, and there is no terminal to ask for a password or a code.",
        "Log in once from a terminal with `offsite gpus --on {}`; later commands share that login.",
    ),
    ("", "unreachable", "There is no connection to {}.", "Check that `ssh {}` works."),
)


class Ssh(Transport):
    """The address is ssh's options, "--" and the destination."""

    preamble = rented.FIND_IMAGE_PYTHON

    def command(self, words: Sequence[str], *, timeout: float, terminal: bool, prompt: bool) -> list[str]:
        settings = ["LogLevel=ERROR"] if terminal else []
        settings += ["ServerAliveInterval=5", "ServerAliveCountMax=3"]
        if sys.platform != "win32":  # before 8.5, its OpenSSH waits out the whole limit even when the host answers
            settings.append(f"ConnectTimeout={max(1, round(timeout))}")
        # A host's entry may be written for interactive logins.
        settings += ["RemoteCommand=none", "PermitLocalCommand=no", "ForwardX11=no", "ClearAllForwardings=yes"]
        if not prompt:
            settings.append("BatchMode=yes")
        options = [f"-o{setting}" for setting in [*settings, *_sharing(self.address)]]
        # Every login shell takes single quotes alike. shlex would leave `=x` bare, which zsh expands.
        remote = " ".join(word if re.fullmatch(r"[\w-]+", word) else f"'{word}'" for word in ["exec", *words])
        return ["ssh", *_config_words(), "-t" if terminal else "-T", *options, *self.address, remote]

    def explain(self, host: str, stderr: str) -> Failure:
        _, code, fact, hint = next(failure for failure in FAILURES if failure[0] in stderr)
        error = UnreachableError(fact.format(host), last_lines(stderr), hint.format(host), code)
        if code in ("host_key_changed", "host_key_unknown", "unreachable"):
            _fit_cure(error, host, _settings(self.address), stderr)
        if code in ("host_key_unknown", "login_needed"):
            return Failure(error, "prompt")
        # sshd drops some logins at random when many come at once.
        is_dropped = re.search(r"exchange_identification: (read: )?Connection (reset|closed)", stderr)
        is_out_of_reach = re.search(r"stdio forwarding failed|UNKNOWN port|connect to host", stderr)
        return Failure(error, "retry" if is_dropped and not is_out_of_reach else "give_up")

    def describe(self, host: str) -> str:
        return f"ssh {host}"

    def check_login(self, host: str, stderr: str) -> None:
        if CHANGED_KEY in stderr:  # even if ssh is told to go on
            raise self.explain(host, stderr).error


def _fit_cure(error: UnreachableError, host: str, settings: dict[str, str], stderr: str) -> None:
    from offsite.shared.rented import advice

    advice.fit_cure(error, host, settings)
    if error.code == "host_key_changed":
        address, port = settings.get("hostname", host), settings.get("port", "22")
        known_as = settings.get("hostkeyalias") or (address if port == "22" else f"[{address}]:{port}")
        if named := re.search(r"Host key for (\S+) has changed", stderr):  # which may be a jump host
            known_as = named[1]
        file = re.search(r"Offending \S+ key in (.+):\d+", stderr)
        elsewhere = ["-f", file[1]] if file and not file[1].endswith("/.ssh/known_hosts") else []
        removal = shlex.join(["ssh-keygen", *elsewhere, "-R", known_as])
        error.hint += f" If it is, remove the old key with `{removal}`, and run `ssh {host}` once."


def _settings(address: tuple[str, ...]) -> dict[str, str]:
    """As ssh makes them out from all its files. It does not connect."""
    command = ["ssh", *_config_words(), "-G", *address]
    try:
        listing = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return {}
    return dict(re.findall(r"(?m)^(\w+) (.*?)\r?$", listing.decode(errors="replace")))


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


def _sharing(address: tuple[str, ...]) -> list[str]:
    if sys.platform == "win32":
        return []  # its OpenSSH cannot multiplex
    if _has_own_socket(address):
        return ["ControlMaster=auto", f"ControlPersist={KEEP_LOGIN_SECONDS}"]
    folder = _socket_folder()
    if folder is None:
        return []
    # %C covers the address and the user, but two aliases can differ in their proxy or key alone.
    alias = hashlib.sha256(repr((str(Path.home()), address)).encode()).hexdigest()[:8]
    return ["ControlMaster=auto", f"ControlPath={folder}/{alias}%C", f"ControlPersist={KEEP_LOGIN_SECONDS}"]


def _has_own_socket(words: tuple[str, ...]) -> bool:
    """The user's own shared login may already be past a second factor."""
    return ssh_hosts.mentions("controlpath") and _settings(words).get("controlpath", "none") != "none"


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

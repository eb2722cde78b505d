"""Drives the user's own ssh, and explains its failures."""

import copy
import os
import re
import shlex
import sys
from collections.abc import Sequence

from offsite.shared import rented
from offsite.shared.errors import UnreachableError

from . import ssh_logins
from .base import Failure, OpenLogin, Transport, last_lines
from .ssh_logins import Settings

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
    _sharing: tuple[str, ...] = ()  # in place of the usual
    _keeps_shell = False

    def command(self, words: Sequence[str], *, timeout: float, terminal: bool, prompt: bool) -> list[str]:
        settings = ["LogLevel=ERROR" if terminal else "LogLevel=VERBOSE"]  # which tells how a login was accepted
        settings += ["ServerAliveInterval=5", "ServerAliveCountMax=3"]
        if sys.platform != "win32":  # before 8.5, its OpenSSH waits out the whole limit even when the host answers
            settings.append(f"ConnectTimeout={max(1, round(timeout))}")
        # A host's entry may be written for interactive logins.
        settings += ["RemoteCommand=none", "PermitLocalCommand=no", "ForwardX11=no", "ClearAllForwardings=yes"]
        if not prompt:
            settings.append("BatchMode=yes")
        options = [f"-o{setting}" for setting in [*settings, *(self._sharing or ssh_logins.sharing(self.address))]]
        # Every login shell takes single quotes alike. shlex would leave `=x` bare, which zsh expands.
        remote = " ".join(word if re.fullmatch(r"[\w-]+", word) else f"'{word}'" for word in ["exec", *words])
        if self._keeps_shell:
            remote = remote.removeprefix("exec ") + "; exit"
        return ["ssh", *ssh_logins.config_words(), "-t" if terminal else "-T", *options, *self.address, remote]

    def explain(self, host: str, stderr: str) -> Failure:
        _, code, fact, hint = next(failure for failure in FAILURES if failure[0] in stderr)
        error = UnreachableError(fact.format(host), last_lines(stderr), hint.format(host), code)
        if code in ("host_key_changed", "host_key_unknown", "unreachable"):
            _fit_cure(error, host, Settings(self.address), stderr)
        if code in ("host_key_unknown", "login_needed"):
            self.note_refused()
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

    def note_unattended(self, stderr: str) -> None:
        if methods := re.findall(r'(?m)^Authenticated to .* using "([\w-]+)"', stderr):
            ssh_logins.note_login(self.address, methods[-1])

    def note_refused(self) -> None:
        ssh_logins.note_login(self.address, "")

    def open_login(self) -> OpenLogin | None:
        settings = Settings((*(f"-o{setting}" for setting in ssh_logins.sharing(self.address)), *self.address))
        socket = settings.get("controlpath", "none")
        if socket == "none" or re.search(r'[%"]', socket) or not os.path.exists(socket):
            return None
        # ssh logs in anew if it is refused a session, and a proxy that fails is the only way to forbid that.
        only_shared = self._with_sharing("ControlMaster=no", f'ControlPath="{socket}"', "ProxyCommand=false")
        for_spare = copy.copy(only_shared)
        for_spare._keeps_shell = True
        return OpenLogin(
            only_shared, for_spare, repr((settings.text, sorted(settings.sent_variables().items()))), socket
        )

    def new_login(self) -> Transport | None:
        return self._with_sharing("ControlPath=none") if ssh_logins.logs_in_unattended(self.address) else None

    def spare_socket(self) -> str | None:
        stem = self.address[:1] == ("--",) and ssh_logins.stem_of(self.address)  # which is no cloud machine
        return f"{stem}.spare" if stem else None

    def _with_sharing(self, *settings: str) -> "Ssh":
        other = copy.copy(self)
        other._sharing = settings
        return other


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

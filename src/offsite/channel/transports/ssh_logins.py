"""What ssh makes of its configuration, where a login is shared, and whether another could be made unattended."""

import contextlib
import hashlib
import os
import re
import stat
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from offsite.config import ssh_hosts

KEEP_LOGIN_SECONDS = 1800
# A socket's path holds 104 bytes on macOS. ssh adds 17 while binding, and the name takes 49.
LONGEST_SOCKET_FOLDER = 37
MORE_LOGINS = "OFFSITE_MORE_LOGINS"

Address = tuple[str, ...]


class Settings(dict[str, str]):
    """As ssh makes them out from all its files. It does not connect."""

    def __init__(self, address: Address) -> None:
        self.text = _output("ssh", *config_words(), "-G", *address)
        super().__init__(re.findall(r"(?m)^(\w+) (.*?)\r?$", self.text))

    def all(self, keyword: str) -> list[str]:
        return re.findall(rf"(?m)^{keyword} (.*?)\r?$", self.text)

    def sent_variables(self) -> dict[str, str]:
        patterns = [*self.all("sendenv"), "SSH_AUTH_SOCK"]
        return {name: value for name, value in os.environ.items() if any(fnmatchcase(name, each) for each in patterns)}


def config_words() -> tuple[str, ...]:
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


def sharing(address: Address) -> list[str]:
    if sys.platform == "win32":
        return []  # its OpenSSH cannot multiplex
    if has_own_socket(address):
        return ["ControlMaster=auto", f"ControlPersist={KEEP_LOGIN_SECONDS}"]
    stem = stem_of(address)
    return ["ControlMaster=auto", f"ControlPath={stem}%C", f"ControlPersist={KEEP_LOGIN_SECONDS}"] if stem else []


def has_own_socket(address: Address) -> bool:
    """The user's own shared login may already be past a second factor."""
    return ssh_hosts.mentions("controlpath") and Settings(address).get("controlpath", "none") != "none"


def stem_of(address: Address) -> str | None:
    """How the paths of a login's files begin, in a private folder that does not outlast a restart."""
    folder = None if sys.platform == "win32" else _socket_folder()
    # %C covers the address and the user, but two aliases can differ in their proxy or key alone.
    return folder and f"{folder}/{hashlib.sha256(repr((str(Path.home()), address)).encode()).hexdigest()[:8]}"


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


def note_login(address: Address, method: str) -> None:
    """Of one that could ask nothing. `method` is empty if it failed."""
    if stem := stem_of(address):
        with contextlib.suppress(OSError):
            Path(f"{stem}.login").write_text(method + " agent" * _agent_has_keys(), encoding="ascii")


def logs_in_unattended(address: Address) -> bool:
    """True only if the last login took nothing but a key in a file, or the user vouches for the rest.

    An agent or a security key may want a click, a certificate expires, and a jump host has rules of its own.
    """
    stem, choice = stem_of(address), os.environ.get(MORE_LOGINS)
    try:
        method = Path(f"{stem}.login").read_text(encoding="ascii").split() if stem else []
    except OSError:
        return False
    if method[:1] != ["publickey"] or choice in ("0", "1"):
        return method[:1] == ["publickey"] and choice == "1"
    settings = Settings(address)
    others = ("proxyjump", "proxycommand", "identityagent", "pkcs11provider", "certificatefile")
    if "agent" in method or _agent_has_keys() or any(settings.get(name, "none") != "none" for name in others):
        return False
    return all(map(_is_plain_key, settings.all("identityfile")))


def _agent_has_keys() -> bool:
    return "SSH_AUTH_SOCK" in os.environ and bool(re.match(r"\d", _output("ssh-add", "-l")))


def _is_plain_key(name: str) -> bool:
    """Also if there is no such file."""
    path = os.path.expanduser(name)
    if re.search("[%$]", name) or os.path.exists(path + "-cert.pub"):
        return False
    return not os.path.exists(path) or bool(re.search(r"\(\w+\)$", _output("ssh-keygen", "-lf", path)))  # no "-SK"


def _output(*words: str) -> str:
    try:
        result = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, check=False, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return result.stdout.decode(errors="replace")

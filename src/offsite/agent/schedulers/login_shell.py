"""ssh starts no login shell, but a site's commands and settings may be there only in one."""

import contextlib
import functools
import glob
import os
import time
from typing import Dict, Optional

from offsite.shared import files, host
from offsite.shared.errors import UsageError
from offsite.shared.tools import find_tool, run_tool

LOGIN_SECONDS = 60.0
_PROFILES = ("/etc/profile", "/etc/profile.d/*", "~/.bash_profile", "~/.bash_login", "~/.profile", "~/.bashrc")


@functools.lru_cache(maxsize=None)
def login_variables(first_on_path: str = "", selection: str = "") -> Dict[str, str]:
    script = 'PATH=${1:+$1:}$PATH; eval "$2" >&2 || exit; printf "\\0offsite-variables\\0"; exec env -0'
    reply = run_tool(["bash", "-lc", script, "bash", first_on_path, selection], LOGIN_SECONDS)
    _, marked, listing = reply.stdout.partition("\0offsite-variables\0")
    if not marked and selection:
        hint = "Check `cluster`, or set the target's `cluster_command` to the site's way of choosing one."
        raise UsageError("The cluster could not be chosen.", selection + "\n" + reply.stderr, hint, "no_cluster")
    pairs = (entry.partition("=") for entry in listing.split("\0") if entry)
    return {name: value for name, _, value in pairs} or dict(os.environ)


def find_command(name: str) -> Optional[str]:
    return find_tool(name) or find_tool(name, _login_path())


@functools.lru_cache(maxsize=None)
def _login_path() -> str:
    """A login shell can take seconds, so its PATH is kept for the day, or until a profile changes."""
    if not __spec__.cached:  # the agent runs from memory, as in a dry run, which writes nothing
        return login_variables().get("PATH", "")
    profiles = sorted(path for pattern in _PROFILES for path in glob.glob(os.path.expanduser(pattern)))
    stamp = [time.strftime("%F"), *([path, os.stat(path).st_mtime] for path in profiles if os.path.exists(path))]
    record = os.path.join(os.path.dirname(__spec__.cached), f"login-path-{host.hostname()}.json")
    known = files.read_cache(record)
    if known and known["stamp"] == stamp:
        return str(known["path"])
    path = login_variables().get("PATH", "")
    with contextlib.suppress(OSError):
        files.replace_json(record, {"stamp": stamp, "path": path}, sync=False)
    return path

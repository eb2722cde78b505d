"""Runs a batch scheduler's commands, with the site's variables and the chosen cluster."""

import functools
import os
import re
from typing import Dict, Mapping, Optional, Sequence

from offsite.shared.errors import UsageError
from offsite.shared.tools import Reply, find_tool, run_tool

LOGIN_SECONDS = 60.0
# Sends Slurm's commands to another cluster, all but sacct.
STEERING = "SLURM_CLUSTERS"
# What a fresh login has, and what the schedulers need to find their servers.
PERSONAL = re.compile(r"(HOME|USER|LOGNAME|SHELL|LANG|LC_\w+|TZ|KRB5CCNAME|SLURM_CONF(_SERVER)?|PBS_CONF_FILE)$")
# These would change a reply's shape, or pass for facts about the new job when submitting from inside another.
_HARMFUL = re.compile(
    r"SQUEUE_|SACCT_|SINFO_|SCANCEL_|SBATCH_(WAIT|ARRAY_INX|ERROR|EXPORT)$|SLURM_(?!CONF|CLUSTERS$|JWT$)"
    r"|PBS_(O_|JOB|ARRAY|NODE|GPUFILE|DPREFIX)|(CUDA|ROCR)_VISIBLE_DEVICES$|GPU_DEVICE_ORDINAL$|TMPDIR$|OFFSITE_"
)
_MARK = "\0offsite-variables\0"


class Commands:
    """`selection` is shell text that chooses the cluster. It needs a login shell, as does a tool not on PATH."""

    def __init__(self, tool: str, timeout: float, login: bool, selection: str = "", as_at_login: bool = False) -> None:
        """With `as_at_login`, the tool that a login shell finds is preferred to this process's own."""
        self.timeout = timeout
        found = find_tool(tool)
        source: Mapping[str, str] = os.environ
        if login or selection or not found:
            source = login_variables("" if as_at_login else os.path.dirname(found or ""), selection)
        self.env = {name: value for name, value in source.items() if not _HARMFUL.match(name)}
        if found and not self.find(tool):  # a profile has reset PATH
            self.env["PATH"] = self.env.get("PATH", "") + os.pathsep + os.path.dirname(found)
        path = self.find(tool)
        if not path:
            fact = f"{tool} is not on this host, not even in a login shell."
            hint = "Check the target's `kind` and `host`, or set `cluster_command` to what makes it available."
            raise UsageError(fact, "PATH=" + self.env.get("PATH", ""), hint, "no_scheduler")
        self.folder = os.path.dirname(path)

    def steer(self, cluster: str) -> None:
        """With no name, to the host's own cluster."""
        self.env.pop(STEERING, None)
        if cluster:
            self.env[STEERING] = cluster

    def differs_from_session(self, tool: str) -> bool:
        """Whether Slurm would be reached in another way without the login shell."""
        names = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
        return self.find(tool) != find_tool(tool) or any(self.env.get(n) != os.environ.get(n) for n in names)

    def find(self, tool: str) -> Optional[str]:
        return find_tool(tool, self.env.get("PATH", os.defpath))

    def ask(self, *words: str) -> Reply:
        return self.run(words, dict(self.env, SLURM_TIME_FORMAT="%s"))

    def run(self, words: Sequence[str], env: Mapping[str, str], cwd: Optional[str] = None) -> Reply:
        return run_tool([self.find(words[0]) or words[0], *words[1:]], self.timeout, env, cwd)


def slurm_is_set_up() -> bool:
    """Whether Slurm's commands find their configuration without a profile's help."""
    return "SLURM_CONF_SERVER" in os.environ or slurm_configuration(os.environ) is not None


def slurm_configuration(env: Mapping[str, str]) -> Optional[str]:
    usual = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
    return env.get("SLURM_CONF") or next(filter(os.path.exists, usual), None)


@functools.lru_cache(maxsize=None)
def login_variables(first_on_path: str = "", selection: str = "") -> Dict[str, str]:
    script = 'PATH=${1:+$1:}$PATH; eval "$2" >&2 || exit; printf "\\0offsite-variables\\0"; exec env -0'
    reply = run_tool(["bash", "-lc", script, "bash", first_on_path, selection], LOGIN_SECONDS)
    _, marked, listing = reply.stdout.partition(_MARK)
    if not marked and selection:
        hint = "Check `cluster`, or set the target's `cluster_command` to the site's way of choosing one."
        raise UsageError("The cluster could not be chosen.", selection + "\n" + reply.stderr, hint, "no_cluster")
    pairs = (entry.partition("=") for entry in listing.split("\0") if entry)
    return {name: value for name, _, value in pairs} or dict(os.environ)

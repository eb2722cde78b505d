"""Runs a batch scheduler's commands, with the site's variables and the chosen cluster."""

import functools
import os
import re
from typing import Dict, Mapping, Optional, Sequence

from offsite.shared import nvidia
from offsite.shared.errors import UnreachableError, UsageError
from offsite.shared.tools import Reply, find_tool, run_tool

LOGIN_SECONDS = 60.0


class Commands:
    """`selection` is shell text that chooses the cluster. It needs a login shell, as does a tool not on PATH."""

    # Patterns of variables, to which a subclass adds its scheduler's. These are left out: they would change a reply's
    # shape, or pass for facts about the new job when submitting from inside another.
    harmful = rf"{nvidia.MASK}|ROCR_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|TMPDIR|OFFSITE_.*"
    # The job keeps these: what a fresh login has, and what the scheduler needs to find its server.
    kept_in_job = r"HOME|USER|LOGNAME|SHELL|LANG|LC_\w+|TZ|KRB5CCNAME"
    query_variables: Mapping[str, str] = {}
    if_missing = "Check the target's `kind` and `host`."

    def __init__(self, tool: str, timeout: float, login: bool, selection: str = "", as_at_login: bool = False) -> None:
        """With `as_at_login`, the tool that a login shell finds is preferred to this process's own."""
        self.timeout = timeout
        own = find_tool(tool)
        source: Mapping[str, str] = os.environ
        if login or selection or not own:
            source = login_variables("" if as_at_login else os.path.dirname(own or ""), selection)
        self.env = {name: value for name, value in source.items() if not re.fullmatch(self.harmful, name)}
        if own and not self.find(tool):  # a profile has reset PATH
            self.env["PATH"] = self.env.get("PATH", "") + os.pathsep + os.path.dirname(own)
        path = self.find(tool)
        if not path:
            fact = f"{tool} is not on this host, not even in a login shell."
            raise UsageError(fact, "PATH=" + self.env.get("PATH", ""), self.if_missing, "no_scheduler")
        self.folder = os.path.dirname(path)

    def find(self, tool: str) -> Optional[str]:
        return find_tool(tool, self.env.get("PATH", os.defpath))

    def run(self, words: Sequence[str], env: Mapping[str, str], cwd: Optional[str] = None) -> Reply:
        return run_tool([self.find(words[0]) or words[0], *words[1:]], self.timeout, env, cwd)

    def ask(self, *words: str) -> Reply:
        return self.run(words, {**self.env, **self.query_variables})

    def answer(self, *words: str) -> str:
        """Raises UnreachableError if the command fails."""
        reply = self.ask(*words)
        if reply.status:
            raise no_answer(words[0], reply)
        return reply.stdout

    def submitter_variables(self, secrets: Sequence[str], exported: Sequence[str]) -> Dict[str, str]:
        """Submitting needs the site's variables, but may copy them into the job, whose script removes them."""
        env = {name: value for name, value in self.env.items() if name not in secrets and name.isidentifier()}
        foreign = [name for name in env if not re.fullmatch(self.kept_in_job, name) and name not in exported]
        return {**env, "OFFSITE_SUBMITTER": " ".join(foreign)}


@functools.lru_cache(maxsize=None)
def login_variables(first_on_path: str = "", selection: str = "") -> Dict[str, str]:
    """ssh starts no login shell, but a site's commands and settings may be there only in one."""
    script = 'PATH=${1:+$1:}$PATH; eval "$2" >&2 || exit; printf "\\0offsite-variables\\0"; exec env -0'
    reply = run_tool(["bash", "-lc", script, "bash", first_on_path, selection], LOGIN_SECONDS)
    _, marked, listing = reply.stdout.partition("\0offsite-variables\0")
    if not marked and selection:
        hint = "Check `cluster`, or set the target's `cluster_command` to the site's way of choosing one."
        raise UsageError("The cluster could not be chosen.", selection + "\n" + reply.stderr, hint, "no_cluster")
    pairs = (entry.partition("=") for entry in listing.split("\0") if entry)
    return {name: value for name, _, value in pairs} or dict(os.environ)


def no_answer(tool: str, reply: Reply) -> UnreachableError:
    return UnreachableError(f"{tool} failed.", reply.words, "Try again later.", "no_answer")

"""Lets a machine that offsite made pull from Google's registries, as its service account."""

import os
import re
import subprocess
from typing import Dict, List

from offsite.agent.environments.builder import EnvironmentBuilder
from offsite.shared import agent_log

from . import deadline
from .monitor_files import MonitorFiles

# The token goes to these hosts only.
REGISTRY = re.compile(r"(?<![\w.@-])([a-z0-9-]+-docker\.pkg\.dev|(?:[a-z]+\.)?gcr\.io)/")
LOGIN_SECONDS = 60


def log_in(builder: EnvironmentBuilder, tool: List[str]) -> None:
    """Just before a pull or a build, since a token lasts an hour at most. A public image comes even if this fails."""
    for registry in _registries(builder) if is_cloud_machine(builder) else ():
        words = [*tool, "login", "--username=oauth2accesstoken", "--password-stdin", "https://" + registry]
        try:
            token = deadline.token()
            agent_log.hide([token])
            done = subprocess.run(
                words,
                input=token.encode(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=builder.env,
                timeout=LOGIN_SECONDS,
            )
            failure = done.stdout.decode("utf-8", "replace").strip() or "it failed" if done.returncode else ""
        except (OSError, subprocess.TimeoutExpired) as error:
            failure = str(error)
        if failure:
            builder.say("The machine could not log in to {}: {}".format(registry, failure))


def hint(builder: EnvironmentBuilder) -> str:
    """What to do about an image that a cloud machine could not fetch. Empty on any other host."""
    if not is_cloud_machine(builder):
        return ""
    if _registries(builder):
        return "Check its name, and give the machine's service account roles/artifactregistry.reader on its repository."
    return (
        "Check its name. If it is private, copy it to Artifact Registry, "
        "or log in on a kept machine with `offsite vm ssh NAME -- sudo docker login REGISTRY`."
    )


def registries_in(dockerfile: str, build_args: Dict[str, str]) -> List[str]:
    """Those that FROM, COPY --from and RUN --mount name, also through an ARG."""
    text = re.sub(r"(?m)^\s*#(?!\s*syntax\s*=).*\n", "", dockerfile).replace("\r", "").replace("\\\n", " ")
    values = dict(build_args)

    def filled(line: str) -> str:
        variable = r"\$(?:(\w+)|\{(\w+)(?::?-([^}]*))?\})"
        return re.sub(variable, lambda use: values.get(use.group(1) or use.group(2)) or use.group(3) or "", line)

    for line in re.findall(r"(?im)^\s*ARG\s+(.*)", text):
        for name, default in re.findall(r"(\w+)=(\S*)", line):
            values.setdefault(name, filled(default.strip("\"'")))
    return sorted(set(REGISTRY.findall(filled(text))))


def _registries(builder: EnvironmentBuilder) -> List[str]:
    if builder.keys["image"]:
        found = REGISTRY.match(re.sub("^docker://", "", builder.keys["image"]))
        return [found.group(1)] if found else []
    return registries_in(builder.project.text(builder.keys["dockerfile"], "`dockerfile`"), builder.keys["build_args"])


def is_cloud_machine(builder: EnvironmentBuilder) -> bool:
    return os.path.exists(MonitorFiles(builder.spec["root"]).orders)

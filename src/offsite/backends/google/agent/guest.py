"""What a run needs of Google on a machine that offsite made: its shutdown, and its registries."""

import re
import time
from subprocess import PIPE, STDOUT, TimeoutExpired, run
from typing import Dict, List, Optional

from offsite.agent.runs.cloud_machine import CloudMachine
from offsite.shared import agent_log
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import End

from . import deadline
from .monitor_files import MonitorFiles

# The token goes to these hosts only.
REGISTRY = re.compile(r"(?<![\w.@-])([a-z0-9-]+-docker\.pkg\.dev|(?:[a-z]+\.)?gcr\.io)/")
LOGIN_SECONDS = 60
EXPLANATION_SECONDS = 7.0  # longer than the metadata server is waited for


class GoogleMachine(CloudMachine):
    def explain_termination(self, attempt: Attempt) -> Optional[End]:
        """If the machine is shutting down, its monitor is about to say so."""
        monitor, give_up = MonitorFiles(attempt.spec["root"]), time.monotonic() + EXPLANATION_SECONDS
        while monitor.is_running() and not attempt.stop_requested() and time.monotonic() < give_up:
            time.sleep(0.05)
        return attempt.stop_requested()

    def registries(self, image: Optional[str], dockerfile: str, build_args: Dict[str, str]) -> List[str]:
        if not image:
            return registries_in(dockerfile, build_args)
        found = REGISTRY.match(re.sub("^docker://", "", image))
        return [found.group(1)] if found else []

    def log_in(self, registry: str, tool: List[str], env: Dict[str, str]) -> str:
        words = [*tool, "login", "--username=oauth2accesstoken", "--password-stdin", "https://" + registry]
        try:
            token = deadline.token()
            agent_log.hide([token])
            done = run(words, input=token.encode(), stdout=PIPE, stderr=STDOUT, env=env, timeout=LOGIN_SECONDS)
        except (OSError, TimeoutExpired) as error:
            return str(error)
        return done.stdout.decode("utf-8", "replace").strip() or "it failed" if done.returncode else ""

    def image_hint(self, registries: List[str]) -> str:
        if registries:
            return (
                "Check its name, and give the machine's service account roles/artifactregistry.reader "
                "on its repository."
            )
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

"""Runs the user's own kubectl, and explains its failures."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from typing import Any, NamedTuple

from offsite.channel.transports.base import last_lines
from offsite.shared.errors import OffsiteError, UnreachableError, UsageError

Object = dict[str, Any]  # of the Kubernetes API

# What kubectl prints, the error's code, its fact and its hint. The first that matches counts.
FAILURES = (
    (
        r"context .*(was not found|does not exist)|context was not found|current-context (must|is not)|localhost:8080",
        "no_context",
        "kubectl does not know the cluster of {host}.",
        "Set the target's `context` to one that `kubectl config get-contexts` lists, or set KUBECONFIG.",
    ),
    (
        r"Unauthorized|must be logged in|getting credentials|provide credentials",
        "login_needed",
        "The cluster of {host} refused your login.",
        "Log in again, and check that `{kubectl} get pods` works. Your runs do not depend on it.",
    ),
    (
        r"Forbidden\).* cannot \w+ resource",
        "forbidden",
        "You lack a right that offsite needs on {host}.",
        "Check the target's `namespace`. Its administrator can give you the role `edit` there.",
    ),
    (
        r"Error from server \((Forbidden|BadRequest|Invalid|NotFound)\)|is invalid|admission webhook .* denied",
        "refused",
        "The cluster of {host} refused a request.",
        "`offsite run --dry-run` prints the Job. The target's `pod` file can add what the cluster requires.",
    ),
    ("", "unreachable", "There is no connection to {host}.", "Check that `{kubectl} get pods` works."),
)
ANSWERS = ("forbidden", "refused")  # the codes of failures after which it is certain that nothing was done


class Kubectl(NamedTuple):
    host: str  # the target's name
    context: str
    namespace: str
    timeout: float

    @property
    def words(self) -> list[str]:
        options = {"context": self.context, "namespace": self.namespace}
        return ["kubectl", *(f"--{name}={value}" for name, value in options.items() if value)]

    def attempt(self, *words: str, send: Object | None = None) -> subprocess.CompletedProcess[str]:
        pipe = subprocess.PIPE
        try:
            # In a session of its own, since Ctrl-C is for offsite to handle.
            process = subprocess.Popen(
                [*self.words, *words], stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
            )
        except FileNotFoundError:
            raise UsageError("kubectl is not installed.", "", "Install it, and put it on PATH.", "no_kubectl") from None
        try:
            printed = process.communicate(json.dumps(send).encode() if send else b"", self.timeout)
        except subprocess.TimeoutExpired as error:
            _kill(process)
            fact = f"The cluster of {self.host} did not answer within {self.timeout:g} s."
            hint = f"Check that `{' '.join(self.words)} get pods` works, or raise the target's `timeout`."
            said = (error.stderr or b"").decode(errors="replace")
            raise UnreachableError(fact, last_lines(said), hint, "no_answer") from None
        stdout, stderr = (each.decode(errors="replace") for each in printed)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def run(self, *words: str, send: Object | None = None) -> subprocess.CompletedProcess[str]:
        done = self.attempt(*words, send=send)
        if done.returncode:
            raise self.explain(done.stderr)
        return done

    def get(self, *words: str) -> list[Object]:
        """What is not there is left out."""
        found = json.loads(self.run("get", "--output=json", "--ignore-not-found", *words).stdout or "null")
        return [] if found is None else list(found.get("items", [found]))

    def get_if_allowed(self, *words: str) -> list[Object] | None:
        try:
            return self.get(*words)
        except OffsiteError as error:
            if error.code != "forbidden":
                raise
            return None

    def delete(self, *words: str) -> None:
        """Never by force, which would only hide a pod that may still run."""
        self.run("delete", "--wait=false", "--ignore-not-found", *words)

    def explain(self, stderr: str) -> OffsiteError:
        _, code, fact, hint = next(failure for failure in FAILURES if re.search(failure[0], stderr))
        names = {"host": self.host, "kubectl": " ".join(self.words)}
        kind = OffsiteError if code in ANSWERS else UnreachableError
        # kubectl logs each failed try before it sums them up, once for each kind of object.
        lines = (re.sub(r"(?m)^[EWI]\d{4} .*\n", "", stderr) or stderr).splitlines()
        said = last_lines("\n".join(dict.fromkeys(lines)))
        return kind(fact.format(**names), said[-1500:], hint.format(**names), code)


def _kill(process: subprocess.Popen[bytes]) -> None:
    """With its login plugin, which may wait for a browser, and hold the port that the next login needs."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()

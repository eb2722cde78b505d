"""Reaches the agent through `kubectl exec`."""

import re
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from offsite.channel.transports.base import Failure, Transport, last_lines
from offsite.shared.errors import OffsiteError, UnreachableError, UsageError

from .access import NEEDS, access_pod
from .answers import QUESTIONS, Answers, own_name
from .kubectl import Kubectl
from .manifests import CONTAINER, HOME, MOUNT, USER_ID, Manifests, PodSettings

NOT_WRITABLE = "offsite-cannot-write"
_ENTER = '{ [ -d "$HOME" ] || mkdir -m 700 "$HOME" || [ -d "$HOME" ]; } && [ -w "$HOME" ] && exec "$@"'
_ENTER += f'; ls -ldn {MOUNT} "$HOME" >&2 2>/dev/null; id >&2; echo {NOT_WRITABLE} >&2; exit 1'
_POD_HAS_GONE = (
    r"pods .* not found|completed pod|container not found|not running|stopped|exit code 137|task .* not found"
)
START_PATIENCE = 6  # in units of the target's `timeout`
TRUSTED_SECONDS = 5.0  # for which an access pod that has been found is not looked for again


class KubectlExec(Transport):
    """The address is the context, the namespace and the volume. The settings may name a job's `pod` to enter."""

    may_run_image = True
    _found = "", float("-inf")

    def python_hint(self) -> str:
        return f"{NEEDS}. Choose another `image` than {self.settings['image']}, or add Python to it."

    def command(self, words: Sequence[str], *, timeout: float, terminal: bool, prompt: bool) -> list[str]:
        pod, script = self.settings.get("pod"), _ENTER
        if not pod:
            pod, script = self.find_pod(timeout, START_PATIENCE * timeout, lambda _: None), "kill -USR1 1; " + script
        options = ["--stdin", *["--tty"] * terminal, f"--container={CONTAINER}"]
        return [*self.kubectl(timeout).words, "exec", *options, own_name(pod), "--", "sh", "-c", script, "sh", *words]

    def find_pod(self, timeout: float, patience: float, tell: Callable[[str], None]) -> str:
        if not self.may_run_image:
            name, image = self.settings["target"], self.settings["image"]
            fact = f"This project would start a pod with {image}. If you trust it, add --on {name}."
            raise UsageError(fact, code="not_named")
        if time.monotonic() > self._found[1] + TRUSTED_SECONDS:
            self._found = access_pod(self._manifests(timeout), patience, tell), time.monotonic()
        return self._found[0]

    def answer(self, question: str, arguments: Mapping[str, Any], timeout: float) -> object:
        if question not in QUESTIONS:
            return super().answer(question, arguments, timeout)
        return getattr(Answers(self._manifests(timeout)), question)(**arguments)

    def explain(self, host: str, stderr: str) -> Failure:
        self._found = "", float("-inf")
        if NOT_WRITABLE in stderr:
            fact = f"The pods of {host} cannot write to {HOME}, on the claim {self.address[2]}."
            hint = (
                f"They run as user {USER_ID}. In the target's `pod` file, set spec.securityContext.runAsUser to the "
                "volume's owner, or fsGroup if the volume is yours alone. A read-only volume cannot serve."
            )
            said = stderr.partition(NOT_WRITABLE)[0]
            return Failure(UsageError(fact, last_lines(said), hint, "bad_volume"))
        if re.search(_POD_HAS_GONE, stderr):
            fact, hint = f"The pod through which offsite reached {host} has ended.", "Try again."
            error: OffsiteError = UnreachableError(fact, last_lines(stderr), hint, "unreachable")
            return Failure(error, "give_up" if self.settings.get("pod") else "retry")
        return Failure(self.kubectl(0).explain(stderr))

    def describe(self, host: str) -> str:
        return f"{shlex.join(self.kubectl(0).words)}, with the claim {self.address[2]} and {self.settings['image']}"

    def kubectl(self, timeout: float) -> Kubectl:
        return Kubectl(self.settings["target"], self.address[0], self.address[1], timeout)

    def _manifests(self, timeout: float) -> Manifests:
        if missing := [
            key for key, value in (("volume", self.address[2]), ("image", self.settings["image"])) if not value
        ]:
            fact = f"The target {self.settings['target']} has no `{missing[0]}`."
            hint = "Give it a `volume`, which is a PersistentVolumeClaim, and an `image` that has Python."
            raise UsageError(fact, "", hint, "incomplete_target")
        return Manifests(self.kubectl(timeout), self.address[2], cast(PodSettings, self.settings))

"""Runs the pipelines of offsite.toml."""

import contextlib
import sys
from collections.abc import Mapping

from offsite.channel.client import Client
from offsite.channel.reporter import Reporter
from offsite.config.keys import Job, key_types
from offsite.config.values import read_table, split_choices
from offsite.operations.pipelines.run import PipelineRun
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import OffsiteError
from offsite.shared.text import plain

from .arguments import Texts, flags_of, texts_of

INTERRUPTED = 130


class _Printer(Reporter):
    """The steps are processes that print as they go, so the rest is printed in between."""

    def note(self, text: str) -> None:
        print(plain(text), file=sys.stderr, flush=True)

    def output(self, data: bytes) -> None:
        print(data.decode("utf-8", "replace"), end="", flush=True)


def pipeline(
    name: str,
    *,
    skip: Texts | None = None,
    only: Texts | None = None,
    vars: Mapping[str, object] | None = None,
    fresh: bool = False,
    detach: bool = False,
) -> dict[str, str]:
    """Runs the steps of [pipelines.NAME] in order, and raises at the first that fails. The same call continues there.

    Returns the run's name for each job step that it has run. With `detach` it only queues the job steps.
    """
    skipped, chosen = (split_choices(",".join(texts_of(*each))) for each in ((skip, "skip"), (only, "only")))
    values = read_table(flags_of({"vars": vars}), key_types(Job), "Options").get("vars", {})
    with contextlib.closing(Client()) as own:  # it may take days, and would keep other threads from their turns
        run = PipelineRun(Workspace(own), name, skipped, chosen, values, fresh)
        sys.stdout.flush()
        status = run.queue(_Printer()) if detach else run.execute(_Printer())
    if status == INTERRUPTED:
        raise KeyboardInterrupt
    if status:
        fact = f"Step {list(run.begun)[-1]} of {name} failed with exit status {status}."
        raise OffsiteError(fact, "", "Its output says why. The same call continues there.", "step_failed")
    return {step: record["made"][".run"] for step, record in run.begun.items() if ".run" in record["made"]}

"""Why a run has failed, for `show` and for the end of a launch."""

from offsite.operations.reports.details import RunReport, describe
from offsite.operations.runs.find import LocatedRun

from .console import print_fields


def print_cause(run: LocatedRun) -> None:
    """After a run has failed and its message has been printed: what there is to add, on stderr."""
    said = run.status["message"] or ""
    fields = [
        (name, "\n".join(line for line in text.splitlines() if line[:300] not in said))
        for name, text in cause_fields(describe(run))
    ]
    print_fields(fields, to_stderr=True)


def cause_fields(report: RunReport) -> list[tuple[str, str]]:
    if not (cause := report.cause):
        return []
    hints = [("hint", f"{hint.cure}\n(because of: {hint.evidence[0]})") for hint in report.hints or []]
    return [("cause", cause.summary), ("evidence", "\n".join(cause.evidence)), ("cure", cause.cure), *hints]

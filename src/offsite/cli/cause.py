"""Why a run has failed, for `show` and for the end of a launch."""

from offsite.operations.reports.details import describe
from offsite.operations.runs.find import LocatedRun
from offsite.shared.wire import Json

from .console import print_fields


def print_cause(run: LocatedRun) -> None:
    """After a run has failed and its message has been printed: what there is to add, on stderr."""
    report = describe(run)
    said = report["message"] or ""
    fields = [
        (name, "\n".join(line for line in str(text).splitlines() if line[:300] not in said))
        for name, text in cause_fields(report)
    ]
    print_fields(fields, to_stderr=True)


def cause_fields(report: Json) -> list[tuple[str, str]]:
    cause = report["cause"]
    if not cause:
        return []
    fields = [("cause", cause["summary"]), ("evidence", "\n".join(cause["evidence"])), ("cure", cause["cure"])]
    return fields + [("hint", f"{hint['cure']}\n(because of: {hint['evidence'][0]})") for hint in report["hints"]]

"""What `doctor` finds."""

from typing import List, Optional

from offsite.shared.compat import Literal, TypedDict
from offsite.shared.errors import OffsiteError

Severity = Literal["ok", "warning", "fault"]


class Finding(TypedDict):
    check: str
    status: Severity
    detail: str
    cure: Optional[str]


class HostFindings(TypedDict):
    """One entry of `offsite doctor --json`."""

    target: str
    host: Optional[str]  # None for a cloud, and for a target whose keys are wrong
    ok: bool
    checks: List[Finding]


def finding(check: str, status: Severity, detail: str, cure: Optional[str] = None) -> Finding:
    return {"check": check, "status": status, "detail": detail, "cure": None if status == "ok" else cure}


def fault_from(check: str, error: OffsiteError, status: Severity = "fault") -> Finding:
    return finding(check, status, "\n".join(filter(None, [error.fact, error.evidence])), error.hint)

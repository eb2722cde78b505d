"""What `doctor` finds."""

from typing import Optional

from .errors import OffsiteError
from .wire import Json


def finding(check: str, status: str, detail: str, cure: Optional[str] = None) -> Json:
    return {"check": check, "status": status, "detail": detail, "cure": None if status == "ok" else cure}


def fault_from(check: str, error: OffsiteError) -> Json:
    return finding(check, "fault", "\n".join(filter(None, [error.fact, error.evidence])), error.hint)

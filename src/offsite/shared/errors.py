"""Errors that a user can act on. They cross the wire unchanged."""

import errno
from typing import Dict, Optional


class OffsiteError(Exception):
    """The fact, the evidence and the next step. `code` is a stable word for programs."""

    exit_status = 125

    def __init__(self, fact: str, evidence: str = "", hint: str = "", code: str = "") -> None:
        super().__init__(fact)
        self.fact = fact
        self.evidence = evidence.strip()
        self.hint = hint
        self.code = code or "error"

    def __str__(self) -> str:
        return "\n".join(part for part in (self.fact, self.evidence, self.hint) if part)


class UsageError(OffsiteError):
    """The request or the configuration is wrong; trying again cannot help."""

    exit_status = 2


class BusyError(OffsiteError):
    """It cannot happen now, but may later."""

    exit_status = 75


class UnreachableError(OffsiteError):
    """A host or a tool gave no answer, so nothing is known about the outcome."""


_KINDS = (UsageError, BusyError, UnreachableError, OffsiteError)


def encode_error(error: OffsiteError) -> Dict[str, str]:
    kind = next(kind.__name__ for kind in _KINDS if isinstance(error, kind))
    return {"type": kind, "fact": error.fact, "evidence": error.evidence, "hint": error.hint, "code": error.code}


def decode_error(data: Dict[str, str]) -> OffsiteError:
    kind = next((kind for kind in _KINDS if kind.__name__ == data.get("type")), OffsiteError)
    return kind(*(str(data.get(field, "")) for field in ("fact", "evidence", "hint", "code")))


def as_error(error: BaseException) -> OffsiteError:
    """Any exception in the form that a user is shown. On a host, one that offsite did not raise is also logged."""
    if isinstance(error, OffsiteError):
        return error
    from . import agent_log

    agent_log.record(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        hint = "Free some space (`offsite clean`, `offsite rm RUN`), or set `scratch` to a larger disk."
        return OffsiteError("The disk or the quota is full.", str(error), hint, "disk_full")
    if isinstance(error, OSError):
        hint = "Check the path and your rights."
        return OffsiteError("The system refused an operation.", str(error), hint, "os_error")
    return internal_error("".join(agent_log.traceback_of(error)[-2:]), agent_log.current())


def internal_error(evidence: str, log: Optional[str]) -> OffsiteError:
    hint = "Please report this as a bug" + (f", with the traceback in {log} on the host." if log else ".")
    return OffsiteError("offsite failed unexpectedly, through a fault of its own.", evidence, hint, "internal")

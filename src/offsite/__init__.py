"""Run your training command, unchanged, on any GPUs you can reach.

The names in `__all__` are the public API. Every submodule is private.
"""

# The package is imported on every command, so the API is loaded only when it is used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from offsite.api import Run, get, gpus, run, runs
    from offsite.shared.errors import BusyError, OffsiteError, UnreachableError, UsageError

__all__ = ["BusyError", "OffsiteError", "Run", "UnreachableError", "UsageError", "get", "gpus", "run", "runs"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'offsite' has no attribute {name!r}")
    from offsite import api
    from offsite.shared import errors

    return getattr(errors if name.endswith("Error") else api, name)


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]

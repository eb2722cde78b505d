"""Run your training command, unchanged, on any GPUs you can reach.

The names in `__all__` are the public API. Every submodule is private.
"""

# The package is imported on every command, so the API is loaded only when it is used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from offsite.api.executor import Executor
    from offsite.api.functions import get, gpus, run, runs
    from offsite.api.run_object import Run
    from offsite.shared.errors import BusyError, OffsiteError, UnreachableError, UsageError

__all__ = [
    "BusyError",
    "Executor",
    "OffsiteError",
    "Run",
    "UnreachableError",
    "UsageError",
    "get",
    "gpus",
    "run",
    "runs",
]
_MODULES = {
    "api.executor": ("Executor",),
    "api.functions": ("get", "gpus", "run", "runs"),
    "api.run_object": ("Run",),
    "shared.errors": ("BusyError", "OffsiteError", "UnreachableError", "UsageError"),
}


def __getattr__(name: str) -> object:
    import importlib

    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"offsite.{module}"), name)
    raise AttributeError(f"module 'offsite' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]

"""Run your training command, unchanged, on any GPUs you can reach.

    run = offsite.run("python train.py", on="lab", gpus=1).wait()
    run.metrics(), run.pull()

The names in `__all__` are the public API. Every submodule is private. `offsite help python` is the manual.
"""

# The package is imported on every command, so the API is loaded only when it is used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from offsite.api.comparing import Comparison, compare, diff
    from offsite.api.executor import Executor
    from offsite.api.files import pull, push
    from offsite.api.finding import get, get_sweep, gpus, runs, usage, wait
    from offsite.api.launching import hold, plan, run, sweep
    from offsite.api.pipelines import pipeline
    from offsite.api.run_object import Run
    from offsite.api.sweep_object import Sweep
    from offsite.shared.errors import BusyError, OffsiteError, UnreachableError, UsageError
else:  # out of a type checker's sight, so that it reports a misspelt name

    def __getattr__(name):
        import importlib

        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"offsite.{module}"), name)
        raise AttributeError(f"module 'offsite' has no attribute {name!r}")


__all__ = [
    "BusyError",
    "Comparison",
    "Executor",
    "OffsiteError",
    "Run",
    "Sweep",
    "UnreachableError",
    "UsageError",
    "compare",
    "diff",
    "get",
    "get_sweep",
    "gpus",
    "hold",
    "pipeline",
    "plan",
    "pull",
    "push",
    "run",
    "runs",
    "sweep",
    "usage",
    "wait",
]
_MODULES = {
    "api.comparing": ("Comparison", "compare", "diff"),
    "api.executor": ("Executor",),
    "api.files": ("pull", "push"),
    "api.finding": ("get", "get_sweep", "gpus", "runs", "usage", "wait"),
    "api.launching": ("hold", "plan", "run", "sweep"),
    "api.pipelines": ("pipeline",),
    "api.run_object": ("Run",),
    "api.sweep_object": ("Sweep",),
    "shared.errors": ("BusyError", "OffsiteError", "UnreachableError", "UsageError"),
}


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]

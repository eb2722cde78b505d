"""Run as a script: `entry.py MODULE ARGUMENTS...` calls that module's `main(arguments)`.

It is always read from its source, also by boot.py, so it works whatever has become of the agent's bytecode.
"""

import gc
import importlib
import os
import sys
from importlib.machinery import SourceFileLoader
from typing import Any


def survive_damaged_bytecode() -> None:
    """On a nearly full disk Python can cache half of a .pyc file, and then never imports that module again."""
    get_cached_code = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> Any:
        try:
            return get_cached_code(loader, name)
        except (EOFError, ValueError, TypeError):
            import contextlib
            from importlib.util import cache_from_source

            with contextlib.suppress(OSError):
                os.unlink(cache_from_source(loader.path))
            return loader.source_to_code(loader.get_data(loader.path), loader.path)

    SourceFileLoader.get_code = get_code  # type: ignore[assignment,method-assign]


def main(module: str, *arguments: str) -> None:
    gc.set_threshold(50000)  # as in boot.py
    survive_damaged_bytecode()
    cached = os.path.abspath(os.path.join(__file__, "../../.."))  # this is ROOT/agent/HASH/offsite/agent/entry.py
    sys.path.insert(0, cached)
    from offsite.shared import agent_log, host, processes

    host.restore_variables()
    name = module.rpartition(".")[2]
    has_reader = name == "exec_server"  # the client reads its stderr
    agent_log.start(os.path.dirname(os.path.dirname(cached)), name)
    if not has_reader:
        agent_log.take_stderr()
    processes.show_signs_of_life()
    try:
        status = importlib.import_module(module).main(list(arguments))
        getattr(gc, "freeze", lambda: None)()  # or a batch job would end by looking through all its modules for garbage
        sys.exit(status)
    except Exception as error:
        from offsite.agent.lifecycle import crashes

        crashes.record(error, [name, *arguments])
        if has_reader:
            raise
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])

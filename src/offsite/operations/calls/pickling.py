"""Writes a function and its calls as the files that shared/calls/runner.py reads."""

import functools
import inspect
import io
import linecache
import numbers
import pickle
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from offsite.operations.inputs.call_files import CallFiles
from offsite.shared.calls.runner import PROTOCOL, PYTHON
from offsite.shared.errors import UsageError
from offsite.shared.text import format_size

LONGEST_SETTING = 80


class Call(NamedTuple):
    arguments: Sequence[object]
    keywords: Mapping[str, object]
    settings: dict[str, str]  # what `ps` and `compare` show of it


def call_of(function: Callable[..., object], arguments: Sequence[object], keywords: Mapping[str, object]) -> Call:
    """Its settings are the arguments that are numbers or short texts."""
    try:
        bound = inspect.signature(function).bind_partial(*arguments, **keywords).arguments
    except (TypeError, ValueError):  # it has no signature, or the job will say what is wrong
        bound = {}
    plain = {key: value for key, value in {**bound, **keywords}.items() if isinstance(value, numbers.Real | str)}
    texts = {key: str(value) for key, value in plain.items() if not isinstance(value, int) or abs(value) < 10**40}
    return Call(arguments, keywords, {k: v for k, v in texts.items() if len(v) <= LONGEST_SETTING and v.isprintable()})


def name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")[:80] or "call"


def write_calls(
    files: CallFiles, function: object, calls: Sequence[Call], root: Path, limit: int, package: types.ModuleType | None
) -> None:
    """`root` is the project's."""
    writer = _Writer(files.folder, limit)
    writer.write("function", function, f"The function {name_of(function)}")
    for number, call in enumerate(calls):
        subject = f"An argument of call {number}" if len(calls) > 1 else "An argument"
        writer.write(str(number), (tuple(call.arguments), dict(call.keywords)), subject)
    if package:
        files.add_package(package)
    about = {
        "python": PYTHON if writer.code_files else None,
        "needs_cloudpickle": writer.needs_cloudpickle or bool(package),  # which puts ours before the host's
        "sources": {name: lines for name in writer.code_files if (lines := linecache.getlines(name))},
        "path": _import_folders(root),
    }
    (files.folder / "about").write_bytes(pickle.dumps(about, PROTOCOL))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, code_files: set[str]) -> None:
        super().__init__(file, PROTOCOL)
        self.code_files = code_files

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, types.CodeType):
            self.code_files.add(value.co_filename)
            # cloudpickle drops the file's name, and a traceback would then show neither that nor the lines.
            make, fields = self.dispatch_table[types.CodeType](value)
            return make, tuple(value.co_filename if field == "<dynamic-code>" else field for field in fields)
        return super().reducer_override(value)


class _Writer:
    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit, self.size = folder, limit, 0
        self.code_files: set[str] = set()  # of the bytecode, which only the same version of Python can run
        self.needs_cloudpickle = False

    def write(self, name: str, value: object, subject: str) -> None:
        buffer = io.BytesIO()
        try:
            _Pickler(buffer, self.code_files).dump(value)
        except Exception as error:
            hint = "Make such things inside the function. One from a script or notebook also takes the globals it uses."
            evidence = f"{type(error).__name__}: {error}"
            raise UsageError(f"{subject} cannot be pickled.", evidence, hint, "cannot_pickle") from error
        data = buffer.getvalue()
        self.size += len(data)
        if self.size > self.limit:
            fact = f"The function and its arguments are over the limit of {format_size(self.limit)}."
            hint = "Pass the path of a file that the `data` key names, or raise `snapshot_limit`."
            raise UsageError(fact, f"{subject} is {format_size(len(data))}.", hint, "snapshot_limit")
        self.needs_cloudpickle |= b"cloudpickle" in data
        (self.folder / name).write_bytes(data)


def _import_folders(root: Path) -> list[str]:
    """Those of the project from which this process imports. An editable install need not be on sys.path."""
    specs = (
        inspect.getattr_static(module, "__spec__", None) for name, module in [*sys.modules.items()] if "." not in name
    )
    own = [spec for spec in specs if spec and spec.has_location and "." not in spec.name and str(root) in spec.origin]
    loaded = [Path(spec.origin).parents[bool(spec.submodule_search_locations)] for spec in own]
    top, installed = root.resolve(), [Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix)]
    installed = [prefix for prefix in installed if not top.is_relative_to(prefix)]
    folders = (
        folder.relative_to(top)
        for folder in (Path(str(each)).resolve() for each in dict.fromkeys([*sys.path, *loaded]))
        if folder.is_relative_to(top) and not any(map(folder.is_relative_to, installed))
    )
    return list(dict.fromkeys(each.as_posix() for each in folders if "site-packages" not in each.parts))

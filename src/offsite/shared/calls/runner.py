"""Makes one call, in the job's own Python, and leaves its outcome. It travels with the calls, without offsite.

An outcome is a line with a Python literal, and then a pickle. So a reader learns how the call went without unpickling.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# `pickle` and `json` would double the time that a short call takes. PyPy has only the former.
pickle = __import__("_pickle" if sys.implementation.name == "cpython" else "pickle")

HERE = os.path.dirname(os.path.abspath(__file__))
PYTHON = f"{sys.implementation.name} {sys.version_info[0]}.{sys.version_info[1]}"
PROTOCOL = 4  # the newest that Python 3.6 has


_loaded: "list[tuple[Callable[..., object], list[object], dict[str, object]]]" = []
_defined: "dict[str, object]" = {}


# This is the job's `__main__`, so its names must not hide those of the user's script.
def _main() -> int:
    if sys.argv[1:] and sys.argv[1].isdigit():  # Lightning starts a further rank by running sys.argv again
        os.environ["OFFSITE_CALL"] = sys.argv[1]
    del sys.argv[1:], sys.path[: sys.path[0] == HERE or os.path.realpath(HERE) == sys.path[0]]
    outcome, process = _Outcome(), os.getpid()
    try:
        about = pickle.loads(_read("about"))
        if about["python"] not in (None, PYTHON):
            outcome.write({"kind": "other_python", "python": PYTHON, "wanted": about["python"]})
            sys.exit(f"This call holds code for {about['python']}, but the job's Python is {PYTHON}.")
        _prepare(about["path"], about["sources"], about["needs_cloudpickle"])
        function, arguments, keywords = _load()
        if about["python"]:
            globals()["__getattr__"] = _defined_by_script
        value = function(*arguments, **keywords)
        if outcome.is_leader and os.getpid() == process:
            outcome.write_value(value)
    except BaseException as error:
        import traceback

        frames = error.__traceback__ and error.__traceback__.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        if os.getpid() == process:
            outcome.write_error(error, text)
        if isinstance(error, SystemExit):
            raise
        sys.stderr.write(text)
        return 1
    return 0


def _read(name: str) -> bytes:
    with open(os.path.join(HERE, os.path.basename(HERE), name), "rb") as file:
        return file.read()


def _load() -> "tuple[Callable[..., object], list[object], dict[str, object]]":
    if not _loaded:
        os.environ["OFFSITE_LOADING_CALL"] = "1"
        try:
            function = pickle.loads(_read("function"))
            arguments, keywords = pickle.loads(_read(os.environ["OFFSITE_CALL"]))
        finally:
            del os.environ["OFFSITE_LOADING_CALL"]
        _loaded.append((function, arguments, keywords))
    return _loaded[0]


def _defined_by_script(name: str) -> object:
    """`multiprocessing` and `torch.save` look for the script's functions and classes in `__main__`.

    They came by value, somewhere inside the call, so only the garbage collector has a list of them.
    """
    if not name.startswith("__") and "OFFSITE_LOADING_CALL" not in os.environ:
        if not _defined:
            import gc

            _load()  # which a process that was spawned has yet to do
            gc.collect()  # cloudpickle makes a spare copy of a class that both the function and an argument use
            code = [each for each in gc.get_objects() if issubclass(type(each), (type, type(_load)))]
            _defined.update({each.__qualname__: each for each in code if getattr(each, "__module__", "") == "__main__"})
        if name in _defined:
            return _defined[name]
    raise AttributeError(f"Neither the call's function nor its arguments use a {name!r} of the script.")


def _prepare(path: "list[str]", sources: "dict[str, list[str]]", needs_cloudpickle: bool) -> None:
    sys.path[:0] = [os.path.normpath(os.path.join(os.environ["OFFSITE_WORK_DIR"], folder)) for folder in path]
    # A pickle names cloudpickle's private functions, so it needs the version that wrote it.
    if sys.version_info >= (3, 8):
        sys.path.insert(0 if needs_cloudpickle else len(sys.path), os.path.join(HERE, "packages"))
    if sources:  # for tracebacks, and for compilers such as torch.jit
        import linecache

        linecache.cache.update({name: (0, None, lines, name) for name, lines in sources.items()})


class _Outcome:
    """Only the first rank gives the value. Of exceptions, the first to be written stands."""

    def __init__(self) -> None:
        run_id, attempt, node = os.environ["OFFSITE_ATTEMPT_ID"].split(".")
        self.attempt = int(attempt)
        self.path = os.path.join(os.environ["OFFSITE_OUTPUT_DIR"], f"offsite-result-{run_id}.pickle")
        self.is_leader = node == os.environ.get("LOCAL_RANK", "0") == "0"

    def write_value(self, value: object) -> None:
        try:
            data, python = _dumps(value)
        except Exception as error:
            raise pickle.PicklingError(f"The function returned, but its result cannot be pickled: {error}") from None
        self.write({"kind": "value", "python": python}, data)

    def write_error(self, error: BaseException, text: str) -> None:
        try:
            data, python = _dumps(error) if isinstance(error, Exception) else (b"", None)
        except Exception:
            data, python = b"", None
        if not self._has_failed():
            summary = f"{type(error).__name__}: {error}"[:1000]
            self.write({"kind": "error", "python": python, "summary": summary, "traceback": text[-(2**16) :]}, data)

    def write(self, header: "dict[str, object]", data: bytes = b"") -> None:
        draft = f"{self.path}.{os.urandom(4).hex()}.tmp"
        os.makedirs(os.path.dirname(draft), exist_ok=True)
        with open(draft, "wb") as file:
            file.write(ascii({**header, "attempt": self.attempt, "size": len(data)}).encode() + b"\n")
            file.write(data)
        os.replace(draft, self.path)

    def _has_failed(self) -> bool:
        from ast import literal_eval

        try:
            with open(self.path, "rb") as file:
                header = literal_eval(file.readline().decode())
            return bool(header["attempt"] == self.attempt and header["kind"] != "value")
        except (OSError, ValueError, SyntaxError):
            return False


def _dumps(value: object) -> "tuple[bytes, str | None]":
    """And the Python that is needed to load it, if it may hold code."""
    globals().pop("__getattr__", None)  # the reader may be another script, so those go back by value
    try:
        return pickle.dumps(value, PROTOCOL), None
    except (pickle.PicklingError, AttributeError, TypeError):
        if sys.version_info < (3, 8):
            raise
    import cloudpickle

    return cloudpickle.dumps(value, PROTOCOL), PYTHON


if __name__ == "__main__":
    sys.exit(_main())
if __name__ == "__mp_main__":  # in a process that `multiprocessing` has spawned
    globals()["__getattr__"] = _defined_by_script

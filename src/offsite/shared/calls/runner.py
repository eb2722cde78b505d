"""Makes one call, in the job's own Python, and leaves its outcome. It travels with the calls, without offsite.

An outcome is a line with a Python literal, and then a pickle. So a reader learns how the call went without unpickling.
"""

import os
import sys

# `pickle` and `json` would double the time that a short call takes. PyPy has only the former.
pickle = __import__("_pickle" if sys.implementation.name == "cpython" else "pickle")

HERE = os.path.dirname(os.path.abspath(__file__))
PYTHON = f"{sys.implementation.name} {sys.version_info[0]}.{sys.version_info[1]}"
PROTOCOL = 4  # the newest that Python 3.6 has


def main() -> int:
    # Lightning starts a further rank by running sys.argv again.
    if "OFFSITE_CALL" not in os.environ or "LOCAL_RANK" not in os.environ:
        os.environ["OFFSITE_CALL"] = sys.argv[1]
    del sys.argv[1:], sys.path[: sys.path[0] == HERE or os.path.realpath(HERE) == sys.path[0]]
    outcome, process = Outcome(), os.getpid()
    try:
        about = pickle.loads(_read("about"))
        if about["python"] not in (None, PYTHON):
            outcome.write({"kind": "other_python", "python": PYTHON, "wanted": about["python"]})
            sys.exit(f"This call holds code for {about['python']}, but the job's Python is {PYTHON}.")
        _prepare(about["path"], about["sources"], about["needs_cloudpickle"])
        function = pickle.loads(_read("function"))
        arguments, keywords = pickle.loads(_read(os.environ["OFFSITE_CALL"]))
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


def _prepare(path: "list[str]", sources: "dict[str, list[str]]", needs_cloudpickle: bool) -> None:
    sys.path[:0] = [os.path.normpath(os.path.join(os.environ["OFFSITE_WORK_DIR"], folder)) for folder in path]
    # A pickle names cloudpickle's private functions, so it needs the version that wrote it.
    if sys.version_info >= (3, 8):
        sys.path.insert(0 if needs_cloudpickle else len(sys.path), os.path.join(HERE, "packages"))
    if sources:  # for tracebacks, and for compilers such as torch.jit
        import linecache

        linecache.cache.update({name: (0, None, lines, name) for name, lines in sources.items()})


class Outcome:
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
    try:
        return pickle.dumps(value, PROTOCOL), None
    except (pickle.PicklingError, AttributeError, TypeError):
        if sys.version_info < (3, 8):
            raise
    import cloudpickle

    return cloudpickle.dumps(value, PROTOCOL), PYTHON


if __name__ == "__main__":
    sys.exit(main())

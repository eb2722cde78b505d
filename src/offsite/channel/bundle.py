"""The agent's source, as it is sent to hosts."""

import contextlib
import functools
import hashlib
import importlib.util
import json
import os
import zlib
from collections.abc import Iterator

from offsite.shared import host
from offsite.shared.errors import UsageError

# Anything older cannot even parse the loader, and Python 2 has already refused its options.
LOADER_CODE = "import sys;exec(eval(sys.stdin.buffer.readline()))"
_VERSION_CHECK = f"import sys\nif sys.version_info < (3, 6): sys.exit({host.NO_PYTHON!r})\n"


class Bundle:
    """shared/, agent/ and each back end's agent/. Another package's becomes offsite/backends/KIND/agent/."""

    def __init__(self, kind: str = "", package: str | None = None) -> None:
        top = host.agent_folder()
        parts = ["shared", "agent", *(f"backends/{name}/agent" for name in os.listdir(f"{top}/backends"))]
        folders = {f"offsite/{part}": f"{top}/{part}" for part in parts}
        if package:
            folders[f"offsite/backends/{kind}/agent"] = package_folder(package)
        self.sources = dict(sorted(file for name, folder in folders.items() for file in _sources(name, folder)))
        digest = hashlib.sha256()
        for name, source in self.sources.items():
            digest.update(f"{name} {len(source)}\n".encode())
            digest.update(source)
        self.hash = digest.hexdigest()[:16]
        loader = self.sources["offsite/agent/boot.py"].decode()
        in_container = self.sources["offsite/shared/rented/login.py"].decode()  # compiled only where it is needed
        self.loader_line = ascii(f"{_VERSION_CHECK}IN_CONTAINER={in_container!a}\nexec({loader!a})").encode() + b"\n"

    @functools.cached_property
    def packed(self) -> bytes:
        return zlib.compress(json.dumps({name: source.decode() for name, source in self.sources.items()}).encode())


def package_folder(package: str) -> str:
    """Raises if it is not there: an agent without a back end's scheduler would train on its login node."""
    with contextlib.suppress(ImportError):
        if (spec := importlib.util.find_spec(package)) and spec.origin and spec.submodule_search_locations:
            return os.path.dirname(spec.origin)
    fact = f"A back end's `agent_package`, {package}, is not an installed package."
    raise UsageError(fact, "", "Upgrade that back end, or uninstall it.", "bad_backend")


def _sources(package: str, top: str) -> Iterator[tuple[str, bytes]]:
    for folder, subfolders, names in os.walk(top):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        prefix = package + folder[len(top) :].replace(os.sep, "/")
        for name in names:
            if name.endswith(".py"):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    yield f"{prefix}/{name}", file.read().replace(b"\r\n", b"\n")
    while os.path.isdir(top) and (package := package.rpartition("/")[0]):
        yield f"{package}/__init__.py", b""  # the real one is the client's

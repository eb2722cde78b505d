"""The agent's source, as it is sent to hosts."""

import functools
import hashlib
import json
import os
import zlib

from offsite.shared import host

# Anything older cannot even parse the loader, and Python 2 has already refused its options.
LOADER_CODE = "import sys;exec(eval(sys.stdin.buffer.readline()))"
_VERSION_CHECK = f"import sys\nif sys.version_info < (3, 6): sys.exit({host.NO_PYTHON!r})\n"


@functools.cache
def _sources() -> dict[str, bytes]:
    top = host.agent_folder()
    backends = [f"backends/{name}/agent" for name in os.listdir(f"{top}/backends")]
    found: dict[str, bytes] = {}
    for part in ("shared", "agent", *backends):
        for folder, subfolders, names in os.walk(f"{top}/{part}"):
            subfolders[:] = [name for name in subfolders if name != "__pycache__"]
            prefix = "offsite/" + folder[len(top) + 1 :].replace(os.sep, "/")
            for name in names:
                if name.endswith(".py"):
                    with open(os.path.join(folder, name), "rb", buffering=0) as file:
                        found[f"{prefix}/{name}"] = file.read().replace(b"\r\n", b"\n")
            while prefix := prefix.rpartition("/")[0]:
                found.setdefault(f"{prefix}/__init__.py", b"")  # the real one belongs to the client
    return dict(sorted(found.items()))


@functools.cache
def agent_hash() -> str:
    digest = hashlib.sha256()
    for name, source in _sources().items():
        digest.update(f"{name} {len(source)}\n".encode())
        digest.update(source)
    return digest.hexdigest()[:16]


@functools.cache
def packed_agent() -> bytes:
    return zlib.compress(json.dumps({name: source.decode() for name, source in _sources().items()}).encode())


def loader_line() -> bytes:
    return ascii(f"{_VERSION_CHECK}exec({_sources()['offsite/agent/boot.py'].decode()!a})").encode() + b"\n"

"""The first code to run on a host, sent as one line. Finds the agent in the cache or asks for it, then serves.

It repeats a little of wire.py and paths.py, which are not there yet.
"""

import gc
import importlib
import json
import os
import struct
import sys
from importlib.machinery import ModuleSpec
from typing import Any, Callable, Dict, List, Optional, Tuple, cast


def read_frame() -> Tuple[Dict[str, Any], bytes]:
    head = sys.stdin.buffer.read(8)
    if len(head) < 8:
        sys.exit(0)
    text_length, blob_length = struct.unpack("!II", head)
    return json.loads(sys.stdin.buffer.read(text_length).decode()), sys.stdin.buffer.read(blob_length)


def line_for_client(hello: Dict[str, Any], word: str) -> bytes:
    return f"\n{hello['marker']} {word}\n".encode()


def tell_client(hello: Dict[str, Any], word: str) -> None:
    os.write(1, line_for_client(hello, word))


def find_root(path: str) -> str:
    if "$" in os.path.expandvars(path):
        import subprocess

        listing = subprocess.check_output(["bash", "-lc", "printf '\\0'; env -0"], stdin=subprocess.DEVNULL)
        for name, _, value in (os.fsdecode(entry).partition("=") for entry in listing.split(b"\0")[1:]):
            if name and name in path:
                os.environ.setdefault(name, value)
        if "$" in os.path.expandvars(path):
            sys.exit("a variable in root = " + path + " is not set on the host")
    return os.path.normpath(os.path.join(os.path.expanduser("~"), os.path.expanduser(os.path.expandvars(path))))


def check_private(folder: str, ignores_modes: Optional[Callable[[str], bool]]) -> None:
    """Code is run from under the root, so nobody else may be able to put any there."""
    status = os.stat(folder)
    is_open = status.st_mode & 0o002 and not status.st_mode & 0o1000 and not (ignores_modes and ignores_modes(folder))
    if status.st_uid not in (os.getuid(), 0) or is_open:
        sys.exit("other users can write to " + folder + "; choose another `root`, or run chmod o-w on it")


def install(folder: str, sources: Dict[str, str], goes_on: Callable[[], None] = lambda: None) -> None:
    import shutil

    draft = folder + "." + os.urandom(4).hex()
    mask = os.umask(0o077)
    try:
        for name, source in sources.items():
            path = os.path.join(draft, name)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                file.write(source.encode())
                file.flush()
                os.fsync(file.fileno())
            goes_on()  # on a slow disk, all the files together take longer than the client waits
        os.rename(draft, folder)
    finally:
        os.umask(mask)
        shutil.rmtree(draft, ignore_errors=True)


def use_installed(folder: str) -> None:
    if folder in sys.path:
        return
    entry: Dict[str, Any] = {"__name__": "entry"}
    with open(os.path.join(folder, "offsite/agent/entry.py"), "rb") as file:
        exec(file.read(), entry)
    entry["survive_damaged_bytecode"]()
    sys.path.insert(0, folder)


class FromMemory:
    """Lets a dry run change nothing, and lets `ps` and `rm` work on a full disk."""

    def __init__(self, folder: str, sources: Dict[str, str]) -> None:
        self.folder = folder
        self.sources = sources

    def find_spec(self, name: str, *_: Any) -> Optional[ModuleSpec]:
        for path in (name.replace(".", "/") + ending for ending in (".py", "/__init__.py")):
            if path in self.sources:
                return ModuleSpec(name, cast(Any, self), origin=path, is_package=path.endswith("__init__.py"))
        return None

    def create_module(self, _: Any) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        module.__file__ = os.path.join(self.folder, module.__spec__.origin)
        exec(compile(self.sources[module.__spec__.origin], module.__file__, "exec"), module.__dict__)


def wait_as_spare(offer: Dict[str, Any]) -> Dict[str, Any]:
    """Returns the hello of the command that takes this channel. What `main` checks is checked only then."""
    if "OFFSITE_LOGIN_PATH" in os.environ or "$" in os.path.expandvars(offer["root"]):
        sys.exit(offer["declined"])  # their variables come from more places than a spare can watch
    root = find_root(offer["root"])
    folder = os.path.join(root, "agent", offer["agent"])
    for each in (root, os.path.dirname(folder), folder):
        check_private(each, None)
    use_installed(folder)
    wait = importlib.import_module("offsite.agent.spare").wait
    hello: Dict[str, Any] = wait(offer, lambda: read_frame()[0], lambda hello: tell_client(hello, "busy"))
    return hello


def main() -> None:
    gc.set_threshold(50000)  # imports and long lists of files make many objects, and no garbage
    hello, _ = read_frame()
    is_spare = "spare" in hello
    if is_spare:
        hello = wait_as_spare(hello)
    rented: Dict[str, Any] = {}
    if "OFFSITE_LOGIN_PATH" in os.environ:
        exec(globals()["IN_CONTAINER"], rented)  # shared/rented/login.py, which the client sends with this file
        hello["root"] = rented["arrive"](hello["root"], hello["cache"])
    hello["root"] = find_root(hello["root"])
    folder = os.path.join(hello["root"], "agent", hello["agent"])
    for existing in filter(os.path.isdir, (hello["root"], os.path.dirname(folder), folder)):
        check_private(existing, rented.get("ignores_modes"))
    early: List[Tuple[Dict[str, Any], bytes]] = []
    if not os.path.isdir(folder):
        import zlib

        tell_client(hello, "send")
        # Requests do not wait for the greeting, so some may come before the agent does.
        while not early or "agent" not in early[-1][0]:
            early.append(read_frame())
        sources = json.loads(zlib.decompress(early.pop()[1]).decode())
        try:
            if hello["cache"]:
                install(folder, sources, lambda: tell_client(hello, "busy"))
        except OSError as error:
            if not os.path.isdir(folder):
                hello["cache_error"] = [error.errno, error.strerror, hello["root"]]
    if os.path.isdir(folder):
        use_installed(folder)
    else:
        sys.meta_path.insert(0, FromMemory(folder, sources))
    server = importlib.import_module("offsite.agent.requests.server")
    if not is_spare:
        tell_client(hello, "ready")
    server.main(sys.stdin.buffer, early, hello, line_for_client(hello, "ready") if is_spare else b"")


if __name__ == "__main__":
    main()

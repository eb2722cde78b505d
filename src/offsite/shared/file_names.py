"""A file's name is the same bytes on every machine, whatever the locale says that they mean.

Listings hold those bytes read as UTF-8. The agent and the command line read all names so. A program that imports
offsite may run under another locale, and there the two spellings differ.
"""

import os
import sys

_IS_UTF8 = sys.getfilesystemencoding() == "utf-8"


def listed_name(name: str) -> str:
    """A name that this Python got from the system, as a listing holds it."""
    return name if _IS_UTF8 else os.fsencode(name).decode("utf-8", "surrogateescape")


def system_name(name: str) -> str:
    """The reverse."""
    return name if _IS_UTF8 else os.fsdecode(name.encode("utf-8", "surrogateescape"))


def switch_to_utf8() -> None:
    """For the agent under Python 3.6 on a host that lacks C.UTF-8, such as CentOS 7. Later Pythons do it themselves."""
    import ctypes

    def encode(name: str) -> bytes:
        return str.encode(name, "utf-8", "surrogateescape")

    def decode(name: bytes) -> str:
        return name.decode("utf-8", "surrogateescape")

    strdup = ctypes.CDLL(None).strdup
    strdup.restype = ctypes.c_void_p
    ctypes.c_void_p.in_dll(ctypes.pythonapi, "Py_FileSystemDefaultEncoding").value = strdup(b"utf-8")
    # These have kept the encoding that Python started with.
    vars(os.environ).update(encodekey=encode, encodevalue=encode, decodekey=decode, decodevalue=decode)
    vars(os).update(
        fsencode=lambda name: name if isinstance(name, bytes) else encode(os.fspath(name)),
        fsdecode=lambda name: decode(name) if isinstance(name, bytes) else os.fspath(name),
    )
    sys.argv[:] = [decode(encode(word)) for word in sys.argv]

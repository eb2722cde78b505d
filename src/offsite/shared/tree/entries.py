"""What a tree is: entries by relative path, written with `/` on every system."""

import errno
import hashlib
import itertools
import json
import os
import re
import stat
from typing import IO, Any, Callable, Dict, Iterable, Iterator, List, NamedTuple, Optional, Set, Tuple, TypeVar

from offsite.shared.errors import OffsiteError
from offsite.shared.file_names import listed_name, system_name

FILE, PROGRAM, LINK, FOLDER = "f", "x", "l", "d"
FILES = (FILE, PROGRAM)
CHUNK = 2**18
STAGING = ".offsite-partial"
OUTPUT_LOCK = ".offsite-lock"
ROWS_PER_ITEM = 2000


class Entry(NamedTuple):
    """`content` is a link's target, or a file's SHA-256 where that is known. `mtime` is in nanoseconds."""

    kind: str
    size: int = 0
    mtime: int = 0
    content: str = ""


Tree = Dict[str, Entry]
Listing = Iterable[Tuple[str, Entry]]  # a tree that may still be on its way
Row = Tuple[str, str, int, int, str]  # a path and its entry, as they are sent and stored
Value = TypeVar("Value")

_BAD_STEPS = frozenset({"", ".", "..", STAGING})


def refusal(evidence: object) -> OffsiteError:
    hint = "Nothing was written for it. Check the other machine."
    return OffsiteError("The other side sent an unsafe or malformed file.", repr(evidence)[:200], hint, "protocol")


def checked(row: Any) -> Tuple[str, Entry]:
    """A row from the other side, which may hold anything."""
    try:
        path, kind, size, mtime, content = row
        if _BAD_STEPS.isdisjoint(path.lower().split("/")) and b"\0" not in os.fsencode(system_name(path + content)):
            return path, checked_entry(kind, size, mtime, content)
    except (TypeError, ValueError, AttributeError):
        pass
    raise refusal(row)


def checked_entry(kind: str, size: int, mtime: int, content: str) -> Entry:
    typed = type(size) is int and type(mtime) is int and type(content) is str
    if typed and kind in (FILE, PROGRAM, LINK, FOLDER) and size >= 0 and abs(mtime) < 2**63:
        return Entry(kind, size, mtime, content)
    raise refusal([kind, size, mtime, content])


def in_batches(values: Iterable[Value]) -> Iterator[List[Value]]:
    rest = iter(values)
    return iter(lambda: list(itertools.islice(rest, ROWS_PER_ITEM)), [])


def listing_packets(listing: Listing) -> Iterator[Tuple[List[Row], bytes]]:
    return ((batch, b"") for batch in in_batches((path, *entry) for path, entry in listing))


def read_listing(packets: Iterable[Tuple[List[Row], bytes]]) -> Listing:
    return (checked(row) for rows, _ in packets for row in rows)


def read_tree(packets: Iterable[Tuple[List[Row], bytes]]) -> Tree:
    return dict(read_listing(packets))


def parents(path: str) -> Iterator[str]:
    """The folders above a path, outermost first."""
    end = path.find("/", 1)
    while end > 0:
        yield path[:end]
        end = path.find("/", end + 1)


def folders_above(paths: Iterable[str]) -> Set[str]:
    return {folder for own in {path[: path.rfind("/") + 1] for path in paths} for folder in parents(own)}


def status_of(location: str) -> Optional[os.stat_result]:
    try:
        return os.lstat(location)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ):
            return None
        raise


def entry_of(location: str, status: os.stat_result) -> Optional[Entry]:
    """None for a socket, a pipe or a device."""
    mode = status.st_mode
    if stat.S_ISREG(mode):
        return Entry(PROGRAM if mode & 0o100 else FILE, status.st_size, status.st_mtime_ns)
    if stat.S_ISLNK(mode):
        return Entry(LINK, 0, status.st_mtime_ns, listed_name(os.readlink(location)).replace(os.sep, "/"))
    return Entry(FOLDER) if stat.S_ISDIR(mode) else None


def mode_of(entry: Entry) -> int:
    """For a new file, before the umask."""
    return 0o777 if entry.kind == PROGRAM else 0o666


def stays_inside(path: str, target: str) -> bool:
    """Whether a link leads nowhere outside its tree, given that the same holds for the tree's other links."""
    steps = [step for step in target.split("/") if step not in ("", ".")]
    climbs = steps.count("..")
    # A later `..` would climb out of wherever an earlier link led.
    return not target.startswith("/") and climbs <= path.count("/") and ".." not in steps[climbs:]


def scan(
    folder: str,
    problems: Dict[str, str],
    prefix: str = "",
    leave_out: Optional[Callable[[str, str, Entry], bool]] = None,
    follow: bool = False,
) -> Iterator[Tuple[str, Entry]]:
    """Files, links and empty folders. `follow` reads through the links that lead out of the folder."""
    top = os.path.join(os.path.realpath(folder), "")
    pending: List[Tuple[str, str, Tuple[str, ...]]] = [(folder, prefix, (top,))]
    while pending:
        location, above, entered = pending.pop()
        empty = True
        try:
            for item in os.scandir(location):
                empty = False
                path, through = above + listed_name(item.name), entered
                try:
                    entry = entry_of(item.path, item.stat(follow_symlinks=False))
                except FileNotFoundError:
                    continue
                if entry and entry.kind == LINK and follow and os.path.exists(item.path):
                    real = os.path.join(os.path.realpath(item.path), "")
                    portable = len(entered) == 1 and stays_inside(path[len(prefix) :], entry.content)
                    if not (portable and real.startswith(top)) and not any(e.startswith(real) for e in entered):
                        entry, through = entry_of(item.path, os.stat(item.path)), (*entered, real)
                if not entry or item.name.lower() == STAGING or (leave_out and leave_out(path, item.path, entry)):
                    continue
                if entry.kind == FOLDER:
                    pending.append((item.path, path + "/", through))
                else:
                    yield path, entry
            if empty and above != prefix:
                yield above[:-1], Entry(FOLDER, mtime=os.stat(location).st_mtime_ns)
        except FileNotFoundError:
            continue
        except OSError as error:
            problems[above or "."] = error.strerror or str(error)


def chunks(file: IO[bytes], length: int) -> Iterator[bytes]:
    """The next `length` bytes, or as many as there are."""
    while length > 0:
        data = file.read(min(length, CHUNK))
        if not data:
            return
        length -= len(data)
        yield data


def file_chunks(location: str, length: int) -> Iterator[bytes]:
    with open(location, "rb", buffering=0) as file:
        yield from chunks(file, length)


def hashed(parts: Iterable[bytes], digest: "hashlib._Hash") -> Iterator[bytes]:
    """Adds each part to `digest` as it passes."""
    for part in parts:
        digest.update(part)
        yield part


def hash_chunks(parts: Iterable[bytes]) -> "hashlib._Hash":
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest


def hash_text(text: str, length: int) -> str:
    """A name for something."""
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:length]


def hash_file(location: str, length: int) -> str:
    return hash_chunks(file_chunks(location, length)).hexdigest()


def tree_id(tree: Tree) -> str:
    lines = (ascii((path, *tree[path])).encode() for path in sorted(tree))
    return hash_chunks(lines).hexdigest()[:32]


def holds(location: str, entry: Entry) -> bool:
    """Whether that very content is there."""
    try:
        found = entry_of(location, os.lstat(location))
        if found and found.kind in FILES and entry.kind in FILES:
            return found.size == entry.size and hash_file(location, entry.size) == entry.content
    except OSError:
        return False
    return bool(found and (found.kind, found.content) == (entry.kind, entry.content))


def glob_matcher(patterns: Iterable[str], anywhere: bool = True) -> "Callable[[str], Optional[re.Match[str]]]":
    """A match takes all that is below it. With `anywhere`, a pattern without a slash matches at any depth."""
    words = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}

    def translate(token: str) -> str:
        if len(token) > 2 and token[0] == "[":
            negated = token[1] in "!^" and len(token) > 3
            members = re.escape(token[1 + negated : -1]).replace("\\-", "-")
            return "[^/" + members + "]" if negated else "[" + members + "]"
        return words.get(token) or re.escape(token)

    options = []
    for pattern in patterns:
        pattern = pattern.rstrip("/")
        start = "(?:.*/)?" if anywhere and "/" not in pattern else ""
        pattern = re.sub(r"\A(?:\.?/)+", "", pattern)
        expression = "".join(map(translate, re.findall(r"\*\*/?|\[[^]/]+\]|.", pattern, re.DOTALL)))
        try:
            re.compile(expression)
        except re.error:  # brackets that are no range of characters
            expression = re.escape(pattern)
        options.append(".+" if pattern == "." else f"{start}(?:{expression}|{re.escape(pattern)})")
    return re.compile(r"(?:{})(?:/|\Z)".format("|".join(options) or "(?!)"), re.DOTALL).match


def hash_inputs(*inputs: object) -> str:
    """Names what is built, or fetched, by what it is made from."""
    return hash_text(json.dumps(inputs, sort_keys=True), 12)

"""Which project a folder belongs to, found without running git."""

import os
import re
import stat
import zlib
from pathlib import Path

from msgspec import Struct

from offsite.shared.errors import UsageError

from .text import read_text

PROJECT_FILE = "offsite.toml"


class Project(Struct, frozen=True):
    name: str
    root: Path
    subfolder: str  # the current folder under the root, with forward slashes; "" at the root

    def find(self, path: str) -> Path:
        """A file that a key names: from the current folder, as a flag means it, else from the root."""
        here, at_root = (folder / os.path.expanduser(path) for folder in (self.root / self.subfolder, self.root))
        return at_root if not os.path.exists(here) and os.path.exists(at_root) else here


def project_file(cwd: Path) -> Path | None:
    files = (folder / PROJECT_FILE for folder in (cwd, *cwd.parents))
    return next((file for file in files if os.path.isfile(file) and not _is_anothers(file)), None)


def _is_anothers(file: Path) -> bool:
    """Another user's file in a folder such as /tmp must not decide what we run."""
    return bool(file.parent.stat().st_mode & stat.S_ISVTX) and file.lstat().st_uid != os.getuid()


def describe_project(cwd: Path, file: Path | None, name: str | None) -> Project:
    start = file.parent if file else cwd
    git_top = next((folder for folder in (start, *start.parents) if os.path.exists(folder / ".git")), None)
    root = file.parent if file else git_top or cwd
    name = name or (git_top and _remote_name(git_top)) or root.name
    return Project(_file_name(name), root, "/".join(cwd.relative_to(root).parts))


def _remote_name(top: Path) -> str | None:
    """The repository's name: the last part of its address, which every spelling of the address shares."""
    git = top / ".git"
    try:
        if git.is_file():  # a worktree or a submodule
            git = top / read_text(git, errors="replace").removeprefix("gitdir:").strip()
        if (git / "commondir").is_file():
            git /= read_text(git / "commondir", errors="replace").strip()
        text = read_text(git / "config", errors="replace")
    except (UsageError, OSError):
        return None
    remotes = dict(re.findall(r'^[ \t]*\[remote "(.*)"\][^\[]*?^[ \t]*url[ \t]*=(.*)', text, re.MULTILINE))
    address = remotes.get("origin") or next(iter(remotes.values()), "")
    return re.split(r"[/:\\]", address.strip(' \t"/').removesuffix(".git").rstrip("/"))[-1]


def _file_name(name: str) -> str:
    safe = re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip(".-")[:64]
    if safe and name.isascii() and len(name) <= 64:
        return safe
    return f"{safe or 'project'}-{zlib.crc32(name.encode(errors='replace')):08x}"  # what was dropped still counts

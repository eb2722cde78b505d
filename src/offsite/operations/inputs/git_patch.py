"""A run's uncommitted edits, as a patch that `git apply` takes on the run's commit. git writes it."""

import hashlib
import json
import os
import posixpath
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from offsite.shared.errors import OffsiteError
from offsite.shared.file_names import listed_name, system_name
from offsite.shared.schema import Git
from offsite.shared.text import some_of
from offsite.shared.tree.entries import FILES, LINK, parents
from offsite.shared.tree.repository import LARGEST_OBJECT, MARK, MODES

from .blanking import Blanker
from .git import SUBMODULE, GitCommand, repository_top
from .git_identity import CHANGED_BYTES, UNSENT
from .project_files import NEVER_SENT
from .stored_code import StoredCode, git_files


class Patch(NamedTuple):
    text: bytes
    notes: list[str]  # on what it lacks


def uncommitted_patch(code: StoredCode, read: dict[str, bytes], git: Git, root: Path, blanker: Blanker) -> Patch:
    """`read` are the files that are at hand, and `root` is the project here.

    Without the commit in its clone, the objects come from the run's own `.git`.
    """
    commit = git["commit"] or ""
    if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", commit):
        return Patch(b"", [])
    try:
        with tempfile.TemporaryDirectory(prefix="offsite-", ignore_cleanup_errors=True) as scratch:
            return _Patcher(Path(scratch), code, read, commit, root).patch(git["changed"], blanker)
    except (OffsiteError, FileNotFoundError) as error:
        if isinstance(error, OffsiteError) and error.code != "git":
            raise
        if not git["changed"]:
            return Patch(b"", [])
        why = error.evidence.rpartition("\n")[2] if isinstance(error, OffsiteError) else "git is not installed"
        return Patch(b"", [f"No patch of the uncommitted edits could be made: {why}."])


class _Patcher:
    """Works in an empty repository, so that neither the host's settings nor the user's have a say."""

    def __init__(self, scratch: Path, code: StoredCode, read: dict[str, bytes], commit: str, root: Path) -> None:
        self._scratch, self._code, self._read, self._commit = scratch, code, dict(read), commit
        self._variables = {"GIT_DIR": str(scratch), "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
        self._variables["GIT_DEFAULT_HASH"] = "sha1" if len(commit) == 40 else "sha256"
        self._git("init", "-q", "--bare", "--template=")
        steps = [step for step in code.nest.split("/") if step]
        depth = next((up for up in range(len(steps) + 1) if git_files(code, "../" * up)), None)
        top = repository_top(root)
        if depth is None:  # the copy has no .git, as in format 1
            self._prefix, self._inside = None, root.relative_to(top or root).as_posix()
        else:
            self._prefix, self._inside = "../" * depth, "/".join(steps[len(steps) - depth :])
        if not (top and self._borrow_from(top)) and self._prefix is not None:
            packs = [path for path in git_files(code, self._prefix) if re.search(r"/pack-\w+\.(pack|idx)\Z", path)]
            for path, data in code.read(packs):
                (scratch / "objects" / "pack" / posixpath.basename(path)).write_bytes(data)

    def _git(self, *words: str, given: bytes = b"") -> bytes:
        return GitCommand(self._scratch, *words, **self._variables).output(given)

    def _borrow_from(self, top: Path) -> bool:
        try:
            objects, _ = GitCommand(top, "rev-parse", "--git-path", "objects", self._commit + "^{tree}").rows("\n")
        except OffsiteError:
            return False
        (self._scratch / "objects" / "info" / "alternates").write_bytes(os.fsencode(top / objects) + b"\n")
        return True

    def _in_repository(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self._inside, path))

    def patch(self, listed: list[str], blanker: Blanker) -> Patch:
        """`listed` are the first few changes. The copy's .git names the others."""
        rows = listed_name(os.fsdecode(self._git("ls-tree", "-z", "-r", self._commit))).split("\0")[:-1]
        modes = {row.partition("\t")[2]: row[:6] for row in rows}
        sent = {self._in_repository(path): path for path in self._code.entries}
        nested = {name for name, mode in modes.items() if mode == SUBMODULE}
        changed = set(map(self._in_repository, listed))
        # The committed text of a file that is never sent, such as .env, must not come out with its removal.
        removals = (changed & modes.keys()) - sent.keys() - nested
        unsent = {name for name in removals if not NEVER_SENT.isdisjoint(name.split("/"))}
        for _, mark in self._code.read([] if self._prefix is None else [f"{self._prefix}.git/{MARK}"]):
            marked = set(json.loads(mark)["changed"]) - nested
            changed, unsent = changed | marked, removals - marked
        changed = (changed - unsent) | self._overlooked({row.partition("\t")[2]: row.split()[2] for row in rows}, sent)
        changed.update(name for name in sent if name not in modes and nested.isdisjoint(parents(name)))
        changed = {name for name in changed - {UNSENT} if not name.startswith("../")}
        in_submodules = {name for name in changed if not nested.isdisjoint([name, *parents(name)])}
        changed -= in_submodules
        taken: list[str] = []
        large: list[str] = []
        room = CHANGED_BYTES
        for name in sorted(changed & sent.keys(), key=lambda name: (self._code.entries[sent[name]].size, name)):
            size = self._code.entries[sent[name]].size
            room -= size
            (taken if size <= LARGEST_OBJECT and room >= 0 else large).append(name)
        paths, deleted = [sent[name] for name in taken], sorted((changed & modes.keys()) - sent.keys())
        text, blanked, unshown = self._text(paths, deleted, blanker) if paths or deleted else (b"", set(), set())
        lacks = {
            "The patch lacks these files, which are too large": large,
            "The patch does not remove these files, which are large or are never sent": unsent,
            "The patch lacks these changes to submodules": in_submodules,
            "The patch lacks these files, since their committed text holds a secret or cannot be read": unshown,
            "In the patch, a secret is blanked in": blanked - unshown,
        }
        return Patch(text, [f"{why}: {some_of(sorted(names), 10)}." for why, names in lacks.items() if names])

    def _overlooked(self, blobs: dict[str, str], sent: dict[str, str]) -> set[str]:
        """Edits that `git status` did not show, as after --assume-unchanged. Line ends and filters make no edit."""
        attributes = (sent.get(name, "") for name in blobs if posixpath.basename(name) == ".gitattributes")
        if any(re.search(rb"filter=|\sident|encoding=", self._read.get(path, b"filter=")) for path in attributes):
            return set()

        def is_blob(data: bytes, blob: str) -> bool:
            return (
                hashlib.new(self._variables["GIT_DEFAULT_HASH"], b"blob %d\0%b" % (len(data), data)).hexdigest() == blob
            )

        def differs(data: bytes, blob: str) -> bool:
            plain = data.replace(b"\r\n", b"\n")
            return not (is_blob(data, blob) or is_blob(plain, blob) or is_blob(plain.replace(b"\n", b"\r\n"), blob))

        known = {name: self._read[path] for name, path in sent.items() if name in blobs and path in self._read}
        return {name for name, data in known.items() if differs(data, blobs[name])}

    def _text(self, paths: list[str], deleted: list[str], blanker: Blanker) -> tuple[bytes, set[str], set[str]]:
        """The patch, the files that are blanked in it, and those that it has to leave out."""
        entries = self._code.entries
        self._read |= self._code.read(
            [path for path in paths if entries[path].kind in FILES and path not in self._read]
        )
        edits = {}
        for path in paths:
            entry = entries[path]
            data = os.fsencode(system_name(entry.content)) if entry.kind == LINK else self._read[path]
            edits[self._in_repository(path)] = (MODES[entry.kind], data)
        self._stage(edits, deleted)
        unshown = self._unreadable()
        text, blanked = self._diff(unshown), set()
        if blanker.text(text) != text:
            # Only where the patch would show it: a secret elsewhere in a file may stay.
            blanked = self._with_secrets({*edits, *deleted} - unshown, blanker)
            self._stage(
                edits | {name: (mode, blanker.code(data)) for name, (mode, data) in edits.items() if name in blanked},
                deleted,
            )
            unshown |= self._with_secrets(
                blanked, blanker
            )  # in the commit's lines, which `git apply` needs as they are
            text = self._diff(unshown)
        return text, blanked, unshown

    def _stage(self, edits: dict[str, tuple[int, bytes]], deleted: list[str]) -> None:
        """Makes the commit with the edits on top, as the branch `edits`."""
        lines = [b"commit refs/heads/edits\ncommitter a <a> 0 +0000\ndata 0\n"]
        lines += [b'M 040000 %b ""\n' % self._git("rev-parse", self._commit + "^{tree}").strip()]
        lines += [b"D %b\n" % _quoted(name) for name in deleted]
        lines += [
            b"M %o inline %b\ndata %d\n%b\n" % (mode, _quoted(name), len(data), data)
            for name, (mode, data) in edits.items()
        ]
        self._git("fast-import", "--quiet", "--force", given=b"".join(lines))

    def _compare(self, *words: str) -> bytes:
        return self._git("diff-tree", "-r", "--no-renames", self._commit, "edits", *words)

    def _unreadable(self) -> set[str]:
        """The edited files whose committed text is not here."""
        fields = self._compare("-z", "--raw").split(b"\0")[:-1]
        names, before = fields[1::2], [row.split()[2] for row in fields[::2]]
        known = self._git("cat-file", "--batch-check", given=b"".join(blob + b"\n" for blob in before)).splitlines()
        rows = zip(names, before, known, strict=True)
        return {listed_name(os.fsdecode(name)) for name, blob, row in rows if b"missing" in row and blob.strip(b"0")}

    def _diff(self, left_out: set[str]) -> bytes:
        return self._compare("-p", "--binary", "--", *(":(exclude,literal)" + system_name(name) for name in left_out))

    def _with_secrets(self, names: set[str], blanker: Blanker) -> set[str]:
        parts = {name: self._compare("-p", "--", ":(literal)" + system_name(name)) for name in names}
        return {name for name, text in parts.items() if blanker.text(text) != text}


def _quoted(name: str) -> bytes:
    """As git-fast-import(1) takes a path."""
    data = name.encode("utf-8", "surrogateescape")
    return b'"%b"' % re.sub(rb'["\\\n]', lambda match: b"\\%03o" % ord(match[0]), data)

"""A run's uncommitted edits, as a patch that `git apply` takes on the run's commit. git writes it."""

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
from .stored_code import StoredCode, git_files


class Patch(NamedTuple):
    text: bytes
    notes: list[str]  # on what it lacks


def uncommitted_patch(code: StoredCode, git: Git, root: Path, blanker: Blanker) -> Patch:
    """`root` is the project here. Without the commit in its clone, the objects come from the run's own `.git`."""
    commit = git["commit"] or ""
    if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", commit) or not (git["changed"] or code.nest):
        return Patch(b"", [])
    try:
        with tempfile.TemporaryDirectory(prefix="offsite-", ignore_cleanup_errors=True) as scratch:
            return _Patcher(Path(scratch), code, commit, root).patch(git["changed"], blanker)
    except (OffsiteError, FileNotFoundError) as error:
        if isinstance(error, OffsiteError) and error.code != "git":
            raise
        why = error.evidence.rpartition("\n")[2] if isinstance(error, OffsiteError) else "git is not installed"
        return Patch(b"", [f"No patch of the uncommitted edits could be made: {why}."])


class _Patcher:
    """Works in an empty repository, so that neither the host's settings nor the user's have a say."""

    def __init__(self, scratch: Path, code: StoredCode, commit: str, root: Path) -> None:
        self._scratch, self._code, self._commit = scratch, code, commit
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
        for _, mark in self._code.read([] if self._prefix is None else [f"{self._prefix}.git/{MARK}"]):
            changed.update(set(json.loads(mark)["changed"]) - nested)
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
        blanked = self._stage([sent[name] for name in taken], sorted((changed & modes.keys()) - sent.keys()), blanker)
        text, unshown = self._diff(blanker)
        lacks = {
            "The patch lacks these files, which are too large": large,
            "The patch lacks these changes to submodules": in_submodules,
            "The patch lacks these files, since their committed text holds a secret or cannot be read": unshown,
            "In the patch, a secret is blanked in": set(blanked) - set(unshown),
        }
        return Patch(text, [f"{why}: {some_of(sorted(names), 10)}." for why, names in lacks.items() if names])

    def _stage(self, paths: list[str], deleted: list[str], blanker: Blanker) -> list[str]:
        """Makes the commit with the edits on top, as the branch `edits`. Returns the names that were blanked."""
        entries, blanked = self._code.entries, []
        contents = dict(self._code.read([path for path in paths if entries[path].kind in FILES]))
        lines = [b"commit refs/heads/edits\ncommitter a <a> 0 +0000\ndata 0\n"]
        lines += [b'M 040000 %b ""\n' % self._git("rev-parse", self._commit + "^{tree}").strip()]
        lines += [b"D %b\n" % _quoted(name) for name in deleted]
        for path in paths:
            entry, name = entries[path], self._in_repository(path)
            whole = os.fsencode(system_name(entry.content)) if entry.kind == LINK else contents[path]
            data = blanker.code(whole)
            blanked += [name] * (data != whole)
            lines += [b"M %o inline %b\ndata %d\n%b\n" % (MODES[entry.kind], _quoted(name), len(data), data)]
        self._git("fast-import", "--quiet", given=b"".join(lines))
        return blanked

    def _diff(self, blanker: Blanker) -> tuple[bytes, list[str]]:
        """The patch, and the files that it has to leave out."""
        compare = ("diff-tree", "-r", "--no-renames", self._commit, "edits")
        fields = self._git(*compare, "-z", "--raw").split(b"\0")[:-1]
        names, before = fields[1::2], [row.split()[2] for row in fields[::2]]
        known = self._git("cat-file", "--batch-check", given=b"".join(blob + b"\n" for blob in before)).splitlines()
        unshown = [
            name for name, blob, row in zip(names, before, known, strict=True) if b"missing" in row and blob.strip(b"0")
        ]

        def without(left_out: list[bytes]) -> bytes:
            excluded = (":(exclude,literal)" + os.fsdecode(name) for name in left_out)
            return self._git(*compare, "-p", "--binary", "--", *excluded)

        text = without(unshown)
        if blanker.code(text) != text:  # in lines of the commit, which `git apply` needs as they are
            for name in (name for name in names if name not in unshown):
                own = self._git(*compare, "-p", "--", ":(literal)" + os.fsdecode(name))
                unshown += [name] * (blanker.code(own) != own)
            text = without(unshown)
        return text, [listed_name(os.fsdecode(name)) for name in unshown]


def _quoted(name: str) -> bytes:
    """As git-fast-import(1) takes a path."""
    data = name.encode("utf-8", "surrogateescape")
    return b'"%b"' % re.sub(rb'["\\\n]', lambda match: b"\\%03o" % ord(match[0]), data)

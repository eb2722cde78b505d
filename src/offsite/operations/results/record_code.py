"""The code in a pulled folder's record: an archive of as much as fits its limits, and the uncommitted edits."""

import io
import json
import zipfile

from offsite.operations.inputs.blanking import Blanker
from offsite.operations.inputs.git_patch import Patch, uncommitted_patch
from offsite.operations.inputs.stored_code import ARCHIVE, CONTENTS, CodeOnHost, Contents, member_name
from offsite.operations.runs.find import LocatedRun
from offsite.shared.schema import Spec
from offsite.shared.text import format_size, some_of
from offsite.shared.tree.entries import FILES, PROGRAM, Tree
from offsite.shared.tree.snapshots import NEST, stored_name

PATCH = "uncommitted.patch"
LARGEST_FILE, ALL_FILES, MOST_FILES = 2**20, 10 * 2**20, 5000


def code_files(run: LocatedRun, spec: Spec, blanker: Blanker) -> tuple[dict[str, bytes], Contents]:
    """By their names, and what the archive says of itself."""
    code, git = CodeOnHost(run, spec), spec["git"]
    kept, left_out = _within_limits(code.entries, set(git["changed"] if git else ()))
    whole = dict(code.read(kept))
    patch = uncommitted_patch(code, whole, git, run.workspace.project.root, blanker) if git else Patch(b"", [])
    shown = {path: blanker.code(whole[path]) for path in sorted(kept)}
    notes = []
    if left_out:
        limits = f"{format_size(LARGEST_FILE)} a file, {format_size(ALL_FILES)} in all or {MOST_FILES:,} files"
        notes.append(f"The archive has only the checksums of what is beyond {limits}: {some_of(left_out, 10)}.")
    if blanked := [path for path in shown if shown[path] != whole[path]]:
        notes.append(f"In the archive, a secret is blanked in: {some_of(blanked, 10)}.")
    names = sorted({*map(stored_name, code.entries), *(code.stored.keys() & {NEST})})
    rows = [(name, *code.stored[name]) for name in names]
    contents: Contents = {
        "snapshot": str(spec["snapshot"]),
        "entries": rows,
        "has_patch": bool(patch.text),
        "patch_lacks": patch.notes,
        "archive_lacks": notes,
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, data in [*shown.items(), (CONTENTS, json.dumps(contents).encode())]:
            member = zipfile.ZipInfo(member_name(path))  # with a fixed date, so the same code gives the same file
            is_program = path in shown and code.entries[path].kind == PROGRAM
            member.external_attr = (0o100755 if is_program else 0o100644) << 16
            archive.writestr(member, data, zipfile.ZIP_DEFLATED, 1)
    return {**({PATCH: patch.text} if patch.text else {}), ARCHIVE: buffer.getvalue()}, contents


def _within_limits(entries: Tree, edited: set[str]) -> tuple[list[str], list[str]]:
    """Edited files come first, since no commit has them. Then those near the top, which are seldom data."""
    kept: list[str] = []
    left_out, room = [], ALL_FILES
    for path in sorted(entries, key=lambda path: (path not in edited, path.count("/"), entries[path].size, path)):
        size = entries[path].size
        if entries[path].kind not in FILES:
            continue
        if size <= min(LARGEST_FILE, room) and len(kept) < MOST_FILES:
            kept.append(path)
            room -= size
        else:
            left_out.append(path)
    return kept, left_out

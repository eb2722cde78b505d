"""The SKILL.md that teaches a coding agent to use offsite, and its installation in a project."""

import re
import zlib
from pathlib import Path

from offsite.shared.errors import UsageError
from offsite.shared.text import decode_text

# Codex, Cursor and Gemini CLI read the first, and Claude Code the second.
FOLDERS = (".agents/skills", ".claude/skills")
# By this last line a later release tells an outdated copy from one that a user has edited.
_STAMP = "\n<!-- Written by `offsite skill`. Checksum: {:08x} -->\n"


def text() -> str:
    return _stamped(Path(__file__).with_name("SKILL.md").read_text("utf-8"))


def install(project: Path, force: bool) -> dict[Path, bool]:
    """Each copy, and whether it had to be written. If any has been edited, none is written without `force`."""
    paths, wanted = [project / folder / "offsite" / "SKILL.md" for folder in FOLDERS], text()
    if outside := [path for path in paths if not path.resolve().is_relative_to(project.resolve())]:
        hint = "Save it there yourself with `offsite skill > FILE`."
        raise UsageError(f"{outside[0]} leads out of the project.", str(outside[0].resolve()), hint, "outside")
    present = {path: decode_text(path.read_bytes()) for path in paths if path.exists()}
    edited = [str(path) for path, own in present.items() if not _is_unedited(own)]
    if edited and not force:
        hint = "Compare it with what `offsite skill` prints. --force replaces it."
        raise UsageError(
            "The installed skill has been edited, so it is left as it is.", "\n".join(edited), hint, "edited"
        )
    changed = {path: present.get(path) != wanted for path in paths}
    for path in (path.resolve() for path in paths if changed[path]):  # one folder is often a link to the other
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(wanted, "utf-8", newline="\n")
    return changed


def _stamped(body: str) -> str:
    return body + _STAMP.format(zlib.crc32(body.encode()))


def _is_unedited(copy: str) -> bool:
    return not copy or copy == _stamped(re.sub(r"\n<!--.*\n\Z", "", copy))

"""The files of a `.git` folder in which git answers as it does in the user's own.

It has the commits that lead to HEAD, their tags, the list of files, and what `git diff HEAD` needs. It has no file of
an older commit. Nothing of the configuration is copied, since it may hold credentials. The files travel with the code,
so each is sent only when it changes. shared/tree/repository.py completes them.
"""

import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypedDict

from offsite.config.folders import user_folder
from offsite.shared import files
from offsite.shared.file_names import listed_name
from offsite.shared.tree.entries import hash_text
from offsite.shared.tree.repository import LARGEST_OBJECT, MARK, SentMark
from offsite.shared.tree.snapshots import LAUNCH_SECONDS

from .git import STATUS, SUBMODULE, GitCommand, TreeState

# History is cut into packs at multiples of these, so that a new commit changes only the last and smallest.
PACK_ENDS = (1024, 32)
CHANGED_BYTES = 16 * 2**20
CACHED_FOLDERS = 100
WALK = ("--no-replace-objects", "rev-list")  # the copy has no replacements, so it needs the true parents
UNSENT = "offsite-changes-not-sent"
OWN_FILES = (".offsite-*", "offsite-set-aside/", "offsite-trial.json", "nodes-of-attempt-*/")

Files = dict[str, Path | bytes]


class GitState(TypedDict, total=False):
    describe: str | None
    state: str  # changes when the commit, a tag or `--dirty` does


class _Change(NamedTuple):
    path: str
    mode: str  # this and `blob` are HEAD's
    blob: str
    needs: list[str]  # the objects that a diff reads


def git_folder_of(
    top: Path, ref: str | None, is_sent: Callable[[str], bool], not_code: Sequence[str], known: TreeState | None
) -> tuple[Files, GitState]:
    """Of the working tree, or of a checkout of `ref`. Paths count from `top`.

    `is_sent` says whether the copy shows a path as the working tree does: with its content, or as deleted. `not_code`
    are the paths at which the copy has something else.
    """
    asked = [
        GitCommand(top, "rev-parse", "--show-object-format", "--git-path", "shallow", "--git-path", "info/exclude"),
        GitCommand(top, "config", "-z", "--list"),
        GitCommand(top, "remote", "-v"),
        GitCommand(top, "for-each-ref", "refs/tags"),
    ]
    try:
        commit, branch, index, changes = _checkout(top, ref) if ref else _working_tree(known or _state_of(top))
    finally:
        (hash_name, shallow_file, exclude_file), settings, remotes, tags = (
            git.rows(separator) for git, separator in zip(asked, "\n\0\n\n", strict=True)
        )
    hash_name = "sha256" if hash_name == "sha256" else "sha1"
    config = dict(row.partition("\n")[::2] for row in settings)
    shallow = files.bytes_or_empty(str(top / shallow_file))
    found: Files = {"HEAD": os.fsencode(f"ref: {branch}\n" if branch else f"{commit}\n")}
    short, describe, may_rename = None, None, False
    if commit:
        key = [commit, shallow, tags, config.get("core.abbrev")]
        facts = _cached(["facts", *key], lambda folder: _write_facts(top, commit, bool(tags), folder))["facts"]
        short, describe, tag_lines, tag_objects, ends, may_rename = json.loads(facts.read_bytes())
        found |= _history(top, commit, ends, shallow) | _pack(top, tag_objects)
        found |= {branch: f"{commit}\n".encode()} if branch else {}
        found |= {"shallow": shallow} if shallow else {}
        found |= {"packed-refs": os.fsencode("".join(tag_lines))} if tag_lines else {}
        describe += "-dirty" if changes else ""
    shown, unsent = _split(top, changes, is_sent)
    found |= _pack(top, sorted({blob for change in shown for blob in change.needs}))
    found |= _index(index, unsent, hash_name)
    # git looks into a submodule only if it is not told to assume that nothing has changed there.
    gitlinks = re.findall(rb"\0" + SUBMODULE.encode() + rb" [^\t]*\t([^\0]*)", b"\0" + index)
    changed = [*(change.path for change in shown), *filter(is_sent, map(os.fsdecode, gitlinks))]
    found[MARK] = files.json_bytes(SentMark(hash=hash_name, changed=[listed_name(path) for path in changed]))
    found["config"] = os.fsencode(_config(hash_name, short, remotes, may_rename))
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git", "ignore")
    lists = (os.path.expanduser(config.get("core.excludesfile", usual)), exclude_file)
    ignored = [files.bytes_or_empty(str(top / file)) for file in lists]
    own = [*OWN_FILES, *("/" + path for path in not_code), ""]
    found["info/exclude"] = b"\n".join([*ignored, *map(os.fsencode, own)])
    state = hash_text(ascii([commit, found.get("packed-refs"), bool(changes)]), 32)
    return found, GitState(describe=describe, state=state)


def _state_of(top: Path) -> TreeState:
    status = GitCommand(top, *STATUS, "-uno", "--ignore-submodules=untracked")
    index = GitCommand(top, "ls-files", "-z", "--stage").output()
    return TreeState(status.rows(), index)


def _working_tree(tree: TreeState) -> tuple[str | None, str | None, bytes, list[_Change]]:
    head, changes = {}, []
    for row in tree.status:
        if row[0] == "#":
            head[row.split()[1]] = row.split(" ", 2)[2]
        elif row[0] == "1":
            *_, mode, staged_mode, _, blob, staged, path = row.split(" ", 8)
            changes.append(_Change(path, mode, blob, _blobs([mode, staged_mode], [blob, staged])))
        else:  # in conflict, with HEAD's as the second of three versions
            words = row.split(" ", 10)
            changes.append(_Change(words[10], words[4], words[8], _blobs(words[3:6], words[7:10])))
    commit = None if head["branch.oid"] == "(initial)" else head["branch.oid"]
    branch = None if head["branch.head"] == "(detached)" else "refs/heads/" + head["branch.head"]
    return commit, branch, tree.staged, changes


def _blobs(modes: list[str], names: list[str]) -> list[str]:
    return [name for mode, name in zip(modes, names, strict=True) if mode not in ("000000", SUBMODULE)]


def _checkout(top: Path, ref: str) -> tuple[str | None, str | None, bytes, list[_Change]]:
    verify = ("rev-parse", "--verify")
    [commit] = GitCommand(top, *verify, "--end-of-options", ref + "^{commit}").rows("\n")
    names = GitCommand(top, *verify, "--symbolic-full-name", "--end-of-options", ref).rows("\n")
    branch = next((name for name in names if name.startswith("refs/heads/")), None)
    return commit, branch, GitCommand(top, "ls-tree", "-z", "-r", commit).output(), []


def _write_facts(top: Path, commit: str, has_tags: bool, folder: Path) -> None:
    """What takes a walk through the history."""
    short, describe, ancestors, line, steps = (
        git.rows("\n")
        for git in [
            GitCommand(top, "rev-parse", "--short", commit),
            GitCommand(top, "describe", "--tags", "--long", "--always", commit),
            GitCommand(top, *WALK, commit),
            GitCommand(top, *WALK, "--first-parent", "--reverse", commit),
            GitCommand(top, "diff-tree", "-r", "-m", "--no-renames", "--name-status", "--no-commit-id", commit),
        ]
    )
    # Not `for-each-ref --merged`, which misses tags behind commits with wrong dates.
    rows = GitCommand(top, "show-ref", "--tags", "--dereference").rows("\n") if has_tags else []
    names, reached = {row.partition(" ")[2]: row.partition(" ")[0] for row in rows}, set(ancestors)
    tags = [
        f"{own} {name}" for name, own in names.items() if "^" not in name and names.get(name + "^{}", own) in reached
    ]
    listing = GitCommand(top, "rev-list", "--objects", "--no-walk", "--filter=tree:0", "--stdin") if tags else None
    objects = listing.rows("\n", _lines(tag.split()[0] for tag in tags)) if listing else []
    annotations = sorted(row.split()[0] for row in objects if " " in row)  # a commit has no name beside it
    ends = [line[length - 1] for step in PACK_ENDS if (length := len(line) // step * step)]
    may_rename = {"A", "D"} <= {step[0] for step in steps}
    facts = [short[0], describe[0], [tag + "\n" for tag in tags], annotations, ends, may_rename]
    (folder / "facts").write_text(json.dumps(facts))


def _history(top: Path, commit: str, ends: list[str], shallow: bytes) -> Files:
    found: Files = {}
    for before, end in zip([None, *ends], ends, strict=False):
        span = [end, *([f"^{before}"] if before else [])]
        found |= _cached(["history", span, shallow], partial(_write_walks, top, [span]))
    span = [commit, *(f"^{end}" for end in ends[-1:])]
    # `git show -s` compares HEAD's list of files with its parents', though it prints no difference.
    trees = ["--objects", "--no-walk", "--filter=blob:none", commit, commit + "^@"]
    return found | _cached(["head", span, shallow], partial(_write_walks, top, [span, trees]))


def _write_walks(top: Path, walks: list[list[str]], folder: Path) -> None:
    rows = (row for walk in walks for row in GitCommand(top, *WALK, *walk).rows("\n"))
    _write_pack(top, [row.split()[0] for row in rows], folder)


def _pack(top: Path, objects: list[str]) -> Files:
    return dict(_cached(["pack", objects], partial(_write_pack, top, objects))) if objects else {}


def _write_pack(top: Path, objects: list[str], folder: Path) -> None:
    if not objects:
        return
    packs = folder / "objects" / "pack"
    packs.mkdir(parents=True)
    # Through stdout, or git would make its temporary files in the user's repository.
    pack = GitCommand(top, "pack-objects", "-q", "--threads=1", "--stdout").output(_lines(objects))
    (packs / "new.pack").write_bytes(pack)
    options = ("-c", "pack.writeReverseIndex=false", "index-pack", "--index-version=2")
    [name] = GitCommand(top, *options, str(packs / "new.pack")).rows("\n")
    for ending in ("pack", "idx"):
        (packs / f"new.{ending}").rename(packs / f"pack-{name}.{ending}")


def _split(top: Path, changes: list[_Change], is_sent: Callable[[str], bool]) -> tuple[list[_Change], list[_Change]]:
    """The changes that the copy can show, and those in files that are not sent or too large to send twice."""
    wanted = {blob for change in changes if is_sent(change.path) for blob in change.needs}
    rows = GitCommand(top, "cat-file", "--batch-check").rows("\n", _lines(wanted)) if wanted else []
    sizes = {words[0]: int(words[2]) for words in map(str.split, rows) if words[1] == "blob"}
    shown, unsent, room = [], [], CHANGED_BYTES
    for change in changes:
        size = sum(sizes.get(blob, LARGEST_OBJECT + 1) for blob in set(change.needs))
        if is_sent(change.path) and size <= min(room, LARGEST_OBJECT):
            shown.append(change)
            room -= size
        else:
            unsent.append(change)
    return shown, unsent


def _index(rows: bytes, unsent: list[_Change], hash_name: str) -> Files:
    """Changes that cannot be shown are listed in one staged file, so that the copy is as dirty as the original."""

    def write(folder: Path) -> None:
        scratch = folder / "scratch"
        GitCommand(folder, "init", "-q", "--bare", "--template=", str(scratch), GIT_DEFAULT_HASH=hash_name).output()
        variables = {"GIT_DIR": str(scratch), "GIT_INDEX_FILE": str(folder / "index"), "GIT_INDEX_VERSION": "2"}
        more = "".join(f"{change.mode} {change.blob} 0\t{change.path}\0" for change in unsent)
        if unsent:
            text = _lines(change.path for change in unsent)
            [blob] = GitCommand(folder, "hash-object", "-w", "--stdin", **variables).rows("\n", text)
            (folder / "objects").mkdir()
            (scratch / "objects" / blob[:2]).rename(folder / "objects" / blob[:2])
            more += f"100644 {blob} 0\t{UNSENT}\0"
        plain = ("core.splitIndex=false", "core.fsmonitor=", "core.ignoreStat=false", f"core.hooksPath={scratch}")
        options = [word for setting in plain for word in ("-c", setting)]
        GitCommand(folder, *options, "update-index", "-z", "--index-info", **variables).output(rows + os.fsencode(more))
        files.remove_tree(str(scratch))

    return dict(_cached(["index", hashlib.sha256(rows).hexdigest(), unsent, hash_name], write))


def _config(hash_name: str, short: str | None, remotes: list[str], may_rename: bool) -> str:
    lines = ["[core]", f"repositoryformatversion = {int(hash_name != 'sha1')}", "bare = false", "filemode = true"]
    lines += ["checkStat = minimal", "trustctime = false", "autocrlf = false"]
    lines += [f"abbrev = {len(short)}"] if short else []  # it grows with the number of objects in the user's repository
    lines += [f"[extensions]\nobjectformat = {hash_name}"] if hash_name != "sha1" else []
    # To find renames, `git show -s` would read files of the commit before.
    lines += ["[diff]\nrenames = false\n[status]\nrenames = true"] if may_rename else []
    lines += ["[submodule]\nactive = .\n[gc]\nauto = 0"]
    for row in remotes:
        match = re.fullmatch(r"(\S+)\t(.+) \(fetch\)(?: \[.*\])?", row)
        if match and (address := without_credentials(match[2])):
            lines += [f"[remote {_quoted(match[1])}]", f"url = {_quoted(address)}"]
    return "\n".join([*lines, ""])


def without_credentials(address: str) -> str | None:
    """None for an address that is handed to a helper program, since that can hold anything."""
    if re.match(r"[\w+.-]+::", address):
        return None
    scheme, mark, rest = address.partition("://")
    if not mark:
        return re.sub(r"^([^/@:]+):[^/]*@(?=[^/]*:)", r"\1@", address)
    login, _, location = rest.rpartition("@") if scheme != "file" else ("", "", rest)
    if re.search(r"/.*[?#]", login):  # the @ may be in a password, or in a token after the path
        return None
    user = login.partition(":")[0] + "@" if login and "ssh" in scheme else ""
    return f"{scheme}://{user}{re.split('[?#;]', location)[0]}"


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _lines(items: Iterable[str]) -> bytes:
    return os.fsencode("".join(item + "\n" for item in items))


def _cached(key: object, write: Callable[[Path], None]) -> dict[str, Path]:
    """The files that `write` puts in a folder, by their paths in it. It is called once for each key."""
    cache = user_folder("cache") / "git"
    folder = cache / hash_text(ascii(key), 32)
    was_there = folder.exists()  # or another launch may be about to make it
    names = (files.read_cache(str(folder / "names.json")) or {}).get("names")
    if names is None or not all((folder / name).is_file() for name in names):
        if was_there:
            files.remove_tree(str(folder))
        draft = cache / f"new-{files.unique_word()}"
        files.make_private_folder(str(draft))
        try:
            write(draft)
            names = sorted(file.relative_to(draft).as_posix() for file in draft.rglob("*") if file.is_file())
            files.replace_json(str(draft / "names.json"), {"names": names}, sync=False)
            with contextlib.suppress(OSError):  # another launch was first
                draft.rename(folder)
        finally:
            files.remove_tree(str(draft))
        names = json.loads((folder / "names.json").read_bytes())["names"]
        _evict(cache)
    os.utime(folder)
    return {name: folder / name for name in names}


def _evict(cache: Path) -> None:
    with contextlib.suppress(OSError):
        for item in sorted(os.scandir(cache), key=lambda item: -item.stat().st_mtime)[CACHED_FOLDERS:]:
            if time.time() - item.stat().st_mtime > LAUNCH_SECONDS:
                files.remove_tree(item.path)

"""Which files are a project's code: as git sees the working tree, or by the same rules without a repository."""

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from msgspec import Struct

from offsite.config.text import read_text
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.tree.by_products import is_by_product
from offsite.shared.tree.entries import FOLDER, STAGING, folders_above, glob_matcher, parents, scan

from .git import SUBMODULE, GitCommand, TreeQuery, TreeState, repository_top

NEVER_SENT = frozenset({".env", "offsite-results", ".offsite", ".git", STAGING})
_FIELDS_BEFORE_PATH = {"1": 8, "u": 10}
MOST_BELOW = 20
MOST_LOOKS = 1000
# An empty stand-in for inputs would make a job skip its download, or train on nothing. So a folder that holds files
# is made only if its name, or a log in it, says that jobs write there.
_FOR_OUTPUT = re.compile(
    r"(?i)(?<![a-z])(out(put)?|log(ging)?|err(or)?|std(out|err)|slurm|pbs|job|result|run|exp(eriment)?|sweep|trial|work"
    r"|checkpoint|ckpt|chkpt|snapshot|saved?|trained|artifact|export|dump|fig(ure)?|plot|viz|vis|report|metric|stat"
    r"|eval(uation)?|pred(iction)?|generated|te?mp|scratch|tb|tensorboard|wandb|mlrun|profile)s?(dir)?(?![a-z])"
)
_FOR_INPUT = re.compile(r"(?i)(?<![a-z])(data(sets?)?|sets?|inputs?)(?![a-z])")
_LOG = re.compile(r"\.(log|out|err)$|tfevents")


class ProjectFiles(Struct):
    modes: dict[str, str] = {}  # git's mode for each path; "" where only the disk knows
    skipped: list[str] = []  # folders end in "/"
    changed: list[str] = []
    commit: str | None = None
    folders: list[str] = []  # those from which nothing is sent
    deleted: list[str] = []  # tracked files that would be sent if they were there
    repositories: dict[Path, str | None] = {}  # by their tops: the commit, or None for the working tree
    states: dict[Path, TreeState] = {}  # of those that git need not be asked about again


def list_project(root: Path, leave_out: Sequence[str], begun: TreeQuery | None = None) -> ProjectFiles:
    listing = ProjectFiles()
    top = repository_top(root)
    if not (top and _list_repository(root, top, "", leave_out, listing, begun)):
        _list_folder(root, "", leave_out, listing)
    return _filtered(root, listing, leave_out)


def _list_repository(
    folder: Path,
    top: Path,
    prefix: str,
    leave_out: Sequence[str],
    listing: ProjectFiles,
    begun: TreeQuery | None = None,
) -> bool:
    """False if git is missing, or ignores the whole folder."""
    literal = (path.removeprefix(prefix) for path in leave_out if path.startswith(prefix))
    # Spares git a walk through a large data folder.
    excluded = [path for path in literal if (folder / path).is_dir()]
    try:
        query = begun if begun and begun.key == (folder, excluded) else TreeQuery(folder, excluded)
    except FileNotFoundError:
        return False
    staged = query.index.output()
    modes = {row.partition("\t")[2]: sys.intern(row[:6]) for row in os.fsdecode(staged).split("\0")[:-1]}
    rows = query.status.rows()
    if folder == top and not excluded and SUBMODULE not in modes.values():
        listing.states[top] = TreeState([row for row in rows if row[0] not in "?!"], staged)
    below_top = "".join(part + "/" for part in folder.relative_to(top).parts)
    commit = None
    for row in rows:
        if row[0] == "#":
            commit = row.split()[2] if row.startswith("# branch.oid") and "(" not in row else commit
            continue
        *fields, full_path = row.split(" ", _FIELDS_BEFORE_PATH.get(row[0], 1))
        path = full_path[len(below_top) :]
        if row[0] == "!":
            if not path:
                return False
            listing.skipped.append(prefix + path)
            continue
        listing.changed.append(prefix + path.rstrip("/"))
        if row[0] == "?":
            modes[path.rstrip("/")] = SUBMODULE if path.endswith("/") else ""
        else:
            modes[path] = fields[5 if row[0] == "1" else 6]
    listing.commit = listing.commit if prefix else commit
    listing.repositories[top] = None
    for path, mode in modes.items():
        if mode != SUBMODULE:
            if mode != "000000":
                listing.modes[prefix + path] = mode
        elif os.path.exists(folder / path / ".git"):
            _list_repository(folder / path, folder / path, f"{prefix}{path}/", leave_out, listing)
        elif (folder / path).is_dir() and any((folder / path).iterdir()):
            _list_folder(folder / path, f"{prefix}{path}/", leave_out, listing)
        else:
            listing.skipped.append(f"{prefix}{path}/")  # a submodule that was never checked out
    return True


Rule = Callable[[str], bool | None]


def _rule(file: Path, prefix: str) -> Rule:
    """True for a path that the file ignores, False for one that it takes back, None if it says nothing."""
    from pathspec import GitIgnoreSpec

    try:
        spec = GitIgnoreSpec.from_lines(read_text(file, errors="surrogateescape").splitlines())
    except ValueError as error:
        raise UsageError(f"{file} has a bad pattern.", str(error), "Write it as in .gitignore.") from None
    return lambda path: spec.check_file(path[len(prefix) :]).include if path.startswith(prefix) else None


def _ignored(rules: Sequence[Rule], path: str) -> bool:
    return next((ignores for rule in reversed(rules) if (ignores := rule(path)) is not None), False)


def _list_folder(top: Path, top_prefix: str, leave_out: Sequence[str], listing: ProjectFiles) -> None:
    left_out = glob_matcher(leave_out, anywhere=False)
    pending: list[tuple[Path, str, list[Rule]]] = [(top, top_prefix, [])]
    while pending:
        folder, prefix, rules = pending.pop()
        try:
            items = {item.name: item for item in os.scandir(folder)}
        except PermissionError:
            items = None
        if items is None or (prefix and "pyvenv.cfg" in items):
            listing.skipped.append(prefix)
            continue
        rules = [*rules, *(_rule(folder / name, prefix) for name in (".gitignore", ".offsiteignore") if name in items)]
        for name, item in items.items():
            path = prefix + name + ("/" if item.is_dir(follow_symlinks=False) else "")
            if name == ".git" or left_out(path):
                continue
            if name in NEVER_SENT or name == "__pycache__" or _ignored(rules, path):
                listing.skipped.append(path)
            elif path.endswith("/"):
                pending.append((folder / name, path, rules))
            else:
                listing.modes[path] = ""


def _filtered(root: Path, listing: ProjectFiles, leave_out: Sequence[str]) -> ProjectFiles:
    left_out = glob_matcher(leave_out, anywhere=False)
    files = {".offsiteignore", *(path for path in listing.modes if path.endswith("/.offsiteignore"))}
    ordered = sorted((path for path in files if (root / path).is_file()), key=len)
    rules = [_rule(root / path, path.removesuffix(".offsiteignore")) for path in ordered]

    def is_private(path: str) -> bool:
        return not NEVER_SENT.isdisjoint(path.split("/")) or bool(rules and _ignored(rules, path))

    modes = {}
    for path, mode in listing.modes.items():
        if left_out(path):
            continue
        if is_private(path):
            listing.skipped.append(path)
        else:
            modes[path] = mode
    sent_folders = folders_above(modes)
    skipped = {
        next((folder + "/" for folder in parents(path) if folder not in sent_folders), path)
        for path in listing.skipped
        if not left_out(path)
    }
    missing = {path for path in listing.changed if path not in modes and not os.path.lexists(root / path)}
    changed = {path for path in listing.changed if path in modes} | missing
    deleted = [path for path in missing if not left_out(path) and not is_private(path)]
    folders = _empty_folders(root, sent_folders, lambda path: left_out(path) or path.rpartition("/")[2] in NEVER_SENT)
    in_git = listing.repositories, listing.states
    return ProjectFiles(modes, sorted(skipped), sorted(changed), listing.commit, folders, deleted, *in_git)


def export_commit(root: Path, ref: str, scratch: Path, leave_out: Sequence[str]) -> ProjectFiles:
    """Checks `ref` out as scratch/tree, with its submodules, and leaves the repository as it is."""
    try:
        [commit] = GitCommand(root, "rev-parse", "--verify", "--end-of-options", ref + "^{commit}").rows("\n")
    except (OffsiteError, FileNotFoundError, ValueError) as error:
        evidence = error.evidence if isinstance(error, OffsiteError) else str(error)
        raise UsageError(f"`{ref}` is no commit of {root}.", evidence, "Check the name, or `git fetch`.") from None
    listing = ProjectFiles(commit=commit)
    pending = [("", commit)]
    while pending:
        prefix, commit = pending.pop()
        folder, tree = root / prefix, scratch / "tree" / prefix
        if prefix and not os.path.exists(folder / ".git"):
            listing.skipped.append(prefix)
            continue
        tree.mkdir(parents=True, exist_ok=True)
        listing.repositories[repository_top(folder) or folder] = commit if prefix else ref
        git_folder, tree_hash = GitCommand(folder, "rev-parse", "--absolute-git-dir", commit + ":./").rows("\n")
        variables = {"GIT_DIR": git_folder, "GIT_WORK_TREE": str(tree), "GIT_INDEX_FILE": str(scratch / commit)}
        as_committed = ("-c", "core.autocrlf=false", "-c", "core.eol=lf", "-c", "core.sparseCheckout=false")
        GitCommand(tree, *as_committed, "read-tree", "--no-recurse-submodules", tree_hash, **variables).rows()
        GitCommand(tree, *as_committed, "checkout-index", "--all", **variables).rows()
        for row in GitCommand(tree, "ls-files", "-z", "--stage", **variables).rows():
            fields, _, path = row.partition("\t")
            mode, object_hash, _ = fields.split()
            if mode == SUBMODULE:
                pending.append((f"{prefix}{path}/", object_hash))
            else:
                listing.modes[prefix + path] = mode
    listing = _filtered(scratch / "tree", listing, leave_out)
    # As after `git checkout`, which leaves the working tree's own folders where they are.
    own = list_project(root, leave_out).folders
    listing.folders += [path for path in own if listing.modes.keys().isdisjoint([path, *parents(path)])]
    return listing


def _empty_folders(root: Path, sent_folders: Collection[str], is_left_out: Callable[[str], object]) -> list[str]:
    """Those from which no file is sent. A job may count on them, as on `logs/`.

    Below each, a few more are taken along. Numbered ones are earlier runs' results.
    """
    found = []
    for above in ["", *(folder + "/" for folder in sent_folders)]:
        for name in _subfolders(root / above):
            top = above + name
            if top not in sent_folders and (shape := _shape(root, top, is_left_out)):
                found += shape if len(shape) <= MOST_BELOW else [top]
    return sorted(found)


def _subfolders(folder: Path) -> list[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as items:
        return [item.name for item in items if item.is_dir(follow_symlinks=False)]
    return []


def _shape(root: Path, top: str, is_left_out: Callable[[str], object]) -> list[str]:
    found: list[str] = []
    pending = [(top, False)]
    while pending and len(found) <= MOST_BELOW:
        path, is_output = pending.pop()
        name = path.rpartition("/")[2]
        if name.startswith((".", "__py")) or is_left_out(path) or is_by_product(path, str(root / path)):
            continue
        try:
            with os.scandir(root / path) as listing:
                items = list(itertools.islice(listing, MOST_LOOKS))
        except OSError:
            continue
        names = [item.name for item in items]
        # An empty package can be imported, and hides that its code was not sent.
        if any(each in (".git", "__pycache__") or each.endswith(".py") for each in names):
            continue
        is_output = is_output or bool(_FOR_OUTPUT.search(name)) or any(map(_LOG.search, names))
        is_output = is_output and not _FOR_INPUT.search(name)
        if not is_output and any(entry.kind != FOLDER for _, entry in scan(str(root / path), {})):
            continue
        found.append(path)
        below = (item.name for item in items if item.is_dir(follow_symlinks=False))
        pending += [(f"{path}/{each}", is_output) for each in below if not re.search(r"\d", each)]
    return found

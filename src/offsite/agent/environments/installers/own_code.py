"""The project's own packages, which are editable installs that point at each run's own copy of the code.

They are built once, apart from the environment that runs share, and where there is a network. Each run is given
what the build made: the packages' metadata and commands, and files such as _version.py or a compiled extension.
"""

import functools
import os
import re
import shutil
from shlex import quote
from typing import List

from offsite.agent.environments.builder import EnvironmentBuilder, NotBuilt, require
from offsite.agent.environments.cache import BuildRecord
from offsite.shared import files
from offsite.shared.dependencies import manifests
from offsite.shared.dependencies.project import ProjectReader
from offsite.shared.errors import OffsiteError
from offsite.shared.tree.by_products import OWN_PACKAGES
from offsite.shared.tree.entries import FILES, Tree, hash_inputs, scan

from . import venvs
from .base import Installer

BUILD_INPUT = re.compile(
    r".*\.(c|cc|cpp|cxx|cu|cuh|h|hpp|pyx|pxd|rs|f90|cmake)|.*(CMakeLists\.txt|meson\.build|build\.py|setup\.(py|cfg))"
)
BY_PRODUCTS = (".git", "__pycache__", "build", "target", ".eggs", ".venv")
HOLDS_PATHS = (".pth", ".py", ".json", ".egg-link")
CACHE_TAG = b"Signature: 8a477f597d28d172789f06886806bc55\n"
KEPT_DAYS = 7


def provide(installer: Installer, built: BuildRecord) -> None:
    builder, folders = installer.builder, sorted(built["editable"])
    work = builder.spec["work"] if builder.spec["in_place"] else None
    entry = builder.entry("own", built["folder"], work, *(_inputs(builder, folder) for folder in folders))
    try:
        made = builder.obtain_or_borrow(entry, "the project's own package", functools.partial(_make, installer, built))
    except NotBuilt:
        if builder.context:
            raise
        return
    except OffsiteError as error:
        if any(_needs_its_build(builder.project, folder) for folder in folders):
            raise
        builder.say(error.fact + " The project's code is put on the import path without a build.")
        return
    if builder.context:
        prefix = os.path.join(made["folder"], "prefix") if work else _copy_into(made, builder.spec["work"])
        enter(builder, prefix)
        builder.facts["own_packages"] = prefix


def enter(builder: EnvironmentBuilder, prefix: str) -> None:
    packages = venvs.site_packages(prefix)
    if packages:  # a marker may have ruled out every one
        builder.env[venvs.OWN_PACKAGES] = packages
        builder.put_first("PYTHONPATH", packages)
        builder.put_first("PATH", os.path.join(prefix, "bin"))


def _is_computed(project: ProjectReader, folder: str) -> bool:
    """Whether its version comes from git, or from its code."""
    plugin = manifests.dig(manifests.document(project, folder), "tool", "poetry-dynamic-versioning")
    return bool(plugin) or not manifests.package_table(project, folder)


def _needs_its_build(project: ProjectReader, folder: str) -> bool:
    return _is_computed(project, folder) or project.has(manifests.join(folder, "setup.py"))


def _may_hold_version(project: ProjectReader, path: str) -> bool:
    name = os.path.basename(path).lower()
    return "version" in name or (name.endswith("__.py") and b"version" in (project.read(path) or b"").lower())


def _inputs(builder: EnvironmentBuilder, folder: str) -> List[object]:
    """As at home, an edit of Python code needs no new build."""
    project, computed = builder.project, _is_computed(builder.project, folder)
    versions = project.versions(folder, deep=project.is_small)
    counted = {
        path: version
        for path, version in versions.items()
        if BUILD_INPUT.fullmatch(path) or (computed and _may_hold_version(project, path))
    }
    whole = manifests.document(project, folder)
    tools = {name: table for name, table in (whole.get("tool") or {}).items() if name not in ("ruff", "mypy", "pytest")}
    packages = sorted({os.path.dirname(path) for path in versions if path.endswith(".py")})
    git = builder.spec["git"]
    return [folder, counted, tools, packages, git.get("state") if git and computed else None]


def _make(installer: Installer, built: BuildRecord, folder: str) -> BuildRecord:
    builder, tree = installer.builder, os.path.join(folder, "code")
    code, prefix = builder.checkout(folder), os.path.join(folder, "prefix")
    before = _listing(tree)
    listing = os.path.join(folder, "editable.txt")
    lines = [
        "-e " + quote("./" + os.path.relpath(path, installer.folder)) + (" ; " + marker if marker else "")
        for path, marker in sorted(built["editable"].items())
    ]
    files.write_new(listing, os.fsencode("\n".join(lines)), sync=False)
    reply = installer.install_editable(built, code, ["--no-deps", "--prefix", prefix, "--requirement", listing])
    hint = "Correct what the lines above name. `pip install --no-deps -e .` does the same on your machine."
    require(reply, "The project's own package was not built.", hint)
    is_legacy = any(path.endswith(".egg-link") for path in _listing(prefix))
    changed = [path for path, entry in _listing(tree).items() if before.get(path) != entry]
    products = [path for path in changed if is_legacy or ".egg-info/" not in path]
    for path in products:
        os.renames(os.path.join(tree, path), os.path.join(folder, "products", path))
    files.remove_tree(tree)
    return {"nest": os.path.relpath(code, tree), "days": KEPT_DAYS}


def _listing(folder: str) -> Tree:
    if not os.path.isdir(folder):
        return {}
    found = scan(folder, {}, leave_out=lambda path, *_: os.path.basename(path) in BY_PRODUCTS)
    return {path: entry for path, entry in found if entry.kind in FILES}


def _copy_into(made: BuildRecord, work: str) -> str:
    """Copies a build into a work folder, and returns where its packages are. Several nodes may do so at once."""
    build, own = made["folder"], os.path.join(work, OWN_PACKAGES)
    top = os.path.normpath(os.path.join(work, os.path.relpath(".", made["nest"])))
    prefix, tree = os.path.join(own, hash_inputs(build)), os.path.join(build, "code")
    os.makedirs(own, exist_ok=True)
    # These keep it out of the results, and out of `git status`.
    for name, content in (("CACHEDIR.TAG", CACHE_TAG), (".gitignore", b"*\n")):
        files.replace_bytes(os.path.join(own, name), content, sync=False)
    built_at = re.compile(b"|".join(re.escape(os.fsencode(each)) for each in (os.path.realpath(tree), tree)))
    for part, destination in (("prefix", prefix), ("products", top)):
        for path in _listing(os.path.join(build, part)):
            origin, copy = os.path.join(build, part, path), os.path.join(destination, path)
            draft = copy + "." + files.unique_word()
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            shutil.copy2(origin, draft)
            if part == "prefix" and path.endswith(HOLDS_PATHS):
                with open(origin, "rb") as source, open(draft, "wb") as target:
                    target.write(built_at.sub(lambda _: os.fsencode(top), source.read()))
            os.replace(draft, copy)
    return prefix

"""Caches, environments and build folders: neither code nor results."""

import os

OWN_PACKAGES = ".offsite-packages"  # made anew for each attempt
CACHES = frozenset(
    ".git .cache .mypy_cache .pytest_cache .ruff_cache .tox .nox .eggs .pixi .triton node_modules".split()  # noqa: SIM905
)
MARKS_OF_NO_RESULT = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "CMakeCache.txt", ".rustc_info.json")
BUILD_FILES = ("pyproject.toml", "setup.py", "CMakeLists.txt", "Makefile", "Cargo.toml")


def is_by_product(path: str, location: str) -> bool:
    name = path.rpartition("/")[2]
    if name in CACHES or name.endswith(".egg-info") or path == "build":
        return True
    if name == "build" and any(os.path.exists(os.path.join(location, os.pardir, file)) for file in BUILD_FILES):
        return True
    return any(os.path.lexists(os.path.join(location, mark)) for mark in MARKS_OF_NO_RESULT)

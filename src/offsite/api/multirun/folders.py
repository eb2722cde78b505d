"""Hydra's output folders on this machine: kept out of the code, and filled with what the jobs have written."""

import contextlib
import os
import shutil
from pathlib import Path

from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from offsite.operations.runs.pulled import RESULTS

OUTPUT_MARKS = frozenset({".hydra", ".submitit", "multirun.yaml", "optimization_results.yaml"})


def in_project(path: str | Path, root: Path) -> str | None:
    for whole, top in ((Path(os.path.abspath(path)), root), (Path(path).resolve(), root.resolve())):
        if whole.is_relative_to(top):
            return whole.relative_to(top).as_posix()
    return None


def make_sweep_folder(folder: Path, root: Path) -> None:
    """A new one is no code for any launch, or `resume --sync` would lay it over the job's own files."""
    folder.mkdir(parents=True, exist_ok=True)
    if in_project(folder, root) not in (None, ".") and OUTPUT_MARKS.issuperset(os.listdir(folder)):
        (folder / ".offsiteignore").write_text("# Made by offsite, which does not send results as code.\n*\n", "ascii")


def earlier_outputs(config: DictConfig, root: Path, program_file: str | None) -> list[str]:
    """The folders that Hydra has made for runs, under any launcher."""
    here, folders, tops = Path.cwd(), ["outputs", "multirun", str(config.hydra.sweep.dir)], set()
    with contextlib.suppress(OmegaConfBaseException):
        folders.append(str(config.hydra.run.dir))
    for folder in folders:
        base = here if in_project(folder, here) else root
        if (inner := in_project(folder, base)) and inner != ".":
            tops.add(base / inner.partition("/")[0])
    code = [here, root / (program_file or "")]  # hydra.run.dir=. leaves its marks among the code

    def outputs_in(folder: Path) -> list[Path]:
        names = os.listdir(folder) if folder.is_dir() and not folder.is_symlink() and os.access(folder, os.R_OK) else []
        if not OUTPUT_MARKS.isdisjoint(names) and not any(each.is_relative_to(folder) for each in code):
            return [folder]
        found = [each for name in names for each in outputs_in(folder / name)]
        return [folder] if found and found == [folder / name for name in names] else found

    return [inner for top in sorted(tops) for each in outputs_in(top) if (inner := in_project(each, root))]


def link_ahead(folder: Path, pulled: Path) -> None:
    """Makes a job's folder a link to where a pull will put its files."""
    with contextlib.suppress(OSError):  # the folder is there already, or this is Windows
        folder.parent.mkdir(parents=True, exist_ok=True)
        folder.symlink_to(os.path.relpath(pulled, folder.parent.resolve()), target_is_directory=True)


def remove_link(folder: Path) -> None:
    """One that an earlier multirun in the same folder has left."""
    if folder.is_symlink() and RESULTS in folder.readlink().parts:
        folder.unlink()


def link_files(pulled: Path, sweep_folder: Path, keep_newer: bool) -> None:
    """Hard links take no room, and outlast offsite-results."""
    for folder, subfolders, files in os.walk(pulled):
        there = sweep_folder / os.path.relpath(folder, pulled)
        there.mkdir(parents=True, exist_ok=True)
        for name in [*files, *(each for each in subfolders if Path(folder, each).is_symlink())]:
            is_there = keep_newer and os.path.lexists(there / name)
            if is_there and (there / name).lstat().st_mtime >= Path(folder, name).lstat().st_mtime:
                continue
            (there / name).unlink(missing_ok=True)
            try:
                os.link(Path(folder, name), there / name, follow_symlinks=False)
            except (OSError, NotImplementedError):
                shutil.copy2(Path(folder, name), there / name, follow_symlinks=False)

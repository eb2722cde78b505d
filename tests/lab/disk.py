"""A machine's files: overlays on the system's folders, and folders of its own over the rest."""

import os
import stat
import sys
from pathlib import Path

from .needs import IS_ROOT, REPO, SYSTEM_PATH, find_python36

# An ordinary user could not write to the others anyway.
OVERLAID = ("etc", "usr", "var", "opt") if IS_ROOT else ("etc", "usr")


class Disk:
    """`own` maps top-level folders to those that replace them. What is written survives a reboot."""

    def __init__(self, folder, own):
        self.folder = folder
        self.own = own
        for name in OVERLAID:
            (folder / "work" / name).mkdir(parents=True)
            (folder / "upper" / name).mkdir(parents=True)
        (folder / "upper/usr/local/bin").mkdir(parents=True)
        for name, source in own.items():
            source.mkdir(parents=True, exist_ok=True)
            source.chmod(0o1777 if name in ("tmp", "mnt") else 0o755)

    def stored(self, path):
        """Where a path is kept. Overlaid paths may be changed there only while the machine is off."""
        _, top, *rest = Path(path).parts
        return self.own.get(top, self.folder / "upper" / top).joinpath(*rest)

    def hide(self, path):
        whiteout = self.stored(path)
        if not whiteout.exists():
            whiteout.parent.mkdir(parents=True, exist_ok=True)
            os.mknod(whiteout, stat.S_IFCHR, 0)

    def hide_commands(self, names):
        for folder in SYSTEM_PATH.split(":"):
            for name in names:
                for path in Path(folder).glob(name) if "*" in name else [Path(folder, name)]:
                    if folder.startswith("/usr/") and os.path.lexists(path):
                        self.hide(path)

    def mounts(self, extra):
        """The list for boot.py. It ends by showing the tests' interpreters again, where it covered them."""
        layers = "lowerdir=/{0},upperdir={1}/upper/{0},workdir={1}/work/{0}" + ("" if IS_ROOT else ",userxattr")
        mounts = [("overlay", layers.format(name, self.folder), f"/{name}") for name in OVERLAID]
        mounts += [("bind", str(source), f"/{name}") for name, source in self.own.items()]
        mounts += [("tmpfs", "mode=755", "/run"), ("tmpfs", "mode=1777", "/dev/shm"), *extra]
        covered = [Path(target) for kind, _, target in mounts if kind != "overlay"]
        for path in interpreter_folders():
            if not any(path.is_relative_to(cover) for cover in covered):
                closed = [parent for parent in path.parents if not parent.stat().st_mode & stat.S_IXOTH]
                if not closed:
                    continue
                mounts.append(("tmpfs", "mode=755", str(closed[-1])))
                covered.append(closed[-1])
            mounts.append(("bind", str(path), str(path)))
        return mounts


def interpreter_folders():
    python36 = [Path(find_python36()).parents[1]] if find_python36() else []
    folders = {REPO / "src", REPO / "tests", *REPO.glob(".cache"), Path(sys.prefix), Path(sys.base_prefix), *python36}
    return sorted(folders | {Path(sys.executable).resolve().parents[1]})

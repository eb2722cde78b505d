"""Takes the image's variables, and chooses the root. It travels with boot.py, and so imports nothing of offsite."""

import contextlib
import glob
import json
import os
import re
from typing import Dict, Optional

DEFAULT_ROOT = "~/.offsite"
RENTALS = {"RUNPOD_POD_ID": "RunPod", "VAST_CONTAINERLABEL": "Vast.ai"}
# A provider's keys are left out, so that no job can print them into a log.
KEYS = re.compile(r"(RUNPOD|VAST|CONTAINER|JUPYTER|OPEN_BUTTON|WEB)_(\w+_)?(KEY|TOKEN|PASSWORD)")
LEFT_OUT = re.compile(KEYS.pattern + r"|OFFSITE_.*|(OLD)?PWD|SHLVL|TERM|_")
VAST_PYTHON = "/venv/main/bin"  # which its images activate only for a person's login
SSHD_FOLDERS = re.compile(r"(/usr(/local)?)?/(s?bin|games)|/snap/bin")
USUAL_FOLDERS = (VAST_PYTHON, "/opt/venv/bin", "/opt/conda/bin", "/usr/local/nvidia/bin", "/usr/local/cuda/bin")
SYSTEM_MOUNTS = re.compile(r"/$|/(proc|sys|dev|run|etc|usr|lib\w*|s?bin|var|tmp)(/|$)")


def arrive(root: str, may_write: bool) -> str:
    """Returns the root to use in place of the target's."""
    for name in ("PATH", "LD_LIBRARY_PATH"):  # as they were before FIND_IMAGE_PYTHON
        os.environ[name] = os.environ.pop("OFFSITE_LOGIN_" + name)
        if not os.environ[name]:
            del os.environ[name]
    image = _image_variables()
    _adopt(image or {"PATH": ":".join(filter(os.path.isdir, USUAL_FOLDERS))})
    mark = next(filter(os.environ.get, RENTALS), "")
    provider = RENTALS.get(mark, "")
    for name in list(filter(KEYS.fullmatch, os.environ)) if provider else []:  # its login may have them too
        del os.environ[name]
    if provider == "Vast.ai" and os.path.isdir(VAST_PYTHON):
        _adopt({"PATH": VAST_PYTHON})
    volumes = _volumes()
    default = _default_volume(volumes, provider)
    moves = default and root == DEFAULT_ROOT and _takes_over(default + "/.offsite", volumes, may_write)
    born = _read("/proc/1/stat").rpartition(")")[2].split()[19:20]
    start = [_read("/proc/sys/kernel/random/boot_id")[:8], str(os.stat("/proc/self/ns/pid").st_ino), *born]
    found = {"provider": provider, "rental": os.environ.get(mark, ""), "start": "-".join(start)}
    disks = {"volumes": volumes, "default_volume": default, "has_moved_root": bool(moves)}
    os.environ["OFFSITE_RENTAL"] = json.dumps({**found, **disks, "has_variables": bool(image or provider)})
    return f"{default}/.offsite" if moves else root


def _default_volume(volumes: Dict[str, str], provider: str) -> Optional[str]:
    if provider:
        return "/workspace" if "/workspace" in volumes else min(volumes) if len(volumes) == 1 else None
    # This may be a lab's own container. Its other mounts may be other people's, NFS may deny root its files, and the
    # nodes of its cluster are sure to see only the home folder.
    tools = [f"{folder}/{name}" for folder in os.get_exec_path() for name in ("sbatch", "qsub")]
    if "/workspace" not in volumes or volumes["/workspace"].startswith("nfs") or any(map(os.path.exists, tools)):
        return None
    return "/workspace"


def _takes_over(folder: str, volumes: Dict[str, str], may_write: bool) -> bool:
    """From the default root. Whichever of the two had runs first stays in use, or those could no longer be found."""
    home, mark = os.path.realpath(os.path.expanduser(DEFAULT_ROOT)), folder + "/default"
    if any(home.startswith(top + "/") for top in volumes):
        return False
    if _has_runs(home):  # of release 0.1, or launched on the container itself
        return os.path.exists(mark) and _has_runs(folder)
    if may_write and not os.path.exists(mark):
        with contextlib.suppress(OSError):
            os.makedirs(folder, 0o700, exist_ok=True)
            os.close(os.open(mark, os.O_CREAT, 0o600))
    return True


def _has_runs(root: str) -> bool:
    return any(glob.iglob(glob.escape(root) + "/projects/*/runs/*"))


def _image_variables() -> Dict[str, str]:
    """sshd passes on none of those that it was started with. As process 1, it even overwrites them."""
    first = dict(re.findall(r"(?:^|\0)([^=\0]+)=([^\0]*)", _read("/proc/1/environ")))
    if "PATH" in first:
        return first
    # RunPod's start script saves them unescaped, so a shell would misread the file. pam_env has read any other.
    saved = dict(re.findall(r'(?m)^export (\w+)="(.*)"$', _read("/etc/rp_environment")))
    return saved if "PATH" in saved else {}


def _adopt(image: Dict[str, str]) -> None:
    """What the login has set wins, as do the folders that it has put in front of sshd's own."""
    if "LC_ALL" in image and os.environ.get("OFFSITE_LOCALE") == "unset":
        os.environ["OFFSITE_LOCALE"] = image["LC_ALL"]
    for name, value in image.items():
        if name in os.environ and name in ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH"):
            own = os.environ[name].split(":")
            cut = next((n for n, folder in enumerate(own) if SSHD_FOLDERS.fullmatch(folder)), len(own))
            folders = list(filter(None, [*own[:cut], *value.split(":"), *own[cut:]]))
            os.environ[name] = ":".join(sorted(set(folders), key=folders.index))
        elif not LEFT_OUT.fullmatch(name):
            os.environ.setdefault(name, value)


def _volumes() -> Dict[str, str]:
    rows = (line.split() for line in _read("/proc/self/mounts").splitlines())
    kinds = {row[1]: row[2] for row in rows if row[2] not in ("tmpfs", "ramfs") and "rw" in row[3].split(",")}
    return {top: kind for top, kind in kinds.items() if not SYSTEM_MOUNTS.match(top) and os.path.isdir(top)}


def ignores_modes(folder: str) -> bool:
    """For a folder that looks open to all. On many network volumes all do, and chmod has no effect."""
    mode = os.stat(folder).st_mode & 0o7777
    with contextlib.suppress(OSError):
        os.chmod(folder, mode & ~0o002)
    if os.stat(folder).st_mode & 0o002:
        return True
    os.chmod(folder, mode)
    return False


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.read())
    return ""

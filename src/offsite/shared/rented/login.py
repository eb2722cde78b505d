"""Takes the image's variables, and chooses the root. It travels with boot.py, and so imports nothing of offsite."""

import contextlib
import glob
import json
import os
import re
from typing import Dict

DEFAULT_ROOT = "~/.offsite"
RENTALS = {"RUNPOD_POD_ID": "RunPod", "VAST_CONTAINERLABEL": "Vast.ai"}
# A provider's keys are left out, so that no job can print them into a log.
LEFT_OUT = re.compile(
    r"(RUNPOD|VAST|CONTAINER|JUPYTER|OPEN_BUTTON|WEB)_(\w+_)?(KEY|TOKEN|PASSWORD)|OFFSITE_.*|(OLD)?PWD|SHLVL|TERM|_"
)
SSHD_FOLDERS = re.compile(r"(/usr(/local)?)?/(s?bin|games)|/snap/bin")
USUAL_FOLDERS = ("/venv/main/bin", "/opt/venv/bin", "/opt/conda/bin", "/usr/local/nvidia/bin", "/usr/local/cuda/bin")
SYSTEM_MOUNTS = re.compile(r"/$|/(proc|sys|dev|run|etc|usr|lib\w*|s?bin|var|tmp)(/|$)")


def arrive(root: str) -> str:
    """Returns the root to use in place of the target's."""
    for name in ("PATH", "LD_LIBRARY_PATH"):  # as they were before FIND_IMAGE_PYTHON
        os.environ[name] = os.environ.pop("OFFSITE_LOGIN_" + name)
        if not os.environ[name]:
            del os.environ[name]
    image = _image_variables()
    _adopt(image or {"PATH": ":".join(filter(os.path.isdir, USUAL_FOLDERS))})
    mark = next(filter(os.environ.get, RENTALS), "")
    volumes = _volumes()
    # Where no provider is known, another mount may well be other people's folder.
    default = "/workspace" if "/workspace" in volumes else min(volumes) if mark and len(volumes) == 1 else None
    born = _read("/proc/1/stat").rpartition(")")[2].split()[19:20]
    start = [_read("/proc/sys/kernel/random/boot_id")[:8], str(os.stat("/proc/self/ns/pid").st_ino), *born]
    found = {"provider": RENTALS.get(mark, ""), "rental": os.environ.get(mark, ""), "start": "-".join(start)}
    disks = {"volumes": volumes, "default_volume": default}
    os.environ["OFFSITE_CONTAINER"] = json.dumps({**found, **disks, "has_variables": bool(image)})
    home = os.path.realpath(os.path.expanduser(DEFAULT_ROOT))
    # Release 0.1 kept its runs at home, and they must still be found.
    stays = any(home.startswith(top + "/") for top in volumes) or glob.glob(glob.escape(home) + "/projects/*/runs/*")
    return default + "/.offsite" if default and root == DEFAULT_ROOT and not stays else root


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

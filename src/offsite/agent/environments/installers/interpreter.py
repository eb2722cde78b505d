"""Run as a script by the job's interpreter, which it describes as JSON."""

import glob
import importlib.util
import json
import os
import platform
import re
import site
import sys
import sysconfig
from typing import Dict, Optional


def find_pip() -> Optional[str]:
    """pip's package folder, or a wheel of it."""
    found = importlib.util.find_spec("pip")
    if found and found.origin and os.path.isfile(found.origin):
        return os.path.dirname(found.origin)
    return find_seed("pip")


def find_seed(name: str) -> Optional[str]:
    """The wheel that `python -m venv` would install."""
    folders = [sysconfig.get_path("stdlib") + "/ensurepip/_bundled", "/usr/share/python-wheels"]
    return next((wheel for folder in folders for wheel in glob.glob(f"{folder}/{name}-*.whl")), None)


def find_installed() -> Dict[str, str]:
    found: Dict[str, str] = {}
    for folder in filter(os.path.isdir, sys.path):
        for entry in os.listdir(folder):
            parts = re.fullmatch(r"([^-]+)-([^-]+?)(?:-py.*)?\.(?:dist|egg)-info", entry)
            if parts:
                found.setdefault(re.sub(r"[_.]+", "-", parts.group(1)).lower(), parts.group(2))
    return found


if __name__ == "__main__":
    version = "{}.{}".format(*sys.version_info)
    user_site = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    markers = {
        "implementation_name": sys.implementation.name,
        "implementation_version": platform.python_version(),
        "os_name": os.name,
        "platform_machine": platform.machine(),
        "platform_python_implementation": platform.python_implementation(),
        "platform_release": "",
        "platform_system": platform.system(),
        "platform_version": "",
        "python_full_version": platform.python_version(),
        "python_version": version,
        "sys_platform": sys.platform,
    }
    try:
        glibc = (os.confstr("CS_GNU_LIBC_VERSION") or "").rpartition(" ")[2]
    except (OSError, ValueError):
        glibc = ""
    wheels = {"machine": platform.machine(), "glibc": glibc, "macos": platform.mac_ver()[0]}
    facts = {
        "platform": dict(wheels, python=platform.python_version().rstrip("+"), markers=markers),
        "pip": find_pip(),
        "setuptools": find_seed("setuptools") if sys.version_info < (3, 12) else None,
        "packages": user_site + site.getsitepackages(),
        "installed": find_installed(),
    }
    print(json.dumps(facts))

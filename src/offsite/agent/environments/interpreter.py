"""Run as a script by the job's interpreter, which it describes as JSON."""

import glob
import importlib.util
import json
import os
import platform
import site
import sys
import sysconfig
from typing import Optional


def find_pip() -> Optional[str]:
    """pip's package folder, or a wheel of it."""
    found = importlib.util.find_spec("pip")
    if found and found.origin and os.path.isfile(found.origin):
        return os.path.dirname(found.origin)
    folders = [sysconfig.get_path("stdlib") + "/ensurepip/_bundled", "/usr/share/python-wheels"]
    return next((wheel for folder in folders for wheel in glob.glob(folder + "/pip-*.whl")), None)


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
    wheels = {"markers": markers, "glibc": glibc, "macos": platform.mac_ver()[0]}
    print(json.dumps({"platform": wheels, "pip": find_pip(), "packages": user_site + site.getsitepackages()}))

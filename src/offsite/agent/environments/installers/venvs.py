"""What is done to a virtual environment, whichever tool has filled it."""

import csv
import glob
import os
from shlex import quote
from typing import Dict, List, Optional
from urllib.parse import unquote, urlsplit

from offsite.agent.environments.builder import write_wrapper
from offsite.shared import files
from offsite.shared.schema import Table

OWN_PACKAGES = "OFFSITE_OWN_PACKAGES"
ADD_OWN_PACKAGES = (
    f"import os, site; os.environ.get({OWN_PACKAGES!r}) and site.addsitedir(os.environ[{OWN_PACKAGES!r}])"
)
LATE_PATH = "OFFSITE_LATE_PATH"
ADD_LATE_PATH = f"import os, sys; sys.path.extend(filter(None, os.environ.get({LATE_PATH!r}, '').split(':')))"
ENTRY_POINT = "import sys, {0}; sys.argv[0] = {2!r}; sys.exit({0}.{1}())"


def site_packages(venv: str) -> Optional[str]:
    found = glob.glob(glob.escape(venv) + "/lib/*/site-packages")
    return max(found, key=len) if found else None  # conda also has python3.1, a link to python3.12


def python_of(venv: str) -> str:
    return os.path.join(venv, "bin", "python")


def connect(venv: str, below: List[str], pip: Optional[str] = None, uv: Optional[str] = None) -> None:
    """Lets the venv see each run's own packages and the folders `below`, and gives it a `pip` command."""
    packages = site_packages(venv)
    assert packages
    lines = [ADD_OWN_PACKAGES, *(f"import site; site.addsitedir({folder!a})" for folder in below), ADD_LATE_PATH]
    if (pip or uv) and not os.path.exists(os.path.join(venv, "bin", "pip")):
        if pip and not pip.endswith(".whl"):
            os.mkdir(os.path.join(venv, "lent"))
            os.symlink(pip, os.path.join(venv, "lent", "pip"))
            pip = os.path.join(venv, "lent")
        lines.append(pip or "")
        # Without this, `pip` in a `setup` line would change the host's own Python.
        program = quote(python_of(venv)) + " -m pip" if pip else quote(uv or "") + " pip"
        for name in ("pip", "pip3"):
            write_wrapper(os.path.join(venv, "bin", name), program)
    files.replace_bytes(os.path.join(packages, "offsite.pth"), os.fsencode("\n".join([*lines, ""])), sync=False)


def _infos(venv: str, ending: str) -> List[str]:
    packages = site_packages(venv)
    return glob.glob(glob.escape(packages) + "/*" + ending) if packages else []


def lacks_files(venv: str) -> bool:
    """uv installs whatever a purge has left of a package in its cache."""
    for info in _infos(venv, ".dist-info"):
        try:
            with open(os.path.join(info, "RECORD"), encoding="utf-8") as record:
                listed = [row[0] for row in csv.reader(record) if row and not row[0].endswith(".pyc")]
        except FileNotFoundError:
            return True
        if not all(os.path.lexists(os.path.join(os.path.dirname(info), path)) for path in listed):
            return True
    return False


def installed_from(venv: str, code: str, own: List[str]) -> Dict[str, str]:
    """The packages that were installed from the `own` folders of `code`: each one's name and folder."""
    origins = {}
    for info in _infos(venv, ".dist-info"):
        origin = files.read_cache(os.path.join(info, "direct_url.json")) or {}
        if origin.get("url", "").startswith("file:"):
            folder = os.path.realpath(unquote(urlsplit(origin["url"]).path))
            origins[os.path.basename(info).partition("-")[0]] = folder
    for link in _infos(venv, ".egg-link"):  # from `setup.py develop`
        with open(link, encoding="utf-8") as file:
            folder = os.path.realpath(os.path.join(*file.read().split("\n")))
        origins[os.path.basename(link)[: -len(".egg-link")]] = folder
    folders = {os.path.realpath(os.path.join(code, folder)): folder for folder in own}
    return {name: folders[origin] for name, origin in origins.items() if origin in folders}


def register(venv: str, package: Table) -> None:
    """Gives own code that is not built its version and its commands, which hold none of that code."""
    name, version = package["name"], package.get("version") or "0"
    packages = site_packages(venv)
    assert packages
    folder = os.path.join(packages, "{}-{}.dist-info".format(name.replace("-", "_"), version))
    os.makedirs(folder, exist_ok=True)
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    for part, text in (("METADATA", metadata), ("RECORD", "")):
        files.replace_bytes(os.path.join(folder, part), text.encode("utf-8"), sync=False)
    for command, target in (package.get("scripts") or {}).items():
        if isinstance(target, str):
            module, _, function = target.replace(" ", "").partition(":")
            call = quote(ENTRY_POINT.format(module, function, command))
            program = os.path.join(venv, "bin", os.path.basename(command))
            write_wrapper(program, f"{quote(python_of(venv))} -c {call}")

"""Installs Python packages into a new virtual environment, with uv or pip."""

import contextlib
import csv
import glob
import json
import os
import re
from shlex import quote
from typing import List, Optional

from .. import files
from ..wire import Json
from . import indexes
from .cache import cache_folder, digest
from .requirements import Requirements
from .workshop import NoIndex, Unavailable, Workshop, require, write_program

INSTALL_HINT = "Correct the requirement that the lines above name. `pip_args` passes options, such as an index."
CACHE_DAMAGE = r"/archive-v\d+/|The wheel is invalid|Failed to install: "
SCRIPT = '#!/bin/sh\nexec {} -c {} "$@"\n'
ENTRY_POINT = "import sys, {0}; sys.argv[0] = {2!r}; sys.exit({0}.{1}())"


class Installer:
    """Making one settles where the packages will come from, and raises NoIndex if there is no such place."""

    def __init__(self, shop: Workshop, needs: Requirements) -> None:
        if not shop.python:
            raise Unavailable(
                "There is no Python to install into.", "", "Set `python`, or use an image with one.", "no_python"
            )
        self._shop, self._needs, self._python = shop, needs, shop.python
        self._own_names = needs.pin() if needs.lock else []
        self._options: List[str] = needs.options + shop.keys["pip_args"]
        self._settings = indexes.host_settings(shop.env)
        # uv does not see the packages that an image or a module provides, and would install them again.
        self._uv = None if shop.layered else shop.find("uv", "~/.cargo/bin")
        self._facts = self._describe()
        env = dict(shop.env, **self._settings)
        self._offline = indexes.why_unreachable(self._options, env, shop.spec.get("default_index") or "")
        self._wheels = self._find_wheels() if self._offline or not (self._uv or self._facts["pip"]) else None

    @property
    def needs_no_help(self) -> bool:
        """Whether the host has an installer and has reached an index."""
        return not (self._offline or self._wheels or "--no-index" in self._options)

    def _describe(self) -> Json:
        with open(os.path.join(os.path.dirname(__file__), "interpreter.py"), encoding="utf-8") as source:
            reply = self._shop.run([self._python, "-c", source.read()], capture=True)
        require(
            reply, "{} does not run.".format(self._python), "Choose a Python 3.6 or newer with `python` or `modules`."
        )
        return dict(json.loads(reply.stdout.splitlines()[-1]))

    def _find_wheels(self) -> Optional[str]:
        needs = self._needs
        lines = needs.lines if self._offline else []
        builds = self._offline and (needs.borrowed or needs.vendored)
        tools = ([] if self._uv or self._facts["pip"] else ["pip"]) + (["setuptools", "wheel"] if builds else [])
        if not lines and not tools:
            return None
        wanted = dict(
            self._facts["platform"], lines=lines, tools=tools, constraints=needs.constraints, options=self._options
        )
        folder = os.path.join(cache_folder(self._shop.spec["scratch"]), "wheels-" + digest(wanted))
        if os.path.isdir(folder) and not self._shop.order.may_ask_for_wheels:
            return self._shop.shelf(os.path.basename(folder))
        fact = "This host cannot reach a package index." if self._offline else "This host has neither uv nor pip."
        hint = "Launch again from a machine that can fetch the wheels, or name a mirror in `pip_args`."
        error = NoIndex(fact, self._offline or "", hint, "no_index")
        error.wanted = dict(wanted, folder=folder, why=fact)
        raise error

    def install(self, venv: str, code: str) -> None:
        """`code` has the project's files."""
        shop, needs = self._shop, self._needs
        shop.say(
            "Installing with {}{}.".format(
                "uv" if self._uv else "pip", ", from wheels that were sent" * bool(self._offline and self._wheels)
            )
        )
        variables = {"UV_INDEX_STRATEGY": "unsafe-best-match", "PIP_DISABLE_PIP_VERSION_CHECK": "1", **shop.env}
        variables.update(self._settings, VIRTUAL_ENV=venv, UV_PROJECT_ENVIRONMENT=venv, PIP_USER="0", PIP_NO_INPUT="1")
        syncs = self._uv and needs.lock and not self._offline and not shop.keys["pip_args"]
        if syncs:
            words = self._sync_words(code)
        else:
            created = shop.run([self._python, "-m", "venv", "--without-pip", venv])
            require(
                created, "{} cannot make a virtual environment.".format(self._python), "Choose another with `python`."
            )
            self._lend(venv)
            words = self._install_words(venv)
        if words:
            reply = shop.run(words, code, False, **variables)
            if self._uv and (re.search(CACHE_DAMAGE, reply.stderr) if reply.status else _lacks_files(venv)):
                shop.say("uv's cache may have lost files, so the packages are installed again without it.")
                reply = shop.run([*words, "--no-cache", "--reinstall"], code, False, **variables)
            require(reply, "The job's packages did not install.", INSTALL_HINT)
        if syncs:
            self._lend(venv)
        _return_borrowed(venv, [os.path.join(code, folder) for folder in needs.own])
        for facts in filter(None, needs.own.values()):
            _register(venv, facts)

    def _sync_words(self, code: str) -> List[str]:
        assert self._uv and self._needs.lock
        folder = os.path.join(code, os.path.dirname(self._needs.lock))
        words = [self._uv, "sync", "--frozen", "--no-dev", "--directory", folder, *self._needs.lock_options]
        words += ["--python", self._python] if self._shop.keys["python"] else []
        return words + ["--no-install-package=" + name for name in self._own_names]

    def _install_words(self, venv: str) -> List[str]:
        needs, python, options = self._needs, os.path.join(venv, "bin", "python"), self._options
        if self._offline or "PIP_NO_INDEX" in self._settings:
            options = indexes.split_options(options, indexes.INDEX_OPTIONS + indexes.EXTRA_OPTIONS)[1]
            options += ["--no-index"] * ("--no-index" not in options)
        for option, lines in (("--requirement", needs.lines), ("--constraint", needs.constraints)):
            if lines:
                listing = os.path.join(venv, option[2:] + "s.txt")
                files.write_new(listing, "\n".join(lines).encode("utf-8") + b"\n", sync=False)
                options = [*options, option, listing]
        if not (needs.lines or needs.borrowed or needs.vendored):
            return []
        tool = [self._uv, "pip", "install", "--python", python] if self._uv else [python, "-m", "pip", "install"]
        return (
            tool + options + (["--find-links", self._wheels] if self._wheels else []) + needs.borrowed + needs.vendored
        )

    def _lend(self, venv: str) -> None:
        """Lets the venv use the pip that there is, which takes no time, and the packages that it is layered on."""
        sent = glob.glob(glob.escape(self._wheels) + "/pip-*.whl") if self._wheels else []
        pip, lines = self._facts["pip"] or next(iter(sent), None), []
        if pip and not pip.endswith(".whl"):
            os.mkdir(os.path.join(venv, "lent"))
            os.symlink(pip, os.path.join(venv, "lent", "pip"))
            pip = os.path.join(venv, "lent")
        if self._shop.layered:
            lines += ["import site; site.addsitedir({!a})".format(folder) for folder in self._facts["packages"]]
        files.write_new(
            os.path.join(site_packages(venv), "offsite.pth"), os.fsencode("\n".join([*lines, pip or "", ""]))
        )
        # Without this, `pip` in a `setup` line would change the host's own Python.
        program = quote(os.path.join(venv, "bin", "python")) + " -m pip" if pip else quote(self._uv or "") + " pip"
        for name in ("pip", "pip3"):
            write_program(os.path.join(venv, "bin", name), '#!/bin/sh\nexec {} "$@"\n'.format(program))


def site_packages(venv: str) -> str:
    return glob.glob(glob.escape(venv) + "/lib/*/site-packages")[0]


def _lacks_files(venv: str) -> bool:
    """uv installs whatever a purge has left of a package in its cache."""
    packages = site_packages(venv)
    for info in glob.glob(glob.escape(packages) + "/*.dist-info"):
        try:
            with open(os.path.join(info, "RECORD"), encoding="utf-8") as record:
                paths = [row[0] for row in csv.reader(record) if row and not row[0].endswith(".pyc")]
        except FileNotFoundError:
            return True
        if not all(os.path.lexists(os.path.join(packages, path)) for path in paths):
            return True
    return False


def _register(venv: str, facts: Json) -> None:
    """Gives own code its version and its commands, which hold none of that code."""
    name, version = facts["name"], facts["version"] or "0"
    folder = os.path.join(site_packages(venv), "{}-{}.dist-info".format(name.replace("-", "_"), version))
    os.makedirs(folder, exist_ok=True)
    metadata = "Metadata-Version: 2.1\nName: {}\nVersion: {}\n".format(name, version)
    for part, text in (("METADATA", metadata), ("RECORD", "")):
        files.replace_bytes(os.path.join(folder, part), text.encode("utf-8"), sync=False)
    for command, target in (facts["scripts"] or {}).items():
        module, _, function = target.replace(" ", "").partition(":")
        call = quote(ENTRY_POINT.format(module, function, command))
        program = os.path.join(venv, "bin", os.path.basename(command))
        write_program(program, SCRIPT.format(quote(os.path.join(venv, "bin", "python")), call))


def _return_borrowed(venv: str, folders: List[str]) -> None:
    """Takes own code out again, once its install has brought in what it needs. Its version and commands stay."""
    from urllib.parse import unquote, urlsplit

    packages, own = site_packages(venv), set(map(os.path.realpath, folders))
    for info in glob.glob(glob.escape(packages) + "/*.dist-info"):
        origin = files.read_cache(os.path.join(info, "direct_url.json"))
        if not origin or os.path.realpath(unquote(urlsplit(origin["url"]).path)) not in own:
            continue
        commands = ""
        with contextlib.suppress(OSError), open(os.path.join(info, "entry_points.txt"), encoding="utf-8") as file:
            commands = "\n" + file.read().replace(" ", "")
        with open(os.path.join(info, "RECORD"), encoding="utf-8") as record:
            installed = [os.path.normpath(os.path.join(packages, row[0])) for row in csv.reader(record) if row]
        for path in installed:
            is_command = os.path.dirname(path) == venv + "/bin" and "\n{}=".format(os.path.basename(path)) in commands
            if not is_command and not path.startswith(info):
                files.remove(path)
                with contextlib.suppress(OSError):
                    os.removedirs(os.path.dirname(path))

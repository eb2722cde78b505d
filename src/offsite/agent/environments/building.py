"""The layer that offsite builds: `requirements`, then `setup`."""

import glob
import os
import re
from typing import List, Optional

from .. import files
from ..errors import OffsiteError
from ..wire import Json
from .cache import Entry
from .requirements import Requirements
from .workshop import NoIndex, NotBuilt, Workshop, require

NETWORK_FAILURE = r"(?i)resolve host|could(n.t| not) connect|CONNECTION FAILED|timeout was reached|unreachable"


def run_lines(shop: Workshop, key: str, folder: str) -> None:
    """The lines share one shell, which stops at the first failure."""
    script = "\n".join("{ " + line + "\n} || exit" if "\n" not in line else line for line in shop.keys[key])
    either_shell = 'command -v bash >/dev/null && exec bash -ec "$0"; set -e; eval "$0"'
    hint = "Correct `{}`. The lines run in a shell at the project's top.".format(key)
    require(shop.run(["/bin/sh", "-c", either_shell, script], folder), "A `{}` line failed.".format(key), hint)


class Build:
    def __init__(self, shop: Workshop) -> None:
        self.shop, self.path = shop, shop.keys["requirements"]
        self.needs = Requirements(shop.project)
        self.conda_file: Optional[str] = None
        if self.path and self.path.endswith((".yml", ".yaml")):
            from .conda import split_pip

            self.conda_file, lines = split_pip(shop.project.text(self.path, "`requirements`"))
            self.needs.add_lines(lines, os.path.dirname(self.path), self.needs.lines)
        elif self.path:
            self.needs.add_file(self.path, shop.keys["extras"])

    def apply(self) -> List[str]:
        """Returns the folders of the project that hold its own packages."""
        shop, setup = self.shop, self.shop.keys["setup"]
        inputs = [self.conda_file, self.needs.inputs(), shop.keys["pip_args"], setup, shop.project.mentioned(setup)]
        entry = shop.entry("env", bool(self.path), *inputs)
        built = shop.cached(entry) or self._build(entry)
        self._enter(built)
        shop.facts.update(built=built["folder"])
        shop.unaided = bool(built.get("unaided"))
        return list(self.needs.own)

    def _build(self, entry: Entry) -> Json:
        from .packages import Installer

        shop = self.shop
        what = "the environment from " + (self.path or "`setup`")
        try:
            try:
                return shop.obtain(entry, what, self._make)
            except NotBuilt:
                if self.path and not self.conda_file and shop.order.may_ask_for_wheels:
                    Installer(shop, self.needs)
                raise
        except (NoIndex, NotBuilt):
            built = None if not shop.order.context else self._for_another_cpu(entry)
            if not built:
                raise
            return built

    def _for_another_cpu(self, entry: Entry) -> Optional[Json]:
        """A compute node with no network can only take what the login node has built."""
        for path in sorted(glob.glob(glob.escape(entry.path.rpartition("-")[0]) + "-*")):
            built = self.shop.cached(Entry(self.shop.spec["scratch"], os.path.basename(path)))
            if built:
                self.shop.say("This node cannot build the environment, and uses one made for another CPU type.")
                return built
        return None

    def _make(self, folder: str) -> Json:
        from . import conda, indexes
        from .packages import Installer, site_packages

        shop, needs = self.shop, self.needs
        before = dict(shop.env), shop.python, shop.layered
        built: Json = {"folder": folder, "conda": bool(self.conda_file)}
        try:
            if self.conda_file:
                try:
                    conda.create(shop, conda.find_conda(shop), self.conda_file, os.path.join(folder, "conda"))
                except OffsiteError as error:
                    cut_off = re.search(NETWORK_FAILURE, error.evidence) and shop.order.context
                    raise NoIndex(error.fact, error.evidence, error.hint, error.code) if cut_off else error from None
                self._enter(built)
                shop.layered = True
            code = shop.project.checkout(folder)
            if self.path and (not self.conda_file or needs.lines or needs.own or needs.vendored):
                venv = os.path.join(folder, "venv")
                installer = Installer(shop, needs)
                installer.install(venv, code)
                packages = os.path.relpath(site_packages(venv), folder)
                built.update(packages=packages, layered=shop.layered, unaided=installer.needs_no_help)
            if shop.keys["setup"]:
                self._enter(built)
                shop.env.update(indexes.host_settings(shop.env))
                os.mkdir(os.path.join(folder, "bin"))
                run_lines(shop, "setup", code)  # what they leave there may be in use: `pip install -e` of a clone
            elif code != shop.spec["work"]:
                files.remove_tree(code)
        finally:
            shop.env, shop.python, shop.layered = before
        return built

    def _enter(self, built: Json) -> None:
        shop, folder = self.shop, built["folder"]
        if built["conda"]:
            from .activation import LEAVE_OTHERS, Step, activate, conda_steps

            shop.python = activate(shop, [Step(LEAVE_OTHERS), *conda_steps(shop, folder + "/conda")])["python"]
        if built.get("packages"):
            shop.env.pop("PYTHONHOME", None)
            shop.env["VIRTUAL_ENV"], shop.python = folder + "/venv", folder + "/venv/bin/python"
            shop.put_first("PATH", folder + "/venv/bin")
            if built["layered"]:
                # Programs of the layer below, such as an image's torchrun, start that layer's interpreter.
                shop.put_first("PYTHONPATH", os.path.join(folder, built["packages"]))
        if shop.keys["setup"]:
            shop.env["OFFSITE_ENV_DIR"] = folder
            shop.put_first("PATH", folder + "/bin")

"""The layer that offsite builds: `requirements`, then `setup`."""

import os
from typing import List, Optional

from offsite.shared import files
from offsite.shared.compat import Literal
from offsite.shared.dependencies import indexes, manifests
from offsite.shared.dependencies.tools import tool_in
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import EnvironmentFacts

from .base import KEYS
from .builder import EnvironmentBuilder, NotBuilt, NoTool, require
from .cache import BuildRecord, CacheEntry, read_record
from .installers import conda, own_code, venvs
from .installers.base import Installer
from .installers.pip import Pip
from .installers.pixi import Pixi
from .installers.poetry import Poetry
from .installers.uv import UvProject

# A class's name is part of its builds' cache keys.
INSTALLERS = {"pip": Pip, "uv": UvProject, "poetry": Poetry, "pixi": Pixi, "conda": conda.Conda}
LIST_MODULES = "import pkgutil; print(*(name for _, name, _ in pkgutil.iter_modules()))"
ShellKey = Literal["setup", "prepare"]


def run_lines(builder: EnvironmentBuilder, key: ShellKey, folder: str) -> None:
    """The lines share one shell, which stops at the first failure."""
    script = "\n".join("{ " + line + "\n} || exit" if "\n" not in line else line for line in builder.keys[key])
    either_shell = 'command -v bash >/dev/null && exec bash -ec "$0"; set -e; eval "$0"'
    hint = f"Correct `{key}`. The lines run in a shell at the project's top."
    require(builder.run(["/bin/sh", "-c", either_shell, script], folder), f"A `{key}` line failed.", hint)


def installer_for(builder: EnvironmentBuilder, path: str) -> Installer:
    try:
        builder.project.text(path)
        tool = manifests.tool_for(builder.project, manifests.join(path), tool_in(builder.spec["command"]))
        return INSTALLERS[tool](builder, path)
    except manifests.WRONG_SHAPE as error:
        raise manifests.unreadable(path, error) from None


class Build:
    def __init__(self, builder: EnvironmentBuilder) -> None:
        self.builder, self.path = builder, builder.keys["requirements"]
        self.installer = installer_for(builder, self.path) if self.path else None

    def apply(self) -> List[str]:
        """Returns the folders of the project that hold its own packages."""
        builder = self.builder
        if builder.request.running is not None:
            return self._join(builder.request.running)
        python = builder.python
        if self.installer:
            self.installer.choose_python()
        inputs = list(builder.inputs)
        try:
            return self._apply()
        except NoTool as error:
            builder.inputs = inputs
            self._pass_over(error)
            builder.python = builder.python if self.installer else python
            return self._apply() if self.installer or builder.keys["setup"] else []

    def _pass_over(self, error: NoTool) -> None:
        assert self.installer
        called = tool_in(self.builder.spec["command"])
        if called and not self.builder.in_container and not self.builder.find(called):
            raise error  # the command itself could not start
        self.installer = self.installer.second_best()
        if not self.installer and not self.builder.spec["guessed_requirements"]:
            raise error
        self.path = self.installer.path if self.installer else None
        instead = "pip installs the dependencies under [project]" if self.installer else "the host is used as it is"
        notice = f"{error.fact} Its files are passed over, and {instead}. {error.hint}"
        (self.builder.request.announce or self.builder.say)(notice)
        self.builder.facts["passed_over"] = error.fact

    def _apply(self) -> List[str]:
        builder, setup, installer = self.builder, self.builder.keys["setup"], self.installer
        inputs = [type(installer).__name__, installer.inputs()] if installer else None
        entry = builder.entry("env", inputs, builder.keys["pip_args"], setup, builder.project.mentioned(setup))
        try:
            what = "the environment from " + (self.path or "`setup`")
            built = self._from_first_release(entry) or builder.obtain_or_borrow(entry, what, self._make)
        except NotBuilt:
            if installer:
                installer.check()
            raise
        self._enter(built)
        builder.facts["built"] = built["folder"]
        builder.self_sufficient = bool(installer and not (built.get("wheels") or built.get("offline")))
        if installer and built.get("editable"):
            own_code.provide(installer, built)
        return built.get("own", [])

    def _from_first_release(self, entry: CacheEntry) -> Optional[BuildRecord]:
        """Release 0.1.0 named its builds otherwise. A run that has one keeps it, or its versions would change."""
        builder, context = self.builder, self.builder.context
        if not context or context.attempt.number == 1 or not isinstance(self.installer, Pip):
            return None
        last = Attempt(context.attempt.run, context.attempt.number - 1)
        folder = last.progress().get("environment", {}).get("built")
        if not folder or any(last.spec.get(key) != builder.spec.get(key) for key in ("snapshot", "place", "vars")):
            return None
        name = os.path.basename(os.path.dirname(folder))
        is_same_job = all(last.spec["job"].get(key) == builder.spec["job"].get(key) for key in (*KEYS, "environments"))
        is_same_cpu = name.rpartition("-")[2] == entry.name.rpartition("-")[2]
        built = builder.cached(CacheEntry(builder.spec["scratch"], name)) if is_same_job and is_same_cpu else None
        return {**built, "own": self.installer.own} if built and "own" not in built and built.get("packages") else None

    def _join(self, facts: EnvironmentFacts) -> List[str]:
        """The very build that the job has, which an earlier release may have named otherwise."""
        if not facts.get("built"):
            return []
        folder = facts["built"]
        record = read_record(os.path.dirname(folder))
        if not record or not os.path.isdir(folder):
            raise NotBuilt("The run's environment has gone.", folder, "`offsite resume` builds it again.", "not_built")
        if facts.get("passed_over") and self.installer:
            self.installer = self.installer.second_best()
        self._enter({**record, "folder": folder})
        if facts.get("own_packages"):
            own_code.enter(self.builder, facts["own_packages"])
        return record.get("own", self.installer.own if self.installer else [])

    def _make(self, folder: str) -> BuildRecord:
        builder = self.builder
        before = dict(builder.env), builder.python, builder.layered
        built: BuildRecord = {"folder": folder}
        try:
            code = builder.checkout(folder)
            if self.installer:
                built.update(self.installer.install(folder, code))
            if built.get("venv"):
                venv = built["venv"]
                for table in filter(None, (manifests.package_table(builder.project, own) for own in built["own"])):
                    venvs.register(venv, table)
                packages = os.path.relpath(venvs.site_packages(venv) or "", folder)
                built.update({"venv": os.path.relpath(venv, folder), "packages": packages, "layered": builder.layered})
            prefix = os.path.join(folder, built.get("venv") or "conda")
            # A layer below may have a stale copy of the project.
            if self.installer and not before[2] and venvs.site_packages(prefix):
                listed = builder.run([venvs.python_of(prefix), "-I", "-c", LIST_MODULES], capture=True)
                built["modules"] = listed.stdout.split()
            if builder.keys["setup"]:
                self._enter(built)
                builder.env.update(indexes.host_settings(builder.env))
                os.mkdir(os.path.join(folder, "bin"))
                run_lines(builder, "setup", code)  # what they leave there may be in use: `pip install -e` of a clone
            elif not built.get("keeps_code"):
                files.remove_tree(os.path.join(folder, "code"))
        finally:
            builder.env, builder.python, builder.layered = before
        return built

    def _enter(self, built: BuildRecord) -> None:
        builder, folder = self.builder, built["folder"]
        builder.installed_modules = built.get("modules", [])
        if built.get("conda"):
            conda.enter(builder, folder)
        if built.get("packages") and not built.get("keeps_code"):
            venv = os.path.join(folder, built.get("venv", "venv"))
            builder.env.pop("PYTHONHOME", None)
            builder.env["VIRTUAL_ENV"], builder.python = venv, venvs.python_of(venv)
            builder.put_first("PATH", venv + "/bin")
            if built["layered"]:
                # Programs of the layer below, such as an image's torchrun, start that layer's interpreter.
                builder.put_first("PYTHONPATH", os.path.join(folder, built["packages"]))
        if self.installer:
            self.installer.enter(built)
        if builder.keys["setup"]:
            builder.env["OFFSITE_ENV_DIR"] = folder
            builder.put_first("PATH", folder + "/bin")

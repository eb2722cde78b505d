"""A pixi workspace, installed and activated by pixi."""

import contextlib
import os
import re
from typing import List, Optional

from offsite.agent.environments.activation import LEAVE_OTHERS, ShellStep, activate
from offsite.agent.environments.builder import EnvironmentBuilder, NoIndex, NoTool, require
from offsite.agent.environments.cache import BuildRecord, CacheEntry
from offsite.shared import files
from offsite.shared.dependencies import manifests
from offsite.shared.dependencies.manifests import dig, join
from offsite.shared.dependencies.project import ProjectReader
from offsite.shared.dependencies.tools import text_of
from offsite.shared.errors import OffsiteError
from offsite.shared.schema import Table
from offsite.shared.tree.entries import hash_inputs

from . import conda, venvs
from .base import Installer
from .pip import Pip

PIXI_ITSELF = "channels: [conda-forge, nodefaults]\ndependencies: [pixi]\n"
PIXI_RUN = re.compile(r"\s*pixi +run +(?:--frozen +)?(?:(?:-e|--environment)[ =]([\w-]+) +)?(?:--frozen +)?[^-\s]")


class Pixi(Installer):
    def __init__(self, builder: EnvironmentBuilder, path: str) -> None:
        super().__init__(builder, path)
        self.paths = manifests.local_paths(self.project, self.folder)
        self._on_host = None if builder.in_container else builder.find("pixi", "~/.pixi/bin")
        self._entry = CacheEntry(builder.spec["scratch"], "pixi-" + hash_inputs(builder.inputs))
        if len(builder.keys["extras"]) > 1:
            hint = "Name one of its [environments], which may combine several features."
            raise OffsiteError("`extras` has several names, and pixi takes one.", self.path, hint, "bad_requirements")
        self._run = PIXI_RUN.match(text_of(builder.spec["command"]))
        self._names = [self._run.group(1)] if self._run and self._run.group(1) else builder.keys["extras"]

    def second_best(self) -> Optional[Installer]:
        is_plain = self.path.endswith("pyproject.toml") and len(self.paths) == 1
        listed = dig(manifests.document(self.project, self.folder), "project", "dependencies")
        return Pip(self.builder, self.path) if is_plain and listed else None

    def inputs(self) -> List[object]:
        return [self.folder, self._names, *super().inputs()[2:]]

    def _missing(self, evidence: str) -> NoTool:
        fact = f"pixi, which {self.path} needs, is not on this host and could not be fetched."
        return NoTool(fact, evidence, "Put pixi or micromamba in ~/.local/bin there.", "no_pixi")

    def check(self) -> None:
        if not (self._on_host or self._entry.ready() or conda.find_conda(self.builder)):
            raise self._missing("It comes from conda-forge, and there is no conda, mamba or micromamba.")
        if len(self.paths) > 1 or manifests.has_build_system(self.project, self.folder):
            self.uv()  # for the project's own packages

    def _fetch(self, folder: str) -> BuildRecord:
        try:
            conda.create(self.builder, PIXI_ITSELF, os.path.join(folder, "conda"), "pixi")
        except OffsiteError as error:
            raise self._missing(error.evidence) from None
        # Only the program is on the job's PATH, and not the tools that it came with.
        os.mkdir(os.path.join(folder, "bin"))
        os.symlink("../conda/bin/pixi", os.path.join(folder, "bin", "pixi"))
        return {}

    def install(self, folder: str, code: str) -> BuildRecord:
        builder, cwd = self.builder, join(code, self.folder)
        self.check()
        manifests.require_paths(self.project, self.paths, self.path)
        pixi = self._on_host or builder.obtain(self._entry, "pixi", self._fetch)["folder"] + "/bin/pixi"
        builder.say("Installing with pixi.")
        choice = ["--environment=" + name for name in self._names]
        lock = join(self.folder, "pixi.lock")
        reply = builder.run([pixi, "install", *choice], cwd, PIXI_NO_PROGRESS="true")
        if reply.status and builder.context and re.search(conda.NETWORK_FAILURE + "|error sending", reply.stderr):
            hint = "Give this host a proxy or a mirror in pixi's settings. Nothing can be sent for pixi."
            raise NoIndex("pixi cannot reach an address that it needs.", reply.stderr, hint, "no_index")
        require(reply, "`pixi install` failed.", "Correct the package or the channel that the lines above name.")
        if self.project.has(lock) and self.project.read(lock) != ProjectReader(code).read(lock):
            builder.say(f"{lock} is out of date, so pixi has updated a copy of it. Run `pixi lock`.")
        words = [pixi, "shell-hook", "--frozen", "--shell=bash", "--change-ps1=false", *choice]
        reply = require(builder.run(words, cwd, capture=True), "`pixi shell-hook` failed.", "Try it on your machine.")
        hook = reply.stdout.replace(builder.env.get("PATH", os.defpath), "$PATH")
        built: BuildRecord = {"hook": hook, "code": code, "pixi": pixi, "keeps_code": True}
        prefix = re.findall(r"""(?m)^export CONDA_PREFIX=['"]?(.*?)['"]?$""", reply.stdout)[0]
        if builder.spec["in_place"] or not venvs.site_packages(prefix):
            return built
        editable = self.take_out_own(prefix, code)
        venvs.connect(prefix, [])
        return {**built, "venv": prefix, "own": editable, "editable": dict.fromkeys(editable)}

    def enter(self, built: BuildRecord) -> None:
        builder = self.builder
        if "hook" not in built:
            return
        # The packages stay in the build's copy of the project. Whatever else is named there is the run's own.
        in_build = re.compile(re.escape(os.path.realpath(built["code"])) + r"""(?![^\s:'"]*/\.pixi/)""")
        hook = in_build.sub(lambda _: builder.spec["work"], built["hook"]) if builder.context else built["hook"]
        steps = [ShellStep(LEAVE_OTHERS), ShellStep(hook, "pixi's environment was not activated.", "Try `pixi shell`.")]
        builder.python = activate(builder, steps)[0] or None
        self.offer(built["pixi"])
        if builder.context and not builder.spec["in_place"]:
            self._link_environments(join(built["code"], self.folder, ".pixi/envs"))

    def _link_environments(self, envs: str) -> None:
        """`pixi run` would otherwise install again in the work folder, and on a node with no network."""
        link = join(self.builder.spec["work"], self.folder, ".pixi/envs")
        if self.builder.request.may_build and os.path.islink(link) and not self._stays_in_one_environment():
            files.remove(link)  # from an earlier attempt, and pixi must not install through it
        if os.path.islink(envs) or not self._stays_in_one_environment():
            return
        draft = link + "." + files.unique_word()
        with contextlib.suppress(OSError):  # pixi then installs for itself
            os.makedirs(os.path.dirname(link), exist_ok=True)
            os.symlink(envs, draft)
            os.replace(draft, link)
            self.builder.env.update(PIXI_FROZEN="true", PIXI_NO_INSTALL="true")

    def _stays_in_one_environment(self) -> bool:
        """A feature's task, or a step that names an environment, makes pixi choose one that was not built."""
        text = text_of(self.builder.spec["command"])
        whole = manifests.document(self.project, self.folder, "pixi.toml")
        whole = whole or dig(manifests.document(self.project, self.folder), "tool", "pixi") or {}
        features = (whole.get("feature") or {}).values()
        tasks = repr([_tasks(table) for table in (whole, *features)])
        if not self._run or len(re.findall(r"\bpixi +\w", text + tasks)) > 1 or "environment':" in tasks:
            return False
        reached = re.findall(r"[\w.:-]+", text + repr(_tasks(whole)))
        return bool(self._run.group(1)) or not any(name in reached for table in features for name in _tasks(table))


def _tasks(table: Table) -> Table:
    tables = [table, *(table.get("target") or {}).values()]
    return {name: task for each in tables for name, task in (each.get("tasks") or {}).items()}

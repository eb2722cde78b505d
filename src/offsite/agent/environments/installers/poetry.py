"""A Poetry project, installed by Poetry."""

import os
import re
from typing import List, Optional

from offsite.agent.environments.builder import EnvironmentBuilder, NoTool, require
from offsite.agent.environments.cache import BuildRecord, CacheEntry
from offsite.shared.dependencies import indexes, manifests
from offsite.shared.dependencies.manifests import dig, join, name_of
from offsite.shared.dependencies.project import ProjectReader
from offsite.shared.schema import Table
from offsite.shared.tree.entries import hash_inputs

from . import venvs
from .base import Installer
from .pip import Pip


class Poetry(Installer):
    chooses_python = False

    def __init__(self, builder: EnvironmentBuilder, path: str) -> None:
        super().__init__(builder, path)
        self.project.text(join(self.folder, "pyproject.toml"), self.path)
        self.paths = manifests.local_paths(self.project, self.folder)
        self._whole = manifests.document(self.project, self.folder)
        self._sources: List[Table] = dig(self._whole, "tool", "poetry", "source") or []
        self._on_host = None if builder.in_container else builder.find("poetry")
        self._entry = CacheEntry(builder.spec["scratch"], "poetry-" + hash_inputs(builder.inputs))

    def second_best(self) -> Optional[Installer]:
        is_plain = dig(self._whole, "project", "dependencies") and len(self.paths) == 1 and not self._sources
        return Pip(self.builder, join(self.folder, "pyproject.toml")) if is_plain else None

    def _primary(self) -> List[str]:
        """The indexes that the project has in PyPI's place."""
        sources = [each for each in self._sources if each.get("priority") not in ("explicit", "supplemental")]
        return [each["url"] for each in sources if "url" in each]

    def check(self) -> None:
        why_offline = self.why_offline(self.mirror_options())
        has_own_index = any(not indexes.probe(address, self.builder.env) for address in self._primary())
        if why_offline and not (has_own_index and self._on_host):
            hint = "Export a requirements file and name it as `requirements`, and its wheels will be sent."
            fact = f"Poetry cannot install {self.path} on this host, which reaches no package index."
            raise NoTool(fact, why_offline, hint, "no_poetry")
        self.uv()

    def _fetch(self, folder: str) -> BuildRecord:
        """Only the program is on the job's PATH, and not the Python that runs it."""
        folders = {"UV_TOOL_DIR": folder + "/tools", "UV_TOOL_BIN_DIR": folder + "/bin"}
        words = ["tool", "install", "--quiet", *self.mirror_options(), "poetry"]
        reply = self.builder.run([self.uv(), *words], "/", False, **indexes.host_settings(self.builder.env), **folders)
        if reply.status:
            fact = f"Poetry, which {self.path} needs, is not on this host and could not be fetched."
            hint = "Install Poetry there, or export a requirements file and name it as `requirements`."
            raise NoTool(fact, reply.stderr, hint, "no_poetry")
        return {}

    def install(self, folder: str, code: str) -> BuildRecord:
        builder, cwd = self.builder, os.path.join(code, self.folder)
        self.check()
        manifests.require_paths(self.project, self.paths, self.path)
        poetry = self._on_host or builder.obtain(self._entry, "Poetry", self._fetch)["folder"] + "/bin/poetry"
        builder.say("Installing with Poetry.")
        variables = {
            **indexes.host_settings(builder.env),
            "POETRY_VIRTUALENVS_CREATE": "true",
            "POETRY_VIRTUALENVS_IN_PROJECT": "false",
            "POETRY_VIRTUALENVS_PATH": os.path.join(folder, "poetry"),
            "POETRY_KEYRING_ENABLED": "false",  # it would wait for a desktop's password prompt
        }

        def run(*words: str) -> str:
            # With either variable, Poetry would install into the environment that it names.
            command = ["env", "-u", "VIRTUAL_ENV", "-u", "CONDA_PREFIX", poetry, "--no-interaction", *words]
            hint = "Correct what the lines above name. If the lock is out of date, run `poetry lock`."
            reply = builder.run(command, cwd, words[:2] == ("env", "info"), **variables)
            return require(reply, f"`poetry {words[0]}` failed.", hint).stdout.strip()

        if builder.python and (builder.keys["python"] or builder.layered or self.is_pinned):
            run("env", "use", builder.python)
        mirror = self._mirror()
        if mirror and not builder.spec["in_place"]:
            lock = join(self.folder, "poetry.lock")
            run("source", "add", "--priority=primary", "mirror", mirror)
            version = builder.run([poetry, "--version"], capture=True).stdout
            run("lock", *(["--no-update"] if re.search(r"\bversion 1\.", version) else []))
            changed = manifests.changed_packages(self.project.text_if_any(lock), ProjectReader(code).text_if_any(lock))
            if changed:
                builder.say("poetry.lock is out of date, or this host's mirror differs. These changed: " + changed)
        run("install", "--no-root", *self._choice())
        venv = run("env", "info", "--path").splitlines()[-1]
        editable = self.take_out_own(venv, code)
        venvs.connect(venv, self.describe()["packages"] if builder.layered else [], None, self.uv())
        editable += [self.folder] if manifests.has_build_system(self.project, self.folder) else []
        own = sorted({self.folder, *editable})
        return {"venv": venv, "own": own, "editable": dict.fromkeys(editable), "poetry": poetry}

    def _mirror(self) -> Optional[str]:
        """Poetry reads none of pip's settings."""
        if self._primary() or not indexes.probe(self.builder.spec["default_index"] or "", self.builder.env):
            return None
        named = indexes.split_options(self.builder.keys["pip_args"], indexes.INDEX_OPTIONS)[0]
        return named[-1] if named else indexes.host_settings(self.builder.env).get("PIP_INDEX_URL")

    def _choice(self) -> List[str]:
        tables = (dig(self._whole, "tool", "poetry", "group"), self._whole.get("dependency-groups"))
        groups = {name_of(name) for table in tables for name in table or ()}
        return [("--with=" if name_of(name) in groups else "--extras=") + name for name in self.builder.keys["extras"]]

    def enter(self, built: BuildRecord) -> None:
        self.offer(built.get("poetry"))

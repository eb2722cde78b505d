"""Finds uv, or has the client send it, and runs it."""

import os
import re
from typing import Dict, List, Optional, Sequence

from offsite.agent.environments.builder import EnvironmentBuilder, NoIndex, Unavailable
from offsite.agent.environments.cache import cache_folder
from offsite.shared.dependencies import indexes, manifests
from offsite.shared.dependencies.digest import digest
from offsite.shared.tools import Reply, find_tool
from offsite.shared.wire import Json

from . import venvs
from .base import Installer

OLDEST_VERSION = (0, 8)
CACHE_DAMAGE = r"/archive-v\d+/|The wheel is invalid|Failed to install: "


class UvUser(Installer):
    """An installer that has work for uv."""

    _uv: Optional[str] = None

    def uv(self) -> str:
        self._uv = self._uv or self._hosts_uv() or self._sent_uv()
        return self._uv

    def _hosts_uv(self) -> Optional[str]:
        # A container sees the cache of builds, and none of the host's programs.
        found = "uv" if self.builder.container else self.builder.find("uv", "~/.cargo/bin")
        if not found:
            return None
        said = self.builder.run(["/bin/sh", "-c", '"$0" --version 2>&1', found], capture=True).stdout
        version = re.match(r"uv (\d+)\.(\d+)", said)
        return found if version and tuple(map(int, version.groups())) >= OLDEST_VERSION else None

    def _sent_uv(self) -> str:
        platform = self.describe()["platform"]
        name = "uv-" + digest(OLDEST_VERSION, platform["machine"], platform["glibc"], platform["macos"])
        program = os.path.join(cache_folder(self.builder.spec["scratch"]), name, "uv")
        if not os.path.isfile(program):
            fact = "This host has no uv {}.{} or newer.".format(*OLDEST_VERSION)
            error = NoIndex(fact, "needed for " + self.path, "Launch again, and offsite will send it.", "no_index")
            error.wanted = dict(platform, program="uv", folder=os.path.dirname(program), why=fact)
            raise error
        self.builder.shelf(name)
        if not os.access(program, os.X_OK):  # as it comes from Windows
            os.chmod(program, 0o700)
        reply = self.builder.run([program, "--version"], capture=True)
        if reply.status:
            hint = "Put a uv that runs there on the PATH of the host, or of the image."
            raise Unavailable("The uv that was sent does not run on this host.", reply.stderr, hint, "no_uv")
        return program

    def declared_indexes(self) -> List[Json]:
        """Those that the project's files give uv."""
        top = manifests.workspace_top(self.project, self.folder)
        tables = [manifests.dig(manifests.document(self.project, folder), "tool", "uv") for folder in self.paths]
        tables.append(manifests.document(self.project, top, "uv.toml"))
        return [index for table in filter(None, tables) for index in indexes.uv_indexes(table)]

    def uv_variables(self) -> Dict[str, str]:
        """The host's mirror, which must not take the place of a default index that the project has chosen."""
        settings = indexes.host_settings(self.builder.env)
        if self.builder.container and "PIP_INDEX_URL" in settings:
            settings.setdefault("UV_INDEX_URL", settings["PIP_INDEX_URL"])
        if any(index.get("default") for index in self.declared_indexes()):
            settings.pop("UV_INDEX_URL", None)
        return settings

    def run_uv(self, words: Sequence[str], cwd: str, capture: bool = False, **variables: str) -> Reply:
        return self.builder.run([self.uv(), *words], cwd, capture, **dict(self.uv_variables(), **variables))

    def fill_with_uv(self, venv: str, words: Sequence[str], cwd: str, **variables: str) -> Reply:
        reply = self.run_uv(words, cwd, False, **variables)
        if re.search(CACHE_DAMAGE, reply.stderr) if reply.status else venvs.lacks_files(venv):
            self.builder.say("uv's cache may have lost files, so the packages are installed again without it.")
            reply = self.run_uv([*words, "--no-cache", "--reinstall"], cwd, False, **variables)
        return reply

    def mirror_options(self) -> List[str]:
        """`pip_args`, and pip's `no-index`, for which uv has no variable."""
        options: List[str] = self.builder.keys["pip_args"]
        return options + ["--no-index"] * ("PIP_NO_INDEX" in self.uv_variables() and "--no-index" not in options)

    def install_editable(self, built: Json, code: str, words: Sequence[str]) -> Reply:
        options = self.mirror_options()
        if built.get("index"):
            options = ["--default-index", built["index"], *options]
        options = self.index_options(built, options)
        assert self.builder.python
        words = ["pip", "install", "--python", self.builder.python, *options, *words]
        return self.run_uv(words, os.path.join(code, self.folder))

    def take_out_own(self, venv: str, code: str) -> List[str]:
        """Uninstalls what the tool has installed from own folders, which runs must not share. Returns those folders."""
        found = venvs.installed_from(venv, code, self.own)
        if found:
            reply = self.run_uv(["pip", "uninstall", "--quiet", "--python", venvs.python_of(venv), *found], "/")
            self.require_install(reply)
        return sorted(set(found.values()))


def offer_to_command(builder: EnvironmentBuilder) -> None:
    """An image is left to have the programs that its command calls."""
    if not builder.container and not find_tool("uv", builder.env.get("PATH", os.defpath)):
        user = UvUser(builder, "the command")
        user.offer(user.uv())

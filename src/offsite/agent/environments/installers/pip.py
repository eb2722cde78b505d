"""A requirements file or a plain pyproject.toml, installed by pip on every host, so that all get the same."""

import glob
import os
import shutil
from typing import List, Optional, Sequence
from urllib.parse import quote

from offsite.agent.environments.builder import EnvironmentBuilder, require
from offsite.agent.environments.cache import BuildRecord
from offsite.shared.dependencies import indexes, manifests
from offsite.shared.dependencies.requirements import Requirements
from offsite.shared.replies import WantedWheels
from offsite.shared.tools import Reply

from . import venvs
from .base import CUT_OFF, Installer, require_install

UV_OPTIONS = (
    *("--index", "--default-index", "--index-strategy", "--torch-backend", "--prerelease", "--resolution"),
    *("--exclude-newer", "--override", "--overrides", "--no-build-isolation-package", "--link-mode"),
    *("--native-tls", "--allow-insecure-host", "--compile-bytecode"),
)
QUIET_PIP = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_USER": "0", "PIP_NO_INPUT": "1"}


class Pip(Installer):
    """uv takes pip's place only where the job asks for something that pip does not know."""

    chooses_python = False

    def __init__(self, builder: EnvironmentBuilder, path: str) -> None:
        super().__init__(builder, path)
        start = os.path.relpath(builder.spec["cwd"], builder.spec["work"])
        self.needs = Requirements(builder.project, path, builder.keys["extras"], start)
        self.folder, self.paths = self.needs.folder, self.needs.paths
        self._options = self.needs.options + builder.keys["pip_args"]
        asks_for_uv = any(word.partition("=")[0] in UV_OPTIONS for word in builder.keys["pip_args"])
        self._with_uv = asks_for_uv or self.needs.has_uv_sources

    def inputs(self) -> List[object]:
        lists = [self.needs.arguments, self.needs.lines, self.needs.constraints, self.needs.options]
        return [self.folder, *lists, manifests.fingerprint(self.project, self.paths)]

    def check(self) -> None:
        self._find_wheels(self.why_offline(self._options))

    def _find_wheels(self, offline: Optional[str]) -> Optional[str]:
        needs, facts = self.needs, self.describe()
        tools = [] if (self._with_uv and self.uv()) or facts["pip"] else ["pip"]
        built = [path for path, own in self.paths.items() if not own or manifests.has_build_system(self.project, path)]
        lines, builds = (needs.lines, manifests.build_requirements(self.project, built)) if offline else ([], [])
        if not (lines or tools or builds):
            return None
        wanted: WantedWheels = {**facts["platform"], "lines": lines, "tools": tools, "builds": builds}
        wanted.update({"constraints": needs.constraints, "options": self._options})
        return self.sent_wheels(wanted, CUT_OFF if offline else "This host has no pip.", offline or "")

    def _run(self, python: str, words: Sequence[str], code: str, venv: Optional[str] = None) -> Reply:
        cwd, settings = os.path.join(code, self.folder), indexes.host_settings(self.builder.env)
        if not self._with_uv:
            variables = {**settings, **QUIET_PIP}
            if "--no-index" in words:  # `setup_requires` starts another pip, which sees only variables
                links = indexes.split_options(words, ["--find-links"])[0]
                links = ["file://" + quote(link) if os.path.isabs(link) else link for link in links]
                links.append(settings.get("PIP_FIND_LINKS", ""))
                variables.update(PIP_NO_INDEX="1", PIP_FIND_LINKS=" ".join(links).strip())
            return self.builder.run([python, "-m", "pip", "install", *words], cwd, False, **variables)
        words = ["pip", "install", "--python", python, *words]
        variables = {"UV_INDEX_STRATEGY": self.builder.env.get("UV_INDEX_STRATEGY", "unsafe-best-match")}  # as pip does
        return self.fill_with_uv(venv, words, cwd, **variables) if venv else self.run_uv(words, cwd, False, **variables)

    def install(self, folder: str, code: str) -> BuildRecord:
        builder, facts, venv = self.builder, self.describe(), os.path.join(folder, "venv")
        offline = self.why_offline(self._options)
        wheels, python = self._find_wheels(offline), venvs.python_of(venv)
        source = ", from wheels that were sent" * bool(offline and wheels)
        builder.say("Installing with {}{}.".format("uv" if self._with_uv else "pip", source))
        for line in self.needs.ignored:
            builder.say("pip ignores an index or --pre after a package. Give it a line of its own: " + line)
        for path in self.needs.unlisted if offline else ():
            notice = "Only a build can tell what the package in {} needs, so none of that was sent. List it in {}."
            builder.say(notice.format("the project's top" if path == "." else path, "requirements.txt"))
        created = builder.run([facts["python"], "-m", "venv", "--without-pip", venv])
        require(created, facts["python"] + " cannot make a virtual environment.", "Choose another with `python`.")
        sent = glob.glob(glob.escape(wheels) + "/pip-*.whl") if wheels else []
        pip = facts["pip"] or next(iter(sent), None)
        venvs.connect(venv, facts["packages"] if builder.layered else [], pip, self.uv() if self._with_uv else None)
        if facts["setuptools"] and not builder.layered:
            # Older packages import it unasked, because every venv has it before Python 3.12.
            shutil.unpack_archive(facts["setuptools"], venvs.site_packages(venv), "zip")
        if self.needs.arguments:
            options = self.mirror_options()
            if offline:
                options = indexes.split_options(options, indexes.INDEX_OPTIONS + indexes.EXTRA_OPTIONS)[1]
                options += ["--no-index", *(["--find-links", wheels] if wheels else [])]
            require_install(self._run(python, [*options, *self.needs.arguments], code, venv))
        installed = self.take_out_own(venv, code)
        own = self.own if not self._with_uv else sorted({*installed, self.folder} & set(self.own))
        editable = [each for each in own if each in installed or manifests.has_build_system(self.project, each)]
        no_index = bool(offline) or "--no-index" in self._options
        return {"venv": venv, "own": own, "editable": dict.fromkeys(editable), "wheels": wheels, "offline": no_index}

    def uninstall(self, python: str, names: List[str]) -> Reply:
        if self._with_uv:
            return super().uninstall(python, names)
        return self.builder.run([python, "-m", "pip", "uninstall", "--quiet", "--yes", *names], "/", False, **QUIET_PIP)

    def install_editable(self, built: BuildRecord, code: str, words: Sequence[str]) -> Reply:
        assert self.builder.python
        named = [
            flag + "=" + value
            for flag in ("--index-url", "--extra-index-url")
            for value in indexes.split_options(self.needs.options, [flag])[0]
            if "$" not in value
        ]
        options = self.index_options(built, named + self.mirror_options())
        # pip would otherwise remove the package's metadata from the environment that runs share.
        apart = [] if self._with_uv else ["--ignore-installed", "--no-warn-script-location"]
        return self._run(self.builder.python, [*options, *apart, *words], code)

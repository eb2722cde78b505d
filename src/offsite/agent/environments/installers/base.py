"""What the tools that install a project's dependencies have in common."""

import glob
import json
import os
import re
import sys
from typing import Dict, List, Optional, Sequence

from offsite.agent.environments.builder import EnvironmentBuilder, NoIndex, Unavailable, require
from offsite.agent.environments.cache import cache_folder
from offsite.shared.dependencies import indexes, manifests
from offsite.shared.dependencies.digest import digest
from offsite.shared.dependencies.tools import tool_in
from offsite.shared.tools import Reply
from offsite.shared.wire import Json

INSTALL_HINT = "Correct the requirement that the lines above name. `pip_args` passes options, such as an index."
CUT_OFF = "This host cannot reach a package index."


class Installer:
    """Making one only reads the project's files."""

    def __init__(self, builder: EnvironmentBuilder, path: str) -> None:
        self.builder, self.project, self.path = builder, builder.project, manifests.join(path)
        self.folder = manifests.folder_of(path)  # where the tool is run
        self.paths: Dict[str, bool] = {}  # local code, and whether it is the project's own
        self._facts: Dict[str, Json] = {}

    @property
    def own(self) -> List[str]:
        return [path for path, is_own in self.paths.items() if is_own]

    def inputs(self) -> List[object]:
        """What the build depends on."""
        return [self.path, self.builder.keys["extras"], manifests.fingerprint(self.project, self.paths)]

    def choose_python(self) -> None:
        """For a tool that does not do so itself."""

    def take_pinned_python(self) -> bool:
        """Follows .python-version, as pyenv does at home, unless the job's keys have settled the matter."""
        builder = self.builder
        places = (manifests.join(folder, ".python-version") for folder in manifests.upwards(self.folder))
        path = next(filter(self.project.has, places), None)
        pin = re.match(r"\s*(3\.\d+)", self.project.text(path, "")) if path else None
        if not pin or builder.keys["python"] or builder.layered:
            return False
        present = self.describe()["platform"]["markers"]["python_version"]
        if present == pin.group(1):
            return False
        # pyenv's own programs come first, since its shims work only for the version that is selected.
        found = sorted(glob.glob(os.path.expanduser(f"~/.pyenv/versions/{pin.group(1)}.*/bin/python")))
        python = found[-1] if found else builder.find("python" + pin.group(1))
        if not python or builder.run([python, "-V"], capture=True).status:
            notice = "{} asks for Python {}, which this host lacks, so it is passed over. `python` names one."
            builder.say(notice.format(path, pin.group(1)))
            return False
        builder.python = python
        builder.inputs.append([python, os.path.realpath(python)])
        return True

    def check(self) -> None:
        """Before a launch, and without building: raises NoIndex if the client has to send something."""

    def install(self, folder: str, code: str) -> Json:
        """Installs all but own code in `folder`. `code` has the project's files.

        Returns the `venv`, `own` (folders for the import path), `editable` (those among them that need a build,
        each with its marker), the `wheels` that a client had to send, and whether the host was `offline`.
        """
        raise NotImplementedError

    def install_editable(self, built: Json, code: str, words: Sequence[str]) -> Reply:
        """Runs `pip install WORDS` or its like, for the interpreter of a finished build."""
        raise NotImplementedError

    def enter(self, built: Json) -> None:
        """Anything that the job needs beyond the environment's programs."""

    def second_best(self) -> "Optional[Installer]":
        """For when the project's own tool cannot be had."""
        return None

    def offer(self, tool: Optional[str]) -> None:
        """Puts the tool last on the job's PATH, for a command such as `uv run`."""
        if tool and os.path.isabs(tool) and os.path.dirname(tool) not in self.builder.env.get("PATH", "").split(":"):
            self.builder.env["PATH"] = self.builder.env.get("PATH", os.defpath) + ":" + os.path.dirname(tool)

    @staticmethod
    def require_install(reply: Reply) -> Reply:
        return require(reply, "The job's packages did not install.", INSTALL_HINT)

    def describe(self, python: Optional[str] = None) -> Json:
        """See interpreter.py."""
        python = python or self.builder.python or (None if self.builder.container else sys.executable)
        if not python:
            hint = "Set `python`, or use an image with one."
            raise Unavailable("There is no Python to install into.", "", hint, "no_python")
        if python not in self._facts:
            with open(os.path.join(os.path.dirname(__file__), "interpreter.py"), encoding="utf-8") as source:
                reply = self.builder.run([python, "-c", source.read()], capture=True)
            require(reply, f"{python} does not run.", "Choose a Python 3.6 or newer with `python` or `modules`.")
            self._facts[python] = json.loads(reply.stdout.splitlines()[-1])
        return dict(self._facts[python], python=python)

    def why_offline(self, options: Sequence[str]) -> Optional[str]:
        env = dict(self.builder.env, **indexes.host_settings(self.builder.env))
        return indexes.why_unreachable(options, env, self.builder.spec.get("default_index") or "")

    def build_requirements(self, folders: Sequence[str]) -> List[str]:
        archives = (".whl", ".tar.gz", ".zip")
        return manifests.build_requirements(self.project, [each for each in folders if not each.endswith(archives)])

    def sent_wheels(self, wanted: Json, fact: str, evidence: str) -> str:
        """The folder of the wheels that the client has fetched in this host's place."""
        name = "wheels-" + digest(wanted)
        folder = os.path.join(cache_folder(self.builder.spec["scratch"]), name)
        if os.path.isdir(folder) and not self.builder.order.may_ask_for_wheels:
            return self.builder.shelf(name)
        hint = "Launch again from a machine that can fetch the wheels, or name a mirror in `pip_args`."
        error = NoIndex(fact, evidence, hint, "no_index")
        error.wanted = dict(wanted, folder=folder, why=fact)
        raise error

    def index_options(self, built: Json, options: Sequence[str]) -> List[str]:
        """For a later install into a build. Raises NoIndex at once, where an installer would keep trying."""
        if built.get("offline") and built.get("wheels"):
            return ["--no-index", "--find-links", self.builder.shelf(os.path.basename(built["wheels"]))]
        why = self.why_offline(options)
        if why:
            raise NoIndex(CUT_OFF, why, "Launch again, or name a mirror in `pip_args`.", "no_index")
        return list(options)


def installer_for(builder: EnvironmentBuilder, path: str) -> Installer:
    builder.project.text(path, "`requirements`")
    tool = manifests.tool_for(builder.project, manifests.join(path), tool_in(builder.spec["command"]))
    if tool == "uv":
        from .uv_projects import UvProject

        return UvProject(builder, path)
    if tool == "poetry":
        from .poetry import Poetry

        return Poetry(builder, path)
    if tool == "pixi":
        from .pixi import Pixi

        return Pixi(builder, path)
    if tool == "conda":
        from .conda import Conda

        return Conda(builder, path)
    from .pip import Pip

    return Pip(builder, path)

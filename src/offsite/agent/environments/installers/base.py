"""What the tools that install a project's dependencies have in common. Each has some work for uv."""

import glob
import json
import os
import re
import sys
from typing import Dict, List, Optional, Sequence

from offsite.agent.environments.builder import EnvironmentBuilder, NoIndex, Unavailable, require
from offsite.agent.environments.cache import BuildRecord, cache_folder
from offsite.shared.compat import TypedDict
from offsite.shared.dependencies import indexes, manifests
from offsite.shared.replies import WantedWheels
from offsite.shared.schema import Table
from offsite.shared.tools import Reply, find_tool
from offsite.shared.tree.entries import hash_inputs

from . import venvs

CUT_OFF = "This host cannot reach a package index."
OLDEST_UV = (0, 8)
CACHE_DAMAGE = r"/archive-v\d+/|The wheel is invalid|Failed to install: "


class Interpreter(TypedDict):
    """What interpreter.py prints, and the `python` that ran it."""

    python: str
    platform: WantedWheels  # with no package named yet
    pip: Optional[str]
    setuptools: Optional[str]
    packages: List[str]
    installed: Dict[str, str]


class Installer:
    """Making one only reads the project's files."""

    chooses_python = True  # whether the tool, or its file, does so itself

    def __init__(self, builder: EnvironmentBuilder, path: str) -> None:
        self.builder, self.project, self.path = builder, builder.project, manifests.join(path)
        self.folder = manifests.folder_of(path)  # where the tool is run
        self.paths: Dict[str, bool] = {}  # local code, and whether it is the project's own
        self.is_pinned = False  # whether .python-version has chosen the interpreter
        self._facts: Dict[str, Interpreter] = {}
        self._uv: Optional[str] = None

    @property
    def own(self) -> List[str]:
        return [path for path, is_own in self.paths.items() if is_own]

    def inputs(self) -> List[object]:
        """What the build depends on."""
        return [self.path, self.builder.keys["extras"], manifests.fingerprint(self.project, self.paths)]

    def choose_python(self) -> None:
        """Follows .python-version, as pyenv does at home, unless the job's keys have settled the matter."""
        builder = self.builder
        if self.chooses_python or builder.keys["python"] or builder.layered:
            return
        candidates = (manifests.join(folder, ".python-version") for folder in manifests.upwards(self.folder))
        path = next(filter(self.project.has, candidates), None)
        pin = re.match(r"\s*(3\.\d+)", self.project.text(path)) if path else None
        if not pin or self.describe()["platform"]["markers"]["python_version"] == pin.group(1):
            return
        # pyenv's own programs come first, since its shims work only for the version that is selected.
        found = sorted(glob.glob(os.path.expanduser(f"~/.pyenv/versions/{pin.group(1)}.*/bin/python")))
        python = found[-1] if found else builder.find("python" + pin.group(1))
        if python and not builder.run([python, "-V"], capture=True).status:
            builder.python, self.is_pinned = python, True
            builder.inputs.append([python, os.path.realpath(python)])
        else:
            notice = "{} asks for Python {}, which this host lacks, so it is passed over. `python` names one."
            builder.say(notice.format(path, pin.group(1)))

    def check(self) -> None:
        """Before a launch, and without building: raises NoIndex if the client has to send something."""

    def install(self, folder: str, code: str) -> BuildRecord:
        """Installs all but own code in `folder`. `code` has the project's files."""
        raise NotImplementedError

    def install_editable(self, built: BuildRecord, code: str, words: Sequence[str]) -> Reply:
        """Runs `pip install WORDS` or its like, for the interpreter of a finished build."""
        index = built.get("index")
        options = self.index_options(built, [*(["--default-index", index] if index else []), *self.mirror_options()])
        assert self.builder.python
        words = ["pip", "install", "--python", self.builder.python, *options, *words]
        return self.run_uv(words, os.path.join(code, self.folder))

    def enter(self, built: BuildRecord) -> None:
        """Anything that the job needs beyond the environment's programs."""

    def second_best(self) -> "Optional[Installer]":
        """For when the project's own tool cannot be had."""
        return None

    def offer(self, tool: Optional[str]) -> None:
        """Puts the tool last on the job's PATH, for a command such as `uv run`."""
        if tool and os.path.isabs(tool) and os.path.dirname(tool) not in self.builder.env.get("PATH", "").split(":"):
            self.builder.env["PATH"] = self.builder.env.get("PATH", os.defpath) + ":" + os.path.dirname(tool)

    def describe(self, python: Optional[str] = None) -> Interpreter:
        python = python or self.builder.python or (None if self.builder.in_container else sys.executable)
        if not python:
            hint = "Set `python`, or use an image with one."
            raise Unavailable("There is no Python to install into.", "", hint, "no_python")
        if python not in self._facts:
            with open(os.path.join(os.path.dirname(__file__), "interpreter.py"), encoding="utf-8") as source:
                reply = self.builder.run([python, "-c", source.read()], capture=True)
            require(reply, f"{python} does not run.", "Choose a Python 3.6 or newer with `python` or `modules`.")
            self._facts[python] = json.loads(reply.stdout.splitlines()[-1])
        return {**self._facts[python], "python": python}

    def why_offline(self, options: Sequence[str]) -> Optional[str]:
        """None if there is somewhere to install from."""
        env = {**self.builder.env, **indexes.host_settings(self.builder.env)}
        if "--no-index" in options or env.get("PIP_NO_INDEX"):
            return None
        default = env.get("PIP_INDEX_URL", self.builder.spec["default_index"] or "")
        main = [default, *indexes.split_options(options, indexes.INDEX_OPTIONS)[0]][-1]
        failures = []
        for address in [main, *indexes.split_options(options, indexes.EXTRA_OPTIONS)[0]]:
            failure = indexes.probe(address, env)
            if not failure:
                return None
            failures.append(failure)
        return "\n".join(failures)

    def sent_wheels(self, wanted: WantedWheels, fact: str, evidence: str) -> str:
        """The folder of the wheels that the client has fetched in this host's place."""
        name = "wheels-" + hash_inputs(wanted)
        folder = os.path.join(cache_folder(self.builder.spec["scratch"]), name)
        if os.path.isdir(folder) and not self.builder.request.may_ask_for_wheels:
            return self.builder.kept_folder(name)
        hint = "Launch again from a machine that can fetch the wheels, or name a mirror in `pip_args`."
        error = NoIndex(fact, evidence, hint, "no_index")
        error.missing = {"is_uv": False, "wanted": wanted, "folder": folder, "why": fact}
        raise error

    def index_options(self, built: BuildRecord, options: Sequence[str]) -> List[str]:
        """For a later install into a build. Raises NoIndex at once, where an installer would keep trying."""
        wheels = built.get("wheels")
        if built.get("offline") and wheels:
            return ["--no-index", "--find-links", self.builder.kept_folder(os.path.basename(wheels))]
        why = self.why_offline(options)
        if why:
            raise NoIndex(CUT_OFF, why, "Launch again, or name a mirror in `pip_args`.", "no_index")
        return list(options)

    def uv(self) -> str:
        self._uv = self._uv or self._hosts_uv() or self._sent_uv()
        return self._uv

    def _hosts_uv(self) -> Optional[str]:
        # A container sees the cache of builds, and none of the host's programs.
        found = "uv" if self.builder.in_container else self.builder.find("uv", "~/.cargo/bin")
        if not found:
            return None
        said = self.builder.run(["/bin/sh", "-c", '"$0" --version 2>&1', found], capture=True).stdout
        version = re.match(r"uv (\d+)\.(\d+)", said)
        return found if version and tuple(map(int, version.groups())) >= OLDEST_UV else None

    def _sent_uv(self) -> str:
        platform = self.describe()["platform"]
        name = "uv-" + hash_inputs(OLDEST_UV, platform["machine"], platform["glibc"], platform["macos"])
        program = os.path.join(cache_folder(self.builder.spec["scratch"]), name, "uv")
        if not os.path.isfile(program):
            fact = "This host has no uv {}.{} or newer.".format(*OLDEST_UV)
            error = NoIndex(fact, "needed for " + self.path, "Launch again, and offsite will send it.", "no_index")
            error.missing = {"is_uv": True, "wanted": platform, "folder": os.path.dirname(program), "why": fact}
            raise error
        self.builder.kept_folder(name)
        if not os.access(program, os.X_OK):  # as it comes from Windows
            os.chmod(program, 0o700)
        reply = self.builder.run([program, "--version"], capture=True)
        if reply.status:
            hint = "Put a uv that runs there on the PATH of the host, or of the image."
            raise Unavailable("The uv that was sent does not run on this host.", reply.stderr, hint, "no_uv")
        return program

    def declared_indexes(self) -> List[Table]:
        return manifests.declared_indexes(self.project, self.paths, manifests.workspace_top(self.project, self.folder))

    def declared_defaults(self) -> List[str]:
        return [index["url"] for index in self.declared_indexes() if index.get("default")]

    def uv_variables(self) -> Dict[str, str]:
        """The host's mirror, which must not take the place of a default index that the project has chosen."""
        settings = indexes.host_settings(self.builder.env)
        if self.builder.in_container and "PIP_INDEX_URL" in settings:
            settings.setdefault("UV_INDEX_URL", settings["PIP_INDEX_URL"])
        if self.declared_defaults():
            settings.pop("UV_INDEX_URL", None)
        return settings

    def run_uv(self, words: Sequence[str], cwd: str, capture: bool = False, **variables: str) -> Reply:
        return self.builder.run([self.uv(), *words], cwd, capture, **{**self.uv_variables(), **variables})

    def fill_with_uv(self, venv: str, words: Sequence[str], cwd: str, **variables: str) -> Reply:
        reply = self.run_uv(words, cwd, False, **variables)
        if re.search(CACHE_DAMAGE, reply.stderr) if reply.status else venvs.lacks_files(venv):
            self.builder.say("uv's cache may have lost files, so the packages are installed again without it.")
            reply = self.run_uv([*words, "--no-cache", "--reinstall"], cwd, False, **variables)
        return reply

    def mirror_options(self) -> List[str]:
        """`pip_args`, and pip's `no-index`, for which uv has no variable."""
        options = self.builder.keys["pip_args"]
        return options + ["--no-index"] * ("PIP_NO_INDEX" in self.uv_variables() and "--no-index" not in options)

    def take_out_own(self, venv: str, code: str) -> List[str]:
        """Uninstalls what the tool has installed from own folders, which runs must not share. Returns those folders."""
        found = venvs.installed_from(venv, code, self.own)
        if found:
            require_install(self.uninstall(venvs.python_of(venv), list(found)))
        return sorted(set(found.values()))

    def uninstall(self, python: str, names: List[str]) -> Reply:
        return self.run_uv(["pip", "uninstall", "--quiet", "--python", python, *names], "/")


def require_install(reply: Reply) -> None:
    hint = "Correct the requirement that the lines above name. `pip_args` passes options, such as an index."
    require(reply, "The job's packages did not install.", hint)


def offer_uv_to_command(builder: EnvironmentBuilder) -> None:
    """An image is left to have the programs that its command calls."""
    if not builder.in_container and not find_tool("uv", builder.env.get("PATH", os.defpath)):
        installer = Installer(builder, "the command")
        installer.offer(installer.uv())

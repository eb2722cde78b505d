"""An environment while it is put together, layer by layer, and the tools that are run in it meanwhile."""

import collections
import contextlib
import glob
import os
import re
import select
import subprocess
from typing import Callable, Deque, Dict, List, NamedTuple, Optional, Sequence, Type

from offsite.shared import files, paths, rented
from offsite.shared.dependencies.project import ProjectReader
from offsite.shared.errors import OffsiteError
from offsite.shared.replies import Missing
from offsite.shared.schema import EnvironmentFacts, EnvironmentKeys, PlacedSpec
from offsite.shared.tools import Reply, find_tool
from offsite.shared.tree.entries import hash_inputs

from .base import Context, Environment, ExecCommand, put_first
from .cache import BuildRecord, CacheEntry, cache_folder

LAST_LINES = 20
CACHE_VARIABLES = {
    "PIP_CACHE_DIR": "pip",
    "UV_CACHE_DIR": "uv",
    "UV_PYTHON_INSTALL_DIR": "python",
    "POETRY_CACHE_DIR": "poetry",
    "PIXI_CACHE_DIR": "pixi",
    "CONDA_PKGS_DIRS": "conda",
    "APPTAINER_CACHEDIR": "apptainer",
    "SINGULARITY_CACHEDIR": "apptainer",
}

Make = Callable[[str], BuildRecord]  # builds in an empty folder


class Unavailable(OffsiteError):
    """A tool or an image is not on this host, so the next of `environments` may be tried."""


class NoTool(Unavailable):
    """The project's own tool cannot be had on this host, or cannot work there."""


class NotBuilt(OffsiteError):
    """Something is missing, and this is not the time to build it."""


class NoIndex(OffsiteError):
    """There is nowhere to install from."""

    missing: Optional[Missing] = None


class BuildRequest(NamedTuple):
    """Before a launch there is no `context`."""

    spec: PlacedSpec
    project: ProjectReader
    inherited: Dict[str, str]
    variables: Dict[str, str]
    secrets: List[str]  # values to keep out of notes and records
    say: Callable[[str], None]
    temporary: str  # a folder that is made by whoever needs it, and removed afterwards
    may_build: bool
    context: Optional[Context] = None
    may_ask_for_wheels: bool = False
    announce: Optional[Callable[[str], None]] = None  # for what a launch must say, even if it builds nothing
    running: Optional[EnvironmentFacts] = None  # for one who joins a job


class EnvironmentBuilder(Environment):
    in_container = False

    def __init__(self, request: BuildRequest, keys: EnvironmentKeys) -> None:
        super().__init__(request.spec, request.inherited)
        self.request, self.keys, self.project, self.context = request, keys, request.project, request.context
        self.env = {**request.inherited, **request.variables}
        self.python: Optional[str] = None
        self.layered = False  # whether the interpreter comes with packages that the job counts on
        self.self_sufficient = False  # whether the host installed the packages with no wheels from a client
        self.installed_modules: List[str] = []  # the modules of a build that has none of the project's own code
        self.facts: EnvironmentFacts = {}
        self.fresh = bool(self.spec["job"]["env"].get("OFFSITE_REBUILD"))
        # Everything that the layers so far depend on, but for the CPU type.
        system = [os.uname().sysname, os.uname().machine, *_fields("/etc/os-release", r"^(?:ID|VERSION_ID)=.*")]
        self.inputs: List[object] = [system, self.spec["job"]["cluster"]]
        if self.spec["target"]["scratch"] or rented.is_on_volume(self.spec["scratch"]):
            for name, folder in CACHE_VARIABLES.items():
                self.env.setdefault(name, os.path.join(self.spec["scratch"], "caches", folder))

    def wrap(self, words: Sequence[str], variables: Dict[str, str], terminal: bool = False) -> ExecCommand:
        given = self.request.variables
        changed = {name: value for name, value in variables.items() if given.get(name) != value}
        return self._command(words, {**self.env, **changed})

    def start_failure(self, reply: Reply) -> OffsiteError:
        """For a shell that ended outside any step that can fail."""
        return OffsiteError("The login profile ended the shell.", reply.stderr, "", "activation_failed")

    def put_first(self, name: str, *folders: str) -> None:
        put_first(self.env, name, *folders)

    def find(self, name: str, *folders: str) -> Optional[str]:
        """A program of the host's. A plain ssh command lacks the folders that a login adds to PATH."""
        usual = [os.path.expanduser(folder) for folder in (*folders, "~/.local/bin", "~/bin")]
        return find_tool(name, ":".join([self.env.get("PATH", os.defpath), *usual]))

    def locate(self, path: str) -> str:
        """A path in the job's keys, which counts from the work folder."""
        in_work = os.path.normpath(os.path.join(self.spec["work"], path))
        return paths.expand(path) if path.startswith(("~", "$")) else in_work

    def checkout(self, folder: str) -> str:
        """The project's files for a build, which may ask git for a version."""
        code, git = self.project.checkout(folder), self.spec["git"]
        if self.spec["in_place"] or not git or not git.get("describe"):
            return code
        if self.run(["/bin/sh", "-c", "command -v git"], capture=True).status:
            # Many images have no git. setuptools-scm then reads this file, as it does in a release's archive.
            facts = "node: {commit}\ndescribe-name: {describe}\n".format(**git).encode("utf-8")
            top = code
            while top != folder and not os.path.exists(os.path.join(top, ".git")):
                top = os.path.dirname(top)
            files.remove_tree(os.path.join(top, ".git"))
            files.replace_bytes(os.path.join(code if top == folder else top, ".git_archival.txt"), facts, sync=False)
        return code

    def top(self) -> str:
        """A folder that has the project's files."""
        return self.spec["work"] if self.context else self.checkout(self.request.temporary)

    def say(self, text: str) -> None:
        self.request.say(self._masked(text))

    def _masked(self, text: str) -> str:
        for secret in self.request.secrets:
            text = text.replace(secret, "****") if len(secret) > 3 else text
        return re.sub(r"(?<=://)[^/@\s]+@", "****@", text)

    def run(self, words: Sequence[str], cwd: str = "/", capture: bool = False, **variables: str) -> Reply:
        """Runs a step in the environment so far. See `execute`."""
        return self.execute(ExecCommand(list(words), {**self.env, **variables}), cwd, capture)

    def execute(self, command: ExecCommand, cwd: str, capture: bool) -> Reply:
        """Shows the output as it comes, and returns its last lines as `stderr`. `capture` keeps stdout apart."""
        words, env = command
        stdout, stderr = subprocess.PIPE, subprocess.PIPE if capture else subprocess.STDOUT
        try:
            process = subprocess.Popen(words, env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr)
        except (FileNotFoundError, PermissionError) as error:
            return Reply(127, "", str(error))
        with process:
            try:
                return self._follow(process)
            except BaseException:
                process.terminate()
                raise

    def _follow(self, process: "subprocess.Popen[bytes]") -> Reply:
        pipes = [pipe.fileno() for pipe in (process.stdout, process.stderr) if pipe]
        shown, captured, pending = pipes[-1], b"", b""
        last: Deque[str] = collections.deque(maxlen=LAST_LINES)
        while pipes:
            # A daemon that the step left behind keeps the pipes open.
            ended = process.poll() is not None
            readable = select.select(pipes, [], [], 0 if ended else 0.5)[0]
            chunks = {pipe: os.read(pipe, 65536) for pipe in readable}
            pipes = [] if ended and not chunks else [pipe for pipe in pipes if chunks.get(pipe) != b""]
            captured += b"".join(chunk for pipe, chunk in chunks.items() if pipe != shown)
            *lines, pending = (pending + chunks.get(shown, b"") + (b"" if pipes else b"\n")).split(b"\n")
            for line in filter(None, (each.rstrip().rpartition(b"\r")[2] for each in lines)):
                last.append(self._masked(line.decode("utf-8", "replace")))
                self.request.say(last[-1])
        return Reply(process.wait(), os.fsdecode(captured), "\n".join(last))

    def entry(self, kind: str, *inputs: object) -> CacheEntry:
        """Adds to what the environment depends on, and names the result in the cache."""
        self.inputs.append(inputs)
        processor = _fields("/proc/cpuinfo", r"^(?:vendor_id|cpu family|model|CPU implementer|CPU part)\s*:.*")
        return CacheEntry(self.spec["scratch"], f"{kind}-{hash_inputs(self.inputs)}-{hash_inputs(processor)[:4]}")

    def cached(self, entry: CacheEntry, usable: Callable[[], bool] = lambda: True) -> Optional[BuildRecord]:
        # One who only joins a running job takes its environment as it has become.
        built = entry.ready(whole=self.request.may_build or not self.context)
        if not built or (self.fresh and built.get("launch") != self.spec["launch"]) or not usable():
            return None
        entry.mark_used(self.context.attempt.path if self.context else None)
        return built

    def obtain(
        self, entry: CacheEntry, what: str, make: Make, usable: Callable[[], bool] = lambda: True
    ) -> BuildRecord:
        """The record of the entry's build, which is made now if there is none."""

        def announced(folder: str) -> BuildRecord:
            if entry.lost:
                self.say(f"The earlier build has lost files, such as {entry.lost}.")
            self.say(f"Building {what}.")
            return {**make(folder), "launch": self.spec["launch"]}

        built = self.cached(entry, usable)
        if not built and self.request.may_build:
            entry.build(announced, lambda: not self.cached(entry, usable), self.say)
            built = self.cached(entry)
        if not built:
            fact = f"This host has not built {what}."
            raise NotBuilt(fact, entry.path, "`offsite env build` builds it.", "not_built")
        return built

    def obtain_or_borrow(self, entry: CacheEntry, what: str, make: Make) -> BuildRecord:
        """A compute node with no network can only take what the login node has built."""
        try:
            return self.obtain(entry, what, make)
        except (NoIndex, NoTool, NotBuilt):
            others = glob.glob(glob.escape(entry.path.rpartition("-")[0]) + "-*") if self.context else []
            for path in sorted(others):
                built = self.cached(CacheEntry(self.spec["scratch"], os.path.basename(path)))
                if built:
                    self.say(f"This node cannot build {what}, and uses one made for another CPU type.")
                    return built
            raise

    def kept_folder(self, name: str) -> str:
        """A folder in the cache that needs no build. It is collected once unused."""
        path = os.path.join(cache_folder(self.spec["scratch"]), name)
        files.make_private_folder(path)
        with contextlib.suppress(OSError):
            os.utime(path)
        return path


def _fields(path: str, pattern: str) -> List[str]:
    """What about this machine decides whether a build made elsewhere runs on it."""
    with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return sorted(set(re.findall(pattern, file.read(4096), re.MULTILINE)))
    return []


def require(reply: Reply, fact: str, hint: str, error: Type[OffsiteError] = OffsiteError) -> Reply:
    if reply.status:
        code = "build_failed"
        if re.search("No space left on device|Disk quota exceeded", reply.stderr):
            hint, code = "Free some space (`offsite clean`), or set `scratch` to a larger disk.", "disk_full"
        raise error(fact, reply.stderr or f"exit status {reply.status}", hint, code)
    return reply


def write_wrapper(path: str, command: str) -> None:
    files.replace_program(path, f'#!/bin/sh\nexec {command} "$@"\n')

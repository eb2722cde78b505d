"""A uv project, installed by uv from its lock, with its indexes and its workspace."""

import collections
import os
import re
from typing import Dict, List, NamedTuple, Optional
from urllib.parse import unquote

from offsite.agent.environments.builder import EnvironmentBuilder, NoIndex, Unavailable, require
from offsite.agent.environments.cache import BuildRecord
from offsite.shared import files
from offsite.shared.dependencies import indexes, manifests
from offsite.shared.dependencies.manifests import dig, join, name_of
from offsite.shared.dependencies.project import ProjectReader
from offsite.shared.dependencies.tools import text_of
from offsite.shared.replies import LockedPackage, WantedWheels
from offsite.shared.schema import Command
from offsite.shared.tools import Reply

from . import venvs
from .base import CUT_OFF, Installer, require_install

# The options of `uv run` that `uv sync` shares.
RUN_OPTION = (
    r"--(?:extra|group|no-extra|no-group|only-group|package)[ =][\w.-]+"
    r"|--(?:all-extras|all-groups|all-packages|no-dev|no-default-groups|frozen|locked|no-sync)"
)
UV_RUN = re.compile(rf"\s*uv +run((?: +(?:{RUN_OPTION}))*) +(?:-- +|-m +|--module +)?[^-\s]")
LOCKED = re.compile(r'(?m)^name = "(.*)"\n(?:version = "(.*)"\n)?source = \{ (\w+) = "(.*?)"')
NO_PYTHON = "No interpreter found|Python requirement|python-build-standalone"
LOCK_OPTIONS = ("--frozen", "--locked", "--no-sync")


class SyncPlan(NamedTuple):
    lock: str  # its text
    editable: Dict[str, str]  # the folders of own code that the job needs, with their markers
    left_out: List[str]  # those, and what an image or a module has already
    options: Optional[List[str]] = None  # where to install from, if not from the lock's own addresses
    wheels: Optional[str] = None


class UvProject(Installer):
    def __init__(self, builder: EnvironmentBuilder, path: str) -> None:
        super().__init__(builder, path)
        self.project.text(join(self.folder, "pyproject.toml"), self.path)
        self.paths = manifests.local_paths(self.project, self.folder)
        self._top = manifests.workspace_top(self.project, self.folder)
        self._lock = join(self._top, "uv.lock")
        self._run_options = _options_of_uv_run(builder.spec["command"])
        python = builder.python if builder.keys["python"] or builder.layered else None
        self._python = ["--python", python] if python else []

    def inputs(self) -> List[object]:
        return [self.folder, sorted(self._run_options or []), *super().inputs()[1:]]

    def _choice(self) -> List[str]:
        """The extras and groups to install."""
        documents = [manifests.document(self.project, folder) for folder in (self.folder, self._top)]
        groups = {name_of(name) for each in documents for name in each.get("dependency-groups") or ()}
        groups |= {"dev" for each in documents if dig(each, "tool", "uv", "dev-dependencies")}
        extras = self.builder.keys["extras"]
        chosen = [("--group=" if name_of(name) in groups else "--extra=") + name for name in extras]
        return chosen + [word for word in self._run_options or [] if word not in LOCK_OPTIONS]

    def check(self) -> None:
        self.uv()
        lock = self.project.text(self._lock, self.path) if self.project.has(self._lock) else None
        if self._unreachable(_registries(lock)) if lock is not None else self._why_no_default():
            self._plan(self.builder.top())

    def _unreachable(self, addresses: List[str]) -> Dict[str, str]:
        failures = {address: indexes.probe(address, self.builder.env) for address in set(addresses)}
        return {address: failure for address, failure in failures.items() if failure}

    def _why_no_default(self) -> Optional[str]:
        own = self.declared_defaults()
        return indexes.probe(own[0], self.builder.env) if own else self.why_offline(self.mirror_options())

    def _undeclared(self, lock: str) -> List[str]:
        """The lock's indexes that came from the settings of the machine that made it, the most used first."""
        declared = {indexes.plain(index["url"]) for index in self.declared_indexes()}
        used = collections.Counter(each for each in _registries(lock) if "://" in each or os.path.isabs(each))
        return [address for address, _ in used.most_common() if indexes.plain(address) not in declared]

    def _as_locked(self, lock: str) -> Dict[str, str]:
        """Variables that give uv those indexes here too. It would otherwise take the lock to be out of date."""
        addresses = self._undeclared(lock)
        mirror = self.uv_variables().get("PIP_INDEX_URL", "")
        addresses = [mirror if indexes.plain(mirror) == indexes.plain(each) else each for each in addresses]
        if not addresses or self.declared_defaults():
            return {"UV_INDEX": " ".join(addresses)} if addresses else {}
        return {"UV_DEFAULT_INDEX": addresses[0], "UV_INDEX": " ".join(addresses[1:])}

    def _update_lock(self, code: str) -> str:
        """Makes or updates the lock in the build's copy, as `uv run` would. Returns its text."""
        cwd, copy, flags = os.path.join(code, self.folder), ProjectReader(code), self._run_options or []
        before = copy.text_if_any(self._lock)
        variables = self._as_locked(before) if before else {}
        if before and ("--frozen" in flags or "--no-sync" in flags):
            return before
        if before:
            checked = self.run_uv(["lock", "-qq", "--check", "--offline", *self._python], cwd, True, **variables)
            if not checked.status:
                return before
        options = self.mirror_options()
        if not variables.get("UV_DEFAULT_INDEX") or self._unreachable([variables["UV_DEFAULT_INDEX"]]):
            variables = {}
        why_offline = None if variables else self._why_no_default()
        options += ["--offline"] * bool(why_offline) + ["--check"] * ("--locked" in flags)
        reply = self.run_uv(["lock", *self._python, *options], cwd, False, **variables)
        if reply.status and re.search(NO_PYTHON, reply.stderr):
            raise _no_python(reply)
        if reply.status and why_offline:
            state = "out of date" if before else "missing"
            fact = f"{self._lock} is {state}, and this host cannot reach a package index."
            raise NoIndex(fact, why_offline, "Run `uv lock` on your machine, and launch again.", "no_index")
        hint = "Run `uv lock` on your machine, and correct what it reports."
        require(reply, "uv cannot resolve the dependencies of {}.".format(join(self.folder, "pyproject.toml")), hint)
        after = copy.text_if_any(self._lock)
        changed = manifests.changed_packages(before, after)
        if changed:
            notice = f"{self._lock} is out of date, so uv has updated a copy of it, changing {changed}."
            self.builder.say(notice + " Run `uv lock` to keep the versions.")
        return after

    def _export(self, code: str, *options: str) -> str:
        words = ["export", "--frozen", "--no-header", *self._python, *self._choice(), *options]
        reply = self.run_uv(words, os.path.join(code, self.folder), capture=True)
        return require(reply, f"uv cannot tell what to install from {self._lock}.", "Check `extras`.").stdout

    def _plan(self, code: str) -> SyncPlan:
        manifests.require_paths(self.project, self.paths, self.path)
        lock = self._update_lock(code)
        packages = self._exported(code, lock)
        # What is editable outside the project's files is the host's own.
        own = [each for each in packages if each["kind"] != "registry" and each["source"] in self.own]
        there = self.describe()["installed"] if self.builder.layered else {}
        left_out = sorted({each["name"] for each in packages if each in own or _is_among(each, there)})
        plan = SyncPlan(lock, {each["source"]: each["marker"] for each in own}, left_out)
        needed = [each for each in packages if each["name"] not in left_out]
        remote = [each for each in needed if "://" in each["source"]]
        addresses = sorted({each["source"] for each in remote if each["kind"] == "registry"})
        failures, options = self._unreachable(addresses), self.mirror_options()
        if not failures and "--no-index" not in options:
            return plan
        on_disk = (each for each in needed if each["kind"] == "registry" and each not in remote)
        folders = {join(code, each["source"], part) for each in on_disk for part in (".", each["name"])}
        links = ["--find-links=" + folder for folder in sorted(folders) if os.path.isdir(folder)]
        if "--no-index" in options:
            return plan._replace(options=options + links)
        if set(failures) <= set(self._undeclared(lock)) and not self.why_offline(options):
            # The lock's hashes see to it that the mirror gives the same files.
            others = ["--extra-index-url=" + address for address in addresses if address not in failures]
            return plan._replace(options=[*options, *others, *links, "--index-strategy=unsafe-first-match"])
        local = [each["source"] for each in packages if each["kind"] in ("editable", "directory")]
        platform = self.describe(self._interpreter(code))["platform"]
        builds = manifests.build_requirements(self.project, local)
        wanted: WantedWheels = {**platform, "locked": remote, "builds": builds, "options": options}
        sent = self.sent_wheels(wanted, CUT_OFF, "\n".join(failures.values()))
        return plan._replace(options=["--no-index", "--find-links=" + sent, *links], wheels=sent)

    def _exported(self, code: str, lock: str) -> List[LockedPackage]:
        """What the lock has for each line of `uv export`."""
        known: Dict[str, LockedPackage] = {}
        for name, version, kind, source in LOCKED.findall(lock):
            is_remote, source = "://" in source, source if "://" in source else self._from_top(source)
            key = name + "==" + version if kind == "registry" else name if is_remote else source
            known[key] = {"name": name, "version": version, "kind": kind, "source": source, "marker": ""}
        found: List[LockedPackage] = []
        for line in self._export(code, "--no-hashes", "--no-annotate").splitlines():
            wanted, _, marker = line.partition(" ; ")
            path = self._from_top(unquote(re.sub("^(-e )?(file://)?", "", wanted)))
            keys = (wanted, wanted.partition(" @ ")[0], path)
            package = next((known[key] for key in keys if key in known), None)
            found += [{**package, "marker": marker}] if package else []
        return found

    def _from_top(self, path: str) -> str:
        return self.project.plain(join(self._top, path))

    def _interpreter(self, code: str) -> str:
        words = ["python", "find", "--system", *self._python[1:]]
        reply = self.run_uv(words, os.path.join(code, self.folder), capture=True)
        if reply.status:
            raise _no_python(reply)
        return reply.stdout.strip()

    def install(self, folder: str, code: str) -> BuildRecord:
        builder, venv, cwd = self.builder, os.path.join(folder, "venv"), os.path.join(code, self.folder)
        plan = self._plan(code)
        source = ", from wheels that were sent" if plan.wheels else ", from this host's mirror" if plan.options else ""
        builder.say(f"Installing with uv{source}.")
        variables = {"UV_PROJECT_ENVIRONMENT": venv, "VIRTUAL_ENV": venv}
        hint = "Name a Python that suits `requires-python` and .python-version, with `python` or `modules`."
        made = self.run_uv(["venv", "--quiet", *self._python, venv], cwd, False, **variables)
        require(made, "uv cannot make a virtual environment.", hint)
        below = self.describe()["packages"] if builder.layered else []
        venvs.connect(venv, below, self._pip_for(venv), self.uv())
        default = self._as_locked(plan.lock).get("UV_DEFAULT_INDEX") if plan.options is None else None
        if plan.options is None:
            words = ["sync", "--frozen", *self._python, *self._choice(), *builder.keys["pip_args"]]
            words += ["--no-install-package=" + name for name in plan.left_out]
            variables.update({"UV_DEFAULT_INDEX": default} if default else {})
        else:
            listing = os.path.join(venv, "locked.txt")
            text = self._export(code, *("--no-emit-package=" + name for name in plan.left_out))
            files.write_new(listing, os.fsencode(text), sync=False)
            words = ["pip", "sync", "--python", venvs.python_of(venv), "--allow-empty-requirements", listing]
            words, cwd = words + plan.options, os.path.join(code, self._top)
        require_install(self.fill_with_uv(venv, words, cwd, **variables))
        # The host's own settings may hold a password, and are read again when they are needed.
        is_only_index = default in self._undeclared(plan.lock) and self.why_offline(self.mirror_options())
        return {
            "venv": venv,
            "own": sorted({self.folder, *plan.editable}),
            "editable": plan.editable,
            "wheels": plan.wheels,
            "offline": bool(plan.wheels),
            "uv": self.uv(),
            "index": default if is_only_index else None,
        }

    def _pip_for(self, venv: str) -> Optional[str]:
        """The host's will do only if it is for the same version of Python, which uv may have chosen otherwise."""
        own = self.describe(venvs.python_of(venv))
        if own["pip"] or self.describe()["platform"]["python"] != own["platform"]["python"]:
            return own["pip"]
        return self.describe()["pip"]

    def enter(self, built: BuildRecord) -> None:
        builder = self.builder
        self.offer(built.get("uv"))
        if self._run_options is not None and "uv" in built:
            # uv would make another environment in the work folder, for each run, and on a node with no network.
            builder.env.update(UV_PROJECT_ENVIRONMENT=builder.env["VIRTUAL_ENV"], UV_NO_SYNC="1")


def _options_of_uv_run(command: Command) -> Optional[List[str]]:
    """None unless the command is one `uv run`, with no option that asks for more than the lock has."""
    text = text_of(command)
    found = UV_RUN.match(text)
    if not found or len(re.findall(r"\buv +\w", text)) > 1:
        return None
    return [option.replace(" ", "=") for option in re.findall(RUN_OPTION, found.group(1))]


def _no_python(reply: Reply) -> Unavailable:
    hint = "Name one with `python` or `modules`, beside `requirements`."
    return Unavailable("This host has no Python that suits the project.", reply.stderr, hint, "no_python")


def _registries(lock: str) -> List[str]:
    return [source for _, _, kind, source in LOCKED.findall(lock) if kind == "registry"]


def _is_among(package: LockedPackage, installed: Dict[str, str]) -> bool:
    """As with `==`, a version that names no build, such as +cu124, is met by any."""
    version = installed.get(package["name"], "")
    return package["kind"] == "registry" and package["version"] in (version, version.partition("+")[0])

"""The user's file and the project's, as one configuration. Loading reads files and runs nothing."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from msgspec.structs import asdict

from offsite.shared.errors import UsageError

from .backends import backend_of, built_in
from .documents import MAX_NESTING, Table
from .files import (
    ADDRESS_KEYS,
    ConfigFile,
    backends_for,
    read_config_file,
    refuse_budget_keys,
    target_keys,
    written_keys,
)
from .flags import merge
from .folders import user_folder
from .keys import Job, Names, Target, key_types
from .project import Project, describe_project, project_file
from .ssh_hosts import is_pattern, known_aliases
from .targets import find_host, keys_of, make_target, with_hosts, with_keys
from .text import nearest, suggestion
from .values import canonical, read_table, read_value


def user_config_path() -> Path:
    return user_folder("config") / "config.toml"


def load(cwd: Path | None = None) -> "Config":
    try:
        cwd = (cwd or Path.cwd()).resolve()
    except FileNotFoundError:
        raise UsageError("The current folder no longer exists.", hint="Change to one that does.") from None
    user_path, project_path = user_config_path(), project_file(cwd)
    user = read_config_file(user_path) if os.path.exists(user_path) else ConfigFile(user_path)
    if user.project:
        raise UsageError(f"{user_path}: `project` would name every project.", hint="Move it to offsite.toml.")
    shared = read_config_file(project_path) if project_path else ConfigFile()
    return Config(describe_project(cwd, project_path, shared.project), user, shared)


def _may_name_store(archive: str) -> bool:
    """Also once a pipeline has filled its placeholders."""
    start = archive.strip().partition("/")[0]
    if ":" not in start:
        return "{{" in start
    from offsite.shared.stores import package_of

    return "{{" in start or bool(package_of(start.partition(":")[0] + "://"))


class Config:
    def __init__(self, project: Project, user: ConfigFile, shared: ConfigFile) -> None:
        self.project = project
        self.pipelines = {**user.pipelines, **shared.pipelines}
        self.notices = user.notices + shared.notices
        self.budgets = {str(file.path): file.budget for file in (user, shared) if file.budget}  # each must hold
        self._user = user
        self._shared = shared
        self._jobs = {**user.jobs, **shared.jobs}
        self._environments = {**user.environments, **shared.environments}
        self._declared = {name: self._declare(name) for name in {**user.targets, **shared.targets}}
        self.job_names = list(self._jobs)
        self.target_names = list(self._declared)  # also those that `targets` leaves out

    def job_table(self, name: str) -> Table:
        """The job's keys as written, complete in themselves: they name no other job and no environment."""
        table: Table = {}
        for ancestor in reversed(self._lineage(name)):
            table = merge(table, self._jobs[ancestor])
        table.pop("extends", None)
        where = self.where("jobs", name)
        if "per_target" in table:
            table["per_target"] = {on: self._spell_out(keys, where) for on, keys in table["per_target"].items()}
        return self._spell_out(table, where)

    @cached_property
    def targets(self) -> dict[str, Target]:
        """Configured targets, less those whose patterns match no host of this user's."""
        targets = {}
        for name, target in self._declared.items():
            with suppress(UsageError):
                targets[name] = self._expanded(target)
        return targets

    def find_targets(self, on: str | None, other: Callable[[str], Target | None] = lambda _: None) -> list[Target]:
        """`other` is asked about a name that is no target's and no host's, before it is taken for a host's ending."""
        names = dict.fromkeys(name.strip() for name in (on or "local").split(",") if name.strip())
        if not names:
            raise UsageError(f"{on!r} names no target.", hint="Give a target or a host, as in --on lab.")
        return [(None if self.is_target_or_host(name) else other(name)) or self._find(name) for name in names]

    def is_target_or_host(self, name: str) -> bool:
        if name in self._declared or name.lower() in (*self._declared, "local") or name in built_in():
            return True
        return name in self._aliases or any(name in target.hosts for target in self.targets.values())

    def near_target(self, name: str) -> str | None:
        hosts = [host for target in self.targets.values() for host in target.hosts]
        return nearest(name, (each for each in ["local", *self._declared, *hosts, *self._aliases] if each != name))

    def build(self, target: Target, table: Table, flags: Table) -> tuple[Job, Target]:
        """Later wins: the target's defaults, the job, its table for this target (then its one host or hold), flags."""
        refuse_budget_keys(flags, "Options")
        table = merge({}, table)
        variants = table.pop("per_target", {})
        host, hold = target.hosts if len(target.hosts) == 1 else [], [target.hold["name"]] if target.hold else []
        for name in dict.fromkeys([target.name, *host, *hold]):
            table = merge(table, variants.get(name, {}))
        self._check_pinned(target, table, "The job")
        own_keys = target_keys(backends_for(table, flags))
        known = {**key_types(Job), **own_keys}
        typed: Table = {key: value for key, value in (asdict(target) | target.backend_keys).items() if key in own_keys}
        defaults = (self.where("targets", target.name), target.defaults)
        for where, layer in (defaults, ("The job", table), ("Options", merge({}, flags))):
            values = read_table(self._spell_out(canonical(layer, known, where), where), known, where)
            typed |= merge(typed, values) | {key: None for key, value in values.items() if value is None}
        job = Job(**{key: value for key, value in typed.items() if key not in own_keys})
        own = {key: value for key, value in typed.items() if key in own_keys}
        own["configured"] = target.configured or "kind" in merge({}, flags)
        return job, self._expanded(with_keys(target, own))

    def find_file(self, path: str) -> Path:
        """One that a target's key names. The user's own comes first, so that a project cannot stand in for it."""
        own = user_config_path().parent / os.path.expanduser(path)
        return own if os.path.exists(own) else self.project.find(path)

    def project_chooses_image(self, target: Target) -> bool:
        """Whether merely to reach the target would run what the project's file names."""
        table = self._shared.targets.get(target.name)
        if table is None or not backend_of(target.kind).runs_images:
            return False
        return not self._is_users(target.name) or "image" in table

    def where(self, section: str, name: str) -> str:
        """The file and the table, for a message."""
        file = self._shared if name in getattr(self._shared, section) else self._user
        return f"{file.path} [{section}.{name}]"

    @cached_property
    def _aliases(self) -> list[str]:
        return known_aliases()

    def _expanded(self, target: Target) -> Target:
        return with_hosts(target, self._aliases if any(map(is_pattern, target.hosts)) else [])

    def _find(self, name: str) -> Target:
        declared = self._declared.get(name) or self._declared.get(name.lower())
        if declared:
            return self._expanded(declared)
        if name.lower() == "local":
            return Target(name="local", kind="local")
        return find_host(name, self.targets, self._aliases)

    def _declare(self, name: str) -> Target:
        own, shared = self._user.targets.get(name, {}), self._shared.targets.get(name, {})
        where = self.where("targets", name)
        if shared and self._is_users(name):
            self._check_pinned(make_target(name, own, where), shared, where)
        return make_target(name, merge(own, shared), where)

    def _is_users(self, name: str) -> bool:
        """A table in the user's file that does not say where the target is only adds to the project's."""
        own = self._user.targets.get(name, {})
        locating = ["kind", "hosts", *(backend.account_key for backend in backends_for(own))]
        return name == "local" or any(key in own for key in locating)

    def _check_pinned(self, target: Target, table: Table, where: str) -> None:
        if not self._is_users(target.name):
            return
        backends = [*backends_for(table), backend_of(target.kind)]
        keys = [*ADDRESS_KEYS, *(key for backend in backends for key in backend.pinned)]
        self._refuse_changes(target, table, keys, where)
        self.check_bucket(target, table, where)

    def check_bucket(self, target: Target, table: Table, where: str) -> None:
        """The user's credentials and results go to a bucket, so on their own targets only they choose it."""
        if self._is_users(target.name):
            keys = ["s3_endpoint", *["archive"] * _may_name_store(str(table.get("archive", "")))]
            self._refuse_changes(target, table, keys, where)

    def _refuse_changes(self, target: Target, table: Table, keys: list[str], where: str) -> None:
        known = written_keys([*backends_for(table), backend_of(target.kind)])
        for key, value in read_table({key: table[key] for key in keys if key in table}, known, where).items():
            if value != keys_of(target).get(key):
                fact = f"{where} sets `{key}` for {target.name}, which is one of your own targets."
                hint = f"A project cannot redirect it. Rename one of the two, or set `{key}` in {self._user.path}."
                raise UsageError(fact, hint=hint)

    def _lineage(self, name: str) -> list[str]:
        """The job, then each job that it extends."""
        lineage: list[str] = []
        while True:
            prefix = f"{self.where('jobs', lineage[-1])}, `extends`: " if lineage else ""
            if name not in self._jobs:
                raise UsageError(f"{prefix}There is no job named `{name}`.", hint=suggestion(name, self._jobs))
            if name in lineage or len(lineage) > MAX_NESTING:
                fact = f"{prefix}Jobs extend each other in a circle, or more than {MAX_NESTING} deep."
                raise UsageError(fact, " -> ".join([*lineage, name]), "Remove one `extends`.")
            lineage.append(name)
            if "extends" not in self._jobs[name]:
                return lineage
            name = str(self._jobs[name]["extends"])

    def _spell_out(self, table: Table, where: str) -> Table:
        """Replaces the names under `environments` by their tables."""
        if isinstance(table.get("environments", {}), dict):
            return table
        names = read_value(table["environments"], Names)
        for name in names:
            if name not in self._environments:
                fact = f"{where}, `environments`: There is no [environments.{name}]."
                raise UsageError(fact, hint=suggestion(name, self._environments))
        return {**table, "environments": {name: self._environments[name] for name in names}}

"""One configuration file, read and checked."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from msgspec import Struct

from offsite.shared.errors import UsageError

from .backends import Backend, built_in, installed
from .documents import Table, parse_toml
from .flags import plain
from .keys import Budget, EnvironmentTable, Job, Kind, Names, Target, key_types
from .text import read_text
from .values import as_table, canonical, canonical_key, read_key, read_table

# Where a target's runs are found. Every command needs these, so no job can have its own.
ADDRESS_KEYS = ("kind", "hosts", "root")
UNWRITTEN = ("name", "configured", "hold", "backend_keys", "defaults")


class ConfigFile(Struct):
    """Tables by name, with their values as written."""

    path: Path | None = None
    project: str | None = None
    budget: Budget | None = None
    jobs: dict[str, Table] = {}
    targets: dict[str, Table] = {}
    environments: dict[str, Table] = {}
    pipelines: dict[str, Table] = {}
    notices: list[str] = []


def backends_for(*tables: object) -> list[Backend]:
    """The built-in back ends, and those of other packages too if these tables have a key that is unknown otherwise."""
    known = {*written_keys(built_in().values()), "extends", "per_target"}
    given = {canonical_key(key) for table in tables if isinstance(table, dict) for key in table}
    return list((built_in() if given <= known else installed()).values())


def target_keys(backends: Iterable[Backend]) -> dict[str, Any]:
    own = {key: kind for key, kind in key_types(Target).items() if key not in UNWRITTEN}
    return own | {key: kind for backend in backends for key, kind in backend.keys.items()}


def written_keys(backends: Iterable[Backend]) -> dict[str, Any]:
    """The keys of a job and of a target, as a file holds them."""
    return {**key_types(Job), **target_keys(backends), "environments": Names}


def read_config_file(path: Path) -> ConfigFile:
    file = ConfigFile(path)
    document = as_table(plain(parse_toml(read_text(path), str(path), file.notices)), str(path))
    for key in document:
        if canonical_key(key) not in _CHECKS and canonical_key(key) in written_keys(built_in().values()):
            hint = "Put it under [jobs.NAME] or [targets.NAME]."
            raise UsageError(f"{path}: `{key}` is outside any table.", hint=hint)
        if canonical_key(key) in key_types(Budget):
            raise UsageError(f"{path}: `{key}` is outside any table.", hint="Put it under [budget].")
    document = canonical(document, ["project", "budget", *_CHECKS], str(path))
    file.project = read_key(document.get("project"), str | None, "project", str(path))
    if "budget" in document:
        budget = Budget(**read_table(document["budget"], key_types(Budget), f"{path} [budget]"))
        if budget != Budget(per=budget.per):
            file.budget = budget
        elif document["budget"]:
            file.notices.append(f"{path} [budget] sets no limit, so it has no effect. Each file has its own `per`.")
    for section, check in _CHECKS.items():
        for name, table in as_table(document.get(section, {}), f"{path}: `{section}`").items():
            getattr(file, section)[name] = check(table, f"{path} [{section}.{name}]")
    return file


def refuse_budget_keys(table: object, where: str) -> None:
    for key in table if isinstance(table, dict) else ():
        if canonical_key(key) in ("budget", *key_types(Budget)):
            hint = "A budget is for the whole project, and is set only under [budget] in a configuration file."
            raise UsageError(f"{where}: `{key}` cannot be set here.", hint=hint)


def _checked(table: object, known: dict[str, Any], where: str) -> Table:
    refuse_budget_keys(table, where)
    read_table(table, known, where)
    return canonical(table, known, where)


def _job(table: object, where: str) -> Table:
    refuse_budget_keys(table, where)
    job = canonical(table, [*written_keys(backends_for(table)), "extends", "per_target"], where)
    variants = as_table(job.pop("per_target", {}), f"{where}, `per_target`")
    job_layer({key: value for key, value in job.items() if key != "extends"}, where)
    for name, variant in variants.items():
        job.setdefault("per_target", {})[name] = job_layer(variant, f"{where}, per_target.{name}")
    return job


def _target(table: object, where: str) -> Table:
    if kind := as_table(table, where).get("kind"):
        read_key(kind, Kind, "kind", where)  # first: without its back end, its own keys are unknown too
    return _checked(table, written_keys(backends_for(table)), where)


def job_layer(table: object, where: str) -> Table:
    layer = _checked(table, written_keys(backends_for(table)), where)
    if key := next((key for key in ADDRESS_KEYS if key in layer), None):
        hint = "Set it under [targets.NAME], and choose that target with `on`."
        raise UsageError(f"{where}: `{key}` belongs to a target, not to a job.", hint=hint)
    return layer


_CHECKS: dict[str, Callable[[object, str], Table]] = {
    "jobs": _job,
    "targets": _target,
    "environments": lambda table, where: _checked(table, key_types(EnvironmentTable), where),
    "pipelines": as_table,
}

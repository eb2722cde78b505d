"""Puts an environment together from its keys, lowest layer first, and chooses among `environments`."""

import contextlib
import os
from typing import Dict, Iterator, List, Tuple

from offsite.shared import files
from offsite.shared.commands.placeholders import fill_shell, fill_text
from offsite.shared.dependencies.project import project_of
from offsite.shared.dependencies.tools import needs_uv
from offsite.shared.records import run_folder
from offsite.shared.schema import Spec
from offsite.shared.wire import Json

from . import KEYS, Context, hardware, import_roots
from .activation import activate, enter_existing, module_steps
from .builder import EnvironmentBuilder, Order, Unavailable
from .cache import cache_folder
from .installers.venvs import LATE_PATH

SHELL_KEYS = ("activate", "setup", "prepare")


def choices(spec: Spec) -> List[Tuple[str, Json]]:
    """Each of `environments`, laid over the job's own keys. A job that names an image has chosen already."""
    job, values = spec["job"], spec["vars"]
    tables = {} if job["image"] or job["dockerfile"] else job["environments"]

    def filled(key: str, value: object) -> object:
        if isinstance(value, str):
            return fill_shell(value, values, {}) if key in SHELL_KEYS else fill_text(value, values)
        if isinstance(value, dict):
            return {name: filled(key, item) for name, item in value.items()}
        return [filled(key, item) for item in value] if isinstance(value, list) else value

    def laid_over(key: str, table: Json) -> object:
        if key == "build_args":
            return dict(job[key], **table.get(key, {}))
        return job[key] if table.get(key) in (None, []) or job[key] is False else table[key]

    return [
        (name, {key: filled(key, laid_over(key, table)) for key in KEYS})
        for name, table in (tables or {"": {}}).items()
    ]


def assemble(order: Order, keys: Json) -> EnvironmentBuilder:
    builder = EnvironmentBuilder(order, keys)
    if keys["image"] or keys["dockerfile"]:
        from .containers.container import Container

        if keys["modules"] or keys["modules_file"]:
            activate(builder, module_steps(builder))
        builder.container = Container(builder)
        builder.env = builder.container.variables()
    enter_existing(builder)
    if needs_uv(order.spec):
        from .installers.uv import offer_to_command

        offer_to_command(builder)
    own: List[str] = []
    if keys["requirements"] or keys["setup"]:
        from .building import Build

        own = Build(builder).apply()
    _put_on_import_path(builder, import_roots(order.spec, [".", *own]))
    builder.facts.update(python=builder.python)
    return builder


def _put_on_import_path(builder: EnvironmentBuilder, roots: List[str]) -> None:
    """A folder goes last if it would hide a package that was asked for, as src/evaluate.py would."""
    import pkgutil

    # Such lines may have installed an older copy of the project, which must not win.
    taken = [] if builder.keys["setup"] or builder.keys["prepare"] else builder.taken_names
    late = [root for root in roots if taken and any(each.name in taken for each in pkgutil.iter_modules([root]))]
    builder.put_first("PYTHONPATH", *(root for root in roots if root not in late))
    builder.env.update({LATE_PATH: ":".join(late)} if late else {})


def first_that_works(order: Order, among: List[Tuple[str, Json]]) -> EnvironmentBuilder:
    passed_over = []
    for name, keys in among:
        try:
            with _pinned(order, keys):
                builder = assemble(order, keys)
        except Unavailable as error:
            if not name:
                raise
            passed_over.append(
                "{}: {}".format(name, "; ".join([error.fact.rstrip("."), *error.evidence.splitlines()[-5:]]))
            )
            order.say("Not using environment " + passed_over[-1])
        else:
            builder.facts.update(name=name or None)
            return builder
    hint = "Install one of the missing tools on the host, or add an environment that needs none."
    raise Unavailable(
        "None of the job's `environments` works on this host.", "\n".join(passed_over), hint, "no_environment"
    )


@contextlib.contextmanager
def _pinned(order: Order, keys: Json) -> Iterator[None]:
    """The pinning stays for the job to inherit, unless this choice is given up."""
    if keys["numa_node"] is None or not order.context:
        yield
        return
    before = hardware.pin_to_numa_node(keys["numa_node"])
    try:
        yield
    except Unavailable:
        os.sched_setaffinity(0, before)
        raise


def order_for(context: Context, variables: Dict[str, str], may_build: bool) -> Order:
    attempt = context.attempt
    secrets = list(run_folder.read_secrets(attempt).values())
    say = attempt.note if may_build else lambda _: None
    return Order(
        attempt.spec, project_of(attempt.spec), context.inherited, variables, secrets, say, "", may_build, context
    )


def prepare(context: Context, variables: Dict[str, str]) -> EnvironmentBuilder:
    builder = first_that_works(order_for(context, variables, may_build=True), choices(context.attempt.spec))
    spec = context.attempt.spec
    if builder.keys["prepare"] and not (spec.get("leader_folder") or spec["gang"].get("shares_work")):  # rank 0 has
        from .preparing import prepare_code

        prepare_code(builder, context.attempt)
    facts = builder.facts
    parts = [facts["name"], "{image} under {tool}".format(**facts) if builder.container else None, facts["python"]]
    context.attempt.note("Environment: " + (", ".join(filter(None, parts)) or "no Python"))
    context.attempt.update_progress(environment=facts)
    return builder


def revisit(context: Context, variables: Dict[str, str]) -> EnvironmentBuilder:
    """The choice that the attempt made, if it got that far."""
    facts = context.attempt.progress().get("environment")
    among = [choice for choice in choices(context.attempt.spec) if (facts or {}).get("name") in (None, choice[0])]
    return first_that_works(order_for(context, variables, may_build=False)._replace(running=facts), among)


@contextlib.contextmanager
def temporary_folder(scratch: str) -> Iterator[str]:
    """Made by whoever needs it."""
    path = os.path.join(cache_folder(scratch), "launch-" + files.unique_word())
    try:
        yield path
    finally:
        if os.path.exists(path):
            files.remove_tree(path)

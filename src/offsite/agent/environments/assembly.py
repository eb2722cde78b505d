"""Puts an environment together from its keys, lowest layer first, and chooses among `environments`.

Containers, builds and `prepare` are imported on use, since a launch that only activates something needs none.
"""

import os
import pkgutil
import re
from typing import Dict, List, Set, cast

from offsite.shared import files, host
from offsite.shared.commands.placeholders import fill_shell, fill_text
from offsite.shared.dependencies.project import project_of
from offsite.shared.dependencies.tools import needs_uv
from offsite.shared.errors import OffsiteError
from offsite.shared.records.run_folder import read_secrets
from offsite.shared.schema import EnvironmentKeys, PlacedSpec

from .activation import activate, enter_existing, module_steps
from .base import KEYS, Context, import_roots
from .builder import BuildRequest, EnvironmentBuilder, Unavailable
from .installers.venvs import LATE_PATH

SHELL_KEYS = ("activate", "setup", "prepare")
NUMA_FOLDER = "/sys/devices/system/node"


def _keys_for(spec: PlacedSpec, table: EnvironmentKeys) -> EnvironmentKeys:
    """One of `environments`, laid over the job's own keys, with its placeholders filled."""
    job, values = spec["job"], spec["vars"]

    def filled(key: str, value: object) -> object:
        if isinstance(value, str):
            return fill_shell(value, values, {}) if key in SHELL_KEYS else fill_text(value, values)
        if isinstance(value, dict):
            return {name: filled(key, item) for name, item in value.items()}
        return [filled(key, item) for item in value] if isinstance(value, list) else value

    own = {key: value for key, value in table.items() if value not in (None, []) and job.get(key) is not False}
    merged = {**job, **own, "build_args": {**job["build_args"], **table["build_args"]}}
    return cast(EnvironmentKeys, {key: filled(key, merged[key]) for key in KEYS})  # each value keeps its type


def assemble(request: BuildRequest, keys: EnvironmentKeys) -> EnvironmentBuilder:
    builder = EnvironmentBuilder(request, keys)
    if request.spec["target"]["runs_images"]:
        builder.inputs.append(keys["image"])
    elif keys["image"] or keys["dockerfile"]:
        from .containers.container import ContainerBuilder

        if keys["modules"] or keys["modules_file"]:
            activate(builder, module_steps(builder))
        builder = ContainerBuilder(builder)
    enter_existing(builder)
    if needs_uv(request.spec):
        from .installers.base import offer_uv_to_command

        offer_uv_to_command(builder)
    own: List[str] = []
    if keys["requirements"] or keys["setup"]:
        from .building import Build

        own = Build(builder).apply()
    _put_on_import_path(builder, import_roots(request.spec, [".", *own]))
    builder.facts["python"] = builder.python
    return builder


def _put_on_import_path(builder: EnvironmentBuilder, roots: List[str]) -> None:
    """A folder goes last if it would hide a package that was asked for, as src/evaluate.py would."""
    # Such lines may have installed an older copy of the project, which must not win.
    taken = [] if builder.keys["setup"] or builder.keys["prepare"] else builder.installed_modules
    late = [root for root in roots if taken and any(each.name in taken for each in pkgutil.iter_modules([root]))]
    builder.put_first("PYTHONPATH", *(root for root in roots if root not in late))
    builder.env.update({LATE_PATH: ":".join(late)} if late else {})


def _pin_to_numa_node(node: int) -> Set[int]:
    """Pins this process, and so what it starts, to those of its CPUs that are on the node. Returns those it had."""
    listed = files.text_or_empty(f"{NUMA_FOLDER}/node{node}/cpulist").strip()
    if not listed:
        nodes = sorted(name[4:] for name in files.list_folder(NUMA_FOLDER) if re.fullmatch(r"node\d+", name))
        fact = f"{host.hostname()} has no NUMA node {node} with CPUs."
        raise OffsiteError(fact, "its nodes: " + (", ".join(nodes) or "none"), "Change `numa_node`.", "no_numa_node")
    spans = [[int(end) for end in span.split("-")] for span in listed.split(",")]
    before = os.sched_getaffinity(0)
    cpus = {cpu for span in spans for cpu in range(span[0], span[-1] + 1)} & before
    if not cpus:
        fact = f"The job was given no CPU of NUMA node {node}."
        raise OffsiteError(fact, "its CPUs: " + listed, "Ask for a whole node, or unset `numa_node`.", "no_numa_node")
    os.sched_setaffinity(0, cpus)
    return before


def first_that_works(request: BuildRequest) -> EnvironmentBuilder:
    """A job that names an image has chosen already, and so has one that is running."""
    job, chosen = request.spec["job"], (request.running or {}).get("name")
    tables = {} if job["image"] or job["dockerfile"] else job["environments"]
    choices = {name: _keys_for(request.spec, table) for name, table in (tables or {"": job}).items()}
    passed_over = []
    for name, keys in choices.items():
        if chosen not in (None, name):
            continue
        # The pinning stays for the job to inherit, unless this choice is given up.
        node = keys["numa_node"] if request.context else None
        cpus_before = None if node is None else _pin_to_numa_node(node)
        try:
            builder = assemble(request, keys)
        except Unavailable as error:
            if cpus_before:
                os.sched_setaffinity(0, cpus_before)
            if not name:
                raise
            passed_over.append(name + ": " + "; ".join([error.fact.rstrip("."), *error.evidence.splitlines()[-5:]]))
            request.say("Not using environment " + passed_over[-1])
        else:
            builder.facts["name"] = name or None
            return builder
    fact = "None of the job's `environments` works on this host."
    hint = "Install one of the missing tools on the host, or add an environment that needs none."
    raise Unavailable(fact, "\n".join(passed_over), hint, "no_environment")


def _request_for(context: Context, variables: Dict[str, str], may_build: bool) -> BuildRequest:
    spec, secrets = context.attempt.spec, list(read_secrets(context.attempt).values())
    say = context.attempt.note if may_build else lambda _: None
    return BuildRequest(spec, project_of(spec), context.inherited, variables, secrets, say, "", may_build, context)


def prepare(context: Context, variables: Dict[str, str]) -> EnvironmentBuilder:
    builder, attempt = first_that_works(_request_for(context, variables, may_build=True)), context.attempt
    is_prepared_by_rank_0 = attempt.spec["leader_folder"] or attempt.spec["gang"].get("shares_work")
    if builder.keys["prepare"] and not is_prepared_by_rank_0:
        from .preparing import prepare_code

        prepare_code(builder, attempt)
    facts = builder.facts
    parts = [facts["name"], "{image} under {tool}".format(**facts) if builder.in_container else None, facts["python"]]
    attempt.note("Environment: " + (", ".join(filter(None, parts)) or "no Python"))
    attempt.update_progress(environment=facts)
    return builder


def join(context: Context, variables: Dict[str, str]) -> EnvironmentBuilder:
    """The choice that the attempt made, if it got that far."""
    facts = context.attempt.progress().get("environment")
    return first_that_works(_request_for(context, variables, may_build=False)._replace(running=facts))

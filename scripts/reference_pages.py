"""The pages of docs/reference that are made from the code. scripts/reference writes them."""

from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

import click
from msgspec.structs import asdict

from offsite import cli
from offsite.config.backends import FEATURES, built_in
from offsite.config.files import ADDRESS_KEYS, written_keys
from offsite.config.keys import Budget, GpuRequest, Job, Target, key_types
from offsite.config.pipelines import Pipeline, Step
from offsite.config.reference.descriptions import (
    BUDGET_DESCRIPTIONS,
    GROUPS,
    PIPELINE_DESCRIPTIONS,
    SECTION_DESCRIPTIONS,
)

FOLDER = Path(__file__).resolve().parents[1] / "docs/reference"
NOTE = "<!-- Generated from the code by scripts/reference. Change the code, and run that script. -->"
# By type, or by the tag of an annotated one.
TYPE_NAMES = {
    str: "text",
    bool: "switch",
    int: "number",
    float: "number",
    GpuRequest: "GPUs",
    Literal[False]: "`false`",
    "duration": "time",
    "time_limit": "time",
    "size": "size",
    "count": "number",
    "percent": "percent",
    "signal": "signal",
    "kind": "text",
    "commas": "names",
    "words": "words",
}
VALUES = [
    ("text", '`"python train.py"`'),
    ("number", "`4`"),
    ("percent", '`10`, `"10%"`'),
    ("switch", "`true`, `false`"),
    ("time", '`"45s"`, `"90m"`, `"1d12h"`, `"12:00:00"`'),
    ("size", '`"512MB"`, `"32GB"`'),
    ("GPUs", '`2`, `"a100"`, `"a100:4"`, `"all"`, `0`'),
    ("signal", '`"USR1"`, `"SIGUSR1"`'),
    ("list", '`["a", "b"]`. One string stands for a list of one.'),
    ("names", '`["a", "b"]`, or `"a,b"`. A string is split at commas and spaces.'),
    ("words", '`["--mail-type", "END"]`, or `"--mail-type END"`. A string is split as a shell would split it.'),
    ("table", '`{ lr = 0.1, optimizer = "adam" }`'),
]
GROUP_NOTES = {
    "Environment": "These keys, except `environments`, can also go in an `[environments.NAME]` table.",
    "Targets": "These keys go in a `[targets.NAME]` table. A job can set them too, except {address_keys}.",
}


def listed(names):
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} and {last}" if others else last


def table(header, rows):
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def command_sections(name, parent, level):
    context = click.Context(parent.command.get_command(parent, name), parent, name)
    yield f"{'#' * level} {context.command_path}"
    yield "```text\n" + "\n".join(line.rstrip() for line in context.get_help().splitlines()) + "\n```"
    for inner in context.command.list_commands(context) if isinstance(context.command, click.Group) else ():
        yield from command_sections(inner, context, level + 1)


def commands_page():
    root = click.Context(cli.offsite, info_name="offsite", terminal_width=100, **cli.offsite.context_settings)
    yield "# Commands"
    yield "This page holds what `offsite COMMAND --help` prints for each command."
    yield f"```text\n{root.get_help()}\n```"
    for heading, group in cli.COMMANDS.items():
        yield f"## {heading}"
        for name in group:
            yield from command_sections(name, root, 3)


def type_name(kind):
    origin, args = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return " or ".join(type_name(option) for option in args if option is not NoneType)
    if origin in (list, dict):
        return "list" if origin is list else "table"
    if origin is Literal:
        return TYPE_NAMES.get(kind) or " or ".join(f"`{choice}`" for choice in args)
    return TYPE_NAMES[args[1] if origin is Annotated else kind]


def key_table(descriptions, types, defaults):
    rows = []
    for key, description in descriptions.items():
        meaning, _, default = description.partition(" Default: ")
        default = default.removesuffix(".") or ("`false`" if defaults.get(key) is False else "")
        rows.append((f"`{key}`", type_name(types[key]), meaning, default))
    return table(("Key", "Value", "Meaning", "Default"), rows)


def keys_page():
    yield "# Keys"
    yield (
        "This page lists every key of `offsite.toml`. `-o KEY=VALUE` sets a key of the job or the target for one\n"
        "launch. [Configure jobs and targets](../how-to/configuration.md) says where the files are, and which value\n"
        "wins. A key with no default is not set unless you set it."
    )
    yield "## Values"
    yield table(("Value", "Examples"), VALUES)
    yield "## The top of the file"
    yield key_table(SECTION_DESCRIPTIONS, dict.fromkeys(SECTION_DESCRIPTIONS, dict[str, str]) | {"project": str}, {})
    yield "A job's keys follow. They go in a `[jobs.NAME]` table."
    types = written_keys([]) | {"extends": str, "per_target": dict[str, str]}
    for heading, group in GROUPS.items():
        yield f"## {heading}"
        if heading in GROUP_NOTES:
            yield GROUP_NOTES[heading].format(address_keys=listed(ADDRESS_KEYS))
        yield key_table(group, types, asdict(Job()) | asdict(Target(name="", kind="")))
    by_kinds = {}
    for key in dict.fromkeys(key for backend in built_in().values() for key in backend.keys):
        by_kinds.setdefault(tuple(kind for kind, each in built_in().items() if key in each.keys), []).append(key)
    for kinds, keys in by_kinds.items():
        backend = built_in()[kinds[0]]
        yield f"### Targets of kind {listed(kinds)}"
        descriptions = {key: backend.descriptions[key] for key in keys}
        yield key_table(descriptions, backend.keys, asdict(backend.target(name="", kind="")))
    yield "## Budget"
    yield "These keys go in the `[budget]` table. See [Set a budget](../how-to/budgets.md)."
    yield key_table(BUDGET_DESCRIPTIONS, key_types(Budget), {})
    yield "## Pipelines"
    yield "These keys go in a `[pipelines.NAME]` table. See [Run steps in order](../how-to/pipelines.md)."
    yield key_table({key: PIPELINE_DESCRIPTIONS[key] for key in key_types(Pipeline)}, key_types(Pipeline), {})
    yield "Each step has exactly one of `job`, `local`, `push` and `pull`."
    step = key_types(Step) | {"each": str | list[str]}
    yield key_table({key: PIPELINE_DESCRIPTIONS[key] for key in step}, step, {})


def where_lacking(name, feature):
    if feature.keys:
        yield f"{listed(feature.keys)} {'has' if len(feature.keys) == 1 else 'have'} no effect, and offsite says so."
    if feature.refused:
        yield f"A launch that sets {listed(feature.refused).replace(' and ', ' or ')} is refused."
    if name == "tpus":
        yield "A launch that sets `tpu` is refused."
    if name == "bucket_archive":
        yield "A launch whose `archive` is neither a folder nor in S3 is refused."


def targets_page():
    backends = built_in().values()
    yield "# What each target supports"
    yield "Most [keys](keys.md) work on every kind of target. These features are the exceptions:"
    rows = [
        (feature.description, *("yes" if name in backend.supports else "no" for backend in backends))
        for name, feature in FEATURES.items()
    ]
    yield table(("Feature", *(f"`{backend.kind}`" for backend in backends)), rows)
    yield "A host whose `kind` you have not given counts as `slurm`, `pbs` or `sge` if it has that scheduler."
    yield "## Where a feature is lacking"
    yield (
        "offsite never drops a key in silence. One job can run on several targets, so a key that has no effect only\n"
        "gets a notice. But if the run would not be what you asked for, the launch is refused."
    )
    rows = [(feature.description, " ".join(where_lacking(name, feature))) for name, feature in FEATURES.items()]
    yield table(("Feature", "On a target without it"), rows)
    yield "## Keys of one kind"
    yield "Some kinds have [keys of their own](keys.md#targets). On any other kind, such a key only gets a notice."
    yield table(("Kind", "Its own keys"), [(f"`{each.kind}`", listed(each.keys)) for each in backends if each.keys])


def pages():
    parts = {"commands.md": commands_page(), "keys.md": keys_page(), "targets.md": targets_page()}
    return {FOLDER / name: "\n\n".join([title, NOTE, *rest]) + "\n" for name, (title, *rest) in parts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8", newline="\n")

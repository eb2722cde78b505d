"""A JSON Schema for offsite.toml as people write it, generated from the types."""

from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from offsite.config.backends import installed
from offsite.config.documents import Table
from offsite.config.files import ADDRESS_KEYS, written_keys
from offsite.config.keys import Budget, EnvironmentTable, GpuRequest, key_types
from offsite.config.pipelines import Pipeline, Step
from offsite.config.values import ALIASES, VARIABLE_NAME

from .descriptions import BUDGET_DESCRIPTIONS, DESCRIPTIONS, PIPELINE_DESCRIPTIONS, SECTION_DESCRIPTIONS

_SCALAR = {"type": ["string", "number", "boolean"]}
_WITH_UNIT = {"anyOf": [{"type": "string", "pattern": "[A-Za-z:]"}, {"enum": [0, "0"]}]}
_LEAVES: dict[object, Table] = {
    str: _SCALAR,
    bool: {"type": "boolean"},
    int: {"type": ["integer", "string"], "minimum": 0, "pattern": r"^\d+$"},
    float: {"type": ["number", "string"], "minimum": 0},
    GpuRequest: {"type": ["integer", "number", "string"], "minimum": 0},
    "duration": _WITH_UNIT,
    "time_limit": _WITH_UNIT,
    "size": _WITH_UNIT,
    "count": {"type": ["integer", "string"], "minimum": 1, "pattern": r"^\d+$"},
    "percent": {"type": ["number", "string"], "minimum": 0, "maximum": 100},
    "variable": {"type": "string", "pattern": f"^{VARIABLE_NAME}$"},
}


def json_schema() -> Table:
    backends = installed()
    descriptions = DESCRIPTIONS | {key: line for each in backends.values() for key, line in each.descriptions.items()}
    target = _properties(written_keys(backends.values()) | {"kind": {"enum": list(backends)}}, descriptions)
    layer = {key: value for key, value in target.items() if ALIASES.get(key, key) not in ADDRESS_KEYS}
    job = layer | _properties({"extends": {"type": "string"}, "per_target": _by_name(_closed(layer))}, DESCRIPTIONS)
    sections = {
        "project": {"type": "string"},
        "jobs": _by_name(_closed(job)),
        "targets": _by_name(_closed(target)),
        "environments": _by_name(_closed(_properties(key_types(EnvironmentTable), DESCRIPTIONS))),
        "pipelines": _by_name(_pipeline()),
        "budget": _closed(_properties(key_types(Budget), BUDGET_DESCRIPTIONS)),
    }
    file = _closed(_properties(sections, SECTION_DESCRIPTIONS))
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "offsite.toml", **file}


def _pipeline() -> Table:
    items = {"type": "array", "items": {"anyOf": [_SCALAR, {"type": "object"}]}}
    step = {**key_types(Step), "each": {"anyOf": [{"type": "string"}, items]}, "options": {"type": "object"}}
    steps = {"type": "array", "items": _closed(_properties(step, PIPELINE_DESCRIPTIONS))}
    pipeline = {**key_types(Pipeline), "steps": steps, "lists": _by_name(items)}
    return {**_closed(_properties(pipeline, PIPELINE_DESCRIPTIONS)), "required": ["steps"]}


def _closed(properties: Table) -> Table:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _by_name(schema: Table) -> Table:
    return {"type": "object", "additionalProperties": schema}


def _properties(types: dict[str, Any], descriptions: dict[str, str]) -> Table:
    properties = {key: {**_value(kind), "description": descriptions.get(key, "")} for key, kind in types.items()}
    return properties | {alias: properties[key] for alias, key in ALIASES.items() if key in properties}


def _value(kind: Any) -> Table:
    if isinstance(kind, dict):  # already a schema
        return kind
    origin, args = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        options = [_value(option) for option in args if option is not NoneType]
        return options[0] if len(options) == 1 else {"anyOf": options}
    if origin is Annotated:
        return _LEAVES.get(args[1]) or _value(args[0])
    if origin is Literal:
        return {"enum": list(args)}
    if origin is list:
        return {"anyOf": [{"type": "array", "items": _value(args[0])}, _SCALAR]}
    if origin is dict:
        return _by_name({"anyOf": [_value(args[1]), {"type": "object"}]})
    return _LEAVES[kind]

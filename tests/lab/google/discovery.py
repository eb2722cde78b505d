"""Routes requests and checks them, and their replies, against Google's own discovery documents."""

import functools
import importlib.util
import json
import re
from pathlib import Path
from urllib.parse import unquote

DOCUMENTS = ("compute.v1", "tpu.v2", "oslogin.v1", "storage.v1")
PYTHON_TYPES = {"string": str, "boolean": bool, "integer": int, "number": (int, float), "array": list, "object": dict}


class Invalid(Exception):
    """Google would answer 400."""


class Method:
    def __init__(self, document, description, template):
        self.id = description["id"].replace("projects.locations.", "")
        self.verb = description["httpMethod"]
        self.pattern = re.compile(re.sub(r"\\\{(\w+)\\\}", r"(?P<\1>[^/:]+)", re.escape(template)))
        self._description = description
        self._schemas = document["schemas"]
        self._parameters = document["parameters"] | description.get("parameters", {})

    def check_request(self, path, query, body):
        for key, value in (path | query).items():
            parameter = self._parameters.get(key)
            if key in query and (not parameter or parameter["location"] != "query"):
                raise Invalid(f"unknown query key {key}")
            if not parameter:
                continue
            pattern = {"boolean": "(?i:true|false)", "integer": r"\d+"}.get(parameter["type"], parameter.get("pattern"))
            if (pattern and not re.fullmatch(pattern, value)) or value not in parameter.get("enum", [value]):
                raise Invalid(f"invalid value for {key}: {value}")
        for key, parameter in self._parameters.items():
            if parameter.get("required") and parameter["location"] == "query" and key not in query:
                raise Invalid(f"missing query key {key}")
        if body:
            if "request" not in self._description:
                raise Invalid("this method takes no body")
            self._check(body, self._description["request"], "body")

    def check_reply(self, reply):
        if "response" in self._description:
            self._check(reply, self._description["response"], "reply")

    def _check(self, value, schema, where):
        schema = self._schemas[schema["$ref"]] if "$ref" in schema else schema
        kind = schema["type"]
        if kind == "any":
            return
        if not isinstance(value, PYTHON_TYPES[kind]) or (isinstance(value, bool) and kind != "boolean"):
            raise Invalid(f"{where} must be of type {kind}, not {value!r}")
        if value not in schema.get("enum", [value]):
            raise Invalid(f"{where} cannot be {value!r}")
        pattern = {"int64": r"-?\d+", "uint64": r"\d+", "google-duration": r"[\d.]+s"}.get(schema.get("format"))
        pattern = pattern or schema.get("pattern")
        if kind == "string" and pattern and not re.fullmatch(pattern, value):
            raise Invalid(f"{where} does not match {pattern}: {value!r}")
        if kind == "array":
            for index, item in enumerate(value):
                self._check(item, schema["items"], f"{where}[{index}]")
        if kind == "object":
            for key, item in value.items():
                field = schema.get("properties", {}).get(key) or schema.get("additionalProperties")
                if not field:
                    raise Invalid(f"{where} has no field {key}")
                self._check(item, field, f"{where}.{key}")


def route(verb, path):
    """The method, and the values in its path."""
    for method in _methods():
        if method.verb == verb and (found := method.pattern.fullmatch(path)):
            return method, {key: unquote(value) for key, value in found.groupdict().items()}
    raise Invalid(f"no such method: {verb} {path}")


@functools.cache
def _methods():
    folder = Path(importlib.util.find_spec("googleapiclient").origin).parent / "discovery_cache" / "documents"
    methods = []
    for name in DOCUMENTS:
        document = json.loads((folder / f"{name}.json").read_text())
        for description in _descriptions(document):
            path = "/" + document["servicePath"] + description.get("flatPath", description["path"])
            methods.append(Method(document, description, path))
            if description.get("supportsMediaUpload"):
                methods.append(Method(document, description, description["mediaUpload"]["protocols"]["simple"]["path"]))
            if description.get("useMediaDownloadService"):
                methods.append(Method(document, description, "/download" + path))
    return methods


def _descriptions(resource):
    yield from resource.get("methods", {}).values()
    for child in resource.get("resources", {}).values():
        yield from _descriptions(child)

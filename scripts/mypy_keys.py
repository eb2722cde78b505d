"""A mypy plugin. mypy rejects `record["misspelt"]` by itself, and with this also `record.get("misspelt")`."""

from collections.abc import Callable

from mypy.nodes import StrExpr
from mypy.plugin import MethodContext, Plugin
from mypy.plugins.default import typed_dict_get_callback
from mypy.types import Type, TypedDictType


def check_key(context: MethodContext) -> Type:
    record, keys = context.type, context.args[0]
    if (
        isinstance(record, TypedDictType)
        and keys
        and isinstance(keys[0], StrExpr)
        and keys[0].value not in record.items
    ):
        context.api.fail(f'This record has no key "{keys[0].value}"', context.context)
    return typed_dict_get_callback(context)


class KeyPlugin(Plugin):
    def get_method_hook(self, fullname: str) -> Callable[[MethodContext], Type] | None:
        return check_key if fullname == "typing.Mapping.get" else None


def plugin(version: str) -> type[Plugin]:
    return KeyPlugin

"""The parts of `typing` that Python 3.6 lacks. mypy sees the real ones, and at run time they check nothing."""

from typing import TYPE_CHECKING, Any

__all__ = ["Literal", "NotRequired", "TypedDict", "Unpack"]

if TYPE_CHECKING:
    from typing import Literal, NotRequired, TypedDict, Unpack
else:

    class _Subscriptable:
        def __getitem__(self, _):
            return Any

    Literal = NotRequired = Unpack = _Subscriptable()

    class TypedDict:
        def __init_subclass__(cls, total=True):
            pass

        def __new__(*arguments, **fields):
            return fields

"""What was set in a backend descriptor, since cuDNN gives little of it back."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any

from cydnn._calls.generated import types as t
from cydnn._calls.marshal import as_member

# Where the names of a type's attributes differ from the type's own.
_SPELLINGS = {
    "CONVOLUTION_BACKWARD": "CONVOLUTION_BWD",
    "NORM_FORWARD": "NORM_FWD",
    "NORM_BACKWARD": "NORM_BWD",
    "GEN_STATS": "GENSTATS",
    "FINALIZE_STATISTICS": "FINALIZE",
}


@cache
def type_name(descriptor_type: int) -> str | None:
    """Such as "TENSOR"; or None for a type of a newer library."""
    name = getattr(as_member(t.cudnnBackendDescriptorType_t, descriptor_type), "name", None)
    return name and name.removeprefix("CUDNN_BACKEND_").removesuffix("_DESCRIPTOR")


def attribute_name(attribute: int) -> str:
    """Its name in C, if the tables know it."""
    name = getattr(as_member(t.cudnnBackendAttributeName_t, attribute), "name", None)
    return name or f"attribute {attribute}"


@cache
def _prefix(kind: str | None) -> str:
    prefix = f"CUDNN_ATTR_{kind}_"
    for in_type, in_attributes in _SPELLINGS.items():
        prefix = prefix.replace(in_type, in_attributes)
    return prefix


@lru_cache(4096)
def _key(kind: str | None, attribute: int) -> str | None:
    name = attribute_name(attribute)
    if kind is None:  # C made the descriptor, and only a pack's attributes then matter to us
        kind = "VARIANT_PACK"
    return name.removeprefix(_prefix(kind)).lower() if name.startswith(_prefix(kind)) else None


class Record:
    """A descriptor's type, and its attributes by the ends of their names, such as "xdesc".

    A descriptor in an attribute is its record, and a handle or an array is its address. So a record
    keeps nothing alive, and stays true after its descriptor is destroyed or initialised again.
    `is_emulated` says that it leads to a handle of the reference device, which cuDNN cannot take.
    """

    __slots__ = ("attributes", "is_emulated", "is_filled", "is_final", "kind", "program")

    def __init__(self, kind: str | None, *, is_emulated: bool = False, **attributes: list[Any]) -> None:
        self.kind, self.is_emulated, self.attributes = kind, is_emulated, attributes
        self.is_final = self.is_filled = False
        self.program: Any = None  # what an emulated graph runs

    def __str__(self) -> str:
        return f"CUDNN_BACKEND_{self.kind}_DESCRIPTOR" if self.kind else "descriptor"

    def as_filled(self, is_emulated: bool) -> Record:
        """A copy for a descriptor that a getter fills, which may be finalised again."""
        copy = Record(self.kind, is_emulated=is_emulated, **self.attributes)
        copy.is_final, copy.is_filled, copy.program = True, True, self.program
        return copy

    def key_of(self, attribute: int) -> str | None:
        """The end of an attribute's name; or None for an attribute of another type."""
        return _key(self.kind, attribute)

    def name_of(self, key: str) -> str:
        """The attribute's name in C."""
        return _prefix(self.kind) + key.upper()

    def all(self, key: str) -> list[Any]:
        """An attribute's values. One that was not set has none."""
        return self.attributes.get(key, [])

    def one(self, key: str, default: Any = None) -> Any:
        """An attribute's first value."""
        return next(iter(self.all(key)), default)

    def graph(self) -> Record | None:
        """The operation graph that a plan, a configuration or an engine was made for."""
        if self.kind == "OPERATIONGRAPH":
            return self
        source = self.one("engine_config") or self.one("engine") or self.one("operation_graph")
        return source.graph() if isinstance(source, Record) else None

    def tensors(self) -> list[Record]:
        """The tensors in its attributes, and in theirs."""
        parts = [x for values in self.attributes.values() for x in values if isinstance(x, Record)]
        found = [self] if self.kind == "TENSOR" else []
        return found + [tensor for part in parts for tensor in part.tensors()]

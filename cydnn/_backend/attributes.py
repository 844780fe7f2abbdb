"""Makes and reads backend descriptors, taking each attribute's C type from its Python value."""

from __future__ import annotations

import hashlib
import re
from contextlib import suppress
from typing import Any

import numpy as np

from cydnn._calls.generated import cudnn as c
from cydnn._calls.handles import HandleBase
from cydnn._calls.manual import library
from cydnn._calls.manual.backend import ITEMS
from cydnn._calls.resources import Resource
from cydnn.runtime.errors import BadParamError, CudnnError, NotSupportedError

_TYPES: tuple[tuple[type, int], ...] = (
    (HandleBase, c.CUDNN_TYPE_HANDLE),
    (Resource, c.CUDNN_TYPE_BACKEND_DESCRIPTOR),
    *((item, c_type) for c_type, item in ITEMS.items() if isinstance(item, type)),  # enums and structs
    (np.float32, c.CUDNN_TYPE_FLOAT),
    (float, c.CUDNN_TYPE_DOUBLE),
    (bool, c.CUDNN_TYPE_BOOLEAN),
    (int, c.CUDNN_TYPE_INT64),
)


def blank(kind: str) -> Any:
    """An empty CUDNN_BACKEND_<kind>_DESCRIPTOR."""
    return c.cudnnBackendCreateDescriptor(getattr(c, f"CUDNN_BACKEND_{kind}_DESCRIPTOR"))


def make(kind: str, prefix: str | None = None, /, **attributes: Any) -> Any:
    """A finalised descriptor. A keyword stands for CUDNN_ATTR_<prefix, or kind>_<KEYWORD>.

    Its `_digest` covers all that was set in it and in its parts, but for a handle.
    """
    descriptor, words = blank(kind), [kind]
    for name, value in attributes.items():
        values = value if isinstance(value, (tuple, list)) else [value]
        if values:
            attribute = getattr(c, f"CUDNN_ATTR_{prefix or kind}_{name.upper()}")
            c_type = next(c_type for cls, c_type in _TYPES if isinstance(values[0], cls))
            c.cudnnBackendSetAttribute(descriptor, attribute, c_type, len(values), values)
            parts = (getattr(x, "_digest", None) if isinstance(x, Resource) else x for x in values)
            words += name, *map(repr, parts)
    finalize(descriptor)
    descriptor._digest = hashlib.sha256(" ".join(words).encode()).digest()
    return descriptor


def finalize(descriptor: Any) -> None:
    """Finalise. cuDNN gives the reasons for most refusals to its log alone, so one is tried twice."""
    try:
        c.cudnnBackendFinalize(descriptor)
    except (NotSupportedError, BadParamError) as error:
        if "cuDNN says" in str(error):
            raise
        with library.collected() as records, suppress(CudnnError):
            c.cudnnBackendFinalize(descriptor)
        reasons = re.findall(r"_STATUS_(\w+); Reason: (.*)", "\n".join(records))
        if not reasons:
            raise
        status, reason = reasons[0]  # the others are the calls that passed it on
        raise type(error)(f"cuDNN says: {reason[:400]} ({status})", error.status) from None


def values(descriptor: Any, attribute: int, c_type: int = c.CUDNN_TYPE_INT64, most: int = 1) -> Any:
    """The values of an attribute."""
    return c.cudnnBackendGetAttribute(descriptor, attribute, c_type, most)


def children(descriptor: Any, attribute: int, kind: str, most: int | None = None) -> list[Any]:
    """The descriptors in an attribute. Without `most`, cuDNN is asked how many there are."""
    c_type = c.CUDNN_TYPE_BACKEND_DESCRIPTOR
    count = values(descriptor, attribute, c_type, 0) if most is None else most
    blanks = [blank(kind) for _ in range(count)]
    return c.cudnnBackendGetAttribute(descriptor, attribute, c_type, count, blanks) if count else []

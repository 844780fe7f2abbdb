"""Says where to find the C names that `cydnn.capi` leaves to other packages."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import NoReturn

from cydnn._calls.failures import not_supported

# By the pattern of their names: the library, the bindings that have its C functions, and our own way.
_LIBRARIES = {
    "cusparse|CUSPARSE_": ("cuSPARSE", "nvmath.bindings.cusparse, of nvmath-python", "cydnn.sparse"),
    "cusolver|CUSOLVER_": ("cuSOLVER", "nvmath.bindings.cusolverDn, of nvmath-python", "cydnn.solver"),
    "nccl|NCCL_": ("NCCL", "nccl.bindings, of nccl4py", "cydnn.collective"),
}


def advice(name: str) -> str | None:
    """Where a C name that `cydnn.capi` lacks is to be found, if that is known."""
    for pattern, (library, bindings, ours) in _LIBRARIES.items():
        if re.match(pattern, name):
            return (
                f"The C functions of {library} are in {bindings}, in snake case and without their "
                f"prefix; pass an array's or a stream's .ptr. {ours} does the common work on arrays."
            )
    if re.match("cuda[A-Z]", name):
        return "The rest of the CUDA runtime is in cuda.bindings.runtime, which takes an array's .ptr."
    if re.match("cu[A-Z]|CU_|CU[a-z]", name):
        return "The CUDA driver is in cuda.bindings.driver, which takes an array's .ptr."
    return None


def missing(name: str) -> NoReturn:
    """The `__getattr__` of `cydnn.capi`."""
    found = advice(name)
    message = f"module 'cydnn.capi' has no attribute {name!r}" + (f". {found}" if found else "")
    # `from cydnn.capi import name` would put a message of its own in place of an AttributeError's.
    if found and sys._getframe(1).f_code.co_name == "_handle_fromlist":
        raise ImportError(message, name="cydnn.capi")
    raise AttributeError(message)


def _signpost(name: str) -> Callable[..., NoReturn]:
    def call(*args: object, **kwargs: object) -> NoReturn:
        raise not_supported(f"{name} is not in cydnn.capi. {advice(name)}")

    call.__name__ = call.__qualname__ = name
    call.__doc__ = advice(name)
    return call


# After `import *` a missing name is a bare NameError, so the calls that a program begins with exist.
cusparseCreate = _signpost("cusparseCreate")
cusolverDnCreate = _signpost("cusolverDnCreate")
ncclGetUniqueId = _signpost("ncclGetUniqueId")
ncclCommInitRank = _signpost("ncclCommInitRank")
ncclCommInitAll = _signpost("ncclCommInitAll")
__all__ = [
    "cusparseCreate",
    "cusolverDnCreate",
    "ncclGetUniqueId",
    "ncclCommInitRank",
    "ncclCommInitAll",
]

"""Reads the descriptors of cuDNN 7's RNN calls, which have one for each step, at a few ns each."""

from cydnn._calls.extents cimport Snapshot
from cydnn._calls.resources cimport Kind, Resource

from typing import Any

from cydnn._calls.generated import kinds
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError
from cydnn.runtime.layouts import as_int

cdef Kind TENSOR = kinds.Tensor


cdef inline Snapshot known(object descriptor, Kind kind):
    """The snapshot, or None if the descriptor must first be read or has a fault."""
    if not isinstance(descriptor, Resource):
        return None
    cdef Resource resource = <Resource> descriptor
    if resource.kind is not kind or resource.is_closed or resource.shared or resource.users < 0:
        return None
    return resource.snapshot


def snapshot(descriptor: Any, kind: Any, name: str) -> Any:
    """The snapshot of the argument `name`, which must be a set descriptor of this kind."""
    found = known(descriptor, <Kind?> kind)
    if found is None:
        kind.contents_of(descriptor, name)
        found = (<Resource> descriptor).snapshot
    return found


def step_snapshots(descriptors: Any, steps: Any, name: str) -> tuple[Any, ...]:
    """The snapshots of the first `steps` tensor descriptors. As in C, there may be more."""
    cdef Py_ssize_t step
    if not isinstance(descriptors, (list, tuple)):
        raise ArgumentTypeError(f"{name}: expected a list with a TensorDescriptor for each step, not "
                                f"{type(descriptors).__name__}")
    if type(steps) is not int:
        steps = as_int(steps, "seqLength")
    if steps < 1:
        raise ArgumentError(f"seqLength must be at least 1, not {steps}")
    if len(descriptors) < steps:
        raise ArgumentError(f"{name}: has {len(descriptors)} descriptors, and seqLength is {steps}")
    cdef list found = list(descriptors[:steps])
    for step in range(len(found)):
        described = known(found[step], TENSOR)
        found[step] = described or snapshot(found[step], TENSOR, f"{name}[{step}]")
    return tuple(found)

"""For calls that are too large for cuDNN: they hold their arrays once, and then work on parts."""

from cydnn._calls.call cimport Call, begin
from cydnn._calls.extents cimport snapshot_of
from cydnn._calls.functions cimport Function

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from cydnn.runtime.arrays import array_at
from cydnn.runtime.errors import ArgumentError, Error
from cydnn.runtime.layouts import VECTOR_ALIGNMENT, Layout
from cydnn.typing import Buffer

if TYPE_CHECKING:
    from cydnn import Handle


class Held:
    """An argument, and the layout that it must have."""

    def __init__(self, array: Buffer | None, layout: Layout, written: bool = False,
                 optional: bool = False) -> None:
        self.array, self.layout, self.written, self.optional = array, layout, written, optional


def with_views(function: str, handle: Handle, work: Callable[..., object], held: Mapping[str, Held],
               apart: bool = False) -> None:
    """Check any library's arrays, and call `work` with a `DeviceArray` for each, or None.

    The views know no streams, so all work on them must be on the handle's. With `apart`, an array
    that is written may share no memory with another.
    """
    cdef Call call = begin(Function(function, "", ("handle", *held)),
                           (handle, *[each.array for each in held.values()]))
    call.on_handle(0)
    views = {}
    for at, (name, each) in enumerate(held.items(), 1):
        address = <size_t> call.shaped(
            at, snapshot_of(each.layout), "its descriptor", each.written, each.optional, 1)
        views[name] = array_at(address, each.layout, call.device) if address else None
    if apart:
        _check_apart(function, views, [name for name, each in held.items() if each.written])
    if not call.dry:
        call.settle()
    try:
        work(*views.values())
    except Error as error:
        raise error._within(function) from None
    finally:
        call.end()


cdef int _check_apart(str function, dict views, list written) except -1:
    """As for a single call, only a dense array is known to own all the bytes that it spans."""
    spans = {name: (view.ptr, view.ptr + (view.layout.nbytes if view.layout.dense else 1))
             for name, view in views.items()}
    for name in written:
        for other, (start, end) in spans.items():
            if other != name and start < spans[name][1] and spans[name][0] < end:
                raise ArgumentError(f"{name}: is the same memory as {other}, or part of it, and this "
                                    f"call cannot work in place")._within(function)
    return 0


def runs_of(total: int, most: int) -> Iterator[slice]:
    """Runs of at most `most` items. Where they can, they start at items that are aligned."""
    length = most - most % VECTOR_ALIGNMENT or most
    for start in range(0, total, length):
        yield slice(start, min(start + length, total))

"""A C function as the tables describe it, and its address once it is needed."""

cimport cython

import importlib

from cydnn.runtime import libraries
from cydnn.runtime.errors import LibraryError

cdef void (*get_error_text)(char*, size_t) noexcept nogil
get_error_text = NULL


@cython.final
cdef class Function:
    """`parameters` are the Python ones; `keeps` pairs a holder's position with an argument's.

    The library knows the function as `name + suffix`.
    """

    def __init__(self, name: str, family: str, parameters: tuple[str, ...], since: int = 90000,
                 part: str | None = None, has_check: bool = False, has_contents: bool = False,
                 keeps: tuple[tuple[int, int], ...] = (), suffix: str = "") -> None:
        self.name, self.family, self.parameters = name, family, parameters
        self.since, self.part, self.keeps, self.suffix = since, part, keeps, suffix
        self.has_check, self.has_contents = has_check, has_contents
        self.passed = set()

    cdef void* resolve(self) except NULL:
        if self.address == NULL:
            if message := libraries.need_cudnn(self.since, self.name):
                raise LibraryError(message)
            if self.part is not None:
                libraries.load_cudnn_part(self.part)
            self.address = symbol(self.name + self.suffix)
        return self.address

    cdef tuple hook(self, str name):
        """A table expression as (function, positions of its arguments), or None."""
        if self.hooks is None:
            self.hooks = importlib.import_module(
                f"cydnn._calls.generated.{self.family}_hooks").HOOKS
        return self.hooks.get((self.name, name))


cdef void* symbol(str name) except NULL:
    global get_error_text
    cdef size_t address = libraries.address_of(name)
    if get_error_text == NULL:
        get_error_text = (<void (*)(char*, size_t) noexcept nogil>
                          <size_t> libraries.load("cudnn").address("cudnnGetLastErrorString"))
    return <void*> address


cdef void clear_error_text() noexcept:
    """cuDNN keeps old text until it is read, and many failures add none."""
    cdef char nothing
    get_error_text(&nothing, 1)


cdef str take_error_text():
    cdef char[4096] text
    text[0] = 0
    symbol("cudnnGetLastErrorString")
    get_error_text(text, sizeof(text))
    return (<bytes> text).decode(errors="replace")


def last_error_text() -> str:
    """Read and clear cuDNN's text for this thread."""
    return take_error_text()

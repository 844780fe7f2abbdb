# cython: boundscheck=False, wraparound=False
"""Keys for caches of what depends on a caller's settings.

Settings themselves make poor keys. 1, 1.0 and True are equal, as are 0.0 and -0.0, and a PyTorch tensor
or a descriptor is the same key after it has changed.
"""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from cydnn._calls.extents cimport Snapshot
from cydnn._calls.resources cimport Resource

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from cydnn.runtime.errors import ArgumentTypeError

cdef extern from "Python.h":
    int Py_EnterRecursiveCall(const char* where) except *
    void Py_LeaveRecursiveCall()

cdef object TRUE = (bool, 1), FALSE = (bool, 0)
cdef object NDARRAY = np.ndarray, SCALAR = np.generic, DTYPE = np.dtype


cdef class Fixed:
    """A base for objects that never change, and so are their own keys."""


cdef inline bint is_own_key(object setting) noexcept:
    kind = type(setting)
    return setting is None or kind is int or kind is str or kind is Snapshot


cdef object key_of(object setting):
    """An immutable value that is equal for two settings only if nothing can tell them apart.

    It is the setting itself where that will do, or a descriptor's contents, or else has the type.
    """
    cdef double real
    cdef int64_t bits
    if is_own_key(setting):
        return setting
    kind = type(setting)
    if kind is tuple:
        return keys_of(<tuple> setting)
    if kind is bool:
        return TRUE if setting is True else FALSE
    if isinstance(setting, float):
        real = setting
        memcpy(&bits, &real, sizeof(bits))
        return kind, bits
    if isinstance(setting, (tuple, list)):
        return kind, keys_of(tuple(setting))
    if isinstance(setting, Fixed):
        return setting
    if isinstance(setting, Resource):
        (<Resource> setting).check_open()
        return (<Resource> setting).current() or object()
    if isinstance(setting, (int, str, DTYPE)) or callable(setting):
        return kind, setting
    if isinstance(setting, SCALAR):
        return kind, setting.tobytes()
    if isinstance(setting, NDARRAY):
        return kind, key_of(setting.tolist())
    return key_of_other(setting)


cdef tuple keys_of(tuple settings):
    """The key of each. Most tuples are their own, and are not copied."""
    cdef tuple keys = settings
    cdef Py_ssize_t at
    for at in range(len(settings)):
        setting = settings[at]
        if is_own_key(setting):
            continue
        Py_EnterRecursiveCall(" in a setting")  # a list may hold itself
        try:
            key = key_of(setting)
        finally:
            Py_LeaveRecursiveCall()
        if key is not setting:
            if keys is settings:
                keys = copy_of(settings)
            Py_INCREF(key)
            PyTuple_SET_ITEM(keys, at, key)
            Py_DECREF(setting)
    return keys


cdef inline tuple copy_of(tuple items):
    cdef tuple new = PyTuple_New(len(items))
    cdef Py_ssize_t at
    for at in range(len(items)):
        item = items[at]
        Py_INCREF(item)
        PyTuple_SET_ITEM(new, at, item)
    return new


cdef object key_of_other(object setting):
    kind = type(setting)
    if kind.__hash__ is None:
        raise ArgumentTypeError(f"a setting is a number, a word or a sequence, not {setting!r:.80}")
    if hasattr(setting, "tolist"):
        return kind, key_of(read(setting, kind.tolist))
    if kind.__hash__ is object.__hash__:
        return object()  # its value cannot be read, so it matches nothing
    return kind, setting, repr(setting)


cdef object read(object tensor, object how):
    try:
        return how(tensor)
    except (RuntimeError, TypeError) as error:
        raise ArgumentTypeError(f"a {type(tensor).__name__} cannot be a setting: {error}") from None


cdef object detached(object setting):
    """A setting that its caller can no longer change. A list or a NumPy array becomes a tuple."""
    if isinstance(setting, NDARRAY):
        setting = setting.tolist()
    if isinstance(setting, (list, tuple)) and not hasattr(setting, "_fields"):
        return tuple([detached(item) for item in setting])
    if isinstance(setting, Resource):
        return copy.copy(setting)
    return read(setting, copy.deepcopy) if hasattr(setting, "tolist") else setting


@cython.final
cdef class ByValue:
    """A function of settings, with its latest `limit` results. It gets copies of the mutable ones."""

    cdef object function
    cdef dict results
    cdef Py_ssize_t limit

    def __init__(self, function: Callable[..., Any], limit: int) -> None:
        self.function, self.limit, self.results = function, limit, {}

    def __len__(self) -> int:
        return len(self.results)

    def __call__(self, *settings: Any) -> Any:
        key = key_of(settings)
        result = self.results.get(key)
        if result is None:
            result = self.function(*detached(settings))
            if len(self.results) >= self.limit:
                self.results.pop(next(iter(self.results)), None)
            self.results[key] = result
        return result

"""The base of handles and descriptors: a C pointer, its kind, its lifetime and its contents."""

cimport cython
from cpython.object cimport PyObject

from cydnn._calls.extents cimport Snapshot, snapshot_of
from cydnn._calls.functions cimport symbol
from cydnn.runtime.driver cimport CPU, destroy

import importlib
from typing import Any, Self

from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, Error, StateError
from cydnn.runtime.layouts import as_int

cdef dict kinds = {}


@cython.final
cdef class Kind:
    """One opaque C type."""

    def __init__(self, name: str, title: str, family: str, contents: str | None, born_set: bool,
                 creator: str | None, destroyer: str | None, class_name: str) -> None:
        self.name, self.title, self.family, self.contents_name = name, title, family, contents
        self.born_set, self.create_name, self.destroy_name = born_set, creator, destroyer
        self.class_name, kinds[name] = class_name, self

    @property
    def cls(self) -> Any:
        """The class that stands for it. Its module is above this one, so it is found at first use."""
        if self.found_class is None:
            module, _, name = self.class_name.rpartition(".")
            self.found_class = getattr(importlib.import_module(module), name)
        return self.found_class

    @property
    def contents_type(self) -> Any:
        """The immutable class with `read(descriptor)` and `write(descriptor)`, or None."""
        return self.contents_name and getattr(
            importlib.import_module(f"cydnn._calls.families.{self.family}"), self.contents_name)

    def create(self, contents: Any = None) -> Any:
        """A new descriptor, set to `contents` if given."""
        generated = importlib.import_module(f"cydnn._calls.generated.{self.family}")
        descriptor = getattr(generated, self.create_name)()
        if contents is not None:
            contents.write(descriptor)
        return descriptor

    def contents_of(self, descriptor: Any, name: str) -> Any:
        """The contents of an argument that must be a set descriptor of this kind."""
        try:
            if not isinstance(descriptor, Resource) or (<Resource> descriptor).kind is not self:
                raise ArgumentTypeError(f"expected a {self.title}, not {type(descriptor).__name__}")
            return descriptor.contents
        except Error as error:
            raise error._within(name) from None

    cdef Resource wrap(self, void* raw, bint owned):
        cls = self.cls
        cdef Resource resource = cls.__new__(cls)
        cdef Owner owner = Owner.__new__(Owner)
        owner.raw, owner.device = raw, CPU
        if owned:
            if self.destructor == NULL:
                self.destructor = symbol(self.destroy_name)
            owner.destructor = self.destructor
        resource.raw, resource.kind, resource.owner = raw, self, owner
        resource.has_value = self.born_set or not owned
        resource.shared = not owned
        return resource


cdef Kind kind_of(object cls):
    for kind in kinds.values():
        if issubclass(cls, (<Kind> kind).cls):
            return kind
    raise ArgumentTypeError(f"{cls.__name__} stands for no C type")


@cython.final
@cython.no_gc
cdef class Owner:
    """Destroys a C object when nothing points to it any more, and before what it points to.

    The garbage collector does not see it, because that would clear a cycle in any order.
    """

    def __dealloc__(self):
        if self.destructor != NULL:
            destroy(self.device, <int (*)(void*) noexcept nogil> self.destructor, self.raw)


cdef class Resource:
    """A cuDNN handle or descriptor."""

    _follows: bool  # whether the compute type was left to follow the tensors
    _kept: dict[Any, Any] | None  # by key, what `_hold` keeps alive

    @classmethod
    def from_handle(cls, ptr: int) -> Self:
        """Wrap one that C code made and still owns. C may change it between our calls."""
        address = as_int(ptr, "ptr")
        if not 0 < address < 1 << 64:
            raise ArgumentError(f"{address} is not the address of a {cls.__name__}")
        return cls.__new__(cls)._adopt(kind_of(cls).wrap(<void*> <size_t> address, False))

    def _adopt(self, other: "Resource") -> Self:
        """Become `other`, which nothing else refers to."""
        cdef Resource source = <Resource?> other
        if self.kind is not None:
            raise StateError(f"this {self.kind.title} is already made")
        self.raw, self.kind, self.owner = source.raw, source.kind, source.owner
        self.has_value, self.shared, self.snapshot = source.has_value, source.shared, source.snapshot
        self._kept = source._kept
        return self

    def _create(self, contents: Any = None) -> None:
        """For constructors: make the C object, and set it to `contents` if given."""
        self._adopt(kind_of(type(self)).create(contents))

    def _blank(self) -> None:
        """Swap the C object for a new one that getters may read. No setter of C's empties one."""
        cdef Resource new = self.kind.create()
        new.owner.held = {"former": self.owner} if self.shared else None
        self.raw, self.owner = new.raw, new.owner
        self.changed(True)

    @property
    def ptr(self) -> int:
        """The C pointer. C may change what it points to, so from now on each call reads it anew."""
        self.check_open()
        self.shared = self.raw != NULL
        return <size_t> self.raw

    @property
    def _address(self) -> int:
        """`ptr`, for our own calls, which tell the descriptor when they change it."""
        self.check_open()
        return <size_t> self.raw

    @property
    def _kind(self) -> Kind:
        """The C type that it stands for."""
        return self.kind

    @property
    def closed(self) -> bool:
        return self.is_closed

    @property
    def is_set(self) -> bool:
        """Whether a setter has succeeded, and none has failed since."""
        try:
            self.contents
        except StateError:
            return False
        return True

    @property
    def contents(self) -> Any:
        """What the descriptor says now, as an immutable value."""
        self.check_open()
        return self._last_contents

    @property
    def _last_contents(self) -> Any:
        """`contents`, also of one that is closed and still held by another descriptor."""
        snapshot = self.current()
        return None if snapshot is None else snapshot.value

    def _hold(self, key: object, thing: object) -> None:
        """Keep `thing`, or a list of things, alive for as long as the C object may point to it."""
        self.check_open()
        self.hold(key, thing)

    def _hide_kept(self) -> None:
        """Keep only the C objects behind what is held, so that this is in no reference cycle."""
        self._kept = None

    def close(self) -> None:
        """Destroy the C object, once no running call and no other descriptor points to it."""
        if self.is_closed or self.kind is None:
            return
        if self.has_value and self.snapshot is None and self.users >= 0 and not self.shared and (
                (<PyObject*> self.owner).ob_refcnt > 1):
            self.current()  # its holder may still ask
        self.is_closed = True
        if not self.users:
            self.let_go()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _settings(self) -> dict[str, Any]:
        """For `repr`: the constructor's arguments that would make an equal descriptor."""
        contents = self.contents
        return {} if contents is None else contents._asdict()

    def __repr__(self) -> str:
        name = type(self).__name__ if self.kind is None else self.kind.title
        if self.is_closed or not self.is_set:
            return f"<{name}, {'closed' if self.is_closed else 'not set'}>"
        settings = ", ".join([f"{key}={value!r}" for key, value in self._settings().items()])
        return f"{name}({settings})"

    def __reduce__(self) -> tuple[Any, ...]:
        self.check_open()
        if self.kind.contents_name is None:
            raise ArgumentTypeError(f"a {self.kind.title} cannot be copied or pickled")
        contents = self.contents if self.is_set else None
        return _rebuild, (type(self), contents, self._follows), getattr(self, "__dict__", None)

    cdef int check_open(self) except -1:
        if self.kind is None:
            raise StateError(f"the {type(self).__name__} was never initialised")
        if self.is_closed:
            raise StateError(f"the {self.kind.title} is closed")
        return 0

    cdef Snapshot current(self):
        """The contents, or None for a kind that has none. Raises if the descriptor is not set."""
        if self.users < 0:
            raise StateError(f"the {self.kind.title} is being set by another thread")
        if self.has_value and self.snapshot is not None and not self.shared:
            return self.snapshot
        self.users += 1  # Python code runs below, and no setter may come between its steps
        try:
            reader = getattr(self.kind.contents_type, "read", None)
            if reader is not None and not self.is_closed and (self.has_value or self.shared):
                value = reader(self)
                snapshot = None if value is None else snapshot_of(value)
                if snapshot is not self.snapshot:
                    self.twin = None
                self.snapshot, self.has_value = snapshot, value is not None
        finally:
            self.users -= 1
        if not self.has_value:
            raise StateError(f"the {self.kind.title} is not set, or its last setter failed")
        return self.snapshot

    cdef Resource for_float64(self):
        """The same descriptor with a compute type of float64, for one that follows its tensors."""
        if self.twin is None:
            self.twin = self.kind.create(self.current().value.for_float64())
        return self.twin

    cdef void changed(self, bint has_value) noexcept:
        self.has_value = has_value or self.kind.born_set
        self.snapshot = self.twin = None

    cdef int hold(self, object key, object thing) except -1:
        things = thing if type(thing) is list else [thing]
        owners = [(<Resource> t).owner if isinstance(t, Resource) else t for t in things]
        for owner in owners:
            if type(owner) is Owner and (<Owner> owner).device != CPU:
                self.owner.device = (<Owner> owner).device
        # New dicts, since a running call may be walking the old ones.
        self._kept = {**(self._kept or {}), key: thing}
        self.owner.held = {**(self.owner.held or {}), key: owners}
        return 0

    cdef void let_go(self) noexcept:
        if self.owner is not None and (<PyObject*> self.owner).ob_refcnt == 1:
            self._kept = None
        self.owner = self.twin = None


def _rebuild(cls: Any, contents: Any, follows: bool) -> Any:
    descriptor = cls.__new__(cls)
    descriptor._create(contents)
    descriptor._follows = follows
    return descriptor

"""A plausible call of each function: its scene's values, and arrays as large as the tables say."""

import importlib
import inspect
from contextlib import suppress
from functools import cache, cached_property

import numpy as np

import cydnn
from cydnn import capi
from cydnn._calls.generated import kinds
from cydnn._calls.resources import Resource
from cydnn.runtime.layouts import Layout
from support import tables
from support.spoiling.scenes import SCENES, Derived, shared_handle

ENTRIES = {entry.name: entry for entry in tables(None).only("cudnn", "cublas").functions}
LARGEST_REFIT = 1 << 18
FENCE = np.full(512, 0xA5, np.uint8)


def _table_of(name):
    if name in ENTRIES:
        return ENTRIES[name].family
    if name in capi.removed.REPLACEMENTS:
        return "removed"
    if ".rnn7." in getattr(capi, name).__module__:
        return "rnn7"
    if name.endswith("VersionCheck"):
        return "library"
    module = getattr(capi, name).__module__.split(".")[2]
    return {"removed": "convolve", "cudnn": "library", "elsewhere": "removed"}.get(module, module)


def _is_function(name):
    """A name that ends in `_v2` is the same function as the name without."""
    value = getattr(capi, name)
    is_alias = name.endswith("_v2") and value is getattr(capi, name[:-3], None)
    return inspect.isroutine(value) and not is_alias


TABLE_OF = {name: _table_of(name) for name in capi.__all__ if _is_function(name)}


def variants(name):
    """A function that takes none of its scene's values needs only one."""
    found = SCENES[TABLE_OF[name]][1]
    is_plain = name.startswith(("cudnnCreate", "cudnnDestroy")) or "MaxCount" in name
    return found[:1] if is_plain else found


@cache
def _signature(name):
    return list(inspect.signature(getattr(capi, name)).parameters)


@cache
def form_of(name, key):
    """A parameter as the table has it, or None."""
    return next((p for p in ENTRIES[name].inputs if p.name == key), None) if name in ENTRIES else None


@cache
def _bound(name, key):
    """The function that gives a buffer's extent, and the parameters that it takes."""
    entry = ENTRIES[name]
    if other := entry.named(entry[key].bound):
        return (lambda value: getattr(value, "layout", value)), [other.name]
    hooks = importlib.import_module(f"cydnn._calls.generated.{entry.family}_hooks").HOOKS
    function, positions = hooks[name, key]
    return function, [entry.slots[max(at, ~at)].name for at in positions]


class Call:
    """The `arguments` of a call that should succeed. There are none if its scene leaves it out.

    It `is_used_up` by a success if that changes a handle or a reserve. With `fenced`, the bytes after
    each output are ours, and `overrun` tells if they were written.
    """

    def __init__(self, name, variant, fenced):
        self.name, self.fenced, self.fences = name, fenced, []
        self.arguments, self.derived, self.extents = {}, {}, {}
        scene = SCENES[TABLE_OF[name]][0](name, *variants(name)[variant])
        self.is_left_out = scene is None
        if self.is_left_out:
            return
        self.then, inherited = scene.get(">then"), {}
        if scene.get("<after"):
            before = Call(scene["<after"], variant, fenced)
            before.run(before.arguments)
            inherited = {k: v for k, v in before.arguments.items() if isinstance(v, cydnn.DeviceArray)}
            self.fences = before.fences
        self.is_used_up = bool(scene.get("<after")) or TABLE_OF[name].endswith("handle")
        given = {key: value for keys, value in scene.items() for key in keys.split()}
        for key in _signature(name):
            self.arguments[key] = self._value(key, given)
        for key in self.extents:
            self.extents[key] = self._extent(key, self.arguments)
        for key, extent in self.extents.items():
            self.arguments[key] = inherited[key] if key in inherited else self._array(key, extent)
        self.arguments |= {key: made.array(self.arguments) for key, made in self.derived.items()}

    def _value(self, key, given):
        form = form_of(self.name, key)
        if key not in given and form and form.mode == "Set":
            return getattr(kinds, form.type.name).create()
        for known in key, form and form.type and form.type.name:
            if known in given:
                if isinstance(given[known], Derived):
                    self.derived[key] = given[known]
                return given[known]() if callable(given[known]) else given[known]
        if form is None:
            raise LookupError(f"no scene has a value for {key} of {self.name}")
        if form.role == "buffer" or (form.role == "moded" and self.arguments["handle"]._on_device):
            self.extents[key] = None
            return None
        if form.role == "handle":
            return shared_handle()
        if form.role == "enum":
            return getattr(capi, form.type.c_name)((form.type.usable or [0])[0])
        if form.role in ("scalar", "value", "moded") or form.type.format in "fd":
            return None if form.mode == "Answer" else 0.0 if key.startswith("beta") else 0.5
        raise LookupError(f"no scene has a value for {key} of {self.name}")

    def _extent(self, key, arguments):
        """A buffer's layout, as the table's bound gives it for these arguments."""
        function, others = _bound(self.name, key)
        values = [
            4096 << at if other in self.extents else arguments[other] for at, other in enumerate(others)
        ]
        extent = function(
            *(value.contents if isinstance(value, Resource) else value for value in values)
        )
        return extent if isinstance(extent, Layout) else Layout.packed(np.uint8, (extent or 0,))

    def _array(self, key, layout):
        if count := form_of(self.name, key).count:
            return [self._block(key, layout) for _ in range(self.arguments[count])]
        return self._block(key, layout)

    def _block(self, key, layout):
        host = np.full(
            layout.nbytes // layout.dtype.itemsize, layout.dtype.kind not in "iu", layout.dtype
        )
        if not self.fenced:
            return cydnn.to_device(host)
        whole = cydnn.to_device(np.concatenate([host, FENCE.view(layout.dtype)]))
        if form_of(self.name, key).mode not in ("In", "Factor"):
            self.fences.append((key, whole[host.size :]))
        return whole[: host.size]

    def refit(self, arguments, resize):
        """Make the arrays agree with spoiled arguments, so that the call gets past their checks."""
        changed = {key for key, value in arguments.items() if value is not self.arguments[key]}
        for key, made in self.derived.items() if any("Desc" in key for key in changed) else ():
            with suppress(Exception):
                arguments[key] = made.array(arguments)
        for key, before in self.extents.items() if resize else ():
            with suppress(Exception):
                layout = (
                    self._extent(key, arguments) if changed & {*_bound(self.name, key)[1]} else before
                )
                if layout != before and 0 <= layout.nbytes <= LARGEST_REFIT:
                    arguments[key] = self._array(key, layout)

    def run(self, arguments):
        getattr(capi, self.name)(*arguments.values())
        if self.then:
            self.then(arguments)
        for value in arguments.values() if self.changes_its_arguments else ():
            repr(value)  # it reads a descriptor back

    def overrun(self):
        """The arrays whose fences have been written."""
        return sorted(
            {key for key, fence in self.fences if fence.to_host().tobytes() != FENCE.tobytes()}
        )

    @cached_property
    def changes_its_arguments(self):
        """Whether it may do so even when the library refuses."""
        if TABLE_OF[self.name] == "rnn7":
            return any(word in self.name for word in ("Set", "Destroy", "LinLayer", "BackwardData"))
        entry = ENTRIES.get(self.name)
        return not entry or any(form.mode in ("Set", "Update", "Destroy") for form in entry.inputs)

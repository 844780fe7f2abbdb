"""What can be wrong with an argument.

No spoil makes what cydnn cannot check: an int that passes for an address, or other values in the
lengths, labels and pointer arrays on the device. A variant pack's arrays are never changed.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

import cydnn
from cydnn import capi
from cydnn._backend import attributes
from cydnn._calls.families.tensor import Tensor
from cydnn._calls.generated import kinds
from cydnn._calls.handles import HandleBase
from cydnn._calls.marshal import CEnum
from cydnn._calls.resources import Resource
from cydnn.runtime.layouts import packed_strides
from support.spoiling.scenes import backend_tensor, shared_blas_handle, shared_dropout, shared_handle

C_INTS = [0, 1, -1, 2, 3, 9, 257, 65537, 2**30, 2**31 - 1, -(2**31)]
WIDE_INTS = [2**31, 2**32 - 1, 2**32, 2**40, 2**62, 2**63 - 1, 2**63, 2**64 - 1, -(2**63)]
REALS = [0.0, -1.0, 1.0, 2, 1e30, 1e300, math.inf, math.nan]
DTYPES = ["float64", "float32", "float16", "bfloat16", "int8", "uint8", "int32", "int8x4"]


class Spoil(NamedTuple):
    """`make` gets the plausible value, and all the plausible arguments.

    `is_deep` says that the kind stays right, so that the call may get as far as the library.
    """

    words: str
    make: Callable
    is_deep: bool = True


def constant(value, is_deep=True):
    return Spoil(f"{value!r:.24}", lambda *_: value, is_deep)


def _made(words, make, is_deep=True):
    return Spoil(words, lambda *_: make(), is_deep)


def _changed(words, change):
    return Spoil(words, lambda value, _: change(value))


def _closed(thing):
    thing.close()
    return thing


WRONG_KINDS = [
    *(
        constant(value, False)
        for value in ("text", b"bytes", 1.5, 1j, ..., (), [None] * 9, ["a"] * 9, [[1.5]] * 9, {}, {1.5})
    ),
    *(constant(value, False) for value in (0, -1, 2**64, 10**400, np.float16(2), cydnn.Handle)),
    _made("an iterator", lambda: iter([1.5]), False),
    _made("a NumPy scalar array", lambda: np.array(1.5), False),
    _made("a NumPy matrix", lambda: np.ones((3, 3)), False),
    _made("NumPy objects", lambda: np.array([None] * 64), False),
    _made("NumPy strings", lambda: np.array(["a"] * 5), False),
    _made("a DeviceArray", lambda: cydnn.zeros(3, "complex64"), False),
    _made("a Stream", cydnn.Stream, False),
    _made("an Event", cydnn.Event, False),
    _made("a TensorDescriptor", lambda: cydnn.TensorDescriptor((1, 2, 3, 4)), False),
    _made("an LRNDescriptor", cydnn.LRNDescriptor, False),
    _made("a backend descriptor", backend_tensor, False),
    _made("a fused plan", lambda: capi.cudnnCreateFusedOpsPlan(0), False),
]
_HANDLES = [_made("a Handle", shared_handle, False), _made("a BlasHandle", shared_blas_handle, False)]


def spoils_of(call, key):
    """All that may take the place of one argument."""
    value = call.arguments[key]
    found = [constant(None), *WRONG_KINDS, *_by_value(value, call, key)]
    # The shared handles must stay open, and as they are.
    return found if isinstance(value, HandleBase) else found + _HANDLES


def _by_value(value, call, key):
    if isinstance(value, HandleBase | cydnn.BlasLtHandle):
        return _of_handle(value)
    if isinstance(value, Resource):
        return _of_descriptor(value, call)
    if isinstance(value, cydnn.DeviceArray):
        return _of_array(call, key)
    if isinstance(value, np.ndarray):
        return _HOST_ARRAY
    if isinstance(value, cydnn.Stream | cydnn.Event):
        return [_made("closed", lambda: _closed(type(value)())), _made("new", type(value))]
    if isinstance(value, CEnum):
        return _of_member(value)
    if isinstance(value, int) and key != "graph":
        # What is not refused at once would be allocated.
        huge = range(1 << 24, 1 << 59) if "Malloc" in call.name else range(0)
        ints = [value - 1, value + 1, value // 2, *C_INTS, *WIDE_INTS]
        others = [constant(n, n < 2**31) for n in dict.fromkeys(ints) if n != value and n not in huge]
        return [*others, _changed("a NumPy int", np.int64), constant(True, False)]
    if isinstance(value, float):
        return [constant(real, real != 1e300) for real in REALS]
    if hasattr(value, "_fields"):
        return [
            _in_field(field, spoil)
            for field in value._fields
            for spoil in (constant(None), *_of_field(getattr(value, field), call, key))
        ]
    return _of_list(value, call, key) if isinstance(value, list) else []


def _of_member(member):
    enum = type(member)
    others = [other for other in enum if other != member]
    beyond = dict.fromkeys([-1, max(enum) + 1, 99, 2**31 - 1, -(2**31)])
    foreign = capi.CUDNN_LRN_CROSS_CHANNEL_DIM1 if enum is capi.cudnnStatus_t else capi.cudnnStatus_t(0)
    return [*map(constant, (*others, *beyond)), constant(foreign, False), constant(2**31, False)]


@cache
def _closed_handle(cls):
    return _closed(cls())


def _of_handle(handle):
    cls = type(handle)
    other = _HANDLES[cls is cydnn.Handle]
    return [
        other,
        _made("closed", lambda: _closed_handle(cls)),
        _made("never initialised", lambda: cls.__new__(cls)),
        _made("of the reference device", lambda: cls("cpu")),
    ]


def _blank(descriptor):
    if descriptor._kind is kinds.Backend:
        return attributes.blank("TENSOR")
    if descriptor._kind is kinds.LtMatmul:
        return capi.cublasLtMatmulDescCreate(capi.CUBLAS_COMPUTE_32F, capi.CUDA_R_32F)
    if descriptor._kind is kinds.LtLayout:
        return capi.cublasLtMatrixLayoutCreate(capi.CUDA_R_32F, 0, 0, 0)
    if hasattr(descriptor, "ops"):
        return _fused(descriptor, descriptor.ops)
    return descriptor._kind.create()


def _fused(like, ops):
    end = {kinds.ConstPack: "ConstParamPack", kinds.VariantPack: "VariantParamPack"}
    return getattr(capi, f"cudnnCreateFusedOps{end.get(like._kind, 'Plan')}")(ops)


def _stateless_dropout():
    descriptor = cydnn.DropoutDescriptor()
    capi.cudnnSetDropoutDescriptor(descriptor, shared_handle(), 0.5, None, 0, 0)
    return descriptor


def _dropout_of_freed_states():
    descriptor, states = cydnn.DropoutDescriptor(), shared_dropout().states.copy()
    capi.cudnnRestoreDropoutDescriptor(descriptor, shared_handle(), 0.5, states, states.nbytes, 0)
    states.close()
    return descriptor


def _of_descriptor(descriptor, call):
    cls, kind = type(descriptor), descriptor._kind
    found = [
        _changed("unset", _blank),
        _changed("closed", lambda given: _closed(_blank(given))),
        _made("never initialised", lambda: cls.__new__(cls)),
        *_other_arguments(call, lambda other: type(other) is cls and other is not descriptor),
    ]
    if kind is kinds.Backend:
        types = (
            m.name[len("CUDNN_BACKEND_") : -len("_DESCRIPTOR")]
            for m in capi.cudnnBackendDescriptorType_t
        )
        return found + [_made(f"a blank {name}", partial(attributes.blank, name)) for name in types]
    if hasattr(descriptor, "ops"):
        return found + [_changed(f"for {op!r}", partial(_fused, ops=op)) for op in capi.cudnnFusedOps_t]
    if kind is kinds.Dropout:
        made = {"without states": _stateless_dropout, "with freed states": _dropout_of_freed_states}
        return found + [_made(*item) for item in made.items()]
    if kind in (kinds.LtMatmul, kinds.LtLayout):
        return found + list(_other_attributes(descriptor))
    if not descriptor.is_set or kind is kinds.LtPreference:
        return found
    # These calls allocate what their descriptors describe.
    contents = _other_contents(descriptor.contents, may_be_huge="Find" not in call.name)
    return found + [_made(words, partial(kind.create, other)) for words, other in contents]


def _other_attributes(descriptor):
    """One of cuBLASLt's descriptors, with another value for one attribute."""
    is_layout = descriptor._kind is kinds.LtLayout
    name = "cublasLtMatrixLayout" if is_layout else "cublasLtMatmulDesc"
    read, write = (getattr(capi, f"{name}{verb}Attribute") for verb in ("Get", "Set"))
    enum = capi.cublasLtMatrixLayoutAttribute_t if is_layout else capi.cublasLtMatmulDescAttributes_t
    if capi.cublasLtGetVersion() < 120900:
        enum = [each for each in enum if not each.name.endswith(("SCALE_MODE", "BATCH_MODE"))]

    def changed(attribute, make, given):
        copy = _blank(given)
        for each in enum:
            write(copy, each, make() if each is attribute else read(given, each))
        return copy

    for attribute in enum:
        value = read(descriptor, attribute)
        if attribute.name.endswith("_POINTER"):
            makers = {
                "None": lambda: None,
                "empty": partial(cydnn.zeros, 0),
                "short": partial(cydnn.zeros, 1),
            }
        else:
            others = (
                [*type(value), 99] if isinstance(value, CEnum) else [0, value + 1, 65537, 2**31 - 1]
            )
            makers = {repr(other): partial(int, other) for other in (*others, -1) if other != value}
        for words, make in makers.items():
            yield _changed(f"with {attribute!r} {words}", partial(changed, attribute, make))


def _other_contents(contents, may_be_huge):
    """Contents that differ in one field. Their setter refuses many, and those trials are dropped."""
    if hasattr(contents, "packed") and callable(contents.packed):
        yield from _other_tensors(contents, may_be_huge)
        return
    for field, value in contents._asdict().items():
        if isinstance(value, CEnum):
            others = [*type(value), -1, 99]
        elif isinstance(value, int):
            others = [0, -1, 1, value + 1, 65537, 2**31 - 1]
        elif isinstance(value, float):
            others = [-1.0, math.inf, math.nan]
        elif isinstance(value, tuple) and field != "built":
            ends = 0, -1, 1, (value or [0])[-1] + 1, 65537, 2**30 - 1, 2**31 - 1
            others = [value[1:], (*value, 1), value[::-1], *((*value[:-1], end) for end in ends)]
        else:
            continue
        for other in dict.fromkeys(others):
            if other != value:
                yield f"with {field}={other!r}", contents._replace(**{field: other})


def _other_tensors(tensor, may_be_huge):
    of, shape, format = type(tensor).of, tensor.shape, tensor.format_name
    shapes = [shape[:2], shape[:3], (*shape, 1), (*shape, 2), (*shape, 1, 1, 1, 2)[:8]]
    for axis, size in enumerate(shape):
        shapes += [(*shape[:axis], other, *shape[axis + 1 :]) for other in (1, size + 1, 4 * size)]
    shapes += [((1 << 30) // math.prod(shape[1:]), *shape[1:])] * may_be_huge
    for other in dict.fromkeys(shapes):
        if other != shape and tensor.dtype.kind == "f":
            yield f"of {other}", of(other, tensor.data_type, format)
    for dtype in DTYPES:
        if "x" not in dtype or shape[1] % 4 == 0:
            yield f"of {dtype}", of(shape, dtype, None if "x" in dtype or "VECT" in format else format)
    if tensor.dtype.kind != "f":
        return
    yield "in the other format", tensor.packed("NHWC" if format == "NCHW" else "NCHW")
    if isinstance(tensor, Tensor):
        for strides in (
            tuple(2 * step for step in tensor.strides),
            (tensor.strides[0] + 1, *tensor.strides[1:]),
            (-tensor.strides[0], *tensor.strides[1:]),
            packed_strides(shape[::-1])[::-1],
            (1,) * len(shape),
        ):
            yield f"with strides {strides}", tensor._replace(strides=strides)


def _other_arguments(call, is_wanted):
    others = {
        id(v): key for key, v in call.arguments.items() if is_wanted(v) and key not in call.derived
    }
    return [
        Spoil(f"the same as {key}", lambda _, arguments, key=key: arguments[key])
        for key in others.values()
    ]


def _shifted(array, by):
    return cydnn.zeros(array.size + by, array.dtype)[by:]


_ARRAY = [
    _changed("on the host", lambda array: array.to_host()),
    _changed("on the reference device", lambda array: cydnn.to_device(array.to_host(), device="cpu")),
    _changed("closed", lambda array: _closed(array.copy())),
    _changed("of another type", lambda array: cydnn.zeros(array.size, "int16")),
]
_SHORT = [
    _changed("one element short", lambda array: array[:-1]),
    _changed("empty", lambda array: array[:0]),
]
_SCATTERED = [
    _changed("with gaps", lambda array: cydnn.zeros(2 * array.size, array.dtype)[::2]),
    _changed("reversed", lambda array: array[::-1]),
    _changed("one element off its alignment", lambda array: _shifted(array, 1)),
    _changed("one byte off its alignment", lambda array: _shifted(array.view("uint8"), 1)),
]
_HOST_ARRAY = [
    *_SHORT,
    _changed("reversed", lambda array: array[::-1]),
    _changed("read-only", lambda array: array.tobytes()),
    _changed("on the device", cydnn.to_device),
    _changed("of records", lambda array: np.zeros(array.size, "i4,f8")),
    _changed("of empty strings", lambda array: np.zeros(array.size, "V0")),
]


def _of_array(call, key):
    if key in call.derived:
        return _ARRAY + _SHORT * (key != "labels")  # how many labels there are is on the device too
    value = call.arguments[key]
    others = _other_arguments(call, lambda v: isinstance(v, cydnn.DeviceArray) and v is not value)
    return [*_ARRAY, *_SHORT, *_SCATTERED, *(spoil._replace(is_deep=False) for spoil in others)]


def _of_field(value, call, key):
    if isinstance(value, cydnn.DeviceArray):
        return _ARRAY + _SHORT + _SCATTERED
    return _by_value(value, call, key)


def _in_field(field, spoil):
    def make(struct, arguments):
        return struct._replace(**{field: spoil.make(getattr(struct, field), arguments)})

    return Spoil(f"with {field} {spoil.words}", make, False)


def _in_item(index, spoil):
    def make(items, arguments):
        return [spoil.make(item, arguments) if at == index else item for at, item in enumerate(items)]

    return Spoil(f"with item {index} {spoil.words}", make, spoil.is_deep)


def _of_list(items, call, key):
    found = [
        _changed("one item short", lambda given: given[:-1]),
        _changed("many times as long", lambda given: given * 129),
        _changed("all the same", lambda given: given[:1] * len(given)),
        _changed("as a dict", lambda given: dict(enumerate(given, 1))),
    ]
    if isinstance(items[0], int):
        found += [_changed("on the device", lambda given: cydnn.to_device(np.array(given, np.int32)))]
        found += [_changed("as a matrix", lambda given: np.array([given] * 9))]
        found += [_made("a huge range", lambda: range(1 << 64), False)]
    for index in dict.fromkeys([0, len(items) - 1]):
        inner = constant(None), *WRONG_KINDS, *_of_field(items[index], call, key)
        found += [_in_item(index, spoil) for spoil in inner]
    return found

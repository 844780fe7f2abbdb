"""cuBLASLt's calls whose arguments have no type in C, or are structs on the host."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from cydnn._calls.blas import BlasLtHandle, check_array
from cydnn._calls.families import lt
from cydnn._calls.families.blas import loaded_version
from cydnn._calls.families.lt import MatmulDescriptor, MatmulPreference, MatrixLayout
from cydnn._calls.generated import kinds
from cydnn._calls.generated import lt as c
from cydnn._calls.generated import types as t
from cydnn._calls.marshal import CEnum, as_member
from cydnn.runtime import driver
from cydnn.runtime.arguments import as_real
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, CublasError, RangeError, named
from cydnn.runtime.launch import locate
from cydnn.runtime.layouts import as_int
from cydnn.typing import Buffer, StreamLike

ALGO_BYTES = 64
RESULT = struct.Struct(f"{ALGO_BYTES}sQif16x")
_MOST_RESULTS = 1 << 12
# The enum of each attribute's value, by the end of its name.
_ENUMS = {
    "COMPUTE_TYPE": t.cublasComputeType_t,
    "_TYPE": t.cudaDataType,
    "ORDER": t.cublasLtOrder_t,
    "BATCH_MODE": t.cublasLtBatchMode_t,
    "POINTER_MODE": t.cublasLtPointerMode_t,
    **dict.fromkeys(("TRANSA", "TRANSB", "TRANSC"), t.cublasOperation_t),
    "FILL_MODE": t.cublasFillMode_t,
    "EPILOGUE": t.cublasLtEpilogue_t,
    "SCALE_MODE": t.cublasLtMatmulMatrixScale_t,
    "SEARCH_MODE": t.cublasLtMatmulSearch_t,
    "REDUCTION_SCHEME": t.cublasLtReductionScheme_t,
}
# The first cuBLAS with an attribute, by the end of its name.
_SINCE = {"SCALE_MODE": (12, 8), "BATCH_MODE": (12, 9)}
_UNSIGNED = "_POINTER", "_MASK", "_BYTES", "_ROWS", "_COLS"


class cublasLtMatmulAlgo_t:
    """An algorithm with its configuration, from the heuristics or `cublasLtMatmulAlgoInit`."""

    def __init__(self) -> None:
        self._memory = (ctypes.c_uint64 * (ALGO_BYTES // 8))()

    @classmethod
    def _of(cls, data: bytes) -> cublasLtMatmulAlgo_t:
        algo = cls()
        ctypes.memmove(algo._memory, data, ALGO_BYTES)
        return algo


class cublasLtMatmulHeuristicResult_t(NamedTuple):
    """An algorithm, and what it needs for one product."""

    algo: cublasLtMatmulAlgo_t
    workspaceSize: int
    state: t.cublasStatus_t
    wavesCount: float


def _address(algo: object) -> int:
    if not isinstance(algo, cublasLtMatmulAlgo_t):
        raise ArgumentTypeError(f"algo: expected a cublasLtMatmulAlgo_t, not {type(algo).__name__}")
    return ctypes.addressof(algo._memory)


def _device(handle: object) -> int:
    if not isinstance(handle, BlasLtHandle):
        raise ArgumentTypeError(f"lightHandle: expected a BlasLtHandle, not {type(handle).__name__}")
    return handle._ordinal


def _attribute(enum: type[CEnum], attr: object) -> CEnum:
    if isinstance(attr, CEnum) and type(attr) is not enum:
        raise ArgumentTypeError(f"attr: expected a {enum.__name__}, not {attr!r}")
    member = as_member(enum, as_int(attr, "attr"))
    if not isinstance(member, enum):
        raise ArgumentError(f"attr: {member} is no {enum.__name__}")
    return member


def _check_version(attribute: CEnum) -> None:
    """An older library would say only that a value is invalid."""
    for end, (major, minor) in _SINCE.items():
        if attribute.name.endswith(end) and loaded_version() < 10000 * major + 100 * minor:
            message = f"{attribute!r} needs cuBLAS {major}.{minor}"
            raise CublasError(message, t.CUBLAS_STATUS_INVALID_VALUE)


def _enum_of(attribute: CEnum) -> type[CEnum] | None:
    return next((enum for end, enum in _ENUMS.items() if attribute.name.endswith(end)), None)


def _encoded(attribute: CEnum, value: object, size: int) -> bytes:
    if attribute is t.CUBLASLT_MATMUL_PREF_MAX_WAVES_COUNT:
        return bytes(ctypes.c_float(as_real(value, "buf", 0)))
    enum = _enum_of(attribute)
    if enum and isinstance(value, CEnum) and type(value) not in (enum, t.cublasPointerMode_t):
        raise ArgumentTypeError(f"buf: {attribute!r} takes a {enum.__name__}, not {value!r}")
    try:
        return as_int(value, "buf").to_bytes(
            size, "little", signed=not attribute.name.endswith(_UNSIGNED)
        )
    except OverflowError:
        raise RangeError(f"buf: {value} does not fit the {size} bytes of {attribute!r}") from None


class _Attributes(NamedTuple):
    """The setter and the getter of one kind of object, which both begin with `name`."""

    name: str
    enum: type[CEnum]

    def _call(self, verb: str) -> Callable[..., int]:
        return getattr(c, f"{self.name}{verb}Attribute")

    def _bytes(self, owner: object, attribute: CEnum, size: object) -> bytes:
        _check_version(attribute)
        data = lt.attribute_bytes(self._call("Get"), owner, attribute)
        if size is not None and as_int(size, "sizeInBytes") != len(data):
            raise ArgumentError(f"sizeInBytes is {size}, and {attribute!r} has {len(data)} bytes")
        return data

    def set(self, owner: object, attr: object, value: object, size: object) -> None:
        with named(f"{self.name}SetAttribute"):
            attribute = _attribute(self.enum, attr)
            data = _encoded(attribute, value, len(self._bytes(owner, attribute, size)))
            room = ctypes.create_string_buffer(data)
            self._call("Set")(owner, attribute, ctypes.addressof(room), len(data))

    def get(self, owner: object, attr: object, size: object) -> Any:
        with named(f"{self.name}GetAttribute"):
            attribute = _attribute(self.enum, attr)
            data = self._bytes(owner, attribute, size)
        if attribute is t.CUBLASLT_MATMUL_PREF_MAX_WAVES_COUNT:
            return struct.unpack("f", data)[0]
        value = int.from_bytes(data, "little", signed=not attribute.name.endswith(_UNSIGNED))
        return as_member(enum, value) if (enum := _enum_of(attribute)) else value


_LAYOUT = _Attributes("cublasLtMatrixLayout", t.cublasLtMatrixLayoutAttribute_t)
_MATMUL = _Attributes("cublasLtMatmulDesc", t.cublasLtMatmulDescAttributes_t)
_PREFERENCE = _Attributes("cublasLtMatmulPreference", t.cublasLtMatmulPreferenceAttributes_t)
_CONFIG = _Attributes("cublasLtMatmulAlgoConfig", t.cublasLtMatmulAlgoConfigAttributes_t)


def cublasLtCreate() -> BlasLtHandle:
    """Make a handle on the default device."""
    return BlasLtHandle()


def cublasLtMatrixLayoutSetAttribute(
    matLayout: MatrixLayout, attr: int, buf: int, sizeInBytes: int | None = None
) -> None:
    """Set one attribute to the value `buf`. Its size may be left out."""
    _LAYOUT.set(matLayout, attr, buf, sizeInBytes)


def cublasLtMatrixLayoutGetAttribute(
    matLayout: MatrixLayout, attr: int, sizeInBytes: int | None = None
) -> int:
    """The value of one attribute."""
    return _LAYOUT.get(matLayout, attr, sizeInBytes)


def cublasLtMatmulDescSetAttribute(
    matmulDesc: MatmulDescriptor, attr: int, buf: Buffer | None, sizeInBytes: int | None = None
) -> None:
    """Set one attribute to the value `buf`. A pointer's is an array, which the descriptor keeps."""
    with named("cublasLtMatmulDescSetAttribute"):
        name = _attribute(_MATMUL.enum, attr).name.removeprefix("CUBLASLT_MATMUL_DESC_")
        if not name.endswith("_POINTER"):
            _MATMUL.set(matmulDesc, attr, buf, sizeInBytes)
            return
        with named("buf"):
            address = buf or 0 if buf is None or type(buf) is int else locate(buf)[0]
        _MATMUL.set(matmulDesc, attr, address, sizeInBytes)
        matmulDesc._hold(name, buf)


def cublasLtMatmulDescGetAttribute(
    matmulDesc: MatmulDescriptor, attr: int, sizeInBytes: int | None = None
) -> int | Any:
    """The value of one attribute. A pointer's is the array that was set, or None."""
    value = _MATMUL.get(matmulDesc, attr, sizeInBytes)
    name = _attribute(_MATMUL.enum, attr).name.removeprefix("CUBLASLT_MATMUL_DESC_")
    return (matmulDesc._kept or {}).get(name, value or None) if name.endswith("_POINTER") else value


def cublasLtMatmulPreferenceSetAttribute(
    pref: MatmulPreference, attr: int, buf: float, sizeInBytes: int | None = None
) -> None:
    """Set one attribute to the value `buf`. Its size may be left out."""
    _PREFERENCE.set(pref, attr, buf, sizeInBytes)


def cublasLtMatmulPreferenceGetAttribute(
    pref: MatmulPreference, attr: int, sizeInBytes: int | None = None
) -> float:
    """The value of one attribute."""
    return _PREFERENCE.get(pref, attr, sizeInBytes)


def cublasLtMatmulAlgoConfigSetAttribute(
    algo: cublasLtMatmulAlgo_t, attr: int, buf: int, sizeInBytes: int | None = None
) -> None:
    """Set one part of an algorithm's configuration to the value `buf`."""
    with named("cublasLtMatmulAlgoConfigSetAttribute"):
        _CONFIG.set(_address(algo), attr, buf, sizeInBytes)


def cublasLtMatmulAlgoConfigGetAttribute(
    algo: cublasLtMatmulAlgo_t, attr: int, sizeInBytes: int | None = None
) -> int:
    """One part of an algorithm's configuration."""
    with named("cublasLtMatmulAlgoConfigGetAttribute"):
        return _CONFIG.get(_address(algo), attr, sizeInBytes)


def _results(room: ctypes.Array[ctypes.c_char], count: int) -> list[cublasLtMatmulHeuristicResult_t]:
    return [
        cublasLtMatmulHeuristicResult_t(
            cublasLtMatmulAlgo_t._of(data), workspace, as_member(t.cublasStatus_t, state), waves
        )
        for data, workspace, state, waves in RESULT.iter_unpack(room.raw[: count * RESULT.size])
    ]


def _contents(operation: object, name: str, *layouts: object) -> list[Any]:
    names = "Adesc", "Bdesc", "Cdesc", "Ddesc"
    matrices = map(kinds.LtLayout.contents_of, layouts, names)
    return [kinds.LtMatmul.contents_of(operation, name), *matrices]


def _check_on_reference(operation: object, *layouts: object) -> None:
    """The reference device has one algorithm, whose bytes are zeros and which needs no workspace."""
    contents = _contents(operation, "operationDesc", *layouts)
    lt.check_shapes(*contents)
    lt.check_supported(*contents)


def cublasLtMatmulAlgoGetHeuristic(
    lightHandle: BlasLtHandle,
    operationDesc: MatmulDescriptor,
    Adesc: MatrixLayout,
    Bdesc: MatrixLayout,
    Cdesc: MatrixLayout,
    Ddesc: MatrixLayout,
    preference: MatmulPreference,
    requestedAlgoCount: int,
) -> list[cublasLtMatmulHeuristicResult_t]:
    """Up to that many algorithms for a product, the likeliest to be fast first."""
    product = operationDesc, Adesc, Bdesc, Cdesc, Ddesc
    with named("cublasLtMatmulAlgoGetHeuristic"):
        device, count = _device(lightHandle), as_int(requestedAlgoCount, "requestedAlgoCount")
        if count < 1:
            raise ArgumentError(f"requestedAlgoCount is {count}, and must be at least 1")
        count = min(count, _MOST_RESULTS)
        room = ctypes.create_string_buffer(count * RESULT.size)
        if lightHandle.device == "cpu":
            kinds.LtPreference.contents_of(preference, "preference")
            _check_on_reference(*product)
            return _results(room, 1)
        with driver.current(device):
            address = ctypes.addressof(room)
            found = c.cublasLtMatmulAlgoGetHeuristic(lightHandle, *product, preference, count, address)
        return _results(room, found)


def cublasLtMatmulAlgoInit(
    lightHandle: BlasLtHandle,
    computeType: int,
    scaleType: int,
    Atype: int,
    Btype: int,
    Ctype: int,
    Dtype: int,
    algoId: int,
) -> cublasLtMatmulAlgo_t:
    """An algorithm by its number, with its default configuration."""
    algo, types = cublasLtMatmulAlgo_t(), (computeType, scaleType, Atype, Btype, Ctype, Dtype)
    with named("cublasLtMatmulAlgoInit"), driver.current(_device(lightHandle)):
        if lightHandle.device != "cpu":
            c.cublasLtMatmulAlgoInit(lightHandle, *types, algoId, _address(algo))
        elif as_int(algoId, "algoId"):
            raise CublasError(
                "the reference device has only algorithm 0", t.CUBLAS_STATUS_INVALID_VALUE
            )
    return algo


def cublasLtMatmulAlgoCheck(
    lightHandle: BlasLtHandle,
    operationDesc: MatmulDescriptor,
    Adesc: MatrixLayout,
    Bdesc: MatrixLayout,
    Cdesc: MatrixLayout,
    Ddesc: MatrixLayout,
    algo: cublasLtMatmulAlgo_t,
) -> cublasLtMatmulHeuristicResult_t:
    """What an algorithm needs for a product. It raises if the algorithm does not take it."""
    product, room = (
        (operationDesc, Adesc, Bdesc, Cdesc, Ddesc),
        ctypes.create_string_buffer(RESULT.size),
    )
    with named("cublasLtMatmulAlgoCheck"), driver.current(_device(lightHandle)):
        address = _address(algo)
        if lightHandle.device == "cpu":
            _check_on_reference(*product)
        else:
            c.cublasLtMatmulAlgoCheck(lightHandle, *product, address, ctypes.addressof(room))
    return _results(room, 1)[0]._replace(algo=algo)


def _check_pointers(descriptor: MatmulDescriptor, *layouts: MatrixLayout) -> None:
    """Hold the arrays that the descriptor points to against what the product does with them."""
    operation, a, *_, d = contents = _contents(descriptor, "computeDesc", *layouts)
    lt.check_shapes(*contents)
    for name, layout in lt.pointed_to(operation, a, d).items():
        array = (descriptor._kept or {}).get(name)
        with named(f"computeDesc: its {name}"):
            if array is not None and type(array) is not int:
                check_array(array, layout)
            elif layout.shape and layout.size and not getattr(operation, name.lower()):
                raise ArgumentError("is NULL, and the product needs it")


def cublasLtMatmul(
    lightHandle: BlasLtHandle,
    computeDesc: MatmulDescriptor,
    alpha: float | Buffer,
    A: Buffer,
    Adesc: MatrixLayout,
    B: Buffer,
    Bdesc: MatrixLayout,
    beta: float | Buffer,
    C: Buffer | None,
    Cdesc: MatrixLayout,
    D: Buffer,
    Ddesc: MatrixLayout,
    algo: cublasLtMatmulAlgo_t | None,
    workspace: Buffer | None,
    workspaceSizeInBytes: int,
    stream: StreamLike | None,
) -> None:
    """D = f(alpha * op(A) op(B) + beta * C + bias), with the scales, bias and f of the descriptor.

    C may be D, and None if beta is 0. With no `algo`, the heuristics choose.
    """
    with named("cublasLtMatmul"):
        _device(lightHandle)
        queue, address = lightHandle._stream(stream), 0 if algo is None else _address(algo)
        _check_pointers(computeDesc, Adesc, Bdesc, Cdesc, Ddesc)
    factors, sums = (alpha, A, Adesc, B, Bdesc), (beta, cast("Buffer", C), Cdesc, D, Ddesc)
    c.cublasLtMatmul(
        lightHandle, computeDesc, *factors, *sums, address, workspace, workspaceSizeInBytes, queue
    )

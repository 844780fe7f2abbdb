"""The functions of `cydnn.blas` but `matmul`, and the products that need a copy first."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from cydnn._calls import gemm
from cydnn._calls.companion import with_addresses
from cydnn._calls.generated import blas_matrices, blas_vectors
from cydnn._calls.generated import types as t
from cydnn._calls.manual.blas_handle import cublasSetPointerMode
from cydnn._calls.operands import operands, result, spec
from cydnn.runtime import copies
from cydnn.runtime.arguments import check_given, check_number
from cydnn.runtime.arrays import DeviceArray, array_at
from cydnn.runtime.errors import ArgumentError, RangeError, named
from cydnn.runtime.layouts import Layout
from cydnn.typing import Array, Out

if TYPE_CHECKING:
    from cydnn._calls.blas import BlasHandle
    from cydnn.descriptors.handle import Handle

_LETTERS = {"float32": "S", "float64": "D"}


class _Operand(NamedTuple):
    """Memory inside a call. `owner` keeps a temporary alive."""

    handle: Handle
    blas: Any
    address: int
    layout: Layout
    owner: DeviceArray | None = None

    @property
    def array(self) -> DeviceArray:
        return array_at(self.address, self.layout, self.blas.stream._ordinal, self.owner)

    def meets(self, other: _Operand) -> bool:
        """Whether the two may share memory."""
        (low, high), (start, end) = (
            [each.address + edge * each.layout.dtype.itemsize for edge in each.layout.reach]
            for each in (self, other)
        )
        return low < end and start < high

    def fill(self, value: float) -> _Operand:
        copies.fill(self.array, value, self.blas.stream)
        return self

    def copy_from(self, source: _Operand) -> _Operand:
        copies.copy(self.array, source.array, self.blas.stream)
        return self

    def new(self, shape: tuple[int, ...]) -> _Operand:
        """A row-major temporary of the same type."""
        array = result(self.handle, spec(Layout.packed(self.layout.dtype, shape)))
        return _Operand(self.handle, self.blas, array.ptr, array.layout, array)

    def packed(self) -> _Operand:
        """A row-major copy."""
        return self.new(self.layout.shape).copy_from(self)

    def as_matrices(self) -> _Operand:
        """This, or a copy that cuBLAS can walk. A matrix that the whole batch shares is copied once."""
        dtype, shape, strides = self.layout
        if gemm.as_matrices(self.layout):
            return self
        if any(strides[:-2]):
            return self.packed()
        one = self._replace(layout=Layout(dtype, shape[-2:], strides[-2:])).packed()
        return one._replace(layout=gemm.broadcast(one.layout, shape))


def check_arguments(function: str, inputs: dict[str, Any], out: Array | None, beta: float = 0) -> None:
    """Refuse an input that is None, and a `beta` with no `out` to scale."""
    with named(function):
        check_number(beta, "beta")
        for name, array in inputs.items():
            check_given(array, name)
        if out is None and beta != 0:
            raise ArgumentError(f"beta is {beta}, and there is no out to add to; pass out=")


def _read(
    function: str, handle: Handle | None, out: Array | None, beta: float = 0, **inputs: Array
) -> tuple[Any, ...]:
    """The handle, and the layouts of the inputs and of `out`."""
    check_arguments(function, inputs, out, beta)
    handle, *snapshots = operands(function, handle, (*inputs, "out"), *inputs.values(), out)
    return handle, *(snapshot and snapshot.layout for snapshot in snapshots)


def _run(
    function: str,
    handle: Handle,
    names: tuple[str, ...],
    arrays: tuple[*tuple[Array, ...], Out | None],
    layouts: tuple[Layout, ...],
    work: Callable[..., None],
) -> Out:
    """Call `work` with an `_Operand` for each array. The last is the result, which is made if None."""
    out = result(handle, spec(layouts[-1])) if arrays[-1] is None else arrays[-1]

    def on_addresses(blas: BlasHandle, *addresses: int) -> None:
        for name, address, layout in zip(names, addresses, layouts, strict=True):
            dtype = layout.dtype
            if layout.size and address % dtype.itemsize:
                raise ArgumentError(f"{name}: the address {address:#x} is not aligned for {dtype}")
        if layouts[-1].size:
            work(*(_Operand(handle, blas, *each) for each in zip(addresses, layouts, strict=True)))

    with_addresses(function, handle, names, (*arrays[:-1], out), on_addresses)
    return cast(Out, out)


def multiply(
    function: str,
    handle: Handle,
    names: tuple[str, ...],
    arrays: tuple[*tuple[Array, ...], Out | None],
    layouts: tuple[Any, ...],
    alpha: float,
    beta: float,
    tf32: bool,
) -> Out:
    """`matmul` of the arrays' memory under these layouts, with whatever copies that takes."""
    with named(function):
        check_number(alpha, "alpha")
        check_number(beta, "beta")
        product, batches = gemm.arrange(*layouts)

    def work(*given: _Operand) -> None:
        a, b, out = (each._replace(layout=layout) for each, layout in zip(given, batches, strict=True))
        if not a.layout.size:  # a sum of no terms, which cuBLAS may skip
            *batch, m, n = out.layout.shape
            a, b = a.new((*batch, m, 1)).fill(0), b.new((*batch, 1, n)).fill(0)
        a, b, c = a.as_matrices(), b.as_matrices(), out
        if out.meets(a) or out.meets(b) or not gemm.as_matrices(out.layout):
            c = out.packed() if beta else out.new(out.layout.shape)
        call = gemm.gemm_for(a.layout, b.layout, c.layout)
        assert call
        call.run(c.blas, (a.address, b.address, c.address), alpha, beta, call.compute_type(tf32))
        if c is not out:
            out.copy_from(c)

    return _run(function, handle, names, arrays, (*layouts[:2], product), work)


def outer(
    x: Array,
    y: Array,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """alpha * x[i] * y[j] + beta * out[i, j], for two vectors.

    Parameters
    ----------
    x, y
        Vectors of m and n elements, in one type: float16, bfloat16, float32 or float64. The result is
        (m, n).
    """
    handle, left, right, given = _read("outer", handle, out, beta, x=x, y=y)
    with named("outer"):
        gemm.check_types(gemm.FLOATS, x=left, y=right, out=given)
        if len(left.shape) != 1 or len(right.shape) != 1:
            raise ArgumentError(f"x and y must be vectors, not {left.shape} and {right.shape}")
    layouts = gemm.with_axis(left, 1), gemm.with_axis(right, 0), given
    return multiply("outer", handle, ("x", "y", "out"), (x, y, out), layouts, alpha, beta, False)


def gram(
    a: Array,
    *,
    rows: bool = False,
    alpha: float = 1.0,
    beta: float = 0.0,
    out: Out | None = None,
    tf32: bool = False,
    handle: Handle | None = None,
) -> Out:
    """alpha * (aᵀ @ a) + beta * out, for each matrix of `a`. Both triangles are written.

    Parameters
    ----------
    a
        Matrices (..., m, n) in float16, bfloat16, float32 or float64. The result is (..., n, n).
    rows
        Whether to multiply the rows and not the columns. The product is then a @ aᵀ, which is
        (..., m, m).
    """
    handle, layout, given = _read("gram", handle, out, beta, a=a)
    if len(layout.shape) < 2:
        raise ArgumentError(f"gram: a must have at least two axes, not the shape {layout.shape}")
    turned = gemm.transposed(layout)
    layouts = (layout, turned, given) if rows else (turned, layout, given)
    return multiply("gram", handle, ("a", "a", "out"), (a, a, out), layouts, alpha, beta, tf32)


def _alike(*given: _Operand) -> bool:
    """Whether all are dense and in the same order, so that each can be walked as one block."""
    return all(each.layout.dense and each.layout.has_strides(given[0].layout.strides) for each in given)


def _as_matrix(operand: _Operand) -> gemm.Matrices | None:
    """The last axis as the columns, and all others as the rows."""
    dtype, shape, strides = operand.layout
    step = gemm.one_stride(shape[:-1], strides[:-1])
    if step is None:
        return None
    sizes = math.prod(shape[:-1]), math.prod(shape[-1:])
    return gemm.as_matrices(Layout(dtype, sizes, (step, sum(strides[-1:]))))


def _geam(alpha: float, a: _Operand, beta: float, b: _Operand, out: _Operand) -> None:
    """out = alpha * a + beta * b, all of one shape."""
    dtype, shape, _ = out.layout

    def clear_of(each: _Operand, c: _Operand) -> bool:
        in_place = each.address == c.address and each.layout.has_strides(c.layout.strides)
        return in_place or not each.meets(c)

    c = out
    if _alike(out, a, b) and clear_of(a, c) and clear_of(b, c):
        n = math.gcd(out.layout.size, 256)  # cuBLAS works in tiles, so a block is given some width
        m = out.layout.size // n
        forms = [gemm.Matrices(False, m, 0)] * 3
    else:
        c = out if _as_matrix(out) else out.new(shape)
        is_one = b is a
        a = a if _as_matrix(a) and clear_of(a, c) else a.packed()
        if is_one or not (_as_matrix(b) and clear_of(b, c)):
            b = a if is_one else b.packed()
        forms = [form for each in (a, b, c) if (form := _as_matrix(each))]
        rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
        m, n = (columns, rows) if forms[2].row_major else (rows, columns)
    transa, transb, _ = (int(form.row_major != forms[2].row_major) for form in forms)
    lda, ldb, ldc = (form.ld for form in forms)
    geam = getattr(blas_matrices, f"cublas{_LETTERS[dtype.name]}geam")
    geam(c.blas, transa, transb, m, n, alpha, a.address, lda, beta, b.address, ldb, c.address, ldc)
    if c is not out:
        out.copy_from(c)


def _sum(
    function: str, handle: Handle | None, out: Out | None, alpha: float, beta: float, **inputs: Array
) -> Out:
    handle, *layouts, given = _read(function, handle, out, 0, **inputs)
    with named(function):
        check_number(alpha, "alpha")
        check_number(beta, "beta")
        gemm.check_types(tuple(_LETTERS), **dict(zip(inputs, layouts, strict=True)), out=given)
        shape = gemm.common_shape(layouts[0].shape, layouts[-1].shape, "shapes")
        total = gemm.result_layout(layouts[0].dtype, shape, given)
        if max(shape, default=0) > gemm.MAX_INT:
            raise RangeError(f"cuBLAS takes sizes below 2^31, and the shape is {shape}")

    def work(*given: _Operand) -> None:
        _geam(alpha, given[0], beta, given[-2], given[-1])  # with one input, it is both terms

    broadcast = [gemm.broadcast(layout, shape) for layout in layouts]
    return _run(function, handle, (*inputs, "out"), (*inputs.values(), out), (*broadcast, total), work)


def add(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """alpha * a + beta * b.

    Parameters
    ----------
    a, b
        Arrays that broadcast, both float32 or both float64. `out` may be either of them.
    """
    return _sum("add", handle, out, alpha, beta, a=a, b=b)


def scale(x: Array, alpha: float, *, out: Out | None = None, handle: Handle | None = None) -> Out:
    """alpha * x.

    Parameters
    ----------
    x
        An array of any shape, in float32 or float64. `out` may be `x`.
    """
    return _sum("scale", handle, out, alpha, 0.0, x=x)


def _reduce(
    function: str, routine: str, handle: Handle | None, out: Out | None, **inputs: Array
) -> Out:
    """A routine of level 1 on all elements. Its result stays on the device, so nothing waits."""
    handle, *layouts, given = _read(function, handle, out, 0, **inputs)
    dtype, shape, _ = layouts[0]
    with named(function):
        gemm.check_types(tuple(_LETTERS), **dict(zip(inputs, layouts, strict=True)), out=given)
        if shape != layouts[-1].shape:
            raise ArgumentError(f"x has the shape {shape}, and y {layouts[-1].shape}")
        scalar = gemm.result_layout(dtype, (), given)

    def work(*each: _Operand) -> None:
        *vectors, total = each
        if not layouts[0].size:
            total.fill(0)
            return
        steps = [1] * len(vectors)
        for index, vector in enumerate([] if _alike(*vectors) else vectors):
            steps[index] = gemm.one_stride(*vector.layout[1:]) or 0
            if not 0 < steps[index] <= gemm.MAX_INT:
                vectors[index], steps[index] = vector.packed(), 1
        pairs = [n for vector, step in zip(vectors, steps, strict=True) for n in (vector.address, step)]
        call = getattr(blas_vectors, f"cublas{_LETTERS[dtype.name]}{routine}")
        try:
            cublasSetPointerMode(total.blas, t.CUBLAS_POINTER_MODE_DEVICE)
            call(total.blas, layouts[0].size, *pairs, total.address)
        finally:
            cublasSetPointerMode(total.blas, t.CUBLAS_POINTER_MODE_HOST)

    return _run(function, handle, (*inputs, "out"), (*inputs.values(), out), (*layouts, scalar), work)


def dot(x: Array, y: Array, *, out: Out | None = None, handle: Handle | None = None) -> Out:
    """The sum of x * y over all axes, as an array with no axes.

    Parameters
    ----------
    x, y
        Arrays of one shape, both float32 or both float64.
    """
    return _reduce("dot", "dot", handle, out, x=x, y=y)


def asum(x: Array, *, out: Out | None = None, handle: Handle | None = None) -> Out:
    """The sum of abs(x) over all axes, as an array with no axes.

    Parameters
    ----------
    x
        An array of any shape, in float32 or float64.
    """
    return _reduce("asum", "asum", handle, out, x=x)


def norm(x: Array, *, out: Out | None = None, handle: Handle | None = None) -> Out:
    """The root of the sum of x ** 2 over all axes, as an array with no axes.

    Parameters
    ----------
    x
        An array of any shape, in float32 or float64.
    """
    return _reduce("norm", "nrm2", handle, out, x=x)

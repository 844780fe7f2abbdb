"""Least squares by Householder QR."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cydnn import ops
from cydnn._calls import gemm
from cydnn._calls.companion import Work
from cydnn._calls.generated import blas_matrices, cusolver
from cydnn._calls.generated import types as t
from cydnn._calls.operands import operands, result, spec
from cydnn._kernels.arrays import target, vector
from cydnn._kernels.copying import assign
from cydnn._kernels.parts import Part, Role
from cydnn.reference import solver as reference
from cydnn.runtime.arguments import as_fraction, check_given
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.errors import ArgumentError, RangeError, named
from cydnn.runtime.layouts import Layout
from cydnn.solver._common import LETTERS, check_may_wait, length
from cydnn.typing import Array, HostArray, Out

if TYPE_CHECKING:
    from cydnn._kernels.symbols import Symbol
    from cydnn.descriptors.handle import Handle

# Factoring [a b] yields Q' b with no second pass over the reflectors. That wastes the work of
# factoring b itself, so it is done only if a has at least this many columns for each of b's. With
# many columns, one more panel costs more than that pass.
COLUMNS_FOR_EACH_SIDE, MOST_TOGETHER = 8, 128


class RankDeficientError(ArgumentError, np.linalg.LinAlgError):
    """A matrix's columns depend on each other, as far as its type can tell."""


class _Plan(NamedTuple):
    """One column-major block holds [a b z], and a report holds their columns' lengths.

    z is a column of random signs, for `_inverse_norm`, whose result takes its place in the report. Each
    part is of an array that is yet to be made.
    """

    block: Any
    report: Any
    solution: Any
    a: Part
    b: Part
    x: Part
    z: Part
    places: Part
    diagonal: Part
    lengths_of_a: Part
    lengths_of_b: Part
    estimate: Part


@ops.Formula
def _signs(place: Symbol) -> Symbol:
    return ops.where(ops.sin(place * 1.0 * place) < 0, -1.0, 1.0)


@ops.Formula
def _inverse_norm(solved: Symbol, diagonal: Symbol, lengths: Symbol) -> Symbol:
    """About 1 over the least singular value of R, with its columns scaled to a length of 1.

    R's diagonal alone misses a column that is a sum with large weights, and R^-1 z alone is, by chance,
    sometimes short.
    """
    return ops.maximum(ops.norm(solved * lengths), ops.max(lengths / abs(diagonal)))


@lru_cache(1024)
def _plan(a: Layout, b: Layout, out: Layout | None) -> _Plan:
    gemm.check_types(tuple(LETTERS), a=a, b=b, out=out)
    if len(a.shape) != 2 or len(b.shape) not in (1, 2) or a.shape[0] != b.shape[0]:
        raise ArgumentError(f"a must be (m, n), and b (m,) or (m, k), not {a.shape} and {b.shape}")
    (m, n), k = a.shape, math.prod(b.shape[1:])
    if m < n:
        raise ArgumentError(
            f"a has {m} rows and {n} columns, so the solution is not unique; it needs at least as many "
            f"rows as columns"
        )
    if m * (n + k + 1) > gemm.MAX_INT:
        raise RangeError(f"a {a.shape} and b {b.shape} must have under 2^31 elements for cuSOLVER")
    layouts = Layout(a.dtype, (m, n + k + 1), (1, max(m, 1))), Layout.packed(a.dtype, (n + k + 1,))
    block, report = (Part(None, Role(layout)) for layout in layouts)
    sides = slice(n, -1) if len(b.shape) > 1 else n
    return _Plan(
        block=spec(layouts[0]),
        report=spec(layouts[1]),
        solution=spec(gemm.result_layout(a.dtype, (n, *b.shape[1:]), out)),
        a=block[:, :n],
        b=block[:, sides],
        x=block[:n, sides],
        z=block[:n, -1],
        places=Part.positions((n,)),
        diagonal=block[:n, :n].view(np.diagonal),
        lengths_of_a=report[:n,],
        lengths_of_b=report[sides,],
        estimate=report[-1,],
    )


def _of(array: DeviceArray, part: Part) -> Part:
    return Part(array, part.key, part.offset)


def lstsq(
    a: Array,
    b: Array,
    *,
    rcond: float | None = None,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """The x that minimises the length of a @ x - b. It is (n,) or (n, k).

    It waits for the device, and raises if `a` or `b` is not finite.

    Parameters
    ----------
    a
        The matrix (m, n), with m >= n, in float32 or float64.
    b
        The right side (m,), or k of them as (m, k), in the same type.
    rcond
        It raises `RankDeficientError` if, with the columns of `a` scaled to a length of 1, the least
        singular value is estimated to be at most this. The default is 4 sqrt(m) times the type's
        epsilon.
    out
        The array that receives the result, and is returned. By default it is a new `DeviceArray`.
    handle
        The `Handle` on whose stream the work runs. By default it is the thread's own, which follows the
        arrays' stream.
    """
    handle, left, right, given = operands("lstsq", handle, ("a", "b", "out"), a, b, out)
    with named("lstsq"):
        check_given(a, "a")
        check_given(b, "b")
        plan = _plan(left.layout, right.layout, given and given.layout)
        dtype, (m, n), _ = left.layout
        usual = 4 * math.sqrt(m) * float(np.finfo(dtype).eps)
        rcond = usual if rcond is None else as_fraction(rcond, "rcond")
        check_may_wait(handle)
        if not plan.x.layout.size:
            return target(handle, out, dtype, plan.x.shape).array
        block = result(handle, plan.block)
        matrix, sides = Part(a, Role(left.layout)), Part(b, Role(right.layout))
        assign(handle, _of(block, plan.a), matrix)
        assign(handle, _of(block, plan.b), sides)
    _factor(handle, block, n)  # first, so that the host does the rest while the GPU is busy
    with named("lstsq"):
        report, z = result(handle, plan.report), _of(block, plan.z)
        diagonal, lengths = _of(block, plan.diagonal), _of(report, plan.lengths_of_a)
        length(matrix, axis=0, out=lengths, handle=handle)
        length(sides, axis=0, out=_of(report, plan.lengths_of_b), handle=handle)
        _signs(plan.places, out=z, handle=handle)
    _substitute(handle, block, n)
    with named("lstsq"):
        _inverse_norm(z, diagonal, lengths, out=_of(report, plan.estimate), handle=handle)
        x, role = _of(block, plan.x), Role(plan.solution.layout)
        if out is None:  # a caller's array must wait for the verdict
            new: Any = result(handle, plan.solution)
            solution: Out = assign(handle, Part(new, role), x)
        found = report.to_host()
        if not (np.isfinite(found).all() and float(found[-1]) * rcond < 1):
            raise _refusal(found, ops.abs(diagonal, handle=handle).to_host(), rcond)
        return solution if out is None else assign(handle, Part(out, role), x)


@cache  # NumPy takes microseconds to work out a type's name
def _letter(dtype: np.dtype[Any]) -> str:
    return LETTERS[dtype.name]


def _factor(handle: Handle, block: DeviceArray, n: int) -> None:
    """Turn the first n rows of [a b] into [R Q'b]."""
    m, columns = block.shape
    with Work("lstsq", handle) as work:
        a = work.address(block, "a", True)
        if handle.device == "cpu":
            reference.triangularize(block.layout.at(a)[:, :-1], n)
        else:
            b = a + m * n * block.dtype.itemsize
            _triangularize(work, handle, block.dtype, m, n, columns - n - 1, a, b)


def _substitute(handle: Handle, block: DeviceArray, n: int) -> None:
    """Turn the first n rows of [R Q'b z] into [R x R^-1 z]."""
    m, columns = block.shape
    with Work("lstsq", handle) as work:
        a = work.address(block, "a", True)
        getattr(blas_matrices, f"cublas{_letter(block.dtype)}trsm")(
            *(work.blas(), t.CUBLAS_SIDE_LEFT, t.CUBLAS_FILL_MODE_UPPER, t.CUBLAS_OP_N),
            *(t.CUBLAS_DIAG_NON_UNIT, n, columns - n, 1.0, a, m, a + m * n * block.dtype.itemsize, m),
        )


def _triangularize(
    work: Work, handle: Handle, dtype: np.dtype[Any], m: int, n: int, k: int, a: int, b: int
) -> None:
    """`reference.triangularize` by cuSOLVER. Its `devInfo` only repeats a failing status."""

    def call(name: str, *arguments: object) -> Any:  # noqa: ANN401
        return getattr(cusolver, f"cusolverDn{_letter(dtype)}{name}")(solver, *arguments)

    def room(count: int) -> int:
        kept.append(vector(handle, dtype, max(count, 1)))
        return work.address(kept[-1], "scratch", True)

    kept: list[DeviceArray] = []
    solver = work.companion("cusolver")
    together = n + k <= MOST_TOGETHER and (k == 1 or k * COLUMNS_FOR_EACH_SIDE <= n)
    factored = n + k if together else n
    tau = room(factored + 1)
    info = tau + factored * dtype.itemsize
    count = call("geqrf_bufferSize", m, factored, a, m)
    call("geqrf", m, factored, a, m, tau, room(count), count, info)
    if not together:
        product = t.CUBLAS_SIDE_LEFT, t.CUBLAS_OP_T, m, k, n, a, m, tau, b, m
        count = call("ormqr_bufferSize", *product)
        call("ormqr", *product, room(count), count, info)


def _refusal(report: HostArray, diagonal: HostArray, rcond: float) -> ArgumentError:
    n, lengths = len(diagonal), report[:-1]
    if not np.isfinite(lengths).all():
        column = int(np.isfinite(lengths).argmin())
        place = f"column {column} of a" if column < n else f"column {column - n} of b"
        return ArgumentError(f"{place} holds NaN or an infinity, or is too long for {report.dtype}")
    with np.errstate(all="ignore"):
        sines = np.nan_to_num(diagonal / lengths[:n])
        least = np.nan_to_num(1 / report[-1])
    column = int(np.maximum(sines, rcond).argmin())  # after the first to fail, R is only rounding
    fault = "is all zeros" if not lengths[column] else "is a combination of those before it"
    return RankDeficientError(
        f"a is rank-deficient in {report.dtype}: column {column} {fault} (the least scaled singular "
        f"value is about {least:.1g}, and rcond is {rcond:.1g}). Drop that column, or add rows of a "
        f"small multiple of the identity to a, and zeros to b"
    )

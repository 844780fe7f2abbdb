"""Linear filters over the last two axes: bilinear resizing, its gradient, and Gaussian blur."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from cydnn import ops
from cydnn._kernels.arrays import calling, new, real_target, sums_type
from cydnn._kernels.parts import Part
from cydnn._kernels.symbols import shifted
from cydnn.runtime.arguments import as_flag, as_reals, each_axis
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Ints
from cydnn.typing import Array, IntsLike, Out

if TYPE_CHECKING:
    from cydnn._kernels.symbols import Symbol
    from cydnn.descriptors.handle import Handle

_REACH = 4  # of a Gaussian, in standard deviations, as in SciPy
_NARROWEST = 1e-3  # a Gaussian of this width gives the neighbours no weight, even in float64


class _Sampling(NamedTuple):
    """Output i lies at (i * pitch + start) / unit along an input axis, and at most at `last`.

    With ints, the weights are as exact far along an axis as at its start.
    """

    pitch: Any  # each is an int, or inside a formula a symbol
    start: Any
    unit: Any
    last: Any

    @classmethod
    def of(cls, source: int, size: int, align_corners: bool) -> _Sampling:
        if not as_flag(align_corners, "align_corners"):
            return cls(2 * source, source - size, 2 * size, source - 1)
        return cls(source - 1 if size > 1 else 0, 0, max(size - 1, 1), source - 1)

    def place(self, index: Symbol) -> Symbol:
        """In units."""
        end: Symbol = self.last * self.unit
        return ops.clip(index * self.pitch + self.start, 0, end)

    def neighbours(self, index: Symbol) -> list[tuple[Any, Any]]:
        """The two inputs around an output, with their weights."""
        before = self.place(index) // self.unit
        past = self.place(index) - before * self.unit
        return [(before, (self.unit - past) / self.unit), (before + 1, past / self.unit)]


def _sizes(name: str, x: Part) -> Ints:
    if len(x.shape) < 2 or 0 in x.shape[-2:]:
        raise ArgumentError(f"{name} must be (..., H, W) with at least one pixel, not {x.shape}")
    return x.shape[-2:]


def _resized(
    handle: Handle | None, name: str, x: Part, size: IntsLike | None, out: Out | None
) -> Part[Out]:
    """The result, whose sizes are given, or else those of `out`."""
    if size is None and out is None:
        raise ArgumentError(f"give {name} or out")
    sizes = _sizes("out", Part.of(out, "out")) if size is None else each_axis(size, name, 2, 1)
    return real_target(handle, out, x, x.shape[:-2] + sizes)


def _two_passes(
    formula: ops.Formula,
    handle: Handle | None,
    x: Part,
    to: Part[Out],
    settings: Sequence[tuple[Any, ...]],
) -> Out:
    """Sum over taps down the columns, and then along the rows.

    Each axis's settings are the number of taps, and the formula's own numbers.
    """
    rank = len(x.shape)
    between = new(handle, sums_type(to.dtype), (*to.shape[:-1], x.shape[-1]), x.format)
    passes = (rank - 2, x, between), (rank - 1, between, to)
    for (axis, source, sums), (taps, *numbers) in zip(passes, settings, strict=True):
        _, shape, strides = source.layout
        table = source.table((*shape[:axis], 1, *shape[axis + 1 :]), strides)
        tap, index = Part.along(0, taps, rank + 1), Part.along(axis, sums.shape[axis], rank)
        along = table, strides[axis], shape[axis]
        formula(*along, tap, index, *numbers, axis=0, out=sums, handle=handle)
    return to.array


@ops.Formula
def _resize(
    table: Symbol,
    row: Symbol,
    row_step: Symbol,
    row_pitch: Symbol,
    row_start: Symbol,
    row_unit: Symbol,
    last_row: Symbol,
    column: Symbol,
    step: Symbol,
    pitch: Symbol,
    start: Symbol,
    unit: Symbol,
    last: Symbol,
) -> Symbol:
    rows = _Sampling(row_pitch, row_start, row_unit, last_row).neighbours(row)
    columns = _Sampling(pitch, start, unit, last).neighbours(column)
    # A neighbour with no weight is not read, since it may lie past the edge.
    return sum(  # type: ignore[return-value]
        down * across * shifted(table, i * row_step + j * step, (down > 0) & (across > 0))
        for i, down in rows
        for j, across in columns
    )


def resize(
    input: Array,
    size: IntsLike | None = None,
    align_corners: bool = False,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """Images at another size, as PyTorch's bilinear `interpolate` gives them.

    Parameters
    ----------
    input
        The images (..., H, W).
    size
        The new (H, W), or one int for both. By default it is that of `out`.
    align_corners
        Whether the corner pixels' centres stay in place. Output i of n then samples m inputs at i *
        (m - 1) / (n - 1), and otherwise at (i + 0.5) * m / n - 0.5.
    """
    with calling("resize", handle, input=input, out_=out) as (handle, x, _):
        sizes, to = _sizes("input", x), _resized(handle, "size", x, size, out)
        operands: list[Any] = [x.table((*x.shape[:-2], 1, 1), x.layout.strides)]
        for axis in -2, -1:
            operands += Part.along(axis % 2, to.shape[axis], 2), x.layout.strides[axis]
            operands += _Sampling.of(sizes[axis], to.shape[axis], align_corners)
        return _resize(*operands, out=to, handle=handle)


@ops.Formula
def _resize_backward(
    table: Symbol,
    step: Symbol,
    size: Symbol,
    tap: Symbol,
    index: Symbol,
    pitch: Symbol,
    start: Symbol,
    unit: Symbol,
    last: Symbol,
) -> Symbol:
    # The taps begin at the first output past the input before this one. With no pitch, // gives 0.
    output = ops.maximum(((index - 1) * unit - start + pitch) // pitch, 0) + tap
    share = unit - abs(_Sampling(pitch, start, unit, last).place(output) - index * unit)
    return ops.sum(share / unit * shifted(table, output * step, (share > 0) & (output < size)))


def resize_backward(
    grad_output: Array,
    input_size: IntsLike | None = None,
    align_corners: bool = False,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """The gradient of `resize` by its input.

    Each input pixel gathers its own sum, so the result is the same in every run.

    Parameters
    ----------
    grad_output
        The gradient by the resized images.
    input_size
        The (H, W) of the input, or one int for both. By default it is that of `out`.
    align_corners
        That of the forward pass.
    """
    with calling("resize_backward", handle, grad_output=grad_output, out_=out) as (handle, dy, _):
        sizes, to = _sizes("grad_output", dy), _resized(handle, "input_size", dy, input_size, out)
        settings = []
        for source, size in zip(to.shape[-2:], sizes, strict=True):
            s = _Sampling.of(source, size, align_corners)
            settings.append((min(-(-2 * s.unit // s.pitch), size) if s.pitch else size, *s))
        return _two_passes(_resize_backward, handle, dy, to, settings)


@ops.Formula
def _gaussian_blur(
    table: Symbol, step: Symbol, size: Symbol, tap: Symbol, index: Symbol, radius: Symbol, sigma: Symbol
) -> Symbol:
    weight = ops.exp(-0.5 * ((tap - radius) / sigma) ** 2)
    pixel = shifted(table, ops.clip(index + tap - radius, 0, size - 1) * step, True)
    return ops.sum(weight * pixel) / ops.sum(weight)


def gaussian_blur(
    input: Array,
    sigma: float | Sequence[float],
    kernel_size: IntsLike | None = None,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out:
    """Images under the weights exp(-(i ** 2 + j ** 2) / (2 * sigma ** 2)), scaled to sum to 1.

    Parameters
    ----------
    input
        The images (..., H, W). Past the edges, the edge pixels repeat.
    sigma
        The standard deviation in pixels, or a pair for H and W.
    kernel_size
        The window's odd size, or a pair of them. By default it reaches 4 * sigma each way.
    """
    with calling("gaussian_blur", handle, input=input, out_=out) as (handle, x, _):
        _sizes("input", x)
        sigmas = as_reals(sigma, "sigma", 2, 0, 1 << 20)
        if kernel_size is None:
            kernel_size = [2 * int(_REACH * s + 0.5) + 1 for s in sigmas]
        window = each_axis(kernel_size, "kernel_size", 2, 1)
        if not all(n % 2 for n in window):
            raise ArgumentError(f"kernel_size must be odd, so that it has a centre, not {window}")
        settings = [(n, n // 2, max(s, _NARROWEST)) for n, s in zip(window, sigmas, strict=True)]
        return _two_passes(_gaussian_blur, handle, x, real_target(handle, out, x, x.shape), settings)

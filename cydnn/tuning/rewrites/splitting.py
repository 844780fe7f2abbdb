"""Runs a convolution whose x or y is too large for a descriptor in pieces: of its batch, or of rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from cydnn._calls.failures import not_supported
from cydnn._calls.families import tensor
from cydnn._calls.families.tensor import Tensor
from cydnn._calls.runners import Place, Runner, Steps
from cydnn._kernels import packing
from cydnn._kernels.launcher import KernelRunner
from cydnn._kernels.remapping import Remap
from cydnn.runtime.layouts import ALLOCATION_ALIGNMENT, Ints, Layout, round_up
from cydnn.tuning import planner, trust
from cydnn.tuning.choices import Choice, Rewritten
from cydnn.tuning.engines import SAFE_ALIGNMENT, on_copies
from cydnn.tuning.rewrites.summing import summing
from cydnn.tuning.ways import FULL_ALIGNMENT, REFUSALS, Terms, Way

if TYPE_CHECKING:
    from cydnn import ConvolutionProblem, Handle, Problem

SPLITTING = "splitting"  # the name is stored in saved searches
MAX_ELEMENTS = tensor.MAX_ELEMENTS
# Pieces of about this size fill a GPU, and their copies in the workspace stay moderate.
PIECE_ELEMENTS = 1 << 28
_BEYOND_MEMORY = 1 << 40  # the pieces of so many elements are not worth listing

# The operands that are cut, and the tensor of the convolution whose layout each has.
_CUT_LIKE = {"x": "x", "dx": "x", "y": "y", "dy": "y", "z": "y"}


class _Piece(NamedTuple):
    """A smaller convolution, and the index in the whole at which its "x" and its "y" start."""

    convolution: ConvolutionProblem
    starts: dict[str, Ints]


def _is_too_large(convolution: ConvolutionProblem) -> bool:
    return _elements(convolution) > MAX_ELEMENTS


def _elements(convolution: ConvolutionProblem) -> int:
    return max(math.prod(convolution.x.shape), math.prod(convolution.y.shape))


def _resized(images: Tensor, axis: int, size: int) -> Tensor:
    shape = (*images.shape[:axis], size, *images.shape[axis + 1 :])
    return images._replace(shape=shape).packed(images.nearest_format)


def _batch_of(whole: ConvolutionProblem, count: int) -> ConvolutionProblem:
    return replace(whole, x=_resized(whole.x, 0, count), y=_resized(whole.y, 0, count))


def _runs(total: int, most: int, multiple: int) -> Iterator[tuple[int, int]]:
    """The start and length of runs of about `most`. All but the last are alike, and a `multiple`."""
    length = round_up(packing.blocks(total, packing.blocks(total, max(most, 1))), multiple)
    for start in range(0, total, length):
        yield start, min(length, total - start)


def _by_batch(whole: ConvolutionProblem) -> Iterator[_Piece]:
    image, zeros = _batch_of(whole, 1), (0,) * len(whole.x.shape[1:])
    # Pieces that start at aligned addresses need no copies.
    aligning = FULL_ALIGNMENT // math.gcd(FULL_ALIGNMENT, image.x.layout.nbytes, image.y.layout.nbytes)
    most = PIECE_ELEMENTS // _elements(image)
    is_possible = round_up(max(most, 1), aligning) * _elements(image) <= MAX_ELEMENTS
    for start, count in _runs(whole.x.shape[0], most, aligning if is_possible else 1):
        yield _Piece(_batch_of(whole, count), dict.fromkeys("xy", (start, *zeros)))


def _by_rows(whole: ConvolutionProblem) -> Iterator[_Piece]:
    """Bands of each image along its longest axis. They tile dx, or else y, and the other has a halo."""
    image, conv = _batch_of(whole, 1), whole.conv
    axis = max(range(2, len(whole.x.shape)), key=lambda axis: whole.y.shape[axis])
    stride, padding = conv.stride[axis - 2], conv.padding[axis - 2]
    reach = conv.dilation[axis - 2] * (whole.w.shape[axis] - 1) + 1
    tiles_x = whole.direction == "backward_data"
    rows = (whole.x if tiles_x else whole.y).shape[axis]
    # A band of dx needs every window that touches it, at the same places as in the whole image. A band
    # of x has its zeros from its copy.
    own_padding = reach - 1 + (padding - reach + 1) % stride if tiles_x else 0
    paddings = tuple(own_padding if a == axis else given for a, given in enumerate(conv.padding, 2))
    most = rows * PIECE_ELEMENTS // _elements(image)
    for first, count in _runs(rows, most, stride if tiles_x else 1):
        if tiles_x:
            x_first, x_count = first, count
            y_first = (first - own_padding + padding) // stride
            y_count = (count + 2 * own_padding - reach) // stride + 1
        else:
            x_first, x_count = first * stride - padding, (count - 1) * stride + reach
            y_first, y_count = first, count
        x, y = _resized(image.x, axis, x_count), _resized(image.y, axis, y_count)
        band = replace(image, conv=conv._replace(padding=paddings), x=x, y=y)
        for number in range(whole.x.shape[0]):
            starts = {
                role: (number, *(row if a == axis else 0 for a in range(1, len(x.shape))))
                for role, row in (("x", x_first), ("y", y_first))
            }
            yield _Piece(band, starts)


@dataclass(frozen=True)
class Split:
    """A problem in pieces. `around` gives the problem of its kind that has another convolution."""

    whole: ConvolutionProblem
    around: Callable[[ConvolutionProblem], Problem]
    pieces: Sequence[_Piece]
    by_rows: bool

    @classmethod
    def of(
        cls,
        whole: ConvolutionProblem,
        around: Callable[[ConvolutionProblem], Problem] = lambda convolution: convolution,
    ) -> Split | None:
        """None for a convolution that needs no splitting, or that it cannot help."""
        if not MAX_ELEMENTS < _elements(whole) <= _BEYOND_MEMORY:
            return None
        if not {whole.x.format_name, whole.y.format_name} <= {"NCHW", "NHWC"}:
            return None
        by_rows = _is_too_large(_batch_of(whole, 1))
        pieces = list(_by_rows(whole) if by_rows else _by_batch(whole))
        if any(_is_too_large(piece.convolution) for piece in pieces):
            return None
        return cls(whole, around, pieces, by_rows)

    def ways(self, handle: Handle, terms: Terms) -> Iterator[Way]:
        """One for each way of the first piece."""
        for inner in self._first._ways(handle, self._inner_terms(terms)):
            yield self._outer(handle, terms, inner)

    def way(self, handle: Handle, terms: Terms, choice: Choice) -> Way:
        return self._outer(handle, terms, self._first._way(handle, self._inner_terms(terms), choice))

    @property
    def _first(self) -> Problem:
        return self.around(self.pieces[0].convolution)

    @property
    def _sums(self) -> bool:
        return self.whole.direction == "backward_filter"

    def _offset(self, piece: _Piece, role: str) -> int:
        """The bytes before a piece of the batch."""
        layout: Layout = getattr(self.whole, role).layout
        return piece.starts[role][0] * math.prod(layout.shape[1:]) * layout.dtype.itemsize

    def _inner_terms(self, terms: Terms) -> Terms:
        if self.by_rows and terms.alignment < SAFE_ALIGNMENT:
            terms = terms.aligned
        elif not self.by_rows:
            offsets = (self._offset(piece, role) for piece in self.pieces for role in "xy")
            terms = terms._replace(alignment=math.gcd(terms.alignment, *offsets))
        return terms._replace(beta=0.0) if self._sums else terms

    def _outer(self, handle: Handle, terms: Terms, inner: Way) -> Way:
        """A doubted way has its trial on a piece, which takes far less memory than the whole."""
        if self.by_rows and terms.alignment < SAFE_ALIGNMENT:  # the copies of bands load vectors
            layouts = self.around(self.whole).layouts
            return on_copies(self._outer(handle, terms.aligned, inner), terms, layouts, layouts)
        return inner._replace(
            choice=Rewritten(SPLITTING, inner.choice),
            notes=tuple(note for note in inner.notes if note not in trust.DOUBTS),
            build=partial(self._runner, handle, terms, inner),
        )

    def _runners(self, handle: Handle, terms: Terms, inner: Way) -> dict[ConvolutionProblem, Runner]:
        """A shorter last piece runs by the same choice, or if that refuses it, by its own first."""
        terms = self._inner_terms(terms)._replace(deterministic=inner.deterministic)
        first, last = self.pieces[0].convolution, self.pieces[-1].convolution
        runners = {first: trust.runner_of(handle, self._first, inner, terms)}
        plan = partial(planner.first_that_runs, handle, self.around(last))
        if last not in runners:
            with suppress(*REFUSALS):
                runners[last] = plan(inner.choice, terms, lambda runner: None)[1]
        if last not in runners:
            runners[last] = plan(None, terms, lambda runner: None)[1]
        return runners

    def _runner(self, handle: Handle, terms: Terms, inner: Way) -> Runner:
        runners, steps, device = self._runners(handle, terms, inner), Steps(), handle.stream._ordinal
        names, w = self._first.operands, self.whole.w.layout
        output, part_bytes = len(names) - 1, round_up(w.nbytes, ALLOCATION_ALIGNMENT)
        parts = steps.temporary(part_bytes * len(self.pieces) if self._sums else 0)
        # A band of z lies where that of y will, which a fused convolution allows.
        bands = {
            role: steps.temporary(getattr(self.pieces[0].convolution, role).layout.nbytes)
            for role in ("xy" if self.by_rows else "")
        }
        for number, piece in enumerate(self.pieces):
            places, copy_back = [], None
            for operand, name in enumerate(names):
                given, role = Place(operand, 0), _CUT_LIKE.get(name)
                if name == "dw":
                    places.append(parts._replace(offset=parts.offset + number * part_bytes))
                elif role is None:
                    places.append(given)
                elif not self.by_rows:
                    places.append(Place(operand, self._offset(piece, role)))
                else:
                    places.append(band := bands[role])
                    layouts = getattr(self.whole, role).layout, getattr(piece.convolution, role).layout
                    remap = Remap.window(*layouts, piece.starts[role])
                    if operand != output or terms.beta:
                        steps.add(KernelRunner(remap.gathering(), device, 2), given, band)
                    if operand == output:
                        copy_back = KernelRunner(remap.scattering(), device, 2), band, given
            steps.add(runners[piece.convolution], *places)
            if copy_back:
                steps.add(*copy_back)
        if self._sums:
            program = summing(w, len(self.pieces), part_bytes // w.dtype.itemsize)
            steps.add(KernelRunner(program, device, 2, [terms.beta]), parts, Place(output, 0))
        return steps


def required(split: Split | None) -> Split:
    """For a choice that names splitting."""
    if split is None:
        raise not_supported("splitting is for packed tensors of 2^31 elements and more")
    return split

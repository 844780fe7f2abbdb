"""Copies that change layout, type, padding or folding: `TensorTransformDescriptor`, and a plain one."""

from cydnn._calls.resources cimport Resource

from typing import TYPE_CHECKING, Any, Self, TypeVar

from cydnn._calls.families.transform import DIRECTION, Transform, check_folding
from cydnn._calls.generated import kinds
from cydnn._calls.generated.transform import (
    cudnnTransformFilter, cudnnTransformTensor, cudnnTransformTensorEx)
from cydnn._calls.generated.types import cudnnFoldingDirection_t
from cydnn._calls.marshal import pack
from cydnn._calls.options import FORMAT, DataTypeLike, FormatLike
from cydnn.descriptors.tensor import FilterDescriptor, TensorDescriptor
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import MAX_RANK, as_ints
from cydnn.typing import Buffer, FoldingDirection, IntsLike, TensorFormat

if TYPE_CHECKING:
    from cydnn import Handle

    _Described = TypeVar("_Described", TensorDescriptor, FilterDescriptor)


class TransformOperations:
    """Methods of `Handle`."""

    def transform_tensor(self, x_desc: TensorDescriptor, x: Buffer, y_desc: TensorDescriptor, y: Buffer,
                         *, alpha: float = 1.0, beta: float = 0.0) -> None:
        """y = alpha * x + beta * y, where y has the shape of x, and its own layout and type."""
        cudnnTransformTensor(self, alpha, x_desc, x, beta, y_desc, y)


cdef class TensorTransformDescriptor(Resource):
    """A copy of a tensor or of filters into `format`, which also pads, and folds or unfolds.

    Folding pads first, and then makes each block of `fold` pixels into one pixel:

        y[n, b * C + c, i] = x[n, c, i * fold + r],  where r is the block's b-th place, row-major

    Unfolding does the inverse, and pads afterwards. Either way the channels are padded on the folded
    side, by a block's size for each count, so folding can only add them and unfolding crop.

    Parameters
    ----------
    format
        The result's format: "NCHW", "NHWC" or "NCHW_VECT_C".
    pad_before, pad_after
        The zeros to add on each of the axes (N, C, spatial). A negative count crops. Axes that a
        sequence does not reach are left alone.
    fold
        A factor for each spatial axis. By default nothing is folded.
    direction
        "fold" or "unfold".
    """

    def __init__(self, format: FormatLike = "NCHW", pad_before: IntsLike = (), pad_after: IntsLike = (),
                 fold: IntsLike = (),
                 direction: FoldingDirection | cudnnFoldingDirection_t = "fold") -> None:
        self._create(checked(format, pad_before, pad_after, fold, direction))

    def set(self, format: FormatLike = "NCHW", pad_before: IntsLike = (), pad_after: IntsLike = (),
            fold: IntsLike = (),
            direction: FoldingDirection | cudnnFoldingDirection_t = "fold") -> Self:
        """Describe another transform."""
        checked(format, pad_before, pad_after, fold, direction).write(self)
        return self

    @property
    def format(self) -> TensorFormat:
        return FORMAT.word(self.contents.format)

    @property
    def pad_before(self) -> tuple[int, ...]:
        """The counts, up to the last that is not 0."""
        return self.contents.pad_before

    @property
    def pad_after(self) -> tuple[int, ...]:
        """The counts, up to the last that is not 0."""
        return self.contents.pad_after

    @property
    def fold(self) -> tuple[int, ...]:
        """The factors, up to the last that is not 1."""
        return self.contents.fold

    @property
    def direction(self) -> cudnnFoldingDirection_t:
        return self.contents.direction

    def _settings(self) -> dict[str, Any]:
        words = {"format": self.format, "direction": DIRECTION.word(self.direction)}
        return {**self.contents._asdict(), **words}

    def output_shape(self, x_desc: TensorDescriptor | FilterDescriptor) -> tuple[int, ...]:
        """The shape of the result."""
        kind = kinds.Filter if isinstance(x_desc, FilterDescriptor) else kinds.Tensor
        return self.contents.output_shape(kind.contents_of(x_desc, "x_desc").shape)

    def output_descriptor(self, x_desc: _Described, dtype: DataTypeLike | None = None) -> _Described:
        """The descriptor of the result, of the same class as `x_desc`.

        Parameters
        ----------
        dtype
            The result's type, by default that of x. "NCHW_VECT_C" needs a vector type, such as
            "int8x4".
        """
        shape = self.output_shape(x_desc)
        if dtype is None:
            dtype = x_desc.data_type if self.format == "NCHW_VECT_C" else x_desc.dtype
        cls = FilterDescriptor if isinstance(x_desc, FilterDescriptor) else TensorDescriptor
        return cls(shape, dtype, self.format)

    def forward(self, handle: Handle, x_desc: _Described, x: Buffer, y_desc: _Described, y: Buffer, *,
                alpha: float = 1.0, beta: float = 0.0) -> None:
        """y = alpha * transform(x) + beta * y, for two tensors or for two sets of filters."""
        call = cudnnTransformFilter if isinstance(x_desc, FilterDescriptor) else cudnnTransformTensorEx
        call(handle, self, alpha, x_desc, x, beta, y_desc, y)


cdef object checked(format, pad_before, pad_after, fold, direction):
    transform = Transform(
        FORMAT.member(format), per_axis(pad_before, "pad_before", MAX_RANK),
        per_axis(pad_after, "pad_after", MAX_RANK), per_axis(fold, "fold", MAX_RANK - 2),
        DIRECTION.member(direction))
    if min(transform.fold, default=1) < 1:
        raise ArgumentError(f"fold {transform.fold} must be at least 1 on every axis")
    check_folding(transform.fold, transform.direction)
    return transform


cdef tuple per_axis(given, str name, int most):
    values = as_ints(given, name, most + 1)  # a bare int does not say which axes it means
    if len(values) > most:
        raise ArgumentError(f"{name} needs one int for each of up to {most} axes, not {given!r:.80}")
    pack(values, "i")
    return values

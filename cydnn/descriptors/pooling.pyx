"""`PoolingDescriptor`: the maximum or the average of each window, and its gradient."""

from cydnn._calls.resources cimport Resource

from typing import TYPE_CHECKING, Any, Self

from cydnn._calls.families.pooling import MODE, Pooling
from cydnn._calls.generated import kinds
from cydnn._calls.generated.pooling import cudnnPoolingBackward, cudnnPoolingForward
from cydnn._calls.generated.types import cudnnPoolingMode_t
from cydnn.descriptors.contents import from_contents
from cydnn.descriptors.tensor import TensorDescriptor
from cydnn.typing import Buffer, IntsLike, PoolingMode

if TYPE_CHECKING:
    from cydnn import Handle


cdef class PoolingDescriptor(Resource):
    """Pooling of x (N, C, spatial) over 2 or 3 spatial axes.

    y[n, c, i] is made of x[n, c, i * stride + r - padding] for each r in the window. By `mode`:

        "max"                      the largest; without `propagate_nan`, NaN is passed over
        "max_deterministic"        the same, with a gradient that has the same bits on every run
        "average"                  the mean, with the padding counted as zeros
        "average_exclude_padding"  the mean of the values that lie inside x

    `window`, `padding` and `stride` have one value for each spatial axis, or one for all.

    Parameters
    ----------
    window
        The window's size.
    padding
        The cells added on both sides of x.
    stride
        The step from one window to the next. By default it is `window`, so that they lie side by side.
    mode
        One of the words above.
    propagate_nan
        Whether a NaN in a window makes its maximum NaN.
    ndim
        The number of spatial axes where all the settings are bare ints, by default 2.

    Notes
    -----
    The methods share these parameters:

    ceil_mode
        Whether the number of windows is rounded up, as in Caffe, unless the last would then miss x.
    """

    window = from_contents("window")  # type: tuple[int, ...]
    padding = from_contents("padding")  # type: tuple[int, ...]
    stride = from_contents("stride")  # type: tuple[int, ...]
    mode = from_contents("mode")  # type: cudnnPoolingMode_t

    def __init__(self, window: IntsLike = 2, padding: IntsLike = 0, stride: IntsLike | None = None,
                 mode: PoolingMode | cudnnPoolingMode_t = "max", *, propagate_nan: bool = True,
                 ndim: int | None = None) -> None:
        self._create(Pooling.of(window, padding, stride, mode, propagate_nan, ndim))

    def set(self, window: IntsLike = 2, padding: IntsLike = 0, stride: IntsLike | None = None,
            mode: PoolingMode | cudnnPoolingMode_t = "max", *, propagate_nan: bool = True,
            ndim: int | None = None) -> Self:
        """Describe other pooling."""
        Pooling.of(window, padding, stride, mode, propagate_nan, ndim).write(self)
        return self

    @property
    def ndim(self) -> int:
        """The number of spatial axes."""
        return len(self.contents.window)

    @property
    def propagate_nan(self) -> bool:
        return bool(self.contents.nan_option)

    def _settings(self) -> dict[str, Any]:
        return {"window": self.window, "padding": self.padding, "stride": self.stride,
                "mode": MODE.word(self.mode), "propagate_nan": self.propagate_nan}

    def output_shape(self, x_desc: TensorDescriptor, *, ceil_mode: bool = False) -> tuple[int, ...]:
        """(N, C, spatial). Each size is 1 + (in + 2 padding - window) // stride."""
        return self.contents.output_shape(kinds.Tensor.contents_of(x_desc, "x_desc").shape, ceil_mode)

    def output_descriptor(self, x_desc: TensorDescriptor, *,
                          ceil_mode: bool = False) -> TensorDescriptor:
        """The descriptor of y, packed, with the type and format of x."""
        shape = self.output_shape(x_desc, ceil_mode=ceil_mode)
        return TensorDescriptor(shape, x_desc.data_type, x_desc.contents.nearest_format)

    def forward(self, handle: Handle, x_desc: TensorDescriptor, x: Buffer, y_desc: TensorDescriptor,
                y: Buffer, *, alpha: float = 1.0, beta: float = 0.0) -> None:
        """y = alpha * pool(x) + beta * y."""
        cudnnPoolingForward(handle, self, alpha, x_desc, x, beta, y_desc, y)

    def backward(self, handle: Handle, y_desc: TensorDescriptor | None, y: Buffer | None,
                 dy_desc: TensorDescriptor, dy: Buffer, x_desc: TensorDescriptor | None,
                 x: Buffer | None, dx_desc: TensorDescriptor, dx: Buffer, *, alpha: float = 1.0,
                 beta: float = 0.0) -> None:
        """dx = alpha * (the gradient of sum(y * dy) by x) + beta * dx, where y = pool(x).

        For the averages, x, y and their descriptors may be None.
        """
        cudnnPoolingBackward(handle, self, alpha, y_desc, y, dy_desc, dy, x_desc, x, beta, dx_desc, dx)

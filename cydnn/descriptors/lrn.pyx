"""`LRNDescriptor`: local response normalisation, divisive normalisation, and their gradients."""

from cydnn._calls.resources cimport Resource

from typing import TYPE_CHECKING, Self

from cydnn._calls.families.lrn import LRN
from cydnn._calls.generated import kinds
from cydnn._calls.generated.lrn import (
    cudnnDivisiveNormalizationBackward, cudnnDivisiveNormalizationForward,
    cudnnLRNCrossChannelBackward, cudnnLRNCrossChannelForward)
from cydnn._calls.generated.types import CUDNN_DIVNORM_PRECOMPUTED_MEANS, CUDNN_LRN_CROSS_CHANNEL_DIM1
from cydnn._calls.manual.handle import as_handle
from cydnn.descriptors.contents import from_contents
from cydnn.descriptors.tensor import TensorDescriptor
from cydnn.typing import Buffer

if TYPE_CHECKING:
    from cydnn import Handle


cdef class LRNDescriptor(Resource):
    """Division of each element of x (N, C, spatial) by a measure of its neighbours j.

        y[i] = x[i] / (k + alpha / count * sum over j of (x[j] - means[i]) ** 2) ** beta

    For `forward` and `backward`, the window spans `size` channels and there are no means. For
    `divisive_forward` and `divisive_backward`, it spans `size` positions on each spatial axis. It
    reaches (size - 1) // 2 back and size // 2 ahead, and `count` is the number of its positions.

    The `alpha` and `beta` of the methods are other numbers: they blend the output, as everywhere.

    Parameters
    ----------
    size
        The width of the window, from 1 to 16.
    alpha, beta, k
        The factor, the power and the offset in the formula.

    Notes
    -----
    The methods share these parameters:

    means
        In divisive normalisation, an array that `x_desc` describes. By default the means are zeros.
    """

    size = from_contents("size")  # type: int
    alpha = from_contents("alpha")  # type: float
    beta = from_contents("beta")  # type: float
    k = from_contents("k")  # type: float

    def __init__(self, size: int = 5, alpha: float = 1e-4, beta: float = 0.75, k: float = 2.0) -> None:
        self._create(LRN(size, alpha, beta, k))

    def set(self, size: int = 5, alpha: float = 1e-4, beta: float = 0.75, k: float = 2.0) -> Self:
        """Describe another normalisation."""
        LRN(size, alpha, beta, k).write(self)
        return self

    def forward(self, handle: Handle, x_desc: TensorDescriptor, x: Buffer, y_desc: TensorDescriptor,
                y: Buffer, *, alpha: float = 1.0, beta: float = 0.0) -> None:
        """y = alpha * (x normalised across channels) + beta * y.

        Parameters
        ----------
        alpha, beta
            They blend the result into its array, and are not the descriptor's own two numbers.
        """
        cudnnLRNCrossChannelForward(
            handle, self, CUDNN_LRN_CROSS_CHANNEL_DIM1, alpha, x_desc, x, beta, y_desc, y)

    def backward(self, handle: Handle, y_desc: TensorDescriptor, y: Buffer, dy_desc: TensorDescriptor,
                 dy: Buffer, x_desc: TensorDescriptor, x: Buffer, dx_desc: TensorDescriptor, dx: Buffer,
                 *, alpha: float = 1.0, beta: float = 0.0) -> None:
        """dx = alpha * (the gradient of sum(y * dy) by x) + beta * dx, where `forward` made y.

        Parameters
        ----------
        alpha, beta
            They blend the result into its array, and are not the descriptor's own two numbers.
        """
        cudnnLRNCrossChannelBackward(handle, self, CUDNN_LRN_CROSS_CHANNEL_DIM1, alpha, y_desc, y,
                                     dy_desc, dy, x_desc, x, beta, dx_desc, dx)

    def divisive_forward(self, handle: Handle, x_desc: TensorDescriptor, x: Buffer,
                         y_desc: TensorDescriptor, y: Buffer, *, means: Buffer | None = None,
                         alpha: float = 1.0, beta: float = 0.0) -> None:
        """y = alpha * (x normalised across space) + beta * y.

        Parameters
        ----------
        alpha, beta
            They blend the result into its array, and are not the descriptor's own two numbers.
        """
        temp, temp2 = temporaries(as_handle(handle, "divisive_forward"), x_desc)
        cudnnDivisiveNormalizationForward(
            handle, self, CUDNN_DIVNORM_PRECOMPUTED_MEANS, alpha, x_desc, x, means,
            temp, temp2, beta, y_desc, y)

    def divisive_backward(self, handle: Handle, x_desc: TensorDescriptor, x: Buffer, dy: Buffer,
                          dx_desc: TensorDescriptor, dx: Buffer, *, means: Buffer | None = None,
                          dmeans: Buffer | None = None, alpha: float = 1.0, beta: float = 0.0) -> None:
        """dx = alpha * (the gradient of sum(y * dy) by x) + beta * dx. `size` must be odd.

        Parameters
        ----------
        dy
            The gradient by y, which `x_desc` describes.
        dmeans
            An array that `dx_desc` describes. If it is given, it receives the gradient by the means,
            blended as dx is.
        alpha, beta
            They blend the result into its array, and are not the descriptor's own two numbers.
        """
        temp, temp2 = temporaries(as_handle(handle, "divisive_backward"), x_desc)
        cudnnDivisiveNormalizationBackward(
            handle, self, CUDNN_DIVNORM_PRECOMPUTED_MEANS, alpha, x_desc, x, means, dy,
            temp, temp2, beta, dx_desc, dx, dmeans)


cdef list temporaries(handle, x_desc):
    """The two scratch tensors of divisive normalisation."""
    kinds.Tensor.contents_of(x_desc, "x_desc")
    pair = [x_desc.empty(stream=handle.stream), x_desc.empty(stream=handle.stream)]
    handle._pin(pair)
    return pair

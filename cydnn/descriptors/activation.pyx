"""`ActivationDescriptor`: a function of each element, and its gradient."""

from cydnn._calls.resources cimport Resource

from typing import TYPE_CHECKING, Any, Self

from cydnn._calls.families.activation import MODE, Activation
from cydnn._calls.generated.activation import (
    cudnnActivationBackward, cudnnActivationForward, cudnnGetActivationDescriptorSwishBeta,
    cudnnSetActivationDescriptorSwishBeta)
from cydnn._calls.generated.types import cudnnActivationMode_t
from cydnn.descriptors.contents import from_contents
from cydnn.descriptors.tensor import TensorDescriptor
from cydnn.typing import ActivationMode, Buffer

if TYPE_CHECKING:
    from cydnn import Handle


cdef class ActivationDescriptor(Resource):
    """A function f of each element of a tensor. By `mode`, f(x) is:

        "relu"          max(x, 0)
        "clipped_relu"  min(max(x, 0), coef)
        "elu"           x if x > 0, else coef * (exp(x) - 1)
        "sigmoid"       1 / (1 + exp(-x))
        "tanh"          tanh(x)
        "swish"         x * sigmoid(swish_beta * x)
        "identity"      x; for the fused calls only

    y may be the memory of x, and dx that of dy.

    Parameters
    ----------
    mode
        One of the words above.
    coef
        The ceiling of "clipped_relu", which needs one, or the factor of "elu", by default 1.
    swish_beta
        The factor inside the sigmoid of "swish".
    propagate_nan
        Whether the two ReLUs pass NaN on. Otherwise they take it for 0.
    """

    mode = from_contents("mode")  # type: cudnnActivationMode_t
    coef = from_contents("coef")  # type: float

    def __init__(self, mode: ActivationMode | cudnnActivationMode_t = "relu", coef: float | None = None,
                 *, swish_beta: float = 1.0, propagate_nan: bool = True) -> None:
        self._create(Activation.of(mode, coef, swish_beta, propagate_nan))

    def set(self, mode: ActivationMode | cudnnActivationMode_t = "relu", coef: float | None = None, *,
            swish_beta: float = 1.0, propagate_nan: bool = True) -> Self:
        """Describe another activation."""
        Activation.of(mode, coef, swish_beta, propagate_nan).write(self)
        return self

    @property
    def propagate_nan(self) -> bool:
        return bool(self.contents.nan_option)

    @property
    def swish_beta(self) -> float:
        return cudnnGetActivationDescriptorSwishBeta(self)

    @swish_beta.setter
    def swish_beta(self, swish_beta: float) -> None:
        cudnnSetActivationDescriptorSwishBeta(self, swish_beta)

    def _settings(self) -> dict[str, Any]:
        return {"mode": MODE.word(self.mode), "coef": self.coef, "swish_beta": self.swish_beta,
                "propagate_nan": self.propagate_nan}

    def forward(self, handle: Handle, x_desc: TensorDescriptor, x: Buffer, y_desc: TensorDescriptor,
                y: Buffer, *, alpha: float = 1.0, beta: float = 0.0) -> None:
        """y = alpha * f(x) + beta * y."""
        cudnnActivationForward(handle, self, alpha, x_desc, x, beta, y_desc, y)

    def backward(self, handle: Handle, y_desc: TensorDescriptor, y: Buffer, dy_desc: TensorDescriptor,
                 dy: Buffer, x_desc: TensorDescriptor, x: Buffer, dx_desc: TensorDescriptor, dx: Buffer,
                 *, alpha: float = 1.0, beta: float = 0.0) -> None:
        """dx = alpha * f'(x) * dy + beta * dx, where y = f(x)."""
        cudnnActivationBackward(
            handle, self, alpha, y_desc, y, dy_desc, dy, x_desc, x, beta, dx_desc, dx)

"""Softmax and its gradient, which have no descriptor of their own."""


from cydnn._calls.families.softmax import ALGORITHM, MODE
from cydnn._calls.generated.softmax import cudnnSoftmaxBackward, cudnnSoftmaxForward
from cydnn._calls.generated.types import cudnnSoftmaxAlgorithm_t, cudnnSoftmaxMode_t
from cydnn.descriptors.tensor import TensorDescriptor
from cydnn.typing import Buffer, SoftmaxAlgorithm, SoftmaxMode


class SoftmaxOperations:
    """Methods of `Handle`."""

    def softmax(self, x_desc: TensorDescriptor, x: Buffer, y_desc: TensorDescriptor, y: Buffer, *,
                algo: SoftmaxAlgorithm | cudnnSoftmaxAlgorithm_t = "accurate",
                mode: SoftmaxMode | cudnnSoftmaxMode_t = "channel", alpha: float = 1.0,
                beta: float = 0.0) -> None:
        """y = alpha * exp(x) / sum(exp(x)) + beta * y. y may be the memory of x.

        Parameters
        ----------
        algo
            "accurate", which subtracts the maximum first; "fast", which does not and so can overflow;
            or "log", for the logarithm of the quotient.
        mode
            With "channel" the sum runs over C, and with "instance" over all axes but N.
        """
        cudnnSoftmaxForward(
            self, ALGORITHM.member(algo), MODE.member(mode), alpha, x_desc, x, beta, y_desc, y)

    def softmax_backward(self, y_desc: TensorDescriptor, y: Buffer, dy_desc: TensorDescriptor,
                         dy: Buffer, dx_desc: TensorDescriptor, dx: Buffer, *,
                         algo: SoftmaxAlgorithm | cudnnSoftmaxAlgorithm_t = "accurate",
                         mode: SoftmaxMode | cudnnSoftmaxMode_t = "channel", alpha: float = 1.0,
                         beta: float = 0.0) -> None:
        """dx = alpha * (the gradient of sum(y * dy) by x) + beta * dx. dx may be the memory of dy.

        Parameters
        ----------
        algo, mode
            Those with which `softmax` made y.
        """
        cudnnSoftmaxBackward(self, ALGORITHM.member(algo), MODE.member(mode), alpha, y_desc, y,
                             dy_desc, dy, beta, dx_desc, dx)

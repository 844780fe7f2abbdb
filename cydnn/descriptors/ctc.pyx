"""`CTCLossDescriptor`: the connectionist temporal classification loss."""

from cydnn._calls.resources cimport Resource

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from cydnn._calls.failures import not_supported
from cydnn._calls.families.ctc import (
    ALGORITHM, GRADIENT_MODE, NORMALIZATION, CTCLoss, check_compute_type, check_settings)
from cydnn._calls.generated import ctc as c
from cydnn._calls.generated.arithmetic import cudnnSetTensor
from cydnn._calls.generated.types import (
    CUDNN_CTC_ZERO_OOB_GRADIENTS, CUDNN_LOSS_NORMALIZATION_NONE, cudnnCTCGradMode_t, cudnnCTCLossAlgo_t,
    cudnnLossNormalizationMode_t)
from cydnn._calls.manual.handle import as_handle
from cydnn._calls.options import DATA_TYPE, DataTypeLike, as_data_type
from cydnn.descriptors.aliasing import same_memory
from cydnn.descriptors.contents import from_contents
from cydnn.descriptors.tensor import TensorDescriptor
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.errors import ArgumentError, Error
from cydnn.runtime.layouts import as_int
from cydnn.typing import Buffer, CTCAlgorithm, CTCGradientMode, CTCNormalization

if TYPE_CHECKING:
    from cydnn import Handle, Workspace


cdef class CTCLossDescriptor(Resource):
    """The CTC loss of x (T, N, A): T steps of N sequences, over A symbols of which 0 is the blank.

        costs[n] = -log(sum over the paths that spell label n of  the product of p[t, n, path[t]])

    A label too long for its input costs 0. x is float32 or float64.

    Parameters
    ----------
    normalization
        With "softmax", p is the softmax of x over the symbols. With "none", p is x itself.
    gradient_mode
        Whether the gradient of a label that is too long, and that of the steps past any input's end, is
        set to "zero" or left alone ("skip").
    max_label_length
        The most symbols in a label that is given on the device.
    compute_type
        The type of the sums. By default it is that of x.

    Notes
    -----
    The methods share these parameters:

    labels
        The symbols of one label after another. It and the two arrays of lengths are either all
        sequences of ints on the host, which are checked, or all int32 arrays on the device, whose
        values a GPU trusts. Only those on the device can be captured in a graph.
    label_lengths, input_lengths
        For each of the N sequences, the symbols in its label and the steps of x that count.
    algo
        "deterministic", for labels of up to 255 symbols, or "non_deterministic", for up to 2047.
    """

    normalization = from_contents("normalization")  # type: cudnnLossNormalizationMode_t
    gradient_mode = from_contents("gradient_mode")  # type: cudnnCTCGradMode_t
    max_label_length = from_contents("max_label_length")  # type: int

    def __init__(self, normalization: CTCNormalization | cudnnLossNormalizationMode_t = "softmax",
                 gradient_mode: CTCGradientMode | cudnnCTCGradMode_t = "zero",
                 max_label_length: int = 255, compute_type: DataTypeLike | None = None) -> None:
        self._create()
        CTCLossDescriptor.set(self, normalization, gradient_mode, max_label_length, compute_type)

    def set(self, normalization: CTCNormalization | cudnnLossNormalizationMode_t = "softmax",
            gradient_mode: CTCGradientMode | cudnnCTCGradMode_t = "zero", max_label_length: int = 255,
            compute_type: DataTypeLike | None = None) -> Self:
        """Describe another loss."""
        loss = CTCLoss(as_data_type("float32" if compute_type is None else compute_type),
                       NORMALIZATION.member(normalization), GRADIENT_MODE.member(gradient_mode),
                       as_int(max_label_length, "max_label_length"))
        check_compute_type(loss.compute_type)
        check_settings(*loss[1:])
        loss.write(self)
        self._follows = compute_type is None
        return self

    @property
    def compute_type(self) -> np.dtype[Any] | None:
        """The type of the sums, or None if it follows the input."""
        return None if self._follows else np.dtype(DATA_TYPE.word(self.contents.compute_type))

    def _settings(self) -> dict[str, Any]:
        loss = self.contents
        return {
            "normalization": NORMALIZATION.word(loss.normalization),
            "gradient_mode": GRADIENT_MODE.word(loss.gradient_mode),
            "max_label_length": loss.max_label_length,
            "compute_type": None if self._follows else DATA_TYPE.word(loss.compute_type),
        }

    def loss(self, handle: Handle, x_desc: TensorDescriptor, x: Buffer, labels: Sequence[int] | Buffer,
             label_lengths: Sequence[int] | Buffer, input_lengths: Sequence[int] | Buffer,
             costs: Buffer, dx_desc: TensorDescriptor | None = None, dx: Buffer | None = None, *,
             algo: CTCAlgorithm | cudnnCTCLossAlgo_t = "deterministic",
             workspace: Workspace | Buffer | None = None) -> None:
        """Write each sequence's cost, and if asked, the gradient of their sum.

        No label may be empty, and `dx` needs `normalization="softmax"`: cuDNN gets both wrong.

        Parameters
        ----------
        costs
            The array (N,) that receives the costs.
        dx
            The array that receives the gradient, laid out like x. By default there is no gradient.
        """
        algo = ALGORITHM.member(algo)
        texts = labels, label_lengths, input_lengths
        with as_handle(handle, "CTCLossDescriptor.loss")._locked():
            size = self.workspace_size(handle, x_desc, *texts, dx_desc, algo=algo)
            if dx is not None and dx_desc is not None:
                prepare_gradient(handle, self.contents, x, dx_desc, dx)
            scratch = handle._scratch(size, workspace)
            if is_on_device(labels):
                c.cudnnCTCLoss_v8(handle, algo, self, x_desc, x, *texts, costs, dx_desc, dx, size,
                                  scratch)
            else:
                c.cudnnCTCLoss(handle, x_desc, x, *texts, costs, dx_desc, dx, algo, self, scratch, size)

    def workspace_size(self, handle: Handle, x_desc: TensorDescriptor, labels: Sequence[int] | Buffer,
                       label_lengths: Sequence[int] | Buffer, input_lengths: Sequence[int] | Buffer,
                       dx_desc: TensorDescriptor | None = None, *,
                       algo: CTCAlgorithm | cudnnCTCLossAlgo_t = "deterministic") -> int:
        """The bytes of workspace that `loss` needs with these arguments."""
        algo = ALGORITHM.member(algo)
        if is_on_device(labels):
            return c.cudnnGetCTCLossWorkspaceSize_v8(handle, algo, self, x_desc, dx_desc)
        return c.cudnnGetCTCLossWorkspaceSize(
            handle, x_desc, dx_desc, labels, label_lengths, input_lengths, algo, self)


cdef int prepare_gradient(handle, loss, x, dx_desc, dx) except -1:
    if loss.normalization == CUDNN_LOSS_NORMALIZATION_NONE:
        raise not_supported(
            "CTCLossDescriptor.loss: cuDNN's gradient by probabilities is wrong; pass their "
            'logarithms, with normalization="softmax"')
    if loss.gradient_mode == CUDNN_CTC_ZERO_OOB_GRADIENTS:
        try:
            if same_memory(x, dx):
                raise ArgumentError("dx is the same memory as x, and is cleared before x is read")
            # cuDNN leaves the steps past an input's end.
            cudnnSetTensor(handle, _flat(dx_desc.contents), dx, 0)
        except Error as error:
            raise error._within("CTCLossDescriptor.loss") from None
    return 0


@lru_cache(64)
def _flat(tensor: Any) -> TensorDescriptor:
    return TensorDescriptor((1, 1, 1, tensor.layout.size), tensor.data_type)


def is_on_device(array: Any) -> bool:
    """Whether labels are an array on the device, and not ints on the host."""
    if isinstance(array, (DeviceArray, int)):
        return True
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] not in (1, 3)  # DLPack's host, and pinned host
    return hasattr(array, "__cuda_array_interface__")

"""`OpTensorDescriptor`, `ReduceTensorDescriptor`, and the arithmetic methods of `Handle`."""

from cydnn._calls.resources cimport Resource

from typing import TYPE_CHECKING, Any, Self

import numpy as np

from cydnn._calls.families.arithmetic import OPERATION, REDUCTION, OpTensor, ReduceTensor
from cydnn._calls.families.layers import nan_option
from cydnn._calls.generated import kinds
from cydnn._calls.generated.arithmetic import (
    cudnnAddTensor, cudnnGetReductionIndicesSize, cudnnGetReductionWorkspaceSize, cudnnOpTensor,
    cudnnReduceTensor, cudnnScaleTensor, cudnnSetTensor)
from cydnn._calls.generated.transform import cudnnTransformTensor
from cydnn._calls.generated.types import (
    cudnnOpTensorOp_t, cudnnReduceTensorIndices_t, cudnnReduceTensorOp_t)
from cydnn._calls.options import DATA_TYPE, DataTypeLike, as_data_type
from cydnn.descriptors.tensor import TensorDescriptor
from cydnn.runtime.dtypes import as_dtype
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError
from cydnn.runtime.launch import locate
from cydnn.runtime.layouts import as_ints
from cydnn.typing import Buffer, IntsLike, ReduceOp, TensorOp

if TYPE_CHECKING:
    from cydnn import Handle, Workspace

cdef tuple INDEX_TYPES = ("int32", "uint32", "uint8")
cdef tuple UNARY = (OPERATION.member("sqrt"), OPERATION.member("not"))
# The reductions that give a single element back as it is.
cdef tuple PLAIN = tuple(map(REDUCTION.member, ("add", "avg", "mul", "min", "max")))


class ArithmeticOperations:
    """Methods of `Handle`."""

    def set_tensor(self, y_desc: TensorDescriptor, y: Buffer, value: float) -> None:
        """Set every element of y to `value`.

        Parameters
        ----------
        value
            The number, which is converted to the type of y.
        """
        cudnnSetTensor(self, y_desc, y, value)

    def scale_tensor(self, y_desc: TensorDescriptor, y: Buffer, alpha: float) -> None:
        """y = alpha * y.

        Parameters
        ----------
        y
            The tensor that is scaled in place.
        alpha
            The factor.
        """
        cudnnScaleTensor(self, y_desc, y, alpha)

    def add_tensor(self, a_desc: TensorDescriptor, a: Buffer, c_desc: TensorDescriptor, c: Buffer, *,
                   alpha: float = 1.0, beta: float = 1.0) -> None:
        """c = alpha * a + beta * c, where a is repeated along its axes of size 1, as a bias is.

        Unlike everywhere else, `beta` is 1 by default, so that the call adds.

        Parameters
        ----------
        a
            The tensor to add. Each of its sizes is that of c, or 1.
        c
            The tensor that is added to, in place.
        alpha, beta
            The factors of a and of c.
        """
        cudnnAddTensor(self, alpha, a_desc, a, beta, c_desc, c)


cdef class ArithmeticDescriptor(Resource):
    """What the descriptors of operations and reductions share."""

    @property
    def compute_type(self) -> np.dtype[Any] | None:
        """The type that the work is done in, or None if it follows the tensors."""
        return None if self._follows else as_dtype(DATA_TYPE.word(self.contents.compute_type))

    @property
    def propagate_nan(self) -> bool:
        return bool(self.contents.nan_option)

    def _write(self, contents: Any, op: Any, compute_type: DataTypeLike | None, propagate_nan: bool,
               *rest: Any) -> Self:
        data_type = as_data_type("float32" if compute_type is None else compute_type)
        settings = contents(op, data_type, nan_option(propagate_nan), *rest)
        settings.check_settings()
        settings.write(self)
        self._follows = compute_type is None
        return self

    def _settings(self) -> dict[str, Any]:
        compute_type = None if self._follows else DATA_TYPE.word(self.contents.compute_type)
        return {"compute_type": compute_type, "propagate_nan": self.propagate_nan}


cdef class OpTensorDescriptor(ArithmeticDescriptor):
    """A function of the elements of two tensors: c = op(alpha1 * a, alpha2 * b) + beta * c.

    Parameters
    ----------
    op
        "add", "mul", "min" or "max"; or "sqrt" or "not" (1 - a), which need no b.
    compute_type
        The type that the work is done in. By default it is float64 for float64 tensors, and else
        float32.
    propagate_nan
        Whether "min" and "max" pass NaN on. Otherwise they prefer a number to it.
    """

    def __init__(self, op: TensorOp | cudnnOpTensorOp_t = "add",
                 compute_type: DataTypeLike | None = None, *, propagate_nan: bool = True) -> None:
        self._create()
        OpTensorDescriptor.set(self, op, compute_type, propagate_nan=propagate_nan)

    def set(self, op: TensorOp | cudnnOpTensorOp_t = "add", compute_type: DataTypeLike | None = None, *,
            propagate_nan: bool = True) -> Self:
        """Describe another operation."""
        return self._write(OpTensor, OPERATION.member(op), compute_type, propagate_nan)

    @property
    def op(self) -> cudnnOpTensorOp_t:
        return self.contents.op

    def _settings(self) -> dict[str, Any]:
        return {"op": OPERATION.word(self.op), **ArithmeticDescriptor._settings(self)}

    def forward(self, handle: Handle, a_desc: TensorDescriptor, a: Buffer,
                b_desc: TensorDescriptor | None, b: Buffer | None, c_desc: TensorDescriptor, c: Buffer,
                *, alpha1: float = 1.0, alpha2: float = 1.0, beta: float = 0.0) -> None:
        """c = op(alpha1 * a, alpha2 * b) + beta * c, where b is repeated along its axes of size 1.

        Parameters
        ----------
        a
            The first operand, in the shape of c.
        b
            The second operand. Each of its sizes is that of c, or 1. For "sqrt" and "not", it and
            `b_desc` may be None.
        c
            The array that receives the result. It may be the memory of a.
        alpha1, alpha2
            The factors of a and b, which are applied before the operation.
        """
        if b_desc is None and b is None and self.op in UNARY:
            b_desc, b = a_desc, a
        cudnnOpTensor(handle, self, alpha1, a_desc, a, alpha2, b_desc, b, beta, c_desc, c)


cdef class ReduceTensorDescriptor(ArithmeticDescriptor):
    """A reduction, c = alpha * op(a) + beta * c, over the axes on which c has size 1.

    Parameters
    ----------
    op
        "add", "avg", "mul", "mul_no_zeros", "norm1", "norm2", or one that chooses an element: "min",
        "max" and "amax", which is the largest absolute value.
    compute_type
        The type that the work is done in. By default it is float64 for float64 tensors, and else
        float32.
    propagate_nan
        Whether the three that choose an element pass NaN on. Otherwise they skip it.
    indices
        Whether those three also give the place of the element.

    Notes
    -----
    The methods share these parameters:

    a
        The tensor to reduce, with 3 to 8 axes.
    c
        The array that receives the result. Each of its sizes is that of a, or 1.
    """

    def __init__(self, op: ReduceOp | cudnnReduceTensorOp_t = "add",
                 compute_type: DataTypeLike | None = None, *, propagate_nan: bool = True,
                 indices: bool = False) -> None:
        self._create()
        ReduceTensorDescriptor.set(self, op, compute_type, propagate_nan=propagate_nan, indices=indices)

    def set(self, op: ReduceOp | cudnnReduceTensorOp_t = "add",
            compute_type: DataTypeLike | None = None, *, propagate_nan: bool = True,
            indices: bool = False) -> Self:
        """Describe another reduction."""
        member = REDUCTION.member(op)
        if indices and REDUCTION.word(member) not in ("min", "max", "amax"):
            raise ArgumentError(f"only min, max and amax give indices, not {REDUCTION.word(member)}")
        wanted = cudnnReduceTensorIndices_t(bool(indices))
        return self._write(ReduceTensor, member, compute_type, propagate_nan, wanted)

    @property
    def op(self) -> cudnnReduceTensorOp_t:
        return self.contents.op

    @property
    def indices(self) -> bool:
        """Whether `forward` also gives indices."""
        return self.contents.gives_indices

    def _settings(self) -> dict[str, Any]:
        shared = ArithmeticDescriptor._settings(self)
        return {"op": REDUCTION.word(self.op), **shared, "indices": self.indices}

    def output_descriptor(self, a_desc: TensorDescriptor,
                          axis: IntsLike | None = None) -> TensorDescriptor:
        """The descriptor of c, with the type and format of a.

        Parameters
        ----------
        axis
            The axis or axes to reduce over. By default it is all of them.
        """
        a = kinds.Tensor.contents_of(a_desc, "a_desc")
        rank = len(a.shape)
        axes = range(rank) if axis is None else as_ints(axis, "axis")
        if any([not -rank <= n < rank for n in axes]):
            raise ArgumentError(f"axes {axes} are not all among the {rank} axes of {a.shape}")
        shape = [1 if n in axes or n - rank in axes else a.shape[n] for n in range(rank)]
        return TensorDescriptor(shape, a.data_type, a.nearest_format)

    def workspace_size(self, handle: Handle, a_desc: TensorDescriptor, c_desc: TensorDescriptor) -> int:
        """The bytes of workspace that `forward` needs."""
        return cudnnGetReductionWorkspaceSize(handle, self, a_desc, c_desc)

    def indices_size(self, handle: Handle, a_desc: TensorDescriptor, c_desc: TensorDescriptor) -> int:
        """The bytes that the indices take."""
        return cudnnGetReductionIndicesSize(handle, self, a_desc, c_desc)

    def forward(self, handle: Handle, a_desc: TensorDescriptor, a: Buffer, c_desc: TensorDescriptor,
                c: Buffer, *, indices: Buffer | None = None,
                workspace: Workspace | Buffer | None = None, alpha: float = 1.0,
                beta: float = 0.0) -> None:
        """c = alpha * op(a) + beta * c.

        Parameters
        ----------
        indices
            An array that receives a 32-bit int for each element of c: the place of the chosen element,
            counted row-major over the reduced axes. The descriptor must have `indices=True`.
        """
        size = cudnnGetReductionWorkspaceSize(handle, self, a_desc, c_desc)
        indices_size = 0
        if indices is not None:
            if not self.indices:
                raise ArgumentError("indices is given, and the descriptor was not set to give any")
            if type(indices) is not int and locate(indices)[1].dtype.name not in INDEX_TYPES:
                raise ArgumentTypeError(f"indices must be int32, not {locate(indices)[1].dtype}")
            indices_size = cudnnGetReductionIndicesSize(handle, self, a_desc, c_desc)
        elif a_desc.shape == c_desc.shape and self.op in PLAIN and not self.indices:
            # cuDNN refuses to reduce only axes of size 1, as for the sum over a batch of one.
            return cudnnTransformTensor(handle, alpha, a_desc, a, beta, c_desc, c)
        cudnnReduceTensor(handle, self, indices, indices_size, handle._scratch(size, workspace), size,
                          alpha, a_desc, a, beta, c_desc, c)

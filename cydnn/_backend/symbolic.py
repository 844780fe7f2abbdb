"""`Tensor`: an input of a graph, or the result of an operation on other tensors."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from cydnn._backend.operations import POINTWISE, Matmul, Operation, Pointwise
from cydnn._calls.options import as_data_type
from cydnn.runtime.arguments import as_number
from cydnn.runtime.dtypes import as_dtype, as_element
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, named
from cydnn.runtime.launch import locate
from cydnn.runtime.layouts import Ints, Layout, as_format, as_ints, as_shape
from cydnn.typing import Array, DTypeLike, Format, IntsLike

if TYPE_CHECKING:
    from cydnn import FilterDescriptor, TensorDescriptor
    from cydnn._calls.generated.types import cudnnPointwiseMode_t


class Step:
    """An operation on tensors. An input is a `Tensor`, a number, or None if it is absent."""

    def __init__(self, operation: Operation, inputs: Sequence[Any]) -> None:
        self.operation, self.inputs = operation, tuple(inputs)
        self.outputs: list[Tensor | None] = []


class Tensor:
    """The type, shape and strides of an array that a graph reads, writes or only computes.

    `+ - * / ** @` and `< <= > >=` make new tensors, with NumPy's broadcasting. A result has the
    type and format of its first operand of full size, until `set` changes them.

    Parameters
    ----------
    shape
        The size of each axis. There is at least one axis, and no size is 0.
    dtype
        The type of the elements.
    format
        "NCHW" for row-major order, which is the default, or "NHWC" for channels last.
    strides
        The step along each axis, in elements. Give these or a format, and not both.
    name
        A label for messages and for the tensor's `repr`.
    """

    __array_ufunc__ = None  # NumPy's scalars then leave the operators to us
    _step: Step | None = None  # that computes it
    _value: float | None = None  # of a constant
    _typed = False  # whether it is rounded to its type even if it is never stored

    def __init__(
        self,
        shape: IntsLike,
        dtype: DTypeLike = "float32",
        format: Format | None = None,
        *,
        strides: IntsLike | None = None,
        name: str | None = None,
    ) -> None:
        sizes = as_shape(shape)
        if not sizes or 0 in sizes:
            raise ArgumentError(f"a graph's tensor needs an axis, and no size of 0; not {sizes}")
        self.layout, self.name = Layout.packed(np.float32, sizes), name
        self.set(dtype, format, strides=strides)

    @classmethod
    def _of(cls, layout: Layout) -> Tensor:
        tensor = cls(layout.shape)
        tensor.layout = layout
        return tensor

    @classmethod
    def like(
        cls, source: Array | TensorDescriptor | FilterDescriptor, name: str | None = None
    ) -> Tensor:
        """An input with the type, shape and strides of something that exists.

        Parameters
        ----------
        source
            Any library's array, a `TensorDescriptor` or a `FilterDescriptor`.
        """
        with named("Tensor.like"):
            layout = getattr(getattr(source, "contents", None), "layout", None) or locate(source)[1]
        return cls(layout.shape, layout.dtype, strides=layout.strides, name=name)

    def set(
        self,
        dtype: DTypeLike | None = None,
        format: Format | None = None,
        *,
        strides: IntsLike | None = None,
        name: str | None = None,
    ) -> Self:
        """Change how it is stored. A result that is given a type is rounded to it, stored or not.

        It takes the parameters of the class, keeps what is not given, and returns the tensor.
        """
        layout = self.layout
        if dtype is not None:
            layout = layout._replace(dtype=as_dtype(dtype))
            as_data_type(layout.dtype)
        if format is not None:
            layout = Layout.packed(layout.dtype, layout.shape, as_format(format))
        if strides is not None:
            layout = layout._replace(strides=as_ints(strides, "strides"))
            if format is not None or len(layout.strides) != len(layout.shape):
                raise ArgumentError(f"give {layout.shape} a format, or one stride for each axis")
            if not all(0 <= step < 1 << 59 for step in layout.strides):
                raise ArgumentError(f"the strides {layout.strides} must be from 0 to 2^59")
        self.layout, self.name = layout, name or self.name
        self._typed = self._typed or dtype is not None
        return self

    @property
    def shape(self) -> Ints:
        return self.layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.layout.dtype

    @property
    def strides(self) -> Ints:
        """The step along each axis, in elements."""
        return self.layout.strides

    def __repr__(self) -> str:
        source = self.name or (self._step.operation if self._step else "input")
        order = self.layout.format or f"strides {self.strides}"
        return f"<Tensor {source}: {self.shape} {self.dtype} {order}>"

    def __bool__(self) -> bool:
        raise ArgumentTypeError("a graph's tensor has no value yet; choose with graph.where")

    def __matmul__(self, other: Tensor) -> Tensor:
        return matmul(self, other)

    def __neg__(self) -> Tensor:
        return pointwise("neg", self)

    def __abs__(self) -> Tensor:
        return pointwise("abs", self)

    def __add__(self, other: Tensor | float) -> Tensor:
        return pointwise("add", self, other)

    def __sub__(self, other: Tensor | float) -> Tensor:
        return pointwise("sub", self, other)

    def __mul__(self, other: Tensor | float) -> Tensor:
        return pointwise("mul", self, other)

    def __truediv__(self, other: Tensor | float) -> Tensor:
        return pointwise("div", self, other)

    def __pow__(self, other: Tensor | float) -> Tensor:
        return pointwise("pow", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Tensor | float) -> Tensor:
        return -self + other

    def __rtruediv__(self, other: Tensor | float) -> Tensor:
        return pointwise("reciprocal", self) * other

    def __gt__(self, other: Tensor | float) -> Tensor:
        return pointwise("cmp_gt", self, other)

    def __ge__(self, other: Tensor | float) -> Tensor:
        return pointwise("cmp_ge", self, other)

    def __lt__(self, other: Tensor | float) -> Tensor:
        return pointwise("cmp_lt", self, other)

    def __le__(self, other: Tensor | float) -> Tensor:
        return pointwise("cmp_le", self, other)


class Composite(Operation):
    """An operation that is lowered as several. Its NumPy definition stays whole."""

    # From the inputs' tensors, the outputs' as results of primitive operations.
    expand: Callable[..., Sequence[Tensor]]

    def lower(self, inputs: Sequence[Any], outputs: Sequence[Any], wide: bool) -> NoReturn:
        raise NotImplementedError(f"{self} must be expanded first")


def apply(operation: Operation, *inputs: Tensor | float | None) -> list[Any]:
    """The outputs of an operation: tensors, or None for those that it does not have."""
    layouts = [x.layout if isinstance(x, Tensor) else None for x in inputs]
    shapes = [x.shape if isinstance(x, Tensor) else None if x is None else () for x in inputs]
    models = inputs if operation.model is None else [inputs[operation.model]]
    model = max((x for x in models if isinstance(x, Tensor)), key=_weight)
    # What is computed from truth values alone is a number, which a bool would cut to 0 or 1.
    dtype = np.dtype(np.float32) if model.dtype.kind == "b" else model.dtype
    with named(str(operation)):
        likely = [
            shape and Layout.packed(dtype, shape, _format(model, len(shape)))
            for shape in operation.shapes(*shapes)
        ]
        results = operation.layouts(likely, *layouts)
    step = Step(operation, inputs)
    step.outputs = [layout and Tensor._of(layout) for layout in results]
    for position, result in enumerate(step.outputs):
        if result is not None:
            result._step, result._typed = step, position in operation.typed_outputs
    return step.outputs


def constant(value: float, dtype: DTypeLike) -> Tensor:
    """A number of a given type. One that is written as it is has the type of the graph's sums.

    Parameters
    ----------
    value
        The number, which is fixed in the graph.
    dtype
        Its type.
    """
    tensor = Tensor(1, dtype)
    is_whole = tensor.dtype.kind in "iu"
    tensor._value = as_element(value, tensor.dtype).item() if is_whole else as_number(value, "constant")
    return tensor


def _weight(tensor: Tensor) -> tuple[bool, bool, int]:
    return tensor._value is None, tensor.dtype.kind != "b", tensor.layout.size


def _format(tensor: Tensor, rank: int) -> str:
    channels_last = len(tensor.shape) == rank > 3 and tensor.layout.order[-1] == 1
    return "NHWC" if channels_last else "NCHW"


def tensor_of(value: object, what: str) -> Tensor:
    """`value`, if it is a tensor."""
    if not isinstance(value, Tensor):
        raise ArgumentTypeError(
            f"{what}: expected a graph.Tensor, not {type(value).__name__}; make one with Tensor.like"
        )
    return value


def pointwise(mode: str | cudnnPointwiseMode_t, *operands: Tensor | float, **settings: float) -> Tensor:
    """An operation on each element.

    Parameters
    ----------
    mode
        A name in `POINTWISE_MODES`, or its C constant. `cydnn.reference.pointwise` has each formula
        with its operands and settings.
    *operands
        Tensors that broadcast. All but one may be numbers.
    **settings
        The numbers that the mode's formula takes, such as `slope` for "relu".
    """
    word = POINTWISE.word(POINTWISE.member(mode))
    if any(isinstance(x, bool) for x in operands):
        raise ArgumentTypeError(
            f"{word}: an operand is a Python bool. == and != only tell whether two tensors are one "
            f"object; compare their elements with pointwise('cmp_eq', a, b) or 'cmp_neq'"
        )
    inputs = [
        as_number(x, word) if isinstance(x, numbers.Real) else tensor_of(x, word) for x in operands
    ]
    if not any(isinstance(x, Tensor) for x in inputs):
        raise ArgumentTypeError(f"{word}: one operand must be a graph.Tensor")
    given = tuple((name, as_number(x, f"{word}: {name}")) for name, x in sorted(settings.items()))
    return apply(Pointwise(word, given), *inputs)[0]


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The matrix products (..., M, N), in row-major order.

    Parameters
    ----------
    a, b
        Tensors (..., M, K) and (..., K, N), whose leading axes broadcast.
    """
    return apply(Matmul(), tensor_of(a, "matmul: a"), tensor_of(b, "matmul: b"))[0]

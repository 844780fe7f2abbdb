"""`ConvolutionDescriptor`: a convolution and its gradients."""

cimport cython

from cydnn._calls.call cimport USE, Call, begin
from cydnn._calls.functions cimport Function
from cydnn._calls.resources cimport Kind, Resource
from cydnn.tuning.kept cimport AT_HANDLE, AT_REST, AT_WORKSPACE, bytes_given, run, workspace_for

from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Self, TypeAlias, Unpack

import numpy as np

from cydnn._calls.families import convolve
from cydnn._calls.families.convolution import MODE, Convolution, check_groups
from cydnn._calls.generated import cudnn as c
from cydnn._calls.generated import kinds
from cydnn._calls.generated.types import cudnnConvolutionMode_t, cudnnMathType_t
from cydnn._calls.manual.handle import as_handle
from cydnn._calls.options import DATA_TYPE, MATH_TYPE, DataTypeLike, MathTypeLike
from cydnn.descriptors import bias_activation
from cydnn.descriptors.tensor import FilterDescriptor, TensorDescriptor
from cydnn.runtime.errors import ArgumentError, Error
from cydnn.runtime.layouts import as_int
from cydnn.tuning.convolution import ConvolutionProblem
from cydnn.tuning.choices import as_choice
from cydnn.tuning.results import SearchResults
from cydnn.typing import ActivationMode, Buffer, ConvolutionMode, IntsLike

if TYPE_CHECKING:
    from cydnn import ActivationDescriptor, Candidate, Handle, Plan, Workspace
    from cydnn.tuning.choices import Choice
    from cydnn.tuning.problems import SearchOptions

    _Activation: TypeAlias = ActivationDescriptor | ActivationMode | c.cudnnActivationMode_t
    _Algo: TypeAlias = (
        int | Choice | Candidate | Plan | c.cudnnConvolutionFwdAlgoPerf_t
        | c.cudnnConvolutionBwdDataAlgoPerf_t | c.cudnnConvolutionBwdFilterAlgoPerf_t)

# After the arguments that `kept.run` reads: this descriptor, then each operand after its own.
cdef enum:
    AT_SELF = AT_REST
    AT_A = AT_REST + 2
    AT_B = AT_REST + 4
    AT_OUT = AT_REST + 6

cdef Kind CONVOLUTION = kinds.Convolution
cdef object fused_forward = bias_activation.forward
cdef object BFLOAT16 = c.CUDNN_DATA_BFLOAT16


@cython.final
cdef class Direction:
    """`convolve.Direction`, in the form that the hot path needs."""

    cdef object calls, problem
    cdef Function function
    cdef tuple kinds

    def __init__(self, calls: convolve.Direction) -> None:
        operands = [name for operand in calls.operands for name in (f"{operand}_desc", operand)]
        self.function = Function(f"ConvolutionDescriptor.{calls.name}", "",
                                 ("handle", "workspace", "alpha", "beta", "self", *operands))
        self.kinds = tuple([kinds.Filter if role == "w" else kinds.Tensor for role in calls.roles])
        self.calls, self.problem = calls, partial(ConvolutionProblem._in_c_order, calls.name)

    cdef Call describe(self, tuple arguments):
        """Begin a call, and take its descriptors."""
        cdef Call call = begin(self.function, arguments)
        cdef int index
        call.on_handle(AT_HANDLE)
        call.descriptor(AT_SELF, CONVOLUTION, USE, False)
        for index in range(3):
            call.descriptor(AT_A + 2 * index - 1, <Kind> self.kinds[index], USE, False)
        call.follow(AT_SELF, AT_A - 1)
        return call

    cdef tuple what(self, Call call):
        return (self.problem, call.snapshot(AT_SELF), call.snapshot(AT_A - 1),
                call.snapshot(AT_B - 1), call.snapshot(AT_OUT - 1))

    cdef int compute(self, tuple arguments, object algo, bint deterministic) except -1:
        cdef Call call = self.describe(arguments)
        cdef void* tensors[3]
        cdef int index
        if algo is not None:
            algo = as_choice(algo)
            if isinstance(algo, int):
                return self.run_legacy(call, algo, deterministic)
        for index in range(3):
            tensors[index] = call.tensor(AT_A + 2 * index, AT_A + 2 * index - 1, index == 2, False, 1)
        call.apart(AT_OUT, AT_A)
        call.apart(AT_OUT, AT_B)
        return run(call, self.what(call), algo, deterministic, tensors, 3, call.is_wide(AT_OUT - 1))

    cdef int run_legacy(self, Call call, object algo, bint deterministic) except -1:
        handle, _, alpha, beta, conv, a_desc, a, b_desc, b, out_desc, out = call.arguments
        if deterministic and algo in self.calls.nondeterministic:
            raise ArgumentError(f"{self.function.name}: {algo!r} is not deterministic")
        size = bytes_given(call, AT_WORKSPACE)
        if not call.slots[AT_WORKSPACE].is_buffer:
            size = self.calls.workspace_size(handle, a_desc, b_desc, conv, out_desc, algo)
        cdef size_t workspace = <size_t> workspace_for(call, AT_WORKSPACE, size)
        if call.dry:
            return 0
        call.settle()
        try:
            self.calls.run(handle, alpha, a_desc, a, b_desc, b, conv, algo, workspace, size, beta,
                           out_desc, out)
        finally:
            call.end()
        return 0

    cdef object problem_of(self, handle, conv, a_desc, b_desc, out_desc):
        cdef Call call = self.describe(
            (handle, None, 1, 0, conv, a_desc, None, b_desc, None, out_desc, None))
        make, *snapshots = self.what(call)
        try:
            return make(*[snapshot.value for snapshot in snapshots])
        except Error as error:
            raise error._within(self.function.name) from None

    cdef object workspace_size(self, handle, conv, a_desc, b_desc, out_desc, algo):
        choice = None if algo is None else as_choice(algo)
        if isinstance(choice, int):
            return self.calls.workspace_size(handle, a_desc, b_desc, conv, out_desc, choice)
        problem = self.problem_of(handle, conv, a_desc, b_desc, out_desc)
        return problem.plan(handle, choice).workspace_size


cdef Direction FORWARD = Direction(convolve.FORWARD)
cdef Direction BACKWARD_DATA = Direction(convolve.BACKWARD_DATA)
cdef Direction BACKWARD_FILTER = Direction(convolve.BACKWARD_FILTER)


cdef class ConvolutionDescriptor(Resource):
    """A convolution of x (N, C, spatial) with w (K, C / groups, window), which gives y (N, K, spatial).

        y[n, k, i] = sum over c, r of  x[n, c, i * stride + r * dilation - padding] * w[k, c, r]

    `padding`, `stride` and `dilation` each have one value for each spatial axis, or one for all.

    Parameters
    ----------
    padding
        The zeros added on both sides of x.
    stride
        The step from one window to the next.
    dilation
        The step between the cells of a window.
    groups
        The number of equal parts that C and K are split into. Each part of y reads only its own part of
        x, so with C groups the convolution is depthwise.
    mode
        "cross_correlation", as in the formula and in most frameworks, or "convolution", which mirrors
        the window.
    compute_type
        The type of the sums. By default it is float64 for float64 tensors, and else float32. int8 needs
        "int32".
    math_type
        "default", "tensor_op", "allow_conversion" or "fma". As in C, all but "fma" let float32 run as
        TF32.
    ndim
        The number of spatial axes where all the settings are bare ints, by default 2.

    Notes
    -----
    The methods share these parameters:

    w
        The filters (K, C / groups, window), which a `FilterDescriptor` describes.
    dw
        The array that receives the gradient by the filters. It has a `FilterDescriptor` too.
    algo
        None runs a kept plan: the winner of a search, or else the way that is likeliest to be fast. A
        legacy algorithm's constant makes exactly the legacy call. A row of a search, or of
        `cudnnFind*`, runs with the math type that it was timed with.
    workspace
        An array or a `Workspace`, in place of the handle's. The plan is chosen to fit.
    """

    def __init__(self, padding: IntsLike = 0, stride: IntsLike = 1, dilation: IntsLike = 1,
                 groups: int = 1, mode: ConvolutionMode | cudnnConvolutionMode_t = "cross_correlation",
                 compute_type: DataTypeLike | None = None, math_type: MathTypeLike = "default", *,
                 ndim: int | None = None) -> None:
        self._create()
        ConvolutionDescriptor.set(
            self, padding, stride, dilation, groups, mode, compute_type, math_type, ndim=ndim)

    def set(self, padding: IntsLike = 0, stride: IntsLike = 1, dilation: IntsLike = 1, groups: int = 1,
            mode: ConvolutionMode | cudnnConvolutionMode_t = "cross_correlation",
            compute_type: DataTypeLike | None = None, math_type: MathTypeLike = "default", *,
            ndim: int | None = None) -> Self:
        """Describe another convolution."""
        conv = Convolution.of(padding, stride, dilation, groups, mode, compute_type, math_type, ndim)
        conv.write(self)
        self._follows = compute_type is None
        return self

    @property
    def ndim(self) -> int:
        """The number of spatial axes."""
        return len(self.contents.padding)

    @property
    def padding(self) -> tuple[int, ...]:
        return self.contents.padding

    @property
    def stride(self) -> tuple[int, ...]:
        return self.contents.stride

    @property
    def dilation(self) -> tuple[int, ...]:
        return self.contents.dilation

    @property
    def mode(self) -> cudnnConvolutionMode_t:
        return self.contents.mode

    @property
    def compute_type(self) -> np.dtype[Any] | None:
        """The type of the sums, or None if it follows the tensors."""
        return None if self._follows else np.dtype(DATA_TYPE.word(self.contents.compute_type))

    @property
    def groups(self) -> int:
        return c.cudnnGetConvolutionGroupCount(self)

    @groups.setter
    def groups(self, groups: int) -> None:
        check_groups(as_int(groups, "groups"))
        c.cudnnSetConvolutionGroupCount(self, groups)

    @property
    def math_type(self) -> cudnnMathType_t:
        return c.cudnnGetConvolutionMathType(self)

    @math_type.setter
    def math_type(self, math_type: MathTypeLike) -> None:
        c.cudnnSetConvolutionMathType(self, MATH_TYPE.member(math_type))

    def _settings(self) -> dict[str, Any]:
        conv = self.contents
        return {
            "padding": conv.padding, "stride": conv.stride, "dilation": conv.dilation,
            "groups": conv.groups, "mode": MODE.word(conv.mode),
            "compute_type": None if self._follows else DATA_TYPE.word(conv.compute_type),
            "math_type": MATH_TYPE.word(conv.math_type),
        }

    def output_shape(self, x_desc: TensorDescriptor, w_desc: FilterDescriptor) -> tuple[int, ...]:
        """(N, K, spatial). Each size is 1 + (in + 2 padding - dilation (window - 1) - 1) // stride."""
        x, w = kinds.Tensor.contents_of(x_desc, "x_desc"), kinds.Filter.contents_of(w_desc, "w_desc")
        return self.contents.output_shape(x.shape, w.shape)

    def output_descriptor(self, x_desc: TensorDescriptor, w_desc: FilterDescriptor) -> TensorDescriptor:
        """The descriptor of y, packed, with the type and format of x."""
        shape = self.output_shape(x_desc, w_desc)
        return TensorDescriptor(shape, x_desc.data_type, x_desc.contents.nearest_format)

    def forward(self, handle: Handle, x_desc: TensorDescriptor, x: Buffer, w_desc: FilterDescriptor,
                w: Buffer, y_desc: TensorDescriptor, y: Buffer, *, algo: _Algo | None = None,
                workspace: Workspace | Buffer | None = None, alpha: float = 1.0, beta: float = 0.0,
                deterministic: bool = False) -> None:
        """y = alpha * conv(x, w) + beta * y."""
        FORWARD.compute(
            (handle, workspace, alpha, beta, self, x_desc, x, w_desc, w, y_desc, y),
            algo, deterministic)

    def forward_bias_activation(
            self, handle: Handle, x_desc: TensorDescriptor, x: Buffer, w_desc: FilterDescriptor,
            w: Buffer, bias_desc: TensorDescriptor, bias: Buffer, y_desc: TensorDescriptor, y: Buffer,
            *, activation: _Activation | None = "relu", z_desc: TensorDescriptor | None = None,
            z: Buffer | None = None, algo: _Algo | None = None,
            workspace: Workspace | Buffer | None = None, alpha1: float = 1.0, alpha2: float = 1.0,
            deterministic: bool = False) -> None:
        """y = f(alpha1 * conv(x, w) + alpha2 * z + bias), in one plan.

        With a legacy `algo`, and for int8, it is the legacy call.

        Parameters
        ----------
        bias
            One value for each channel of y, as (1, K, 1, ...).
        activation
            The function f: an `ActivationDescriptor`, the word for its mode, or None for no function.
        z
            An optional residual in the shape of y. It has `y_desc` by default, and may be y itself.
        alpha1, alpha2
            The factors of the convolution and of the residual.
        """
        if z is not None and z_desc is None:
            z_desc = y_desc
        fused_forward((handle, workspace, 1.0, 0.0, self, x_desc, x, w_desc, w, bias_desc, bias,
                       y_desc, y, z_desc, z, alpha1, alpha2), activation, algo, deterministic)

    def backward_data(self, handle: Handle, w_desc: FilterDescriptor, w: Buffer,
                      dy_desc: TensorDescriptor, dy: Buffer, dx_desc: TensorDescriptor, dx: Buffer, *,
                      algo: _Algo | None = None, workspace: Workspace | Buffer | None = None,
                      alpha: float = 1.0, beta: float = 0.0, deterministic: bool = False) -> None:
        """dx = alpha * (the gradient of sum(y * dy) by x) + beta * dx: the transposed convolution."""
        BACKWARD_DATA.compute(
            (handle, workspace, alpha, beta, self, w_desc, w, dy_desc, dy, dx_desc, dx),
            algo, deterministic)

    def backward_filter(self, handle: Handle, x_desc: TensorDescriptor, x: Buffer,
                        dy_desc: TensorDescriptor, dy: Buffer, dw_desc: FilterDescriptor, dw: Buffer, *,
                        algo: _Algo | None = None, workspace: Workspace | Buffer | None = None,
                        alpha: float = 1.0, beta: float = 0.0, deterministic: bool = False) -> None:
        """dw = alpha * (the gradient of sum(y * dy) by w) + beta * dw."""
        BACKWARD_FILTER.compute(
            (handle, workspace, alpha, beta, self, x_desc, x, dy_desc, dy, dw_desc, dw),
            algo, deterministic)

    def backward_bias(self, handle: Handle, dy_desc: TensorDescriptor, dy: Buffer,
                      db_desc: TensorDescriptor, db: Buffer, *, alpha: float = 1.0,
                      beta: float = 0.0) -> None:
        """db = alpha * (the sum of dy over all axes but the channels) + beta * db.

        Parameters
        ----------
        db
            The array (1, K, 1, ...) that receives the bias's gradient.
        """
        if kinds.Tensor.contents_of(dy_desc, "backward_bias: dy_desc").data_type == BFLOAT16:
            bias_by_filter_gradient(handle, dy_desc, dy, db_desc, db, alpha, beta)
        else:
            c.cudnnConvolutionBackwardBias(handle, alpha, dy_desc, dy, beta, db_desc, db)

    def forward_workspace_size(self, handle: Handle, x_desc: TensorDescriptor, w_desc: FilterDescriptor,
                               y_desc: TensorDescriptor, algo: _Algo | None = None) -> int:
        """The bytes of workspace that `forward` needs with this `algo`."""
        return FORWARD.workspace_size(handle, self, x_desc, w_desc, y_desc, algo)

    def backward_data_workspace_size(self, handle: Handle, w_desc: FilterDescriptor,
                                     dy_desc: TensorDescriptor, dx_desc: TensorDescriptor,
                                     algo: _Algo | None = None) -> int:
        """The bytes of workspace that `backward_data` needs with this `algo`."""
        return BACKWARD_DATA.workspace_size(handle, self, w_desc, dy_desc, dx_desc, algo)

    def backward_filter_workspace_size(self, handle: Handle, x_desc: TensorDescriptor,
                                       dy_desc: TensorDescriptor, dw_desc: FilterDescriptor,
                                       algo: _Algo | None = None) -> int:
        """The bytes of workspace that `backward_filter` needs with this `algo`."""
        return BACKWARD_FILTER.workspace_size(handle, self, x_desc, dy_desc, dw_desc, algo)

    def search_forward(self, handle: Handle, x_desc: TensorDescriptor, w_desc: FilterDescriptor,
                       y_desc: TensorDescriptor, **options: Unpack[SearchOptions]) -> SearchResults:
        """Time every way to run `forward`. The options are those of `cydnn.search`."""
        return FORWARD.problem_of(handle, self, x_desc, w_desc, y_desc).search(handle, **options)

    def search_forward_bias_activation(
            self, handle: Handle, x_desc: TensorDescriptor, w_desc: FilterDescriptor,
            bias_desc: TensorDescriptor, y_desc: TensorDescriptor, *,
            activation: _Activation | None = "relu",
            z_desc: TensorDescriptor | None = None, alpha1: float = 1.0, alpha2: float = 1.0,
            **options: Unpack[SearchOptions]) -> SearchResults:
        """Time every way to run `forward_bias_activation`. Its plans take (x, w, bias, z, y), or no z.

        Parameters
        ----------
        bias_desc, activation, alpha1, alpha2
            These are as in `forward_bias_activation`.
        z_desc
            The descriptor of the residual. By default there is none.
        """
        arguments = (handle, None, 1.0, 0.0, self, x_desc, None, w_desc, None, bias_desc, None,
                     y_desc, None, z_desc, None, alpha1, alpha2)
        return bias_activation.problem(arguments, activation).search(handle, **options)

    def search_backward_data(self, handle: Handle, w_desc: FilterDescriptor, dy_desc: TensorDescriptor,
                             dx_desc: TensorDescriptor,
                             **options: Unpack[SearchOptions]) -> SearchResults:
        """Time every way to run `backward_data`. The options are those of `cydnn.search`."""
        problem = BACKWARD_DATA.problem_of(handle, self, w_desc, dy_desc, dx_desc)
        return problem.search(handle, **options)

    def search_backward_filter(self, handle: Handle, x_desc: TensorDescriptor,
                               dy_desc: TensorDescriptor, dw_desc: FilterDescriptor,
                               **options: Unpack[SearchOptions]) -> SearchResults:
        """Time every way to run `backward_filter`. The options are those of `cydnn.search`."""
        problem = BACKWARD_FILTER.problem_of(handle, self, x_desc, dy_desc, dw_desc)
        return problem.search(handle, **options)


cdef int bias_by_filter_gradient(handle, dy_desc, dy, db_desc, db, alpha, beta) except -1:
    """cuDNN has no bias gradient for bfloat16. It is the gradient of a 1x1 filter over ones."""
    bias = kinds.Tensor.contents_of(db_desc, "db_desc")
    convolve.check_bias_shape(dy_desc.contents, bias)
    if not bias.layout.dense:
        raise ArgumentError(f"a bfloat16 bias gradient must be packed, and db_desc is {db_desc}")
    conv, ones_desc, dw_desc = _over_ones(dy_desc.contents)
    with as_handle(handle, "backward_bias")._locked():
        ones = ones_desc.empty(stream=handle.stream).fill(1, stream=handle.stream)
        handle._pin(ones)
        conv.backward_filter(handle, ones_desc, ones, dy_desc, dy, dw_desc, db, alpha=alpha, beta=beta)
    return 0


@lru_cache(64)
def _over_ones(dy: Any) -> tuple[Any, Any, Any]:
    (images, channels, *space), format = dy.shape, dy.nearest_format
    return (ConvolutionDescriptor(ndim=len(space)),
            TensorDescriptor((images, 1, *space), dy.data_type, format),
            FilterDescriptor((channels, 1, *[1] * len(space)), dy.data_type, format))

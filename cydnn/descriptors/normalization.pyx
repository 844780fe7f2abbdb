"""Batch normalisation, as methods of `Handle`."""

cimport cython

from cydnn._calls.handles cimport HandleBase

from typing import TYPE_CHECKING, NoReturn

from cydnn._calls.families.normalization import (
    ACTIVATED, ADDED, MAX_INFERRED, MODE, PER_ACTIVATION, PERSISTENT, PLAIN, SPATIAL, Form)
from cydnn._calls.generated import kinds
from cydnn._calls.generated.activation import cudnnActivationBackward, cudnnActivationForward
from cydnn._calls.generated.arithmetic import cudnnAddTensor
from cydnn._calls.generated.normalization import (
    cudnnBatchNormalizationBackwardEx, cudnnBatchNormalizationForwardInference,
    cudnnBatchNormalizationForwardTrainingEx, cudnnDeriveBNTensorDescriptor)
from cydnn._calls.generated.transform import cudnnTransformTensor
from cydnn._calls.generated.types import CUDNN_ACTIVATION_RELU, cudnnBatchNormMode_t
from cydnn.descriptors.activation import ActivationDescriptor
from cydnn.descriptors.aliasing import same_memory
from cydnn.descriptors.tensor import TensorDescriptor
from cydnn.runtime.arrays import DeviceArray, allocate_layout
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, Error
from cydnn.runtime.layouts import Layout
from cydnn.tuning.batch_norm.choice import is_left_to_cudnn
from cydnn.tuning.batch_norm.kernels import Kernels
from cydnn.tuning.epilogue import IDENTITY
from cydnn.typing import ActivationMode, BatchNormMode, Buffer

if TYPE_CHECKING:
    from cydnn import Workspace

cdef enum:
    MAX_ROUTES = 1024

cdef dict routes = {}, activations = {}


@cython.final
cdef class Route:
    """The calls that run one problem. Its descriptors are its own, so no caller can change them."""

    cdef object x_desc, y_desc, bn_desc, y_layout, statistics_layout, inverse_offset, reserve_layout
    cdef object mode, ops, fused, training_bytes, backward_bytes, reserve_bytes
    cdef object activation  # one that runs as a call of its own
    cdef object kernels  # ours, or None where cuDNN serves
    cdef object packed_kernels, packed_desc, packed_layout  # for more images than cuDNN infers
    cdef bint has_residual, has_activation

    cdef int choose(self, handle, x, y, bn, activation, bint has_residual, persistent) except -1:
        self.mode, self.ops = mode_for(x, bn, persistent), PLAIN
        if self.mode is PERSISTENT and x.layout.is_packed("NHWC") and y.layout.is_packed("NHWC"):
            x, y = x.packed("NHWC"), y.packed("NHWC")  # an axis of size 1 may have had any stride
        self.x_desc, self.y_desc, self.bn_desc = [kinds.Tensor.create(tensor) for tensor in (x, y, bn)]
        self.y_layout, self.has_residual = y.layout, has_residual
        form = Form(self.mode, PLAIN, None)
        form.check(x, bn, y=y)
        self.statistics_layout = Layout.packed(bn.dtype, (2, *bn.shape))
        self.inverse_offset = bn.layout.nbytes
        self.has_activation = activation is not None and activation.mode != IDENTITY.mode
        training = handle is not None
        fuses = self.has_activation and (not training or activation.mode == CUDNN_ACTIVATION_RELU)
        fusion = Form(self.mode, ADDED if has_residual else ACTIVATED, activation)
        work = fusion if has_residual or self.has_activation else form
        if not is_left_to_cudnn(x.layout, y.layout, training, asked=persistent is True,
                                has_fast_kernel=work.obstacle(x, y) is None, fuses=fuses):
            self.kernels = Kernels(x.layout, bn.layout, training, activation if fuses else IDENTITY)
        elif not training and x.shape[0] > MAX_INFERRED:
            packed = x.packed(x.nearest_format)
            self.packed_desc, self.packed_layout = kinds.Tensor.create(packed), packed.layout
            self.packed_kernels = Kernels(packed.layout, bn.layout, training)
        if self.kernels is not None and fuses:
            self.ops = fusion.ops
        elif self.has_activation:
            self.activation = kinds.Activation.create(activation)
        if self.kernels is not None:
            self.reserve_bytes = self.kernels.mask_bytes
        elif training:
            self.ask_cudnn(handle, form, fusion, x, y)
        if self.reserve_bytes:
            self.reserve_layout = Layout.packed("uint8", (self.reserve_bytes,))
        return 0

    cdef int ask_cudnn(self, handle, form, fusion, x, y) except -1:
        """Fuse if cuDNN can, and get the sizes of training."""
        if fusion.obstacle(x, y) is None:
            form, self.ops, self.fused, self.activation = fusion, fusion.ops, self.activation, None
        x_desc, y_desc, z_desc = self.x_desc, self.y_desc, self.y_desc if self.ops is ADDED else None
        rest = self.bn_desc, self.fused
        self.training_bytes = form.training_size(handle, x_desc, z_desc, y_desc, *rest)
        self.backward_bytes = form.backward_size(handle, x_desc, y_desc, y_desc, z_desc, x_desc, *rest)
        self.reserve_bytes = form.reserve_size(handle, self.fused, x_desc)
        return 0

    cdef int check_scalars(self, alpha, beta) except -1:
        if (self.has_residual or self.has_activation) and (alpha != 1 or beta != 0):
            raise ArgumentError("alpha and beta cannot be given with a residual or an activation")
        return 0

    cdef int finish(self, handle, normalised, residual, y) except -1:
        """The add and the activation, where they are not fused."""
        if residual is not None and self.ops is PLAIN and self.kernels is None:
            cudnnAddTensor(handle, 1.0, self.y_desc, residual, 1.0, self.y_desc, normalised)
        if self.activation is not None:
            cudnnActivationForward(
                handle, self.activation, 1.0, self.y_desc, normalised, 0.0, self.y_desc, y)
        return 0


cdef object mode_for(x, bn, persistent):
    if max(bn.shape[2:], default=1) > 1:
        return PER_ACTIVATION
    if persistent is None:
        persistent = x.layout.is_packed("NHWC")
    return PERSISTENT if persistent else SPATIAL


cdef Route route_for(handle, x_desc, y_desc, bn_desc, activation, bint has_residual, persistent):
    """With no handle, the route of inference, which has no sizes."""
    if isinstance(activation, str):
        activation = by_word(activation)
    if persistent is not None and persistent is not True and persistent is not False:
        raise ArgumentTypeError(f"persistent must be True, False or None, not {persistent!r}")
    contents_of = kinds.Tensor.contents_of
    x, y = contents_of(x_desc, "x_desc"), contents_of(y_desc, "y_desc")
    bn = contents_of(bn_desc, "bn_desc")
    if activation is not None:
        activation = kinds.Activation.contents_of(activation, "activation")
    key = (None if handle is None else handle.device, x, y, bn, activation, has_residual, persistent)
    cdef Route route = routes.get(key)
    if route is None:
        route = Route.__new__(Route)
        route.choose(handle, x, y, bn, activation, has_residual, persistent)
        if len(routes) >= MAX_ROUTES:
            routes.clear()
        routes[key] = route
    return route


cdef object by_word(str word):
    if word not in activations:
        activations[word] = ActivationDescriptor(word)
    return activations[word]


cdef object allocate(handle, layout):
    array = allocate_layout(layout, None, handle.stream)
    handle._pin(array)
    return array


@cython.final
cdef class BatchNormState:
    """What `Handle.batch_norm_training` leaves for `Handle.batch_norm_backward`.

    It owns the saved statistics and the reserve space, and refers to the caller's x, scale and bias,
    and with an activation to y. Those must keep their values until the backward pass.
    """

    cdef Route route
    cdef object x, y, scale, bias, epsilon, reserve
    cdef object statistics  # the mean, then the inverse deviation: one allocation costs half of two
    cdef object before  # the input of an activation that is not fused

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise ArgumentTypeError("a BatchNormState comes from Handle.batch_norm_training")

    @property
    def mean(self) -> DeviceArray:
        """The batch's mean."""
        return self.statistics[0]

    @property
    def inverse_deviation(self) -> DeviceArray:
        """1 / sqrt(the batch's biased variance + epsilon)."""
        return self.statistics[1]

    @property
    def mode(self) -> cudnnBatchNormMode_t:
        """The mode that ran, or that cydnn's own kernel stood in for."""
        return route_of(self).mode

    @property
    def fused(self) -> bool:
        """Whether the activation, and any add, ran inside the normalisation's kernel."""
        return route_of(self).ops is not PLAIN

    def __repr__(self) -> str:
        route = route_of(self)
        return f"<BatchNormState of {route.x_desc}, {MODE.word(route.mode)}, fused={self.fused}>"

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError("a BatchNormState cannot be copied or pickled")


cdef Route route_of(state):
    if type(state) is not BatchNormState or (<BatchNormState> state).route is None:
        raise ArgumentTypeError(
            f"state: expected what batch_norm_training returned, not {type(state).__name__}")
    return (<BatchNormState> state).route


class NormalizationOperations:
    """Methods of `Handle`."""

    def batch_norm_descriptor(
            self, x_desc: TensorDescriptor,
            mode: BatchNormMode | cudnnBatchNormMode_t = "spatial") -> TensorDescriptor:
        """The descriptor of the scale, the bias, the statistics and their gradients.

        The other methods take the mode from it. It is float32 unless x is float64.

        Parameters
        ----------
        mode
            "spatial" averages over N and space, and gives (1, C, 1, ...), as does "spatial_persistent".
            "per_activation" averages over N alone, and gives (1, C, spatial).
        """
        bn_desc = TensorDescriptor()
        cudnnDeriveBNTensorDescriptor(bn_desc, x_desc, MODE.member(mode))
        return bn_desc

    def batch_norm_inference(self, x_desc: TensorDescriptor, x: Buffer, y_desc: TensorDescriptor,
                             y: Buffer, bn_desc: TensorDescriptor, scale: Buffer, bias: Buffer,
                             mean: Buffer, variance: Buffer, *, epsilon: float = 1e-5,
                             residual: Buffer | None = None,
                             activation: ActivationDescriptor | ActivationMode | None = None,
                             alpha: float = 1.0, beta: float = 0.0) -> None:
        """y = activation(scale * (x - mean) / sqrt(variance + epsilon) + bias + residual).

        Parameters
        ----------
        bn_desc
            The descriptor of the next four arrays, from `batch_norm_descriptor`.
        scale, bias
            The learnt factor and offset.
        mean, variance
            The statistics to normalise by, which are usually the running ones from training.
        epsilon
            A small number that keeps the root away from 0.
        residual
            An optional array that is laid out like y.
        activation
            An `ActivationDescriptor`, or the word for its mode. By default there is none.
        alpha, beta
            They blend the result into y, and cannot be given with a residual or an activation.
        """
        cdef Route route
        try:
            route = route_for(None, x_desc, y_desc, bn_desc, activation, residual is not None, False)
            route.check_scalars(alpha, beta)
            if route.kernels is not None:
                route.kernels.forward(self, x, y, scale, bias, mean, variance, epsilon, None, None, 0.0,
                                      residual, None, alpha, beta)
                return
            if same_memory(residual, y):
                residual, beta = None, 1.0
            if route.packed_kernels is not None:
                copy = allocate(self, route.packed_layout)
                cudnnTransformTensor(self, 1.0, route.x_desc, x, 0.0, route.packed_desc, copy)
                route.packed_kernels.forward(self, copy, copy, scale, bias, mean, variance, epsilon)
                cudnnTransformTensor(self, alpha, route.packed_desc, copy, beta, route.y_desc, y)
            else:
                cudnnBatchNormalizationForwardInference(
                    self, route.mode, alpha, beta, route.x_desc, x, route.y_desc, y, route.bn_desc,
                    scale, bias, mean, variance, epsilon)
            route.finish(self, y, residual, y)
        except Error as error:
            raise error._within("Handle.batch_norm_inference") from None

    def batch_norm_training(self, x_desc: TensorDescriptor, x: Buffer, y_desc: TensorDescriptor,
                            y: Buffer, bn_desc: TensorDescriptor, scale: Buffer, bias: Buffer,
                            running_mean: Buffer | None = None, running_variance: Buffer | None = None,
                            *, momentum: float = 0.1, epsilon: float = 1e-5,
                            residual: Buffer | None = None,
                            activation: ActivationDescriptor | ActivationMode | None = None,
                            persistent: bool | None = None, workspace: Workspace | Buffer | None = None,
                            alpha: float = 1.0, beta: float = 0.0) -> BatchNormState:
        """As `batch_norm_inference`, with the batch's own mean and biased variance.

        It returns the `BatchNormState` that `batch_norm_backward` takes. y must not be the memory of x.

        Parameters
        ----------
        bn_desc, scale, bias, epsilon, residual, activation, alpha, beta
            These are as in `batch_norm_inference`.
        running_mean, running_variance
            Optional arrays that `bn_desc` describes, which are updated in place.
        momentum
            The batch's share in that update: running = (1 - momentum) * running + momentum * (the
            batch's mean, or unbiased variance).
        persistent
            Whether to ask for cuDNN's SPATIAL_PERSISTENT mode. By default that runs packed NHWC where
            it is as fast as cydnn's own kernel. cuDNN warns that the mode may overflow to NaN or
            infinity on very large inputs; False avoids it.
        workspace
            An array or a `Workspace`, in place of the handle's. Only cuDNN's kernels use it.
        """
        cdef BatchNormState state = BatchNormState.__new__(BatchNormState)
        cdef Route route
        (<HandleBase?> self).lock()
        try:
            route = route_for(
                self, x_desc, y_desc, bn_desc, activation, residual is not None, persistent)
            route.check_scalars(alpha, beta)
            if same_memory(x, y):
                raise ArgumentError("y is the same memory as x, which the backward pass needs")
            state.statistics = allocate(self, route.statistics_layout)
            state.reserve = allocate(self, route.reserve_layout) if route.reserve_bytes else None
            normalised, z_desc, z = y, None, None
            if route.ops is ADDED:
                z_desc, z = route.y_desc, residual
            elif route.activation is not None:
                normalised = state.before = allocate(self, route.y_layout)
            elif same_memory(residual, y):
                residual, beta = None, 1.0
            inverse_deviation = state.statistics.ptr + route.inverse_offset
            if route.kernels is not None:
                route.kernels.forward(
                    self, x, normalised, scale, bias, state.statistics, inverse_deviation, epsilon,
                    running_mean, running_variance, momentum, residual, state.reserve, alpha, beta)
            else:
                cudnnBatchNormalizationForwardTrainingEx(
                    self, route.mode, route.ops, alpha, beta, route.x_desc, x, z_desc, z, route.y_desc,
                    normalised, route.bn_desc, scale, bias, momentum, running_mean, running_variance,
                    epsilon, state.statistics, inverse_deviation, route.fused,
                    self._scratch(route.training_bytes, workspace), route.training_bytes,
                    state.reserve, route.reserve_bytes)
            route.finish(self, normalised, residual, y)
        except Error as error:
            raise error._within("Handle.batch_norm_training") from None
        finally:
            (<HandleBase> self).unlock()
        state.route, state.x, state.scale, state.bias, state.epsilon = route, x, scale, bias, epsilon
        state.y = y if route.fused or route.activation else None
        return state

    def batch_norm_backward(self, state: BatchNormState, dy: Buffer, dx: Buffer, dscale: Buffer,
                            dbias: Buffer, *, dresidual: Buffer | None = None,
                            workspace: Workspace | Buffer | None = None, alpha: float = 1.0,
                            beta: float = 0.0, parameter_alpha: float = 1.0,
                            parameter_beta: float = 0.0) -> None:
        """The gradients of sum(y * dy). Each is laid out like what it is the gradient of.

        Parameters
        ----------
        state
            What `batch_norm_training` returned.
        dscale, dbias
            The arrays that receive the gradients by the scale and by the bias.
        dresidual
            An optional array that receives the gradient by the residual, if there was one.
        workspace
            An array or a `Workspace`, in place of the handle's. Only cuDNN's kernels use it.
        alpha, beta
            They blend the result into dx, and cannot be given if there was a residual or an activation.
        parameter_alpha, parameter_beta
            They do the same for `dscale` and `dbias`, so `parameter_beta=1` accumulates those.
        """
        cdef Route route
        cdef BatchNormState saved
        (<HandleBase?> self).lock()
        try:
            route = route_of(state)
            route.check_scalars(alpha, beta)
            saved, y_desc = state, route.y_desc
            if dresidual is not None and not route.has_residual:
                raise ArgumentError("dresidual is given, and the training call had no residual")
            if any([same_memory(dresidual, other) for other in (saved.x, dx)]):
                raise ArgumentError("dresidual is the same memory as x or dx")
            inverse_deviation = saved.statistics.ptr + route.inverse_offset
            if route.activation is not None:
                dz = allocate(self, route.y_layout) if dresidual is None else dresidual
                cudnnActivationBackward(self, route.activation, 1.0, y_desc, saved.y, y_desc, dy,
                                        y_desc, saved.before, 0.0, y_desc, dz)
                dy, dresidual = dz, None
            if route.kernels is not None:
                route.kernels.backward(
                    self, saved.x, dy, dx, saved.scale, saved.statistics, inverse_deviation,
                    saved.epsilon, dscale, dbias, dresidual, saved.reserve, alpha, beta,
                    parameter_alpha, parameter_beta)
                return
            dz_desc, dz = None, None
            if route.ops is ADDED:
                dz_desc, dz = y_desc, allocate(self, route.y_layout) if dresidual is None else dresidual
            elif dresidual is not None and not same_memory(dresidual, dy):
                cudnnAddTensor(self, 1.0, y_desc, dy, 0.0, y_desc, dresidual)
            cudnnBatchNormalizationBackwardEx(
                self, route.mode, route.ops, alpha, beta, parameter_alpha, parameter_beta,
                route.x_desc, saved.x, y_desc, saved.y, y_desc, dy, dz_desc, dz, route.x_desc, dx,
                route.bn_desc, saved.scale, saved.bias, dscale, dbias, saved.epsilon, saved.statistics,
                inverse_deviation, route.fused, self._scratch(route.backward_bytes, workspace),
                route.backward_bytes, saved.reserve, route.reserve_bytes)
        except Error as error:
            raise error._within("Handle.batch_norm_backward") from None
        finally:
            (<HandleBase> self).unlock()

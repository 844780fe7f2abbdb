"""The legacy convolution calls, with the switch that sends them through kept plans.

A program may have imported them before it turns the switch, so each call looks at it.
"""

cimport cython
from libc.limits cimport ULLONG_MAX

from cydnn._calls.call cimport USE, Call, begin
from cydnn._calls.extents cimport Snapshot, snapshot_of
from cydnn._calls.functions cimport Function
from cydnn._calls.resources cimport Kind
from cydnn.tuning.kept cimport AT_ALPHA, AT_BETA, AT_HANDLE, AT_REST, run

from functools import lru_cache, partial
from typing import TYPE_CHECKING

from cydnn._calls.families import convolve
from cydnn._calls.families.bias_activation import FUSED_MODES
from cydnn._calls.generated import bias_activation, kinds
from cydnn.runtime.arguments import as_flag
from cydnn.runtime.errors import ArgumentError, NotSupportedError, OutOfMemoryError
from cydnn.tuning.convolution import ConvolutionProblem
from cydnn.tuning.epilogue import Epilogue
from cydnn.tuning.fused import FusedConvolutionProblem
from cydnn.typing import Buffer, ScalarLike

if TYPE_CHECKING:
    from cydnn import (
        ActivationDescriptor, ConvolutionDescriptor, FilterDescriptor, Handle, TensorDescriptor)

# After the arguments that `kept.run` reads. Each array follows its descriptor.
cdef enum:
    AT_CONV = AT_REST
    AT_ALGO = AT_REST + 1
    AT_GIVEN_WORKSPACE = AT_REST + 2
    AT_GIVEN_SIZE = AT_REST + 3
    AT_A = AT_REST + 5
    AT_B = AT_REST + 7
    AT_OUT = AT_REST + 9
    # The fused call has these too.
    AT_BIAS = AT_REST + 11
    AT_Z = AT_REST + 13
    AT_ACTIVATION = AT_REST + 14
    AT_ALPHA1 = AT_REST + 15
    AT_ALPHA2 = AT_REST + 16

cdef Kind CONVOLUTION = kinds.Convolution, TENSOR = kinds.Tensor, ACTIVATION = kinds.Activation
cdef bint uses_plans = False

# After one of these nothing has been written, and the C function has the last word: it runs what no
# plan does, and its errors are those that the program knows.
cdef tuple LEFT_TO_C = (ArgumentError, NotSupportedError, OutOfMemoryError)


def use_plans(enabled: bool = True) -> bool:
    """Run the legacy convolution calls through kept plans and rewrites, in the whole process.

    These are `cudnnConvolutionForward`, `BackwardData`, `BackwardFilter` and `BiasActivationForward`.
    Their `algo` then only says whether the result must be deterministic, and the handle's workspace
    serves in place of theirs. `enabled=False` makes them exactly the C functions again.

    Returns whether they used plans before.
    """
    global uses_plans
    cdef bint used_plans = uses_plans
    uses_plans = as_flag(enabled, "enabled")
    return used_plans


@lru_cache(1024)
def _has_floats(tensor: Snapshot) -> bool:
    return tensor.layout is not None and tensor.layout.dtype.kind not in "iu"


@lru_cache(1024)
def _epilogue(activation: Snapshot, adds: bool) -> Snapshot | None:
    if activation.value.mode not in FUSED_MODES:
        return None
    return snapshot_of(Epilogue(activation.value, 1.0, 1.0 if adds else None))


cdef bint has_usual_scalars(Call call, int alpha_at, int beta_at) except -1:
    """A plan fixes its scalars, so one such as a learning rate would build a plan at every step."""
    return call.real(alpha_at, False) == 1 and call.real(beta_at, False) in (0, 1)


@cython.final
cdef class Planned:
    """One of the calls, as it runs by a kept plan."""

    cdef Function function
    cdef object problem, algorithms
    cdef tuple kinds
    cdef dict is_deterministic

    def __init__(self, name: str, calls: convolve.Direction, fused_names: str = "") -> None:
        operands = [name for operand in calls.operands for name in (f"{operand}Desc", operand)]
        self.function = Function(name, "", (
            "handle", "workspace", "alpha", "beta", "convDesc", "algo", "workSpace",
            "workSpaceSizeInBytes", *operands, *fused_names.split()))
        self.kinds = tuple([kinds.Filter if role == "w" else kinds.Tensor for role in calls.roles])
        self.problem = partial(ConvolutionProblem._in_c_order, calls.name)
        self.algorithms = calls.algorithms
        self.is_deterministic = {
            algo: algo not in calls.nondeterministic for algo in range(calls.algorithm_count)}

    cdef bint ran(self, tuple arguments) except -1:
        """Whether a plan has done the call's work."""
        try:
            return self.run_fused(arguments) if len(arguments) > AT_BIAS else self.run_plain(arguments)
        except LEFT_TO_C:
            return False

    cdef object take(self, Call call, void** tensors):
        """Check what all the calls have. Gives whether `algo` is deterministic, or None for no plan."""
        cdef int index
        call.on_handle(AT_HANDLE)
        call.descriptor(AT_CONV, CONVOLUTION, USE, False)
        for index in range(3):
            call.descriptor(AT_A + 2 * index - 1, <Kind> self.kinds[index], USE, False)
            tensors[index] = call.tensor(AT_A + 2 * index, AT_A + 2 * index - 1, index == 2, False, 1)
        call.follow(AT_CONV, AT_A - 1)
        # A plan leaves this workspace alone, so it may begin at any byte.
        call.block(AT_GIVEN_WORKSPACE, AT_GIVEN_SIZE, call.integer(AT_GIVEN_SIZE, 0, ULLONG_MAX),
                   True, True, 1)
        call.apart(AT_OUT, AT_A)
        call.apart(AT_OUT, AT_B)
        # Integer filters may have been reordered for the very algorithm that the call names.
        if not _has_floats(call.snapshot(AT_A - 1)):
            return None
        return self.is_deterministic.get(call.member(AT_ALGO, self.algorithms))

    cdef bint run_plain(self, tuple arguments) except -1:
        cdef Call call = begin(self.function, arguments)
        cdef void* tensors[3]
        deterministic = self.take(call, tensors)
        if deterministic is None or not has_usual_scalars(call, AT_ALPHA, AT_BETA):
            return False
        what = (self.problem, call.snapshot(AT_CONV), call.snapshot(AT_A - 1), call.snapshot(AT_B - 1),
                call.snapshot(AT_OUT - 1))
        run(call, what, None, deterministic, tensors, 3, call.is_wide(AT_OUT - 1))
        return True

    cdef bint run_fused(self, tuple arguments) except -1:
        cdef Call call = begin(self.function, arguments)
        cdef void* tensors[5]  # x, w, bias, z if it is added, and y
        deterministic = self.take(call, tensors)
        if deterministic is None or not has_usual_scalars(call, AT_ALPHA1, AT_ALPHA2):
            return False
        call.descriptor(AT_BIAS - 1, TENSOR, USE, False)
        call.descriptor(AT_Z - 1, TENSOR, USE, False)
        call.descriptor(AT_ACTIVATION, ACTIVATION, USE, False)
        cdef bint adds = call.real(AT_ALPHA2, False) != 0
        epilogue = _epilogue(call.snapshot(AT_ACTIVATION), adds)
        if epilogue is None:
            return False
        cdef void* y = tensors[2]
        tensors[2] = call.tensor(AT_BIAS, AT_BIAS - 1, False, False, 1)
        tensors[3] = call.tensor(AT_Z, AT_Z - 1, False, False, 1)
        call.apart(AT_OUT, AT_BIAS)
        if adds and tensors[3] != y:
            call.apart(AT_OUT, AT_Z)
        tensors[3 + adds] = y
        what = (FUSED_PROBLEM, epilogue, call.snapshot(AT_CONV), call.snapshot(AT_A - 1),
                call.snapshot(AT_B - 1), call.snapshot(AT_BIAS - 1), call.snapshot(AT_Z - 1),
                call.snapshot(AT_OUT - 1))
        run(call, what, None, deterministic, tensors, 4 + adds, False)
        return True


cdef object FUSED_PROBLEM = FusedConvolutionProblem._in_c_order
cdef Planned FORWARD = Planned("cudnnConvolutionForward", convolve.FORWARD)
cdef Planned BACKWARD_DATA = Planned("cudnnConvolutionBackwardData", convolve.BACKWARD_DATA)
cdef Planned BACKWARD_FILTER = Planned("cudnnConvolutionBackwardFilter", convolve.BACKWARD_FILTER)
cdef Planned FUSED = Planned("cudnnConvolutionBiasActivationForward", convolve.FORWARD,
                             "biasDesc bias zDesc z activationDesc alpha1 alpha2")
cdef object c_forward = convolve.FORWARD.run
cdef object c_backward_data = convolve.BACKWARD_DATA.run
cdef object c_backward_filter = convolve.BACKWARD_FILTER.run
cdef object c_fused = bias_activation.cudnnConvolutionBiasActivationForward


def cudnnConvolutionForward(
        handle: Handle, alpha: ScalarLike, xDesc: TensorDescriptor, x: Buffer, wDesc: FilterDescriptor,
        w: Buffer, convDesc: ConvolutionDescriptor, algo: int, workSpace: Buffer | None,
        workSpaceSizeInBytes: int, beta: ScalarLike, yDesc: TensorDescriptor, y: Buffer) -> None:
    """y = alpha * conv(x, w) + beta * y."""
    if not (uses_plans and FORWARD.ran((handle, None, alpha, beta, convDesc, algo, workSpace,
                                        workSpaceSizeInBytes, xDesc, x, wDesc, w, yDesc, y))):
        c_forward(handle, alpha, xDesc, x, wDesc, w, convDesc, algo, workSpace, workSpaceSizeInBytes,
                  beta, yDesc, y)


def cudnnConvolutionBackwardData(
        handle: Handle, alpha: ScalarLike, wDesc: FilterDescriptor, w: Buffer, dyDesc: TensorDescriptor,
        dy: Buffer, convDesc: ConvolutionDescriptor, algo: int, workSpace: Buffer | None,
        workSpaceSizeInBytes: int, beta: ScalarLike, dxDesc: TensorDescriptor, dx: Buffer) -> None:
    """dx = alpha * (the gradient of conv(x, w) by x, given dy) + beta * dx."""
    if not (uses_plans and BACKWARD_DATA.ran((handle, None, alpha, beta, convDesc, algo, workSpace,
                                              workSpaceSizeInBytes, wDesc, w, dyDesc, dy, dxDesc, dx))):
        c_backward_data(handle, alpha, wDesc, w, dyDesc, dy, convDesc, algo, workSpace,
                        workSpaceSizeInBytes, beta, dxDesc, dx)


def cudnnConvolutionBackwardFilter(
        handle: Handle, alpha: ScalarLike, xDesc: TensorDescriptor, x: Buffer, dyDesc: TensorDescriptor,
        dy: Buffer, convDesc: ConvolutionDescriptor, algo: int, workSpace: Buffer | None,
        workSpaceSizeInBytes: int, beta: ScalarLike, dwDesc: FilterDescriptor, dw: Buffer) -> None:
    """dw = alpha * (the gradient of conv(x, w) by w, given dy) + beta * dw."""
    if not (uses_plans and BACKWARD_FILTER.ran((
            handle, None, alpha, beta, convDesc, algo, workSpace, workSpaceSizeInBytes, xDesc, x,
            dyDesc, dy, dwDesc, dw))):
        c_backward_filter(handle, alpha, xDesc, x, dyDesc, dy, convDesc, algo, workSpace,
                          workSpaceSizeInBytes, beta, dwDesc, dw)


def cudnnConvolutionBiasActivationForward(
        handle: Handle, alpha1: ScalarLike, xDesc: TensorDescriptor, x: Buffer, wDesc: FilterDescriptor,
        w: Buffer, convDesc: ConvolutionDescriptor, algo: int, workSpace: Buffer | None,
        workSpaceSizeInBytes: int, alpha2: ScalarLike, zDesc: TensorDescriptor, z: Buffer,
        biasDesc: TensorDescriptor, bias: Buffer, activationDesc: ActivationDescriptor,
        yDesc: TensorDescriptor, y: Buffer) -> None:
    """y = f(alpha1 * conv(x, w) + alpha2 * z + bias), where f is RELU or IDENTITY.

    y may be the memory of z.
    """
    if not (uses_plans and FUSED.ran((
            handle, None, 1.0, 0.0, convDesc, algo, workSpace, workSpaceSizeInBytes, xDesc, x, wDesc, w,
            yDesc, y, biasDesc, bias, zDesc, z, activationDesc, alpha1, alpha2))):
        c_fused(handle, alpha1, xDesc, x, wDesc, w, convDesc, algo, workSpace, workSpaceSizeInBytes,
                alpha2, zDesc, z, biasDesc, bias, activationDesc, yDesc, y)

# cython: boundscheck=False, wraparound=False
"""Checks a pass's arrays as a C call's are checked, and launches the kernel. This is the hot path."""

cimport cython

from cydnn._calls.call cimport Call, begin
from cydnn._calls.extents cimport Snapshot, snapshot_of
from cydnn._calls.functions cimport Function
from cydnn._calls.operands cimport new_result
from cydnn._calls.runners cimport CompiledRunner

from cydnn._calls.failures import as_refusal
from cydnn._calls.families.activation import Activation
from cydnn._calls.families.normalization import check_epsilon, check_running
from cydnn._calls.handles import HandleBase
from cydnn._kernels.launcher import KernelRunner
from cydnn.runtime import devices
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Layout
from cydnn.tuning.batch_norm import programs, tiling
from cydnn.tuning.batch_norm.passes import Channels, Pass, describe
from cydnn.tuning.decisions import LOGGER
from cydnn.tuning.epilogue import IDENTITY
from cydnn.typing import Buffer

# The places of a call's arguments, as in `programs.Arrays` and `programs.Numbers`.
cdef enum:
    X, DY, ADDED, OUT, DZ, MASK, SCALE, BIAS, MEAN, SPREAD, FIRST_KEPT, SECOND_KEPT, ARRAYS
cdef enum:
    EPSILON, ALPHA, BETA, NEW_WEIGHT, OLD_WEIGHT, COEFFICIENT, NUMBERS
cdef enum:
    HANDLE = ARRAYS + COEFFICIENT

# The bits of a variant of the kernel. The device's number is above them.
cdef enum:
    BACKWARD = 1
    ADDS = 2
    ALIGNED = 4
    VARIANTS = 8

cdef Function FORWARD_CALL = Function("the kernel", "", (
    "x", "", "residual", "y", "", "the mask", "scale", "bias", "mean", "variance", "running_mean",
    "running_variance", "epsilon", "alpha", "beta", "momentum", "", "handle"))
cdef Function BACKWARD_CALL = Function("the kernel", "", (
    "x", "dy", "", "dx", "dresidual", "the mask", "scale", "", "mean", "variance", "dscale", "dbias",
    "epsilon", "alpha", "beta", "parameter_alpha", "parameter_beta", "handle"))


@cython.final
cdef class Variant:
    cdef CompiledRunner runner
    cdef Snapshot scratch


@cython.final
cdef class Kernels:
    """The passes over tensors of one packed layout. Each is compiled at its first call.

    Without `training`, the statistics are given, and `spread` is the variance. With it, they are the
    batch's, `spread` is the inverse deviation, and ReLU needs a `mask` of `mask_bytes`. The scale and
    the bias may be None unless `affine`.
    """

    cdef readonly size_t mask_bytes
    cdef Snapshot tensor, parameters
    cdef object cover, activation
    cdef double coefficient
    cdef size_t vector_bytes
    cdef bint training, affine, single, has_one_value
    cdef dict variants

    def __init__(self, x: Layout, parameters: Layout, training: bool,
                 activation: Activation = IDENTITY, affine: bool = True) -> None:
        LOGGER.info("%s runs by our kernel", describe(x, training))
        channels = Channels.of(x, per_activation=parameters.size != x.shape[1])
        self.tensor, self.parameters = snapshot_of(x), snapshot_of(parameters)
        self.training, self.affine, self.single = training, affine, parameters.dtype.itemsize == 4
        self.has_one_value = x.size == parameters.size
        self.activation, self.coefficient = activation, activation.formula[1]
        self.cover, self.variants = tiling.cover_for(channels, training), {}
        self.vector_bytes = self.cover.vector_bytes
        if Pass(training, False, activation=activation).masks:
            self.mask_bytes = self.cover.mask_bytes

    def forward(self, handle: HandleBase, x: Buffer, y: Buffer, scale: Buffer | None,
                bias: Buffer | None, mean: Buffer, spread: Buffer, epsilon: float,
                running_mean: Buffer | None = None, running_variance: Buffer | None = None,
                momentum: float = 0.0, residual: Buffer | None = None, mask: Buffer | None = None,
                alpha: float = 1.0, beta: float = 0.0) -> None:
        """y = activation(alpha * normalised + residual), or with no residual, + beta * y."""
        self.run(begin(FORWARD_CALL, (
            x, None, residual, y, None, mask, scale, bias, mean, spread, running_mean, running_variance,
            epsilon, alpha, beta, momentum, 0.0, handle)), False)

    def backward(self, handle: HandleBase, x: Buffer, dy: Buffer, dx: Buffer, scale: Buffer | None,
                 mean: Buffer, spread: Buffer, epsilon: float, dscale: Buffer, dbias: Buffer,
                 dresidual: Buffer | None = None, mask: Buffer | None = None, alpha: float = 1.0,
                 beta: float = 0.0, parameter_alpha: float = 1.0, parameter_beta: float = 0.0) -> None:
        """The gradients, of which `alpha` and `beta` blend dx."""
        self.run(begin(BACKWARD_CALL, (
            x, dy, None, dx, dresidual, mask, scale, None, mean, spread, dscale, dbias, epsilon, alpha,
            beta, parameter_alpha, parameter_beta, handle)), True)

    cdef int run(self, Call call, bint backward) except -1:
        cdef void* arrays[ARRAYS + 1]
        cdef double numbers[NUMBERS]
        cdef char* scratch = NULL
        cdef int at
        call.on_handle(HANDLE)
        for at in range(COEFFICIENT):
            numbers[at] = call.real(ARRAYS + at, self.single and at != EPSILON)
        numbers[COEFFICIENT], arrays[ARRAYS] = self.coefficient, numbers
        self.take(call, arrays, backward)
        if not numbers[EPSILON] > 0:
            try:
                check_epsilon(numbers[EPSILON])
            except ArgumentError as error:
                raise as_refusal(error) from None
        if not backward:
            numbers[OLD_WEIGHT] = 1 - numbers[NEW_WEIGHT]
            if self.has_one_value or (arrays[FIRST_KEPT] == NULL) != (arrays[SECOND_KEPT] == NULL):
                check_running(self.tensor.layout.shape, self.has_one_value,
                              <size_t> arrays[FIRST_KEPT] or None, <size_t> arrays[SECOND_KEPT] or None)
        if arrays[ADDED] != NULL:
            numbers[BETA] = 1
        elif numbers[BETA] != 0:
            arrays[ADDED] = arrays[OUT]
        cdef Variant variant = self.variant_for(call.device, arrays, backward)
        # It is no workspace, since callers size theirs by what cuDNN asks, which is often nothing.
        if variant.scratch is not None:
            scratch = call.take(new_result(call.handle, variant.scratch), True).data
        if call.dry:
            return 0
        call.settle()
        variant.runner.execute(call, arrays, scratch)
        return call.end()

    cdef int take(self, Call call, void** arrays, bint backward) except -1:
        """Fill in the addresses. `shaped` takes whether an array is written, and whether optional."""
        cdef bint saves = self.training and not backward
        cdef int at
        arrays[X] = call.shaped(X, self.tensor, "x_desc", False, False, 1)
        arrays[DY] = call.shaped(DY, self.tensor, "y_desc", False, not backward, 1)
        arrays[ADDED] = call.shaped(ADDED, self.tensor, "y_desc", False, True, 1)
        arrays[OUT] = call.shaped(OUT, self.tensor, "x_desc" if backward else "y_desc", True, False, 1)
        arrays[DZ] = call.shaped(DZ, self.tensor, "y_desc", True, True, 1)
        arrays[MASK] = call.block(MASK, -1, self.mask_bytes, saves, not self.mask_bytes, 1)
        arrays[SCALE] = call.shaped(SCALE, self.parameters, "bn_desc", False, not self.affine, 1)
        arrays[BIAS] = call.shaped(
            BIAS, self.parameters, "bn_desc", False, backward or not self.affine, 1)
        for at in (MEAN, SPREAD):
            arrays[at] = call.shaped(at, self.parameters, "bn_desc", saves, False, 1)
        for at in (FIRST_KEPT, SECOND_KEPT):
            arrays[at] = call.shaped(at, self.parameters, "bn_desc", True, not backward, 1)
        call.apart(SECOND_KEPT, FIRST_KEPT)
        return 0

    cdef Variant variant_for(self, int device, void** arrays, bint backward):
        cdef size_t addresses = 0
        cdef int at, bits = BACKWARD if backward else 0
        for at in range(MASK):
            addresses |= <size_t> arrays[at]
        if addresses % self.vector_bytes == 0:
            bits |= ALIGNED
        if arrays[ADDED] != NULL:
            bits |= ADDS
        cdef Variant variant = self.variants.get(device * VARIANTS + bits)
        if variant is None:
            work = Pass(self.training, backward, bool(bits & ADDS), self.activation)
            tiles = tiling.tiling_for(self.cover, work, devices.properties(device).multiprocessors)
            program = programs.program(work, tiles, bool(bits & ALIGNED))
            variant = Variant.__new__(Variant)
            variant.runner = KernelRunner(program, device, ARRAYS, varying=NUMBERS)
            variant.scratch = program.scratch
            self.variants[device * VARIANTS + bits] = variant
        return variant

"""The work of `ConvolutionDescriptor.forward_bias_activation`."""

from cydnn._calls.call cimport USE, Call, begin
from cydnn._calls.extents cimport Snapshot, snapshot_of
from cydnn._calls.functions cimport Function
from cydnn._calls.resources cimport Kind
from cydnn.tuning.kept cimport AT_HANDLE, AT_REST, run

from functools import lru_cache
from typing import Any

from cydnn._calls.generated import kinds
from cydnn.descriptors.activation import ActivationDescriptor
from cydnn.runtime.errors import ArgumentError, Error
from cydnn.tuning.epilogue import Epilogue
from cydnn.tuning.fused import FusedConvolutionProblem
from cydnn.tuning.choices import as_choice

# After the arguments that `kept.run` reads. Each array follows its descriptor.
cdef enum:
    AT_SELF = AT_REST
    AT_X = AT_REST + 2
    AT_W = AT_REST + 4
    AT_BIAS = AT_REST + 6
    AT_Y = AT_REST + 8
    AT_Z = AT_REST + 10
    AT_ALPHA1 = AT_REST + 11
    AT_ALPHA2 = AT_REST + 12

cdef Kind CONVOLUTION = kinds.Convolution, TENSOR = kinds.Tensor, FILTER = kinds.Filter
cdef object PROBLEM = FusedConvolutionProblem._in_c_order
cdef Function FUNCTION = Function(
    "ConvolutionDescriptor.forward_bias_activation", "",
    tuple("handle workspace alpha beta self x_desc x w_desc w bias_desc bias y_desc y z_desc z "
          "alpha1 alpha2".split()))


@lru_cache(1024, typed=True)
def _epilogue(activation: Any, alpha1: float, alpha2: float | None) -> Snapshot:
    if not isinstance(activation, tuple):
        activation = ActivationDescriptor("identity" if activation is None else activation).contents
    return snapshot_of(Epilogue(activation, alpha1, alpha2))


cdef tuple describe(Call call, object activation, bint adds):
    """Take the descriptors, and give the key of the problem."""
    call.on_handle(AT_HANDLE)
    call.descriptor(AT_SELF, CONVOLUTION, USE, False)
    call.descriptor(AT_X - 1, TENSOR, USE, False)
    call.descriptor(AT_W - 1, FILTER, USE, False)
    call.descriptor(AT_BIAS - 1, TENSOR, USE, False)
    call.descriptor(AT_Y - 1, TENSOR, USE, False)
    call.descriptor(AT_Z - 1, TENSOR, USE, not adds)
    call.follow(AT_SELF, AT_X - 1)
    cdef bint single = not call.is_wide(AT_Y - 1)
    alpha1, alpha2 = call.real(AT_ALPHA1, single), call.real(AT_ALPHA2, single)
    try:
        if not (activation is None or isinstance(activation, (str, int))):
            activation = kinds.Activation.contents_of(activation, "activation")
        epilogue = _epilogue(activation, alpha1, <object> alpha2 if adds else None)
    except Error as error:
        raise error._within(FUNCTION.name) from None
    return (PROBLEM, epilogue, call.snapshot(AT_SELF), call.snapshot(AT_X - 1), call.snapshot(AT_W - 1),
            call.snapshot(AT_BIAS - 1), call.snapshot((AT_Z if adds else AT_Y) - 1),
            call.snapshot(AT_Y - 1))


def forward(arguments: tuple[Any, ...], activation: Any, algo: Any, deterministic: bool) -> None:
    """Run a kept plan. `arguments` are those that `FUNCTION` names."""
    cdef Call call = begin(FUNCTION, arguments)
    cdef bint adds = arguments[AT_Z] is not None
    cdef void* tensors[5]
    cdef int index
    if not adds and arguments[AT_Z - 1] is not None:
        raise ArgumentError(f"{FUNCTION.name}: z_desc is given, and z is not")
    what = describe(call, activation, adds)
    tensors[3 + adds] = call.tensor(AT_Y, AT_Y - 1, True, False, 1)
    for index in range(3):
        tensors[index] = call.tensor(AT_X + 2 * index, AT_X + 2 * index - 1, False, False, 1)
        call.apart(AT_Y, AT_X + 2 * index)
    if adds:
        tensors[3] = call.tensor(AT_Z, AT_Z - 1, False, False, 1)
        if tensors[3] != tensors[4]:
            call.apart(AT_Y, AT_Z)
    run(call, what, None if algo is None else as_choice(algo), deterministic, tensors, 4 + adds, False)


def problem(arguments: tuple[Any, ...], activation: Any) -> FusedConvolutionProblem:
    """The problem of the same arguments, in which the arrays are None."""
    cdef Call call = begin(FUNCTION, arguments)
    make, *snapshots = describe(call, activation, arguments[AT_Z - 1] is not None)
    try:
        return make(*[snapshot.value for snapshot in snapshots])
    except Error as error:
        raise error._within(FUNCTION.name) from None

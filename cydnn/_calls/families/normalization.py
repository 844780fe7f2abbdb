"""The rules of batch normalisation, and its emulation. Both sets of C names come down to a `Form`."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from cydnn._calls.failures import not_supported
from cydnn._calls.families.activation import MODE as ACTIVATION
from cydnn._calls.families.activation import Activation
from cydnn._calls.families.common import REFERENCE_WORKSPACE as REFERENCE_WORKSPACE
from cydnn._calls.families.common import Array, blend, check_member, check_size
from cydnn._calls.families.layers import FLOATS, check_same_shape, check_types
from cydnn._calls.families.tensor import Tensor
from cydnn._calls.generated import normalization as c
from cydnn._calls.generated import types as t
from cydnn._calls.options import Option
from cydnn.reference import normalization as reference
from cydnn.runtime.arguments import real_type
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Ints

PER_ACTIVATION, SPATIAL, PERSISTENT = t.cudnnBatchNormMode_t
PLAIN, ACTIVATED, ADDED = t.cudnnBatchNormOps_t
MODE = Option("mode", spatial=SPATIAL, per_activation=PER_ACTIVATION, spatial_persistent=PERSISTENT)

MAX_INFERRED = 65535

Pair = tuple[Any, Any]


def check_epsilon(epsilon: float) -> None:
    if not epsilon >= t.CUDNN_BN_MIN_EPSILON:
        raise ArgumentError(f"epsilon must be at least {t.CUDNN_BN_MIN_EPSILON}, not {epsilon}")


def check_pair(name: str, mean: object, variance: object) -> None:
    """Given half of a pair, some kernels write that half and some write neither."""
    if (mean is None) != (variance is None):
        raise ArgumentError(f"the {name} mean and variance must be both given, or both NULL")


def check_running(shape: Ints, has_one_value: bool, mean: object, variance: object) -> None:
    check_pair("running", mean, variance)
    if mean is not None and has_one_value:
        raise ArgumentError(
            f"x {shape} has one value to average over, so the running variance would be NaN"
        )


class Form(NamedTuple):
    """What is averaged over, and what is fused in."""

    mode: int
    ops: int
    activation: Activation | None

    def parameter_shape(self, shape: Ints) -> Ints:
        """The shape of the scale, the bias and the statistics."""
        return (1, shape[1], *(size if self.mode == PER_ACTIVATION else 1 for size in shape[2:]))

    def check(self, x: Tensor, parameters: Tensor, epsilon: float = 0, **others: Tensor | None) -> None:
        """Raise unless the tensors fit together. z or dz counts only if there is an add."""
        tensors = {"x": x}
        for name, tensor in others.items():
            if name not in ("z", "dz") or self.ops == ADDED:
                if tensor is None:
                    raise ArgumentError(f"the fused add needs {name} and its descriptor, not NULL")
                tensors[name] = tensor
        if len(x.shape) not in (4, 5):
            raise ArgumentError(f"x must have 4 or 5 axes, and is {x.shape}; pad with axes of size 1")
        check_same_shape(**tensors)
        check_types("batch normalisation", FLOATS, **tensors)
        dtype = real_type(x.dtype)
        shape = self.parameter_shape(x.shape)
        if (parameters.dtype, parameters.shape) != (dtype, shape):
            raise ArgumentError(
                f"the scale, bias and statistics of {x.dtype} {x.shape} in the {MODE.word(self.mode)} "
                f"mode are {dtype} {shape}, and their descriptor says {parameters.dtype} "
                f"{parameters.shape}; derive it from x's"
            )
        if not parameters.layout.is_packed("NCHW"):
            raise ArgumentError(
                f"the scale must be packed as NCHW, not with strides {parameters.strides}"
            )
        check_epsilon(epsilon)
        if self.ops != PLAIN and (obstacle := self.obstacle(*tensors.values(), forward="y" in others)):
            raise not_supported(
                f"the fused call needs {obstacle}; Handle.batch_norm_training has no such limit"
            )

    def check_inference(self, x: Tensor, parameters: Tensor, epsilon: float, y: Tensor) -> None:
        self.check(x, parameters, epsilon, y=y)
        if x.shape[0] > MAX_INFERRED and self.mode != PER_ACTIVATION:
            raise not_supported(
                f"N is {x.shape[0]}, and inference takes {MAX_INFERRED}; split the batch, or use "
                f"Handle.batch_norm_inference, which has no such limit"
            )

    def obstacle(self, *tensors: Tensor, forward: bool = False) -> str | None:
        """What the fast kernel, which alone fuses, needs and does not get. Swish has no backward."""
        x, function = tensors[0], self.activation and ACTIVATION.word(self.activation.mode)
        takes_swish = forward and self.ops == ACTIVATED
        needs = {
            "the persistent mode": self.mode == PERSISTENT,
            "packed NHWC tensors": all(tensor.layout.is_packed("NHWC") for tensor in tensors),
            "a type other than float64": x.dtype != np.float64,
            "ReLU": self.ops == PLAIN or function == "relu" or (function == "swish" and takes_swish),
            "a multiple of 4 channels": self.ops != ADDED or x.shape[1] % 4 == 0,
        }
        return next((need for need, is_met in needs.items() if not is_met), None)

    def training_size(self, handle: Any, *descriptors: Any) -> int:
        query = c.cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize
        return query(handle, self.mode, self.ops, *descriptors)

    def backward_size(self, handle: Any, *descriptors: Any) -> int:
        query = c.cudnnGetBatchNormalizationBackwardExWorkspaceSize
        return query(handle, self.mode, self.ops, *descriptors)

    def reserve_size(self, handle: Any, *descriptors: Any) -> int:
        query = c.cudnnGetBatchNormalizationTrainingExReserveSpaceSize
        return query(handle, self.mode, self.ops, *descriptors)

    def check_room(
        self, query: Any, workspace: Pair, reserve: int, handle: Any, *descriptors: Any
    ) -> None:
        """cuDNN takes both sizes on trust. `workspace` is its address and its size."""
        x_desc, *_, activation = descriptors
        if workspace[0] is not None or self.ops != PLAIN:
            check_size("the workspace", workspace[1], query(self, handle, *descriptors))
        if self.ops == ADDED:
            check_size("the reserve space", reserve, self.reserve_size(handle, activation, x_desc))

    def check_statistics(self, x: Tensor, saved: Pair, running: Pair = (None, None)) -> None:
        check_pair("saved", *saved)
        check_running(x.shape, x.shape == self.parameter_shape(x.shape), *running)
        if self.ops != PLAIN and saved[0] is None:
            raise not_supported("the fused call needs the saved mean and variance, not NULL")

    def check_alignment(self, x: Tensor, workspace: int | None, data: Any, parameters: Any) -> None:
        """The fast kernel, which needs the workspace, moves up to 4 channels at once."""
        if workspace is None or self._replace(ops=PLAIN).obstacle(x):
            return
        for what, addresses, itemsize in (
            ("tensors", data, x.dtype.itemsize),
            ("parameters", parameters, 4),
        ):
            alignment = math.gcd(x.shape[1], 4) * itemsize
            if odd := [address for address in addresses if address and address % alignment]:
                raise ArgumentError(
                    f"the persistent NHWC kernel needs its {what} aligned to {alignment} bytes, and "
                    f"one is at {odd[0]:#x}; pass a copy, or use the spatial mode (persistent=False)"
                )

    def check_bias(self, bias: int | None) -> None:
        if self.ops == ACTIVATED and bias is None:
            raise ArgumentError("the gradient of the fused activation needs the bias, not NULL")

    def reference_reserve(self, x: Tensor) -> int:
        """As on a GPU, the fused add keeps a bit for each element, which is set where y > 0."""
        return -(-x.layout.size // 8) if self.ops == ADDED else REFERENCE_WORKSPACE

    def train(
        self,
        x: Array,
        y: Array,
        scale: Array,
        bias: Array,
        running: Pair,
        momentum: float,
        saved: Pair,
        epsilon: float,
        scalars: Pair,
        z: Any = None,
        reserve: Any = None,
    ) -> None:
        result, *statistics = reference.training(x, scale, bias, epsilon)
        if running[0] is not None:
            running[0][...], running[1][...] = reference.running(x, *running, momentum)
        if saved[0] is not None:
            saved[0][...], saved[1][...] = statistics
        if self.ops == ADDED:
            result += z.astype(np.float64)
            mask = np.packbits(result > 0)
            reserve[: mask.size] = mask
        blend(y, self.activation.forward(result) if self.activation else result, *scalars)

    def backward(
        self,
        x: Array,
        dy: Array,
        dx: Array,
        scale: Array,
        dparameters: Pair,
        saved: Pair,
        epsilon: float,
        data_scalars: Pair,
        parameter_scalars: Pair,
        bias: Any = None,
        dz: Any = None,
        reserve: Any = None,
    ) -> None:
        if saved[0] is None:
            saved = reference.training(x, scale, scale, epsilon)[1:]
        if self.ops == ADDED:
            dy = np.where(np.unpackbits(reserve, count=x.size).reshape(x.shape), dy, 0)
            dz[...] = dy
        elif self.activation:
            before = scale * (x.astype(np.float64) - saved[0]) * saved[1] + bias
            dy = self.activation.backward(self.activation.forward(before), dy, before)
        by_x, *by_parameters = reference.backward(x, dy, scale, *saved)
        blend(dx, by_x, *data_scalars)
        for out, result in zip(dparameters, by_parameters, strict=True):
            blend(out, result, *parameter_scalars)


def batch_norm(mode: int, ops: int = PLAIN, activation: Activation | None = None) -> Form:
    """From the arguments of a BatchNormalization call."""
    check_member("mode", mode, t.cudnnBatchNormMode_t)
    check_member("bnOps", ops, t.cudnnBatchNormOps_t)
    if ops != PLAIN and activation is None:
        raise ArgumentError("the fused activation needs activationDesc, not NULL")
    return Form(mode, ops, None if ops == PLAIN else activation)


def normalization(
    mode: int,
    algo: int = t.CUDNN_NORM_ALGO_STANDARD,
    ops: int = t.CUDNN_NORM_OPS_NORM,
    activation: Activation | None = None,
    groups: int = 1,
) -> Form:
    """From the arguments of a Normalization call."""
    check_member("mode", mode, t.cudnnNormMode_t)
    check_member("algo", algo, t.cudnnNormAlgo_t)
    check_member("normOps", ops, t.cudnnNormOps_t)
    if groups != 1:
        raise not_supported(f"groupCnt must be 1, not {groups}")
    by_channel = PERSISTENT if algo == t.CUDNN_NORM_ALGO_PERSIST else SPATIAL
    return batch_norm(
        by_channel if mode == t.CUDNN_NORM_PER_CHANNEL else PER_ACTIVATION, int(ops), activation
    )


def check_alike(scale: Tensor, statistics: Tensor) -> None:
    if statistics.layout != scale.layout:
        raise ArgumentError(
            f"normMeanVarDesc must equal the scale's descriptor, {scale.dtype} {scale.shape}, and "
            f"says {statistics.dtype} {statistics.shape}; derive both from x's"
        )


def check_unfused(ops: int) -> None:
    if ops != t.CUDNN_NORM_OPS_NORM:
        raise not_supported(
            "normOps must be CUDNN_NORM_OPS_NORM; Handle.batch_norm_inference adds and activates"
        )


def infer(
    x: Array, y: Array, scale: Array, bias: Array, statistics: Pair, epsilon: float, scalars: Pair
) -> None:
    blend(y, reference.inference(x, scale, bias, *statistics, epsilon), *scalars)

"""Layer, RMS and group normalisation, whose statistics are each sample's own, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

from cydnn._calls.keys import ByValue
from cydnn._calls.operands import operands, result, spec
from cydnn.functional._operation import MAX_RECIPES, Operation, Recipe
from cydnn.runtime.arguments import as_flag, as_int_in, as_number, check_number, format_of, real_type
from cydnn.runtime.errors import ArgumentError, Error
from cydnn.runtime.layouts import Ints, Layout, as_ints
from cydnn.tuning.norms.problem import NormalizationProblem
from cydnn.tuning.plan import Routine
from cydnn.typing import Array, IntsLike, Out

if TYPE_CHECKING:
    from cydnn._calls.extents import Snapshot
    from cydnn.descriptors.handle import Handle
    from cydnn.runtime.arrays import DeviceArray


class _Settings(NamedTuple):
    extent: Any  # the normalised shape, or the number of groups
    eps: float | None
    return_stats: bool = False


class _Call:
    """The dense layouts of a function's arrays, and the routines that run on them."""

    def __init__(self, norm: str, x: Layout, given: Layout | None, settings: _Settings) -> None:
        """`given` is a parameter. In a half-precision model it may have the input's type."""
        self.norm, wide = norm, real_type(x.dtype)
        if norm != "rms":  # which alone has a default for each type
            check_number(settings.eps, "eps")
        self.eps = None if settings.eps is None else as_number(settings.eps, "eps", 0)
        self.groups: int | None = None
        statistic: Ints
        if norm == "group":
            if len(x.shape) < 2:
                raise ArgumentError(f"input must be (N, C, ...), not {x.shape}")
            groups = as_int_in(settings.extent, "num_groups", 1)
            if x.shape[1] % groups:
                raise ArgumentError(f"num_groups {groups} does not divide the channels of {x.shape}")
            self.shape, self.format, self.groups = x.shape, format_of(x), groups
            parameter, statistic = x.shape[1:2], (x.shape[0], groups)
        else:
            parameter = as_ints(settings.extent, "normalized_shape")
            leading = x.shape[: -len(parameter)]
            if not parameter or leading + parameter != x.shape:
                raise ArgumentError(
                    f"normalized_shape must be the last sizes of input {x.shape}, not {parameter}"
                )
            self.shape, self.format = (*leading, math.prod(parameter)), "NCHW"
            statistic = leading + (1,) * len(parameter)
        self.x = Layout.packed(x.dtype, x.shape, self.format)
        self.parameter = Layout.packed(wide if given and given.dtype == wide else x.dtype, parameter)
        self.statistics = [Layout.packed(wide, statistic)] * (1 if norm == "rms" else 2)

    def problem(
        self, direction: str, weight: bool, bias: bool, statistics: bool
    ) -> NormalizationProblem:
        return NormalizationProblem.of(
            self.norm,
            self.shape,
            self.x.dtype,
            self.format,
            groups=self.groups,
            direction=direction,
            epsilon=self.eps,
            weight=weight,
            bias=bias,
            statistics=statistics,
            parameter_dtype=self.parameter.dtype,
        )

    def routine(
        self, layouts: list[Layout], direction: str, weight: bool, bias: bool, statistics: bool
    ) -> Callable[..., None]:
        """A function of a handle and the problem's operands, among which None is passed over."""
        if not self.x.size:
            return lambda *arguments: None
        routine = Routine("the plan", self.problem(direction, weight, bias, statistics), layouts)

        def run(handle: Handle, *arrays: Array | None) -> None:
            routine(handle, *[x for x in arrays if x is not None], deterministic=True)

        return run

    def forward(self, weight: bool, bias: bool, statistics: bool) -> Callable[..., None]:
        layouts = [self.x, *[self.parameter] * (weight + bias), self.x]
        if statistics:
            layouts += self.statistics
        return self.routine(layouts, "forward", weight, bias, statistics)


def _forward(
    norm: str, x: Layout, weight: Layout | None, bias: Layout | None, settings: _Settings
) -> Recipe:
    call, keeps = (
        _Call(norm, x, weight or bias, settings),
        as_flag(settings.return_stats, "return_stats"),
    )
    run = call.forward(weight is not None, bias is not None, keeps)
    outputs = [call.x, *call.statistics] if keeps else [call.x]
    return Recipe(run, [call.x, call.parameter, call.parameter], outputs)


def _backward(
    norm: str,
    x: Layout,
    dy: Layout,
    weight: Layout | None,
    mean: Layout | None,
    invstd: Layout | None,
    settings: _Settings,
) -> Recipe:
    if norm != "rms" and (mean is None) != (invstd is None):
        raise ArgumentError("mean and invstd must be both given, or both None")
    call = _Call(norm, x, weight, settings)
    has_weight, has_bias = weight is not None, weight is not None and norm != "rms"
    inputs = [call.x, call.x, call.parameter] if has_weight else [call.x, call.x]
    outputs = [call.x, *[call.parameter] * (has_weight + has_bias)]
    backward = call.routine(
        [*inputs, *call.statistics, *outputs], "backward", has_weight, has_bias, True
    )
    forward, statistic = call.forward(False, False, True), call.statistics[0]

    def run(handle: Handle, x: Array, dy: Array, weight: Array | None, *others: Array | None) -> None:
        statistics, gradients = others[:2], others[2:]
        if invstd is None:
            statistics = tuple(result(handle, spec(layout)) for layout in call.statistics)
            forward(handle, x, gradients[0], *statistics)
        backward(handle, dy, x, weight, *statistics, *gradients)

    return Recipe(run, [call.x, call.x, call.parameter, statistic, statistic], outputs)


class _Direct(Operation):
    """Plans take any address, so arrays of the right layouts skip the search for what to copy.

    A small norm's host time is longer than its kernel's, and that search would be much of it.
    """

    def __init__(
        self, name: str, describe: Callable[..., Recipe], required: str, optional: str
    ) -> None:
        super().__init__(name, describe, required, optional, _Settings)
        self.shortcuts = ByValue(self._shortcut, MAX_RECIPES)

    def _shortcut(
        self, snapshots: tuple[Any, ...], settings: tuple[Any, ...]
    ) -> tuple[Callable[..., object], list[Snapshot]]:
        """What to run, and the layouts of its results: none if the shortcut does not apply."""
        recipe, inputs, outputs, is_empty = self.prepared(snapshots, settings)
        applies = not is_empty and snapshots[-1] is None and all(slot.fits for slot in inputs if slot)
        return recipe.run, [slot.dense for slot in outputs] if applies else []

    def results(
        self,
        handle: Handle | None,
        out: Array | None,
        arrays: tuple[Array | None, ...],
        settings: tuple[object, ...],
    ) -> tuple[Any, ...]:
        found = operands(self.name, handle, self.names, *arrays, out)
        try:
            run, layouts = self.shortcuts(found[1:], settings)
            if layouts:
                results = [result(found[0], layout) for layout in layouts]
                run(found[0], *arrays, *results)
                return tuple(results)
        except Error as error:
            raise error._within(self.name) from None
        return self(handle, out, arrays, settings)


def _operations(norm: str) -> tuple[_Direct, _Direct]:
    """Those of RMS norm get None for the bias and the mean."""
    name, saved = f"{norm}_norm", "weight mean invstd"
    return (
        _Direct(name, partial(_forward, norm), "input", "weight bias"),
        _Direct(f"{name}_backward", partial(_backward, norm), "input grad_output", saved),
    )


_LAYER, _LAYER_BACKWARD = _operations("layer")
_RMS, _RMS_BACKWARD = _operations("rms")
_GROUP, _GROUP_BACKWARD = _operations("group")


@overload
def layer_norm(
    input: Array,
    normalized_shape: IntsLike,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    return_stats: Literal[False] = False,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out: ...
@overload
def layer_norm(
    input: Array,
    normalized_shape: IntsLike,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    return_stats: Literal[True],
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray, DeviceArray]: ...
@overload
def layer_norm(
    input: Array,
    normalized_shape: IntsLike,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    return_stats: bool,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out | tuple[Out, DeviceArray, DeviceArray]: ...
def layer_norm(
    input: Array,
    normalized_shape: IntsLike,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    return_stats: bool = False,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out | tuple[Out, DeviceArray, DeviceArray]:
    """weight * (input - mean) / sqrt(variance + eps) + bias, by the statistics of the last axes.

    The variance is the biased one.

    Parameters
    ----------
    normalized_shape
        The sizes of the last axes, which the statistics cover. An int stands for the last axis alone.
    weight, bias
        Arrays of that shape, by default ones and zeros.
    return_stats
        Whether to return (output, mean, 1 / sqrt(variance + eps)). In the last two, the normalised axes
        have the size 1.
    """
    settings = normalized_shape, eps, return_stats
    results = _LAYER.results(handle, out, (input, weight, bias), settings)
    output: Out = results[0]
    return results if return_stats else output


def layer_norm_backward(
    grad_output: Array,
    input: Array,
    normalized_shape: IntsLike,
    weight: Array | None = None,
    mean: Array | None = None,
    invstd: Array | None = None,
    eps: float = 1e-5,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray | None, DeviceArray | None]:
    """The gradients of `layer_norm` by its input, weight and bias. With no weight, two are None.

    Parameters
    ----------
    normalized_shape, weight
        These are as in the forward pass.
    mean, invstd
        What `return_stats` gave. Without them, they are computed again.
    """
    arrays = input, grad_output, weight, mean, invstd
    gradients = _LAYER_BACKWARD.results(handle, out, arrays, (normalized_shape, eps))
    return (gradients[0], None, None) if weight is None else gradients


@overload
def rms_norm(
    input: Array,
    normalized_shape: IntsLike,
    weight: Array | None = None,
    eps: float | None = None,
    *,
    return_stats: Literal[False] = False,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out: ...
@overload
def rms_norm(
    input: Array,
    normalized_shape: IntsLike,
    weight: Array | None = None,
    eps: float | None = None,
    *,
    return_stats: Literal[True],
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray]: ...
@overload
def rms_norm(
    input: Array,
    normalized_shape: IntsLike,
    weight: Array | None = None,
    eps: float | None = None,
    *,
    return_stats: bool,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out | tuple[Out, DeviceArray]: ...
def rms_norm(
    input: Array,
    normalized_shape: IntsLike,
    weight: Array | None = None,
    eps: float | None = None,
    *,
    return_stats: bool = False,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out | tuple[Out, DeviceArray]:
    """weight * input / sqrt(mean(input^2) + eps), by the mean over the last axes.

    Parameters
    ----------
    normalized_shape
        The sizes of the last axes, which the statistics cover. An int stands for the last axis alone.
    weight
        An array of that shape, by default ones.
    eps
        By default it is the machine epsilon of float32, or for such an input, of float64.
    return_stats
        Whether to return (output, 1 / that root), for `rms_norm_backward`.
    """
    settings = normalized_shape, eps, return_stats
    results = _RMS.results(handle, out, (input, weight, None), settings)
    output: Out = results[0]
    return results if return_stats else output


def rms_norm_backward(
    grad_output: Array,
    input: Array,
    normalized_shape: IntsLike,
    weight: Array | None = None,
    invstd: Array | None = None,
    eps: float | None = None,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray | None]:
    """The gradients of `rms_norm` by its input and its weight. With no weight, the second is None.

    Parameters
    ----------
    normalized_shape, weight, eps
        These are as in the forward pass.
    invstd
        What `return_stats` gave. Without it, it is computed again.
    """
    arrays = input, grad_output, weight, None, invstd
    gradients = _RMS_BACKWARD.results(handle, out, arrays, (normalized_shape, eps))
    return (gradients[0], None) if weight is None else gradients


@overload
def group_norm(
    input: Array,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    return_stats: Literal[False] = False,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out: ...
@overload
def group_norm(
    input: Array,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    return_stats: Literal[True],
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray, DeviceArray]: ...
@overload
def group_norm(
    input: Array,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    return_stats: bool,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out | tuple[Out, DeviceArray, DeviceArray]: ...
def group_norm(
    input: Array,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    return_stats: bool = False,
    out: Out | None = None,
    handle: Handle | None = None,
) -> Out | tuple[Out, DeviceArray, DeviceArray]:
    """weight * (input - mean) / sqrt(variance + eps) + bias, for each group of an image's channels.

    The input is (N, C, ...). The variance is the biased one.

    Parameters
    ----------
    num_groups
        The number of groups, which divides C. With C groups it is instance normalisation.
    weight, bias
        Arrays (C,), by default ones and zeros.
    return_stats
        Whether to return (output, mean, 1 / sqrt(variance + eps)), the last two as (N, num_groups).
    """
    settings = num_groups, eps, return_stats
    results = _GROUP.results(handle, out, (input, weight, bias), settings)
    output: Out = results[0]
    return results if return_stats else output


def group_norm_backward(
    grad_output: Array,
    input: Array,
    num_groups: int,
    weight: Array | None = None,
    mean: Array | None = None,
    invstd: Array | None = None,
    eps: float = 1e-5,
    *,
    out: Out | None = None,
    handle: Handle | None = None,
) -> tuple[Out, DeviceArray | None, DeviceArray | None]:
    """The gradients of `group_norm` by its input, weight and bias. With no weight, two are None.

    Parameters
    ----------
    num_groups, weight
        These are as in the forward pass.
    mean, invstd
        What `return_stats` gave. Without them, they are computed again.
    """
    arrays = input, grad_output, weight, mean, invstd
    gradients = _GROUP_BACKWARD.results(handle, out, arrays, (num_groups, eps))
    return (gradients[0], None, None) if weight is None else gradients

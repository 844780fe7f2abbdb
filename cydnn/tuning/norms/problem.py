"""`NormalizationProblem`: its arrays, its graph, and its ways."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from cydnn._backend.engines import Engine
from cydnn._backend.operations import Normalize, NormalizeBackward
from cydnn._backend.symbolic import Tensor, apply
from cydnn._calls.failures import not_supported
from cydnn._calls.families.layers import FLOATS
from cydnn._calls.generated import types as t
from cydnn._kernels.packing import VECTOR_BYTES
from cydnn.reference import norms as reference
from cydnn.runtime.arguments import as_flag, as_int_in, as_number, check_choice, real_type
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.dtypes import as_dtype
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError
from cydnn.runtime.layouts import Ints, Layout, as_format, as_shape
from cydnn.tuning.choices import Choice, OwnKernel, Record
from cydnn.tuning.graph import GraphProblem, check_unscaled
from cydnn.tuning.keys import picked, unusual
from cydnn.tuning.norms import batch, kernels
from cydnn.tuning.problems import Problem
from cydnn.tuning.scratch import Operand, Sample
from cydnn.tuning.ways import Runner, Terms, Way
from cydnn.typing import DTypeLike, Format, IntsLike

if TYPE_CHECKING:
    from cydnn import Handle

NORMS = "layer", "rms", "group", "batch"
EPSILON = 1e-5
_BY_ROWS, _BY_CHANNELS = OwnKernel("norm by rows"), OwnKernel("norm by channels")
_BATCH_NORM = OwnKernel("batch norm")
_BUILDERS: dict[OwnKernel, Callable[[NormalizationProblem, int, bool], Runner]] = {
    _BY_ROWS: kernels.by_rows,
    _BY_CHANNELS: kernels.by_channels,
    _BATCH_NORM: batch.BatchNormRunner,
}
_WHOLE, _STATISTICS = ("x", "y", "dy", "dx"), ("mean", "invstd")


class Geometry(NamedTuple):
    """A view of x in which statistics are means over some axes, and parameters are shared by others."""

    shape: Ints
    strides: Ints
    averaged: Ints
    shared: Ints

    @property
    def statistic(self) -> Ints:
        return self._with_ones(self.averaged)

    @property
    def parameter(self) -> Ints:
        return self._with_ones(self.shared)

    def _with_ones(self, axes: Ints) -> Ints:
        return tuple(1 if axis in axes else size for axis, size in enumerate(self.shape))


@dataclass(frozen=True)
class NormalizationProblem(Problem):
    """y = weight * (x - mean) * invstd + bias by x's own statistics, or its gradients.

    Make one with `of`. Forward takes x, weight and bias, and writes y, mean and invstd. Backward takes
    dy, x, weight, mean and invstd, and writes dx, dweight and dbias. `operands` names those that a
    problem has.

    Parameters
    ----------
    norm
        "layer" or "rms" over the last axis, or "group" or "batch" of (N, C, ...). "rms" takes the mean
        to be 0.
    input
        The shape of x.
    format
        "NCHW", or for "group" and "batch" also "NHWC".
    groups
        The number of groups, which divides C. "group" needs it, and no other norm takes it.
    direction
        "forward" or "backward".
    epsilon
        A small number that is added to the variance.
    weight, bias
        Whether there is a weight, and a bias.
    statistics
        Whether the forward pass writes the mean and invstd, as "batch" always does. They are float64 if
        x is, and else float32.
    parameter_dtype
        The type of the weight and the bias: that of x, or that of the statistics.
    """

    norm: str
    input: Ints
    dtype: str
    format: str
    groups: int | None
    direction: str
    epsilon: float
    weight: bool
    bias: bool
    statistics: bool
    parameter_dtype: str
    _kind = "NormalizationProblem"

    @classmethod
    def of(
        cls,
        norm: str,
        input: IntsLike,
        dtype: DTypeLike = "float32",
        format: Format = "NCHW",
        *,
        groups: int | None = None,
        direction: str = "forward",
        epsilon: float | None = None,
        weight: bool = True,
        bias: bool | None = None,
        statistics: bool = False,
        parameter_dtype: DTypeLike | None = None,
    ) -> Self:
        """Check the settings, which the class describes, and fill in their defaults.

        Parameters
        ----------
        epsilon
            By default it is 1e-5, and for "rms" the machine epsilon of the statistics' type.
        bias
            By default there is one if there is a weight, except for "rms".
        parameter_dtype
            By default it is the type of x, and for "batch" that of the statistics.
        """
        check_choice(norm, "norm", NORMS)
        check_choice(direction, "direction", ("forward", "backward"))
        shape, name = as_shape(input), as_dtype(dtype).name
        if name not in FLOATS:
            raise ArgumentTypeError(f"dtype must be one of {', '.join(FLOATS)}, not {name}")
        has_channels = norm in ("group", "batch")
        if len(shape) < 1 + has_channels or 0 in shape:
            wanted = "(N, C, ...)" if has_channels else "(..., features)"
            raise ArgumentError(f"input must be {wanted} with no size of 0, not {shape}")
        if as_format(format) != "NCHW" and not has_channels:
            raise ArgumentError(f"{norm} norm is over the last axis of a row-major array, not {format}")

        wide = real_type(name)
        parameters = _usual_parameters(norm, name) if parameter_dtype is None else parameter_dtype
        if (parameters := as_dtype(parameters).name) not in (name, wide.name):
            allowed = " or ".join(dict.fromkeys((name, wide.name)))
            raise ArgumentTypeError(f"the weight and bias must be {allowed}, not {parameters}")
        has_weight, is_backward = as_flag(weight, "weight"), direction == "backward"
        has_bias = has_weight and norm != "rms" if bias is None else as_flag(bias, "bias")
        if is_backward and has_bias and not has_weight:
            raise ArgumentError("the gradient of a bias comes only with that of a weight")
        usual = _usual_epsilon(norm, name)
        epsilon = usual if epsilon is None else as_number(epsilon, "epsilon", 0)
        return cls(
            norm,
            shape,
            name,
            Layout.packed(name, shape, as_format(format)).format or "NCHW",
            _checked_groups(norm, groups, shape),
            direction,
            usual if is_backward else epsilon,  # which the statistics already hold
            has_weight,
            has_bias,
            as_flag(statistics, "statistics") or is_backward or norm == "batch",
            parameters if has_weight or has_bias else _usual_parameters(norm, name),
        )

    def __str__(self) -> str:
        words = [f"{self.norm} norm {self.direction} {'x'.join(map(str, self.input))} {self.dtype}"]
        if self.norm in ("group", "batch"):
            words.append(self.format)
        for name, value in self._unusual.items():
            words.append(
                name if value is True else f"no {name}" if value is False else f"{name} {value}"
            )
        return " ".join(words)

    @property
    def _unusual(self) -> Record:
        return unusual(
            {
                "groups": (self.groups, None),
                "epsilon": (self.epsilon, _usual_epsilon(self.norm, self.dtype)),
                "weight": (self.weight, True),
                "bias": (self.bias, self.weight and self.norm != "rms"),
                "statistics": (self.statistics, self.direction == "backward" or self.norm == "batch"),
                "parameter_dtype": (self.parameter_dtype, _usual_parameters(self.norm, self.dtype)),
            }
        )

    def _key(self) -> Record:
        names = "norm input dtype format groups direction epsilon weight bias statistics"
        return picked(self, f"{names} parameter_dtype")

    def _keywords(self) -> Record:
        names = "norm", "input", "dtype", "format", "direction"
        return {name: getattr(self, name) for name in names} | self._unusual

    @property
    def flops(self) -> int:
        """0, since its speed is that of memory."""
        return 0

    @cached_property
    def _geometry(self) -> Geometry:
        if self.norm in ("layer", "rms"):
            features = self.input[-1]
            return Geometry((math.prod(self.input[:-1]), features), (features, 1), (1,), (0,))
        (images, channels), pixels = self.input[:2], math.prod(self.input[2:])
        image = channels * pixels
        channel, pixel = (1, channels) if self.format == "NHWC" else (pixels, 1)
        if self.groups is None:
            return Geometry((images, channels, pixels), (image, channel, pixel), (0, 2), (0, 2))
        members = channels // self.groups
        shape = images, self.groups, members, pixels
        return Geometry(shape, (image, members * channel, channel, pixel), (2, 3), (0, 3))

    @property
    def _statistic(self) -> Layout:
        if self.norm in ("layer", "rms"):
            shape = *self.input[:-1], 1
        else:
            shape = self.input[1:2] if self.groups is None else (self.input[0], self.groups)
        return Layout.packed(real_type(self.dtype), shape)

    @cached_property
    def _operands(self) -> tuple[Operand, ...]:
        is_forward = self.direction == "forward"
        inputs = "x weight bias" if is_forward else "dy x weight mean invstd"
        outputs = "y mean invstd" if is_forward else "dx dweight dbias"
        present = {"weight": self.weight, "dweight": self.weight, "bias": self.bias, "dbias": self.bias}
        present |= {"mean": self.statistics and self.norm != "rms", "invstd": self.statistics}
        layouts = dict.fromkeys(_WHOLE, Layout.packed(self.dtype, self.input, self.format))
        layouts |= dict.fromkeys(_STATISTICS, self._statistic)
        parameter = Layout.packed(self.parameter_dtype, (math.prod(self._geometry.parameter),))
        return tuple(
            Operand(
                name, layouts.get(name, parameter), written, fill=(0.5 if name == "invstd" else -1, 1)
            )
            for names, written in ((inputs, False), (outputs, True))
            for name in names.split()
            if present.get(name, True)
        )

    def _viewed(self, geometry: Geometry) -> dict[str, Layout]:
        """Each operand's memory, with the geometry's axes."""
        views = {}
        for name, (dtype, _, _) in zip(self.operands, self.layouts, strict=True):
            small = geometry.statistic if name in _STATISTICS else geometry.parameter
            whole = Layout(dtype, geometry.shape, geometry.strides)
            views[name] = whole if name in _WHOLE else Layout.packed(dtype, small)
        return views

    @cached_property
    def _graph(self) -> GraphProblem | None:
        """The problem for cuDNN, if it has parameters, several values to a mean, and no true groups."""
        is_forward, geometry, norm = self.direction == "forward", self._geometry, self.norm
        if not self.weight or (norm != "rms" and not self.bias):
            return None
        if geometry.statistic == geometry.shape or (norm == "group" and self.groups != self.input[1]):
            return None
        if norm in ("group", "batch"):
            if self.parameter_dtype != self._statistic.dtype.name:
                return None
            shape = *self.input[:2], math.prod(self.input[2:-1]), math.prod(self.input[2:][-1:])
            strides = Layout.packed(self.dtype, shape, self.format).strides
            geometry = Geometry(shape, strides, (0, 2, 3) if norm == "batch" else (2, 3), (0, 2, 3))
            norm = "batch" if norm == "batch" else "instance"
        views = self._viewed(geometry)
        tensors = {
            name: Tensor(layout.shape, layout.dtype, strides=layout.strides, name=name)
            for name, layout in views.items()
        }
        if is_forward:
            given = map(tensors.get, ("x", "weight", "bias"))
            results, names = apply(Normalize(norm), *given, self.epsilon), ("y", "mean", "invstd")
        else:
            given = map(tensors.get, ("dy", "x", "weight", "mean", "invstd"))
            results, names = apply(NormalizeBackward(norm), *given), ("dx", "dweight", "dbias")
        outputs = [
            result.set(views[name].dtype, strides=views[name].strides, name=name)
            for name, result in zip(names, results, strict=True)
            if name in views
        ]
        return GraphProblem.of([tensors[x.name] for x in self._operands if not x.written], outputs)

    def _definition(self, terms: Terms) -> GraphProblem:
        if self._graph is None:
            raise not_supported("cuDNN has no engine for it")
        return self._graph

    @property
    def _kernels(self) -> tuple[OwnKernel, ...]:
        """Ours, the likelier first."""
        if self.norm == "batch" and batch.takes(self):
            return _BATCH_NORM, _BY_ROWS
        if self.norm != "group":
            return (_BY_ROWS,)
        # By rows, backward reads x and dy once more, and a group's channels make short vectors in NHWC.
        has_pixels = math.prod(self.input[2:]) > 1
        if has_pixels and (self.direction == "backward" or self.format == "NHWC"):
            return _BY_CHANNELS, _BY_ROWS
        return _BY_ROWS, _BY_CHANNELS

    def _ways(self, handle: Handle, terms: Terms) -> Iterator[Way]:
        """Ours come first, since they compile sooner and need no trial."""
        for choice in self._kernels:
            yield self._way(handle, terms, choice)
        if self._graph is not None:
            yield from map(_doubted, self._graph._ways(handle, terms))

    def _way(self, handle: Handle, terms: Terms, choice: Choice | int) -> Way:
        check_unscaled(terms)
        if isinstance(choice, Engine):
            return _doubted(self._definition(terms)._way(handle, terms, choice))
        if not isinstance(choice, OwnKernel) or choice not in self._kernels:
            ours = " or the ".join(map(str, self._kernels))
            raise ArgumentTypeError(f"it runs by an Engine or the {ours}, not by {choice!r}")
        aligned = terms.alignment >= VECTOR_BYTES
        build = partial(_BUILDERS[choice], self, handle.stream._ordinal, aligned)
        return Way(choice, t.CUDNN_FMA_MATH, (), build)

    def _samples(self, inputs: Sequence[DeviceArray]) -> list[Sample]:
        """Each output, whole."""
        views, axes = self._viewed(self._geometry), self._geometry.averaged
        given: dict[str, Any] = {"weight": np.ones(self._geometry.parameter)}
        for name, array in zip(self.operands, inputs, strict=False):
            given[name] = array.to_host().astype(np.float64).reshape(views[name].shape)
        x, weight = given["x"], given["weight"]
        if self.direction == "forward":
            names, centred = ("y", "mean", "invstd"), self.norm != "rms"
            values = reference.forward(
                x, weight, given.get("bias"), axes, self.epsilon, centred=centred
            )
        else:
            names, statistics = ("dx", "dweight", "dbias"), (given.get("mean"), given["invstd"])
            values = reference.backward(given["dy"], x, weight, *statistics, axes)
        results = dict(zip(names, values, strict=True))
        return [
            Sample((), results[output.name].reshape(output.layout.shape), number)
            for number, output in enumerate(self._operands[len(inputs) :])
        ]


def _doubted(way: Way) -> Way:
    """Even a precompiled engine has a trial, since a win makes it serve `functional`."""
    needs_note = {"runtime_compilation", "doubted", "reference"}.isdisjoint(way.notes)
    return way._replace(notes=(*way.notes, "doubted")) if needs_note else way


def _usual_epsilon(norm: str, dtype: str) -> float:
    return float(np.finfo(real_type(dtype)).eps) if norm == "rms" else EPSILON


def _usual_parameters(norm: str, dtype: str) -> str:
    return real_type(dtype).name if norm == "batch" else dtype


def _checked_groups(norm: str, groups: int | None, shape: Ints) -> int | None:
    if (groups is None) == (norm == "group"):
        raise ArgumentError("group norm needs groups, and no other norm takes them")
    if groups is None:
        return None
    groups = as_int_in(groups, "groups", 1)
    if shape[1] % groups:
        raise ArgumentError(f"{groups} groups do not divide the {shape[1]} channels of {shape}")
    return groups

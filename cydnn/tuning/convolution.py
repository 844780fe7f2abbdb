"""A convolution as a value, and the ways to run it."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Self, TypedDict

from cydnn._backend import tensors
from cydnn._backend.engines import Configuration, Engine, LoweredGraph
from cydnn._backend.operations import Convolve
from cydnn._calls.failures import not_supported
from cydnn._calls.families.convolution import MODE, Convolution
from cydnn._calls.families.convolve import DIRECTIONS, Direction
from cydnn._calls.families.filter import Filter
from cydnn._calls.families.tensor import Tensor, check_count, check_shape
from cydnn._calls.generated import kinds
from cydnn._calls.generated import types as t
from cydnn._calls.options import DATA_TYPE, MATH_TYPE, DataTypeLike, FormatLike, MathTypeLike
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, NotSupportedError
from cydnn.tuning import defaults, errata, products
from cydnn.tuning.choices import Algorithm, Choice, Cublas, OwnKernel, Record, Repacked, Rewritten
from cydnn.tuning.decisions import passing_over
from cydnn.tuning.engines import SAFE_ALIGNMENT, engine_way, forbids, on_copies
from cydnn.tuning.graph import GraphProblem, Node
from cydnn.tuning.kernels import KERNELS, kernels_named
from cydnn.tuning.keys import picked, unusual
from cydnn.tuning.problems import Problem
from cydnn.tuning.rewrites.equals import FLIPPING, Equal, equal_of
from cydnn.tuning.rewrites.mending import mending
from cydnn.tuning.rewrites.splitting import SPLITTING, Split, required
from cydnn.tuning.rewrites.staging import Staged, Staging
from cydnn.tuning.rewrites.summing import with_beta
from cydnn.tuning.scratch import Operand, Sample
from cydnn.tuning.ways import REFUSALS, TOLERANCES, Terms, Way
from cydnn.typing import ConvolutionMode, IntsLike

if TYPE_CHECKING:
    from cydnn import Handle

INNER_WAYS = 6  # how many of an equal problem's engines a search tries
_WHOLE_CHECK_FLOPS = 2e8


class ConvolutionSettings(TypedDict, total=False):
    """The keywords of `ConvolutionProblem.of`, but for the direction."""

    padding: IntsLike
    stride: IntsLike
    dilation: IntsLike
    groups: int
    mode: ConvolutionMode | t.cudnnConvolutionMode_t
    compute_type: DataTypeLike | None
    math_type: MathTypeLike
    filter_format: FormatLike | None


@dataclass(frozen=True)
class ConvolutionProblem(Problem):
    """One direction of a convolution, with its tensors. Make one with `of`.

    It needs no descriptors, so it also takes tensors of 2^31 elements and more.

    Parameters
    ----------
    direction
        "forward", "backward_data" or "backward_filter".
    conv
        The settings, as the `contents` of a `ConvolutionDescriptor`.
    x, w, y
        The input, the filters and the output of the forward pass, each as a descriptor's `contents`.
    """

    direction: str
    conv: Convolution
    x: Tensor
    w: Filter
    y: Tensor
    _kind = "ConvolutionProblem"

    def __post_init__(self) -> None:
        if not isinstance(self.direction, str) or self.direction not in DIRECTIONS:
            raise ArgumentError(
                f"direction must be one of {', '.join(DIRECTIONS)}, not {self.direction!r}"
            )
        self.conv.check(self.x, self.w, self.y)
        if self.layouts[-1].overlaps:
            raise ArgumentError(f"the elements of {self.operands[-1]} overlap: {self.layouts[-1]}")

    @classmethod
    def of(
        cls,
        input: IntsLike,
        filter: IntsLike,
        dtype: DataTypeLike = "float32",
        format: FormatLike | None = None,
        *,
        direction: str = "forward",
        padding: IntsLike = 0,
        stride: IntsLike = 1,
        dilation: IntsLike = 1,
        groups: int = 1,
        mode: ConvolutionMode | t.cudnnConvolutionMode_t = "cross_correlation",
        compute_type: DataTypeLike | None = None,
        math_type: MathTypeLike = "default",
        filter_format: FormatLike | None = None,
    ) -> Self:
        """The problem for packed tensors of these shapes.

        Parameters
        ----------
        input, filter
            The shapes (N, C, spatial) of x and (K, C / groups, window) of w, in any direction.
        format
            That of the tensors: "NCHW", which is the default, or "NHWC".
        direction
            "forward", "backward_data" or "backward_filter".
        padding, stride, dilation, groups, mode, compute_type, math_type
            These are as in `ConvolutionDescriptor`, except that ints are summed in int32 by default.
        filter_format
            That of the filters, by default `format`.
        """
        x = Tensor.of(input, dtype, format)
        w = Filter.of(filter, dtype, format if filter_format is None else filter_format)
        check_shape(x.shape, 3)
        check_shape(w.shape, 3)
        if compute_type is None:
            compute_type = cls._usual_compute_type(x.dtype.name)
        settings = padding, stride, dilation, groups, mode, compute_type, math_type
        conv = Convolution.of(*settings, len(x.shape) - 2)
        return cls(direction, conv, x, w, Tensor.of(conv.output_shape(x.shape, w.shape), dtype, format))

    @staticmethod
    def _usual_compute_type(dtype: str) -> str:
        """The type of the sums where none is given."""
        return "float64" if dtype == "float64" else "int32" if "int" in dtype else "float32"

    @classmethod
    def _in_c_order(cls, direction: str, conv: Convolution, *operands: Tensor | Filter) -> Self:
        """From the contents of the two inputs' descriptors, and then the output's."""
        by_role: dict[str, Any] = dict(zip(DIRECTIONS[direction].roles, operands, strict=True))
        return cls(direction, conv, **by_role)

    def __str__(self) -> str:
        def size(values: Sequence[int]) -> str:
            return "x".join(map(str, values))

        conv, formats = self.conv, [part.format_name or "strided" for part in (self.x, self.w, self.y)]
        words = [self.direction, size(self.x.shape), "*", size(self.w.shape)]
        for name, usual in ("padding", 0), ("stride", 1), ("dilation", 1):
            values = getattr(conv, name)
            if set(values) != {usual}:
                words += [name, size(values if len(set(values)) > 1 else values[:1])]
        if conv.groups > 1:
            words.append(f"groups {conv.groups}")
        if conv.mode == t.CUDNN_CONVOLUTION:
            words.append(MODE.word(conv.mode))
        words += [DATA_TYPE.word(self.x.data_type), "/".join(dict.fromkeys(formats))]
        return " ".join([*words, MATH_TYPE.word(conv.math_type)] if conv.math_type else words)

    def _key(self) -> Record:
        return picked(self, "direction conv x w y")

    def _keywords(self) -> Record:
        conv, dtype, filter_format = self.conv, DATA_TYPE.word(self.x.data_type), self.w.format_name
        alike = self.x.lanes > 1 or self.x == self.x.packed(filter_format)
        format = filter_format if alike else self.x.format_name
        rare = {
            "filter_format": (filter_format, format),
            "mode": (MODE.word(conv.mode), "cross_correlation"),
            "compute_type": (DATA_TYPE.word(conv.compute_type), self._usual_compute_type(dtype)),
            "math_type": (MATH_TYPE.word(conv.math_type), "default"),
        }
        return {
            "input": self.x.shape,
            "filter": self.w.shape,
            **{name: getattr(conv, name) for name in ("padding", "stride", "dilation", "groups")},
            "dtype": dtype,
            "format": format,
            "direction": self.direction,
            **unusual(rare),
        }

    @property
    def _calls(self) -> Direction:
        return DIRECTIONS[self.direction]

    @property
    def _operands(self) -> tuple[Operand, ...]:
        a, b, output = (Operand(name, getattr(self, name[-1]).layout) for name in self._calls.operands)
        return a, b, output._replace(written=True)

    @property
    def flops(self) -> int:
        """The multiplications and additions of the direct method."""
        return 2 * math.prod(self.y.shape) * math.prod(self.w.shape[1:])

    @property
    def tolerance(self) -> float:
        """The relative error past which a result is wrong, and not merely rounded."""
        half_sums = self.conv.compute_type == t.CUDNN_DATA_HALF
        return 1e-1 if half_sums else TOLERANCES.get(self.layouts[-1].dtype.name, 1e-2)

    def _ways(self, handle: Handle, terms: Terms) -> Iterator[Way]:
        """Those of each source in turn. The reference device has only its legacy algorithm."""
        if terms.alignment < SAFE_ALIGNMENT:
            for way in self._ways(handle, terms.aligned):
                yield on_copies(way, terms, self.layouts, self.layouts)
            return
        if split := Split.of(self):
            yield from split.ways(handle, terms)
        only_legacy = handle.device == "cpu" or self.x.lanes > 1
        for source in [defaults.LEGACY] if only_legacy else defaults.order(self):
            yield from self._ways_from(source, handle, terms)

    def _ways_from(self, source: str, handle: Handle, terms: Terms) -> Iterator[Way]:
        if source == defaults.ENGINES:
            with passing_over("cuDNN's engines", self):
                graph = self._graph(handle, terms)
                for configuration in graph.suggestions():
                    yield self._engine(handle, graph, configuration)
        elif source == defaults.LEGACY:
            with passing_over("the legacy algorithms", self, logging.INFO):
                trials = self._calls.trials(handle, self._descriptors(), terms.workspace_limit)
                for algo, math_type in trials:
                    yield self._legacy(handle, terms, Algorithm(algo, math_type))
        elif source in KERNELS:
            yield from KERNELS[source].ways(handle, self, terms)
        elif source == defaults.CUBLAS:
            if products.product_of(self):
                yield products.way(handle, self, terms, products.usual_choice(self))
        elif equal := equal_of(self, source):
            staging = self._staging(source, equal)
            for way in equal.problem._inner_ways(handle, terms, may_nest=source == FLIPPING):
                yield staging.way(handle, terms, way)

    def _inner_ways(self, handle: Handle, terms: Terms, may_nest: bool) -> Iterator[Way]:
        """The likeliest ways of a problem that a rewrite gave."""
        allowed = defaults.CUBLAS, defaults.ENGINES, *(defaults.favourites(self) if may_nest else ())
        for source in defaults.order(self):
            if source in allowed:
                ways = (way for way in self._ways_from(source, handle, terms) if way.suits(terms))
                yield from islice(ways, INNER_WAYS)

    def _staging(self, rewrite: str, equal: Equal) -> Staging:
        places = {role: number for number, role in enumerate(self._calls.roles)}
        operands = [
            Staged(places[equal.roles[role]], equal.remaps.get(role))
            for role in equal.problem._calls.roles
        ]
        if not equal.spread:
            return Staging(rewrite, operands)
        mended = (0, 1, 2) if self.direction == "forward" else (1, 0, 2)
        return Staging(rewrite, operands, partial(mending, self, equal.spread), mended)

    def _last_resorts(self, handle: Handle, terms: Terms) -> Iterator[Way]:
        """The same problem on packed copies; and for misaligned arrays, the plainest kernel."""
        for format in ("NHWC", "NCHW") if self.x.lanes == 1 else ():
            packed = self._packed(format)
            for way in packed._ways(handle, terms.aligned) if packed != self else ():
                way = on_copies(way, terms, self.layouts, packed.layouts)
                yield way._replace(choice=Repacked(format, way.choice))
        if terms.alignment < SAFE_ALIGNMENT:
            yield self._legacy(handle, terms, Algorithm(self._calls.algorithms(0), t.CUDNN_FMA_MATH))

    def _way(self, handle: Handle, terms: Terms, choice: Choice | int) -> Way:
        """A way that was chosen before."""
        if isinstance(choice, int):
            self._calls.check_algorithm(choice)
            algo = choice if isinstance(choice, IntEnum) else self._calls.algorithms(choice)
            choice = Algorithm(algo, self.conv.math_type)
        if isinstance(choice, Repacked):
            packed = self._packed(choice.format)
            way = packed._way(handle, terms.aligned, choice.choice)
            return on_copies(way, terms, self.layouts, packed.layouts)._replace(choice=choice)
        if terms.alignment < SAFE_ALIGNMENT:
            return on_copies(
                self._way(handle, terms.aligned, choice), terms, self.layouts, self.layouts
            )
        if isinstance(choice, Rewritten) and choice.rewrite == SPLITTING:
            return required(Split.of(self)).way(handle, terms, choice.choice)
        if isinstance(choice, Rewritten):
            equal = equal_of(self, choice.rewrite)
            if equal is None:
                raise not_supported(f"no rewrite called {choice.rewrite!r} applies")
            if equal.spread and terms.beta:  # mending needs an output to itself
                way = self._way(handle, terms._replace(beta=0.0), choice)
                return with_beta(way, self.layouts[-1], terms.beta, handle.stream._ordinal)
            inner = equal.problem._way(handle, terms, choice.choice)
            return self._staging(choice.rewrite, equal).way(handle, terms, inner)
        if isinstance(choice, OwnKernel):
            return kernels_named(choice.kernel).way(handle, self, terms, choice)
        if isinstance(choice, Cublas):
            return products.way(handle, self, terms, choice)
        if isinstance(choice, Engine):
            graph = self._graph(handle, terms)
            return self._engine(handle, graph, graph.configure(choice))
        if not isinstance(choice, Algorithm) or type(choice.algo) is not self._calls.algorithms:
            raise ArgumentTypeError(f"{choice!r} is no way to run a convolution's {self.direction}")
        return self._legacy(handle, terms, choice)

    def _found(
        self, handle: Handle, *, workspace_limit: int | None = None, deterministic: bool = False
    ) -> Algorithm | None:
        """The first row of `cudnnFind*` that meets these terms and the problem's math type.

        Under DEFAULT_MATH, Find keeps float16 off the tensor cores that a search uses, so it is
        asked as a C program would ask, with TENSOR_OP_MATH.
        """
        math_type = self.conv.math_type or t.CUDNN_TENSOR_OP_MATH
        with suppress(*REFUSALS):
            for row in self._calls.find(handle, *self._descriptors(math_type), 32):
                fits = workspace_limit is None or row.memory <= workspace_limit
                repeats = row.determinism or not deterministic
                if fits and repeats and not (row.status or forbids(self.conv.math_type, row.mathType)):
                    return Algorithm(row.algo, row.mathType)
        return None

    def _samples(self, inputs: Sequence[DeviceArray]) -> list[Sample]:
        """The whole output if that is cheap; else its first and last images and channels."""
        shape = self.layouts[-1].shape
        if self.x.lanes > 1:
            raise not_supported("the reference has no vector types, so it cannot check them")
        if self.flops <= _WHOLE_CHECK_FLOPS:
            a, b = (array.to_host() for array in inputs)
            return [Sample((), self._calls.expected(self.conv, a, b, shape))]
        return [self._corners(inputs, group) for group in sorted({0, self.conv.groups - 1})]

    def _corners(self, inputs: Sequence[DeviceArray], group: int) -> Sample:
        """The two outer axes of the output at their ends, and all that is summed to give them."""
        axes = {"x": "nc", "w": "kc", "y": "nk"}
        sizes = {"n": self.x.shape[0], "c": self.w.shape[1], "k": self.w.shape[0] // self.conv.groups}

        def index(role: str) -> tuple[slice, ...]:
            slices = []
            for axis in axes[role]:
                start = 0 if axis == "n" or role + axis == "wc" else group * sizes[axis]
                step = max(sizes[axis] - 1, 1) if axis in axes[self._calls.roles[-1]] else 1
                slices.append(slice(start, start + sizes[axis], step))
            return tuple(slices)

        *read, written = map(index, self._calls.roles)
        a, b = (array[part].to_host() for array, part in zip(inputs, read, strict=True))
        shape = (*(len(range(s.start, s.stop, s.step)) for s in written), *self.layouts[-1].shape[2:])
        return Sample(written, self._calls.expected(self.conv._replace(groups=1), a, b, shape))

    def _graph(self, handle: Handle, terms: Terms) -> LoweredGraph:
        if self.x.lanes > 1:
            raise not_supported("vector types run through the legacy call")
        layouts = tensors.in_one_format(self.layouts, self.w.format_name)
        *inputs, output = (tensors.tensor(x, n, terms.alignment) for n, x in enumerate(layouts))
        operation = Convolve(self.direction, self.conv, layouts[-1].shape, terms.alpha, terms.beta)
        wide = self.conv.compute_type == t.CUDNN_DATA_DOUBLE
        return LoweredGraph(handle, [operation.lower(inputs, [output], wide)], len(layouts))

    def _engine(self, handle: Handle, graph: LoweredGraph, configuration: Configuration) -> Way:
        way = engine_way(graph, configuration, self.conv.math_type, self.direction)
        return errata.doubted(way, handle, self.layouts[-1])

    def _definition(self, terms: Terms) -> GraphProblem:
        operation = Convolve(self.direction, self.conv, self.layouts[-1].shape, terms.alpha)
        return GraphProblem(self.operands, 1, (), self.layouts, (Node(operation, (0, 1), (2,)),))

    def _packed(self, format: str) -> Self:
        return replace(self, x=self.x.packed(format), w=self.w.packed(format), y=self.y.packed(format))

    def _legacy(self, handle: Handle, terms: Terms, choice: Algorithm) -> Way:
        notes = ("nondeterministic",) if choice.algo in self._calls.nondeterministic else ()
        build = partial(_LegacyRunner, handle, self, choice, terms)
        forbidden = forbids(self.conv.math_type, choice.math_type)
        way = Way(choice, choice.math_type, notes, build, forbidden, family=choice.algo)
        return errata.doubted(way, handle, self.layouts[-1])

    def _descriptors(self, math_type: t.cudnnMathType_t | None = None) -> tuple[Any, ...]:
        """New descriptors, in the order of the legacy calls."""
        for images in self.x, self.y:  # or a stride would fail as an int, which is no refusal
            check_count(images.shape, 0)
        a, b, out = (
            (kinds.Filter if role == "w" else kinds.Tensor).create(getattr(self, role))
            for role in self._calls.roles
        )
        conv = self.conv if math_type is None else self.conv._replace(math_type=math_type)
        return a, b, kinds.Convolution.create(conv), out


class _LegacyRunner:
    def __init__(
        self, handle: Handle, problem: ConvolutionProblem, choice: Algorithm, terms: Terms
    ) -> None:
        self.call, self.algo, self.terms = problem._calls.run, choice.algo, terms
        self.descriptors = problem._descriptors(choice.math_type)
        try:
            self.workspace_size = problem._calls.least_workspace(handle, *self.descriptors, self.algo)
        except NotSupportedError:
            raise not_supported("the algorithm does not take this problem") from None

    def run(self, handle: Handle, addresses: Sequence[int], workspace: int) -> None:
        (a_desc, b_desc, conv, out_desc), (a, b, out) = self.descriptors, addresses
        scratch, terms = (workspace, self.workspace_size), self.terms
        self.call(
            handle,
            terms.alpha,
            a_desc,
            a,
            b_desc,
            b,
            conv,
            self.algo,
            *scratch,
            terms.beta,
            out_desc,
            out,
        )

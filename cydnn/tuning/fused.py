"""A convolution with its bias, residual and activation as a value, and the ways to run it."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Self, Unpack

import numpy as np

from cydnn._backend import symbolic
from cydnn._backend.engines import MODES, Engine
from cydnn._backend.operations import Convolve, Operation, Pointwise
from cydnn._calls.failures import not_supported
from cydnn._calls.families import activation as activations
from cydnn._calls.families import bias_activation
from cydnn._calls.families.activation import Activation
from cydnn._calls.families.convolution import Convolution
from cydnn._calls.families.filter import Filter
from cydnn._calls.families.tensor import Tensor
from cydnn._calls.generated import cudnn as c
from cydnn._calls.generated import kinds
from cydnn._calls.options import DataTypeLike, FormatLike
from cydnn._calls.runners import Place, Runner, Steps
from cydnn._kernels.remapping import Remap
from cydnn.runtime import copies
from cydnn.runtime.arrays import DeviceArray, array_at
from cydnn.runtime.errors import ArgumentTypeError, NotSupportedError
from cydnn.tuning import defaults, engines, errata, planner
from cydnn.tuning.choices import Algorithm, Choice, OwnKernel, Record, Rewritten, Unfused
from cydnn.tuning.convolution import INNER_WAYS, ConvolutionProblem, ConvolutionSettings
from cydnn.tuning.decisions import passing_over
from cydnn.tuning.epilogue import IDENTITY, Epilogue, epilogue_runner
from cydnn.tuning.graph import GraphBacked, GraphProblem, check_unscaled
from cydnn.tuning.kernels import KERNELS, kernels_named
from cydnn.tuning.keys import picked, unusual
from cydnn.tuning.rewrites.equals import equal_of
from cydnn.tuning.rewrites.splitting import SPLITTING, Split, required
from cydnn.tuning.rewrites.staging import Staged, Staging
from cydnn.tuning.scratch import Operand, Sample
from cydnn.tuning.ways import Terms, Way
from cydnn.typing import ActivationMode, IntsLike

if TYPE_CHECKING:
    from cydnn import Handle

# For each activation with a coefficient, its pointwise mode and the name of that setting.
_SETTINGS = {
    "clipped_relu": ("relu", "upper_clip"),
    "elu": ("elu", "alpha"),
    "swish": ("swish", "beta"),
}
_PREFERRED, _FALLBACKS = MODES
_LEGACY = c.CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM


@dataclass(frozen=True)
class FusedConvolutionProblem(GraphBacked):
    """y = f(alpha1 * conv(x, w) + alpha2 * z + bias). Its plans take (x, w, bias, z, y), or no z.

    Make one with `of`.

    Parameters
    ----------
    convolution
        The `ConvolutionProblem` of the forward pass.
    bias
        The `contents` of the bias's descriptor.
    epilogue
        The activation f, alpha1 and alpha2. Without a residual, alpha2 is None.
    """

    convolution: ConvolutionProblem
    bias: Tensor
    epilogue: Epilogue
    _kind = "FusedConvolutionProblem"

    @classmethod
    def of(
        cls,
        input: IntsLike,
        filter: IntsLike,
        dtype: DataTypeLike = "float32",
        format: FormatLike | None = None,
        *,
        activation: ActivationMode | c.cudnnActivationMode_t | None = "relu",
        coef: float | None = None,
        residual: bool = False,
        alpha1: float = 1.0,
        alpha2: float = 1.0,
        **settings: Unpack[ConvolutionSettings],
    ) -> Self:
        """The problem for packed tensors of these shapes.

        Parameters
        ----------
        input, filter, dtype, format
            These are as in `ConvolutionProblem.of`.
        padding, stride, dilation, groups, mode, compute_type, math_type, filter_format
            These are as in `ConvolutionProblem.of` too.
        activation
            The function f, as a mode of `ActivationDescriptor`, or None for no function.
        coef
            The ceiling of "clipped_relu", the factor of "elu", or the `swish_beta` of "swish".
        residual
            Whether z is added.
        alpha1, alpha2
            The factors of the convolution and of the residual.
        """
        plain = ConvolutionProblem.of(input, filter, dtype, format, direction="forward", **settings)
        y, mode = plain.y, activations.MODE.member("identity" if activation is None else activation)
        if mode == c.CUDNN_ACTIVATION_SWISH:
            function = Activation.of(mode, None, 1.0 if coef is None else float(coef), True)
        else:
            function = Activation.of(mode, None if coef is None else float(coef), 1.0, True)
        bias_type = "float32" if y.dtype.kind in "iu" else y.data_type
        bias = Tensor.of((1, y.shape[1], *[1] * len(y.shape[2:])), bias_type, y.nearest_format)
        epilogue = Epilogue(function, float(alpha1), float(alpha2) if residual else None)
        return cls._in_c_order(epilogue, plain.conv, plain.x, plain.w, bias, y)

    @classmethod
    def _in_c_order(
        cls, epilogue: Epilogue, conv: Convolution, x: Tensor, w: Filter, bias: Tensor, *rest: Tensor
    ) -> Self:
        """From the contents of the descriptors, which end with that of y, or those of z and y."""
        bias_activation.check_operands(conv, x, w, rest[0], bias, rest[-1])
        return cls(ConvolutionProblem("forward", conv, x, w, rest[-1]), bias, epilogue)

    def __str__(self) -> str:
        steps, mode = (
            ["residual", "bias"] if self._adds else ["bias"],
            self.epilogue.activation.formula[0],
        )
        return f"{self.convolution} with {', '.join(steps if mode == 'identity' else [*steps, mode])}"

    def _key(self) -> Record:
        epilogue = picked(self.epilogue, "activation alpha1 alpha2")
        return {"convolution": self.convolution._key(), **picked(self, "bias"), "epilogue": epilogue}

    def _keywords(self) -> Record:
        (activation, alpha1, alpha2), plain = self.epilogue, self.convolution._keywords()
        del plain["direction"]
        mode, coef = activation.formula
        rare = {
            "coef": (coef if mode in _SETTINGS else None, None),
            "residual": (self._adds, False),
            "alpha1": (alpha1, 1),
            "alpha2": (1 if alpha2 is None else alpha2, 1),
        }
        return {**plain, "activation": mode, **unusual(rare)}

    @property
    def _adds(self) -> bool:
        return self.epilogue.alpha2 is not None

    @property
    def _has_plain_bias(self) -> bool:
        """Whether the bias is dense and of y's type, as our kernels read it."""
        return self.bias.layout.dense and self.bias.dtype == self.convolution.y.dtype

    @property
    def _operands(self) -> tuple[Operand, ...]:
        x, w, y = self.convolution._operands
        residual = [Operand("z", y.layout, may_be_output=True)] if self._adds else []
        return x, w, Operand("bias", self.bias.layout), *residual, y

    @property
    def tolerance(self) -> float:
        """The relative error past which a result is wrong, and not merely rounded."""
        return self.convolution.tolerance

    @property
    def _graph(self) -> GraphProblem:
        """cuDNN's precompiled kernels need this order of the sums, and these types between them."""
        (activation, alpha1, alpha2), plain = self.epilogue, self.convolution
        *inputs, y = (symbolic.Tensor._of(x.layout).set(name=x.name) for x in self._operands)
        x, w, bias, *residual = inputs
        between = y.layout.compacted()._replace(dtype=np.promote_types(y.dtype, np.float32))

        def step(operation: Operation, *operands: symbolic.Tensor) -> symbolic.Tensor:
            result: symbolic.Tensor = symbolic.apply(operation, *operands)[0]
            return result.set(between.dtype, strides=between.strides)

        total = step(Convolve("forward", plain.conv, y.shape, alpha1), x, w)
        if alpha2 is not None:
            total = step(Pointwise("add", (("scale", alpha2),)), total, *residual)
        total = step(Pointwise("add"), total, bias)
        mode, coef = activation.formula
        if mode in _SETTINGS:
            total = step(Pointwise(_SETTINGS[mode][0], ((_SETTINGS[mode][1], coef),)), total)
        elif mode != "identity":
            total = step(Pointwise(mode), total)
        total.layout, total.name = y.layout, y.name
        return GraphProblem.of(inputs, total)

    def _ways(self, handle: Handle, terms: Terms) -> Iterator[Way]:
        """Those of each source in turn, then the engines that the heuristics pass over."""
        check_unscaled(terms)
        if split := self._split():
            yield from split.ways(handle, terms)
        if self.convolution.x.dtype.kind not in "iu":
            is_plain = handle.device == "cpu" or terms.alignment < engines.SAFE_ALIGNMENT
            for source in defaults.fused_order(self):
                if source in (defaults.ENGINES, defaults.UNFUSED) or not is_plain:
                    yield from self._ways_from(source, handle, terms)
            yield from self._engines(handle, terms, _FALLBACKS)
        yield self._way(handle, terms, _LEGACY)

    def _ways_from(self, source: str, handle: Handle, terms: Terms) -> Iterator[Way]:
        if source == defaults.ENGINES:
            yield from self._engines(handle, terms, _PREFERRED)
        elif source == defaults.UNFUSED:
            with passing_over("separate kernels", self, logging.INFO):
                plain = self.convolution, None, self._plain(terms)
                best, _ = planner.first_that_runs(handle, *plain, lambda runner: None)
                yield self._way(handle, terms, Unfused(best.choice))
        elif source in KERNELS:
            if self._has_plain_bias:
                yield from KERNELS[source].ways(handle, self.convolution, terms, self.epilogue)
        elif rewritten := self._rewritten(source):
            inner, staging = rewritten
            ways = (way for way in inner._engines(handle, terms, _PREFERRED) if way.suits(terms))
            for way in islice(ways, INNER_WAYS):
                yield staging.way(handle, terms, way)

    def _split(self) -> Split | None:
        return Split.of(self.convolution, lambda piece: replace(self, convolution=piece))

    def _rewritten(self, rewrite: str) -> tuple[FusedConvolutionProblem, Staging] | None:
        """After an activation, a NaN that has spread may be hidden, so no rewrite may spread one."""
        equal = equal_of(self.convolution, rewrite)
        if equal is None or equal.spread or not self._has_plain_bias:
            return None
        y, remaps = equal.problem.y, equal.remaps
        bias = Tensor.of((1, y.shape[1], *self.bias.shape[2:]), y.data_type, y.nearest_format)
        outputs = [remaps["y"]] * (2 if self._adds else 1)
        every = remaps["x"], remaps["w"], Remap.of(self.bias.layout, bias.layout, {}), *outputs
        staging = Staging(rewrite, [Staged(*pair) for pair in enumerate(every)])
        return replace(self, convolution=equal.problem, bias=bias), staging

    def _engines(self, handle: Handle, terms: Terms, mode: int) -> Iterator[Way]:
        if handle.device != "cpu":
            for way in self._graph._ways(handle, terms, [mode]):
                yield errata.doubted(way, handle, self.layouts[-1])

    def _last_resorts(self, handle: Handle, terms: Terms) -> Iterator[Way]:
        """None, since the unfused way falls back on those of the convolution."""
        return iter(())

    def _way(self, handle: Handle, terms: Terms, choice: Choice | int) -> Way:
        """A way that was chosen before."""
        check_unscaled(terms)
        plain = self.convolution
        if isinstance(choice, Engine):
            if handle.device == "cpu":
                raise not_supported("cuDNN's engines are not supported on the reference device")
            return errata.doubted(self._graph._way(handle, terms, choice), handle, self.layouts[-1])
        if isinstance(choice, Unfused):
            return self._unfused(handle, terms, choice)
        if isinstance(choice, Rewritten) and choice.rewrite == SPLITTING:
            return required(self._split()).way(handle, terms, choice.choice)
        if isinstance(choice, Rewritten | OwnKernel) and terms.alignment < engines.SAFE_ALIGNMENT:
            aligned = self._way(handle, terms.aligned, choice)
            return engines.on_copies(aligned, terms, self.layouts, self.layouts)
        if isinstance(choice, OwnKernel):
            if not self._has_plain_bias:
                raise not_supported("it needs a dense bias of y's type")
            return kernels_named(choice.kernel).way(handle, plain, terms, choice, self.epilogue)
        if isinstance(choice, Rewritten):
            rewritten = self._rewritten(choice.rewrite)
            if rewritten is None:
                raise not_supported(f"no rewrite called {choice.rewrite!r} applies")
            return rewritten[1].way(handle, terms, rewritten[0]._way(handle, terms, choice.choice))
        if not isinstance(choice, (int, Algorithm)):
            raise ArgumentTypeError(f"{choice!r} is no way to run a fused convolution")
        way = plain._way(handle, terms.aligned, choice)
        assert isinstance(way.choice, Algorithm)
        way = way._replace(build=partial(_LegacyRunner, handle, self, way.choice), forbidden=None)
        if terms.alignment < engines.SAFE_ALIGNMENT:
            return engines.on_copies(way, terms, self.layouts, self.layouts)
        return way

    def _unfused(self, handle: Handle, terms: Terms, choice: Unfused) -> Way:
        """The convolution and then our kernel, or where that does not fit, cuDNN's legacy calls."""
        y, has_residual = self.layouts[-1], bool(self.epilogue.alpha2)
        fits = y.format and y.dtype.kind in "fV" and self._has_plain_bias
        has_room = not has_residual or terms.workspace_limit is None
        if not (fits and has_room and terms.alignment >= engines.SAFE_ALIGNMENT):
            inner = self.convolution._way(handle, self._plain(terms), choice.choice)
            return inner._replace(choice=choice, build=lambda: _UnfusedRunner(self, inner.build()))
        inner = self.convolution._way(handle, self._plain(terms)._replace(beta=0.0), choice.choice)

        def build() -> Runner:
            steps, (x, w, bias, *z, output) = Steps(), [Place(n, 0) for n in range(len(self.operands))]
            # z may be the output, so the sums cannot go there first.
            sums, z = (steps.temporary(y.nbytes), z) if has_residual else (output, [])
            steps.add(inner.build(), x, w, sums)
            steps.add(epilogue_runner(self.epilogue, y, handle.stream._ordinal), sums, bias, *z, output)
            return steps

        return inner._replace(choice=choice, build=build)

    def _samples(self, inputs: Sequence[DeviceArray]) -> list[Sample]:
        """The convolution's samples, with what follows it."""
        (activation, alpha1, alpha2), samples = self.epilogue, []
        for index, sums, _ in self.convolution._samples(inputs[:2]):
            total = alpha1 * sums + inputs[2][:, index[1] if index else ...].to_host().astype(float)
            total += alpha2 * inputs[3][index].to_host().astype(float) if alpha2 else 0
            samples.append(Sample(index, activation.forward(total)))
        return samples

    def _plain(self, terms: Terms) -> Terms:
        return terms._replace(alpha=self.epilogue.alpha1, beta=self.epilogue.alpha2 or 0.0)


class _Steps:
    """The descriptors of the legacy calls that follow a convolution, or that include it."""

    def __init__(self, problem: FusedConvolutionProblem, rest: Activation) -> None:
        self.problem = problem
        self.bias, self.y = map(kinds.Tensor.create, (problem.bias, problem.convolution.y))
        self.rest = None if rest.mode == IDENTITY.mode else kinds.Activation.create(rest)

    def activate(self, handle: Handle, y: int) -> None:
        if self.rest is not None:
            c.cudnnActivationForward(handle, self.rest, 1.0, self.y, y, 0.0, self.y, y)


class _UnfusedRunner(_Steps):
    def __init__(self, problem: FusedConvolutionProblem, convolution: Runner) -> None:
        super().__init__(problem, problem.epilogue.activation)
        self.convolution, self.workspace_size = convolution, convolution.workspace_size

    def run(self, handle: Handle, addresses: Sequence[int], workspace: int) -> None:
        x, w, bias, *z, y = addresses
        if self.problem.epilogue.alpha2 and z != [y]:
            stream, layout = handle.stream, self.problem.layouts[-1]
            to, source = (array_at(address, layout, stream._ordinal) for address in (y, z[0]))
            copies.copy(to, source, stream)
        self.convolution.run(handle, (x, w, y), workspace)
        c.cudnnAddTensor(handle, 1.0, self.bias, bias, 1.0, self.y, y)
        self.activate(handle, y)


class _LegacyRunner(_Steps):
    def __init__(self, handle: Handle, problem: FusedConvolutionProblem, choice: Algorithm) -> None:
        activation = problem.epilogue.activation
        fuses = activation.mode in bias_activation.FUSED_MODES
        super().__init__(problem, IDENTITY if fuses else activation)
        self.fused, self.algo = kinds.Activation.create(activation if fuses else IDENTITY), choice.algo
        self.x, self.w, self.conv, _ = problem.convolution._descriptors(choice.math_type)
        try:
            self.workspace_size = c.cudnnGetConvolutionForwardWorkspaceSize(
                handle, self.x, self.w, self.conv, self.y, self.algo
            )
        except NotSupportedError:
            hint = "; int8 needs NHWC or vectors" if problem.convolution.x.dtype.kind in "iu" else ""
            raise not_supported(f"the algorithm does not take this problem{hint}") from None

    def run(self, handle: Handle, addresses: Sequence[int], workspace: int) -> None:
        (x, w, bias, *z, y), (_, alpha1, alpha2) = addresses, self.problem.epilogue
        sums = self.x, x, self.w, w, self.conv, self.algo, workspace, self.workspace_size
        added = alpha2 or 0.0, self.y, (z or [y])[0], self.bias, bias
        c.cudnnConvolutionBiasActivationForward(handle, alpha1, *sums, *added, self.fused, self.y, y)
        self.activate(handle, y)

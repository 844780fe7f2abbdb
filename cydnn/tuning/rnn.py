"""An RNN on a batch as a value, and the ways to run it: each algorithm under each math type."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Self, TypeAlias, TypedDict, Unpack

import numpy as np

from cydnn._calls.failures import not_supported
from cydnn._calls.families.rnn import ALGO, BIAS, CELL, RNN
from cydnn._calls.families.rnn_data import MAX_STEPS, ORDER, RNNData
from cydnn._calls.families.rnn_passes import check_input, expected
from cydnn._calls.generated import kinds
from cydnn._calls.generated import rnn_passes as c
from cydnn._calls.generated import types as t
from cydnn._calls.manual.rnn import cudnnBuildRNNDynamic
from cydnn._calls.options import DATA_TYPE, MATH_TYPE, DataTypeLike, MathTypeLike
from cydnn.runtime.arrays import DeviceArray, array_at
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, NotSupportedError
from cydnn.runtime.layouts import ALLOCATION_ALIGNMENT, as_int, round_up
from cydnn.tuning.choices import Algorithm, Choice, Record
from cydnn.tuning.keys import picked, unusual
from cydnn.tuning.problems import Problem
from cydnn.tuning.scratch import Operand, Sample
from cydnn.tuning.ways import Terms, Way
from cydnn.typing import RNNAlgorithm, RNNBias, RNNCell, RNNInputMode

if TYPE_CHECKING:
    from cydnn import Handle

_TOLERANCES = {"float64": 1e-9, "float32": 5e-3, "float16": 2e-2, "bfloat16": 8e-2}
# A larger problem is checked on two sequences, and in one direction only on their first steps.
_WHOLE_CHECK_FLOPS, _CHECKED_STEPS = 2e9, 8


Algos: TypeAlias = RNNAlgorithm | t.cudnnRNNAlgo_t | Sequence[RNNAlgorithm | t.cudnnRNNAlgo_t]


class RNNSettings(TypedDict, total=False):
    """The keywords of `RNNDescriptor` that a problem takes."""

    bidirectional: bool
    projection_size: int | None
    bias: RNNBias | t.cudnnRNNBiasMode_t
    input_mode: RNNInputMode | t.cudnnRNNInputMode_t
    clip: tuple[float, float] | None
    compute_type: DataTypeLike | None
    math_type: MathTypeLike
    padded: bool


@dataclass(frozen=True)
class RNNProblem(Problem):
    """A network's forward pass, or all three passes of training, on a batch. Make one with `of`.

    The states begin as zeros. A plan takes (x, w, y), or for training (x, w, dy, dw), where w and
    dw are weight spaces, and y and dx go to the workspace.

    Parameters
    ----------
    direction
        "forward" for inference, or "training" for all three passes.
    rnn, x
        The `contents` of an `RNNDescriptor` and of an `RNNDataDescriptor`.
    algos
        The constants of the algorithms that a search tries.
    """

    direction: str
    rnn: RNN
    x: RNNData
    algos: tuple[t.cudnnRNNAlgo_t, ...]
    _kind = "RNNProblem"

    def __post_init__(self) -> None:
        if not isinstance(self.direction, str) or self.direction not in ("forward", "training"):
            raise ArgumentError(f"direction must be forward or training, not {self.direction!r}")
        self.x.check()
        check_input(self.rnn, self.x)

    @classmethod
    def of(
        cls,
        cell: RNNCell | t.cudnnRNNMode_t,
        input_size: int,
        hidden_size: int,
        batch: int,
        steps: int,
        dtype: DataTypeLike = "float32",
        *,
        layers: int = 1,
        direction: str = "forward",
        algos: Algos | None = None,
        **settings: Unpack[RNNSettings],
    ) -> Self:
        """The problem for a batch of sequences of one length.

        Parameters
        ----------
        cell, input_size, hidden_size, layers
            These are as in `RNNDescriptor`.
        batch, steps
            The number of sequences, and their length.
        direction
            "forward" for inference, or "training" for all three passes.
        algos
            The word or words for the algorithms that a search tries, by default all. Leaving out
            "persist_dynamic" saves the seconds that it takes to compile.
        bidirectional, projection_size, bias, input_mode, clip, compute_type, math_type, padded
            These are as in `RNNDescriptor`.
        """
        rnn = RNN.of(cell, input_size, hidden_size, layers, dtype=dtype, **settings)
        batch, steps = as_int(batch, "batch"), as_int(steps, "steps")
        if not (0 < batch < 1 << 24 and 0 < steps <= MAX_STEPS):
            raise ArgumentError(
                f"batch must be from 1 to 2^24 - 1 and steps from 1 to {MAX_STEPS}, not {batch} and "
                f"{steps}"
            )
        order = ORDER.member("seq_major" if rnn.flags else "packed")
        x = RNNData.of(rnn.data_type, order, steps, rnn.input_size, (steps,) * batch, 0)
        return cls._on(rnn, x, direction, algos)

    @classmethod
    def _on(cls, rnn: RNN, x: RNNData, direction: str, algos: Algos | None = None) -> Self:
        """From the contents of descriptors. The RNN's own algorithm plays no part."""
        given = list(ALGO.members) if algos is None else algos
        members = tuple(map(ALGO.member, given if isinstance(given, (list, tuple)) else [given]))
        return cls(direction, rnn._replace(algo=t.CUDNN_RNN_ALGO_STANDARD, built=()), x, members)

    def __str__(self) -> str:
        rnn, x = self.rnn, self.x
        steps = f"{min(x.lengths)} to {x.steps}" if min(x.lengths) < x.steps else x.steps
        phrases = {
            f"{self.direction} {CELL.word(rnn.cell)} {rnn.input_size}->{rnn.hidden_size}": True,
            f"projected to {rnn.projection_size}": rnn.projects,
            f"{rnn.layers} layers": rnn.layers > 1,
            "bidirectional": rnn.directions > 1,
            f"bias {BIAS.word(rnn.bias)}": rnn.bias != t.CUDNN_RNN_DOUBLE_BIAS,
            f"batch {x.batch} steps {steps} {x.dtype}": True,
            MATH_TYPE.word(rnn.math_type): rnn.math_type != t.CUDNN_DEFAULT_MATH,
        }
        return " ".join(phrase for phrase, applies in phrases.items() if applies)

    def _key(self) -> Record:
        return picked(self, "direction rnn x algos")

    def _keywords(self) -> Record:
        rnn, is_wide = self.rnn, self.rnn.data_type == t.CUDNN_DATA_DOUBLE
        rare = {
            "projection_size": (rnn.projection_size, rnn.hidden_size),
            "bias": (BIAS.word(rnn.bias), "double"),
            "math_type": (MATH_TYPE.word(rnn.math_type), "default"),
            "compute_type": (DATA_TYPE.word(rnn.compute_type), "float64" if is_wide else "float32"),
            "clip": (rnn.clip, None),
            "algos": (tuple(map(ALGO.word, self.algos)), tuple(ALGO.members)),
        }
        return {
            "cell": CELL.word(rnn.cell),
            **picked(rnn, "input_size hidden_size"),
            **picked(self.x, "batch steps"),
            "layers": rnn.layers,
            "bidirectional": rnn.directions > 1,
            "dtype": DATA_TYPE.word(rnn.data_type),
            "direction": self.direction,
            **unusual(rare),
        }

    @property
    def training(self) -> bool:
        return self.direction == "training"

    @property
    def _operands(self) -> tuple[Operand, ...]:
        rnn, y = self.rnn, self.rnn.output(self.x).layout
        scale = max(rnn.hidden_size, rnn.input_size) ** -0.5  # larger weights would make it chaotic
        inputs = Operand("x", self.x.layout), Operand("w", rnn.weights, fill=(-scale, scale))
        if self.training:
            return *inputs, Operand("dy", y), Operand("dw", rnn.weights, written=True)
        return *inputs, Operand("y", y, written=True)

    @property
    def flops(self) -> int:
        """The multiplications and additions of the matrix products, which training has three of."""
        weights = sum(math.prod(b.shape) for b in self.rnn.blocks.values() if len(b.shape) == 2)
        return 2 * weights * sum(self.x.lengths) * (3 if self.training else 1)

    @property
    def tolerance(self) -> float:
        """The relative error past which a result is wrong, and not merely rounded."""
        rnn = self.rnn
        rounded = _TOLERANCES["bfloat16" if rnn.compute_type == t.CUDNN_DATA_HALF else rnn.dtype.name]
        # Rounding moves some of a ReLU's inputs across 0, which changes their gradients wholly.
        return rounded**0.5 if self.training and rnn.cell == t.CUDNN_RNN_RELU else rounded

    def _ways(self, handle: Handle, terms: Terms) -> Iterator[Way]:
        """Each algorithm under the problem's own math type, and then under the others it allows."""
        own = self.rnn.math_type
        others = () if own == t.CUDNN_FMA_MATH else (t.CUDNN_TENSOR_OP_MATH, t.CUDNN_FMA_MATH)
        choices = product(self.algos, dict.fromkeys((own, *others)))
        for choice in list(choices)[: 1 if handle.device == "cpu" else None]:
            yield self._way(handle, terms, Algorithm(*choice))

    def _way(self, handle: Handle, terms: Terms, choice: Choice | int) -> Way:
        """A way that was chosen before."""
        if not isinstance(choice, Algorithm) or type(choice.algo) is not t.cudnnRNNAlgo_t:
            raise ArgumentTypeError(f"{choice!r} is no way to run an RNN")
        forbidden = None
        if terms.alpha != 1 or terms.beta not in (0, self.training):
            forbidden = "an RNN has no alpha, and no beta but 1 to add to the weight gradient"
        elif terms.alignment < 16:
            forbidden = "its arrays must begin at multiples of 16 bytes"
        return Way(
            choice, choice.math_type, (), partial(_Runner, handle, self, choice, terms), forbidden
        )

    def _samples(self, inputs: Sequence[DeviceArray]) -> list[Sample]:
        """The right output, or part of it. For part of training, the rest of dy is set to zero."""
        rnn, x, y = self.rnn, self.x, self.rnn.output(self.x)
        whole = self.flops <= _WHOLE_CHECK_FLOPS or x.packed
        steps = x.steps if whole or rnn.directions > 1 else min(x.steps, _CHECKED_STEPS)
        part = np.s_[:steps, :: 1 if whole else max(x.batch - 1, 1)]
        lengths = np.minimum(x.lengths[part[1]], steps)
        outputs = expected(rnn, inputs[1].to_host(), x.unpack(inputs[0].to_host())[part], lengths)
        padded, host = np.zeros((y.steps, y.batch, y.vector_size)), np.zeros(y.layout.shape)
        padded[part] = y.unpack(inputs[2].to_host())[part] if self.training else outputs.y
        y._replace(fill_bytes=None).pack(padded, host)
        if self.training:
            inputs[2].copy_from(host)
            return [Sample((), rnn.flatten(outputs.backward(padded[part]).dweights))]
        index = () if x.packed else part[:: -1 if x.batch_major else 1]
        return [Sample(index, host[index])]


class _Runner:
    """Its workspace holds cuDNN's, and for training the reserve, y and dx."""

    def __init__(self, handle: Handle, problem: RNNProblem, choice: Algorithm, terms: Terms) -> None:
        rnn = problem.rnn._replace(algo=t.cudnnRNNAlgo_t(choice.algo), math_type=choice.math_type)
        x = RNNData.of(*problem.x[:5], 0)
        rnn.check()
        check_input(rnn, x)
        self.mode = t.CUDNN_FWD_MODE_TRAINING if problem.training else t.CUDNN_FWD_MODE_INFERENCE
        self.rnn, self.weights, self.adds = kinds.RNN.create(rnn), rnn.weights, bool(terms.beta)
        self.x, self.y = kinds.RNNData.create(x), kinds.RNNData.create(rnn.output(x))
        self.h, self.c = map(kinds.Tensor.create, rnn.states(x.batch))
        try:
            cudnnBuildRNNDynamic(handle, self.rnn, x.batch)
            self.sizes = c.cudnnGetRNNTempSpaceSizes(handle, self.rnn, self.mode, self.x)
        except NotSupportedError:
            raise not_supported("the algorithm does not take this problem") from None
        self.offsets = [0]
        for size in (*self.sizes, *(d.nbytes * problem.training for d in (self.y, self.x))):
            self.offsets.append(self.offsets[-1] + round_up(size, ALLOCATION_ALIGNMENT))
        self.workspace_size = self.offsets.pop()

    def run(self, handle: Handle, addresses: Sequence[int], workspace: int) -> None:
        (x, w, *rest), size = addresses, self.weights.nbytes
        work, reserve, y, dx = (workspace + offset for offset in self.offsets)
        scratch = self.sizes.workSpaceSize, work, self.sizes.reserveSpaceSize, reserve
        if self.mode == t.CUDNN_FWD_MODE_INFERENCE:
            y, scratch = rest[0], (*scratch[:3], 0)
        states = self.h, None, None, self.c, None, None
        c.cudnnRNNForward(
            handle, self.rnn, self.mode, None, self.x, x, self.y, y, *states, size, w, *scratch
        )
        if self.mode == t.CUDNN_FWD_MODE_INFERENCE:
            return
        dy, dw = rest
        gradients = self.y, y, dy, self.x, dx, self.h, None, None, None, self.c, None, None, None
        c.cudnnRNNBackwardData_v8(handle, self.rnn, None, *gradients, size, w, *scratch)
        if not self.adds:
            array_at(dw, self.weights, handle.stream._ordinal).fill(0, stream=handle.stream)
        data = t.CUDNN_WGRAD_MODE_ADD, None, self.x, x, self.h, None, self.y, y
        c.cudnnRNNBackwardWeights_v8(handle, self.rnn, *data, size, dw, *scratch)

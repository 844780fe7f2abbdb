"""A kind of problem that the command has never heard of. Importing this changes nothing."""

from dataclasses import dataclass

import cydnn
from cydnn import graph
from cydnn.cli.kinds.fields import DTYPE, Field
from cydnn.cli.kinds.kind import Kind
from cydnn.cli.values import real, shape, switch, whole
from cydnn.runtime.dtypes import as_dtype
from cydnn.runtime.layouts import Layout
from cydnn.tuning.graph import GraphBacked


@dataclass(frozen=True)
class GateProblem(GraphBacked):
    """factor * x * gate, or its gradient. It counts no flops, and its memory is in neither format."""

    input: tuple
    window: int
    factor: float
    bias: bool
    dtype: str
    direction: str
    _kind = "GateProblem"

    @classmethod
    def of(cls, input, window, factor=1.0, bias=False, dtype="float32", direction="forward"):
        return cls(tuple(input), window, factor, bias, dtype, direction)

    def __str__(self):
        return f"a gate, {self.direction}, on {self.input}"

    @property
    def _graph(self):
        _, c, h, w = self.input
        layout = Layout(as_dtype(self.dtype), self.input, (c * h * w, w, c * w, 1))
        names = ("x" if self.direction == "forward" else "dy"), "gate"
        x, gate = (graph.Tensor._of(layout).set(name=name) for name in names)
        return cydnn.GraphProblem.of([x, gate], x * gate * self.factor)

    def _key(self):
        return self._keywords() | {"input": list(self.input)}

    def _keywords(self):
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


# A convolution has `input` too, an RNN's `bias` takes a word, and in a table `window` is a kernel.
GATE = Kind(
    "gate",
    "a gate",
    GateProblem.of,
    (
        Field("input", shape, "the shape", required=True, label="{}"),
        Field("window", whole, "it only tells problems apart", required=True, brief="w{}"),
        Field("factor", real, "default 1", usual=1),
        Field("bias", switch, "it only tells problems apart", usual=False),
        DTYPE,
    ),
    marks=("window",),
    directions=("forward", "backward"),
)

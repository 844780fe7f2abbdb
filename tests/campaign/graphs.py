"""`cydnn.graph`: each kind of operation, with random pointwise operations around it."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as T

from campaign import geometry
from campaign.problems import FLOATS, HALVES, precision_of_products, size_of_terms
from cydnn import graph

# Modes that magnify no error much, so they may follow any other.
SMOOTH = {
    "identity": lambda x: x,
    "abs": torch.abs,
    "neg": torch.neg,
    "sin": torch.sin,
    "cos": torch.cos,
    "erf": torch.erf,
    "relu": torch.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "elu": T.elu,
    "gelu": T.gelu,
    "gelu_approx_tanh": partial(T.gelu, approximate="tanh"),
    "softplus": T.softplus,
    "swish": T.silu,
}
# Their second operand is an input or a number, from 0.5 to 1.5 in size.
BINARY = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "min": torch.minimum,
    "max": torch.maximum,
    "add_square": lambda a, b: a + b * b,
}
# The rest jump or have poles, so they take only inputs, which both sides know to the last bit.
OF_POSITIVES = ["ceil", "floor", "exp", "log", "sqrt", "rsqrt", "reciprocal", "tan"]
GRADIENTS = ["relu", "tanh", "sigmoid", "elu", "gelu", "gelu_approx_tanh", "softplus", "swish"]
COMPARISONS = {
    "cmp_eq": torch.eq,
    "cmp_neq": torch.ne,
    "cmp_gt": torch.gt,
    "cmp_ge": torch.ge,
    "cmp_lt": torch.lt,
    "cmp_le": torch.le,
}
# Each reduction, and the power of the count of elements by which its error grows.
REDUCTIONS = {
    "add": (torch.sum, 0.5),
    "avg": (torch.mean, 0),
    "max": (torch.amax, 0),
    "min": (torch.amin, 0),
    "amax": (lambda x, axes, keep: x.abs().amax(axes, keep), 0),
    "norm1": (lambda x, axes, keep: x.abs().sum(axes, keep), 0.5),
    "norm2": (lambda x, axes, keep: x.square().sum(axes, keep).sqrt(), 0),
}


class Value(NamedTuple):
    """A tensor of the graph, its right values, and the size that its error is relative to."""

    tensor: Any
    values: torch.Tensor
    scale: float = 1.0


class Builder:
    """Writes a graph and computes it in PyTorch, side by side."""

    def __init__(self, problem):
        self.problem, self.inputs, self.outputs = problem, [], []
        self.dtype = problem.pick(*HALVES, *HALVES, "float32", "float32", problem.pick(*FLOATS))
        self.format = problem.pick("NHWC", "NHWC", "NHWC", "NCHW")

    def input(self, values, dtype=None):
        name, format = f"in{len(self.inputs)}", self.format if np.ndim(values) > 3 else "NCHW"
        operand = self.problem.input(name, values, dtype or self.dtype, format)
        self.inputs.append(graph.Tensor(operand.shape, operand.dtype, strides=operand.strides))
        return Value(self.inputs[-1], operand.values)

    def output(self, value, dtype=None):
        name, shape = f"out{len(self.outputs)}", value.tensor.shape
        format = self.format if len(shape) > 3 else "NCHW"
        operand = self.problem.output(name, shape, dtype or self.dtype, format)
        self.outputs.append(value.tensor.set(operand.dtype, strides=operand.strides))
        # float32 has TF32's tolerance even with no product: the GPU's own tanh has as few digits.
        self.problem.expect(name, value.values, precision_of_products(self.dtype), value.scale)

    @property
    def wide(self):
        return "float64" if self.dtype == "float64" else "float32"

    def broadcast_shape(self, shape):
        """Any of the axes are 1, and leading ones may be missing."""
        kept = self.problem.pick(1, 0.5, 0.5, 0.25)
        sizes = [size if self.problem.chance(kept) else 1 for size in shape]
        return tuple(sizes[self.problem.pick(0, 0, 0, self.problem.between(0, len(shape) - 1)) :])

    def apply(self, mode, formula, *operands, growth=1):
        self.problem.describe(mode)
        values = formula(*(operand.values for operand in operands))
        scale = max(growth * operands[0].scale, float(values.abs().max()) / 4)
        return Value(graph.pointwise(mode, *(operand.tensor for operand in operands)), values, scale)

    def number(self, value):
        self.problem.describe(str(value))
        return Value(value, torch.tensor(value, dtype=torch.float64))

    def steps(self, value, count):
        problem = self.problem
        for _ in range(count):
            if problem.chance(0.4):
                mode = problem.pick(*SMOOTH)
                value = self.apply(mode, SMOOTH[mode], value)
                continue
            if problem.chance(0.2):
                other = self.number(problem.pick(0.5, -0.75, 1.5))
            else:
                shape = self.broadcast_shape(value.tensor.shape)
                values = np.copysign(problem.uniform(shape), problem.normal(shape))
                other = self.input(values, problem.pick(self.dtype, self.wide))
            mode = problem.pick("add", "mul", *BINARY)
            value = self.apply(mode, BINARY[mode], value, other, growth=1.5 if mode == "div" else 1)
        return value

    def prologue(self, value):
        """A product takes its operands in one type."""
        if self.problem.chance(0.8):
            return value
        value = self.steps(value, self.problem.between(1, 2))
        value.tensor.set(self.dtype)
        return value

    def finish(self, value, least_steps=0):
        """An epilogue, and at times a reduction."""
        problem = self.problem
        value = self.steps(value, problem.between(least_steps, 3))
        if problem.chance(0.8):
            self.output(value, problem.pick(self.dtype, self.dtype, self.wide))
            return
        shape, op = value.tensor.shape, problem.pick("add", "add", "max", *REDUCTIONS)
        rank, (formula, power) = len(shape), REDUCTIONS[op]
        all_but_channels = [axis for axis in range(rank) if axis != 1]
        axes = problem.pick([rank - 1], [problem.between(0, rank - 1)], all_but_channels, range(rank))
        problem.describe(f"reduce {op} {list(axes)}")
        scale = value.scale * math.prod(shape[axis] for axis in axes) ** power
        reduced = graph.reduce(op, value.tensor, tuple(axes))
        self.output(Value(reduced, formula(value.values, tuple(axes), True), scale), self.wide)


def _pointwise_shape(problem):
    most = problem.pick((70, 192), (9, 33, 128), (9, 33, 128), (4, 64, 9, 9), (3, 32, 4, 5, 5))
    shape = list(problem.shape(*most))
    if problem.chance(0.6):
        inner = 1 if len(shape) > 3 else -1
        shape[inner] = problem.channels(most[inner], round_sizes=True)
    return tuple(shape)


def pointwise(problem, builder):
    builder.finish(builder.input(problem.normal(_pointwise_shape(problem))), least_steps=1)


def of_inputs(problem, builder):
    shape = _pointwise_shape(problem)
    mode = problem.pick(*OF_POSITIVES, *GRADIENTS, "pow", "mod")
    x = builder.input(problem.normal(shape) if mode in GRADIENTS else problem.uniform(shape, 0.3, 1.3))
    if mode in GRADIENTS:
        dy, leaf = builder.input(problem.normal(shape)), x.values.clone().requires_grad_()
        (dx,) = torch.autograd.grad(SMOOTH[mode](leaf), leaf, dy.values)
        value = builder.apply(f"{mode}_backward", lambda *_: dx, dy, x)
    elif mode == "pow":
        exponent = builder.input(problem.uniform(builder.broadcast_shape(shape)))
        value = builder.apply(mode, torch.pow, x, exponent)
    elif mode == "mod":
        value = builder.apply(mode, torch.fmod, x, builder.number(0.5))
    else:
        value = builder.apply(mode, getattr(torch, mode), x)
    builder.finish(value)


def selection(problem, builder):
    shape = _pointwise_shape(problem)
    a = builder.input(np.round(problem.normal(shape, 2)) / 2)  # with many ties
    b = builder.input(np.round(problem.normal(builder.broadcast_shape(shape), 2)) / 2)

    def comparison(other):
        mode = problem.pick(*COMPARISONS)
        problem.describe(mode)
        truth = COMPARISONS[mode](a.values, other.values)
        return graph.pointwise(mode, a.tensor, other.tensor), truth

    conditions = [comparison(b)]
    logic = problem.pick(None, "logical_not", "logical_and", "logical_or")
    if logic in ("logical_and", "logical_or"):
        conditions.append(comparison(builder.number(0.5)))
    condition, truth = conditions[0]
    if logic:
        problem.describe(logic)
        tensors, truths = zip(*conditions, strict=True)
        condition, truth = graph.pointwise(logic, *tensors), getattr(torch, logic)(*truths)
    c = builder.input(problem.normal(shape))
    chosen = graph.where(condition, c.tensor, b.tensor)
    builder.finish(Value(chosen, torch.where(truth, c.values, b.values)))


def matmul(problem, builder):
    round_sizes = problem.chance(0.75)
    m, k, n = problem.size(130), *(problem.channels(128, round_sizes) for _ in range(2))
    count = problem.size(4)
    batches = problem.pick(((), ()), ((count,), (count,)), ((count,), ()), ((1,), (count,)))
    a = builder.prologue(builder.input(problem.normal((*batches[0], m, k))))
    b = builder.input(problem.normal((*batches[1], k, n), k**-0.5))
    problem.describe("matmul")
    scale = max(size_of_terms(torch.matmul, a.values, b.values), a.scale)
    builder.finish(Value(a.tensor @ b.tensor, a.values @ b.values, scale))


def convolution(problem, builder):
    direction = problem.pick("forward", "forward", *geometry.ROLES)
    shapes = geometry.convolution(problem, round_sizes=0.8)
    *roles, result = geometry.ROLES[direction]
    operands = [builder.input(shapes.values(problem, role)) for role in roles]
    if direction == "forward":
        operands[0] = builder.prologue(operands[0])
        tensor = graph.convolution(*(x.tensor for x in operands), **shapes.settings)
    else:
        gradient = getattr(graph, f"convolution_{direction}")
        tensor = gradient(*(x.tensor for x in operands), shapes.shapes[result], **shapes.settings)
    problem.describe(direction)
    problem.rough_default = shapes.suits_winograd or direction != "forward"
    a, b = (x.values for x in operands)
    scale = max(shapes.scale(direction, a, b), operands[0].scale)
    value = Value(tensor, shapes.compute(direction, a, b), scale)
    if direction == "backward_filter":  # cuDNN fuses nothing after it
        builder.output(value)
    else:
        builder.finish(value)


def resample(problem, builder):
    ndim = problem.pick(2, 2, 2, 3)
    shape, window, stride, padding = geometry.pooling(problem, ndim, problem.chance(0.75))
    mode = problem.pick("max", "average", "average_exclude_padding")
    problem.describe(mode, window=window, stride=stride, padding=padding)
    x = builder.input(problem.normal(shape))
    if mode == "max":
        values = getattr(T, f"max_pool{ndim}d")(x.values, window, stride, padding)
    else:
        pool = getattr(T, f"avg_pool{ndim}d")
        values = pool(x.values, window, stride, padding, count_include_pad=mode == "average")
    pooled = Value(graph.resample(x.tensor, mode, window, padding, stride), values)
    builder.output(builder.steps(pooled, problem.pick(0, 0, 1)))


def normalization(problem, builder):
    mode, backward = problem.pick("layer", "rms", "instance", "batch"), problem.chance(0.4)
    epsilon = problem.pick(1 / 16, 1 / 128)  # large, since a variance of few values may be near 0
    problem.describe(mode, "norm", backward=backward, epsilon=epsilon)
    if mode in ("layer", "rms"):
        shape = (
            *problem.shape(*problem.pick([70], [5, 17])),
            problem.channels(300, problem.chance(0.6)),
        )
        axes, small = (len(shape) - 1,), (*[1] * (len(shape) - 1), shape[-1])
    else:
        shape = (problem.size(5), problem.channels(64, problem.chance(0.7)), *problem.shape(9, 9))
        axes, small = (2, 3) if mode == "instance" else (0, 2, 3), (1, shape[1], 1, 1)
    x, weight = (
        builder.input(problem.normal(shape)),
        builder.input(problem.uniform(small), builder.wide),
    )
    leaves = [part.values.clone().requires_grad_() for part in (x, weight)]
    mean = 0 if mode == "rms" else leaves[0].mean(axes, True)
    inverse = ((leaves[0] - mean).square().mean(axes, True) + epsilon).rsqrt()
    y = leaves[1] * (leaves[0] - mean) * inverse
    statistics = [None if mode == "rms" else mean.detach(), inverse.detach()]
    if backward:
        dy = builder.input(problem.normal(shape))
        saved = [
            None if s is None else builder.input(s.numpy(), builder.wide).tensor for s in statistics
        ]
        found = graph.normalization_backward(mode, dy.tensor, x.tensor, weight.tensor, *saved)
        dx, dweight = torch.autograd.grad(y, leaves, dy.values)
        terms = math.sqrt(math.prod(shape) / math.prod(small))
        builder.output(Value(found.dx, dx, float(statistics[1].max())))
        builder.output(Value(found.dscale, dweight, terms), builder.wide)
        builder.output(Value(found.dbias, dy.values.sum_to_size(small), terms), builder.wide)
        return
    bias = None if mode == "rms" else builder.input(problem.normal(small), builder.wide)
    found = graph.normalization(mode, x.tensor, weight.tensor, bias and bias.tensor, epsilon)
    builder.output(Value(found.y, y.detach() + (bias.values if bias else 0)))
    if mode in ("instance", "batch") or problem.chance(0.5):
        for tensor, values in zip(found[1:], statistics, strict=True):
            if tensor is not None:
                builder.output(Value(tensor, values), builder.wide)


KINDS = [pointwise, matmul, convolution, normalization, of_inputs, resample, selection]
KINDS += [pointwise, matmul, convolution]


def draw(problem):
    problem.describe("graph")
    problem.irregular &= problem.chance(0.6)  # cuDNN refuses most irregular graphs
    builder = Builder(problem)
    problem.in_turn(KINDS)(problem, builder)
    operations = graph.OperationGraph(builder.inputs, builder.outputs)

    def run(handle, way):
        operations.plan(handle, way)(*(operand.array for operand in problem.operands))

    problem.run, problem.search = run, operations.search

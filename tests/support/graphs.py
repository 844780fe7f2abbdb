"""Graphs of each kind of operation, each with the same in PyTorch."""

import numpy as np

from cydnn import graph
from cydnn.graph import Tensor
from cydnn.runtime.arrays import allocate_layout

CASES = {}


def case(theirs):
    """Register a function that gives a graph's inputs and outputs."""

    def register(build):
        CASES[build.__name__] = build, theirs
        return build

    return register


def images(*shape, dtype="float16"):
    return Tensor(shape, dtype, "NHWC")


def layer():
    return images(2, 16, 9, 10), images(32, 16, 3, 3), images(1, 32, 1, 1)


@case(lambda F, x, w, b: F.relu(F.conv2d(x, w, b.ravel(), 2, 1)))
def convolution_bias_relu():
    x, w, b = layer()
    return [x, w, b], graph.relu(graph.convolution(x, w, padding=1, stride=2) + b)


@case(lambda F, x, w, b: F.gelu(F.conv2d(x, w) * 0.25 - b))
def convolution_with_a_constant():
    x, w, b = layer()
    return [x, w, b], graph.pointwise("gelu", graph.convolution(x, w) * 0.25 - b)


@case(lambda F, w, dy, x: F.conv_transpose2d(dy, w) * (x > 0))
def data_gradient_through_relu():
    x, w, _ = layer()
    dy = images(2, 32, 7, 8)
    return [w, dy, x], graph.pointwise(
        "relu_backward", graph.convolution_backward_data(w, dy, x.shape), x
    )


@case(lambda F, x, dy: F.conv2d(x.transpose(0, 1), dy.transpose(0, 1)).transpose(0, 1))
def filter_gradient():
    x, w, _ = layer()
    dy = images(2, 32, 7, 8)
    return [x, dy], graph.convolution_backward_filter(x, dy, w.shape)


@case(lambda F, a, b, bias: (a @ b + bias).tanh())
def matmul_of_matrices():
    a, b, bias = Tensor((24, 32), "bfloat16"), Tensor((32, 16), "bfloat16"), Tensor(16, "bfloat16")
    return [a, b, bias], graph.pointwise("tanh", a @ b + bias)


@case(lambda F, a, b: a @ b)
def matmul_of_batches():
    a, b = Tensor((3, 24, 32)), Tensor((3, 32, 16), strides=(512, 1, 32))
    return [a, b], a @ b


@case(lambda F, x, w: F.conv2d(x, w).sum((0, 2, 3), keepdim=True))
def sum_of_a_convolution():
    x, w, _ = layer()
    return [x, w], graph.reduce("add", graph.convolution(x, w), (0, 2, 3))


@case(lambda F, a, b: (a @ b).amax(2, keepdim=True))
def maximum_of_a_product():
    a, b = Tensor((2, 24, 32), "float16"), Tensor((2, 32, 16), "float16")
    return [a, b], graph.reduce("max", a @ b, -1)


@case(lambda F, a, b: a.where(a > b, 2 * b))
def selection():
    a, b = images(2, 16, 4, 4, dtype="float32"), images(2, 16, 4, 4, dtype="float32")
    return [a, b], graph.where(a > b, a, 2 * b)


@case(lambda F, x: F.max_pool2d(x, 3, 2, 1))
def max_pooling():
    x = images(2, 16, 9, 10)
    return [x], graph.resample(x, "max", 3, 1, 2)


@case(lambda F, x: F.avg_pool2d(x, (2, 3), 1, 1, count_include_pad=False))
def average_pooling():
    x = images(2, 16, 9, 10)
    return [x], graph.resample(x, "average_exclude_padding", (2, 3), 1, 1)


@case(lambda F, x, scale, bias: F.layer_norm(x, (64,), scale.ravel(), bias.ravel(), 0.01))
def layer_norm():
    x, scale, bias = Tensor((4, 6, 64), "float16"), Tensor((1, 1, 64)), Tensor((1, 1, 64))
    return [x, scale, bias], graph.normalization("layer", x, scale, bias, 0.01).y


@case(
    lambda F, x, scale: [F.rms_norm(x, (64,), scale[0], 1e-5), (x * x).mean(1, True).add(1e-5).rsqrt()]
)
def rms_norm_with_its_statistic():
    x, scale = Tensor((24, 64)), Tensor((1, 64))
    return [x, scale], graph.normalization("rms", x, scale)


def _with_statistics(y, x, axes):
    return [y, x.mean(axes, True), x.var(axes, False, True).add(1e-5).rsqrt()]


def _per_channel(mode):
    x, scale, bias = images(4, 16, 5, 6), *(images(1, 16, 1, 1, dtype="float32") for _ in range(2))
    return [x, scale, bias], graph.normalization(mode, x, scale, bias)


@case(
    lambda F, x, s, b: _with_statistics(
        F.batch_norm(x, None, None, s.ravel(), b.ravel(), True), x, (0, 2, 3)
    )
)
def batch_norm():
    return _per_channel("batch")


@case(
    lambda F, x, s, b: _with_statistics(F.instance_norm(x, None, None, s.ravel(), b.ravel()), x, (2, 3))
)
def instance_norm():
    return _per_channel("instance")


RELEASED = list(CASES)  # those whose pickles and saved searches are kept


@case(lambda F, q, k, v: F.scaled_dot_product_attention(q, k.mT, v, scale=0.125))
def attention():
    q, v = (Tensor((2, 3, 128, 64), "float16") for _ in range(2))
    k = Tensor((2, 3, 64, 128), "float16", strides=(24576, 8192, 1, 64))
    return [q, k, v], graph.softmax((q @ k) * 0.125) @ v


@case(
    lambda F, q, k, v, bias: F.scaled_dot_product_attention(
        q, k, v, bias + bias.new_full((128, 128), -np.inf).triu(1)
    )
)
def causal_attention_with_a_bias():
    q, k, v = (Tensor((2, 3, 128, 64), "float16") for _ in range(3))
    bias = Tensor((1, 3, 128, 128), "float16")
    return [q, k, v, bias], graph.attention(q, k, v, bias, causal=True)


@case(lambda F, a, b: (a @ b).tril())
def lower_triangle_of_a_product():
    a, b = Tensor((2, 24, 32), "float16"), Tensor((2, 32, 16), "float16")
    product = a @ b
    return [a, b], graph.where(graph.index(product, 1) >= graph.index(product, 2), product, 0)


def build(name):
    """The graph, and random values for its inputs."""
    inputs, outputs = CASES[name][0]()
    rng = np.random.default_rng(0)
    values = [rng.uniform(-1, 1, x.shape).astype(x.dtype) for x in inputs]
    return graph.OperationGraph(inputs, outputs), values


def on_device(operations, values):
    """The arrays of a plan: the inputs, and outputs that are all NaN."""
    layouts = operations.problem.layouts
    inputs = [allocate_layout(layout).copy_from(x) for layout, x in zip(layouts, values, strict=False)]
    return inputs, [output.fill(np.nan) for output in operations.empty_outputs()]


def run(handle, operations, values):
    inputs, outputs = on_device(operations, values)
    operations.plan(handle)(*inputs, *outputs)
    return outputs

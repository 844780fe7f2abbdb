"""`cydnn.functional`: one entry for each function, which draws its arguments and its right results."""

import math
from functools import partial

import numpy as np
import torch
import torch.nn.functional as T

from campaign import attention, geometry, norms, sequences
from campaign.calls import Call, gradients
from campaign.problems import precision_of_products
from cydnn import functional as F

aten = torch.ops.aten

# Each activation's settings, its formula, and for a gradient that takes the output, the gradient's.
ACTIVATIONS = {
    "relu": ((), torch.relu, lambda dy, y: aten.threshold_backward(dy, y, 0)),
    "elu": ((0.5,), T.elu, lambda dy, y: aten.elu_backward(dy, 0.5, 1, 1, True, y)),
    "sigmoid": ((), torch.sigmoid, aten.sigmoid_backward),
    "tanh": ((), torch.tanh, aten.tanh_backward),
    # clamp has the slope 1 at the ceiling itself, as cydnn has.
    "relu6": ((), lambda x: x.clamp(0, 6), None),
    "clipped_relu": ((1.5,), lambda x, ceiling: x.clamp(0, ceiling), None),
    "silu": ((), T.silu, None),
}
FUSED = {None: lambda x: x}
FUSED |= {name: entry[1] for name, entry in ACTIVATIONS.items() if name != "clipped_relu"}


def _any_shape(problem):
    return problem.shape(*problem.pick([3000], [40, 130], [5, 33, 40], [4, 64, 9, 9], [3, 9, 4, 5, 5]))


def _images(problem):
    return problem.shape(5, 40, *problem.pick([], [40], [9, 9], [9, 9], [4, 5, 5]))


def activation(problem, call):
    settings, formula, from_output = ACTIVATIONS[call.forward_name]
    x = problem.normal(_any_shape(problem), 3)
    if not call.is_backward:
        x = call.input("input", x)
        call.gives(formula(x.values, *settings), scale=0.1, over=x)
        call.takes(x, *settings)
        return
    dy = call.input("grad_output", problem.normal(x.shape))
    if from_output:
        kept = call.input("output", formula(torch.tensor(x), *settings))
        want = from_output(dy.values, kept.values)
    else:
        kept = call.input("input", x)
        (want,) = gradients(lambda x: formula(x, *settings), dy, kept)
    call.gives(want, scale=0.5, over=dy)
    call.takes(dy, kept, *settings)


def softmax(problem, call):
    x = problem.normal(_any_shape(problem), 2)
    axis, name = problem.between(-x.ndim, x.ndim - 1), call.forward_name
    if not call.is_backward:
        x = call.input("input", x + problem.pick(0, 0, 100))
        scale = 1 / x.shape[axis] if name == "softmax" else 1
        call.gives(getattr(T, name)(x.values, axis), scale=scale, over=x)
        call.takes(x, axis)
        return
    dy = call.input("grad_output", problem.normal(x.shape))
    y = call.input("output", getattr(T, name)(torch.tensor(x), axis))
    want = getattr(torch, f"_{name}_backward_data")(dy.values, y.values, axis, torch.float64)
    call.gives(want, scale=float(y.values.max()) if name == "softmax" else 1, over=dy)
    call.takes(dy, y, axis)


def _one_input(problem, call, x, formula, *settings, **options):
    """A function of one array, or its gradient from that array."""
    x = call.input("input", x)
    y = formula(x.values)
    if call.is_backward:
        dy = call.input("grad_output", problem.normal(y.shape))
        call.gives(*gradients(formula, dy, x))
        call.takes(dy, x, *settings, **options)
    else:
        call.gives(y)
        call.takes(x, *settings, **options)


def pool(problem, call):
    ndim = problem.pick(1, 2, 2, 3)
    shape, *settings = geometry.pooling(problem, ndim)
    options = {"ceil_mode": problem.chance(0.3)}
    if call.forward_name == "avg_pool":
        options["count_include_pad"] = problem.chance(0.5)
    x = problem.normal(shape)
    if problem.chance(0.3):
        x = np.round(x) + 0.5  # of equal maxima, the first takes the gradient on both sides
    theirs = getattr(T, f"{call.forward_name}{ndim}d")
    _one_input(problem, call, x, lambda x: theirs(x, *settings, **options), *settings, **options)


def local_response_norm(problem, call):
    shape = problem.shape(4, 40, *problem.pick([30], [7, 7], [3, 4, 4]))
    settings = problem.pick(1, 2, 3, 4, 5, 9), problem.pick(0.125, 1.0), 0.75, problem.pick(1.0, 2.0)
    x = problem.normal(shape)
    _one_input(problem, call, x, lambda x: T.local_response_norm(x, *settings), *settings)


def batch_norm(problem, call):
    _, *rest = _images(problem)
    shape, per_activation = (1 + problem.size(5), *rest), problem.chance(0.2)
    small = shape[1:] if per_activation else shape[1:2]
    training = {"batch_norm": problem.chance(0.6), "batch_norm_backward": True}.get(call.name, False)
    eps = problem.pick(1 / 16, 1 / 128)  # large, since a variance of few values may be near 0
    wide = "float64" if call.dtype == "float64" else "float32"
    x = call.input("input", problem.normal(shape) + 0.5)
    weight = call.input("weight", problem.uniform(small), wide)
    mean = call.exact("running_mean", problem.normal(small), wide)
    variance = call.exact("running_var", problem.uniform(small), wide)
    running = [mean.values.ravel(), variance.values.ravel()]

    def formula(x, weight, bias):
        channels = x.reshape(shape[0], math.prod(small), -1)
        y = T.batch_norm(channels, *running, weight.ravel(), bias.ravel(), training, 0.25, eps)
        return y.reshape(shape)

    columns = x.values.reshape(shape[0], math.prod(small), -1)
    batch_mean = columns.mean((0, 2)).reshape(small)
    invstd = (columns.var((0, 2), correction=0) + eps).rsqrt().reshape(small)
    bias, options = call.input("bias", problem.normal(small), wide), {"per_activation": per_activation}
    if call.is_backward:
        dy = call.input("grad_output", problem.normal(shape))
        dx, dweight, dbias = gradients(formula, dy, x, weight, bias)
        call.gives(dx, scale=invstd.max() if training else 1)
        terms = 2 * math.sqrt(math.prod(shape) / math.prod(small))
        call.also_gives(dweight=dweight, dbias=dbias, scale=terms)
        if not training:
            call.takes(dy, x, mean, variance, weight, eps, **options)
        elif problem.chance(0.5):
            saved = call.exact("mean", batch_mean, wide), call.exact("invstd", invstd, wide)
            call.takes(dy, x, weight, *saved, eps, **options)
        else:
            call.takes(dy, x, weight, eps=eps, **options)
        return
    call.gives(formula(x.values, weight.values, bias.values), scale=invstd.max() if training else 1)
    if training:
        call.also_gives(mean=batch_mean, invstd=invstd, scale=invstd.max())
        for operand, values in zip((mean, variance), running, strict=True):
            problem.expect(operand.name, values.reshape(small), call.precision)
    call.takes(x, mean, variance, weight, bias, training, 0.25, eps, return_stats=training, **options)


def _convolution(problem, call, direction):
    """The geometry, both inputs, the right result, its scale, and the keywords."""
    shapes, math_type = geometry.convolution(problem, least_axes=1), problem.pick("default", "fma")
    if problem.chance(0.25):
        shapes = geometry.Uneven(problem, shapes)
    call.precision = precision_of_products(call.dtype, math_type)
    problem.rough_default = shapes.suits_winograd or (
        direction != "forward" and call.dtype != "float32"
    )
    a, b = (call.input(role, shapes.values(problem, role)) for role in geometry.ROLES[direction][:2])
    options = shapes.settings | {"math_type": math_type}
    if direction != "forward":
        options["deterministic"] = problem.chance(0.3)
    want, scale = (method(direction, a.values, b.values) for method in (shapes.compute, shapes.scale))
    return shapes, a, b, want, scale, options


def _bias(problem, call, want):
    """A bias or None, and `want` with it."""
    if problem.chance(0.4):
        return None, want
    bias = call.input("bias", problem.normal(want.shape[1]))
    return bias, want + bias.values.reshape(-1, *[1] * (want.ndim - 2))


def conv(problem, call):
    _, x, w, want, scale, options = _convolution(problem, call, "forward")
    bias, want = _bias(problem, call, want)
    z = call.input("residual", problem.normal(want.shape)) if problem.chance(0.3) else None
    name = problem.pick(None, "relu", problem.pick(*FUSED))
    if name not in (None, "relu"):
        call.precision = precision_of_products(call.dtype)  # the GPU's own tanh has TF32's digits
    call.gives(FUSED[name](want + z.values if z else want), scale=scale + 1, over=z)
    call.takes(x, w, bias, activation=name, residual=z, **options)


def conv_transpose(problem, call):
    shapes, w, x, want, scale, options = _convolution(problem, call, "backward_data")
    bias, want = _bias(problem, call, want)
    call.gives(want, scale=scale + 1)
    call.takes(x, w, bias, output_size=shapes.shapes["x"][2:], **options)


def conv_gradient(direction, order, problem, call):
    """`order` has the arguments: a and b are the direction's inputs, and s is its result's shape."""
    _, a, b, want, scale, options = _convolution(problem, call, direction)
    call.gives(want, scale=scale)
    call.takes(*({"a": a, "b": b, "s": tuple(want.shape)}[letter] for letter in order), **options)


def conv_backward_bias(problem, call):
    shape = problem.shape(5, 70, *problem.pick([40], [9, 9], [4, 5, 5]))
    dy = call.input("grad_output", problem.normal(shape))
    want = dy.values.sum([0, *range(2, len(shape))])
    call.gives(want, scale=math.sqrt(math.prod(shape) / shape[1]))
    call.takes(dy)


def dropout(problem, call):
    """The mask is random, so it is read from the result, and must keep the right share."""
    shape, p, seed = _any_shape(problem), problem.pick(0.125, 0.5, 0.75), problem.between(0, 99)
    x, dy = (call.input(name, problem.uniform(shape)) for name in ("input", "grad_output"))
    out = problem.output("out", shape, call.dtype, call.format)
    problem.describe(p=p, seed=seed)
    precision = "float32" if call.dtype == "float64" else call.dtype  # cuDNN's p is a float

    def masked(operand):
        return lambda results: operand.values.numpy() * (results["first"] != 0) / (1 - p)

    source = dy if call.is_backward else x
    problem.expect("first", masked(x), precision)
    problem.expect("out", masked(source), precision)
    problem.expect("kept", 1 - p, "float64", margin=3.5 / math.sqrt(math.prod(shape)))

    def run(handle, way):
        if call.name == "manual_seed":
            F.manual_seed(seed)
        given = out.array if call.name == "dropout" else None
        first, mask = F.dropout(x.array, p, return_mask=True, out=given, handle=handle)
        if call.is_backward:
            F.dropout_backward(dy.array, mask, out=out.array, handle=handle)
        elif call.name == "manual_seed":
            F.manual_seed(seed)
            F.dropout(x.array, p, out=out.array, handle=handle)
        first = first.to_host()
        return {"first": first, "kept": np.mean(first != 0)}

    problem.run = run


def _both(draw, *names):
    return {name + suffix: draw for name in names for suffix in ("", "_backward")}


FUNCTIONS = {
    "conv": conv,
    **_both(pool, "max_pool", "avg_pool"),
    **_both(softmax, "softmax", "log_softmax"),
    **_both(batch_norm, "batch_norm"),
    "batch_norm_inference_backward": batch_norm,
    **_both(norms.function, "layer_norm", "rms_norm", "group_norm"),
    "conv_backward_input": partial(conv_gradient, "backward_data", "bas"),
    "conv_backward_weight": partial(conv_gradient, "backward_filter", "bas"),
    "conv_backward_bias": conv_backward_bias,
    "conv_transpose": conv_transpose,
    "conv_transpose_backward_input": partial(conv_gradient, "forward", "ab"),
    "conv_transpose_backward_weight": partial(conv_gradient, "backward_filter", "abs"),
    **_both(activation, *ACTIVATIONS),
    **_both(local_response_norm, "local_response_norm"),
    **_both(dropout, "dropout"),
    **_both(attention.function, "scaled_dot_product_attention"),
    "manual_seed": dropout,
    **_both(sequences.recurrent, "lstm", "gru", "rnn"),
    **_both(sequences.ctc_loss, "ctc_loss"),
}


def draw(problem):
    name = problem.in_turn(list(FUNCTIONS))
    FUNCTIONS[name](problem, Call(problem, name))

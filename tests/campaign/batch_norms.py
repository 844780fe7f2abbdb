"""`Handle`'s batch normalisation: inference, training, or training and then its backward pass."""

import math

import torch
import torch.nn.functional as T

import cydnn
from campaign import convolutions
from campaign.calls import on_device
from campaign.fusions import ACTIVATIONS
from campaign.problems import ALIGNED_OR_NOT, FLOATS

MOMENTUM = 0.25


def _shape(problem):
    """Some are small, and some so deep that many blocks share a channel."""
    most = problem.pick(
        [6, 40, 9, 9], [3, 9, 4, 5, 5], [40, 6, 40, 40], [3000, 40, 1, 1], [300, 9, 3, 3]
    )
    images, *rest = problem.shape(*most)
    return images + 2, *rest


def draw(problem):
    step = problem.in_turn(["inference", "training", "backward"])
    dtype, format, shape = problem.pick(*FLOATS), problem.pick("NCHW", "NHWC"), _shape(problem)
    small = (1, *shape[1:]) if problem.chance(0.2) else (1, shape[1], *[1] * len(shape[2:]))
    smooth = ["identity", "identity", "tanh", "swish"]
    mode = problem.pick("relu", "relu", "relu", *(smooth if step == "backward" else ACTIVATIONS))
    residual = problem.pick(None, None, "apart", "in place")
    blends = mode == "identity" and not residual
    alpha, beta = problem.pick((1, 0), (-0.75, 0.5)) if blends else (1, 0)
    epsilon, persistent = problem.pick(1 / 16, 1 / 128), problem.pick(None, None, False, True)
    problem.describe("batch norm", step, mode, residual=residual, beta=beta, persistent=persistent)
    wide = "float64" if dtype == "float64" else "float32"

    def parameter(name, values):
        return problem.input(name, values, wide, freedoms=ALIGNED_OR_NOT)

    def like(name, other):
        return problem.add(name, other.layout, other.offset).assign(problem.normal(shape))

    x = problem.input("x", problem.normal(shape) + problem.pick(0.5, 8), dtype, format)
    y = (
        like("y", x)
        if problem.chance(0.8)
        else problem.input("y", problem.normal(shape), dtype, format)
    )
    z = y if residual == "in place" else like("z", y) if residual else None
    scale, variance = (parameter(name, problem.uniform(small)) for name in ("scale", "variance"))
    bias, mean = (parameter(name, problem.normal(small)) for name in ("bias", "mean"))

    leaves = [operand.values.requires_grad_() for operand in (x, scale, bias)]
    running = mean.values.ravel(), variance.values.ravel()
    columns = leaves[0].reshape(shape[0], math.prod(small), -1)
    affine = [leaf.ravel() for leaf in leaves[1:]]
    before = T.batch_norm(columns, *running, *affine, step != "inference", MOMENTUM, epsilon)
    before = before.reshape(shape) + (z.values if z else 0)
    settings, formula = ACTIVATIONS[mode]
    after = formula(before)
    steepest = float((columns.detach().var((0, 2), correction=0) + epsilon).rsqrt().max()) + 2
    problem.expect("y", alpha * after.detach() + beta * y.values, dtype, steepest)
    if step != "inference":
        problem.expect("mean", running[0].reshape(small), wide)
        problem.expect("variance", running[1].reshape(small), wide)

    gradients = []
    if step == "backward":
        dy, dx, dz = like("dy", y), like("dx", x), like("dz", y) if residual else None
        dy.assign(dy.values * (before.detach().abs() > 0.1))  # where rounding cannot cross ReLU's kink
        dscale, dbias = (parameter(name, problem.normal(small)) for name in ("dscale", "dbias"))
        by_x, *by_parameters, by_z = torch.autograd.grad(after, [*leaves, before], dy.values)
        problem.expect("dx", alpha * by_x + beta * dx.values, dtype, steepest)
        terms = 2 * math.sqrt(math.prod(shape) / math.prod(small))
        for operand, values in zip((dscale, dbias), by_parameters, strict=True):
            problem.expect(operand.name, values + beta * operand.values, dtype, terms)
        if dz:
            problem.expect("dz", by_z, dtype)
        gradients = [dy, dx, dscale, dbias, dz]

    x_desc, y_desc, bn_desc = map(convolutions.descriptor, (x, y, scale))
    activation = cydnn.ActivationDescriptor(mode, **settings)

    def run(handle, way):
        arguments = map(on_device, (x_desc, x, y_desc, y, bn_desc, scale, bias, mean, variance))
        blend = {"alpha": alpha, "beta": beta}
        options = {"epsilon": epsilon, "residual": on_device(z), "activation": activation, **blend}
        if step == "inference":
            handle.batch_norm_inference(*arguments, **options)
            return
        state = handle.batch_norm_training(
            *arguments, momentum=MOMENTUM, persistent=persistent, **options
        )
        if gradients:
            *arrays, dresidual = map(on_device, gradients)
            handle.batch_norm_backward(
                state, *arrays, dresidual=dresidual, parameter_beta=beta, **blend
            )

    problem.run = run

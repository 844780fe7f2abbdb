"""`ConvolutionDescriptor.forward_bias_activation`."""

from dataclasses import replace

import torch
import torch.nn.functional as T

import cydnn
from campaign import convolutions, geometry
from campaign.problems import ALIGNED_OR_NOT, FLOATS, HALVES
from cydnn.tuning.choices import Unfused

# Each mode, with the settings of its descriptor and its formula.
ACTIVATIONS = {
    "identity": ({}, lambda x: x),
    "relu": ({}, torch.relu),
    "clipped_relu": ({"coef": 1.5}, lambda x: x.clamp(0, 1.5)),
    "elu": ({"coef": 0.5}, lambda x: T.elu(x, 0.5)),
    "sigmoid": ({}, torch.sigmoid),
    "tanh": ({}, torch.tanh),
    "swish": ({"swish_beta": 1.5}, lambda x: x * torch.sigmoid(1.5 * x)),
}
# Those with precompiled kernels have the most ways, and come more often.
MODES = [*ACTIVATIONS, "relu", "relu", "relu", "identity"]
MOST_UNFUSED = 12


def draw(problem):
    dtype, format = problem.pick(*FLOATS, *HALVES), problem.pick("NCHW", "NHWC", "NHWC")
    shapes = geometry.convolution(problem, [*geometry.KINDS, "one pixel"], round_sizes=0.6)
    fill(problem, shapes, dtype, format)


def fill(problem, shapes, dtype, format, **choices):
    mode = problem.in_turn(MODES)
    problem.words.insert(0, f"fused {mode}")
    settings, formula = ACTIVATIONS[mode]
    conv, precision = convolutions.describe(problem, shapes, dtype, **choices)
    if precision == "float32" and mode not in ("identity", "relu"):
        precision = "tf32"  # the GPU's own tanh has as few digits
    x, w, y = (convolutions.operand(problem, shapes, role, dtype, format) for role in "xwy")
    for given in x, w:
        given.assign(shapes.values(problem, given.name))
    per_channel = (1, y.shape[1], *[1] * shapes.ndim)
    bias = problem.input("bias", problem.normal(per_channel, 0.5), dtype, format, ALIGNED_OR_NOT)
    residual = problem.pick(None, None, "apart", "in place")
    alpha1, alpha2 = problem.pick((1, 1), (1, 1), (0.5, 1), (-0.75, 0.5))
    problem.describe(residual=residual, alpha1=alpha1, alpha2=alpha2)
    total = alpha1 * shapes.compute("forward", x.values, w.values) + bias.values
    z = None
    if residual:
        z = y if residual == "in place" else problem.add("z", y.layout, problem.pick(0, y.offset))
        total += alpha2 * z.assign(problem.normal(y.shape)).values
    scale = abs(alpha1) * shapes.scale("forward", x.values, w.values) + 0.5
    problem.expect("y", formula(total), precision, scale)

    operands = x, w, bias, y
    x_desc, w_desc, _, y_desc = descriptors = list(map(convolutions.descriptor, operands))
    epilogue = {
        "activation": cydnn.ActivationDescriptor(mode, **settings),
        "z_desc": y_desc if z else None,
        "alpha1": alpha1,
        "alpha2": alpha2,
    }

    def run(handle, way):
        arguments = convolutions.arguments(descriptors, operands)
        conv.forward_bias_activation(handle, *arguments, z=z and z.array, algo=way, **epilogue)

    def search(handle, time_budget):
        rows = conv.search_forward_bias_activation(
            handle, *descriptors, **epilogue, time_budget=time_budget
        )
        if time_budget != 0:
            return rows
        # The separate kernels begin with the plain convolution's winner, which may be any of its ways.
        plain = conv.search_forward(handle, x_desc, w_desc, y_desc, time_budget=0)
        others = [replace(row, choice=Unfused(row.choice)) for row in plain if not row.ok]
        problem.rng.shuffle(others)
        return [*rows, *others[:MOST_UNFUSED]]

    problem.run, problem.search = run, search

"""The three directions of `ConvolutionDescriptor`."""

import math

import cydnn
from campaign import geometry
from campaign.problems import FLOATS, PACKED, STRIDED, precision_of_products

MODES = "cross_correlation", "cross_correlation", "convolution"
MATH_TYPES = "default", "default", "tensor_op", "allow_conversion", "fma"


def describe(problem, shapes, dtype, modes=MODES, math_types=MATH_TYPES):
    """A descriptor with a random mode and math type, and the precision of its results."""
    mode, math_type = problem.pick(*modes), problem.pick(*math_types)
    problem.describe(mode, math_type=math_type)
    shapes.flips, problem.rough_default = mode == "convolution", shapes.suits_winograd
    conv = cydnn.ConvolutionDescriptor(**shapes.settings, mode=mode, math_type=math_type)
    return conv, precision_of_products(dtype, math_type)


def descriptor(operand):
    if operand.name == "w":
        return cydnn.FilterDescriptor(operand.shape, operand.dtype, operand.layout.format)
    return cydnn.TensorDescriptor(operand.shape, operand.dtype, strides=operand.strides)


def operand(problem, shapes, role, dtype, format):
    """x, w or y, with only poison in it."""
    return problem.output(role, shapes.shapes[role], dtype, format, PACKED if role == "w" else STRIDED)


def arguments(descriptors, operands):
    """Each descriptor, followed by its array."""
    pairs = zip(descriptors, operands, strict=True)
    return [part for described, operand in pairs for part in (described, operand.array)]


def draw(problem):
    direction = problem.in_turn(list(geometry.ROLES))
    dtype, format = problem.pick(*FLOATS), problem.pick("NCHW", "NHWC")
    fill(problem, geometry.convolution(problem), dtype, format, direction)


def fill(problem, shapes, dtype, format, direction="forward", **choices):
    problem.words.insert(0, direction)
    conv, precision = describe(problem, shapes, dtype, **choices)
    operands = [operand(problem, shapes, role, dtype, format) for role in geometry.ROLES[direction]]
    a, b, out = operands
    for given in a, b:
        given.assign(shapes.values(problem, given.name))
    alpha, beta = problem.pick((1, 0), (1, 0), (1, 0), (-0.75, 0), (1, 1), (1.5, -0.5))
    problem.describe(alpha=alpha, beta=beta)
    scale = abs(alpha) * shapes.scale(direction, a.values, b.values) + abs(beta)
    if problem.nonfinite and problem.chance(0.5):
        _plant_nonfinite(problem, b if a.name == "w" else a)
    want = alpha * shapes.compute(direction, a.values, b.values)
    if beta:
        want += beta * out.assign(problem.normal(out.shape)).values
    problem.expect(out.name, want, precision, scale)
    problem.rough_default |= direction != "forward" and dtype != "float32"  # atomic sums
    descriptors = list(map(descriptor, operands))

    def run(handle, way):
        compute = getattr(conv, direction)
        compute(handle, *arguments(descriptors, operands), algo=way, alpha=alpha, beta=beta)

    def search(handle, **options):
        return getattr(conv, f"search_{direction}")(handle, *descriptors, **options)

    problem.run, problem.search = run, search


def _plant_nonfinite(problem, images):
    values = images.values
    value, at = problem.pick(math.nan, math.inf, -math.inf), problem.between(0, values.numel() - 1)
    values.view(-1)[at] = value
    images.assign(values)
    problem.describe(f"with {value} at {at}")

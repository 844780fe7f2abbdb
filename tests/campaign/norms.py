"""`NormalizationProblem`, and `functional`'s layer, RMS and group norm."""

import math

import torch.nn.functional as T

import cydnn
from campaign.calls import gradients
from campaign.problems import ALIGNED_OR_NOT, FLOATS
from support.norms import by_pytorch

EPSILON = 1 / 16  # large, since a variance of few values may be near 0


def _wide(dtype):
    return "float64" if dtype == "float64" else "float32"


def _images(problem):
    """A shape and its groups."""
    images, groups, members, *space = problem.shape(
        4, 8, 10, *problem.pick([], [60], [20, 20], [4, 5, 5])
    )
    return (images + 1, groups * members, *space), groups


def _keywords(problem):
    """Those of `NormalizationProblem.of`."""
    norm, dtype = problem.in_turn(["layer", "rms", "group", "batch"]), problem.pick(*FLOATS)
    keywords = {"norm": norm, "dtype": dtype, "epsilon": EPSILON, "weight": problem.chance(0.8)}
    keywords["parameter_dtype"] = problem.pick(dtype, _wide(dtype))
    if norm in ("layer", "rms"):
        return keywords | {"input": (problem.size(300), problem.channels(3000, problem.chance(0.7)))}
    shape, groups = _images(problem)
    keywords |= {"input": shape, "format": problem.pick("NCHW", "NHWC")}
    return keywords | {"groups": groups if norm == "group" else None}


def draw(problem):
    keywords = _keywords(problem)
    forward = wanted = cydnn.NormalizationProblem.of(**keywords, statistics=problem.chance(0.5))
    if problem.chance(0.5):
        wanted = cydnn.NormalizationProblem.of(**keywords, direction="backward")
    problem.describe(str(wanted))
    layouts, operands = dict(zip(wanted.operands, wanted.layouts, strict=True)), {}

    def place(name):
        return layouts[name].dtype, layouts[name].format, ALIGNED_OR_NOT

    for name in "x", "weight", "bias", "dy":
        if name in layouts:
            operands[name] = problem.input(
                name, problem.normal(layouts[name].shape) + 0.5, *place(name)
            )
    right = by_pytorch(forward, **{name: x.values.numpy() for name, x in operands.items()})
    for name, layout, written, *_ in wanted._operands:
        if written:
            operands[name] = problem.output(name, layout.shape, *place(name))
            terms = math.prod(wanted.input) / layout.size if name in ("dweight", "dbias") else 1
            scale = 2 * math.sqrt(terms) * max(1, right["invstd"].max())
            problem.expect(name, right[name], wanted.dtype, scale)
        elif name not in operands:
            operands[name] = problem.input(name, right[name], *place(name))

    def run(handle, way):
        wanted.plan(handle, way)(*(operands[name].array for name in wanted.operands))

    problem.run = run
    problem.search = lambda handle, time_budget: wanted.search(handle, time_budget=time_budget)


def function(problem, call):
    """An entry of `campaign.functions`."""
    if call.forward_name == "group_norm":
        shape, extent = _images(problem)
        small = shape[1:2]
    else:
        shape = problem.shape(*problem.pick([3000], [40, 900], [5, 33, 40], [4, 9, 9, 16]))
        extent = small = shape[-problem.between(1, len(shape)) :]
    x, dtype = (
        call.input("input", problem.normal(shape) + 0.5),
        problem.pick(call.dtype, _wide(call.dtype)),
    )
    names = ("weight",) if call.forward_name == "rms_norm" else ("weight", "bias")
    parameters = [call.input(name, problem.normal(small), dtype) for name in names]

    def formula(x, *parameters):
        return getattr(T, call.forward_name)(x.contiguous(), extent, *parameters, eps=EPSILON)

    if not call.is_backward:
        call.gives(formula(x.values, *(p.values for p in parameters)), scale=4, over=x)
        call.takes(x, extent, *parameters, eps=EPSILON)
        return
    dy = call.input("grad_output", problem.normal(shape))
    dx, *others = gradients(formula, dy, x, *parameters)
    call.gives(dx, scale=4, over=dy)
    terms = 2 * math.sqrt(math.prod(shape) / math.prod(small))
    call.also_gives(terms, **dict(zip(("dweight", "dbias"), others, strict=False)))
    call.takes(dy, x, extent, parameters[0], eps=EPSILON)

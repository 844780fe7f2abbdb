"""The kernel that engines are checked against. With no GPU, it runs in the emulator."""

import inspect

import numpy as np
import pytest

import cydnn
from cydnn import graph
from cydnn.graph import OperationGraph, Tensor
from cydnn.reference.arithmetic import REDUCTIONS
from cydnn.reference.pointwise import FORMULAS
from cydnn.runtime.arrays import allocate_layout
from support import assert_close
from support.convolutions import DIRECTIONS, Case
from support.graphs import CASES, build, images, on_device

pytestmark = pytest.mark.usefixtures("emulated")
STEPWISE = cydnn.OwnKernel("stepwise")


def check(handle, operations, values=None, tolerance=None):
    if values is None:
        rng, layouts = np.random.default_rng(0), operations.problem.layouts
        values = [rng.uniform(-1, 1, x.shape).astype(x.dtype) for x in layouts]
        values = values[: -operations.problem.outputs]
    inputs, outputs = on_device(operations, values)
    operations.plan(handle, STEPWISE)(*inputs, *outputs)
    for got, expected in zip(outputs, operations.evaluate(*values), strict=True):
        assert_close(got, expected, tolerance or (2e-6 if got.dtype == "float32" else None))


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_graph_is_right(handle, name):
    check(handle, *build(name), tolerance=1e-2)


@pytest.mark.parametrize("mode", FORMULAS)
def test_each_pointwise_mode_follows_its_formula(handle, rng, mode):
    parameters = inspect.signature(FORMULAS[mode]).parameters.values()
    operands = [Tensor(61, "float64") for p in parameters if p.default is p.empty]
    chosen = {"lower_clip": -0.4, "upper_clip": 0.6, "slope": 0.1, "alpha": 0.5, "beta": 2, "scale": 3}
    values = [rng.integers(-8, 9, 61) / 4 for _ in operands]
    if mode in ("log", "sqrt", "rsqrt", "reciprocal", "pow", "div", "mod"):
        values = [np.abs(x) + 0.25 for x in values]
    for settings in {}, {p.name: chosen[p.name] for p in parameters if p.name in chosen}:
        result = graph.pointwise(mode, *operands, **settings)
        check(handle, OperationGraph(operands, result.set("float64")), values)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("seed", range(12))
def test_convolutions_of_any_geometry_are_right(handle, direction, seed):
    case = Case.random(seed, "float32", ["NCHW", "NHWC"][seed % 2], 2 + (seed > 8))
    a, b, result = map(Tensor.like, case.descriptors(direction))
    if direction == "forward":
        result = graph.convolution(a, b, case.conv)
    else:
        result = getattr(graph, f"convolution_{direction}")(a, b, result.shape, case.conv)
    check(handle, OperationGraph([a, b], result))


@pytest.mark.parametrize("op", REDUCTIONS)
@pytest.mark.parametrize("axis", [None, 1, (0, 2), ()])
def test_each_reduction_is_right(handle, rng, op, axis):
    x, values = (
        Tensor((3, 70, 5), "float64"),
        rng.uniform(0.9, 1.1, (3, 70, 5)) * rng.choice([-1, 1], 5),
    )
    values[0, 0, 0] = 0
    check(handle, OperationGraph(x, graph.reduce(op, x, axis)), [values])


@pytest.mark.parametrize("mode", ["layer", "rms", "batch", "instance"])
def test_a_normalisations_gradients_are_right(handle, mode):
    x, dy = (images(3, 4, 5, 6, dtype="float32") for _ in range(2))
    scale = Tensor((1, 1, 5, 6) if mode in ("layer", "rms") else (1, 4, 1, 1))
    statistics = graph.normalization(mode, x, scale, scale)[1:]
    saved = [None if part is None else Tensor(part.shape) for part in statistics]
    gradients = graph.normalization_backward(mode, dy, x, scale, *saved)
    check(handle, OperationGraph([dy, x, scale, *saved], gradients))


def test_what_fits_no_single_stage_goes_through_the_workspace(handle):
    a, b = Tensor((2, 1, 5, 70)), Tensor((3, 70, 4), strides=(600, 1, 140))
    scores = a @ b
    weights = graph.pointwise("exp", scores - graph.reduce("max", scores, -1))
    y = weights / graph.reduce("add", weights, -1)
    for _ in range(30):
        y = graph.pointwise("tanh", y) + y
    operations = OperationGraph([a, b], y)
    assert operations.plan(handle, STEPWISE).workspace_size > 0
    check(handle, operations, tolerance=1e-4)


@pytest.mark.parametrize(
    "dtype", ["float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "int8", "uint8", "int32", "int64"]
)
def test_each_type_is_read_and_rounded_as_numpy_does_it(handle, rng, dtype):
    x = Tensor(500)
    values = (rng.uniform(-1, 1, 500) * 2.0 ** rng.integers(-18, 7, 500)).astype("float32")
    values = np.abs(values) if dtype == "uint8" else values
    narrow = graph.pointwise("identity", x).set(dtype)
    stored = allocate_layout(narrow.layout)
    OperationGraph(x, narrow).plan(handle, STEPWISE)(cydnn.to_device(values), stored)
    expected = (np.rint(values) if "int" in dtype else values).astype(stored.dtype).astype("float32")
    again, read = Tensor(500, dtype), cydnn.empty(500)
    OperationGraph(again, (again * 1).set("float32")).plan(handle, STEPWISE)(stored, read)
    assert (stored.to_host().astype("float32") == expected).all()
    assert (read.to_host() == expected).all()

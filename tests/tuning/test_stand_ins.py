"""Faults that a graph's own operations hide from random numbers still fail the engine's trial."""

import logging

import numpy as np
import pytest

import cydnn
from cydnn import graph
from cydnn._calls.failures import not_supported
from cydnn.graph import OperationGraph, Tensor
from cydnn.tuning import stand_ins, trust
from cydnn.tuning.graph import GraphProblem
from cydnn.tuning.ways import Terms, Way
from support import assert_close
from support.graphs import build, run

# Each needs b, and random numbers of at most 1 never show it.
HIDING = {
    "a threshold": lambda x, b: graph.where(x > 100, b, x),
    "a test for NaN": lambda x, b: graph.where(graph.pointwise("cmp_neq", x, x), b, x),
    "a maximum": lambda x, b: graph.pointwise("max", x + b, 50),
    "a small factor": lambda x, b: x + b * 1e-6,
    "a clip": lambda x, b: graph.pointwise("relu", x + b, lower_clip=10),
    "a mean": lambda x, b: graph.reduce("avg", graph.pointwise("sigmoid", x * b), (0, 1, 2)),
    "a floor": lambda x, b: x + graph.pointwise("floor", graph.pointwise("sigmoid", b)),
}


def of_x_and_b(formula):
    x, b = Tensor((5, 18, 24)), Tensor((1, 18, 1))
    return OperationGraph([x, b], formula(x, b))


def right(problem, *inputs):
    return problem.evaluate(*inputs)[0]


def misreading_b(problem, x, b):
    return right(problem, x, np.roll(b, 1))


def with_padding(problem, x, b):
    """As if there were as many zeros again behind x."""
    return right(problem, x, b) + right(problem, 0 * x, b)


@pytest.fixture
def engine(emulated, monkeypatch):
    """Gives a made-up engine, whose output is `compute(problem, *inputs)`."""

    class Runner:
        workspace_size = 0

        def __init__(self, problem, compute):
            self.problem, self.compute = problem, compute

        def run(self, handle, addresses, workspace):
            *inputs, output = (x.at(at) for x, at in zip(self.problem.layouts, addresses, strict=True))
            output[...] = self.compute(self.problem, *inputs)

    def offer(compute, only=None):
        def way(problem, handle, terms, choice):
            if only not in (None, problem):
                raise not_supported("it takes one graph")
            notes = ("runtime_compilation",)
            return Way(choice, problem.math_type, notes, lambda: Runner(problem, compute))

        trust.forget()
        monkeypatch.setattr(GraphProblem, "_way", way)
        return cydnn.Engine(1)

    yield offer
    trust.forget()


def check_only_a_stand_in_tells(handle, operations, engine, wrong):
    assert operations.plan(handle, engine(right)).choice == cydnn.Engine(1)
    with pytest.raises(cydnn.NotSupportedError, match="wrong result: on a stand-in graph, .* differ"):
        operations.plan(cydnn.Handle(), engine(wrong))


@pytest.mark.parametrize("name", HIDING)
def test_a_misread_operand_is_found_although_the_graph_hides_it(cpu_handle, engine, name):
    check_only_a_stand_in_tells(cpu_handle, of_x_and_b(HIDING[name]), engine, misreading_b)


def test_padding_in_a_sum_is_found_although_the_graph_makes_it_zero(cpu_handle, engine):
    operations = of_x_and_b(lambda x, b: graph.reduce("add", x * b, (0, 1, 2)))
    check_only_a_stand_in_tells(cpu_handle, operations, engine, with_padding)


def test_an_engine_that_takes_no_stand_in_serves_after_its_own_trial(cpu_handle, engine, caplog):
    operations = of_x_and_b(HIDING["a threshold"])
    with caplog.at_level(logging.INFO, "cydnn"):
        plan = operations.plan(cpu_handle, engine(right, only=operations.problem))
    assert plan.choice == cydnn.Engine(1)
    assert "engine 1 does not take a stand-in" in caplog.text


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("convolution_bias_relu", []),
        ("attention", []),
        ("layer_norm", []),
        ("selection", ["mul, mul, mul, mul"]),
        ("sum_of_a_convolution", ["convolution, sigmoid, reduce add"]),
        ("maximum_of_a_product", ["matmul, reduce add", "matmul, sigmoid, reduce add"]),
        ("lower_triangle_of_a_product", ["matmul, identity, identity, mul, mul, mul"]),
    ],
)
def test_a_graph_has_the_stand_ins_that_it_needs_on_its_own_operands(
    cpu_handle, emulated, name, expected
):
    problem = build(name)[0].problem
    found = list(stand_ins.of(problem))
    assert [str(each).partition(":")[0] for each in found] == expected
    for each in found:
        assert each.layouts == problem.layouts
        runner = next(each._ways(cpu_handle, Terms())).runner(Terms())
        assert each._fault(cpu_handle, runner, Terms()) is None


# What cuDNN 9.19 gets wrong on Hopper, and a graph's own trial passes.


@pytest.mark.parametrize("threshold", [0.5, 100])
def test_a_selection_reads_its_broadcast_operand_in_every_batch(handle, rng, threshold):
    x, b = Tensor((5, 18, 24), "float16"), Tensor((1, 18, 1), "float16")
    operations = OperationGraph([x, b], graph.where(graph.pointwise("cmp_neq", x, threshold), x, b))
    values = [rng.choice([-1, threshold], x.shape), rng.normal(size=b.shape)]
    x, b = (each.astype("float16") for each in values)
    (result,) = run(handle, operations, [x, b])
    np.testing.assert_array_equal(result.to_host(), np.where(x != threshold, x, b))


@pytest.mark.parametrize("least", [1.375, -1.375])
def test_a_sum_over_a_strided_data_gradient_leaves_the_padding_out(handle, rng, least):
    w, dy = (Tensor(shape, "float32", "NHWC") for shape in [(64, 3, 3, 3), (1, 64, 2, 1)])
    bound = Tensor((1, 1, 1, 1))
    dx = graph.convolution_backward_data(w, dy, (1, 3, 6, 4), stride=3)
    terms = graph.pointwise("gelu_approx_tanh", graph.pointwise("max", dx, bound))
    operations = OperationGraph([w, dy, bound], graph.reduce("add", terms, (0, 1, 2, 3)))
    values = [rng.normal(size=w.shape) / 8, rng.normal(size=dy.shape), np.full(bound.shape, least)]
    values = [each.astype("float32") for each in values]
    (total,) = run(handle, operations, values)
    assert_close(total, operations.evaluate(*values)[0], 1e-2)

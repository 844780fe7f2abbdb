"""Graphs on which cuDNN's engines fault or hang, or are wrong in a way that a trial may miss."""

from unittest import mock

import numpy as np
import pytest

import cydnn
from cydnn import graph
from cydnn._backend import attributes, engines, tensors
from cydnn.graph import OperationGraph, Tensor
from cydnn.runtime.layouts import packed_strides
from cydnn.tuning import hazards
from cydnn.tuning.scratch import Scratch


def with_no_stride_of_one():
    x = Tensor((5, 32, 35), "bfloat16", strides=(8960, 140, 4))
    return [x], abs(graph.pointwise("gelu", x)).set(format="NCHW")


def with_gaps_that_break_vectors():
    x = Tensor((2, 24, 7, 41), "bfloat16", strides=(13790, 1, 985, 24))
    w = Tensor((16, 24, 5, 7), "bfloat16", "NHWC")
    return [x, w], graph.pointwise("sigmoid", graph.convolution(x, w, padding=(1, 0)))


def with_a_filter_gradient_in_another_order():
    x, dy = Tensor((1, 3, 9, 2), "float16"), Tensor((1, 118, 11, 4), "float16")
    dw = graph.convolution_backward_filter(x, dy, (118, 3, 3, 3), padding=2)
    return [x, dy], dw.set(strides=(1, 118, 1062, 354))


def with_a_broadcast_along_the_width():
    x, w = Tensor((2, 2, 12, 286), "bfloat16", "NHWC"), Tensor((1, 2, 4, 16), "bfloat16", "NHWC")
    rows = Tensor((2, 1, 3, 1), "bfloat16", "NHWC")
    return [x, w, rows], graph.pointwise("max", graph.convolution(x, w, stride=(4, 16)), rows)


def with_a_broadcast_along_the_batch():
    x, w, image = Tensor((3, 8, 17, 5)), Tensor((128, 8, 3, 3)), Tensor((128, 13, 1))
    sums = graph.convolution(graph.pointwise("max", x, 1.5), w, padding=1, dilation=3)
    return [x, w, image], graph.pointwise("add_square", sums, image)


def with_a_prologue_on_planes():
    """With x as it is, engine 4 of cuDNN 9.19 never ends on Hopper."""
    x, w = Tensor((1, 16, 15, 11)), Tensor((24, 16, 5, 2), format="NHWC")
    mean, mask = Tensor((1, 16, 1, 1)), Tensor((7, 11))
    sums = graph.convolution(x - mean, w, padding=(2, 1), dilation=(3, 2))
    return [x, w, mean, mask], graph.pointwise("gelu", sums * mask).set(format="NHWC")


def with_a_prologue_on_two_formats():
    x, w = Tensor((2, 16, 8, 8), "float16", "NHWC"), Tensor((32, 16, 1, 1), "float16", "NHWC")
    residual = Tensor(x.shape, "float16")
    return [x, w, residual], graph.convolution(x + residual, w)


def with_a_prologue_on_one_pixel():
    x, w = Tensor((2, 16, 1, 1), "float16"), Tensor((32, 16, 3, 3), "float16")
    return [x, w], graph.convolution(graph.relu(x), w, padding=1)


BROADCASTS = [with_a_broadcast_along_the_width, with_a_broadcast_along_the_batch]
PROLOGUES = [with_a_prologue_on_planes, with_a_prologue_on_two_formats, with_a_prologue_on_one_pixel]
COPIED = [with_no_stride_of_one, with_gaps_that_break_vectors, with_a_filter_gradient_in_another_order]


@pytest.mark.parametrize("make", COPIED)
def test_the_engines_get_a_packed_copy(make, monkeypatch):
    monkeypatch.setattr(engines, "make", lambda kind, handle, **rest: attributes.make(kind, **rest))
    problem = OperationGraph(*make()).problem
    safe = hazards.safe_layouts(problem)
    assert safe != problem.layouts
    assert all(layout.format for layout in safe)
    assert problem.lowered(None, 16).engine_count > 0


def test_slices_that_keep_their_vectors_are_not_copied():
    q = Tensor((2, 4, 16, 64), "float16", strides=(16 * 768, 64, 768, 1))
    problem = OperationGraph(q, -q).problem
    assert not hazards.needs_copies(problem)


@pytest.mark.parametrize("make", PROLOGUES)
def test_a_graph_with_a_prologue_is_declared_in_nhwc(make, monkeypatch):
    monkeypatch.setattr("cydnn.tuning.graph.LoweredGraph", lambda *parts: None)
    problem = OperationGraph(*make()).problem
    with mock.patch.object(tensors, "tensor", wraps=tensors.tensor) as declare:
        problem.lowered(None, 16)
    declared = [call.args[0] for call in declare.call_args_list]
    assert len(declared) == len(problem.tensors)
    assert [x.strides for x in declared] == [packed_strides(x.shape, "NHWC") for x in declared]
    assert hazards.needs_copies(problem)


@pytest.mark.parametrize("channels", [16, 48], ids=["packed", "a slice"])
def test_a_prologue_in_nhwc_needs_no_copy(channels):
    x = Tensor((2, 16, 8, 8), "float16", strides=(64 * channels, 1, 8 * channels, channels))
    w, scale = Tensor((32, 16, 1, 1), "float16"), Tensor((16, 1, 1), "float16")
    y = graph.convolution(x * scale, w).set(format="NHWC")
    assert not hazards.needs_copies(OperationGraph([x, w, scale], y).problem)


@pytest.mark.parametrize(
    ("shape", "is_misread"),
    [
        *((shape, True) for shape in [(2, 8, 4, 1), (4,), (4, 4), (8, 4, 4), (2, 8, 1, 1)]),
        *((shape, False) for shape in [(8, 1, 1), (2, 8, 4, 4), (2, 1, 4, 4), (1,)]),
    ],
)
def test_only_a_broadcast_along_part_of_the_batch_and_pixels_keeps_the_engines_off(shape, is_misread):
    x, w, other = Tensor((2, 8, 4, 4)), Tensor((8, 8, 1, 1)), Tensor(shape)
    problem = OperationGraph([x, w, other], graph.convolution(x, w) + other).problem
    assert bool(hazards.misread_broadcast(problem)) == is_misread


@pytest.mark.parametrize("make", [*COPIED[::2], *PROLOGUES, *BROADCASTS])
def test_such_a_graph_gives_the_right_values(handle, make):
    problem = OperationGraph(*make()).problem
    scratch = Scratch(problem, handle.stream, check=True)
    scratch.poison()
    problem.plan(handle)(*scratch.inputs, *scratch.outputs)
    assert scratch.error() < problem.tolerance


def test_an_equality_is_right_in_every_batch(handle, rng):
    a, b = Tensor((5, 15, 104), "float16"), Tensor((1, 1, 104), "float16")
    operations = OperationGraph([a, b], graph.where(graph.pointwise("cmp_eq", a, b), a, 7))
    x, y = (rng.integers(0, 3, each.shape).astype("float16") for each in (a, b))
    result = cydnn.empty(a.shape, "float16")
    operations.plan(handle)(cydnn.to_device(x), cydnn.to_device(y), result)
    np.testing.assert_array_equal(result.to_host(), np.where(x == y, x, 7))


@pytest.mark.parametrize("row", [64, 67])
def test_a_transposed_factor_stays_one_product_when_it_is_copied(row, monkeypatch):
    monkeypatch.setattr(cydnn.GraphProblem, "_lowered", lambda problem, handle, alignment: problem)
    q, k = Tensor((2, 16, 64), "float16"), Tensor((2, 32, 64), "float16", strides=(32 * row, row, 1))
    lowered = OperationGraph([q, k], q @ graph.transpose(k, (0, 2, 1))).problem.lowered(None, 16)
    assert len(lowered.nodes) == 1
    assert lowered.tensors[1].strides == (32 * 64, 1, 64)

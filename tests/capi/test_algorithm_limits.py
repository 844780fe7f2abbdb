"""The reference device's warnings of algorithms that a GPU refuses, held against GPUs' answers."""

import gzip
import json
import warnings

import pytest

import cydnn
from cydnn import capi
from cydnn._calls.families.convolve import DIRECTIONS
from support import ROOT, assert_close
from support.convolutions import Case

LAYERS = {
    "plain": lambda: Case((2, 8, 12, 12), (8, 8, 3, 3), padding=1),
    "5x5": lambda: Case((2, 8, 12, 12), (8, 8, 5, 5), padding=2),
    "7x7": lambda: Case((2, 8, 12, 12), (8, 8, 7, 7)),
    "1x1": lambda: Case((2, 8, 12, 12), (8, 8, 1, 1)),
    "3x5": lambda: Case((2, 8, 12, 12), (8, 8, 3, 5)),
    "strided": lambda: Case((2, 8, 12, 12), (8, 8, 3, 3), padding=1, stride=2),
    "dilated": lambda: Case((2, 8, 12, 12), (8, 8, 3, 3), dilation=2),
    "float64": lambda: Case((2, 8, 12, 12), (8, 8, 3, 3), "float64"),
    "wide": lambda: Case((1, 2, 4, 255), (2, 2, 3, 3), padding=1),
    "3-D": lambda: Case((1, 4, 6, 6, 6), (4, 4, 3, 3, 3), padding=(1, 1, 1)),
}


def ask(handle, case, direction, algo):
    a_desc, b_desc, out_desc = case.descriptors(direction)
    DIRECTIONS[direction].workspace_size(handle, a_desc, b_desc, case.conv, out_desc, algo)


def warned_of(case, direction="forward"):
    """The algorithms' numbers."""
    found = set()
    for algo in range(DIRECTIONS[direction].algorithm_count):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ask(cydnn.Handle("cpu"), case, direction, algo)
        if caught:
            found.add(algo)
    return found


def test_at_stride_2_it_is_silent_for_just_the_algorithms_that_an_h200_takes(cpu_handle):
    assert set(range(8)) - warned_of(LAYERS["strided"]()) == {0, 1, 2, 5}


@pytest.mark.parametrize(
    ("layer", "direction", "refused"),
    [
        ("plain", "forward", {3}),
        ("plain", "backward_data", set()),
        ("plain", "backward_filter", {4}),
        ("5x5", "forward", {3, 6}),
        ("3x5", "backward_data", {4, 5}),
        ("dilated", "backward_filter", {2, 4, 5, 6}),
        ("float64", "forward", {3, 4, 7}),
        ("wide", "forward", {3, 4}),
        ("3-D", "forward", {3, 4, 6, 7}),
    ],
)
def test_each_limit_gives_a_warning(cpu_handle, layer, direction, refused):
    assert warned_of(LAYERS[layer](), direction) == refused


def test_no_algorithm_that_ran_in_a_stored_benchmark_is_warned_of(cpu_handle):
    with gzip.open(ROOT / "tests/released/stored/bench-1-convolution.json.gz") as file:
        (problem,) = json.load(file)["problems"]
    rows = [row for row in problem["candidates"] if "algo" in row["choice"] and not row["refusal"]]
    ran = {getattr(capi, row["choice"]["algo"]) for row in rows}
    case = Case(*(problem[key] for key in ("input", "filter", "dtype", "format")), padding=1)
    assert ran
    assert not ran & warned_of(case)


def test_the_call_warns_once_at_the_callers_line_and_still_runs(cpu_handle):
    case = LAYERS["strided"]()
    (x, w), y = case.inputs(), case.y_desc.empty()
    sums = case.x_desc, x, case.w_desc, w, case.conv, capi.CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD
    with pytest.warns(UserWarning, match="would refuse .*_WINOGRAD .* needs a stride of 1") as caught:
        capi.cudnnConvolutionForward(cpu_handle, 1, *sums, cydnn.empty(64), 256, 0, case.y_desc, y)
    assert [warning.filename for warning in caught] == [__file__]
    assert_close(y, case.expected())


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("layer", LAYERS)
def test_a_gpu_refuses_all_that_is_warned_of(gpu_handle, layer, direction):
    case = LAYERS[layer]()
    for algo in warned_of(case, direction):
        for case.conv.math_type in capi.cudnnMathType_t:
            with pytest.raises(cydnn.NotSupportedError, match="does not take this problem: "):
                ask(gpu_handle, case, direction, algo)

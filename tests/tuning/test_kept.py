"""The plans that calls with no `algo` keep."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest

import cydnn
from cydnn.tuning.convolution import ConvolutionProblem
from support import assert_close, relative_error
from support.convolutions import DIRECTIONS, Case

gpu = pytest.mark.gpu
LAYER = (4, 64, 14, 14), (64, 64, 3, 3)


def test_equal_contents_share_one_plan(handle):
    for _ in range(3):
        Case().run(handle)
    assert len(handle.plans) == 1


def test_a_changed_descriptor_gets_another_plan(handle):
    case = Case(padding=1)
    case.run(handle)
    case.conv.set(padding=1, mode="convolution")
    assert_close(case.run(handle), case.expected())
    assert len(handle.plans) == 2


def test_the_least_recently_used_plan_goes_first(handle):
    handle.max_plans = 2
    for batch in 1, 2, 1, 3:
        Case((batch, 8, 9, 7)).run(handle)
    assert [problem.x.shape[0] for problem, _ in handle.plans] == [1, 3]


def test_a_handle_with_plans_is_freed_without_the_garbage_collector(device):
    handle = cydnn.Handle()
    Case().run(handle)
    gc.collect()
    reference = weakref.ref(handle)
    del handle
    assert reference() is None


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_plan_for_aligned_arrays_is_not_used_for_offset_ones(handle, dtype, direction):
    case = Case(*LAYER, dtype, "NHWC")
    case.run(handle, direction)

    def shifted(array):
        flat = cydnn.empty(array.size + 1, dtype)[1:].copy_from(array.ravel())
        return flat.reshape(array.transpose(0, 2, 3, 1).shape).transpose(0, 3, 1, 2)

    inputs = [shifted(array) for array in case.inputs(direction)]
    out = shifted(case.descriptors(direction)[2].empty())
    assert_close(case.run(handle, direction, inputs=inputs, out=out), case.expected(direction))
    if dtype == "float32":
        case.run(handle, direction, inputs=inputs, out=out.fill(0), workspace=cydnn.Workspace(limit=0))
        assert_close(out, case.expected(direction))


@gpu
def test_a_plan_follows_its_arrays_from_call_to_call(gpu_handle):
    case = Case()
    outputs = [case.y_desc.empty() for _ in range(9)]
    for out in outputs * 2:
        assert_close(case.run(gpu_handle, out=out.fill(np.nan)), case.expected())
    assert isinstance(gpu_handle.plans[0][1].choice, cydnn.Engine)


@gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("format", ["NCHW", "NHWC"])
def test_fma_math_never_gets_tf32(gpu_handle, format, direction):
    case = Case(*LAYER, format=format)
    case.search(gpu_handle, direction)
    case.run(gpu_handle, direction)
    case.conv.math_type = "fma"
    expected = case.expected(direction)
    assert relative_error(case.run(gpu_handle, direction), expected) < 3e-5
    for row in case.search(gpu_handle, direction):
        if row.ok:
            assert relative_error(case.run(gpu_handle, direction, algo=row), expected) < 3e-5, row


@gpu
def test_a_tensor_core_row_is_refused_under_fma_math(gpu_handle):
    case = Case(*LAYER, format="NHWC")
    row = next(row for row in case.search(gpu_handle) if row.ok and "tensor_core" in row.notes)
    assert relative_error(case.run(gpu_handle, algo=row), case.expected()) > 3e-5
    case.conv.math_type = "fma"
    with pytest.raises(cydnn.NotSupportedError, match="forbids tensor cores"):
        case.run(gpu_handle, algo=row)


@gpu
@pytest.mark.parametrize("direction", DIRECTIONS[1:])
def test_a_deterministic_call_repeats_its_bits(gpu_handle, direction):
    case = Case((32, 8, 32, 32), (8, 8, 3, 3), stride=2, math_type="fma")
    case.search(gpu_handle, direction)
    runs = {case.run(gpu_handle, direction, deterministic=True).to_host().tobytes() for _ in range(5)}
    assert len(runs) == 1
    assert gpu_handle.plans[-1][1].deterministic


def test_a_nondeterministic_algorithm_is_refused_when_determinism_is_asked(handle):
    with pytest.raises(cydnn.ArgumentError, match="not deterministic"):
        Case().run(handle, "backward_data", algo=0, deterministic=True)


@gpu
def test_the_legacy_call_serves_where_the_backend_has_no_engine(gpu_handle, monkeypatch):
    monkeypatch.setattr("cydnn._backend.engines.LoweredGraph.suggestions", lambda graph: iter(()))
    case = Case()
    assert_close(case.run(gpu_handle), case.expected())
    assert isinstance(gpu_handle.plans[0][1].choice, cydnn.Algorithm)


@gpu
def test_a_plan_takes_tensors_that_no_descriptor_holds(gpu_handle):
    shape = 32, 256, 512, 512
    problem = ConvolutionProblem.of(shape, (8, 256, 1, 1), "float16", "NHWC")
    x = cydnn.zeros(shape, "float16", format="NHWC")
    x[-1, :, -1, -1].fill(1)
    w = cydnn.empty((8, 256, 1, 1), "float16").fill(1)
    y = cydnn.empty((32, 8, 512, 512), "float16", format="NHWC").fill(np.nan)
    problem.plan(gpu_handle)(x, w, y)
    assert y[::31, 0, -1, -2:].to_host().tolist() == [[0, 0], [0, 256]]
    del x
    cydnn.release_memory()


def test_a_plan_checks_its_arrays(handle):
    case = Case()
    plan = ConvolutionProblem.of(case.x_desc.shape, case.w_desc.shape).plan(handle)
    with pytest.raises(TypeError, match=r"takes \(x, w, y\), not 2 arrays"):
        plan(*case.inputs())
    with pytest.raises(ValueError, match="Plan: y: the array has 16 bytes"):
        plan(*case.inputs(), cydnn.empty(4))


def test_a_scalar_that_is_nan_still_finds_its_plan(handle):
    case = Case()
    for _ in range(3):
        assert np.isnan(case.run(handle, alpha=float("nan")).to_host()).all()
    assert len(handle.plans) == 1


def test_a_refused_row_does_not_run(handle):
    case = Case()
    row = replace(case.search(handle)[0], refusal="its result is wrong")
    with pytest.raises(cydnn.ArgumentError, match="refused.*its result is wrong"):
        case.run(handle, algo=row)


def test_a_plan_of_a_bare_algorithm_has_the_problems_math_type(handle):
    plan = ConvolutionProblem.of((1, 2, 4, 4), (2, 2, 1, 1), math_type="fma").plan(handle, 0)
    assert str(plan.choice) == "IMPLICIT_GEMM (fma)"

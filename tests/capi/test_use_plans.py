import numpy as np
import pytest

import cydnn
from cydnn import capi
from cydnn.capi import *
from support import assert_close, poisoned, random_for, run_script
from support.convolutions import DIRECTIONS, Case

CALLS = {
    "forward": cudnnConvolutionForward,
    "backward_data": cudnnConvolutionBackwardData,
    "backward_filter": cudnnConvolutionBackwardFilter,
}


@pytest.fixture(autouse=True)
def _using_plans():
    before = capi.use_plans()
    yield
    capi.use_plans(before)


def run(handle, case, direction, algo=0, alpha=1, beta=0, out=None, workspace=None, size=0):
    a_desc, b_desc, out_desc = case.descriptors(direction)
    a, b = case.inputs(direction)
    out = poisoned(out_desc) if out is None else out
    operands = a_desc, a, b_desc, b, case.conv
    CALLS[direction](handle, alpha, *operands, algo, workspace, size, beta, out_desc, out)
    return out


def test_it_is_off_by_default_and_tells_what_it_was():
    script = "from cydnn.capi import use_plans as f; print(f(), f(), f(False), f(False))"
    assert run_script(script) == "False True True False"
    with pytest.raises(cydnn.ArgumentTypeError, match="enabled must be True or False"):
        capi.use_plans("off")


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_direction_keeps_one_plan_and_leaves_the_workspace_alone(handle, direction, dtype):
    case = Case((3, 5, 9, 7), (6, 5, 3, 2), dtype, padding=1, stride=2)
    workspace = cydnn.empty(16, "uint8").fill(7)
    for _ in range(2):
        out = run(handle, case, direction, 1, workspace=workspace, size=16)
        assert_close(out, case.expected(direction))
    assert len(handle.plans) == 1
    assert (workspace.to_host() == 7).all()
    assert_close(run(handle, case, direction, beta=1, out=out), 2 * case.expected(direction))
    assert len(handle.plans) == 2


def test_a_workspace_at_any_byte_costs_no_memory(handle):
    case, workspace = Case(), cudaMalloc(64 << 20, "uint8") + 1
    run(handle, case, "forward")
    used = cydnn.memory_usage().used
    assert_close(run(handle, case, "forward", workspace=workspace, size=63 << 20), case.expected())
    assert cydnn.memory_usage().used < used + (32 << 20)


def test_turned_off_again_it_makes_no_plan(handle):
    capi.use_plans(False)
    case = Case()
    assert_close(run(handle, case, "forward"), case.expected())
    assert not handle.plans


@pytest.mark.parametrize(("alpha", "beta"), [(-0.01, 0), (1, 0.5)])
def test_other_scalars_make_no_plan(handle, alpha, beta):
    case = Case()
    out = run(handle, case, "backward_filter", 0, alpha, beta, case.w_desc.empty().fill(1))
    assert_close(out, alpha * case.expected("backward_filter") + beta)
    assert not handle.plans


@pytest.mark.parametrize("direction", ["backward_data", "backward_filter"])
def test_a_deterministic_algorithm_stays_deterministic(handle, direction):
    case = Case()
    if handle.device == "cpu":  # where only algorithm 0 then fits, which is not deterministic
        handle = cydnn.Handle(workspace=cydnn.Workspace(limit=0))
        run(handle, case, direction, 0)
        assert [row.deterministic for _, row in handle.plans] == [False]
        run(handle, case, direction, 1, workspace=cydnn.empty(1 << 16, "uint8"), size=1 << 16)
        assert len(handle.plans) == 1
    else:
        first, second = (run(handle, case, direction, 1).to_host() for _ in range(2))
        assert [row.deterministic for _, row in handle.plans] == [True]
        assert np.array_equal(first, second)


@pytest.mark.parametrize("mistake", ["algo", "shape", "workspace"])
def test_a_mistake_gives_the_same_error_as_without_it(handle, mistake):
    case, errors = Case(), []
    if mistake == "shape":
        case.conv.set(padding=3)
    options = {"algo": {"algo": 99}, "workspace": {"size": 64}}.get(mistake, {})
    for enabled in True, False:
        capi.use_plans(enabled)
        with pytest.raises(cydnn.Error) as caught:
            run(handle, case, "forward", **options)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


@pytest.mark.parametrize("residual", ["none", "apart", "in place"])
def test_the_fused_call_keeps_a_plan(handle, rng, residual):
    case, relu = Case(padding=1), cydnn.ActivationDescriptor("relu")
    y_desc, (x, w) = case.y_desc, case.inputs()
    bias_desc = cydnn.TensorDescriptor((1, y_desc.shape[1], 1, 1))
    (bias, host_bias), (z, host_z) = random_for(bias_desc, rng), random_for(y_desc, rng)
    y, alpha2 = z if residual == "in place" else poisoned(y_desc), float(residual != "none")
    sums = case.x_desc, x, case.w_desc, w, case.conv, 1, None, 0
    added = alpha2, y_desc, z if alpha2 else y, bias_desc, bias
    cudnnConvolutionBiasActivationForward(handle, 1, *sums, *added, relu, y_desc, y)
    assert_close(y, np.maximum(case.expected() + alpha2 * host_z + host_bias, 0))
    assert [type(problem) for problem, _ in handle.plans] == [cydnn.FusedConvolutionProblem]

"""An engine that compiles at run time must earn trust. With no GPU, made-up ones stand for cuDNN's."""

import logging
import math

import numpy as np
import pytest

import cydnn
from cydnn import capi, devices, graph
from cydnn import functional as F
from cydnn._backend import tensors
from cydnn.graph import OperationGraph, Tensor
from cydnn.runtime import memory
from cydnn.runtime.layouts import Layout
from cydnn.tuning import trial, trust
from cydnn.tuning.graph import GraphProblem
from cydnn.tuning.ways import Terms, Way
from support import assert_close
from support.convolutions import DIRECTIONS, Case
from support.graphs import CASES, build

gpu = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _no_verdicts(emulated):
    trust.forget()
    yield
    trust.forget()


class Spoiled:
    """A right runner, after which `spoil` changes the output, given as a NumPy array."""

    def __init__(self, inner, layout, spoil):
        self.inner, self.layout, self.spoil = inner, layout, spoil
        self.workspace_size, self.runs = inner.workspace_size, 0

    def run(self, handle, addresses, workspace):
        self.runs += 1
        self.inner.run(handle, addresses, workspace)
        self.spoil(self.layout.at(addresses[-1]))


def fault_of(handle, problem, spoil=lambda y: None, terms=None):
    terms = terms or Terms()
    runner = Spoiled(next(problem._ways(handle, terms)).runner(terms), problem.layouts[-1], spoil)
    return trial.first_fault(handle, problem._definition(terms), runner, terms, problem.tolerance)


def biased(strides=None):
    x, bias = Tensor((3, 5, 8)), Tensor((1, 1, 8))
    return OperationGraph([x, bias], graph.relu(0.5 * x + bias).set(strides=strides, name="y"))


@pytest.mark.parametrize("name", CASES)
def test_a_right_result_of_each_kind_of_graph_passes(cpu_handle, name):
    assert fault_of(cpu_handle, build(name)[0].problem) is None


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_convolution_is_tried_with_its_own_scalars(cpu_handle, direction, dtype):
    problem = cydnn.ConvolutionProblem.of(
        (2, 8, 5, 5), (4, 4, 3, 3), dtype, direction=direction, groups=2
    )
    scaled = Terms(alpha=0.7, beta=-2)
    assert fault_of(cpu_handle, problem, terms=scaled) is None
    unscaled = next(problem._ways(cpu_handle, Terms())).runner(Terms())
    assert "differ" in trial.first_fault(
        cpu_handle, problem._definition(scaled), unscaled, scaled, 0.04
    )


@pytest.mark.parametrize("index", [(0, 0, 0), (2, 4, 7), (1, 0, 3)])
@pytest.mark.parametrize("change", [np.nan, 0.05])
def test_one_wrong_element_is_found_wherever_it_is(cpu_handle, index, change):
    def spoil(y):
        y[index] += change

    for strides in None, (1, 48, 3):
        fault = fault_of(cpu_handle, biased(strides).problem, spoil)
        assert fault == f"1 of the 120 elements of y differ, as at {index}"


@pytest.mark.parametrize(("strides", "offset"), [(None, -1), (None, 120), ((100, 20, 2), 1)])
def test_a_write_beside_the_elements_is_found(cpu_handle, strides, offset):
    def spoil(y):
        Layout.packed("float32", (1,)).at(y.ctypes.data + 4 * offset)[0] = 0

    assert (
        fault_of(cpu_handle, biased(strides).problem, spoil)
        == "it wrote 4 bytes beside the elements of y"
    )


def test_each_array_of_a_misaligned_problem_is_aligned_for_its_own_type(cpu_handle):
    a, b = Tensor((4, 6), "float16"), Tensor((4, 6))
    assert fault_of(cpu_handle, OperationGraph([a, b], b + a).problem, terms=Terms(alignment=2)) is None


def test_an_equality_is_tried_on_numbers_that_are_often_equal(cpu_handle):
    a, b = Tensor((5, 40)), Tensor((1, 40))
    problem = OperationGraph([a, b], graph.where(graph.pointwise("cmp_eq", a, b), a, 7)).problem
    assert fault_of(cpu_handle, problem) is None
    assert "differ" in fault_of(cpu_handle, problem, lambda y: y.fill(7))


def test_a_root_is_tried_on_numbers_that_have_one(cpu_handle):
    x, variance = Tensor((4, 6)), Tensor((1, 1))
    problem = OperationGraph([x, variance], x * graph.pointwise("rsqrt", variance + 1e-5)).problem
    assert fault_of(cpu_handle, problem) is None
    assert "24 of the 24" in fault_of(cpu_handle, problem, lambda y: np.negative(y, out=y))


@pytest.fixture
def engines(monkeypatch):
    """Gives graphs engines that spoil their result so, and returns the runners that were built."""
    built, right = [], GraphProblem._way

    def offer(*spoils):
        def way(problem, handle, terms, choice):
            if not isinstance(choice, cydnn.Engine):
                return right(problem, handle, terms, choice)
            inner = right(problem, handle, terms, cydnn.Engine(0))

            def make():
                built.append(Spoiled(inner.build(), problem.layouts[-1], spoils[choice.number]))
                return built[-1]

            return Way(choice, inner.math_type, ("runtime_compilation",), make)

        def ways(problem, handle, terms):
            return (way(problem, handle, terms, cydnn.Engine(n)) for n in range(len(spoils)))

        monkeypatch.setattr(GraphProblem, "_way", way)
        monkeypatch.setattr(GraphProblem, "_ways", ways)
        return built

    return offer


def later_batches(y):
    y[1:] = y[0]


def nothing(y):
    pass


def check_plan(operations, plan):
    values = [np.random.default_rng(n).normal(size=x.shape) for n, x in enumerate(plan.problem.layouts)]
    (y,) = operations.empty_outputs()
    plan(*(cydnn.to_device(x, "float32") for x in values[:-1]), y.fill(np.nan))
    assert_close(y, operations.evaluate(*values[:-1])[0])


def test_the_next_way_serves_and_the_log_says_why(cpu_handle, engines, caplog):
    engines(later_batches, nothing)
    with caplog.at_level(logging.INFO, "cydnn"):
        plan = biased().plan(cpu_handle)
    assert plan.choice == cydnn.Engine(1)
    check_plan(biased(), plan)
    warning, decision = caplog.records[:2]
    assert warning.levelname == "WARNING"
    assert "engine 0 gave a wrong result for mul, add, relu" in warning.message
    assert "runs by engine 1. Passed over:\n  engine 0: it gave a wrong result" in decision.message


def test_a_verdict_is_remembered_for_every_handle(cpu_handle, engines):
    built = engines(later_batches, nothing)
    biased().plan(cpu_handle)
    biased().plan(cydnn.Handle())
    wrong, right, stand_in, again = (runner.runs for runner in built)
    assert (wrong, right, stand_in, again) == (1, 1, 1, 0)


def test_an_explicit_choice_that_is_wrong_is_refused(cpu_handle, engines):
    engines(later_batches, nothing)
    with pytest.raises(cydnn.NotSupportedError, match="engine 0 cannot run .* it gave a wrong result"):
        biased().plan(cpu_handle, cydnn.Engine(0))


def test_a_search_refuses_a_wrong_row(cpu_handle, engines):
    engines(later_batches, nothing)
    right, wrong = biased().search(cpu_handle)
    assert (right.choice, right.ok) == (cydnn.Engine(1), True)
    assert "it gave a wrong result" in wrong.refusal


def test_a_saved_winner_that_is_wrong_does_not_serve(cpu_handle, engines, tmp_path):
    engines(nothing)
    cydnn.use_cache(tmp_path / "searches.json")
    assert biased().search(cpu_handle).best.choice == cydnn.Engine(0)
    cydnn.forget_searches(), trust.forget(), engines(later_batches, nothing)
    assert biased().plan(cydnn.Handle()).choice == cydnn.Engine(1)


def test_a_graph_whose_engines_are_wrong_runs_with_its_axes_folded(cpu_handle, engines, tmp_path):
    engines(lambda y: later_batches(y) if y.ndim == 3 else None)
    cydnn.use_cache(tmp_path / "searches.json")
    plan, results = biased().plan(cpu_handle), biased().search(cpu_handle)
    assert str(plan.choice) == "engine 0 after folding axes"
    check_plan(biased(), plan)
    (row,) = (row for row in results if row.choice == plan.choice)
    check_plan(biased(), results.plan(row))
    cydnn.forget_searches()
    assert biased().search(cpu_handle).saved


def test_our_own_kernel_serves_when_all_else_is_wrong(cpu_handle, engines):
    engines(later_batches)
    plan = biased().plan(cpu_handle)
    assert plan.choice == cydnn.OwnKernel("stepwise")
    check_plan(biased(), plan)


def test_with_no_memory_for_a_trial_the_engine_is_not_used(cpu_handle, engines, caplog):
    engines(nothing)
    memory.set_bound(-1, cydnn.memory_usage().used + 4096)
    try:
        plan = biased().plan(cpu_handle)
        check_plan(biased(), plan)
    finally:
        memory.set_bound(-1, None)
    assert "no memory to check engine 0" in caplog.text
    assert (plan.choice, biased().plan(cpu_handle).choice) == (("stepwise", ()), cydnn.Engine(0))


def test_a_dry_run_makes_no_trial(cpu_handle, engines):
    built = engines(nothing)
    with devices.dry_run() as run:
        biased().plan(cpu_handle)
    assert (built[0].runs, run.peak) == (0, 0)


@pytest.mark.parametrize(
    ("layouts", "shapes"),
    [
        ([((8, 4, 6), "NCHW"), ((1, 1, 6), "NCHW")], [(32, 6), (1, 6)]),
        ([((2, 3, 4, 5), "NHWC"), ((3, 1, 1), "NCHW")], [(40, 3), (1, 3)]),
        ([((2, 3, 4, 5), "NHWC"), ((2, 3, 4, 5), "NCHW")], [(2, 20, 3), (2, 20, 3)]),
        ([((8, 4, 6), "NCHW"), ((8, 1, 6), "NCHW")], None),
    ],
)
def test_axes_fold_only_where_every_tensor_keeps_its_memory(layouts, shapes):
    given = [Layout.packed("int64", *layout) for layout in layouts]
    folded = tensors.folded(given, len(given))
    assert (folded and [x.shape for x in folded]) == shapes
    memory = np.arange(given[0].size)

    def pairs(layouts):
        a, b = np.broadcast_arrays(*(x.at(memory.ctypes.data) for x in layouts))
        return sorted(zip(a.ravel().tolist(), b.ravel().tolist(), strict=True))

    assert pairs(folded or given) == pairs(given)


@gpu
def test_a_lowering_that_fails_is_a_warning(gpu_handle, monkeypatch, caplog):
    def refuse(*arguments, **flags):
        raise cydnn.BadParamError("a made-up reason", capi.CUDNN_STATUS_BAD_PARAM)

    monkeypatch.setattr(tensors, "tensor", refuse)
    case = Case()
    assert_close(case.run(gpu_handle), case.expected())
    assert "cuDNN's engines cannot serve forward 2x8x9x7" in caplog.text
    assert "a made-up reason" in caplog.text


# What cuDNN 9.19 gets wrong on Hopper.


def randn(torch, *shape, dtype="float16"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(
        "cuda", getattr(torch, dtype)
    )


@gpu
@pytest.mark.parametrize("shape", [(3, 16, 48), (8, 128, 768)])
@pytest.mark.parametrize("captured", [False, True])
def test_a_pointwise_graph_adds_a_bias_to_every_batch(gpu_handle, shape, captured):
    x, bias = Tensor(shape), Tensor((1, 1, shape[2]))
    operations = OperationGraph([x, bias], graph.relu(0.5 * x + bias))
    if captured:
        with gpu_handle.capture():
            plan = operations.plan(gpu_handle)
    else:
        plan = operations.plan(gpu_handle)
    check_plan(operations, plan)
    assert not isinstance(plan.choice, cydnn.OwnKernel)


@gpu
@pytest.mark.parametrize("activation", ["tanh", "elu", "sigmoid"])
@pytest.mark.parametrize(
    ("x", "w", "settings"),
    [
        ((2, 64, 1, 11), (3, 64, 1, 5), {"padding": (0, 1), "dilation": (1, 3)}),
        ((32, 256, 7, 7), (64, 256, 7, 7), {}),
    ],
)
def test_a_fused_convolution_with_one_output_pixel_is_right(torch, x, w, settings, activation):
    x, w = randn(torch, *x), randn(torch, *w) / math.prod(w[1:]) ** 0.5
    sums = torch.conv2d(x.double(), w.double(), **settings)
    z = randn(torch, *sums.shape)
    expected = getattr(torch.nn.functional, activation)(sums + z)
    assert_close(F.conv(x, w, activation=activation, residual=z, **settings), expected.cpu())


@gpu
def test_a_first_call_inside_pytorchs_capture_is_tried_beside_it(torch):
    x, w = (randn(torch, 4, 32, n, n).to(memory_format=torch.channels_last) / 8 for n in (9, 3))
    bias, y = randn(torch, 4), torch.conv2d(x, w)
    F.conv(x, w, out=y)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        F.conv(x, w, bias, activation="tanh", out=y)
    assert "runtime_compilation" in cydnn.default_handle().plans[-1][1].notes
    captured.replay()
    assert_close(y.cpu(), torch.conv2d(x.double(), w.double(), bias.double()).tanh().cpu(), 5e-3)


@gpu
def test_every_row_of_a_search_is_right_for_an_output_with_gaps(torch, gpu_handle):
    conv = cydnn.ConvolutionDescriptor((3, 2), 2, (3, 1), groups=8)
    x, w = randn(torch, 2, 64, 17, 1), randn(torch, 64, 8, 1, 1)
    y = x.new_empty(46080).as_strided((2, 64, 12, 3), (23040, 180, 6, 2))
    x_desc, y_desc = map(cydnn.TensorDescriptor.from_array, (x, y))
    w_desc = cydnn.FilterDescriptor(w.shape, "float16")
    expected = torch.conv2d(x.double(), w.double(), None, 2, (3, 2), (3, 1), 8).cpu()
    for row in conv.search_forward(gpu_handle, x_desc, w_desc, y_desc):
        if row.ok:
            conv.forward(gpu_handle, x_desc, x, w_desc, w, y_desc, y.fill_(math.nan), algo=row)
            assert_close(y.cpu(), expected, 1e-2)


@gpu
def test_every_row_of_a_search_is_right_for_a_gradient_with_gaps(torch, gpu_handle):
    conv = cydnn.ConvolutionDescriptor(3, (2, 1))
    x, dw = (randn(torch, *shape, dtype="bfloat16") for shape in ((3, 16, 9, 3), (32, 16, 7, 7)))
    dy = x.new_full((3150,), math.nan).as_strided((3, 32, 5, 3), (1050, 1, 105, 35))
    dy.copy_(randn(torch, *dy.shape))
    x_desc, dy_desc = map(cydnn.TensorDescriptor.from_array, (x, dy))
    w_desc = cydnn.FilterDescriptor(dw.shape, "bfloat16")
    expected = torch.nn.grad.conv2d_weight(x.double(), dw.shape, dy.double(), (2, 1), 3).cpu()
    for row in conv.search_backward_filter(gpu_handle, x_desc, dy_desc, w_desc):
        if row.ok:
            conv.backward_filter(
                gpu_handle, x_desc, x, dy_desc, dy, w_desc, dw.fill_(math.nan), algo=row
            )
            assert_close(dw.float().cpu(), expected, 5e-2)


@gpu
@pytest.mark.parametrize("name", [name for name in CASES if name != "lower_triangle_of_a_product"])
def test_right_engines_are_not_refused(gpu_handle, name, caplog):
    assert isinstance(build(name)[0].plan(gpu_handle).choice, cydnn.Engine)
    assert "wrong result" not in caplog.text

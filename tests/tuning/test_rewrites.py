"""Each rewrite, and the product by cuBLAS, against PyTorch in float64, with poison around arrays."""

import math
from dataclasses import replace

import numpy as np
import pytest

import cydnn
from cydnn import ConvolutionProblem, FusedConvolutionProblem
from cydnn.tuning import products
from cydnn.tuning.rewrites.equals import REWRITES, equal_of

torch = pytest.importorskip("torch")

DIRECTIONS = "forward", "backward_data", "backward_filter"
GUARD = 64
LAYERS = {
    "stem": ((2, 3, 13, 11), (8, 3, 7, 7), {"padding": 3, "stride": 2}),
    "even stem": ((1, 4, 12, 10), (5, 4, 4, 4), {"padding": 1, "stride": 2, "mode": "convolution"}),
    "patches": ((3, 3, 8, 12), (16, 3, 4, 4), {"stride": 4}),
    "wide patches": ((2, 8, 4, 16), (8, 8, 2, 8), {"stride": (2, 8)}),
    "cropped patches": ((2, 5, 7, 9), (3, 5, 2, 2), {"stride": 2, "mode": "convolution"}),
    "subsampling": ((2, 16, 7, 6), (24, 16, 1, 1), {"stride": 2}),
    "first": ((2, 1, 6, 9), (8, 1, 3, 2), {"padding": (2, 1), "dilation": (2, 1)}),
    "last": ((2, 16, 5, 7), (3, 16, 3, 3), {"padding": 1}),
    "head": ((2, 16, 3, 5), (15, 16, 1, 1), {}),
    "one pixel": ((3, 5, 1, 1), (1, 5, 1, 1), {}),
    "groups": ((2, 64, 5, 4), (32, 4, 3, 3), {"padding": 1, "groups": 16}),
    "strided groups": ((1, 12, 7, 6), (18, 2, 3, 2), {"stride": 2, "groups": 6, "mode": "convolution"}),
    "video": ((2, 3, 4, 6, 6), (8, 3, 2, 3, 3), {"stride": (2, 3, 3)}),
    "volume": ((1, 2, 5, 6, 7), (4, 2, 3, 3, 3), {"padding": 1, "stride": (1, 2, 2)}),
}


def problem_of(layer, direction, dtype, format):
    x, w, settings = LAYERS[layer]
    return ConvolutionProblem.of(x, w, dtype, format, direction=direction, **settings)


def our_choices(handle, problem):
    """Each rewrite that applies, with the equal problem's usual way and its product; and cuBLAS."""
    if products.product_of(problem):
        yield products.usual_choice(problem)
    for name in REWRITES:
        if equal := equal_of(problem, name):
            yield cydnn.Rewritten(name, equal.problem.plan(handle).choice)
            if products.product_of(equal.problem):
                yield cydnn.Rewritten(name, products.usual_choice(equal.problem))


def by_torch(problem, a, b):
    conv = problem.conv
    given = dict(zip(problem._calls.roles, (a, b, np.zeros(problem.layouts[-1].shape)), strict=True))
    x, w, y = (torch.tensor(np.array(given[role], float), requires_grad=True) for role in "xwy")
    used = w.flip(list(range(2, w.ndim))) if conv.geometry["flip"] else w
    convolve = torch.conv2d if w.ndim == 4 else torch.conv3d
    result = convolve(x, used, None, conv.stride, conv.padding, conv.dilation, conv.groups)
    if problem.direction != "forward":
        (result,) = torch.autograd.grad(result, x if problem.direction == "backward_data" else w, y)
    return result.detach().numpy()


def random_operands(problem, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.uniform(-1, 1, each.shape).astype(each.dtype) for each in problem.layouts]


def run(handle, problem, choice, values, **scalars):
    """The output, after a check that the poison around it is whole."""
    blocks, arrays = [], []
    for layout, given in zip(problem.layouts, values, strict=True):
        block = np.full(layout.reach[1] + 2 * GUARD, math.nan, layout.dtype)
        layout.at(block[GUARD:].ctypes.data)[...] = given
        blocks.append(cydnn.to_device(block, stream=handle.stream))
        address = blocks[-1][GUARD:].ptr
        arrays.append(cydnn.runtime.arrays.array_at(address, layout, handle.stream._ordinal))
    problem.plan(handle, choice)(*arrays, **scalars)
    handle.synchronize()
    block = blocks[-1].to_host()
    inside = problem.layouts[-1].at(block[GUARD:].ctypes.data)
    result = inside.astype(float)
    inside[...] = math.nan
    assert np.isnan(block.astype(float)).all(), choice
    return result


def assert_close(problem, result, wanted, choice):
    size = np.abs(wanted[np.isfinite(wanted)]).max()
    np.testing.assert_allclose(result, wanted, atol=problem.tolerance * size, err_msg=str(choice))


def check_every_choice(handle, problem, alpha=1.0, beta=0.0):
    a, b, old = random_operands(problem)
    wanted = alpha * by_torch(problem, a, b) + beta * old.astype(float)
    for choice in our_choices(handle, problem):
        result = run(handle, problem, choice, (a, b, old if beta else math.nan), alpha=alpha, beta=beta)
        assert_close(problem, result, wanted, choice)


@pytest.mark.parametrize(("dtype", "format"), [("float16", "NHWC"), ("float32", "NCHW")])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("layer", LAYERS)
def test_every_rewrite_gives_pytorchs_values(handle, layer, direction, dtype, format):
    problem = problem_of(layer, direction, dtype, format)
    check_every_choice(handle, problem)
    check_every_choice(handle, problem, alpha=-0.5, beta=1.5)


@pytest.mark.parametrize(
    ("layer", "direction", "format"),
    [
        ("stem", "backward_data", "NHWC"),
        ("stem", "forward", "NCHW"),
        ("wide patches", "backward_data", "NHWC"),
        ("head", "forward", "NHWC"),
        ("strided groups", "backward_filter", "NHWC"),
    ],
)
def test_the_cuda_of_the_copies_gives_them_too(cpu_handle, emulated, layer, direction, format):
    check_every_choice(cpu_handle, problem_of(layer, direction, "float16", format))


def test_each_rewrite_applies_to_some_layer():
    problems = [
        problem_of(layer, d, "float16", f)
        for layer in LAYERS
        for d in DIRECTIONS
        for f in ("NHWC", "NCHW")
    ]
    assert [name for name in REWRITES if not any(equal_of(each, name) for each in problems)] == []


def check_infinity_stays_in_its_windows(handle, problem):
    a, b, _ = values = random_operands(problem)
    images = b if problem.direction == "backward_data" else a
    images[-1, -1, 2, 2] = math.inf
    wanted = by_torch(problem, a, b)
    assert 0 < np.isfinite(wanted).mean() < 1
    for choice in our_choices(handle, problem):
        result = run(handle, problem, choice, values, alpha=2.0)
        finite = np.isfinite(wanted)
        # One of cuDNN's engines gives a finite number for an infinity of one sign.
        assert not np.isfinite(result[~finite]).all(), choice
        assert_close(problem, result[finite], 2 * wanted[finite], choice)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("layer", ["stem", "groups", "strided groups", "head"])
def test_an_infinity_reaches_only_the_outputs_whose_windows_hold_it(handle, layer, direction):
    check_infinity_stays_in_its_windows(handle, problem_of(layer, direction, "float16", "NHWC"))


@pytest.mark.parametrize("direction", DIRECTIONS[:2])
def test_the_cuda_that_mends_a_spread_of_nan(cpu_handle, emulated, direction):
    problem = problem_of("strided groups", direction, "float16", "NHWC")
    check_infinity_stays_in_its_windows(cpu_handle, problem)


@pytest.mark.parametrize("has_gaps", [False, True])
def test_the_plan_of_a_rewrite_that_mends_takes_a_beta(cpu_handle, emulated, has_gaps):
    problem = problem_of("stem", "backward_data", "float16", "NHWC")
    if has_gaps:
        problem = replace(problem, x=problem.x._replace(strides=(700, 1, 50, 4)))
    w, dy, old = values = random_operands(problem)
    dy[0, 0, 2, 2] = math.inf
    equal = equal_of(problem, "space-to-depth")
    choice = cydnn.Rewritten("space-to-depth", equal.problem.plan(cpu_handle).choice)
    result = run(cpu_handle, problem, choice, values, alpha=2.0, beta=-1.5)
    assert_close(problem, result, 2 * by_torch(problem, w, dy) - 1.5 * old.astype(float), choice)


def fused_choices(handle, problem):
    yield cydnn.Unfused(problem.convolution.plan(handle).choice)
    for name in REWRITES:
        if rewritten := problem._rewritten(name):
            yield cydnn.Rewritten(name, rewritten[0].plan(handle).choice)


def check_fused(handle, layer, format, activation, residual):
    x, w, settings = LAYERS[layer]
    scalars = {"alpha1": 0.5, "alpha2": -2.0, "residual": residual, "activation": activation}
    problem = FusedConvolutionProblem.of(x, w, "float16", format, **scalars, **settings)
    x, w, bias, *z, _ = values = random_operands(problem)
    total = 0.5 * by_torch(problem.convolution, x, w) + bias - 2.0 * sum(z, 0.0)
    wanted = getattr(torch.nn.functional, activation.replace("swish", "silu"))(
        torch.tensor(total)
    ).numpy()
    for choice in fused_choices(handle, problem):
        assert_close(problem, run(handle, problem, choice, (*values[:-1], math.nan)), wanted, choice)


@pytest.mark.parametrize(
    ("format", "activation", "residual"), [("NHWC", "relu", True), ("NCHW", "sigmoid", False)]
)
@pytest.mark.parametrize("layer", ["stem", "patches", "head", "video"])
def test_a_fused_convolution_is_rewritten_too(handle, layer, format, activation, residual):
    check_fused(handle, layer, format, activation, residual)


@pytest.mark.parametrize(
    ("layer", "format", "activation"),
    [("groups", "NHWC", "elu"), ("strided groups", "NCHW", "swish"), ("groups", "NCHW", "tanh")],
)
def test_the_cuda_of_the_epilogue(cpu_handle, emulated, layer, format, activation):
    check_fused(cpu_handle, layer, format, activation, residual=format == "NHWC")


def test_a_misaligned_input_may_have_overlapping_rows(cpu_handle):
    problem = ConvolutionProblem.of((1, 1, 5, 4), (2, 1, 2, 2))
    problem = replace(problem, x=problem.x._replace(strides=(12, 12, 2, 1)))
    signal, (_, w, y) = np.arange(13, dtype="float32"), random_operands(problem)
    memory, *others = (cydnn.to_device(each, stream=cpu_handle.stream) for each in (signal, w, y))
    problem.plan(cpu_handle)(memory[1:].ptr, *others)
    x = problem.x.layout.at(signal[1:].ctypes.data)
    assert_close(problem, others[-1].to_host(), by_torch(problem, x, w), None)


def test_a_rewrite_that_does_not_apply_is_refused_by_name(handle):
    problem = problem_of("head", "forward", "float16", "NHWC")
    with pytest.raises(cydnn.NotSupportedError, match="no rewrite called 'space-to-depth' applies"):
        problem.plan(handle, cydnn.Rewritten("space-to-depth", problem.plan(handle).choice))


def test_a_copy_that_no_gpu_could_hold_is_no_way(cpu_handle):
    problem = ConvolutionProblem.of((8, 1, 8192, 8192), (1, 1, 512, 512))
    with pytest.raises(cydnn.NotSupportedError, match="no rewrite called 'im2col' applies"):
        problem.plan(cpu_handle, cydnn.Rewritten("im2col", products.usual_choice(problem)))


def test_a_rewrite_is_held_to_the_workspace_limit(handle):
    problem = problem_of("patches", "forward", "float16", "NCHW")
    choice = cydnn.Rewritten("im2col", cydnn.Cublas(cydnn.capi.CUDNN_TENSOR_OP_MATH))
    with pytest.raises(cydnn.OutOfMemoryError, match="may have 512"):
        problem.plan(handle, choice, workspace_limit=512)


def test_the_math_type_of_cublas_is_read_like_any_other(cpu_handle):
    problem = ConvolutionProblem.of((2, 4, 4, 4), (4, 4, 1, 1), math_type="fma")
    assert problem.plan(cpu_handle, cydnn.Cublas("fma")).math_type == cydnn.capi.CUDNN_FMA_MATH
    with pytest.raises(cydnn.ArgumentError, match="math_type must be one of"):
        problem.plan(cpu_handle, cydnn.Cublas(99))


def test_math_type_fma_keeps_cublas_off_the_tensor_cores(handle):
    problem = ConvolutionProblem.of((2, 64, 4, 4), (64, 64, 1, 1), math_type="fma")
    with pytest.raises(cydnn.NotSupportedError, match="forbids tensor cores"):
        problem.plan(handle, cydnn.Cublas(cydnn.capi.CUDNN_TENSOR_OP_MATH))
    a, b, _ = values = random_operands(problem)
    result = run(handle, problem, products.usual_choice(problem), values)
    np.testing.assert_allclose(result, by_torch(problem, a, b), atol=1e-5)

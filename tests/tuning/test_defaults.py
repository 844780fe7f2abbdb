"""The way that runs with no search, and the search at a first call."""

import numpy as np
import pytest

import cydnn
from cydnn import ConvolutionProblem, FusedConvolutionProblem
from cydnn import functional as F
from cydnn.tuning import defaults, winners

PATCHES = (8, 3, 112, 112), (256, 3, 14, 14)


@pytest.mark.parametrize(
    ("x", "w", "format", "settings", "first"),
    [
        (*PATCHES, "NHWC", {"stride": 14}, "im2col"),
        (*PATCHES, "NCHW", {"stride": 14, "direction": "backward_filter"}, "im2col"),
        ((32, 48, 64, 64), (96, 48, 2, 2), "NCHW", {"stride": 2}, "im2col in NCHW"),
        ((8, 128, 20, 20), (75, 128, 3, 3), "NHWC", {}, "padding channels"),
        ((8, 256, 32, 32), (128, 256, 1, 1), "NCHW", {}, "cuBLAS"),
        ((32, 96, 28, 28), (96, 4, 3, 3), "NCHW", {"groups": 24}, "merging groups"),
        ((8, 64, 99, 99), (2, 64, 3, 3), "NHWC", {"direction": "backward_data"}, "flipping"),
        ((32, 64, 56, 56), (64, 64, 3, 3), "NCHW", {}, "a copy to NHWC"),
        ((32, 64, 56, 56), (64, 1, 5, 5), "NCHW", {"groups": 64}, "depthwise"),
        ((32, 3, 128, 128), (48, 3, 5, 5), "NHWC", {"stride": 2}, "narrow"),
        ((32, 64, 56, 56), (64, 64, 3, 3), "NHWC", {}, None),
        ((1, 3, 28, 28), (8, 3, 14, 14), "NHWC", {"stride": 14}, None),
    ],
)
def test_the_shape_chooses_the_first_way(x, w, format, settings, first):
    problem = ConvolutionProblem.of(x, w, "bfloat16", format, **settings)
    assert defaults.order(problem)[0] == (first or "engines")


@pytest.mark.parametrize(("side", "first"), [(512, "partial im2col"), (4096, "engines")])
def test_no_default_takes_gigabytes_for_a_copy_of_a_far_smaller_image(side, first):
    problem = ConvolutionProblem.of((1, 1, side, side), (1, 1, 101, 101), padding=50)
    assert defaults.order(problem)[0] == first
    assert "partial im2col" in defaults.order(problem)


def test_a_fused_convolution_in_nchw_does_not_start_with_cudnns_engines():
    problem = FusedConvolutionProblem.of((2, 8, 16, 16), (8, 8, 3, 3), activation="sigmoid")
    assert defaults.fused_order(problem)[0] == "unfused"


@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "groups", "kernel"), [(32, 32, "depthwise"), (3, 1, "narrow")])
def test_functional_runs_our_kernel_fused_with_no_search(torch, gpu_handle, channels, groups, kernel):
    shapes = (32, channels, 56, 56), (32, channels // groups, 7, 7), (32,)
    x, w, bias = (torch.randn(shape, device="cuda").half() for shape in shapes)
    y = F.conv(x, w, bias, padding=3, groups=groups, activation="silu", handle=gpu_handle)
    assert gpu_handle.plans[-1][1].choice.kernel == kernel
    sums = torch.conv2d(x.double(), w.double(), bias.double(), padding=3, groups=groups)
    wanted = torch.nn.functional.silu(sums)
    torch.testing.assert_close(torch.from_dlpack(y).double(), wanted, atol=1e-2, rtol=2e-3)


@pytest.mark.gpu
def test_a_rewrite_gives_way_under_a_workspace_limit(gpu_handle):
    problem = ConvolutionProblem.of(*PATCHES, "float16", "NHWC", stride=14)
    assert problem.plan(gpu_handle).choice.rewrite == "im2col"
    assert problem.plan(gpu_handle, workspace_limit=100_000).workspace_size <= 100_000


@pytest.mark.gpu
@pytest.mark.parametrize("direction", ["forward", "backward_filter"])
def test_a_rewrite_first_runs_inside_pytorchs_capture_and_follows_the_weights(torch, direction):
    x, w = (torch.randn(shape, device="cuda").half() for shape in PATCHES)
    dy = torch.randn(8, 256, 8, 8, device="cuda").half()
    out = torch.empty_like(dy if direction == "forward" else w)
    stream = torch.cuda.Stream()
    with cydnn.Handle(stream=stream) as handle:
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            if direction == "forward":
                F.conv(x, w, stride=14, out=out, handle=handle)
            else:
                F.conv_backward_weight(dy, x, w.shape, stride=14, out=out, handle=handle)
        assert handle.plans[-1][1].choice.rewrite == "im2col"
        w.normal_(), dy.normal_()
        graph.replay()
        torch.cuda.synchronize()
    if direction == "forward":
        wanted = torch.conv2d(x.double(), w.double(), stride=14)
    else:
        wanted = torch.nn.grad.conv2d_weight(x.double(), w.shape, dy.double(), stride=14)
    torch.testing.assert_close(out.double(), wanted, atol=0.2, rtol=2e-3)


def ones(*shape):
    return cydnn.to_device(np.ones(shape, np.float32))


def convolve_ones(handle):
    x, w = ones(2, 4, 6, 6), ones(3, 4, 3, 3)
    np.testing.assert_allclose(F.conv(x, w, handle=handle).to_host(), 36, rtol=1e-3)
    return handle.plans[-1]


@pytest.mark.parametrize("by_variable", [False, True])
def test_a_first_call_is_searched_once_if_asked(device, monkeypatch, caplog, by_variable):
    monkeypatch.setenv("CYDNN_SEARCH", "1" if by_variable else "0")
    caplog.set_level("INFO", "cydnn")
    with cydnn.Handle(search=None if by_variable else True) as handle:
        convolve_ones(handle)
        problem, candidate = convolve_ones(handle)
        assert candidate.choice == winners.lookup(handle, problem)[0].choice
    assert caplog.text.count("was won by") == 1


def test_the_keyword_comes_before_the_variable(device, monkeypatch):
    monkeypatch.setenv("CYDNN_SEARCH", "1")
    with cydnn.Handle(search=False) as handle:
        problem, _ = convolve_ones(handle)
        assert not winners.lookup(handle, problem)
        handle.search = True
        convolve_ones(handle)
        assert winners.lookup(handle, problem)


def test_a_variable_that_is_neither_0_nor_1_is_named(cpu_handle, monkeypatch):
    monkeypatch.setenv("CYDNN_SEARCH", "fast")
    with pytest.raises(cydnn.ArgumentError, match="CYDNN_SEARCH must be 0 or 1, not 'fast'"):
        convolve_ones(cpu_handle)


@pytest.mark.gpu
def test_a_first_call_inside_a_capture_is_not_searched():
    x, w = ones(2, 4, 6, 6), ones(3, 4, 3, 3)
    y = cydnn.zeros((2, 3, 4, 4), "float32")
    with cydnn.Handle(0, search=True) as handle:
        with handle.capture() as graph:
            F.conv(x, w, out=y, handle=handle)
        graph.launch()
        np.testing.assert_allclose(y.to_host(), 36, rtol=1e-3)
        assert not winners.lookup(handle, handle.plans[-1][0])

import copy
import logging

import numpy as np
import pytest

import cydnn
from cydnn import capi, devices
from support import FLOATS, assert_close
from support.batch_norms import EPSILON, MOMENTUM, Case

EXTRAS = [
    (False, None),
    (True, None),
    (False, "relu"),
    (True, "relu"),
    (True, "tanh"),
    (False, "swish"),
]


def infer(handle, case, **options):
    tensors = case.desc, case.x, case.desc, case.y, case.bn_desc, case.scale, case.bias
    handle.batch_norm_inference(*tensors, case.mean, case.variance, epsilon=EPSILON, **options)


def train(handle, case, **options):
    tensors = case.desc, case.x, case.desc, case.y, case.bn_desc, case.scale, case.bias
    return handle.batch_norm_training(
        *tensors, case.mean, case.variance, momentum=MOMENTUM, epsilon=EPSILON, **options
    )


def backward(handle, case, state, **options):
    handle.batch_norm_backward(state, case.dy, case.dx, case.dscale, case.dbias, **options)


def both_passes(handle, case, residual=False, activation=None, **options):
    state = train(handle, case, residual=case.z if residual else None, activation=activation, **options)
    backward(handle, case, state, dresidual=case.dz if residual else None)
    case.assert_has(case.trained(residual, activation or "identity"))
    case.assert_saved(state.mean, state.inverse_deviation)
    return state


def test_the_descriptor_follows_the_mode_and_is_never_half_precision(cpu_handle):
    x_desc = cydnn.TensorDescriptor((2, 3, 4, 5), "float16", "NHWC")
    spatial = cpu_handle.batch_norm_descriptor(x_desc)
    assert (spatial.shape, spatial.dtype) == ((1, 3, 1, 1), np.float32)
    assert cpu_handle.batch_norm_descriptor(x_desc, "per_activation").shape == (1, 3, 4, 5)
    with pytest.raises(cydnn.ArgumentError, match="'spatial', 'per_activation'"):
        cpu_handle.batch_norm_descriptor(x_desc, "layer")


@pytest.mark.parametrize(("residual", "activation"), EXTRAS)
@pytest.mark.parametrize("format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_all_three_passes_match_the_reference(handle, dtype, format, residual, activation):
    case = Case(dtype, format)
    infer(handle, case, residual=case.z if residual else None, activation=activation)
    case.assert_has({"y": case.inferred(residual, activation or "identity")})
    case.y.fill(np.nan)
    state = both_passes(handle, case, residual, activation)
    assert state.fused == (activation == "relu")


@pytest.mark.parametrize(("residual", "activation"), EXTRAS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_cudnn_trains_nhwc_when_asked_and_fuses_what_it_can(handle, dtype, residual, activation):
    state = both_passes(handle, Case(dtype, "NHWC"), residual, activation, persistent=True)
    assert state.fused == (dtype != "float64" and activation == "relu")


@pytest.mark.parametrize(
    ("shape", "format", "persistent", "words"),
    [
        ((3, 12, 23, 29), "NCHW", None, "by our kernel"),
        ((3, 12, 23, 29), "NHWC", None, "by cuDNN, since its persistent kernel is as fast"),
        ((3, 12, 23, 29), "NHWC", False, "by our kernel"),
        ((3, 11, 123, 129), "NHWC", None, "by our kernel"),
        ((3, 13, 23, 29), "NCHW", True, "by our kernel"),
        ((3, 11, 23, 29), "NHWC", True, "by cuDNN, since the persistent mode is asked for"),
    ],
)
def test_the_logger_hears_once_whose_kernel_runs(handle, caplog, shape, format, persistent, words):
    case = Case("float32", format, shape)
    with caplog.at_level(logging.INFO, "cydnn"):
        both_passes(handle, case, persistent=persistent)
        train(handle, case, persistent=persistent)
    (message,) = caplog.messages
    assert message.startswith(f"batch norm of float32 {shape} {format} in training runs {words}")


@pytest.mark.parametrize("per_activation", [False, True])
@pytest.mark.parametrize("format", ["NCHW", "NHWC"])
def test_there_may_be_more_images_than_cudnn_takes(handle, format, per_activation):
    case = Case("float32", format, (200_704, 2, 1, 2), per_activation)
    infer(handle, case)
    case.assert_has({"y": case.inferred()})
    both_passes(handle, case)


def test_inference_takes_more_images_than_cudnn_between_two_layouts(handle):
    case = Case("float32", "NCHW", (65_536, 2, 1, 2))
    tensors = case.desc, case.x, case.desc, case.y, case.bn_desc, case.scale, case.bias
    with pytest.raises(cydnn.NotSupportedError, match=r"takes 65535; .* Handle\.batch_norm_inference"):
        capi.cudnnBatchNormalizationForwardInference(
            handle, capi.CUDNN_BATCHNORM_SPATIAL, 1, 0, *tensors, case.mean, case.variance, EPSILON
        )
    y_desc = cydnn.TensorDescriptor(case.desc.shape, "float32", "NHWC")
    y, parameters = y_desc.to_device(case.host["z"]), (case.scale, case.bias, case.mean, case.variance)
    tensors = case.desc, case.x, y_desc, y, case.bn_desc, *parameters
    handle.batch_norm_inference(*tensors, epsilon=EPSILON, residual=y, activation="relu")
    assert_close(y, case.inferred(True, "relu"), 1e-5)


def test_our_kernel_needs_no_workspace_and_a_dry_run_leaves_it_out(handle):
    case = Case("float32", "NCHW", (40, 2, 32, 32))
    with devices.dry_run():
        backward(handle, case, train(handle, case, activation="relu"))
    assert np.isnan(case.y.to_host()).all()
    both_passes(handle, case, workspace=cydnn.Workspace(0))


def test_our_kernel_refuses_what_cudnn_does(handle):
    case, single = Case(), Case(shape=(1, 3, 1, 1))
    tensors = case.desc, case.x, case.desc, case.y, case.bn_desc, case.scale, case.bias
    with pytest.raises(cydnn.BadParamError, match="epsilon must be at least 0"):
        handle.batch_norm_training(*tensors, epsilon=-1)
    with pytest.raises(cydnn.ArgumentError, match="running mean and variance must be both given"):
        handle.batch_norm_training(*tensors, case.mean)
    with pytest.raises(cydnn.ArgumentTypeError, match="bias: expected an array"):
        handle.batch_norm_training(*tensors[:-1], None)
    with pytest.raises(cydnn.ArgumentError, match="residual: the array has"):
        train(handle, case, residual=single.z)
    with pytest.raises(cydnn.ArgumentError, match="one value to average over"):
        train(handle, single)


@pytest.mark.parametrize("per_activation", [False, True])
@pytest.mark.parametrize("shape", [(5, 3, 4, 2), (5, 6, 1, 1), (3, 4, 2, 3, 2), (3, 1, 4, 4)])
@pytest.mark.parametrize("format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("persistent", [None, True])
def test_any_shape_runs_whether_or_not_it_can_be_fused(
    handle, format, shape, per_activation, persistent
):
    for residual in False, True:
        both_passes(
            handle,
            Case("float32", format, shape, per_activation),
            residual,
            "relu",
            persistent=persistent,
        )


def test_the_stride_of_an_axis_of_size_1_does_not_stop_fusion(handle):
    case = Case("float16", "NHWC", (1, 8, 5, 3))
    case.desc.set(case.desc.shape, "float16", strides=(1000, *case.desc.strides[1:]))
    assert both_passes(handle, case, True, "relu", persistent=True).fused


@pytest.mark.parametrize(
    ("format", "persistent", "mode"),
    [
        ("NHWC", None, capi.CUDNN_BATCHNORM_SPATIAL_PERSISTENT),
        ("NHWC", False, capi.CUDNN_BATCHNORM_SPATIAL),
        ("NCHW", None, capi.CUDNN_BATCHNORM_SPATIAL),
        ("NCHW", True, capi.CUDNN_BATCHNORM_SPATIAL_PERSISTENT),
    ],
)
def test_the_persistent_mode_is_the_default_for_nhwc_and_can_be_chosen(
    handle, format, persistent, mode
):
    assert (
        both_passes(handle, Case("float16", format), True, "relu", persistent=persistent).mode is mode
    )


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("persistent", [None, True])
def test_the_residual_may_be_the_output_and_its_gradient_dy(handle, format, activation, persistent):
    case = Case("float32", format)
    infer(handle, case, residual=case.y.copy_from(case.z)[:], activation=activation)
    case.assert_has({"y": case.inferred(True, activation or "identity")})
    residual = case.y.copy_from(case.z)[:]
    state = train(handle, case, residual=residual, activation=activation, persistent=persistent)
    case.dz = case.dy
    backward(handle, case, state, dresidual=case.dy)
    case.assert_has(case.trained(True, activation or "identity"))


@pytest.mark.parametrize("format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("persistent", [None, True])
def test_the_residuals_gradient_is_optional_and_parameter_gradients_accumulate(
    handle, format, persistent
):
    case = Case("float32", format)
    state = train(handle, case, residual=case.z, activation="relu", persistent=persistent)
    backward(handle, case, state)
    backward(handle, case, state, parameter_alpha=2, parameter_beta=1)
    expected = case.trained(True, "relu")
    case.assert_has({"dx": expected["dx"], **{n: 3 * expected[n] for n in ("dscale", "dbias")}})


@pytest.mark.parametrize("format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("persistent", [None, True])
def test_alpha_and_beta_blend_y_and_dx(handle, format, persistent):
    case = Case("float32", format)
    expected, z = case.trained(), case.host["z"]
    case.y.copy_from(case.z)
    infer(handle, case, alpha=2, beta=0.5)
    case.assert_has({"y": 2 * case.inferred() + 0.5 * z})
    case.y.copy_from(case.z)
    case.dx.copy_from(case.z)
    state = train(handle, case, alpha=2, beta=0.5, persistent=persistent)
    backward(handle, case, state, alpha=3, beta=-1)
    case.assert_has({"y": 2 * expected["y"] + 0.5 * z, "dx": 3 * expected["dx"] - z})


@pytest.mark.parametrize("format", ["NCHW", "NHWC"])
def test_a_state_outlasts_its_descriptors_and_later_training_calls(handle, format):
    case, other, relu = Case("float32", format), Case("float32", format), cydnn.ActivationDescriptor()
    state = train(handle, case, residual=case.z, activation=relu)
    other.x.copy_from(other.dy)
    train(handle, other, residual=other.dy, activation=relu)
    case.desc.set((1, 1, 1, 1))
    case.bn_desc.close()
    relu.set("tanh")
    backward(handle, case, state, dresidual=case.dz)
    case.assert_has(case.trained(True, "relu"))


def test_running_statistics_are_optional_and_the_identity_is_no_activation(handle):
    case = Case("float16", "NHWC")
    tensors = case.desc, case.x, case.desc, case.y, case.bn_desc, case.scale, case.bias
    state = handle.batch_norm_training(*tensors, epsilon=EPSILON, activation="identity")
    case.assert_has({"y": case.trained()["y"]})
    assert "spatial_persistent, fused=False" in repr(state)


def test_a_callers_workspace_is_used_and_checked(handle):
    case = Case("float16", "NHWC")
    with pytest.raises(cydnn.ArgumentError, match="workspace: the array has 16 bytes"):
        train(handle, case, persistent=True, workspace=cydnn.empty(16, "uint8"))
    pool = cydnn.Workspace()
    both_passes(handle, case, persistent=True, workspace=pool)
    assert pool.nbytes


def test_mistakes_are_named(handle):
    case = Case()
    with pytest.raises(cydnn.ArgumentError, match="alpha and beta cannot be given with"):
        train(handle, case, activation="relu", beta=1)
    with pytest.raises(cydnn.ArgumentTypeError, match="persistent must be True, False or None"):
        train(handle, case, persistent="no")
    with pytest.raises(cydnn.ArgumentTypeError, match="activation: expected a ActivationDescriptor"):
        infer(handle, case, activation=np.tanh)
    with pytest.raises(cydnn.ArgumentTypeError, match="expected what batch_norm_training returned"):
        backward(handle, case, None)
    state = train(handle, case)
    with pytest.raises(cydnn.ArgumentError, match="the training call had no residual"):
        backward(handle, case, state, dresidual=case.dz)
    with pytest.raises(cydnn.ArgumentTypeError, match="cannot be copied"):
        copy.copy(state)
    case.y = case.x[:]
    with pytest.raises(cydnn.ArgumentError, match="y is the same memory as x"):
        train(handle, case)
    case.bn_desc.set((1, 4, 1, 1))
    with pytest.raises(cydnn.ArgumentError, match=r"batch_norm_inference: .* float32 \(1, 8, 1, 1\)"):
        infer(handle, case)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4, 8, 5, 3), (40, 3, 32, 32), (4, 8, 15, 13)])
@pytest.mark.parametrize("format", ["NCHW", "NHWC"])
def test_both_passes_can_be_captured_and_replayed(gpu_handle, format, shape):
    case = Case("float32", format, shape)
    with gpu_handle.capture() as graph:
        state = train(gpu_handle, case, residual=case.z, activation="relu")
        backward(gpu_handle, case, state, dresidual=case.dz)
    del state
    graph.launch()
    case.assert_has(case.trained(True, "relu"))


@pytest.mark.gpu
def test_a_large_fused_block_on_pytorchs_tensors_matches_pytorch(gpu_handle, torch):
    def images():
        return torch.randn(16, 64, 28, 28, device="cuda").to(memory_format=torch.channels_last)

    torch.manual_seed(0)
    x, z, layer = images().requires_grad_(), images(), torch.nn.BatchNorm2d(64).cuda()
    desc = cydnn.TensorDescriptor.from_array(z)
    y, dx, dscale, dbias = images(), images(), *torch.empty(2, 64, device="cuda")
    parameters = gpu_handle.batch_norm_descriptor(desc), layer.weight, layer.bias
    running = layer.running_mean.clone(), layer.running_var.clone()
    state = gpu_handle.batch_norm_training(
        desc, x, desc, y, *parameters, *running, residual=z, activation="relu"
    )
    expected = (layer(x) + z).relu()
    dy = images() * (expected.detach() > 1e-4)  # where rounding cannot move an element across 0
    expected.backward(dy)
    gpu_handle.batch_norm_backward(state, dy, dx, dscale, dbias)
    theirs = expected, x.grad, layer.weight.grad, layer.bias.grad, layer.running_mean, layer.running_var
    for got, wanted in zip((y, dx, dscale, dbias, *running), theirs, strict=True):
        assert_close(got.cpu().numpy(), wanted.detach().cpu().numpy(), 1e-4)


@pytest.mark.parametrize(
    ("name", "other"), [("dz", "x"), ("dz", "dx"), ("dbias", "dscale"), ("variance", "mean")]
)
def test_outputs_that_share_memory_are_refused(handle, name, other):
    case = Case()
    setattr(case, name, getattr(case, other)[...])
    with pytest.raises(cydnn.ArgumentError, match="is the same memory as"):
        both_passes(handle, case, residual=True)

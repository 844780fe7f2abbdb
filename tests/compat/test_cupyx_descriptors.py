"""The descriptors of `cupyx_cudnn`, and the calls that take them."""

import numpy as np
import pytest

import cydnn
from cydnn import capi
from cydnn._calls.operands import address
from cydnn.compat import cupyx_cudnn as cudnn
from support import assert_close, run_script, stall
from support.libraries import library_on


def test_an_arrays_descriptor_has_its_axes_in_cudnns_order(xp):
    array, nhwc, half = (
        xp.poisoned((2, 3, 5, 7), "float16"),
        cudnn.CUDNN_TENSOR_NHWC,
        cudnn.CUDNN_DATA_HALF,
    )
    tensor, filters = (
        cudnn.create_tensor_descriptor(array, nhwc),
        cudnn.create_filter_descriptor(array, nhwc),
    )
    assert capi.cudnnGetTensor4dDescriptor(tensor.value) == (half, 2, 7, 3, 5, 105, 1, 35, 7)
    assert capi.cudnnGetFilter4dDescriptor(filters.value) == (half, nhwc, 2, 7, 3, 5)
    assert cudnn.create_tensor_nd_descriptor(array[0]).value.strides == (35, 7, 1)
    assert cudnn.create_tensor_nd_descriptor(array[:0]).value is None
    assert not cudnn.create_uninitialized_tensor_descriptor().value.is_set
    with pytest.raises(ValueError, match="arr must be C-contiguous"):
        cudnn.create_tensor_descriptor(array[:, ::2])
    with pytest.raises(TypeError, match="not int32"):
        cudnn.create_tensor_descriptor(xp.put(np.ones((1, 1, 1, 1), "int32")))


def test_settings_reach_their_descriptors():
    half, single, flipped = np.dtype("float16"), np.dtype("float32"), cudnn.CUDNN_CONVOLUTION
    conv = cudnn.create_convolution_descriptor((1, 2), (3, 4), half, flipped, (5, 6), True, 7).value
    assert capi.cudnnGetConvolution2dDescriptor(conv) == (
        1,
        2,
        3,
        4,
        5,
        6,
        flipped,
        cudnn.CUDNN_DATA_FLOAT,
    )
    assert (conv.groups, conv.math_type) == (7, capi.CUDNN_TENSOR_OP_MATH)

    modes = cudnn.CUDNN_POOLING_MAX, cudnn.CUDNN_NOT_PROPAGATE_NAN
    pool = cudnn.create_pooling_descriptor((5, 6), (3, 4), (1, 2), modes[0]).value
    assert capi.cudnnGetPooling2dDescriptor(pool) == (*modes, 5, 6, 1, 2, 3, 4)

    elu = cudnn.create_activation_descriptor(cudnn.CUDNN_ACTIVATION_ELU, coef=0.5).value
    assert (elu.mode, elu.propagate_nan, elu.coef) == (cudnn.CUDNN_ACTIVATION_ELU, True, 0.5)

    product = cudnn.create_op_tensor_descriptor(cudnn.CUDNN_OP_TENSOR_MUL, single).value
    assert (product.op, product.compute_type) == (cudnn.CUDNN_OP_TENSOR_MUL, single)
    for op, indices in (cudnn.CUDNN_REDUCE_TENSOR_MAX, True), (cudnn.CUDNN_REDUCE_TENSOR_ADD, False):
        reduction = cudnn.create_reduce_tensor_descriptor(op, single).value
        assert (reduction.op, reduction.indices) == (op, indices)


def test_a_spatial_transformer_takes_its_shape_by_address(device, torch, rng):
    shape, theta = np.array([2, 1, 3, 5], "int32"), rng.standard_normal((2, 2, 3))
    expected = torch.nn.functional.affine_grid(torch.tensor(theta), shape.tolist(), align_corners=True)
    for given in shape.ctypes.data, shape.tolist():
        desc = cudnn.create_spatial_transformer_descriptor(
            cudnn.CUDNN_SAMPLER_BILINEAR, theta.dtype, 4, given
        )
        grid = cydnn.zeros((2, 3, 5, 2), "float64")
        capi.cudnnSpatialTfGridGeneratorForward(
            cudnn.get_handle(), desc.value, cydnn.to_device(theta), grid
        )
        assert_close(grid, expected.numpy(), 1e-6)


@pytest.mark.parametrize(("dtype", "factors"), [("float16", "float32"), ("float64", "float64")])
def test_add_tensor_takes_addresses_or_values(device, dtype, factors):
    bias = cydnn.to_device(np.arange(3).reshape(1, 3, 1, 1), dtype)
    y = cydnn.empty((2, 3, 1, 2), dtype).fill(1)
    bias_desc, y_desc = (cudnn.create_tensor_descriptor(array).value for array in (bias, y))
    two, three = np.array(2, factors), np.array(3, factors)
    handle = cudnn.get_handle()
    cudnn.add_tensor(handle, two.ctypes.data, bias_desc, bias.ptr, three.ctypes.data, y_desc, y.ptr)
    cudnn.add_tensor(handle, 1.0, bias_desc, bias, -1.0, y_desc, y)
    assert y.to_host()[1, :, 0, 1].tolist() == [-3, -4, -5]
    with pytest.raises(ValueError, match="an int as alpha is an address.*pass a float"):
        cudnn.add_tensor(handle, 1, bias_desc, bias, 1.0, y_desc, y)


def test_a_dropout_descriptor_keeps_its_states_when_its_ratio_changes(device):
    handle = cudnn.get_handle()
    with pytest.warns(DeprecationWarning, match="DropoutStates"):
        states = cudnn.create_dropout_states(handle)
    desc = cudnn.create_dropout_descriptor(handle, 0.5, states, states.size, 3)
    cudnn.set_dropout_descriptor(desc, handle, 0.25)
    assert desc.value.probability == 0.25
    assert desc.value.states is states


def test_a_descriptor_is_destroyed_with_its_holder():
    tensor = capi.cudnnCreateTensorDescriptor()
    holder = cudnn.Descriptor(tensor, capi.cudnnDestroyTensorDescriptor)
    assert holder.value is tensor and not tensor.closed
    del holder
    assert tensor.closed


OPS = cudnn.CUDNN_FUSED_BN_FINALIZE_STATISTICS_INFERENCE


def packs(xp, values):
    """Those that fold a batch norm's scale, bias, mean and variance; and the two results."""
    names = "SCALE", "BIAS", "RUNNING_MEAN", "RUNNING_VAR", "EQSCALE", "EQBIAS"
    arrays = [*map(xp.put, values), *(xp.poisoned(values.shape[1:], "float16") for _ in range(2))]
    descriptors = [cudnn.create_tensor_descriptor(arrays[n], cudnn.CUDNN_TENSOR_NHWC) for n in (0, 4)]
    constants = [
        (cudnn.CUDNN_PARAM_BN_MODE, cudnn.CUDNN_BATCHNORM_SPATIAL_PERSISTENT),
        (cudnn.CUDNN_PARAM_BN_SCALEBIAS_MEANVAR_DESC, descriptors[0]),
        (cudnn.CUDNN_PARAM_BN_EQSCALEBIAS_DESC, descriptors[1]),
        *(
            (getattr(cudnn, f"CUDNN_PARAM_BN_{n}_PLACEHOLDER"), cudnn.CUDNN_PTR_16B_ALIGNED)
            for n in names
        ),
    ]
    variants = [(getattr(cudnn, f"CUDNN_PTR_BN_{n}"), a) for n, a in zip(names, arrays, strict=True)]
    variants.append((cudnn.CUDNN_SCALAR_DOUBLE_BN_EPSILON, 0.125))
    const = cudnn.create_fused_ops_const_param_pack(OPS, constants)
    return const, cudnn.create_fused_ops_variant_param_pack(OPS, variants), arrays[4:]


def test_packs_give_back_what_was_set(xp):
    const, variant, results = packs(xp, np.ones((4, 1, 1, 1, 32), "float32"))
    constant = cudnn.get_fused_ops_const_param_pack_attribute
    assert constant(const, cudnn.CUDNN_PARAM_BN_MODE) == (cudnn.CUDNN_BATCHNORM_SPATIAL_PERSISTENT, 0)
    assert constant(const, cudnn.CUDNN_PARAM_BN_EQSCALEBIAS_DESC)[0].shape == (1, 32, 1, 1)
    varying = cudnn.get_fused_ops_variant_param_pack_attribute
    epsilon, bias = cudnn.CUDNN_SCALAR_DOUBLE_BN_EPSILON, cudnn.CUDNN_PTR_BN_EQBIAS
    training = cudnn.create_fused_ops_variant_param_pack(
        cudnn.CUDNN_FUSED_BN_FINALIZE_STATISTICS_TRAINING, [(epsilon, 0.125), (bias, results[1])]
    )
    assert varying(training.value, epsilon) == 0.125
    assert varying(training.value, bias) == address(results[1])
    assert varying(training.value, cudnn.CUDNN_PTR_BN_BIAS) == 0
    with pytest.raises(TypeError, match="plan must be a Descriptor"):
        cudnn.fused_ops_execute(None, variant)


@pytest.mark.gpu
def test_a_fused_plan_folds_a_batch_norm(rng):
    xp = library_on("cupy", 0)
    scale, bias, mean, variance = values = rng.uniform(1, 2, (4, 1, 1, 1, 32)).astype("float32")
    const, variant, results = packs(xp, values)
    plan = cudnn.create_fused_ops_plan(OPS)
    size = cudnn.make_fused_ops_plan(plan, const)
    set_attribute = cudnn.set_fused_ops_variant_param_pack_attribute
    set_attribute(variant, cudnn.CUDNN_PTR_WORKSPACE, xp.put(np.zeros(size, "int8")))
    set_attribute(variant, cudnn.CUDNN_SCALAR_SIZE_T_WORKSPACE_SIZE_IN_BYTES, size)
    cudnn.fused_ops_execute(plan, variant)
    xp.assert_equals(results[0], scale / np.sqrt(variance + 0.125))
    xp.assert_equals(results[1], bias - mean * scale / np.sqrt(variance + 0.125))


def test_only_float16_on_a_gpu_has_tensor_cores(device):
    assert cudnn.is_tensor_core_available(np.dtype("float16")) == (device != "cpu")
    assert not cudnn.is_tensor_core_available(np.dtype("float32"))


def test_it_imports_no_library_of_arrays(tmp_path):
    (tmp_path / "cupy.py").write_text("")
    code = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import cydnn
        from cydnn.compat.cupyx_cudnn import *

        get_handle()
        y = activation_forward(cydnn.zeros(1), CUDNN_ACTIVATION_SIGMOID)
        print(y.to_host(), "cupy" in sys.modules, "torch" in sys.modules)
    """
    assert run_script(code, CYDNN_DEVICE="cpu") == "[0.5] False False"


@pytest.mark.gpu
def test_cupys_results_come_from_its_pool(cupy):
    x, pool = cupy.ones((64, 1024), "float32"), cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        y = cudnn.softmax_forward(x, 1, cudnn.CUDNN_SOFTMAX_ACCURATE)
    assert pool.used_bytes() == y.nbytes
    assert cupy.allclose(y, 1 / 1024)


@pytest.mark.gpu
def test_calls_go_to_cupys_current_stream(cupy):
    x, w, y = cupy.zeros((1, 2, 3, 3), "f"), cupy.ones((1, 2, 3, 3), "f"), cupy.zeros((1, 1, 1, 1), "f")
    desc, handle = cudnn.create_tensor_descriptor(y).value, cudnn.get_handle()

    def step():
        cupy.add(x, 1, out=x)
        h = cudnn.activation_forward(x, cudnn.CUDNN_ACTIVATION_RELU)
        cudnn.convolution_forward(
            h, w, None, y, (0, 0), (1, 1), (1, 1), 1, auto_tune=False, tensor_core="auto"
        )
        cudnn.add_tensor(handle, 1.0, desc, w.data.ptr, 1.0, desc, y.data.ptr)

    step()
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        assert cudnn.get_handle().stream.ptr == stream.ptr
        stall(handle.stream)
        step()
        assert y.item() == 37

"""Whole programs of the backend API, and the variant packs that they keep."""

import ctypes
import gc
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import cydnn
from cydnn import graph
from cydnn._backend import attributes
from cydnn._backend.attributes import blank, make
from cydnn._calls import variant_packs
from cydnn.capi import *
from cydnn.reference.pointwise import FORMULAS
from support import assert_close, graphs
from support.backend import convolution, fill_pack, pack_of, plan_of, raw_program, tensor, workspace_of


def nans(shape, dtype="float32"):
    return cydnn.empty(shape, dtype).fill(np.nan)


def run_raw(handle, operations, values):
    plan, arrays, outputs = raw_program(handle, operations, values)
    cudnnBackendExecute(handle, plan, pack_of(plan, arrays))
    return outputs


@pytest.mark.parametrize("name", graphs.CASES)
def test_every_kind_of_graph_gives_what_pytorch_gives(cpu_handle, torch, name):
    operations, values = graphs.build(name)
    expected = graphs.CASES[name][1](
        torch.nn.functional, *(torch.tensor(x.astype(float)) for x in values)
    )
    expected = expected if isinstance(expected, list) else [expected]
    for got, theirs in zip(run_raw(cpu_handle, operations, values), expected, strict=True):
        assert_close(got, theirs.numpy())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["convolution_bias_relu", "causal_attention_with_a_bias"])
def test_a_gpu_runs_the_same_programs_with_their_tensors_by_value(gpu_handle, name):
    operations, values = graphs.build(name)
    assert_close(run_raw(gpu_handle, operations, values)[0], operations.evaluate(*values)[0])


def test_attributes_and_pointers_may_be_of_ctypes(handle):
    shape, pack = (2, 8, 3, 5), blank("VARIANT_PACK")
    forms = [(shape, "float32"), ((8, 8, 1, 1), "float32"), (shape, "float32")]
    plan = plan_of(handle, convolution("FORWARD", *(tensor(n, *x) for n, x in enumerate(forms, 1))))
    x, w, y = (cydnn.empty(*form).fill(2) for form in forms)
    workspace = workspace_of(plan)
    pointers = [ctypes.c_void_p(x.ptr), ctypes.cast(w.ptr, ctypes.POINTER(ctypes.c_float)), y]
    for name, c_type, count, values in (
        (CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, 3, (ctypes.c_int64 * 3)(1, 2, 3)),
        (CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, 3, pointers),
        (CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1, ctypes.c_void_p(workspace.ptr)),
    ):
        cudnnBackendSetAttribute(pack, name, c_type, count, values)
    cudnnBackendFinalize(pack)
    cudnnBackendExecute(handle, plan, pack)
    assert (y.to_host() == 8 * 2 * 2).all()


@pytest.mark.parametrize("mode", [mode for mode in FORMULAS if f"{mode}_backward" in FORMULAS])
def test_an_activation_and_its_gradient_take_their_settings(cpu_handle, torch, rng, mode):
    F = torch.nn.functional
    settings, theirs = {
        "relu": ({"slope": 0.25}, lambda x: F.leaky_relu(x, 0.25)),
        "elu": ({"alpha": 0.5}, lambda x: F.elu(x, 0.5)),
        "softplus": ({"beta": 2.0}, lambda x: F.softplus(x, 2)),
        "swish": ({"beta": 2.0}, lambda x: F.silu(2 * x) / 2),
        "gelu_approx_tanh": ({}, lambda x: F.gelu(x, approximate="tanh")),
    }.get(mode) or ({}, getattr(F, mode))
    x, dy = (graph.Tensor((2, 3, 5)) for _ in range(2))
    both = graph.pointwise(mode, x, **settings), graph.pointwise(f"{mode}_backward", dy, x, **settings)
    values = rng.standard_normal((2, 2, 3, 5)).astype(np.float32)
    y, dx = run_raw(cpu_handle, graph.OperationGraph([x, dy], both), values)
    leaf = torch.tensor(values[0], requires_grad=True)
    (result := theirs(leaf)).backward(torch.tensor(values[1]))
    assert_close(y, result.detach(), 1e-5)
    assert_close(dx, leaf.grad, 1e-5)


def test_the_gradients_of_a_normalisation_are_pytorchs(cpu_handle, torch, rng):
    inputs = [graph.Tensor(shape) for shape in [(5, 7), (5, 7), (1, 7), (5, 1), (5, 1)]]
    dy, x, scale = (torch.tensor(rng.standard_normal(t.shape), requires_grad=True) for t in inputs[:3])
    bias = torch.zeros_like(scale, requires_grad=True)
    y, *saved = torch.native_layer_norm(x, [7], scale[0], bias[0], 1e-5)
    y.backward(dy)
    values = [t.detach().numpy().astype(np.float32) for t in (dy, x, scale, *saved)]
    operations = graph.OperationGraph(inputs, graph.normalization_backward("layer", *inputs))
    for got, leaf in zip(run_raw(cpu_handle, operations, values), (x, scale, bias), strict=True):
        assert_close(got, leaf.grad, 1e-5)


@pytest.mark.parametrize(
    ("direction", "output"), [("BACKWARD_DATA", 0), ("BACKWARD_FILTER", 1), ("FORWARD", 2)]
)
def test_a_convolution_takes_groups_uneven_padding_and_scalars(
    cpu_handle, torch, rng, direction, output
):
    x, w = (torch.tensor(rng.random(s), requires_grad=True) for s in [(3, 4, 9, 8), (6, 2, 3, 2)])
    y = torch.conv2d(torch.nn.functional.pad(x, (0, 1, 2, 0)), w, None, (2, 1), 0, (1, 2), 2)
    y.backward(dy := torch.tensor(rng.random(y.shape)))
    values = [t.detach().numpy().astype(np.float32) for t in (x, w, dy)]
    parts = [tensor(uid, value.shape) for uid, value in enumerate(values, 1)]
    operation = convolution(direction, *parts, (2, 0), (0, 1), (2, 1), (1, 2), alpha=2, beta=-1)
    plan, arrays = plan_of(cpu_handle, operation), [cydnn.to_device(value) for value in values]
    cudnnBackendExecute(cpu_handle, plan, pack_of(plan, dict(enumerate(arrays, 1))))
    result = (x.grad, w.grad, y.detach())[output].numpy()
    assert_close(arrays[output], 2 * result - values[output], 1e-6)


def test_the_single_operation_for_attention_shares_heads(cpu_handle, torch, rng):
    shapes = {"q": (2, 4, 5, 8), "k": (2, 2, 7, 8), "v": (2, 2, 7, 8), "o": (2, 4, 5, 8)}
    parts = {f"{name}desc": tensor(uid, shape) for uid, (name, shape) in enumerate(shapes.items(), 1)}
    scale = tensor(5, (1, 1, 1, 1), is_by_value=True)
    plan = plan_of(cpu_handle, make("OPERATION_SDPA_FWD", scaledesc=scale, **parts))
    q, k, v, o = (rng.standard_normal(shape).astype(np.float32) for shape in shapes.values())
    arrays = [*map(cydnn.to_device, (q, k, v, o)), np.array([0.3], np.float32)]
    cudnnBackendExecute(cpu_handle, plan, pack_of(plan, dict(enumerate(arrays, 1))))
    attend = torch.nn.functional.scaled_dot_product_attention
    assert_close(arrays[3], attend(*map(torch.tensor, (q, k, v)), scale=0.3, enable_gqa=True), 1e-5)


@pytest.fixture
def layer(handle):
    """A convolution of ones, whose every output is 72."""
    shapes = (1, 8, 6, 6), (8, 8, 3, 3), (1, 8, 4, 4)
    parts = [tensor(uid, shape) for uid, shape in enumerate(shapes, 1)]
    operation = convolution("FORWARD", *parts)
    x, w, y = cydnn.empty(shapes[0]).fill(1), cydnn.empty(shapes[1]).fill(1), nans(shapes[2])
    plan = plan_of(handle, operation)
    return SimpleNamespace(operation=operation, plan=plan, x=x, w=w, y=y, arrays={1: x, 2: w, 3: y})


def test_a_plan_outlives_the_descriptors_that_it_was_made_from(handle, layer):
    cudnnBackendDestroyDescriptor(layer.operation)
    cudnnBackendExecute(handle, layer.plan, pack_of(layer.plan, layer.arrays))
    assert_close(layer.y, np.full(layer.y.shape, 72))


def test_a_pack_is_checked_once_for_each_plan(handle, layer):
    pack, other = pack_of(layer.plan, layer.arrays), plan_of(handle, layer.operation)
    with mock.patch.object(
        variant_packs, "check_runnable", wraps=variant_packs.check_runnable
    ) as check:
        for plan in layer.plan, layer.plan, other, other:
            cudnnBackendExecute(handle, plan, pack)
    assert [call.args[0] for call in check.call_args_list] == [layer.plan, other]


def test_a_kept_pack_notices_that_an_array_was_freed(handle, layer):
    pack = pack_of(layer.plan, layer.arrays)
    cudnnBackendExecute(handle, layer.plan, pack)
    cudaFree(layer.w)
    with pytest.raises(cydnn.StateError, match=r"variantPack: the tensor with uid 2: .* been freed"):
        cudnnBackendExecute(handle, layer.plan, pack)


def test_a_kept_pack_notices_that_an_array_has_moved(handle, layer, torch):
    w = torch.ones(layer.w.shape, device="cpu" if handle.device == "cpu" else "cuda")
    pack = pack_of(layer.plan, layer.arrays | {2: w})
    cudnnBackendExecute(handle, layer.plan, pack)
    w.data = w.clone()
    with pytest.raises(cydnn.StateError, match="uid 2: the array has moved"):
        cudnnBackendExecute(handle, layer.plan, pack)


def test_a_pack_that_is_set_anew_has_only_its_new_arrays(handle, layer):
    pack, other = pack_of(layer.plan, layer.arrays), nans(layer.y.shape)
    cudnnBackendExecute(handle, layer.plan, pack)
    cudnnBackendInitialize(pack)
    with pytest.raises(cydnn.StateError, match="variantPack takes a finalised descriptor"):
        cudnnBackendExecute(handle, layer.plan, pack)
    cudaFree(layer.y)
    fill_pack(pack, layer.arrays | {3: other}, workspace_of(layer.plan))
    cudnnBackendExecute(handle, layer.plan, pack)
    assert_close(other, np.full(other.shape, 72))


def test_a_kept_pack_notices_that_its_plan_was_emptied(handle, layer):
    pack = pack_of(layer.plan, layer.arrays)
    cudnnBackendExecute(handle, layer.plan, pack)
    cudnnBackendInitialize(layer.plan)
    with pytest.raises(cydnn.StateError, match="executionPlan takes a finalised descriptor"):
        cudnnBackendExecute(handle, layer.plan, pack)


def test_a_destroyed_pack_lets_go_of_its_arrays(cpu_handle, torch):
    parts = [tensor(uid, (1, 1, 1, 1)) for uid in (1, 2, 3)]
    plan = plan_of(cpu_handle, convolution("FORWARD", *parts))
    arrays = {uid: torch.ones(1) for uid in (1, 2, 3)}
    pack, watched = pack_of(plan, arrays), weakref.ref(arrays[1])
    cudnnBackendExecute(cpu_handle, plan, pack)
    cudnnBackendDestroyDescriptor(pack)
    del arrays
    gc.collect()
    assert watched() is None


def test_a_numpy_array_serves_only_a_tensor_that_is_passed_by_value(handle, layer):
    pack = pack_of(layer.plan, layer.arrays | {1: layer.x.to_host()})
    with pytest.raises(cydnn.ArgumentTypeError, match="uid 1: a NumPy array is in host memory"):
        cudnnBackendExecute(handle, layer.plan, pack)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
class TestOnTheReferenceDevice:
    @pytest.mark.parametrize(
        ("spoil", "words"),
        [
            (lambda: None, "has NULL for the tensor with uid 3"),
            (lambda: nans(127), "uid 3 spans 512 bytes, and its array has 508"),
            (lambda: nans(128, "float64"), "uid 3 is float32, and its array is float64"),
            (lambda: nans(129)[1:], "CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT is 16"),
        ],
    )
    def test_an_array_that_does_not_fit_its_tensor_is_refused(self, handle, layer, spoil, words):
        with pytest.raises(cydnn.Error, match=words):
            cudnnBackendExecute(handle, layer.plan, pack_of(layer.plan, layer.arrays | {3: spoil()}))

    def test_a_pack_needs_every_tensor_and_the_workspace(self, handle, layer):
        with pytest.raises(cydnn.BadParamError, match="UNIQUE_IDS lacks the tensor with uid 2"):
            cudnnBackendExecute(handle, layer.plan, pack_of(layer.plan, {1: layer.x, 3: layer.y}))
        with pytest.raises(cydnn.BadParamError, match="CUDNN_ATTR_VARIANT_PACK_WORKSPACE"):
            cudnnBackendExecute(
                handle, layer.plan, fill_pack(blank("VARIANT_PACK"), layer.arrays, None)
            )
        assert np.isnan(layer.y.to_host()).all()

    def test_an_engine_and_knobs_that_were_chosen_on_a_gpu_run(self, handle, layer):
        operations = make("OPERATIONGRAPH", ops=[layer.operation], handle=handle)
        engine = make("ENGINE", global_index=62, operation_graph=operations)
        knob = make("KNOB_CHOICE", knob_type=CUDNN_KNOB_TYPE_STAGES, knob_value=3)
        configuration = make("ENGINECFG", engine=engine, knob_choices=[knob])
        (found,) = attributes.children(configuration, CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, "KNOB_CHOICE")
        assert attributes.values(found, CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE) == [3]
        (found,) = attributes.children(configuration, CUDNN_ATTR_ENGINECFG_ENGINE, "ENGINE", 1)
        assert attributes.values(found, CUDNN_ATTR_ENGINE_GLOBAL_INDEX) == [62]
        assert (
            attributes.values(found, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, 9)
            == []
        )
        plan = make("EXECUTION_PLAN", engine_config=configuration)
        cudnnBackendExecute(handle, plan, pack_of(plan, layer.arrays))
        assert_close(layer.y, np.full(layer.y.shape, 72))

    def test_the_emulated_descriptors_name_a_wrong_attribute(self, handle, layer):
        with pytest.raises(cydnn.BadParamError, match="has no CUDNN_ATTR_OPERATIONGRAPH_OPS"):
            make("OPERATIONGRAPH", handle=handle)
        with pytest.raises(cydnn.BadParamError, match="EXECUTION_PLAN_HANDLE is not an attribute of"):
            make("OPERATIONGRAPH", "EXECUTION_PLAN", handle=handle)
        with pytest.raises(cydnn.BadParamError, match="WORKSPACE_SIZE is read as CUDNN_TYPE_INT64"):
            attributes.values(layer.plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT32)
        with pytest.raises(cydnn.BadParamError, match="is already finalised"):
            cudnnBackendFinalize(layer.plan)

    @pytest.mark.parametrize(
        ("uids", "flags", "words"),
        [
            ([(1, 2)], {"is_virtual": True}, "uid 1 is virtual, and no operation writes it"),
            ([(1, 2), (3, 2)], {}, "two operations write the tensor with uid 2"),
            ([(1, 2), (2, 1)], {}, "depends on its own output"),
            ([(1, 2)], {"reordering_mode": CUDNN_TENSOR_REORDERING_F16x16}, "REORDERING_MODE is not"),
        ],
    )
    def test_a_graph_that_cannot_run_is_refused(self, handle, uids, flags, words):
        negation = make("POINTWISE", mode=CUDNN_POINTWISE_NEG, math_prec=CUDNN_DATA_FLOAT)
        pairs = [(tensor(x, (2, 3, 4), **flags), tensor(y, (2, 3, 4))) for x, y in uids]
        operations = [
            make("OPERATION_POINTWISE", pw_descriptor=negation, xdesc=x, ydesc=y) for x, y in pairs
        ]
        with pytest.raises(cydnn.CudnnError, match=words):
            plan_of(handle, *operations)

    def test_an_attribute_with_no_arithmetic_is_not_ignored(self, handle):
        parts = {f"{name}desc": tensor(uid, (2, 4, 4)) for uid, name in enumerate("abc", 1)}
        parts["gemm_m_override_desc"] = tensor(4, (2, 1, 1), "int32")
        product = make("OPERATION_MATMUL", desc=make("MATMUL", comp_type=CUDNN_DATA_FLOAT), **parts)
        with pytest.raises(cydnn.NotSupportedError, match="GEMM_M_OVERRIDE_DESC is not supported"):
            plan_of(handle, product)

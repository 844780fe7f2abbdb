import gc
from fractions import Fraction

import pytest

import cydnn
from cydnn._backend import attributes, tensors
from cydnn.capi import *
from cydnn.runtime import driver
from cydnn.runtime.layouts import Layout
from cydnn.tuning.ways import Terms
from support import assert_close, poisoned
from support.convolutions import Case
from support.plans import native_plan, variant_pack


def test_attributes_come_back_in_their_own_types():
    tensor = cudnnBackendCreateDescriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
    settings = [
        (CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, 1, CUDNN_DATA_HALF),
        (CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, 3, [1 << 33, 3, 4]),
        (CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, 3, (12, 4, 1)),
        (CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, 1, 7),
        (CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, 1, 16),
    ]
    for setting in settings:
        cudnnBackendSetAttribute(tensor, *setting)
    cudnnBackendFinalize(tensor)
    assert cudnnBackendGetAttribute(tensor, *settings[0][:3])[0] is CUDNN_DATA_HALF
    assert cudnnBackendGetAttribute(tensor, *settings[1][:2], 8) == [1 << 33, 3, 4]
    assert cudnnBackendGetAttribute(tensor, *settings[1][:2], 0) == 3
    cudnnBackendDestroyDescriptor(tensor)
    assert tensor.closed


def test_too_few_elements_are_refused():
    tensor = cudnnBackendCreateDescriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
    with pytest.raises(cydnn.ArgumentError, match="has 2 values, and the count is 3"):
        cudnnBackendSetAttribute(tensor, CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, 3, [1, 2])


@pytest.mark.parametrize(
    ("holder", "attribute", "given", "words"),
    [
        ("OPERATION_POINTWISE", "XDESC", "CONVOLUTION", "takes a CUDNN_BACKEND_TENSOR_DESCRIPTOR, not"),
        ("OPERATIONGRAPH", "OPS", "POINTWISE", "takes a CUDNN_BACKEND_OPERATION_"),
        ("EXECUTION_PLAN", "ENGINE_CONFIG", "ENGINECFG", "takes a finalised descriptor"),
    ],
)
def test_an_attribute_refuses_a_descriptor_that_cudnn_would_misread(holder, attribute, given, words):
    with pytest.raises(cydnn.Error, match=f"CUDNN_ATTR_{holder}_{attribute} {words}"):
        attributes.make(holder, **{attribute: attributes.blank(given)})


def test_results_are_not_written_over_a_descriptor_of_another_type():
    with pytest.raises(cydnn.ArgumentTypeError, match="takes a CUDNN_BACKEND_ENGINECFG_DESCRIPTOR"):
        attributes.children(attributes.blank("ENGINEHEUR"), CUDNN_ATTR_ENGINEHEUR_RESULTS, "TENSOR", 1)


def test_a_configuration_with_no_engine_is_not_finalised():
    with pytest.raises(cydnn.ArgumentError, match="has no CUDNN_ATTR_ENGINECFG_ENGINE"):
        attributes.make("ENGINECFG")


def test_only_a_finalised_plan_and_a_pack_are_executed(handle):
    plan, pack = attributes.blank("EXECUTION_PLAN"), attributes.blank("VARIANT_PACK")
    with pytest.raises(cydnn.ArgumentTypeError, match="executionPlan takes a CUDNN_BACKEND_EXECUTION"):
        cudnnBackendExecute(handle, pack, plan)
    with pytest.raises(cydnn.StateError, match="executionPlan takes a finalised descriptor"):
        cudnnBackendExecute(handle, plan, pack)


def test_the_reference_device_has_no_engines(cpu_handle):
    graph = cudnnBackendCreateDescriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
    with pytest.raises(cydnn.NotSupportedError, match="reference device"):
        cudnnBackendSetAttribute(
            graph, CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, 1, cpu_handle
        )


@pytest.mark.gpu
def test_a_variant_pack_keeps_its_arrays_and_a_plan_its_graph(gpu_handle):
    case = Case()
    problem = cydnn.ConvolutionProblem.of(case.x_desc.shape, case.w_desc.shape)
    configuration = next(problem._graph(gpu_handle, Terms()).suggestions())
    plan = attributes.make("EXECUTION_PLAN", handle=gpu_handle, engine_config=configuration.descriptor)
    y = poisoned(case.y_desc)
    pack = variant_pack(plan, *(array.copy() for array in case.inputs()), y)
    del configuration
    gc.collect()
    case.x_desc.zeros(), case.w_desc.zeros()
    cudnnBackendExecute(gpu_handle, plan, pack)
    assert_close(y, case.expected())


def test_fractions_go_in_any_form_and_come_back_as_structs():
    resample = attributes.blank("RESAMPLE")
    for name, c_type, values in (
        (CUDNN_ATTR_RESAMPLE_MODE, CUDNN_TYPE_RESAMPLE_MODE, [CUDNN_RESAMPLE_MAXPOOL]),
        (CUDNN_ATTR_RESAMPLE_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, [CUDNN_DATA_FLOAT]),
        (CUDNN_ATTR_RESAMPLE_SPATIAL_DIMS, CUDNN_TYPE_INT64, [2]),
        (CUDNN_ATTR_RESAMPLE_PADDING_MODE, CUDNN_TYPE_PADDING_MODE, [CUDNN_NEG_INF_PAD]),
        (CUDNN_ATTR_RESAMPLE_WINDOW_DIMS, CUDNN_TYPE_FRACTION, [cudnnFraction_t(3, 1), Fraction(2)]),
        (CUDNN_ATTR_RESAMPLE_STRIDES, CUDNN_TYPE_FRACTION, [(2, 1), 1]),
        (CUDNN_ATTR_RESAMPLE_PRE_PADDINGS, CUDNN_TYPE_FRACTION, [0, 0]),
        (CUDNN_ATTR_RESAMPLE_POST_PADDINGS, CUDNN_TYPE_FRACTION, [0, 0]),
    ):
        cudnnBackendSetAttribute(resample, name, c_type, len(values), values)
    cudnnBackendFinalize(resample)
    window = cudnnBackendGetAttribute(resample, CUDNN_ATTR_RESAMPLE_WINDOW_DIMS, CUDNN_TYPE_FRACTION, 2)
    assert [(size.numerator, size.denominator) for size in window] == [(3, 1), (2, 1)]


def test_initialising_empties_a_descriptor():
    tensor = tensors.tensor(Layout.packed("float32", (2, 3, 4)), 1, 16)
    cudnnBackendInitialize(tensor)
    with pytest.raises(cydnn.CudnnError):
        attributes.values(tensor, CUDNN_ATTR_TENSOR_UNIQUE_ID)


@pytest.mark.gpu
def test_a_plan_fills_a_cuda_graph_and_updates_it(gpu_handle):
    case = Case((2, 64, 8, 8), (64, 64, 3, 3), "float16", "NHWC")
    plan = native_plan(gpu_handle, case)
    graph = driver.call(0, "cuGraphCreate", 0)
    for call in cudnnBackendPopulateCudaGraph, cudnnBackendUpdateCudaGraph:
        y = poisoned(case.y_desc)
        pack = variant_pack(plan, *case.inputs(), y)
        call(gpu_handle, plan, pack, graph)
        runnable = driver.call(0, "cuGraphInstantiate", graph, 0)
        driver.call(0, "cuGraphLaunch", runnable, 0)
        assert_close(y, case.expected())
        driver.call(0, "cuGraphExecDestroy", runnable)
    driver.call(0, "cuGraphDestroy", graph)


@pytest.mark.gpu
def test_a_function_newer_than_the_library_names_its_version(gpu_handle):
    blanks = attributes.blank("EXECUTION_PLAN"), attributes.blank("VARIANT_PACK")
    newer = cydnn.cudnn_version() >= 92300
    with pytest.raises(
        cydnn.CudnnError if newer else cydnn.LibraryError, match="STATUS" if newer else "9.23"
    ):
        cudnnGetExecutionPlanWorkspaceSize(gpu_handle, *blanks)

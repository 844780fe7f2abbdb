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


@pytest.mark.parametrize(
    ("attribute", "c_type", "values", "words"),
    [
        (
            "CONVOLUTION_DILATIONS",
            CUDNN_TYPE_INT64,
            [1],
            "is not an attribute of a CUDNN_BACKEND_TENSOR",
        ),
        ("TENSOR_DIMENSIONS", CUDNN_TYPE_INT32, [1, 2], "cannot be set to these 2 of CUDNN_TYPE_INT32"),
        ("TENSOR_UNIQUE_ID", CUDNN_TYPE_INT64, [1, 2], "cannot be set to these 2 of CUDNN_TYPE_INT64"),
        ("TENSOR_UNIQUE_ID", CUDNN_TYPE_INT64, [0.5], "each element must be an int"),
    ],
)
def test_a_wrong_attribute_is_named(attribute, c_type, values, words):
    name = cudnnBackendAttributeName_t[f"CUDNN_ATTR_{attribute}"]
    with pytest.raises(
        cydnn.Error, match=f"cudnnBackendSetAttribute: CUDNN_ATTR_{attribute}:? {words}"
    ):
        cudnnBackendSetAttribute(attributes.blank("TENSOR"), name, c_type, len(values), values)


def test_an_attribute_that_is_missing_or_used_at_the_wrong_time_is_named():
    with pytest.raises(cydnn.BadParamError, match="has no CUDNN_ATTR_TENSOR_STRIDES and no"):
        attributes.make("TENSOR", data_type=CUDNN_DATA_FLOAT, dimensions=[2, 3], unique_id=1)
    with pytest.raises(cydnn.CudnnError, match="TENSOR_UNIQUE_ID is read before cudnnBackendFinalize"):
        attributes.values(attributes.blank("TENSOR"), CUDNN_ATTR_TENSOR_UNIQUE_ID)
    tensor = tensors.tensor(Layout.packed("float32", (2, 3, 4)), 1, 16)
    with pytest.raises(cydnn.BadParamError, match="TENSOR_UNIQUE_ID is set after cudnnBackendFinalize"):
        cudnnBackendSetAttribute(tensor, CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, 1, 5)


def test_a_kept_plan_on_the_reference_device_takes_no_engine(cpu_handle):
    with pytest.raises(cydnn.NotSupportedError, match="reference device"):
        Case().run(cpu_handle, algo=cydnn.Engine(0))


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

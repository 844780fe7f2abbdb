import pytest

import cydnn
from cydnn import capi
from cydnn.reference import convolution as reference
from cydnn.runtime.arrays import array_at
from support import FLOATS, assert_close, poisoned, random_for
from support.convolutions import DIRECTIONS, Case

every_direction = pytest.mark.parametrize("direction", DIRECTIONS)
every_type = pytest.mark.parametrize("dtype", FLOATS)
both_formats = pytest.mark.parametrize("format", ["NCHW", "NHWC"])


@every_type
@both_formats
@pytest.mark.parametrize("axes", [2, 3])
def test_random_problems_agree_with_the_reference(handle, axes, format, dtype):
    """On the reference device this tests the layouts and types, and tests/reference the arithmetic."""
    for seed in range(6):
        case = Case.random(seed, dtype, format, axes)
        for direction in DIRECTIONS:
            assert_close(case.run(handle, direction), case.expected(direction))


def with_gaps(descriptor, order):
    """The same shape with its axes in `order` in memory, and room after every row and element."""
    strides, step = [0] * descriptor.ndim, 2
    for axis in reversed(order):
        strides[axis] = step
        step *= descriptor.shape[axis] + 1
    return cydnn.TensorDescriptor(descriptor.shape, descriptor.dtype, strides=strides)


@every_direction
@every_type
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (1, 3, 2, 0)])
def test_free_strides_are_followed_and_the_gaps_left_alone(handle, order, dtype, direction):
    case = Case(dtype=dtype, padding=1)
    case.x_desc, case.y_desc = with_gaps(case.x_desc, order), with_gaps(case.y_desc, order)
    out_desc = case.descriptors(direction)[2]
    memory = cydnn.zeros(out_desc.nbytes // out_desc.dtype.itemsize, dtype)
    out = array_at(memory.ptr, out_desc.contents.layout, handle.stream._ordinal, memory)
    case.run(handle, direction, out=out.fill(1), beta=3)
    assert_close(out, case.expected(direction) + 3)
    out.fill(0)
    assert not memory.to_host().any()


@every_direction
@every_type
def test_nhwc_tensors_take_an_nchw_filter(handle, dtype, direction):
    case = Case(dtype=dtype, format="NHWC")
    case.w_desc = cydnn.FilterDescriptor(case.w_desc.shape, dtype, "NCHW")
    assert_close(case.run(handle, direction), case.expected(direction))


@every_direction
@every_type
@both_formats
def test_alpha_and_beta_blend_into_the_output(handle, format, dtype, direction):
    case = Case(dtype=dtype, format=format)
    for alpha, beta in (2, 0), (1, 1), (-0.5, 3):
        out, before = random_for(case.descriptors(direction)[2], case.rng)
        case.run(handle, direction, out=out, alpha=alpha, beta=beta)
        assert_close(out, alpha * case.expected(direction) + beta * before)


@every_type
@both_formats
@pytest.mark.parametrize("shape", [(3, 8, 5, 4), (2, 5, 3, 4, 2)])
def test_the_bias_gradient_takes_every_type(handle, rng, shape, format, dtype):
    dy_desc = cydnn.TensorDescriptor(shape, dtype, format)
    db_desc = cydnn.TensorDescriptor((1, shape[1], *[1] * (len(shape) - 2)), dtype, format)
    (dy, values), db = random_for(dy_desc, rng), poisoned(db_desc)
    cydnn.ConvolutionDescriptor().backward_bias(handle, dy_desc, dy, db_desc, db, alpha=2)
    assert_close(db, 2 * reference.backward_bias(values))


@every_direction
def test_a_legacy_algorithm_runs_with_the_handles_workspace_or_the_callers(handle, direction):
    case = Case(padding=1)
    size = getattr(case.conv, f"{direction}_workspace_size")(handle, *case.descriptors(direction), 1)
    for workspace in None, cydnn.Workspace(), cydnn.empty(size, "uint8"):
        assert_close(case.run(handle, direction, algo=1, workspace=workspace), case.expected(direction))


def test_a_row_of_find_runs_with_its_own_math_type(handle):
    case = Case(dtype="float16", format="NHWC")
    query = case.x_desc, case.w_desc, case.conv, case.y_desc
    row = capi.cudnnFindConvolutionForwardAlgorithm(handle, *query, 8)[0]
    assert_close(case.run(handle, algo=row), case.expected())
    assert handle.plans[-1][1].choice == (row.algo, row.mathType)
    assert case.conv.math_type is capi.CUDNN_DEFAULT_MATH


def test_the_compute_type_follows_the_tensors_unless_it_is_given(handle):
    conv = cydnn.ConvolutionDescriptor()
    for dtype in "float64", "float16", "float64":
        case = Case(dtype=dtype)
        case.conv = conv
        assert_close(case.run(handle), case.expected())
    with pytest.raises(cydnn.NotSupportedError, match="need a compute type of float64"):
        Case(dtype="float64", compute_type="float32").run(handle)


def test_the_output_descriptor_has_the_inputs_type_and_format():
    conv = cydnn.ConvolutionDescriptor(padding=(1, 1), stride=(2, 2))
    x_desc = cydnn.TensorDescriptor((32, 64, 56, 56), "float16", format="NHWC")
    y_desc = conv.output_descriptor(x_desc, cydnn.FilterDescriptor((128, 64, 3, 3), "float16"))
    assert repr(y_desc) == "TensorDescriptor(shape=(32, 128, 28, 28), dtype='float16', format='NHWC')"
    with pytest.raises(TypeError, match="w_desc: expected a FilterDescriptor"):
        conv.output_descriptor(x_desc, x_desc)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"x": (1, 8, 9, 9), "w": (8, 8, 3, 3), "groups": 4}, "the filter needs 2 channels"),
        ({"w": (16, 8, 3, 9)}, "add padding"),
        ({"x": (1, 8, 5, 5, 5), "ndim": 2}, "one value for each axis"),
        ({"padding": (1, 1, 1)}, "one value for each of 2 axes"),
        ({"stride": 0}, "stride"),
        ({"groups": 0}, "at least 1"),
        ({"mode": "valid"}, "'cross_correlation'"),
        ({"math_type": "tf32"}, "'fma'"),
    ],
)
def test_a_bad_convolution_is_told_why(settings, words):
    with pytest.raises(cydnn.ArgumentError, match=words):
        Case(**settings)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"algo": "fast"}, "algo must be"),
        ({"algo": 99}, "algo is 99"),
        ({"workspace": 4096}, "workspace: a plain int has no size"),
        ({"alpha": None}, "alpha: expected a number"),
    ],
)
def test_a_bad_option_is_named(handle, options, words):
    with pytest.raises(cydnn.Error, match=words):
        Case().run(handle, **options)


def test_a_workspace_at_an_odd_byte_is_refused(handle):
    with pytest.raises(cydnn.ArgumentError, match="workspace: .*not aligned"):
        Case().run(handle, workspace=cydnn.empty(1 << 20, "uint8")[1:])

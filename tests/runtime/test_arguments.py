"""The rules that the calls on arrays share, and the names in front of their errors."""

import math
import pickle

import ml_dtypes
import numpy as np
import pytest

import cydnn
from cydnn import blas, ops
from cydnn import functional as F
from cydnn.runtime.errors import ArgumentError, named

VALUES = np.arange(25, dtype=np.float32).reshape(1, 1, 5, 5)


@pytest.fixture
def x(cpu_handle):
    return cydnn.to_device(VALUES)


def test_one_value_in_a_sequence_serves_every_axis(x):
    wanted = VALUES[..., 1::2, 1::2]
    np.testing.assert_array_equal(F.max_pool(x, (2,), padding=(0,)).to_host(), wanted)
    np.testing.assert_array_equal(ops.max_pool_with_indices(x, (2,), padding=(0,))[0].to_host(), wanted)
    assert F.conv(x, x[..., :1, :1], stride=[2], padding=(1,)).shape == (1, 1, 4, 4)


def test_functional_takes_any_truth_as_a_flag_and_ops_does_not(x):
    assert F.max_pool(x, 2, ceil_mode="no").shape == (1, 1, 3, 3)
    assert F.avg_pool(x, 2, ceil_mode="").shape == (1, 1, 2, 2)
    with pytest.raises(cydnn.ArgumentTypeError, match="ceil_mode must be True or False"):
        ops.max_pool_with_indices(x, 2, ceil_mode="no")


def test_functional_takes_an_infinite_setting_but_not_nan(x):
    np.testing.assert_array_equal(F.clipped_relu(x, math.inf).to_host(), VALUES)
    with pytest.raises(ArgumentError, match="^clipped_relu: ceiling must be from 0 to inf, not nan"):
        F.clipped_relu(x, math.nan)


@pytest.mark.parametrize("alpha", [2, True, np.float16(2), ml_dtypes.bfloat16(2), math.nan, -math.inf])
def test_blas_takes_any_real_factor(x, alpha):
    np.testing.assert_array_equal(
        blas.scale(x[..., 1:, :], alpha).to_host(), VALUES[..., 1:, :] * float(alpha)
    )


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("local_response_norm", lambda x: F.local_response_norm(x, 64)),
        ("take", lambda x: ops.take(x, x, handle="no handle")),
        ("take", lambda x: ops.take(x, "no array")),
        ("cross_entropy", lambda x: ops.cross_entropy(x, None)),
        ("layer_norm", lambda x: ops.layer_norm(x, eps=-1)),
        ("layer_norm", lambda x: ops.layer_norm(x, eps=[1])),
        ("uniform", lambda x: ops.uniform(size=3, dtype=[])),
        ("smooth_l1_loss", lambda x: ops.smooth_l1_loss(x, x, -1.0)),
    ],
)
def test_a_function_is_named_once(x, name, call):
    with pytest.raises(cydnn.Error, match=f"^{name}: ") as caught:
        call(x)
    assert str(caught.value).count(f"{name}: ") == 1


def test_the_text_of_a_message_does_not_decide_its_names():
    with pytest.raises(ArgumentError) as caught, named("outer"), named("outer"), named("inner"):
        raise ArgumentError("inner: is the user's text")
    assert str(caught.value) == "outer: inner: inner: is the user's text"
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)

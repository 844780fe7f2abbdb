"""The functions of `ops` behave as plain functions do: they copy, pickle, and remember nothing."""

import copy
import pickle

import numpy as np
import pytest

import cydnn
from cydnn import ops
from support.functional import torch

halved = ops.Formula(lambda x: x / 2)


def tripled(unused, x):
    return 3 * x


class Layer:
    @ops.Formula
    def doubled(x):
        return 2 * x


def test_every_function_copies_and_pickles_as_itself():
    for function in [*(getattr(ops, name) for name in ops.__all__), halved, Layer.doubled]:
        assert copy.copy(function) is copy.deepcopy(function) is function
        assert pickle.loads(pickle.dumps(function)) is function


def test_a_formula_with_no_name_pickles_with_its_options(cpu_handle):
    formula = pickle.loads(pickle.dumps(ops.Formula(tripled, name="thrice", follows=0)))
    y = formula(cydnn.zeros(1, "float16"), cydnn.to_device([2.0], "float32"))
    assert (formula.__name__, y.dtype, y.to_host()) == ("thrice", "float16", 6)


def test_a_local_formula_copies():
    formula = ops.Formula(lambda x: x)
    assert copy.deepcopy([formula])[0] is formula


def test_a_formula_tells_equal_settings_apart(device):
    scaled, x = ops.Formula(lambda x, c: x * c[0][0]), cydnn.to_device([(1 << 24) + 1], "int64")
    assert scaled(x, ((1.0,),)).dtype == "float32"
    assert scaled(x, ((1,),)).to_host().tolist() == [(1 << 24) + 1]
    assert [np.signbit(scaled(x, ((zero,),)).to_host()[0]) for zero in (0.0, -0.0)] == [False, True]


def test_settings_may_change_in_place(device):
    x, axis, keep = cydnn.empty((2, 3)).fill(1), torch.tensor([0]), torch.tensor(False)
    scaled = ops.Formula(lambda x, c: x * int(c[0]))
    for value, shape in (0, (3,)), (1, (2, 1)):
        axis.fill_(value), keep.fill_(value)
        assert ops.sum(x, axis, keepdims=keep).shape == shape
        assert (scaled(x, (axis,)).to_host() == value).all()


def test_a_float_is_no_axis_even_after_the_equal_int(cpu_handle):
    for good, bad in (1, 1.0), ((1,), (1.0,)):
        ops.sum(cydnn.zeros((2, 3)), good)
        with pytest.raises(cydnn.ArgumentTypeError, match="sum: axis"):
            ops.sum(cydnn.zeros((2, 3)), bad)

"""What a call does depends on its settings' values now, and not on the calls before it."""

import numpy as np
import pytest

import cydnn
from cydnn import functional as F
from cydnn._calls.keys import ByValue
from support.functional import agree, random, torch

T = torch.nn.functional


class Size:
    def __init__(self, value):
        self.value = value

    def __index__(self):
        return self.value


@pytest.mark.parametrize("make", [torch.tensor, np.array, list, lambda v: tuple(map(torch.tensor, v))])
def test_a_sequence_may_change_in_place(device, rng, make):
    (x, tx), (w, tw), sizes = random(rng, (1, 2, 7, 7)), random(rng, (2, 2, 1, 1)), make([2, 2])
    for size in 2, 3, 2:
        for axis in range(2):
            if isinstance(sizes, tuple):
                sizes[axis].fill_(size)
            else:
                sizes[axis] = size
        agree(F.max_pool(x, sizes), T.max_pool2d(tx, size))
        agree(F.conv(x, w, stride=sizes), T.conv2d(tx, tw, stride=size))


@pytest.mark.parametrize("make", [torch.tensor, lambda value: torch.tensor([value]), Size])
def test_a_kept_recipe_does_not_see_later_changes(device, rng, make):
    (x, tx), size = random(rng, (2, 7, 3)), make(3)
    F.local_response_norm(x, size, 1.0)
    size.__init__(5) if make is Size else size.fill_(5)
    agree(F.local_response_norm(x, size, 1.0), T.local_response_norm(tx, 5, 1.0))
    agree(F.local_response_norm(x, make(3), 1.0), T.local_response_norm(tx, 3, 1.0))


def test_an_activation_may_be_set_again_or_closed(device, rng):
    (x, tx), (w, tw) = random(rng, (2, 4, 5, 5), "float32"), random(rng, (4, 4, 3, 3), "float32")
    activation, y = cydnn.ActivationDescriptor("relu"), T.conv2d(tx, tw)
    agree(F.conv(x, w, activation=activation), y.relu(), 1e-2)
    agree(F.conv(x, w, activation=activation.set("clipped_relu", 0.5)), y.clamp(0, 0.5), 1e-2)
    activation.close()
    agree(F.conv(x, w, activation=cydnn.ActivationDescriptor("relu")), y.relu(), 1e-2)
    with pytest.raises(cydnn.StateError, match="conv: .*closed"):
        F.conv(x, w, activation=activation)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [("stride", 1, 1.0), ("stride", (1, 1), (1.0, 1)), ("groups", 1, 1.0), ("math_type", 0, False)],
)
def test_a_bad_setting_is_refused_after_an_equal_good_one(cpu_handle, name, good, bad):
    x = cydnn.zeros((1, 1, 2, 2))
    F.conv(x, x, **{name: good})
    with pytest.raises(cydnn.Error, match=name):
        F.conv(x, x, **{name: bad})


def test_equal_values_share_a_result_only_if_they_are_alike():
    def settings():
        numbers = [1, 1.0, True, np.int8(1), np.float32(1), 0.0, -0.0, np.float32(0), -np.float32(0)]
        return [*numbers, *((x,) for x in numbers), (bool, 1), torch.tensor(1), torch.tensor(1.0)]

    shown = ByValue(repr, 100)
    for _ in range(2):
        assert [shown(x) for x in settings()] == [repr(x) for x in settings()]
        assert len(shown) == len(settings())


def test_a_list_that_holds_itself_is_an_error(cpu_handle):
    window = []
    window.append(window)
    with pytest.raises(RecursionError):
        F.max_pool(cydnn.zeros((1, 1, 2)), window)


def test_a_descriptor_keeps_the_sign_of_a_zero():
    descriptors = [cydnn.ActivationDescriptor("elu", zero) for zero in (0.0, -0.0)]
    assert [np.signbit(descriptor.coef) for descriptor in descriptors] == [False, True]

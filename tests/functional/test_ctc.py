import numpy as np
import pytest

import cydnn
from cydnn import functional as F
from support import FLOATS
from support.functional import agree, gradients, random, torch

TARGETS = np.array([[1, 3, 3, 4], [4, 1, -1, -1], [3, -1, -1, -1]])
JOINED, STEPS, SIZES = TARGETS[TARGETS >= 0], [9, 6, 8], [4, 2, 1]


def theirs(scores, targets, steps, sizes, *settings):
    texts = map(torch.tensor, (targets, steps, sizes))
    return torch.nn.functional.ctc_loss(scores.log_softmax(-1), *texts, *settings)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("blank", [0, 2, 5])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_the_loss_and_its_gradient_are_pytorchs(device, rng, reduction, blank, dtype):
    (x, tx), rest = random(rng, (9, 3, 6), dtype), (STEPS, SIZES, blank, reduction)
    expected, tolerance = theirs(tx, JOINED, *rest), 1e-6 if dtype == "float64" else None
    agree(F.ctc_loss(x, TARGETS, *rest), expected, tolerance)
    loss, dx = F.ctc_loss(x, cydnn.to_device(JOINED), *rest, return_grad=True)
    agree(loss, expected, tolerance)
    agree(dx, torch.autograd.grad(expected.sum(), tx, retain_graph=True)[0], tolerance)
    dloss, dx = gradients(rng, expected, loss, tx)
    agree(F.ctc_loss_backward(dloss, x, torch.tensor(JOINED), *rest), dx, tolerance)


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_a_target_that_cannot_be_spelt_costs_infinity_or_nothing(device, rng, zero_infinity):
    (x, tx), rest = random(rng, (9, 3, 6)), (JOINED, [4, 6, 8], SIZES, 0, "none", zero_infinity)
    loss, dx = F.ctc_loss(x, *rest, return_grad=True)
    np.testing.assert_allclose(loss.to_host(), theirs(tx, *rest).detach(), rtol=1e-6)
    assert not dx.to_host()[:, 0].any()


def test_one_sequence_needs_no_batch_axis_and_may_have_a_long_target(device, rng):
    (x, tx), target = random(rng, (400, 9)), rng.integers(1, 9, 260)
    agree(F.ctc_loss(x, target, 400, 260), theirs(tx, target, 400, 260), 1e-6)


def test_targets_can_stay_on_the_device(device, rng):
    (x, tx), texts = random(rng, (9, 3, 6)), (JOINED, STEPS, SIZES)
    on_device = [cydnn.to_device(text, "int32") for text in texts]
    loss = F.ctc_loss(x, *on_device, 0, "sum", True, max_target_length=4)
    agree(loss, theirs(tx, *texts, 0, "sum"), 1e-6)


@pytest.mark.parametrize("blank", [0, 2])
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("sizes", [[0, 2, 0, 0, 1, 0], [3, 0, 0, 0, 0, 2], [0] * 6])
def test_empty_targets_have_pytorchs_loss_and_gradient(device, rng, sizes, reduction, blank):
    (x, tx), targets = random(rng, (9, 6, 6)), JOINED[: sum(sizes)]
    rest = targets, [9, 6, 0, 1, 8, 4], sizes, blank, reduction
    expected = theirs(tx, *rest)
    loss = F.ctc_loss(x, *rest)
    agree(loss, expected, 1e-6)
    dloss, dx = gradients(rng, expected, loss, tx)
    agree(F.ctc_loss_backward(dloss, x, *rest), dx, 1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-6)])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("sizes", [[0, 2, 1], [4, 0, 1], [4, 2, 0], [0, 0, 0]])
def test_empty_targets_can_stay_on_the_device(device, rng, sizes, padded, dtype, tolerance):
    (x, tx), joined = random(rng, (9, 3, 6), dtype), TARGETS[np.arange(4) < np.c_[sizes]]
    texts = [cydnn.to_device(text, "int32") for text in (TARGETS if padded else joined, STEPS, sizes)]
    loss, dx = F.ctc_loss(x, *texts, 0, "none", True, max_target_length=max(sizes), return_grad=True)
    expected = theirs(tx, joined, STEPS, sizes, 0, "none")
    agree(loss, expected, tolerance)
    agree(dx, torch.autograd.grad(expected.sum(), tx)[0], tolerance)


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_an_empty_target_is_impossible_where_the_blank_is(device, zero_infinity):
    x = cydnn.to_device([[0, 0], [-np.inf, 0]], "float32")
    loss, dx = F.ctc_loss(x, [], 2, 0, 0, "sum", zero_infinity, return_grad=True)
    assert loss.to_host() == (0 if zero_infinity else np.inf)
    assert not dx.to_host().any()


def test_the_blank_alone_spells_empty_targets_for_certain(device):
    loss, dx = F.ctc_loss(cydnn.zeros((3, 2, 1)), [], [3, 2], [0, 0], return_grad=True)
    assert loss.to_host() == 0 and not dx.to_host().any()


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"targets": JOINED[1:]}, "targets must be (3, at least 4), or (7,)"),
        ({"targets": JOINED + 2}, "must be from 0 to 5"),
        ({"targets": JOINED / 1}, "must hold ints"),
        ({"blank": 3}, "holds the blank"),
        ({"input_lengths": [10, 6, 8]}, "input_lengths at 0 is 10"),
        ({"target_lengths": [4, 3]}, "3 sequences, and target_lengths 2"),
        ({"target_lengths": [4, 4, -1]}, "target_lengths at 2 is -1"),
        ({"reduction": "max"}, "reduction must be"),
        ({"max_target_length": 4}, "zero_infinity=True"),
    ],
)
def test_mistakes_are_named(device, changed, words):
    arguments = {"targets": JOINED, "input_lengths": STEPS, "target_lengths": SIZES, **changed}
    with pytest.raises(cydnn.Error, match="ctc_loss: ") as caught:
        F.ctc_loss(cydnn.zeros((9, 3, 6)), **arguments)
    assert words in str(caught.value)

"""RNNs over more steps than cuDNN takes. Most tests lower the limit to 3."""

import copy
import pickle

import numpy as np
import pytest

import cydnn
from cydnn import RNNDataDescriptor, RNNDescriptor, capi
from cydnn import functional as F
from cydnn._calls.families import rnn_data
from support import assert_close
from support.functional import agree, random, torch
from support.rnns import Case, pytorch_module, through_pytorch

LENGTHS = 11, 9, 7, 3, 1  # no other test has 11 steps, since descriptors outlive the lowered limit


@pytest.fixture
def low_limit(monkeypatch):
    monkeypatch.setattr(rnn_data, "MAX_STEPS", 3)


@pytest.mark.parametrize("layout", ["seq_major", "batch_major", "packed"])
@pytest.mark.parametrize(
    ("cell", "layers", "bidirectional", "projection"),
    [("lstm", 2, False, None), ("gru", 1, True, None), ("lstm", 2, True, 2), ("tanh", 3, True, None)],
)
def test_all_passes_are_pytorchs(low_limit, handle, cell, layers, bidirectional, projection, layout):
    options = {"bidirectional": bidirectional, "projection_size": projection}
    case = Case(handle, cell, (3, 4, layers), LENGTHS, layout, **options)
    theirs = {"proj_size": projection} if projection else {}
    module = pytorch_module(torch, cell, 3, 4, layers, bidirectional=bidirectional, **theirs)
    case.space.weights.load_state_dict(module.state_dict())
    given = {name: case.host(name) for name in case.arrays if name not in case.outputs}
    wanted = through_pytorch(torch, module, LENGTHS, given)
    for _ in range(2):
        case.check(wanted)


def test_empty_sequences_and_a_tail_of_padding_are_as_in_one_call(low_limit, handle):
    case = Case(handle, "gru", (3, 4, 2), LENGTHS, bidirectional=True)
    lengths = 2, 0, 5, 3, 4
    case.space.resize(handle, RNNDataDescriptor(lengths, 3, "float64", max_length=11, padding_fill=-7))
    case.draw()
    case.check()
    assert (case.arrays["y"].to_host()[~case.space.x_desc.contents.live] == -7).all()


def test_inference_leaves_what_training_keeps(low_limit, handle):
    case = Case(handle, "lstm", (3, 4, 1), LENGTHS).forward()
    case.rnn.forward(
        handle, case.space, case.space.x_desc.zeros(), case.space.y_desc.empty(), training=False
    )
    assert max(case.backward().errors().values()) < 1e-11


def test_the_one_line_calls_are_pytorchs(low_limit, device, rng):
    module = pytorch_module(torch, "lstm", 3, 4, 2, bidirectional=True, batch_first=True)
    weights = {name: cydnn.to_device(value.numpy()) for name, value in module.state_dict().items()}
    (x, tx), (dy, tdy) = random(rng, (2, 11, 3)), random(rng, (2, 11, 8))
    expected, last = module(tx)
    expected.backward(tdy)
    *results, state = F.lstm(x, weights, batch_first=True, return_state=True)
    dx, dweights, *_ = F.lstm_backward(dy, state)
    for pair in zip((*results, dx), (expected, *last, tx.grad), strict=True):
        agree(*pair)
    for name, parameter in module.named_parameters():
        agree(dweights[name], parameter.grad)


def test_the_gradient_has_the_masks_of_dropout(low_limit, device, rng):
    weights = cydnn.RNNWeights(RNNDescriptor("gru", 3, 4, 2, dtype="float64")).initialize(seed=0)

    def run(values, **options):
        F.manual_seed(1)
        return F.gru(cydnn.to_device(values), weights, dropout=0.5, **options)

    values, step = rng.standard_normal((2, 11, 2, 3))
    y, _, state = run(values, return_state=True)
    dx = F.gru_backward(cydnn.empty(y.shape, "float64").fill(1), state)[0].to_host()
    ahead, behind = (run(values + by * step)[0].to_host().sum() for by in (1e-5, -1e-5))
    assert (dx * step).sum() == pytest.approx((ahead - behind) / 2e-5, rel=1e-4)


def test_dropout_between_bidirectional_layers_is_refused(low_limit, cpu_handle):
    case = Case(cpu_handle, "gru", (3, 4, 2), LENGTHS, bidirectional=True, dropout=0.5)
    with pytest.raises(cydnn.NotSupportedError, match="run each layer as a network of its own"):
        case.forward()
    assert_close(case.forward(training=False).arrays["y"], case.expected()["y"])


def test_a_short_array_is_refused(low_limit, cpu_handle):
    case = Case(cpu_handle, "gru", (3, 4, 1), LENGTHS)
    with pytest.raises(cydnn.ArgumentError, match="y: the array has .* bytes"):
        case.rnn.forward(cpu_handle, case.space, case.arrays["x"], case.arrays["y"][1:])


def test_a_long_descriptor_is_copied_and_set_again_whole():
    x_desc = RNNDataDescriptor((70000, 5), 4)
    for each in x_desc, copy.copy(x_desc), pickle.loads(pickle.dumps(x_desc)):
        assert (each.shape, each.lengths) == ((70000, 2, 4), (70000, 5))
    assert x_desc.set((6,), 4).ptr and x_desc.shape == (6, 1, 4)


def test_the_lengths_must_fit_an_int():
    with pytest.raises(cydnn.RangeError, match=r"fewer than 2\^31 steps"):
        RNNDataDescriptor((1 << 31,), 4)


def test_a_long_descriptor_never_reaches_c(cpu_handle):
    rnn, x_desc, shared = (
        RNNDescriptor("gru", 4, 4),
        RNNDataDescriptor((70000,), 4),
        RNNDataDescriptor(),
    )
    assert shared.ptr
    for call in (
        lambda: x_desc.ptr,
        lambda: shared.set((70000,), 4),
        lambda: capi.cudnnGetRNNDataDescriptor(x_desc, 1),
        lambda: capi.cudnnGetRNNTempSpaceSizes(cpu_handle, rnn, 0, x_desc),
        lambda: capi.cudnnSetRNNDataDescriptor(shared, 0, 0, 70000, 1, 4, [70000], None),
    ):
        with pytest.raises(cydnn.Error, match="at most 65535 steps.*RNNDescriptor's methods"):
            call()


@pytest.mark.gpu
def test_training_over_65536_steps_is_pytorchs_at_the_seam(gpu_handle, rng):
    """An LSTM forgets, so the last steps need only some hundreds before them."""
    module, steps = pytorch_module(torch, "lstm", 4, 4), 65540
    weights = {k: cydnn.to_device(v.numpy(), device=0) for k, v in module.state_dict().items()}
    x, dy = rng.standard_normal((2, steps, 1, 4))
    dy[:-100] = 0
    y, *_, state = F.lstm(cydnn.to_device(x, device=0), weights, return_state=True, handle=gpu_handle)
    dx, dweights, *_ = F.lstm_backward(cydnn.to_device(dy, device=0), state, handle=gpu_handle)
    tail = torch.tensor(x[-600:], requires_grad=True)
    expected = module(tail)[0]
    expected.backward(torch.tensor(dy[-600:]))
    agree(y[-100:], expected[-100:], 1e-9)
    agree(dx[-100:], tail.grad[-100:], 1e-9)
    agree(dweights["weight_hh_l0"], module.weight_hh_l0.grad, 1e-9)
    assert np.isfinite(dx.to_host()).all()

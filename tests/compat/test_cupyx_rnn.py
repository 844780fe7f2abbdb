"""The RNNs of `cupyx_cudnn` against PyTorch's, with weights placed as Chainer places them."""

import itertools

import numpy as np
import pytest

import cydnn
from cydnn import capi, ops
from cydnn.compat import cupyx_cudnn as cudnn

SIZE, HIDDEN, LAYERS, LENGTHS, BATCHES = 5, 3, 2, [1, 4, 2, 4], [4, 3, 2, 2]
CELLS = {
    "LSTM": ("LSTM", {}, 4),
    "GRU": ("GRU", {}, 3),
    "RNN_TANH": ("RNN", {"nonlinearity": "tanh"}, 1),
    "RNN_RELU": ("RNN", {"nonlinearity": "relu"}, 1),
}
PARTS = {"weight": cudnn.get_rnn_lin_layer_matrix_params, "bias": cudnn.get_rnn_lin_layer_bias_params}


def parts(xp, module, gates, network, w):
    """Each slice of w, with the module's parameter and the rows of it that belong there."""
    states, direction, mode = network
    rnn_desc = cudnn.create_rnn_descriptor(
        HIDDEN,
        LAYERS,
        states._desc,
        cudnn.CUDNN_LINEAR_INPUT,
        direction,
        mode,
        cudnn.get_data_type(w.dtype),
    )
    x_desc = cudnn.create_tensor_nd_descriptor(xp.poisoned((1, SIZE, 1)))
    w_desc = cudnn.create_filter_descriptor(w)
    descriptors = rnn_desc.value, x_desc.value
    assert (
        capi.cudnnGetRNNParamsSize(cudnn.get_handle(), *descriptors, cudnn.CUDNN_DATA_DOUBLE)
        == w.nbytes
    )
    ends = [f"l{n}{way}" for n in range(LAYERS) for way in ("", "_reverse")[: 1 + module.bidirectional]]
    for (layer, end), kind, index in itertools.product(enumerate(ends), PARTS, range(2 * gates)):
        source, gate = divmod(index, gates)
        part = PARTS[kind](cudnn.get_handle(), rnn_desc, layer, x_desc, w_desc, w, index)
        parameter = getattr(module, f"{kind}_{('ih', 'hh')[source]}_{end}")
        yield part, parameter, slice(gate * HIDDEN, (gate + 1) * HIDDEN)


@pytest.mark.parametrize("form", ["", "_ex"])
@pytest.mark.parametrize(
    ("cell", "bidirectional"),
    [("LSTM", True), ("LSTM", False), ("GRU", True), ("RNN_TANH", False), ("RNN_RELU", True)],
)
def test_each_pass_of_a_network(xp, torch, cell, bidirectional, form):
    torch.manual_seed(0)
    name, options, gates = CELLS[cell]
    module = getattr(torch.nn, name)(
        SIZE, HIDDEN, LAYERS, bidirectional=bidirectional, **options
    ).double()
    direction = cudnn.CUDNN_BIDIRECTIONAL if bidirectional else cudnn.CUDNN_UNIDIRECTIONAL
    network = cudnn.DropoutStates(None, 0), direction, getattr(cudnn, f"CUDNN_{cell}")

    def put(tensor):
        return xp.put(tensor.detach().numpy())

    w = xp.poisoned((sum(p.numel() for p in module.parameters()), 1, 1))
    for part, parameter, rows in parts(xp, module, gates, network, w):
        ops.copy(put(parameter[rows].reshape(-1, 1, 1)), out=part)

    rnn, has_cell = torch.nn.utils.rnn, cell == "LSTM"
    x_shape = (5, 4, SIZE) if form else (sum(BATCHES), SIZE)
    h_shape = LAYERS * (1 + bidirectional), 4, HIDDEN
    x, hx, cx = (
        torch.randn(s, dtype=torch.float64, requires_grad=True) for s in (x_shape, h_shape, h_shape)
    )
    if form:
        packed = rnn.pack_padded_sequence(x, LENGTHS, enforce_sorted=False)
    else:
        packed = rnn.PackedSequence(x, torch.tensor(BATCHES))
    y, last = module(packed, (hx, cx) if has_cell else hx)
    y = rnn.pad_packed_sequence(y, total_length=5)[0] if form else y.data
    expected = [*last, y] if has_cell else [last, y]
    slopes = [torch.randn_like(tensor) for tensor in expected]
    torch.autograd.backward(expected, slopes)

    def assert_outputs(got, expected):
        if not has_cell:
            assert xp.get(got[1]).shape == (0,)
        for array, tensor in zip(got if has_cell else got[::2], expected, strict=True):
            xp.assert_equals(array, tensor)

    def call(function, *arguments):
        counts = np.array(LENGTHS, "int32") if form else BATCHES
        return getattr(cudnn, f"rnn_{function}{form}")(*network, *arguments, counts)

    inputs = put(hx), put(cx) if has_cell else None, w, put(x)
    assert_outputs(call("forward_inference", *inputs), expected)
    reserve, *outputs = call("forward_training", *inputs)
    assert_outputs(outputs, expected)
    given = put(slopes[0]), put(slopes[1]) if has_cell else None, put(slopes[-1])
    dhx, dcx, dxs = call("backward_data", *inputs, outputs[2], reserve, *given)
    assert_outputs((dhx, dcx, dxs), [hx.grad, cx.grad, x.grad] if has_cell else [hx.grad, x.grad])
    dw = call("backward_weights", put(x), put(hx), outputs[2], w, reserve)
    for part, parameter, rows in parts(xp, module, gates, network, dw):
        xp.assert_equals(part, parameter.grad[rows].reshape(-1, 1, 1))


def tanh_layers(**changes):
    count = HIDDEN * (SIZE + 3 * HIDDEN + 4)
    arguments = {
        "states": cudnn.DropoutStates(None, 0),
        "direction_mode": cudnn.CUDNN_UNIDIRECTIONAL,
        "rnn_mode": cudnn.CUDNN_RNN_TANH,
        "hx": cydnn.zeros((LAYERS, 4, HIDDEN)),
        "cx": None,
        "w": cydnn.empty((count, 1, 1)).fill(0.1),
        "xs": cydnn.empty((11, SIZE)).fill(1),
        "lengths": BATCHES,
    }
    return arguments | changes


def test_dropout_acts_in_training_only(device):
    arguments = tanh_layers()
    plain = cudnn.rnn_forward_training(**arguments)[-1].to_host()
    arguments["states"].set_dropout_ratio(0.5)
    assert np.allclose(cudnn.rnn_forward_inference(**arguments)[-1].to_host(), plain, atol=1e-3)
    assert not np.allclose(cudnn.rnn_forward_training(**arguments)[-1].to_host(), plain, atol=1e-2)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("lengths", lambda: [2, 2, 3, 4], "never grow"),
        ("lengths", lambda: [4, 3, 2], "add up to the 11 rows"),
        ("lengths", lambda: [], "must be positive"),
        ("hx", lambda: cydnn.zeros((LAYERS, 3, HIDDEN)), r"hx must have the shape \(2, 4, 3\)"),
        ("hx", lambda: cydnn.zeros((4, HIDDEN)), "hx must be"),
        ("w", lambda: cydnn.zeros((53, 1, 1)), "has 54 weights"),
        ("w", lambda: cydnn.zeros((54, 1, 1), "float64"), "w must be float32"),
        ("xs", lambda: cydnn.zeros((4, 4, SIZE)), "xs must be"),
        ("states", lambda: None, "states must be a DropoutStates"),
        ("direction_mode", lambda: 2, "the direction must be"),
    ],
)
def test_a_mistake_is_named(device, name, value, words):
    with pytest.raises(cydnn.Error, match=f"rnn_forward_training: .*{words}"):
        cudnn.rnn_forward_training(**tanh_layers(**{name: value()}))


def test_a_reserve_that_is_too_small_is_refused(device):
    arguments = tanh_layers()
    reserve, hy, _, ys = cudnn.rnn_forward_training(**arguments)
    with pytest.raises(ValueError, match="reserve_space has 16 bytes"):
        cudnn.rnn_backward_data(
            **arguments, ys=ys, reserve_space=reserve[:16], dhy=hy, dcy=None, dys=ys
        )

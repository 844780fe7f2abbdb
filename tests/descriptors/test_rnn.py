import copy
import pickle
import re

import numpy as np
import pytest

import cydnn
from cydnn import RNNDataDescriptor, RNNDescriptor
from support import FLOATS, assert_close, relative_error
from support.rnns import CELLS, Case, pytorch_module, through_pytorch

SORTED = 6, 5, 3, 1


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize(("cell", "projection"), [*((cell, None) for cell in CELLS), ("lstm", 5)])
def test_outputs_and_gradients_are_pytorchs(handle, torch, cell, projection, bidirectional):
    case = Case(handle, cell, bidirectional=bidirectional, projection_size=projection)
    options = {"proj_size": projection} if projection else {}
    module = pytorch_module(torch, cell, 7, 13, 2, bidirectional=bidirectional, **options)
    case.space.weights.load_state_dict(module.state_dict())
    given = {name: case.host(name) for name in case.arrays if name not in case.outputs}
    case.check(through_pytorch(torch, module, case.space.x_desc.lengths, given))


@pytest.mark.parametrize("layout", ["seq_major", "batch_major", "packed"])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_every_type_and_layout_agrees_with_the_reference(handle, cell, dtype, layout):
    Case(handle, cell, lengths=SORTED, layout=layout, dtype=dtype, bidirectional=True).check()


@pytest.mark.parametrize(
    "options",
    [{"bias": "input"}, {"bias": "recurrent"}, {"bias": "none"}, {"input_mode": "skip"}],
    ids=str,
)
@pytest.mark.parametrize("cell", CELLS)
def test_bias_and_input_modes_agree_with_the_reference(handle, cell, options):
    Case(handle, cell, (6, 6, 2), bidirectional=True, **options).check()


def test_fma_math_has_full_precision(handle):
    Case(handle, sizes=(64, 64, 1), dtype="float32", math_type="fma").check(tolerance=1e-5)


def test_clipping_bounds_the_cell_state_where_it_is_read(handle):
    case = Case(handle, clip=(-0.25, 0.5))
    case.check()
    clipped = case.host("y")
    assert np.tanh(-0.25) <= clipped.min() < clipped.max() <= np.tanh(0.5)
    case.rnn.clip = None
    case.check()
    assert relative_error(clipped, case.host("y")) > 0.1


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_states_may_be_left_out(handle, cell):
    case = Case(handle, cell)
    case.arrays, case.outputs = case.some("x", "y", "dy", "dx"), ["y", "dx"]
    case.check()


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_an_empty_sequence_ends_with_states_of_zero(handle, cell):
    case = Case(handle, cell, lengths=(3, 0, 2), bidirectional=True)
    case.check()
    assert not case.host("hy")[:, 1].any()


def test_padding_is_never_read_and_is_filled_in_outputs(handle):
    case = Case(handle, "gru", bidirectional=True)
    x_desc = RNNDataDescriptor((3, 6, 1, 5), 7, "float64", max_length=8, padding_fill=-7)
    case.space.resize(handle, x_desc)
    case.draw()
    padding = ~x_desc.contents.live
    for name in "x", "dy":
        values = case.arrays[name].to_host()
        values[padding] = np.nan
        case.arrays[name].copy_from(values)
    case.check()
    assert (case.arrays["y"].to_host()[padding] == -7).all()
    assert (case.arrays["dx"].to_host()[padding] == -7).all()


def test_a_space_follows_batches_of_other_shapes_and_keeps_its_weights(handle):
    case = Case(handle)
    weights = case.space.weights.array.to_host()
    for lengths in (9, 2, 4, 4, 7, 1), (2,):
        case.space.resize(handle, RNNDataDescriptor(lengths, 7, "float64", "batch_major"))
        case.draw()
        case.check()
    np.testing.assert_array_equal(case.space.weights.array.to_host(), weights)


def test_weight_gradients_accumulate_only_when_asked(handle):
    case = Case(handle, "gru").forward().backward()
    gradients = case.space.gradients.array
    once = gradients.to_host()
    case.rnn.backward_weights(handle, case.space)
    assert_close(gradients, once)
    case.rnn.backward_weights(handle, case.space, accumulate=True)
    assert_close(gradients, 2 * once)
    case.forward().backward(accumulate=True)
    assert_close(gradients, 3 * once)


def test_passes_out_of_order_are_refused(handle):
    case = Case(handle)
    with pytest.raises(cydnn.StateError, match="must follow a forward pass in training"):
        case.forward(training=False).backward()
    with pytest.raises(cydnn.StateError, match="what backward_data leaves"):
        case.forward().rnn.backward_weights(handle, case.space)
    with pytest.raises(cydnn.StateError, match="run forward again"):
        case.backward().backward()
    case.forward().rnn.clip = -1, 1
    with pytest.raises(cydnn.StateError, match="has changed since the forward pass"):
        case.backward()


def test_a_space_for_inference_shares_the_weights_and_has_no_reserve(handle):
    case = Case(handle)
    case.space = case.rnn.space(handle, case.space.x_desc, training=False, weights=case.space.weights)
    assert case.space.reserve.nbytes == 0
    assert_close(case.forward().host("y"), case.expected()["y"])
    with pytest.raises(cydnn.StateError, match="training=True"):
        case.forward(training=True)


def test_inference_may_update_its_states_in_place(handle):
    case = Case(handle)
    wanted = case.expected()
    case.arrays |= {"hy": case.arrays["hx"], "cy": case.arrays["cx"]}
    with pytest.raises(cydnn.ArgumentError, match="must be other arrays"):
        case.forward()
    case.forward(training=False)
    for name in "y", "hy", "cy":
        assert_close(case.host(name), wanted[name])


def test_dropout_acts_between_layers_in_training_and_backward_has_its_masks(handle, rng):
    case = Case(handle, "tanh", (7, 13, 3), dropout=0.5)
    saved, x, step = case.rnn.dropout.save(), case.host("x"), 1e-6 * rng.standard_normal((6, 4, 7))

    def loss(values):
        case.rnn.dropout.restore(saved, handle=handle)
        case.arrays["x"].copy_from(values)
        case.forward()
        return sum(np.vdot(case.host(name), case.host(f"d{name}")) for name in ("y", "hy"))

    difference = (loss(x + step) - loss(x - step)) / 2
    assert np.vdot(case.backward().host("dx"), step) == pytest.approx(difference, 1e-4)
    plain, first = case.expected(), case.host("y")
    assert_close(case.host("hy")[0], plain["hy"][0])
    assert relative_error(first, plain["y"]) > 0.05
    assert relative_error(case.forward().host("y"), first) > 0.05
    assert_close(case.forward(training=False).host("y"), plain["y"])


@pytest.mark.parametrize("algo", ["persist_static", "persist_static_small_h", "persist_dynamic"])
@pytest.mark.parametrize(("cell", "dtype"), [("lstm", "float32"), ("gru", "float16")])
def test_the_persistent_algorithms_agree_with_the_reference(handle, algo, cell, dtype):
    case = Case(handle, cell, (64, 64, 1), (5,) * 8, dtype=dtype, algo=algo)
    case.check()
    with pytest.raises(cydnn.NotSupportedError, match="unequal length need the standard algorithm"):
        case.rnn.space(handle, RNNDataDescriptor((5, 4), 64, dtype))


@pytest.mark.gpu
def test_a_network_too_large_to_persist_is_told_so(gpu_handle):
    with pytest.raises(cydnn.NotSupportedError, match="does not take a hidden size of 2048"):
        Case(gpu_handle, "lstm", (8, 2048, 1), (2, 2), dtype="float32", algo="persist_static")


@pytest.mark.gpu
def test_a_captured_training_step_replays(gpu_handle):
    case = Case(gpu_handle, dtype="float32")
    case.check()
    with gpu_handle.capture() as graph:
        case.forward().backward()
    case.arrays["x"].fill(0.5)
    graph.launch()
    assert max(case.errors().values()) < 3e-3


def test_descriptors_survive_repr_copy_and_pickle(handle):
    options = {"projection_size": 3, "bias": "input", "clip": (-1, 2), "dtype": "float16"}
    rnn = RNNDescriptor("lstm", 4, 6, 2, bidirectional=True, dropout=0.25, **options)
    data = RNNDataDescriptor([2, 0, 3], 4, "bfloat16", "batch_major", max_length=5, padding_fill=None)
    for descriptor in rnn, data:
        twins = copy.deepcopy(descriptor), pickle.loads(pickle.dumps(descriptor))
        for twin in (
            *twins,
            eval(repr(descriptor), {name: getattr(cydnn, name) for name in cydnn.__all__}),
        ):
            assert (twin.contents, repr(twin)) == (descriptor.contents, repr(descriptor))
    assert (rnn.projection_size, rnn.clip, rnn.dropout.probability) == (3, (-1, 2), 0.25)
    assert rnn.output_descriptor(RNNDataDescriptor([2, 3], 4, "float16")).shape == (3, 2, 6)
    assert [state.shape for state in rnn.state_descriptors(data)] == [(4, 3, 3), (4, 3, 6)]


@pytest.mark.parametrize(
    ("layout", "values"),
    [("packed", [1, 3, 2]), ("seq_major", [1, 3, 2, 0]), ("batch_major", [1, 2, 3, 0])],
)
def test_sequences_join_and_split_in_each_layout(device, layout, values):
    data = RNNDataDescriptor((2, 1), 1, layout=layout)
    array = data.join([[[1], [2]], [[3]]])
    assert array.to_host().ravel().tolist() == values
    assert [sequence.tolist() for sequence in data.split(array)] == [[[1], [2]], [[3]]]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: RNNDescriptor("gru", 4, 6, projection_size=3), "only an LSTM projects"),
        (lambda: RNNDescriptor("gru", 4, 6, clip=(0, 1)), "only an LSTM has a cell state"),
        (lambda: RNNDescriptor("lstm", 4, 6, clip=(1, 0)), "at most the upper limit"),
        (lambda: RNNDescriptor("lstm", 4, 6, input_mode="skip"), "must be the hidden size 6"),
        (lambda: RNNDescriptor("lstm", 4, 0), "must each be at least 1"),
        (lambda: RNNDescriptor("lstm", 4, 6, dtype="int8"), "not int8"),
        (lambda: RNNDescriptor("lstm", 4, 6, dropout=2), "from 0 to 1"),
        (lambda: RNNDescriptor("tanh", 4, 60000), "3600360000 weights"),
        (lambda: RNNDataDescriptor((1, 2), 4, layout="packed"), "sort them, or pad them"),
        (lambda: RNNDataDescriptor((1, 5), 4, max_length=4), "outside 0 to 4"),
        (lambda: RNNDataDescriptor((1,), 4, "float16", padding_fill=1e9), "does not fit float16"),
    ],
)
def test_impossible_settings_are_told_why(make, words):
    with pytest.raises(cydnn.Error, match=re.escape(words)):
        make()


def test_views_of_what_the_backward_pass_needs_are_not_written(handle):
    rnn, x_desc = RNNDescriptor("gru", 4, 4), RNNDataDescriptor([3, 3], 4)
    space = rnn.space(handle, x_desc)
    x, y, dy, hx = x_desc.zeros(), x_desc.zeros(), x_desc.zeros(), space.h_desc.zeros()
    for hy in hx[...], y, space.weights.array:
        with pytest.raises(cydnn.ArgumentError, match="other arrays|same memory"):
            rnn.forward(handle, space, x, y, hx=hx, hy=hy)
    rnn.forward(handle, space, x, y, hx=hx)
    for dx, dhx in (x[...], None), (x_desc.empty(), hx[...]):
        with pytest.raises(cydnn.ArgumentError, match="must be other arrays"):
            rnn.backward(handle, space, dy, dx, dhx=dhx)
    assert dict(space.weights)["bias_hh_l0"].shape == (12,)
    with pytest.raises(cydnn.ArgumentError, match="of one size"):
        x_desc.join([[[1] * 4, [1] * 4, [1]], np.ones((3, 4))])

import ctypes
import gc
import runpy
import weakref

import numpy as np
import pytest

import cydnn
from cydnn import FilterDescriptor, TensorDescriptor
from cydnn.capi import *
from support import ROOT, assert_close
from support.rnn7 import PASSES, Program
from support.rnns import CELLS, pytorch_module, through_pytorch

PUBLISHED = runpy.run_path(str(ROOT / "docs" / "examples" / "rnn_checksums.py"))["PUBLISHED"]
INPUTS = "x", "dy", "hx", "cx", "dhy", "dcy"
FORWARD, BACKWARD_DATA, BACKWARD_WEIGHTS = PASSES
MATRIX, BIAS = cudnnGetRNNLinLayerMatrixParams, cudnnGetRNNLinLayerBiasParams


def drawn(program, rng):
    """With random inputs and weights."""
    for name in (*INPUTS, "w"):
        program.put(name, rng.uniform(-0.5, 0.5, program.get(name).shape))
    return program


@pytest.fixture
def program(handle, rng):
    return drawn(Program(handle), rng)


@pytest.mark.parametrize("cell", CELLS)
def test_the_published_checksums_come_out(handle, cell):
    program = Program(handle, cell, (512, 512, 2), [20] * 64, dtype="float32", math=CUDNN_FMA_MATH)
    program.fill(1, *INPUTS)
    for name, views in program.parts("w").items():
        for view in views:
            view.fill(1 / view.size if name.startswith("weight") else 1)
    program.train()
    sums = {name: program.get(name).sum(dtype="float64") for name in PUBLISHED[cell]}
    assert sums == pytest.approx(PUBLISHED[cell], rel=1e-3)


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        *((cell, {"directions": directions}) for cell in CELLS for directions in (1, 2)),
        ("lstm", {"directions": 2, "projection": 3}),
        ("gru", {"bias": CUDNN_RNN_NO_BIAS, "trailing": (1, 1, 1)}),
        ("lstm", {"lengths": (1,)}),
        ("lstm", {"layout": "packed"}),
        ("gru", {"layout": "seq_major", "lengths": (2, 6, 1), "directions": 2}),
        ("lstm", {"layout": "batch_major", "lengths": (2, 6, 1), "projection": 3}),
    ],
)
def test_sequences_of_unequal_length_give_pytorchs_results(handle, torch, rng, cell, options):
    program = drawn(Program(handle, cell, **options), rng)
    settings = {"bidirectional": program.directions == 2, "bias": "bias" not in options}
    if "projection" in options:
        settings["proj_size"] = options["projection"]
    module, parts = pytorch_module(torch, cell, 7, 5, 2, **settings), program.parts("w")
    assert parts.keys() == module.state_dict().keys()
    for name, weight in module.state_dict().items():
        for view, gate in zip(parts[name], np.split(weight.numpy(), len(parts[name])), strict=True):
            view.copy_from(gate)
    given = {name: program.get(name) for name in INPUTS}
    wanted = through_pytorch(torch, module, program.forms["x"].lengths, given)

    assert_close(program.call("cudnnRNNForwardInference").get("y"), wanted["y"])
    program.fill(np.nan, "y", "hy", "cy").train()
    gradients = program.parts("dw")
    for name, values in wanted.items():
        gates = [view.to_host() for view in gradients.get(name, ())]
        assert_close(np.concatenate(gates) if gates else program.get(name), values)


def test_typed_pointers_serve_as_arrays(program):
    wanted, pointers = program.train().get("dw"), {}
    for name in *INPUTS, "w", "dw", "y", "dx":
        size = program.values[name].nbytes
        pointers[name] = cudaMalloc(size + 32, "float64") + 4
        cudaMemcpy(pointers[name], program.values[name], size, cudaMemcpyDeviceToDevice)
    program.train(**pointers)
    assert_close(pointers["dw"].to_host(), 2 * wanted)
    matrix, _ = program.place(MATRIX, 0, 1, pointers["w"])
    assert (matrix.size, matrix.as_pointer() - pointers["w"]) == (35, 35)


def test_weight_gradients_add_up(program):
    once = program.train().get("dw")
    assert once.any()
    assert_close(program.train().get("dw"), 2 * once)


@pytest.mark.parametrize("null", [None, 0, ctypes.c_void_p()])
def test_a_null_state_is_zeros_and_its_descriptor_is_not_read(program, null):
    program.fill(0, "hx", "cx", "dhy", "dcy").train()
    wanted = {name: program.get(name) for name in ("y", "dx", "dw")}
    states = ["hx", "cx", "hy", "cy", "dhy", "dcy", "dhx", "dcx"]
    nulls = dict.fromkeys(states, null) | {f"{s}Desc": cudnnCreateTensorDescriptor() for s in states}
    program.fill(np.nan, "y", "dx").fill(0, "dw").train(**nulls)
    for name, values in wanted.items():
        assert_close(program.get(name), values)


def test_only_an_lstm_touches_the_cell_states(handle, rng):
    program = drawn(Program(handle, "gru"), rng).train(cxDesc=None, cyDesc=None, dcxDesc=None)
    assert np.isnan(program.get("cy")).all()
    assert np.isfinite(program.get("hy")).all()


def test_weights_may_be_described_in_any_shape_or_by_their_bytes(program):
    wanted, count = program.call(FORWARD).get("y"), program.values["w"].size
    for shape in (1, 1, 1, count), (8 * count, 1, 1):
        program.fill(np.nan, "y").call(FORWARD, wDesc=FilterDescriptor(shape, "float64"))
        assert_close(program.get("y"), wanted)


def test_fewer_steps_and_changed_descriptors_are_seen(program):
    whole = program.call(FORWARD).get("y")
    program.fill(0, "y").call(FORWARD, seqLength=5)
    assert_close(program.get("y")[:5], whole[:5])
    assert not program.get("y")[5].any()

    cudnnSetTensorNdDescriptor(program.values["xDesc"][4], CUDNN_DATA_DOUBLE, 3, [2, 7, 1], [7, 1, 1])
    cudnnSetTensorNdDescriptor(program.values["yDesc"][4], CUDNN_DATA_DOUBLE, 3, [2, 5, 1], [5, 1, 1])
    program.fill(0, "y").call(FORWARD, seqLength=5)
    whole[4, 2:] = 0
    assert_close(program.get("y")[:5], whole[:5])


def test_one_descriptor_serves_inputs_of_any_size_and_either_type(handle):
    rnn = Program(handle, "gru", (7, 5, 1), dtype="float32").rnn
    for size, dtype, member in (3, "float32", CUDNN_DATA_FLOAT), (9, "float16", CUDNN_DATA_HALF):
        weights = 3 * 5 * (size + 5 + 2)
        step = TensorDescriptor((4, size, 1), dtype)
        assert cudnnGetRNNParamsSize(handle, rnn, step, member) == weights * np.dtype(dtype).itemsize


@pytest.mark.parametrize(
    ("options", "size", "places"),
    [  # what cuDNN 8.9.7 answers: the pseudo-layer and the map, then the offset in floats and the shape
        ({}, 4960, [(MATRIX, 1, 5, 405, (1, 5, 5)), (MATRIX, 3, 2, 880, (1, 5, 10)),
                    (BIAS, 3, 2, 1210, (1, 5, 1)), (MATRIX, 0, 8, None, ())]),
        ({"projection": 3, "bias": CUDNN_RNN_SINGLE_INP_BIAS}, 3600,
         [(MATRIX, 0, 0, 0, (1, 5, 7)), (MATRIX, 2, 8, 610, (1, 3, 5)), (BIAS, 1, 5, None, ())]),
        ({"sizes": (5, 5, 2), "input_mode": CUDNN_SKIP_INPUT}, 3840,
         [(MATRIX, 0, 0, None, ()), (BIAS, 0, 0, 800, (1, 5, 1)), (MATRIX, 0, 4, 0, (1, 5, 5))]),
    ],
)  # fmt: skip
def test_the_weights_lie_where_cudnn_8_has_them(handle, options, size, places):
    program = Program(handle, directions=2, dtype="float32", **options)
    assert program.values["w"].nbytes == size
    for query, layer, index, offset, shape in places:
        assert program.place(query, layer, index, None) == (offset and 4 * offset, shape)


def options_of(rnn):
    getters = cudnnGetRNNMatrixMathType, cudnnGetRNNBiasMode, cudnnGetRNNPaddingMode
    clip = cudnnRNNGetClip(None, rnn)
    return *(get(rnn) for get in getters), *cudnnGetRNNProjectionLayers(None, rnn), clip.clipMode


def test_each_option_keeps_the_others_and_the_main_setter_resets_all(handle):
    rnn, dropout = cudnnCreateRNNDescriptor(), cydnn.DropoutDescriptor(0.5)
    settings = 5, 2, dropout, CUDNN_LINEAR_INPUT, CUDNN_BIDIRECTIONAL, CUDNN_LSTM, 0, CUDNN_DATA_HALF
    defaults = CUDNN_DEFAULT_MATH, CUDNN_RNN_DOUBLE_BIAS, 0, 5, 0, CUDNN_RNN_CLIP_NONE
    cudnnSetRNNMatrixMathType(rnn, CUDNN_TENSOR_OP_MATH)
    cudnnSetRNNDescriptor(handle, rnn, *settings)
    assert options_of(rnn) == defaults

    cudnnRNNSetClip(handle, rnn, CUDNN_RNN_CLIP_MINMAX, CUDNN_NOT_PROPAGATE_NAN, -1, 2)
    cudnnSetRNNMatrixMathType(rnn, CUDNN_TENSOR_OP_MATH)
    cudnnSetRNNProjectionLayers(handle, rnn, 3, 0)
    cudnnSetRNNBiasMode(rnn, CUDNN_RNN_NO_BIAS)
    cudnnSetRNNPaddingMode(rnn, CUDNN_RNN_PADDED_IO_ENABLED)
    with pytest.raises(cydnn.NotSupportedError, match="^cudnnSetRNNProjectionLayers: only an LSTM"):
        cudnnSetRNNProjectionLayers(handle, rnn, 6, 0)
    assert options_of(rnn) == (CUDNN_TENSOR_OP_MATH, CUDNN_RNN_NO_BIAS, 1, 3, 0, CUDNN_RNN_CLIP_MINMAX)
    assert cudnnRNNGetClip(handle, rnn)[1:] == (CUDNN_NOT_PROPAGATE_NAN, -1, 2)
    assert cudnnGetRNNDescriptor(handle, rnn) == cudnnGetRNNDescriptor_v6(handle, rnn) == settings
    assert cudnnGetRNNDescriptor(handle, rnn).mode is CUDNN_LSTM

    for setter in cudnnSetRNNDescriptor, cudnnSetRNNDescriptor_v5:
        cudnnSetRNNBiasMode(rnn, CUDNN_RNN_NO_BIAS)
        setter(rnn, *settings[:6], CUDNN_DATA_HALF)
        assert (cudnnGetRNNDescriptor(handle, rnn), options_of(rnn)) == (settings, defaults)


def test_a_clip_set_between_calls_takes_effect(program):
    assert abs(program.call(FORWARD).get("y")).max() > 0.02
    cudnnRNNSetClip(None, program.rnn, CUDNN_RNN_CLIP_MINMAX, CUDNN_PROPAGATE_NAN, -0.01, 0.01)
    assert abs(program.call(FORWARD).get("y")).max() <= 0.01


def test_dropout_acts_in_training_and_follows_the_setter(program):
    plain, settings = program.call(FORWARD).get("y"), cudnnGetRNNDescriptor(None, program.rnn)
    dropout, size = cudnnCreateDropoutDescriptor(), cudnnDropoutGetStatesSize(program.handle)
    cudnnSetDropoutDescriptor(dropout, program.handle, 0.5, cudaMalloc(size), size, 1)
    cudnnSetRNNDescriptor(None, program.rnn, *settings._replace(dropoutDesc=dropout))
    queries = {"workSpace": cudnnGetRNNWorkspaceSize, "reserveSpace": cudnnGetRNNTrainingReserveSize}
    for name, query in queries.items():
        size = query(program.handle, program.rnn, 6, program.steps)
        program.values |= {name: cudaMalloc(size), f"{name}SizeInBytes": size}
    assert not np.allclose(program.call(FORWARD).get("y"), plain)
    assert_close(program.call("cudnnRNNForwardInference").get("y"), plain)


def test_nothing_outlives_the_descriptor(handle):
    program = Program(handle, dropout=cydnn.DropoutDescriptor(0)).fill(0, *INPUTS).train()
    dropout = weakref.ref(program.rnn.dropout)
    del program
    gc.collect()
    assert dropout() is None


def test_the_dynamic_algorithm_runs_once_it_has_a_plan(handle):
    standard, dynamic = (
        Program(handle, "tanh", (32, 32, 1), [3] * 4, dtype="float32", algo=algo)
        for algo in (CUDNN_RNN_ALGO_STANDARD, CUDNN_RNN_ALGO_PERSIST_DYNAMIC)
    )
    for program in standard, dynamic:
        drawn(program, np.random.default_rng(0))
    with pytest.raises(cydnn.ArgumentError, match="needs cudnnSetPersistentRNNPlan first"):
        dynamic.call(FORWARD)
    plan = cudnnCreatePersistentRNNPlan(dynamic.rnn, 4, CUDNN_DATA_FLOAT)
    with pytest.raises(cydnn.ArgumentError, match="only CUDNN_RNN_ALGO_PERSIST_DYNAMIC takes a plan"):
        cudnnSetPersistentRNNPlan(standard.rnn, plan)
    cudnnSetPersistentRNNPlan(dynamic.rnn, plan)
    cudnnDestroyPersistentRNNPlan(plan)
    assert_close(dynamic.train().get("dw"), standard.train().get("dw"), 1e-2)
    with pytest.raises(cydnn.StateError, match="plan: it has been destroyed"):
        cudnnSetPersistentRNNPlan(dynamic.rnn, plan)


def steps(*batches, size=7, dtype="float64"):
    return [TensorDescriptor((batch, size, 1), dtype) for batch in batches]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (FORWARD, lambda: {"seqLength": 0}, "seqLength must be at least 1"),
        (FORWARD, lambda: {"seqLength": 7}, "xDesc: has 6 descriptors, and seqLength is 7"),
        (FORWARD, lambda: {"xDesc": steps(5)[0]}, "xDesc: expected a list with a TensorDescriptor"),
        (FORWARD, lambda: {"yDesc": [*steps(5, 4), None] * 2}, r"yDesc\[2\]: expected a TensorDesc"),
        (FORWARD, lambda: {"xDesc": [cudnnCreateTensorDescriptor()] * 6}, r"xDesc\[0\]: .* not set"),
        (FORWARD, lambda: {"xDesc": steps(5, 4, 5, 3, 3, 1)}, r"the batch grows .* at xDesc\[2\]"),
        (FORWARD, lambda: {"xDesc": steps(5, 4, 3, 3, 3) + steps(1, size=8)}, r"xDesc\[5\] has .* 8"),
        (FORWARD, lambda: {"xDesc": [TensorDescriptor((5, 7, 2))] * 6}, r"xDesc\[0\] must be a packed"),
        (FORWARD, lambda: {"yDesc": steps(5, 4, 3, 3, 2, 2, size=5)}, "the output is .* yDesc says"),
        (FORWARD, lambda: {"hyDesc": TensorDescriptor((2, 4, 5), "float64")}, "hyDesc must be packed"),
        (FORWARD, lambda: {"cxDesc": None}, "cxDesc: expected a TensorDescriptor"),
        (FORWARD, lambda: {"hx": cydnn.empty(49, "float64")}, "hx: the array has 392 bytes"),
        (FORWARD, lambda: {"wDesc": FilterDescriptor((9, 1, 1), "float64")}, "wDesc is .* 520 weights"),
        (FORWARD, lambda: {"w": cydnn.empty(519, "float64")}, "w: the array has 4152 bytes"),
        (FORWARD, lambda: {"w": cydnn.empty(2000, "float32")}, "w: the array is float32"),
        (FORWARD, lambda: {"reserveSpaceSizeInBytes": 8}, "the reserve space is too small"),
        (FORWARD, lambda: {"workSpaceSizeInBytes": -1}, "workSpaceSizeInBytes: -1 does not fit"),
        (BACKWARD_DATA, lambda: {"dyDesc": steps(*[5] * 6, size=5)}, "dyDesc must equal yDesc"),
        (BACKWARD_DATA, lambda: {"dx": cydnn.empty(3, "float64")}, "dx: .* dxDesc"),
        (BACKWARD_WEIGHTS, lambda: {"dw": None}, "dw: expected an array"),
    ],
)
def test_an_error_names_the_old_call_and_its_argument(program, name, changes, message):
    with pytest.raises(cydnn.Error, match=f"^{name}: {message}"):
        program.call(name, **changes())


def test_the_ex_calls_refuse_reserved_arguments_and_padding_that_is_not_enabled(handle):
    program = Program(handle, layout="batch_major").fill(0, *INPUTS)
    with pytest.raises(cydnn.ArgumentError, match="^cudnnRNNForwardTrainingEx: kDesc to queries are"):
        program.call(FORWARD, keys=program.values["x"])
    cudnnSetRNNPaddingMode(program.rnn, CUDNN_RNN_PADDED_IO_DISABLED)
    with pytest.raises(cydnn.BadParamError, match="needs an RNN with CUDNN_RNN_PADDED_IO_ENABLED"):
        program.call(FORWARD)


def test_the_size_of_the_weights_needs_the_inputs_type(program):
    with pytest.raises(cydnn.ArgumentError, match="dataType is CUDNN_DATA_FLOAT, and xDesc says"):
        cudnnGetRNNParamsSize(program.handle, program.rnn, program.steps[0], CUDNN_DATA_FLOAT)

import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cydnn.cli import main
from cydnn.cli.kinds import KINDS
from support.inputs import assert_read_or_refused, listed, mutations, refusal, seeded

onnx = pytest.importorskip("onnx")
helper, node = onnx.helper, onnx.helper.make_node
GEOMETRY = ("input", "filter", "padding", "stride", "dilation", "groups", "direction")


def model(nodes, x, dtype="float32", functions=(), **weights):
    """A model with the input x. A weight is an array, or the shape of one whose file is missing."""
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    tensors = [
        onnx.numpy_helper.from_array(value, name)
        if isinstance(value, np.ndarray)
        else onnx.TensorProto(
            name=name,
            dims=value,
            data_type=kind,
            data_location=onnx.TensorProto.EXTERNAL,
            external_data=[onnx.StringStringEntryProto(key="location", value="missing.bin")],
        )
        for name, value in weights.items()
    ]
    x, y = helper.make_tensor_value_info("x", kind, x), helper.make_tensor_value_info("y", kind, None)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("custom", 1)]
    graph = helper.make_graph(nodes, "graph", [x], [y], tensors)
    return helper.make_model(graph, opset_imports=opsets, functions=functions).SerializeToString()


def single(kind, x, w, **attributes):
    return model([node(kind, ["x", "w"], ["y"], **attributes)], x, w=w)


def lstm(x, kind="LSTM", gates=4, **attributes):
    layer = node(kind, ["x", "w", "r", "b"], ["y"], hidden_size=20, **attributes)
    return model([layer], x, w=(1, gates * 20, 10), r=(1, gates * 20, 20), b=(1, gates * 40))


NETWORK = model(
    [
        node("Conv", ["x", "w1"], ["a"], "stem", pads=[1, 0, 1, 0], strides=[2, 1], dilations=[1, 2]),
        node("MaxPool", ["a"], ["b"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Reshape", ["b", "shape"], ["c"]),
        node("Conv", ["c", "w2"], ["d"], group=2),
        node("ConvTranspose", ["d", "w3"], ["y"], "up", strides=[2, 2]),
    ],
    ["batch", 3, 32, 20],
    "float16",
    w1=(8, 3, 3, 3),
    shape=np.array([0, 4, -1, 8]),
    w2=np.zeros((20, 2, 3, 1), "float16"),
    w3=(20, 5, 2, 2),
)


def test_shapes_are_inferred_with_an_open_batch_and_missing_weights():
    found = listed(NETWORK)
    assert found.pick(*GEOMETRY) == [
        ([1, 3, 32, 20], [8, 3, 3, 3], [1, 0], [2, 1], [1, 2], 1, "forward"),
        ([1, 4, 16, 8], [20, 2, 3, 1], [0, 0], [1, 1], [1, 1], 2, "forward"),
        ([1, 5, 28, 16], [20, 5, 2, 2], [0, 0], [2, 2], [1, 1], 1, "backward_data"),
    ]
    assert found.pick("name", "dtype") == [("stem", "float16"), ("d", "float16"), ("up", "float16")]
    assert found.warnings == ["the model leaves its batch open, so it is 1 unless --batch is given"]
    assert [shape[0] for shape in listed(NETWORK, batch=[16]).pick("input")] == [16] * 3


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("stride", [[1, 1], [2, 3]])
@pytest.mark.parametrize(
    "padding",
    [{"auto_pad": rule} for rule in ("VALID", "SAME_UPPER", "SAME_LOWER")]
    + [{"pads": [1, 2, 1, 2]}, {"pads": [0, 2, 1, 0]}],
    ids=str,
)
def test_the_convolution_has_the_output_that_onnx_infers(kind, stride, padding):
    content = single(kind, [2, 4, 10, 13], (4, 4, 3, 4), strides=stride, dilations=[2, 1], **padding)
    y = onnx.shape_inference.infer_shapes(content).graph.output[0].type.tensor_type.shape.dim
    found = listed(content)
    fields = {key: value for key, value in found.records[0].items() if key in GEOMETRY}
    problem = KINDS["convolution"].make(**fields)
    larger, smaller = [2, 4, 10, 13], [dim.dim_value for dim in y]
    if kind == "ConvTranspose":
        larger, smaller = smaller, larger
    assert list(problem.y.shape) == smaller
    assert (list(problem.x.shape) != larger) == any("asymmetric" in text for text in found.warnings)


def test_a_transposed_convolutions_output_may_be_padded_or_given():
    for more in {"output_padding": [1, 1], "pads": [1] * 4}, {"output_shape": [9, 9]}:
        content = single("ConvTranspose", [2, 8, 5, 5], (8, 3, 3, 3), strides=[2, 2], group=2, **more)
        side = 10 if "pads" in more else 9
        assert listed(content).pick("input", "padding") == [([2, 6, side, side], [1, 1])]


def test_one_and_three_spatial_axes():
    assert listed(single("Conv", [2, 4, 50], (6, 4, 5), pads=[2, 2])).pick("padding") == [[0, 2]]
    assert listed(single("Conv", [2, 4, 5, 6, 7], (6, 4, 1, 2, 3))).pick("input") == [[2, 4, 5, 6, 7]]


COMPUTED = model(
    [
        node("Shape", ["x"], ["shape"]),
        node("Div", ["shape", "divisors"], ["before"]),
        node("Concat", ["before", "before"], ["pads"], axis=0),
        node("Pad", ["x", "pads"], ["padded"]),
        node("Conv", ["padded", "w"], ["y"]),
    ],
    [2, 4, 10, 20],
    divisors=np.array([9, 9, 5, 5]),
    w=(6, 4, 3, 3),
)


def test_shapes_that_the_model_computes_are_followed():
    assert listed(COMPUTED).pick("input") == [[2, 4, 14, 28]]


def test_a_models_functions_are_read():
    body, opsets = [node("Conv", ["a", "b"], ["c"])], [helper.make_opsetid("", 17)]
    block = helper.make_function("custom", "Block", ["a", "b"], ["c"], body, opsets)
    call = node("Block", ["x", "w"], ["y"], domain="custom")
    assert listed(model([call], [2, 4, 9, 9], functions=[block], w=(6, 4, 3, 3))).pick("count") == [1]


def test_rnns():
    keys = "cell", "input_size", "hidden_size", "batch", "steps", "bidirectional"
    assert listed(lstm([7, 3, 10])).pick(*keys) == [("lstm", 10, 20, 3, 7, False)]
    both = lstm([3, 7, 10], "RNN", 1, layout=1, direction="bidirectional", activations=["Relu"] * 2)
    assert listed(both).pick(*keys) == [("relu", 10, 20, 3, 7, True)]
    assert listed(lstm([7, 3, 10], "GRU", 3, linear_before_reset=1)).warnings == []
    assert "linear_before_reset=0" in listed(lstm([7, 3, 10], "GRU", 3)).warnings[0]


def folded(batch, rows=-1):
    nodes = [node("Reshape", ["x", "shape"], ["frames"]), node("Conv", ["frames", "w"], ["y"])]
    return model(nodes, [batch, 16, 3, 32, 32], shape=np.array([rows, 3, 32, 32]), w=(8, 3, 3, 3))


def test_the_batch_is_that_of_the_models_input():
    found = listed(folded("batch"), batch=[8, 3])
    assert (found.pick("input"), found.warnings) == ([[128, 3, 32, 32], [48, 3, 32, 32]], [])


def test_a_fixed_batch_is_scaled():
    found = listed(folded(2, rows=32), batch=[3])
    assert found.pick("input") == [[48, 3, 32, 32]]
    assert "fixed at 2" in found.warnings[0]
    assert listed(lstm([7, 3, 10]), batch=[5]).pick("steps", "batch") == [(7, 5)]


def test_shapes_that_were_saved_for_another_batch_are_not_believed():
    stale = onnx.shape_inference.infer_shapes(folded(1))
    stale.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    assert listed(stale.SerializeToString(), batch=[2]).pick("input") == [[32, 3, 32, 32]]


@pytest.mark.parametrize(
    ("x", "size", "sides"),
    [
        (["batch", 3, "height", "width"], ["64"], [[64, 64]]),
        (["batch", 3, "height", "width"], ["height=64", "width = 48"], [[64, 48]]),
        (["batch", 3, "height", "width"], ["height=9,11,width=7"], [[9, 7], [11, 7]]),
        (["batch", 3, "height", "width"], ["width=7", "9"], [[9, 7]]),
        ([None, 3, None, -1], ["x:2=9,x:3=7"], [[9, 7]]),
        (["n", 3, "side", "2*side + 1"], ["side=5"], [[5, 11]]),
    ],
)
def test_open_axes_are_set_by_name(x, size, sides):
    found = listed(single("Conv", x, (8, 3, 3, 3)), size, batch=[2])
    assert (found.pick("input"), found.warnings) == ([[2, 3, *each] for each in sides], [])


def test_an_open_axis_that_reaches_an_rnn_as_its_steps_is_no_batch():
    layers = [node("Relu", ["x"], ["a"]), node("LSTM", ["a", "w", "r"], ["y"], hidden_size=8)]
    for content in lstm(["s0", 4, 10]), model(layers, ["s0", 4, 16], w=(1, 32, 16), r=(1, 32, 8)):
        assert refusal(content).endswith("give --size s0=N")
        found = listed(content, ["s0=9"])
        assert (found.pick("steps", "batch"), found.warnings) == ([(9, 4)], [])
    assert listed(lstm(["s0", "s1", 10]), ["s0=9"], batch=[3]).pick("steps", "batch") == [(9, 3)]
    assert listed(lstm(["s0", 4, 10], layout=1), batch=[3]).pick("steps", "batch") == [(4, 3)]


def test_a_size_that_sets_nothing_is_told():
    assert "no open axis 'hight'; it has 'batch'" in listed(NETWORK, ["hight=3"]).warnings[0]
    assert "--size changes nothing" in listed(COMPUTED, ["3"]).warnings[0]
    assert "--size changes nothing" in listed("m,n,k\n1,2,3", ["3"]).warnings[0]


def test_the_command_takes_sizes(tmp_path, capsys):
    path = tmp_path / "model.onnx"
    path.write_bytes(single("Conv", ["batch", 3, "height", "width"], (8, 3, 3, 3)))
    assert main(["bench", str(path), "--list", "--size", "64", "--batch", "5"]) == 0
    assert "5x3x64x64" in capsys.readouterr().out
    for words, message in [
        ([str(path)], "give --size height=N --size width=N"),
        ([str(path), "--size", "height=tall"], "--size: 'tall' is not a whole number"),
        ([str(path), "--size", "=3"], "lacks a name"),
        (["vgg16", "--size", "64"], "no model is given"),
    ]:
        assert main(["bench", "--list", *words]) == 2
        assert message in capsys.readouterr().err


def test_what_is_skipped_is_told():
    branch = helper.make_graph([node("Conv", ["x", "w"], ["inner"])], "branch", [], [])
    nodes = [
        node("Conv", ["x", "w"], ["a"]),
        node("If", ["flag"], ["b"], then_branch=branch, else_branch=branch),
        node("FusedConv", ["a", "w"], ["c"], domain="custom"),
        node("Conv", ["c", "w"], ["y"], "last"),
    ]
    found = listed(model(nodes, [2, 4, 9, 9], w=(4, 4, 3, 3), flag=np.array(True)))
    assert found.pick("name") == ["a"]
    for warning, part in zip(
        found.warnings, ["inside 'If'", "'FusedConv'", "first 'last'"], strict=True
    ):
        assert part in warning


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (single("Conv", ["N", 3, "height", 9], (8, 3, 3, 3)), "leaves axis 2 (height) of 'x' open"),
        (lstm(["sequence", 1, 10]), "leaves axis 0 (sequence) of 'x' open"),
        (single("Conv", [1, 3, 9, 9], (8, 3, 3, 3), pads=[1, 1]), "node 0 (y): pads has 2 values"),
        (single("Conv", [1, 3, 9, 9], (8, 3, 3, 3), strides=[0, 0]), "node 0 (y): stride"),
        (
            single("Conv", [1, 3, 9, 9], (8, 4, 3, 3)),
            "node 0 (y): the input (1, 3, 9, 9) has 3 channels",
        ),
        (single("Add", [1], (1,)), "has no convolution or other problem"),
        (NETWORK[:200], "damaged or cut off"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_cannot_be_run_is_refused_with_the_cause(content, message):
    assert message in refusal(content)


def test_the_extra_is_named_when_onnx_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "cydnn[onnx]" in refusal(NETWORK)


@seeded
@given(mutations(NETWORK, COMPUTED, lstm([7, 3, 10])))
def test_a_changed_model_gives_problems_or_an_input_error(content):
    assert_read_or_refused(content)


@seeded
@given(st.sampled_from([NETWORK, COMPUTED, lstm([7, 3, 10])]), st.data())
def test_a_model_with_other_numbers_gives_problems_or_an_input_error(content, data):
    changed = bytearray(content)
    for _ in range(2):
        changed[data.draw(st.integers(3, len(content) - 1))] = data.draw(st.integers(0, 255))
    assert_read_or_refused(bytes(changed))


def test_a_layer_that_a_list_of_sizes_leaves_alone_counts_once():
    content = single("Conv", [1, 3, 8, 8], (4, 3, 3, 3))
    assert listed(content, size=["side=8,16"]).pick("count") == [1]

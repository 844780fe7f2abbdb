"""Products, attention, norms and quantised layers in ONNX models."""

import io
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.inputs import assert_read_or_refused, listed, refusal, seeded

onnx = pytest.importorskip("onnx")
helper, node = onnx.helper, onnx.helper.make_node
PRODUCT = "m", "n", "k", "batch", "transpose"
HEADS = "batch", "heads", "queries", "head_size", "keys", "key_heads", "causal", "order"


def runtime(kind, inputs, outputs, **attributes):
    return node(kind, inputs, outputs, domain="com.microsoft", **attributes)


def model(nodes, inputs, outputs="y", opset=23, **weights):
    """The inputs are float32. A weight is an array, or the shape of one of float32."""
    arrays = {name: np.ones(x, "float32") if isinstance(x, tuple) else x for name, x in weights.items()}
    tensors = [onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()]
    ends = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x) for name, x in shapes.items()]
        for shapes in (inputs, dict.fromkeys(outputs))
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "graph", *ends, tensors)
    return helper.make_model(graph, opset_imports=opsets).SerializeToString()


@pytest.mark.parametrize("opset", [14, 17])
def test_an_exported_vit_has_the_work_that_pytorch_counts(opset):
    torch, networks = pytest.importorskip("torch"), pytest.importorskip("support.networks")

    def exported(network, **options):
        file, x = io.BytesIO(), torch.randn(2, 3, 32, 40)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                network, x, file, input_names=["x"], opset_version=opset, dynamo=False, **options
            )
        return file.getvalue()

    network = networks.ViT().eval()
    flops = networks.counted_flops(lambda: network(torch.randn(5, 3, 32, 40)))
    for content in exported(network), exported(network, dynamic_axes={"x": {0: "batch"}}):
        found = listed(content, batch=[5])
        assert networks.listed_flops(found) == flops
        assert networks.of_kind(found, "normalization").pick("norm", "input", "count") == [
            ("layer", [5, 21, 48], 4)
        ]
        assert networks.of_kind(found, "attention").pick(*HEADS, "count") == [
            (5, 3, 21, 16, None, None, None, "BSHD", 2)
        ]
    assert found.warnings == []
    causal = networks.of_kind(listed(exported(networks.ViT(causal=True).eval())), "attention")
    assert (causal.pick("causal", "count"), causal.warnings) == ([("top_left", 2)], [])


def test_a_product_after_a_convolution_is_read():
    nodes = [node("Conv", ["x", "w"], ["c"]), node("MatMul", ["c", "b"], ["y"])]
    found = listed(model(nodes, {"x": [1, 3, 64, 64]}, w=(4, 3, 1, 1), b=(64, 64)))
    assert (found.pick("m", "n", "k"), found.warnings) == ([(None,) * 3, (256, 64, 64)], [])


@pytest.mark.parametrize(
    ("a", "b", "sizes"),
    [
        ([2, 3, 5, 7], [2, 3, 7, 4], (5, 4, 7, 6)),
        ([2, 1, 5, 7], [3, 7, 4], (5, 4, 7, 6)),
        ([2, 5, 7], [1, 7, 4], (10, 4, 7, 1)),
        ([5, 7], [3, 7, 4], (5, 4, 7, 3)),
        ([7], [7, 4], (1, 4, 7, 1)),
        ([2, 5, 7], [7], (10, 1, 7, 1)),
    ],
)
def test_matmul_broadcasts_as_numpy_does(a, b, sizes):
    found = listed(model([node("MatMul", ["a", "b"], ["y"])], {"a": a, "b": b}))
    assert found.pick("m", "n", "k", "batch") == [sizes]
    assert np.prod(sizes) == np.matmul(np.ones(a), np.ones(b)).sum()


def test_transposes_and_biases():
    nodes = [
        node("Gemm", ["x", "w", "c"], ["g"], transA=1, transB=1),
        node("Transpose", ["v"], ["t"]),
        node("MatMul", ["g", "t"], ["p"]),
        node("Add", ["d", "p"], ["s"]),
        node("Einsum", ["s", "e"], ["y"], equation="...k,hkn->h...n"),
    ]
    found = listed(model(nodes, {"x": [7, 5]}, w=(4, 7), c=(4,), v=(9, 4), d=(9,), e=(2, 9, 3)))
    assert found.pick(*PRODUCT, "bias") == [
        (5, 4, 7, 1, "TT", True),
        (5, 9, 4, 1, "NT", True),
        (5, 6, 9, 1, "NN", None),
    ]
    assert "do not fit" in refusal(model([node("MatMul", ["x", "w"], ["y"])], {"x": [2, 3]}, w=(4, 5)))


def test_a_product_of_weights_does_not_grow_with_a_fixed_batch():
    nodes = [node("MatMul", ["u", "v"], ["w"]), node("MatMul", ["x", "w"], ["y"])]
    found = listed(model(nodes, {"x": [1, 5, 7]}, u=(7, 2), v=(2, 3)), batch=[4])
    assert found.pick("m", "n", "k", "batch") == [(7, 3, 2, 1), (20, 3, 7, 1)]


def around_softmax(outputs="y", axis=-1, mask=(1,), keys=9):
    nodes = [
        node("MatMul", ["q", "k"], ["a"]),
        node("Add", ["mask", "a"], ["b"]),
        node("Softmax", ["b"], ["p"], axis=axis),
        node("MatMul", ["p", "v"], ["y"]),
    ]
    inputs = {"q": [2, 3, 9, 8], "k": [2, 1, 8, keys], "v": [2, 1, keys, 8]}
    return model(nodes, inputs, outputs, mask=mask)


def test_a_mask_is_causal_only_if_its_values_are():
    def read(seen):
        found = listed(around_softmax(mask=np.where(seen, 0, -np.inf).astype("float32"), keys=12))
        return found.pick("keys", "key_heads", "causal"), len(found.warnings)

    assert read(np.tri(9, 12)) == ([(12, 1, "top_left")], 0)
    assert read(np.tri(9, 12, 3)) == ([(12, 1, "bottom_right")], 0)
    assert read(np.ones((9, 12))) == ([(12, 1, None)], 0)
    assert read(1 - np.tri(9, 12)) == ([(12, 1, None)], 1)


@pytest.mark.parametrize("change", [{"outputs": "yp"}, {"outputs": "ya"}, {"axis": 2}], ids=str)
def test_products_are_no_attention_if_the_scores_are_needed_or_normalised_otherwise(change):
    assert listed(around_softmax(**change)).pick("kind") == ["gemm", "gemm"]


@pytest.mark.parametrize(
    ("layer", "inputs", "sizes"),
    [
        (
            node("Attention", ["q", "k", "k"], ["o"], is_causal=1, q_num_heads=4, kv_num_heads=2),
            {"q": [2, 5, 32], "k": [2, 7, 16]},
            (2, 4, 5, 8, 7, 2, "top_left", "BSHD"),
        ),
        (
            node("Attention", ["q", "q", "q", "", "past", "past"], ["o", "a", "b"], is_causal=1),
            {"q": [2, 1, 5, 32], "past": [2, 1, 6, 32]},
            (2, 1, 5, 32, 11, None, "bottom_right", None),
        ),
        (
            runtime("MultiHeadAttention", ["q", "k", "k"], ["o"], num_heads=4),
            {"q": [2, 5, 32], "k": [2, 7, 32]},
            (2, 4, 5, 8, 7, None, None, "BSHD"),
        ),
        (
            runtime("MultiHeadAttention", ["qkv"], ["o"], num_heads=4),
            {"qkv": [2, 5, 4, 3, 8]},
            (2, 4, 5, 8, None, None, None, "BSHD"),
        ),
        (
            runtime(
                "GroupQueryAttention",
                ["qkv", "", "", "past", "past"],
                ["o"],
                num_heads=4,
                kv_num_heads=2,
            ),
            {"qkv": [2, 5, 64], "past": [2, 2, 6, 8]},
            (2, 4, 5, 8, 11, 2, "bottom_right", "BSHD"),
        ),
    ],
)
def test_operators_of_attention_and_the_layer_after_them(layer, inputs, sizes):
    found = listed(model([layer, node("MatMul", ["o", "w"], ["y"])], inputs, w=(32, 3)))
    assert found.pick(*HEADS)[0] == sizes
    assert (found.pick("m", "n", "k")[1:], found.warnings) == ([(10, 3, 32)], [])


def test_a_cache_may_be_empty():
    layer = runtime("MultiHeadAttention", ["q", "q", "q", "", "", "", "p", "p"], ["y"], num_heads=4)
    content = model([layer], {"q": ["batch", 5, 32], "p": ["batch", 4, "past", 8]})
    assert listed(content, ["past=0,3"]).pick("queries", "keys") == [(5, None), (5, 8)]


FUSED = model(
    [
        runtime("Attention", ["x", "w", "b"], ["a"], num_heads=4, unidirectional=1),
        runtime("SkipLayerNormalization", ["a", "x", "g", "g"], ["n", "", "", "sum"], epsilon=1e-6),
        runtime("BiasGelu", ["sum", "g"], ["h"]),
        runtime("MatMulNBits", ["h", "g", "g"], ["p"], K=32, N=20),
        node("SimplifiedLayerNormalization", ["p", "g"], ["r"], axis=1),
        runtime("MoE", ["r"], ["e"]),
        runtime("MoE", ["e"], ["y"]),
    ],
    {"x": [2, 5, 32]},
    w=(32, 96),
    b=(96,),
    g=(32,),
)


def test_shapes_are_followed_through_onnx_runtimes_operators():
    found = listed(FUSED)
    assert found.pick("m", "n", "heads", "causal", "norm", "input", "epsilon") == [
        (10, 96, None, None, None, None, None),
        (None, None, 4, "top_left", None, None, None),
        (None, None, None, None, "layer", [2, 5, 32], 1e-6),
        (10, 20, None, None, None, None, None),
        (None, None, None, None, "rms", [2, 100], 1e-5),
    ]
    assert found.warnings == [
        "products with weights of a few bits are timed in float32",
        "2 nodes of 'MoE' of the domain 'com.microsoft' are left out",
    ]


def test_operators_of_norms():
    nodes = [
        node("Reshape", ["x", "grouped"], ["a"]),
        node("InstanceNormalization", ["a", "two", "two"], ["b"]),
        node("Reshape", ["b", "whole"], ["c"]),
        node("InstanceNormalization", ["c", "g", "g"], ["d"]),
        node("GroupNormalization", ["d", "g", "g"], ["e"], num_groups=3),
        node("BatchNormalization", ["d", *"gggg"], ["f"]),
        node("LayerNormalization", ["f", "g"], ["y"], axis=-2),
    ]
    shapes = {"grouped": np.array([0, 2, -1]), "whole": np.array([2, 6, 5, 7])}
    found = listed(model(nodes, {"x": [2, 6, 5, 7]}, g=(6,), two=(2,), **shapes))
    assert found.pick("norm", "input", "groups", "bias") == [
        *(("group", [2, 6, 5, 7], groups, None) for groups in (2, 6, 3)),
        ("layer", [2, 6, 35], None, False),
    ]
    assert found.warnings[0].startswith("1 node of 'BatchNormalization' is left out")


def root_mean_square(axis=-1, power=2, scaled="x", epsilon="epsilon"):
    nodes = [
        node("Pow", ["x", "power"], ["a"]),
        node("ReduceMean", ["a"], ["b"], axes=[axis]),
        node("QuantizeLinear", ["epsilon", "epsilon"], ["byte"]),
        node("DequantizeLinear", ["byte", "epsilon"], ["rounded"]),
        node("Add", ["b", epsilon], ["c"]),
        node("Sqrt", ["c"], ["d"]),
        node("Reciprocal", ["d"], ["e"]),
        node("Mul", [scaled, "e"], ["f"]),
        node("Mul", ["g", "f"], ["h"]),
        node("MatMul", ["h", "g"], ["y"]),
    ]
    numbers = {"power": np.float32(power), "epsilon": np.float32(1e-6)}
    return model(nodes, {"x": [2, 5, 7]}, opset=13, g=(7,), **numbers)


def test_arithmetic_is_a_norm_only_where_it_is_one():
    for content in root_mean_square(), root_mean_square(epsilon="rounded"):
        assert listed(content).pick("norm", "input", "epsilon")[0] == ("rms", [2, 5, 7], 1e-6)
    for change, warnings_count in ({"power": 3}, 0), ({"axis": 1}, 1), ({"scaled": "a"}, 1):
        found = listed(root_mean_square(**change))
        assert (found.pick("kind"), len(found.warnings)) == (["gemm"], warnings_count)


def quantised(kind, x, w, source="d", order=list):
    nodes = [
        node("QuantizeLinear", ["x", "s", "z"], ["q"]),
        node("DequantizeLinear", ["q", "s", "z"], ["d"]),
        node("DequantizeLinear", ["w", "s", "z"], ["weights"]),
        node(kind, [source, "weights"], ["y"]),
    ]
    return model(list(order(nodes)), {"x": x}, s=np.float32(0.1), z=np.int8(0), w=np.ones(w, "int8"))


@pytest.mark.parametrize(
    ("content", "dtype", "warning"),
    [
        (quantised("Conv", [1, 16, 8, 8], (16, 16, 3, 3)), "int8", ""),
        (quantised("Conv", [1, 16, 8, 8], (16, 16, 3, 3), order=reversed), "int8", ""),
        (quantised("MatMul", [5, 16], (16, 8)), "int8", ""),
        (quantised("Conv", [1, 3, 8, 8], (16, 3, 3, 3)), "float16", "cuDNN lacks in int8"),
        (quantised("MatMul", [5, 16], (16, 8), source="x"), "float32", "not both int8"),
    ],
    ids=["convolution", "unsorted", "product", "three channels", "weights only"],
)
def test_a_quantised_layer_is_int8_or_has_a_warning(content, dtype, warning):
    found = listed(content)
    assert found.pick("dtype") == [dtype]
    assert [warning in text for text in found.warnings] == ([True] if warning else [])


def test_a_mask_in_another_file_is_not_opened(tmp_path, monkeypatch):
    saved = onnx.load_from_string(around_softmax(mask=np.zeros((9, 9), "float32")))
    onnx.save(saved, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    monkeypatch.chdir(tmp_path)
    assert "timed without it" in listed((tmp_path / "model.onnx").read_bytes()).warnings[0]


SMALL = [around_softmax(), root_mean_square(), quantised("Conv", [1, 4, 8, 8], (4, 4, 1, 1)), FUSED]


@seeded
@given(st.sampled_from(SMALL), st.data())
def test_a_model_with_other_bytes_gives_problems_or_an_input_error(content, data):
    changed = bytearray(content)
    for _ in range(2):
        changed[data.draw(st.integers(3, min(len(content) - 1, 500)))] = data.draw(st.integers(0, 255))
    assert_read_or_refused(bytes(changed))

"""Attention, norms, fused graphs and products in logs that the real cuDNN writes."""

import json
import re
from random import Random

import pytest

import cydnn
from cydnn import capi
from cydnn.cli.readers import log
from cydnn.cli.readers.log import norms
from support import graphs
from support.logs import changed, entries, executions, recorded, records, shuffled
from support.replays import as_if_it_ran, real_logs, with_an_execution

pytestmark = pytest.mark.skipif(
    cydnn.cudnn_version() < 91900, reason="needs a cuDNN whose log has the contents of every operation"
)

GRAPHS = {
    "convolution_bias_relu": (
        "forward 2x16x9x10 * 32x16x3x3 padding 1 stride 2 float16 NHWC with bias, relu"
    ),
    "matmul_of_batches": "gemm NT m 24 n 16 k 32 batch 3 float32",
    "layer_norm": "layer norm forward 24x64 float16 parameter_dtype float32",
    "rms_norm_with_its_statistic": "rms norm forward 24x64 float32 statistics",
    "batch_norm": "batch norm forward 4x16x5x6 float16 NHWC",
    "instance_norm": (
        "group norm forward 4x16x5x6 float16 NHWC groups 16 statistics parameter_dtype float32"
    ),
    "attention": "attention forward batch 2 heads 3 length 128 size 64 float16",
}
APPROXIMATED = {
    "convolution_with_a_constant": ("forward 2x16x9x10 * 32x16x3x3 float16 NHWC", "alone"),
    "data_gradient_through_relu": ("backward_data 2x16x9x10 * 32x16x3x3 float16 NHWC", "alone"),
    "matmul_of_matrices": ("gemm NN m 24 n 16 k 32 bfloat16", "alone"),
    "lower_triangle_of_a_product": ("gemm NN m 24 n 16 k 32 batch 2 float16", "alone"),
    "causal_attention_with_a_bias": (f"{GRAPHS['attention']} causal top_left", "a bias"),
}
SIZES = {"batch": 2, "heads": 6, "queries": 128, "head_size": 64}
ATTENTIONS = [
    SIZES | settings | {"direction": direction}
    for direction in ("forward", "backward")
    for settings in (
        {},
        {"statistics": True, "order": "BSHD", "dtype": "float16"},
        {"causal": True, "key_heads": 2, "queries": 64},
        {"causal": "bottom_right", "keys": 256},
        {"dropout": 0.25, "head_size": 192, "value_size": 128},
    )
]
SPECIAL = {
    "window": SIZES | {"causal": True, "window": 32},
    "ordered": SIZES | {"direction": "backward", "ordered": True},
    "lengths": SIZES | {"lengths": "both"},
    "ragged": SIZES | {"tokens": [200, 200], "direction": "backward"},
    "paged": SIZES | {"pages": [16, 32], "lengths": "keys"},
}


@pytest.fixture(scope="module")
def graph_log():
    logs = real_logs("graphs", graphs.CASES)
    return lambda name: with_an_execution(logs[name]).encode()


@pytest.fixture(scope="module")
def attention_log():
    logs = real_logs("attention", [json.dumps(each) for each in (*ATTENTIONS, *SPECIAL.values())])
    return lambda keywords: with_an_execution(logs[json.dumps(keywords)]).encode()


def only(data):
    """The one problem's title, its one choice, and the warnings."""
    (entry,), warnings = entries(data)
    (chosen,) = entry.chosen
    return str(entry.problem), chosen, warnings


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_that_a_kind_describes_is_that_problem(name, graph_log):
    title, chosen, warnings = only(graph_log(name))
    assert (title, chosen.caveat, warnings) == (GRAPHS[name], "", [])
    assert chosen.choice.number == 47


@pytest.mark.parametrize("name", APPROXIMATED)
def test_a_graph_with_more_in_it_says_so_and_is_not_compared(name, graph_log):
    title, chosen, (warning,) = only(graph_log(name))
    assert title == APPROXIMATED[name][0]
    assert APPROXIMATED[name][1] in warning and APPROXIMATED[name][1] in chosen.caveat


def test_a_product_keeps_its_bias_and_activation(graph_log):
    data = changed(graph_log("matmul_of_matrices"), ("POINTWISE_TANH_FWD", "POINTWISE_GELU_FWD"))
    assert only(data)[::2] == ("gemm NN m 24 n 16 k 32 bfloat16 bias gelu", [])


def test_a_ceiling_makes_a_relu_clipped():
    (entry,), _ = entries(changed(executions("pytorch_kinds")[0], ("3.40282e+38", "6")))
    assert (entry.fields["activation"], entry.fields["coef"]) == ("clipped_relu", 6)


@pytest.mark.parametrize(
    ("name", "kind"), [("max_pooling", "resample_fwd"), ("selection", "pointwise")]
)
def test_a_graph_of_no_kind_is_counted_in_a_warning(name, kind, graph_log):
    _, (warning,) = entries(executions("legacy")[0] + graph_log(name) * 3)
    assert f"skipped a graph of {kind} operations" in warning and "(3 times" in warning


@pytest.mark.parametrize("keywords", ATTENTIONS, ids=str)
def test_the_expanded_pattern_gives_back_its_attention(keywords, attention_log):
    (entry,), warnings = entries(attention_log(keywords))
    assert (entry.problem, warnings) == (cydnn.AttentionProblem.of(**keywords), [])
    assert [type(chosen.choice) for chosen in entry.chosen] == [cydnn.Engine]


def test_a_window_is_read_where_the_log_shows_its_number(attention_log):
    data = attention_log(SPECIAL["window"])
    assert "mask" in only(data)[1].caveat
    shown = re.sub(
        rb"(i! +)isByVal: type=bool; val=true;\n", rb"\g<0>\1value: type=float; val=32;\n", data
    )
    (entry,), warnings = entries(shown)
    assert (entry.problem, warnings) == (cydnn.AttentionProblem.of(**SPECIAL["window"]), [])


def test_a_backward_pass_that_sums_in_order_keeps_that_form(attention_log):
    assert only(attention_log(SPECIAL["ordered"]))[1].choice.rewrite == "ordering sums"


@pytest.mark.parametrize("name", ["lengths", "ragged", "paged"])
def test_attention_that_the_fields_cannot_describe_is_not_compared(name, attention_log):
    title, chosen, _ = only(attention_log(SPECIAL[name]))
    assert "batch 2 heads 6 length 128 size 64 bfloat16" in title and "lengths" in chosen.caveat


def test_the_single_operation_has_its_subgraphs_mask_and_its_dropout():
    if cydnn.cudnn_version() < 92900:
        pytest.skip("this cuDNN's attention may have no subgraph")
    title, chosen, warnings = only(with_an_execution(real_logs("sdpa", ["sdpa"])["sdpa"]).encode())
    assert title.endswith("batch 2 heads 4 length 128 size 64 float16 causal top_left dropout 0.25")
    assert (chosen.caveat, warnings) == ("", [])


def test_pytorchs_attention_is_made_again_on_the_problems_strides():
    _, forward, backward, _ = entries(recorded("transformer"))[0]
    expected = cydnn.AttentionProblem.of(8, 4, 256, 64, statistics=True, order="BSHD")
    (single,), (pattern,) = forward.chosen, backward.chosen
    assert forward.problem == expected and not single.caveat
    assert "\n".join(single.call.lines).count("val=[65536,64,256,1]") == 4
    assert pattern.choice == cydnn.Engine(6, ((capi.CUDNN_KNOB_TYPE_KERNEL_CFG, 26),))


def test_each_norms_backward_operation_gives_back_its_problem():
    cases = [
        {"norm": "layer", "input": [24, 64], "dtype": "bfloat16"},
        {"norm": "rms", "input": [7, 40], "dtype": "float16", "parameter_dtype": "float32"},
        {"norm": "batch", "input": [4, 16, 5, 6], "dtype": "float16", "format": "NHWC"},
        {"norm": "group", "input": [4, 16, 5, 6], "groups": 16},
    ]
    logs = real_logs("norms", [json.dumps(case | {"direction": "backward"}) for case in cases])
    for keywords, text in logs.items():
        (entry,), warnings = entries(with_an_execution(text).encode())
        assert (entry.problem, warnings) == (cydnn.NormalizationProblem.of(**json.loads(keywords)), [])


def test_each_legacy_norm_is_a_batch_norm_in_its_direction():
    for name, text in real_logs("calls", norms.LEGACY).items():
        (entry,), warnings = entries(as_if_it_ran(text).encode())
        shape = tuple(json.loads(re.search(r"xDesc.*\n.*\n.*\n.*dimA.*val=(.*);", text)[1]))
        direction = "forward" if "Forward" in name else "backward"
        found = [entry.fields[key] for key in ("norm", "input", "direction")]
        assert (found, warnings) == (["batch", shape, direction], [])


@pytest.mark.parametrize(
    ("change", "title", "algorithm", "note"),
    [
        (("SPATIAL (1)", "SPATIAL_PERSISTENT (2)"), "2x4x5x5 float32 NCHW", "PERSIST", ""),
        (("SPATIAL (1)", "PER_ACTIVATION (0)"), "2x100 float32 NCHW", "STANDARD", ""),
        (("[100,25,5,1]", "[100,1,20,4]"), "2x4x5x5 float32 NHWC", "STANDARD", ""),
        (("OPS_BN (0)", "OPS_BN_ACTIVATION (1)"), "2x4x5x5 float32 NCHW", "STANDARD", "alone"),
    ],
)
def test_a_legacy_batch_norm_keeps_its_mode_and_format(change, title, algorithm, note):
    found, chosen, warnings = only(changed(records("pytorch_kinds", "BatchNorm")[0], change))
    assert (found, chosen.choice.name) == (f"batch norm forward {title}", algorithm)
    assert note in chosen.caveat and bool(note) == bool(chosen.caveat) == bool(warnings)


def test_other_work_is_counted_by_its_function_and_questions_are_not():
    work = ["cudnnPoolingForward", "cudnnBatchNormalizationForwardInference", "cudnnCTCLoss"]
    logs = real_logs("calls", [*work, "cudnnGetReductionWorkspaceSize"])
    _, warnings = entries(as_if_it_ran("".join(logs.values())).encode() * 2 + executions("legacy")[0])
    assert [re.search(r"call of (\w+),.*\(2 times", warning)[1] for warning in warnings] == work


def test_calls_of_no_lone_convolution_are_counted_when_their_lines_are_mixed():
    mixed = [executions("transformer")[1], records("pytorch_kinds", "BatchNorm")[0]]
    data = shuffled([record.splitlines(keepends=True) for record in mixed], Random(0))
    _, (warning,) = entries(executions("legacy")[0] + data)
    assert "cannot be told apart (2 times" in warning


def test_a_damaged_graph_gives_a_problem_or_a_warning(graph_log, attention_log):
    random = Random(0)
    sources = [graph_log(name) for name in GRAPHS] + [attention_log(ATTENTIONS[-2])]
    originals = [source[source.rindex(b"\nI! CuDNN") :] for source in sources] + executions(
        "transformer"
    )
    for _ in range(400):
        lines = random.choice(originals).splitlines(keepends=True)
        for index in random.choices(range(2, len(lines) - 3), k=random.randint(1, 3)):
            number = random.choice([b"", b"0", b"-1", b"3", b"1,1", b"9" * 18, b"nan"])
            spoilt = re.sub(rb"(?<=[\[,=(])\d+,?", number, lines[index], count=1)
            lines[index] = random.choice([b"", spoilt, spoilt, random.choice(lines[2:-3])])
        try:
            assert entries(b"".join(lines))[0]
        except log.NoProblem as error:
            assert "CUDNN_LOGLEVEL_DBG" not in str(error)  # which it says if there was no warning

import gzip
import json
import re
import sys
import tracemalloc

import pytest
from hypothesis import given

from cydnn.cli import readers
from cydnn.cli.readers import aten, trace
from support.inputs import assert_read_or_refused, listed, mutations, refusal, seeded

pytest.importorskip("ijson")
torch = pytest.importorskip("torch")
networks = pytest.importorskip("support.networks")
nn, of_kind = torch.nn, networks.of_kind
pytestmark = pytest.mark.filterwarnings("ignore:.*[pP]rofiler:UserWarning")


@pytest.fixture
def traced(tmp_path):
    def record(step, shapes=True):
        activities = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=activities, record_shapes=shapes) as profiler:
            step()
        profiler.export_chrome_trace(str(tmp_path / "trace.json"))
        return (tmp_path / "trace.json").read_bytes()

    return record


def training(network, x):
    return lambda: network(x).square().sum().backward()


def test_a_training_step_has_the_work_that_pytorch_counts(traced):
    step = training(networks.ViT(), torch.randn(2, 3, 32, 40))
    with networks.sdpa_kernel(networks.SDPBackend.MATH):
        content = traced(step)
    found = listed(gzip.compress(content))
    assert networks.listed_flops(found) == networks.counted_flops(step)
    assert of_kind(found, "convolution").pick("direction") == ["forward", "backward_filter"]
    assert of_kind(found, "normalization").pick("input", "direction", "count") == [
        ([2, 21, 48], "forward", 4),
        ([2, 21, 48], "backward", 4),
    ]
    assert not any("left out" in warning for warning in found.warnings)


def test_autocast_gives_each_call_once_in_the_type_that_ran(traced):
    block, x = networks.Block(fused=True, causal=True), torch.randn(2, 7, 48)

    def step():
        with torch.autocast("cpu", torch.bfloat16):
            y = torch.mm(block(x).float().flatten(0, 1), torch.ones(48, 5))
        y.sum().backward()

    content = traced(step)
    found = listed(content)
    keys = "direction", "batch", "heads", "queries", "head_size", "causal", "order", "dtype", "count"
    assert of_kind(found, "attention").pick(*keys) == [
        (direction, 2, 3, 7, 16, "top_left", "BSHD", "bfloat16", 1)
        for direction in ("forward", "backward")
    ]
    assert set(listed(content, dtype=["float16"]).pick("dtype")) == {"float16"}
    products = of_kind(found, "gemm")
    assert set(products.pick("dtype")) == {"bfloat16"}
    assert sum(products.pick("count")) == 4 * 3 + 2
    assert products.pick("m", "n", "k", "transpose", "bias")[0] == (14, 144, 48, "NT", True)


def test_convolutions_keep_their_geometry_layout_and_directions(traced):
    network = nn.Sequential(
        nn.Conv2d(6, 6, (7, 3), padding=(3, 2), dilation=(1, 2), groups=6),
        nn.BatchNorm2d(6),
        nn.ConvTranspose2d(6, 4, 3, 2, 1, 1, groups=2),
        nn.GroupNorm(2, 4, eps=1e-3),
    ).to(memory_format=torch.channels_last)
    x = torch.randn(2, 6, 9, 5).to(memory_format=torch.channels_last).requires_grad_()
    found = listed(traced(training(network, x)))
    depthwise = [2, 6, 9, 5], [6, 1, 7, 3], [3, 2], [1, 2], 6, "NHWC"
    up = [2, 4, 18, 10], [6, 2, 3, 3], [1, 1], [1, 1], 2, "NHWC"
    keys = "direction", "input", "filter", "padding", "dilation", "groups", "format"
    assert of_kind(found, "convolution").pick(*keys) == [
        ("forward", *depthwise),
        ("backward_data", *up),
        ("forward", *up),
        ("backward_filter", *up),
        ("backward_data", *depthwise),
        ("backward_filter", *depthwise),
    ]
    assert of_kind(found, "normalization").pick("norm", "direction", "groups", "epsilon", "format") == [
        ("batch", "forward", None, None, "NHWC"),
        ("group", "forward", 2, 1e-3, "NHWC"),
        ("group", "backward", 2, None, "NHWC"),
        ("batch", "backward", None, None, "NHWC"),
    ]
    assert set(found.pick("count")) == {1}


def test_what_is_left_out_is_counted(traced):
    norm, line = nn.BatchNorm1d(4).eval(), nn.Conv1d(4, 2, 3)

    def step():
        for _ in range(3):
            line(norm(torch.ones(2, 4, 9)))
        torch.mm(torch.ones(2, 2, dtype=torch.int64), torch.ones(2, 2, dtype=torch.int64))
        nn.functional.interpolate(torch.ones(1, 1, 2, 2), scale_factor=2, mode="bilinear")

    found = listed(traced(step), batch=[8])
    assert found.pick("input", "count") == [([2, 4, 1, 9], 3)]
    assert found.warnings == [
        "a trace has the sizes that it was recorded with, so --batch and --size change nothing",
        "3 calls of 'aten::native_batch_norm' are left out, "
        "since in inference it only scales each channel",
        "1 call of 'aten::mm' is left out, since its type is 'long int'",
    ]


def test_a_trace_without_shapes_says_how_to_record_them(traced):
    assert "record_shapes=True" in refusal(traced(lambda: torch.eye(3) @ torch.eye(3), shapes=False))


ALIASES = {
    "input": "input self",
    "a": "self mat1 batch1 mat",
    "b": "mat2 batch2 vec",
    "bias": "bias self",
    "mask": "attn_mask attn_bias",
    "grad_out": "grad_out grad_out_ grad_output",
    "training": "training train update",
    "eps": "eps epsilon",
}


@pytest.mark.parametrize("operator", aten.OPERATORS)
def test_each_argument_is_where_pytorch_declares_it(operator):
    schema = getattr(torch.ops.aten, operator.removeprefix("aten::")).default._schema
    names = aten.OPERATORS[operator][1].split()
    for ours, theirs in zip(names, schema.arguments[: len(names)], strict=True):
        assert ours == "_" or theirs.name in ALIASES.get(ours, ours).split()


def event(name, start, length, *arguments, thread=1, category="cpu_op"):
    """An argument is the shape of a packed tensor, the text of a setting, or None."""
    rows = [
        (each, "c10::Half", list(torch.empty(each, device="meta").stride()), "")
        if isinstance(each, list)
        else ([], "Scalar" if each else "", [], each or "")
        for each in arguments
    ]
    titles = "Input Dims", "Input type", "Input Strides", "Concrete Inputs"
    recorded = dict(zip(titles, zip(*rows, strict=True), strict=False))
    times = {"ts": start, "dur": length}
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": 1,
        "tid": thread,
        **times,
        "args": recorded,
    }


def document(*events):
    return json.dumps({"schemaVersion": 1, "traceEvents": events})


Q, K, X, W = [2, 4, 9, 8], [2, 2, 9, 8], [2, 4, 9, 9], [8, 4, 3, 3]
GEOMETRY = "[1, 1]", "[0, 0]", "[1, 1]", "False", "[0, 0]", "1"
AS_ON_CUDA = [
    event("aten::conv2d", 0, 10, X, W),
    event("aten::convolution", 1, 8, X, W, None, *GEOMETRY),
    event("aten::_convolution", 2, 6, X, W, None, *GEOMETRY, "False", "False", "True", "False"),
    event("aten::cudnn_convolution", 3, 4, X, W),
    event("sm90_xmma_gemm_conv", 5, 40, thread=7, category="kernel"),
    event("aten::scaled_dot_product_attention", 10, 10, Q, K, K),
    event("aten::_scaled_dot_product_flash_attention", 11, 8, Q, K, K, "0.25", "True"),
    event("aten::_flash_attention_forward", 12, 6, Q, K, K),
    event("aten::cudnn_batch_norm_backward", 12, 3, X, X, [4], thread=2),
    event("aten::lstm", 20, 10, Q),
    event("aten::_cudnn_rnn", 21, 8, Q),
    event("flash_attn::_flash_attn_forward", 30, 1, Q),
    event("flash_attn::_flash_attn_forward", 31, 1, Q),
]


@pytest.mark.parametrize("step", [1, -1])
def test_cudas_operators_count_once_in_any_order_of_events(step):
    found = listed(document(*AS_ON_CUDA[::step]))
    assert sorted(found.pick("kind", "direction", "dtype", "count")) == [
        ("attention", "forward", "float16", 1),
        ("convolution", "forward", "float16", 1),
        ("normalization", "backward", "float16", 1),
    ]
    assert of_kind(found, "attention").pick("key_heads", "dropout", "causal") == [(2, 0.25, "top_left")]
    assert found.warnings == [
        "2 calls of 'flash_attn::_flash_attn_forward' are left out",
        "1 call of 'aten::_cudnn_rnn' is left out",
    ]


def test_a_program_that_turned_tf32_off_keeps_it_off():
    content = document(*AS_ON_CUDA[:4]).replace("c10::Half", "float")
    assert listed(content).pick("math_type") == ["fma"]
    assert "math_type" not in listed(content.replace('"True", "False"]', '"True", "True"]')).records[0]


def test_an_old_trace_gives_its_products_and_tells_what_it_lacks():
    events = [
        event("aten::mm", 20, 1, [3, 4], [4, 5]),
        event("aten::convolution", 1, 8, X, W, None, *GEOMETRY),
    ]
    for each in events:
        del each["args"]["Input Strides"], each["args"]["Concrete Inputs"]
    steps = [event(f"ProfilerStep#{i}", 15 * i, 15, category="user_annotation") for i in range(2)]
    found = listed(document(*events, *steps))
    assert found.pick("m", "n", "k") == [(3, 5, 4)]
    assert re.fullmatch(
        "the trace has 2 steps.*no strides.*lacks its settings.*", " ".join(found.warnings)
    )


def test_a_large_trace_is_not_held_in_memory(tmp_path):
    noise = event("aten::add", 0, 1, X) | {"stack": "frame;" * 3000}
    path = tmp_path / "large.json"
    path.write_text(document(*[noise] * 3000, *AS_ON_CUDA))
    tracemalloc.start()
    try:
        assert len(list(readers.read(str(path), lambda text: None))) == 3
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


def test_a_trace_that_cannot_be_read_is_refused_with_the_cause(monkeypatch):
    content = document(*AS_ON_CUDA)
    assert "damaged or cut off" in refusal(content[:-50])
    assert "nested too deeply" in refusal('{"traceEvents": [' + "[" * 9000)
    assert "'aten::mm' lacks a number" in refusal(document(event("aten::mm", None, 1)))
    monkeypatch.setattr(trace, "MAX_CALLS", 3)
    assert "record fewer steps" in refusal(content)
    monkeypatch.setattr(trace, "MAX_EVENT", 1 << 20)
    assert "larger than 1 MiB" in refusal(document([{}] * 500_000))
    monkeypatch.setitem(sys.modules, "ijson", None)
    assert "cydnn[trace]" in refusal(content)


@seeded
@given(
    mutations(document(*AS_ON_CUDA[1:3], *AS_ON_CUDA[6:9], event("aten::mm", 40, 1, [3, 4], [4, 5])))
)
def test_a_changed_trace_gives_problems_or_an_input_error(content):
    assert_read_or_refused(content)

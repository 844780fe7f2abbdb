"""`--peer torch` times calls that compute the very problem."""

import csv
import json
import sys

import numpy as np
import pytest

import cydnn
from cydnn.cli import main
from cydnn.tuning.saved import Options
from cydnn.tuning.scratch import Scratch
from support import python

torch = pytest.importorskip("torch")

from cydnn.torch import _peer, _peer_calls  # noqa: E402

conv, fused, gemm = cydnn.ConvolutionProblem.of, cydnn.FusedConvolutionProblem.of, cydnn.GemmProblem.of
rnn, attention, norm = cydnn.RNNProblem.of, cydnn.AttentionProblem.of, cydnn.NormalizationProblem.of
LAYER, BOTH = ((2, 6, 9, 7), (4, 3, 3, 2)), ("forward", "backward")
ODD = {"padding": (1, 0), "stride": (2, 1), "dilation": (1, 2), "groups": 2}
OPTIONS = Options(None, False, False, False)
SMALL = ["--input", "2x8x9x9", "--filter", "4x8x3x3"]

PROBLEMS = [
    *(
        conv(*LAYER, "float32", "NHWC", direction=d, **ODD)
        for d in ("forward", "backward_data", "backward_filter")
    ),
    conv((1, 2, 4, 5, 3), (3, 2, 2, 3, 1), "bfloat16"),
    *(fused(*LAYER, activation=name, **ODD) for name in (None, "relu", "tanh", "sigmoid", "swish")),
    *(
        fused(*LAYER, activation=name, coef=0.7, residual=True, alpha1=0.5, alpha2=2, **ODD)
        for name in ("clipped_relu", "elu", "swish")
    ),
    *(gemm(5, 3, 7, transpose=transpose) for transpose in ("NN", "NT", "TN", "TT")),
    *(gemm(5, 3, 7, bias=True, activation=name) for name in ("relu", "gelu", "gelu_tanh", "silu")),
    gemm(5, 3, 7, "float16", transpose="TN", batch=2, bias=True),
    gemm(32, 16, 48, "int8", transpose="NT"),
    gemm(32, 16, 48, "float8_e4m3fn", transpose="NT", scale_a="tensor", scale_b="tensor"),
    *(
        rnn(cell, 3, 5, 2, 4, direction=direction, algos="standard", **settings)
        for direction in ("forward", "training")
        for cell, settings in [
            ("lstm", {"layers": 2, "bidirectional": True, "projection_size": 4}),
            ("gru", {"layers": 2}),
            ("relu", {"bias": "none"}),
            ("tanh", {}),
        ]
    ),
    *(
        attention(2, 4, 5, 8, "float32", keys=7, direction=direction, **settings)
        for direction in BOTH
        for settings in [
            {"key_heads": 2, "order": "BSHD", "value_size": 16},
            {"causal": True, "scale": 0.5},
            {"causal": "bottom_right"},
            {"causal": "bottom_right", "window": 3},
            {"bias": (1, 4, 5, 7)},
        ]
    ),
    *(
        norm(name, (3, 6, 5, 4), direction=direction, **settings)
        for direction in BOTH
        for name, settings in [
            ("layer", {}),
            ("layer", {"weight": False}),
            ("rms", {}),
            ("group", {"groups": 2}),
            ("batch", {"format": "NHWC"}),
        ]
    ),
]


def make_consistent(handle, problem, inputs):
    """A backward pass takes what its forward pass wrote, where a search has random numbers."""
    forward = type(problem).of(**problem._keywords() | {"direction": "forward", "statistics": True})
    spare = Scratch(forward, handle.stream, check=False)
    arrays = zip(forward.operands, (*spare.inputs, *spare.outputs), strict=True)
    forward.plan(handle)(*(inputs.get(name, array) for name, array in arrays))


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_pytorchs_call_computes_the_problem(cpu_handle, problem):
    scratch = Scratch(problem, cpu_handle.stream, check=False)
    if problem._keywords().get("direction") == "backward":
        make_consistent(cpu_handle, problem, dict(zip(problem.operands, scratch.inputs, strict=False)))
    problem.plan(cpu_handle)(*scratch.inputs, *scratch.outputs)
    names = problem.operands[len(scratch.inputs) :]
    outputs = [
        x for name, x in zip(names, scratch.outputs, strict=True) if name not in ("mean", "invstd")
    ]
    expected = np.concatenate([x.to_host().astype(np.float64).ravel() for x in outputs])
    scratch.poison()
    call = _peer_calls.call_for(problem, _peer.tensors_of(problem, scratch))
    for _ in range(2):  # it is timed many times
        found = torch.cat([x.detach().double().flatten() for x in call()]).numpy()
        tolerance = 1e-5 if problem.layouts[-1].dtype.itemsize == 4 else 1e-2
        assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("problem", {type(p): p for p in PROBLEMS}.values(), ids=str)
def test_each_kind_is_timed_and_pytorchs_settings_are_put_back(device, problem):
    assert min(_peer.peer_times(problem, device, OPTIONS)) > 0
    assert not (torch.backends.cudnn.benchmark or torch.backends.cuda.matmul.allow_tf32)


@pytest.mark.parametrize(
    ("problem", "words"),
    [
        (conv(*LAYER, mode="convolution", **ODD), "no mode convolution"),
        (rnn("gru", 3, 5, 2, 4, bias="input"), "no bias input"),
        (attention(2, 4, 5, 8, lengths="both"), "no lengths both"),
        (norm("batch", (1, 3)), "more than 1 value per channel"),
    ],
    ids=str,
)
def test_what_pytorch_cannot_run_is_refused_with_the_cause(problem, words):
    with pytest.raises(cydnn.NotSupportedError, match=words):
        _peer.peer_times(problem, "cpu", OPTIONS)


def test_every_report_has_pytorchs_time_or_why_there_is_none(device, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    problems = [*SMALL, "--mode", "cross_correlation,convolution", "--device", str(device)]
    assert main(["bench", *problems, "--peer", "torch", "--json", "a.json"]) == 0
    assert main(["report", "a.json", "--csv", "a.csv", "--html", "a.html"]) == 0
    timed, _ = (
        x["candidates"][0]["peer"] for x in json.loads((tmp_path / "a.json").read_text())["problems"]
    )
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert float(rows[0]["torch_gpu_time_us"]) == pytest.approx(timed["gpu_time"] * 1e6, rel=1e-3)
    assert "no mode convolution" in rows[-1]["torch_reason"]
    for text in " ".join(capsys.readouterr().out.split()), (tmp_path / "a.html").read_text():
        assert f"PyTorch {torch.__version__}" in text
        assert "no mode convolution" in text


def test_without_pytorch_the_flag_is_refused_before_any_work(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cydnn.torch._internal", None)
    assert main(["bench", "--peer", "torch", "--device", "cpu"]) == 2
    output, errors = capsys.readouterr()
    assert not output
    assert "needs PyTorch" in errors


def test_pytorch_is_imported_only_for_the_flag():
    code = "import sys, cydnn.cli; cydnn.cli.main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    assert python("-c", code, "bench", *SMALL, "--details", "--device", "cpu").returncode == 0

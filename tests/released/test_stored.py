"""Files of each format version, as an H200 wrote them, open whole. They must never be written anew."""

import csv
import gzip
import io
import json
import shutil
from pathlib import Path

import pytest

import cydnn
from cydnn import cli, graph
from cydnn.cli import documents
from cydnn.cli.reports import html, spreadsheet
from cydnn.runtime import libraries
from cydnn.tuning import saved, winners

STORED = Path(__file__).with_name("stored")
IMAGES, HALF = (32, 1024, 14, 14), ("float16", "NHWC")


def pointwise(direction):
    return cydnn.ConvolutionProblem.of(IMAGES, (256, 1024, 1, 1), *HALF, direction=direction)


def fused(handle):
    x, bias = (cydnn.TensorDescriptor(shape, *HALF) for shape in [(8, 64, 28, 28), (1, 64, 1, 1)])
    w = cydnn.FilterDescriptor((64, 64, 3, 3), *HALF)
    return cydnn.ConvolutionDescriptor(1).search_forward_bias_activation(handle, x, w, bias, x).problem


def product():
    a, b = graph.Tensor((1, 128, 64), "float16"), graph.Tensor((1, 64, 128), "float16")
    return graph.OperationGraph([a, b], [graph.matmul(a, b)]).problem


@pytest.fixture
def searches(tmp_path):
    return Path(shutil.copy(STORED / "searches-1.json", tmp_path))


def test_saved_searches_of_version_1_give_each_problem_its_rows(cpu_handle, searches, monkeypatch):
    problems = [
        cydnn.ConvolutionProblem.of((32, 256, 14, 14), (256, 256, 3, 3), *HALF, padding=1),
        *map(pointwise, ("forward", "backward_data", "backward_filter")),
        cydnn.RNNProblem.of("lstm", 256, 256, 16, 25, "float16", direction="training"),
        cydnn.GemmProblem.of(1024, 1024, 1024, "bfloat16"),
        fused(cpu_handle),
        product(),
    ]
    monkeypatch.setattr(winners, "_gpu", lambda handle: "NVIDIA H200")
    monkeypatch.setattr(libraries, "cudnn_version", lambda: 91900)
    cydnn.use_cache(searches)
    for problem, record in zip(problems, json.loads(searches.read_text())["searches"], strict=True):
        rows = winners.saved(cpu_handle, problem, None)
        assert [(row.name, row.gpu_time, row.workspace_size) for row in rows] == [
            (row["name"], row["gpu_time"], row["workspace"]) for row in record["candidates"]
        ]


def test_a_new_search_joins_those_of_version_1(cpu_handle, searches):
    before, problem = json.loads(searches.read_text())["searches"], pointwise("forward")
    file = saved.SearchFile(searches)
    row = next(iter(file.entries.values()))[0].rows[0]
    file.save("another GPU", problem, saved.Options(None, False, False, False), [row])
    *kept, added = json.loads(searches.read_text())["searches"]
    assert (kept, added["gpu"]) == (before, "another GPU")


@pytest.mark.parametrize(
    ("kind", "winner", "shape"),
    [
        ("convolution", "engine 62 k2=0 k13=1 k18=0 k25=1 k27=1 k28=2", "32x256x14x14"),
        ("rnn", "PERSIST_STATIC", "256"),
        ("gemm", "CUBLAS_GEMM_AUTOTUNE", "1024"),
    ],
)
def test_results_of_version_1_are_reported_compared_and_listed(kind, winner, shape, capsys):
    path = STORED / f"bench-1-{kind}.json.gz"
    document = documents.load(path)
    rows = list(csv.DictReader(io.StringIO(spreadsheet.csv_text(document))))
    assert (rows[0]["way"], len(rows)) == (winner, len(document["problems"][0]["candidates"]))
    assert documents.json_text(document) == gzip.decompress(path.read_bytes()).decode()
    assert winner in html.page(document)
    assert cli.main(["compare", str(path), str(path), "--fail-on-regression"]) == 0
    capsys.readouterr()
    assert cli.main(["bench", "--list", str(path)]) == 0
    assert shape in capsys.readouterr().out

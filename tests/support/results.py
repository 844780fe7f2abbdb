"""Results documents with made-up times, for the tests of the reports."""

import csv
import os
import re
from html import unescape
from unittest import mock

from cydnn.cli.documents import run_from
from cydnn.cli.reports import html, spreadsheet, terminal


def candidate(microseconds=10.0, engine=1, **changes):
    return {
        "name": f"engine {engine}",
        "choice": {"engine": engine, "knobs": []},
        "math_type": "tensor_op",
        "notes": [],
        "deterministic": True,
        "workspace": 0,
        "gpu_time": microseconds / 1e6,
        "spread": 1e-8,
        "host_time": 8e-6,
        "error": None,
        "heuristic_rank": None,
        "refusal": None,
        **changes,
    }


def refused(name="FFT", reason="it is not supported"):
    choice = {"algo": f"CUDNN_CONVOLUTION_FWD_ALGO_{name}", "math_type": "tensor_op"}
    return candidate(
        name=name, choice=choice, refusal=reason, gpu_time=None, spread=None, host_time=None
    )


def ours(microseconds, choice):
    """A rewrite or a kernel of ours, which runs with no search."""
    return candidate(microseconds, choice=choice._record(), name=str(choice), heuristic_rank=0)


def listed(batch=32, **changes):
    """A problem that was not run. The batch tells one from another."""
    return {
        "kind": "convolution",
        "name": f"layer{batch}",
        "input": [batch, 64, 56, 56],
        "filter": [128, 64, 3, 3],
        "padding": [1, 1],
        "stride": [2, 2],
        "dilation": [1, 1],
        "groups": 1,
        "dtype": "float16",
        "format": "NHWC",
        "direction": "forward",
        "count": 1,
        **changes,
    }


def problem(batch=32, *candidates, **changes):
    return {
        **listed(batch),
        "title": f"forward {batch}x64x56x56 * 128x64x3x3 padding 1 stride 2 float16 NHWC",
        "command": f"cydnn bench --input {batch}x64x56x56 --filter 128x64x3x3",
        "flops": 2_000_000_000,
        "bytes": 10_000_000,
        "candidates": list(candidates),
        "find": None,
        "search_seconds": 0.5,
        "saved": False,
        "failure": None if candidates else "out of memory",
        **changes,
    }


def document(*problems, **changes):
    environment = {
        "gpu": "NVIDIA H100",
        "cudnn": "9.19.0",
        "cuda_driver": "13.0",
        "cydnn": "0.1.0",
        "python": "3.12.3",
        "date": "2026-01-02T03:04:05+00:00",
        "reference_device": False,
        "options": {"workspace_limit": None, "deterministic": False, "cold": False, "check": False},
        "ceilings": {"bytes_per_second": 3e12, "flops_per_second": {"float16": 7e14}},
    }
    return {"format_version": 1, "environment": environment | changes, "problems": list(problems)}


def varied():
    """One problem of each outcome. The first has a winner that neither cuDNN's choice is."""
    rows = (
        candidate(10, 1, heuristic_rank=1, workspace=1 << 20),
        candidate(15, 2, heuristic_rank=0, workspace=2 << 20),
        candidate(20, 3, heuristic_rank=2),
        refused(),
    )
    return document(
        problem(1, *rows, find=2, count=3),
        problem(2, candidate(100), saved=True),
        problem(3),
        listed(4),
    )


def reports(content, detailed=True):
    """The text of an 80-column terminal, the page's text, and the rows of the CSV."""
    run = run_from(content)
    with mock.patch.dict(os.environ, COLUMNS="80"):
        screen = terminal.report(run, detailed, 1)
    assert max(map(len, screen.splitlines())) <= 80
    page = unescape(re.sub("<style>.*</style>|<[^>]*>", " ", html.page(run), flags=re.S))
    rows = list(csv.DictReader(spreadsheet.csv_text(run).splitlines()))
    return (
        " ".join(screen.split()),
        " ".join(page.split()).replace("\N{MULTIPLICATION SIGN}", "x"),
        rows,
    )


def legacy(gpu, host, **changes):
    """An algorithm, which ranks by the larger of these two times in µs."""
    return candidate(gpu, name="FFT", choice=refused()["choice"], host_time=host / 1e6, **changes)

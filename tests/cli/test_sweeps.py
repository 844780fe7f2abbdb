"""Alternatives stand side by side, and are never added up."""

import json

import pytest

from cydnn.cli import main
from cydnn.cli.documents import run_from
from cydnn.cli.reports import sweeps
from support.results import candidate, document, problem, reports

SMALL = "--input 2x8x9x9 --filter 4x8x3x3"


def half_and_single(*second):
    return document(
        problem(1, candidate(10), count=3),
        problem(1, candidate(25), count=3, dtype="float32"),
        problem(2, candidate(70)),
        problem(2, *second, dtype="float32"),
    )


def test_each_variant_has_its_own_total():
    screen, page, _ = reports(half_and_single(candidate(125)))
    assert "3 10.0 25.0 layer1" in screen
    assert "100.0 200.0 total, weighted by count 1.00 2.00 over the first" in screen
    assert "4 100.0 80.0 total of float16 4 200.0 40.0 total of float32" in screen
    assert "float16 100.0 µs" in page and "float32 200.0 µs" in page
    assert "3 25.0 80.0 37.5%" in page  # its share of its own variant
    assert "300.0" not in screen + page


def test_a_variant_gains_nothing_by_failing():
    screen = reports(half_and_single())[0]
    assert "70.0 FAILED layer2" in screen
    assert "0 1 problems not in it 1.00 2.50 over the first, in the 1 that all ran" in screen


@pytest.mark.parametrize(
    ("flags", "names", "rows"),
    [
        ("resnet50 --dtype fp16,fp32", ["float16", "float32"], 23),
        (f"{SMALL} --dtype fp16,fp64 --format NCHW,NHWC --direction all",
         ["float16 NCHW", "float16 NHWC", "float64 NCHW", "float64 NHWC"], 3),
        (f"{SMALL} --math-type default,fma", ["default", "fma"], 1),
        (f"{SMALL} --m 4 --n 4 --k 4 --norm layer,batch --format NCHW,NHWC", ["NCHW", "NHWC"], 4),
        (f"{SMALL} --dtype fp16,fp32 --filter-format NCHW,NHWC", ["float16", "float32"], 2),
        ("--m 16 --n 16 --k 16 --dtype bf16,fp8,int8", ["bfloat16", "float8_e4m3fn", "int8"], 1),
    ],
)  # fmt: skip
def test_the_flags_lists_are_found_again_in_the_results(flags, names, rows, capsys):
    assert main(["bench", *flags.split(), "--list", "--json", "-"]) == 0
    sweep = sweeps.among(run_from(json.loads(capsys.readouterr().out)).results)
    assert (list(sweep.totals), len(sweep.rows)) == (names, rows)


@pytest.mark.parametrize(
    "problems",
    [
        [problem(1), problem(2)],
        [problem(1), problem(2, dtype="float32")],
        [problem(1), problem(1, dtype="float32"), problem(2)],
        [problem(1), problem(1, dtype="float32", count=2)],
        [problem(1, candidate(used=1)), problem(1, candidate(used=1), dtype="float32")],
    ],
    ids=["one type", "mixed", "partly twice", "other counts", "a program ran both"],
)
def test_a_model_of_mixed_types_is_no_sweep(problems):
    assert sweeps.among(run_from(document(*problems)).results) is None

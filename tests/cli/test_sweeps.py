"""Alternatives stand side by side, and are never added up."""

import json

import pytest

from cydnn.cli import documents, main
from cydnn.cli.documents import run_from
from cydnn.cli.reports import gains, sweeps
from cydnn.cli.values import InputError
from support.logs import executions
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


@pytest.fixture
def bench(tmp_path):
    """Runs on the reference device, and gives the run that was saved."""

    def run_of(flags, content=None):
        saved, source = tmp_path / "run.json", tmp_path / "source"
        words = ["bench", *flags.split(), "--device", "cpu", "--no-find", "--json", str(saved)]
        if content is not None:
            source.write_bytes(content)
            words.append(str(source))
        assert main(words) == 0
        return documents.load(str(saved))

    return run_of


def counted_inputs(run):
    totals = sweeps.of(run).totals
    return {name: {x.fields["input"]: x.count for x in total.results} for name, total in totals.items()}


def test_each_batch_has_its_own_total(bench, capsys):
    run = bench("--batch 1,3 --dtype fp16,fp32", b"c,h,w,k,r,s,count\n4,6,6,2,3,3,5\n4,8,8,2,3,3,2\n")
    assert counted_inputs(run) == {
        f"batch={n} {dtype}": {(n, 4, 6, 6): 5, (n, 4, 8, 8): 2}
        for n in (1, 3)
        for dtype in ("float16", "float32")
    }
    assert "total of batch=3 float16" in capsys.readouterr().out


def test_a_models_layer_at_one_size_may_be_another_at_the_next(bench):
    onnx = pytest.importorskip("onnx")
    helper, kind = onnx.helper, onnx.TensorProto.FLOAT
    nodes = [helper.make_node("Conv", [x, "w"], [y], strides=[2, 2]) for x, y in ("xh", "hy")]
    x = helper.make_tensor_value_info("x", kind, [1, 2, "side", "side"])
    y = helper.make_tensor_value_info("y", kind, None)
    w = helper.make_tensor("w", kind, (2, 2, 2, 2), [0] * 16)
    model = helper.make_model(helper.make_graph(nodes, "graph", [x], [y], [w])).SerializeToString()
    run = bench("--size side=8,16", model)
    assert counted_inputs(run) == {
        "side=8": {(1, 2, 8, 8): 1, (1, 2, 4, 4): 1},
        "side=16": {(1, 2, 16, 16): 1, (1, 2, 8, 8): 1},
    }
    assert [[x.fields["input"][2] for x in row] for row in sweeps.of(run).rows] == [[8, 16], [4, 8]]


def test_a_programs_calls_count_once_in_a_sweep_of_its_log(bench):
    log = executions("legacy")[1] * 3
    run = bench("--format NHWC,NCHW", log)
    sweep = sweeps.of(run)
    assert {name: total.count for name, total in sweep.totals.items()} == {"NHWC": 3, "NCHW": 3}
    told = " ".join(gains.among(run.results, sweep).sentences())
    assert "In 3 calls" in told and "variant NCHW" in told and "Counted apart" not in told


def test_a_list_that_touches_no_problem_makes_no_sweep(bench):
    assert sweeps.of(bench("--m 4 --n 4 --k 4,8 --format NCHW,NHWC")) is None


def sized(*layers):
    content = document(problem(1, candidate(10)), problem(2, candidate(30), count=3))
    layers = [{"calls": calls, "problems": problems} for calls, problems in layers]
    return content | {"variants": {"names": ["<b>=1", "b=2"], "layers": layers}}


def test_a_variant_may_lack_a_layer_and_share_a_problem():
    screen, page, _ = reports(sized((1, [0, 1]), (2, [None, 1])))
    assert "10.0 90.0 total, weighted by count 1 0 problems not in it 1.00 3.00 over" in screen
    assert "<b>=1 10.0 µs" in page and "b=2 90.0 µs" in page


def test_compare_has_a_total_for_each_size(tmp_path, capsys):
    path = tmp_path / "run.json"
    path.write_text(json.dumps(sized((1, [0, 1]))))
    assert main(["compare", str(path), str(path)]) == 0
    assert "30.0 30.0 +0.0% b=2: 1 timed in both" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("problems", [[0], [0, 2], [0, -1], [0, True], [None, None], "01"])
def test_variants_that_do_not_fit_the_problems_are_refused(problems):
    with pytest.raises(InputError, match=r"variants.layers\[0\].problems must be"):
        run_from(sized((1, problems)))

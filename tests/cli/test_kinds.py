"""Every kind goes through all of the command, and so does one that is added to the table alone."""

import csv
import html
import json
import shlex

import pytest
from cli import kinds_page

import cydnn
from cydnn.cli import main
from cydnn.cli.kinds import KINDS
from cydnn.cli.reports import spreadsheet
from cydnn.cli.results import OUTCOME
from support import python
from support.toy_kinds import GATE, GateProblem

TOYS = {"gate": GATE}
LAYER = {"input": [2, 8, 9, 9], "filter": [8, 8, 3, 3]}
# A new kind needs a sample: fields that are not the default, as the JSON has them.
SAMPLES = {
    "convolution": LAYER | {"padding": [0, 2], "format": "NHWC", "filter_format": "NCHW"},
    "rnn": {"cell": "gru", "hidden_size": 8, "steps": 3, "batch": 2, "bidirectional": True},
    "gemm": {"m": 8, "n": 16, "k": 24, "transpose": "NT", "batch": 2},
    "attention": {"heads": 4, "queries": 9, "head_size": 8, "batch": 2, "causal": "bottom_right"}
    | {"keys": 12, "key_heads": 2, "window": 5, "order": "BSHD"},
    "normalization": {"norm": "group", "input": [2, 6, 3, 3], "groups": 3, "format": "NHWC"}
    | {"epsilon": 0.25, "bias": False},
    "gate": {"input": [2, 3, 4, 8], "window": 5, "factor": -1.23456789e-05, "bias": True},
    "fused_convolution": LAYER | {"stride": [2, 2], "activation": "elu", "coef": 0.5, "residual": True},
}


@pytest.fixture(autouse=True)
def _with_toys(monkeypatch, tmp_path):
    for name, kind in TOYS.items():
        monkeypatch.setitem(KINDS, name, kind)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")


@pytest.fixture(params=[*KINDS, *TOYS])
def kind(request):
    return KINDS[request.param]


@pytest.fixture
def command(capsys):
    """Runs the command, which must end well, and gives its output and its errors."""

    def run(*arguments):
        status, (output, errors) = main(list(arguments)), capsys.readouterr()
        assert status == 0, output + errors
        return output, errors

    return run


@pytest.fixture
def listed(command):
    def run(*arguments):
        output, errors = command("bench", *arguments, "--list", "--json", "-")
        assert errors == ""
        return json.loads(output)["problems"]

    return run


def as_text(value):
    return "x".join(map(str, value)) if isinstance(value, list) else str(value)


def flags_of(kind):
    """The sample as flags. An RNN's --bias takes a word, so that another kind's takes one too."""
    return [
        f"--{name.replace('_', '-')}"
        + ("" if value is True and name != "bias" else f"={as_text(value)}")
        for name, value in SAMPLES[kind.name].items()
    ]


def without_outcomes(records):
    return [{key: value for key, value in record.items() if key not in OUTCOME} for record in records]


def test_flags_a_table_and_json_give_the_same_problem_without_naming_its_kind(kind, listed, tmp_path):
    sample = SAMPLES[kind.name]
    (record,) = listed(*flags_of(kind))
    assert record["kind"] == kind.name
    assert sample.items() <= record.items()
    (tmp_path / "a.json").write_text(json.dumps([sample]))
    if kind.needs_kind_column:
        sample = {"kind": kind.name} | sample
    (tmp_path / "a.csv").write_text(f"{','.join(sample)}\n{','.join(map(as_text, sample.values()))}\n")
    assert listed("a.json") == listed("a.csv") == [record]


def test_a_table_that_lists_its_layers_activations_is_still_of_plain_convolutions(command, tmp_path):
    (tmp_path / "a.csv").write_text(
        "n,c,h,w,k,kernel,activation\n1,8,8,8,8,3,leaky\n1,8,8,8,8,1,relu\n"
    )
    output, errors = command("bench", "a.csv", "--list", "--json", "-")
    assert [record["kind"] for record in json.loads(output)["problems"]] == ["convolution"] * 2
    assert "ignored columns: 'activation'" in errors


def test_no_field_has_the_name_of_another_key_or_column(kind):
    taken = {"kind", "name", *OUTCOME, *spreadsheet.RESULTS} - {"math_type"}
    assert taken.isdisjoint(kind.fields)
    assert set(kind.marks) <= kind.fields.keys()


def test_a_kind_is_searched_cached_reported_compared_and_emitted(kind, command, listed, tmp_path):
    problem = [*flags_of(kind), "--direction", "all"]
    options = ["--device", "cpu", "--check", "--cache", "cache.json"]
    outputs = ["--json", "a.json", "--csv", "a.csv", "--html", "a.html", "--emit", "python"]
    script, screen = command("bench", *problem, *options, *outputs)
    records = json.loads((tmp_path / "a.json").read_text())["problems"]
    assert len(records) == (len(kind.directions) or 1)
    assert without_outcomes(records) == listed("a.json") == listed("a.csv") == listed(*problem)

    web_page = html.unescape((tmp_path / "a.html").read_text())
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert len(rows) == sum(len(record["candidates"]) for record in records)
    assert max(len(line) for line in screen.splitlines() if "$ cydnn" not in line) <= 80
    for record in records:
        assert record["candidates"][0]["error"] < 1e-2
        assert listed(*shlex.split(record["command"])[2:]) == without_outcomes([record])
        for report in web_page, " ".join(screen.split()):
            assert record["title"] in report
            assert record["candidates"][0]["name"] in report
            assert ("TFLOP/s" if record["flops"] else "GB/s") in report

    public = "import cydnn, support.toy_kinds as toys; cydnn.GateProblem = toys.GateProblem\n"
    ran = python("-c", public + script)
    assert (ran.returncode, ran.stderr) == (0, "")
    for record, line in zip(records, ran.stdout.splitlines(), strict=True):
        assert f"{record['title']} by {record['candidates'][0]['name']}" in line

    cydnn.forget_searches()
    command("bench", *problem, *options, "--json", "b.json")
    again = json.loads((tmp_path / "b.json").read_text())["problems"]
    assert [(r["saved"], r["candidates"][0]) for r in again] == [
        (True, r["candidates"][0]) for r in records
    ]
    assert f"0 slower, 0 faster, {len(records)} within" in command("compare", "a.json", "b.json")[0]

    again[0]["candidates"][0]["gpu_time"] += 1
    slower = json.loads((tmp_path / "b.json").read_text()) | {"problems": again}
    (tmp_path / "b.json").write_text(json.dumps(slower))
    assert "Slower (1)" in command("compare", "a.json", "b.json")[0]


def test_all_kinds_share_one_run_and_its_reports(command, listed, tmp_path):
    (tmp_path / "all.json").write_text(json.dumps([SAMPLES[name] for name in KINDS]))
    outputs = ["--csv", "a.csv", "--html", "a.html"]
    screen, _ = command("bench", "all.json", "--direction", "all", "--device", "cpu", *outputs)
    assert "bwd 2x3x4x8 w5 factor -1.23456789e-05 bias" in " ".join(screen.split())
    assert "TFLOP/s GB/s" in " ".join(screen.split())
    assert "Roofline" in (tmp_path / "a.html").read_text()
    assert listed("a.csv") == listed("all.json", "--direction", "all")


def test_a_gradient_means_the_one_that_each_kind_has(listed, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([SAMPLES[k] for k in ("convolution", "rnn", "gate")]))
    found = [record["direction"] for record in listed("a.json", "--direction", "backward")]
    assert found == ["backward_data", "backward_filter", "training", "backward"]


@pytest.mark.parametrize(
    "fields",
    [
        {
            "dtype": "float8_e5m2",
            "b_dtype": "float8_e4m3fn",
            "scale_a": "row",
            "fast_accumulation": True,
        },
        {
            "dtype": "int8",
            "out_dtype": "float16",
            "scale_b": "column",
            "bias": True,
            "activation": "gelu",
        },
    ],
    ids=["fp8", "int8"],
)
def test_a_narrow_gemm_goes_through_the_command(fields, command, listed, tmp_path, monkeypatch):
    monkeypatch.setitem(SAMPLES, "gemm", SAMPLES["gemm"] | fields)
    test_flags_a_table_and_json_give_the_same_problem_without_naming_its_kind(
        KINDS["gemm"], listed, tmp_path
    )
    outputs = ["--json", "b.json", "--csv", "b.csv", "--html", "b.html", "--emit", "python"]
    script, _ = command("bench", "a.json", "--direction", "all", "--device", "cpu", "--check", *outputs)
    records = json.loads((tmp_path / "b.json").read_text())["problems"]
    assert listed("b.csv") == without_outcomes(records)
    assert [record.get("bias") for record in records] == [fields.get("bias"), None, None]
    for record in records:
        assert record["candidates"][0]["error"] < 1e-2
        assert listed(*shlex.split(record["command"])[2:]) == without_outcomes([record])
    exec(script, {})


def test_a_flag_that_no_kind_can_use_is_refused_by_the_nearest_kind(capsys):
    assert main(["bench", "--input", "2x3x4x8", "--factor", "2", "--list"]) == 2
    assert "--factor describes a gate, which also needs --window" in capsys.readouterr().err


def test_a_search_with_no_flops_prints_its_speed_in_bytes(cpu_handle):
    heading = str(GateProblem.of((2, 3, 4, 8), 1).search(cpu_handle)).splitlines()[1]
    assert heading.split() == "# GPU µs ± host µs GB/s workspace det math way notes".split()  # noqa: SIM905


def test_the_manuals_table_is_current(monkeypatch):
    for name in TOYS:
        monkeypatch.delitem(KINDS, name)
    assert kinds_page.PAGE.read_text(encoding="utf-8") == kinds_page.current(), kinds_page.__doc__

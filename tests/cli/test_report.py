import csv
import gzip
import json
from pathlib import Path

import pytest

from cydnn.cli import main
from support import python
from support.results import listed, varied

H200 = Path(__file__).parents[1] / "released" / "stored" / "bench-1-convolution.json.gz"


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())


def test_a_later_report_is_the_one_that_the_run_gave(command):
    problems = "--input 2x8x9x9 --filter 4x8x3x3 --stride 1,2 --device cpu".split()  # noqa: SIM905
    first = command("bench", *problems, "--json", "a.json", "--csv", "a.csv", "--html", "a.html")
    assert command("report", "a.json", "--csv", "b.csv", "--html", "b.html") == first
    for suffix in "csv", "html":
        assert Path(f"b.{suffix}").read_text() == Path(f"a.{suffix}").read_text()
    command("bench", *problems, "--json", "alone.json")
    assert "Roofline" in command("report", "alone.json", "--html", "-")[1]


def test_another_machines_results_need_no_gpu():
    result = python("-m", "cydnn", "report", H200, "--csv", "-", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0
    (problem,) = json.loads(gzip.decompress(H200.read_bytes()))["problems"]
    assert len(list(csv.DictReader(result.stdout.splitlines()))) == len(problem["candidates"])
    assert "Measured on NVIDIA H200" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.json"], "cannot be read"),
        (["list.json"], "it has no results"),
        (["a.json", "--html", "./a.json"], "would overwrite an input"),
        (["a.json", "--html", "-", "--csv", "-"], "cannot use standard output"),
    ],
)
def test_bad_input_names_its_cause_and_harms_nothing(command, arguments, words):
    Path("a.json").write_text(json.dumps(varied()))
    Path("list.json").write_text(json.dumps({"format_version": 1, "problems": [listed()]}))
    status, output, errors = command("report", *arguments)
    assert (status, output) == (2, "")
    assert words in errors
    assert json.loads(Path("a.json").read_text()) == varied()

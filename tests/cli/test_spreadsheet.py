import csv
import io

import pytest

from cydnn.cli.documents import run_from
from cydnn.cli.reports.spreadsheet import csv_text
from support.results import candidate, document, listed, problem, varied


def rows(content):
    return list(csv.DictReader(io.StringIO(csv_text(run_from(content)))))


def test_each_candidate_has_a_row_and_so_has_a_problem_without_any():
    assert [(row["name"], row["status"], row["rank"], row["reason"]) for row in rows(varied())] == [
        ("layer1", "ok", "1", ""),
        ("layer1", "ok", "2", ""),
        ("layer1", "ok", "3", ""),
        ("layer1", "refused", "", "it is not supported"),
        ("layer2", "ok", "1", ""),
        ("layer3", "failed", "", "out of memory"),
        ("layer4", "not run", "", ""),
    ]


def test_shapes_are_text_and_times_are_microseconds():
    expected = {"input": "1x64x56x56", "gpu_time_us": "10", "spread_us": "0.01", "tflops": "200"}
    expected |= {"workspace_bytes": "1048576", "count": "3", "device": "NVIDIA H100"}
    assert expected.items() <= rows(varied())[0].items()


def test_cudnns_choices_are_marked_and_every_rank_counts_from_one():
    choices = [(row["heuristic_rank"], row["find_winner"]) for row in rows(varied())[:3]]
    assert choices == [("2", "no"), ("1", "no"), ("3", "yes")]


def test_kinds_of_problem_share_one_header():
    rnn = {"kind": "rnn", "name": "", "cell": "lstm", "bidirectional": True, "count": 1}
    first, second = rows({"format_version": 1, "problems": [listed(), rnn]})
    assert (first["cell"], second["input"], second["bidirectional"]) == ("", "", "yes")


def test_a_problems_math_type_does_not_hide_a_candidates():
    (row,) = rows(document(problem(1, candidate(), math_type="allow_conversion")))
    assert (row["allowed_math_type"], row["math_type"]) == ("allow_conversion", "tensor_op")


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        *((name, f"'{name}") for name in ("=1+1", "+1", "-1", "@SUM(A1)", "  =1")),
        ("a;=1", "a;'=1"),
        ("\t=1\r\n", r"\t=1\r\n"),
        ('conv-1, "größe"', 'conv-1, "größe"'),
    ],
)
def test_users_text_stays_text(name, cell):
    (row,) = rows(document(problem(name=name, failure=name)))
    assert row["name"] == row["reason"] == cell

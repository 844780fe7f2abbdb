"""Where a rewrite or a kernel of ours wins, every report has cuDNN's own best beside it."""

import csv
import re

import pytest

import cydnn
from cydnn.cli.documents import run_from
from cydnn.cli.reports import html, spreadsheet, terminal
from cydnn.tuning import winners
from support.results import candidate, document, ours, problem, varied

ENGINE = cydnn.Engine(62, ((2, 0), (13, 1), (18, 0), (25, 1), (27, 1), (28, 2)))
REWRITTEN, KERNEL = (
    cydnn.Rewritten("space-to-depth", ENGINE),
    cydnn.OwnKernel("depthwise", (("tile", 4),)),
)


def reports(content):
    """The terminal's text, the page's text, and the rows of the CSV."""
    run = run_from(content)
    screen, page = (
        terminal.report(run, True, 1),
        re.sub("<style>.*</style>|<[^>]*>", " ", html.page(run), flags=re.S),
    )
    assert max(map(len, screen.splitlines())) <= 80
    rows = list(csv.DictReader(spreadsheet.csv_text(run).splitlines()))
    return (
        " ".join(screen.split()),
        " ".join(page.split()).replace("\N{MULTIPLICATION SIGN}", "x"),
        rows,
    )


@pytest.fixture(autouse=True)
def _narrow(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


@pytest.mark.parametrize("choice", [REWRITTEN, KERNEL, cydnn.Repacked("NHWC", KERNEL)], ids=str)
def test_cudnns_best_stands_beside_a_winner_of_ours(choice):
    runner_up = ours(11, KERNEL._replace(knobs=())) | {"heuristic_rank": 1}
    won = problem(1, ours(10, choice), runner_up, candidate(25, 7, heuristic_rank=2), candidate(30, 8))
    screen, page, rows = reports(document(won, problem(2, candidate(20, heuristic_rank=0))))
    assert choice._brief() in screen
    assert "The heuristic chose the winner cuDNN's own best is number 3, at 2.50x" in screen
    assert re.search(r" 3 25\.0 [^#]* engine 7 ", screen)
    assert "1.00 2.50 layer1" in screen and "1.00 1.50 total" in screen
    assert "cuDNN 2.50x #3 engine 7" in page
    assert [(row["cudnn_best_way"], row["cudnn_best_us"]) for row in (rows[0], rows[-1])] == [
        ("engine 7", "25"),
        ("", ""),
    ]


def test_nothing_is_said_of_it_where_cudnn_wins():
    screen, page, rows = reports(varied())
    assert "own best" not in screen + page
    assert not any(row["cudnn_best_way"] for row in rows)


def test_a_saved_search_keeps_cudnns_best_beside_a_winner_of_ours():
    rows = [ours(10, KERNEL), ours(20, KERNEL), candidate(90), candidate(95)]
    kept = winners.frontier([cydnn.Candidate._from_record(row) for row in rows])
    assert [row.gpu_time for row in kept] == [rows[0]["gpu_time"], rows[2]["gpu_time"]]

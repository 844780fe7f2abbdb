"""What every report says of a winner, and what it sets beside it."""

import re

import pytest

import cydnn
from cydnn.tuning import winners
from support.results import candidate, document, legacy, ours, problem, reports, varied

ENGINE = cydnn.Engine(62, ((2, 0), (13, 1), (18, 0), (25, 1), (27, 1), (28, 2)))
REWRITTEN, KERNEL = (
    cydnn.Rewritten("space-to-depth", ENGINE),
    cydnn.OwnKernel("depthwise", (("tile", 4),)),
)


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


def test_knobs_have_their_names_and_the_csv_keeps_their_numbers_too():
    screen, page, rows = reports(document(problem(1, candidate(choice=ENGINE._record()))))
    knobs = "tile_size=0 tilek=1 idx_mode=0 workspace=1 tile_cga_m=1 tile_cga_n=2"
    assert f"Winner: engine 62 {knobs}" in screen
    assert "e62:tile_size,tilek,idx_mode,workspace,tile_cga_m,tile_cga_n" in screen
    assert f"engine 62 {knobs}" in page
    assert (rows[0]["way"], rows[0]["way_knobs"]) == (str(ENGINE), knobs)


def test_a_headline_time_is_the_one_that_ranks_and_says_so():
    screen, page, rows = reports(
        document(problem(1, legacy(10, 70), count=2), problem(2, candidate(5)))
    )
    assert "2 70.0 10.0 200 layer1" in screen and "3 145.0 25.0 240 total" in screen
    assert "total time 145.0 µs 3 calls, with host time; 25.0 µs on the GPU" in page
    assert "NHWC 70.0 µs Winner 70.0 µs with host time; 10.0 µs on the GPU" in page
    assert "FFT (tensor_op): 70.0 µs" in page  # its dot in the chart
    assert (rows[0]["rank_time_us"], rows[0]["gpu_time_us"]) == ("70", "10")


def test_the_top_of_the_page_agrees_with_the_summarys_total():
    slow = problem(1, candidate(10), candidate(40, 2, heuristic_rank=0), count=2)
    screen, page, _ = reports(document(slow, problem(2, candidate(80, heuristic_rank=0))))
    assert "no search 1.60x" in page and "60.0 1.60x" in page and "1.60 total" in screen


def test_a_winner_that_is_not_the_fastest_says_why():
    fastest = candidate(9.95, 2, notes=["nondeterministic"])
    for text in reports(document(problem(1, candidate(10), fastest)))[:2]:
        assert "It ties with number 2, and is deterministic" in text


def test_a_winners_kernels_are_in_every_report():
    screen, page, rows = reports(document(problem(1, candidate(kernels=["memset", "void f<[b]>()"]))))
    assert "Kernel: memset Kernel: void f<[b]>()" in screen
    assert "kernels memset void f<[b]>()" in page
    assert rows[0]["kernel_names"] == "memset | void f<[b]>()"


def test_a_peers_total_needs_all_problems_and_its_ratio_covers_those_that_it_ran():
    peer = {"library": "torch", "version": "2", "gpu_time": 25e-6, "host_time": None, "refusal": None}
    timed = problem(1, candidate(10, peer=peer), count=2)
    other = problem(2, candidate(80, peer=peer | {"gpu_time": 100e-6}))
    assert "3 100.0 60.0 150.0 1.50 total" in reports(document(timed, other))[0]
    assert "3 100.0 60.0 - 2.50 total" in reports(document(timed, problem(2, candidate(80))))[0]


def test_nothing_is_said_of_it_where_cudnn_wins():
    screen, page, rows = reports(varied())
    assert "own best" not in screen + page
    assert not any(row["cudnn_best_way"] for row in rows)


def test_a_saved_search_keeps_cudnns_best_beside_a_winner_of_ours():
    rows = [ours(10, KERNEL), ours(20, KERNEL), candidate(90), candidate(95)]
    kept = winners.frontier([cydnn.Candidate._from_record(row) for row in rows])
    assert [row.gpu_time for row in kept] == [rows[0]["gpu_time"], rows[2]["gpu_time"]]

"""How candidates are ordered, named and laid out."""

import pytest

import cydnn
from cydnn import capi
from cydnn.tuning import race
from cydnn.tuning.candidates import best_first
from cydnn.tuning.choices import spelled_out
from cydnn.tuning.tables import text_table

LEGACY = cydnn.Algorithm(capi.CUDNN_CONVOLUTION_FWD_ALGO_GEMM, capi.CUDNN_DEFAULT_MATH)


def row(time, workspace=0, repeats=True, host=None):
    """An engine, or with a host time, a legacy algorithm."""
    choice, notes = LEGACY if host else cydnn.Engine(1), () if repeats else ("nondeterministic",)
    return cydnn.Candidate(choice, capi.CUDNN_DEFAULT_MATH, notes, workspace, time, 0, host)


@pytest.mark.parametrize(
    ("rows", "order"),
    [
        ([row(100, repeats=False), row(100.9, workspace=64)], [1, 0]),
        ([row(100, repeats=False), row(101.1)], [0, 1]),
        ([row(100, 64), row(100.2, 32), row(100.5), row(101.2)], [2, 0, 1, 3]),
        ([row(100.5), row(100)], [1, 0]),
        ([row(5, repeats=False, host=12), row(5, host=13)], [1, 0]),
        ([row(5, repeats=False, host=12), row(5, host=14)], [0, 1]),
        ([row(5, repeats=False, host=12), row(6, host=12.1)], [0, 1]),
    ],
)
def test_among_ties_the_deterministic_and_then_the_leanest_wins(rows, order):
    assert best_first(rows) == [rows[index] for index in order]


def test_a_search_breaks_its_ties(cpu_handle, monkeypatch):
    rows = [row(100, repeats=False), row(100.5)]
    monkeypatch.setattr(race._Race, "final", lambda self: rows)
    results = cydnn.ConvolutionProblem.of((1, 2, 4, 4), (2, 2, 3, 3)).search(cpu_handle)
    assert [each.gpu_time for each in results[:2]] == [100.5, 100]


def test_people_see_knobs_by_name_and_files_by_number():
    knobs = (capi.CUDNN_KNOB_TYPE_TILE_SIZE, 7), (capi.CUDNN_KNOB_TYPE_COUNTS, 1)
    choice = cydnn.Rewritten("space-to-depth", cydnn.Engine(62, tuple((int(k), n) for k, n in knobs)))
    unknown = f"k{int(capi.CUDNN_KNOB_TYPE_COUNTS)}=1"
    assert spelled_out(choice) == f"engine 62 tile_size=7 {unknown} after space-to-depth"
    record = cydnn.Candidate(choice, capi.CUDNN_DEFAULT_MATH)._record()
    assert record["name"] == f"engine 62 k2=7 {unknown} after space-to-depth"


def test_a_table_aligns_wide_letters_wraps_its_text_and_reads_no_markup(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    lines = [("n", "who", "text"), ("1,000", "層", "[red]:smile: one two three four")]
    assert text_table(lines, 30, left=[1]) == [
        "    n who text",
        "1,000 層  [red]:smile: one two",
        "          three four",
    ]


def test_no_number_is_cut_to_fit():
    assert text_table([("1" * 30, "2" * 30, "way")], 40) == [f"{'1' * 30} {'2' * 30} way"]

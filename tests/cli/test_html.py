import re
from xml.etree import ElementTree

import pytest

from cydnn.cli.documents import run_from
from cydnn.cli.reports import figures, html
from cydnn.cli.reports.charts import Axis
from support.results import candidate, document, listed, problem, refused, varied


def parsed(content):
    """The page as a tree. It is XML but for its void elements, so one left open fails here."""
    page = html.page(run_from(content)).removeprefix("<!doctype html>\n")
    return ElementTree.fromstring(re.sub("(<(?:meta|input)[^>]*)>", r"\1/>", page))


def text(element):
    return " ".join(" ".join(element.itertext()).split()).replace("\N{MULTIPLICATION SIGN}", "x")


def part(root, id):
    return root.find(f".//*[@id='{id}']")


def position(element, *names):
    return [float(element.get(name).removesuffix("%")) for name in names]


def test_the_page_needs_nothing_else_and_its_links_lead_somewhere():
    root = parsed(varied())
    links = {element.get("href") for element in root.iterfind(".//*[@href]")}
    assert links == {f"#{element.get('id')}" for element in root.iterfind(".//*[@id]")}
    assert not re.search(r"<script|<link|src=|url\(|@import|https?:", html.page(run_from(varied())))


def test_the_summary_has_each_outcome_and_a_total_weighted_by_count():
    _, first, saved, failed, waiting, total = map(text, part(parsed(varied()), "summary").iter("tr"))
    assert first.endswith("3 10.0 200 23.1% 1.0 MiB 1.50x #2 2.00x #3 engine 1")
    assert "100.0 20.0 76.9%" in saved
    assert failed.endswith("Failed: out of memory")
    assert waiting.endswith("Not run")
    assert total.endswith("4 130.0 61.5 1.50x 2.00x")


def test_the_total_weights_cudnns_choices_by_time_and_count():
    slow = problem(1, candidate(10), candidate(40, 2, heuristic_rank=0), count=2)
    content = document(slow, problem(2, candidate(80, heuristic_rank=0)))
    assert text(parsed(content).find(".//tfoot")).endswith("3 100.0 60.0 1.60x")


def test_a_spread_too_small_for_microseconds_still_shows():
    section = part(parsed(document(problem(1, candidate(10, spread=3e-8)))), "problem-1")
    assert " 10.0 0.3% " in text(section.find(".//tbody/tr"))


def test_what_all_layers_share_is_said_once():
    section = part(
        parsed(document(*(problem(n, candidate(), name="") for n in (1, 2)))), "time-by-layer"
    )
    assert text(section.find("p")).endswith("All are forward, float16, NHWC.")
    assert section.find(".//ol/li/a").text == "1x64x56x56 * 128x64x3x3 padding 1 stride 2"


def test_a_problem_shows_its_candidates_refusals_and_command():
    section = part(parsed(varied()), "problem-1")
    ways = [text(row[-2]) for row in section.findall(".//tbody/tr")]
    assert ways == ["engine 1", "engine 2 Heuristic", "engine 3 Find"]
    assert "1 refused it is not supported FFT (tensor_op)" in text(section)
    assert text(section.find("pre")) == varied()["problems"][0]["command"]


def test_a_saved_search_claims_no_ranks():
    section = part(parsed(document(problem(1, candidate(heuristic_rank=0), saved=True))), "problem-1")
    assert "saved earlier" in text(section)
    assert "#1" not in text(section)


@pytest.mark.parametrize(("most", "shown"), [(1, 30), (0, 11)])
def test_slow_candidates_fold_away_but_cudnns_choices_never_do(monkeypatch, most, shown):
    monkeypatch.setattr(html, "MOST_IN_FULL", most)
    content = document(problem(1, *(candidate(10 + n, n) for n in range(30)), find=24))
    rows = part(parsed(content), "problem-1").findall(".//tbody/tr")
    assert len(rows) == shown
    assert [int(row[0].text) for row in rows if row.get("class") != "rest"] == [*range(1, 11), 25]


def test_the_front_has_what_no_smaller_workspace_beats_by_the_searchs_measure():
    legacy = candidate(1, 9, choice=refused()["choice"], host_time=50e-6)
    sizes = {10: 4096, 12: 8192, 15: 128, 20: 0, 21: 0}
    rows = [legacy, *(candidate(time, time, workspace=size) for time, size in sizes.items())]
    (result,) = run_from(document(problem(1, *rows))).results
    assert [row.choice.number for row in figures.pareto_front(result.timed)] == [20, 15, 10]


def test_a_layers_directions_share_a_bar_and_namesakes_are_told_apart():
    content = document(
        problem(1, candidate(20), dtype="float32"),
        problem(1, candidate(10)),
        problem(1, candidate(10), direction="backward_data", count=3),
    )
    longest, other = part(parsed(content), "time-by-layer").find("ol")
    assert (longest[0].text, other[0].text) == ("layer1 float16", "layer1 float32")
    assert [position(r, "x", "width") for r in longest.iter("rect")] == [[0, 25], [25, 75]]
    assert [position(r, "x", "width") for r in other.iter("rect")] == [[0, 50]]


def test_a_forward_pass_that_writes_statistics_shares_a_bar_with_its_backward_pass():
    content = document(
        problem(1, candidate(10), kind="attention", statistics=True),
        problem(1, candidate(30), kind="attention", direction="backward"),
    )
    (layer,) = part(parsed(content), "time-by-layer").find("ol")
    assert [position(r, "x", "width") for r in layer.iter("rect")] == [[0, 25], [25, 75]]


def test_a_winner_at_both_ceilings_sits_on_the_corner_of_the_roof():
    content = document(problem(1, candidate(1), flops=700_000_000, bytes=3_000_000))
    plot = part(parsed(content), "roofline").find(".//svg")
    slope, flat = plot.findall("line")
    dot = position(plot.find(".//circle"), "cx", "cy")
    assert dot == position(slope, "x2", "y2") == position(flat, "x1", "y1")
    assert position(slope, "y1")[0] > dot[1] == position(flat, "y2")[0]


@pytest.mark.parametrize("values", [[1], [4.4, 4.5], [4.4, 169], [0.003, 9e5], [1000, 1000]])
def test_an_axis_holds_its_values(values):
    for axis in Axis.decimal("", values), Axis.of_bytes("", [0, *(int(v) + 1 for v in values)]):
        shares = [axis.share(tick) for tick in axis.ticks]
        assert shares == sorted(set(shares))
        assert (shares[0], shares[-1]) == (0, pytest.approx(1))
        assert axis.ticks[0] <= min(values) <= max(values) <= axis.ticks[-1]


@pytest.mark.parametrize("reference", [False, True])
def test_the_reference_device_is_labelled(reference):
    assert ("not cuDNN's" in text(parsed(document(reference_device=reference)))) == reference


@pytest.mark.parametrize(
    "content",
    [document(), document(problem()), {"format_version": 1, "problems": [listed(1), listed(2)]}],
    ids=["empty", "failed", "listed"],
)
def test_with_no_times_there_are_no_charts(content):
    assert parsed(content).find(".//svg") is None


def test_users_text_stays_text():
    def filled(words):
        rows = candidate(choice={"kernel": words, "knobs": []}, notes=[words]), candidate(refusal=words)
        keys = "name", "title", "command", "dtype", "direction"
        first = problem(1, *rows, **dict.fromkeys(keys, words))
        return parsed(document(first, problem(2, failure=words), gpu=words, cudnn=words, date=words))

    words = """"'></title><script>&amp;\x1b\ud800"""
    odd, plain = filled(words), filled("plain")
    assert [(e.tag, e.keys()) for e in odd.iter()] == [(e.tag, e.keys()) for e in plain.iter()]
    assert odd.find(".//h1").text == """"'></title><script>&amp;\\x1b\\ud800"""

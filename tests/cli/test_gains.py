"""The reports of a program's own choices."""

from cydnn.cli.documents import run_from
from cydnn.cli.reports import gains
from support.results import candidate, document, legacy, problem, refused, reports, varied


def profile():
    """The own choices take 40 + 1,020 + 140 µs, and the winners in those calls 40 + 110 + 50."""
    return document(
        problem(1, candidate(10, used=4), count=4),
        problem(2, candidate(10), candidate(20, 2, used=1), candidate(100, 3, used=10), count=11),
        problem(3, candidate(50), candidate(140, 4, used=1), refused() | {"used": 2}, count=3),
        problem(4, candidate(999), count=5),  # its choice is unknown
        problem(5, count=7),  # it failed
    )


def test_a_report_opens_with_the_gain_and_where_most_of_it_is():
    screen, page, _ = reports(profile())
    answer = (
        "The winners would save 1.00 ms of GPU time, or 83.3%. In 16 calls, the program's own choices "
        "take 1.20 ms, and the winners 200.0 µs. Counted apart: 14 calls of 3 problems"
    )
    assert screen.startswith(f"Measured on NVIDIA H100, cuDNN 9.19.0 {answer}")
    assert (
        page.index("GPU time to gain 1.00 ms 83.3%")
        < page.index(answer)
        < page.index("weighted by count.")
    )
    for text in screen, page:
        assert "91% of the gain is in 1 of 5 problems" in text
        assert "11 1,020 110.0 910.0 91%" in text


def test_each_problem_has_its_own_choices_beside_the_winner():
    brief, page, _ = reports(profile(), detailed=False)
    assert "ran engine 3, engine 2 -> engine 1" in brief and "ran the winner, engine 1" in brief
    assert "9.27x engine 1 ran engine 3 ran engine 2" in page
    assert "Program 9.27x engine 3 10 calls engine 2 1 call" in page
    screen = reports(profile())[0]
    assert "In 10 calls the program ran engine 3: number 3, at 10.00x" in screen
    assert "In 2 calls the program ran FFT, which was not timed" in screen
    assert "6.00 total" in screen


def test_the_csv_adds_up_to_the_same_gain():
    rows = reports(profile())[2]
    assert sum(float(row["gain_us"] or 0) for row in rows) == 1000
    assert [row["used_calls"] for row in rows] == ["4", "", "1", "10", "", "1", "2", "", ""]
    assert list({row["name"]: row["untimed_calls"] for row in rows}.values()) == list("00257")


def test_the_leaders_are_few_and_the_largest_first():
    content = document(*(problem(n, candidate(10), candidate(10 + n, 2, used=1)) for n in range(1, 21)))
    leaders = gains.among(run_from(content).results).leaders
    assert [result.name for result in leaders] == [f"layer{n}" for n in (20, 19, 18, 17, 16)]


def test_a_choice_that_the_terms_refuse_may_be_faster_than_the_winner():
    own = candidate(8, 2, used=1, refusal="it is not deterministic")
    screen, page, rows = reports(document(problem(1, candidate(10), own)))
    assert "would save no GPU time" in screen
    assert "In 1 call the winners take 2.0 µs more GPU time, and won by the search's options" in screen
    assert "engine 2, which is not allowed to win, at 0.80x" in screen
    assert "to gain 0.0 µs" in page
    assert rows[1]["gain_us"] == "0"


def test_a_choice_that_lost_only_by_its_host_time_is_kept_and_cancels_no_gain():
    content = document(
        problem(1, candidate(10), legacy(4, 70, used=5), count=5),
        problem(2, candidate(20, used=2), candidate(30, 2, used=1), count=3),
    )
    screen, page, rows = reports(content)
    for text in screen, page:
        assert "would save 10.0 µs of GPU time, or 11.1%" in text
        assert "own choices take 90.0 µs, and the winners 110.0 µs" in text
        assert "In 5 calls the winners take 30.0 µs more GPU time, and won by host time" in text
        assert "1 30.0 20.0 10.0 100%" in text
    assert "ran FFT; no gain by engine 1" in screen
    assert "to gain 10.0 µs 11.1%" in page
    assert sum(float(row["gain_us"] or 0) for row in rows) == 10


def test_host_time_is_told_apart_from_the_gain():
    screen = reports(document(problem(1, candidate(10), legacy(12, 70, used=1))))[0]
    assert "would save 2.0 µs of GPU time" in screen
    assert "they take 70.0 µs and 10.0 µs" in screen


def test_with_no_timed_choice_there_is_no_figure():
    for text in reports(document(problem(1, candidate(), refused() | {"used": 1})))[:2]:
        assert "gain is not known" in text and "would save" not in text
        assert "The cause in 1 call: it is not supported." in text and "not timed" in text


def test_a_choice_with_no_time_is_not_said_to_be_beaten():
    screen = reports(document(problem(1, candidate(), refused() | {"used": 1}), problem(2)))[0]
    assert "ran FFT, not timed; engine 1 wins" in screen


def test_a_plain_benchmark_says_nothing_of_a_program():
    screen, page, rows = reports(varied())
    assert "program" not in (screen + page).lower()
    assert not any(row["untimed_calls"] for row in rows)

import argparse
import json

import pytest

from cydnn.cli import compare
from cydnn.cli.values import InputError
from support.results import candidate, document, legacy, listed, problem, varied


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """The status, and the output's paragraphs by their first lines, with runs of spaces made one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def run(before, after, *flags):
        for name, content in ("a.json", before), ("b.json", after):
            (tmp_path / name).write_text(json.dumps(content))
        parser = argparse.ArgumentParser()
        compare.add_arguments(parser)
        status = compare.run(parser.parse_args(["a.json", "b.json", *flags]))
        output = capsys.readouterr().out
        assert all(len(line) <= 80 and line.isprintable() for line in output.split("\n"))
        paragraphs = (paragraph.partition("\n") for paragraph in output.split("\n\n"))
        return status, {heading: " ".join(rest.split()) for heading, _, rest in paragraphs}

    return run


def taking(microseconds, **changes):
    return document(problem(1, candidate(microseconds, **changes)))


@pytest.mark.parametrize(
    ("after", "flags", "tally"),
    [
        (taking(104.9), [], "0 slower, 0 faster, 1 within"),
        (taking(105.1), [], "1 slower, 0 faster, 0 within"),
        (taking(95.1), [], "0 slower, 0 faster, 1 within"),
        (taking(94.9), [], "0 slower, 1 faster, 0 within"),
        (taking(110, spread=8e-6), [], "0 slower, 0 faster, 1 within"),
        (taking(110, spread=6e-6), [], "1 slower, 0 faster, 0 within"),
        (taking(110), ["--threshold", "12%"], "0 slower, 0 faster, 1 within"),
        (taking(104), ["--threshold", "2"], "1 slower, 0 faster, 0 within"),
    ],
)
def test_a_change_must_exceed_both_the_threshold_and_the_spreads(run, after, flags, tally):
    status, sections = run(taking(100, spread=3e-6), after, "--fail-on-regression", *flags)
    assert list(sections)[-1].startswith(tally)
    assert status == tally.startswith("1 slower")


@pytest.mark.parametrize("after", [taking(200), document(problem(1))], ids=["slower", "failed"])
def test_a_regression_fails_only_when_asked_to(run, after):
    assert run(taking(100), after)[0] == 0
    assert run(taking(100), after, "--fail-on-regression")[0] == 1


@pytest.mark.parametrize(
    ("after", "heading", "words"),
    [
        (legacy(10, 200), "Slower (1)", "100.0 200.0 +100.0%"),
        (legacy(10, 50), "Faster (1)", "100.0 50.0 -50.0%"),
        (legacy(20, 100), "Slower (1)", "10.0 20.0 +100.0%"),
        (candidate(12), "Faster (1)", "100.0 12.0 -88.0%"),
        (legacy(10, 108), "Total", "100.0 108.0 +8.0%"),
    ],
)
def test_host_time_counts_where_it_decides_the_rank(run, after, heading, words):
    before = document(problem(1, legacy(10, 100)))
    status, sections = run(before, document(problem(1, after)), "--fail-on-regression")
    assert words in sections[heading]
    assert status == heading.startswith("Slower")
    assert heading == "Total" or "with host time" in sections[heading]


def test_an_engines_host_time_is_no_change(run):
    assert run(taking(10), taking(10, host_time=1e-3), "--fail-on-regression")[0] == 0


def test_a_sweep_has_a_total_for_each_variant(run):
    before, after = (
        document(problem(1, candidate(10)), problem(1, candidate(time), dtype="float32"))
        for time in (30, 60)
    )
    total = run(before, after)[1]["Total"]
    assert "10.0 10.0 +0.0% float16: 1 timed" in total
    assert "30.0 60.0 +100.0% float32: 1 timed" in total


def test_the_largest_change_comes_first_with_its_times(run):
    before = document(problem(1, candidate(10)), problem(2, candidate(10)))
    after = document(problem(1, candidate(11)), problem(2, candidate(20, engine=7)))
    first, second = run(before, after)[1]["Slower (2)"].split("10.0 11.0 +10.0% layer1")
    assert "10.0 20.0 +100.0% layer2" in first
    assert first.endswith("was engine 1 now engine 7 ")
    assert "engine" not in second


def test_only_what_every_problem_shares_is_left_out_of_their_labels(run):
    other = problem(2, candidate(), title="forward float16 NCHW", format="NCHW")
    head, slower, *_ = run(taking(10), document(problem(1, candidate(20)), other))[1].values()
    assert head.endswith("All are forward, float16.")
    assert slower.endswith("stride 2 NHWC")


def test_a_new_winner_is_shown_even_if_it_is_no_faster(run):
    sections = run(taking(10), taking(10, engine=2))[1]
    assert "was engine 1 now engine 2" in sections["Another winner, within the noise (1)"]


def test_problems_without_two_times_are_listed_by_what_became_of_them(run):
    good = candidate()
    before = document(problem(1, good), problem(2), problem(3), problem(4, good), listed(5))
    after = document(problem(5, good), listed(4), problem(3), problem(2, good), problem(1))
    sections = run(before, after)[1]
    headings = "Newly failed", "No longer failing", "Failed in both", "Run only in a.json"
    for number, heading in enumerate((*headings, "Run only in b.json"), 1):
        assert f"layer{number}" in sections[f"{heading} (1)"]
    assert "out of memory" in sections["Newly failed (1)"]


def test_the_total_weights_the_shared_problems_by_the_later_counts(run):
    before = document(problem(1, candidate(10)), problem(2, candidate(100)), problem(3, candidate(999)))
    after = document(problem(1, candidate(20), count=10), problem(2, candidate(100)))
    assert "200.0 300.0 +50.0% 2 timed in both" in run(before, after)[1]["Total"]


@pytest.mark.parametrize(
    ("after", "warning"),
    [
        (varied(), None),
        (document(problem(1), gpu="A100"), "GPU differs: NVIDIA H100 before, A100 after."),
        (document(problem(1), cudnn="9.29.0"), "cuDNN differs: 9.19.0 before, 9.29.0 after."),
        (document(problem(1), reference_device=True), "times from the reference device are NumPy's"),
        (document(problem(1, candidate(), saved=True)), "1 of the later results came from a cache"),
        (
            document(problem(1), options=varied()["environment"]["options"] | {"cold": True}),
            "--cold differs: no before, yes after.",
        ),
    ],
)
def test_it_warns_of_runs_that_are_not_alike(run, after, warning):
    head = next(iter(run(taking(10), after)[1].values()))
    assert head.count("Warning") == bool(warning)
    assert not warning or f"Warning: {warning}" in head


def test_names_cannot_move_the_cursor_or_overflow_a_line(run):
    after = document(problem(1, candidate(20), name="\x1b[2J\n" + "long/" * 40))
    assert r"\x1b[2J\n" in run(taking(10), after)[1]["Slower (1)"]


@pytest.mark.parametrize(
    ("after", "flags", "cause"),
    [
        ([], [], r"b\.json: it is not the JSON"),
        ({"format_version": 1, "problems": [listed(1)]}, [], r"b\.json: it has no results"),
        (document(problem(2, candidate())), [], "no finished problem in common"),
        *((taking(10), [f"--threshold={bad}"], "must be a percentage") for bad in ("x", "-1", "nan")),
    ],
)
def test_what_cannot_be_compared_is_bad_input(run, after, flags, cause):
    with pytest.raises(InputError, match=cause):
        run(taking(10), after, *flags)

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.inputs import assert_read_or_refused, listed, mutations, refusal, seeded
from support.logs import recorded

CONVOLUTION = {
    "kind": "convolution", "name": "é", "input": [2, 4, 9, 11], "filter": [6, 2, 3, 1],
    "padding": [1, 0], "stride": [1, 2], "dilation": [2, 1], "groups": 2, "dtype": "float16",
    "format": "NHWC", "direction": "backward_data", "filter_format": "NCHW", "mode": "convolution",
    "compute_type": "float16", "math_type": "tensor_op", "count": 3,
}  # fmt: skip
RNN = {
    "kind": "rnn", "name": "", "cell": "lstm", "input_size": 10, "hidden_size": 20, "batch": 3,
    "steps": 7, "layers": 2, "bidirectional": True, "dtype": "float32", "direction": "training",
    "projection_size": 8, "bias": "none", "count": 1,
}  # fmt: skip


def document(*problems, **more):
    return json.dumps({"format_version": 1, **more, "problems": problems}, indent=1)


def test_a_listing_reads_back_as_it_was_written():
    assert listed(document(CONVOLUTION, RNN)) == ([CONVOLUTION, RNN], [])


def test_results_are_ignored():
    results = {"title": "t", "flops": 1, "candidates": [{"name": "e"}], "failure": None, "saved": False}
    assert listed(document(RNN | results, environment={"gpu": "H100"})) == ([RNN], [])


def test_an_edited_listing_may_be_short_and_a_misspelt_key_is_told():
    found = listed('[{"input": [2, 4, 9, 9], "filter": [6, 4, 3, 3.0], "stride": 2, "paddding": 1}]')
    assert found.pick("stride", "dtype", "count") == [([2, 2], "float32", 1)]
    assert found.warnings[0].startswith("the key 'paddding' is ignored")


def test_a_stray_key_of_another_kind_does_not_change_the_kind():
    found = listed('[{"input": "2x4x9x9", "filter": "6x4x3x3", "hidden_size": 8}]')
    assert found.pick("kind") == ["convolution"]


def test_a_shape_may_be_written_as_on_the_command_line():
    found = listed(document({"input": "2x4x9x9", "filter": "6x4x3x3", "stride": "2x1", "padding": "1"}))
    assert found.pick("input", "stride", "padding") == [([2, 4, 9, 9], [2, 1], [1, 1])]


def test_a_log_that_starts_with_a_models_settings_is_no_listing():
    assert len(listed(b'{"hidden_size": 768}\n' + recorded("legacy")).records) == 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (document(RNN)[:-3], "line 20, column 2: bad JSON"),
        ("// mine\n" + json.dumps([CONVOLUTION]), "line 1, column 1: bad JSON"),
        ("```json\n" + document(RNN), "line 1, column 1: bad JSON"),
        (document(RNN, format_version=2), "its format_version is 2"),
        ('{"format_version": 1}', 'no list of "problems"'),
        ('{"problems": [], "problems": []}', "the key 'problems' twice"),
        ('{"problems": ' + "[" * 100_000, "nested too deeply"),
        (document(RNN, 3), "problem 2: 3 is not an object"),
        (document({"input": [1, 1, 3, 3]}), "problem 1: it has no filter"),
        (document(RNN | {"batch": True}), "problem 1: batch: 'True' is not a whole number"),
        (document(RNN | {"count": 0}), "the count is 0"),
        (document(RNN | {"bidirectional": "perhaps"}), "'perhaps' is not one of true, false"),
        (document(CONVOLUTION | {"groups": 3}), "problem 1 (é): 3 groups must divide"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_listing_is_refused_with_the_place_and_the_cause(content, message):
    assert message in refusal(content)


@seeded
@given(mutations(document(CONVOLUTION, RNN)))
def test_a_changed_listing_gives_problems_or_an_input_error(content):
    assert_read_or_refused(content)


SCALARS = (
    st.none()
    | st.booleans()
    | st.sampled_from([-1, 0, 1, 5, 1 << 31, 1 << 64])
    | st.floats()
    | st.text("1x ", max_size=3)
)


@seeded
@given(
    st.sampled_from([CONVOLUTION, RNN]),
    st.dictionaries(st.sampled_from([*CONVOLUTION, *RNN]), SCALARS | st.lists(SCALARS), max_size=2),
)
def test_any_values_give_problems_or_an_input_error(problem, changes):
    assert_read_or_refused(document(problem | changes))

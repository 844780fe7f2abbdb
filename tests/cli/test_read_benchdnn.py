import pytest
from hypothesis import given

from support.inputs import assert_read_or_refused, listed, mutations, refusal, seeded

FULL = 'mb4ic16oc32_ih20oh20kh3sh1dh0ph1_iw20ow20kw3sw1dw0pw1n"a*3"'
BATCH_FILE = """# ResNet's stem
--reset --dir=FWD_I,BWD_D --dt=f16 --stag=axb --mb=8
mb50ic3ih224oc64oh112kh7sh2ph3n"stem" # the first layer
--reset --deconv mb2ic64ih16oc32kh4sh2ph1
--ip mb32ic256ih6oc4096
--matmul --dt=bf16 12x128x64:12x64x32_n"scores*24" 4x10x8:1x8x6
--pool mb1ic8ih4kh2
--conv --batch=shapes_other
"""


def test_a_problem_has_its_name_and_its_count():
    found = listed(FULL)
    keys = "input", "filter", "padding", "name", "count"
    assert found.pick(*keys) == [([4, 16, 20, 20], [32, 16, 3, 3], [1, 1], "a", 3)]
    assert found.warnings == []


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ic4ih9oc6kh3", ([2, 4, 9, 9], [6, 4, 3, 3], [0, 0], [1, 1])),
        ("g2mb1ic4ih9oc6oh9kh5", ([1, 4, 9, 9], [6, 2, 5, 5], [2, 2], [1, 1])),
        ("ic4iw9oc6kw3dw1pw2", ([2, 4, 1, 9], [6, 4, 1, 3], [0, 2], [1, 2])),
        ("ic4id9oc6kd3pd1", ([2, 4, 9, 9, 9], [6, 4, 3, 3, 3], [1, 1, 1], [1, 1, 1])),
        ("ic4ih10iw7oc6oh5ow7kh3kw1sh2ph0", ([2, 4, 11, 7], [6, 4, 3, 1], [0, 0], [1, 1])),
    ],
)
def test_what_is_left_out_follows_benchdnns_rules(line, expected):
    assert listed(line).pick("input", "filter", "padding", "dilation") == [expected]


def test_options_hold_until_they_are_reset():
    found = listed(BATCH_FILE)
    assert found.pick("input", "filter", "direction", "dtype", "format")[:3] == [
        ([8, 3, 224, 224], [64, 3, 7, 7], "forward", "float16", "NHWC"),
        ([8, 3, 224, 224], [64, 3, 7, 7], "backward_data", "float16", "NHWC"),
        ([2, 32, 32, 32], [64, 32, 4, 4], "backward_data", "float32", "NCHW"),
    ]
    assert found.pick("m", "n", "k", "batch", "count")[3:] == [
        (32, 4096, 9216, 1, 1),
        (128, 32, 64, 12, 24),
        (40, 6, 8, 1, 1),
    ]
    assert ["--pool is skipped" in found.warnings[0], "not read" in found.warnings[1]] == [True, True]


def test_a_bad_problem_is_refused_with_its_line():
    assert (
        refusal(FULL + "\nmb1ic4ih9kh3") == "line 2: a convolution or an inner product needs ic and oc"
    )


@seeded
@given(mutations(FULL, BATCH_FILE))
def test_a_changed_file_gives_problems_or_an_input_error(content):
    assert_read_or_refused(content)

import pytest
from hypothesis import given

from support.inputs import assert_read_or_refused, listed, mutations, refusal, seeded

FLAGS = "-n 8 -c 4 -H 20 -W 30 -k 6 -y 3 -x 5 -p 1 -q 2 -u 2 -v 3 -l 1 -j 2 -m conv -g 2 -F 1 -t 1"
LONG = (
    "--batchsize 8 --in_channels 4 --in_h 20 --in_w 30 --out_channels 6 --fil_h 3 --fil_w 5 \\\n"
    "  --pad_h 1 --pad_w 2 --conv_stride_h 2 --conv_stride_w 3 --dilation_w=2 --group_count 2 "
    "--forw 1 --iter 5"
)
LOGGED = f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv {FLAGS}\n"
GEOMETRY = ("input", "filter", "padding", "stride", "dilation", "groups", "direction")
EXPECTED = ([8, 4, 20, 30], [6, 2, 3, 5], [1, 2], [2, 3], [1, 2], 2, "forward")
VOLUME = f"conv {FLAGS} --spatial_dim 3 -! 9 -@ 2 -$ 1 -# 4 -^ 3 -I NDHWC -f NDHWC -O NDHWC"
TRANSPOSED = "conv -n 2 -c 8 -H 5 -W 6 -k 4 -y 3 -x 3 -p 1 -q 1 -u 2 -v 2 -Y 1 -g 2 -m trans"


@pytest.mark.parametrize(
    "content",
    [
        f"conv {FLAGS}",
        f"#!/bin/sh\n# MIOpenDriver conv -n 1\nA=1 /opt/bin/MIOpenDriver conv {FLAGS} 2>&1 | tee out",
        f"MIOpenDriver conv \\\n {LONG}  # the first layer",
        f"# too slow; MIOpenDriver conv -n 1\nMIOpenDriver conv {FLAGS}",
        f'"${{ROCM}}/driver" conv {FLAGS}',
        f"MIOpenDriver conv {FLAGS}".replace(" ", "\N{NO-BREAK SPACE}"),
        f"\x1b[1;32mMIOpenDriver\x1b[0m conv {FLAGS} -n 8\x1b[0m\0",
        f"bash -c 'MIOpenDriver conv {FLAGS}' ; echo it's done",
        f'MIOpenDriver conv {FLAGS} --in_data "a; b.bin" && echo done',
        f'layer,command,ms\nstem,"MIOpenDriver conv {FLAGS}",0.5',
        f'OP=conv\nexport REST="{FLAGS}"  # all of them\n./MIOpenDriver ${{OP}} $REST',
        f"step 1\n{LOGGED}stats: name, n, c, ho, wo, x, y, k, flopCnt\nconv done\n",
    ],
)
def test_a_command_is_read_bare_in_a_script_or_in_a_log(content):
    found = listed(content)
    assert (found.pick(*GEOMETRY), found.warnings) == ([EXPECTED], [])


def test_missing_flags_have_the_drivers_defaults():
    directions = "forward", "backward_data", "backward_filter"
    found = listed("MIOpenDriver conv -t 1").pick("input", "filter", "direction")
    assert found == [([100, 3, 32, 32], [32, 3, 3, 3], direction) for direction in directions]


def test_the_direction_is_a_mask():
    assert listed("conv -F 6").pick("direction") == ["backward_data", "backward_filter"]


def test_the_operation_gives_the_type():
    content = "".join(f"conv{suffix} -c 4 -F 1\n" for suffix in ("", "fp16", "bfp16", "int8"))
    assert listed(content).pick("dtype") == ["float32", "float16", "bfloat16", "int8"]


def test_three_spatial_axes_and_layouts():
    expected = [8, 4, 9, 20, 30], [6, 2, 2, 3, 5], [1, 1, 2], [4, 2, 3], [3, 1, 2], "NHWC"
    assert listed(VOLUME).pick(*GEOMETRY[:5], "format") == [expected]
    mixed = listed(f"conv {FLAGS} --in_layout NHWC --out_layout NHWC")
    assert mixed.pick("format", "filter_format") == [("NHWC", "NCHW")]


def test_a_transposed_convolution_swaps_forward_and_the_data_gradient():
    assert listed(TRANSPOSED + " -F 1").pick("input", "filter", "direction") == [
        ([2, 4, 10, 11], [8, 2, 3, 3], "backward_data")
    ]
    assert listed(TRANSPOSED + " -F 6").pick("direction") == ["forward", "backward_filter"]


def test_a_pad_mode_replaces_the_padding():
    content = "conv -y 5 -x 3 -p 9 -z same -F 1\nconv -p 9 -z valid -F 1"
    assert listed(content).pick("padding") == [[2, 1], [0, 0]]


def test_a_log_counts_runs_and_tells_what_it_skips():
    search, other = LOGGED.replace("CmdConv", "CmdFindConv"), "./bin/MIOpenDriver pool -n 8\n"
    found = listed(search + (LOGGED + other) * 3 + LOGGED[:90])
    assert found.pick("count") == [3]
    for warning, part in zip(found.warnings, ["searches", "'pool' is skipped", "cut off"], strict=True):
        assert part in warning


@pytest.mark.parametrize("end", ["-t", "-t 1Epoch 3, loss 0.5\n"])
def test_a_broken_line_does_not_end_the_reading_of_a_log(end):
    found = listed(LOGGED + LOGGED.replace("-t 1\n", end))
    assert found.pick("count") == [1]
    assert "broken by other output" in found.warnings[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-n $N", "line 2: --batchsize (-n): '$N' is not a whole number"),
        ("-n 1 -c", "line 2: '-c' has no value"),
        ("-n 1 2", "line 2: '2' stands where a flag should"),
        pytest.param("-i " + "1" * 70_000, "line 2: a command is longer than", id="long"),
        ("-F 8", "--forw (-F): 8 is not one of"),
        ("-m group", "--mode: 'group' is not one of conv, trans"),
        ("--in_layout CHWN", "--in_layout: 'CHWN' is not one of"),
        ("-g 2", "line 2: 2 groups must divide"),
    ],
)
def test_a_bad_command_is_refused_with_the_line_and_the_cause(flags, message):
    assert message in refusal(f"{LOGGED}MIOpenDriver conv {flags}\n")


def test_a_count_before_a_command_counts_and_a_line_number_does_not():
    assert listed(f"     30 ./bin/MIOpenDriver conv {FLAGS}\n      2 conv -F 1").pick("count") == [
        30,
        2,
    ]
    assert listed(f"     12 {LOGGED}").pick("count") == [12]
    numbered = listed(f"    30\tconv {FLAGS}")
    assert numbered.pick("count") == [1]
    assert "line numbers" in numbered.warnings[0]


def test_a_variable_is_followed_unless_a_branch_or_a_loop_sets_it():
    command = "./bin/MIOpenDriver $OP -n 4 -F 1\n"
    found = listed(f"OP=convfp16\n{command}if [ -n $1 ]; then OP=conv; fi\n{command}")
    assert found.pick("dtype", "count") == [("float16", 1)]
    assert found.warnings == ["line 4 is skipped, since the value of its variable is not known"]


def test_gemms_and_batch_norms_are_read():
    found = listed(
        "gemmfp16 --a_w 64 --a_h 32 --b_w 16\ngemm -m 2 -n 3 -k 4 -u 1 -C 1 -b 5\n"
        "bnormfp16 -n 4 -c 16 -H 20 -W 20\nbnorm -n 4 -c 16 -H 2 -W 3 -m 1 -b 1 -s 1; poolfp16 -n 4\n"
    )
    assert found.pick("m", "n", "k", "transpose", "batch", "dtype")[:2] == [
        (32, 16, 64, "NN", 1, "float16"),
        (3, 2, 4, "NT", 5, "float32"),
    ]
    assert found.pick("norm", "input", "direction")[2:] == [
        ("batch", [4, 6400], "forward"),  # by default, each activation is normalised by itself
        ("batch", [4, 16, 2, 3], "backward"),
    ]
    assert ["'poolfp16' is skipped" in warning for warning in found.warnings] == [True]


@seeded
@given(
    mutations(
        LOGGED * 2,
        f"MIOpenDriver convfp16 {LONG} -z same",
        VOLUME,
        TRANSPOSED,
        "N=2\ngemm -m $N\nbnorm -n 4 -m 1",
    )
)
def test_changed_commands_give_problems_or_an_input_error(content):
    assert_read_or_refused(content)

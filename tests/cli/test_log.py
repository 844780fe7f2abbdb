import io
import re
from collections import Counter
from itertools import islice, repeat
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cydnn.cli import readers
from cydnn.cli.readers import log
from cydnn.cli.readers.log.records import MAX_LINE
from cydnn.cli.values import InputError
from cydnn.cli.workload import collect
from support import ROOT, python
from support.logs import changed, entries, executions, labelled, recorded, records, shuffled

SMALL, STRIDED = "8x1x28x28 * 20x1x5x5", "8x20x12x12 * 50x20x3x3 padding 1 stride 2"
STEM, GROUPED = "4x3x40x56 * 16x3x5x5 padding 2 stride 2", "4x16x20x28 * 32x8x1x7 padding 0x3 groups 2"
EXPECTED = {
    "legacy": {
        f"forward {SMALL} float32 NCHW": 1,
        f"forward {STRIDED} float32 NCHW": 1,
        f"backward_data {STRIDED} float32 NCHW": 1,
        f"backward_filter {STRIDED} float32 NCHW": 1,
    },
    "pytorch": {
        f"forward {STEM} float16 NHWC": 1,
        f"forward {GROUPED} float16 NHWC": 1,
        f"backward_data {GROUPED} float16 NHWC": 1,
        f"backward_filter {GROUPED} float16 NHWC": 1,
        f"backward_filter {STEM} float16 NHWC": 1,
    },
    "kinds": {
        "forward 2x8x4x6x10 * 16x4x1x3x3 padding 0x1x1 groups 2 bfloat16 NHWC tensor_op": 1,
        "forward 2x8x9x9 * 16x8x3x3 padding 1 float16 NHWC with bias, relu": 1,
        "forward 2x8x9x9 * 16x8x3x3 int8x4 NCHW_VECT_C": 1,
        "forward 2x32x9x9 * 32x32x3x3 int8x32 NCHW_VECT_C": 1,
        "forward 2x4x7x7 * 6x4x3x3 float32 NCHW fma": 1,
        "forward 2x4x8x8 * 6x2x3x3 groups 2 float32 NCHW": 1,
    },
    "pytorch_kinds": {
        "forward 2x8x10x12 * 16x8x3x3 padding 1 float16 NHWC with bias, relu": 1,
        "forward 2x8x10x12 * 16x8x3x3 padding 1 float16 NHWC with residual, bias, relu": 1,
        "batch norm forward 2x4x5x5 float32 NCHW": 1,
        "forward 2x4x5x6x7 * 8x4x3x3x3 padding 1 dilation 1x2x1 bfloat16 NCHW": 1,
        "forward 2x4x1x30 * 8x4x1x5 float32 NCHW fma": 1,
        "backward_data 2x4x12x12 * 8x4x3x3 stride 2 float32 NCHW fma": 1,
        "forward 2x32x6x6 * 32x32x1x1 float32 NCHW fma": 1,
        "training lstm 10->20 batch 3 steps 7 float32": 1,
    },
    "rnn": {
        "training lstm 8->16 projected to 4 2 layers bidirectional batch 3 steps 5 float32": 1,
        "forward gru 24->32 bias none batch 70 steps 3 float16 tensor_op": 1,
    },
    "find": {"forward 2x4x8x8 * 8x4x3x3 float32 NCHW": 1},
    "threads": {f"forward {n}x4x8x8 * 8x4x3x3 float32 NCHW{' fma' * (n % 2)}": 6 for n in (1, 2, 3, 4)},
    "transformer": {
        "forward 8x32x64x64 * 256x32x4x4 stride 4 float32 NCHW fma": 1,
        "attention forward batch 8 heads 4 length 256 size 64 bfloat16": 1,
        "attention backward batch 8 heads 4 length 256 size 64 bfloat16": 1,
        "backward_filter 8x32x64x64 * 256x32x4x4 stride 4 float32 NCHW fma": 1,
    },
    "cudnn8": {
        "forward 2x4x8x8 * 6x4x3x3 padding 1 float32 NCHW": 2,
        "forward 2x4x8x8 * 6x4x3x3 padding 1 float32 NCHW fma": 1,
        "backward_data 2x4x8x8 * 6x4x3x3 padding 1 float32 NCHW": 1,
        "backward_filter 2x4x8x8 * 6x4x3x3 padding 1 float32 NCHW": 1,
        "training lstm 8->16 2 layers batch 3 steps 5 float32": 2,
        "forward lstm 8->16 2 layers batch 3 steps 5 float32": 1,
    },
}
NOTES = {
    "kinds": ["cudnnConvolutionBackwardBias", "TF32"],
    "pytorch_kinds": ["TF32"],
    "rnn": ["in length"],
    "threads": ["TF32"],
    "transformer": ["TF32", "neither packed BHSD nor BSHD"],
    "cudnn8": ["fused", "TF32"],
}
LEGACY, BACKEND = executions("legacy"), executions("pytorch")
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=120)


def read(data):
    """The count of each problem by its title, and the warnings."""
    warnings, counts = [], Counter()
    try:
        for entry in collect(log.requests(io.BytesIO(data), warnings.append), {}):
            counts[str(entry.problem)] += entry.count
    except InputError as error:
        assert "no convolution or other call" in str(error)
    return counts, warnings


def lines(record):
    return record.splitlines(keepends=True)


@pytest.mark.parametrize("name", EXPECTED)
def test_each_execution_of_a_real_log_counts_once(name):
    counts, warnings = read(recorded(name))
    assert counts == EXPECTED[name]
    assert all(note in warning for note, warning in zip(NOTES.get(name, []), warnings, strict=True))


def test_a_file_is_told_to_be_a_log_by_its_content():
    found = collect(readers.read(str(ROOT / "tests/cli/logs/pytorch.log.gz"), pytest.fail), {})
    assert [str(entry.problem) for entry in found] == list(EXPECTED["pytorch"])


def test_only_logs_are_recognised():
    assert log.recognises(b"Epoch 1\n[rank0]: " + LEGACY[0][1:60])
    assert log.recognises(LEGACY[0][900:1200])
    assert not log.recognises(b"n,c,h,w\n1,2,3,4\nHi! CuDNN is fast\n")


def test_the_records_of_cudnn_7_are_read():
    old = re.sub(
        rb"(?s)cudnnHandle_t:.*?(i!     alpha)", rb"cudnnHandle_t; streamId=0x7f;\n\1", LEGACY[0]
    )
    old = changed(old, ("v91900 56", "v7501"), ("i!         reorderType: type=int; val=0;\n", ""))
    assert read(old) == ({f"forward {SMALL} float32 NCHW": 1}, [])


def test_a_long_log_is_counted_across_blocks():
    counts, warnings = read(b"".join(LEGACY) * 700)
    assert (counts, warnings) == (dict.fromkeys(EXPECTED["legacy"], 700), [])


def test_a_repeated_call_is_told_by_its_settings_and_not_by_its_addresses():
    moved = changed(LEGACY[1], ("addr=0x7f", "addr=0x6e"), ("Time: 20", "Time: 21"))
    other = changed(moved, ("DEFAULT_MATH (0)", "FMA_MATH (3)"))
    title = f"forward {STRIDED} float32 NCHW"
    assert read(LEGACY[1] + moved + other) == ({title: 2, f"{title} fma": 1}, [])


def test_requests_come_before_the_log_ends():
    class Endless:
        def read(self, size):
            return LEGACY[0] * 100

    assert next(log.requests(Endless(), pytest.fail)).place == "line 2"


def test_a_call_that_cudnn_refused_is_taken_back():
    error = (
        b"\nE! CuDNN (v91900 56) function cudnnConvolutionForward() called:\n"
        b"e!         Error: CUDNN_STATUS_BAD_PARAM; Reason: workSpace == nullptr\n"
        b"e! Process=724; Thread=724; GPU=NULL; Handle=NULL; StreamId=NULL.\n\n"
    )
    elsewhere = changed(LEGACY[0], ("Thread=724", "Thread=725"))
    counts, (warning,) = read(LEGACY[1] + elsewhere + error)
    assert counts == {f"forward {SMALL} float32 NCHW": 1}
    assert warning == "line 2: skipped a call that cuDNN refused"


def test_calls_on_a_stream_that_was_set_after_a_search_are_no_trials():
    search, trial = records("find", "FindConvolutionBackwardData")[0], executions("find")[0]
    setting = changed(records("legacy", "SetStream")[0], ("=724", "=1059"))
    assert not read(search + trial)[0]
    assert read(search + trial + setting + trial)[0].total() == 1
    assert read(search + changed(trial, ("Thread=1059", "Thread=7")))[0].total() == 1


def test_a_log_without_executions_says_how_to_record_one():
    with pytest.raises(InputError, match="CUDNN_LOGLEVEL_DBG=3"):
        entries(b"".join(records("legacy", "(Create|Set|Backend)")))


def test_lines_that_end_in_cr_alone_are_named_as_the_cause():
    with pytest.raises(InputError, match="CR alone"):
        entries(LEGACY[0].replace(b"\n", b"\r"))


def test_a_line_past_the_limit_is_refused_without_reading_on():
    blocks = iter([LEGACY[0], *repeat(b"x" * (1 << 20), 50)])
    stream = type("Stream", (), {"read": lambda self, size: next(blocks)})()
    with pytest.raises(InputError, match=f"line {len(lines(LEGACY[0])) + 1}: .* {MAX_LINE >> 20} MiB"):
        list(log.requests(stream, pytest.fail))
    assert len(list(blocks)) > 40


class TestFormats:
    def test_an_input_of_one_channel_takes_the_outputs_format(self):
        nhwc = ("[11520,576,24,1]", "[11520,1,480,20]")
        (entry,), warnings = entries(changed(LEGACY[0], nhwc))
        assert (entry.fields["format"], warnings) == ("NHWC", [])
        assert "filter_format" not in entry.fields

    def test_the_stride_of_a_batch_of_one_says_nothing(self):
        one = changed(BACKEND[0], ("[4,3,", "[1,3,"), ("[4,16,", "[1,16,"), ("[6720,", "[3,"))
        assert read(one) == ({f"forward 1{STEM[1:]} float16 NHWC": 1}, [])

    @pytest.mark.parametrize(
        ("record", "change", "formats"),
        [
            (BACKEND[0], ("[75,1,15,3]", "[75,25,5,1]"), ("NHWC", "NCHW")),
            (LEGACY[1], ("NCHW (0)", "NHWC (1)"), ("NCHW", "NHWC")),
        ],
        ids=["backend", "legacy"],
    )
    def test_a_filter_keeps_a_format_of_its_own(self, record, change, formats):
        (entry,), warnings = entries(changed(record, change))
        assert (entry.fields["format"], entry.fields["filter_format"], warnings) == (*formats, [])

    @pytest.mark.parametrize(
        ("change", "note"),
        [
            (("[6720,1,168,3]", "[8960,1,224,4]"), "neither packed"),
            (("[8960,1,448,16]", "[8960,560,28,1]"), "differ in format"),
        ],
    )
    def test_other_strides_give_the_nearest_format_and_a_warning(self, change, note):
        counts, (warning,) = read(changed(BACKEND[0], change) * 2)
        assert counts == {f"forward {STEM} float16 NHWC": 2}
        assert note in warning and "2 times" in warning

    def test_asymmetric_padding_keeps_the_outputs_size(self):
        uneven = changed(
            BACKEND[0], ("lowerPadA: type=int; val=[2,2]", "lowerPadA: type=int; val=[1,2]")
        )
        (entry,), (warning,) = entries(uneven)
        assert (entry.fields["input"], entry.fields["padding"]) == ((4, 3, 41, 56), (1, 2))
        assert entry.problem.y.shape == (4, 16, 20, 28) and "asymmetric" in warning

    @pytest.mark.parametrize(
        ("change", "note"),
        [
            (("[8,50,6,6]", "[8,50,6,7]"), "do not fit"),
            (("groupCount: type=int; val=1", "groupCount: type=int; val=2"), "do not fit"),
            (("DATA_FLOAT (0)", "DATA_FP4_E2M1 (17)"), "dtype"),
            (("[50,20,3,3];", "[50,2Epoch 1\n0,3,3];"), "broken"),
            (("ConvolutionForward", "ConvolEpoch 1\nutionForward"), "broken"),
        ],
    )
    def test_a_call_that_cannot_be_read_is_skipped_with_its_line(self, change, note):
        counts, (warning,) = read(LEGACY[0] + changed(LEGACY[1], change))
        assert counts == {f"forward {SMALL} float32 NCHW": 1}
        assert note in warning and warning.startswith(f"line {len(lines(LEGACY[0])) + 2}: skipped")


DISGUISES = {
    "crlf": lambda number, line: line.replace(b"\n", b"\r\n"),
    "launcher": lambda number, line: b"[1,0]<stderr>:" + line,
    "container": lambda number, line: (
        b"2026-01-05T10:00:%02d.%09dZ stderr F " % (number % 60, number) + line
    ),
    "progress": lambda number, line: (
        b"\r %d%%|\xe2\x96\x88 | loss: 0.5!" % number * (number % 7 == 0) + line
    ),
    "output": lambda number, line: b"step %d: type=x; val=\xff\n" % number * (number % 3 == 0) + line,
}


@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("name", ["legacy", "pytorch", "find"])
def test_labels_and_other_output_change_nothing(name, disguise):
    data = b"".join(DISGUISES[disguise](*item) for item in enumerate(lines(recorded(name))))
    assert read(b"Starting\n" + data + b"Done") == (EXPECTED[name], [])


def test_megabytes_of_other_output_between_records_change_nothing():
    assert read((b"x" * 99 + b"\n").join([LEGACY[0], *repeat(b"", 60_000), LEGACY[0]])) == (
        {f"forward {SMALL} float32 NCHW": 2},
        [],
    )


@pytest.mark.parametrize("record", [LEGACY[1], BACKEND[1]], ids=["legacy", "backend"])
def test_a_record_that_is_cut_anywhere_is_read_rightly_or_not_at_all(record):
    whole, other = read(record)[0], read(LEGACY[0])[0]
    for cut in range(80, len(record), 23):
        head, tail = record[:cut], record[cut:]
        for data in LEGACY[0] + head, head + LEGACY[0]:
            counts, warnings = read(data)
            assert counts == other + whole or (counts == other and warnings), cut
        assert read(tail + LEGACY[0])[0] == other, cut


def test_a_record_that_never_ends_does_not_spoil_the_rest():
    counts, (warning,) = read(LEGACY[1][:1200] + b"".join(LEGACY) * 100)
    assert counts == dict.fromkeys(EXPECTED["legacy"], 100) and "cut off" in warning


class TestMixedLines:
    @pytest.mark.parametrize("seed", range(8))
    @pytest.mark.parametrize(
        "pair",
        [
            LEGACY[:2],
            LEGACY[2:],
            BACKEND[:2],
            [BACKEND[2], LEGACY[2]],
            [LEGACY[0], LEGACY[0]],
            [LEGACY[0], records("legacy", "SetTensor")[1]],
            [BACKEND[0], records("pytorch", "BackendExecuteInternal")[1]],
            [executions("rnn")[1], LEGACY[0]],
        ],
        ids=["forward", "gradients", "backend", "both", "equal", "setter", "internal", "rnn"],
    )
    def test_calls_are_told_apart_by_their_shapes(self, pair, seed):
        assert read(shuffled(list(map(lines, pair)), Random(seed))) == read(b"".join(pair))

    def test_calls_that_could_swap_their_settings_are_skipped(self):
        other = changed(LEGACY[1], ("[8,", "[4,"), ("DEFAULT_MATH (0)", "FMA_MATH (3)"))
        counts, (warning,) = read(b"".join(map(bytes.__add__, lines(LEGACY[1]), lines(other))))
        assert not counts and "cannot be told apart (2 times" in warning

    def test_what_looks_like_a_whole_record_may_have_anothers_end(self):
        first = lines(LEGACY[1])
        second = lines(
            changed(LEGACY[1], ("[8,20,12,12]", "[8,20,11,11]"), ("2880,144,12", "2420,121,11"))
        )
        second = [line.replace(b"DEFAULT_MATH (0)", b"FMA_MATH (3)") for line in second]
        counts, warnings = read(b"".join(first[:25] + second[:25] + first[25:] + second[25:]))
        assert not counts and warnings

    def test_a_plan_that_another_thread_only_asks_about_is_not_counted(self):
        query = records("pytorch")[0]
        assert b"CONVOLUTION_FORWARD" in query
        for other in records("pytorch", "BackendExecute")[2], BACKEND[2]:
            assert read(shuffled([lines(query), lines(other)], Random(0)))[0] <= read(other)[0]

    @pytest.mark.parametrize("inner", [LEGACY[0], LEGACY[0].lstrip()], ids=["newline", "none"])
    def test_a_line_that_another_record_splits_is_mended(self, inner):
        cut = BACKEND[0].index(b"[4,3,40,56]") + 6
        assert read(BACKEND[0][:cut] + inner + BACKEND[0][cut:]) == read(BACKEND[0] + inner)

    @pytest.mark.parametrize("label", [b"[rank%d]: ", b"%d: ", b"12:00:01.5 web-%d | "])
    def test_labels_tell_any_number_of_processes_apart(self, label):
        data = recorded("legacy") + recorded("pytorch")
        counts, warnings = read(
            shuffled([labelled(data, label % rank) for rank in range(12)], Random(0))
        )
        assert (counts, warnings) == (
            dict.fromkeys([*EXPECTED["legacy"], *EXPECTED["pytorch"]], 12),
            [],
        )

    @seeded
    @given(st.integers(0), st.integers(2, 3), st.sampled_from([1, 5, 40]))
    def test_no_mixture_gives_a_call_that_was_not_made(self, seed, threads, run):
        random = Random(seed)
        pool = [
            *records("legacy"),
            *executions("pytorch_kinds")[:2],
            *records("pytorch"),
            *records("kinds"),
            *LEGACY * 8,
            *BACKEND * 8,
        ]
        logs = [b"".join(random.choices(pool, k=3)) for _ in range(threads)]
        rests = [iter(lines(data)) for data in logs]
        runs = [list(iter(lambda rest=rest: b"".join(islice(rest, run)), b"")) for rest in rests]
        (counts, warnings), made = read(shuffled(runs, random)), read(b"".join(logs))[0]
        assert counts <= made
        assert counts == made or any("skipped" in warning for warning in warnings)


PIECES = [*lines(LEGACY[1]), *lines(BACKEND[1]), *lines(executions("rnn")[0])]
NUMBERS = [b"0", b"-1", b"7", b"", b"2147483648", b"9" * 18, b"9" * 5000, b"1,1", b"\xb2", b"1.5"]


@seeded
@given(st.lists(st.binary(max_size=30) | st.sampled_from(PIECES), max_size=60))
def test_any_bytes_give_problems_or_an_input_error(parts):
    log.recognises(data := b"".join(parts))
    read(data)


@seeded
@given(st.sampled_from(list(EXPECTED)), st.integers(0), st.booleans())
def test_any_mutation_gives_problems_or_an_input_error(name, seed, mixed):
    random = Random(seed)
    chosen = random.choices(executions(name), k=2)
    parts = lines(shuffled(list(map(lines, chosen)), random) if mixed else b"".join(chosen))
    for _ in range(random.randint(1, 6)):
        index, other = random.randrange(len(parts)), random.choice(parts)
        line, cut = parts[index], random.randint(0, len(parts[index]))
        parts[index] = random.choice(
            [
                b"",
                other,
                line + other,
                line[:cut] + random.randbytes(3) + line[cut:],
                line.replace(b"    ", b"", random.randint(1, 3)),
                re.sub(rb"(?<=[\[,=])\d+", random.choice(NUMBERS), line, count=random.randint(1, 2)),
            ]
        )
    read(b"".join(parts)[: random.choice([None, random.randrange(8000)])])


PROGRAM = """
import cydnn
from cydnn import capi

handle = cydnn.Handle()
x = cydnn.TensorDescriptor((2, 8, 10, 12), "float16", format="NHWC")
w = cydnn.FilterDescriptor((16, 4, 3, 3), "float16", format="NHWC")
conv = cydnn.ConvolutionDescriptor(padding=1, groups=2)
y = conv.output_descriptor(x, w)
for algo in None, None, 1:
    conv.forward(handle, x, x.zeros(), w, w.zeros(), y, y.zeros(), algo=algo)
gradient = handle, w, w.zeros(), y, y.zeros()
workspace = cydnn.empty(1 << 24, "uint8")
capi.cudnnFindConvolutionBackwardDataAlgorithmEx(*gradient, conv, x, x.zeros(), 8, workspace, 1 << 24)
conv.backward_data(*gradient, x, x.zeros(), algo=1)
conv.backward_filter(handle, x, x.zeros(), y, y.zeros(), w, w.zeros())

rnn, batch = cydnn.RNNDescriptor("gru", 8, 16), cydnn.RNNDataDescriptor([5] * 3, 8)
space = rnn.space(handle, batch)
output = space.y_desc.zeros()
rnn.forward(handle, space, batch.zeros(), output)
rnn.backward(handle, space, output, batch.zeros())
"""


@pytest.mark.gpu
def test_the_log_of_a_program_gives_back_its_calls(tmp_path):
    path = tmp_path / "calls.log"
    result = python("-c", PROGRAM, CUDNN_LOGLEVEL_DBG="3", CUDNN_LOGDEST_DBG=str(path))
    assert result.returncode == 0, result.stderr
    shapes = "2x8x10x12 * 16x4x3x3 padding 1 groups 2 float16 NHWC"
    expected = {
        f"forward {shapes}": 3,
        f"backward_data {shapes}": 1,
        f"backward_filter {shapes}": 1,
        "training gru 8->16 batch 3 steps 5 float32": 1,
    }
    assert read(path.read_bytes()) == (expected, [])

"""`cydnn replay` as a command: its list, its loops, what it says it lost, and bad input."""

import ast
import gzip
import re
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cydnn
from cydnn.cli import main
from cydnn.cli.readers.log.entries import parse_record
from cydnn.cli.readers.log.graphs import Tensor, execution_of
from cydnn.cli.replay import reading, script
from cydnn.cli.replay.folding import Folder, Loop
from support import python
from support.logs import executions, labelled, recorded, records, shuffled
from support.replays import calls_made

SMALL, STRIDED, DATA, FILTER = executions("legacy")
ERROR = (
    b"\nE! CuDNN (v91900 56) function cudnnConvolutionForward() called:\n"
    b"e!         Error: CUDNN_STATUS_BAD_PARAM; Reason: x\n"
    b"e! Process=724; Thread=724; GPU=NULL; Handle=NULL; StreamId=NULL.\n\n"
)


@pytest.fixture
def replay(tmp_path, capsys):
    cydnn.set_device("cpu")

    def run(log, *flags, status=0):
        path = tmp_path / "calls.log"
        path.write_bytes(log)
        assert main(["replay", str(path), *flags]) == status
        return capsys.readouterr()

    return run


def code(text):
    return [line for line in text.splitlines() if not line.lstrip().startswith("#")]


def moved(record, pages):
    return re.sub(rb"addr=(0x\w+)", lambda m: b"addr=%#x" % (int(m[1], 16) + (pages << 32)), record)


def test_a_piped_log_becomes_a_script_that_runs_by_itself():
    written = python("-m", "cydnn", "replay", "-", input=recorded("pytorch").decode())
    assert (written.returncode, written.stderr) == (0, "")
    ran = python("-c", written.stdout, CYDNN_DEVICE="cpu")
    assert (ran.returncode, ran.stderr) == (0, "")


def test_the_list_numbers_the_calls_and_call_makes_only_one(replay):
    rows = replay(recorded("legacy"), "--list").out.splitlines()
    assert len(rows) == 5
    number, line, function, arguments = rows[3].split(maxsplit=3)
    assert (number, function) == ("3", "cudnnConvolutionBackwardData")
    assert arguments == "w 50x20x3x3, dy 8x50x6x6, dx 8x20x12x12, float32"
    assert function.encode() in recorded("legacy").splitlines()[int(line) - 1]
    text = replay(recorded("legacy"), "--call", "3").out
    assert [name for name, _ in calls_made(text)] == [function]
    assert "28, 28" not in text and "def descriptor" not in text


def test_the_heading_counts_every_record(replay):
    text = replay(recorded("find")).out
    counts = re.findall(r"(?:of the|also has) (\d+)", text)
    assert sum(map(int, counts)) == recorded("find").count(b"! CuDNN")
    assert "12 trials of cudnnFind*" in text


def test_repeats_fold_into_nested_loops(replay):
    text = replay(STRIDED + (SMALL * 3 + DATA + FILTER) * 40).out
    assert re.findall(r"(?m)^( *)for _ in range\((\d+)\)", text) == [("", "40"), ("    ", "3")]
    assert text.count("cudnnCreateTensorDescriptor") == 4 and "first pass" not in text
    made = calls_made(replay((SMALL * 2 + DATA) * 2).out)
    assert [name[16:] for name, _ in made] == ["Forward", "Forward", "BackwardData"] * 2


def test_only_a_long_script_folds_calls_at_other_addresses(replay):
    assert "range" not in replay(b"".join(moved(SMALL, n) for n in range(3))).out
    text = replay(b"".join(moved(SMALL + DATA, n) for n in range(101))).out
    assert "for _ in range(101):  # calls 1 to 202, all on the buffers of the first pass" in text


def unfolded(nodes):
    for node in nodes:
        yield from list(unfolded(node.body)) * node.times if isinstance(node, Loop) else [node]


@settings(max_examples=200, deadline=None)
@given(
    st.lists(st.tuples(st.text("abc", max_size=4), st.integers(1, 5)), max_size=6), st.integers(1, 3)
)
def test_loops_unfold_to_the_sequence(runs, times):
    items = "".join(body * count for body, count in runs) * times
    assert "".join(items[index] for index in unfolded(Folder(items).folded())) == items


def test_a_buffer_is_as_large_as_its_largest_use_and_as_badly_aligned(replay):
    address = re.search(rb"xData: location=dev; addr=(\w+)", SMALL)[1]
    larger = re.sub(rb"(xData: location=dev; addr=)\w+", rb"\g<1>" + address, STRIDED)
    log = (SMALL + larger).replace(address, address[:-1] + b"4")
    (_, first), (_, second) = calls_made(replay(log).out)
    assert first[3] is second[3] and first[3].size == 8 * 20 * 12 * 12 and first[3].ptr % 16 == 4


def test_a_refused_call_is_made_and_stops_only_the_script_of_that_call(replay, capsys):
    log = SMALL.replace(b"[8,20,24,24]", b"[8,20,23,24]") + ERROR + DATA
    assert "cuDNN refused it" in replay(log, "--list").out
    assert len(calls_made(replay(log).out)) == 2
    assert "As in the log: cudnnConvolutionForward" in capsys.readouterr().err
    with pytest.raises(cydnn.Error, match="cudnnConvolutionForward"):
        calls_made(replay(log, "--call", "1").out)


def test_a_warning_of_no_support_is_a_refusal_unless_an_engine_ran(replay):
    rows = replay(recorded("kinds"), "--list").out.splitlines()
    assert [int(row.split()[0]) for row in rows if "may have refused" in row] == [1, 10]
    assert replay(recorded("kinds")).out.count("with refusal():") == 2


def interleaved(first, second):
    a, b = first.splitlines(keepends=True), second.splitlines(keepends=True)
    return b"".join(a[:20] + b[:20] + a[20:] + b[20:])


@pytest.mark.parametrize(
    ("lost", "count", "reason"),
    [
        (DATA[: len(DATA) // 2], 1, "cut off"),
        (DATA[len(DATA) // 2 :], 1, "cut off"),
        (DATA.replace(b"val=[1800,", b"val=[18loss 0.3\n00,"), 1, "broken by other output"),
        (re.sub(rb"i! +algo.*\n", b"", DATA), 1, "lacks arguments"),
        (re.sub(rb"(wData.*addr=)\w+", rb"\g<1>7", DATA), 1, "broken"),
        (interleaved(DATA, FILTER), 2, "mixed with another thread's"),
        (DATA.replace(b"BackwardData", b"Sideways") * 3, 3, "does not have (3 times in all)"),
        (DATA.replace(b"[8,50,6,6]", b"[80000000000000,50,6,6]"), 1, "more than 1 TiB"),
        (executions("pytorch")[0].replace(b"Uid=119", b"Uid=7"), 1, "does not describe"),
        (executions("pytorch")[0].replace(b"LDGA", b"NEW"), 1, "newer than cydnn"),
    ],
    ids=range(10),
)
def test_what_cannot_be_replayed_is_counted_and_said(lost, count, reason, replay):
    text, warnings = replay(SMALL + lost + b"\n" + STRIDED)
    assert f"Makes 2 of the {2 + count} calls" in text
    assert reason in warnings and "call 2 (" in warnings and "# Call 2, " in text
    assert [name for name, _ in calls_made(text)] == ["cudnnConvolutionForward"] * 2


def test_labelled_processes_each_have_their_own_buffers(replay):
    other = SMALL.replace(b"Process=724", b"Process=725")
    log = shuffled([labelled(SMALL, b"[rank0]: "), labelled(other, b"[rank1]: ")], Random(0))
    (_, first), (_, second) = calls_made(replay(log).out)
    assert first[2] is second[2] and first[3] is not second[3]


@pytest.mark.parametrize(
    "saved",
    [
        gzip.compress,
        lambda log: log.replace(b"\n", b"\r\n"),
        lambda log: log.decode().encode("utf-16"),
        lambda log: b"epoch 1\n" + log.replace(b"\n\n", b"\nloss: 0.5\n"),
    ],
)
@pytest.mark.parametrize("name", ["legacy", "pytorch"])
def test_a_log_as_people_save_it_gives_the_same_script(name, saved, replay):
    assert code(replay(saved(recorded(name))).out) == code(replay(recorded(name)).out)


@pytest.mark.parametrize("name", ["legacy", "pytorch_kinds", "rnn"])
def test_no_text_of_a_log_reaches_the_script_and_no_damage_is_a_crash(name, tmp_path, capsys):
    random, path = Random(0), tmp_path / "calls.log"
    texts = [
        b"print(oops)",
        b'"+oops+"',
        b"oops",
        b"[oops]",
        b"[]",
        b"-1",
        b"nan",
        b"1" * 30,
        b"NULL_PTR",
    ]
    for _ in range(100):
        record = random.choice(executions(name))
        word = random.choice(list(re.finditer(rb"(?<=[= ])[\w\[\],.]+(?=[;:])", record)))
        path.write_bytes(SMALL + record[: word.start()] + random.choice(texts) + record[word.end() :])
        assert main(["replay", str(path)]) == 0
        assert "oops" not in ast.unparse(ast.parse(capsys.readouterr().out))


@pytest.mark.parametrize(
    ("log", "flags", "message"),
    [
        (b"", (), "it is empty"),
        (b"batch,channels\n1,2\n", (), "it is not a cuDNN log"),
        (gzip.compress(SMALL)[:20], (), "gzip data is cut off"),
        (b"".join(records("legacy", "Create")), (), "no call that runs anything"),
        (SMALL + b"x" * (5 << 20), (), "at most 4 MiB"),
        (SMALL.replace(b"\n", b"\r"), (), "lines end in CR alone"),
        (SMALL[:900], (), "there is nothing to replay"),
        (SMALL, ("--call", "2"), "the last call is 1"),
        (SMALL, ("--call", "0"), "numbered from 1"),
        (recorded("cudnn8"), ("--call", "7"), "cudnnRNNForwardTraining"),
    ],
    ids=range(10),
)
def test_bad_input_is_named_with_status_2(log, flags, message, replay):
    text, error = replay(log, *flags, status=2)
    assert not text and message in error


def test_a_file_that_cannot_be_read_is_named(tmp_path, capsys):
    assert main(["replay", str(tmp_path)]) == 2
    assert f"{tmp_path}: cannot be read" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("module", "limit", "message"),
    [
        (reading, "MAX_CALLS", "more than 3 calls"),
        (reading, "MAX_FORMS", "more than 3 different calls"),
        (script, "MAX_WRITTEN", "more than 3 of its calls do not repeat"),
    ],
)
def test_a_log_past_a_limit_is_refused(module, limit, message, replay, monkeypatch):
    monkeypatch.setattr(module, limit, 3)
    monkeypatch.setattr(script, "READABLE", 1)
    assert message in replay(recorded("legacy"), status=2).err
    assert "Call 2 of a cuDNN log" in replay(recorded("legacy"), "--call", "2").out


def test_a_graphs_record_is_plain_data():
    execution = execution_of(parse_record(executions("transformer")[1]))
    (attention,) = execution.operations
    assert (attention.kind, execution.engine) == ("OPERATION_SDPA_FWD", 9)
    assert execution.knobs == {"CUDNN_KNOB_TYPE_KERNEL_CFG": 7}
    tensors = dict(attention.tensors())
    assert list(tensors) == ["qDesc", "kDesc", "vDesc", "oDesc", "statsDesc", "scaleDesc"]
    assert tensors["kDesc"] == Tensor(1, 9, (8, 4, 256, 64), (256, 64, 2048, 1), 16, False, False)
    assert execution.addresses[1] == 0x7F4431000000

import bz2
import gzip
import io
import lzma
import os
import re
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cydnn.cli import documents, readers
from cydnn.cli.readers.source import MAX_LINE, MAX_LINES, MiB
from cydnn.cli.values import InputError
from cydnn.cli.workload import MAX_PROBLEMS
from support import ROOT, run_script
from support.inputs import assert_read_or_refused, listed, mutations, refusal, seeded

TABLE = b"n,c,h,w,k,r,s\n8,3,32,40,16,3,5\n"
COMMAND = b"MIOpenDriver conv -n 8 -c 3 -H 32 -W 40 -k 16 -y 3 -x 5 -F 1\n"
KINDS = [
    TABLE,
    COMMAND,
    b'{"problems": [{"input": [8, 3, 32, 40], "filter": [16, 3, 3, 5]}]}',
    b"[net]\nbatch=8\nchannels=3\nheight=32\nwidth=40\n[convolutional]\nfilters=16\nsize=3\n",
]


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@pytest.mark.parametrize("content", KINDS, ids=range(len(KINDS)))
def test_the_kind_is_told_from_the_content_in_any_encoding(content, encoding, pack):
    data = content.decode().replace("\n", "\r\n").encode(encoding)
    assert listed(pack(data)).pick("input") == [[8, 3, 32, 40]]


@pytest.mark.parametrize("count", [1, 2, 4, 100])
def test_a_log_that_starts_with_nuls_is_not_taken_for_utf16(count):
    assert listed(b"\0" * count + COMMAND).pick("input") == [[8, 3, 32, 40]]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["é", "€", "größe", "3\u00d73", "Ã", "d\u2019entrée"])
def test_a_name_in_a_very_short_file_stays_as_typed(name, encoding):
    assert listed(f"name,m,n,k\n{name},1,1,1".encode(encoding)).pick("name") == [name]


def test_the_first_accent_may_come_late():
    content = "name,m,n,k\n" + f"# {'x' * 1000}\n" * 1200 + "é,1,1,1"
    assert listed(content.encode("cp1252")).pick("name") == ["é"]


def test_names_that_may_be_garbled_are_told():
    found = listed("name,m,n,k\n卷积一,1,1,1".encode("gbk"))
    assert "read as Windows-1252" in found.warnings[0]


@pytest.mark.parametrize(("name", "pack"), [("bzip2", bz2.compress), ("xz", lzma.compress)])
def test_other_compressions_are_checked_as_gzip_is(name, pack):
    data = pack(TABLE)
    assert f"the {name} data is cut off" in refusal(data[:-6])
    assert f"the {name} data is damaged" in refusal(data[:30] + bytes(8) + data[38:])


def test_a_huge_json_of_empty_objects_is_refused_near_its_start(tmp_path):
    path = tmp_path / "huge.json.gz"
    objects = gzip.compress(b"{}," * MiB)
    path.write_bytes(gzip.compress(b'{"format_version": 1, "problems": [') + objects * 60 + b"damage")
    for load in documents.load, lambda name: list(readers.read(name, print)):
        with pytest.raises(InputError, match=r"too many small values .* in its first \d MiB"):
            load(str(path))


@pytest.mark.parametrize("kind", ["convolution", "gemm", "rnn"])
def test_results_of_any_size_are_not_too_dense(kind, monkeypatch):
    monkeypatch.setattr("cydnn.cli.readers.strict_json._ALWAYS_ALLOWED", 0)
    assert documents.load(str(ROOT / f"tests/released/stored/bench-1-{kind}.json.gz")).results


def test_gzip_members_are_joined():
    assert listed(gzip.compress(COMMAND) * 3).pick("count") == [3]


def test_a_pipe_is_read_though_it_gives_a_byte_at_a_time(monkeypatch):
    out, into = os.pipe()

    def write():
        with open(into, "wb", buffering=0) as file:
            for byte in gzip.compress(TABLE):
                file.write(bytes([byte]))

    threading.Thread(target=write).start()
    with open(out, "rb") as file:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(file))
        assert [request.fields["filter"] for request in readers.read("-", print)] == [(16, 3, 3, 5)]


def test_a_closed_standard_input_is_bad_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    with pytest.raises(InputError, match="closed"):
        list(readers.read("-", print))


def test_a_log_is_found_after_much_other_output_and_keeps_its_line_numbers():
    other = b"epoch 1, loss 0.25\n" * 150_000
    assert listed(other + COMMAND).pick("count") == [1]
    assert refusal(other + COMMAND.replace(b"-n 8", b"-n eight")).startswith("line 150001: ")


def test_a_cut_off_gzip_is_refused_unless_it_is_a_log():
    assert "cut off" in refusal(gzip.compress(TABLE)[:-6])
    assert "cut off" in refusal(gzip.compress(TABLE)[:11])
    found = listed(gzip.compress(COMMAND * 2, compresslevel=0)[:-30])
    assert found.pick("filter", "count") == [([16, 3, 3, 5], 1)]
    assert "cut off" in found.warnings[0]


def test_a_damaged_gzip_is_refused():
    assert "damaged" in refusal(gzip.compress(TABLE, compresslevel=0).replace(b"40", b"41"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b" \n\n", "empty"),
        (gzip.compress(b"", mtime=0), "empty"),
        (b"PK\x03\x04rest", "save a workbook as .xlsx or CSV"),
        (b"8,3,32,40,16,3,5\n", "It starts with '8,3,32,40,16,3,5'; a table needs a header"),
        (b"n,c,h,w,k,r,s\n", "it is a CSV or TSV table, but has no convolution"),
    ],
)
def test_a_file_of_no_use_is_refused_with_the_cause(content, cause):
    assert cause in refusal(content)


def test_a_path_that_cannot_be_opened_is_bad_input(tmp_path):
    for path, cause in (tmp_path / "missing", "No such file"), (tmp_path, "Is a directory"):
        with pytest.raises(InputError, match=cause):
            list(readers.read(str(path), print))


@pytest.mark.parametrize("start", [TABLE, COMMAND * 2], ids=["table", "commands"])
def test_a_line_past_the_limit_is_refused(start):
    assert refusal(start + b"1" * (MAX_LINE + 1)) == "line 3 is longer than the limit of 1 MiB"


def test_too_many_lines_or_problems_are_refused(monkeypatch):
    assert "more than 1,000,000 lines" in refusal(TABLE + b"\n" * MAX_LINES)
    assert MAX_PROBLEMS == 20_000
    monkeypatch.setattr("cydnn.cli.workload.MAX_PROBLEMS", 2)
    assert "more than 2 different problems" in refusal(TABLE + b"9,3,32,40,16,3,5\n7,3,32,40,16,3,5")


@pytest.mark.parametrize(
    ("start", "cause"), [(TABLE, "larger than 32 MiB unpacked"), (b"", "it is not")]
)
def test_a_gzip_of_a_huge_file_is_refused_before_its_end(start, cause):
    assert cause in refusal(gzip.compress(start) + gzip.compress(bytes(MiB)) * 4096 + b"damage")


def test_the_readers_import_no_onnx():
    assert run_script("import sys, cydnn.cli.readers; print('onnx' in sys.modules)") == "False"


@seeded
@given(st.sampled_from([b"", b"\x1f\x8b", b"\xff\xfe", *KINDS]), st.binary(), st.booleans())
def test_any_bytes_give_problems_or_an_input_error(start, rest, packed):
    assert_read_or_refused(gzip.compress(start + rest, mtime=0) if packed else start + rest)


@seeded
@given(mutations(*(gzip.compress(content, mtime=0) for content in KINDS)))
def test_a_changed_gzip_gives_problems_or_an_input_error(content):
    assert_read_or_refused(content)


def test_the_manuals_examples_are_read():
    table, command = re.findall(
        r"```(?:csv|sh)\n(.*?)```", (ROOT / "docs/bench-input.md").read_text(), re.S
    )
    assert listed(table).pick("padding", "count") == [([3, 3], 1), ([0, 3], 4)]
    assert listed(command).pick("dtype", "stride") == [("float16", [2, 2])]


def test_a_cudnn_log_goes_to_its_reader():
    log = "hello\nI! CuDNN (v91900 0) function cudnnCreate() called:\n"
    assert "CUDNN_LOGLEVEL_DBG" in refusal(gzip.compress(log.encode()))

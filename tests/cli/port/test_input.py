import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cydnn.cli.port import files, report, tokens
from cydnn.cli.port.survey import Survey
from support import ROOT, python

SOURCE = """// Müller's café
#define CHECK(x) \\
    if (x != cudaSuccess) abort()
__global__ void k(int n) {}
void f() { cudaFree(p); } // the end"""


@pytest.mark.parametrize("encoding", ["utf-8-sig", "latin-1", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_source_as_people_save_it_reads_like_a_clean_one(survey, encoding, end):
    clean = survey(SOURCE)
    assert [x["line"] for x in (*clean["traps"], *clean["kernels"])] == [3, 4]
    assert survey(SOURCE.replace("\n", end).encode(encoding)) == clean


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.write_bytes(b"\x7fELF\2\1\1\0\0\0\0cudaFree"), "it is binary"),
        (lambda path: path.write_bytes(b" " * (4 << 20) + b" "), "larger than 4 MiB"),
        (os.mkfifo, "it is a pipe"),
        (lambda path: path.symlink_to(path), "Too many levels of symbolic links"),
        (lambda path: path.mkdir(), "no file in this folder ends in .c"),
        (lambda path: path.write_text("\ncudaFree" + "(" * 257), "line 2: brackets are nested more"),
    ],
)
def test_bad_input_is_named_and_the_rest_is_reported(port, tmp_path, make, why):
    make(tmp_path / "bad.c")
    status, output, errors = port({"good.c": SOURCE}, "bad.c")
    assert (status, output) == (2, "") and errors.startswith("cydnn: bad.c: ") and why in errors
    status, output, _ = port({}, "bad.c", "good.c", "--json")
    document = json.loads(output)
    assert (status, document["files"]) == (2, ["good.c"]) and why in document["unread"][0]["why"]


def test_a_source_that_is_slow_to_lex_is_given_up(port, monkeypatch):
    monkeypatch.setattr(tokens, "MAX_SECONDS", 0.2)
    status, _, errors = port({"a.c": "cudaFree(p);" + 'R"x(\n' * 200_000}, "a.c")
    assert status == 2 and "took more than the limit of 0.2 s" in errors


def test_too_many_files_are_refused(port, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILES", 2)
    status, _, errors = port({"a.c": "", "b.c": "", "c.c": ""}, ".")
    assert status == 2 and "more than 2 sources" in errors


def test_a_folder_gives_each_source_once(port, tmp_path):
    (tmp_path / "up").symlink_to(".")
    (tmp_path / "z.c").symlink_to("a.c")
    tree = {"a.c": "", "sub/B.CU": "", ".git/c.c": "", "notes.txt": ""}
    status, output, _ = port(tree, ".", "a.c", "--json")
    assert (status, json.loads(output)["files"]) == (0, ["./a.c", "./sub/B.CU"])


PIECES = (
    "( ) { } [ ] < > <<< , ; = == != ! :: . ## \" ' /* */ // \\ \n \n#if \n#else \n#endif \n#define "
    "0 x if return template namespace __global__ cudaFree cudnnAddTensor "
    "cudaSuccess cudnnStatus_t CHECK_EQ"
)


@settings(max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(PIECES.split(" ")), max_size=30))
def test_broken_code_still_gets_a_report(pieces):
    survey, text = Survey(), " ".join(pieces)
    survey.add("a.cu", text)
    for name in report.document(survey)["names"]:
        assert all(name["name"].strip("#") in text.split("\n")[x["line"] - 1] for x in name["places"])


def test_the_command_needs_no_gpu_and_keeps_names_whole_in_a_terminal():
    example = ROOT / "docs" / "examples"
    result = python("-m", "cydnn", "port", "layer.c", cwd=example, FORCE_COLOR="1", COLUMNS="80")
    assert (result.returncode, result.stderr) == (0, "")
    assert "CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM" in result.stdout
    assert "missing 0, replaced 0" in result.stdout

import io
import sys
import zipfile

import pytest

from support.inputs import listed, refusal

openpyxl = pytest.importorskip("openpyxl")

LAYERS = [
    ["My layers"],
    [],
    [None, "name", "n", "c", "h", "w", "k", "kernel", "dtype"],
    [None, "層, 1", 2, 8.0, 16, 16, 1024, "1x3", "fp16"],
    [None, "b", 2, 8, 16, 16, 4, 3, None],
]


def workbook(change=None, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    if change:
        change(book)
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()


def test_each_visible_sheet_is_a_table_and_a_merged_cell_fills_its_rows():
    def change(book):
        book["layers"].merge_cells("I4:I5")
        book["old"].sheet_state = "hidden"

    products = [["m", "n", "k"], [8, 16, 32]]
    found = listed(workbook(change, layers=LAYERS, notes=[["Hello"]], old=LAYERS, products=products))
    assert found.pick("name", "filter", "dtype", "m", "count") == [
        ("層, 1", [1024, 8, 1, 3], "float16", None, 1),
        ("b", [4, 8, 3, 3], "float16", None, 1),
        ("", None, "float32", 8, 1),
    ]
    assert ["'notes' has no header" in found.warnings[0], "hidden" in found.warnings[1]] == [True, True]


def test_an_error_names_the_sheet_and_the_row():
    content = workbook(layers=[*LAYERS, [None, "c", 2, 8.5, 16, 16, 4, 3]])
    assert refusal(content) == "sheet 'layers': line 6: column 'c': '8.5' is not a whole number"


def test_a_damaged_workbook_is_refused():
    assert "the workbook is damaged" in refusal(workbook(layers=LAYERS)[:-40])


@pytest.mark.parametrize(
    ("added", "cause"),
    [
        (b'<mergeCells><mergeCell ref="A9:XFD99999"/></mergeCells>', "more than 2,000,000 cells"),
        (b" " * (33 << 20), "larger than 32 MiB unpacked"),
    ],
    ids=["merged", "large"],
)
def test_a_small_file_of_a_huge_workbook_is_refused(added, cause):
    file = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(workbook())) as old,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"</worksheet>", added + b"</worksheet>"))
    assert cause in refusal(file.getvalue())


def test_without_openpyxl_the_extra_is_named(monkeypatch):
    content = workbook(layers=LAYERS)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    assert "pip install 'cydnn[xlsx]'" in refusal(content)

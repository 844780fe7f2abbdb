import re
from functools import reduce

import pytest

import cydnn
from generator import listing
from support import REGENERATE, ROOT, tables

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs_from_top_to_bottom(page, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_list_of_functions_is_current():
    assert (ROOT / "docs" / "functions.md").read_text() == listing.page(tables(None)), REGENERATE


def test_every_method_that_the_tables_name_exists():
    def exists(method):
        return reduce(lambda owner, name: getattr(owner, name, None), method.split("."), cydnn)

    methods = {method for function in tables(None).functions for method in function.methods}
    assert [method for method in methods if exists(method) is None] == []


def test_every_page_can_be_reached_from_the_readme():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []

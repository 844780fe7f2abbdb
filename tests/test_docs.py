import re
from functools import reduce

import pytest
from released import surface

import cydnn
from generator import listing
from support import REGENERATE, ROOT, tables

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def links(page):
    """The files that a page links to."""
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    return {(page.parent / target).resolve() for target in targets}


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
    assert [path for path in links(page) if not path.exists()] == []


def anchors(page):
    """The names that a forge gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.M)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_to_headings(page):
    found = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text())
    targets = [(page.parent / (file or page.name), heading) for file, heading in found]
    assert [(path.name, heading) for path, heading in targets if heading not in anchors(path)] == []


def test_the_list_of_functions_is_current():
    assert (DOCS / "functions.md").read_text() == listing.page(tables(None)), REGENERATE


def test_every_method_that_the_tables_name_exists():
    def exists(method):
        return reduce(lambda owner, name: getattr(owner, name, None), method.split("."), cydnn)

    methods = {method for function in tables(None).functions for method in function.methods}
    assert [method for method in methods if exists(method) is None] == []


def test_the_contents_reach_every_page():
    listed = links(DOCS / "index.md") | {DOCS / "index.md"}
    for page, folder in (("reference.md", "api"), ("migrating.md", "migrating")):
        listed |= {path for path in links(DOCS / page) if path.parent == DOCS / folder}
    assert set(DOCS.rglob("*.md")) - listed == set()


@pytest.mark.parametrize("module", [name for name in surface.MODULES if name != "cydnn.compat"])
def test_the_reference_has_every_public_name(module):
    pages = "".join(page.read_text() for page in (DOCS / "api").glob("*.md"))
    bodies = re.findall(rf"^\.\. public:: {module}\n(.*?)^```", pages, re.S | re.M)
    assert bodies, f"no page in docs/api has {module}"
    if module == "cydnn":  # only its pages list names
        assert sorted(" ".join(bodies).split()) == sorted(cydnn.__all__)

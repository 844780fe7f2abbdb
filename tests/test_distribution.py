"""What a wheel and an sdist hold, judged without building one. `.ci/try-install` tries real ones."""

import re
import tomllib

import cydnn
from support import ROOT

PACKAGE = ROOT / "cydnn"
# Modules are shipped by themselves, and Cython's sources are only for the sdist.
CODE = {".py", ".pyc", ".so", ".pyx", ".pxd"}


def package_data():
    """The files that the patterns in pyproject.toml select. To setuptools, any folder is a package."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    for package, patterns in settings["package-data"].items():
        folders = "cydnn/**" if package == "*" else package.replace(".", "/")
        for pattern in patterns:
            yield from ROOT.glob(f"{folders}/{pattern}")


def test_every_file_of_the_package_that_is_not_code_is_shipped():
    files = {path for path in PACKAGE.rglob("[!.]*") if path.is_file() and path.suffix not in CODE}
    assert {".cu", ".cuh", ".csv", ".pyi"} <= {path.suffix for path in files}
    assert sorted(files - set(package_data())) == []


def test_deepbenchs_shapes_come_with_their_credit_and_licence():
    folder = PACKAGE / "cli" / "data"
    credit = (folder / "deepbench_credit.txt").read_text()
    assert set(re.findall(r"\w+\.csv", credit)) == {path.name for path in folder.glob("deepbench*.csv")}
    assert "Version 2.0, January 2004" in (folder / "deepbench_licence.txt").read_text()


def test_the_page_of_changes_opens_with_this_version():
    headings = re.findall(r"^## (.*)", (ROOT / "docs" / "changes.md").read_text(), re.M)
    assert cydnn.__version__ in headings[0]

"""docs/install.md keeps up with the extras and the environment variables."""

import re
import tomllib

from support import ROOT

PAGE = (ROOT / "docs" / "install.md").read_text()


def test_it_names_every_extra():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert [name for name in extras if f"`{name}`" not in PAGE] == []


def test_its_variables_are_those_that_the_package_reads():
    paths = [path for suffix in ("py", "pyx") for path in (ROOT / "cydnn").rglob(f"*.{suffix}")]
    pattern = r'(?:environ\.get\(|environ\[|getenv\()"(CYDNN_\w+)"'
    read = {name for path in paths for name in re.findall(pattern, path.read_text())}
    assert read == set(re.findall(r"^\| `(CYDNN_\w+)`", PAGE, re.M))

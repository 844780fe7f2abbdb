import re

import pytest

from support import python

TESTS = """
import pytest

@pytest.mark.parametrize("name", ["torch.absent", "torch.missing", "unheard_of"])
def test_importing(name):
    pytest.importorskip(name)

@pytest.mark.skip(reason="needs a GPU")
def test_marked():
    pass

@pytest.mark.xfail
def test_failing():
    assert False
"""


@pytest.mark.parametrize("workers", [0, 2])
def test_a_run_ends_with_a_line_for_each_reason_to_skip(tmp_path, workers):
    files = {
        "test_some.py": TESTS,
        "torch.py": "",
        "shared.py": "import pytest\npytest.importorskip('torch.absent')",
        "test_first.py": "import shared",
        "test_second.py": "import shared",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    output = python("-m", "pytest", "-p", "support.skips", "-n", workers, cwd=tmp_path).stdout
    assert re.search("what was skipped =+\n([^=]*)", output)[1].strip().splitlines() == [
        "needs PyTorch: 2 tests and 2 whole files",
        "needs a GPU: 1 test",
        "needs unheard_of: 1 test",
    ]

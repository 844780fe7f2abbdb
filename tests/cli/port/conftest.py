import json

import pytest

from cydnn.cli import main
from cydnn.cli.port import catalog


@pytest.fixture
def port(tmp_path, monkeypatch, capsys):
    """Write some files and run the command there: its status, its output and its errors."""
    monkeypatch.chdir(tmp_path)
    catalog.entry.cache_clear()

    def port(files, *arguments):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return main(["port", *arguments]), *capsys.readouterr()

    yield port
    catalog.entry.cache_clear()


@pytest.fixture
def survey(port):
    """The JSON for one source, or for several files."""

    def survey(files):
        status, output, errors = port(
            files if isinstance(files, dict) else {"a.cu": files}, ".", "--json"
        )
        assert (status, errors) == (0, "")
        return json.loads(output)

    return survey

"""Saved searches in files that are large enough to be added to in place."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import cydnn
from cydnn.tuning import appending, saved
from support import run_script

COUNT = 200


def problem(width):
    return cydnn.ConvolutionProblem.of((1, 1, 1, width), (1, 1, 1, 1))


def searches(path):
    return json.loads(path.read_bytes())["searches"]


@pytest.fixture
def path(cpu_handle, tmp_path):
    """A file with a search of width 1, and others from other GPUs."""
    path = tmp_path / "searches.json"
    cydnn.use_cache(path)
    problem(1).search(cpu_handle)
    document = json.loads(path.read_text())
    document["searches"] += [{**document["searches"][0], "gpu": str(n)} for n in range(COUNT - 1)]
    path.write_text(json.dumps(document))
    problem(1).search(cpu_handle, refresh=True)
    assert path.stat().st_size > saved.APPEND_FROM
    return path


@pytest.fixture
def save(path):
    """Saves a search of some width, through a `SearchFile`."""
    ((options, rows, _),) = next(iter(saved.SearchFile(path).entries.values()))
    return lambda file, width: file.save("a GPU", problem(width), options, rows)


def test_writers_that_take_turns_read_only_what_is_new(path, save, monkeypatch):
    files, inode = [saved.SearchFile(path), saved.SearchFile(path)], path.stat().st_ino
    monkeypatch.setattr(saved.SearchFile, "_read", None)
    for width in range(1, 11):
        save(files[width % 2], width)
        assert (len(searches(path)), path.stat().st_ino) == (COUNT + width, inode)
    assert all(files[0].rows("a GPU", problem(width)) for width in range(1, 11))


def test_superseded_searches_do_not_pile_up(path, save, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    file = saved.SearchFile(path)
    for _ in range(COUNT + 10):
        save(file, 1)
    assert COUNT < len(searches(path)) < COUNT + 10


def test_an_append_that_is_cut_short_anywhere_loses_nothing_else(path, save, monkeypatch):
    states, write = [], appending._write

    def watched(file, offset, data):
        before = path.read_bytes()
        for count in 0, 1, 2, 3, 4, 5, len(data) // 2, len(data) - 2:
            states.append(before[:offset] + data[:count] + before[offset + count :])
        write(file, offset, data)

    with monkeypatch.context() as patch:
        patch.setattr(appending, "_write", watched)
        save(saved.SearchFile(path), 1)
    assert len(states) == 16
    for state in states:
        path.write_bytes(state)
        save(saved.SearchFile(path), 2)
        assert len(searches(path)) == COUNT + 1


@pytest.mark.parametrize("failing", [0, 1])
def test_an_append_that_fails_is_undone(path, save, monkeypatch, failing):
    def sync(descriptor, calls=iter(range(2))):  # noqa: B008
        if next(calls) == failing:
            raise OSError(28, "No space left on device")

    file, before = saved.SearchFile(path), path.read_bytes()
    monkeypatch.setattr(os, "fsync", sync)
    with pytest.warns(UserWarning, match="No space left"):
        save(file, 1)
    assert path.read_bytes() == before
    assert not file.rows("a GPU", problem(1))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data[:-100],
        lambda data: data.replace(b'"format_version": 1', b'"format_version": 2'),
        lambda data: data[:-4] + b",\n{}" + data[-4:],
    ],
)
def test_a_file_that_was_spoilt_meanwhile_is_left(path, save, spoil):
    file, spoilt = saved.SearchFile(path), spoil(path.read_bytes())
    path.write_bytes(spoilt)
    with pytest.warns(UserWarning, match="not saved"):
        save(file, 1)
    assert path.read_bytes() == spoilt


def test_a_file_that_was_deleted_meanwhile_starts_anew(path, save):
    file = saved.SearchFile(path)
    path.unlink()
    save(file, 1)
    assert len(searches(path)) == 1


def test_a_file_never_grows_too_large_to_be_read(path, save, monkeypatch):
    monkeypatch.setattr(saved, "MAX_BYTES", path.stat().st_size + 100)
    with pytest.warns(UserWarning, match="would have more than"):
        save(saved.SearchFile(path), 1)
    assert len(searches(path)) == COUNT


def test_processes_that_append_at_once_lose_no_search(path):
    def run(batch):
        code = f"""
            import cydnn
            for width in range(1, 11):
                cydnn.ConvolutionProblem.of(({batch}, 1, 1, width), (1, 1, 1, 1)).search(cydnn.Handle())
        """
        run_script(code, CYDNN_CACHE=str(path), CYDNN_DEVICE="cpu")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(2, 5)))
    assert len(searches(path)) == COUNT + 30

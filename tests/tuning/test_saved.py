import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import cydnn
from cydnn.tuning import race, winners
from support import assert_close, run_script
from support.convolutions import Case


@pytest.fixture
def path(tmp_path):
    cydnn.use_cache(tmp_path / "new folder" / "searches.json")
    return tmp_path / "new folder" / "searches.json"


def reopen(path, edit=None):
    """Be a later process, after `edit` has changed the file's only search."""
    if edit:
        document = json.loads(path.read_text())
        edit(document["searches"][0])
        path.write_text(json.dumps(document))
    cydnn.forget_searches()
    cydnn.use_cache(path)


def test_a_later_process_runs_the_saved_winner_with_no_search(handle, path):
    rows = [row for row in Case().search(handle) if row.ok]
    slowest = cydnn.Algorithm(
        cydnn.capi.CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM, cydnn.capi.CUDNN_FMA_MATH
    )
    assert rows[0].choice != slowest
    reopen(path, lambda saved: saved["candidates"][0].update(choice=slowest._record()))
    code = """
        import cydnn
        from support.convolutions import Case
        handle = cydnn.Handle()
        Case().run(handle)
        print(handle.plans[0][1].choice)
    """
    assert run_script(code, CYDNN_CACHE=str(path), CYDNN_DEVICE=str(handle.device)) == str(slowest)


def test_a_saved_search_comes_back_equal_and_is_not_run_again(handle, path, monkeypatch):
    case = Case()
    first = case.search(handle, check=True)
    reopen(path)
    monkeypatch.setattr(race, "_Race", None)
    again = case.search(handle)
    assert (again.saved, first.saved, again[0]) == (True, False, first[0])
    y = case.y_desc.empty()
    again.best(*case.inputs(), y)
    assert_close(y, case.expected())


@pytest.mark.parametrize(
    "options", [{"workspace_limit": 0}, {"deterministic": True}, {"check": True}, {"refresh": True}]
)
def test_other_options_are_another_search(cpu_handle, path, options):
    Case().search(cpu_handle)
    assert not Case().search(cpu_handle, **options).saved
    assert Case().search(cpu_handle).saved


def test_a_search_that_was_cut_short_is_not_saved(cpu_handle, path):
    Case().search(cpu_handle, time_budget=0)
    assert not path.exists()


@pytest.mark.parametrize(
    ("edit", "entries"),
    [
        (lambda saved: saved.update(gpu="another"), 2),
        (lambda saved: saved.update(cudnn=90000), 2),
        (lambda saved: saved["candidates"][0].update(choice={"engine": 9999, "knobs": []}), 1),
    ],
)
def test_a_stale_entry_is_searched_again_and_other_machines_entries_stay(handle, path, edit, entries):
    case = Case()
    case.search(handle)
    reopen(path, edit)
    assert_close(case.run(handle), case.expected())
    assert not case.search(handle).saved
    assert len(json.loads(path.read_text())["searches"]) == entries


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"format": "cydnn searches", "format_version": 1, "searches": [{"gpu"', "is corrupt"),
        ('{"format": "cydnn searches", "format_version": 1, "searches": [{}]}', "no 'options'"),
        ('{"format": "cydnn searches", "format_version": 2}', "newer format version 2"),
        ('{"format_version": 1, "problems": []}', "not a file of saved searches"),
    ],
)
def test_a_file_that_cannot_be_used_is_reported_and_left(cpu_handle, path, text, words):
    path.parent.mkdir()
    path.write_text(text)
    with pytest.warns(UserWarning, match=f"not saved.*{words}"):
        assert Case().search(cpu_handle)[0].ok
    with pytest.raises(cydnn.CacheError, match=words):
        cydnn.use_cache(path)
    code = """
        import cydnn, warnings
        from support.convolutions import Case
        with warnings.catch_warnings(record=True, action="always") as caught:
            Case().search(cydnn.Handle())
        print(*(warning.message for warning in caught))
    """
    assert words in run_script(code, CYDNN_CACHE=str(path), CYDNN_DEVICE="cpu")
    assert path.read_text() == text


@pytest.mark.parametrize(
    "name",
    ["~no such user/a", ".", "file/a", "loop", "pipe", pytest.param("a" * 5000, id="long"), "file"],
)
def test_a_bad_path_is_an_error_or_from_the_variable_a_warning(cpu_handle, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_bytes(b"\xff\x80\0"), os.symlink("loop", "loop"), os.mkfifo("pipe")
    with pytest.raises(cydnn.CacheError):
        cydnn.use_cache(name)
    monkeypatch.setenv("CYDNN_CACHE", name)
    monkeypatch.setattr(winners, "_file_chosen", False)
    with pytest.warns(UserWarning, match="CYDNN_CACHE is not used"):
        assert Case().search(cpu_handle)[0].ok


@pytest.mark.parametrize("name", ["a\0b", "\ud800", "a"])
def test_a_path_that_names_nothing_is_an_error(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    if name == "a":
        tmp_path.rmdir()
    with pytest.raises(cydnn.CacheError, match="not a usable path"):
        cydnn.use_cache(name)


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(cpu_handle, path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    Case().search(cpu_handle)
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.warns(UserWarning, match="No space left"):
        Case(padding=1).search(cpu_handle)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_processes_that_share_a_file_lose_no_search(path):
    def searches(batch):
        code = f"""
            import cydnn
            for width in range(1, 26):
                cydnn.ConvolutionProblem.of(({batch}, 1, 1, width), (1, 1, 1, 1)).search(cydnn.Handle())
        """
        run_script(code, CYDNN_CACHE=str(path), CYDNN_DEVICE="cpu")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(searches, range(1, 5)))
    assert len(json.loads(path.read_text())["searches"]) == 100


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data(), value=JSON)
def test_any_damage_gives_a_result_or_a_cache_error(cpu_handle, path, data, value):
    path.unlink(missing_ok=True)
    reopen(path)
    case = Case((1, 1, 2, 2), (1, 1, 1, 1))
    case.search(cpu_handle)

    def edit(saved):
        row = saved["candidates"][0]
        owner = data.draw(st.sampled_from([saved, saved["options"], row, row["choice"]]))
        owner[data.draw(st.sampled_from(sorted(owner)))] = value

    try:
        reopen(path, edit)
    except cydnn.CacheError:
        return
    assert_close(case.run(cpu_handle), case.expected())
    assert str(case.search(cpu_handle))

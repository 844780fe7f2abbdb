"""The compiler, and its cache on disk. None of this needs a GPU."""

import os
import sys

import pytest

import cydnn
from cydnn.runtime import compiler
from support import run_script

SOURCE = "template <int N> __global__ void put(int* x) { *x = N; }"
REQUEST = SOURCE, "put<1>", (8, 0)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CYDNN_KERNEL_CACHE", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture
def compiles(monkeypatch):
    """The name of each kernel that NVRTC was asked for."""
    names, real = [], compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda *args: names.append(args[1]) or real(*args))
    return names


def outline(compiled):
    """What two compilations share. NVRTC 12.1 gives other bytes each time."""
    return compiled.symbol, compiled.cubin[:4], len(compiled.cubin)


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_new_process_reuses_a_kernel(folder):
    compiled = compiler.compile_source(*REQUEST)
    script = f"""
        from cydnn.runtime import compiler
        del compiler._compile
        print(compiler.compile_source(*{REQUEST!r}).cubin.hex())
    """
    assert compiled.cubin.startswith(b"\x7fELF")
    assert run_script(script) == compiled.cubin.hex()


def test_compiling_leaves_the_locale_as_it_was():
    script = f"""
        import locale
        from cydnn.runtime import compiler
        compiler.compile_source(*{REQUEST!r})
        compiler.compile_with_headers(*{REQUEST!r}, [], [])
        print(locale.getencoding())
    """
    assert run_script(script, LC_ALL="C.UTF-8", CYDNN_KERNEL_CACHE="") == "UTF-8"


def test_the_source_name_gpu_and_options_each_make_another_entry(folder, compiles):
    requests = [
        REQUEST,
        (SOURCE.replace("= N", "= -N"), "put<1>", (8, 0)),
        (SOURCE, "put<2>", (8, 0)),
        (SOURCE, "put<1>", (9, 0)),
        (*REQUEST, (("lineinfo", True),)),
    ]
    first, second = ([compiler.compile_source(*request) for request in requests] for _ in range(2))
    assert first == second
    assert len(set(first)) == len(compiles) == len(requests)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-100], lambda data: data[:200] + b"wrong" + data[205:]],
    ids=["emptied", "cut short", "changed"],
)
def test_a_damaged_entry_is_compiled_again_and_replaced(folder, compiles, damage):
    expected = compiler.compile_source(*REQUEST)
    entry = max(files(folder), key=lambda path: path.stat().st_size)
    entry.write_bytes(damage(entry.read_bytes()))
    again, kept = (compiler.compile_source(*REQUEST) for _ in range(2))
    assert again == kept and outline(again) == outline(expected)
    assert len(compiles) == 2


def test_a_folder_that_cannot_be_made_is_done_without(folder):
    folder.write_text("a file")
    assert compiler.compile_source(*REQUEST).cubin
    assert folder.read_text() == "a file"


def test_a_folder_that_cannot_be_written_is_still_read(folder, compiles):
    compiler.compile_source(*REQUEST)
    folders = [folder, *(path for path in folder.rglob("*") if path.is_dir())]
    try:
        for path in folders:
            path.chmod(0o500)
        if os.access(folder, os.W_OK):
            pytest.skip("this user may write anywhere")
        compiler._disk.cache_clear()
        assert compiler.compile_source(*REQUEST) != compiler.compile_source(SOURCE, "put<2>", (8, 0))
    finally:
        for path in folders:
            path.chmod(0o700)
    assert compiles == ["put<1>", "put<2>"]


def test_a_folder_may_be_deleted_while_it_is_in_use(folder):
    expected = compiler.compile_source(*REQUEST)
    folder.rename(folder.with_name("gone"))
    assert outline(compiler.compile_source(*REQUEST)) == outline(expected)


def test_the_default_folder_is_the_users_and_an_empty_name_keeps_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CYDNN_KERNEL_CACHE", "")
    compiler.compile_source(*REQUEST)
    assert not files(tmp_path)
    monkeypatch.delenv("CYDNN_KERNEL_CACHE")
    compiler.compile_source(*REQUEST)
    assert files(tmp_path / "cydnn" / "kernels")


@pytest.mark.parametrize("include", ['#include "{}"', '#include"{}"', '#  include  "{}"'])
def test_a_change_in_an_included_file_is_seen(folder, tmp_path, include):
    header, results = tmp_path / "value.h", set()
    for value in 1, 2:
        header.write_text(f"__global__ void put(int* x) {{ *x = {value}; }}")
        results.add(compiler.compile_source(include.format(header), "put", (8, 0)))
    assert len(results) == 2


def test_a_compile_error_gives_the_line_and_is_not_kept(folder, compiles):
    for _ in range(2):
        with pytest.raises(
            cydnn.CompileError, match=r'(?s)put does not compile.*\(2\).*"y" is undefined'
        ):
            compiler.compile_source("\n__global__ void put() { y = 1; }", "put", (8, 0))
    assert len(compiles) == 2


def test_the_users_own_files_in_a_named_folder_stay(folder, monkeypatch):
    monkeypatch.setattr(compiler, "CACHE_BYTES", 1 << 16)  # which these files exceed
    mine = [folder / "tmp" / "checkpoint.pt", folder / "entries" / "01" / "diary", folder / "notes"]
    for path in mine:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(1 << 17))
        os.utime(path, (0, 0))
    compiler.compile_source(*REQUEST)
    assert set(files(folder)) > set(mine)


def test_without_cuda_core_nothing_is_stored_and_a_kernel_says_why(tmp_path, monkeypatch):
    monkeypatch.setenv("CYDNN_KERNEL_CACHE", str(tmp_path))
    for module in "cuda.core", "cuda.core.utils":
        monkeypatch.setitem(sys.modules, module, None)
    assert compiler.stored("a plan") is None
    with pytest.raises(cydnn.LibraryError, match="kernels need cuda.core"):
        compiler.compile_source(*REQUEST)

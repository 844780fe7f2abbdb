"""Ctrl-C during a search, and a kill or a fork during a write of a cache."""

import itertools
import json
import signal
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

import cydnn
from cydnn.runtime import compiler
from cydnn.tuning import race
from support import python, run_script
from support.convolutions import Case

# The child is killed with half of its data on the disk.
KILLED_IN_A_WRITE = """
import os, signal
def die(descriptor):
    os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
    os.kill(os.getpid(), signal.SIGKILL)
os.fsync = die
"""


def kill_in_a_write(code, **variables):
    result = python("-c", KILLED_IN_A_WRITE + textwrap.dedent(code), CYDNN_DEVICE="cpu", **variables)
    assert result.returncode == -signal.SIGKILL, result.stderr


def test_ctrl_c_ends_a_search_and_leaves_the_handle_and_the_cache_as_they_were(device, tmp_path):
    code = """
        import os, signal, threading, cydnn
        from cydnn.tuning import race
        from support import assert_close
        from support.convolutions import Case
        signal.signal(signal.SIGINT, signal.default_int_handler)
        home, case, real, errors = cydnn.Stream(), Case(), race._Race.work, []
        handle = cydnn.Handle(stream=home)
        for last in 1, 2, 3:  # on a GPU, the second run is inside a capture
            runs = []
            def work(race, runner):
                def run():
                    real(race, runner)()
                    runs.append(None)
                    if len(runs) == last:
                        signal.raise_signal(signal.SIGINT)
                return run
            race._Race.work = work
            try:
                case.search(handle)
            except KeyboardInterrupt as error:
                errors.append(error)  # with its traceback, as a notebook does
            cydnn.synchronize()
            other = threading.Thread(target=lambda: assert_close(case.run(handle), case.expected()))
            other.daemon = True
            other.start(), other.join(60)
            assert handle.stream is home and not other.is_alive()
        race._Race.work = real
        print(len(errors), os.path.exists(os.environ["CYDNN_CACHE"]))
        print(case.search(handle, time_budget=0)[0].ok)
    """
    output = run_script(code, CYDNN_DEVICE=str(device), CYDNN_CACHE=str(tmp_path / "searches.json"))
    assert output.split() == ["3", "False", "True"]


def test_ctrl_c_at_any_step_around_a_search_gives_the_handle_back(cpu_handle):
    """Python looks for a signal where a function of its own begins or resumes."""
    home, problem = cpu_handle.stream, cydnn.ConvolutionProblem.of((1, 1, 1, 1), (1, 1, 1, 1))
    problem.search(cpu_handle)
    searching = cydnn.search.__code__, race.results_of.__code__
    with ThreadPoolExecutor(1) as other:
        for step in itertools.count():
            steps = itertools.count()

            def interrupt(frame, event, _, steps=steps, step=step):
                caller = frame.f_back.f_code
                if event == "call" and caller in searching and next(steps) == step:
                    raise KeyboardInterrupt

            try:
                sys.setprofile(interrupt)
                problem.search(cpu_handle)
                break
            except KeyboardInterrupt:
                assert cpu_handle.stream is home
                assert other.submit(lambda: cpu_handle.stream).result(60) is home
            finally:
                sys.setprofile(None)
    assert step > 10


@pytest.mark.parametrize("earlier", [0, 1])
def test_a_kill_during_a_write_loses_only_that_search(cpu_handle, tmp_path, earlier):
    path = tmp_path / "searches[1].json"
    cydnn.use_cache(path)
    for _ in range(earlier):
        Case().search(cpu_handle)
    code = "import cydnn, support.convolutions as c; c.Case(padding=1).search(cydnn.Handle())"
    kill_in_a_write(code, CYDNN_CACHE=str(path))
    assert len(list(tmp_path.iterdir())) == 2
    cydnn.use_cache(path)
    assert not Case(padding=1).search(cpu_handle).saved
    assert len(json.loads(path.read_text())["searches"]) == earlier + 1
    assert list(tmp_path.iterdir()) == [path]


def test_a_kill_during_a_write_loses_only_that_kernel(tmp_path, monkeypatch):
    source = "template <int N> __global__ void put(int* x) { *x = N; }"
    earlier, lost = (source, "put<1>", (8, 0)), (source, "put<2>", (8, 0))
    monkeypatch.setenv("CYDNN_KERNEL_CACHE", "")
    fresh = compiler.compile_source(*lost)
    monkeypatch.setenv("CYDNN_KERNEL_CACHE", str(tmp_path))
    first = compiler.compile_source(*earlier)
    kill_in_a_write(f"from cydnn.runtime import compiler; compiler.compile_source(*{lost!r})")
    expected = compiler.compile_source(*lost)  # NVRTC 12.1 gives other bytes each time
    assert (expected.symbol, len(expected.cubin)) == (fresh.symbol, len(fresh.cubin))
    monkeypatch.delattr(compiler, "_compile")
    assert [compiler.compile_source(*request) for request in (earlier, lost)] == [first, expected]


def test_a_child_forked_during_a_write_does_not_keep_the_file_locked(tmp_path):
    code = f"""
        import fcntl, os, pathlib
        from cydnn.runtime import files
        path, (reader, writer) = pathlib.Path({str(tmp_path / "searches.json")!r}), os.pipe()
        with files.locked(path):
            if not os.fork():
                os.close(writer), os.read(reader, 1), os._exit(0)
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.close(writer), os.wait()
    """
    run_script(code)

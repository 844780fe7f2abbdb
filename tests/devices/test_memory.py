"""The count of memory in use, and what happens when it runs out."""

import gc

import pytest

import cydnn
from cydnn import capi, devices, ops
from cydnn.runtime import memory
from cydnn.runtime.devices import resolve
from support import assert_close, run_script
from support.convolutions import Case

FFT = capi.CUDNN_CONVOLUTION_FWD_ALGO_FFT  # which always needs a workspace
MIB = 1 << 20


@pytest.fixture
def in_use(device):
    """The bytes in use, once no earlier test's arrays can still go."""
    gc.collect()
    cydnn.synchronize()
    gc.collect()
    return cydnn.memory_usage().used


@pytest.fixture
def bound(device):
    """Sets the bytes in use at which memory runs out."""

    def set_bound(nbytes):
        cydnn.release_memory()  # a spare small block would be given out whatever the bound
        memory.set_bound(resolve(device), nbytes)

    yield set_bound
    memory.set_bound(resolve(device), None)


@pytest.mark.parametrize("size", [1000, MIB])  # small blocks are reused without the pool
def test_memory_in_use_follows_the_arrays_and_the_peak_stays(in_use, size):
    cydnn.empty(size, "uint8")
    devices.reset_peak_memory()
    first, second = cydnn.empty(size, "uint8"), cydnn.empty(size, "uint8")
    view = first[10:]
    del first
    used, reserved, peak = cydnn.memory_usage()
    assert reserved >= used == peak == in_use + 2 * size
    second.close()
    del second, view
    assert cydnn.memory_usage()[::2] == (in_use, in_use + 2 * size)
    devices.reset_peak_memory()
    assert cydnn.memory_usage().peak == in_use


def test_results_count_toward_the_peak(in_use):
    x = cydnn.zeros(1000)
    devices.reset_peak_memory()
    ops.add(ops.add(x, x), x)
    assert cydnn.memory_usage().peak == in_use + 3 * x.nbytes


def test_when_memory_runs_out_the_workspaces_of_all_handles_make_room(handle, bound, in_use):
    case, other = Case(), cydnn.Handle(stream=cydnn.Stream())
    bound(1)
    with pytest.raises(MemoryError):  # which empties the workspaces that earlier tests have left
        cydnn.empty(MIB, "uint8")
    bound(None)
    for each in handle, other:
        case.run(each, algo=FFT)
    cached = handle.workspace.nbytes + other.workspace.nbytes
    bound(cydnn.memory_usage().used)
    array = cydnn.empty(cached, "uint8")
    assert handle.workspace.nbytes == other.workspace.nbytes == 0 < cached
    with pytest.raises(cydnn.OutOfMemoryError, match=f"could not allocate {cached:,} bytes"):
        cydnn.empty(cached, "uint8")
    del array
    bound(None)
    assert_close(case.run(handle, algo=FFT), case.expected())


def test_a_call_that_runs_out_leaves_its_handle_usable(handle, bound):
    case = Case()
    inputs, out = case.inputs(), case.y_desc.empty()
    bound(1)
    with pytest.raises(MemoryError, match=r"could not allocate [\d,]+ bytes .* arrays use [\d,]+"):
        case.run(handle, inputs=inputs, out=out, algo=FFT)
    bound(None)
    assert_close(case.run(handle, inputs=inputs, out=out, algo=FFT), case.expected())


def test_an_absurd_size_is_refused_and_counts_for_nothing(in_use):
    devices.reset_peak_memory()
    with pytest.raises(cydnn.OutOfMemoryError, match="could not allocate 1,125,899,906,842,624 bytes"):
        cydnn.empty(1 << 50, "uint8")
    assert cydnn.memory_usage().peak == in_use


def test_a_shortage_leaves_a_buffer_that_the_caller_asked_for(bound):
    workspace = cydnn.Workspace()
    address = workspace.get(MIB).ptr
    bound(1)
    with pytest.raises(cydnn.OutOfMemoryError):
        cydnn.empty(MIB)
    assert workspace.get(MIB).ptr == address


@pytest.mark.gpu
def test_a_shortage_hands_the_pools_free_memory_back():
    code = """
        import cydnn
        cydnn.empty(64 << 20, "uint8")
        print(cydnn.memory_usage().reserved >= 64 << 20)
        try:
            cydnn.empty(1 << 50, "uint8")
        except cydnn.OutOfMemoryError:
            print(cydnn.memory_usage().reserved < 64 << 20)
    """
    assert run_script(code).split() == ["True", "True"]

"""Which thread learns of an index that a kernel found out of range."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import cydnn
from cydnn import ops
from cydnn.runtime import devices, faults
from support import stall


@pytest.fixture
def worker():
    with ThreadPoolExecutor(1) as pool:
        yield lambda *call: pool.submit(*call).result()


def test_a_record_waits_for_its_own_thread(cpu_handle, worker):
    worker(faults.record, devices.CPU, "take", 7, 4)
    assert ops.take(cydnn.zeros(4), cydnn.zeros(1, "int64")).to_host() == 0
    faults.record(devices.CPU, "take", 9, 4)
    with pytest.raises(cydnn.ArrayIndexError, match="index 7"):
        worker(faults.check, devices.CPU)
    worker(faults.check, devices.CPU)
    with pytest.raises(cydnn.ArrayIndexError, match="index 9"):
        faults.check(devices.CPU)


def test_the_record_of_a_thread_that_has_ended_is_not_lost(worker):
    thread = threading.Thread(target=faults.record, args=(devices.CPU, "take", 7, 4))
    thread.start(), thread.join()
    worker(faults.address, devices.CPU)
    with pytest.raises(cydnn.ArrayIndexError, match="index 7"):
        faults.check(devices.CPU)
    faults.check(devices.CPU)


def test_threads_that_come_and_go_reuse_records():
    addresses = set()
    for _ in range(20):
        thread = threading.Thread(target=lambda: addresses.add(faults.address(devices.CPU)))
        thread.start(), thread.join()
    assert len(addresses) == 1


def scene():
    """A warm call of `take` on the GPU, whose index is now out of range, and its handle."""
    handle = cydnn.Handle(stream=cydnn.Stream())
    x, index, out = cydnn.zeros(4), cydnn.zeros(1, "int64"), cydnn.zeros(1)

    def take():
        ops.take(x, index, out=out, handle=handle)

    take(), index.fill(9), cydnn.synchronize()
    return handle, take


@pytest.mark.gpu
def test_a_wait_in_another_thread_leaves_the_error(worker):
    handle, take = scene()
    stall(handle.stream)  # so that the call itself returns before its kernel runs
    with pytest.raises(cydnn.ArrayIndexError, match="take.*index 9"):
        worker(take)
        try:
            cydnn.synchronize()
        except cydnn.ArrayIndexError:
            pytest.fail("the error reached another thread")
        worker(handle.synchronize)


@pytest.mark.gpu
def test_a_graph_reports_to_a_thread_that_did_not_capture_it(worker):
    handle, take = scene()

    def capture():
        with handle.capture() as graph:
            take()
        return graph

    graph = worker(capture)
    with pytest.raises(cydnn.ArrayIndexError, match="take.*index 9"):
        graph.launch(), cydnn.synchronize()

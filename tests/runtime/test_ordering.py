"""Streams wait for each other where their parts of an allocation overlap, and nowhere else."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import cydnn
from cydnn.capi import *
from support import fake_driver, orders, stall


@pytest.fixture(scope="module")
def run():
    """Runs a function in a process that has the fake driver."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), fake_driver.install) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("workspace", [0, 1024, 1001])
def test_groups_of_channels_run_side_by_side(run, channels_last, workspace):
    run(orders.grouped_convolution, channels_last, workspace)


@pytest.mark.parametrize(
    "program",
    [
        orders.halves_never_wait_again,
        orders.readers_wait_once,
        orders.a_kernel_may_touch_all_that_a_pointer_points_into,
        orders.copies_and_cublas_order_their_extents,
    ],
)
def test_a_stream_waits_only_for_what_it_must(run, program):
    run(program)


@pytest.mark.parametrize(("seed", "streams"), [(0, 2), (1, 5), (2, 40)])
def test_no_two_streams_race(run, seed, streams):
    run(orders.random_work, seed, streams)


@pytest.mark.parametrize("streams", [3, 200])
def test_freeing_follows_every_part(run, streams):
    run(orders.freeing_follows_every_part, streams)


@pytest.mark.gpu
def test_a_busy_stream_holds_up_only_those_that_share_its_part():
    slow, beside, after = (cydnn.Stream(0) for _ in range(3))
    pointer = cydnn.zeros(256, "uint8", device=0).as_pointer()
    cudaMemsetAsync(pointer + 128, 9, 128, beside)  # loads what the fill needs
    cydnn.synchronize(0)
    stall(slow)
    cudaMemsetAsync(pointer, 1, 128, slow)
    filled = slow.record()
    cudaMemsetAsync(pointer + 128, 2, 128, beside)
    beside.synchronize()
    assert not filled.done
    cudaMemsetAsync(pointer + 127, 3, 2, after)
    np.testing.assert_array_equal(pointer.to_host(), [1] * 127 + [3, 3] + [2] * 127)

"""A capture on a GPU keeps to the driver's rules, as a fake one tells."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from support import captures


@pytest.mark.parametrize("program", [captures.allocating_and_freeing, captures.forking_and_joining])
def test_a_capture_is_not_spoiled(program):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), captures.install) as pool:
        pool.submit(program).result()

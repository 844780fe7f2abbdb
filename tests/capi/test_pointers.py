"""Typed pointers do what C programs do with a pointer."""

import numpy as np
import pytest

from cydnn.capi import *

pytestmark = pytest.mark.usefixtures("device")


def counting(count, dtype="float32"):
    host = np.arange(count).astype(dtype)
    pointer = cudaMalloc(host.nbytes, dtype)
    cudaMemcpy(pointer, host, host.nbytes, cudaMemcpyHostToDevice)
    return pointer


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
def test_steps_count_elements(dtype):
    p = start = counting(11, dtype)
    assert (p + 3).ptr == p.ptr + 3 * np.dtype(dtype).itemsize
    assert (3 + p) == (np.int64(3) + p) == (p + np.int32(3)) == (p + 7 - 4) == (p + 7 + -4)
    p += 9
    p -= 2
    assert p.to_host().tolist() == [7, 8, 9, 10]
    assert (p - start, start - p, start.size) == (7, -7, 11)


def test_a_loop_ends_one_past_the_end():
    p = counting(6)
    end, seen = p + 6, []
    while p != end:
        assert p < end and p <= end and end > p and end >= p and not p >= end
        seen.append(p[0].to_host())
        p += 2
    assert seen == [0, 2, 4]
    assert {end: "end"}[p] == "end"

"""`solver.lstsq` beside CuPy: the time from the call until the solution is on the GPU.

CuPy's fastest way is `cupyx.lapack.gels`, which is QR too, and checks neither the rank nor for NaN.
Those checks are most of the gap.
`cupy.linalg.lstsq` is by SVD, and takes over ten times as long at 4096 by 256.
"""

import time
from functools import partial

import cupy
import cupyx.lapack
import numpy as np
from harness import heading, medians, report_beside

from cydnn import solver

# Rows, columns, right-hand sides, and the type.
PROBLEMS = [
    (512, 64, 1, "float32"),
    (4096, 256, 1, "float32"),
    (4096, 256, 1, "float64"),
    (4096, 256, 32, "float64"),
    (4096, 256, 256, "float32"),
    (1024, 1024, 1, "float64"),
    (100_000, 64, 1, "float32"),
]


def timed(work):
    start = time.perf_counter()
    work()
    cupy.cuda.get_current_stream().synchronize()
    return time.perf_counter() - start


def compare(m, n, k, dtype):
    rng = np.random.default_rng(0)
    a, b = (cupy.asarray(rng.standard_normal(s, dtype)) for s in ((m, n), (m, k) if k > 1 else m))
    ways = {"solver.lstsq": solver.lstsq, "cupyx.lapack.gels": cupyx.lapack.gels}
    ours, theirs = solver.lstsq(a, b).to_host(), cupyx.lapack.gels(a, b).get()
    assert np.abs(ours - theirs).max() <= 1e-3 * np.abs(theirs).max()
    times = medians({name: partial(timed, partial(way, a, b)) for name, way in ways.items()}, 15)
    report_beside(f"{m} by {n}, {k} right-hand, {dtype}", *times.values())


if __name__ == "__main__":
    heading(f"Beside CuPy {cupy.__version__}", ("cydnn, µs", "CuPy, µs", "ratio"))
    for problem in PROBLEMS:
        compare(*problem)

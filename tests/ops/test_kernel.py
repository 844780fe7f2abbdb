"""`ops.Kernel`. The reference device compiles the source and checks the arguments too."""

import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cydnn
from cydnn import ops
from support.formulas import rounded

pytestmark = pytest.mark.usefixtures("device")

AXPY = """
__global__ void axpy(int n, T a, const T* __restrict__ x, T* y) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = T(float(a) * float(x[i]) + float(y[i]));
}
"""
TEMPLATE = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\ntemplate <typename T>" + AXPY
REVERSE = """
__global__ void reverse(int* x, int n) {
    extern __shared__ int held[];
    for (int i = threadIdx.x; i < n; i += blockDim.x) held[i] = x[i];
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += blockDim.x) x[i] = held[n - 1 - i];
}
"""
GATHER = """
struct Pair { int whole; float real; };
__global__ void gather(double* to, bool a, short b, long long c, double d, Pair e, const void* f) {
    to[0] = a, to[1] = b, to[2] = c, to[3] = d, to[4] = e.whole, to[5] = e.real, to[6] = f == nullptr;
    to[7] = gridDim.x * 100 + gridDim.y * 10 + gridDim.z;
    to[8] = blockDim.x * 100 + blockDim.y * 10 + blockDim.z;
}
"""


def axpy_on_host(n, a, x, y):
    y[:n] = a * x[:n] + y[:n]


plain = ops.Kernel('using T = float;\nextern "C"' + AXPY, "axpy", reference=axpy_on_host)


def test_a_kernel_runs_on_arrays_and_numbers():
    x, y = cydnn.to_device(np.arange(300, dtype="float32")), cydnn.empty(301).fill(1)
    plain(3, 128, 299, 2, x, y[1:])
    assert_array_equal(y.to_host(), [1, *range(1, 598, 2), 1])


@pytest.mark.parametrize(
    ("name", "dtype"), [("double", "float64"), ("__half", "float16"), ("__nv_bfloat16", "bfloat16")]
)
def test_a_template_is_named_with_its_arguments(name, dtype):
    kernel = ops.Kernel(TEMPLATE, f"axpy<{name}>", reference=axpy_on_host)
    x, y = (cydnn.to_device(rounded(np.arange(40), dtype)) for _ in range(2))
    kernel(1, 64, 40, 0.5, x, y)
    assert_array_equal(y.to_host().astype(float), 1.5 * np.arange(40))
    with pytest.raises(cydnn.ArgumentTypeError, match=f"argument 2: expected a pointer to {dtype}"):
        kernel(1, 64, 40, 0.5, cydnn.zeros(40), y)


@pytest.mark.parametrize("n", [100, 15_000])
def test_dynamic_shared_memory_may_pass_48_kilobytes(n):
    kernel = ops.Kernel(REVERSE, "reverse", reference=lambda x, n: np.copyto(x, x[::-1]))
    x = cydnn.to_device(np.arange(n, dtype="int32"))
    kernel(1, 256, x, n, shared_memory=4 * n)
    assert_array_equal(x.to_host(), np.arange(n)[::-1])


def test_parameters_of_each_kind_arrive():
    def reference(to, a, b, c, d, e, f):
        to[:] = a, b, c, d, *struct.unpack("if", e), f is None, 231, 412

    to, pair = cydnn.zeros(9, "float64"), struct.pack("if", 7, 0.5)
    ops.Kernel(GATHER, "gather", reference=reference)(
        (2, 3), (4, 1, 2), to, True, -3, 1 << 40, 0.1, pair, None
    )
    assert_array_equal(to.to_host(), [1, -3, 1 << 40, 0.1, 7, 0.5, 1, 231, 412])


def test_an_empty_grid_does_nothing():
    y = cydnn.empty(4).fill(1)
    plain(0, 32, 4, 1.0, y, y)
    assert_array_equal(y.to_host(), 1)


def test_a_kernel_takes_pytorchs_tensors(device, torch):
    x, y = (torch.ones(40, device="cpu" if device == "cpu" else "cuda") for _ in range(2))
    plain(1, 64, 40, 2.0, x, y)
    assert_array_equal(y.cpu().numpy(), 3)


@pytest.mark.gpu
@pytest.mark.parametrize("device", [0], indirect=True)
def test_a_kernel_can_be_captured(handle):
    x, y = cydnn.empty(40).fill(1), cydnn.zeros(40)
    plain(1, 64, 40, 1.0, x, y, handle=handle)
    with handle.capture() as graph:
        plain(1, 64, 40, 2.0, x, y, handle=handle)
    graph.launch()
    graph.launch()
    assert_array_equal(y.to_host(), 5)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_the_reference_device_needs_a_reference():
    with pytest.raises(cydnn.NotSupportedError, match="give a reference"):
        ops.Kernel(REVERSE, "reverse")(1, 1, None, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: plain(1, 1, 4, 1.0, x), "axpy: it takes 4 arguments, not 3"),
        (lambda x: plain(1, 1, 1.5, 1.0, x, x), "axpy: argument 0: 1.5 does not fit int32"),
        (lambda x: plain(1, 1, 1 << 31, 1.0, x, x), "argument 0: 2147483648 does not fit int32"),
        (lambda x: plain(1, 1, 4, x, x, x), "argument 1: expected float32, not DeviceArray"),
        (lambda x: plain(1, 1, 4, 1.0, 1.0, x), "argument 2: expected a pointer to float32, not 1.0"),
        (lambda x: plain(1, 1, 4, 1.0, x, x.view("int32")), "argument 3: .* the array is int32"),
        (lambda x: plain(1, 1, 4, 1.0, np.ones(4), x), "argument 2: .*cydnn.to_device"),
        (lambda x: plain((1, 1, 1, 1), 1, 4, 1.0, x, x), "grid must be one to three sizes"),
        (lambda x: plain((1, 1 << 16), 1, 4, 1.0, x, x), "at most 65535 blocks"),
        (lambda x: plain(1, (64, 32), 4, 1.0, x, x), "at most 1024 threads"),
        (lambda x: plain(1, 1, 4, 1.0, x, x, shared_memory=-1), "shared_memory must be"),
        (lambda x: ops.Kernel(REVERSE, "reversed")(1, 1), '"reversed" is undefined'),
        (lambda x: ops.Kernel("\n__global__ void k() { y = 1; }", "k")(1, 1), r'\(2\): .*"y"'),
        (lambda x: ops.Kernel(REVERSE.encode(), "reverse"), "as strings"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(cydnn.Error, match=message):
        call(cydnn.zeros(4))


BOTH_KINDS = """
__global__ void both(float* y, int last) {
    __shared__ volatile float fixed[4096];
    extern __shared__ volatile float given[];
    fixed[threadIdx.x] = 1;
    given[last - threadIdx.x] = 2;
    __syncthreads();
    y[0] = fixed[1] + given[last];
}
"""


@pytest.mark.gpu
def test_static_and_dynamic_shared_memory_count_together():
    kernel, y = ops.Kernel(BOTH_KINDS, "both"), cydnn.zeros(1, device=0)
    kernel(1, 32, y, (10 << 10) - 1, shared_memory=40 << 10)
    assert y.to_host()[0] == 3
    with pytest.raises(cydnn.ArgumentError, match="declares 16,384, and shared_memory adds 1,048,576"):
        kernel(1, 32, y, 31, shared_memory=1 << 20)


def test_a_kernel_follows_a_change_of_its_source():
    kernel = ops.Kernel("__global__ void k(int n) {}", "k", reference=lambda n: None)
    kernel(1, 1, 5)
    kernel.source = "__global__ void k() {}"
    with pytest.raises(cydnn.ArgumentTypeError, match="takes 0 arguments"):
        kernel(1, 1, 5)


def test_a_reference_that_runs_out_of_memory_gives_our_error(cpu_handle):
    kernel = ops.Kernel("__global__ void k() {}", "k", reference=lambda: np.empty(1 << 60, np.uint8))
    with pytest.raises(cydnn.OutOfMemoryError, match="k: the host has no room"):
        kernel(1, 1, handle=cpu_handle)

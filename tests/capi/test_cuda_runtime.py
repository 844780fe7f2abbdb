"""Statuses, devices, streams, host memory and rows, by the CUDA runtime's names."""

import ctypes
import re
from concurrent.futures import ThreadPoolExecutor
from inspect import isfunction

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cydnn
from cydnn import capi
from cydnn.capi import *
from support import ROOT, headers, stall


def macros(library):
    found = re.findall(
        r"#define\s+(\w+)\s+\(*(?:cudaStream_t\))?(0x\w+|\d+)\)?\s*\n", headers.text(library)
    )
    return {name: int(value, 0) for name, value in found}


def test_flags_are_the_headers():
    theirs = macros("cudart") | headers.enums("cudart")["cudaGraphInstantiateFlags"]
    ours = {name: getattr(capi, name) for name in capi.__all__ if name.startswith("cuda")}
    ours = {name: value for name, value in ours.items() if type(value) is int}
    assert len(ours) > 25
    assert ours == {name: theirs[name] for name in ours}


@pytest.mark.parametrize(
    ("library", "name"),
    [("cudart", "CUDART_VERSION"), ("cublas", "CUBLAS_VER_MAJOR"), ("curand", "CURAND_VER_MAJOR")],
)
def test_a_version_constant_is_no_older_than_the_headers_major(library, name):
    scale = 1000 if library == "cudart" else 1
    assert 0 <= getattr(capi, name) // scale - macros(library)[name] // scale <= 1


def test_each_status_has_the_name_and_the_words_of_libcudart():
    dll = ctypes.CDLL(headers.installed("cudart").path)
    dll.cudaGetErrorString.restype = ctypes.c_char_p
    for status in cudaError_t:
        assert cudaGetErrorString(status) == dll.cudaGetErrorString(int(status)).decode()
    declared = headers.enums("cudart")["cudaError_t"]
    known = [status for status in cudaError_t if int(status) < 220 and status.name in declared]
    assert [cudaGetErrorName(int(status)) for status in known] == [status.name for status in known]
    assert cudaGetErrorString(cudaErrorMemoryAllocation) == "out of memory"
    results = None, True, False
    assert [*map(cudaGetErrorName, results)] == ["cudaSuccess", "cudaSuccess", "cudaErrorNotReady"]
    assert "unrecognized" in cudaGetErrorString(-5)


def test_a_result_compares_with_a_status_as_in_c(device):
    event = cudaEventCreate()
    cudaEventRecord(event)
    assert cudaDeviceSynchronize() == cudaSuccess
    assert cudaEventQuery(event) is cudaStreamQuery(None) is True
    assert cudaEventQuery(event) == cudaSuccess
    assert cudaStreamQuery(None) != cudaErrorNotReady
    pending = False
    assert pending == cudaErrorNotReady and pending != cudaSuccess
    assert (cudaSuccess, cudaErrorNotReady, bool(cudaSuccess)) == (0, 600, False)
    assert f"{cudaErrorNoDevice:4d} {cudaErrorNoDevice} {cudaSuccess!r}" == " 100 100 cudaSuccess"
    assert {2: "memory"}[cudaErrorMemoryAllocation] == "memory"


@pytest.mark.parametrize(
    ("call", "status"),
    [
        (lambda: cudaMalloc(1 << 58), cudaErrorMemoryAllocation),
        (lambda: cudaSetDevice(99), cudaErrorInvalidDevice),
        (lambda: cudaMemset(cudaMalloc(4), 0, 5), cudaErrorInvalidValue),
        (lambda: cudaHostUnregister(np.zeros(4)), cudaErrorHostMemoryNotRegistered),
    ],
)
def test_the_last_error_is_this_threads_until_it_is_read(device, call, status):
    cudaGetLastError()
    with pytest.raises(cydnn.Error):
        call()
    cudaDeviceSynchronize()
    with ThreadPoolExecutor() as pool:
        assert pool.submit(cudaGetLastError).result() is cudaSuccess
    assert cudaPeekAtLastError() is cudaGetLastError() is status
    assert cudaGetLastError() is cudaSuccess


def test_properties_have_the_names_of_the_headers_struct():
    body = re.search(r"cudaDeviceProp\s*\{(.*?)\}", headers.text("cudart"), re.S)[1]
    removed = "clockRate memoryClockRate deviceOverlap kernelExecTimeoutEnabled computeMode"
    known = {*re.findall(r"(\w+)(?:\[\d+\])?;", body), *removed.split()}
    assert set(cudaDeviceProp._fields) - known <= {"singleToDoublePrecisionPerfRatio"}


def test_attributes_have_the_drivers_numbers():
    from cuda.bindings.driver import CUdevice_attribute

    def bare(name):
        return re.sub("CU_DEVICE_ATTRIBUTE|cudaDevAttr|IMUM|_", "", name).upper()

    theirs = {(bare(name), int(value)) for name, value in CUdevice_attribute.__members__.items()}
    differ = {a.name for a in cudaDeviceAttr if (bare(a.name), int(a)) not in theirs}
    assert differ <= {  # the same attributes, under other words
        "cudaDevAttrIsMultiGpuBoard",
        "cudaDevAttrHostRegisterReadOnlySupported",
        "cudaDevAttrMemoryPoolSupportedHandleTypes",
        "cudaDevAttrIpcEventSupport",
    }


def test_a_device_has_the_limits_that_launches_are_sized_by(device):
    found = cudaGetDeviceProperties(0)
    assert (found.warpSize, found.maxThreadsDim) == (32, (1024, 1024, 64))
    assert (found.maxGridSize[0], found.sharedMemPerBlock) == (2**31 - 1, 49152)
    assert found.major == cudaDeviceGetAttribute(cudaDevAttrComputeCapabilityMajor, 0) >= 7
    assert found.multiProcessorCount > 0 and len(found.uuid) == 16
    assert found.totalGlobalMem == cudaMemGetInfo().total
    assert re.fullmatch(r"\w{4}:\w\w:\w\w\.0", cudaDeviceGetPCIBusId(13, 0))
    assert cudaDeviceCanAccessPeer(0, 0) == 0
    assert cudaDriverGetVersion() // 1000 >= cudaRuntimeGetVersion() // 1000 >= 12
    with pytest.raises(ValueError, match="cudaGetDeviceProperties: there is no device 99"):
        cudaGetDeviceProperties(99)
    with pytest.raises(TypeError, match="attr: expected a cudaDeviceAttr, not cudaLimitStackSize"):
        cudaDeviceGetAttribute(cudaLimitStackSize, 0)


@pytest.mark.gpu
def test_properties_are_those_that_the_runtime_gives():
    from cuda.bindings import runtime

    theirs, ours = runtime.cudaGetDeviceProperties(0)[1], cudaGetDeviceProperties(0)
    assert (ours.name, ours.uuid) == (theirs.name.decode(), bytes(theirs.uuid.bytes))
    for name in ours._fields[2:]:
        assert_array_equal(getattr(ours, name), getattr(theirs, name, getattr(ours, name)), name)


def test_flags_and_limits_are_read_back(device):
    flags, size = cudaGetDeviceFlags(), cudaDeviceGetLimit(cudaLimitStackSize)
    try:
        cudaSetDeviceFlags(cudaDeviceScheduleBlockingSync | cudaDeviceMapHost)
        cudaDeviceSetLimit(cudaLimitStackSize, 2048)
        assert (cudaGetDeviceFlags(), cudaDeviceGetLimit(cudaLimitStackSize)) == (12, 2048)
    finally:
        cudaSetDeviceFlags(flags)
        cudaDeviceSetLimit(cudaLimitStackSize, size)
    with pytest.raises(ValueError, match="more than one"):
        cudaSetDeviceFlags(cudaDeviceScheduleSpin | cudaDeviceScheduleYield)


def test_a_reset_leaves_every_librarys_objects(handle, torch):
    theirs = torch.arange(4.0, device="cpu" if handle.device == "cpu" else "cuda")
    ours = cydnn.to_device(np.ones(4, np.float32))
    with pytest.raises(cydnn.Error):
        cudaMalloc(-1)
    cudaDeviceReset()
    assert cudaGetLastError() == cudaSuccess
    assert cydnn.blas.dot(ours, theirs * 2, handle=handle).to_host() == 12


def test_a_stream_has_its_flags_and_a_priority_within_the_range(device):
    least, greatest = cudaDeviceGetStreamPriorityRange()
    urgent = cudaStreamCreateWithPriority(cudaStreamNonBlocking, greatest - 10)
    assert (cudaStreamGetFlags(urgent), cudaStreamGetPriority(urgent)) == (1, greatest)
    assert (cudaStreamGetFlags(cudaStreamCreate()), cudaStreamGetPriority(None)) == (0, least)
    if device != "cpu":
        stall(urgent)
        assert cudaStreamQuery(urgent) == cudaErrorNotReady
    cudaStreamSynchronize(urgent)
    assert cudaStreamQuery(urgent) == cudaSuccess


@pytest.mark.parametrize("stream", [cudaStreamLegacy, cudaStreamPerThread])
def test_the_built_in_streams_take_work(device, stream):
    memory, back = (
        cudaMallocAsync(12, stream, "int32"),
        cudaHostAlloc(12, cudaHostAllocDefault, "int32"),
    )
    cudaMemsetAsync(memory, 0, 12, stream)
    cudaMemsetAsync(memory + 1, 1, 1, stream)
    cudaMemcpyAsync(back, memory, 12, cudaMemcpyDeviceToHost, stream)
    cudaFreeAsync(memory, stream)
    cudaStreamSynchronize(stream)
    assert back.tolist() == [0, 1, 0] and memory.closed


def test_sizes_constants_and_streams_may_be_of_ctypes(device):
    size, kind = ctypes.c_size_t(6), ctypes.c_int(cudaMemcpyDeviceToHost)
    cudaSetDevice(ctypes.c_int(0))
    memory, back = cudaMalloc(size, "int16"), cudaMallocHost(size, "int16")
    cudaMemsetAsync(memory, ctypes.c_int(1), size, ctypes.c_void_p())
    cudaMemcpy(back, memory, size, kind)
    assert back.tolist() == [257] * 3


def test_the_device_writes_mapped_and_registered_memory(device):
    mapped, registered = cudaHostAlloc(16, cudaHostAllocMapped, "float32"), np.zeros(4, np.float32)
    cudaHostRegister(registered, 16, cudaHostRegisterMapped)
    with pytest.raises(cydnn.CudaError, match="registered already"):
        cudaHostRegister(registered, 16, 0)
    for host in mapped, registered:
        host[:] = 1, 2, 3, 4
        cublasSscal(cublasCreate(), 3, 2.0, cudaHostGetDevicePointer(host, 0)[1:], 1)
        cudaDeviceSynchronize()
        assert host.tolist() == [1, 4, 6, 8]
    cudaHostUnregister(registered)


@pytest.mark.parametrize(("width", "height"), [(1, 1), (5, 3), (7, 11), (0, 2), (3, 0)])
def test_rows_are_copied_and_set_and_their_gaps_are_left(device, rng, width, height):
    source, back = rng.integers(0, 200, (11, 9), np.uint8), np.full((12, 13), 255, np.uint8)
    memory, pitch = cudaMallocPitch(7, 11)
    other, stream = cydnn.empty(11 * 8, "uint8").fill(254), cudaStreamCreate()
    assert pitch % 512 == 0 and memory.nbytes == 11 * pitch
    cudaMemcpy2D(memory, pitch, source, 9, width, height, cudaMemcpyHostToDevice)
    cudaMemset2D(memory, pitch, 201, min(width, 1), height)
    cudaMemcpy2DAsync(other[1:], 8, memory, pitch, width, height, cudaMemcpyDeviceToDevice, stream)
    cudaMemcpy2DAsync(back.reshape(-1)[13:], 13, other, 8, 8, 11, cudaMemcpyDefault, stream)
    cudaStreamSynchronize(stream)
    expected = np.full((12, 13), 255)
    expected[1:, :8] = 254
    source[:, 0] = 201
    expected[1 : 1 + height, 1 : 1 + width] = source[:height, :width]
    assert_array_equal(back, expected)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"height": 5}, "dst: the array has 64 bytes, and the call spans 72"),
        ({"spitch": 7}, "the pitch of src must be from 8"),
        ({"kind": cudaMemcpyDeviceToHost}, "dst: cudaMemcpyDeviceToHost needs memory on the host"),
        ({"src": np.zeros(16)}, "dst is float32 and src is float64"),
        ({"src": np.zeros(64, np.float32)[::2]}, "src: the array is not one dense block"),
        ({"src": None}, "src: None is not an address"),
    ],
)
def test_a_bad_copy_of_rows_is_refused(device, change, words):
    given = {"dst": cudaMalloc(64, "float32"), "src": np.zeros(64, np.float32), "kind": 1}
    given |= {"dpitch": 16, "spitch": 16, "width": 8, "height": 4}
    with pytest.raises(cydnn.Error, match=f"^cudaMemcpy2D: {words}"):
        cudaMemcpy2D(**given | change)


def test_a_peer_copy_takes_bytes_between_any_two_devices(device):
    last = cudaGetDeviceCount() - 1
    source = cydnn.to_device(np.arange(6, dtype=np.int32))
    cudaSetDevice(last)
    target = cydnn.zeros(6, "int32")
    cudaMemcpyPeer(target[1:], last, source[2:], 0, 12)
    cudaMemcpyPeerAsync(source, 0, target[3:], last, 4, cudaStreamCreate())
    assert (target.to_host().tolist(), source.to_host()[0]) == ([0, 2, 3, 4, 0, 0], 4)
    with pytest.raises(ValueError, match="cudaMemcpyPeer: dst: the array has 24 bytes"):
        cudaMemcpyPeer(target, last, source, 0, 25)


def test_a_device_is_not_its_own_peer(device):
    for call, status in (
        (lambda: cudaDeviceEnablePeerAccess(0, 0), cudaErrorInvalidDevice),
        (lambda: cudaDeviceDisablePeerAccess(0), cudaErrorPeerAccessNotEnabled),
    ):
        with pytest.raises(cydnn.CudaError) as raised:
            call()
        assert raised.value.status == cudaGetLastError() == status


def test_the_manual_lists_every_call():
    page = (ROOT / "docs" / "cuda-runtime.md").read_text()
    names = [n for n in capi.__all__ if re.match("cuda|curand", n) and isfunction(getattr(capi, n))]
    assert [name for name in names if f"`{re.sub('(Async|Double)$', '', name)}`" not in page] == []


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("cusparseSpMM", "nvmath.bindings.cusparse.*cydnn.sparse"),
        ("CUSOLVER_EIG_MODE_VECTOR", "nvmath.bindings.cusolverDn.*cydnn.solver"),
        ("ncclAllReduce", "nccl4py.*cydnn.collective"),
        ("cudaIpcGetMemHandle", "cuda.bindings.runtime"),
        ("cuCtxGetCurrent", "cuda.bindings.driver"),
    ],
)
def test_a_name_of_another_package_says_where_it_is(name, words):
    assert not hasattr(capi, name)
    with pytest.raises(AttributeError, match=words):
        getattr(capi, name)
    with pytest.raises(ImportError, match=words):
        exec(f"from cydnn.capi import {name}")


def test_the_first_call_of_another_library_says_where_it_is():
    with pytest.raises(cydnn.NotSupportedError, match="cusparseCreate .*nvmath.bindings.cusparse"):
        cusparseCreate()

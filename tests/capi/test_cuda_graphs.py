"""Capture by the runtime's names."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cydnn
from cydnn import ops
from cydnn.capi import *
from support import assert_close, headers, poisoned
from support.convolutions import Case
from support.spoiling.calls import Call

pytestmark = pytest.mark.usefixtures("device")


def captured(stream, work):
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal)
    try:
        work()
    finally:
        graph = cudaStreamEndCapture(stream)
    return graph


def blas_on(stream):
    blas = cublasCreate()
    cublasSetStream(blas, stream)
    return blas


@pytest.mark.parametrize("make", [cudaStreamCreate, cydnn.Stream, lambda: cudaStreamPerThread])
def test_copies_and_calls_run_at_each_launch_and_not_at_the_capture(make):
    stream, handle, desc = make(), cudnnCreate(), cydnn.TensorDescriptor((1, 1, 2, 3))
    blas, relu = blas_on(stream), cydnn.ActivationDescriptor("relu")
    cudnnSetStream(handle, stream)
    given, back = (cudaHostAlloc(24, 0, "float32") for _ in range(2))
    x, total = cudaMalloc(24, "float32"), cydnn.zeros(6)
    given[:], back[:] = 9, -1
    cudaDeviceSynchronize()

    def step():
        assert cudaStreamIsCapturing(stream) == cudaStreamCaptureStatusActive
        cudaMemcpyAsync(x, given, 24, cudaMemcpyHostToDevice, stream)
        cudaMemsetAsync(x + 5, 0, 4, stream)
        cudnnActivationForward(handle, relu, 1, desc, x, 0, desc, x)
        cublasSaxpy(blas, 6, 2.0, x, 1, total, 1)
        cudaMemcpy2DAsync(back, 12, total, 12, 12, 2, cudaMemcpyDeviceToHost, stream)

    graph = captured(stream, step)
    assert cudaStreamIsCapturing(stream) == cudaStreamCaptureStatusNone
    runnable = cudaGraphInstantiate(graph, None, None, 0)
    cudaGraphDestroy(graph)
    assert (back == -1).all() and not total.to_host().any()
    for values in [1, -2, 3, -4, 5, 6], [-1, 1, 1, 1, 1, 1]:
        given[:] = values
        cudaGraphLaunch(runnable, stream)
        cudaStreamSynchronize(stream)
    assert back.tolist() == [2, 2, 8, 2, 12, 0]
    cudaGraphExecDestroy(runnable)
    with pytest.raises(cydnn.StateError, match="cudaGraphLaunch: the graph is closed"):
        cudaGraphLaunch(runnable, stream)


def test_a_graph_keeps_its_arrays_and_the_settings_of_the_capture(handle):
    case, stream = Case(), cudaStreamCreate()
    cudnnSetStream(handle, stream)
    (x, w), y, expected = case.inputs(), poisoned(case.y_desc), case.expected()
    arguments = [handle, 1, case.x_desc, x, case.w_desc, w, case.conv, 0, None, 0, 0, case.y_desc, y]
    runnable = cudaGraphInstantiate(captured(stream, lambda: cudnnConvolutionForward(*arguments)))
    cudnnSetTensor4dDescriptor(case.x_desc, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, 1, 1, 1, 1)
    sizes = x.nbytes, w.nbytes
    arguments.clear()
    del case, x, w
    gc.collect()
    others = [cydnn.empty(size, "uint8").fill(255) for size in sizes * 4]
    cudaGraphLaunch(runnable, None)
    assert_close(y, expected)
    assert all((other.to_host() == 255).all() for other in others)


def test_a_stream_that_waits_for_the_capture_joins_it():
    main, side = cudaStreamCreate(), cudaStreamCreate()
    fork, join, blas = cudaEventCreate(), cudaEventCreate(), blas_on(main)
    x = cydnn.zeros(3).fill(1)

    def step():
        cublasSscal(blas, 3, 2.0, x, 1)
        cudaEventRecord(fork, main)
        cudaStreamWaitEvent(side, fork, cudaEventWaitDefault)
        cublasSetStream(blas, side)
        cublasSscal(blas, 2, 5.0, x, 1)
        cudaEventRecord(join, side)
        cudaStreamWaitEvent(main, join)

    runnable = cudaGraphInstantiateWithFlags(captured(main, step))
    assert not cudaStreamIsCapturing(side) and x.to_host().tolist() == [1, 1, 1]
    cudaGraphLaunch(runnable, main)
    assert x.to_host().tolist() == [10, 10, 2]


def test_an_update_gives_a_graph_other_arguments():
    stream, (x, y) = cudaStreamCreate(), (cydnn.zeros(4).fill(1) for _ in range(2))
    blas = blas_on(stream)
    runnable = cudaGraphInstantiate(captured(stream, lambda: cublasSscal(blas, 4, 2.0, x, 1)), 0)
    cudaGraphExecUpdate(runnable, captured(stream, lambda: cublasSscal(blas, 4, 3.0, y, 1)))
    cudaGraphLaunch(runnable, stream)
    assert (x.to_host()[0], y.to_host()[0]) == (1, 3)


@pytest.mark.parametrize(
    "name",
    [
        "cudnnBatchNormalizationForwardTraining",
        "cudnnPoolingBackward",
        "cudnnRNNForward",
        "cudnnSoftmaxForward",
        "cublasGemmEx",
        "cublasLtMatmul",
    ],
)
def test_the_reference_device_launches_what_the_direct_call_computes(name, device):
    if device != "cpu":
        pytest.skip("the scenes keep their handles, which are of the reference device")

    def contents(call):
        arrays = [value for value in call.arguments.values() if isinstance(value, cydnn.DeviceArray)]
        return [array.to_host().tobytes() for array in arrays]

    direct, recorded, stream = Call(name, 0, False), Call(name, 0, False), cudaStreamCreate()
    direct.run(direct.arguments)
    if "stream" in recorded.arguments:
        recorded.arguments["stream"] = stream
    else:
        recorded.arguments["handle"] = type(recorded.arguments["handle"])(stream=stream)
    before = contents(recorded)
    graph = captured(stream, lambda: recorded.run(recorded.arguments))
    assert contents(recorded) == before != contents(direct)
    cudaGraphLaunch(cudaGraphInstantiate(graph), stream)
    assert contents(recorded) == contents(direct)


def test_random_numbers_are_drawn_at_the_launch():
    headers.installed("curand")
    stream, x, expected = cudaStreamCreate(), cydnn.zeros(4096), np.empty(4096, np.float32)
    generator, twin = curandCreateGenerator(101), curandCreateGeneratorHost(101)
    curandSetStream(generator, stream)
    curandGenerateSeeds(generator)
    graph = captured(stream, lambda: curandGenerateUniform(generator, x, 4096))
    assert not x.to_host().any()
    cudaGraphLaunch(cudaGraphInstantiate(graph), stream)
    curandGenerateUniform(twin, expected, 4096)
    assert_allclose(x.to_host(), expected, 1e-6)


def test_a_kernel_is_captured():
    source = 'extern "C" __global__ void bump(float* x) { x[threadIdx.x] += 1; }'
    kernel = ops.Kernel(source, "bump", reference=lambda x: np.add(x, 1, out=x))
    stream, x = cudaStreamCreate(), cydnn.zeros(4)
    runnable = cudaGraphInstantiate(captured(stream, lambda: kernel(1, 4, x, stream=stream)))
    assert not x.to_host().any()
    cudaGraphLaunch(runnable, stream)
    cudaGraphLaunch(runnable, stream)
    assert x.to_host().tolist() == [2] * 4


def test_what_needs_a_result_now_is_refused_in_a_capture():
    stream, x = cudaStreamCreate(), cydnn.zeros(4)
    blas = blas_on(stream)
    for call in (
        lambda: cudaStreamSynchronize(stream),
        lambda: cudaStreamQuery(stream),
        lambda: cublasSasum(blas, 4, x, 1),
        lambda: cudaStreamBeginCapture(stream, 0),
        cudaDeviceReset,
    ):
        with pytest.raises(cydnn.StateError, match="capture"):
            captured(stream, call)
    with pytest.raises(cydnn.StateError, match="cudaStreamEndCapture: no capture began"):
        cudaStreamEndCapture(stream)
    with pytest.raises(cydnn.ArgumentError, match="the default stream cannot be captured"):
        cudaStreamBeginCapture(cudaStreamLegacy, 0)
    with pytest.raises(cydnn.ArgumentTypeError, match="graphExec: expected a cydnn.CudaGraph"):
        cudaGraphLaunch(cudaGraphCreate(0), stream)


def test_work_that_the_reference_device_cannot_record_fails_the_capture():
    cydnn.set_device("cpu")
    stream, x = cudaStreamCreate(), cydnn.zeros(4)
    blas = blas_on(stream)
    with pytest.raises(cydnn.StateError, match="records only"):
        captured(stream, lambda: (x.fill(1, stream=stream), cublasSscal(blas, 4, 2.0, x, 1)))
    cublasSscal(blas, 4, 3.0, x, 1)
    assert x.to_host().tolist() == [3] * 4

"""The fake driver with CUDA's rules for captures, and programs that must keep to them."""

import ctypes
import gc

import cydnn
from cydnn.capi import *
from support import fake_driver as fake
from support.orders import described

IMPLICIT, ISOLATION = 906, 905  # the driver's statuses for a broken rule
blocking, captured = set(), set()  # streams; and the streams and events of the open capture
broken = []  # each broken rule, of which a real driver would spoil the capture


def is_barred(stream):
    """The default stream is, while a stream that takes turns with it is being captured."""
    return not stream and bool(blocking & captured)


def guarded(name, function, place):
    """A function that puts work on the stream in its argument number `place`."""

    def call(*arguments):
        if is_barred(arguments[place]):
            broken.append(f"{name} on the default stream")
            return IMPLICIT
        return function(*arguments)

    return call


def is_capturing(stream, status):
    ctypes.c_int.from_address(status).value = stream in captured
    return IMPLICIT if is_barred(stream) else 0


def record(event, stream):
    (captured.add if stream in captured else captured.discard)(event)
    fake.record(event, stream)


def wait(stream, event):
    if stream in captured and event not in captured:
        broken.append("a capture waits for work outside it")
        return ISOLATION
    if event in captured:
        captured.add(stream)
    return fake.wait(stream, event)


def create_stream(flags, priority):
    stream = next(fake.numbers)
    if flags == cudaStreamDefault:
        blocking.add(stream)
    return 0, stream


def install():
    """As `fake_driver.install`."""
    functions = fake.C_FUNCTIONS
    functions |= {"cuEventRecord": (2, record), "cuStreamWaitEvent": (2, wait)}
    places = {
        "cuMemAllocFromPoolAsync": 3,
        "cuMemFreeAsync": 1,
        "cuEventRecord": 1,
        "cuStreamWaitEvent": 0,
    }
    for name, place in places.items():
        count, function = functions[name]
        functions[name] = count, guarded(name, function, place)
    functions["cuStreamIsCapturing"] = 2, is_capturing
    functions["cuGraphLaunch"] = 2, lambda graph, stream: fake.enqueue("graph", stream)
    fake.PYTHON_FUNCTIONS |= {
        "cuStreamCreateWithPriority": create_stream,
        "cuStreamBeginCapture": lambda stream, mode: (captured.add(stream) or 0,),
        "cuStreamEndCapture": lambda stream: (captured.clear() or 0, next(fake.numbers)),
        "cuGraphInstantiate": lambda graph, flags: (0, next(fake.numbers)),
        "cuGraphDestroy": lambda graph: (0,),
    }
    fake.install()


def allocating_and_freeing():
    """Sizes are large enough to go to the driver, and not to a spare block."""
    stream, handle, desc = cudaStreamCreate(), cudnnCreate(), described((1, 1, 2, 2), (4, 4, 2, 1))
    cudnnSetStream(handle, stream)
    older = [cudaMalloc(1 << 20), cudaMallocAsync(1 << 20, stream)]
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed)
    try:
        x, y = cudaMalloc(1 << 20, "float32"), cudaMallocAsync(1 << 20, stream, "float32")
        cudnnAddTensor(handle, 1, desc, x, 0, desc, y)
        cudaFreeAsync(y, stream)
        cydnn.empty(1 << 20)
        older.clear()
        gc.collect()
    finally:
        graph = cudaStreamEndCapture(stream)
    cudaGraphLaunch(cudaGraphInstantiate(graph), stream)
    assert not broken


def forking_and_joining():
    """Each stream uses an array that the other, and a third, wrote before the capture."""
    main, side, third = (cudaStreamCreate() for _ in range(3))
    blas, event, x = cublasCreate(), cudaEventCreate(), cudaMalloc(64, "float32")
    for offset, stream in enumerate([main, side, third]):
        cudaMemsetAsync(x + offset, 0, 4, stream)
    cudaStreamBeginCapture(main, cudaStreamCaptureModeGlobal)
    try:
        for earlier, later in (main, side), (side, main):
            cublasSetStream(blas, earlier)
            cublasSscal(blas, 16, 2.0, x, 1)
            cudaEventRecord(event, earlier)
            cudaStreamWaitEvent(later, event)
    finally:
        graph = cudaStreamEndCapture(main)
    cudaGraphLaunch(cudaGraphInstantiate(graph), None)
    assert not broken
    assert all(fake.log["graph"][-1].follows(work) for work in fake.log["set"][-3:])

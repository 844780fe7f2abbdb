"""A driver with one GPU that runs nothing, and knows which of its work is ordered after which.

It replaces the real one for the life of a process, so `install` it in a process of its own.
"""

import ctypes
import itertools
import os
from collections import Counter, defaultdict
from types import SimpleNamespace
from typing import NamedTuple

from cydnn.runtime import libraries

WORD = ctypes.c_size_t


class Work(NamedTuple):
    """What was put on a stream, and how much of each stream's work is certain to be done with it."""

    stream: int
    clock: Counter
    arguments: tuple

    def follows(self, other):
        return self.clock[other.stream] >= other.clock[other.stream]


clocks = defaultdict(Counter)  # of each stream and event
streams_of_handles = defaultdict(int)
numbers = itertools.count(1 << 40, 1 << 24)  # addresses, each with room for an allocation
log = defaultdict(list)  # the `Work` of each function
calls = Counter()
machine = SimpleNamespace(cuda=13000)  # the version that the driver is for
# The GPU's attributes. All others are 1.
attributes = {
    "COMPUTE_CAPABILITY_MAJOR": 7,
    "COMPUTE_CAPABILITY_MINOR": 5,
    "PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES": 0,
}


def enqueue(name, stream, *arguments):
    clocks[stream][stream] += 1
    log[name].append(Work(stream, clocks[stream].copy(), arguments))


def create(pointer):
    WORD.from_address(pointer).value = next(numbers)


def record(event, stream):
    clocks[event] = clocks[stream].copy()


def wait(stream, event):
    calls["wait"] += 1
    clocks[stream] |= clocks[event]


def allocate(pointer, nbytes, pool, stream):
    create(pointer)
    enqueue("allocate", stream)


def give_version(pointer):
    ctypes.c_int.from_address(pointer).value = machine.cuda


def attribute(key, device):
    return 0, attributes.get(key.name.removeprefix("CU_DEVICE_ATTRIBUTE_"), 1)


def on_handle(name, count):
    return count, lambda handle, *rest: enqueue(name, streams_of_handles[handle], *rest)


# The number of arguments to read, and what to do. All other functions of the driver do nothing.
C_FUNCTIONS = {
    "cuDriverGetVersion": (1, give_version),
    "cuEventCreate": (1, create),
    "cuEventRecord": (2, record),
    "cuStreamWaitEvent": (2, wait),
    "cuMemAllocFromPoolAsync": (4, allocate),
    "cuMemFreeAsync": (2, lambda address, stream: enqueue("free", stream, address)),
    "cuLaunchKernel": (9, lambda *arguments: enqueue("kernel", arguments[8])),
    **dict.fromkeys(("cudnnCreate", "cublasCreate_v2"), (1, create)),
    **dict.fromkeys(("cudnnDestroy", "cublasDestroy_v2"), (1, lambda handle: None)),
    **dict.fromkeys(("cudnnSetStream", "cublasSetStream_v2"), (2, streams_of_handles.__setitem__)),
    "cudnnAddTensor": on_handle("add", 1),
    "cudnnConvolutionForward": on_handle("convolution", 10),
    "cublasSscal_v2": on_handle("scale", 1),
}
PYTHON_FUNCTIONS = {
    **dict.fromkeys(("cuInit", "cuMemPoolSetAttribute", "cuStreamSynchronize"), lambda *_: (0,)),
    "cuDriverGetVersion": lambda: (0, machine.cuda),
    "cuDeviceGetCount": lambda: (0, 1),
    "cuDeviceGetAttribute": attribute,
    **dict.fromkeys(
        ("cuDevicePrimaryCtxRetain", "cuMemPoolCreate", "cuStreamCreateWithPriority"),
        lambda *_: (0, next(numbers)),
    ),
    "cuDeviceGetName": lambda *_: (0, b"fake"),
    "cuDeviceTotalMem": lambda *_: (0, 1 << 40),
    "cuMemsetD8Async": lambda *arguments: (enqueue("set", arguments[-1]) or 0,),
    "cuMemcpyAsync": lambda *arguments: (enqueue("copy", arguments[-1]) or 0,),
}
callbacks = []  # C keeps only their addresses


def address(name):
    count, function = C_FUNCTIONS.get(name, (0, lambda: None))
    callback = ctypes.CFUNCTYPE(ctypes.c_int, *[WORD] * count)(lambda *words: function(*words) or 0)
    callbacks.append(callback)
    return ctypes.cast(callback, ctypes.c_void_p).value


def install():
    """Descriptors stay cuDNN's own."""
    from cuda.bindings import driver

    os.environ.pop("CYDNN_DEVICE", None)
    vars(driver).update(PYTHON_FUNCTIONS)
    load, address_of = libraries.load, libraries.address_of
    libraries.load = lambda name: SimpleNamespace(address=address) if name == "cuda" else load(name)
    libraries.address_of = lambda name: address(name) if name in C_FUNCTIONS else address_of(name)
    libraries.load_cudnn_engines = lambda: None

"""Older drivers and GPUs, as the fake driver. Each function needs a process of its own."""

import ctypes
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from support import fake_driver as fake

NOT_SUPPORTED, OUT_OF_MEMORY = 801, 2
MILLISECONDS, CAPTURE = 1.5, 77  # what the first forms of two functions answer
blocks = {}  # the bytes of each plain allocation


def _first_elapsed_time(milliseconds, start, end):
    ctypes.c_float.from_address(milliseconds).value = MILLISECONDS


def _first_capture_info(stream, state, number):
    ctypes.c_int.from_address(state).value = 1
    ctypes.c_uint64.from_address(number).value = CAPTURE


def _logged(name, *results):
    return lambda *arguments: (fake.enqueue(name, 0, *arguments) or 0, *results)


def _missing(name):
    def call(*arguments):
        raise RuntimeError(f'Function "{name}" not found')

    return call


def _allocate(nbytes):
    if sum(blocks.values()) + nbytes > 1 << 30:
        return OUT_OF_MEMORY, None
    address = next(fake.numbers)
    blocks[address] = nbytes
    return 0, address


def _free(address):
    fake.enqueue("plain free", 0, blocks.pop(address))
    return (0,)


def _download(host, address, nbytes, stream):
    """Nothing is computed, so every float is 2."""
    twos = np.full(nbytes // 4, 2, np.float32)
    ctypes.memmove(host, twos.ctypes.data, nbytes)
    return (0,)


def install(cuda=13000, capability=(9, 0), **attributes):
    """A driver for `cuda` as the bindings for CUDA 13 see it, and a GPU with 1 GiB outside pools."""
    fake.machine.cuda = cuda
    fake.attributes["COMPUTE_CAPABILITY_MAJOR"], fake.attributes["COMPUTE_CAPABILITY_MINOR"] = (
        capability
    )
    fake.attributes |= attributes
    fake.C_FUNCTIONS |= {
        "cuEventElapsedTime": (3, _first_elapsed_time),
        "cuStreamGetCaptureInfo": (3, _first_capture_info),
    }
    fake.PYTHON_FUNCTIONS |= {
        "cuEventElapsedTime": _logged("newest elapsed time", 4.0),
        "cuEventSynchronize": _logged("wait for an event"),
        "cuStreamSynchronize": _logged("wait for a stream"),
        "cuCtxSynchronize": _logged("wait for the device"),
        "cuMemAlloc": _allocate,
        "cuMemFree": _free,
        "cuMemGetInfo": lambda: (0, 0, 1 << 30),
        "cuPointerGetAttribute": lambda *_: (1, None),  # all host memory is pageable
        "cuGetErrorString": lambda status: (0, b"fake"),
        "cuMemcpyHtoDAsync": _logged("upload"),
        "cuMemcpyDtoHAsync": _download,
        "cuModuleLoadData": _logged("load", 1),
        "cuModuleGetFunction": lambda *_: (0, 1),
    }
    if cuda < 12080:
        fake.PYTHON_FUNCTIONS["cuEventElapsedTime"] = _missing("cuEventElapsedTime_v2")
    if not attributes.get("MEMORY_POOLS_SUPPORTED", 1):
        fake.PYTHON_FUNCTIONS["cuMemPoolCreate"] = lambda *_: (NOT_SUPPORTED, None)
    fake.install()


_LIBCUDA = """
int (*look_up)(const char*, void**, int);
int cuGetProcAddress_v2(const char* name, void** function, int version, long flags, void* status) {
    return look_up(name, function, version);
}
"""
forms = defaultdict(set)  # the CUDA versions of each function that the bindings looked up
called = {}  # the version of the form that they last called


def under_the_bindings():
    """A libcuda for the real bindings. Its functions fail, and note in which form they were called."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "libcuda.so.1")
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", path]
        subprocess.run(command, input=_LIBCUDA, text=True, check=True)
        library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p), ctypes.c_int)
    def look_up(name, function, version):
        @ctypes.CFUNCTYPE(ctypes.c_int)
        def form():
            called[name.decode()] = version
            return NOT_SUPPORTED

        forms[name.decode()].add(version)
        fake.callbacks.append(form)
        function[0] = ctypes.cast(form, ctypes.c_void_p).value
        return 0

    fake.callbacks.append(look_up)
    ctypes.c_void_p.in_dll(library, "look_up").value = ctypes.cast(look_up, ctypes.c_void_p).value

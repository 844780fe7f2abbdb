"""`cydnn info`: devices, versions and libraries; whether they work, and how to mend what does not."""

from __future__ import annotations

import argparse
import platform
import re
from collections.abc import Callable, Iterator
from importlib import metadata

import numpy as np

import cydnn
from cydnn import capi, ops
from cydnn.runtime import compiler, devices, driver, libraries, old_drivers, remedies
from cydnn.tuning.candidates import byte_size

SUMMARY = "Print the devices and the libraries in use, try them, and say how to mend what fails."
_PACKAGES = ("numpy", "cuda-bindings", "cuda-core", "cuda-pathfinder", "ml_dtypes")
_OLDEST_CUDNN = 90100
_SHAPE = 1, 1, 8, 8

_Lines = Iterator[tuple[str, str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(arguments: argparse.Namespace) -> int:
    """Print the report. The status is 1 if anything fails; a missing GPU is only reported."""
    _show("cydnn", f"{cydnn.__version__}, on Python {platform.python_version()}")
    for package in _PACKAGES:
        _show(package, _version_of(package) or f"MISSING. Run: pip install {package}")
    is_sound = True
    for title, section in (
        ("PyTorch", _pytorch),
        ("driver", _driver),
        ("cuDNN", _cudnn),
        ("cuBLAS", _cublas),
        ("NVRTC", _nvrtc),
        ("a descriptor", _descriptor),
        ("a kernel", _kernel),
        ("a timed call", _timed_call),
    ):
        is_sound &= _report(title, section)
    print("\nLoaded libraries:")
    for path in libraries.mapped("libcuda.", "libcudnn", "libcublas", "libnvrtc", "libcudart"):
        print(f"  {path}")
    return 0 if is_sound else 1


def _report(title: str, section: Callable[[], _Lines]) -> bool:
    try:
        for line in section():
            _show(*line)
    except Exception as error:  # a broken package may raise anything, and the rest must still be tried
        cause = str(error) if isinstance(error, cydnn.Error) else f"{type(error).__name__}: {error}"
        _show(title, f"FAILED. {cause}")
        return False
    return True


def _show(name: str, text: str) -> None:
    print(f"{name:16} {text}", flush=True)  # a library may yet end the process


def _version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _refuse(fault: str | None) -> None:
    if fault:
        raise cydnn.LibraryError(fault)


def cuda_text(version: int) -> str:
    """13000 as "13.0"."""
    return f"{version // 1000}.{version % 1000 // 10}"


def _pytorch() -> _Lines:
    """By its metadata alone, since importing it would load its own choice of libraries."""
    if not (version := _version_of("torch")):
        return
    yield "PyTorch", version
    text = "\n".join(metadata.requires("torch") or ())
    pins = re.findall(r"^((?:nvidia|cuda)-[\w-]+) ?\(?==([\d.]+)(?![\d.*])", text, re.M)
    moved = [f"{name}=={pin}" for name, pin in pins if _version_of(name) not in (None, pin)]
    if moved:
        yield "", f"It pins other versions than these. To go back, run: pip install {' '.join(moved)}"


def _gpus() -> list[devices.Properties]:
    return [devices.properties(ordinal) for ordinal in range(cydnn.device_count())]


def _driver() -> _Lines:
    try:
        driver.start()
    except cydnn.NoDeviceError:
        advice = "Programs can run on the reference device: set CYDNN_DEVICE=cpu."
        yield "driver", f"{driver.unusable()} {advice}"
        return
    yield "driver", f"for CUDA {cuda_text(libraries.driver_version())}"
    if libraries.driver_version() < old_drivers.COMPLETE:
        yield "", "It is older than 570, so cydnn calls the older forms of its functions."
    for ordinal, gpu in enumerate(_gpus()):
        architecture = remedies.architecture(gpu.capability)
        yield f"GPU {ordinal}", f"{gpu.name}, {architecture}, {byte_size(gpu.memory)}"
        if not devices.attribute(ordinal, "MEMORY_POOLS_SUPPORTED"):
            yield "", "It has no memory pools, so allocating and freeing are slower."
        if devices.attribute(ordinal, "PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES"):
            yield "", "It shares the host's page tables, so an upload from pageable memory waits."


def _cudnn() -> _Lines:
    version, cuda = libraries.cudnn_version(), libraries.cudnn_cuda()
    built_for = f"for CUDA {cuda_text(capi.cudnnGetCudartVersion())}"
    found_via = libraries.load("cudnn").found_via
    yield "cuDNN", f"{libraries.version_text(version)}, {built_for} ({found_via})"
    _refuse(libraries.need_cudnn(_OLDEST_CUDNN, "cydnn"))
    for gpu in _gpus():
        _refuse(remedies.cudnn_fault(version, cuda, libraries.driver_version() // 1000, gpu.capability))
    libraries.load_cudnn_engines()


def _cublas() -> _Lines:
    version = ".".join(str(capi.cublasGetProperty(part)) for part in capi.libraryPropertyType)
    cuda = cuda_text(capi.cublasGetCudartVersion())
    yield "cuBLAS", f"{version}, for CUDA {cuda} ({libraries.load('cublas').found_via})"


def _nvrtc() -> _Lines:
    major, minor = compiler.version()
    yield "NVRTC", f"{major}.{minor} ({libraries.load('nvrtc').found_via})"
    for gpu in _gpus():
        _refuse(remedies.nvrtc_fault_for_driver(major, libraries.driver_version() // 1000))
        _refuse(remedies.nvrtc_fault_for_gpu((major, minor), compiler.targets(), gpu.capability))


def _descriptor() -> _Lines:
    with cydnn.TensorDescriptor(_SHAPE, "float32") as descriptor:
        size = capi.cudnnGetTensorSizeInBytes(descriptor)
    if size != np.ones(_SHAPE, np.float32).nbytes:
        raise cydnn.LibraryError(f"cuDNN gives {size} bytes for float32 {_SHAPE}")
    yield "a descriptor", "works"


def _ones() -> cydnn.DeviceArray:
    """On the default GPU, or on the reference device if there is none."""
    if np.__version__ == "2.1.0":
        raise cydnn.LibraryError(f"NumPy 2.1.0 crashes in cydnn.zeros. Run: {remedies.NUMPY}")
    device = None if cydnn.device_count() else "cpu"
    return cydnn.to_device(np.ones(_SHAPE, np.float32), device=device)


def _check_twos(array: cydnn.DeviceArray) -> str:
    """The name of the device on which the array has been computed."""
    place = devices.describe(devices.resolve(array.device))
    if not (array.to_host() == 2).all():
        raise cydnn.LibraryError(f"1 + 1 is not 2 on {place}")
    return "the reference device" if array.device == "cpu" else place


def _kernel() -> _Lines:
    ones = _ones()
    if ones.device == "cpu":  # which computes in NumPy, and compiles nothing
        compiler.compile_source("__global__ void run(float* x) { *x += 1; }", "run", remedies.TURING)
        yield "a kernel", f"compiles for {remedies.architecture(remedies.TURING)}, and was not run"
    else:
        yield "a kernel", f"compiles, and runs on {_check_twos(ops.add(ones, ones))}"


def _timed_call() -> _Lines:
    x, y = _ones(), _ones()
    with cydnn.Handle(x.device) as handle, cydnn.TensorDescriptor(_SHAPE, "float32") as descriptor:
        start = cydnn.Event(x.device).record(handle.stream)
        capi.cudnnAddTensor(handle, 1, descriptor, x, 1, descriptor, y)
        seconds = cydnn.Event(x.device).record(handle.stream).seconds_since(start)
    yield "a timed call", f"the first cudnnAddTensor took {1000 * seconds:.2f} ms on {_check_twos(y)}"

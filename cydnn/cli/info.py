"""`cydnn info`: devices, versions and libraries, and what is missing."""

from __future__ import annotations

import argparse
import platform
from collections.abc import Iterator
from importlib import metadata

import cydnn
from cydnn import capi
from cydnn.runtime import devices, driver, libraries
from cydnn.tuning.candidates import byte_size

SUMMARY = "Print the devices, the versions and the libraries in use, and what is missing."
_PACKAGES = ("numpy", "cuda-bindings", "cuda-core", "cuda-pathfinder", "ml_dtypes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(arguments: argparse.Namespace) -> int:
    """Print the report. The status is 1 if a library is missing; a missing GPU is only reported."""
    status = 0
    _show("cydnn", f"{cydnn.__version__}, on Python {platform.python_version()}")
    for package in _PACKAGES:
        _show(package, _version_of(package))
    for title, section in (
        ("driver", _driver),
        ("cuDNN", _cudnn),
        ("cuBLAS", _cublas),
        ("NVRTC", _nvrtc),
    ):
        try:
            for line in section():
                _show(*line)
        except cydnn.Error as error:
            _show(title, f"MISSING. {error}")
            status = 1
    print("\nLoaded libraries:")
    for path in libraries.mapped("libcuda.", "libcudnn", "libcublas", "libnvrtc", "libcudart"):
        print(f"  {path}")
    return status


def _show(name: str, text: str) -> None:
    print(f"{name:16} {text}")


def _version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return f"MISSING. Run: pip install {package}"


def cuda_text(version: int) -> str:
    """13000 as "13.0"."""
    return f"{version // 1000}.{version % 1000 // 10}"


def _driver() -> Iterator[tuple[str, str]]:
    if cause := driver.unusable():
        yield "driver", f"{cause} Programs can run on the reference device: set CYDNN_DEVICE=cpu."
        return
    yield "driver", f"for CUDA {cuda_text(driver.call(None, 'cuDriverGetVersion'))}"
    for ordinal in range(cydnn.device_count()):
        gpu = devices.properties(ordinal)
        capability = "sm_{}{}".format(*gpu.capability)
        yield f"GPU {ordinal}", f"{gpu.name}, {capability}, {byte_size(gpu.memory)}"


def _cudnn() -> Iterator[tuple[str, str]]:
    version, cuda = libraries.version_text(capi.cudnnGetVersion()), capi.cudnnGetCudartVersion()
    yield "cuDNN", f"{version}, for CUDA {cuda_text(cuda)} ({libraries.load('cudnn').found_via})"
    libraries.load_cudnn_engines()
    if cydnn.device_count():
        cydnn.Handle().close()


def _cublas() -> Iterator[tuple[str, str]]:
    version = ".".join(str(capi.cublasGetProperty(part)) for part in capi.libraryPropertyType)
    cuda = cuda_text(capi.cublasGetCudartVersion())
    yield "cuBLAS", f"{version}, for CUDA {cuda} ({libraries.load('cublas').found_via})"


def _nvrtc() -> Iterator[tuple[str, str]]:
    found_via = libraries.load("nvrtc").found_via
    from cuda.bindings import nvrtc

    yield "NVRTC", "{1}.{2} ({0})".format(found_via, *nvrtc.nvrtcVersion()[1:])

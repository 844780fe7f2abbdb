"""Finds and loads NVIDIA's libraries, at first use, and says what to install when one is missing."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cydnn.runtime import errors, remedies
from cydnn.runtime.errors import LibraryError

INSTALL = (
    "Install cydnn's cu13 extra (pip install '.[cu13]' in its folder), or cu12 for a driver older "
    "than 580."
)


class Known(NamedTuple):
    """One of NVIDIA's libraries."""

    title: str
    advice: str = INSTALL
    error: Callable[[str, int], errors.Error] = errors.CudaError  # for a failing status
    handle: str = ""  # what comes before Create and SetStream in the names of its handle's functions
    last_error: str = ""  # the function that, given NULL, says more about a failure


def _extra(name: str, for_13: str, for_12: str) -> str:
    return (
        f"Install {for_13}, which is cydnn's {name}-cu13 extra (pip install '.[{name}-cu13]' in its "
        f"folder); or for CUDA 12 {for_12}, the {name}-cu12 extra."
    )


# By the names that cuda.pathfinder gives them.
KNOWN = {
    "cudnn": Known("cuDNN 9", error=errors.CudnnError),
    "cublas": Known("cuBLAS", error=errors.CublasError),
    "cusparse": Known(
        "cuSPARSE",
        _extra("sparse", "nvidia-cusparse", "nvidia-cusparse-cu12"),
        errors.CusparseError,
        handle="cusparse",
    ),
    "cusolver": Known(
        "cuSOLVER",
        _extra("solver", "nvidia-cusolver", "nvidia-cusolver-cu12"),
        errors.CusolverError,
        handle="cusolverDn",
    ),
    "nccl": Known(
        "NCCL",
        _extra("collective", "nvidia-nccl-cu13", "nvidia-nccl-cu12"),
        errors.NcclError,
        last_error="ncclGetLastError",
    ),
    "curand": Known(
        "cuRAND", _extra("curand", "nvidia-curand", "nvidia-curand-cu12"), errors.CurandError
    ),
    "nvrtc": Known("NVRTC"),
    "cudart": Known("The CUDA runtime"),
    "cuda": Known("NVIDIA's driver", ""),
}

# libcudnn only forwards to these. It opens them by name when first needed, and aborts the process
# if that fails, so they are opened here first, where a failure can be an exception.
_CUDNN_PARTS = ("graph", "ops", "cnn", "adv")
_CUDNN_ENGINES = ("engines_precompiled", "engines_runtime_compiled", "heuristic")


class Library(NamedTuple):
    """A loaded shared library."""

    path: str
    found_via: str
    dll: ctypes.CDLL

    def address(self, symbol: str) -> int:
        """The address of a function, or 0 if the library lacks it."""
        try:
            return ctypes.cast(self.dll[symbol], ctypes.c_void_p).value or 0
        except AttributeError:
            return 0


@cache
def load(name: str) -> Library:
    """Load the library that cuda.pathfinder calls `name`."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    if name in ("nvrtc", "cudnn"):  # cuda.pathfinder loads NVRTC with cuDNN
        _choose_wheel("cuda_nvrtc", "libnvrtc", _cuda_for_kernels)
    elif name == "cublas":
        _choose_wheel("cublas", "libcublas", cudnn_cuda)
    try:
        found = load_nvidia_dynamic_lib(name)
        path = str(found.abs_path)
        library = Library(path, found.found_via, ctypes.CDLL(path))
    except (RuntimeError, OSError) as error:
        cause = str(error).strip().splitlines()[0][:300]
        title, advice, *_ = KNOWN.get(name, Known(name))
        raise LibraryError(f"{title} could not be loaded ({cause}). {advice}".strip()) from error
    if name == "cudnn":
        check_cudnn(library)
    elif name == "cublas":
        check_cublas(library)
    return library


def _cuda_for_kernels() -> int:
    """The major version of CUDA that NVRTC should be for."""
    from cuda import bindings

    # The extras choose the bindings, so those tell which CUDA was asked for.
    asked = int(bindings.__version__.partition(".")[0])
    try:
        return min(asked, driver_version() // 1000)
    except LibraryError:
        return asked


def _choose_wheel(wheel: str, stem: str, wanted_cuda: Callable[[], int]) -> None:
    """Of two wheels, cuda.pathfinder takes that for CUDA 13, unless the other's library is open."""
    older = wheel_folder(wheel, f"lib/{stem}.so.12")
    if older and wheel_folder("cu13", f"lib/{stem}.so.13") and wanted_cuda() == 12:
        with suppress(OSError):  # what then fails says what to install
            ctypes.CDLL(str(older / "lib" / f"{stem}.so.12"), os.RTLD_GLOBAL)


def wheel_folder(wheel: str, file: str) -> Path | None:
    """The folder of one of NVIDIA's wheels, if it is installed and has that file."""
    folders = (Path(place, "nvidia", wheel).absolute() for place in sys.path)
    return next((folder for folder in folders if (folder / file).exists()), None)


@cache
def driver_version() -> int:
    """The CUDA version that the driver is for, as in 12040. This does not start CUDA."""
    version = ctypes.c_int()
    function = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_int))
    function(load("cuda").address("cuDriverGetVersion"))(version)
    return version.value


def home_of(function: str) -> str:
    """The library that a C function belongs to."""
    return next(name for name in KNOWN if function.startswith(name))


def address_of(function: str) -> int:
    """The address of a C function. Its library is loaded if need be."""
    library = load(home_of(function))
    address = library.address(function)
    if not address:
        raise LibraryError(f"{library.path} has no {function}; a newer version is needed")
    return address


def check_cudnn(library: Library) -> None:
    """Load the parts that descriptors need, and make sure that they are of one version."""
    parts = _load_parts(library, _CUDNN_PARTS)
    ours, theirs = (_version(dll) for dll in (library.dll, parts["graph"]))
    odd = ["graph"] * (ours != theirs)
    # cuDNN's own checks start CUDA on GPU 0, so they are kept for files from several folders.
    if len({Path(path).parent for path in mapped("libcudnn")}) > 1:
        odd += [part for part in _CUDNN_PARTS[1:] if parts[part][f"cudnn{part.title()}VersionCheck"]()]
    if odd:
        names = ", ".join(f"libcudnn_{part}" for part in odd)
        raise _broken(library, f"{names} is not of version {version_text(ours)}")


def check_cublas(library: Library) -> None:
    """Make sure that cuBLAS is for the CUDA that cuDNN is for. Both may be installed twice."""
    ours = _version(library.dll, "cublasGetCudartVersion") // 1000
    wanted = cudnn_cuda()
    if ours != wanted:
        raise LibraryError(
            f"The cuBLAS at {library.path} is for CUDA {ours}, and cuDNN is for CUDA {wanted}. Install "
            f"cydnn's cu{wanted} extra (pip install '.[cu{wanted}]' in its folder), and remove the "
            f"other cuBLAS from the environment and from LD_LIBRARY_PATH."
        )


@cache
def load_cudnn_engines() -> None:
    """Load the parts that hold the kernels. They take 150 ms, so they wait for the first handle."""
    _load_parts(load("cudnn"), _CUDNN_ENGINES)


def load_cudnn_part(part: str) -> None:
    """Load a part that only some versions have."""
    _load_parts(load("cudnn"), (part,))


def _load_parts(library: Library, parts: tuple[str, ...]) -> dict[str, ctypes.CDLL]:
    loaded, failures = {}, []
    for part in parts:
        name = f"libcudnn_{part}.so.9"
        try:
            # A copy that is already mapped is the one that cuDNN will get, wherever it came from.
            loaded[part] = ctypes.CDLL(name, os.RTLD_NOLOAD)
        except OSError:
            try:
                loaded[part] = ctypes.CDLL(str(Path(library.path).with_name(name)))
            except OSError as error:
                failures.append(f"{name} did not load ({error})")
    if failures:
        raise _broken(library, "; ".join(failures))
    return loaded


def _version(dll: ctypes.CDLL, name: str = "cudnnGetVersion") -> int:
    function = dll[name]
    function.restype = ctypes.c_size_t
    return int(function())


def _broken(library: Library, cause: str) -> LibraryError:
    files = "".join(f"\n  {path}" for path in mapped("libcudnn"))
    return LibraryError(
        f"The cuDNN at {library.path} is incomplete or mixed with another: {cause}. Loaded:{files}\n"
        f"Reinstall it, and take any other cuDNN out of LD_LIBRARY_PATH. {INSTALL}"
    )


@cache
def cudnn_version() -> int:
    """The loaded cuDNN's version, as in 91900."""
    return _version(load("cudnn").dll)


def cudnn_cuda() -> int:
    """The major version of CUDA that the loaded cuDNN is for."""
    return _version(load("cudnn").dll, "cudnnGetCudartVersion") // 1000


def need_cudnn(version: int, feature: str) -> str | None:
    """If the loaded cuDNN is older than `version`, a message that says what `feature` needs."""
    if cudnn_version() >= version:
        return None
    return (
        f"{feature} needs cuDNN {version_text(version)}, and {load('cudnn').path} is "
        f"{version_text(cudnn_version())}. Run: {remedies.newer_cudnn(version, cudnn_cuda())}"
    )


def version_text(version: int) -> str:
    """91900 as "9.19.0"."""
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def mapped(*prefixes: str) -> list[str]:
    """The files in this process's memory whose names start with one of `prefixes`."""
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    paths = {line[line.index("/") :] for line in lines if "/" in line}
    return sorted(path for path in paths if Path(path).name.startswith(prefixes))

"""Which names are NVIDIA's, by the installed headers and by `cuda.bindings`."""

from __future__ import annotations

import importlib
import re
from functools import cache
from pathlib import Path

from cuda import pathfinder

# For each library, how its names begin, and its headers with the name that finds their folder.
_LIBRARIES = {
    "cuDNN": (r"cudnn|CUDNN_", "cudnn", "cudnn*.h"),
    "cuBLAS": (r"cublas|CUBLAS(LT)?_", "cublas", "cublas*.h"),
    "cuRAND": (r"curand|CURAND_", "curand", "curand*.h"),
    "cuSPARSE": (r"cusparse|CUSPARSE_", "cusparse", "cusparse*.h"),
    "cuSOLVER": (r"cusolver|CUSOLVER_", "cusolver", "cusolver*.h"),
    "NCCL": (r"nccl[A-Z]|NCCL_", "nccl", "nccl.h"),
    "cuFFT": (r"cufft|CUFFT_", "cufft", "cufft*.h"),
    "CUDA": (r"cuda[A-Z]|CUDA(RT)?_|cu[A-Z]|CU_|CU[a-z]|nvrtc[A-Z]|NVRTC_", "cudart", "*.h"),
}
_OTHERS = "cuSPARSE", "cuSOLVER", "NCCL", "cuFFT"
_LIKE_A_NAME = re.compile("|".join(f"(?P<{name}>{row[0]})" for name, row in _LIBRARIES.items()))
_LIKE_A_NAME_ANYWHERE = re.compile(rf"\b(?=[cCnN])(?:{_LIKE_A_NAME.pattern})")
_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)


def library_of(name: str) -> str | None:
    """The library whose names begin as this one does."""
    match = _LIKE_A_NAME.match(name)
    return match and match.lastgroup


def may_be_used_in(text: str) -> bool:
    """Whether a text holds the beginning of any library's names."""
    return bool(_LIKE_A_NAME_ANYWHERE.search(text))


def is_of_another_library(name: str) -> bool:
    """Whether a name is of a library that `capi` leaves out. With no headers, its spelling tells."""
    library = library_of(name)
    if library not in _OTHERS:
        return False
    return not name.isupper() if lacks_headers(library) else declares(name)


def declares(name: str) -> bool:
    """Whether NVIDIA has this name, as far as what is installed can tell."""
    library = library_of(name)
    return library is not None and (name in _declared(library) or bool(binding_of(name)))


def binding_of(name: str) -> str:
    """The path of a name in `cuda.bindings`, or "" if that lacks it."""
    return _bindings().get(name, "") if library_of(name) == "CUDA" else ""


def lacks_headers(library: str) -> bool:
    """Whether none of a library's headers is installed."""
    return not _declared(library)


@cache
def _declared(library: str) -> frozenset[str]:
    _, key, pattern = _LIBRARIES[library]
    folder = pathfinder.find_nvidia_header_directory(key)
    names: set[str] = set()
    for header in Path(folder).glob(pattern) if folder else ():
        if library != "CUDA" or library_of(header.stem) in (None, "CUDA"):  # they may share a folder
            code = _COMMENT.sub(" ", header.read_text("latin-1"))
            names.update(re.findall(r"\b(?:cu|CU|nccl|NCCL|nvrtc|NVRTC)\w+", code))
    return frozenset(names)


@cache
def _bindings() -> dict[str, str]:
    paths = {}
    for part in "nvrtc", "driver", "runtime":
        module = importlib.import_module(f"cuda.bindings.{part}")
        for name, value in vars(module).items():
            paths[name] = f"{module.__name__}.{name}"
            for member in getattr(value, "__members__", ()):
                paths[member] = f"{module.__name__}.{name}.{member}"
    return paths

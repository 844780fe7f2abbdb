"""Compiles CUDA sources with NVRTC, and keeps the results in memory and on disk."""

from __future__ import annotations

import ctypes
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from cydnn.runtime import devices, driver, libraries, remedies
from cydnn.runtime.errors import CompileError, CudaError, LibraryError

CACHE_BYTES = 256 << 20
_OWN_HEADER = re.compile(r'#\s*include\s*"')
# cuda.pathfinder would prefer the headers of CUDA 13 to those of these wheels, even for NVRTC 12.
_HEADERS_FOR_CUDA_12 = {"cudart": "cuda_runtime", "cccl": "cuda_cccl", "curand": "curand"}
# Pairs of a keyword of `cuda.core.ProgramOptions` and its value.
Options = tuple[tuple[str, Any], ...]

# By device and digest. None is unloaded, since any library's graph may point to it.
_loaded: dict[tuple[int, str, bytes], int] = {}


class Compiled(NamedTuple):
    """A cubin, and the symbol of the kernel that was asked for."""

    symbol: str
    cubin: bytes


@lru_cache(1)
def _disk(folder: str) -> Any:  # noqa: ANN401 (cuda.core has no types)
    with suppress(OSError, ImportError):
        from cuda.core.utils import FileStreamProgramCache

        return FileStreamProgramCache(folder, max_size_bytes=CACHE_BYTES)
    return {}


def cache_folder() -> str:
    """Where compiled kernels are kept; empty if they are not."""
    named = os.environ.get("CYDNN_KERNEL_CACHE")
    if named is None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        return os.path.join(home, "cydnn", "kernels")
    # The cache deletes old files in its folder, whoever wrote them, so it gets one of its own.
    return named and os.path.join(named, "cydnn-kernels")


def stored(key: object) -> bytes | None:
    """What is on disk for a key's `repr`, unless it is damaged, which could crash the driver."""
    with suppress(OSError, KeyError):
        entry = bytes(_disk(cache_folder())[_name(key)]) if cache_folder() else b""
        if hashlib.sha256(entry[32:]).digest() == entry[:32]:
            return entry[32:]
    return None


def store(key: object, contents: bytes) -> None:
    """Keep compiled code on disk, if there is a folder and it can be written."""
    with suppress(OSError):
        if cache_folder():
            _disk(cache_folder())[_name(key)] = hashlib.sha256(contents).digest() + contents


def _name(key: object) -> bytes:
    return hashlib.sha256(repr(key).encode()).digest()


def compile_source(
    source: str, name: str, capability: tuple[int, int], options: Options = ()
) -> Compiled:
    """Compile the kernel that the C++ expression `name` stands for. This needs no GPU."""
    _check_target(capability)
    if _OWN_HEADER.search(source):  # the key would not cover the text of included files
        with keeping_locale():
            return _compile(source, name, capability, options)
    request = source, name, capability, options
    return _kept(request, lambda: _compile(*request))


def compile_with_headers(
    source: str,
    name: str,
    capability: tuple[int, int],
    headers: Sequence[tuple[str, str]],
    flags: Sequence[str],
) -> Compiled:
    """The same, with each header's name and text, and with options in NVRTC's own words."""
    _check_target(capability)
    request = source, name, capability, tuple(headers), tuple(flags)
    return _kept(request, lambda: _compile_with_headers(*request))


@cache
def version() -> tuple[int, int]:
    """NVRTC's major and minor version. It is loaded if need be."""
    libraries.load("nvrtc")
    from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


@cache
def targets() -> tuple[int, ...]:
    """The GPUs that NVRTC compiles for, such as 90 for sm_90."""
    libraries.load("nvrtc")
    from cuda.bindings import nvrtc

    return tuple(nvrtc.nvrtcGetSupportedArchs()[1])


@contextmanager
def keeping_locale() -> Iterator[None]:
    """Around a compilation. NVRTC 12.1 leaves its thread in a locale where `open` takes only ASCII."""
    use_locale = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(("uselocale", ctypes.CDLL(None)))
    before = use_locale(None)
    try:
        yield
    finally:
        use_locale(before)


def _check_target(capability: tuple[int, int]) -> None:
    if fault := remedies.nvrtc_fault_for_gpu(version(), targets(), capability):
        raise LibraryError(fault)


def _kept(request: tuple[object, ...], build: Callable[[], Compiled]) -> Compiled:
    key = version(), *request
    if entry := stored(key):
        symbol, _, cubin = entry.partition(b"\0")
        return Compiled(symbol.decode(), cubin)
    with keeping_locale():
        compiled = build()
    store(key, compiled.symbol.encode() + b"\0" + compiled.cubin)
    return compiled


def _compile(source: str, name: str, capability: tuple[int, int], options: Options) -> Compiled:
    try:
        from cuda.core import Program, ProgramOptions
    except ImportError as error:
        raise LibraryError(
            f"kernels need cuda.core, which cannot be imported ({error}). Run: {remedies.CUDA_CORE}"
        ) from None

    given = {key: list(value) if isinstance(value, tuple) else value for key, value in options}
    settings = ProgramOptions(
        name="source.cu", arch="sm_{}{}".format(*capability), std="c++17", **given
    )
    try:
        code = Program(source, "c++", settings).compile("cubin", name_expressions=(name,))
    except Exception as error:  # cuda.core does not export the class
        raise _failure(name, str(error)) from None
    return Compiled(code.symbol_mapping[name].decode(), bytes(code.code))


def _compile_with_headers(
    source: str,
    name: str,
    capability: tuple[int, int],
    headers: tuple[tuple[str, str], ...],
    flags: tuple[str, ...],
) -> Compiled:
    """cuda.core takes neither headers from memory nor plain options, so this calls NVRTC itself."""
    from cuda.bindings import nvrtc

    def call(function: str, *arguments: object) -> Any:  # noqa: ANN401 (whatever it returns)
        status, *results = getattr(nvrtc, function)(*arguments)
        if status:
            raise _failure(name, f"{function} gave {status.name}")
        return results[0] if results else None

    def fetched(what: str) -> bytes:
        buffer = bytearray(call(f"nvrtcGet{what}Size", program))
        call(f"nvrtcGet{what}", program, buffer)
        return bytes(buffer)

    names = [header.encode() for header, _ in headers]
    texts = [text.encode(errors="replace") for _, text in headers]
    words = [os.fsencode(flag) for flag in ("-arch=sm_{}{}".format(*capability), *flags)]
    main = source.encode(errors="replace")
    program = call("nvrtcCreateProgram", main, b"source.cu", len(names), texts, names)
    try:
        call("nvrtcAddNameExpression", program, name.encode())
        if nvrtc.nvrtcCompileProgram(program, len(words), words)[0]:
            raise _failure(name, fetched("ProgramLog").decode(errors="replace"))
        symbol = call("nvrtcGetLoweredName", program, name.encode()).decode()
        if not (cubin := fetched("CUBIN")):
            raise _failure(name, "with these options NVRTC makes no machine code")
        return Compiled(symbol, cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _failure(name: str, log: str) -> CompileError:
    text = log.replace("\0", "").strip()  # NVRTC counts the end of its string into the log
    return CompileError(f"{name} does not compile: {text}")


@cache
def header_folder(part: str) -> str | None:
    """Where the headers of a part of CUDA are, by cuda.pathfinder's name for it."""
    from cuda.pathfinder import find_nvidia_header_directory

    if part in _HEADERS_FOR_CUDA_12 and version()[0] == 12:
        wheel = libraries.wheel_folder(_HEADERS_FOR_CUDA_12[part], "include")
        if wheel:
            return str(wheel / "include")
    folder: str | None = find_nvidia_header_directory(part)
    return folder


def header_folders() -> list[str]:
    """The folders of the headers that device code may include, as far as they are installed."""
    folders = map(header_folder, ("cudart", "cccl", "curand", "nvcc"))
    return list(dict.fromkeys(filter(None, folders)))


def load(compiled: Compiled, device: int) -> int:
    """The `CUfunction`. Equal code is loaded once, and stays for the life of the process."""
    key = device, compiled.symbol, hashlib.sha256(compiled.cubin).digest()
    if key not in _loaded:
        try:
            module = driver.call(device, "cuModuleLoadData", compiled.cubin)
        except CudaError as error:
            driver_cuda = libraries.driver_version() // 1000
            if fault := remedies.nvrtc_fault_for_driver(version()[0], driver_cuda):
                raise LibraryError(fault) from error
            raise
        _loaded[key] = int(driver.call(device, "cuModuleGetFunction", module, compiled.symbol.encode()))
    return _loaded[key]


@lru_cache(1024)
def kernel(source: str | Path, name: str, device: int, options: Options = ()) -> int:
    """The `CUfunction` of a kernel in a text or a file."""
    text = source.read_text() if isinstance(source, Path) else source
    return load(compile_source(text, name, devices.properties(device).capability, options), device)


def allow_all_shared_memory(function: int, device: int) -> tuple[int, int]:
    """Lift the default bound of 48 KiB. Returns the kernel's static bytes, and the GPU's bound."""
    of_kernel, of_gpu = driver.start().CUfunction_attribute, driver.start().CUdevice_attribute
    static = driver.call(
        device, "cuFuncGetAttribute", of_kernel.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function
    )
    most = driver.call(
        None,
        "cuDeviceGetAttribute",
        of_gpu.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
        device,
    )
    dynamic = of_kernel.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    driver.call(device, "cuFuncSetAttribute", function, dynamic, most - static)
    return static, most

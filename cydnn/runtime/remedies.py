"""What is wrong with a mix of driver, GPU and libraries, and the command that mends it.

The commands name NVIDIA's packages, so they work in any folder and build nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

# cuDNN 9.11 and CUDA 13 dropped the GPUs before Turing.
TURING = 7, 5
_FIRST_CUDNN_WITHOUT_VOLTA = 91100
# The two packages of cuDNN hold the same files, so neither can be installed over the other.
_REMOVE_CUDNN = "pip uninstall -y nvidia-cudnn-cu13 nvidia-cudnn-cu12"
_REST_OF_12 = "nvidia-cublas-cu12 nvidia-cuda-nvrtc-cu12 'cuda-bindings<13' 'cuda-core<1.3'"

NUMPY = "pip install 'numpy>=2.1.1'"
CUDA_CORE = "pip install 'cuda-core>=1.2,<1.3'"
NVRTC_12 = "pip install nvidia-cuda-nvrtc-cu12 'cuda-bindings<13' 'cuda-core<1.3'"
CUDA_12 = f"{_REMOVE_CUDNN} && pip install nvidia-cudnn-cu12 {_REST_OF_12}"
VOLTA = f"{_REMOVE_CUDNN} && pip install 'nvidia-cudnn-cu12<9.11' {_REST_OF_12}"


def newer_cudnn(version: int, cuda: int) -> str:
    """The command for a cuDNN of at least `version`, as in 91300, for the CUDA `cuda`, as in 12."""
    return f"pip install 'nvidia-cudnn-cu{cuda}>={version // 10000}.{version // 100 % 100}'"


def cudnn_fault(version: int, cuda: int, driver_cuda: int, capability: tuple[int, int]) -> str | None:
    """Why a cuDNN cannot run on a GPU. `cuda` and `driver_cuda` are major versions."""
    if capability < TURING and version >= _FIRST_CUDNN_WITHOUT_VOLTA:
        return f"cuDNN 9.11 and later do not run on {architecture(capability)}. Run: {VOLTA}"
    if cuda > driver_cuda:
        return f"this cuDNN is for CUDA {cuda} and the driver for CUDA {driver_cuda}. Run: {CUDA_12}"
    return None


def nvrtc_fault_for_gpu(
    version: tuple[int, int], targets: Sequence[int], capability: tuple[int, int]
) -> str | None:
    """Why an NVRTC cannot compile for a GPU. Its `targets` are numbers such as 90."""
    target = 10 * capability[0] + capability[1]
    if target in targets:
        return None
    if target < min(targets):
        command = NVRTC_12
    else:
        command = f"pip install --upgrade nvidia-cuda-nvrtc{'-cu12' if version[0] == 12 else ''}"
    return "NVRTC {}.{} does not compile for sm_{}. Run: {}".format(*version, target, command)


def nvrtc_fault_for_driver(cuda: int, driver_cuda: int) -> str | None:
    """Why a driver cannot load what an NVRTC compiles. Both are major versions."""
    if cuda > driver_cuda:
        return f"NVRTC is for CUDA {cuda} and the driver for CUDA {driver_cuda}. Run: {NVRTC_12}"
    return None


def architecture(capability: tuple[int, int]) -> str:
    """(9, 0) as "sm_90"."""
    return "sm_{}{}".format(*capability)

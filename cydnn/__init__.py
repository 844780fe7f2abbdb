"""cuDNN for Python, at the level of descriptors.

The classes are here, and the C names in `cydnn.capi`. The modules load when a name is first used,
NVIDIA's libraries when a call first needs them, and CUDA starts with the first handle or array.

A parameter that ends in `_desc`, such as `x_desc`, is the descriptor of the array of that name. The
array is any library's array on the device, or its bare address. A name with a `d` in front, such as
`dx`, is the gradient by that array, and has its shape. A descriptor's setting that takes a word also
takes the C constant that the word stands for. A descriptor's `set` takes the parameters of its class,
and returns the descriptor.

Where their own text does not say otherwise, the names here share these parameters:

handle
    The `Handle` whose device and stream do the work.
x
    The input of the operation. A backward pass reads it as the forward pass had it.
y
    The array that receives the result of the forward pass. A backward pass only reads it.
dy
    The gradient by y, which the backward pass reads.
dx
    The array that receives the gradient by x.
alpha, beta
    The factors that blend a result into its array: output = alpha * result + beta * output. The
    defaults of 1 and 0 overwrite it.
algo
    The way to run the call: a row of a search, a `Plan`, or a choice such as an `Engine`. By default it
    is the winner of a search, or else the way that is likeliest to be fast.
workspace
    An array or a `Workspace` to use as scratch memory, in place of the handle's.
deterministic
    Whether to use only ways that give the same bits on every run.
workspace_limit
    The most bytes of workspace that a way may need. The handle's own limit holds too.
time_budget, check, cold, refresh, **options
    These keywords of a search are as in `cydnn.search`.
dtype
    The type of the elements: a name such as "float16" or "bfloat16", or a type of NumPy or PyTorch.
math_type
    Which units may multiply. With "default", "tensor_op" and "allow_conversion", float32 may run as
    TF32 on the tensor cores, as in C. "allow_conversion" also lets it be converted to a half type.
    "fma" keeps full precision.
device
    A GPU's number, any library's device, or "cpu" for the NumPy reference device. By default it is the
    device of `stream` if that is given, and else the one that `get_device` names.
stream
    Any library's stream, or its address, on which the work is enqueued.
ptr
    The address of a C object. `from_handle` wraps it, and leaves it to C code to destroy.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

__version__ = "0.2.0"
_SUBPACKAGES = (
    *("blas", "capi", "functional", "graph", "ops", "reference", "typing"),
    *("collective", "compat", "detection", "devices", "image", "solver", "sparse"),
)

if TYPE_CHECKING:
    from cydnn import blas as blas
    from cydnn import capi as capi
    from cydnn import collective as collective
    from cydnn import compat as compat
    from cydnn import detection as detection
    from cydnn import devices as devices
    from cydnn import functional as functional
    from cydnn import graph as graph
    from cydnn import image as image
    from cydnn import ops as ops
    from cydnn import reference as reference
    from cydnn import solver as solver
    from cydnn import sparse as sparse
    from cydnn import typing as typing
    from cydnn._public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name in _SUBPACKAGES:
            return importlib.import_module(f"cydnn.{name}")
        # `from cydnn import module` asks here first, and must be left to the import system.
        if name == "__all__" or not (name.startswith("_") or name == "cli"):
            public = _load()
            globals().update({key: getattr(public, key) for key in (*public.__all__, "__all__")})
            if name in globals():
                return globals()[name]
        raise AttributeError(f"module 'cydnn' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*_load().__all__, *_SUBPACKAGES, "__version__"]


def _load() -> ModuleType:
    try:
        return importlib.import_module("cydnn._public")
    except ModuleNotFoundError as error:
        if not str(error.name).startswith("cydnn."):
            raise
        raise ImportError(
            f"{__file__} is not built; run pip install -e . in its checkout, or start "
            f"Python in another folder to use an installed copy"
        ) from error

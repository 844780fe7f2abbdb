"""cuDNN for Python, at the level of descriptors.

The classes are here, and the C names in `cydnn.capi`. The modules load when a name is first used,
NVIDIA's libraries when a call first needs them, and CUDA starts with the first handle or array.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

__version__ = "0.1.0"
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

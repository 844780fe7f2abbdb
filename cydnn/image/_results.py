"""The array that a function's result goes to."""

from __future__ import annotations

from typing import Any

import numpy as np

from cydnn._kernels.arrays import target
from cydnn._kernels.parts import Part
from cydnn._kernels.symbols import REAL, kind_of
from cydnn.runtime.layouts import Ints


def result_for(handle: Any, out: Any, x: Part, shape: Ints) -> Part:
    """`out`, or a new array of floats in x's format."""
    return target(handle, out, x.dtype if kind_of(x.dtype) == REAL else np.float32, shape, x.format)

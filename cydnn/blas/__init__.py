"""cuBLAS on any library's arrays, by NumPy's rules for shapes.

Each function takes `out=`, and `handle=`, whose stream it runs on. Results are `DeviceArray`s.
"""

from cydnn.blas.dispatch import matmul
from cydnn.blas.routines import add, asum, dot, gram, norm, outer, scale

__all__ = ["add", "asum", "dot", "gram", "matmul", "norm", "outer", "scale"]

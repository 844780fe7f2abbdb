"""cuBLAS on any library's arrays, by NumPy's rules for shapes.

The arrays are on the device, and may have any strides.

Where their own text does not say otherwise, the names here share these parameters:

out
    The array that receives the result, and is returned. By default it is a new `DeviceArray`.
handle
    The `Handle` on whose stream the work runs. By default it is the thread's own.
alpha, beta
    The factors in the function's formula. In a product, `beta` scales what `out` held before, so a
    `beta` that is not 0 needs `out`.
tf32
    Whether float32 inputs may be rounded to 10 bits of mantissa, so that the tensor cores can multiply
    them.
"""

from cydnn.blas.dispatch import matmul
from cydnn.blas.routines import add, asum, dot, gram, norm, outer, scale

__all__ = ["add", "asum", "dot", "gram", "matmul", "norm", "outer", "scale"]

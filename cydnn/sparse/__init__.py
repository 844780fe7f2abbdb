"""Sparse matrices in CSR form, on cuSPARSE.

Dense operands are any library's arrays on the device.

Where their own text does not say otherwise, the names here share these parameters:

out
    The array that receives a dense result, and is returned. By default it is a new `DeviceArray`.
handle
    The `Handle` on whose stream the work runs. By default it is the thread's own, which follows the
    arrays' stream.
"""

from cydnn.sparse._matrix import CSR, add, matmul

__all__ = ["CSR", "add", "matmul"]

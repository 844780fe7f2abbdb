"""Sparse matrices in CSR form, on cuSPARSE.

Dense operands are any library's arrays on the device. Each function takes `handle=`, whose stream it
runs on, and `out=` where its result is dense.
"""

from cydnn.sparse._matrix import CSR, add, matmul

__all__ = ["CSR", "add", "matmul"]

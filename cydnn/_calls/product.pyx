"""A `Gemm` as C numbers, so that a repeated product costs the host little more than cuBLAS's own."""

cimport cython
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from cydnn._calls.blas cimport BlasHandle
from cydnn._calls.call cimport Call, Scalar
from cydnn._calls.companion cimport companion
from cydnn._calls.functions cimport Function
from cydnn._calls.resources cimport Resource
from cydnn._calls.runners cimport CompiledRunner

from collections.abc import Sequence
from typing import Any

from cydnn._calls import failures
from cydnn._calls.gemm import Gemm
from cydnn._calls.generated import lt
from cydnn._calls.generated.types import cublasLtMatmulDescAttributes_t
from cydnn._calls.manual.lt import cublasLtMatmulDescSetAttribute, cublasLtMatmulHeuristicResult_t
from cydnn.runtime import dtypes

ctypedef int (*Single)(void*, int, int, int, int, int, void*, void*, int, int, void*, int, int, void*,
                       void*, int, int, int, int) noexcept nogil
ctypedef int (*Batched)(void*, int, int, int, int, int, void*, void*, int, int, long long, void*, int,
                        int, long long, void*, void*, int, int, long long, int, int, int) noexcept nogil
ctypedef int (*SetAttribute)(void*, int, void*, size_t) noexcept nogil
ctypedef int (*Matmul)(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                       void*, void*, void*, size_t, void*) noexcept nogil

cdef enum:
    CUDA_R_64F = 1
    ALIGNMENT = 256  # of a workspace

cdef Function SINGLE = Function("cublasGemmEx", "", ("handle",))
cdef Function BATCHED = Function("cublasGemmStridedBatchedEx", "", ())
cdef Function SET_ATTRIBUTE = Function("cublasLtMatmulDescSetAttribute", "", ())
cdef Function MATMUL = Function("cublasLtMatmul", "", ())


@cython.final
cdef class Product:
    """One GEMM, on addresses that the caller has checked."""

    def __init__(self, gemm: Gemm) -> None:
        self.gemm = gemm
        (self.swapped, self.transa, self.transb, self.m, self.n, self.k, self.lda, self.ldb, self.ldc,
         self.stride_a, self.stride_b, self.stride_c, self.batch, self.type) = gemm

    cdef int enqueue(self, BlasHandle blas, char* a, char* b, char* c, double alpha, double beta,
                     int compute_type, int algo) except -1:
        cdef Scalar first, second
        cdef int status
        if blas.raw == NULL:  # the reference device
            self.gemm.run(blas, (<size_t> a, <size_t> b, <size_t> c), alpha, beta, compute_type)
            return 0
        if self.type == CUDA_R_64F:
            first.wide, second.wide = alpha, beta
        else:
            first.single, second.single = <float> alpha, <float> beta
        if self.swapped:
            a, b = b, a
        cdef Function function = BATCHED if self.batch > 1 else SINGLE
        cdef void* address = function.resolve()
        with nogil:
            if self.batch > 1:
                status = (<Batched> address)(
                    blas.raw, self.transa, self.transb, self.m, self.n, self.k, &first,
                    a, self.type, self.lda, self.stride_a, b, self.type, self.ldb, self.stride_b,
                    &second, c, self.type, self.ldc, self.stride_c, self.batch, compute_type, algo)
            else:
                status = (<Single> address)(
                    blas.raw, self.transa, self.transb, self.m, self.n, self.k, &first,
                    a, self.type, self.lda, b, self.type, self.ldb, &second, c, self.type, self.ldc,
                    compute_type, algo)
        if status:
            raise failures.status_error(function.name, status, "", None)
        return 0


@cython.final
cdef class ProductRunner(CompiledRunner):
    """c = alpha * a b + beta * c, as a runner of (a, b, c)."""

    cdef Product product
    cdef double alpha, beta
    cdef int compute_type, algo

    def __init__(self, gemm: Gemm, workspace_size: int, alpha: float, beta: float, compute_type: int,
                 algo: int) -> None:
        self.product, self.workspace_size = Product(gemm), workspace_size
        self.alpha, self.beta, self.compute_type, self.algo = alpha, beta, compute_type, algo

    cdef int execute(self, Call call, void** tensors, char* workspace) except -1:
        cdef size_t skipped = -<size_t> workspace % ALIGNMENT
        space = 0, 0
        if self.workspace_size > skipped:
            space = <size_t> workspace + skipped, self.workspace_size - skipped
        return self.product.enqueue(companion(call, space), <char*> tensors[0], <char*> tensors[1],
                                    <char*> tensors[2], self.alpha, self.beta, self.compute_type,
                                    self.algo)


@cython.final
cdef class LtRunner(CompiledRunner):
    """One `cublasLtMatmul`, as a runner of A, B, the arrays for the attributes in `pointers`, and D.

    C is D. It changes the matmul descriptor, so that must be its own. Its workspace must be aligned.
    """

    cdef Resource handle, operation, a, b, d
    cdef tuple pointers, scalars
    cdef uint64_t algo[8]
    cdef uint64_t alpha, beta

    def __init__(self, handle: Resource, descriptors: Sequence[Resource],
                 pointers: Sequence[cublasLtMatmulDescAttributes_t],
                 chosen: cublasLtMatmulHeuristicResult_t, scalars: tuple[float, float],
                 scalar_type: Any) -> None:
        cdef bytes algo = bytes(chosen.algo._memory)
        self.handle, self.pointers, self.scalars = handle, tuple(pointers), scalars
        self.operation, self.a, self.b, self.d = descriptors
        self.workspace_size = chosen.workspaceSize
        memcpy(self.algo, <char*> algo, sizeof(self.algo))
        self.alpha, self.beta = [
            int.from_bytes(dtypes.as_element(x, scalar_type).tobytes(), "little") for x in scalars]

    cdef int execute(self, Call call, void** tensors, char* workspace) except -1:
        cdef int index, status, count = len(self.pointers)
        cdef void* d = tensors[2 + count]
        if self.handle.raw == NULL:
            return self.emulate(call, [<size_t> tensors[index] for index in range(3 + count)])
        for index in range(count):
            status = (<SetAttribute> SET_ATTRIBUTE.resolve())(
                self.operation.raw, self.pointers[index], &tensors[2 + index], sizeof(void*))
            if status:
                raise failures.status_error(SET_ATTRIBUTE.name, status, "", None)
        cdef Matmul matmul = <Matmul> MATMUL.resolve()
        cdef void* stream = call.stream.raw
        with nogil:
            status = matmul(
                self.handle.raw, self.operation.raw, &self.alpha, tensors[0], self.a.raw, tensors[1],
                self.b.raw, &self.beta, d, self.d.raw, d, self.d.raw, self.algo, workspace,
                self.workspace_size, stream)
        if status:
            raise failures.status_error(MATMUL.name, status, "", None)
        return 0

    cdef int emulate(self, Call call, list addresses) except -1:
        a, b, *pointed, d = addresses
        for attribute, address in zip(self.pointers, pointed):
            cublasLtMatmulDescSetAttribute(self.operation, attribute, address)
        alpha, beta = self.scalars
        lt.cublasLtMatmul(self.handle, self.operation, alpha, a, self.a, b, self.b, beta, d, self.d, d,
                          self.d, 0, None, 0, call.stream)
        return 0

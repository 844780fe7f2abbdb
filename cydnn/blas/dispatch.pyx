# cython: boundscheck=False, wraparound=False
"""`matmul`. Layouts that were seen before go straight to cuBLAS; the rest go to `routines`."""

cimport cython
from libc.stdint cimport int64_t

from cydnn._calls.call cimport Call, begin
from cydnn._calls.companion cimport companion, workspace_for
from cydnn._calls.extents cimport Snapshot, snapshot_of
from cydnn._calls.functions cimport Function
from cydnn._calls.handles cimport HandleBase
from cydnn._calls.operands cimport new_result, read_operands
from cydnn._calls.product cimport Product

from typing import TYPE_CHECKING

from cydnn._calls.gemm import arrange, gemm_for
from cydnn.blas import routines
from cydnn.runtime.errors import Error
from cydnn.typing import Array, Out

if TYPE_CHECKING:
    from cydnn import Handle

cdef enum:
    MAX_RECIPES = 4096
    DEFAULT_ALGO = -1

cdef tuple NAMES = ("a", "b", "out")
cdef Function MATMUL = Function("matmul", "", ("handle", *NAMES, "alpha", "beta"))
cdef dict recipes = {}


@cython.final
cdef class _Recipe:
    """What three layouts decide: the result, and the call if they need no copy."""

    cdef Snapshot result
    cdef Product product
    cdef int compute_types[2]  # without TF32, and with
    cdef int64_t spans[3]


cdef _Recipe recipe_for(tuple key):
    cdef _Recipe recipe = _Recipe()
    try:
        result, layouts = arrange(*[snapshot and snapshot.layout for snapshot in key])
    except Error as error:
        raise error._within("matmul") from None
    recipe.result, gemm = snapshot_of(result), gemm_for(*layouts)
    if gemm is not None:
        recipe.product = Product(gemm)
        recipe.compute_types = [gemm.compute_type(False), gemm.compute_type(True)]
        recipe.spans = [layout.nbytes for layout in layouts]
    if len(recipes) >= MAX_RECIPES:
        recipes.clear()
    recipes[key] = recipe
    return recipe


cdef bint launch(_Recipe recipe, tuple arguments, bint tf32) except -1:
    """Enqueue the product, unless its addresses call for the slow path."""
    cdef Call call = begin(MATMUL, arguments)
    cdef int64_t* spans = recipe.spans
    cdef size_t itemsize = recipe.result.wanted.itemsize
    call.on_handle(0)
    cdef double alpha = call.real(4, itemsize < 8), beta = call.real(5, itemsize < 8)
    cdef char* a = call._buffer(1, False, False).data
    cdef char* b = call._buffer(2, False, False).data
    cdef char* c = call._buffer(3, True, False).data
    try:
        if ((a < c + spans[2] and c < a + spans[0]) or (b < c + spans[2] and c < b + spans[1])
                or (<size_t> a | <size_t> b | <size_t> c) & (itemsize - 1)):
            return False
        space = workspace_for(call)
        if call.dry:
            return True
        blas = companion(call, space)
        call.settle()
        recipe.product.enqueue(blas, a, b, c, alpha, beta, recipe.compute_types[tf32], DEFAULT_ALGO)
    except Error as error:
        raise error._within("matmul") from None
    finally:
        call.end()
    return True


def matmul(a: Array, b: Array, *, alpha: float = 1.0, beta: float = 0.0, out: Out | None = None,
           tf32: bool = False, handle: Handle | None = None) -> Out:
    """alpha * (a @ b) + beta * out, for a (..., m, k) and b (..., k, n), as in `numpy.matmul`.

    Batch axes broadcast, and a vector stands for a row on the left and a column on the right. Rows
    or columns that are contiguous are used in place; other strides are copied. The arrays are all
    float16, bfloat16, float32 or float64, and the first three sum in float32. With `tf32`, float32
    inputs may be rounded to 10 bits, for the tensor cores.
    """
    cdef tuple found = read_operands("matmul", handle, NAMES, (a, b, out))
    cdef tuple key = (found[1], found[2], found[3])
    cdef _Recipe recipe = recipes.get(key)
    if a is None or b is None or (out is None and not (type(beta) is float and beta == 0.0)):
        routines.check_arguments("matmul", {"a": a, "b": b}, out, beta)
    if recipe is None:
        recipe = recipe_for(key)
    handle = found[0]
    if out is None:
        out = new_result(<HandleBase> handle, recipe.result)
    if recipe.product is None or not launch(recipe, (handle, a, b, out, alpha, beta), tf32):
        layouts = found[1].layout, found[2].layout, recipe.result.layout
        routines.multiply("matmul", handle, NAMES, (a, b, out), layouts, alpha, beta, tf32)
    return out

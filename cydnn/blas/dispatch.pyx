# cython: boundscheck=False, wraparound=False
"""`matmul`. Layouts that were seen before go straight to cuBLAS, or to their kept plan."""

cimport cython
from libc.stdint cimport int64_t

from cydnn._calls.call cimport Call, begin
from cydnn._calls.companion cimport companion, workspace_for
from cydnn._calls.extents cimport Snapshot, snapshot_of
from cydnn._calls.functions cimport Function
from cydnn._calls.handles cimport HandleBase
from cydnn._calls.operands cimport new_result, read_operands
from cydnn._calls.product cimport Product
from cydnn.tuning.kept cimport AT_HANDLE, AT_REST, run

from functools import partial
from typing import TYPE_CHECKING, Any

from cydnn._calls.gemm import arrange, gemm_for
from cydnn.blas import fused, routines
from cydnn.runtime.arguments import as_flag, check_number, is_number
from cydnn.runtime.dtypes import as_dtype
from cydnn.runtime.errors import ArgumentTypeError, Error
from cydnn.typing import Array, DTypeLike, Out

if TYPE_CHECKING:
    from cydnn import Handle

cdef enum:
    MAX_RECIPES = 4096
    DEFAULT_ALGO = -1
    ALIGNMENT = 16
    OUT = 5  # among `fused.NAMES`

cdef tuple NAMES = ("a", "b", "out")
cdef Function MATMUL = Function("matmul", "", ("handle", *NAMES, "alpha", "beta"))
cdef tuple FUSED_NAMES = fused.NAMES
cdef Function FUSED = Function("matmul", "", ("handle", "workspace", "alpha", "beta", *FUSED_NAMES))
cdef dict recipes = {}


@cython.final
cdef class _Recipe:
    """What three layouts decide: the result, and the call if they need no copy."""

    cdef Snapshot result
    cdef Product product
    cdef int compute_types[2]  # without TF32, and with
    cdef int64_t spans[3]


@cython.final
cdef class _FusedRecipe:
    """The same for a product that goes through a kept plan. With no `what`, it needs copies."""

    cdef Snapshot result
    cdef object arrangement
    cdef tuple what
    cdef int64_t spans[OUT + 1]


cdef object remembered(tuple key, object recipe):
    if len(recipes) >= MAX_RECIPES:
        recipes.clear()
    recipes[key] = recipe
    return recipe


cdef _Recipe recipe_for(tuple key):
    """That of a narrow type has no result."""
    cdef _Recipe recipe = _Recipe()
    if key[0].layout.dtype.name in fused.NARROW:
        return remembered(key, recipe)
    try:
        result, layouts = arrange(*[snapshot and snapshot.layout for snapshot in key])
    except Error as error:
        raise error._within("matmul") from None
    recipe.result, gemm = snapshot_of(result), gemm_for(*layouts)
    if gemm is not None:
        recipe.product = Product(gemm)
        recipe.compute_types = [gemm.compute_type(False), gemm.compute_type(True)]
        recipe.spans = [layout.nbytes for layout in layouts]
    return remembered(key, recipe)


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


cdef object itself(object problem):
    return problem


cdef _FusedRecipe fused_recipe_for(tuple key):
    cdef _FusedRecipe recipe = _FusedRecipe()
    layouts = [snapshot and snapshot.layout for snapshot in key[:OUT + 1]]
    recipe.arrangement = fused.arrange(layouts, fused.Settings(*key[OUT + 1]))
    recipe.result, layouts[OUT] = snapshot_of(recipe.arrangement.result), recipe.arrangement.result
    recipe.spans = [layout.nbytes if layout else 0 for layout in layouts]
    if recipe.arrangement.problem is not None:
        recipe.what = itself, snapshot_of(recipe.arrangement.problem)
    return remembered(key, recipe)


cdef bint launch_fused(_FusedRecipe recipe, tuple arguments) except -1:
    """Run the kept plan, unless the addresses call for copies."""
    cdef Call call = begin(FUSED, arguments)
    cdef void* tensors[OUT + 1]
    cdef int at, count = 0
    cdef char* given
    call.on_handle(AT_HANDLE)
    cdef char* out = call._buffer(AT_REST + OUT, True, False).data
    for at in range(OUT):
        if arguments[AT_REST + at] is not None:
            tensors[count] = given = call._buffer(AT_REST + at, False, False).data
            count += 1
            if (<size_t> given | <size_t> out) % ALIGNMENT or (
                    given < out + recipe.spans[OUT] and out < given + recipe.spans[at]):
                call.end()
                return False
    tensors[count] = out
    run(call, recipe.what, None, False, tensors, count + 1, recipe.result.wanted.itemsize == 8)
    return True


def _multiply_fused(handle: Any, alpha: float, beta: float, settings: tuple[Any, ...],
                    arrays: tuple[Any, ...]) -> Any:
    cdef tuple found = read_operands("matmul", handle, FUSED_NAMES, arrays)
    cdef tuple key = found[1:] + (settings,)
    cdef _FusedRecipe recipe = recipes.get(key) or fused_recipe_for(key)
    handle = found[0]
    if arrays[OUT] is None:
        arrays = arrays[:OUT] + (new_result(<HandleBase> handle, recipe.result),)
    if recipe.what is None or not launch_fused(recipe, (handle, None, alpha, beta) + arrays):
        layouts = [snapshot and snapshot.layout for snapshot in found[1:]]
        again = partial(_multiply_fused, handle, alpha, beta, settings)
        fused.on_copies(handle, arrays, layouts, recipe.arrangement, beta != 0, again)
    return arrays[OUT]


cdef inline bint is_factor(object scale) except -1:
    return scale is not None and is_number(scale)


cdef object multiply_fused(handle, alpha, beta, tuple arrays, activation, dtype, tf32, fast):
    a, b, scale_a, scale_b, bias, out = arrays
    cdef bint has_number_scale = False
    if a is None or b is None or type(beta) is not float or (out is None and beta != 0.0):
        routines.check_arguments("matmul", {"a": a, "b": b}, out, beta)
    try:
        if type(alpha) is not float:
            check_number(alpha, "alpha")
        if is_factor(scale_a):
            alpha, scale_a, has_number_scale = alpha * float(scale_a), None, True
        if is_factor(scale_b):
            alpha, scale_b, has_number_scale = alpha * float(scale_b), None, True
        if activation is not None and type(activation) is not str:
            raise ArgumentTypeError(f"activation must be None or a name, not {activation!r:.60}")
        settings = (has_number_scale, activation, None if dtype is None else as_dtype(dtype),
                    bool(tf32), fast if type(fast) is bool else as_flag(fast, "fast_accumulation"))
        return _multiply_fused(handle, alpha, beta, settings, (a, b, scale_a, scale_b, bias, out))
    except Error as error:
        raise error._within("matmul") from error.__cause__


def matmul(a: Array, b: Array, *, alpha: float = 1.0, beta: float = 0.0, out: Out | None = None,
           tf32: bool = False, handle: Handle | None = None, scale_a: Array | float | None = None,
           scale_b: Array | float | None = None, bias: Array | None = None,
           activation: str | None = None, dtype: DTypeLike | None = None,
           fast_accumulation: bool = False) -> Out:
    """alpha * (a @ b) + beta * out, for a (..., m, k) and b (..., k, n), as in `numpy.matmul`.

    In full, it is activation(alpha * scale_a * scale_b * (a @ b) + beta * out + bias).

    Parameters
    ----------
    a, b
        The factors, in float16, bfloat16, float32, float64, fp8 or int8. No sum is in a half type.
        Batch axes broadcast, and a vector stands for a row on the left and a column on the right. Rows
        or columns that are contiguous are used in place; other strides are copied.
    scale_a, scale_b
        Numbers, or float32 arrays that broadcast to (..., m, 1) and (..., 1, n).
    bias
        An array of n elements in the result's type, which is added to each row.
    activation
        "relu", "gelu", "gelu_tanh" or "silu". By default there is none.
    dtype
        The result's type, by default that of `out`, or else that of the factors. Half types may give
        float32. fp8 gives bfloat16, float16 or float32, and int8 gives those or int32.
    fast_accumulation
        Whether a whole sum of fp8 is left to the tensor cores, which keep fewer bits of it.
    """
    if not (scale_a is None and scale_b is None and bias is None and activation is None
            and dtype is None and fast_accumulation is False):
        return multiply_fused(handle, alpha, beta, (a, b, scale_a, scale_b, bias, out), activation,
                              dtype, tf32, fast_accumulation)
    cdef tuple found = read_operands("matmul", handle, NAMES, (a, b, out))
    cdef tuple key = (found[1], found[2], found[3])
    cdef _Recipe recipe = recipes.get(key)
    if a is None or b is None or (out is None and not (type(beta) is float and beta == 0.0)):
        routines.check_arguments("matmul", {"a": a, "b": b}, out, beta)
    if recipe is None:
        recipe = recipe_for(key)
    handle = found[0]
    if recipe.result is None:
        return multiply_fused(handle, alpha, beta, (a, b, None, None, None, out), None, None, tf32,
                              False)
    if out is None:
        out = new_result(<HandleBase> handle, recipe.result)
    if recipe.product is None or not launch(recipe, (handle, a, b, out, alpha, beta), tf32):
        layouts = found[1].layout, found[2].layout, recipe.result.layout
        routines.multiply("matmul", handle, NAMES, (a, b, out), layouts, alpha, beta, tf32)
    return out

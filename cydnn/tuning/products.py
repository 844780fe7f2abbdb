"""A convolution whose window is one pixel, as one call of cuBLAS."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from cydnn._calls import gemm
from cydnn._calls.failures import not_supported
from cydnn._calls.generated import types as t
from cydnn._calls.options import MATH_TYPE
from cydnn._calls.runners import Place, Runner, Steps
from cydnn.runtime.layouts import Layout
from cydnn.tuning.choices import Algorithm, Cublas
from cydnn.tuning.engines import forbids
from cydnn.tuning.gemm import product_runner
from cydnn.tuning.rewrites.equals import has_plain_floats, is_pointwise
from cydnn.tuning.ways import Terms, Way

if TYPE_CHECKING:
    from cydnn import ConvolutionProblem, Handle


def _pixels_by_channels(images: Layout, joined: bool) -> Layout | None:
    """A matrix for each image, or if `joined`, one for all, where the strides allow that."""
    axes = [0, *range(2, len(images.shape))] if joined else range(2, len(images.shape))
    sizes, strides = (tuple(values[axis] for axis in axes) for values in (images.shape, images.strides))
    step, first = gemm.one_stride(sizes, strides), slice(0 if joined else 1)
    if step is None or math.prod(sizes) > gemm.MAX_INT:
        return None
    shape = *images.shape[first], math.prod(sizes), images.shape[1]
    return Layout(images.dtype, shape, (*images.strides[first], step, images.strides[1]))


def product_of(problem: ConvolutionProblem) -> gemm.Gemm | None:
    """The call on (x, w, y), (dy, w, dx) or (x, dy, dw), if there is one."""
    direction = problem.direction
    if not (is_pointwise(problem) and has_plain_floats(problem)):
        return None
    x, y = (
        _pixels_by_channels(a.layout, direction == "backward_filter") for a in (problem.x, problem.y)
    )
    w = Layout.packed(problem.w.dtype, problem.w.shape[:2])
    if x is None or y is None:
        return None
    if direction == "backward_filter":
        return gemm.gemm_for(gemm.transposed(x), y, gemm.transposed(w))
    a, b, c = (x, gemm.transposed(w), y) if direction == "forward" else (y, w, x)
    return gemm.gemm_for(a, gemm.broadcast(b, (a.shape[0], *b.shape)), c)


def usual_choice(problem: ConvolutionProblem) -> Cublas:
    """Tensor cores, unless the problem keeps float32 off them."""
    is_exact = problem.conv.math_type == t.CUDNN_FMA_MATH and problem.x.dtype.name == "float32"
    return Cublas(t.CUDNN_FMA_MATH if is_exact else t.CUDNN_TENSOR_OP_MATH)


def way(handle: Handle, problem: ConvolutionProblem, terms: Terms, choice: Cublas) -> Way:
    """The way of the product."""
    call = product_of(problem)
    if call is None:
        raise not_supported("it is not one product of matrices")
    choice = Cublas(MATH_TYPE.member(choice.math_type))
    math_type = choice.math_type if problem.x.dtype.name == "float32" else t.CUDNN_TENSOR_OP_MATH

    def build() -> Runner:
        product = product_runner(handle, call, Algorithm(t.CUBLAS_GEMM_DEFAULT, math_type), terms)
        if problem.direction != "backward_data":
            return product
        steps = Steps()
        steps.add(product, Place(1, 0), Place(0, 0), Place(2, 0))
        return steps

    notes = ("tensor_core",) if math_type == t.CUDNN_TENSOR_OP_MATH else ()
    return Way(choice, math_type, notes, build, forbids(problem.conv.math_type, math_type))

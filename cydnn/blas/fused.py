"""`matmul` with narrow types, scales, a bias or an activation: its problem, and its copies."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cydnn._calls import gemm
from cydnn._calls.operands import address, apart, result, spec
from cydnn._kernels.copying import assign
from cydnn._kernels.parts import Part
from cydnn.descriptors.handle import Handle
from cydnn.runtime import copies
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError
from cydnn.runtime.layouts import VECTOR_ALIGNMENT, Ints, Layout
from cydnn.tuning.gemm import NARROW, GemmProblem, usual_result_type

NAMES: tuple[str, ...] = "a", "b", "scale_a", "scale_b", "bias", "out"


class Settings(NamedTuple):
    """What decides the problem, beside the arrays. A scale that is a number has gone into alpha."""

    has_number_scale: bool
    activation: str | None
    dtype: np.dtype[Any] | None
    tf32: bool
    fast_accumulation: bool


class Arrangement(NamedTuple):
    """The result, and the problem. If there is none, the arrays in `copied` first need these shapes."""

    result: Layout
    problem: GemmProblem | None
    copied: dict[str, Ints]


def _check_vector(name: str, layout: Layout, dtype: np.dtype[Any], whole: Ints) -> None:
    if layout.dtype != dtype:
        raise ArgumentTypeError(f"{name} is {layout.dtype}; convert it to {dtype}")
    sizes = zip(layout.shape[::-1], whole[::-1], strict=False)
    if (
        any(size not in (1, wanted) for size, wanted in sizes)
        or math.prod(layout.shape[: -len(whole)]) != 1
    ):
        raise ArgumentError(f"{name} has the shape {layout.shape}, which does not broadcast to {whole}")


def _as_stack(x: Layout) -> Layout | None:
    """With one axis for the whole batch."""
    step = gemm.one_stride(x.shape[:-2], x.strides[:-2])
    if step is None or min(x.strides) < 0:
        return None
    return Layout(x.dtype, (math.prod(x.shape[:-2]), *x.shape[-2:]), (step, *x.strides[-2:]))


def _result_type(given: dict[str, Layout], settings: Settings) -> np.dtype[Any]:
    a, out = given["a"], given.get("out")
    if a.dtype.name not in (allowed := (*gemm.FLOATS, *NARROW)):
        raise ArgumentTypeError(f"a is {a.dtype}; convert it to one of {', '.join(allowed)}")
    if out and settings.dtype is not None and out.dtype != settings.dtype:
        raise ArgumentTypeError(f"dtype is {settings.dtype}, and out is {out.dtype}")
    if settings.dtype is not None:
        return settings.dtype
    if model := out or (given.get("bias") if a.dtype.name in NARROW else None):
        return model.dtype
    has_more = settings.has_number_scale or bool(settings.activation) or len(given) > 2
    return usual_result_type(a.dtype.name, has_more)


def _problem(
    given: dict[str, Layout], settings: Settings, sizes: Ints, dtype: np.dtype[Any]
) -> GemmProblem:
    """The problem of one packed product, which refuses bad types and settings."""

    def scale(name: str, each: str) -> str | None:
        if name not in given:
            return None
        return "tensor" if given[name].size == 1 else each

    m, n, k = (max(size, 1) for size in sizes)
    is_exact = given["a"].dtype == np.float32 and not settings.tf32
    return GemmProblem.of(
        m,
        n,
        k,
        given["a"].dtype,
        math_type="fma" if is_exact else "default",
        b_dtype=given["b"].dtype,
        out_dtype=dtype,
        scale_a=scale("scale_a", "row"),
        scale_b=scale("scale_b", "column"),
        bias="bias" in given,
        activation=settings.activation,
        fast_accumulation=settings.fast_accumulation,
    )


def arrange(layouts: list[Layout | None], settings: Settings) -> Arrangement:
    """What the layouts of the arrays in `NAMES` decide."""
    given = {name: x for name, x in zip(NAMES, layouts, strict=True) if x is not None}
    dtype = _result_type(given, settings)
    product, (a, b, c) = gemm.as_batches(given["a"], given["b"], dtype, given.get("out"))
    (*batch, m, n), k = c.shape, a.shape[-1]
    wholes = {"a": a.shape, "b": b.shape, "out": product.shape}
    wholes |= {"scale_a": (*batch, m, 1), "scale_b": (*batch, 1, n), "bias": (n,)}
    vectors = {name: given[name] for name in NAMES[2:-1] if name in given}
    for name, x in vectors.items():
        _check_vector(name, x, dtype if name == "bias" else np.dtype("float32"), wholes[name])
    problem = _problem(given, settings, (m, n, k), dtype)
    if not (k and product.size):
        return Arrangement(product, None, {})

    # When all share one b, a single tall product is quicker than a batch.
    is_shared = not any(b.strides[:-2]) and math.prod(given.get("scale_b", b).shape[:-2]) == 1
    if is_shared and (tall_a := gemm.as_rows(a)) and (tall_c := gemm.as_rows(c)):
        a, b, c = tall_a, Layout(b.dtype, b.shape[-2:], b.strides[-2:]), tall_c
        wholes["scale_b"] = (1, n)
    stacks = {"a": _as_stack(a), "b": _as_stack(b), "out": _as_stack(c)}
    copied = {}
    for name in (name for name, stack in stacks.items() if not stack):
        has_no_batch = name != "out" and len(given[name].shape) <= 2
        copied[name] = given[name].shape if has_no_batch else wholes[name]
    for name, x in vectors.items():
        is_one_scale = x.size == 1 and name != "bias"
        if not (is_one_scale or (x.size == math.prod(wholes[name]) and x.is_packed("NCHW"))):
            copied[name] = (1,) * (len(x.shape) - len(wholes[name])) + wholes[name]
    if copied:
        return Arrangement(product, None, copied)
    return Arrangement(product, _on(problem, [x for x in stacks.values() if x]), {})


def _on(problem: GemmProblem, stacks: list[Layout]) -> GemmProblem:
    """The problem for these matrices. If they are packed, it is one that a user may have searched."""
    batch, m, _ = stacks[2].shape
    letters = "".join("N" if x.is_packed("NCHW") else "T" for x in stacks[:2])
    packed = replace(problem, m=m, batch=batch, transpose=letters)
    if all(x.has_strides(wanted.strides) for x, wanted in zip(stacks, packed._matrices, strict=True)):
        return packed
    return replace(packed, transpose="NN", strides=tuple(x.strides for x in stacks))


def _new(handle: Handle, dtype: np.dtype[Any], shape: Ints) -> DeviceArray:
    return result(handle, spec(Layout.packed(dtype, shape)))


def on_copies(
    handle: Handle,
    arrays: tuple[Any, ...],
    layouts: list[Layout | None],
    arrangement: Arrangement,
    blends: bool,
    multiply: Callable[[tuple[Any, ...]], object],
) -> None:
    """Call `multiply` with packed and aligned copies of the arrays that cannot serve as they are."""
    if not arrangement.result.size:
        return
    *inputs, out = arrays
    for at, (name, layout) in enumerate(zip(NAMES[:-1], layouts, strict=False)):
        if layout is None:
            continue
        if not layout.size:  # a sum of no terms
            inputs[at] = _new(handle, layout.dtype, tuple(size or 1 for size in layout.shape))
            copies.fill(inputs[at], 0, handle.stream)
        elif name in arrangement.copied or address(inputs[at]) % VECTOR_ALIGNMENT:
            copy = _new(handle, layout.dtype, arrangement.copied.get(name, layout.shape))
            inputs[at] = assign(handle, Part.of(copy, name), Part.of(inputs[at], name))
    if "out" not in arrangement.copied and not address(out) % VECTOR_ALIGNMENT and apart(out, *inputs):
        multiply((*inputs, out))
        return
    draft = _new(handle, *arrangement.result[:2])
    if blends:
        assign(handle, Part.of(draft, "out"), Part.of(out, "out"))
    multiply((*inputs, draft))
    assign(handle, Part.of(out, "out"), Part.of(draft, "out"))

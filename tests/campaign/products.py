"""`blas.matmul` with narrow types, scales, a bias and an activation, and `GemmProblem`'s other ways."""

import numpy as np
import torch
import torch.nn.functional as T

import cydnn
from campaign.calls import on_device
from campaign.problems import FREEDOMS, precision_of_products, size_of_terms
from cydnn import blas
from cydnn.runtime.dtypes import as_dtype
from cydnn.runtime.layouts import Layout

ACTIVATIONS = {
    None: lambda x: x,
    "relu": torch.relu,
    "gelu": T.gelu,
    "gelu_tanh": lambda x: T.gelu(x, approximate="tanh"),
    "silu": T.silu,
}
E4M3, E5M2, REALS = "float8_e4m3fn", "float8_e5m2", ("bfloat16", "float16", "float32")
# The types of a and b, and those that the result may have.
MIXES = [
    (E4M3, E4M3, REALS),
    ("int8", "int8", (*REALS, "int32")),
    ("bfloat16", "bfloat16", ("bfloat16", "bfloat16", "float32")),
    (E4M3, E5M2, REALS),
    ("float16", "float16", ("float16", "float16", "float32")),
    (E5M2, E4M3, REALS),
    ("float32", "float32", ("float32",)),
    ("float64", "float64", ("float64",)),
]


def factor(problem, name, shape, dtype, transposed):
    is_whole = dtype == "int8"
    values = problem.rng.integers(-128, 128, shape) if is_whole else problem.normal(shape)
    if problem.irregular:
        return problem.input(name, values, dtype, freedoms=FREEDOMS)
    stored = np.swapaxes(values, -1, -2) if transposed else values
    strides = Layout.packed("uint8", stored.shape).strides
    strides = (*strides[:-2], strides[-1], strides[-2]) if transposed else strides
    return problem.add(name, Layout(as_dtype(dtype), shape, strides)).assign(values)


def draw(problem):
    first, second, results = problem.in_turn(MIXES)
    dtype, transpose = problem.pick(*results), problem.pick("NT", "NT", "NT", "NN", "TN", "TT")
    is_round, batch = problem.chance(0.6), problem.pick((), (), (), (3,))
    m, (n, k) = problem.size(200), (problem.channels(most, is_round) for most in (200, 300))
    a = factor(problem, "a", (*batch, m, k), first, transpose[0] == "T")
    b = factor(problem, "b", (*batch, k, n), second, transpose[1] == "T")
    total, size = a.values @ b.values, size_of_terms(torch.matmul, a.values, b.values)

    settings, vectors = {}, {}
    if dtype != "int32":
        shapes = {"tensor": (1,), "row": (*batch, m, 1), "column": (*batch, 1, n)}
        for name, each in ("scale_a", "row"), ("scale_b", "column"):
            # Without a scale, a product of int8 would not fit float16.
            if settings.setdefault(name, problem.pick("tensor", each, *[None] * (first != "int8"))):
                values = problem.uniform(shapes[settings[name]]) / (128 if first == "int8" else 1)
                vectors[name] = problem.input(name, values, "float32", freedoms=FREEDOMS)
                total, size = total * vectors[name].values, size * vectors[name].values.max()
        if settings.setdefault("bias", problem.chance(0.6)):
            vectors["bias"] = problem.input("bias", problem.normal((n,)), dtype, freedoms=FREEDOMS)
            total = total + vectors["bias"].values
        settings["activation"] = problem.pick(None, "relu", "gelu_tanh", *ACTIVATIONS)
    activation = settings.get("activation")
    out = problem.output("out", total.shape, dtype)
    problem.describe("matmul", activation=activation)
    if dtype == "int32":
        problem.expect("out", total, "float64")
    else:
        is_exact = dtype != "float32" or first in ("float32", "int8")
        precision = precision_of_products(dtype, "fma" if is_exact else "default")
        problem.expect("out", ACTIVATIONS[activation](total), precision, size + 1)

    types = {
        "b_dtype": second,
        "out_dtype": dtype,
        "math_type": "fma" if first == "float32" else "default",
    }
    packed = cydnn.GemmProblem.of(
        m, n, k, first, transpose=transpose, batch=int(np.prod(batch)), **types, **settings
    )

    def run(handle, way):
        if way is None:
            more = {name: vector.array for name, vector in vectors.items()}
            blas.matmul(
                a.array,
                b.array,
                out=out.array,
                dtype=dtype,
                activation=activation,
                handle=handle,
                **more,
            )
            return
        factors = (
            x.array.transpose(*range(len(batch)), -1, -2) if op == "T" else x.array
            for x, op in zip((a, b), transpose, strict=True)
        )
        packed.plan(handle, way)(*factors, *map(on_device, vectors.values()), out.array)

    problem.run = run
    problem.search = lambda handle, **options: (
        [] if problem.irregular else packed.search(handle, **options)
    )

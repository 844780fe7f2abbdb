"""Matrix products. Their gradients, for a as the data and b as the filter, are products too."""

from __future__ import annotations

from cydnn.cli.kinds.fields import ACTIVATION, BATCH, COMPUTE_TYPE, DTYPE, MATH_TYPE, Field
from cydnn.cli.kinds.kind import Kind
from cydnn.cli.kinds.row import Row
from cydnn.cli.values import DTYPES, Fields, InputError, Words, switch, whole
from cydnn.tuning.gemm import ACTIVATIONS, TRANSPOSES, GemmProblem

_TRANSPOSES = Words(**dict.fromkeys(TRANSPOSES, ""))
_SIDES = {"transpose_a": "trans_a a_t a_transpose op_a", "transpose_b": "trans_b b_t b_transpose op_b"}
_SIDE = Words(N="false no 0", T="true yes y 1")
_TRANSPOSE_HELP = "NN (the default), NT, TN or TT: T for a factor stored transposed"
FIELDS = (
    Field("m", whole, "the rows of the row-major result", required=True),
    Field("n", whole, "its columns", required=True),
    Field("k", whole, "the length of each sum", required=True),
    Field("transpose", _TRANSPOSES, _TRANSPOSE_HELP, synonyms="trans", label="{}"),
    Field("b_dtype", DTYPES, "for fp8, the other fp8 type", label="by {}"),
    Field("out_dtype", DTYPES, "the result's type, if it is not the usual one", label="to {}"),
    Field("scale_a", Words(tensor="", row="rows", none=""), "a's scales: tensor or row"),
    Field("scale_b", Words(tensor="", column="columns", none=""), "b's scales: tensor or column"),
    Field("bias", switch, "yes or no", usual=False),
    ACTIVATION._replace(read=Words(**dict.fromkeys(ACTIVATIONS, ""), none="identity linear")),
    Field("fast_accumulation", switch, "sum fp8 with fewer bits", usual=False, brief="fast"),
    BATCH._replace(usual=1, synonyms="batch_count batches"),
    *(COMPUTE_TYPE._replace(has_flag=False), DTYPE, MATH_TYPE),
)


def _keywords(fields: Fields) -> Fields:
    dtype = fields.get("dtype", "float32")
    sums = {"float64": "float64", "int8": "int32"}.get(str(dtype), "float32")
    if (asked := fields.pop("compute_type", sums)) != sums:
        raise InputError(f"a GEMM of {dtype} sums in {sums}, not in {asked}")
    direction = str(fields.pop("direction", "forward"))
    left_out = () if direction == "forward" else ("bias", "activation")
    fields = {name: value for name, value in fields.items() if value != "none" and name not in left_out}
    m, n, k = fields["m"], fields["n"], fields["k"]
    a, b = tuple(_TRANSPOSES(str(fields.get("transpose", "NN"))))
    other = {"N": "T", "T": "N"}
    m, n, k, transpose = {
        "forward": (m, n, k, a + b),
        "backward_data": (m, k, n, "N" + other[b]) if a == "N" else (k, m, n, b + "T"),
        "backward_filter": (k, n, m, other[a] + "N") if b == "N" else (n, k, m, "T" + a),
    }[direction]
    return fields | {"m": m, "n": n, "k": k, "transpose": transpose}


def _from_row(row: Row) -> Fields:
    if "m" not in row.titles:
        raise InputError("a GEMM needs the columns m, n and k")
    for side in _SIDES:
        row.only("transpose", side)
    if "transpose" in row.cells:
        return {}
    return {"transpose": "".join(row.read(side, _SIDE, "N") for side in _SIDES)}


KIND = Kind(
    "gemm",
    "a GEMM",
    GemmProblem.of,
    FIELDS,
    marks=("m",),
    directions=("forward", "backward_data", "backward_filter"),
    synonyms="matmul",
    keywords=_keywords,
    from_row=_from_row,
    more_titles=_SIDES,
)

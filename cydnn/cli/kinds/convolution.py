"""Convolutions."""

from __future__ import annotations

from cydnn._calls.families.convolve import DIRECTIONS
from cydnn.cli.kinds import convolution_columns
from cydnn.cli.kinds.fields import BATCH, COMPUTE_TYPE, DTYPE, FORMAT, MATH_TYPE, Field
from cydnn.cli.kinds.kind import Kind
from cydnn.cli.values import FORMATS, Fields, Words, shape, sizes, whole
from cydnn.runtime.layouts import as_int, as_ints
from cydnn.tuning.convolution import ConvolutionProblem

_MODES = Words(cross_correlation="", convolution="")
FIELDS = (
    Field("input", shape, "N, C and the spatial sizes: 32x64x56x56", required=True, label="{}"),
    Field(
        "filter", shape, "K, C / groups, window: 128x64x3x3", required=True, label="* {}", brief="{}"
    ),
    Field("padding", sizes, "1, or for each axis: 0x3 (default 0)", usual=0, brief="p{}"),
    Field("stride", sizes, "default 1", usual=1, brief="s{}"),
    Field("dilation", sizes, "default 1", usual=1, brief="d{}"),
    Field("groups", whole, "default 1", usual=1, brief="g{}"),
    Field("mode", _MODES, "cross_correlation (the default) or convolution", label="{}"),
    Field("filter_format", FORMATS, "if it is not --format", synonyms="filter_layout"),
    *(COMPUTE_TYPE, DTYPE, FORMAT, BATCH, MATH_TYPE),
)


def keywords(fields: Fields) -> Fields:
    """The batch goes into the input. cuDNN has no 1-D convolution, so that becomes one of height 1."""
    x, w = as_ints(fields["input"], "input"), as_ints(fields["filter"], "filter")
    if "batch" in fields:
        x = (as_int(fields.pop("batch"), "batch"), *x[1:])
    if len(x) == len(w) == 3:
        x, w = (*x[:2], 1, x[2]), (*w[:2], 1, w[2])
        for name, neutral in ("padding", 0), ("stride", 1), ("dilation", 1):
            fields[name] = (neutral, *as_ints(fields.get(name, neutral), name))
    return fields | {"input": x, "filter": w}


KIND = Kind(
    "convolution",
    "a convolution",
    ConvolutionProblem.of,
    FIELDS,
    marks=("filter",),
    directions=tuple(DIRECTIONS),
    synonyms="conv",
    goes_without_saying=True,
    keywords=keywords,
    from_row=convolution_columns.geometry,
    more_titles={"transposed": "is_transposed deconv"},
)

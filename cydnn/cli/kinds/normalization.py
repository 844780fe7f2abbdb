"""Layer, RMS, group and batch normalisation."""

from __future__ import annotations

from cydnn.cli.kinds.fields import BATCH, DTYPE, FORMAT, Field
from cydnn.cli.kinds.kind import Kind
from cydnn.cli.values import DTYPES, Fields, Words, real, shape, switch, whole
from cydnn.runtime.layouts import as_int, as_ints
from cydnn.tuning.norms.problem import NORMS, NormalizationProblem

_NORMS = Words(**{norm: f"{norm}_norm {norm}norm" for norm in NORMS})
FIELDS = (
    Field("norm", _NORMS, "layer, rms, group or batch", required=True, label="{}"),
    Field("input", shape, "features last, or for group and batch, N and C first", True, label="{}"),
    Field("groups", whole, "of a group norm", synonyms="num_groups", brief="g{}"),
    Field("epsilon", real, "by default PyTorch's", synonyms="eps"),
    Field("weight", switch, "yes (the default) or no", usual=True),
    Field("bias", switch, "by default, yes if there is a weight, except for rms"),
    Field("statistics", switch, "forward writes what backward needs", usual=False),
    Field("parameter_dtype", DTYPES, "the type of the weight and the bias"),
    *(DTYPE, FORMAT, BATCH),
)


def _keywords(fields: Fields) -> Fields:
    """The batch goes into the input. A format may be meant for other problems, which have channels."""
    if "batch" in fields:
        fields["input"] = (as_int(fields.pop("batch"), "batch"), *as_ints(fields["input"], "input")[1:])
    if fields["norm"] in ("layer", "rms"):
        fields.pop("format", None)
    return fields


KIND = Kind(
    "normalization",
    "a normalisation",
    NormalizationProblem.of,
    FIELDS,
    marks=("norm",),
    directions=("forward", "backward"),
    synonyms="norm normalisation",
    keywords=_keywords,
)

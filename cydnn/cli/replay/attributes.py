"""The backend's attributes, found from the names that the log gives to a descriptor's fields."""

from __future__ import annotations

import re
from functools import cache

from cydnn._calls.generated import types as t
from cydnn._calls.manual.backend import ITEMS
from cydnn.cli.readers.log.entries import Entry, Unreadable
from cydnn.cli.replay import terms
from cydnn.cli.replay.terms import Term

Attribute = t.cudnnBackendAttributeName_t
Setting = tuple[Term, Term, list[Term]]  # an attribute, its type and its values

# The start of the attributes' names, for the kinds of descriptor whose own name it is not.
_PREFIXES = {
    "OPERATION_CONVOLUTION_BACKWARD_DATA": "OPERATION_CONVOLUTION_BWD_DATA",
    "OPERATION_CONVOLUTION_BACKWARD_FILTER": "OPERATION_CONVOLUTION_BWD_FILTER",
    "OPERATION_NORM_FORWARD": "OPERATION_NORM_FWD",
    "OPERATION_NORM_BACKWARD": "OPERATION_NORM_BWD",
    "OPERATION_GEN_STATS": "OPERATION_GENSTATS",
    "OPERATION_BN_FINALIZE_STATISTICS": "OPERATION_BN_FINALIZE",
}
# The rest of an attribute's name is mostly the field's. These are the others, as field=ATTRIBUTE.
_ALIASES = """
    computeType=COMP_TYPE mathPrec=COMP_TYPE prec=MATH_PREC mode=CONV_MODE nanOpt=NAN_PROPAGATION
    nbDims=SPATIAL_DIMS nbSpatialDims=SPATIAL_DIMS lowerPadA=PRE_PADDINGS upperPadA=POST_PADDINGS
    prePaddingA=PRE_PADDINGS postPaddingA=POST_PADDINGS strideA=FILTER_STRIDES strideA=STRIDES
    dilationA=DILATIONS windowDimA=WINDOW_DIMS pwDesc=PW_DESCRIPTOR matmulDesc=DESC reduceDesc=DESC
    resampleDesc=DESC rngDesc=DESC reduceOp=OPERATOR inputDesc=XDESC outputDesc=YDESC fmode=PHASE
    inRunMeanDesc=INPUT_RUNNING_MEAN_DESC inRunVarDesc=INPUT_RUNNING_VAR_DESC
    outRunMeanDesc=OUTPUT_RUNNING_MEAN_DESC outRunVarDesc=OUTPUT_RUNNING_VAR_DESC
    normalDistStdDev=NORMAL_DIST_STANDARD_DEVIATION uniformMax=UNIFORM_DIST_MAXIMUM
    uniformMin=UNIFORM_DIST_MINIMUM bernoulliProbability=BERNOULLI_DIST_PROBABILITY seedDesc=SEED
    desc_ptr=INPUT_DESCS dODesc=DODDESC signalValue=VALUE operation=OPS isTrain=STATS_MODE
    bnAccumCntDesc=ACCUM_COUNT_DESC bnExpAverageFactorDesc=EXP_AVERATE_FACTOR_DESC
    dGammaDesc=DBN_SCALE_DESC dBetaDesc=DBN_BIAS_DESC
"""
# The enums that the log shows as plain ints.
_ENUMS = {
    t.CUDNN_ATTR_OPERATION_NORM_FWD_MODE: t.CUDNN_TYPE_NORM_MODE,
    t.CUDNN_ATTR_OPERATION_NORM_BWD_MODE: t.CUDNN_TYPE_NORM_MODE,
    t.CUDNN_ATTR_OPERATION_NORM_FWD_PHASE: t.CUDNN_TYPE_NORM_FWD_PHASE,
    t.CUDNN_ATTR_OPERATION_GENSTATS_MODE: t.CUDNN_TYPE_GENSTATS_MODE,
    t.CUDNN_ATTR_OPERATION_SIGNAL_MODE: t.CUDNN_TYPE_SIGNAL_MODE,
    t.CUDNN_ATTR_OPERATION_BN_FINALIZE_STATS_MODE: t.CUDNN_TYPE_BN_FINALIZE_STATS_MODE,
    t.CUDNN_ATTR_RESAMPLE_MODE: t.CUDNN_TYPE_RESAMPLE_MODE,
    t.CUDNN_ATTR_RESAMPLE_PADDING_MODE: t.CUDNN_TYPE_PADDING_MODE,
    t.CUDNN_ATTR_RNG_DISTRIBUTION: t.CUDNN_TYPE_RNG_DISTRIBUTION,
}
_TYPES: dict[str, int] = {
    **{item.__name__: c_type for c_type, item in ITEMS.items() if isinstance(item, type)},
    "bool": t.CUDNN_TYPE_BOOLEAN,
    "int": t.CUDNN_TYPE_INT64,
    "int64_t": t.CUDNN_TYPE_INT64,
    "float": t.CUDNN_TYPE_FLOAT,
    "double": t.CUDNN_TYPE_DOUBLE,
}
_C_TYPES = {c_type: name for name, c_type in _TYPES.items()} | {t.CUDNN_TYPE_INT32: "int"}


def _key(name: str) -> str:
    return name.replace("_", "").lower().removesuffix("desc")


def stem_of(attribute: Attribute, kind: str) -> str:
    """The attribute's name without its descriptor's, in lower case."""
    rest = attribute.name.removeprefix(f"CUDNN_ATTR_{_PREFIXES.get(kind, kind)}_")
    return re.sub("_?DESC(S|RIPTOR)?$", "", rest).lower()


@cache
def _of_kind(kind: str) -> dict[str, Attribute]:
    prefix = f"CUDNN_ATTR_{_PREFIXES.get(kind, kind)}_"
    names = Attribute.__members__
    found = {_key(name[len(prefix) :]): names[name] for name in names if name.startswith(prefix)}
    for field, _, name in (alias.partition("=") for alias in _ALIASES.split()):
        if prefix + name in names:
            found.setdefault(_key(field), names[prefix + name])
    return found


def attribute_of(kind: str, field: str) -> Attribute:
    """The attribute that sets a field of a kind of descriptor."""
    known, key = _of_kind(kind), _key(field)
    for name in (key, key.removeprefix("bn")) if key else ():
        if name in known:
            return known[name]
    raise Unreadable("skipped a graph with an operation whose fields the log does not name")


def values_of(c_type: int, entry: Entry) -> list[Term]:
    """An entry's values, as those of an attribute of this type."""
    if c_type == t.CUDNN_TYPE_FRACTION:
        parts = [int(part) for part in re.findall(r"-?[0-9]{1,18}", entry.text or "")]
        return [*zip(parts[::2], parts[1::2], strict=False)]
    if c_type not in _C_TYPES:
        raise Unreadable("skipped a graph with an attribute whose value is not in the log")
    value = entry.value
    items = value if isinstance(value, tuple) else [value]
    return [terms.number(_C_TYPES[c_type], item) for item in items]


def setting_of(attribute: Attribute, field: Entry) -> Setting:
    """What gives a descriptor a field that is neither a tensor nor another descriptor."""
    c_type = _ENUMS.get(attribute, _TYPES.get(field.type, -1))
    if field.name == "isTrain":
        field = field._replace(text=str(int(not field.value)))
    if field.name == "block_size":
        c_type = t.CUDNN_TYPE_INT32
    return attribute, c_type, values_of(c_type, field)

"""Convolutions with their bias, residual and activation. They run only forward."""

from __future__ import annotations

from cydnn.cli.kinds import convolution
from cydnn.cli.kinds.fields import ACTIVATION, Field
from cydnn.cli.kinds.kind import Kind
from cydnn.cli.values import Words, real, switch
from cydnn.tuning.fused import FusedConvolutionProblem

_MODES = Words(
    identity="none linear", relu="", clipped_relu="", elu="", sigmoid="", tanh="", swish="silu"
)
FIELDS = (
    *convolution.FIELDS,
    ACTIVATION._replace(read=_MODES, required=True),
    Field("coef", real, "the ceiling of clipped_relu, or the factor in elu or swish"),
    Field("residual", switch, "add an array z before the activation", usual=False),
    Field("alpha1", real, "the factor of the convolution (default 1)", usual=1),
    Field("alpha2", real, "the factor of z (default 1)", usual=1),
)

KIND = Kind(
    "fused_convolution",
    "a fused convolution",
    FusedConvolutionProblem.of,
    FIELDS,
    marks=("activation",),
    synonyms="fused fused_conv",
    goes_without_saying=True,
    needs_kind_column=True,
    keywords=convolution.keywords,
    from_row=convolution.KIND.from_row,
)

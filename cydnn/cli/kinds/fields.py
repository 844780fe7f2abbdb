"""`Field`: one shape or setting of a problem. The fields that apply to any kind are here too."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from cydnn.cli import values
from cydnn.cli.values import Value, Words, field_text


class Field(NamedTuple):
    """A keyword of a problem's `of`. It is a flag, a key of the JSON, and a column of a table."""

    name: str
    read: Callable[[str, str], Value]  # takes the text, and the decimal mark if that is known
    help: str
    required: bool = False
    usual: Value = None  # the value that commands and labels leave out
    synonyms: str = ""  # other titles of its column
    label: str = ""  # in a problem's label, with {} for the value; by default after its name
    brief: str = ""  # the same in a narrow table; by default the label
    has_flag: bool = True

    def text(self, value: Value) -> str | None:
        """A value as a flag takes it, or None for the usual one."""
        if self.read is values.sizes and isinstance(value, tuple) and len(set(value)) == 1:
            value = value[0]
        return None if value in (None, self.usual) else field_text(value)


DTYPE = Field(
    "dtype",
    values.DTYPES,
    "float32 (the default), float16, bfloat16 or float64; for a GEMM also fp8 or int8",
    synonyms="data_type precision",
    label="{}",
)
FORMAT = Field(
    "format",
    values.FORMATS,
    "NCHW (the default) or NHWC",
    synonyms="layout data_format memory_format",
    label="{}",
)
DIRECTION_WORDS = {
    "forward": "fwd fprop inference",
    "backward_data": "bwd_data dgrad backward_input",
    "backward_filter": "bwd_filter wgrad wrw backward_weight backward_weights bwd_weight bwd_weights",
    "training": "train",
    "all": "",
}
DIRECTION = Field(
    "direction",
    Words(**DIRECTION_WORDS),
    "forward (the default), all, or one that the kind lists",
    synonyms="dir pass",
    label="{}",
)
BATCH = Field(
    "batch", values.whole, "in place of the source's", synonyms="batch_size bs mb minibatch mini_batch"
)
MATH_TYPE = Field(
    "math_type",
    Words(default="", tensor_op="", allow_conversion="", fma=""),
    "default, tensor_op, allow_conversion or fma",
    synonyms="allowed_math_type",
    label="{}",
)
COMPUTE_TYPE = Field("compute_type", values.DTYPES, "the type of the sums")
ACTIVATION = Field(
    "activation",
    Words(),
    "relu or silu; for a convolution also identity, clipped_relu, elu, sigmoid or tanh, and for a GEMM "
    "gelu or gelu_tanh",
    label="{}",
)

# Their flags change every problem whose kind has the field, from any source.
GENERAL = {field.name: field for field in (DTYPE, FORMAT, DIRECTION, BATCH, MATH_TYPE)}

"""The words that the classes take in place of C's enum members."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from cydnn._calls.generated import types as t
from cydnn._calls.marshal import CEnum
from cydnn.runtime.dtypes import as_dtype
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError
from cydnn.typing import DTypeLike, MathType, TensorFormat

DataTypeLike: TypeAlias = DTypeLike | t.cudnnDataType_t
FormatLike: TypeAlias = TensorFormat | t.cudnnTensorFormat_t
MathTypeLike: TypeAlias = MathType | t.cudnnMathType_t


class Option:
    """One setting, and a word for each of its values."""

    def __init__(self, name: str, /, **members: CEnum) -> None:
        self.name, self.members = name, members

    def member(self, value: Any) -> Any:
        """The member that a word, a member or its int stands for."""
        if type(value) is str and value in self.members:
            return self.members[value]
        for word, member in self.members.items():
            if isinstance(value, str):
                if value.lower().replace("-", "_") == word.lower():
                    return member
            elif type(value) in (int, type(member)) and value == member:
                return member
        words = ", ".join(map(repr, self.members))
        raise ArgumentError(f"{self.name} must be one of {words} or its constant, not {value!r}")

    def word(self, member: int) -> str:
        """The word for a member."""
        return next((w for w, m in self.members.items() if m == member), repr(member))


MATH_TYPE = Option(
    "math_type",
    default=t.CUDNN_DEFAULT_MATH,
    tensor_op=t.CUDNN_TENSOR_OP_MATH,
    allow_conversion=t.CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION,
    fma=t.CUDNN_FMA_MATH,
)
FORMAT = Option(
    "format",
    NCHW=t.CUDNN_TENSOR_NCHW,
    NHWC=t.CUDNN_TENSOR_NHWC,
    NCHW_VECT_C=t.CUDNN_TENSOR_NCHW_VECT_C,
    NCDHW=t.CUDNN_TENSOR_NCHW,
    NDHWC=t.CUDNN_TENSOR_NHWC,
)
# A word is NumPy's name for the type, with "x4" or "x32" for channels that are stored in groups.
DATA_TYPE = Option(
    "dtype",
    float32=t.CUDNN_DATA_FLOAT,
    float64=t.CUDNN_DATA_DOUBLE,
    float16=t.CUDNN_DATA_HALF,
    bfloat16=t.CUDNN_DATA_BFLOAT16,
    int8=t.CUDNN_DATA_INT8,
    uint8=t.CUDNN_DATA_UINT8,
    int32=t.CUDNN_DATA_INT32,
    int64=t.CUDNN_DATA_INT64,
    int8x4=t.CUDNN_DATA_INT8x4,
    uint8x4=t.CUDNN_DATA_UINT8x4,
    int8x32=t.CUDNN_DATA_INT8x32,
    float8_e4m3fn=t.CUDNN_DATA_FP8_E4M3,
    float8_e5m2=t.CUDNN_DATA_FP8_E5M2,
    float8_e8m0fnu=t.CUDNN_DATA_FP8_E8M0,
)


def as_data_type(dtype: Any) -> t.cudnnDataType_t:
    """cuDNN's member for any spelling of an element type."""
    if not (isinstance(dtype, int) or (isinstance(dtype, str) and dtype in DATA_TYPE.members)):
        dtype = as_dtype(dtype).name
    try:
        return t.cudnnDataType_t(DATA_TYPE.member(dtype))
    except ArgumentError as error:
        raise ArgumentTypeError(str(error)) from None


def dtype_and_lanes(data_type: int) -> tuple[np.dtype[Any], int]:
    """The NumPy type of one value, and how many channels are stored together."""
    name, _, lanes = DATA_TYPE.word(as_data_type(data_type)).partition("x")
    return as_dtype(name), int(lanes or 1)

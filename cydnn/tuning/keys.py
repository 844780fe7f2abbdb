"""What a saved search calls a problem. Only fields that are named count, so a class may gain others."""

from __future__ import annotations

from enum import Enum
from typing import Any

from cydnn._calls.families.activation import Activation
from cydnn._calls.families.convolution import Convolution
from cydnn._calls.families.filter import Filter
from cydnn._calls.families.rnn import RNN
from cydnn._calls.families.rnn_data import RNNData
from cydnn._calls.families.tensor import Tensor
from cydnn.runtime.layouts import Layout
from cydnn.tuning.choices import Record

_FIELDS = {
    Activation: "mode nan_option coef swish_beta",
    Convolution: "padding stride dilation groups mode compute_type math_type reorder_type",
    Filter: "data_type format shape",
    Layout: "dtype shape strides",
    RNN: "algo cell bias direction input_mode data_type compute_type math_type input_size hidden_size "
    "projection_size layers flags clip clip_nan built",
    RNNData: "data_type order steps vector_size lengths fill_bytes",
    Tensor: "data_type shape strides",
}


def picked(owner: object, names: str) -> Record:
    """Some fields, in dicts, lists, strings and numbers."""
    return {name: _plain(getattr(owner, name)) for name in names.split()}


def unusual(settings: dict[str, tuple[Any, Any]]) -> Record:
    """Of pairs of a value and its default, the values that differ."""
    return {name: value for name, (value, default) in settings.items() if value != default}


def _plain(value: Any) -> Any:
    if type(value) in _FIELDS:
        return picked(value, _FIELDS[type(value)])
    if type(value) in (tuple, list):
        return [_plain(part) for part in value]
    if isinstance(value, Enum):
        return value.name
    return value if value is None or isinstance(value, (str, int, float)) else str(value)

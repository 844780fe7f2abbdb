"""The many ways in which people's tables give a convolution's geometry."""

from __future__ import annotations

import re
from functools import lru_cache

from cydnn.cli import values
from cydnn.cli.kinds.row import Row
from cydnn.cli.values import Fields, InputError, key, synonyms
from cydnn.runtime.layouts import Ints

# What has a value for each axis. One column may give them all, or `stride_h` and the like give one.
_STEMS = {
    "input": "in image img",
    "kernel": "filter fil k kern window kernel_size",
    "padding": "pad p",
    "stride": "conv_stride strides s",
    "dilation": "dil dilate d",
}
_AXES = {"d": "d depth z", "h": "h height y vertical", "w": "w width x horizontal"}
_MEANINGS = {
    key(name): f"{field}_{axis}"
    for field, stems in _STEMS.items()
    for axis, words in _AXES.items()
    for stem in (field, *stems.split())
    for word in words.split()
    for name in (stem + word, word + stem)
    if len(name) > 2 or (name == stem + axis and stem != "d")
} | synonyms(
    batch="n",
    channels="c in_channels in_channel input_channels c_in in_c in_ch ic channels_in",
    filters="k out_channels out_channel output_channels c_out out_c out_ch oc channels_out num_filters "
    "number_of_filters",
    input="input_shape in_shape x_shape input_dims",
    input_size="in_size image_size img_size resolution hw input_dim in_features",
    input_d="d depth",
    input_h="h height ih h_in",
    input_w="w width iw w_in",
    length="input_length in_length",
    filter="filter_shape weight_shape w_shape filter_dims",
    kernel="kernel_size kernel_shape filter_size ksize ks window",
    kernel_d="t",
    kernel_h="r fh",
    kernel_w="s fw",
    padding="pad pads",
    stride="strides",
    stride_h="u",
    stride_w="v",
    dilation="dilations dilation_rate dil",
    groups="g group group_count num_groups",
)


@lru_cache(1024)
def meanings(title: str) -> frozenset[str]:
    """What a column's title may mean. One such as "K (number of filters)" is known by either part."""
    parts = [title] if key(title) in _MEANINGS else re.split(r"[(\[]", title, maxsplit=1)
    if len(parts) > 1 and key(parts[0]) not in _MEANINGS:
        return frozenset()
    found = [_MEANINGS[key(part)] for part in parts if key(part) in _MEANINGS]
    return frozenset(m for m in found if m == found[0] or m.rpartition("_")[0] in _STEMS)


def geometry(row: Row) -> Fields:
    """The shapes, the groups, and what has a value for each axis."""
    input = _input(row)
    axes = "dhw"[5 - len(input) :]
    groups = row.number("groups", 1)
    if groups < 1:
        raise InputError(f"groups is {groups}, and must be at least 1")
    filter = _filter(row, input[1] // groups or 1, axes)
    stride, dilation = _per_axis(row, "stride", axes, 1), _per_axis(row, "dilation", axes, 1)
    fields: Fields = {"input": input, "filter": filter, "stride": stride, "dilation": dilation}
    rule = key(row.cells.get("padding", ""))
    if rule == "same":
        totals = values.same_padding(input[2:], values.spans(filter[2:], dilation), stride)
        fields |= values.padded(input, *values.halves(totals), row.warn)
    else:
        fields["padding"] = 0 if rule == "valid" else _per_axis(row, "padding", axes, 0)
    return fields | {"groups": groups}


def _agree(row: Row, whole: str, **sizes: int) -> None:
    for field, size in sizes.items():
        if row.number(field, size) != size:
            first, second = row.column(whole), row.column(field)
            raise InputError(f"column {first} has {size} where {second} has {row.cells[field]}")


def _input(row: Row) -> Ints:
    row.only("input", "input_size", "length", "input_h")
    column = row.only("input", "input_size", "length", "input_w")
    if column is None and "input" in row.titles and "input_h" not in row.cells:
        column = "input"
    if column in (None, "input_w"):
        axes = "dhw" if "input_d" in row.cells else "hw"
        sizes = tuple(row.number(f"input_{axis}") for axis in axes)
    else:
        row.only(column, "input_d")
        sizes = row.read(column, values.integers)
        if len(sizes) > 5:
            raise InputError(f"the input {sizes} has more than 5 axes")
        if len(sizes) > 3 or (len(sizes) == 3 and "channels" not in row.cells):
            if len(sizes) == 3 and row.cells.keys() & {"batch", "kernel", "kernel_h", "filters"}:
                raise InputError(
                    f"the order of the input's axes {sizes} is not clear; write it as NxCxHxW"
                )
            _agree(row, column, batch=sizes[0], channels=sizes[1])
            return sizes
        if len(sizes) == 1 and column != "length":
            sizes *= 2  # a square
    return (row.batch(), row.number("channels"), *sizes)


def _filter(row: Row, channels: int, axes: str) -> Ints:
    if "filter" not in row.cells and ("filter" not in row.titles or "filters" in row.titles):
        return (row.number("filters"), channels, *_per_axis(row, "kernel", axes))
    sizes = row.read("filter", values.integers)
    if len(sizes) == 1 and "filters" not in row.cells:
        return (*sizes, channels, *_per_axis(row, "kernel", axes))
    row.only("filter", "kernel", "kernel_w")
    if len(sizes) == len(axes) + 2:
        _agree(row, "filter", filters=sizes[0])
        return sizes
    return (row.number("filters"), channels, *_spread(row, "filter", axes))


def _spread(row: Row, field: str, axes: str) -> Ints:
    sizes = row.read(field, values.integers)
    if len(sizes) not in (1, len(axes)):
        raise InputError(
            f"column {row.column(field)} has {len(sizes)} values, and the input has "
            f"{len(axes)} spatial axes"
        )
    return sizes * (len(axes) // len(sizes))


def _per_axis(row: Row, field: str, axes: str, default: int | None = None) -> Ints:
    parts = [f"{field}_{axis}" for axis in axes]
    for axis in _AXES:
        row.only(field, part := f"{field}_{axis}")
        neutral = int(field != "padding")
        if axis not in axes and row.number(part, neutral) != neutral:
            raise InputError(f"column {row.column(part)} is for an axis that the input lacks")
    if field in row.cells:
        return _spread(row, field, axes)
    if any(part in row.cells for part in parts):
        return tuple(map(row.number, parts))
    if default is None:
        return tuple(map(row.number, parts if parts[-1] in row.titles else [field]))
    if field in row.titles or parts[-1] in row.titles:
        row.warn(f"an empty {field} is taken as {default}")
    return (default,) * len(axes)

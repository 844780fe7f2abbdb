"""The many ways in which people's tables give a convolution's geometry."""

from __future__ import annotations

import re
from functools import lru_cache

from cydnn.cli import values
from cydnn.cli.kinds.fields import DIRECTION
from cydnn.cli.kinds.row import Row
from cydnn.cli.values import Fields, InputError, key, synonyms
from cydnn.runtime.layouts import Ints

# What has a value for each axis. One column may give them all, or `stride_h` and the like give one.
_STEMS = {
    "input": "in image img ifmap ifm",
    "kernel": "filter fil k kern window kernel_size",
    "padding": "pad p",
    "stride": "conv_stride strides s",
    "dilation": "dil dilate d",
    "output_padding": "output_pad out_pad",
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
    "number_of_filters num_filter",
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
    output_padding="output_pad out_pad",
    groups="g group group_count num_groups",
)

# A transposed convolution is the data gradient of the convolution from its output to its input.
TRANSPOSED_DIRECTIONS = {
    "forward": "backward_data",
    "backward_data": "forward",
    "backward_filter": "backward_filter",
    "training": "training",
    "all": "all",
}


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
    is_depthwise = "depthwise" in row.cells
    groups = row.number("groups", input[1] if is_depthwise else 1)
    if groups < 1:
        raise InputError(f"groups is {groups}, and must be at least 1")
    filter = _filter(row, input[1] // groups or 1, axes)
    if is_depthwise and filter[0] < groups:  # the column counts the filters of each channel
        filter = (filter[0] * groups, *filter[1:])
    stride, dilation = _per_axis(row, "stride", axes, 1), _per_axis(row, "dilation", axes, 1)
    fields: Fields = {"stride": stride, "dilation": dilation}
    rule = key(row.cells.get("padding", ""))
    if row.read("transposed", values.switch, False):
        input, filter = _transposed(row, input, filter, groups, stride, dilation)
        asked = row.read("direction", DIRECTION.read) if "direction" in row.cells else "forward"
        fields["direction"] = TRANSPOSED_DIRECTIONS[str(asked)]
    fields |= {"input": input, "filter": filter}
    if rule == "same":
        totals = values.same_padding(input[2:], values.spans(filter[2:], dilation), stride)
        fields |= values.padded(input, *values.halves(totals), row.warn)
    else:
        fields["padding"] = 0 if rule == "valid" else _per_axis(row, "padding", axes, 0)
    return fields | {"groups": groups}


def _transposed(
    row: Row, input: Ints, filter: Ints, groups: int, stride: Ints, dilation: Ints
) -> tuple[Ints, Ints]:
    """The input and the filter of the convolution whose data gradient the layer is."""
    axes, rule = "dhw"[5 - len(input) :], key(row.cells.get("padding", ""))
    if "filter" in row.cells and row.read("filter", values.integers) == filter:
        channels = (
            filter[1] * groups
        )  # a whole shape is PyTorch's, which has the input's channels first
    else:
        channels, filter = filter[0], (input[1], filter[0] // groups or 1, *filter[2:])
    if rule == "same":
        sizes = [size * step for size, step in zip(input[2:], stride, strict=True)]
    else:
        padding = (0,) * len(axes) if rule == "valid" else _per_axis(row, "padding", axes, 0)
        extra = _per_axis(row, "output_padding", axes, 0)
        sizes = values.transposed_sizes(
            input[2:], values.spans(filter[2:], dilation), stride, padding, extra
        )
    return (input[0], channels, *sizes), filter


def _has_channels_last(row: Row, shape: Ints) -> bool:
    """Whether a whole input is written as N, H, W, C. In cydnn's own tables it never is."""
    first, last = shape[1], shape[-1]
    if len(set(shape[1:])) == 1:
        return False
    is_nhwc = row.read("format", values.FORMATS, "") == "NHWC"
    if "channels" in row.cells:
        return first != row.number("channels") == last
    if "filter" in row.cells and len(row.read("filter", values.integers)) == len(shape):
        return False  # the filter is checked against the input
    # Images are mostly square, which is the only sign left.
    looks_last = len(shape) > 3 and shape[-3] == shape[-2] != last
    looks_first = len(shape) > 3 and shape[-2] == last != first
    if not is_nhwc:
        if looks_last and "format" not in row.cells:
            row.warn("inputs are read as N, C, H, W, unless a column data_format says channels_last")
        return False
    is_tensorflows = key(row.titles["format"]) == "dataformat"
    is_last = looks_last or (is_tensorflows and not looks_first)
    if is_last != is_tensorflows or not (is_last or looks_first):
        order = "N, H, W, C" if is_last else "N, C, H, W"
        row.warn(f"NHWC inputs are read in the order {order}; an in_channels column would settle it")
    return is_last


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
        if open_batch := re.match(r"[(\[]? ?(None|\?|-1)(?= ?[,x])", row.cells.get(column, "")):
            row.cells[column] = row.cells[column].replace(open_batch[1], str(row.batch()), 1)
        sizes = row.read(column, values.integers)
        if len(sizes) > 5:
            raise InputError(f"the input {sizes} has more than 5 axes")
        if len(sizes) > 3 or (len(sizes) == 3 and "channels" not in row.cells):
            if len(sizes) == 3 and row.cells.keys() & {"batch", "kernel", "kernel_h", "filters"}:
                raise InputError(
                    f"the order of the input's axes {sizes} is not clear; write it as NxCxHxW"
                )
            if _has_channels_last(row, sizes):
                sizes = (sizes[0], sizes[-1], *sizes[1:-1])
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
        neutral = int(not field.endswith("padding"))
        if axis not in axes and row.number(part, neutral) != neutral:
            raise InputError(f"column {row.column(part)} is for an axis that the input lacks")
    if field in row.cells:
        return _spread(row, field, axes)
    if any(part in row.cells for part in parts):
        return tuple(map(row.number, parts))
    if default is None:
        return tuple(map(row.number, parts if parts[-1] in row.titles else [field]))
    if field != "output_padding" and (field in row.titles or parts[-1] in row.titles):
        row.warn(f"an empty {field} is taken as {default}")
    return (default,) * len(axes)

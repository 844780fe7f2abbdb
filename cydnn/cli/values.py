"""Numbers and words as people write them, in flags and in files, and padding that cuDNN lacks."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from typing import TypeAlias

from cydnn._calls.options import DATA_TYPE
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import Ints

Value: TypeAlias = bool | int | float | str | Ints | None
Fields: TypeAlias = dict[str, Value]
Warn: TypeAlias = Callable[[str], None]


class InputError(ArgumentError):
    """A file or a flag that cannot be read. The message names the place and the cause."""


@contextmanager
def at(place: str) -> Iterator[None]:
    """Put a place in front of the block's error."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def shown(value: object) -> str:
    """A user's value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def key(text: str) -> str:
    """A word without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", text).casefold())


def synonyms(**meanings: str) -> dict[str, str]:
    """The meaning of each `key`, from each meaning's other words."""
    return {
        key(word): meaning for meaning, words in meanings.items() for word in (meaning, *words.split())
    }


def field_text(value: object) -> str:
    """A shape as 32x64x56x56, and a switch as yes or no."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)


class Words:
    """Reads one of a few words, each of which is given with its other spellings."""

    def __init__(self, **meanings: str) -> None:
        self.words, self._meanings = list(meanings), synonyms(**meanings)

    def meaning(self, text: str) -> str | None:
        """The word, if the text is any spelling of one."""
        return self._meanings.get(key(re.sub(r"^(torch|numpy|np|tf)\.|(?<=^[01])[.,]0+$", "", text)))

    def __call__(self, text: str, point: str = "") -> str:
        if word := self.meaning(text):
            return word
        raise InputError(f"{shown(text)} is not one of {', '.join(self.words)}")


_SHORT_DTYPES = {
    "float16": "fp16 f16 half",
    "bfloat16": "bf16 bfp16",
    "float32": "fp32 f32 float single",
    "float64": "fp64 f64 double",
    "float8_e4m3fn": "fp8 e4m3 fp8_e4m3 float8_e4m3",
    "float8_e5m2": "e5m2 fp8_e5m2",
}
DTYPES = Words(**dict.fromkeys(DATA_TYPE.members, "") | _SHORT_DTYPES)
FORMATS = Words(NCHW="NCDHW NCW channels_first", NHWC="NDHWC NWC channels_last", NCHW_VECT_C="")
_TRUTHS = Words(true="yes y 1", false="no n 0")


def switch(text: str, point: str = "") -> bool:
    """Yes or no."""
    return _TRUTHS(text) == "true"


def real(text: str, point: str = "") -> float:
    """A finite number, such as 1e-5 or 0,5."""
    with suppress(ValueError):
        if math.isfinite(number := float(text if point == "." else text.replace(",", "."))):
            return number
    raise InputError(f"{shown(text)} is not a finite number")


def whole(text: str, point: str = "") -> int:
    """An integer that is not negative."""
    if (number := integer(text, point)) < 0:
        raise InputError(f"{shown(text)} is not a whole number")
    return number


def sizes(text: str, point: str = "") -> int | Ints:
    """3, or one number for each axis, as in 3x5."""
    numbers = integers(text, point)
    if min(numbers) < 0:
        raise InputError(f"{min(numbers)} is not a whole number")
    return numbers if len(numbers) > 1 else numbers[0]


def shape(text: str, point: str = "") -> Ints:
    """As in 32x64x56x56."""
    if isinstance(numbers := sizes(text, point), int):
        raise InputError(f"{shown(text)} is not a shape; join its sizes with x: 32x64x56x56")
    return numbers


def integer(text: str, point: str = "") -> int:
    """A whole number, such as 3, 3.0, 3,0 or 1,024. `point` is the decimal mark, where it is known."""
    if re.fullmatch(r"[+-]?[0-9]{1,18}", text):
        return int(text)
    readings = set()
    for mark, separators in (".", ", '\u2019_"), (",", ". '\u2019_"):
        digits = rf"[0-9]{{1,18}}|[1-9][0-9]{{0,2}}(?:[{separators}][0-9]{{3}}){{1,5}}"
        found = re.fullmatch(rf"([+-]?(?:{digits}))(?:[{mark}]0*)?", text)
        if found and (point in ("", mark) or not re.fullmatch(r"[0-9]+[.,][0-9]{3}", text)):
            readings.add(int(re.sub(f"[{separators}]", "", found[1])))
    if len(readings) > 1:
        raise InputError(
            f"{shown(text)} could be {min(readings)} or {max(readings)}; write one of those"
        )
    if re.fullmatch(r"[0-9]([.,][0-9]{1,20})?[eE][+-]?[0-9]{1,2}", text):
        number = Decimal(text.replace(",", "."))
        if number == int(number) and int(number.as_tuple().exponent) <= 0:
            return int(number)
        raise InputError(f"{shown(text)} may have been rounded; write all its digits")
    if not readings:
        raise InputError(f"{shown(text)} is not a whole number")
    return readings.pop()


def integers(text: str, point: str = "") -> Ints:
    """One number, or several as in 3x3, (3, 3) or 3 3."""
    if re.fullmatch(r"[0-9]+[ ,]0[0-9]+|[1-9],[0-9]{3}|[0-9]+,0", text):  # one number or two?
        pair = tuple(map(integer, re.split("[ ,]", text)))
        if re.search("[ ,]0[0-9]", text) or point == "," or not any(pair):
            return (integer(text, point),)
        if not point or pair[1]:
            raise InputError(
                f"{shown(text)} could be one number or two; "
                f"write {integer(text)} or {pair[0]}x{pair[1]}"
            )
    bare = re.sub(r"^(?:torch\.Size\()?[(\[{]|,? ?[)\]}]{1,2}$", "", text).strip()
    parts = re.split(r" ?[xX\u00d7*,;] ?| ", bare)
    if len(parts) > 8 or not all(parts):
        raise InputError(f"{shown(text)} is not a size such as 3 or 3x3")
    return tuple(integer(part, point) for part in parts)


def spans(window: Sequence[int], dilation: Sequence[int]) -> list[int]:
    """How far a dilated window reaches along each axis."""
    return [(size - 1) * step + 1 for size, step in zip(window, dilation, strict=True)]


def transposed_sizes(
    sizes: Sequence[int],
    reach: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    extra: Sequence[int],
) -> list[int]:
    """The output of a transposed convolution, with `extra` as its output padding."""
    axes = zip(sizes, reach, stride, padding, extra, strict=True)
    return [(size - 1) * step - 2 * pad + span + more for size, span, step, pad, more in axes]


def same_padding(sizes: Sequence[int], reach: Sequence[int], stride: Sequence[int]) -> list[int]:
    """The padding of both ends together that gives outputs of ceil(size / stride)."""
    if min(stride) < 1:
        raise InputError(f"stride {tuple(stride)} must be at least 1")
    axes = zip(sizes, reach, stride, strict=True)
    return [max(span - (size % step or step), 0) for size, span, step in axes]


def padded(input: Sequence[int], before: Sequence[int], after: Sequence[int], warn: Warn) -> Fields:
    """The fields `input` and `padding`. What one end has more than the other joins the input."""
    if list(before) != list(after):
        warn(
            "cuDNN's padding is the same at both ends, so asymmetric padding is timed as a larger "
            "input that gives the same output"
        )
    sizes = [size + abs(a - b) for size, a, b in zip(input[2:], before, after, strict=True)]
    return {"input": (*input[:2], *sizes), "padding": tuple(map(min, before, after))}


def halves(totals: Sequence[int]) -> tuple[list[int], list[int]]:
    """The padding before and after each axis, from their sums."""
    return [total // 2 for total in totals], [total - total // 2 for total in totals]

"""The problems that a legacy convolution algorithm is sure to refuse on a GPU.

The limits are among those in cuDNN's API reference. Its limits on formats and on the groups are left
out, and so is the stride of FFT_TILING, since an H200 runs that at stride 2.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from typing import NamedTuple

from cydnn._calls.families.convolution import Convolution
from cydnn._calls.generated import types as t
from cydnn.runtime.layouts import Ints

_LARGEST_FFT = 256


class Layer(NamedTuple):
    """A convolution, the spatial sizes of its input and its window, and its tensors' type."""

    conv: Convolution
    sizes: Ints
    window: Ints
    data_type: int

    @property
    def padded(self) -> Ints:
        return tuple(size + 2 * pad for size, pad in zip(self.sizes, self.conv.padding, strict=True))

    @property
    def is_strided(self) -> bool:
        """A stride along which the window fits only once does not count."""
        axes = zip(self.conv.stride, self.padded, self.window, strict=True)
        return any(stride > 1 and size >= window + stride for stride, size, window in axes)

    @property
    def is_dilated(self) -> bool:
        axes = zip(self.conv.dilation, self.window, strict=True)
        return any(dilation > 1 and window > 1 for dilation, window in axes)


class _Limit(NamedTuple):
    words: str
    is_broken_by: Callable[[Layer], bool]


_ABSENT = _Limit("cuDNN does not implement it", lambda layer: True)
_PLANAR = _Limit("it convolves over 2 axes only", lambda layer: len(layer.window) > 2)
_UNSTRIDED = _Limit("it needs a stride of 1", lambda layer: layer.is_strided)
_UNDILATED = _Limit("it needs a dilation of 1", lambda layer: layer.is_dilated)
_NARROW = _Limit("it has no float64", lambda layer: layer.data_type == t.CUDNN_DATA_DOUBLE)
_SMALL = _Limit(
    f"it needs a padded input of at most {_LARGEST_FFT}x{_LARGEST_FFT}",
    lambda layer: max(layer.padded) > _LARGEST_FFT,
)
_THREE = _Limit("it needs a 3x3 filter", lambda layer: layer.window != (3, 3))
_THREE_OR_FIVE = _Limit(
    "it needs a 3x3 or 5x5 filter", lambda layer: layer.window not in [(3, 3), (5, 5)]
)

_FFT = _PLANAR, _UNSTRIDED, _UNDILATED, _NARROW
_WINOGRAD = _THREE, _UNSTRIDED, _UNDILATED
_NONFUSED = _THREE_OR_FIVE, _UNSTRIDED, _UNDILATED, _NARROW

# By name, since the three enums share their numbers.
_LIMITS = {
    "CUDNN_CONVOLUTION_FWD_ALGO_DIRECT": (_ABSENT,),
    "CUDNN_CONVOLUTION_FWD_ALGO_FFT": (*_FFT, _SMALL),
    "CUDNN_CONVOLUTION_FWD_ALGO_FFT_TILING": (_UNDILATED,),
    "CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD": _WINOGRAD,
    "CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD_NONFUSED": _NONFUSED,
    "CUDNN_CONVOLUTION_BWD_DATA_ALGO_FFT": _FFT,
    "CUDNN_CONVOLUTION_BWD_DATA_ALGO_FFT_TILING": (_UNDILATED,),
    "CUDNN_CONVOLUTION_BWD_DATA_ALGO_WINOGRAD": _WINOGRAD,
    "CUDNN_CONVOLUTION_BWD_DATA_ALGO_WINOGRAD_NONFUSED": _NONFUSED,
    "CUDNN_CONVOLUTION_BWD_FILTER_ALGO_FFT": _FFT,
    "CUDNN_CONVOLUTION_BWD_FILTER_ALGO_FFT_TILING": (_UNDILATED,),
    "CUDNN_CONVOLUTION_BWD_FILTER_ALGO_WINOGRAD": (_ABSENT,),
    "CUDNN_CONVOLUTION_BWD_FILTER_ALGO_WINOGRAD_NONFUSED": _NONFUSED,
}


def broken_limit(algorithm: str, layer: Layer) -> str | None:
    """Why a GPU refuses the layer; or None, which does not promise that it runs."""
    return next((x.words for x in _LIMITS.get(algorithm, ()) if x.is_broken_by(layer)), None)


def warn_the_caller(message: str) -> None:
    """Warn at the first line outside the package, however deep in it the call is."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("cydnn."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)

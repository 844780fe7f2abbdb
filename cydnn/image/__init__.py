"""Resizing, blurring and random distortion of images, whose last two axes are H and W.

Inputs are any library's arrays on the device, with any strides. Results are `DeviceArray`s of the
input's type, or float32 for ints. The functions take `out=` and `handle=`, as those of `cydnn.ops` do.
"""

from cydnn.image._distortion import distort
from cydnn.image._filters import gaussian_blur, resize, resize_backward

__all__ = ["distort", "gaussian_blur", "resize", "resize_backward"]

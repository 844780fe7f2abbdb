"""Resizing, blurring and random distortion of images, whose last two axes are H and W.

Inputs are any library's arrays on the device, with any strides. Results are `DeviceArray`s of the
input's type, or float32 for ints.

Where their own text does not say otherwise, the names here share these parameters:

out
    The array that receives the result, and is returned. By default it is a new `DeviceArray`.
handle
    The `Handle` on whose stream the work runs. By default it is the thread's own, which follows the
    arrays' stream.
"""

from cydnn.image._distortion import distort
from cydnn.image._filters import gaussian_blur, resize, resize_backward

__all__ = ["distort", "gaussian_blur", "resize", "resize_backward"]

"""The parts of a single-shot detector (SSD, Liu et al., 2016), from matching to the loss's gradient.

A box is (xmin, ymin, xmax, ymax). A prior's label is its object's class, -1 for no object, or -2 if it
is left out. Shapes never depend on values, so nothing waits for the GPU. Inputs are any library's
arrays on the device.

Where their own text does not say otherwise, the names here share these parameters:

out
    The array that receives the result, and is returned. By default it is a new `DeviceArray`.
handle
    The `Handle` on whose stream the work runs. By default it is the thread's own, which follows the
    arrays' stream.
"""

from cydnn.detection._coding import decode_boxes, encode_boxes
from cydnn.detection._loss import multibox_loss, multibox_loss_backward
from cydnn.detection._matching import Matches, match
from cydnn.detection._mining import mine, nms

__all__ = [
    "Matches",
    "decode_boxes",
    "encode_boxes",
    "match",
    "mine",
    "multibox_loss",
    "multibox_loss_backward",
    "nms",
]

"""Where the methods of `Handle` leave a problem to cuDNN."""

from __future__ import annotations

import numpy as np

from cydnn.runtime.layouts import Layout
from cydnn.tuning.batch_norm.passes import Channels, describe
from cydnn.tuning.batch_norm.tiling import FEW_ROWS, MIB
from cydnn.tuning.decisions import LOGGER


def is_left_to_cudnn(
    x: Layout, y: Layout, training: bool, *, asked: bool, has_fast_kernel: bool, fuses: bool
) -> bool:
    """If so, the logger hears why.

    `asked` is the caller's wish for the persistent mode. `has_fast_kernel` says that cuDNN's persistent
    NHWC kernel may do all of the work, and `fuses` that an activation is part of it.
    """
    if x.format is None or not y.has_strides(x.strides):
        reason = "x and y are not packed alike"
    elif asked and x.is_packed("NHWC"):  # in NCHW, it faults on an array at an odd element
        reason = "the persistent mode is asked for"
    elif training and has_fast_kernel and _is_as_fast(Channels.of(x, per_activation=False), fuses):
        reason = "its persistent kernel is as fast as ours, in one launch"
    else:
        return False
    LOGGER.info("%s runs by cuDNN, since %s", describe(x, training), reason)
    return True


def _is_as_fast(tensor: Channels, fuses: bool) -> bool:
    """Ours needs three launches for many rows, which pay off only on a large tensor."""
    most_bytes = 64 * MIB if tensor.dtype == np.float32 and not fuses else 8 * MIB
    if tensor.channels % 4:  # cuDNN's loads are narrow then
        most_bytes = MIB
    return tensor.outer > FEW_ROWS and tensor.nbytes < most_bytes

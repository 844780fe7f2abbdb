"""An ONNX model's convolutions, RNNs, products, attention and norms. Its weights are not needed.

The other modules here import onnx, so they are imported only when a model is read.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import BinaryIO

from cydnn.cli.readers.sizes import Sizes
from cydnn.cli.values import InputError, Warn
from cydnn.cli.workload import Request


def recognises(head: bytes) -> bool:
    """Whether it starts as a ModelProto does: a small ir_version, then another of its fields."""
    return bool(re.match(rb"\x08[\x01-\x40][\x12\x1a\x22\x28\x32\x3a\x42]", head))


def requests(stream: BinaryIO, warn: Warn, sizes: Sizes) -> Iterator[Request]:
    """A request for each layer of the main graph, at each size that is asked for."""
    try:
        import onnx  # noqa: F401
    except ImportError:
        raise InputError("reading an ONNX model needs the extra: pip install 'cydnn[onnx]'") from None
    from cydnn.cli.readers.onnx import inputs, layers, shapes

    for model in inputs.sized(shapes.Model(stream.read()), sizes, warn):
        yield from layers.requests(model, warn)

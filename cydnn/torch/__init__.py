"""cydnn in PyTorch models. This is the only package that imports PyTorch: 2.4, or to compile 2.10.

The operators take and give tensors, with autograd and autocast. They use PyTorch's allocator and its
current stream, and obey its switches for determinism and TF32. `accelerate` puts them into a model.
"""

from cydnn.torch._accelerate import accelerate, pin, search, summary, undo
from cydnn.torch._attention import scaled_dot_product_attention
from cydnn.torch._convolution import conv, conv_transpose
from cydnn.torch._norms import layer_norm, rms_norm

__all__ = [
    "accelerate",
    "conv",
    "conv_transpose",
    "layer_norm",
    "pin",
    "rms_norm",
    "scaled_dot_product_attention",
    "search",
    "summary",
    "undo",
]

"""Where pickles of version 0.1.0 look for a graph's tensors."""

from cydnn._backend.symbolic import Step, Tensor

__all__ = ["Step", "Tensor"]

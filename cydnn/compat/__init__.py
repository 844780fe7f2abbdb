"""Other libraries' interfaces to cuDNN, on cydnn, so that their users change one import."""

from cydnn.compat import cupyx_cudnn

__all__ = ["cupyx_cudnn"]

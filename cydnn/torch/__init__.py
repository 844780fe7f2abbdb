"""cydnn with PyTorch. This is the only package that imports it."""

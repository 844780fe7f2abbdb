"""Batch normalisation by our own kernel, for tensors of given layouts."""

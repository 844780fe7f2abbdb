"""Computes any graph with one plain kernel of ours, which shares nothing with cuDNN.

It is what cuDNN's engines are checked against, and what serves when all of them are wrong.
"""

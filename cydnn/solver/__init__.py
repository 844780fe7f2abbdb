"""Least squares and principal components, on any library's arrays of float32 or float64."""

from cydnn.solver._least_squares import RankDeficientError, lstsq
from cydnn.solver._pca import PCA, Progress

__all__ = ["PCA", "Progress", "RankDeficientError", "lstsq"]

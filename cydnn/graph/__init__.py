"""cuDNN's backend API: tensors and operations that make a graph, which one plan runs.

Nothing is computed while a graph is built: each function takes `Tensor` objects, and returns the
tensors of its results.

Where their own text does not say otherwise, the names here share these parameters:

x
    The `Tensor` that the operation reads.
handle
    The `Handle` of the device that the graph is planned for.
conv
    A `ConvolutionDescriptor` with the convolution's settings. Give it or the keywords, and not both.
padding, stride, dilation, groups, mode, compute_type, math_type
    In a convolution, these keywords are those of `ConvolutionDescriptor`.
"""

from cydnn._backend.engines import Engine, EngineInfo, Knob
from cydnn._backend.operations import POINTWISE as _POINTWISE
from cydnn._backend.symbolic import Tensor, constant, matmul, pointwise
from cydnn.graph.graphs import OperationGraph
from cydnn.graph.operations import (
    NormalizationGradients,
    Normalized,
    attention,
    convolution,
    convolution_backward_data,
    convolution_backward_filter,
    index,
    normalization,
    normalization_backward,
    reduce,
    relu,
    resample,
    reshape,
    softmax,
    transpose,
    where,
)

POINTWISE_MODES = tuple(_POINTWISE.members)

__all__ = [
    "POINTWISE_MODES",
    "Engine",
    "EngineInfo",
    "Knob",
    "NormalizationGradients",
    "Normalized",
    "OperationGraph",
    "Tensor",
    "attention",
    "constant",
    "convolution",
    "convolution_backward_data",
    "convolution_backward_filter",
    "index",
    "matmul",
    "normalization",
    "normalization_backward",
    "pointwise",
    "reduce",
    "relu",
    "resample",
    "reshape",
    "softmax",
    "transpose",
    "where",
]

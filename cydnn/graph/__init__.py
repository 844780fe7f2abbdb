"""cuDNN's backend API: tensors and operations that make a graph, which one plan runs."""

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

"""The names of the `cydnn` namespace."""

from cydnn._backend.engines import Engine
from cydnn._calls.blas import BlasHandle, BlasLtHandle
from cydnn._calls.families.dropout import DropoutState
from cydnn._calls.manual.library import enable_logging
from cydnn._calls.operands import default_handle
from cydnn.descriptors.activation import ActivationDescriptor
from cydnn.descriptors.arithmetic import OpTensorDescriptor, ReduceTensorDescriptor
from cydnn.descriptors.attention import AttnDescriptor
from cydnn.descriptors.convolution import ConvolutionDescriptor
from cydnn.descriptors.ctc import CTCLossDescriptor
from cydnn.descriptors.dropout import DropoutDescriptor
from cydnn.descriptors.handle import Handle
from cydnn.descriptors.lrn import LRNDescriptor
from cydnn.descriptors.normalization import BatchNormState
from cydnn.descriptors.pooling import PoolingDescriptor
from cydnn.descriptors.rnn import RNNDescriptor
from cydnn.descriptors.rnn_data import RNNDataDescriptor
from cydnn.descriptors.rnn_space import RNNSpace
from cydnn.descriptors.rnn_weights import RNNWeights
from cydnn.descriptors.sdpa import SDPADescriptor
from cydnn.descriptors.seq_data import SeqDataDescriptor
from cydnn.descriptors.spatial_transformer import SpatialTransformerDescriptor
from cydnn.descriptors.tensor import FilterDescriptor, TensorDescriptor
from cydnn.descriptors.transform import TensorTransformDescriptor
from cydnn.runtime.arrays import DeviceArray, empty, empty_pinned, to_device, zeros
from cydnn.runtime.devices import device_count, get_device, set_device
from cydnn.runtime.errors import (
    AllocationError,
    ArgumentError,
    ArgumentTypeError,
    ArrayIndexError,
    BadParamError,
    CacheError,
    CompileError,
    CublasError,
    CudaError,
    CudnnError,
    CurandError,
    CusolverError,
    CusparseError,
    Error,
    ExecutionFailedError,
    ExportError,
    InternalError,
    LibraryError,
    NcclError,
    NoDeviceError,
    NotInitializedError,
    NotSupportedError,
    OutOfMemoryError,
    RangeError,
    StateError,
)
from cydnn.runtime.graphs import CudaGraph
from cydnn.runtime.libraries import cudnn_version
from cydnn.runtime.memory import memory_usage, release_memory, synchronize
from cydnn.runtime.streams import Event, Stream
from cydnn.runtime.workspace import Workspace
from cydnn.tuning.attention.problem import AttentionProblem
from cydnn.tuning.candidates import Candidate
from cydnn.tuning.choices import Algorithm, Cublas, CublasLt, OwnKernel, Repacked, Rewritten, Unfused
from cydnn.tuning.convolution import ConvolutionProblem
from cydnn.tuning.fused import FusedConvolutionProblem
from cydnn.tuning.gemm import GemmProblem
from cydnn.tuning.graph import GraphProblem
from cydnn.tuning.norms.problem import NormalizationProblem
from cydnn.tuning.plan import Plan
from cydnn.tuning.problems import Problem, search
from cydnn.tuning.results import SearchResults
from cydnn.tuning.rnn import RNNProblem
from cydnn.tuning.winners import forget_searches, use_cache

__all__ = [
    "ActivationDescriptor",
    "Algorithm",
    "AllocationError",
    "ArgumentError",
    "ArgumentTypeError",
    "ArrayIndexError",
    "AttentionProblem",
    "NormalizationProblem",
    "AttnDescriptor",
    "BadParamError",
    "BatchNormState",
    "BlasHandle",
    "BlasLtHandle",
    "CTCLossDescriptor",
    "CacheError",
    "Candidate",
    "CompileError",
    "ConvolutionDescriptor",
    "ConvolutionProblem",
    "CublasError",
    "CudaError",
    "CudaGraph",
    "CudnnError",
    "CurandError",
    "CusolverError",
    "CusparseError",
    "DeviceArray",
    "DropoutDescriptor",
    "DropoutState",
    "Engine",
    "Error",
    "Event",
    "ExecutionFailedError",
    "ExportError",
    "FilterDescriptor",
    "FusedConvolutionProblem",
    "GemmProblem",
    "GraphProblem",
    "Handle",
    "InternalError",
    "LRNDescriptor",
    "LibraryError",
    "NcclError",
    "NoDeviceError",
    "NotInitializedError",
    "NotSupportedError",
    "OpTensorDescriptor",
    "OutOfMemoryError",
    "OwnKernel",
    "Plan",
    "PoolingDescriptor",
    "Problem",
    "RNNDataDescriptor",
    "RNNDescriptor",
    "RNNProblem",
    "RNNSpace",
    "RNNWeights",
    "RangeError",
    "ReduceTensorDescriptor",
    "Cublas",
    "CublasLt",
    "Repacked",
    "Rewritten",
    "SDPADescriptor",
    "SearchResults",
    "SeqDataDescriptor",
    "SpatialTransformerDescriptor",
    "StateError",
    "Stream",
    "TensorDescriptor",
    "TensorTransformDescriptor",
    "Unfused",
    "Workspace",
    "cudnn_version",
    "default_handle",
    "device_count",
    "empty",
    "empty_pinned",
    "enable_logging",
    "forget_searches",
    "get_device",
    "memory_usage",
    "release_memory",
    "search",
    "set_device",
    "synchronize",
    "to_device",
    "use_cache",
    "zeros",
]

"""One of everything that pickles, and problems of every form that a saved search names.

`python -m released.samples FOLDER` stores them. A release runs that once, and its files never change.
"""

import pickle
import sys
from pathlib import Path

import cydnn
from cydnn import capi, devices, graph, ops, solver
from support import graphs

HALF = "float16", "NHWC"


def descriptors():
    dropout = cydnn.DropoutDescriptor(0.25, 7)
    return [
        cydnn.ActivationDescriptor("clipped_relu", 6),
        cydnn.AttnDescriptor(2, 4, max_length=5, max_batch=3),
        cydnn.ConvolutionDescriptor((1, 2), 2, groups=4, math_type="fma"),
        cydnn.CTCLossDescriptor(),
        dropout,
        dropout.save(),
        cydnn.FilterDescriptor((8, 4, 3, 3), *HALF),
        cydnn.LRNDescriptor(3),
        cydnn.OpTensorDescriptor("mul"),
        cydnn.PoolingDescriptor(3, mode="average"),
        cydnn.ReduceTensorDescriptor("amax"),
        cydnn.RNNDataDescriptor([2, 1, 3], 4, "float16", "batch_major"),
        cydnn.RNNDescriptor("lstm", 4, 6, 2, projection_size=3, clip=(-1, 2), dropout=0.25),
        cydnn.SeqDataDescriptor((3, 2, 1, 4)),
        cydnn.SpatialTransformerDescriptor((2, 3, 4, 5)),
        cydnn.TensorDescriptor((2, 3, 4, 5), strides=(200, 50, 10, 2)),
        cydnn.TensorTransformDescriptor("NHWC"),
    ]


def _fused(handle, **options):
    x, bias = (cydnn.TensorDescriptor(shape, *HALF) for shape in [(1, 8, 4, 4), (1, 8, 1, 1)])
    w, conv = cydnn.FilterDescriptor((8, 8, 3, 3), *HALF), cydnn.ConvolutionDescriptor(1)
    z_desc = x if "alpha2" in options else None
    return conv.search_forward_bias_activation(handle, x, w, bias, x, z_desc=z_desc, **options).problem


def _gradients():
    dy, x = (graph.Tensor((4, 8), "float16") for _ in range(2))
    scale, inverse = graph.Tensor((1, 8), "float16"), graph.Tensor((4, 1))
    gradients = graph.normalization_backward("rms", dy, x, scale, None, inverse)
    return graph.OperationGraph([dy, x, scale, inverse], gradients).problem


def problems():
    handle, x = cydnn.Handle(), graph.Tensor((2, 8), name="x")
    return [
        cydnn.ConvolutionProblem.of((2, 4, 5, 6), (8, 2, 3, 1), *HALF, groups=2, mode="convolution"),
        cydnn.ConvolutionProblem.of((1, 1, 3, 3, 3), (2, 1, 1, 1, 1), direction="backward_data"),
        cydnn.GemmProblem.of(3, 4, 5, "bfloat16", transpose="NT", batch=2, math_type="fma"),
        cydnn.RNNProblem.of("gru", 3, 4, 2, 5, direction="training", algos="standard"),
        cydnn.RNNProblem.of("lstm", 3, 4, 2, 5, "float16", projection_size=2, clip=(-1, 2)),
        _fused(handle, activation=None),
        _fused(handle, activation=cydnn.ActivationDescriptor("elu", 0.5), alpha1=2, alpha2=0.5),
        *(graphs.build(name)[0].problem for name in graphs.RELEASED),
        _gradients(),
        graph.OperationGraph(x, graph.relu(x, slope=0.1, upper_clip=2)).problem,
    ]


def others():
    engine = cydnn.Engine(62, ((2, 0), (13, 1)))
    algorithm = cydnn.Algorithm(capi.CUDNN_CONVOLUTION_FWD_ALGO_FFT, capi.CUDNN_FMA_MATH)
    x, scale = graph.Tensor((4, 8), "float16", name="x"), graph.Tensor((1, 8))
    normalized = graph.normalization("rms", 2 * x, scale)
    return [
        engine,
        algorithm,
        cydnn.Repacked("NHWC", engine),
        cydnn.Unfused(algorithm),
        cydnn.Candidate(engine, capi.CUDNN_TENSOR_OP_MATH, ("tensor_core",), 64, 1e-5, 1e-7, 2e-5, 0),
        graph.EngineInfo(3, ("tensor_core",), (graph.Knob(capi.CUDNN_KNOB_TYPE_STAGES, range(3)),)),
        x,
        normalized,
        graph.normalization_backward("rms", x, x, scale, None, graph.Tensor((4, 1))),
        graph.OperationGraph([x, scale], normalized),
        ops.Generator(5),
        ops.Kernel("__global__ void k() {}", "k"),
        devices.MemoryReport(*range(len(devices.MemoryReport._fields))),
        solver.Progress(*range(len(solver.Progress._fields))),
        cydnn.BadParamError("a message", capi.CUDNN_STATUS_BAD_PARAM),
        cydnn.ArgumentError("a message"),
    ]


def everything():
    return [*descriptors(), *problems(), *others()]


def main(folder):
    cydnn.set_device("cpu")
    (folder / "pickles.pickle").write_bytes(pickle.dumps([pickle.dumps(x) for x in everything()]))
    to_search = problems()
    cydnn.use_cache(folder / "searches.json")
    for problem in to_search:
        problem.search(cydnn.Handle(), refresh=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

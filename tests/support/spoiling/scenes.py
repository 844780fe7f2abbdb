"""The numbers and descriptors of plausible calls, a scene for each group of tables.

A scene gives values by the names of parameters, or of their types in the tables. It gets the
function's name and one of its variants. Only the first variant must be supported on every device.
A callable value is called when it is needed. Two keys are special: "<after" names the function that
must run first, on the same arrays, and ">then" is what to do with the arguments after a success.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple
from unittest import mock

import numpy as np

import cydnn
from cydnn import FilterDescriptor, TensorDescriptor, capi
from cydnn._backend import attributes, tensors
from cydnn._calls.generated import kinds
from cydnn._calls.options import as_data_type
from cydnn.capi import *
from cydnn.runtime import driver, graphs
from cydnn.runtime.layouts import Layout
from support import fusions, newer, plans, rnn7
from support.convolutions import Case

SCENES = {}
FORMS = ("float32", "NCHW"), ("float16", "NHWC")


class Derived(NamedTuple):
    """Ints on the device. Nothing can check them, so they follow the other arguments."""

    values: Callable

    def array(self, arguments):
        return cydnn.to_device(np.array(self.values(arguments), np.int32))


def scene(tables, *variants):
    def register(function):
        SCENES.update(dict.fromkeys(tables.split(), (function, variants or [()])))
        return function

    return register


@cache
def shared_handle():
    return cydnn.Handle()


@cache
def shared_blas_handle(mode=CUBLAS_POINTER_MODE_HOST):
    handle = cublasCreate()
    cublasSetPointerMode(handle, mode)
    return handle


@scene("tensor filter")
def shapes(name):
    return {
        "Tensor": TensorDescriptor((2, 4, 6, 6)),
        "Filter": FilterDescriptor((2, 4, 6, 6)),
        **{"n k": 2, "c nbDims nbDimsRequested": 4, "h w hStride": 6},
        **{"nStride": 144, "cStride": 36, "wStride": 1},
        **{"dimA filterDimA": [2, 4, 6, 6], "strideA": [144, 36, 6, 1]},
    }


@scene("activation softmax lrn", *FORMS)
def elementwise(name, *form):
    return {
        "Tensor": TensorDescriptor((2, 8, 6, 6), *form),
        "Activation": cydnn.ActivationDescriptor("relu"),
        "LRN": cydnn.LRNDescriptor(3),
        "lrnN": 3,
    }


@scene("arithmetic", *FORMS)
def arithmetic(name, *form):
    full, small = TensorDescriptor((2, 8, 6, 6), *form), TensorDescriptor((1, 8, 1, 1), *form)
    reduction = cydnn.ReduceTensorDescriptor("max", "float32", indices=True)
    values = {"Tensor": full, "bDesc": small, "OpTensor": cydnn.OpTensorDescriptor("mul", "float32")}
    if "Reduc" in name:
        query = shared_handle(), reduction, full, small
        values |= {"ReduceTensor": reduction, "cDesc": small}
        values["indicesSizeInBytes"] = cudnnGetReductionIndicesSize(*query)
        values["workspaceSizeInBytes"] = cudnnGetReductionWorkspaceSize(*query)
    return values | ({"aDesc": small} if name == "cudnnAddTensor" else {})


@scene("pooling", ("max", *FORMS[0]), ("average", *FORMS[1]))
def pooling(name, mode, *form):
    return {
        "Pooling": cydnn.PoolingDescriptor(3, 1, 2, mode),
        "xDesc dxDesc inputTensorDesc": TensorDescriptor((2, 8, 6, 6), *form),
        "yDesc dyDesc": TensorDescriptor((2, 8, 3, 3), *form),
        "windowHeight windowWidth verticalStride horizontalStride nbDimsRequested": 2,
        "verticalPadding horizontalPadding": 1,
        **{"windowDimA strideA": [2, 2], "paddingA": [1, 1], "nbDims": 4 if "Output" in name else 2},
    }


@scene("convolution convolve bias_activation", *FORMS)
def convolution(name, *form):
    x, w = TensorDescriptor((2, 8, 6, 6), *form), FilterDescriptor((16, 8, 3, 3), *form)
    conv = cydnn.ConvolutionDescriptor(1, compute_type="float32")
    y, backward = TensorDescriptor((2, 16, 6, 6), *form), "Backward" in name
    values = {
        **{"xDesc dxDesc srcDesc inputTensorDesc": x, "Filter wDesc dwDesc": w, "convDesc": conv},
        **{"gradDesc": x if "Data" in name else w, "yDesc dyDesc zDesc destDesc diffDesc": y},
        "biasDesc dbDesc": TensorDescriptor((1, 16, 1, 1), *form),
        "Activation": cydnn.ActivationDescriptor("relu"),
        **{"pad_h pad_w u v dilation_h dilation_w groupCount": 1, "nbDims": 4},
        **{"arrayLength arrayLengthRequested requestedAlgoCount": 2, "memoryLimitInBytes": 1 << 20},
        "padA filterStrideA dilationA": [1, 1],
    }
    if not backward:
        algo, query = CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM, (x, w, conv, y)
        size, preference = cudnnGetConvolutionForwardWorkspaceSize, cudnnConvolutionFwdPreference_t
    elif "Data" in name:
        algo, query = CUDNN_CONVOLUTION_BWD_DATA_ALGO_1, (w, y, conv, x)
        size = cudnnGetConvolutionBackwardDataWorkspaceSize
        preference = cudnnConvolutionBwdDataPreference_t
    else:
        algo, query = CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1, (x, y, conv, w)
        size = cudnnGetConvolutionBackwardFilterWorkspaceSize
        preference = cudnnConvolutionBwdFilterPreference_t
    lazy = {"workSpaceSizeInBytes": lambda: size(shared_handle(), *query, algo)}
    return {**values, **lazy, "algo": algo, "preference": preference(2), "handle": shared_handle()}


@scene("transform", ("padded",), ("folded",))
def transform(name, how):
    if name == "cudnnReorderFilterAndBias":
        return {
            "Filter": FilterDescriptor((32, 32, 3, 3), "int8x32"),
            "reorderBias": int(how == "padded"),
        }
    if name in ("cudnnIm2Col", "cudnnGetFoldedConvBackwardDataDescriptors"):
        return {
            "xDesc gradDesc": TensorDescriptor((2, 4, 8, 8)),
            "wDesc filterDesc": FilterDescriptor((8, 4, 3, 3)),
            "convDesc": cydnn.ConvolutionDescriptor(int(how == "padded"), 2, compute_type="float32"),
            "diffDesc": TensorDescriptor((2, 8, 4, 4) if how == "padded" else (2, 8, 3, 3)),
        }
    settings = {"pad_before": (0, 0, 1, 1)} if how == "padded" else {"fold": (2, 2)}
    descriptor, source = cydnn.TensorTransformDescriptor(**settings), TensorDescriptor((2, 4, 6, 6))
    describe = FilterDescriptor if "Filter" in name else TensorDescriptor
    return {
        **{"Transform": descriptor, "srcDesc xDesc": describe(source.shape)},
        "destDesc": describe(descriptor.output_shape(source)),
        "yDesc": TensorDescriptor(source.shape, "float32", "NHWC"),
        **{"nbDims nbDimsRequested": 4, "padBeforeA padAfterA": [0, 0, 1, 1], "foldA": [2, 2]},
    }


@scene("spatial_transformer")
def spatial_transformer(name):
    return {
        "SpatialTransformer": cydnn.SpatialTransformerDescriptor((2, 3, 4, 5)),
        "xDesc dxDesc": TensorDescriptor((2, 3, 6, 6)),
        "yDesc dyDesc": TensorDescriptor((2, 3, 4, 5)),
        **{"nbDims": 4, "dimA": [2, 3, 4, 5]},
    }


@scene("normalization", (False, *FORMS[0]), (True, *FORMS[1]))
def normalization(name, fused, *form):
    x, scale = TensorDescriptor((2, 8, 6, 6), *form), TensorDescriptor((1, 8, 1, 1))
    mode = CUDNN_BATCHNORM_SPATIAL_PERSISTENT if fused else CUDNN_BATCHNORM_SPATIAL
    ops, relu = cudnnBatchNormOps_t(2 * fused), cydnn.ActivationDescriptor("relu")
    query = shared_handle(), mode, ops
    if "Backward" in name:
        size = cudnnGetBatchNormalizationBackwardExWorkspaceSize(*query, x, x, x, x, x, scale, relu)
    else:
        size = cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(*query, x, x, x, scale, relu)
    reserve = cudnnGetBatchNormalizationTrainingExReserveSpaceSize(*query, relu, x)
    return {
        **{"xDesc yDesc zDesc dxDesc dyDesc dzDesc": x, "Tensor": scale, "Activation": relu},
        **{"BatchNormMode": mode, "bnOps": ops, "NormMode": CUDNN_NORM_PER_CHANNEL, "groupCnt": 1},
        "normOps": cudnnNormOps_t(0 if "Inference" in name else int(ops)),
        "algo": cudnnNormAlgo_t(int(fused)),
        **{"workSpaceSizeInBytes": size, "reserveSpaceSizeInBytes": reserve},
    }


@cache
def shared_dropout():
    """Seeding takes milliseconds on a GPU."""
    return cydnn.DropoutDescriptor(0.25, handle=shared_handle())


@scene("dropout")
def dropout(name):
    x = TensorDescriptor((2, 8, 6, 6))
    return {
        **{"Tensor": x, "reserveSpaceSizeInBytes": cudnnDropoutGetReserveSpaceSize(x), "seed": 7},
        "Dropout": cydnn.DropoutDescriptor if "Destroy" in name else shared_dropout,
        "stateSizeInBytes": cudnnDropoutGetStatesSize(shared_handle()),
    }


@scene("ctc", (CUDNN_CTC_LOSS_ALGO_DETERMINISTIC,), (CUDNN_CTC_LOSS_ALGO_NON_DETERMINISTIC,))
def ctc(name, algo):
    x, handle = TensorDescriptor((6, 2, 5)), shared_handle()
    # With a much lower limit, a warp of the _v8 kernel writes past its shared memory. It does no harm,
    # but the sanitizer stops there.
    loss = cydnn.CTCLossDescriptor(max_label_length=64, compute_type="float32")
    values = {"Tensor": x, "CTCLoss": loss, "algo": algo, "maxLabelLength": 4}
    if name == "cudnnCTCLoss_v8":
        return values | {
            "workSpaceSizeInBytes": cudnnGetCTCLossWorkspaceSize_v8(handle, algo, loss, x, x),
            "labels": Derived(lambda a: [min(a["probsDesc"].shape[2] - 1, 1)] * 1024),
            "labelLengths": Derived(lambda a: [1] * min(a["probsDesc"].shape[1], 1024)),
            "inputLengths": Derived(lambda a: [1] * min(a["probsDesc"].shape[1], 1024)),
        }
    labels = [1, 2, 3], [2, 1], [6, 5]
    names = "labels hostLabels", "labelLengths hostLabelLengths", "inputLengths hostInputLengths"
    size = cudnnGetCTCLossWorkspaceSize(handle, x, x, *labels, algo, loss)
    return {**values, **dict(zip(names, labels, strict=True)), "workSpaceSizeInBytes": size}


@cache
def _network(cell, dtype):
    return cydnn.RNNDescriptor(cell, 8, 16, 2, dtype=dtype).contents


@scene("rnn rnn_data rnn_passes", ("lstm", "float32", "seq_major"), ("gru", "float16", "packed"))
def rnn(name, cell, dtype, layout):
    network, handle = kinds.RNN.create(_network(cell, dtype)), shared_handle()
    x, y = (cydnn.RNNDataDescriptor([3, 2], size, dtype, layout, padding_fill=None) for size in (8, 16))
    sizes = cudnnGetRNNTempSpaceSizes(handle, network, CUDNN_FWD_MODE_TRAINING, x)
    passes = "cudnnRNNForward", "cudnnRNNBackwardData_v8", "cudnnRNNBackwardWeights_v8"
    return {
        **{"RNN": network, "RNNData": x, "yDesc": y, "Tensor": TensorDescriptor((2, 2, 16), dtype)},
        **{
            "Dropout": shared_dropout,
            "cellMode": network.contents.cell,
            "dataType": as_data_type(dtype),
        },
        **{"inputSize vectorSize": 8, "hiddenSize projSize": 16, "auxFlags pseudoLayer linLayerID": 1},
        **{"numLayers miniBatch batchSize arrayLengthRequested": 2, "maxSeqLength": 3},
        **{"seqLengthArray": [3, 2], "devSeqLengths": Derived(lambda a: a["xDesc"].lengths)},
        **{"fwdMode": CUDNN_FWD_MODE_TRAINING, "addGrad": CUDNN_WGRAD_MODE_ADD, **sizes._asdict()},
        "weightSpaceSize": cudnnGetRNNWeightSpaceSize(handle, network),
        "<after": dict(zip(passes[1:], passes, strict=False)).get(name),
    }


@scene("attention attend seq_data", ("float32", True), ("float16", False))
def attention(name, dtype, bias):
    limits = {"max_length": (3, 4), "max_batch": 2}
    attn = cydnn.AttnDescriptor(2, (8, 8, 8), (4, 4, 4, 8), dtype=dtype, bias=bias, **limits)
    q, k = (cydnn.SeqDataDescriptor((steps, 2, 1, 8), dtype, (steps, 2)) for steps in (3, 4))
    passes = [f"cudnnMultiHeadAttn{end}" for end in ("Forward", "BackwardData", "BackwardWeights")]

    def lengths(*names):
        return Derived(lambda a: next(a[name] for name in names if name in a).lengths)

    return {
        **{"Attn": attn, "SeqData": q, "kDesc vDesc dkDesc dvDesc": k, "Dropout": shared_dropout},
        **cudnnGetMultiHeadAttnBuffers(shared_handle(), attn)._asdict(),
        **{"currIdx": -1, "loWinIdx": [0, 0, 0], "hiWinIdx": [4, 4, 4]},
        "devSeqLengthsQO devSeqLengthsDQDO": lengths("qDesc", "dqDesc"),
        "devSeqLengthsKV devSeqLengthsDKDV": lengths("kDesc", "dkDesc"),
        **{"attnMode": 2 * bias, "dataType": as_data_type(dtype), "qSize kSize vSize oProjSize": 8},
        "qProjSize kProjSize vProjSize qoMaxSeqLength kvMaxSeqLength nbDims nbDimsRequested": 4,
        **{"nHeads maxBatchSize seqLengthArraySize seqLengthSizeRequested": 2, "maxBeamSize": 1},
        **{"dimA": [3, 2, 1, 8], "axes": list(cudnnSeqDataAxis_t), "seqLengthArray": [3, 2]},
        "paddingFill": None,
        "<after": dict(zip(passes[1:], passes, strict=False)).get(name),
    }


@scene(
    "fused_ops",
    (fusions.inference, "BN_EQSCALEBIAS_DESC", "PTR_BN_SCALE"),
    (fusions.inference, "BN_SCALE_PLACEHOLDER", "SCALAR_DOUBLE_BN_EPSILON"),
    (fusions.weight_gradient, "DWDESC", "SCALAR_SIZE_T_WORKSPACE_SIZE_IN_BYTES"),
)
def fused_ops(name, make, constant, variable):
    if name == "cudnnGetFusedOpsVariantParamPackAttribute" and make is fusions.inference:
        fusion = fusions.Fusion(fusions.TRAINING)  # cuDNN has no getter for inference
        return {"varPack": fusion.variant, "paramLabel": getattr(capi, f"CUDNN_{variable}")}
    fusion = make()
    if name == "cudnnFusedOpsExecute" and shared_handle().device != "cpu":
        fusion.make(shared_handle())
    elif name == "cudnnFusedOpsExecute":
        fusion.plan.values = {}
        assert fusion.plan.ptr  # C may have made it, so cydnn lets it pass
    values = {"constPack": fusion.const, "varPack": fusion.variant, "plan": fusion.plan}
    constant, variable = getattr(capi, f"CUDNN_PARAM_{constant}"), getattr(capi, f"CUDNN_{variable}")
    return values | {
        **{"ops": fusion.plan.ops, "paramLabel": constant if "Const" in name else variable},
        "param": cudnnGetFusedOpsConstParamPackAttribute(fusion.const, constant).param,
        "ptr": fusion.arrays.get(variable.name.removeprefix("CUDNN_PTR_"), 0),
    }


@cache
def shared_plan():
    case = Case((2, 64, 8, 8), (64, 64, 3, 3), "float16", "NHWC")
    return case, plans.native_plan(shared_handle(), case)


def execution(name):
    if shared_handle().device == "cpu":
        plan, pack = map(attributes.blank, ("EXECUTION_PLAN", "VARIANT_PACK"))
        assert plan.ptr and pack.ptr  # C may have finalised them, so cydnn lets them pass
        return {"executionPlan": plan, "variantPack": pack, "graph": 4096}
    case, plan = shared_plan()
    pack = plans.variant_pack(plan, *case.inputs(), case.y_desc.empty())
    graph = driver.call(0, "cuGraphCreate", 0)
    if "Update" in name:
        cudnnBackendPopulateCudaGraph(shared_handle(), plan, pack, graph)
    return {"executionPlan": plan, "variantPack": pack, "graph": graph}


def backend_tensor(number=1):
    return tensors.tensor(Layout.packed("float32", (2, 4, 6, 6)), number, 16)


def backend_settings(kind):
    """The attributes of a backend descriptor that needs no handle."""
    relu = {"mode": CUDNN_POINTWISE_RELU_FWD, "math_prec": CUDNN_DATA_FLOAT, "relu_lower_clip": 0.5}
    if kind == "OPERATION_POINTWISE":
        function = attributes.make("POINTWISE", **relu)
        return {"pw_descriptor": function, "xdesc": backend_tensor(), "ydesc": backend_tensor(2)}
    ones, zeros = [cudnnFraction_t(1, 1)] * 2, [cudnnFraction_t(0, 1)] * 2
    return {
        "TENSOR": {
            **{"data_type": CUDNN_DATA_FLOAT, "dimensions": [2, 4, 6], "strides": [24, 6, 1]},
            **{"unique_id": 1, "byte_alignment": 16},
        },
        "CONVOLUTION": {
            **{"comp_type": CUDNN_DATA_FLOAT, "conv_mode": CUDNN_CONVOLUTION, "spatial_dims": 2},
            **dict.fromkeys(("dilations", "filter_strides", "pre_paddings", "post_paddings"), (1, 1)),
        },
        "POINTWISE": relu,
        "RESAMPLE": {
            **{"mode": CUDNN_RESAMPLE_MAXPOOL, "comp_type": CUDNN_DATA_FLOAT, "spatial_dims": 2},
            **{"padding_mode": CUDNN_NEG_INF_PAD, "window_dims": ones, "strides": ones},
            **{"pre_paddings": zeros, "post_paddings": zeros},
        },
        "VARIANT_PACK": {"unique_ids": [1, 2]},
    }[kind]


@scene(
    "backend",
    ("TENSOR", "DIMENSIONS", CUDNN_TYPE_INT64),
    ("CONVOLUTION", "SPATIAL_DIMS", CUDNN_TYPE_INT64),
    ("POINTWISE", "RELU_LOWER_CLIP", CUDNN_TYPE_DOUBLE),
    ("RESAMPLE", "WINDOW_DIMS", CUDNN_TYPE_FRACTION),
    ("OPERATION_POINTWISE", "XDESC", CUDNN_TYPE_BACKEND_DESCRIPTOR),
    ("VARIANT_PACK", "DATA_POINTERS", CUDNN_TYPE_VOID_PTR),
)
def backend(name, kind, attribute, c_type):
    if kind != "TENSOR" and "Attribute" not in name:
        return None
    if "Exec" in name or "Graph" in name:
        return execution(name)
    settings, label = backend_settings(kind), getattr(capi, f"CUDNN_ATTR_{kind}_{attribute}")
    with mock.patch.object(attributes, "finalize", id):
        descriptor = attributes.make(kind, **settings)
    if kind == "VARIANT_PACK":
        elements = [cydnn.zeros(4), cydnn.zeros(4)]
        cudnnBackendSetAttribute(descriptor, label, c_type, 2, elements)
        cudnnBackendSetAttribute(descriptor, CUDNN_ATTR_VARIANT_PACK_WORKSPACE, c_type, 1, None)
    elif not isinstance(elements := settings[attribute.lower()], list):
        elements = [elements]
    if "Get" in name:
        cudnnBackendFinalize(descriptor)
        elements = [attributes.blank("TENSOR") for _ in elements]
    return {
        **{"descriptor": descriptor, "attributeName": label, "attributeType": c_type},
        **{"arrayOfElements": elements, "elementCount requestedElementCount": len(elements)},
        "descriptorType": getattr(capi, f"CUDNN_BACKEND_{kind}_DESCRIPTOR"),
        ">then": (lambda a: cudnnBackendFinalize(a["descriptor"])) if "Set" in name else None,
    }


@scene("causal_conv gnn")
def newer_functions(name):
    return newer.arguments(name)


@scene("handle library")
def library(name):
    return {
        **{"handle": cydnn.Handle, "streamId": cydnn.Stream, "max_size": 100, "udata tag": None},
        **{"mask": CUDNN_SEV_ERROR_EN, "fptr": lambda: lambda *record: None},
        **{"full_error_code category": 3000, "specific_err": 1},
    }


@scene("blas_handle")
def blas_handle(name):
    return {"handle": cublasCreate, "streamId": cydnn.Stream, "workspaceSizeInBytes": 1 << 14}


@scene("blas_vectors blas_vectors_ex blas_matrix_vector blas_matrices blas_gemm", (0,), (1,))
def blas(name, other):
    """The other variant is transposed, upper, from the right, and in device pointer mode."""
    values = {
        **{"handle": shared_blas_handle(cublasPointerMode_t(other)), "Op": cublasOperation_t(other)},
        **{"Fill": cublasFillMode_t(other), "Side": cublasSideMode_t(other), "CudaType": CUDA_R_32F},
        **{"m k": 4, "n": 6, "kl ku incx incy": 1, "lda ldb ldc": 8, "strideA strideB strideC": 64},
        **{"batchCount": 2, "computeType": CUBLAS_COMPUTE_32F, "algo": CUBLAS_GEMM_DEFAULT},
    }
    return values | ({"param": [-1.0, 1.0, 0.0, 0.0, 1.0]} if name[-4:] == "rotm" and not other else {})


@scene("lt", (False,), (True,))
def lt(name, is_fp8):
    """The other variant is a product of fp8 with scales, and alpha and beta on the device."""
    if is_fp8 and name not in ("cublasLtMatmul", "cublasLtMatmulAlgoGetHeuristic"):
        return None
    handle, operation = cublasLtCreate(), cublasLtMatmulDescCreate(CUBLAS_COMPUTE_32F, CUDA_R_32F)
    settings = {
        CUBLASLT_MATMUL_DESC_TRANSA: CUBLAS_OP_T,
        CUBLASLT_MATMUL_DESC_EPILOGUE: CUBLASLT_EPILOGUE_RELU_BIAS,
        CUBLASLT_MATMUL_DESC_BIAS_POINTER: cydnn.zeros(16, "float16"),
    }
    if is_fp8:
        settings[CUBLASLT_MATMUL_DESC_A_SCALE_POINTER] = cydnn.zeros(1)
        settings[CUBLASLT_MATMUL_DESC_POINTER_MODE] = CUBLASLT_POINTER_MODE_DEVICE
    for setting in settings.items():
        cublasLtMatmulDescSetAttribute(operation, *setting)
    factor = cublasLtMatrixLayoutCreate(CUDA_R_8F_E4M3 if is_fp8 else CUDA_R_16F, 32, 16, 32)
    result, preference = (
        cublasLtMatrixLayoutCreate(CUDA_R_16F, 16, 16, 16),
        cublasLtMatmulPreferenceCreate(),
    )
    product = handle, operation, factor, factor, result, result
    algo = cublasLtMatmulAlgoGetHeuristic(*product, preference, 1)[0].algo
    attr, buf = CUBLASLT_MATMUL_DESC_BIAS_POINTER, cydnn.zeros(16, "float16")
    for word, attribute in (
        ("Layout", CUBLASLT_MATRIX_LAYOUT_LD),
        ("Preference", CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES),
        ("Config", CUBLASLT_ALGO_CONFIG_SPLITK_NUM),
    ):
        if word in name:
            attr, buf = attribute, 16
    return {
        **{"LtContext": handle, "LtMatmul": operation, "LtPreference": preference, "algo": algo},
        **{"Adesc Bdesc": factor, "LtLayout": result, "rows cols ld": 16, "requestedAlgoCount": 2},
        **{"computeType": CUBLAS_COMPUTE_32F, "scaleType": CUDA_R_32F, "CudaType": CUDA_R_16F},
        "algoId": cublasLtMatmulAlgoConfigGetAttribute(algo, CUBLASLT_ALGO_CONFIG_ID),
        **{"attr": attr, "buf": buf, "sizeInBytes": 4 if "Config" in name else 8},
        **{"alpha beta": cydnn.zeros(1) if is_fp8 else 0.5, "workspaceSizeInBytes": 256},
        "stream": cydnn.Stream,
    }


@scene("cuda", (cudaMemcpyHostToDevice,), (cudaMemcpyDeviceToHost,), (cudaMemcpyDeviceToDevice,))
def cuda(name, kind):
    if kind != cudaMemcpyHostToDevice and "Memcpy" not in name:
        return None
    if "Peer" in name:
        kind = cudaMemcpyDeviceToDevice
    if name.startswith("cublasGet"):
        kind = cudaMemcpyDeviceToHost

    def memory(on_device):
        return lambda: cydnn.zeros(64) if on_device else np.zeros(64, np.float32)

    def event():
        made = cudaEventCreate()
        cudaEventRecord(made)
        return made

    def capturing():
        stream = cudaStreamCreate()
        cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal)
        return stream

    def graph():
        return cudaStreamEndCapture(capturing())

    def registered():
        array = np.zeros(64, np.float32)
        cudaHostRegister(array, 256, 0)
        return array

    for stream in list(graphs.open_captures):  # of an earlier call
        cudaStreamEndCapture(stream)
    values = {
        **{"hStream": cydnn.Stream, "error attr": 1, "limit mode priority bufferSize peerDevice": 0},
        "dstDevice srcDevice": 0,
        **{"len": 16, "dtype pLogBuffer": None, "pHost": lambda: cudaMallocHost(64)},
        **{"dpitch spitch pitch": 16, "width height": 12, "graph hGraph": graph},
        "graphExec hGraphExec": lambda: cudaGraphInstantiate(graph()),
    }
    special = {
        "cudaStreamEndCapture": {"stream": capturing},
        "cudaHostRegister": {"ptr": memory(False)},
        "cudaHostUnregister": {"ptr": registered},
        "cudaDeviceSetLimit": {"value": 1024},
    }
    return {
        **values,
        **{"dst y B devicePtr": memory(kind & 1), "src x A": memory(kind & 2), "kind": kind},
        **{"devPtr": memory(True), "ptr": lambda: cudaMallocHost(64), "size count": 256},
        **{"stream": cydnn.Stream, "event start end": event, "device flags value": 0},
        **{"n rows cols elemSize lda": 4, "incx": 1, "incy": 2, "ldb": 6},
        **special.get(name, {}),
    }


@scene("curand")
def curand(name):
    is_quasi = "LongLong" in name or "Quasi" in name
    kind = CURAND_RNG_QUASI_SOBOL64 if is_quasi else CURAND_RNG_PSEUDO_PHILOX4_32_10
    return {
        **{"generator": lambda: curandCreateGenerator(kind), "rng_type": kind, "stream": cydnn.Stream},
        **{"outputPtr": lambda: cudaMalloc(256), "n num seed offset num_dimensions": 4},
        **{"mean stddev lambda_": 0.5, "order": CURAND_ORDERING_PSEUDO_DEFAULT, "type": MAJOR_VERSION},
    }


@scene("rnn7")
def old_rnn(name):
    algo = CUDNN_RNN_ALGO_PERSIST_DYNAMIC if "Plan" in name else CUDNN_RNN_ALGO_STANDARD
    return rnn7.arguments_for(name, shared_handle(), algo)


@scene("removed")
def removed(name):
    return {"args": 1, "kwargs": None}

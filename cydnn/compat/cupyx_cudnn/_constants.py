"""The constants that the functions take, which CuPy had in `cupy.cuda.cudnn`."""

from cydnn._calls.generated import types as t

_ENUMS = (
    *(t.cudnnDataType_t, t.cudnnTensorFormat_t, t.cudnnNanPropagation_t, t.cudnnConvolutionMode_t),
    *(t.cudnnActivationMode_t, t.cudnnPoolingMode_t, t.cudnnSoftmaxAlgorithm_t, t.cudnnBatchNormMode_t),
    *(t.cudnnRNNMode_t, t.cudnnDirectionMode_t, t.cudnnRNNInputMode_t, t.cudnnRNNAlgo_t),
    *(t.cudnnCTCLossAlgo_t, t.cudnnSamplerType_t, t.cudnnOpTensorOp_t, t.cudnnReduceTensorOp_t),
    *(t.cudnnFusedOps_t, t.cudnnFusedOpsConstParamLabel_t, t.cudnnFusedOpsVariantParamLabel_t),
    t.cudnnFusedOpsPointerPlaceHolder_t,
)
CONSTANTS: dict[str, float] = {
    name: value for enum in _ENUMS for name, value in enum.__members__.items()
}
CONSTANTS["CUDNN_BN_MIN_EPSILON"] = t.CUDNN_BN_MIN_EPSILON

"""The port of layer.c, line for line: python layer.py output.bin"""

import sys

import numpy as np

from cydnn.capi import *


def pattern(count: int, period: int) -> np.ndarray:
    return (np.arange(count) % period).astype(np.float32) / period - 0.5


handle = cudnnCreate()

xDesc = cudnnCreateTensorDescriptor()
yDesc = cudnnCreateTensorDescriptor()
bDesc = cudnnCreateTensorDescriptor()
pDesc = cudnnCreateTensorDescriptor()
wDesc = cudnnCreateFilterDescriptor()
conv = cudnnCreateConvolutionDescriptor()
relu = cudnnCreateActivationDescriptor()
pool = cudnnCreatePoolingDescriptor()

cudnnSetTensor4dDescriptor(xDesc, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, 4, 8, 32, 32)
cudnnSetFilter4dDescriptor(wDesc, CUDNN_DATA_FLOAT, CUDNN_TENSOR_NCHW, 16, 8, 3, 3)
cudnnSetConvolution2dDescriptor(conv, 1, 1, 1, 1, 1, 1, CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT)
cudnnSetActivationDescriptor(relu, CUDNN_ACTIVATION_RELU, CUDNN_PROPAGATE_NAN, 0)
cudnnSetPooling2dDescriptor(pool, CUDNN_POOLING_MAX, CUDNN_PROPAGATE_NAN, 2, 2, 0, 0, 2, 2)

n, c, h, w = cudnnGetConvolution2dForwardOutputDim(conv, xDesc, wDesc)
cudnnSetTensor4dDescriptor(yDesc, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, n, c, h, w)
cudnnSetTensor4dDescriptor(bDesc, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, 1, c, 1, 1)
yBytes = 4 * n * c * h * w
n, c, h, w = cudnnGetPooling2dForwardOutputDim(pool, yDesc)
cudnnSetTensor4dDescriptor(pDesc, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, n, c, h, w)
pBytes = 4 * n * c * h * w

algo = CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM
size = cudnnGetConvolutionForwardWorkspaceSize(handle, xDesc, wDesc, conv, yDesc, algo)

x = cudaMalloc(4 * 32768, "float32")
filters = cudaMalloc(4 * 1152, "float32")
b = cudaMalloc(4 * 16, "float32")
y = cudaMalloc(yBytes, "float32")
p = cudaMalloc(pBytes, "float32")
workspace = cudaMalloc(size) if size else None
cudaMemcpy(x, pattern(32768, 101), 4 * 32768, cudaMemcpyHostToDevice)
cudaMemcpy(filters, pattern(1152, 37), 4 * 1152, cudaMemcpyHostToDevice)
cudaMemcpy(b, pattern(16, 7), 4 * 16, cudaMemcpyHostToDevice)

start = cudaEventCreate()
stop = cudaEventCreate()
cudaEventRecord(start, 0)
cudnnConvolutionForward(handle, 1, xDesc, x, wDesc, filters, conv, algo, workspace, size, 0, yDesc, y)
cudnnAddTensor(handle, 1, bDesc, b, 1, yDesc, y)
cudnnActivationForward(handle, relu, 1, yDesc, y, 0, yDesc, y)
cudnnPoolingForward(handle, pool, 1, yDesc, y, 0, pDesc, p)
cudaEventRecord(stop, 0)
cudaEventSynchronize(stop)
ms = cudaEventElapsedTime(start, stop)

result = np.empty(pBytes // 4, np.float32)
cudaMemcpy(result, p, pBytes, cudaMemcpyDeviceToHost)
print(f"{n} x {c} x {h} x {w} in {ms:.3f} ms")
if len(sys.argv) > 1:
    result.tofile(sys.argv[1])

cudaFree(workspace)
cudnnDestroy(handle)

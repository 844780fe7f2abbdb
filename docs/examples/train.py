"""The port of train.cu, line for line: python train.py [steps] [batch] [--plans]

Its kernels are those of train.cu. The NumPy functions stand for them on the reference device alone.
"""
# ruff: noqa: E501, E741 (the lines and the names are those of C)

import math
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from cydnn import capi, ops
from cydnn.capi import *

LAYERS, CLASSES, BATCHES, BLOCK = 3, 10, 4, 256
LINEAR, LEAKY = range(2)
Floats = np.ndarray


def blocks(n: int) -> int:
    return (n + BLOCK - 1) // BLOCK


def kernel(name: str) -> Callable[[Callable[..., None]], ops.Kernel]:
    path = Path(__file__).with_name("train.cu")
    return lambda reference: ops.Kernel.from_file(path, name, reference=reference)


@kernel("draw_stripes")
def draw_stripes(n: int, pixels: int, images: Floats) -> None:
    image, pixel = np.divmod(np.arange(n), pixels)
    images[:n][pixel % CLASSES == image % CLASSES] += 1.5


@kernel("add_bias<float>")
def add_bias(n: int, channels: int, area: int, activation: int, bias: Floats, y: Floats) -> None:
    sums = y[:n] + bias[np.arange(n) // area % channels]
    y[:n] = np.maximum(sums, 0.1 * sums) if activation == LEAKY else sums


@kernel("leaky_gradient")
def leaky_gradient(n: int, y: Floats, dy: Floats) -> None:
    dy[:n][y[:n] < 0] *= 0.1


@kernel("softmax_loss")
def softmax_loss(rows: int, first: int, scores: Floats, losses: Floats) -> None:
    z = scores[: rows * CLASSES].reshape(rows, CLASSES)
    is_label = np.eye(CLASSES, dtype=bool)[(first + np.arange(rows)) % CLASSES]
    logs = z - np.logaddexp.reduce(z, axis=1, keepdims=True)
    losses[:rows] = -logs[is_label] / rows
    z[:] = (np.exp(logs) - is_label) / rows


@kernel("sum_rows")
def sum_rows(rows: int, columns: int, x: Floats, sums: Floats) -> None:
    sums[:columns] = x[: rows * columns].reshape(rows, columns).sum(axis=0)


@kernel("sgd")
def sgd(n: int, rate: float, momentum: float, grads: Floats, velocity: Floats, params: Floats) -> None:
    velocity[:n] = momentum * velocity[:n] + grads[:n]
    params[:n] -= rate * velocity[:n]


# fmt: off
def main(steps: int = 20, batch: int = 64) -> None:
    widths, strides, pixels = [3, 32, 64, 64], [1, 2, 2], 3 * 32 * 32
    forward = CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM
    toData = CUDNN_CONVOLUTION_BWD_DATA_ALGO_1
    toFilter = CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1

    stream = cudaStreamCreate()
    dnn = cudnnCreate()
    cudnnSetStream(dnn, stream)
    blas = cublasCreate()
    cublasSetStream(blas, stream)
    generator = curandCreateGenerator(CURAND_RNG_PSEUDO_DEFAULT)
    curandSetStream(generator, stream)
    curandSetPseudoRandomGeneratorSeed(generator, 1)

    net = [SimpleNamespace() for _ in range(LAYERS)]
    n, c, h, w, count = batch, 3, 32, 32, 0
    size, sizes = 0, [0, 0, 0]
    for i in range(LAYERS):
        l = net[i]
        l.xDesc = cudnnCreateTensorDescriptor()
        l.yDesc = cudnnCreateTensorDescriptor()
        l.bDesc = cudnnCreateTensorDescriptor()
        l.wDesc = cudnnCreateFilterDescriptor()
        l.conv = cudnnCreateConvolutionDescriptor()
        cudnnSetTensor4dDescriptor(l.xDesc, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, n, c, h, w)
        cudnnSetFilter4dDescriptor(l.wDesc, CUDNN_DATA_FLOAT, CUDNN_TENSOR_NCHW, widths[i + 1], c, 3, 3)
        cudnnSetConvolution2dDescriptor(l.conv, 1, 1, strides[i], strides[i], 1, 1, CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT)
        n, c, h, w = cudnnGetConvolution2dForwardOutputDim(l.conv, l.xDesc, l.wDesc)
        cudnnSetTensor4dDescriptor(l.yDesc, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, n, c, h, w)
        cudnnSetTensor4dDescriptor(l.bDesc, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, 1, c, 1, 1)
        sizes[0] = cudnnGetConvolutionForwardWorkspaceSize(dnn, l.xDesc, l.wDesc, l.conv, l.yDesc, forward)
        sizes[1] = cudnnGetConvolutionBackwardDataWorkspaceSize(dnn, l.wDesc, l.yDesc, l.conv, l.xDesc, toData)
        sizes[2] = cudnnGetConvolutionBackwardFilterWorkspaceSize(dnn, l.xDesc, l.yDesc, l.conv, l.wDesc, toFilter)
        size = max(size, *sizes)
        l.channels, l.area, l.outputs, l.fanIn = c, h * w, n * c * h * w, 9 * widths[i]
        l.weights, l.biases = count, count + c * l.fanIn
        count = l.biases + c
        l.y = cudaMalloc(4 * l.outputs, "float32")
        l.dy = cudaMalloc(4 * l.outputs, "float32")
    last = net[LAYERS - 1]
    features, weights, biases = c * h * w, count, count + CLASSES * c * h * w
    count = biases + CLASSES

    params = cudaMalloc(4 * count, "float32")
    grads = cudaMalloc(4 * count, "float32")
    velocity = cudaMalloc(4 * count, "float32")
    images = cudaMalloc(4 * BATCHES * batch * pixels, "float32")
    scores = cudaMalloc(4 * batch * CLASSES, "float32")
    losses = cudaMalloc(4 * batch, "float32")
    history = cudaMalloc(4 * steps, "float32")
    workspace = cudaMalloc(size) if size else None
    cudaMemsetAsync(params, 0, 4 * count, stream)
    cudaMemsetAsync(velocity, 0, 4 * count, stream)
    for l in net:
        curandGenerateNormal(generator, params + l.weights, l.biases - l.weights, 0, math.sqrt(2 / l.fanIn))
    curandGenerateNormal(generator, params + weights, biases - weights, 0, 0.01)
    n = BATCHES * batch * pixels
    curandGenerateNormal(generator, images, n, 0, 1)
    draw_stripes(blocks(n), BLOCK, n, pixels, images, stream=stream)

    start = cudaEventCreate()
    stop = cudaEventCreate()
    for step in range(steps):
        if step == steps // 2:  # the first half warms up
            cudaEventRecord(start, stream)
        first = step % BATCHES * batch
        x = input = images + first * pixels
        for l in net:
            cudnnConvolutionForward(dnn, 1, l.xDesc, x, l.wDesc, params + l.weights, l.conv, forward, workspace, size, 0, l.yDesc, l.y)
            add_bias(blocks(l.outputs), BLOCK, l.outputs, l.channels, l.area, LEAKY, params + l.biases, l.y, stream=stream)
            x = l.y
        cublasSgemm(blas, CUBLAS_OP_T, CUBLAS_OP_N, CLASSES, batch, features, 1, params + weights, features, x, features, 0, scores, CLASSES)
        add_bias(blocks(batch * CLASSES), BLOCK, batch * CLASSES, CLASSES, 1, LINEAR, params + biases, scores, stream=stream)
        softmax_loss(blocks(batch), BLOCK, batch, first, scores, losses, stream=stream)
        sum_rows(1, BLOCK, batch, 1, losses, history + step, stream=stream)

        sum_rows(CLASSES, BLOCK, batch, CLASSES, scores, grads + biases, stream=stream)
        cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_T, features, CLASSES, batch, 1, x, features, scores, CLASSES, 0, grads + weights, features)
        cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_N, features, batch, CLASSES, 1, params + weights, features, scores, CLASSES, 0, last.dy, features)
        for i in reversed(range(LAYERS)):
            l = net[i]
            x = net[i - 1].y if i else input
            leaky_gradient(blocks(l.outputs), BLOCK, l.outputs, l.y, l.dy, stream=stream)
            cudnnConvolutionBackwardBias(dnn, 1, l.yDesc, l.dy, 0, l.bDesc, grads + l.biases)
            cudnnConvolutionBackwardFilter(dnn, 1, l.xDesc, x, l.yDesc, l.dy, l.conv, toFilter, workspace, size, 0, l.wDesc, grads + l.weights)
            if i:
                cudnnConvolutionBackwardData(dnn, 1, l.wDesc, params + l.weights, l.yDesc, l.dy, l.conv, toData, workspace, size, 0, l.xDesc, net[i - 1].dy)
        sgd(blocks(count), BLOCK, count, 0.001, 0.9, grads, velocity, params, stream=stream)
    cudaEventRecord(stop, stream)
    cudaEventSynchronize(stop)
    cudaGetLastError()

    results = np.empty(steps, np.float32)
    ms = cudaEventElapsedTime(start, stop)
    cudaMemcpy(results, history, 4 * steps, cudaMemcpyDeviceToHost)
    for step in range(steps):
        print(f"loss {float(results[step]):.9g}")
    print(f"{ms / (steps - steps // 2):.4f} ms a step")
# fmt: on


if __name__ == "__main__":
    capi.use_plans("--plans" in sys.argv)
    main(*(int(word) for word in sys.argv[1:] if word != "--plans"))

"""Calls on arrays that mypy must accept, with the type that it must find for each result."""

from typing import Any, assert_type

import numpy as np
import torch

import cydnn
from cydnn import DeviceArray, blas, detection, devices, graph, image, ops, solver, sparse
from cydnn import functional as F

handle = cydnn.default_handle()
x, w = cydnn.zeros((2, 3, 8, 8)), cydnn.zeros((3, 3, 3, 3))
matrix, theirs = cydnn.to_device(np.eye(3), "float32"), torch.ones(2, 3, 8, 8)

assert_type(F.conv(x, w, padding="same", activation="relu", math_type="fma"), DeviceArray)
assert_type(F.conv(x, w, stride=(1, np.int64(1)), padding=1, out=theirs, handle=handle), torch.Tensor)
assert_type(F.relu(F.max_pool(x, 2), out=None), DeviceArray)
assert_type(F.dropout(x, 0.5), DeviceArray)
dropped, mask = F.dropout(x, return_mask=True)
assert_type(F.dropout_backward(dropped, mask), DeviceArray)
y, mean, invstd = F.batch_norm(x, None, None, training=True, return_stats=True)
assert_type(F.batch_norm_backward(y, x, None, mean, invstd)[2], DeviceArray)
assert_type(F.ctc_loss(x[0], [[1]] * 8, [3] * 8, np.ones(8, int), reduction="sum"), DeviceArray)
output, hy, state = F.gru(x[0], torch.nn.GRU(8, 4).state_dict(), return_state=True)
assert_type(F.gru_backward(output, state)[1], cydnn.RNNWeights)

assert_type(ops.add(x, 1.0, alpha=2), DeviceArray)
assert_type(ops.exp(x, out=theirs), torch.Tensor)
assert_type(ops.gelu(x, approximate="tanh", dtype=torch.float16), DeviceArray)
assert_type(ops.var(x, (2, 3), keepdims=True, correction=0), DeviceArray)
assert_type(ops.softmax(x, 1, out=theirs), torch.Tensor)
assert_type(ops.norm(x, ord=1, keepdims=True), DeviceArray)
assert_type(ops.sort(x), tuple[DeviceArray, DeviceArray])
assert_type(ops.uniform(size=(2, 3), generator=ops.Generator(1)), DeviceArray)
ops.sgd_step(x, y, lr=0.1)


@ops.Formula
def statistics(x: Any, eps: Any = 1e-5) -> Any:
    return ops.mean(x), ops.rsqrt(ops.var(x) + eps) * ops.max(ops.softmax(x) * ops.exp(x) + 1)


formula: ops.Formula = statistics
centre, scale = statistics(x, axis=1)
assert centre.shape == statistics(x, axis=1, eps=0.1)[1].shape

assert_type(blas.matmul(matrix, matrix, alpha=2), DeviceArray)
assert_type(blas.scale(x, 2, out=theirs), torch.Tensor)
assert_type(solver.lstsq(matrix, matrix), DeviceArray)
assert_type(image.resize(x, (4, 5)), DeviceArray)
assert_type(devices.copy(x, "cpu"), DeviceArray)
assert_type(detection.decode_boxes(x[..., :4], x[..., 4:], coding="corner"), DeviceArray)
csr = sparse.CSR.from_dense(matrix)
assert_type(csr[1:, :] @ csr, sparse.CSR)
assert_type(sparse.matmul(matrix, csr), DeviceArray)

images, filters = graph.Tensor.like(x), graph.Tensor(w.shape, np.float32, "NCHW")
total = assert_type(
    graph.reduce("add", 2 * graph.convolution(images, filters, padding=1)), graph.Tensor
)
assert_type(graph.OperationGraph([images, filters], total).empty_outputs(), list[DeviceArray])

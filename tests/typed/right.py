"""A program that mypy must accept, with the type that it must find for each result."""

import ctypes
from typing import assert_type

import numpy as np
import torch

import cydnn
from cydnn import capi
from cydnn.typing import Array, ConvolutionMode, HostArray


def convolve(handle: cydnn.Handle, x: Array, w: Array, mode: ConvolutionMode) -> cydnn.DeviceArray:
    x_desc, w_desc = cydnn.TensorDescriptor.from_array(x), cydnn.FilterDescriptor.from_array(w)
    conv = cydnn.ConvolutionDescriptor(padding=1, stride=(2, np.int64(2)), mode=mode)
    y_desc = conv.output_descriptor(x_desc, w_desc)
    y = y_desc.empty(stream=handle.stream)
    results = conv.search_forward(handle, x_desc, w_desc, y_desc, time_budget=0.1, deterministic=True)
    for algo in None, results.best, results.best.choice, capi.CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM:
        conv.forward(handle, x_desc, x, w_desc, w, y_desc, y, algo=algo, workspace=cydnn.Workspace())
    conv.forward(handle, x_desc, x, w_desc, w, y_desc, y.ptr, workspace=cydnn.empty(1 << 20, "uint8"))
    cydnn.ConvolutionDescriptor(mode=conv.mode, math_type=conv.math_type, compute_type=np.float32)
    return y


handle = assert_type(cydnn.default_handle(torch.device("cpu")), cydnn.Handle)
x = assert_type(cydnn.to_device(np.ones((2, 3, 8, 8)), torch.float32), cydnn.DeviceArray)
w = cydnn.zeros([4, 3, 3, 3], x.dtype, format="NHWC")
assert_type(convolve(handle, x, w, "convolution")[0, ..., 1:].to_host(), HostArray)
convolve(handle, torch.ones(x.shape), torch.ones(w.shape), "cross_correlation")

rnn = cydnn.RNNDescriptor("lstm", 3, 4, bidirectional=True, bias="none")
space = rnn.space(handle, cydnn.RNNDataDescriptor([2, 1], 3, layout="packed"))
rnn.use(rnn.search(handle, space.x_desc, algos="standard", time_budget=0.1).best)
rnn.forward(handle, space, space.x_desc.zeros(), space.y_desc.empty())
space.weights.load_state_dict(torch.nn.LSTM(3, 4, bias=False, bidirectional=True).state_dict())

filters = cydnn.TensorTransformDescriptor("NHWC").output_descriptor(cydnn.FilterDescriptor(w.shape))
assert_type(filters, cydnn.FilterDescriptor)

c_handle: capi.cudnnHandle_t = capi.cudnnCreate()
desc = assert_type(capi.cudnnCreateTensorDescriptor(), cydnn.TensorDescriptor)
capi.cudnnSetTensorNdDescriptor(desc, capi.CUDNN_DATA_FLOAT, 4, np.array(x.shape), x.strides)
capi.cudnnScaleTensor(c_handle, desc, x, 2.0)
capi.cudnnScaleTensor(c_handle, desc, x, ctypes.byref(ctypes.c_float(2)))
capi.cudaMemcpy(bytearray(x.nbytes), x, x.nbytes, capi.cudaMemcpyDeviceToHost)
capi.cublasSscal(capi.cublasCreate(), x.size, 0.5, x, 1)


def on_a_stream_of_pytorch(stream: torch.cuda.Stream) -> None:
    handle.stream = stream
    assert_type(handle.stream, cydnn.Stream)
    with handle.capture() as graph:
        assert_type(graph, cydnn.CudaGraph)
    graph.launch(stream)

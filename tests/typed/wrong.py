"""Mistakes that mypy must find. Each is marked with the code of its error."""

import torch

import cydnn
from cydnn import capi

handle, conv = cydnn.Handle(), cydnn.ConvolutionDescriptor()
d, w_desc, x = cydnn.TensorDescriptor(), cydnn.FilterDescriptor(), cydnn.empty(1)

conv.forward("not a handle", d, x, w_desc, x, d, x)  # error: arg-type
conv.forward(capi.cublasCreate(), d, x, w_desc, x, d, x)  # error: arg-type
conv.forward(handle, d, [1.0, 2.0], w_desc, x, d, x)  # error: arg-type
conv.forward(handle, d, x, w_desc, 3.0, d, x)  # error: arg-type
conv.forward(handle, d, x, w_desc, x, d, None)  # error: arg-type
conv.forward(handle, d, x, d, x, d, x)  # error: arg-type
conv.forward(handle, d, x, w_desc, x, d, x, algo="fastest")  # error: arg-type
conv.forward(handle, d, x, w_desc, x, d, x, workspace="big")  # error: arg-type
conv.search_forward(handle, d, w_desc, d, time_buget=1.0)  # error: call-arg
conv.search_backward_data(handle, w_desc, d, d, check="yes")  # error: arg-type
conv.math_type = "tensor"  # error: assignment

cydnn.ConvolutionDescriptor(mode="correlation")  # error: arg-type
cydnn.ConvolutionDescriptor(padding=0.5)  # error: arg-type
cydnn.PoolingDescriptor(mode=capi.CUDNN_ACTIVATION_RELU)  # error: arg-type
cydnn.RNNDescriptor("lstm", 3, 4, bidirectonal=True)  # error: call-arg
handle.softmax(d, x, d, x, algo="exact")  # error: arg-type

cydnn.empty(1, format="CHWN")  # error: arg-type
cydnn.empty(1, torch.ones(1))  # error: arg-type
cydnn.empty(1, device=0.5)  # error: arg-type
handle.stream = "default"  # error: assignment

name: str = d.zeros()  # error: assignment
cydnn.default_handle().upper()  # error: attr-defined
handle.plans[0][1].upper()  # error: attr-defined

capi.cudnnScaleTensor(None, d, x, 2.0)  # error: arg-type
capi.cudnnScaleTensor(handle, w_desc, x, 2.0)  # error: arg-type
capi.cudnnScaleTensor(handle, d, [1.0], 2.0)  # error: arg-type
capi.cudnnBackendFinalize(d)  # error: arg-type
capi.cublasSscal(handle, 1, 2.0, x, 1)  # error: arg-type

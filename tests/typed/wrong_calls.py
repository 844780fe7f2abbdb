"""Mistakes in calls on arrays that mypy must find. Each is marked with the code of its error."""

import cydnn
from cydnn import blas, collective, detection, graph, image, ops, sparse
from cydnn import functional as F

x, tensor = cydnn.empty(1), graph.Tensor(1)

F.conv(x, x, handle="not a handle")  # error: arg-type
F.conv(x, [1.0, 2.0])  # error: arg-type
F.conv(x, x, padding="full")  # error: arg-type
F.conv(x, x, stride=0.5)  # error: arg-type
F.conv(x, x, activation="gelu")  # error: arg-type
F.conv(x, x, out=3)  # error: arg-type
F.conv(x, x).cpu()  # error: attr-defined
F.ctc_loss(x, x, x, x, reduction="average")  # error: call-overload
F.dropout_backward(x, x)  # error: arg-type
output, hy = F.lstm(x, {})  # error: misc

ops.add(x, x, handle=0)  # error: call-overload
ops.add(x, [1.0])  # error: call-overload
ops.relu(x).cpu()  # error: attr-defined
ops.sum(x, keepdim=True)  # error: call-overload
ops.softmax(x, 1, keepdim=True)  # error: call-overload
ops.copy(x, format="CHWN")  # error: arg-type
ops.cross_entropy(x, x, reduction="avg")  # error: arg-type

blas.matmul(x, None)  # error: arg-type
blas.add(x, x, alpha="2")  # error: arg-type
sparse.matmul(x, x)  # error: call-overload
image.resize(x, 1.5)  # error: arg-type
detection.encode_boxes(x, x, coding="centre")  # error: arg-type
collective.from_environment().all_reduce(x, "mean")  # error: arg-type

graph.convolution(tensor, tensor, strides=2)  # error: call-arg
graph.normalization("group", tensor, tensor)  # error: arg-type
graph.relu(x)  # error: arg-type

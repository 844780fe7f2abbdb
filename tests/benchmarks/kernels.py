"""`cydnn.ops` as a share of the copy rate, beside PyTorch and cuDNN's legacy calls, by graph replay.

Each input counts once and each output once. The copy is PyTorch's, of the same array. Memory is read
a little faster than it is written, so a share may pass 100. PyTorch's gradient of max pooling is given
the forward pass's indices, and ours finds them anew.
"""

import argparse
import timeit
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from harness import copy_seconds, heading, medians, replayer, report
from printing import row
from torch.nn import functional as F

import cydnn
from cydnn import capi, functional, ops

SHAPE = 128, 256, 56, 56
FORMATS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}
aten = torch.ops.aten


class Case(NamedTuple):
    name: str
    arrays: float  # the bytes moved, in arrays of SHAPE
    ours: Any
    pytorch: Any
    legacy: Any = None


def cases(dtype, format, handle, device="cuda"):
    def array(shape=SHAPE, layout=format):
        options = {"dtype": getattr(torch, dtype), "device": device, "memory_format": FORMATS[layout]}
        made = torch.empty(shape, **options)
        return made.uniform_(0.1, 1) if device == "cuda" else made

    x, dy, y, m, v = (array() for _ in range(5))
    other = array(layout="NHWC" if format == "NCHW" else "NCHW")
    bias, pooled, dpooled = (
        array((1, 256, 1, 1)),
        array((SHAPE[0], 256, 28, 28)),
        array((SHAPE[0], 256, 28, 28)),
    )
    labels = torch.randint(256, (SHAPE[0], 56, 56), device=device)
    d, bias_d, other_d, pooled_d = map(cydnn.TensorDescriptor.from_array, (x, bias, other, pooled))
    relu, lrn = cydnn.ActivationDescriptor(), cydnn.LRNDescriptor(5, 1e-4, 0.75, 1)
    pool, total = cydnn.PoolingDescriptor(3, 1, 2), cydnn.ReduceTensorDescriptor("add")

    yield Case("add", 3, lambda: ops.add(x, dy, out=y), lambda: torch.add(x, dy, out=y))
    yield Case("relu", 2, lambda: ops.relu(x, out=y), x.relu, lambda: relu.forward(handle, d, x, d, y))
    for name in "sigmoid", "tanh", "silu", "gelu":
        ours, theirs = getattr(ops, name), getattr(F, name)
        yield Case(name, 2, lambda f=ours: f(x, out=y), lambda f=theirs: f(x))
    yield Case(
        "gelu, backward", 3, lambda: ops.gelu_backward(dy, x, out=y), lambda: aten.gelu_backward(dy, x)
    )
    step = torch.ones((), device=device)
    flags = {"lr": 1e-9, "weight_decay": 0.0, "maximize": False}
    yield Case(
        "SGD with momentum",
        5,
        lambda: ops.sgd_step(y, dy, m, lr=1e-9, momentum=0.5),
        lambda: torch._fused_sgd_(
            [y], [dy], [m], momentum=0.5, dampening=0.0, nesterov=False, is_first_step=False, **flags
        ),
    )
    yield Case(
        "Adam",
        7,
        lambda: ops.adam_step(y, dy, m, v, 1, lr=1e-9),
        lambda: torch._fused_adam_(
            [y], [dy], [m], [v], [], [step], beta1=0.9, beta2=0.999, eps=1e-8, amsgrad=False, **flags
        ),
    )
    yield Case(
        "bias add",
        2,
        lambda: ops.add(y, bias, out=y),
        lambda: y.add_(bias),
        lambda: handle.add_tensor(bias_d, bias, d, y),
    )
    statistics = torch.ones(4, 256, device=device).unbind()
    bn_d = handle.batch_norm_descriptor(d)
    yield Case(
        "batch norm in inference",
        2,
        lambda: functional.batch_norm(x, *statistics, out=y),
        lambda: F.batch_norm(x, *statistics),
        lambda: capi.cudnnBatchNormalizationForwardInference(
            handle, capi.CUDNN_BATCHNORM_SPATIAL, 1.0, 0.0, d, x, d, y, bn_d, *statistics, 1e-5
        ),
    )
    yield Case(
        "bias gradient",
        1,
        lambda: ops.sum(x, (0, 2, 3)),
        lambda: x.sum((0, 2, 3)),
        lambda: cydnn.capi.cudnnConvolutionBackwardBias(handle, 1, d, x, 0, bias_d, bias),
    )
    for axes in (0, 1, 2, 3), (0,), (1,), (2,), (3,), (2, 3), (1, 2, 3):
        sums = array([1 if axis in axes else size for axis, size in enumerate(SHAPE)])
        sums_d = cydnn.TensorDescriptor.from_array(sums)
        yield Case(
            "sum over " + "".join("NCHW"[axis] for axis in axes),
            1 + sums.numel() / x.numel(),
            lambda a=axes: ops.sum(x, a),
            lambda a=axes: x.sum(a),
            lambda to=(sums_d, sums): total.forward(handle, d, x, *to),
        )

    axes, rows = ((2, 3), x) if format == "NCHW" else ((1,), x.permute(0, 2, 3, 1))
    scale, shift = torch.ones(2, *(SHAPE[axis] for axis in axes), dtype=x.dtype, device=device)
    yield Case(
        "layer norm, innermost axes",
        2,
        lambda: ops.layer_norm(x, scale, shift, axis=axes, out=y),
        lambda: F.layer_norm(rows, scale.shape, scale, shift),
    )
    with_labels = 1 + labels.nbytes / x.nbytes
    yield Case(
        "cross-entropy over C",
        with_labels,
        lambda: ops.cross_entropy(x, labels),
        lambda: F.cross_entropy(x, labels),
    )
    yield Case(
        "cross-entropy, backward",
        1 + with_labels,
        lambda: ops.cross_entropy_backward(1.0, x, labels, out=y),
        None,
    )
    yield Case(
        "to the other format",
        2,
        lambda: ops.copy(x, out=other),
        lambda: other.copy_(x),
        lambda: handle.transform_tensor(d, x, other_d, other),
    )
    yield Case(
        "LRN of 5",
        2,
        lambda: ops.local_response_norm(x, 5, out=y),
        lambda: F.local_response_norm(x, 5),
        lambda: lrn.forward(handle, d, x, d, y),
    )
    yield Case(
        "LRN, backward",
        3,
        lambda: ops.local_response_norm_backward(dy, x, 5, out=y),
        None,
        lambda: lrn.backward(handle, d, m, d, dy, d, x, d, y),
    )
    window = [3, 3], [2, 2], [1, 1], [1, 1], False
    pooled, indices = aten.max_pool2d_with_indices(x, *window) if device == "cuda" else (pooled, None)
    yield Case(
        "max pool 3x3/2, backward",
        2.25,
        lambda: ops.max_pool_backward(dpooled, x, 3, 2, 1, out=y),
        lambda: aten.max_pool2d_with_indices_backward(dpooled, x, *window, indices),
        lambda: pool.backward(handle, pooled_d, pooled, pooled_d, dpooled, d, x, d, y),
    )


def rates(dtype, format):
    source = torch.ones(SHAPE, dtype=getattr(torch, dtype), device="cuda")
    stream, copy = torch.cuda.Stream(), copy_seconds(source) / 2
    size, rate = "x".join(map(str, SHAPE)), source.nbytes / copy / 1e12
    columns = "cydnn", "PyTorch", "cuDNN"
    heading(f"{size}, {dtype} {format}, in % of the copy rate of {rate:.2f} TB/s", columns)
    for case in cases(dtype, format, cydnn.Handle(stream=stream)):
        torch.cuda.synchronize()
        replays = {}
        for name, work in zip(columns, (case.ours, case.pytorch, case.legacy), strict=True):
            with suppress(cydnn.NotSupportedError):
                replays |= {name: replayer(work, stream, 2)} if work else {}
        shares = {name: 100 * case.arrays * copy / time for name, time in medians(replays, 5).items()}
        cells = (f"{shares[name]:.0f}" if name in shares else "" for name in columns)
        row(case.name, *cells)


def host_time():
    heading("Host time of a small map, with its allocation")

    def calls(function, array):
        timer = timeit.Timer("f(a, a)", "f, a = names", globals={"names": (function, array)})
        return lambda: timer.timeit(100) / 100

    theirs = torch.zeros(1024, device="cuda")
    contenders = {
        "ops.add, DeviceArray": calls(ops.add, cydnn.zeros(1024)),
        "ops.add, PyTorch's arrays": calls(ops.add, theirs),
        "torch.add": calls(torch.add, theirs),
    }
    times = medians(contenders, 200)
    for name, seconds in times.items():
        report(name, 1e6 * seconds, unit="µs")
    report("ops.add over torch.add", times["ops.add, DeviceArray"] / times["torch.add"])


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    host_time()
    rates("float32", "NCHW")
    rates("float16", "NHWC")

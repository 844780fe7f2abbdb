"""Work that is repeated in a child process, and how much memory each repetition leaves behind."""

import ctypes
import gc
import itertools
import json
import mmap
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import cydnn
from cydnn import blas, capi, ops
from cydnn import functional as F
from cydnn.runtime import memory
from support.convolutions import Case

ROUNDS = 4


class _Heap(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = [("figures", ctypes.c_size_t * 10)]


_mallinfo = ctypes.CDLL(None).mallinfo2
_mallinfo.restype = _Heap


def _memory():
    gc.collect()
    sys._clear_type_cache()
    cydnn.release_memory()
    heap, (used, reserved) = _mallinfo().figures, cydnn.memory_usage()[:2]
    return {
        "objects": sys.getallocatedblocks(),
        "heap": heap[4] + heap[7],  # in use, mapped or not: a leak shows here long before in RSS
        "resident": int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE,
        "pool used": used if cydnn.get_device() == "cpu" else memory.pool_bytes(0, "USED"),
        "pool reserved": reserved,
    }


def _growth(work):
    """The least that each figure grows in a round after the first. Only a leak grows in them all."""
    after = []
    for _ in range(ROUNDS):
        work()
        after.append(_memory())
    return {name: min(b[name] - a[name] for a, b in itertools.pairwise(after)) for name in after[0]}


def report(works):
    """Print the growth of each (count, work), and how many steps there were in all."""
    gc.freeze()  # so that collections are quick
    growths = {name: _growth(work) for name, (_, work) in works.items()}
    print(json.dumps([ROUNDS * sum(count for count, _ in works.values()), growths]))


def makers():
    """Each kind of object: how many a round makes, and how. The slow ones get fewer."""
    handle, side, case = cydnn.Handle(), cydnn.Stream(), Case()
    array, dropout = cydnn.zeros(64), cydnn.DropoutDescriptor(0.25, handle=handle)
    blas.dot(array, array)
    y, slow = case.run(handle), 40 if handle.device == "cpu" else 4

    def used_handle():
        new = cydnn.Handle(stream=cydnn.Stream())
        case.run(new, inputs=[each.copy() for each in case.inputs()], out=y)
        return new

    def default_handle_of_a_thread():
        thread = threading.Thread(target=lambda: blas.dot(array, array))
        thread.start()
        thread.join()

    def refused():
        with suppress(cydnn.Error):
            cydnn.TensorDescriptor((32, 256, 512, 512))

    def closed():
        with cydnn.empty(100) as new:
            return new

    def graph():
        with handle.capture() as new:
            case.run(handle, out=y)
        new.launch()
        return new

    def raw(create, *arguments):
        return 40_000, partial(create, *arguments)

    def described(count, cls, *arguments, **settings):
        return {cls.__name__: (count, partial(cls, *arguments, **settings))}

    return {
        **described(1_500, cydnn.ActivationDescriptor),
        **described(1_000, cydnn.AttnDescriptor, 4, 32, max_length=16, max_batch=8),
        **described(1_500, cydnn.ConvolutionDescriptor, 1, 2),
        **described(1_500, cydnn.CTCLossDescriptor),
        **described(slow, cydnn.DropoutDescriptor, 0.5, handle=handle),
        **described(1_500, cydnn.FilterDescriptor, (4, 3, 3, 3)),
        **described(1_500, cydnn.LRNDescriptor),
        **described(1_500, cydnn.OpTensorDescriptor),
        **described(1_500, cydnn.PoolingDescriptor),
        **described(1_500, cydnn.ReduceTensorDescriptor),
        **described(300, cydnn.RNNDescriptor, "lstm", 8, 16, 2, dropout=dropout),
        **described(500, cydnn.RNNDataDescriptor, [5, 2, 4], 8),
        **described(1_500, cydnn.SDPADescriptor, True),
        **described(1_000, cydnn.SeqDataDescriptor, (10, 2, 1, 32), lengths=(10, 7)),
        **described(1_500, cydnn.SpatialTransformerDescriptor, (2, 3, 4, 5)),
        **described(1_500, cydnn.TensorDescriptor, (2, 3, 4, 5)),
        **described(1_500, cydnn.TensorTransformDescriptor, "NHWC"),
        **described(60_000, cydnn.Event),
        **described(5_000, cydnn.Stream),
        **described(slow, cydnn.BlasHandle),
        "unset tensor": raw(capi.cudnnCreateTensorDescriptor),
        "unset dropout": raw(capi.cudnnCreateDropoutDescriptor),
        "backend": raw(capi.cudnnBackendCreateDescriptor, capi.CUDNN_BACKEND_TENSOR_DESCRIPTOR),
        "refused descriptor": (300, refused),
        "array": (10_000, partial(cydnn.empty, 100)),
        "array on a side stream": (10_000, partial(cydnn.empty, 100, stream=side)),
        # An array remembers its readers, up to a limit that each round passes.
        "reading stream": (200, lambda: array.copy(stream=cydnn.Stream())),
        "closed array": (2_000, closed),
        "view": (2_000, lambda: array[1:]),
        "lent array": (2_000, lambda: cydnn.empty(100).__dlpack__(max_version=(1, 0))),
        "pinned array": (slow, partial(cydnn.empty_pinned, 1 << 20)),
        "recorded event": (20_000, side.record),
        "workspace": (1_000, lambda: cydnn.Workspace().get(1000)),
        "used handle": (slow, used_handle),
        "default handle": (slow, default_handle_of_a_thread),
        **({} if handle.device == "cpu" else {"graph": (50, graph)}),
    }


def cycles():
    """Make and drop each kind of object."""

    def repeat(count, make):
        for _ in range(count):
            make()

    return {name: (count, partial(repeat, count, make)) for name, (count, make) in makers().items()}


def calls():
    """Call each layer of the package on more shapes than it keeps anything for.

    Some caches are emptied when they are full. With twice their room in shapes, every round leaves
    them equally full.
    """
    handle = cydnn.Handle(stream=cydnn.Stream())
    handle.max_plans = 8  # cuDNN takes milliseconds for each

    def convolution(batch):
        case = Case((batch, 8, 9, 7))
        return partial(case.run, handle, out=case.y_desc.empty())

    def on_arrays(function, *shapes):
        return partial(function, *(cydnn.empty(shape, stream=handle.stream) for shape in shapes))

    def sweep(repeats, prepare, *sizes):
        shapes = list(itertools.product(*(range(1, size + 1) for size in sizes)))

        def work():
            for shape in shapes:
                call = prepare(*shape)
                for _ in range(repeats):
                    call()

        return repeats * len(shapes), work

    products = (8, 8, 8) if handle.device == "cpu" else (32, 16, 16)  # NumPy's side is slow
    softmax = partial(F.softmax, dim=1, handle=handle)
    add, matmul = partial(ops.add, handle=handle), partial(blas.matmul, handle=handle)
    return {
        "blas": sweep(1, lambda m, k, n: on_arrays(matmul, (m, k), (k, n)), *products),
        "convolution": sweep(32, convolution, 16),
        "functional": sweep(4, lambda n, c: on_arrays(softmax, (n, c)), 32, 32),
        "ops": sweep(10, lambda n, c: on_arrays(add, (n, c, 4), (n, c, 4)), 64, 32),
    }

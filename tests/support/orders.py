"""Programs on several streams, which assert on the order that the fake driver saw."""

import itertools
from types import SimpleNamespace

import numpy as np

import cydnn
from cydnn._kernels import entries
from cydnn.capi import *
from support.fake_driver import calls, log


def new_handles(count):
    return [cydnn.Handle(stream=cydnn.Stream()) for _ in range(count)]


def described(shape, strides):
    descriptor = cudnnCreateTensorDescriptor()
    cudnnSetTensor4dDescriptorEx(descriptor, CUDNN_DATA_FLOAT, *shape, *strides)
    return descriptor


def kernel(handle, array, write):
    """Launch a kernel of one pointer, which needs no compiler."""
    entry = entries.Entry(1, [SimpleNamespace(size=8, is_pointer=True, is_const=not write, kind="?")])
    loaded = SimpleNamespace(source="", name="touch", _loaded={(0, "", "touch"): entry})
    entries.launch(loaded, 1, 1, (array,), 0, handle, None)
    return log["kernel"][-1]


def are_concurrent(works):
    return not any(a.follows(b) for a, b in itertools.permutations(works, 2))


def grouped_convolution(channels_last, size):
    """As in Caffe: a handle for each group, and each buffer cut by pointer arithmetic."""
    handles = new_handles(3)
    strides, offset = ((150, 1, 30, 6), 2) if channels_last else ((150, 25, 5, 1), 50)
    group, filters = described((4, 2, 5, 5), strides), cydnn.FilterDescriptor((2, 2, 1, 1))
    conv = cydnn.ConvolutionDescriptor()
    x, y, w = (cudaMalloc(4 * count, "float32") for count in (600, 600, 12))
    base = cudaMalloc(3 * size + 1, "uint8")
    for _ in range(3):
        cudaMemset(x, 0, 2400)
        for g, handle in enumerate(handles):
            inputs = group, x + g * offset, filters, w + g * 4
            workspace = base + g * size, size
            cudnnConvolutionForward(handle, 1, *inputs, conv, 0, *workspace, 0, group, y + g * offset)
        cudaMemcpy(np.empty(600, "float32"), y, 2400, cudaMemcpyDeviceToHost)
        groups = log["convolution"][-3:]
        assert are_concurrent(groups)
        assert all(work.follows(log["set"][-1]) and log["copy"][-1].follows(work) for work in groups)
        for g, work in enumerate(groups):
            given, used = base.ptr + g * size, work.arguments[7]
            assert used == given if given % 16 == 0 or not size else used % 16 == 0


def halves_never_wait_again():
    handles, array = new_handles(2), cydnn.empty((2, 20, 8))
    for turn in range(3):
        before = calls["wait"]
        for half, handle in enumerate(handles):
            for row in range(20):
                kernel(handle, array[half, row], True)
        assert calls["wait"] - before == (0 if turn else 2)  # for the allocation


def readers_wait_once():
    (writer, reader), array = new_handles(2), cydnn.empty((20, 8))
    written = kernel(writer, array, True)
    assert kernel(reader, array[0], False).follows(written)
    later = kernel(writer, array, False)
    assert not any(kernel(reader, array[row], False).follows(later) for row in range(20))


def a_kernel_may_touch_all_that_a_pointer_points_into():
    (first, second), pointer = new_handles(2), cudaMalloc(64, "float32")
    low = kernel(first, pointer[:8], True)
    assert not kernel(second, pointer[8:], True).follows(low)
    assert kernel(second, pointer + 8, True).follows(low)


def copies_and_cublas_order_their_extents():
    streams, pointer = [cydnn.Stream() for _ in range(3)], cudaMalloc(4 * 30, "float32")
    handles = [cublasCreate() for _ in streams]
    for at, stream in enumerate(streams):
        cublasSetStream(handles[at], stream)
        cudaMemsetAsync(pointer + 10 * at, 0, 40, stream)
    assert are_concurrent(log["set"][-3:])
    for at in 0, 1:
        cublasSscal(handles[at], 10, 2, pointer + 10 * at, 1)
    assert are_concurrent(log["scale"][-2:])
    cublasSscal(handles[2], 11, 2, pointer + 19, 1)
    assert [log["scale"][-1].follows(work) for work in log["scale"][-3:-1]] == [False, True]


def random_work(seed, stream_count):
    """Any two uses of one element, of which one writes, are in order. Freeing follows them all."""
    rng, handles = np.random.default_rng(seed), new_handles(stream_count)
    shape = 3, 4, 5, 1 << 11  # too large to be kept as a spare
    array, history = cydnn.empty(shape), []
    for _ in range(400):
        bounds = [sorted(rng.choice(size + 1, 2, replace=False)) for size in (3, 4, 5, 6)]
        index = tuple(slice(low, high, rng.integers(1, 3)) for low, high in bounds)
        write, handle = bool(rng.integers(2)), handles[rng.integers(stream_count)]
        touched = np.zeros((3, 4, 5, 6), bool)
        touched[index] = True
        view = array[index]
        if rng.integers(2):
            turned = view[:: rng.choice([1, -1]), :, :: rng.choice([1, -1])].transpose(
                rng.permutation(4)
            )
            work = kernel(handle, turned, write)
        else:
            descriptor, spare = described(view.shape, view.strides), 1 << 30
            source, target = (spare, view.as_pointer()) if write else (view.as_pointer(), spare)
            cudnnAddTensor(handle, 1, descriptor, source, 1, descriptor, target)
            work = log["add"][-1]
        for earlier, earlier_touched, earlier_write in history:
            if (write or earlier_write) and not work.follows(earlier):
                assert not (touched & earlier_touched).any()
        history.append((work, touched, write))
    cudaFree(array)
    freed = log["free"][-1]
    assert freed.arguments == (array.ptr,) and all(freed.follows(work) for work, _, _ in history)


def freeing_follows_every_part(count):
    handles, pointer = new_handles(count), cudaMalloc(1 << 20, "float32")
    works = [kernel(handle, pointer[at : at + 1], at % 2 == 0) for at, handle in enumerate(handles)]
    assert are_concurrent(works[:100])
    cudaFree(pointer)
    assert all(log["free"][-1].follows(work) for work in works)

"""The checks that every call shares, seen through the convolution."""

import sys
import threading
import time
from contextlib import suppress

import numpy as np
import pytest

import cydnn
from cydnn._calls.call import Call
from cydnn.capi import *
from support import assert_close, poisoned
from support.convolutions import Case


@pytest.fixture
def case(device):
    return Case(padding=1)


@pytest.fixture
def forward(handle, case):
    """cudnnConvolutionForward with some arguments changed."""

    def call(**changes):
        (x, w), algo = case.inputs(), CUDNN_CONVOLUTION_FWD_ALGO_FFT
        query = case.x_desc, case.w_desc, case.conv, case.y_desc, algo
        size = cudnnGetConvolutionForwardWorkspaceSize(handle, *query)
        arguments = {
            "handle": handle, "alpha": 1, "xDesc": case.x_desc, "x": x, "wDesc": case.w_desc, "w": w,
            "convDesc": case.conv, "algo": algo, "workSpace": cydnn.empty(size, "uint8"),
            "workSpaceSizeInBytes": size, "beta": 0, "yDesc": case.y_desc, "y": poisoned(case.y_desc),
        } | changes  # fmt: skip
        cudnnConvolutionForward(**arguments)
        return arguments["y"]

    return call


def closed(thing):
    thing.close()
    return thing


Y = (2, 16, 9, 7)
MISTAKES = {
    "short output": ("y", lambda: cydnn.empty(1008), ValueError, "has 4032 bytes.*needs 8064"),
    "other float": ("y", lambda: cydnn.empty(Y, "float64"), TypeError, "float64, and .* float32"),
    "other layout": ("y", lambda: cydnn.empty(Y, format="NHWC"), ValueError, r"\(NHWC\).*\(NCHW\)"),
    "gaps": ("y", lambda: cydnn.empty(8064)[::2], ValueError, "not one dense block"),
    "odd address": ("y", lambda: cydnn.empty(9000, "uint8")[1:], ValueError, "multiple of 4 bytes"),
    "host array": ("x", lambda: np.zeros((2, 8, 9, 7), "float32"), TypeError, "to_device"),
    "no array": ("x", lambda: None, TypeError, "not NULL"),
    "freed array": ("y", lambda: closed(cydnn.empty(Y)), ValueError, "freed"),
    "short workspace": ("workSpace", lambda: cydnn.empty(16, "uint8"), ValueError, "has 16 bytes"),
    "no workspace": ("workSpace", lambda: None, ValueError, "is NULL"),
    "negative size": ("workSpaceSizeInBytes", lambda: -1, OverflowError, "-1 does not fit"),
    "wrong kind": ("xDesc", lambda: cydnn.FilterDescriptor(Y), TypeError, "not FilterDescriptor"),
    "unset": ("xDesc", cydnn.TensorDescriptor, ValueError, "not set"),
    "closed": ("xDesc", lambda: closed(cydnn.TensorDescriptor(Y)), ValueError, "closed"),
    "closed handle": ("handle", lambda: closed(cydnn.Handle()), ValueError, "closed"),
    "no handle": ("handle", lambda: None, TypeError, "expected a Handle"),
    "other enum": ("algo", lambda: CUDNN_CONVOLUTION_BWD_DATA_ALGO_1, TypeError, "BwdDataAlgo_t"),
    "wrapping int": ("algo", lambda: 1 << 32, OverflowError, "does not fit"),
    "text": ("alpha", lambda: "1", TypeError, "expected a number"),
    "huge scalar": ("alpha", lambda: 1e300, OverflowError, "C float"),
}  # fmt: skip


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_names_the_function_the_argument_and_the_cause(forward, case, mistake):
    name, make, builtin, words = MISTAKES[mistake]
    with pytest.raises(builtin, match=f"cudnnConvolutionForward: {name}: .*{words}") as caught:
        forward(**{name: make()})
    assert isinstance(caught.value, cydnn.Error)
    assert_close(forward(), case.expected())


LEGAL = {
    "flat": lambda: cydnn.empty(2016),
    "bytes": lambda: cydnn.empty(8064, "uint8"),
    "larger": lambda: cydnn.empty((3, 16, 9, 7)),
    "offset": lambda: cydnn.empty(3000)[4:],
}


@pytest.mark.parametrize("kind", LEGAL)
def test_legal_c_stays_legal(forward, case, kind):
    y = forward(y=LEGAL[kind]())
    assert_close(y.reshape(-1).view("float32")[:2016].reshape(Y), case.expected())


def test_a_plain_int_is_a_pointer(forward, case):
    y = poisoned(case.y_desc)
    forward(y=y.ptr, algo=int(CUDNN_CONVOLUTION_FWD_ALGO_FFT), alpha=np.float32(1))
    assert_close(y, case.expected())


def test_an_array_in_memory_order_passes_for_nhwc(handle):
    case = Case(format="NHWC", padding=1)
    y = case.run(handle, out=cydnn.empty((2, 9, 7, 16)))
    assert_close(y.transpose(0, 3, 1, 2), case.expected())


def test_an_output_cannot_be_its_own_input(handle):
    case = Case((2, 8, 9, 7), (8, 8, 3, 3), padding=1)
    with pytest.raises(cydnn.ArgumentError, match="y: is the same memory as x"):
        case.run(handle, out=case.inputs()[0])


@pytest.mark.gpu
def test_an_array_of_another_device_is_refused(gpu_handle):
    case = Case()
    with pytest.raises(cydnn.ArgumentError, match="host memory, and the call runs on GPU 0"):
        case.run(gpu_handle, out=case.y_desc.empty(device="cpu"))


def test_a_failed_setter_leaves_the_descriptor_unset():
    descriptor = cydnn.TensorDescriptor((1, 2, 3, 4))
    with pytest.raises(cydnn.BadParamError, match="no empty tensors"):
        cudnnSetTensor4dDescriptor(descriptor, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, 1, 0, 3, 4)
    assert not descriptor.is_set


def test_an_error_never_carries_an_older_errors_text():
    descriptor = cudnnCreateTensorDescriptor()
    with pytest.raises(cydnn.BadParamError, match="cuDNN says") as first:
        cudnnSetTensor4dDescriptor(descriptor, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, -1, 1, 1, 1)
    text = cudnnGetLastErrorString()
    assert text.split("\n")[0] in str(first.value)
    assert text and not cudnnGetLastErrorString()
    with pytest.raises(cydnn.NotSupportedError) as second:
        cudnnSetTensor4dDescriptor(descriptor, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, 32, 256, 512, 512)
    assert text.strip() not in str(second.value)


def in_threads(*jobs):
    errors = []

    def guarded(job):
        try:
            job()
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=guarded, args=(job,)) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert errors == []


def test_threads_that_share_a_handle_take_turns(handle):
    def job(case):
        for _ in range(20):
            assert_close(case.run(handle), case.expected())

    in_threads(*(lambda n=n: job(Case((n, 8, 9, 7))) for n in range(1, 5)))


def test_threads_that_set_and_use_one_descriptor_raise_or_get_a_right_result(handle, case):
    x_desc, expected, right = case.x_desc, case.expected(), []

    def setter():
        for turn in range(2000):
            with suppress(cydnn.StateError):
                x_desc.set((200 if turn % 2 == 0 else 2, 8, 9, 7))
        while x_desc.shape[0] != 2:
            with suppress(cydnn.StateError):
                x_desc.set((2, 8, 9, 7))

    def user():
        while len(right) < 30:
            with suppress(cydnn.StateError, cydnn.ArgumentError):
                right.append(case.run(handle))

    in_threads(setter, user, user)
    for y in right:
        assert_close(y, expected)


def test_negative_strides_take_only_an_array_that_has_them(handle, case):
    case.y_desc = cydnn.TensorDescriptor(Y, strides=(1008, -63, 7, 1))
    with pytest.raises(cydnn.ArgumentError, match="y: .*negative strides"):
        case.run(handle, out=cydnn.empty(2016))
    assert_close(case.run(handle, out=cydnn.empty(Y)[:, ::-1]), case.expected())


def test_memory_that_overlaps_in_part_is_refused(handle, forward, case):
    memory = cydnn.zeros(1 << 22)
    for name, other in ("y", "x"), ("workSpace", "x"):
        with pytest.raises(cydnn.ArgumentError, match=f"{name}: is the same memory as x"):
            forward(**{name: memory[4:], other: memory})
    with pytest.raises(cydnn.ArgumentError, match="y: .*elements overlap"):
        forward(yDesc=cydnn.TensorDescriptor(Y, strides=(1, 1, 1, 1)), y=memory)
    x = memory[:1008].copy_from(case.inputs()[0].ravel())
    assert_close(forward(x=x, y=memory[1008:3024]).reshape(Y), case.expected())


def test_sizes_that_would_wrap_inside_cudnn_are_refused():
    with pytest.raises(cydnn.NotSupportedError, match="at most 2147483647"):
        cudnnSetFilter4dDescriptor(cudnnCreateFilterDescriptor(), 0, 0, *[65536] * 4)
    conv = cydnn.ConvolutionDescriptor(dilation=(1 << 31) - 1)
    x, w = cydnn.TensorDescriptor((1, 1, 4, 4)), cydnn.FilterDescriptor((1, 1, 3, 3))
    with pytest.raises(cydnn.RangeError, match="dilation"):
        cudnnGetConvolution2dForwardOutputDim(conv, x, w)


def test_a_reader_never_leaves_stale_contents_behind():
    tensor, done, stale = cydnn.TensorDescriptor((1, 1, 1, 1)), threading.Event(), []

    def reader():
        while not done.is_set():
            with suppress(cydnn.StateError):
                assert tensor.shape

    def setter():
        for n in range(1, 3000):
            with suppress(cydnn.StateError):
                cudnnSetTensor4dDescriptor(tensor, 0, 0, n, 1, 1, 1)
                time.sleep(1e-5)
                stale.extend([n] * (tensor.shape[0] != n))
        done.set()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        in_threads(reader, setter)
    finally:
        sys.setswitchinterval(interval)
    assert stale == []


def test_a_call_is_small_enough_for_mallocs_fast_path():
    assert Call.__basicsize__ <= 1032

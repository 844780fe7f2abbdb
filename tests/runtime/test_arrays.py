import gc
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cydnn
from support import FLOATS, run_script, stall

pytestmark = pytest.mark.usefixtures("device")
VALUES = np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5)


@pytest.mark.parametrize("format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("dtype", [*FLOATS, "int8", "int64", "uint8"])
def test_values_come_back_as_they_went(dtype, format, device):
    array = cydnn.to_device(VALUES.astype(np.int32), dtype, format=format)
    assert (array.shape, str(array.dtype), array.format) == (VALUES.shape, dtype, format)
    assert array.device == device
    assert_array_equal(array.to_host().astype(np.float32), VALUES)


def test_nhwc_puts_channels_last_in_memory():
    flat = cydnn.to_device(VALUES, format="NHWC").ravel()
    assert_array_equal(flat.to_host(), VALUES.transpose(0, 2, 3, 1).ravel())


VIEWS = [
    lambda a: a[1],
    lambda a: a[:, ::2, 1:, ::-2],
    lambda a: a[..., None, 3],
    lambda a: a[1, 2, 3, 4, ...],
    lambda a: a[:, 3:],
    lambda a: a.reshape(-1)[7:],
    lambda a: a.transpose(3, 0, 2, 1)[1:],
]


@pytest.mark.parametrize("view", VIEWS)
def test_views_read_and_write_what_numpys_do(view):
    array, expected = cydnn.to_device(VALUES), VALUES.copy()
    assert_array_equal(view(array).to_host(), view(expected))
    assert_array_equal(view(array).copy().to_host(), view(expected))
    view(array).fill(-1)
    view(expected)[...] = -1
    assert_array_equal(array.to_host(), expected)
    view(array).copy_from(view(VALUES) * 2)
    view(expected)[...] = view(VALUES) * 2
    assert_array_equal(array.to_host(), expected)


def test_a_flat_slice_is_pointer_arithmetic():
    array = cydnn.to_device(VALUES)
    assert array.reshape(-1)[5:].ptr == array.ptr + 20
    assert_array_equal(array.view("uint8").to_host(), VALUES.view(np.uint8))


@pytest.mark.parametrize("dtype", [*FLOATS, "int8", "int64"])
def test_fill_writes_a_number_in_the_arrays_type(dtype):
    assert_array_equal(cydnn.empty(1001, dtype).fill(-3).to_host().astype(float), -3)
    assert_array_equal(cydnn.zeros(1001, dtype).to_host().astype(float), 0)


def test_overlapping_copy_reads_before_it_writes():
    array = cydnn.to_device(np.arange(100_000))
    array[1:].copy_from(array[:-1])
    assert_array_equal(array.to_host()[1:], np.arange(99_999))


@pytest.mark.parametrize(
    ("action", "builtin", "words"),
    [
        (lambda: cydnn.empty((2, -1)), ValueError, "negative"),
        (lambda: cydnn.empty(2.5), TypeError, "shape"),
        (lambda: cydnn.empty((1,) * 9), ValueError, "limit is 8"),
        (lambda: cydnn.empty(2, "float"), TypeError, "float32"),
        (lambda: cydnn.empty(2, format="CHWN"), ValueError, "NHWC"),
        (lambda: cydnn.empty((1 << 40, 1 << 40)), ValueError, "more elements"),
        (lambda: cydnn.empty(1 << 50, "uint8"), MemoryError, "1,125,899,906,842,624 bytes"),
        (lambda: cydnn.empty(2, device="tpu"), ValueError, "'cpu'"),
        (lambda: cydnn.empty(2)[2], IndexError, "out of bounds"),
        (lambda: cydnn.empty(2)[[0]], TypeError, "ints and slices"),
        (lambda: cydnn.empty((2, 3)).transpose().reshape(-1), ValueError, "ravel"),
        (lambda: cydnn.empty(9, "uint8")[1:].view("float32"), ValueError, "aligned"),
        (lambda: cydnn.empty(2, "int8").fill(300), ValueError, "does not fit int8"),
        (lambda: cydnn.empty(2, "float16").fill(1e6), ValueError, "does not fit float16"),
        (lambda: cydnn.empty(2).copy_from(np.zeros(3)), ValueError, r"\(3,\) into \(2,\)"),
        (lambda: cydnn.empty(2, "int32").copy_from([0.5, 1]), TypeError, "lose values"),
        (lambda: cydnn.to_device(np.array(["a"])), TypeError, "element type"),
        (lambda: cydnn.empty(2).fill(1j), TypeError, "complex"),
        (lambda: cydnn.empty(2)[::-1].__dlpack__(), BufferError, "reversed"),
        (lambda: cydnn.empty_pinned(1 << 50, "uint8", device="cpu"), MemoryError, "host memory"),
        (lambda: np.asarray(cydnn.empty(2)), TypeError, "to_host"),
        (lambda: pickle.dumps(cydnn.empty(2)), TypeError, "to_host"),
    ],
)
def test_bad_input_names_its_cause(action, builtin, words):
    with pytest.raises(builtin, match=words) as caught:
        action()
    assert isinstance(caught.value, cydnn.Error)


def test_a_closed_array_and_its_views_are_refused():
    with cydnn.zeros(8) as array:
        view = array[2:]
    with pytest.raises(cydnn.StateError, match="freed"):
        view.to_host()


def test_a_view_keeps_its_memory():
    view = cydnn.to_device(VALUES)[1]
    gc.collect()
    cydnn.zeros(VALUES.shape)
    assert_array_equal(view.to_host(), VALUES[1])


def test_pinned_copies_can_be_left_to_the_stream():
    stream = cydnn.Stream()
    source, target = cydnn.empty_pinned(VALUES.shape), cydnn.empty_pinned(VALUES.shape)
    source[...] = VALUES
    array = cydnn.empty(VALUES.shape, stream=stream).copy_from(source, blocking=False)
    del source
    array.to_host(out=target, blocking=False)
    stream.synchronize()
    assert_array_equal(target, VALUES)


def test_a_read_on_another_stream_waits_for_the_write(device):
    first, second = cydnn.Stream(), cydnn.Stream()
    array = cydnn.zeros(1000, stream=first)
    if device != "cpu":
        stall(first)
    array.fill(7, stream=first)
    assert_array_equal(array.to_host(stream=second), 7)


def test_memory_is_not_reused_while_another_stream_reads_it(device):
    home, reader = cydnn.Stream(), cydnn.Stream()
    array, copy = cydnn.empty(1 << 20, stream=home).fill(7), cydnn.empty(1 << 20, stream=reader)
    if device != "cpu":
        stall(reader)
    copy.copy_from(array, stream=reader)
    del array
    for _ in range(3):
        cydnn.zeros(1 << 20, stream=home)
    assert_array_equal(copy.to_host(), 7)


def test_events_time_a_stream():
    stream = cydnn.Stream()
    start = cydnn.Event().record(stream)
    cydnn.zeros(1 << 22, stream=stream)
    stop = cydnn.Event().record(stream)
    assert stop.seconds_since(start) > 0
    assert stop.done
    with pytest.raises(cydnn.StateError, match="timing"):
        stream.record().seconds_since(start)


def test_dropped_arrays_go_back_to_the_pool():
    cydnn.release_memory()
    used = cydnn.memory_usage().used
    for _ in range(50):
        cydnn.zeros(1 << 20)
    cydnn.release_memory()
    assert cydnn.memory_usage().used <= used


def test_an_array_outlives_the_streams_that_read_it():
    array = cydnn.to_device(VALUES)
    streams = [cydnn.Stream() for _ in range(200)]
    for stream in streams:
        with stream:
            array.copy(stream=stream)
    first = weakref.ref(streams[0])
    del streams, stream
    assert first() is None
    assert_array_equal(array.to_host(), VALUES)


@pytest.mark.gpu
def test_small_blocks_are_reused_on_the_default_stream_and_not_counted_or_kept():
    code = """
        import cydnn
        side, address = cydnn.Stream(), cydnn.empty(1000).ptr
        print(cydnn.memory_usage()[0], cydnn.empty(1000, stream=side).ptr == address)
        arrays = [cydnn.empty(1000).fill(n) for n in range(3)]
        print(arrays[0].ptr == address, [int(array.to_host()[-1]) for array in arrays])
        del arrays
        for size in range(1, 500):
            cydnn.empty(size)
        cydnn.release_memory()
        print(cydnn.runtime.memory.pool_bytes(0, "USED"))
    """
    assert run_script(code).splitlines() == ["0 False", "True [0, 1, 2]", "0"]


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool"])
@pytest.mark.parametrize("value", [0, 1])
def test_one_element_has_the_truth_and_the_equality_of_its_value(shape, dtype, value):
    array = cydnn.empty(shape, dtype).fill(value)
    assert bool(array) is bool(value)
    for number in 0, 1, 1.0, 0.5, True, np.float32(1):
        assert (array == number, array != number) == (value == number, value != number)


def test_a_larger_array_is_true_as_a_buffer_and_does_not_compare_with_a_number():
    assert cydnn.zeros(256, "uint8")
    assert not cydnn.zeros(0, "uint8")
    with pytest.raises(cydnn.ArgumentTypeError, match=r"one element .* \(4,\)"):
        _ = cydnn.zeros(4) == 0


@pytest.mark.parametrize("size", [1, 4])
def test_arrays_are_found_in_lists_and_dicts_by_identity(size):
    a, b = cydnn.zeros(size), cydnn.zeros(size)
    assert [None, "a", b, a].index(a) == 3
    assert a not in [b]
    assert {a: "a", b: "b"}[b] == "b"


def test_a_conversion_that_the_host_has_no_room_for_is_our_error():
    class Enormous:
        def __array__(self, dtype=None, copy=None):
            return np.empty(1 << 60, np.uint8)

    with pytest.raises(cydnn.OutOfMemoryError, match="the host has no room"):
        cydnn.to_device(Enormous())

"""Arrays that are not what their pointers say, DLPack's copies, and arrays lent on side streams."""

import ctypes
import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cydnn
from cydnn import blas, ops
from support import stall

gpu = pytest.mark.gpu
IS_COPIED = 2


@pytest.fixture
def place(device):
    return "cpu" if device == "cpu" else "cuda"


@pytest.fixture(params=["table", "no table"])
def seen(request, torch):
    """Gives a tensor as this PyTorch shows it, or as one without DLPack's exchange table does."""

    class Older(torch.Tensor):
        __dlpack_c_exchange_api__ = None

    return (lambda x: x) if request.param == "table" else (lambda x: x.as_subclass(Older))


def test_a_lazily_negated_tensor_is_refused_until_it_is_resolved(torch, place, seen):
    x = seen(torch.tensor([1 + 2j, 3 - 4j], device=place).conj().imag)
    for call in lambda: ops.relu(x), lambda: ops.relu(cydnn.zeros(2), out=x), lambda: blas.norm(x):
        with pytest.raises(cydnn.ArgumentError, match="resolve_neg"):
            call()
    assert_array_equal(ops.relu(x.resolve_neg()).to_host(), [0, 4])


def test_a_lazily_conjugated_tensor_is_refused_until_it_is_resolved(torch, place, seen):
    x, copy = seen(torch.tensor([1 + 2j], device=place).conj()), cydnn.empty(1, "complex64")
    with pytest.raises(cydnn.ArgumentError, match="resolve_conj"):
        copy.copy_from(x)
    assert_array_equal(copy.copy_from(x.resolve_conj()).to_host(), [1 - 2j])


@pytest.mark.parametrize("offset", [0, 100, 1 << 20])
@pytest.mark.parametrize("kind", ["fake", "freed"])
def test_a_view_with_no_memory_behind_it_is_refused(cpu_handle, torch, kind, offset):
    from torch._subclasses.fake_tensor import FakeTensorMode

    if kind == "fake":
        with FakeTensorMode():
            view = torch.empty(offset + 8)[offset:]
    else:
        view = torch.empty(offset + 8)[offset:]
        view.untyped_storage().resize_(0)
    with pytest.raises(cydnn.ArgumentTypeError, match="no memory behind it"):
        ops.relu(view)


def test_a_view_must_end_within_its_storage(torch, place, seen):
    view = seen(torch.ones(4, 6, device=place)[1:, :5:2])
    view.untyped_storage().resize_(23 * 4)
    assert_array_equal(ops.relu(view).to_host(), np.ones((3, 3)))
    view.untyped_storage().resize_(22 * 4)
    with pytest.raises(cydnn.ArgumentError, match="92 bytes into a storage that has 88"):
        ops.relu(view)
    assert ops.relu(view[:0]).shape == (0, 3)


def test_an_interface_with_no_address_is_refused(device):
    class Nowhere:
        def __init__(self):
            self.__cuda_array_interface__ = {"shape": (4,), "typestr": "<f4", "data": (0, False)}

    with pytest.raises(cydnn.ArgumentTypeError, match="no memory behind it"):
        ops.relu(Nowhere())


def flags_of(capsule):
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return ctypes.c_uint64.from_address(pointer_of(capsule, b"dltensor_versioned") + 24).value


@pytest.mark.parametrize(("copy", "flags"), [(None, 0), (False, 0), (True, IS_COPIED)])
def test_an_export_says_whether_it_is_a_copy(device, torch, copy, flags):
    array = cydnn.zeros(4)
    capsule = array.__dlpack__(max_version=(1, 0), copy=copy)
    assert flags_of(capsule) == flags
    torch.from_dlpack(capsule).fill_(1)
    assert_array_equal(array.to_host(), 0 if copy else 1)


class Producer:
    """A library that is known only by DLPack. This one shares its memory."""

    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, **request):
        return self.array.__dlpack__(**request)


class SharesOnlyOnRequest(Producer):
    def __dlpack__(self, *, copy=None, **request):
        return self.array.__dlpack__(copy=copy is not False, **request)


class Unversioned(Producer):
    def __dlpack__(self, *, stream=None):
        return self.array.__dlpack__(stream=stream)


class FlagsItsCopy(Producer):
    def __dlpack__(self, *, stream=None, max_version=None):
        return self.array.__dlpack__(stream=stream, max_version=max_version, copy=True)


class RefusesToShare(Producer):
    def __dlpack__(self, *, copy=None, **request):
        if copy is False:
            raise BufferError("only a copy can be exported")
        return self.array.copy().__dlpack__(**request)


@pytest.mark.parametrize("producer", [Producer, SharesOnlyOnRequest, Unversioned])
def test_a_write_reaches_a_producer_that_can_share(device, producer):
    out = cydnn.zeros(4)
    ops.negative(cydnn.zeros(4).fill(2), out=producer(out))
    assert_array_equal(out.to_host(), -2)


@pytest.mark.parametrize("producer", [FlagsItsCopy, RefusesToShare])
def test_a_producers_copy_is_read_and_never_written(device, producer):
    values = np.arange(1000, dtype="float32")
    x, y = producer(cydnn.to_device(values)), producer(cydnn.to_device(2 * values))
    assert_array_equal(ops.subtract(y, x).to_host(), values)
    with pytest.raises(cydnn.ArgumentError, match="out: .*lends only a copy"):
        ops.negative(cydnn.zeros(1000), out=x)


@gpu
@pytest.mark.parametrize("wait", ["handle", "device", "event", "to_host"])
def test_an_array_of_an_unknown_stream_is_let_go_at_the_next_wait(gpu_handle, wait):
    x = Producer(cydnn.zeros(4))
    y, alive = ops.negative(x, handle=gpu_handle), weakref.ref(x)
    del x
    gc.collect()
    assert alive() is not None
    waits = {
        "handle": gpu_handle.synchronize,
        "device": cydnn.synchronize,
        "event": gpu_handle.stream.record().synchronize,
        "to_host": y.to_host,
    }
    waits[wait]()
    assert alive() is None


@gpu
def test_jax_can_donate_an_array_after_a_wait(gpu_handle):
    jax = pytest.importorskip("jax")
    x = jax.numpy.ones(1024)
    y = ops.negative(x, handle=gpu_handle)
    gpu_handle.synchronize()
    assert float(jax.jit(lambda x: x + 1, donate_argnums=0)(x).sum()) == 2048
    assert x.is_deleted()
    assert_array_equal(y.to_host(), -1)


@gpu
@pytest.mark.parametrize(
    ("library", "function"), [("torch", "from_dlpack"), ("cupy", "from_dlpack"), ("cupy", "asarray")]
)
def test_an_array_lent_on_a_side_stream_stays_ordered_against_it(library, function):
    module, array, ours = pytest.importorskip(library), cydnn.zeros(1000), cydnn.Stream()
    theirs = module.cuda.Stream() if library == "torch" else module.cuda.Stream(non_blocking=True)
    with module.cuda.stream(theirs) if library == "torch" else theirs:
        lent = getattr(module, function)(array)
        for value in range(1, 4):  # the first round loads kernels, which waits
            stall(theirs)
            lent[...] = value
            assert_array_equal(ops.negative(array).to_host(), -value)
            stall(ours)
            array.fill(-value, stream=ours)
            assert float(lent.sum()) == -1000 * value


@gpu
def test_an_array_can_be_lent_on_many_streams_that_are_then_dropped(cupy):
    array = cydnn.zeros(1000)
    for _ in range(12):
        with cupy.cuda.Stream(non_blocking=True):
            lent = cupy.from_dlpack(array)
            lent += 1
    del lent
    gc.collect()
    assert_array_equal(ops.negative(array).to_host(), -12)

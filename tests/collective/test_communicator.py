import os
import threading

import numpy as np
import pytest

import cydnn
from cydnn import collective
from support import assert_close, stall
from support.ranks import two_gpus

pytestmark = pytest.mark.timeout(150)

OPS = {"sum": np.sum, "product": np.prod, "max": np.max, "min": np.min, "average": np.mean}
TYPES = "int8 uint8 int32 uint32 int64 uint64 float16 bfloat16 float32 float64"
# NCCL is slow to start, so few tests take these, and each does much.
GROUPS = pytest.mark.parametrize(
    "devices",
    [
        pytest.param(["cpu"] * 3, id="cpu"),
        pytest.param([0], marks=pytest.mark.gpu, id="gpu"),
        pytest.param([0, 1], marks=two_gpus, id="two-gpus"),
    ],
)


def run(function, devices=("cpu", "cpu"), timeout=60):
    return collective.run(function, devices, timeout=timeout)


@pytest.fixture
def alone(cpu_handle):
    with collective.Communicator(collective.unique_id(), 0, 1) as group:
        yield group


@GROUPS
def test_every_rank_gets_each_reduction_in_each_type(devices, rng):
    values = rng.integers(1, 5, (len(devices), 3, 37))

    def check(group):
        for dtype in TYPES.split():
            for op, expected in list(OPS.items())[: 5 if "float" in dtype else 4]:
                x = cydnn.to_device(values[group.rank], dtype)
                room = cydnn.zeros((4, 37), dtype)
                out = room[:3]
                assert group.all_reduce(x, op, out=out) is out
                assert np.array_equal(x.to_host(), values[group.rank])
                assert group.all_reduce(x, op) is x
                for got in x, out:
                    assert_close(got, expected(values, 0), None if op == "average" else 1e-30)
                assert not room.to_host()[3].any()
        x = cydnn.to_device(values[group.rank], "float32")
        assert_close(group.all_reduce(x, "max", scale=-0.25), -0.25 * values.max(0), 1e-30)
        assert group.all_reduce(cydnn.zeros((0, 3))).shape == (0, 3)
        return group.rank, group.size, group.device

    assert run(check, devices) == [(rank, len(devices), each) for rank, each in enumerate(devices)]


@GROUPS
def test_a_broadcast_gives_the_roots_array_after_the_work_that_makes_it(devices, rng):
    values = rng.integers(0, 100, (len(devices), 2, 3, 5, 7))

    def check(group):
        for root in range(group.size):
            for dtype in "int16", "float64":
                x = cydnn.to_device(values[group.rank], dtype, format="NHWC")
                out = cydnn.zeros(x.shape, dtype, format="NHWC")
                assert np.array_equal(group.broadcast(x, root, out=out).to_host(), values[root])
                assert np.array_equal(x.to_host(), values[group.rank])
                assert np.array_equal(group.broadcast(x, root).to_host(), values[root])
        maker, x, out = cydnn.Stream(), cydnn.zeros(1000), cydnn.zeros(1000)
        with cydnn.Handle(stream=cydnn.Stream()) as handle:
            if group.device != "cpu":
                stall(maker)
            x.fill(7 + group.rank, stream=maker)
            assert (group.broadcast(x, out=out, handle=handle).to_host() == 7).all()

    run(check, devices)


def test_pytorchs_tensors_larger_than_a_sockets_buffer_are_reduced_in_place(torch):
    tensors = [torch.arange(1 << 19, dtype=torch.float64) * (rank + 1) for rank in range(2)]
    run(lambda group: group.all_reduce(tensors[group.rank]))
    assert all(torch.equal(each, 3.0 * torch.arange(1 << 19).double()) for each in tensors)


def test_sums_of_ints_wrap_round():
    found = run(lambda group: group.all_reduce(cydnn.to_device([100], "int8")).to_host().item())
    assert found == [-56, -56]


@pytest.mark.parametrize(
    ("call", "theirs"),
    [
        (lambda group: group.all_reduce(cydnn.zeros(5)), "all_reduce by sum of 5 float32"),
        (lambda group: group.all_reduce(cydnn.zeros(4, "int32")), "all_reduce by sum of 4 int32"),
        (lambda group: group.all_reduce(cydnn.zeros(4), "max"), "all_reduce by max of 4 float32"),
        (lambda group: group.broadcast(cydnn.zeros(4), 1), "broadcast from rank 1 of 4 float32"),
    ],
)
def test_on_the_reference_device_every_rank_hears_of_calls_that_differ(call, theirs):
    message = f"rank 0 calls all_reduce by sum of 4 float32, and rank 2 {theirs}$"

    def check(group):
        with pytest.raises(collective.GroupError, match=message):
            call(group) if group.rank == 2 else group.all_reduce(cydnn.zeros(4))
        with pytest.raises(collective.GroupError, match="^broadcast: the group has failed before"):
            group.broadcast(cydnn.zeros(4))

    run(check, ["cpu"] * 3)


@pytest.mark.parametrize("leaver", [0, 1])
def test_a_rank_that_leaves_is_named(leaver):
    with pytest.raises(collective.GroupError, match=f"^all_reduce: rank {leaver} has left the group"):
        run(lambda group: group.rank == leaver or group.all_reduce(cydnn.zeros(4)), ["cpu"] * 3)


def test_one_thread_that_calls_for_two_ranks_is_told_why_it_waited(cpu_handle):
    first, second = collective.for_devices(["cpu", "cpu"], timeout=2)
    with first, second, pytest.raises(collective.GroupError, match="rank 1 has not .* of its own"):
        first.all_reduce(cydnn.zeros(4))


def test_run_raises_the_error_that_came_first_and_does_not_wait():
    release = threading.Event()

    def work(group):
        if group.rank == 2:
            raise KeyError("the cause")
        return release.wait() if group.rank else group.all_reduce(cydnn.zeros(4))

    with pytest.raises(KeyError, match="the cause"):
        run(work, ["cpu"] * 3)
    release.set()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g, x: g.all_reduce(x, "mean"), "op must be 'sum', .* not 'mean'"),
        (lambda g, x: g.all_reduce(x, scale="2"), "scale must be a number"),
        (lambda g, x: g.all_reduce(x.view("int32"), "average"), "needs floats, and x is int32"),
        (lambda g, x: g.all_reduce(x.view("int32"), scale=2), "needs floats, and x is int32"),
        (lambda g, x: g.all_reduce(x.view("int16")), "x is int16; convert it to one of int8"),
        (lambda g, x: g.all_reduce(x[:, :2]), r"x must fill one block .* strides \(4, 1\)"),
        (lambda g, x: g.all_reduce(x, out=cydnn.zeros(16)), r"out must .* not float32 \(16,\)"),
        (lambda g, x: g.all_reduce(x, out=x.transpose()), r"by \(4, 1\), not .* by \(1, 4\)"),
        (lambda g, x: g.all_reduce(x, out=x.view("int32")), "not int32"),
        (lambda g, x: g.broadcast(x[:3], out=x[1:]), "out must be the same memory as x, or apart"),
        (lambda g, x: g.broadcast(x, 1), "root must be from 0 to 0, not 1"),
        (lambda g, x: g.broadcast(None), "x: expected an array"),
        (lambda g, x: g.broadcast(x.to_host()), "x: "),
        (lambda g, x: (x.close(), g.broadcast(x)), "x: the array's memory has been freed"),
        (lambda g, x: (g.close(), g.close(), g.broadcast(x)), "the Communicator is closed"),
    ],
)
def test_a_wrong_call_is_explained(alone, call, message):
    with pytest.raises(cydnn.Error, match=f"^(all_reduce|broadcast): (?!all_reduce|broad).*{message}"):
        call(alone, cydnn.zeros((4, 4)))


@pytest.mark.gpu
def test_an_array_or_an_id_for_another_device_is_refused(alone):
    with pytest.raises(cydnn.ArgumentError, match="on GPU 0, and rank 0 is on the reference device"):
        alone.broadcast(cydnn.zeros(4, device=0))
    with pytest.raises(cydnn.ArgumentError, match="id was not made for GPU 0"):
        collective.Communicator(collective.unique_id("cpu"), 0, 1, device=0)
    with pytest.raises(cydnn.ArgumentError, match=r"different GPUs, or all 'cpu', not \[0, 0\]"):
        collective.for_devices([0, 0])


def test_a_forked_child_is_told_to_make_its_own(alone, monkeypatch):
    x = cydnn.zeros(4)
    with monkeypatch.context() as child, pytest.raises(cydnn.StateError, match="before a fork"):
        child.setattr(os, "getpid", lambda: 0)
        alone.close()
        alone.broadcast(x)
    assert not alone.closed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rank": 2}, "rank is 2 and size 2"),
        ({"size": 2.0}, "size must be an int"),
        ({"id": "name"}, "id must be bytes"),
        ({"id": b"name"}, "id has 4 bytes"),
        ({"id": bytes(128)}, "id was not made for the reference device"),
        ({"timeout": 0}, "timeout must be a number of seconds above 0"),
    ],
)
def test_a_wrong_argument_is_refused_before_any_wait(cpu_handle, change, message):
    with pytest.raises(cydnn.Error, match=f"^Communicator: {message}"):
        collective.Communicator(**{"id": collective.unique_id(), "rank": 0, "size": 2} | change)

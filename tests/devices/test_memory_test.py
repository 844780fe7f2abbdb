import numpy as np
import pytest

import cydnn
from cydnn import devices
from cydnn.devices import _memory_test

SIZE, BLOCK = 10_000, 4096


def check(array, *passes, **settings):
    return devices.check_memory(array, *passes, block_size=BLOCK, **settings)


@pytest.fixture
def array(device):
    return cydnn.empty(SIZE, "uint8")


@pytest.fixture
def after_each_write(monkeypatch):
    """Plants a fault: `spoil(block, byte)` runs after each block has been written."""

    def plant(spoil, write=_memory_test._set):
        def faulty(byte, out, handle):
            write(byte, out=out, handle=handle)
            spoil(out, byte)

        monkeypatch.setattr(_memory_test, "_set", faulty)

    return plant


def test_sound_memory_passes_and_all_of_it_and_no_more_is_written(device):
    whole = cydnn.zeros(SIZE // 4 + 8, "float32")
    assert check(whole[4:-4], pattern=0x55) == (whole.ptr + 16, SIZE, 0, [])
    assert whole.to_host().tobytes() == bytes(16) + b"\xaa" * SIZE + bytes(16)


@pytest.mark.parametrize("stuck", [lambda byte: byte | 1, lambda byte: byte & ~1], ids=["at 1", "at 0"])
@pytest.mark.parametrize("at", [0, BLOCK, SIZE - 1])
def test_a_stuck_bit_is_found(array, after_each_write, stuck, at):
    def spoil(block, byte):
        if block.offset <= at < block.offset + BLOCK:
            array[at].fill(stuck(byte))

    after_each_write(spoil)
    assert check(array)[2:] == (1, [array.ptr + at])


def test_a_write_that_also_lands_in_another_block_is_found(array, after_each_write):
    hit = BLOCK + 5
    after_each_write(lambda block, byte: block.offset == 0 and array[hit].fill(byte))
    assert check(array)[2:] == (1, [array.ptr + hit])


def test_all_errors_are_counted_and_the_first_are_listed(array):
    check(array, "write")
    array[BLOCK - 2 : BLOCK + 98].fill(0)
    found = check(array, ["invert"], max_addresses=3)
    assert (found.errors, np.subtract(found.addresses, array.ptr + BLOCK).tolist()) == (
        100,
        [-2, -1, 0],
    )
    assert check(array, "verify").errors == 0


def test_another_librarys_array_is_tested_in_place(device, torch):
    tensor = torch.zeros(SIZE // 4, dtype=torch.int32, device="cpu" if device == "cpu" else "cuda")
    assert check(tensor).errors == 0
    assert (tensor == 0x7F7F7F7F).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"passes": "read"}, "passes must be"),
        ({"passes": ()}, "passes must be"),
        ({"passes": 3}, "passes must be"),
        ({"pattern": 256}, "pattern must be from 0 to 255"),
        ({"block_size": 0}, "block_size must be 1 or more"),
        ({"max_addresses": -1}, "max_addresses must be 0 or more"),
    ],
)
def test_bad_settings_are_refused(array, settings, message):
    with pytest.raises(cydnn.ArgumentError, match=f"check_memory: {message}"):
        devices.check_memory(array, **settings)


def test_an_array_with_gaps_is_refused(array):
    with pytest.raises(cydnn.ArgumentError, match="one dense block"):
        check(array[::2])

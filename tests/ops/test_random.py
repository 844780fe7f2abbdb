import math

import numpy as np
import pytest

import cydnn
from cydnn import ops
from cydnn._kernels.symbols import apply
from support import run_script
from support.formulas import assert_each_close
from support.ops import arranged

pytestmark = pytest.mark.usefixtures("device")

# From Random123's kat_vectors, for philox4x32 with 10 rounds: the counter, the key and the block.
KNOWN_ANSWERS = [
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
]
COUNT = 100_000


def seeded(function, *arguments, seed=1, **options):
    return function(*arguments, generator=ops.Generator(seed), **options).to_host()


def assert_uniform(fractions):
    """Kolmogorov and Smirnov's test at the level 0.001, and no correlation of neighbours."""
    distance = np.abs(np.sort(fractions) - (np.arange(COUNT) + 0.5) / COUNT).max()
    assert distance < 1.95 / math.sqrt(COUNT)
    assert_unrelated(fractions[1:], fractions[:-1])


def assert_unrelated(a, b):
    assert abs(np.corrcoef(a, b)[0, 1]) < 4 / math.sqrt(len(a))


def test_philox_gives_the_published_answers():
    words = np.array([[int(word, 16) for word in line.split()] for line in KNOWN_ANSWERS], "<u4")
    low, high, key, *expected = words.view("<i8").T.copy()
    block = ops.Formula(lambda k, a, b: [apply("philox", k, a, b, half) for half in (False, True)])
    for got, half in zip(block(*map(cydnn.to_device, (key, low, high))), expected, strict=True):
        assert_each_close(got, half)


@pytest.mark.parametrize(("dtype", "digits"), [("float32", 24), ("float64", 53)])
def test_the_first_value_is_the_top_of_the_first_block(dtype, digits):
    first = seeded(ops.uniform, size=COUNT, dtype=dtype, seed=0)[0]
    assert first == (0xE169C58D_6627E8D5 >> (64 - digits)) / (1 << digits)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_uniform_values_are_uniform(dtype):
    x = seeded(ops.uniform, -2.0, 6.0, COUNT, dtype=dtype)
    assert x.dtype == dtype and x.min() >= -2 and x.max() <= 6
    assert_uniform((x + 2) / 8)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_normal_values_are_normal(dtype):
    z = (seeded(ops.normal, 1.0, 3.0, COUNT, dtype=dtype).astype(float) - 1) / 3
    assert_uniform((1 + np.vectorize(math.erf)(z / math.sqrt(2))) / 2)
    assert 3.8 < np.abs(z).max() < 6


@pytest.mark.parametrize("p", [0.0, 0.3, 1.0])
def test_bernoulli_values_are_1_with_the_probability(p):
    x = seeded(ops.bernoulli, p, COUNT)
    assert set(np.unique(x)) <= {0, 1}
    assert abs(x.mean(dtype=float) - p) <= 4 * math.sqrt(p * (1 - p) / COUNT)


def test_a_seed_repeats_and_calls_and_seeds_are_unrelated():
    def two_calls(seed):
        ops.manual_seed(seed)
        return [ops.uniform(size=COUNT).to_host() for _ in range(2)]

    first, second = two_calls((1 << 64) - 1)
    np.testing.assert_array_equal(two_calls((1 << 64) - 1), [first, second])
    assert_unrelated(first, second)
    assert_unrelated(first, two_calls((1 << 63) - 1)[0])


def test_each_process_starts_from_its_own_seed():
    script = "from cydnn import ops; print(ops.uniform(size=4).to_host())"
    assert run_script(script, CYDNN_DEVICE="cpu") != run_script(script, CYDNN_DEVICE="cpu")


@pytest.mark.parametrize("how", ["NHWC", "reversed", "misaligned"])
def test_a_seed_gives_the_same_in_any_layout_and_on_any_device(how):
    got = seeded(ops.uniform, out=arranged(np.zeros((2, 3, 4, 5), "float32"), how))
    with cydnn.Handle("cpu") as handle:
        np.testing.assert_array_equal(got, seeded(ops.uniform, size=got.shape, handle=handle))


def test_settings_may_be_arrays():
    p = cydnn.to_device(np.array([0, 1, 1], "float32"))
    assert_each_close(seeded(ops.bernoulli, p, dtype="bool"), [False, True, True])
    x = seeded(ops.normal, p, 0.1, (1000, 3))
    assert_each_close(x.mean(0), [0, 1, 1], "", 0.02)
    assert_unrelated(x[:, 1], x[:, 2])


@pytest.mark.parametrize("size", [(), (0, 3)])
def test_a_size_may_have_no_axes_or_no_elements(size):
    assert seeded(ops.uniform, size=size).shape == size


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.uniform(), "uniform: give a size or out"),
        (lambda x: ops.uniform(size=(2, 3), out=x), "uniform: .* not both"),
        (lambda x: ops.normal(x, 1.0, 3), r"normal: .* do not broadcast to \(3,\)"),
        (lambda x: ops.normal(0, -1, 3), "normal: scale must be 0 or more"),
        (lambda x: ops.bernoulli(1.5, 3), "bernoulli: p must be from 0 to 1"),
        (lambda x: ops.normal(size=3, generator=1), "normal: generator must be an ops.Generator"),
        (lambda x: ops.Generator(-1), "seed must be from 0"),
        (lambda x: ops.uniform(0, math.inf, 3), "uniform: high must be finite"),
        (lambda x: ops.normal(math.nan, 1, 3), "normal: loc must be finite"),
        (lambda x: ops.normal(0, 10**400, 3), "normal: scale must be finite"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(cydnn.Error, match=message):
        call(cydnn.zeros((2, 3)))

import ctypes

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import cydnn
from cydnn import capi
from cydnn.capi import *
from support import headers

# The type, the settings, and the distribution that they give.
DRAWS = {
    "Uniform": ("float32", (), stats.uniform()),
    "UniformDouble": ("float64", (), stats.uniform()),
    "Normal": ("float32", (ctypes.c_float(2), 3.0), stats.norm(2, 3)),
    "NormalDouble": ("float64", (2.0, 3.0), stats.norm(2, 3)),
    "LogNormal": ("float32", (0.5, 0.25), stats.lognorm(0.25, scale=np.exp(0.5))),
    "LogNormalDouble": ("float64", (0.5, 0.25), stats.lognorm(0.25, scale=np.exp(0.5))),
    "": ("uint32", (), stats.uniform(0, 2**32)),
}


@pytest.fixture(autouse=True)
def library():
    return headers.installed("curand")


def seeded(kind=CURAND_RNG_PSEUDO_DEFAULT, seed=1234, create=curandCreateGenerator):
    generator = create(kind)
    curandSetPseudoRandomGeneratorSeed(generator, seed)
    return generator


@pytest.mark.parametrize("name", DRAWS)
def test_draws_have_their_distribution_and_stay_in_their_place(device, name):
    dtype, settings, distribution = DRAWS[name]
    memory = cydnn.empty(5006, dtype).fill(7)
    getattr(capi, f"curandGenerate{name}")(seeded(), memory[2:], 5002, *settings)
    values = memory.to_host()
    assert values[[0, 1, -2, -1]].tolist() == [7] * 4
    assert stats.kstest(values[2:-2], distribution.cdf).pvalue > 0.01


@pytest.mark.parametrize("kind", [CURAND_RNG_PSEUDO_XORWOW, CURAND_RNG_PSEUDO_PHILOX4_32_10])
def test_a_sequence_is_that_of_the_library_called_directly(device, library, kind):
    generator, dll, expected = ctypes.c_void_p(), library.dll, (ctypes.c_uint32 * 1001)()
    dll.curandCreateGeneratorHost(ctypes.byref(generator), kind)
    dll.curandSetPseudoRandomGeneratorSeed(generator, ctypes.c_ulonglong(-3))
    dll.curandGenerate(generator, expected, ctypes.c_size_t(1001))
    dll.curandDestroyGenerator(generator)
    ours, memory = seeded(kind, -3), cudaMalloc(4 * 1001, "uint32")
    curandSetStream(ours, cudaStreamCreateWithFlags(cudaStreamNonBlocking))
    curandGenerate(ours, memory, 1001)
    assert_array_equal(memory.to_host(), expected)
    if (device, kind) == ("cpu", CURAND_RNG_PSEUDO_PHILOX4_32_10) and curandGetVersion() < 10400:
        return  # the host's Philox of CUDA 12.1 writes nothing after an offset
    curandSetGeneratorOffset(ours, 1000)
    curandGenerate(ours, memory, 1)
    assert memory.to_host()[0] == expected[1000]


def test_sobol_points_are_scipys(device):
    generator, points = curandCreateGenerator(CURAND_RNG_QUASI_SOBOL64), cydnn.empty((3, 16), "uint64")
    curandSetQuasiRandomGeneratorDimensions(generator, 3)
    curandGenerateLongLong(generator, points, 48)
    assert_allclose(points.to_host().T / 2.0**64, stats.qmc.Sobol(3, scramble=False).random(16))


def test_a_host_generator_writes_numpys_arrays_and_needs_no_device():
    counts, generator = np.empty(20000, np.uint32), seeded(create=curandCreateGeneratorHost)
    curandSetGeneratorOrdering(generator, CURAND_ORDERING_PSEUDO_LEGACY)
    curandGeneratePoisson(generator, counts, counts.size, 4)
    assert_allclose([counts.mean(), counts.var()], 4, 0.05)
    assert curandGetVersion() // 1000 == curandGetProperty(MAJOR_VERSION) == CURAND_VER_MAJOR


@pytest.mark.parametrize(
    ("output", "count", "words"),
    [
        (lambda: cydnn.zeros(4), 6, "outputPtr: the array has 16 bytes, and the call spans 24"),
        (
            lambda: cydnn.zeros(4, "float64"),
            4,
            "outputPtr: the array is float64, and it writes float32",
        ),
        (
            lambda: np.zeros(4, np.float32),
            4,
            "outputPtr: this generator writes to an array on the device",
        ),
        (lambda: cudaMalloc(32)[1:], 4, "outputPtr: the address is not a multiple of 4"),
        (lambda: cydnn.zeros(4), 3, r"the count must be even.*\(CURAND_STATUS_LENGTH_NOT_MULTIPLE\)"),
    ],
)
def test_a_bad_draw_is_refused(device, output, count, words):
    with pytest.raises(cydnn.Error, match=f"^curandGenerateNormal: {words}"):
        curandGenerateNormal(seeded(), output(), count, 0, 1)


def test_a_generator_of_the_wrong_kind_or_a_destroyed_one_is_refused(device):
    generator = seeded()
    with pytest.raises(cydnn.CurandError, match="not for this type of generator") as raised:
        curandGenerateLongLong(generator, cudaMalloc(8), 1)
    assert raised.value.status is CURAND_STATUS_TYPE_ERROR
    curandDestroyGenerator(generator)
    with pytest.raises(cydnn.StateError, match="curandGenerate: generator: it has been destroyed"):
        curandGenerate(generator, cudaMalloc(4), 1)


def test_a_dry_run_draws_nothing(device):
    generator, memory = seeded(), cydnn.zeros(4)
    with cydnn.devices.dry_run():
        curandGenerateUniform(generator, memory, 4)
    assert not memory.to_host().any()

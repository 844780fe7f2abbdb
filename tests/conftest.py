import os

# JAX takes most of the GPU's memory at its first array, and the tests' processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# NCCL stays on the loopback, and off the parts that a container may lack.
os.environ.update(
    NCCL_SOCKET_IFNAME="lo",
    NCCL_IB_DISABLE="1",
    NCCL_NET_PLUGIN="none",
    NCCL_RAS_ENABLE="0",
    NCCL_CUMEM_HOST_ENABLE="0",
)

import numpy as np
import pytest

import cydnn
from cydnn.tuning.attention import buckets

pytest.register_assert_rewrite("support")
pytest_plugins = ["support.reached", "support.emulator", "support.skips"]


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail the tests that would skip for lack of a GPU"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not cydnn.device_count():
        if item.config.getoption("--require-gpu"):
            pytest.fail("there is no GPU, and --require-gpu was given", pytrace=False)
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _clean_state(monkeypatch):
    monkeypatch.delenv("CYDNN_DEVICE", raising=False)
    monkeypatch.delenv("CYDNN_CACHE", raising=False)
    monkeypatch.delenv("CYDNN_SEARCH", raising=False)
    yield
    cydnn.set_device(None)
    cydnn.forget_searches()
    cydnn.use_cache(None)
    buckets.forget()


@pytest.fixture(params=["cpu", pytest.param(0, marks=pytest.mark.gpu, id="gpu")])
def device(request):
    """Each device in turn, as the default one."""
    cydnn.set_device(request.param)
    return request.param


@pytest.fixture
def handle(device):
    with cydnn.Handle() as handle:
        yield handle


@pytest.fixture
def gpu_handle():
    """For tests that are marked `gpu`."""
    with cydnn.Handle(0) as handle:
        yield handle


@pytest.fixture
def cpu_handle():
    cydnn.set_device("cpu")
    with cydnn.Handle() as handle:
        yield handle


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")

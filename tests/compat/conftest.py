import pytest

import cydnn
from cydnn.compat import cupyx_cudnn
from support.libraries import library_on

ON_CPU = [pytest.param((name, "cpu"), id=f"{name}-cpu") for name in ("cydnn", "torch")]
ON_GPU = [
    pytest.param((name, 0), id=f"{name}-gpu", marks=pytest.mark.gpu)
    for name in ("cydnn", "torch", "cupy")
]


@pytest.fixture(params=ON_CPU + ON_GPU)
def xp(request):
    """Each library on each device that it has, as the default one."""
    name, device = request.param
    cydnn.set_device(device)
    return library_on(name, device)


@pytest.fixture(autouse=True)
def _first_settings():
    limit = cupyx_cudnn.get_max_workspace_size()
    yield
    cupyx_cudnn.set_max_workspace_size(limit)
    cupyx_cudnn.reset_handles()

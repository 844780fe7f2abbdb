import pytest
from reference.stored import PyTorch


@pytest.fixture
def pytorch(request):
    """Calls a function of tensors, or without PyTorch gives what it gave. See stored.py."""
    return PyTorch(request.path.stem, request.node.name)

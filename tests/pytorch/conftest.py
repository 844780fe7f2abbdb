import pytest


@pytest.fixture(autouse=True)
def _torch_as_new(torch):
    torch.manual_seed(0)
    yield
    torch.use_deterministic_algorithms(False)
    torch.backends.cudnn.deterministic = False
    torch.backends.cudnn.allow_tf32 = True
    torch.compiler.reset()


@pytest.fixture
def where(device):
    """Each device in turn, as PyTorch names it."""
    return "cpu" if device == "cpu" else "cuda"


@pytest.fixture
def ran(monkeypatch):
    """The steps that cydnn runs."""
    from cydnn.torch._running import Context

    steps, call = [], Context.call

    def noting(context, step, tensors):
        steps.append(step)
        call(context, step, tensors)

    monkeypatch.setattr(Context, "call", noting)
    return steps

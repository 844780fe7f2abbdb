import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import cydnn
from cydnn import capi, ops
from cydnn._calls.operands import default_handle
from support import assert_close, poisoned
from support.convolutions import Case

gpu = pytest.mark.gpu
FFT = capi.CUDNN_CONVOLUTION_FWD_ALGO_FFT  # which always needs a workspace


def churn(handle):
    """Drop all that a handle keeps, and overwrite whatever memory that frees."""
    handle.clear_plans()
    handle.workspace.release()
    gc.collect()
    cydnn.release_memory()
    return [cydnn.empty(size, "uint8").fill(255) for size in (1 << 10, 1 << 14, 1 << 17, 1 << 22) * 4]


@gpu
@pytest.mark.parametrize("algo", [None, FFT])
def test_our_graph_keeps_its_plan_and_workspace(gpu_handle, algo):
    case = Case()
    y, expected = poisoned(case.y_desc), case.expected()
    with gpu_handle.capture() as graph:
        case.run(gpu_handle, out=y, algo=algo)
    assert y.to_host().tobytes() == poisoned(case.y_desc).to_host().tobytes()
    del case
    others = churn(gpu_handle)
    graph.launch()
    assert_close(y, expected)
    assert all((other.to_host() == 255).all() for other in others)


@gpu
@pytest.mark.parametrize("algo", [None, FFT])
def test_pytorch_can_capture_our_calls(torch, algo):
    case, stream, graph = Case(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    handle = cydnn.Handle(stream=stream)
    x, w = (torch.from_dlpack(array).clone() for array in case.inputs())
    y = torch.zeros(case.y_desc.shape, device="cuda")
    with torch.cuda.graph(graph, stream=stream):
        case.run(handle, inputs=(x * 2, w), out=y, algo=algo)
    others = churn(handle)
    graph.replay()
    assert_close(y.cpu().numpy(), 2 * case.expected())
    assert all((other.to_host() == 255).all() for other in others)


@gpu
@pytest.mark.parametrize("forbidden", ["search", "to_host", "synchronize"])
def test_a_capture_refuses_to_wait_and_leaves_the_handle_usable(gpu_handle, forbidden):
    case = Case()
    x, _ = case.inputs()
    actions = {
        "search": lambda: case.search(gpu_handle),
        "to_host": lambda: x.to_host(stream=gpu_handle.stream),
        "synchronize": gpu_handle.synchronize,
    }
    with pytest.raises(cydnn.StateError, match="captur"), gpu_handle.capture():
        actions[forbidden]()
    assert_close(case.run(gpu_handle), case.expected())


@gpu
def test_arrays_can_be_made_and_dropped_inside_a_capture(gpu_handle):
    case = Case()
    x, w = case.inputs()
    with gpu_handle.capture() as graph:
        copy = x.copy(stream=gpu_handle.stream)
        y = case.run(gpu_handle, inputs=(copy, w), out=case.y_desc.empty(stream=gpu_handle.stream))
        del copy
    graph.launch()
    assert_close(y, case.expected())


def test_the_reference_device_has_no_graphs(cpu_handle):
    with pytest.raises(cydnn.NotSupportedError, match="reference device"), cpu_handle.capture():
        pass


@gpu
def test_other_streams_do_not_spoil_a_capture_by_waiting_for_the_device(gpu_handle):
    case, lent = Case(), cydnn.zeros(1 << 27)
    inputs, y = case.inputs(), poisoned(case.y_desc)
    assert lent.__cuda_array_interface__  # whose borrower's stream is unknown
    with gpu_handle.capture() as graph:
        case.run(gpu_handle, inputs=inputs, out=y)
        assert not lent[:4].to_host().any()
        del lent
        cydnn.empty(4)
    graph.launch()
    assert_close(y, case.expected())


def replace(tensor):
    tensor.data = tensor.clone()


def regrow(tensor):
    tensor.resize_(8 * len(tensor))


def free(tensor):
    tensor.untyped_storage().resize_(0)


def shorten(tensor):
    tensor.data = tensor[:16]


@gpu
@pytest.mark.parametrize("change", [replace, regrow, free, shorten])
@pytest.mark.parametrize("which", ["x", "out"])
def test_a_graph_refuses_a_tensor_that_has_lost_its_memory(gpu_handle, torch, which, change):
    tensors = {"x": torch.ones(4096, device="cuda"), "out": torch.zeros(4096, device="cuda")}
    with gpu_handle.capture() as graph:
        ops.negative(tensors["x"], out=tensors["out"], handle=gpu_handle)
    change(tensors[which])
    with pytest.raises(cydnn.Error, match=r"replaced or resized|no memory behind it"):
        graph.launch()


@gpu
def test_a_graph_takes_a_tensor_that_was_reshaped_in_place(gpu_handle, torch):
    x, out = torch.ones(4096, device="cuda"), torch.zeros(4096, device="cuda")
    with gpu_handle.capture() as graph:
        ops.negative(x, out=out, handle=gpu_handle)
    out.resize_(64, 64)
    graph.launch()
    assert (out == -1).all()


@gpu
@pytest.mark.parametrize("own_handle", [False, True])
def test_pytorchs_graph_outlives_the_thread_and_the_handle_that_made_it(torch, own_handle):
    x, out = torch.ones(4096, device="cuda"), torch.zeros(4096, device="cuda")
    graph, stream, handles = torch.cuda.CUDAGraph(), torch.cuda.Stream(), []

    def capture():
        handle = cydnn.Handle(stream=stream) if own_handle else None
        ops.relu(ops.negative(ops.negative(x, handle=handle), handle=handle), out=out, handle=handle)
        with torch.cuda.graph(graph, stream=stream):
            ops.relu(
                ops.negative(ops.negative(x, handle=handle), handle=handle), out=out, handle=handle
            )
        handles.append(weakref.ref(handle or default_handle()))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(capture).result()
    gc.collect()
    cydnn.synchronize()
    others = [cydnn.empty(4096).fill(7) for _ in range(32)]
    x.fill_(3)
    graph.replay()
    assert (out == 3).all()
    assert all((other.to_host() == 7).all() for other in others)
    handles[0]().close()
    gc.collect()
    assert handles[0]() is None

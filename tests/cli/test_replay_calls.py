"""The scripts of `cydnn replay` make the calls that the log shows."""

import re

import numpy as np
import pytest

import cydnn
from cydnn import capi
from cydnn._calls.generated.parameters import PARAMETERS
from cydnn._calls.resources import Resource
from cydnn.cli import main
from cydnn.cli.replay import legacy
from support import graphs, python
from support.logs import recorded, records
from support.replays import as_if_it_ran, calls_made, lowered_operations, real_logs, with_an_execution
from support.spoiling.calls import ENTRIES, Call

# cuDNN does not log these at all, or not their contents; the backend has its own tests below.
UNLOGGED = "Causal|Gnn|Backend|ExecutionPlan|CTCLossWorkspace"
FUNCTIONS = tuple(name for name in PARAMETERS if legacy.is_call(name) and not re.search(UNLOGGED, name))
MADE_UP = "valuePtr loWinIdx hiWinIdx hostLabels"
# These need a GPU to be set, so the logs made here show them empty.
DROPOUTS = "dropoutDesc"
EARLIER = {
    "cudnnRNNBackwardData_v8": ["cudnnRNNForward"],
    "cudnnRNNBackwardWeights_v8": ["cudnnRNNForward", "cudnnRNNBackwardData_v8"],
    "cudnnMultiHeadAttnBackwardData": ["cudnnMultiHeadAttnForward"],
    "cudnnMultiHeadAttnBackwardWeights": [
        "cudnnMultiHeadAttnForward",
        "cudnnMultiHeadAttnBackwardData",
    ],
}


@pytest.fixture(scope="module")
def logs():
    return real_logs("calls", FUNCTIONS)


@pytest.fixture(scope="module")
def graph_logs():
    return real_logs("graphs", graphs.CASES)


@pytest.fixture
def replay(tmp_path, capsys):
    cydnn.set_device("cpu")

    def script_of(log, *flags):
        path = tmp_path / "calls.log"
        path.write_bytes(log if isinstance(log, bytes) else log.encode())
        assert main(["replay", str(path), *flags]) == 0
        return capsys.readouterr().out

    return script_of


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_is_called_again_with_its_arguments(name, replay, logs):
    if name.startswith("cudnnMultiHeadAttn") and cydnn.cudnn_version() < 91900:
        pytest.skip("needs a cuDNN that logs multi-head attention as 9.19 does")
    log = as_if_it_ran("".join(logs[function] for function in (*EARLIER.get(name, ()), name)))
    log = re.sub(r"(reserveSpace: location=dev; addr=)0x\w+", r"\g<1>0x1000", log)
    log = re.sub(r"(reserveSpaceSize\w*: type=size_t; val=)\d+", r"\g<1>65536", log)
    log = re.sub(r"Process=\d+; Thread=\d+", "Process=1; Thread=1", log)
    called, arguments = calls_made(replay(log))[-1]
    assert called == name
    original = Call(name, 0, False).arguments
    for (key, wanted), found in zip(original.items(), arguments, strict=True):
        if key in ("handle", *MADE_UP.split(), DROPOUTS) or re.match("(work|reserve)Space", key):
            continue
        if key == "stDesc":  # the log leaves out the channels
            assert found.contents.shape[2:] == wanted.contents.shape[2:]
        elif key == "ctcLossDesc":  # and the longest label that the descriptor allows
            assert found.contents[:3] == wanted.contents[:3]
        elif isinstance(wanted, cydnn.RNNDataDescriptor):  # no padding is logged as zeros
            assert found.contents._replace(fill_bytes=wanted.contents.fill_bytes) == wanted.contents
        elif (name, key) == ("cudnnGetBatchNormalizationBackwardExWorkspaceSize", "activationDesc"):
            assert found is None
        elif isinstance(wanted, Resource):
            assert found.contents == wanted.contents, key
        elif isinstance(wanted, cydnn.DeviceArray):
            is_exact = ENTRIES[name].named(ENTRIES[name][key].bound) or key not in ("labels", "weights")
            if is_exact and name in EARLIER:  # a larger array of an earlier call may have lain there
                assert found.nbytes >= wanted.nbytes, key
            elif is_exact:
                assert found.nbytes == max(wanted.nbytes, 1), key
        else:
            assert found == pytest.approx(wanted), key


def holds(replayed, original):
    """Whether a descriptor has each attribute that another was given."""
    if not isinstance(original, dict):
        is_fraction = isinstance(original, tuple)
        return replayed == (tuple(original) if is_fraction else pytest.approx(original, rel=1e-5))
    for name, (_, values) in original.items():
        assert name in replayed, name
        assert all(holds(*pair) for pair in zip(replayed[name][1], values, strict=True)), name
    return True


def executed(script):
    """Each execution's plan and arrays, with cuDNN's real descriptors for all below the graph."""
    made = calls_made(
        script,
        execution_plan=lambda handle, operations, **engine: (operations, engine),
        variant_pack=lambda arrays, workspace: arrays,
        workspace_size=lambda plan: 0,
        cudnnBackendExecute=lambda *arguments: None,
    )
    return [(*arguments[1], arguments[2]) for name, arguments in made if name == "cudnnBackendExecute"]


@pytest.mark.parametrize("name", graphs.CASES)
def test_each_graph_is_made_again_with_its_attributes(name, replay, graph_logs):
    if cydnn.cudnn_version() < 91900:
        pytest.skip("needs a cuDNN whose log has the contents of every operation")
    log = with_an_execution(graph_logs[name])
    ((operations, _, arrays),) = executed(replay(log))
    originals, uids = lowered_operations(name)
    assert list(arrays) == list(uids)
    for operation, original in zip(operations, originals, strict=True):
        assert holds(operation.noted, original.noted)


def test_pytorchs_convolutions_keep_their_engines_tensors_and_shared_buffers(replay):
    stem, grouped, _, _, stem_gradient = executed(replay(recorded("pytorch")))
    (operation,), engine, arrays = stem
    knobs = {"TILE_SIZE": 15, "LDGA": 0, "TILEK": 0, "STAGES": 0, "LDGC": 2}
    assert engine == {
        "engine": 47,
        "knobs": {getattr(capi, f"CUDNN_KNOB_TYPE_{name}"): value for name, value in knobs.items()},
    }
    (x,) = operation.noted["CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X"][1]
    assert x["CUDNN_ATTR_TENSOR_STRIDES"][1] == [6720, 1, 168, 3]
    sizes = {120: 4 * 3 * 40 * 56, 121: 4 * 16 * 20 * 28, 119: 16 * 3 * 5 * 5}
    assert {uid: (a.size, a.dtype) for uid, a in arrays.items()} == {
        uid: (size, np.float16) for uid, size in sizes.items()
    }
    assert grouped[2][120] is arrays[121] and stem_gradient[2][120] is arrays[120]
    assert 0.2 < arrays[120].to_host().astype(float).std() < 0.4


def test_attention_keeps_its_operations_and_the_numbers_passed_by_value(replay):
    _, forward, backward, _ = executed(replay(recorded("transformer")))
    assert [len(operations) for operations, _, _ in (forward, backward)] == [1, 18]
    assert sorted(forward[2]) == [0, 1, 2, 3, 5, 8]
    assert backward[2][5].tolist() == [0.125] and backward[2][5].dtype == np.float32
    assert backward[2][8] is forward[2][8] and forward[2][8].size == 8 * 4 * 256
    assert forward[2][0].dtype.name == "bfloat16"


def test_the_replayed_convolution_computes_from_the_buffers_that_it_names(replay, torch):
    ((_, arguments),) = calls_made(replay(recorded("legacy"), "--call", "2"))
    x, w, y = (torch.from_numpy(arguments[index].to_host()) for index in (3, 5, 12))
    wanted = torch.nn.functional.conv2d(x.view(8, 20, 12, 12), w.view(50, 20, 3, 3), None, 2, 1)
    torch.testing.assert_close(y, wanted.ravel(), atol=1e-4, rtol=1e-4)


def test_a_backward_pass_alone_comes_after_the_forward_pass_that_fills_its_reserve(replay):
    made = calls_made(replay(recorded("rnn"), "--call", "2"))
    assert [name for name, _ in made] == ["cudnnRNNForward", "cudnnRNNBackwardData_v8"]


@pytest.mark.parametrize(
    ("name", "count"),
    {
        "legacy": 4,
        "pytorch": 5,
        "kinds": 13,
        "pytorch_kinds": 10,
        "rnn": 4,
        "find": 6,
        "threads": 24,
    }.items(),
)
@pytest.mark.filterwarnings("ignore:a GPU would refuse")
def test_a_real_log_runs_on_the_reference_device_in_its_order(name, count, replay, capsys):
    made = [function for function, _ in calls_made(replay(recorded(name)))]
    assert not capsys.readouterr().err
    logged = [
        re.search(rb"cudnn\w+", record)[0].decode()
        for record in records(name)
        if b" handle: t" in record
    ]
    trials = "cudnnConvolutionBackwardData" if name == "find" else ""
    assert made == [function for function in logged if function not in ("cudnnSetStream", trials)]
    assert len(made) == count


def test_replayed_attention_computes_attention(replay, torch):
    made = calls_made(replay(recorded("transformer"), "--call", "2"))
    ((_, (_, _, pack)),) = made
    uids, pointers = (
        pack.noted[f"CUDNN_ATTR_VARIANT_PACK_{x}"][1] for x in ("UNIQUE_IDS", "DATA_POINTERS")
    )
    arrays = dict(zip(uids, pointers, strict=True))
    q, k, v, o = (
        torch.from_numpy(arrays[uid].to_host().astype("float32")).as_strided(
            (8, 4, 256, 64), (256, 64, 2048, 1)
        )
        for uid in range(4)
    )
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=float(arrays[5][0]))
    torch.testing.assert_close(o, wanted, atol=1e-3, rtol=1e-2)


def shown(log):
    """The calls of a log, as their lines without what differs from run to run."""
    differing = rb"Process=|Time:|streamId|device|cudaDevice|driverVer|multiProc|Shared|Global"
    found = []
    for record in re.findall(
        rb"(?s)I! CuDNN [^\n]*? (cudnn\w+)\(\) called:\n(i! {5}handle: type.*?)! Time", log
    ):
        if re.search(
            b"Convolution(Forward|Backward(Data|Filter|Bias))$|Activ|Execute$|RNN(For|Back)", record[0]
        ):
            lines = [line for line in record[1].splitlines() if not re.search(differing, line)]
            lines = [
                line
                for line in lines
                if not re.search(rb"[wW]ork[sS]pace:| value:|raggedO|isRagged", line)
            ]
            found.append((record[0], sorted(re.sub(rb"0x\w+", b"0x", line) for line in lines)))
    return found


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["legacy", "pytorch", "transformer", "kinds", "rnn"])
def test_replaying_a_log_with_logging_on_gives_the_same_calls(name, replay, tmp_path):
    """On the GPU and the cuDNN of the logs, an H200 and 9.19, even the engines are the same."""
    script, again = tmp_path / "script.py", tmp_path / "again.log"
    script.write_text(replay(recorded(name)))
    result = python(script, CUDNN_LOGLEVEL_DBG="3", CUDNN_LOGDEST_DBG=str(again))
    assert result.returncode == 0, result.stderr
    first, second = shown(recorded(name)), shown(again.read_bytes())
    assert [function for function, _ in second] == [function for function, _ in first]
    if b"(v91900 " in again.read_bytes() and b"NVIDIA H200" in again.read_bytes():
        assert second == first
    else:
        shapes = [
            [[x for x in lines if re.search(rb"dimA.*\d", x)] for _, lines in c]
            for c in (first, second)
        ]
        assert shapes[1] == shapes[0]


@pytest.mark.parametrize(("name", "count"), [("legacy", 4), ("pytorch", 5), ("transformer", 4)])
def test_the_comparison_of_logs_sees_each_call_and_its_fields(name, count):
    assert len(shown(recorded(name))) == count
    assert shown(
        recorded(name).replace(b"val=[8,", b"val=[9,").replace(b"val=[4,", b"val=[5,")
    ) != shown(recorded(name))

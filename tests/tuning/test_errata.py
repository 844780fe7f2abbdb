import pytest

import cydnn
from cydnn import capi
from cydnn.runtime import devices, libraries
from cydnn.runtime.layouts import Layout
from cydnn.tuning import errata
from cydnn.tuning.ways import Way
from support import assert_close
from support.convolutions import Case

WAY = Way(cydnn.Engine(0), capi.CUDNN_FMA_MATH, (), lambda: None)


@pytest.fixture
def machine(monkeypatch, cpu_handle):
    def pretend(capability, cudnn=91900, cublas=130100):
        properties = devices.Properties("a GPU", capability, 1, 0, 0)
        monkeypatch.setattr(devices, "properties", lambda ordinal: properties)
        monkeypatch.setattr(libraries, "cudnn_version", lambda: cudnn)
        monkeypatch.setattr(errata, "cublas_version", lambda: cublas)
        return cpu_handle

    return pretend


@pytest.mark.parametrize(
    ("capability", "cublas", "engine", "is_refused"),
    [
        ((12, 0), 130600, 58, True),
        ((12, 0), 130600, 63, True),
        ((12, 0), 130601, 58, False),
        ((12, 0), 130600, 59, False),
        ((9, 0), 130600, 58, False),
    ],
)
def test_an_engine_that_faults_is_refused_only_where_it_does(
    machine, capability, cublas, engine, is_refused
):
    way = errata.applied(WAY, machine(capability, cublas=cublas), "forward", engine)
    assert ("illegal memory" in (way.forbidden or "")) == is_refused


@pytest.mark.parametrize(
    ("cudnn", "operation", "deterministic"),
    [(92301, "forward", False), (92400, "forward", True), (92301, "backward_data", True)],
)
def test_an_engine_that_does_not_repeat_its_bits_says_so(machine, cudnn, operation, deterministic):
    assert errata.applied(WAY, machine((8, 6), cudnn), operation, 5).deterministic == deterministic


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("cudnn", "rank", "notes"), [(91400, 5, ("doubted",)), (91500, 5, ()), (91400, 4, ())]
)
def test_3d_convolutions_are_doubted_on_the_versions_that_break_some(
    gpu_handle, monkeypatch, cudnn, rank, notes
):
    monkeypatch.setattr(libraries, "cudnn_version", lambda: cudnn)
    assert errata.doubted(WAY, gpu_handle, Layout.packed("float16", (2,) * rank)).notes == notes


def test_a_handle_and_a_variable_exclude_engines(cpu_handle, monkeypatch):
    monkeypatch.setenv("CYDNN_EXCLUDE", "7, graph:1")
    handle = cydnn.Handle(exclude=[3, "forward:5"])
    asked = [("graph", 3), ("forward", 5), ("backward_data", 5), ("forward", 7), ("forward", 1)]
    assert [errata.applied(WAY, handle, *pair).forbidden for pair in asked] == [
        "the handle excludes it",
        "the handle excludes it",
        None,
        "CYDNN_EXCLUDE excludes it",
        None,
    ]
    assert handle.exclude == ["3", "forward:5"]


@pytest.mark.parametrize("given", ["fwd:5", -1, [1.5], None, "engine 5"])
def test_what_names_no_engine_is_refused(cpu_handle, given):
    with pytest.raises(cydnn.ArgumentError, match="exclude takes engines such as 58 or forward:5"):
        cydnn.Handle(exclude=given)


@pytest.mark.gpu
def test_an_excluded_engine_runs_in_no_plan_and_no_search(gpu_handle):
    case = Case()
    case.run(gpu_handle)
    first = gpu_handle.plans[0][1].choice
    gpu_handle.exclude = f"forward:{first.number}"
    assert_close(case.run(gpu_handle), case.expected())
    assert [row.choice == first for _, row in gpu_handle.plans] == [False]
    assert [row.refusal for row in case.search(gpu_handle) if row.choice == first] == [
        "the handle excludes it"
    ]
    with pytest.raises(cydnn.NotSupportedError, match="the handle excludes it"):
        case.run(gpu_handle, algo=first)

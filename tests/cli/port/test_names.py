from typing import NoReturn

import pytest

from cydnn import capi
from cydnn.cli.port import nvidia
from cydnn.cli.port.catalog import entry
from support import headers, tables


def verdicts(document):
    return {name["name"]: name["verdict"] for name in document["names"]}


def lines(document):
    return {name["name"]: [place["line"] for place in name["places"]] for name in document["names"]}


@pytest.fixture
def without(monkeypatch):
    """Take names out of capi, so that no test depends on what it lacks today."""

    def without(*names):
        for name in names:
            monkeypatch.delattr(capi, name, raising=False)

    return without


def test_each_name_has_its_verdict_and_its_form(survey, without):
    without("cudaBindless", "cudaIpcOpenMemHandle", "cublasZhemm")
    document = survey("""void f() {
        cudnnSetFilter4dDescriptor(w, CUDNN_DATA_FLOAT, CUDNN_TENSOR_NCHW, 1, 2, 3, 4);
        cudnnGetPooling2dForwardOutputDim(p, x, &n, &c, &h, &w);
        cudnnSaveAlgorithm(handle); cudaIpcOpenMemHandle(&p, h, 0); cublasZhemm(h); cudaBindless();
    }""")
    assert verdicts(document) == {
        "cudnnSetFilter4dDescriptor": "works",
        "CUDNN_DATA_FLOAT": "works",
        "CUDNN_TENSOR_NCHW": "works",
        "cudnnGetPooling2dForwardOutputDim": "changes",
        "cudnnSaveAlgorithm": "replaced",
        "cudaIpcOpenMemHandle": "missing",
        "cublasZhemm": "missing",
        "cudaBindless": "unknown",
    }
    python = {name["name"]: name["python"] for name in document["names"]}
    assert python["cudnnGetPooling2dForwardOutputDim"] == (
        "n, c, h, w = cudnnGetPooling2dForwardOutputDim(poolingDesc, inputTensorDesc)"
    )
    assert "use cydnn.Algorithm" in python["cudnnSaveAlgorithm"]
    assert python["cudaIpcOpenMemHandle"] == "cuda.bindings.runtime.cudaIpcOpenMemHandle"


def test_the_verdicts_follow_capi(survey, monkeypatch):
    def made(size: int, kind: int = 0) -> "list[int]": ...
    def done(size: int) -> None: ...
    def gone(*arguments) -> NoReturn:
        """cudaGone was dropped; use cudaDone."""

    for name, function in {"cudaMade": made, "cudaDone": done, "cudaGone": gone}.items():
        monkeypatch.setattr(capi, name, function, raising=False)
    names = survey("void f() { cudaMade(&p, 1); cudaDone(1); cudaGone(); }")["names"]
    assert [(name["verdict"], name["python"]) for name in names] == [
        ("replaced", "dropped; use cudaDone"),
        ("changes", "cudaMade(size, kind=0) -> list[int]"),
        ("works", "cudaDone(size)"),
    ]


def test_capis_advice_on_another_library_is_the_replacement(survey, monkeypatch):
    def advise(name):
        raise AttributeError(f"module 'cydnn.capi' has no attribute {name!r}. See elsewhere.")

    monkeypatch.setattr(capi, "__getattr__", advise, raising=False)
    names = survey("#define NCCL_CHECK(x) x\nvoid f() { NCCL_CHECK(ncclAllReduce(a)); }")["names"]
    assert [(x["name"], x["verdict"], x["python"]) for x in names] == [
        ("ncclAllReduce", "replaced", "See elsewhere.")
    ]


@pytest.mark.parametrize("library", ["cudnn", "cublas"])
def test_the_entries_agree_with_nvidias_prototypes(library):
    prototypes = {n: x for n, x in headers.functions(library).items() if hasattr(capi, n)}
    assert len(prototypes) > 100
    for name, (returns, parameters) in prototypes.items():
        found = entry(name)
        if found.verdict == "works":
            assert len(
                [*filter(None, found.python.partition("(")[2].rpartition(")")[0].split(","))]
            ) == len(parameters), name
        assert found.drops_status == returns.endswith("Status_t") or returns == "void", name
        assert all(parameters[position][0].endswith("*") for position, _ in found.scalars), name


@pytest.mark.parametrize("library", ["cudnn", "cublas"])
def test_the_scalars_are_those_of_the_tables(library):
    for functions in tables(library).families().values():
        for function in functions:
            wanted = [
                n
                for n, parameter in enumerate(function.parameters)
                if parameter.role in ("scalar", "value") or parameter.mode in ("Factor", "Revised")
            ]
            assert [n for n, _ in entry(function.name).scalars] == wanted, function.name


def test_every_name_of_capi_has_an_entry():
    assert {entry(name).verdict for name in capi.__all__} == {"works", "changes", "replaced"}


def test_comments_strings_and_dead_code_do_not_count(survey):
    source = r"""#include <cudaMalloc.h>
// cudaMalloc \
   cudaMalloc
/* cudaMalloc
*/ char c = '"', *s = "cudaMalloc \" // (", *r = R"x(cudaMalloc )" )x"; int n = 1'000 + cudaFree(0);
#if 0 // it's off
#ifdef A
cudaMalloc();
#else
cudaMalloc();
#endif
don't "cudaMalloc
#else
#define DROP(p) /* cudaMalloc */ \
    cudaFree(p) // cudaMalloc
#endif
#if CUDNN_MAJOR >= 8
#error cudaMalloc
#endif"""
    assert lines(survey(source)) == {"cudaFree": [5, 15], "CUDNN_MAJOR": [17]}


def test_a_programs_own_names_are_left_out(survey, without):
    without("cudaError", "cudaGraph_t")
    header = """
        #define CUDNN_CHECK(cudnnCall) cudnnCall
        namespace cudnn { template <class T> void cudnnMake(T* cudnnOut); }
        typedef struct { int cudaFlag; } cudaThing_t;
        enum Kind { CUDA_FAST, CUDA_SLOW = 2 };
        static const char* cublasGetErrorString(int);
        extern float **cudaBuffers;"""
    source = """
        #ifdef CUDNN_HALF
        int cudaError; std::vector<int> cudaList;
        #endif
        void f(cudaThing_t* t, cudaGraph_t) {
            CUDNN_CHECK(cudnn::cudnnMake(t->cudaFlag, t[0].cudaB, CUDA_FAST, CUDA_SLOW, cudaError));
            puts(cublasGetErrorString(cudaBuffers, cudaList)); n = 2 * CUDNN_DIM_MAX;
        }"""
    assert verdicts(survey({"own.h": header, "a.cpp": source})) == {
        "cudaGraph_t": "missing",
        "CUDNN_DIM_MAX": "works",
    }


def test_a_macro_from_a_header_that_was_not_given_is_not_missing(survey):
    assert verdicts(survey("#define G(T) cublas##T##gemm\nvoid f() { CUDNN_CHECK(g()); }")) == {
        "CUDNN_CHECK": "unknown",
        "cublas##": "unknown",
    }


def test_a_shim_does_not_hide_nvidias_name(survey, without):
    without("cudaMallocPitch")
    source = (
        "#ifdef HIP\n#define cudaMallocPitch hipMallocPitch\n#endif\nvoid f() { cudaMallocPitch(); }"
    )
    assert verdicts(survey(source)) == {"cudaMallocPitch": "missing"}


def test_names_of_device_code_stay(survey, without):
    without("cudaTextureObject_t", "cudaSurfaceObject_t")
    source = (
        "__global__ void k(cudaTextureObject_t t, cudaSurfaceObject_t s) {}\ncudaSurfaceObject_t s;"
    )
    assert verdicts(survey(source)) == {
        "cudaTextureObject_t": "works",
        "cudaSurfaceObject_t": "missing",
    }


def test_the_report_says_when_headers_are_lacking(port, monkeypatch, without):
    without("cublasZhemm")
    monkeypatch.setattr(nvidia, "_declared", lambda library: frozenset())
    _, output, _ = port({"a.c": "void f() { cublasZhemm(); }"}, "a.c")
    assert "Not known (1)" in output and "cuBLAS's headers are not installed" in output


def test_the_tables_say_what_to_write(port, without):
    without("cudaIpcOpenMemHandle")
    source = (
        "void f() { cudaIpcOpenMemHandle(); cudnnSaveAlgorithm(); cudaGetDevice(); curandState s; }"
    )
    output = " ".join(port({"a.c": source}, "a.c")[1].split())
    assert "cudaIpcOpenMemHandle cuda.bindings.runtime a.c:1" in output
    assert "use cydnn.Algorithm, which pickles: name where cudnnSaveAlgorithm a.c:1" in output
    assert "cudaGetDevice() -> int a.c:1" in output
    assert "curandState (device code) a.c:1" in output

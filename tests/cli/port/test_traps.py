import pytest

from cydnn import capi


def traps(survey, body, kind="status"):
    found = survey(f"int f() {{\n{body}\n}}")["traps"]
    return [trap for trap in found if trap["kind"] == kind]


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (
            "if (cudnnDestroy(h) != CUDNN_STATUS_SUCCESS) g();",
            "cudnnDestroy(...) != CUDNN_STATUS_SUCCESS",
        ),
        (
            "ok = CUBLAS_STATUS_SUCCESS == cublasCreate(&h);",
            "CUBLAS_STATUS_SUCCESS == cublasCreate(...)",
        ),
        ("assert((::cudaFree(p)) == 0);", "(::cudaFree(...)) == 0"),
        ("if (cudaFree(p)) g();", "if (cudaFree(...))"),
        ("ok = !cudaFree(p);", "!cudaFree(...)"),
        ("n = cudaFree(p) ? 1 : 2;", "cudaFree(...) ?"),
        ("if (a && cudaFree(p)) g();", "&& cudaFree(...)"),
        ("return cudaFree(p);", "return cudaFree(...)"),
        ("return (cudaFree(p));", "return (cudaFree(...))"),
        ("if (auto e = cudaFree(p)) g();", "if (auto e = cudaFree(...))"),
        ("if ((e = cudaFree(p)) != cudaSuccess) g();", "(e = cudaFree(...)) != cudaSuccess"),
        ("while (cudaEventQuery(e) == cudaErrorNotReady);", "cudaEventQuery(...) == cudaErrorNotReady"),
        ("EXPECT_EQ(cudaSuccess, cudaFree(p));", "EXPECT_EQ(cudaSuccess, cudaFree(...))"),
        ("auto s = cudaFree(p); if (s) g();", "if (s)"),
        ("s = cudnnDestroy(h); switch (s) {}", "switch (s)"),
        ("t->s = cudaFree(p); if (t->s != 0) g();", "t->s != 0"),
        ("#define C(x) if ((x) != CUDNN_STATUS_SUCCESS) g()", "(x) != CUDNN_STATUS_SUCCESS"),
        ("#define C(x) { cudnnStatus_t s = x; if (s) g(); }", "if (s)"),
        ("#define C(x) CHECK_EQ(x, cudaSuccess)", "CHECK_EQ(x, cudaSuccess)"),
    ],
)
def test_a_tested_status_is_a_trap(survey, body, code):
    assert [(trap["line"], trap["code"]) for trap in traps(survey, body)] == [(2, code)]


@pytest.mark.parametrize(
    "body",
    [
        "CHECK(cudnnDestroy(h)); cudaFree(p);",
        "if (a) cudaFree(p);",
        "if (cudnnGetVersion() != 90000 || !cudnnGetErrorString(s)) g();",
        "if (results[0].status == CUDNN_STATUS_SUCCESS || CUDNN_STATUS_SUCCESS == r->status) g();",
        "if (CUDNN_STATUS_SUCCESS == results[0].status) g();",
        "s = cudaFree(p); s = g(); if (s) g();",
        "s = cudaFree(p); }\nint g(int s) { if (s) g();",
        'puts("cudaFree(p) != cudaSuccess"); // cudaFree(p) != cudaSuccess',
    ],
)
def test_other_tests_are_no_trap(survey, body):
    assert traps(survey, body) == []


def test_a_status_that_python_has_too_is_no_trap(survey, monkeypatch):
    def last() -> "cudaError_t": ...  # noqa: F821

    monkeypatch.setattr(capi, "cudaLast", last, raising=False)
    body = "if (cudaLast() != cudaSuccess) g();\ncudaError_t e = cudaLast(); if (e != cudaSuccess) g();"
    assert traps(survey, body) == []


def test_the_advice_says_what_python_returns(survey):
    body = "if (cudaFree(p)) g(); if (cudaEventQuery(e)) g(); s = cudaMalloc(&p, 4); if (s) g();"
    assert [trap["advice"] for trap in traps(survey, body)] == [
        "no status",
        "cudaEventQuery returns a bool",
        "cudaMalloc returns its output",
    ]


def test_each_scalar_by_address_is_a_trap(survey):
    body = """cudnnAddTensor(g(h, 1), &one, d[0, 1], a,
        (void*) &s.zero, d, c); cublasSaxpy(h, n, Traits<float>::one, x, 1, y, 1);
        cudnnSetLRNDescriptor(d, 5, alpha, beta, 2); cudnnAddTensor(ALL_OF_THEM);"""
    assert [(trap["line"], trap["about"], trap["code"]) for trap in traps(survey, body, "scalar")] == [
        (2, "alpha", "&one"),
        (3, "beta", "(void*) &s.zero"),
        (3, "alpha", "Traits<float>::one"),
    ]


def test_the_tables_end_with_every_place_of_a_trap(port):
    source = "void f() {\n" + "if (cudaFree(p) != cudaSuccess) g();\n" * 5 + "}"
    _, output, _ = port({"a.c": source}, "a.c")
    names, _, end = output.partition("TRAP: a status is tested (5)")
    assert "a.c:2, 3, 4 and 2 more" in names and "a.c:2, 3, 4, 5, 6" in end
    assert "more" not in port({}, "a.c", "--all")[1]


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("if ((call) != 0) g()", "(call) != 0"),
        ("if (call) g()", "if (call)"),
        ("{ int e = (call); if (e) g(); }", "if (e)"),
        ("if ((call) != cudaSuccess) g()", "(call) != cudaSuccess"),
    ],
)
def test_a_macro_that_is_given_a_status_has_a_trap(survey, body, code):
    header = (
        f"#include <cudnn.h>\ncudnnHandle_t h;\n#define CHECK(call) {body}\n#define NEED(x) if (x) g()"
    )
    source = "void f() { CHECK(cudnnDestroy(h)); NEED(cudnnGetVersion()); }"
    found = survey({"a.c": source, "z.h": header})["traps"]
    assert [(trap["file"], trap["line"], trap["code"]) for trap in found] == [("./z.h", 3, code)]

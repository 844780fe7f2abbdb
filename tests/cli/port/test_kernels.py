import ast

from cydnn import ops
from support import ROOT

SOURCE = """#include "net/math.h"
#include <string.h>
__global__ void plain(float* x);
extern "C" __global__ void __launch_bounds__(256, 2) plain(float* x) { if (x) { x[0] = 1; } }
namespace net { namespace a::b { namespace {
template <typename T, int N, class U = Pair<T, T>>
static __global__ void scale(T* x,
                             int n) {
#if FAST
    for (;;) {
#else
    while (1) {
#endif
    }
}
} } template <> __global__ void fill<float>(float* x) {} }
__device__ float helper(float x) { return x; }
void host() { net::a::b::scale<Pair<int, int>, 4><<<1, 2>>>(x, 3);
    plain<<<1, 1>>>(x); }
"""


def test_kernels_are_listed_with_how_to_load_them(survey):
    headers = {"include/net/math.h": '#include "deep.h"', "other/deep.h": "", "own/string.h": ""}
    kernels = survey({"src/k.cu": SOURCE, **headers})["kernels"]
    launches = [[place["line"] for place in kernel["launches"]] for kernel in kernels]
    assert [(x["name"], x["line"], x["parameters"]) for x in kernels] == [
        ("plain", 4, "float* x"),
        ("net::a::b::scale", 7, "T* x, int n"),
        ("net::fill<float>", 16, "float* x"),
    ]
    assert launches == [[19], [18], []]
    assert kernels[1]["load"] == (
        "ops.Kernel.from_file('./src/k.cu', 'net::a::b::scale<T, N>', include=['include', 'other'])"
    )


def test_a_path_stays_text_in_the_report_and_a_literal_in_the_line(port):
    name = "[red]it's\x1b[2J\n:smile:.cu"
    status, output, _ = port({name: "__global__ void k() {}\nvoid f() { cudaFree(p); }"}, name)
    assert status == 0 and all(line.isprintable() for line in output.split("\n"))
    assert r"[red]it's\x1b[2J\n:smile:.cu:2" in output
    (line,) = (line for line in output.split("\n") if "from_file" in line)
    assert ast.literal_eval(ast.parse(line.strip()).body[0].value.args[0]) == name


def test_a_head_in_each_branch_of_an_if_hides_no_later_kernel(survey):
    source = """#ifdef WIDE
        __global__ void first(long n) { g(n,
        #else
        __global__ void first(int n) { g(
        #endif
        1); }
        __global__ void second() {}"""
    assert [(x["name"], x["parameters"]) for x in survey(source)["kernels"]] == [
        ("first", "long n"),
        ("first", "int n"),
        ("second", ""),
    ]


def test_a_launch_belongs_to_one_kernel_by_preference_in_its_own_file(survey):
    kernel, launch = "__global__ void k() {}\n", "void f() { k<<<1, 1>>>(); }"
    kernels = survey({"a.cu": kernel * 2, "b.cu": kernel + launch, "c.cu": launch})["kernels"]
    assert [[place["file"] for place in x["launches"]] for x in kernels] == [["./c.cu"], [], ["./b.cu"]]


VARIED = """
__global__ void fill(int n) {}
__global__ void fill(int n, float* x, float value = 1.0f) {}
namespace net {
template <class T> __global__ void scale(T* x) {}
template <class T> __global__ void scale(T* x, int n) {}
}
#if defined(GPU)
#ifdef __CUDACC__
__global__ void guarded(float* x, float* y) {}
#endif
#else
__global__ void otherwise() {}
#endif
#define MAKE(name) __global__ void name(float* x) {}
MAKE(made)
"""


def test_each_line_loads_its_own_kernel(survey, cpu_handle):
    lines = [kernel["load"] for kernel in survey(VARIED)["kernels"]]
    kernels = [eval(line.replace("<T>", "<int>").replace("T*", "int*"), {"ops": ops}) for line in lines]
    ran = []
    for kernel, count in zip(kernels, [1, 3, 1, 2, 2, 0], strict=True):
        kernel.reference = lambda *arguments: ran.append(len(arguments))
        kernel(1, 1, *[0] * count)
    assert ran == [1, 3, 1, 2, 2, 0]


def test_the_examples_lack_nothing_and_their_checks_are_traps(survey):
    sources = {path.name: path.read_text() for path in (ROOT / "docs/examples").glob("*.[ch]*")}
    found = survey(sources)
    assert {name["verdict"] for name in found["names"]} == {"works", "changes"}
    assert len(found["kernels"]) == 6
    statuses = {trap["file"] for trap in found["traps"] if trap["kind"] == "status"}
    assert statuses == {"./layer.c", "./train.h"}

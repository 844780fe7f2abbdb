"""`ops.Kernel.from_file`. With no GPU, what is left of each file also runs in the emulator."""

import ctypes
import math
import os
import pickle
import sys
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cydnn
from cydnn import capi, ops
from support import headers

pytestmark = pytest.mark.usefixtures("device", "emulated_own")


@pytest.fixture
def write(tmp_path):
    def write(text, name="main.cu"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


def load(path, name="k", *include, **keywords):
    return ops.Kernel.from_file(path, name, *include, reference=print, **keywords)


def values_of(kernel, *arguments, count=1, dtype="float64"):
    """What one thread writes to its first parameter."""
    out = cydnn.empty(count + 2, dtype).fill(77)
    kernel(1, 1, out[1:-1], *arguments)
    first, *values, last = out.to_host()
    assert first == last == 77
    return values


LAYER = """
#include <vector>
#include <boost/shared_ptr.hpp>
#include "cuda_runtime.h"
#include "cudnn.h"
extern "C" {
#include "util.h"
}
#include <net/range.hpp>
using namespace std;
using namespace boost;

static std::vector<int> data;
namespace net { namespace gpu {

template <typename T, int STEP = 2>
static __global__ void
stretch(const int n, Mode mode, const T* data, T* out) {
    for (int i : Range(n)) out[i] = mode == TWICE ? twice(data[i]) : STEP + data[i];
}

template <typename T>
void Layer<T>::forward(const vector<Blob<T>*>& bottom) {
    const char* text = "}; __global__ void no() {";  /* } */
    stretch<T><<<blocks(n), 256>>>(n, TWICE, bottom[0]->data(), out);  // it's }
    if (failed) throw std::runtime_error(R"x(")})x");
}
INSTANTIATE(Layer);
}}
int main() { std::cout << "\\"}" << '}' << 1'000; }
"""
UTIL = """
#pragma once
#include <stdio.h>
#include <pthread.h>
#include "util.h"
#define DEVICE __host__ __device__ inline
typedef enum { ADD, TWICE = 5 } Mode;
typedef struct { pthread_t thread; FILE* log; } Loader;
void fail(const char* why);
DEVICE float twice(float x) { return 2 * x; }
"""
RANGE = """
#include "../../util.h"
class Range : public Empty {
  public:
    explicit Range(const std::string& text) : last{parse(text)}, first(0) {}
    DEVICE Range(int n) : first{int(blockIdx.x * blockDim.x + threadIdx.x)}, last(n) {}
    std::string describe() const;
    friend std::ostream& operator<<(std::ostream& out, const Range& range) { return out; }
    struct Step {
        int at;
        DEVICE int operator*() const { return at; }
        DEVICE void operator++() { at += blockDim.x * gridDim.x; }
        DEVICE bool operator!=(Step end) const { return at < end.at; }
    };
    DEVICE Step begin() const { return {first}; }
    DEVICE Step end() const;
  private:
    int first, last;
};
DEVICE Range::Step Range::end() const { return {last}; }
""".replace("class Range", "struct Empty {};\nclass Range")


@pytest.mark.parametrize("name", ["stretch<float>", "net::gpu::stretch<float, 2>"])
def test_a_kernel_runs_from_among_host_code_and_headers(write, name):
    write(UTIL, "util.h")
    include = write(RANGE, "include/net/range.hpp").parents[1]
    kernel = load(write(LAYER), name, [include])
    x, y = cydnn.to_device(np.arange(301, dtype="float32")), cydnn.empty(302).fill(-1)
    kernel(2, 32, 300, 5, x, y[1:])
    assert_array_equal(y.to_host(), [-1, *range(0, 600, 2), -1])
    kernel(2, 32, 300, 0, x, y[1:])
    assert_array_equal(y.to_host(), [-1, *range(2, 302), -1])


SEVEN = "__global__ void k(double* y) { *y = seven(); }\n"
WAYS_TO_SEVEN = {
    "constants": "const int A = 3, B(4); constexpr int seven() { return A + B; }",
    "host overload": "int seven(std::string s) { return 1; } __device__ int seven() { return 7; }",
    "specialisation": """template <class T = int> struct Of { static const int n = 1; };
        template <> struct Of<int> { static const int n = 7; };
        __device__ int seven() { return Of<>::n; }""",
    "pointer to function": """typedef int (*Get)(); __device__ int get() { return 7; }
        __device__ int seven() { Get f = get; return f(); }""",
    "free operator": """struct P { int n; }; __device__ int operator<(P a, P b) { return a.n + b.n; }
        __device__ int seven() { return P{3} < P{4}; }""",
    "table": "__device__ const int TABLE[] = {1, 7}; __device__ int seven() { return TABLE[1]; }",
    "branches that each open a brace": """#if 0
        it's broken
        #elif defined(OTHER)
        __device__ int seven(int n) {
        #else
        __device__ int seven() {
        #endif
        return 7; }
        void host() { launch<<<1, 1>>>(); }""",
    "macro that pastes a name": """#define MAKE(name, n) __device__ int name##ven() { return n; } \\
            __global__ void name##_kernel() {} \\
            void name##_launch() { name##_kernel<<<1, 1>>>(); }
        MAKE(se, 7)
        MAKE(other, std::rand())""",
    "macros for a namespace": """#define BEGIN namespace inner {
        #define END }
        BEGIN
        void host() { std::puts(""); }
        __device__ int seven() { return 7; }
        END
        using inner::seven;""",
    "layout": """#define ALIGNED(n) __attribute__((aligned(n)))
        struct ALIGNED(32) S { S() = default; void log(std::string);
            int (*f)(int); ALIGNED(16) char c; ALIGNED(16) char d; };
        __device__ int seven() { return sizeof(S) - 57; }""",
    "local name of a host's type": """struct image { std::string path; }; const std::string label = "a";
        __device__ int seven() { const int image = 3; int label = 4; return image + label; }""",
}


@pytest.mark.parametrize("way", WAYS_TO_SEVEN)
def test_what_a_kernel_refers_to_is_kept(write, way):
    assert values_of(load(write(f"{WAYS_TO_SEVEN[way]}\n{SEVEN}"))) == [7]


def test_the_c_librarys_constants_are_there(write):
    constants = {
        **{"M_PI": math.pi, "M_E": math.e, "M_SQRT2": 2**0.5, "M_SQRT1_2": 0.5**0.5},
        **{"M_LN2": math.log(2), "M_LN10": math.log(10), "M_LOG2E": math.log2(math.e)},
        **{"M_LOG10E": math.log10(math.e), "M_PI_2": math.pi / 2, "M_PI_4": math.pi / 4},
        **{"M_1_PI": 1 / math.pi, "M_2_PI": 2 / math.pi, "M_2_SQRTPI": 2 / math.sqrt(math.pi)},
        **{"FLT_MAX": float(np.finfo("f").max), "DBL_EPSILON": 2.0**-52, "INT_MAX": 2**31 - 1},
        **{"FLT_MIN": 2.0**-126, "FLT_EPSILON": 2.0**-23},
        **{"DBL_MAX": sys.float_info.max, "DBL_MIN": sys.float_info.min},
        **{"UINT8_MAX": 255, "sizeof(uint64_t)": 8, "sizeof(uint)": 4},
    }
    checks = "".join(f"static_assert({name} == {value!r});\n" for name, value in constants.items())
    source = f"""#include <float.h>\n#include <cmath>\n#include "stdint.h"
        __global__ void k(double* y) {{ {checks} y[0] = -INFINITY, y[1] = NAN, y[2] = HUGE_VAL; }}"""
    assert_array_equal(values_of(load(write(source)), count=3), [-np.inf, np.nan, np.inf])


@pytest.mark.parametrize(
    ("head", "statement"),
    [
        ("#include <algorithm>", "*y = std::max(std::exp(*y), std::numeric_limits<float>::min())"),
        ("using namespace std;", "*y = max(exp(*y), numeric_limits<float>::min())"),
        ("#include <cuda_bf16.h>\n#include <cuda.h>", "assert(y); *y = __nv_bfloat16(*y)"),
        ("#include <cublas_v2.h>", "*y = half(*y) + half(make_cuComplex(1, 2).x)"),
        ("#include <curand_kernel.h>", "curandStatePhilox4_32_10_t s{}; *y = curand_uniform(&s)"),
        ("#include <cub/cub.cuh>", "*y = cub::BlockReduce<float, 32>().Sum(*y)"),
        ("#include <cooperative_groups.h>\nnamespace cg = cooperative_groups;", "cg::this_grid()"),
    ],
)
def test_nvidias_headers_and_std_serve_a_kernel(write, head, statement):
    if "curand" in head:
        headers.installed("curand")
    kernel = load(write(f"{head}\n__global__ void k(float* y) {{ {statement}; }}"))
    assert kernel._compile((9, 0)).symbol == "_Z1kPf"


def test_a_member_after_an_unknown_macro_keeps_its_place(write):
    path = write(
        "struct S { char a; WIDE(N) char b; }; __global__ void k(double* y) { *y = sizeof(S); }"
    )
    assert values_of(load(path, options=["-DWIDE(n)=alignas(n)", "-DN=8"])) == [16]


def test_options_reach_the_preprocessor(write):
    path = write("""typedef short Narrow;
        #ifdef GPU
        __global__ void k(double* y) { *y = sizeof(REAL); }
        #endif""")
    assert values_of(load(path, options=["-DGPU", "-DREAL=Narrow", "--use_fast_math"])) == [2]


def test_an_overload_is_named_by_a_cast(write):
    path = write("__global__ void k(double* y) { *y = 1; } __global__ void k(int* y) { *y = 2; }")
    assert values_of(load(path, "(void(*)(int*))k"), dtype="int32") == [2]
    with pytest.raises(cydnn.CompileError, match="an overload as in"):
        values_of(load(path))


def test_a_changed_header_is_compiled_anew_and_a_pickle_needs_no_files(write):
    path, pickles = write('#include "n.h"\n__global__ void k(double* y) { *y = N; }'), []
    for value in 1, 2:
        header = write(f"#define N {value}", "n.h")
        kernel = load(path)
        assert values_of(kernel) == [value]
        pickles.append(pickle.dumps(kernel))
    path.unlink(), header.unlink()
    assert [values_of(pickle.loads(each)) for each in pickles] == [[1], [2]]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("cp1252", "\r")])
def test_a_file_reads_as_editors_save_it(write, encoding, newline):
    text = "#define SEVEN \\\n 7 // größer\n__global__ void k(double* y) { *y = SEVEN; } // end"
    path = write(text.replace("\n", newline).encode(encoding), 'a "b" \\ é/main.cu')
    assert values_of(load(path)) == [7]


def test_a_compile_error_gives_its_file_and_line(write):
    header = write("void host() {\n}\n/*\n*/ __device__ int f() { return nothing; }", "f.cuh")
    path = write(
        '#include <lib/x.h>\n#include "f.cuh"\nint g() {\n}\n__global__ void k() { f(), g(); }'
    )
    with pytest.raises(cydnn.CompileError) as caught:
        load(path)(1, 1)
    message = str(caught.value)
    assert f'{header}(4): error: identifier "nothing"' in message
    assert f'{path}(5): error: identifier "g"' in message
    assert "<lib/x.h>" in message and "\0" not in message


def test_a_compile_error_of_a_text_has_no_nul():
    with pytest.raises(cydnn.CompileError, match=r"source.cu\(2\)") as caught:
        ops.Kernel("\n__global__ void k() { y = 1; }", "k")(1, 1)
    assert "\0" not in str(caught.value)


def test_only_a_header_that_the_kernel_uses_may_refuse_the_compiler(write):
    write("#error no Fortran\nvoid solve();", "host.h")
    write("#error no GPU\n#define N 1", "n.h")
    kernel = "\n__global__ void k(double* y) { *y = N; }"
    assert values_of(load(write('#include "host.h"\n#define N 2' + kernel))) == [2]
    with pytest.raises(cydnn.CompileError, match="no GPU"):
        values_of(load(write('#include "n.h"' + kernel)))


def test_a_missing_header_is_told_if_the_preprocessor_reaches_it(write):
    path = write('#ifdef TUNED\n#include "tuned.h"\n#endif\n__global__ void k(double* y) { *y = 1; }')
    with warnings.catch_warnings(action="error"):
        assert values_of(load(path)) == [1]
    with pytest.warns(UserWarning, match=r'without "tuned.h" of .*main.cu\(2\)') as caught:
        values_of(load(path, options="-DTUNED"))
    assert caught[0].filename == __file__


def test_constant_memory_that_only_the_host_fills_is_told(write):
    with pytest.warns(UserWarning, match="reads zeros from taps in"):
        load(
            write(f"__constant__ int taps[3]; __constant__ int unused;\n#define seven() *taps\n{SEVEN}")
        )


TWO = "namespace a { __global__ void k() {} } namespace b { __global__ void k() {} }"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda path: load(path.with_name("no.cu")), "cannot read .*no.cu: No such file"),
        (lambda path: load(path.parent), "is not a regular file"),
        (lambda path: load(os.devnull), "is not a regular file"),
        (lambda path: load(3), "path: expected a path, not 3"),
        (lambda path: load(path, None), "name must be a string"),
        (lambda path: load(path, "j"), "has no kernel j; it has a::k, b::k"),
        (lambda path: load(path, "k"), "k may be a::k or b::k"),
        (lambda path: load(path, "a::k", [path]), "include: .*main.cu is not a folder"),
        (lambda path: load(path, "a::k", options=["GPU"]), "options: expected a word such as"),
        (lambda path: load(path, "a::k", options=["-I."]), "from the folders of include="),
        (lambda path: load(path, "a::k", options=["-Wall"])(1, 1), "unrecognized option -Wall"),
        (lambda path: load(path, "a::k")(1, 1, stream="main"), "expected a stream"),
        (lambda path: load(path, "a::k")(1, 1, stream=0, handle=cydnn.Handle()), "not both"),
    ],
)
def test_mistakes_are_explained(write, call, message):
    with pytest.raises(cydnn.Error, match=message):
        call(write(TWO))


def test_a_file_that_is_not_utf_8_is_refused(write):
    with pytest.raises(cydnn.ArgumentError, match="not source code in UTF-8"):
        load(write(TWO.encode("utf-16")))


class Pair(ctypes.Structure):
    _fields_ = ("whole", ctypes.c_int), ("real", ctypes.c_double)


EVERY_KIND = """
enum class Small : unsigned char { A, B };
struct Pair { int whole; double real; };
__global__ void k(double* y, signed char a, float b, unsigned long c, Small d, Pair e, short f, bool g,
                  double h, const int* i) {
    y[0] = a, y[1] = b, y[2] = c, y[3] = int(d), y[4] = e.whole, y[5] = e.real, y[6] = f, y[7] = g;
    y[8] = h, y[9] = i ? *i : -1;
}"""


def test_the_bytes_of_each_kind_of_argument_arrive(write):
    kernel, three = load(write(EVERY_KIND)), cydnn.empty(1, "int32").fill(3)
    plain = -128, 0.1, 1 << 63, 1, Pair(4, 0.5), -300, True, 1 << 60, three
    expected = [-128, np.float32(0.1), 2.0**63, 1, 4, 0.5, -300, 1, 2.0**60, 3]
    assert values_of(kernel, *plain, count=10) == expected
    wrapped = np.int64(-128), ctypes.c_float(0.1), np.uint64(1 << 63), b"\1", bytes(Pair(4, 0.5))
    wrapped += -300.0, np.True_, np.float32(2**60), ctypes.c_void_p(three.ptr)
    assert values_of(kernel, *wrapped, count=10) == expected
    assert values_of(kernel, *plain[:-1], None, count=10)[-1] == -1
    assert values_of(kernel, *plain[:-1], three.ptr, count=10)[-1] == 3
    for at, wrong in (
        (0, 128),
        (1, 1e39),
        (2, -1),
        (3, 256),
        (5, 1 << 15),
        (5, np.int32(1 << 15)),
        (8, -8),
    ):
        with pytest.raises(cydnn.RangeError, match=f"argument {at + 1}: .* does not fit"):
            values_of(kernel, *plain[:at], wrong, *plain[at + 1 :], count=10)


COUNT = "__global__ void k(float* y) { y[threadIdx.x] += 1; }"


def test_launches_on_different_streams_keep_their_order(write, device):
    kernel, pointer = load(write(COUNT)), capi.cudaMalloc(4 * 7, "float32")
    capi.cudaMemset(pointer, 0, 4 * 7)
    streams = [cydnn.Stream(), 0, capi.cudaStreamCreate()]
    for stream in streams * 3:
        kernel(1, 5, pointer + 1, stream=stream)
    assert_array_equal(pointer.to_host(), [0, 9, 9, 9, 9, 9, 0])
    streams[0].close()
    with pytest.raises(cydnn.StateError, match="k: the stream is closed"):
        kernel(1, 5, pointer, stream=streams[0])


@pytest.mark.gpu
@pytest.mark.parametrize("device", [0], indirect=True)
def test_a_launch_goes_to_the_stream_that_is_given(write, handle):
    kernel, y = load(write(COUNT)), cydnn.zeros(5)
    kernel(1, 5, y)
    with handle.capture() as graph:
        kernel(1, 5, y, stream=handle.stream)
    assert_array_equal(y.to_host(), 1)
    graph.launch()
    assert_array_equal(y.to_host(), 2)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_reference_gets_arrays_of_the_parameters_types(write, monkeypatch):
    monkeypatch.undo()  # the emulator
    source, got = "__global__ void k(float* a, const short* b, void* c, double* d) {}", []
    kernel = ops.Kernel.from_file(write(source), "k", reference=lambda *arrays: got.extend(arrays))
    a, d = capi.cudaMalloc(14), cydnn.zeros((2, 3), "float64")
    kernel(1, 1, a, capi.cudaMalloc(8)[2:], capi.cudaMalloc(3), d)
    kinds = [(array.dtype.name, array.shape) for array in got]
    assert kinds == [("float32", (3,)), ("int16", (3,)), ("uint8", (3,)), ("float64", (2, 3))]
    got[0][:] = 1.5
    assert_array_equal(a.to_host()[:12].view("float32"), 1.5)

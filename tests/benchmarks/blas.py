"""`blas.matmul` beside PyTorch: the GPU's time for large products, the host's for small ones."""

import timeit
from functools import partial

import torch
from harness import heading, medians, replayer, report

import cydnn
from cydnn import blas

CALLS = 100  # too few to fill the launch queue, which would time the GPU


def gpu_time():
    a, b, out = (torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    contenders = {"blas.matmul": blas.matmul, "torch.matmul": torch.matmul}
    times = medians(
        {name: replayer(partial(f, a, b, out=out), stream, 4) for name, f in contenders.items()}, 40
    )
    for name, seconds in times.items():
        report(f"8192^3 bfloat16, GPU time, {name}", 1e6 * seconds, unit="µs")
    report("over torch.matmul", times["blas.matmul"] / times["torch.matmul"])


def compare(what, ours, theirs, their_name):
    """Both give their result, and they must agree."""
    got, expected = torch.from_dlpack(ours()).float(), theirs().float()
    assert (got - expected).norm() < 1e-2 * expected.norm(), what
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    times = medians(
        {"blas.matmul": replayer(ours, stream, 4), their_name: replayer(theirs, stream, 4)}, 30
    )
    for name, seconds in times.items():
        report(f"{what}, GPU time, {name}", 1e6 * seconds, unit="µs")
    report(f"over {their_name}", times["blas.matmul"] / times[their_name])


def fp8(m=8192, n=14336, k=4096):
    a, w = (torch.randn(size, k, device="cuda").to(torch.float8_e4m3fn) for size in (m, n))
    out = torch.empty(m, n, device="cuda", dtype=torch.bfloat16)
    cases = {
        "a scale for each tensor": ((), (), False),
        "fast accumulation": ((), (), True),
        "scales by rows": ((m, 1), (1, n), False),
    }
    for words, (rows, columns, fast) in cases.items():
        s, t = torch.rand(rows, device="cuda"), torch.rand(columns, device="cuda")
        ours = partial(blas.matmul, a, w.T, scale_a=s, scale_b=t, fast_accumulation=fast, out=out)
        theirs = partial(torch._scaled_mm, a, w.T, s, t, out_dtype=out.dtype, use_fast_accum=fast)
        compare(f"{m}x{n}x{k} fp8, {words}", ours, theirs, "torch._scaled_mm")


def epilogue(m=8192, n=4096, k=1024):
    shapes = (m, k), (n, k), (n,), (m, n)
    x, w, bias, out = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes)

    def eager():
        return torch.nn.functional.gelu(torch.nn.functional.linear(x, w, bias), approximate="tanh")

    ours = partial(blas.matmul, x, w.T, bias=bias, activation="gelu_tanh", out=out)
    compare(f"{m}x{n}x{k} bfloat16 with bias and GELU", ours, eager, "eager PyTorch")


def fp8_host_time():
    a = torch.zeros(64, 64, device="cuda").to(torch.float8_e4m3fn)
    b, s = a.T, torch.ones((), device="cuda")
    calls = {
        "blas.matmul": lambda: blas.matmul(a, b, scale_a=s, scale_b=s),
        "torch._scaled_mm": lambda: torch._scaled_mm(a, b, s, s, out_dtype=torch.bfloat16),
    }
    times = medians({name: partial(timeit.timeit, f, number=CALLS) for name, f in calls.items()}, 100)
    for name, seconds in times.items():
        report(f"64^3 fp8, host time with allocation, {name}", 1e6 * seconds / CALLS, unit="µs")


def host_time():
    def timed(function, array):
        names = {"names": (function, array, array)}
        timer = timeit.Timer("f(a, b)", "f, a, b = names", globals=names)
        return lambda: timer.timeit(CALLS) / CALLS

    theirs = torch.zeros(64, 64, device="cuda")
    ours = {"DeviceArray": cydnn.zeros((64, 64)), "PyTorch": theirs}
    contenders = {f"blas.matmul, {name}": timed(blas.matmul, a) for name, a in ours.items()}
    times = medians(contenders | {"torch.matmul": timed(torch.matmul, theirs)}, 300)
    for name, seconds in times.items():
        report(f"64^3 float32, host time with allocation, {name}", 1e6 * seconds, unit="µs")
    for name in contenders:
        report(f"{name} over torch.matmul", times[name] / times["torch.matmul"])


if __name__ == "__main__":
    heading("Matrix products")
    gpu_time()
    fp8()
    epilogue()
    host_time()
    fp8_host_time()

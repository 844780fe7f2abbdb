"""The host's time for one call with all checks on, beside C and PyTorch.

x is 1x32x8x8 in float16 NHWC, the filter is 3x3, and all arrays are on the handle's stream. Figures are
medians of 300 turns of 100 calls, and a difference is the median of each turn's. "Unchecked" is the
least that any binding does: it passes plain ints on, and releases the GIL.

Hosts differ by a factor of two in every time, and by more in what `capi` adds. No one check stands out
in that, and the same steps cost more around the long legacy call.
Most of what a CuPy array adds is spent in CuPy's own attributes, such as `shape` and `strides`.
"""

import copy
import importlib.util
import statistics
import subprocess
import sysconfig
import tempfile
import timeit
from pathlib import Path

import cupy
import torch
from harness import heading, report, take_turns

import cydnn
from cydnn import capi, functional
from cydnn.runtime import libraries
from support import backend, headers

CALLS, ROUNDS = 100, 300  # too few calls to fill the launch queue, which would time the GPU


def build_peer():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("peer.c"), f"{folder}/peer.so"
        flags = ["-O2", "-shared", "-Xcompiler", "-fPIC", "-w", f"-I{headers.folder()}"]
        flags += [f"-I{sysconfig.get_path('include')}", "-Xlinker", libraries.load("cudnn").path]
        subprocess.run(["nvcc", source, *flags, "-o", library], check=True)
        return importlib.util.module_from_spec(importlib.util.spec_from_file_location("peer", library))


def without_cydnn(label, function, *arguments):
    """C gets copies of the descriptors, since ours are read anew at each call once C has them."""
    owned = [copy.copy(a) if hasattr(a, "contents") else a for a in arguments[1:]]
    words = [int(getattr(a, "ptr", a)) for a in (arguments[0], *owned)]
    return {
        f"{label}, C": lambda: function(CALLS, *words) / CALLS,
        f"{label}, unchecked": from_python(f"f{0, *words}", f=function, owned=owned),
    }


def from_python(statement, **names):
    """The names become local variables, as they would be in a function."""
    setup = "; ".join(f"{name} = names[{name!r}]" for name in names)
    timer = timeit.Timer(statement, setup, globals={"names": names})
    return lambda: timer.timeit(CALLS) / CALLS


def gap(times, ours, theirs):
    return 1e6 * statistics.median(a - b for a, b in zip(times[ours], times[theirs], strict=True))


def kept_packs(peer, handle):
    """`cudnnBackendExecute` on a convolution, and on causal attention, whose graph is large."""
    heading("A kept variant pack")
    for label, (plan, arrays) in backend.sample_plans(handle).items():
        pack = backend.pack_of(plan, arrays)
        addresses = handle._address, plan._address, pack._address
        ours = from_python(
            "f(h, plan, pack)", f=capi.cudnnBackendExecute, h=handle, plan=plan, pack=pack
        )
        both = {"C": lambda addresses=addresses: peer.execute(CALLS, *addresses) / CALLS, "capi": ours}
        median = {name: statistics.median(times) for name, times in take_turns(both, ROUNDS).items()}
        for name, seconds in median.items():
            report(f"{label}, {name}", 1e6 * seconds, unit="µs")
        report(f"capi over C: {label}", median["capi"] / median["C"])


def main():
    heading("A small convolution")
    peer, handle = build_peer(), cydnn.Handle()
    c_handle = cydnn.Handle.from_handle(handle._address)
    conv = cydnn.ConvolutionDescriptor(padding=1)
    xd = cydnn.TensorDescriptor((1, 32, 8, 8), "float16", "NHWC")
    wd = cydnn.FilterDescriptor((32, 32, 3, 3), "float16", "NHWC")
    yd, bd = conv.output_descriptor(xd, wd), cydnn.TensorDescriptor((1, 32, 1, 1), "float16", "NHWC")
    ours = {"x": xd.zeros(), "w": wd.zeros(), "y": yd.zeros(), "b": bd.zeros()}
    arrays = {
        "DeviceArray": ours,
        "PyTorch": {name: torch.from_dlpack(array) for name, array in ours.items()},
        "CuPy": {name: cupy.from_dlpack(array) for name, array in ours.items()},
    }
    algo = capi.cudnnFindConvolutionForwardAlgorithm(handle, xd, wd, conv, yd, 8)[0]
    legacy = copy.copy(conv)
    legacy.math_type, ws = algo.mathType, cydnn.empty(algo.memory, "uint8")
    names = {"handle": handle, "xd": xd, "wd": wd, "yd": yd, "bd": bd, "conv": conv}

    bias = "f(handle, 1.0, yd, y, 0.0, bd, b)"
    forward = "f(handle, 1.0, xd, x, wd, w, legacy, algo, ws, size, 0.0, yd, y)"
    kept = "conv.forward(handle, xd, x, wd, w, yd, y)"
    scratch = {"legacy": legacy, "algo": algo.algo, "ws": ws, "size": algo.memory}
    x, w, y, b = ours.values()
    c_arguments = xd, x, wd, w, legacy, algo.algo, ws, algo.memory, yd, y
    plan = conv.search_forward(handle, xd, wd, yd).best
    torch.backends.cudnn.benchmark = True

    def each_library(label, statement, **more):
        return {
            f"{label}, {n}": from_python(statement, **names, **more, **a) for n, a in arrays.items()
        }

    def with_plans(timer):
        def timed():
            capi.use_plans()
            seconds = timer()
            capi.use_plans(False)
            return seconds

        return timed

    ported = from_python(forward, f=capi.cudnnConvolutionForward, **names, **scratch, **ours)
    times = {}
    for group in (
        without_cydnn("bias gradient", peer.backward_bias, c_handle, yd, y, bd, b)
        | each_library("bias gradient", bias, f=capi.cudnnConvolutionBackwardBias),
        {
            **without_cydnn("legacy forward", peer.forward, c_handle, *c_arguments),
            "legacy forward, DeviceArray": ported,
            "legacy forward with use_plans, DeviceArray": with_plans(ported),
            "torch.conv2d": from_python("f(x, w, None, 1, 1)", f=torch.conv2d, **arrays["PyTorch"]),
            "Plan, DeviceArray": from_python("plan(x, w, y)", plan=plan, **ours),
            **each_library("conv.forward", kept),
            **each_library("functional.conv", "f(x, w, None, 1, 1)", f=functional.conv),
            "functional.conv with handle=, PyTorch": from_python(
                "f(x, w, None, 1, 1, handle=handle)", f=functional.conv, **names, **arrays["PyTorch"]
            ),
        },
    ):
        times |= take_turns(group, ROUNDS)
    median = {name: statistics.median(values) for name, values in times.items()}
    for name, seconds in median.items():
        report(name, 1e6 * seconds, unit="µs")

    for call in "bias gradient", "legacy forward":
        report(f"unchecked over C: {call}", gap(times, f"{call}, unchecked", f"{call}, C"), unit="µs")
        report(f"capi over C: {call}", gap(times, f"{call}, DeviceArray", f"{call}, C"), unit="µs")
    for library in "PyTorch", "CuPy":
        extra = gap(times, f"bias gradient, {library}", "bias gradient, DeviceArray") / 2
        report(f"more for each {library} array", extra, unit="µs")
    for peer_name in "torch.conv2d", "legacy forward, C":
        ratio = median["conv.forward, DeviceArray"] / median[peer_name]
        report(f"conv.forward over {peer_name}", ratio)
    ratio = median["functional.conv, DeviceArray"] / median["torch.conv2d"]
    report("functional.conv over torch.conv2d", ratio)
    ratio = median["functional.conv with handle=, PyTorch"] / median["torch.conv2d"]
    report("functional.conv with handle=, PyTorch, over torch.conv2d", ratio)
    kept_packs(peer, handle)


if __name__ == "__main__":
    main()

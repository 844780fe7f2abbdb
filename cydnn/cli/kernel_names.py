"""The names of the kernels that a way launches, read from a CUDA graph of one run."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import closing
from functools import partial

import cydnn
from cydnn.runtime import driver, graphs
from cydnn.tuning import planner
from cydnn.tuning.choices import Choice
from cydnn.tuning.scratch import Scratch
from cydnn.tuning.ways import Terms


def kernels_of(handle: cydnn.Handle, problem: cydnn.Problem, choice: Choice, terms: Terms) -> list[str]:
    """On a GPU, the kernels of one run, with its copies and fills."""
    with handle._on_private_stream() as (stream, _):
        _, runner = planner.first_that_runs(handle, problem, choice, terms, lambda runner: None)
        scratch = Scratch(problem, stream, check=False)
        scratch.reserve(runner.workspace_size)
        work = partial(runner.run, handle, scratch.addresses, scratch.workspace.ptr)
        work()  # the first run loads the kernels
        stream.synchronize()
        graphs.begin_capture(stream)
        try:
            work()
        finally:
            template = graphs.end_capture(stream)
        with closing(template):
            return list(names_in(stream._ordinal, int(template)))


def names_in(device: int, graph: int) -> Iterator[str]:
    """The work of a `CUgraph`, in the order that the driver lists its nodes."""
    call, types = partial(driver.call, device), driver.start().CUgraphNodeType
    others = {types.CU_GRAPH_NODE_TYPE_MEMCPY: "memcpy", types.CU_GRAPH_NODE_TYPE_MEMSET: "memset"}
    _, count = call("cuGraphGetNodes", graph, 0)
    nodes, _ = call("cuGraphGetNodes", graph, count)
    for node in nodes:
        node_type = call("cuGraphNodeGetType", node)
        if node_type == types.CU_GRAPH_NODE_TYPE_KERNEL:
            launch = call("cuGraphKernelNodeGetParams", node)
            if int(launch.func):
                yield demangled(call("cuFuncGetName", launch.func))
            else:
                yield demangled(call("cuKernelGetName", launch.kern))
        elif node_type == types.CU_GRAPH_NODE_TYPE_GRAPH:
            yield from names_in(device, int(call("cuGraphChildGraphNodeGetGraph", node)))
        elif node_type in others:
            yield others[node_type]


def demangled(symbol: bytes) -> str:
    """A kernel's name as profilers show it."""
    # cuDNN needs this library too. It would read a plain name such as "f" as that of a type.
    library = ctypes.CDLL("libstdc++.so.6")
    demangle = library["__cxa_demangle"]
    demangle.restype = ctypes.POINTER(ctypes.c_char)
    if symbol.startswith(b"_Z") and (text := demangle(symbol, None, None, None)):
        symbol = ctypes.string_at(text)
        library.free(text)
    return symbol.decode(errors="replace")

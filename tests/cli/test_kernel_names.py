import json

import pytest
from cuda.bindings import driver as bindings

from cydnn.cli import kernel_names, main
from cydnn.runtime import driver


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        (b"_ZN5cudnn4fillIfLi4EEEvPT_i", "void cudnn::fill<float, 4>(float*, int)"),  # as c++filt says
        (b"f", "f"),
        (b"_Z!", "_Z!"),
    ],
)
def test_names_are_as_profilers_show_them(symbol, name):
    assert kernel_names.demangled(symbol) == name


def test_a_graph_is_read_with_its_children_copies_and_fills(monkeypatch):
    """The driver is a stand-in, which answers with the bindings' own types."""
    graphs = {1: [10, 11, 12, 13], 2: [20, 21]}
    types = {10: "MEMSET", 11: "KERNEL", 12: "EMPTY", 13: "GRAPH", 20: "KERNEL", 21: "MEMCPY"}

    def launch(node):
        parameters = bindings.CUDA_KERNEL_NODE_PARAMS()
        setattr(parameters, "func" if node == 11 else "kern", node)
        return parameters

    answers = {
        "cuGraphGetNodes": lambda graph, count: (graphs[graph][:count], len(graphs[graph])),
        "cuGraphNodeGetType": lambda node: getattr(
            bindings.CUgraphNodeType, f"CU_GRAPH_NODE_TYPE_{types[node]}"
        ),
        "cuGraphKernelNodeGetParams": launch,
        "cuFuncGetName": lambda function: b"function%d" % int(function),
        "cuKernelGetName": lambda kernel: b"kernel%d" % int(kernel),
        "cuGraphChildGraphNodeGetGraph": lambda node: bindings.CUgraph(2),
    }
    assert all(hasattr(bindings, name) for name in answers)
    monkeypatch.setattr(driver, "start", lambda: bindings)
    monkeypatch.setattr(driver, "call", lambda device, name, *arguments: answers[name](*arguments))
    assert list(kernel_names.names_in(0, 1)) == ["memset", "function11", "kernel20", "memcpy"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "problem",
    [
        "--input 8x64x28x28 --filter 64x64x3x3 --format NHWC --direction all",
        "--input 8x64x28x28 --filter 64x1x7x7 --groups 64 --format NHWC",
        "--m 256 --n 256 --k 256",
        "--cell lstm --hidden-size 64 --steps 4 --batch 8",
    ],
)
def test_details_names_each_winners_kernels(problem, capsys):
    assert (
        main(
            ["bench", *problem.split(), "--dtype", "fp16", "--details", "--device", "0", "--json", "-"]
        )
        == 0
    )
    output, tables = capsys.readouterr()
    for record in json.loads(output)["problems"]:
        names = record["candidates"][0]["kernels"]
        assert set(names) - {"memset", "memcpy"}
        assert all(f"Kernel: {name}" in tables for name in names)

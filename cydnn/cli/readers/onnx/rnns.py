"""LSTM, GRU and RNN."""

from __future__ import annotations

from cydnn.cli.readers.onnx.nodes import Layer, Node, UnknownShape
from cydnn.cli.readers.onnx.shapes import RNNS
from cydnn.cli.values import Fields

_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"]}


def _rnn(node: Node) -> list[Layer]:
    x, w, recurrent = (node.graph.shape(node.input(place)) for place in range(3))
    if len(x) != 3 or len(w) != 3:
        raise UnknownShape
    steps, batch = x[1::-1] if node.integer("layout", 0) else x[:2]
    hidden = node.integer("hidden_size", recurrent[-1] if recurrent else 0)
    if min(steps, hidden, w[2]) < 1:
        raise UnknownShape
    kind, both = node.operator, node.text("direction") == "bidirectional"
    given = node.attributes["activations"].strings if "activations" in node.attributes else []
    activations = [name.decode(errors="replace").lower() for name in given]
    cell = kind.lower() if kind != "RNN" else "relu" if "relu" in activations else "tanh"
    usual = _ACTIVATIONS.get(kind, [cell])
    differences = {
        "other activations": activations not in ([], usual, 2 * usual),
        "peepholes": any(node.proto.input[7:]),
        "clip": "clip" in node.attributes,
        "input_forget": node.integer("input_forget", 0),
        "linear_before_reset=0": kind == "GRU" and not node.integer("linear_before_reset", 0),
    }
    for what in filter(differences.__getitem__, differences):
        node.warn(f"{kind} nodes with {what} are timed as cuDNN's plain cell")
    fields: Fields = {
        "cell": cell,
        "input_size": w[2],
        "hidden_size": hidden,
        "batch": node.batch(batch),
        "steps": steps,
        "bidirectional": both,
        "bias": "double" if any(node.proto.input[3:4]) else "none",
        "dtype": node.dtype(),
    }
    return [Layer("rnn", fields)]


READERS = dict.fromkeys(RNNS, _rnn)

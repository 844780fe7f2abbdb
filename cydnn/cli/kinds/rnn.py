"""RNNs, whose gradients are timed only as a part of training."""

from __future__ import annotations

from cydnn.cli.kinds.fields import BATCH, COMPUTE_TYPE, DTYPE, MATH_TYPE, Field
from cydnn.cli.kinds.kind import Kind
from cydnn.cli.kinds.row import Row
from cydnn.cli.values import Fields, Words, switch, whole
from cydnn.tuning.rnn import RNNProblem

_CELLS = Words(relu="vanilla rnn_relu", tanh="rnn_tanh", lstm="", gru="")
_BIASES = Words(double="true yes 1", none="false no 0", input="", recurrent="")
_HIDDEN, _STEPS = "hidden hidden_units hidden_dim units", "timesteps seq_len seq_length sequence_length"
FIELDS = (
    Field("cell", _CELLS, "relu, tanh, lstm or gru", True, synonyms="cell_type rnn_type", label="{}"),
    Field("hidden_size", whole, "the size of the state", True, synonyms=_HIDDEN, label="hidden {}"),
    Field("steps", whole, "the length of each sequence", True, synonyms=_STEPS),
    BATCH._replace(required=True),
    Field("input_size", whole, "by default the hidden size", label="input {}"),
    Field("layers", whole, "default 1", usual=1, synonyms="num_layers"),
    Field("bidirectional", switch, "run both ways", usual=False, synonyms="bidir"),
    Field("projection_size", whole, "for an LSTM", synonyms="proj_size", label="projected to {}"),
    Field("bias", _BIASES, "double (the default), input, recurrent or none"),
    *(COMPUTE_TYPE._replace(has_flag=False), DTYPE, MATH_TYPE),
)


def _from_row(row: Row) -> Fields:
    fields: Fields = {"batch": row.batch()}
    if "input" in row.cells and "input_size" not in row.cells:
        fields["input_size"] = row.number("input")
    if "steps" not in row.cells and "queries" in row.cells:  # seq_len, in a table with attention too
        fields["steps"] = row.number("queries")
    return fields


KIND = Kind(
    "rnn",
    "an RNN",
    RNNProblem.of,
    FIELDS,
    marks=("cell", "hidden_size"),
    directions=("forward", "training"),
    goes_without_saying=True,
    keywords=lambda fields: {"input_size": fields["hidden_size"], **fields},
    from_row=_from_row,
)

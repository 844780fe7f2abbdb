"""A program written for cuDNN 7's RNN calls, whose arguments are found by their C names."""

import inspect

import numpy as np

import cydnn
from cydnn._calls.options import as_data_type
from cydnn.capi import *

MODES = {"relu": CUDNN_RNN_RELU, "tanh": CUDNN_RNN_TANH, "lstm": CUDNN_LSTM, "gru": CUDNN_GRU}
GATES = {"relu": 1, "tanh": 1, "lstm": 4, "gru": 3}
PASSES = "cudnnRNNForwardTraining", "cudnnRNNBackwardData", "cudnnRNNBackwardWeights"
RESERVED = "kDesc keys cDesc cAttn iDesc iAttn qDesc queries dcDesc dcAttn dkDesc dkeys"


class Program:
    """`values` has every argument. With a `layout`, the sequences are described for the `Ex` calls."""

    def __init__(
        self, handle, cell="lstm", sizes=(7, 5, 2), lengths=(6, 5, 5, 2, 1), *, directions=1,
        projection=0, dtype="float64", layout=None, algo=CUDNN_RNN_ALGO_STANDARD, dropout=None,
        bias=CUDNN_RNN_DOUBLE_BIAS, input_mode=CUDNN_LINEAR_INPUT, trailing=(1,),
        math=CUDNN_DEFAULT_MATH,
    ):  # fmt: skip
        inputs, hidden, self.layers = sizes
        self.handle, self.cell, self.directions, self.dtype = handle, cell, directions, dtype
        self.rnn, data_type = cudnnCreateRNNDescriptor(), as_data_type(dtype)
        precision = CUDNN_DATA_DOUBLE if dtype == "float64" else CUDNN_DATA_FLOAT
        cudnnSetRNNDescriptor_v6(
            handle, self.rnn, hidden, self.layers, dropout, input_mode, directions - 1, MODES[cell],
            algo, precision,
        )  # fmt: skip
        cudnnSetRNNBiasMode(self.rnn, bias)
        cudnnSetRNNMatrixMathType(self.rnn, math)
        if projection:
            cudnnSetRNNProjectionLayers(handle, self.rnn, projection, 0)
        if layout:
            cudnnSetRNNPaddingMode(self.rnn, CUDNN_RNN_PADDED_IO_ENABLED)

        def tensor(*shape):
            return cydnn.TensorDescriptor(shape, dtype)

        # The `Ex` calls take their sizes from steps that all have the whole batch.
        steps, batch = max(lengths), len(lengths)
        batches = [batch if layout else sum(n > step for n in lengths) for step in range(steps)]
        self.steps = [tensor(count, inputs, *trailing) for count in batches]
        self.values = dict.fromkeys(RESERVED.split()) | {"handle": handle, "rnnDesc": self.rnn}
        self.values["seqLength"], self.forms = steps, {}
        for name, size in ("x", inputs), ("y", directions * (projection or hidden)):
            form = cydnn.RNNDataDescriptor(lengths, size, dtype, layout or "packed", padding_fill=None)
            for each in name, f"d{name}":
                stepwise = [tensor(count, size, *trailing) for count in batches]
                self.add(each, form if layout else stepwise, form.contents.layout.shape)
                self.forms[each] = form.contents
        for name, size in ("h", projection or hidden), ("c", hidden):
            shape = self.layers * directions, batch, size
            for each in f"{name}x", f"{name}y", f"d{name}x", f"d{name}y":
                self.add(each, tensor(*shape, *trailing[1:]), shape)

        count = cudnnGetRNNParamsSize(handle, self.rnn, self.steps[0], data_type)
        count //= np.dtype(dtype).itemsize
        for name in "w", "dw":
            self.add(name, cydnn.FilterDescriptor((count, 1, 1), dtype), count, 0)
        for name, query in (
            ("workSpace", cudnnGetRNNWorkspaceSize),
            ("reserveSpace", cudnnGetRNNTrainingReserveSize),
        ):
            size = self.values[f"{name}SizeInBytes"] = query(handle, self.rnn, steps, self.steps)
            self.values[name] = cudaMalloc(size)
        self.suffix = "Ex" if layout else ""

    def add(self, name, descriptor, shape, fill=np.nan):
        self.values[f"{name}Desc"] = descriptor
        self.values[name] = cydnn.to_device(np.full(shape, fill, self.dtype))

    def fill(self, value, *names):
        for name in names:
            self.values[name].fill(value)
        return self

    def put(self, name, host):
        """Sequences are given as (steps, batch, size)."""
        if name in self.forms:
            padded, host = host, np.zeros(self.values[name].shape)
            self.forms[name].pack(padded, host)
        self.values[name].copy_from(host.astype(self.dtype))

    def get(self, name):
        host = self.values[name].to_host()
        return self.forms[name].unpack(host) if name in self.forms else host

    def arguments(self, name, **changes):
        function, values = getattr(cydnn.capi, name), self.values | changes
        return [values[key] for key in inspect.signature(function).parameters]

    def call(self, name, **changes):
        name += self.suffix
        getattr(cydnn.capi, name)(*self.arguments(name, **changes))
        return self

    def train(self, **changes):
        for name in PASSES:
            self.call(name, **changes)
        return self

    def place(self, query, layer, index, w):
        """A matrix or a bias in `w`, and the shape that its filter descriptor gets."""
        described = cudnnCreateFilterDescriptor()
        where = self.handle, self.rnn, layer, self.steps[0], self.values["wDesc"], w
        found = query(*where, index, described)
        return found, tuple(cudnnGetFilterNdDescriptor(described, 3).filterDimA)

    def parts(self, name):
        """For each of PyTorch's weights, the views of its gates in w or dw."""
        parts, gates = {}, GATES[self.cell]
        queries = {"weight": cudnnGetRNNLinLayerMatrixParams, "bias": cudnnGetRNNLinLayerBiasParams}
        for layer, index in np.ndindex(self.layers * self.directions, 2 * gates + 1):
            source = ("ih", "hh", "hr")[index // gates]
            end = f"{source}_l{layer // self.directions}" + "_reverse" * (layer % self.directions)
            for kind, query in queries.items():
                view, shape = self.place(query, layer, index, self.values[name])
                if view is not None:
                    view = view.reshape(shape[1:] if kind == "weight" else shape[1])
                    parts.setdefault(f"{kind}_{end}", []).append(view)
        return parts


def arguments_for(name, handle, algo):
    """Plausible values for all parameters of one of the old calls, after the passes that it needs."""
    layout = "seq_major" if name.endswith("Ex") else None
    program = Program(handle, "lstm", (8, 16, 1), (2, 2), dtype="float32", layout=layout, algo=algo)
    program.fill(0.5, "x", "dy", "hx", "cx", "dhy", "dcy")
    plain_name = name.removesuffix("Ex")
    for earlier in PASSES[: PASSES.index(plain_name)] if plain_name in PASSES else ():
        program.call(earlier)
    values = program.values | cudnnGetRNNDescriptor(handle, program.rnn)._asdict()
    if "Params" in name:
        values["xDesc"] = program.steps[0]
    return values | {
        **cudnnRNNGetClip(handle, program.rnn)._asdict(),
        **{"mode": CUDNN_LSTM, "dataType": CUDNN_DATA_FLOAT, "mType": CUDNN_TENSOR_OP_MATH},
        **{"biasMode": CUDNN_RNN_NO_BIAS, "recProjSize": 8, "outProjSize": 0, "minibatch": 2},
        "paddingMode pseudoLayer linLayerID": 0,
        "linLayerMatDesc linLayerBiasDesc": cudnnCreateFilterDescriptor(),
        "plan": cudnnCreatePersistentRNNPlan(program.rnn, 2, CUDNN_DATA_FLOAT),
    }

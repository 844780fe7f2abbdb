"""The host time that cuDNN 7's RNN calls add to today's, which are left out here. It needs no GPU."""

import sys
import timeit
from functools import partial
from pathlib import Path
from unittest import mock

import cydnn
from cydnn import capi
from cydnn._calls.generated import cudnn

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.rnn7 import PASSES, Program

NEW_CALLS = "cudnnRNNForward", "cudnnRNNBackwardData_v8", "cudnnRNNBackwardWeights_v8"


def main():
    cydnn.set_device("cpu")
    handle = cydnn.Handle()
    with mock.patch.multiple(cudnn, **dict.fromkeys(NEW_CALLS, lambda *arguments: None)):
        for steps, layout in (20, None), (200, None), (200, "seq_major"):
            program = Program(handle, lengths=[steps] * 16, dtype="float32", layout=layout)
            for name in (name + program.suffix for name in PASSES):
                call = partial(getattr(capi, name), *program.arguments(name))
                seconds = min(timeit.repeat(call, number=200, repeat=25)) / 200
                print(f"{1e6 * seconds:5.1f} µs  {name}, {steps} steps")


if __name__ == "__main__":
    main()

"""cuDNN 7's passes of an RNN. A plain call is its `Ex` form on the packed sequences of its steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from cydnn._calls.generated import cudnn as c
from cydnn._calls.generated import kinds
from cydnn._calls.manual.rnn_steps import snapshot
from cydnn.capi.rnn7.translation import Network, old_call, packed
from cydnn.runtime.c_values import is_null
from cydnn.runtime.errors import ArgumentError

if TYPE_CHECKING:
    from cydnn import FilterDescriptor, Handle, RNNDataDescriptor, RNNDescriptor, TensorDescriptor
    from cydnn.typing import Buffer

    Steps: TypeAlias = Sequence[TensorDescriptor]
    StateDesc: TypeAlias = TensorDescriptor | None

_WORDS = {
    "weightSpace": "w",
    "dweightSpace": "dw",
    "weightSpaceSize": "the network",
    "workSpaceSize": "workSpaceSizeInBytes",
    "reserveSpaceSize": "reserveSpaceSizeInBytes",
    "hDesc": "its descriptor",
    "cDesc": "its descriptor",
    "cudnnRNNForward": "forward pass",
    "cudnnRNNBackwardData_v8": "cudnnRNNBackwardData",
}
_GRADIENT_WORDS = _WORDS | {"xDesc": "dxDesc"}


def _check_reserved(names: str, *values: object) -> None:
    if not all(map(is_null, values)):
        raise ArgumentError(f"{names} are reserved, and must be None")


def _check_same_sequences(yDesc: RNNDataDescriptor, dyDesc: RNNDataDescriptor) -> None:
    """Today's call has one descriptor for both. Their padding values may differ, as neither is read."""
    y, dy = snapshot(yDesc, kinds.RNNData, "yDesc"), snapshot(dyDesc, kinds.RNNData, "dyDesc")
    if y is not dy and y.value[:5] != dy.value[:5]:
        raise ArgumentError(f"dyDesc must equal yDesc, and they are {dyDesc!r:.200} and {yDesc!r:.200}")


# Each C function's parameters stay a few to a line, in pairs of descriptor and array.
# fmt: off
def _forward(
    mode: int, handle: Handle, rnnDesc: RNNDescriptor, xDesc: RNNDataDescriptor, x: Buffer,
    hxDesc: StateDesc, hx: Buffer | None, cxDesc: StateDesc, cx: Buffer | None,
    wDesc: FilterDescriptor, w: Buffer, yDesc: RNNDataDescriptor, y: Buffer,
    hyDesc: StateDesc, hy: Buffer | None, cyDesc: StateDesc, cy: Buffer | None,
    workSpace: Buffer | None, workSize: int, reserveSpace: Buffer | None = None, reserveSize: int = 0,
) -> None:
    network = Network.of(rnnDesc, xDesc, "xDesc")
    network.check_weights(wDesc, w, "w")
    c.cudnnRNNForward(
        handle, network.runnable(handle, rnnDesc), mode, None, xDesc, x, yDesc, y,
        network.h_desc, network.h(hxDesc, hx, "hxDesc"), network.h(hyDesc, hy, "hyDesc"),
        network.c_desc, network.c(cxDesc, cx, "cxDesc"), network.c(cyDesc, cy, "cyDesc"),
        network.weights_size, w, workSize, workSpace, reserveSize, reserveSpace,
    )


@old_call(**_WORDS)
def cudnnRNNForwardInference(
    handle: Handle, rnnDesc: RNNDescriptor, seqLength: int, xDesc: Steps, x: Buffer,
    hxDesc: StateDesc, hx: Buffer | None, cxDesc: StateDesc, cx: Buffer | None,
    wDesc: FilterDescriptor, w: Buffer, yDesc: Steps, y: Buffer,
    hyDesc: StateDesc, hy: Buffer | None, cyDesc: StateDesc, cy: Buffer | None,
    workSpace: Buffer | None, workSpaceSizeInBytes: int,
) -> None:
    """Run the layers over x from the states hx and cx, or zeros, to y and the last states hy and cy.

    `xDesc` and `yDesc` have a (batch, size, 1) for each step, and the batch may shrink.
    """
    _forward(
        c.CUDNN_FWD_MODE_INFERENCE, handle, rnnDesc, packed(xDesc, seqLength, "xDesc"), x,
        hxDesc, hx, cxDesc, cx, wDesc, w, packed(yDesc, seqLength, "yDesc"), y, hyDesc, hy, cyDesc, cy,
        workSpace, workSpaceSizeInBytes,
    )


@old_call(**_WORDS)
def cudnnRNNForwardTraining(
    handle: Handle, rnnDesc: RNNDescriptor, seqLength: int, xDesc: Steps, x: Buffer,
    hxDesc: StateDesc, hx: Buffer | None, cxDesc: StateDesc, cx: Buffer | None,
    wDesc: FilterDescriptor, w: Buffer, yDesc: Steps, y: Buffer,
    hyDesc: StateDesc, hy: Buffer | None, cyDesc: StateDesc, cy: Buffer | None,
    workSpace: Buffer | None, workSpaceSizeInBytes: int,
    reserveSpace: Buffer, reserveSpaceSizeInBytes: int,
) -> None:
    """cudnnRNNForwardInference with dropout, which fills the reserve for the backward passes."""
    _forward(
        c.CUDNN_FWD_MODE_TRAINING, handle, rnnDesc, packed(xDesc, seqLength, "xDesc"), x,
        hxDesc, hx, cxDesc, cx, wDesc, w, packed(yDesc, seqLength, "yDesc"), y, hyDesc, hy, cyDesc, cy,
        workSpace, workSpaceSizeInBytes, reserveSpace, reserveSpaceSizeInBytes,
    )


@old_call(**_WORDS)
def cudnnRNNForwardInferenceEx(
    handle: Handle, rnnDesc: RNNDescriptor, xDesc: RNNDataDescriptor, x: Buffer,
    hxDesc: StateDesc, hx: Buffer | None, cxDesc: StateDesc, cx: Buffer | None,
    wDesc: FilterDescriptor, w: Buffer, yDesc: RNNDataDescriptor, y: Buffer,
    hyDesc: StateDesc, hy: Buffer | None, cyDesc: StateDesc, cy: Buffer | None,
    kDesc: None, keys: None, cDesc: None, cAttn: None,
    iDesc: None, iAttn: None, qDesc: None, queries: None,
    workSpace: Buffer | None, workSpaceSizeInBytes: int,
) -> None:
    """cudnnRNNForwardInference on sequences in any layout. `kDesc` to `queries` are reserved."""
    _check_reserved("kDesc to queries", kDesc, keys, cDesc, cAttn, iDesc, iAttn, qDesc, queries)
    _forward(
        c.CUDNN_FWD_MODE_INFERENCE, handle, rnnDesc, xDesc, x, hxDesc, hx, cxDesc, cx, wDesc, w,
        yDesc, y, hyDesc, hy, cyDesc, cy, workSpace, workSpaceSizeInBytes,
    )


@old_call(**_WORDS)
def cudnnRNNForwardTrainingEx(
    handle: Handle, rnnDesc: RNNDescriptor, xDesc: RNNDataDescriptor, x: Buffer,
    hxDesc: StateDesc, hx: Buffer | None, cxDesc: StateDesc, cx: Buffer | None,
    wDesc: FilterDescriptor, w: Buffer, yDesc: RNNDataDescriptor, y: Buffer,
    hyDesc: StateDesc, hy: Buffer | None, cyDesc: StateDesc, cy: Buffer | None,
    kDesc: None, keys: None, cDesc: None, cAttn: None,
    iDesc: None, iAttn: None, qDesc: None, queries: None,
    workSpace: Buffer | None, workSpaceSizeInBytes: int,
    reserveSpace: Buffer, reserveSpaceSizeInBytes: int,
) -> None:
    """cudnnRNNForwardTraining on sequences in any layout. `kDesc` to `queries` are reserved."""
    _check_reserved("kDesc to queries", kDesc, keys, cDesc, cAttn, iDesc, iAttn, qDesc, queries)
    _forward(
        c.CUDNN_FWD_MODE_TRAINING, handle, rnnDesc, xDesc, x, hxDesc, hx, cxDesc, cx, wDesc, w,
        yDesc, y, hyDesc, hy, cyDesc, cy,
        workSpace, workSpaceSizeInBytes, reserveSpace, reserveSpaceSizeInBytes,
    )


@old_call()
def cudnnRNNBackwardData(
    handle: Handle, rnnDesc: RNNDescriptor, seqLength: int, yDesc: Steps, y: Buffer,
    dyDesc: Steps, dy: Buffer,
    dhyDesc: StateDesc, dhy: Buffer | None, dcyDesc: StateDesc, dcy: Buffer | None,
    wDesc: FilterDescriptor, w: Buffer,
    hxDesc: StateDesc, hx: Buffer | None, cxDesc: StateDesc, cx: Buffer | None,
    dxDesc: Steps, dx: Buffer,
    dhxDesc: StateDesc, dhx: Buffer | None, dcxDesc: StateDesc, dcx: Buffer | None,
    workSpace: Buffer | None, workSpaceSizeInBytes: int,
    reserveSpace: Buffer, reserveSpaceSizeInBytes: int,
) -> None:
    """The gradients by x, hx and cx. It rewrites the reserve, so it runs once for each forward pass."""
    cudnnRNNBackwardDataEx(
        handle, rnnDesc, packed(yDesc, seqLength, "yDesc"), y, packed(dyDesc, seqLength, "dyDesc"), dy,
        None, None, dhyDesc, dhy, dcyDesc, dcy, wDesc, w, hxDesc, hx, cxDesc, cx,
        packed(dxDesc, seqLength, "dxDesc"), dx, dhxDesc, dhx, dcxDesc, dcx, None, None,
        workSpace, workSpaceSizeInBytes, reserveSpace, reserveSpaceSizeInBytes,
    )


@old_call(**_GRADIENT_WORDS)
def cudnnRNNBackwardDataEx(
    handle: Handle, rnnDesc: RNNDescriptor, yDesc: RNNDataDescriptor, y: Buffer,
    dyDesc: RNNDataDescriptor, dy: Buffer, dcDesc: None, dcAttn: None,
    dhyDesc: StateDesc, dhy: Buffer | None, dcyDesc: StateDesc, dcy: Buffer | None,
    wDesc: FilterDescriptor, w: Buffer,
    hxDesc: StateDesc, hx: Buffer | None, cxDesc: StateDesc, cx: Buffer | None,
    dxDesc: RNNDataDescriptor, dx: Buffer,
    dhxDesc: StateDesc, dhx: Buffer | None, dcxDesc: StateDesc, dcx: Buffer | None,
    dkDesc: None, dkeys: None, workSpace: Buffer | None, workSpaceSizeInBytes: int,
    reserveSpace: Buffer, reserveSpaceSizeInBytes: int,
) -> None:
    """cudnnRNNBackwardData on sequences in any layout. Four parameters are reserved, and None."""
    _check_reserved("dcDesc, dcAttn, dkDesc and dkeys", dcDesc, dcAttn, dkDesc, dkeys)
    network = Network.of(rnnDesc, dxDesc, "dxDesc")
    network.check_weights(wDesc, w, "w")
    _check_same_sequences(yDesc, dyDesc)
    c.cudnnRNNBackwardData_v8(
        handle, network.runnable(handle, rnnDesc), None, yDesc, y, dy, dxDesc, dx,
        network.h_desc, network.h(hxDesc, hx, "hxDesc"),
        network.h(dhyDesc, dhy, "dhyDesc"), network.h(dhxDesc, dhx, "dhxDesc"),
        network.c_desc, network.c(cxDesc, cx, "cxDesc"),
        network.c(dcyDesc, dcy, "dcyDesc"), network.c(dcxDesc, dcx, "dcxDesc"),
        network.weights_size, w, workSpaceSizeInBytes, workSpace, reserveSpaceSizeInBytes, reserveSpace,
    )


@old_call()
def cudnnRNNBackwardWeights(
    handle: Handle, rnnDesc: RNNDescriptor, seqLength: int, xDesc: Steps, x: Buffer,
    hxDesc: StateDesc, hx: Buffer | None, yDesc: Steps, y: Buffer,
    workSpace: Buffer | None, workSpaceSizeInBytes: int, dwDesc: FilterDescriptor, dw: Buffer,
    reserveSpace: Buffer, reserveSpaceSizeInBytes: int,
) -> None:
    """Add the gradient by the weights to `dw`, after cudnnRNNBackwardData on this reserve."""
    cudnnRNNBackwardWeightsEx(
        handle, rnnDesc, packed(xDesc, seqLength, "xDesc"), x, hxDesc, hx,
        packed(yDesc, seqLength, "yDesc"), y, workSpace, workSpaceSizeInBytes, dwDesc, dw,
        reserveSpace, reserveSpaceSizeInBytes,
    )


@old_call(**_WORDS)
def cudnnRNNBackwardWeightsEx(
    handle: Handle, rnnDesc: RNNDescriptor, xDesc: RNNDataDescriptor, x: Buffer,
    hxDesc: StateDesc, hx: Buffer | None, yDesc: RNNDataDescriptor, y: Buffer,
    workSpace: Buffer | None, workSpaceSizeInBytes: int, dwDesc: FilterDescriptor, dw: Buffer,
    reserveSpace: Buffer, reserveSpaceSizeInBytes: int,
) -> None:
    """cudnnRNNBackwardWeights on sequences in any layout."""
    network = Network.of(rnnDesc, xDesc, "xDesc")
    network.check_weights(dwDesc, dw, "dw")
    c.cudnnRNNBackwardWeights_v8(
        handle, network.runnable(handle, rnnDesc), c.CUDNN_WGRAD_MODE_ADD, None, xDesc, x,
        network.h_desc, network.h(hxDesc, hx, "hxDesc"), yDesc, y,
        network.weights_size, dw, workSpaceSizeInBytes, workSpace,
        reserveSpaceSizeInBytes, reserveSpace,
    )
# fmt: on

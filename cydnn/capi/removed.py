"""The names that cuDNN has dropped since version 7. Most work; the rest say what replaces them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn, cast

from cydnn._calls.failures import not_supported
from cydnn._calls.families.common import check_member
from cydnn._calls.families.convolve import BACKWARD_DATA, BACKWARD_FILTER, FORWARD, Direction
from cydnn._calls.generated import cudnn as c
from cydnn._calls.generated import types as t
from cydnn._calls.marshal import CEnum
from cydnn.capi.rnn7 import *  # noqa: F403
from cydnn.runtime.errors import ArgumentTypeError, NotSupportedError, named
from cydnn.runtime.layouts import as_int
from cydnn.runtime.workspace import as_limit

if TYPE_CHECKING:
    from cydnn import ConvolutionDescriptor, FilterDescriptor, Handle, TensorDescriptor


class cudnnConvolutionFwdPreference_t(CEnum):
    CUDNN_CONVOLUTION_FWD_NO_WORKSPACE = 0
    CUDNN_CONVOLUTION_FWD_PREFER_FASTEST = 1
    CUDNN_CONVOLUTION_FWD_SPECIFY_WORKSPACE_LIMIT = 2


class cudnnConvolutionBwdDataPreference_t(CEnum):
    CUDNN_CONVOLUTION_BWD_DATA_NO_WORKSPACE = 0
    CUDNN_CONVOLUTION_BWD_DATA_PREFER_FASTEST = 1
    CUDNN_CONVOLUTION_BWD_DATA_SPECIFY_WORKSPACE_LIMIT = 2


class cudnnConvolutionBwdFilterPreference_t(CEnum):
    CUDNN_CONVOLUTION_BWD_FILTER_NO_WORKSPACE = 0
    CUDNN_CONVOLUTION_BWD_FILTER_PREFER_FASTEST = 1
    CUDNN_CONVOLUTION_BWD_FILTER_SPECIFY_WORKSPACE_LIMIT = 2


_PREFERENCES = {
    FORWARD: cudnnConvolutionFwdPreference_t,
    BACKWARD_DATA: cudnnConvolutionBwdDataPreference_t,
    BACKWARD_FILTER: cudnnConvolutionBwdFilterPreference_t,
}


def cudnnGetConvolutionForwardAlgorithm(
    handle: Handle,
    xDesc: TensorDescriptor,
    wDesc: FilterDescriptor,
    convDesc: ConvolutionDescriptor,
    yDesc: TensorDescriptor,
    preference: int,
    memoryLimitInBytes: int,
) -> t.cudnnConvolutionFwdAlgo_t:
    """The first algorithm of the `_v7` call that meets `preference`."""
    query = handle, xDesc, wDesc, convDesc, yDesc
    return cast(t.cudnnConvolutionFwdAlgo_t, _first(FORWARD, query, preference, memoryLimitInBytes))


def cudnnGetConvolutionBackwardDataAlgorithm(
    handle: Handle,
    wDesc: FilterDescriptor,
    dyDesc: TensorDescriptor,
    convDesc: ConvolutionDescriptor,
    dxDesc: TensorDescriptor,
    preference: int,
    memoryLimitInBytes: int,
) -> t.cudnnConvolutionBwdDataAlgo_t:
    """The first algorithm of the `_v7` call that meets `preference`."""
    query = handle, wDesc, dyDesc, convDesc, dxDesc
    return cast(
        t.cudnnConvolutionBwdDataAlgo_t, _first(BACKWARD_DATA, query, preference, memoryLimitInBytes)
    )


def cudnnGetConvolutionBackwardFilterAlgorithm(
    handle: Handle,
    xDesc: TensorDescriptor,
    dyDesc: TensorDescriptor,
    convDesc: ConvolutionDescriptor,
    dwDesc: FilterDescriptor,
    preference: int,
    memoryLimitInBytes: int,
) -> t.cudnnConvolutionBwdFilterAlgo_t:
    """The first algorithm of the `_v7` call that meets `preference`."""
    query = handle, xDesc, dyDesc, convDesc, dwDesc
    return cast(
        t.cudnnConvolutionBwdFilterAlgo_t,
        _first(BACKWARD_FILTER, query, preference, memoryLimitInBytes),
    )


def _first(direction: Direction, query: tuple[Any, ...], preference: int, given_limit: int) -> int:
    with named(direction.heuristic.__name__.removesuffix("_v7")):
        if isinstance(preference, CEnum) and not isinstance(preference, _PREFERENCES[direction]):
            raise ArgumentTypeError(f"preference: {preference!r} is another direction's")
        check_member("preference", as_int(preference, "preference"), _PREFERENCES[direction])
        limit = (0, None, as_limit(given_limit, "memoryLimitInBytes"))[preference]
        offered: list[int] = [row.algo for row in direction.heuristic(*query, 32) if not row.status]
        # The caller keeps its own math type, so each is sized under that, and not under its row's.
        for algo in dict.fromkeys([*offered, *list(direction.algorithms)[:-1]]):
            with suppress(NotSupportedError):
                needed = direction.least_workspace(*query, algo)
                if limit is None or needed <= limit:
                    return algo
        within = "" if limit is None else f" with at most {limit} bytes of workspace"
        raise not_supported(f"no algorithm takes this problem{within}")


# cuDNN 9 joined each library's halves for inference and training.
cudnnOpsInferVersionCheck = cudnnOpsTrainVersionCheck = c.cudnnOpsVersionCheck
cudnnCnnInferVersionCheck = cudnnCnnTrainVersionCheck = c.cudnnCnnVersionCheck
cudnnAdvInferVersionCheck = cudnnAdvTrainVersionCheck = c.cudnnAdvVersionCheck

_RNN_SEARCH = "cydnn.RNNProblem.search"

# For each replacement, the version that removed them, and the names without "cudnn".
_REMOVED = [
    ("the algo of cudnnSetRNNDescriptor_v8", 9, "SetRNNAlgorithmDescriptor"),
    (_RNN_SEARCH, 9, "FindRNNForwardInferenceAlgorithmEx GetRNNForwardInferenceAlgorithmMaxCount"),
    (_RNN_SEARCH, 9, "FindRNNForwardTrainingAlgorithmEx GetRNNForwardTrainingAlgorithmMaxCount"),
    (_RNN_SEARCH, 9, "FindRNNBackwardDataAlgorithmEx GetRNNBackwardDataAlgorithmMaxCount"),
    (_RNN_SEARCH, 9, "FindRNNBackwardWeightsAlgorithmEx GetRNNBackwardWeightsAlgorithmMaxCount"),
    ("cydnn.Algorithm", 9, "Algorithm_t AlgorithmDescriptor_t CreateAlgorithmDescriptor"),
    ("cydnn.Algorithm", 9, "SetAlgorithmDescriptor GetAlgorithmDescriptor CopyAlgorithmDescriptor"),
    ("cydnn.Algorithm", 9, "DestroyAlgorithmDescriptor GetAlgorithmSpaceSize"),
    ("cydnn.Algorithm, which pickles", 9, "SaveAlgorithm RestoreAlgorithm"),
    ("cydnn.Candidate", 9, "AlgorithmPerformance_t CreateAlgorithmPerformance SetAlgorithmPerformance"),
    ("cydnn.Candidate", 9, "GetAlgorithmPerformance DestroyAlgorithmPerformance"),
    ("the attnMode of cudnnSetAttnDescriptor", 9, "AttnQueryMap_t"),
]
REPLACEMENTS = {
    f"cudnn{name}": (new, version) for new, version, old in _REMOVED for name in old.split()
}


def _tombstone(name: str, replacement: str, version: int) -> Callable[..., NoReturn]:
    message = f"{name} was removed in cuDNN {version}; use {replacement}"

    def removed(*args: object, **kwargs: object) -> NoReturn:
        raise not_supported(message)

    removed.__name__ = removed.__qualname__ = name
    removed.__doc__ = f"{message}."
    return removed


globals().update({name: _tombstone(name, *entry) for name, entry in REPLACEMENTS.items()})
for _preference in _PREFERENCES.values():
    globals().update(_preference.__members__)

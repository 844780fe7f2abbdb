import re

import pytest

import cydnn
from cydnn import capi
from cydnn.capi.removed import REPLACEMENTS
from support import assert_close, headers
from support.convolutions import Case

CALLS = {
    "forward": (capi.cudnnGetConvolutionForwardAlgorithm, "FWD"),
    "backward_data": (capi.cudnnGetConvolutionBackwardDataAlgorithm, "BWD_DATA"),
    "backward_filter": (capi.cudnnGetConvolutionBackwardFilterAlgorithm, "BWD_FILTER"),
}


@pytest.mark.parametrize("direction", CALLS)
@pytest.mark.parametrize(
    ("preference", "room"),
    [("NO_WORKSPACE", 0), ("SPECIFY_WORKSPACE_LIMIT", 1024), ("PREFER_FASTEST", 1 << 26)],
)
def test_the_algorithm_of_a_preference_runs_within_its_room(handle, preference, room, direction):
    (call, infix), case = CALLS[direction], Case(padding=1)
    a_desc, b_desc, out_desc = case.descriptors(direction)
    member = getattr(capi, f"CUDNN_CONVOLUTION_{infix}_{preference}")
    algo = call(handle, a_desc, b_desc, case.conv, out_desc, member, 1024)
    assert f"{infix}_ALGO" in algo.name
    out = case.run(handle, direction, algo=algo, workspace=cydnn.empty(room, "uint8"))
    assert_close(out, case.expected(direction))


def test_an_unknown_preference_is_named(handle):
    case = Case()
    with pytest.raises(ValueError, match="cudnnGetConvolutionForwardAlgorithm: preference is 3"):
        CALLS["forward"][0](handle, case.x_desc, case.w_desc, case.conv, case.y_desc, 3, 0)


def test_a_removed_call_names_its_replacement():
    with pytest.raises(cydnn.NotSupportedError, match="removed in cuDNN 9; use cydnn.RNNProblem"):
        capi.cudnnFindRNNForwardTrainingAlgorithmEx(None, seqLength=3)


@pytest.mark.parametrize("library", ["Ops", "Cnn", "Adv"])
@pytest.mark.parametrize("half", ["Infer", "Train"])
def test_each_half_of_a_library_has_the_version_check_of_the_whole(library, half):
    whole = getattr(capi, f"cudnn{library}VersionCheck")
    assert getattr(capi, f"cudnn{library}{half}VersionCheck") is whole


def test_every_removed_name_is_gone_from_the_headers_and_its_replacement_exists():
    for name, (replacement, _) in REPLACEMENTS.items():
        assert name in capi.__all__
        assert not re.search(rf"\b{name}\b", headers.text())
        new = re.search(r"cudnn\w+|(?<=cydnn\.)\w+", replacement)[0]
        assert new in headers.functions() or hasattr(cydnn, new), name


@pytest.mark.parametrize("preference", [1.0, capi.CUDNN_CONVOLUTION_BWD_DATA_PREFER_FASTEST])
def test_a_preference_of_another_type_is_refused(preference):
    with pytest.raises(cydnn.ArgumentTypeError, match="preference"):
        capi.cudnnGetConvolutionForwardAlgorithm(*[None] * 5, preference, 0)

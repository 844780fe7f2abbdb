"""What is kept from an older library, which may accept it and compute something else."""

import pytest

from cydnn import AttentionProblem, GemmProblem, NotSupportedError, capi
from cydnn._calls.families import backend_versions
from cydnn.runtime import libraries
from cydnn.tuning import lt_products
from cydnn.tuning.attention import versions
from cydnn.tuning.attention.staging import Staging

AMPERE, HOPPER = (8, 0), (9, 0)


@pytest.fixture
def with_cudnn(monkeypatch):
    return lambda version: monkeypatch.setattr(libraries, "cudnn_version", lambda: version)


@pytest.mark.parametrize(
    ("settings", "gpu", "older", "newer"),
    [
        ({}, HOPPER, 91001, 91002),
        ({"pages": (8, 64), "lengths": "both"}, HOPPER, 90400, 90500),
        ({"direction": "backward"}, HOPPER, 90501, 90600),
        ({"dropout": 0.1}, HOPPER, 90501, 90600),
        ({"causal": "bottom_right", "keys": 512}, HOPPER, 90600, 90700),
        ({"window": 8, "causal": True}, HOPPER, 90900, 91002),
        ({"value_size": 256}, AMPERE, 90900, 91002),
        ({"tokens": (300, 300)}, AMPERE, 91800, 91801),
    ],
    ids=str,
)
def test_attention_names_the_cudnn_that_it_needs(with_cudnn, settings, gpu, older, newer):
    problem = AttentionProblem.of(2, 4, 256, 64, **settings)
    with_cudnn(older)
    assert f"needs cuDNN {libraries.version_text(newer)}," in versions.lack(problem, gpu)
    for version in newer, 91900:
        with_cudnn(version)
        assert versions.lack(problem, gpu) is None


def test_plain_forward_attention_is_fused_by_the_oldest_cudnn(with_cudnn):
    with_cudnn(90100)
    assert versions.lack(AttentionProblem.of(2, 4, 256, 64, causal=True), AMPERE) is None


@pytest.mark.parametrize(("version", "has_lengths"), [(91500, True), (91501, False)])
def test_an_older_backward_is_told_where_the_keys_end(with_cudnn, version, has_lengths):
    with_cudnn(version)
    staging = Staging(AttentionProblem.of(2, 4, 200, 64, direction="backward"), True, None, False)
    assert ("key_lengths" in staging.tensors) == has_lengths


@pytest.mark.parametrize(("version", "fuses"), [(120804, False), (120900, True)])
def test_scales_by_rows_are_fused_only_by_a_cublas_that_has_them(monkeypatch, version, fuses):
    monkeypatch.setattr(lt_products, "loaded_version", lambda: version)
    problem = GemmProblem.of(64, 64, 64, "float8_e4m3fn", scale_a="row")
    assert lt_products.can_fuse(problem) == fuses


def test_a_backend_descriptor_can_be_made_or_names_its_version():
    for kind, since in backend_versions.SINCE.items():
        if since <= libraries.cudnn_version():
            assert capi.cudnnBackendCreateDescriptor(kind).ptr
        else:
            with pytest.raises(NotSupportedError, match=f"needs cuDNN {libraries.version_text(since)}"):
                capi.cudnnBackendCreateDescriptor(kind)

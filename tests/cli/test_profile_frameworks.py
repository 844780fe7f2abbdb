"""`cydnn profile` on PyTorch and JAX, whose problems and counts follow from the models."""

import sys
from collections import Counter

import pytest

from cydnn.cli import documents, main
from support import steps

pytestmark = pytest.mark.gpu
STEPS = 2
DIRECTIONS = "forward", "backward_data", "backward_filter"


@pytest.fixture
def profile(tmp_path):
    def results_of(name, *flags, run=False):
        saved = str(tmp_path / "run.json")
        command = sys.executable, "-P", steps.__file__, name, str(STEPS), *flags
        assert main(["profile", "--json", saved, "--no-find" if run else "--list", "--", *command]) == 0
        return documents.load(saved).results

    return results_of


@pytest.fixture
def torch_on_gpu():
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")


def counts(results, *names):
    found = Counter()
    for result in results:
        found[tuple(result.fields.get(name) for name in names)] += result.count
    return found


@pytest.mark.parametrize("flags", [(), ("--autotune",)], ids=["heuristics", "benchmark mode"])
def test_a_convnext_step_has_each_layer_in_each_direction(flags, profile, torch_on_gpu):
    expected, side = Counter(), steps.SIDE
    for before, width, blocks in zip((3, *steps.WIDTHS), steps.WIDTHS, steps.BLOCKS, strict=False):
        patch = 4 if before == 3 else 2
        shapes = (steps.BATCH, before, side, side), (width, before, patch, patch)
        side //= patch
        for direction in DIRECTIONS:
            if (before, direction) != (3, "backward_data"):  # the images need no gradient
                expected[*shapes, direction] = STEPS
            expected[(steps.BATCH, width, side, side), (width, 1, 7, 7), direction] = STEPS * blocks
    results = profile("convnext", *flags)
    assert counts(results, "input", "filter", "direction") == expected
    assert set(counts(results, "dtype", "format")) == {("float16", "NHWC")}


def test_a_transformer_step_has_its_attention_timed_and_no_tf32(profile, torch_on_gpu):
    results = profile("transformer", "--no-tf32", run=True)
    attention = steps.HEADS, steps.TOKENS, "top_left", None
    assert counts(results, "heads", "queries", "causal", "math_type", "direction") == {
        (None, None, None, "fma", "forward"): STEPS,
        (None, None, None, "fma", "backward_filter"): STEPS,
        (*attention, "forward"): STEPS * steps.LAYERS,
        (*attention, "backward"): STEPS * steps.LAYERS,
    }
    for result in results:
        ((index, calls),) = result.used
        assert (calls, result.candidates[index].refusal) == (result.count, None)
        assert result.kind == "attention" or "tensor_core" not in result.winner.notes


def test_a_jax_network_has_its_five_calls_and_none_of_xlas_trials(profile, monkeypatch):
    pytest.importorskip("jax")
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_command_buffer=")  # replays do not call cuDNN
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    first, second, third = steps.JAX_CHANNELS
    expected = {((third, second, 3, 3), direction): STEPS for direction in DIRECTIONS}
    expected |= {((second, first, 3, 3), direction): STEPS for direction in DIRECTIONS[::2]}
    assert counts(profile("jax"), "filter", "direction") == expected

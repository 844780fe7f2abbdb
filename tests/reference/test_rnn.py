import numpy as np
import pytest
from reference.stored import torch

from cydnn.reference import rnn as reference
from support import assert_close
from support.rnns import CELLS, pytorch_module, through_pytorch

LENGTHS = [2, 5, 1]


def random_arrays(rng, count, inputs, hidden, outputs, directions):
    shapes = {"x": (5, 3, inputs), "dy": (5, 3, directions * outputs)}
    shapes |= dict.fromkeys(("hx", "dhy"), (count, 3, outputs))
    shapes |= dict.fromkeys(("cx", "dcy"), (count, 3, hidden))
    return {name: rng.standard_normal(shape) for name, shape in shapes.items()}


def run(cell, weights, given, **options):
    outputs = reference.forward(cell, weights, given["x"], LENGTHS, given["hx"], given["cx"], **options)
    gradients = outputs.backward(given["dy"], given["dhy"], given["dcy"])
    return outputs._asdict() | gradients._asdict() | gradients.dweights


@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize(
    ("cell", "options"),
    [*((cell, {}) for cell in CELLS), ("lstm", {"proj_size": 3}), ("gru", {"bias": False})],
)
def test_outputs_and_gradients_are_pytorchs(pytorch, rng, cell, options, directions):
    given = random_arrays(rng, 2 * directions, 4, 5, options.get("proj_size", 5), directions)

    def module():
        """Its weights are eighths, which take little room when stored."""
        made = pytorch_module(torch, cell, 4, 5, 2, bidirectional=directions == 2, **options)
        draws = np.random.default_rng(1)
        for weight in made.parameters():
            weight.data.copy_(torch.tensor(draws.integers(-4, 5, weight.shape) / 8))
        return made

    got = run(cell, pytorch(lambda: module().state_dict()), given)
    for name, wanted in pytorch(lambda: through_pytorch(torch, module(), LENGTHS, given)).items():
        assert_close(got[name], wanted)


def test_clipping_masks_and_a_skipped_input_have_the_gradients_of_finite_differences(rng):
    shapes = {
        "weight_hh_l0": (16, 4),
        "bias_ih_l0": 16,
        "weight_ih_l1": (16, 4),
        "weight_hh_l1": (16, 4),
    }
    weights = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    given = random_arrays(rng, 2, 4, 4, 4, 1)
    options = {"clip": (-0.3, 0.5), "masks": [2.0 * rng.integers(2, size=(5, 3, 4))]}

    def loss(name, step):
        moved = {**weights, **given}
        moved[name] = moved[name] + step
        results = run("lstm", {key: moved[key] for key in weights}, moved, **options)
        return sum(np.vdot(results[key], given[f"d{key}"]) for key in ("y", "hy", "cy"))

    gradients = run("lstm", weights, given, **options)
    for name in (*weights, "x", "hx", "cx"):
        gradient = gradients[name if name in weights else f"d{name}"]
        step = 1e-7 * rng.standard_normal(gradient.shape)
        assert (loss(name, step) - loss(name, -step)) / 2 == pytest.approx(
            np.vdot(gradient, step), 1e-5
        )

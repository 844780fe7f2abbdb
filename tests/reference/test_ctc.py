import itertools

import numpy as np
import pytest
from reference.stored import F, torch

from cydnn.reference import ctc

LABELS, LABEL_LENGTHS, INPUT_LENGTHS = [1, 2, 2, 4, 3, 3, 3, 1], [4, 0, 3, 1], [9, 4, 5, 1]


@pytest.mark.parametrize("softmax", [True, False])
def test_costs_and_gradient_are_pytorchs(pytorch, rng, softmax):
    def theirs(x):
        log_p = x.requires_grad_().log_softmax(2)
        costs = F.ctc_loss(log_p, torch.tensor(LABELS), INPUT_LENGTHS, LABEL_LENGTHS, reduction="none")
        return x if softmax else log_p.exp(), costs, *torch.autograd.grad(costs.sum(), x)

    given, expected, dx = pytorch(theirs, rng.uniform(0.1, 3, (9, 4, 5)))
    costs, gradient = ctc.loss(given, LABELS, LABEL_LENGTHS, INPUT_LENGTHS, softmax=softmax)
    np.testing.assert_allclose(costs, expected, rtol=1e-12)
    np.testing.assert_allclose(gradient, dx, atol=1e-12)


def test_the_cost_is_that_of_all_paths_that_spell_the_label(rng):
    p = rng.dirichlet(np.ones(3), 5)
    total = sum(
        p[range(5), path].prod()
        for path in itertools.product(range(3), repeat=5)
        if [symbol for symbol, _ in itertools.groupby(path) if symbol] == [2, 2, 1]
    )
    costs, _ = ctc.loss(p[:, None], [2, 2, 1], [3], [5], softmax=False)
    assert costs[0] == pytest.approx(-np.log(total))


@pytest.mark.parametrize(("label", "steps"), [([1], 1), ([1, 2, 1], 3), ([2, 2, 2], 5)])
def test_a_label_needs_a_step_for_each_symbol_and_between_equal_ones(label, steps):
    assert ctc.least_steps(label) == steps
    costs, gradient = ctc.loss(np.zeros((steps, 2, 3)), label * 2, [len(label)] * 2, [steps, steps - 1])
    assert list(costs) == [pytest.approx(steps * np.log(3)), np.inf]
    assert not gradient[:, 1].any()

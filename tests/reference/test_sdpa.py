import numpy as np
import pytest
from reference.stored import F, torch

from cydnn.reference import sdpa as reference


@pytest.mark.parametrize("window", [None, 2])
def test_causal_attention_with_a_bias_and_its_gradients_are_pytorchs(pytorch, rng, window):
    shapes = (2, 4, 3), (2, 6, 3), (2, 6, 5), (2, 4, 6), (2, 4, 5)
    q, k, v, bias, do = map(rng.standard_normal, shapes)

    def theirs(q, k, v, bias, do):
        leaves = [tensor.requires_grad_() for tensor in (q, k, v, bias)]
        seen = torch.ones(4, 6, dtype=torch.bool).tril(2).triu(3 - (window or 99))
        o = F.scaled_dot_product_attention(q, k, v, bias.masked_fill(~seen, -torch.inf), scale=0.7)
        return o, *torch.autograd.grad(o, leaves, do)

    masked = bias + reference.band(np.arange(4), np.arange(6), 2, window)
    o, statistics = reference.forward(q, k, v, 0.7, masked)
    ours = o, *reference.backward(q, k, v, o, do, statistics, 0.7, masked)
    for got, expected in zip(ours, pytorch(theirs, q, k, v, bias, do), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-12)

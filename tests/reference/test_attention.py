import numpy as np
import pytest
from reference.stored import F, torch

from cydnn.reference import attention as reference
from support import assert_close

HEADS = 3


def test_projected_attention_and_its_gradients_are_pytorchs(pytorch, rng):
    shapes = {"q": (4, 2, 12), "k": (6, 2, 5), "v": (6, 2, 7)}
    shapes |= {f"{name}_proj_weight": (12, shape[2]) for name, shape in shapes.items()}
    shapes |= {"in_proj_bias": 36, "out_proj.weight": (12, 12), "out_proj.bias": 12}
    values = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    kv_lengths, high = np.array([6, 3]), np.array([2, 3, 5, 6])

    def attend(q, k, v, *parameters):
        layer = torch.nn.MultiheadAttention(12, HEADS, kdim=5, vdim=7)
        state = dict(zip(list(shapes)[3:], parameters, strict=True))
        padding, hidden = (torch.tensor(np.arange(6) >= limit[:, None]) for limit in (kv_lengths, high))
        masks = {"key_padding_mask": padding, "attn_mask": hidden}
        return torch.func.functional_call(layer, state, (q, k, v), masks)[0]

    def ours(theirs):
        found = {name: theirs[name][:, :, None] for name in "qkv"}
        for name, bias in zip("qkv", theirs["in_proj_bias"].reshape(3, HEADS, 4), strict=True):
            found[f"{name}_weight"] = theirs[f"{name}_proj_weight"].reshape(HEADS, 4, -1)
            found[f"{name}_bias"] = bias
        found["o_weight"] = theirs["out_proj.weight"].reshape(12, HEADS, 4).swapaxes(0, 1)
        return {**found, "o_bias": theirs["out_proj.bias"]}

    out, dout, *their_gradients = pytorch.with_gradients(attend, *values.values())
    weights = ours(values)
    inputs = [weights.pop(name) for name in "qkv"]
    mask = reference.visible([[4], [4]], kv_lengths[:, None], [0] * 4, high, 6)
    result = reference.Attention(*inputs, weights, HEADS, 0.5, mask)
    assert_close(result.out[:, :, 0], out)
    gradients = result.gradients(dout[:, :, None])
    for name, expected in ours(dict(zip(values, their_gradients, strict=True))).items():
        np.testing.assert_allclose(gradients[name], expected, atol=1e-10)


@pytest.mark.parametrize("kv_beams", [1, 2])
def test_without_projections_every_head_is_pytorchs_dot_product_attention(pytorch, rng, kv_beams):
    def attend(*tensors):
        one = F.scaled_dot_product_attention(*(x.movedim(0, 2) for x in tensors), scale=2)
        return one.movedim(2, 0).repeat(1, 1, 1, HEADS)

    values = [rng.standard_normal(s) for s in [(4, 3, 2, 5), (6, 3, kv_beams, 5), (6, 3, kv_beams, 7)]]
    out, dout, *gradients = pytorch.with_gradients(attend, *values)
    result = reference.Attention(*values, {}, HEADS, 2)
    assert_close(result.out, out)
    for got, expected in zip(result.gradients(dout).values(), gradients, strict=True):
        assert_close(got, expected)


def test_a_query_that_sees_no_key_gives_the_output_bias(rng):
    x, weights = rng.standard_normal((2, 1, 1, 3)), {"o_weight": np.ones((1, 2, 3)), "o_bias": [4, 5]}
    mask = reference.visible([[2]], [[2]], [0, 0], [0, 2], 2)
    assert reference.Attention(x, x, x, weights, 1, mask=mask).out[0].tolist() == [[[4, 5]]]

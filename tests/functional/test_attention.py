"""`scaled_dot_product_attention` takes PyTorch's arguments, and gives its values and gradients."""

import numpy as np
import pytest

import cydnn
from cydnn import functional as F
from support import assert_close

attention, backward = F.scaled_dot_product_attention, F.scaled_dot_product_attention_backward

# The shapes of the query, key, value and mask, the type, and the settings.
CALLS = {
    "causal": ([(2, 4, 70, 32), (2, 4, 90, 32), (2, 4, 90, 32)], "bfloat16", {"is_causal": True}),
    "grouped": (
        [(1, 6, 9, 8), (1, 2, 7, 8), (1, 2, 7, 5)],
        "float32",
        {"enable_gqa": True, "scale": -2},
    ),
    "no heads": ([(9, 8), (7, 8), (7, 8), (9, 7)], "float32", {}),
    "no batch": ([(3, 9, 8), (3, 7, 8), (1, 7, 8), (7,)], "float32", {}),
    "broadcast": ([(2, 1, 1, 9, 8), (1, 3, 2, 7, 8), (7, 8), (3, 1, 9, 1)], "float32", {}),
    "shared keys": ([(2, 2, 9, 8), (1, 2, 16, 8), (1, 2, 16, 8), (2, 1, 9, 16)], "float16", {}),
    "no keys": ([(2, 2, 9, 8), (2, 2, 0, 8), (2, 2, 0, 8)], "float32", {}),
    "no queries": ([(2, 2, 0, 8), (2, 2, 3, 8), (2, 2, 3, 8)], "float32", {}),
}


def random(rng, dtype, *shapes):
    return [cydnn.to_device(rng.standard_normal(shape), dtype) for shape in shapes]


@pytest.mark.parametrize("call", CALLS)
def test_values_and_gradients_are_pytorchs(device, torch, rng, call):
    shapes, dtype, settings = CALLS[call]
    arrays = random(rng, dtype, *shapes)
    leaves = [torch.tensor(x.to_host().astype(float), requires_grad=True) for x in arrays]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = torch.nn.functional.scaled_dot_product_attention(*leaves, **settings)
    output, state = attention(*arrays, **settings, return_state=True)
    (grad,) = random(rng, dtype, expected.shape)
    gradients = backward(grad, state, mask_gradient=len(arrays) == 4)
    wanted = torch.autograd.grad(
        expected, leaves, torch.tensor(grad.to_host().astype(float)), materialize_grads=True
    )
    for got, right in zip((output, *gradients), (expected.detach(), *wanted), strict=True):
        assert (got.shape, got.dtype) == (right.shape, arrays[0].dtype)
        if right.abs().sum() > 1e-9:
            assert_close(got, right.numpy())
        else:
            assert np.abs(got.to_host()).sum() < 1e-4


def test_packed_projections_give_an_output_that_is_packed_by_token(device, rng):
    (packed,) = random(rng, "float16", (2, 70, 3, 4, 32))
    views = [packed[:, :, n].transpose(0, 2, 1, 3) for n in range(3)]
    output = attention(*views)
    assert output.strides == (70 * 128, 32, 128, 1)
    assert_close(
        output, cydnn.reference.sdpa.forward(*(x.to_host().astype(float) for x in views), 32**-0.5)[0]
    )


def test_a_row_of_the_lowest_number_is_a_plain_mean_as_in_pytorch(device, rng):
    q, k, v = random(rng, "bfloat16", (2, 4, 70, 32), (2, 4, 90, 32), (2, 4, 90, 32))
    mask = cydnn.zeros((70, 90), "bfloat16")
    mask[3].fill(-3.38e38)
    output, state = attention(q, k, v, mask, return_state=True)
    assert_close(output[:, :, 3], v.to_host().astype(float).mean(2))
    assert all(np.isfinite(x.to_host().astype(float)).all() for x in backward(q, state))


def test_out_may_be_an_input_or_have_gaps(device, rng):
    q, k, v = random(rng, "float32", *[(2, 2, 9, 8)] * 3)
    expected = attention(q, k, v).to_host()
    for out in cydnn.empty((2, 2, 9, 16))[..., ::-2], v:
        assert attention(q, k, v, out=out) is out
        assert_close(out, expected)


def test_out_takes_the_querys_gradient(device, rng):
    q, k, v, grad = random(rng, "float32", *[(2, 2, 9, 8)] * 4)
    _, state = attention(q, k, v, return_state=True)
    expected = backward(grad, state)[0].to_host()
    assert backward(grad, state, out=grad)[0] is grad
    assert_close(grad, expected)
    with pytest.raises(cydnn.ArgumentError, match="attention_backward: out: "):
        backward(grad, state, out=grad[0])


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_dropout_follows_the_seed(device, rng, dtype):
    q, k, v = random(rng, dtype, (2, 4, 70, 64), (2, 4, 64, 64), (2, 4, 64, 64))
    runs = []
    for seed in 1, None, 1:
        if seed:
            F.manual_seed(seed)
        runs.append(attention(q, k, v, dropout_p=0.25).to_host())
    assert (np.array_equal(runs[0], runs[1]), np.array_equal(runs[0], runs[2])) == (False, True)
    assert not attention(q, k, v, dropout_p=1).to_host().any()


@pytest.mark.gpu
def test_a_first_call_may_be_captured_and_each_launch_drops_anew(gpu_handle, rng):
    q, k, v = random(rng, "float16", *[(1, 2, 48, 16)] * 3)
    F.dropout(q, handle=gpu_handle)
    with gpu_handle.capture() as graph:
        output, state = attention(q, k, v, is_causal=True, return_state=True, handle=gpu_handle)
        dq = backward(q, state, handle=gpu_handle)[0]
        dropped = attention(q, k, v, dropout_p=0.5, handle=gpu_handle)
    draws = []
    for _ in range(2):
        graph.launch()
        draws.append(dropped.to_host())
    expected, state = attention(q, k, v, is_causal=True, return_state=True)
    assert_close(output, expected.to_host())
    assert_close(dq, backward(q, state)[0].to_host())
    assert not np.array_equal(*draws)


@pytest.mark.parametrize(
    ("shapes", "settings", "words"),
    [
        ([(4, 9, 8), (2, 7, 8), (2, 7, 8)], {}, "pass enable_gqa=True"),
        ([(4, 9, 8), (3, 7, 8), (3, 7, 8)], {"enable_gqa": True}, "must divide the 4"),
        ([(9, 8), (7, 6), (7, 8)], {}, r"must be \(..., L, E\)"),
        ([(8,), (7, 8), (7, 8)], {}, r"query must be \(..., length, size\)"),
        ([(9, 8), (7, 8), (7, 8), (9, 6)], {}, r"attn_mask \(9, 6\) does not broadcast to \(9, 7\)"),
        ([(9, 8), (7, 8), (7, 8)], {"dropout_p": 2}, "dropout_p must be from 0 to 1"),
    ],
)
def test_a_mistake_is_named(cpu_handle, rng, shapes, settings, words):
    with pytest.raises(cydnn.ArgumentError, match=f"^scaled_dot_product_attention: .*{words}"):
        attention(*random(rng, "float32", *shapes), **settings)

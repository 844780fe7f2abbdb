"""Each layer of `cupyx_cudnn` against PyTorch, called as Chainer calls it."""

import numpy as np
import pytest

import cydnn
from cydnn.compat import cupyx_cudnn as cudnn
from cydnn.compat.cupyx_cudnn import _handles

NCHW, NHWC = cudnn.CUDNN_TENSOR_NCHW, cudnn.CUDNN_TENSOR_NHWC
PLAIN = {"auto_tune": False, "tensor_core": "auto"}


def leaves(torch, *arrays):
    return [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]


def laid_out(array, layout):
    array = array if isinstance(array, np.ndarray) else array.detach().numpy()
    return np.moveaxis(array, 1, -1) if layout == NHWC else array


@pytest.mark.parametrize(
    ("rank", "d_layout", "w_layout", "dtype"),
    [
        (2, NCHW, NCHW, "float64"),
        (2, NHWC, NHWC, "float16"),
        (2, NHWC, NCHW, "float32"),
        (1, NCHW, NCHW, "float32"),
        (3, NCHW, NCHW, "float32"),
    ],
)
def test_a_convolution_and_its_gradients(xp, torch, rng, rank, d_layout, w_layout, dtype):
    pad, stride, dilation = (1, 2, 0)[:rank], (2, 1, 2)[:rank], (1, 2, 1)[:rank]
    shapes = (3, 4, *(8, 7, 5)[:rank]), (6, 2, *(3, 2, 2)[:rank]), 6, 4
    x, w, b, shift = (rng.standard_normal(shape).astype(dtype) for shape in shapes)
    tx, tw, tb = leaves(torch, x, w, b)
    ty = getattr(torch, f"conv{rank}d")(tx, tw, tb, stride, pad, dilation, 2)
    gy = rng.standard_normal(ty.shape).astype(dtype)
    ty.backward(torch.tensor(gy).double())

    x, gy = (xp.put(laid_out(array, d_layout)) for array in (x, gy))
    w = xp.put(laid_out(w, w_layout))
    y, gx, gw = (xp.poisoned(tuple(array.shape), dtype) for array in (gy, x, w))
    settings = pad, stride, dilation, 2
    options = PLAIN | {"d_layout": d_layout, "w_layout": w_layout}
    cudnn.convolution_forward(x, w, xp.put(b), y, *settings, **options)
    cudnn.convolution_backward_filter(x, gy, gw, *settings, deterministic=False, **options)
    cudnn.convolution_backward_data(w, gy, xp.put(shift), gx, *settings, deterministic=False, **options)
    xp.assert_equals(y, laid_out(ty, d_layout))
    xp.assert_equals(gw, laid_out(tw.grad, w_layout))
    xp.assert_equals(gx, laid_out(tx.grad.numpy() + shift.reshape(-1, *[1] * rank), d_layout))


def test_the_limit_and_auto_tune_reach_convolutions_and_leave_the_default_handle(xp, monkeypatch):
    searches, search = [], cydnn.Problem.search

    def recorded(problem, handle):
        searches.append((problem.direction, handle.workspace.limit))
        return search(problem, handle)

    monkeypatch.setattr(cydnn.Problem, "search", recorded)
    x, w, y = xp.put(np.ones((1, 2, 5, 5))), xp.put(np.ones((3, 2, 3, 3))), xp.poisoned((1, 3, 3, 3))
    settings, tuned = ((0, 0), (1, 1), None, 1), {"auto_tune": True, "tensor_core": "auto"}
    assert cudnn.get_max_workspace_size() == 8 * 1024 * 1024
    cudnn.set_max_workspace_size(1 << 20)
    cudnn.convolution_forward(x, w, None, y, *settings, **PLAIN)
    gx = xp.poisoned((1, 2, 5, 5))
    cudnn.convolution_backward_data(w, y, None, gx, *settings, deterministic=True, **tuned)
    assert searches == []
    for _ in range(2):
        cudnn.convolution_forward(x, w, None, y, *settings, **tuned)
    assert searches == [("forward", 1 << 20)]
    xp.assert_equals(y, np.full((1, 3, 3, 3), 18.0))
    assert (cydnn.default_handle().workspace.limit, cydnn.default_handle().search) == (None, False)

    kept = list(_handles._HANDLES.kept.values())
    cudnn.reset_handles()
    assert [handle.closed for handle in kept] == [True, True]


def test_never_keeps_a_convolution_off_tensor_cores(xp, torch, rng):
    x, w = (rng.standard_normal(shape).astype("float32") for shape in ((2, 32, 6, 6), (32, 32, 3, 3)))
    y, settings = xp.poisoned((2, 32, 4, 4), "float32"), ((0, 0), (1, 1), (1, 1), 1)
    cudnn.convolution_forward(
        xp.put(x), xp.put(w), None, y, *settings, auto_tune=False, tensor_core="never"
    )
    xp.assert_equals(y, torch.conv2d(*leaves(torch, x, w)), 2e-5)
    [handle] = _handles._HANDLES.kept.values()
    assert [problem.conv.math_type for problem, _ in handle.plans] == [cydnn.capi.CUDNN_FMA_MATH]


@pytest.mark.parametrize(
    ("mode", "coef", "function"),
    [
        ("RELU", 0.0, lambda x: x.relu()),
        ("SIGMOID", 0.0, lambda x: x.sigmoid()),
        ("TANH", 0.0, lambda x: x.tanh()),
        ("CLIPPED_RELU", 0.75, lambda x: x.clamp(0, 0.75)),
        ("ELU", 0.5, lambda x: x.where(x > 0, 0.5 * x.expm1())),
    ],
)
@pytest.mark.parametrize("shape", [(), (7,), (3, 2, 5, 1, 3)])
def test_an_activation_and_its_gradient(xp, torch, rng, mode, coef, function, shape):
    mode = getattr(cudnn, f"CUDNN_ACTIVATION_{mode}")
    x, gy = np.array(rng.standard_normal(shape)), np.array(rng.standard_normal(shape))
    [tx] = leaves(torch, x)
    function(tx).backward(torch.tensor(gy))
    y = cudnn.activation_forward(xp.put(x), mode, coef)
    xp.assert_equals(y, function(tx))
    xp.assert_equals(cudnn.activation_backward(xp.put(x), y, xp.put(gy), mode, coef), tx.grad)


def test_a_relu_takes_nan_for_zero_and_any_strides(xp):
    x = xp.put(np.array([[9, np.nan, 9, -1], [9, 2, 9, 3]]))
    y = cudnn.activation_forward(x[:, 1::2], int(cudnn.CUDNN_ACTIVATION_RELU))
    assert xp.get(y).tolist() == [[0, 0], [2, 3]]


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(
    ("algorithm", "name"), [("ACCURATE", "softmax"), ("FAST", "softmax"), ("LOG", "log_softmax")]
)
def test_softmax_and_its_gradient(xp, torch, rng, axis, algorithm, name):
    algorithm = getattr(cudnn, f"CUDNN_SOFTMAX_{algorithm}")
    x, gy = rng.standard_normal((2, 3, 5, 7))
    [tx] = leaves(torch, x)
    ty = getattr(tx, name)(axis)
    ty.backward(torch.tensor(gy))
    y = cudnn.softmax_forward(xp.put(x), axis, algorithm)
    xp.assert_equals(y, ty)
    xp.assert_equals(cudnn.softmax_backward(y, xp.put(gy), axis, algorithm), tx.grad)


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize(
    ("mode", "name", "options"),
    [
        ("MAX", "max_pool", {}),
        ("MAX_DETERMINISTIC", "max_pool", {"ceil_mode": True}),  # Chainer's cover_all
        ("AVERAGE_COUNT_INCLUDE_PADDING", "avg_pool", {}),
        ("AVERAGE_COUNT_EXCLUDE_PADDING", "avg_pool", {"count_include_pad": False}),
    ],
)
def test_pooling_and_its_gradient(xp, torch, rng, rank, mode, name, options):
    geometry = (3, 2, 2)[:rank], (2, 2, 1)[:rank], (1, 0, 1)[:rank]
    mode, x = getattr(cudnn, f"CUDNN_POOLING_{mode}"), rng.standard_normal((2, 3, *(8, 7, 4)[:rank]))
    [tx] = leaves(torch, x)
    ty = getattr(torch.nn.functional, f"{name}{rank}d")(tx, *geometry, **options)
    gy = rng.standard_normal(ty.shape)
    ty.backward(torch.tensor(gy))
    y = xp.poisoned(gy.shape)
    assert cudnn.pooling_forward(xp.put(x), y, *geometry, mode) is y
    xp.assert_equals(y, ty)
    xp.assert_equals(cudnn.pooling_backward(xp.put(x), y, xp.put(gy), *geometry, mode), tx.grad)


def test_ctc_takes_probabilities_and_gives_the_gradient_by_the_scores(xp, torch, rng):
    scores = rng.standard_normal((6, 3, 5))
    scores[:, :, 4] = -200  # a probability of 0 in float32
    [leaf] = leaves(torch, scores)
    labels, label_lengths, input_lengths = (
        np.array(x, "int32") for x in ([1, 2, 2, 3, 1, 3], [3, 1, 2], [6, 4, 5])
    )
    texts = map(torch.tensor, (labels, input_lengths, label_lengths))
    expected = torch.nn.functional.ctc_loss(leaf.log_softmax(2), *texts, reduction="none")
    expected.sum().backward()
    probs = xp.put(leaf.softmax(2).detach().float().numpy())
    algo = cudnn.CUDNN_CTC_LOSS_ALGO_DETERMINISTIC
    loss, gradient = cudnn.ctc_loss(probs, labels, label_lengths, input_lengths, algo)
    xp.assert_equals(loss, expected, 1e-5)
    xp.assert_equals(gradient, leaf.grad, 1e-4)


# The shape of x and of gamma, is_for_conv2d, the mode, the layout, and x as PyTorch takes it.
NORMS = {
    "images": ((4, 3, 5, 2), (3,), True, "SPATIAL", NCHW, lambda x: x),
    "kept axes": ((4, 3, 5, 2), (1, 3, 1, 1), True, "SPATIAL", NCHW, lambda x: x),
    "channels last": ((4, 5, 2, 8), (8,), True, "SPATIAL_PERSISTENT", NHWC, lambda x: x.movedim(-1, 1)),
    "linear": ((4, 3, 5), (5,), False, "PER_ACTIVATION", NCHW, lambda x: x.reshape(12, 5)),
    "each element": ((6, 3, 5, 2), (3, 5, 2), True, "PER_ACTIVATION", NCHW, lambda x: x.flatten(1)),
    "each element last": (
        (6, 5, 2, 3),
        (5, 2, 3),
        True,
        "PER_ACTIVATION",
        NHWC,
        lambda x: x.flatten(1),
    ),
}


@pytest.mark.parametrize("case", NORMS)
@pytest.mark.parametrize(
    ("dtype", "given", "statistics", "gradients"),
    [
        ("float64", "float64", "float64", "float64"),
        ("float16", "float32", "float32", "float32"),
        ("float16", "float16", "float32", "float16"),
        ("float32", "float64", "float32", "float32"),
    ],
)
def test_batch_normalization_in_each_pass(xp, torch, rng, case, dtype, given, statistics, gradients):
    shape, each, is_for_conv2d, mode, layout, theirs = NORMS[case]
    x, gy = rng.standard_normal((2, *shape)).astype(dtype)
    parameters = rng.uniform(0.5, 2, (4, *each)).astype(given)
    tx, tgamma, tbeta = leaves(torch, x, *parameters[:2].reshape(2, -1))
    running = [torch.tensor(values).double() for values in parameters[2:].reshape(2, -1)]
    ty, tmean, tinv_std = torch.native_batch_norm(theirs(tx), tgamma, tbeta, *running, True, 0.25, 1e-3)
    ty.backward(theirs(torch.tensor(gy).double()))
    tolerance = 1e-11 if dtype == "float64" else 5e-3

    def assert_like_x(array, expected):
        got = xp.get(array)
        assert (got.shape, got.dtype) == (shape, dtype)
        assert (theirs(torch.tensor(got)) - expected).abs().max() <= tolerance * expected.abs().max()

    def assert_like_gamma(arrays, expected, wanted):
        for array, values in zip(arrays, expected, strict=True):
            assert xp.get(array).dtype == wanted
            xp.assert_equals(array, values.reshape(each), tolerance)

    x, (gamma, beta, *moving) = xp.put(x), map(xp.put, parameters)
    kind = is_for_conv2d, getattr(cudnn, f"CUDNN_BATCHNORM_{mode}")
    reserve, y, *saved = cudnn.batch_normalization_forward_training_ex(
        x, gamma, beta, *moving, None, None, 1e-3, 0.75, *kind, False, d_layout=layout
    )
    assert_like_x(y, ty)
    assert_like_gamma(saved, (tmean, tinv_std), statistics)
    assert_like_gamma(moving, running, given)

    gx, *rest = cudnn.batch_normalization_backward(
        x, gamma, xp.put(gy), *saved, 1e-3, *kind, False, d_layout=layout, reserve_space=reserve
    )
    assert_like_x(gx, theirs(tx.grad))
    assert_like_gamma(rest, (tgamma.grad, tbeta.grad), gradients)

    y = cudnn.batch_normalization_forward_inference(x, gamma, beta, *moving, 1e-3, *kind, layout)
    assert_like_x(y, torch.nn.functional.batch_norm(theirs(tx), *running, tgamma, tbeta, eps=1e-3))


def test_batch_normalization_fills_the_statistics_that_it_is_given(xp, rng):
    x = rng.standard_normal((9, 4))
    settings = 1e-5, 0.9, False, cudnn.CUDNN_BATCHNORM_PER_ACTIVATION, True
    arrays, saved = [xp.put(x), *map(xp.put, np.ones((4, 4)))], [xp.poisoned(4), xp.poisoned(4)]
    y = cudnn.batch_normalization_forward_training(*arrays, *saved, *settings)
    inv_std = (x.var(0) + 1e-5) ** -0.5
    xp.assert_equals(y, (x - x.mean(0)) * inv_std + 1)
    xp.assert_equals(saved[0], x.mean(0))
    xp.assert_equals(saved[1], inv_std)
    assert len(cudnn.batch_normalization_forward_training(*arrays, None, None, *settings)) == 3
    assert len(cudnn.batch_normalization_forward_training_ex(*arrays, *saved, *settings)) == 2

    before = xp.get(arrays[3]).copy()
    with pytest.raises(ValueError, match="inv_std must have 4 elements"):
        cudnn.batch_normalization_forward_training(*arrays, saved[0], xp.poisoned(3), *settings)
    with pytest.raises(ValueError, match="both given, or both None"):
        cudnn.batch_normalization_forward_training(*arrays, saved[0], None, *settings)
    assert (xp.get(arrays[3]) == before).all()


def test_dropout_follows_its_seed_and_its_gradient_follows_its_mask(xp, rng):
    x, dy = rng.uniform(1, 2, (2, 61, 67))
    states, twin = cudnn.DropoutStates(None, np.uint64(7)), cudnn.DropoutStates(cudnn.get_handle(), 7)
    mask, y = states.forward(None, xp.put(x), 0.25)
    kept = xp.get(y) != 0
    assert 0.7 < kept.mean() < 0.8
    xp.assert_equals(y, x * kept / 0.75, 1e-6)
    assert ((xp.get(states.forward(None, xp.put(x), 0.25)[1]) != 0) != kept).any()
    assert ((xp.get(twin.forward(cudnn.get_handle(), xp.put(x), 0.25)[1]) != 0) == kept).all()
    states.set_dropout_ratio(0.9)
    xp.assert_equals(states.backward(None, xp.put(dy), 0.25, mask), dy * kept / 0.75, 1e-6)


RELU, MAX = cudnn.CUDNN_ACTIVATION_RELU, cudnn.CUDNN_POOLING_MAX
POOL = (2, 2), (2, 2), (0, 0), MAX


def convolve(x, y, **options):
    cudnn.convolution_forward(x, x, None, y, (0, 0), (1, 1), (1, 1), 1, **PLAIN | options)


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda x: cudnn.activation_forward(np.ones(3), RELU), TypeError, "_forward: x: .*host"),
        (lambda x: cudnn.activation_forward(None, RELU), TypeError, "x: .*not None"),
        (lambda x: cudnn.activation_forward(x, 99), ValueError, "mode must be"),
        (lambda x: cudnn.activation_forward(x, MAX), ValueError, "mode must be"),
        (lambda x: cudnn.activation_backward(x, x, x[:1], RELU), ValueError, "gy must have the shape"),
        (lambda x: cudnn.softmax_forward(x, 4, cudnn.CUDNN_SOFTMAX_LOG), ValueError, "out of range"),
        (lambda x: cudnn.pooling_forward(x, x[:, :, ::2, ::2], *POOL), ValueError, "y must be C-cont"),
        (lambda x: convolve(x, x), ValueError, r"shape \(2, 2, 1, 1\)"),
        (lambda x: convolve(x, None), TypeError, "y: .*not None"),
        (lambda x: convolve(x, x, d_layout=2), ValueError, "the layout"),
        (lambda x: convolve(x, x, tensor_core=True), ValueError, "tensor_core must be"),
        (lambda x: cudnn.DropoutStates(12345, 0), TypeError, "expected a Handle"),
        (lambda x: cudnn.set_max_workspace_size(-1), ValueError, "size must be 0 or more"),
    ],
)
def test_a_mistake_is_named(xp, mistake, error, words):
    with pytest.raises(error, match=words):
        mistake(xp.put(np.ones((2, 3, 4, 4))))

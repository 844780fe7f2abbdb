"""Against the plain loops of support/ssd.py.

What decides by rank is tested in float64, or on boxes whose overlaps are exact. Most tests share their
shapes with the migration table, and wide sweeps run on the reference device, to spare kernels.
"""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cydnn
from cydnn import detection, ops
from cydnn.runtime import devices, faults
from support import assert_close, ssd
from support.ops import ARRANGEMENTS, arranged

on_reference = pytest.mark.parametrize("device", ["cpu"], indirect=True)
N, P, G, C = 3, 60, 4, 5
CODINGS = "center_size", "corner", "corner_size"


def moved(host):
    return SimpleNamespace(**{name: cydnn.to_device(x) for name, x in vars(host).items()})


@pytest.fixture
def host(rng):
    """A batch whose first image is padded, and whose last has no boxes."""
    return SimpleNamespace(
        priors=ssd.random_boxes(rng, P, margin=0.1),
        boxes=ssd.random_boxes(rng, N, G),
        labels=np.array([[1, -1, 4, 2], [3, 3, 1, 2], [-1] * G]),
        offsets=rng.standard_normal((N, P, 4)),
        scores=rng.standard_normal((N, P, C)),
        targets=rng.standard_normal((N, P, 4)),
        classes=rng.choice([-2, -1, 1, 3, 4], (N, P)),
    )


@pytest.fixture
def d(device, host):
    return moved(host)


def check_match(priors, boxes, labels, threshold, only_inside=False, how="NCHW"):
    arrays = (arranged(x, how) for x in (priors, boxes, labels))
    got = [x.to_host() for x in detection.match(*arrays, threshold, only_inside=only_inside)]
    options = {"threshold": threshold, "only_inside": only_inside}
    indices, overlaps, classes = ssd.each_image(
        ssd.matched, priors.tolist(), boxes.tolist(), labels.tolist(), **options
    )
    assert_array_equal(got[0], indices, strict=True)
    assert_allclose(got[1], overlaps, 1e-12 if priors.dtype == float else 1e-6)
    assert_array_equal(got[2], classes, strict=True)
    theirs = np.take_along_axis(boxes, indices.clip(0)[..., None], 1)
    assert_array_equal(got[3], np.where(indices[..., None] < 0, priors, theirs))
    return indices


@pytest.mark.parametrize("only_inside", [False, True])
@pytest.mark.parametrize("threshold", [None, 0.0, 0.3, 0.5])
def test_matching_is_that_of_the_loops(device, host, threshold, only_inside):
    indices = check_match(host.priors, host.boxes, host.labels, threshold, only_inside)
    assert (indices == -2).any() == only_inside
    assert ((indices >= 0).sum() == 7) if threshold is None else ((indices >= 0).sum() > 7)


@pytest.mark.parametrize(("priors", "boxes"), [(700, 20), (30, 300)])
def test_boxes_compete_for_priors_and_of_equals_the_first_wins(device, rng, priors, boxes):
    def on_a_grid(*shape):  # areas are small ints, so equal overlaps are equal in any precision
        low = rng.integers(0, 3, (*shape, 2))
        return np.concatenate([low, low + rng.integers(1, 4, (*shape, 2))], -1).astype("float32")

    labels = rng.integers(-1, 9, (2, boxes))
    for threshold in None, 0.5:
        check_match(on_a_grid(priors), on_a_grid(2, boxes), labels, threshold)


@on_reference
@pytest.mark.parametrize("how", ARRANGEMENTS)
def test_matching_takes_any_strides(device, host, how):
    check_match(host.priors, host.boxes, host.labels.astype("int8"), 0.4, how=how)


@on_reference
def test_leading_axes_broadcast_so_each_class_may_have_its_own_predictions(device, host, rng):
    predicted = ssd.random_boxes(rng, N, C, P)
    labels = np.where(host.labels[:, None] == np.arange(C)[:, None], host.labels[:, None], -1)
    got = detection.match(*map(cydnn.to_device, (predicted, host.boxes[:, None], labels))).indices
    for n, c in np.ndindex(N, C):
        expected = ssd.matched(predicted[n, c], host.boxes[n], labels[n, c])[0]
        assert_array_equal(got.to_host()[n, c], expected)
    alone = detection.match(*map(cydnn.to_device, (predicted[1, 3], host.boxes[1], labels[1, 3])))
    assert_array_equal(alone.indices.to_host(), got.to_host()[1, 3])


def test_priors_that_are_no_boxes_match_nothing(device, host):
    host.priors[:4] = [0.9, 0.9, 0.1, 0.1], [np.nan, 0, 1, 1], [0, 0, np.inf, 1], [0.4, 0, 0.4, 1]
    host.boxes[1, 0] = 0.3, 0.3, 0.3, 0.6
    d = moved(host)
    indices = detection.match(d.priors, d.boxes, d.labels, 0).indices.to_host()
    assert (indices[:, :4] == -1).all() and set(indices[1]) == {-1, 1, 2, 3}


def check_coding(host, variances, coding, tolerance=1e-12):
    every = np.broadcast_to(variances, host.priors.shape)
    boxes = host.priors[np.arange(N * P).reshape(N, P) * 7 % P]
    expected = [list(map(ssd.encoded, image, host.priors, every, [coding] * P)) for image in boxes]
    given = cydnn.to_device(variances) if isinstance(variances, np.ndarray) else variances
    priors, offsets = cydnn.to_device(host.priors), cydnn.to_device(boxes)
    assert detection.encode_boxes(offsets, priors, given, coding, out=offsets) is offsets
    assert_close(offsets, expected, tolerance)
    assert_close(detection.decode_boxes(offsets, priors, given, coding), boxes, tolerance)


def test_boxes_are_encoded_as_by_the_loops_and_decoded_again(device, host):
    check_coding(host, ssd.VARIANCES, "center_size")


@on_reference
@pytest.mark.parametrize("coding", CODINGS)
def test_each_coding_takes_variances_as_numbers_or_for_each_prior(device, host, rng, coding):
    for variances in 1, [0.1, 0.2, 0.3, 0.4], rng.uniform(0.1, 1, (P, 4)):
        check_coding(host, variances, coding)


def step(d, kinds=("softmax", "smooth_l1"), on_predictions=False, neg_overlap=None, nms=(), **options):
    """The labels after mining, the loss and its gradients."""
    mining = {name: options.pop(name) for name in ("ratio", "sample_size") if name in options}
    candidates = detection.decode_boxes(d.offsets, d.priors) if on_predictions else d.priors
    found = detection.match(candidates, d.boxes, d.labels, **options)
    arrays = d.offsets, d.scores, detection.encode_boxes(found.boxes, d.priors)
    kinds = {"class_loss": kinds[0], "box_loss": kinds[1]}
    losses = detection.multibox_loss(*arrays, found.labels, reduction="none", **kinds)
    if neg_overlap:
        free = ops.logical_and(ops.equal(found.labels, -1), ops.less(found.overlaps, neg_overlap))
        losses = ops.where(free, losses, -np.inf)
    labels = detection.mine(
        detection.nms(d.priors, losses, *nms) if nms else losses, found.labels, **mining
    )
    loss = detection.multibox_loss(*arrays, labels, **kinds)
    return labels, loss, *detection.multibox_loss_backward(1, *arrays, labels, **kinds)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ratio": 1.5, "threshold": None, "neg_overlap": 0.2},
        {"ratio": 1000, "only_inside": True, "threshold": 0.3},
        {"ratio": 0},
        {"sample_size": 9, "kinds": ("logistic", "l2")},
        {"sample_size": 1000, "only_inside": True},
        {"sample_size": 12, "nms": (0.2,), "on_predictions": True},
        {"neg_overlap": 0.4, "nms": (0.3, 25)},
    ],
    ids=str,
)
def test_a_training_step_is_that_of_the_loops(d, host, options):
    _, labels, losses = ssd.each_image(
        ssd.mined, host.priors, host.boxes, host.labels, host.offsets, host.scores, **options
    )
    got = step(d, **options)
    assert_array_equal(got[0].to_host(), labels, strict=True)
    assert_close(got[1], losses[labels != -2].sum() / (labels >= 0).sum())


@pytest.mark.parametrize("count", [G, 0])
def test_a_batch_with_no_boxes_has_no_loss_and_no_gradient(d, count):
    d.boxes = cydnn.empty((N, count, 4), "float64").fill(np.nan)
    d.labels = cydnn.empty((N, count), "int64").fill(-1)
    labels, *results = (x.to_host() for x in step(d))
    assert (labels == -2).all() and not any(x.any() for x in results)
    labels, loss, d_offsets, d_scores = (x.to_host() for x in step(d, sample_size=5))
    assert (labels == -1).sum(1).tolist() == [5] * N and 0 < loss < np.inf
    assert not d_offsets.any() and (d_scores.any(-1) == (labels == -1)).all()


@on_reference
@pytest.mark.parametrize(("images", "priors"), [(0, P), (N, 0)])
def test_no_images_or_no_priors_give_a_loss_of_zero(d, images, priors):
    d.priors, d.boxes, d.labels = d.priors[:priors], d.boxes[:images], d.labels[:images]
    d.offsets, d.scores = d.offsets[:images, :priors], d.scores[:images, :priors]
    labels, loss, _, d_scores = step(d, nms=(0.5,))
    assert (labels.shape, loss.to_host(), d_scores.shape) == ((images, priors), 0, d.scores.shape)


def test_mining_counts_exactly_and_takes_nan_first_and_then_the_first_of_equals(device):
    labels, losses = np.full((N, P), -1), np.ones((N, P))
    labels[:, :10], losses[1, -1], losses[2, 13:] = 1, np.nan, -np.inf
    got = detection.mine(cydnn.to_device(losses), cydnn.to_device(labels), 0.7).to_host()
    chosen = [np.flatnonzero(row == -1).tolist() for row in got]
    assert chosen == [[*range(10, 17)], [*range(10, 16), P - 1], [10, 11, 12]]


@pytest.mark.parametrize(("threshold", "top_k"), [(0.3, None), (0.6, 400), (0, 0)])
def test_suppression_is_that_of_the_loops(device, rng, threshold, top_k):
    boxes, scores = ssd.random_boxes(rng, 2, 600), rng.integers(0, 50, (2, 600)).astype(float)
    scores[:, ::9] = -np.inf
    expected = np.full(scores.shape, -np.inf)
    for n in range(2):
        candidates = np.flatnonzero(scores[n] > -np.inf)
        kept = ssd.survivors(boxes[n].tolist(), scores[n], candidates, threshold, top_k)
        expected[n, kept] = scores[n, kept]
    array = cydnn.to_device(scores)
    assert detection.nms(cydnn.to_device(boxes), array, threshold, top_k, out=array) is array
    assert_array_equal(array.to_host(), expected)


@on_reference
def test_an_overlap_at_the_threshold_matches_and_does_not_suppress(device):
    boxes = cydnn.to_device([[0, 0, 2, 2], [0, 0, 2, 1], [0, 0, 1, 1]], "int32")
    assert detection.match(boxes, boxes[:1], cydnn.to_device([7])).labels.to_host().tolist() == [
        7,
        7,
        -1,
    ]
    scores = cydnn.to_device([3, 2, 1], "float16")
    assert_array_equal(detection.nms(boxes, scores, 0.5).to_host(), scores.to_host(), strict=True)
    assert detection.nms(boxes, scores, 0.49).to_host().tolist() == [3, -np.inf, 1]


def in_pytorch(torch, host, dy, reduction, class_loss, box_loss, background, box_weight):
    F, labels = torch.nn.functional, torch.tensor(host.classes)
    offsets, scores, targets = (
        torch.tensor(x.astype(float), requires_grad=True)
        for x in (host.offsets, host.scores, host.targets)
    )
    wanted = torch.where(labels >= 0, labels, -1 if background is None else background)
    hot = (wanted[..., None] == torch.arange(C)).double()
    if class_loss == "softmax":
        losses = F.cross_entropy(scores.transpose(1, 2), wanted, reduction="none")
    else:
        losses = F.binary_cross_entropy_with_logits(scores, hot, reduction="none").sum(-1)
    each = F.smooth_l1_loss(offsets, targets, reduction="none")
    each = (offsets - targets) ** 2 / 2 if box_loss == "l2" else each
    losses = losses * (labels != -2) + box_weight * each.sum(-1) * (labels >= 0)
    loss = losses if reduction == "none" else losses.sum()
    loss = loss / (labels >= 0).sum() if reduction == "mean" else loss
    loss.backward(torch.tensor(dy, dtype=torch.float64))
    return loss.detach().numpy(), offsets.grad.numpy(), scores.grad.numpy()


def check_loss(torch, host, dy, tolerance, how="NCHW", **options):
    arrays = [arranged(x, how) for x in (host.offsets, host.scores, host.targets, host.classes)]
    given = cydnn.to_device(dy) if isinstance(dy, np.ndarray) else dy
    got = [detection.multibox_loss(*arrays, **options)]
    got += detection.multibox_loss_backward(given, *arrays, **options)
    defaults = {"reduction": "mean", "class_loss": "softmax", "box_loss": "smooth_l1"}
    expected = in_pytorch(torch, host, dy, **defaults | {"background": 0, "box_weight": 1} | options)
    for pair in zip(got, expected, strict=True):
        assert_close(*pair, tolerance)
    return got


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"background": 2, "box_weight": 0.25},
        {"class_loss": "logistic", "box_loss": "l2"},
        {"class_loss": "logistic", "background": None, "box_weight": 0},
    ],
    ids=str,
)
def test_the_loss_and_its_gradients_are_those_of_autograd(device, torch, host, options):
    check_loss(torch, host, 3, 1e-12, **options)


@on_reference
def test_half_precision_has_its_loss_in_float32(device, torch, host):
    host.offsets, host.scores = host.offsets.astype("float16"), (30 * host.scores).astype("float16")
    host.targets = host.targets.astype("float32")
    got = check_loss(torch, host, 3, 2e-3)
    assert [x.dtype for x in got] == ["float32", "float16", "float16"]


@on_reference
@pytest.mark.parametrize("how", ARRANGEMENTS)
def test_each_reduction_takes_any_strides_and_a_gradient_on_the_device(device, torch, host, rng, how):
    check_loss(torch, host, rng.standard_normal((N, P)), 1e-12, how, reduction="none")
    check_loss(torch, host, np.array(0.5), 1e-12, how, reduction="sum")


def test_what_does_not_count_may_be_nan_and_gradients_may_replace_their_inputs(d, host):
    def results(d):
        arrays = d.offsets, d.scores, d.targets, d.classes
        loss = detection.multibox_loss(*arrays)
        detection.multibox_loss_backward(1, *arrays, out=(d.offsets, d.scores))
        return [x.to_host() for x in (loss, d.offsets, d.scores)]

    expected = detection.multibox_loss_backward(1, d.offsets, d.scores, d.targets, d.classes)
    expected = [results(d)[0], *(x.to_host() for x in expected)]
    host.offsets[host.classes < 0] = host.targets[host.classes < 0] = np.nan
    host.scores[host.classes == -2] = np.nan
    for pair in zip(results(moved(host)), expected, strict=True):
        assert_close(*pair, 1e-14)


def reported(call, device, message):
    """The result on the host of a call whose fault is raised only once it is done."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(faults, "check", lambda device: None)
        result = call().to_host()
    with pytest.raises(cydnn.ArrayIndexError, match=message):
        faults.check(devices.CPU if device == "cpu" else device)
    return result


@pytest.mark.parametrize(
    ("box", "label"),
    [
        ((0.6, 0, 0.5, 1), 1),
        ((0, 0.6, 1, 0.5), 1),
        ((0, 0, np.inf, 1), 1),
        ((0, np.nan, 1, 1), 1),
        ((0, 0, 1, 1), -2),
    ],
)
def test_a_bad_box_is_reported_and_left_out(device, host, box, label):
    host.labels[1, 2] = -1
    expected = ssd.each_image(ssd.matched, host.priors, host.boxes, host.labels)[0]
    host.boxes[1, 2], host.labels[1, 2] = box, label
    d = moved(host)
    got = reported(
        lambda: detection.match(d.priors, d.boxes, d.labels).indices, device, "box 6, .* inv"
    )
    assert_array_equal(got, expected)


@pytest.mark.parametrize("label", [0, C, -3, 1 << 40])
def test_a_bad_label_is_reported_and_left_out(d, device, host, label):
    for call in (
        lambda labels: detection.multibox_loss(d.offsets, d.scores, d.targets, labels),
        lambda labels: detection.multibox_loss_backward(1, d.offsets, d.scores, d.targets, labels)[1],
    ):
        host.classes[1, 2] = -2
        expected = call(cydnn.to_device(host.classes)).to_host()
        host.classes[1, 2] = label
        got = reported(
            lambda call=call: call(cydnn.to_device(host.classes)), device, f"label {label} .* 5 classes"
        )
        assert_array_equal(got, expected)


def loss(d, **changes):
    arrays = {"offsets": d.offsets, "scores": d.scores, "targets": d.targets, "labels": d.classes}
    return detection.multibox_loss(**arrays | changes)


def gradient(d, dy=1, **options):
    return detection.multibox_loss_backward(dy, d.offsets, d.scores, d.targets, d.classes, **options)


@on_reference
@pytest.mark.parametrize("crossed", [False, True])
def test_the_gradients_may_overwrite_one_array_of_offsets_and_scores(d, crossed):
    expected = [x.to_host() for x in gradient(d)]
    both = ops.concatenate([d.offsets, d.scores], -1)
    d.offsets, d.scores = both[..., :4], both[..., 4:]
    out = (both[..., C:], both[..., :C]) if crossed else (d.offsets, d.scores)
    for got, wanted in zip(gradient(d, out=out), expected, strict=True):
        assert_allclose(got.to_host(), wanted, 1e-12)


@on_reference
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: detection.match(d.priors[0], d.boxes, d.labels), r"match: priors .* \(..., P, 4\)"),
        (lambda d: detection.match(d.priors, d.boxes[..., :3], d.labels), r"boxes .* \(3, 4, 3\)"),
        (lambda d: detection.match(d.priors, d.boxes, d.labels[:, :2]), r"labels must be \(..., 4\)"),
        (lambda d: detection.match(d.priors, d.boxes, d.labels[:2]), r"boxes \(3,\), labels \(2,\)"),
        (lambda d: detection.match(d.priors, d.boxes, d.boxes[..., 0]), "labels must be .* of ints"),
        (
            lambda d: detection.match(d.priors, d.boxes, d.labels, 50),
            "threshold .* from 0 to 1, not 50",
        ),
        (lambda d: detection.match(d.priors, d.boxes[..., ::-1], d.labels), "match: box ., counted"),
        (lambda d: detection.encode_boxes(d.boxes, d.priors), "encode_boxes: the shapes do not broad"),
        (lambda d: detection.encode_boxes(d.priors, d.priors, 0), "variances must be a finite number"),
        (lambda d: detection.encode_boxes(d.priors, d.priors, (1, 2)), "variances needs one .* or 4"),
        (
            lambda d: detection.decode_boxes(d.offsets, d.priors, 1, "centre"),
            "coding must be 'center_size', 'corner' or",
        ),
        (lambda d: detection.decode_boxes(d.scores, d.priors), r"offsets must be \(..., 4\)"),
        (lambda d: detection.mine(d.scores, d.classes), "mine: labels must have the shape"),
        (lambda d: detection.mine(d.scores[..., 0], d.classes, -1), "ratio must be .* 0 or more"),
        (lambda d: detection.mine(d.scores[..., 0], d.classes, 3, sample_size=3), "not both"),
        (lambda d: detection.mine(d.scores[..., 0], d.classes, sample_size=-1), "0 or more, not -1"),
        (lambda d: detection.mine(d.scores[..., 0], d.classes, out=d.scores[..., 1]), "signed ints"),
        (lambda d: detection.nms(d.priors, d.scores, 0.5), r"nms: scores must be \(..., 60\)"),
        (lambda d: detection.nms(d.priors, d.classes, 0.5), "scores must be an array of floats"),
        (lambda d: detection.nms(d.priors, d.scores[..., 0], 0.5, -1), "top_k must be 0 or more"),
        (lambda d: loss(d, scores=d.scores[1:]), r"multibox_loss: scores must .* \(3, 60\)"),
        (lambda d: loss(d, scores=d.scores[..., :4]), "multibox_loss: the label 4 is not an object's"),
        (lambda d: loss(d, targets=d.priors), r"targets must have the shape \(3, 60, 4\)"),
        (lambda d: loss(d, background=5), "background must be one of the 5 classes"),
        (lambda d: loss(d, background=None), "or None for a logistic loss"),
        (lambda d: loss(d, box_loss="l1"), "box_loss must be 'smooth_l1' or 'l2'"),
        (lambda d: loss(d, box_weight=-1), "box_weight must be"),
        (lambda d: loss(d, out=d.priors), r"out must have the shape \(\)"),
        (lambda d: gradient(d, d.scores[..., 0]), r"grad_output must have the shape \(\)"),
        (lambda d: gradient(d, out=d.offsets), "out must be a pair"),
        (lambda d: gradient(d, out=(d.scores, d.offsets)), "out must have the shape"),
        (lambda d: gradient(d, out=(d.scores[..., :4], d.scores)), "arrays of out share memory"),
    ],
)
def test_a_mistake_is_named(d, call, message):
    with pytest.raises(cydnn.Error, match=message):
        call(d)

"""The batch norm kernel under each way of dealing out the elements, on the GPU and in the emulator."""

import shutil

import numpy as np
import pytest

import cydnn
from cydnn._calls.families.activation import Activation
from cydnn.runtime.arrays import array_at
from cydnn.runtime.layouts import Layout
from cydnn.tuning.batch_norm import programs, tiling
from cydnn.tuning.batch_norm.kernels import Kernels
from cydnn.tuning.batch_norm.passes import Channels, Pass
from cydnn.tuning.epilogue import IDENTITY
from support import TOLERANCE, assert_close

torch = pytest.importorskip("torch")

RELU, EPSILON, GUARD = Activation.of("relu", None, 1.0, True), 1e-5, 64
# Threads, lanes, summing splits and applying splits.
ONE_LAUNCH, SPLIT = (64, 2, 0, 1), (96, 4, 3, 5)


@pytest.fixture(autouse=True)
def _kernels(device, request):
    if device == "cpu":
        if not shutil.which("g++"):
            pytest.skip("needs g++")
        request.getfixturevalue("emulated")


@pytest.fixture
def tile(monkeypatch):
    def force(planes, threads, lanes, summing_splits, applying_splits):
        def cover_for(tensor, training):
            return tiling.Cover(tensor, planes, 16 // tensor.dtype.itemsize)

        def tiling_for(cover, work, multiprocessors):
            splits = summing_splits if work.sums else 0, applying_splits
            return tiling.Tiling(cover, threads, 1 if planes else lanes, 2, *splits)

        monkeypatch.setattr(tiling, "cover_for", cover_for)
        monkeypatch.setattr(tiling, "tiling_for", tiling_for)

    return force


class Scene:
    """Arrays with NaN on both sides, and their first values in PyTorch's float64."""

    def __init__(self, handle, shape, dtype, format="NCHW", per_activation=False, offset=0):
        self.handle, self.rooms, self.first = handle, [], {}
        self.tolerance = 1e-5 if dtype == "float32" else TOLERANCE[dtype]
        self.layout = Layout.packed(cydnn.empty(0, dtype).dtype, shape, format)
        channels = Channels.of(self.layout, per_activation)
        self.parameters = Layout.packed(channels.parameter_type, (channels.channels,))
        rng = np.random.default_rng(0)
        for name in ("x", "z", "dy", "y", "dx", "dz"):
            self.put(name, self.layout, rng.normal(0.5, 2, shape), offset)
        for name in ("scale", "bias", "mean", "variance", "dscale", "dbias", "saved", "invstd"):
            self.put(name, self.parameters, rng.uniform(0.5, 2, self.parameters.shape))

    def put(self, name, layout, values, offset=0):
        room = cydnn.empty(layout.size + 2 * GUARD + offset, layout.dtype).fill(np.nan)
        address = room.ptr + (GUARD + offset) * layout.dtype.itemsize
        array = array_at(address, layout, -1 if room.device == "cpu" else room.device, room)
        setattr(self, name, array.copy_from(np.asarray(values).astype(layout.dtype)))
        self.first[name] = torch.tensor(np.array(array.to_host(), np.float64, order="C"))
        self.rooms.append(room)

    def kernels(self, training, activation=IDENTITY):
        return Kernels(self.layout, self.parameters, training, activation)

    def expected(self, training, fused=False):
        first = self.first
        leaves = x, scale, bias = [first[n].clone().requires_grad_() for n in ("x", "scale", "bias")]
        mean, variance = first["mean"].clone(), first["variance"].clone()
        columns = x.reshape(len(x), len(scale), -1)
        before = torch.nn.functional.batch_norm(
            columns, mean, variance, scale, bias, training, 0.25, EPSILON
        ).reshape(x.shape)
        y = (before + first["z"]).relu() if fused else before
        gradients = torch.autograd.grad(y, [*leaves, before], first["dy"])
        results = dict(zip(("dx", "dscale", "dbias", "dz"), gradients, strict=True))
        if training:
            results["saved"] = columns.mean((0, 2))
            results["invstd"] = (columns.var((0, 2), correction=0) + EPSILON).rsqrt()
        results |= {"y": y, "mean": mean, "variance": variance}
        return {name: values.detach() for name, values in results.items()}

    def train(self, fused=False, **blend):
        kernels = self.kernels(True, RELU if fused else IDENTITY)
        mask = cydnn.empty(kernels.mask_bytes, "uint8") if fused else None
        saved = self.saved, self.invstd, EPSILON
        forward = self.x, self.y, self.scale, self.bias, *saved, self.mean, self.variance, 0.25
        kernels.forward(self.handle, *forward, self.z if fused else None, mask, **blend)
        backward = self.x, self.dy, self.dx, self.scale, *saved, self.dscale, self.dbias
        kernels.backward(self.handle, *backward, self.dz, mask, **blend)

    def assert_has(self, expected):
        for name, values in expected.items():
            is_tensor = values.ndim > 1
            assert_close(getattr(self, name), values, min(self.tolerance, 1 if is_tensor else 1e-5))
        for room in self.rooms:
            values = room.to_host().astype(np.float64)
            assert np.isnan(values[:GUARD]).all()
            assert np.isnan(values[-GUARD:]).all()


@pytest.mark.parametrize("launches", [ONE_LAUNCH, SPLIT])
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("shape", [(37, 5, 7, 7), (1, 3, 33, 35), (9, 2, 3, 1), (4, 3, 14, 14)])
def test_vectors_may_reach_past_an_image(handle, tile, shape, offset, launches):
    tile(True, *launches)
    scene = Scene(handle, shape, "float16", offset=offset)
    scene.train(fused=True)
    scene.assert_has(scene.expected(True, fused=True))


@pytest.mark.parametrize(
    ("shape", "format", "per_activation"),
    [
        ((7, 3, 9, 11), "NHWC", False),
        ((37, 5, 7, 7), "NCHW", False),
        ((203, 77), "NCHW", False),
        ((21, 3, 2, 5), "NHWC", True),
    ],
)
def test_rows_are_folded_into_whole_vectors(handle, tile, shape, format, per_activation):
    tile(False, *SPLIT)
    scene = Scene(handle, shape, "bfloat16", format, per_activation)
    scene.train(fused=True)
    scene.assert_has(scene.expected(True, fused=True))


@pytest.mark.parametrize("launches", [ONE_LAUNCH, SPLIT])
def test_both_passes_blend_in_float64(handle, tile, launches):
    tile(False, *launches)
    scene = Scene(handle, (5, 22, 6, 7), "float64", "NHWC")
    scene.train(alpha=2.0, beta=-0.5)
    expected = scene.expected(True)
    scene.assert_has(expected | {n: 2 * expected[n] - 0.5 * scene.first[n] for n in ("y", "dx")})


@pytest.mark.parametrize("planes", [False, True])
def test_given_statistics_serve_both_passes_in_place(handle, tile, planes):
    tile(planes, *SPLIT)
    scene = Scene(handle, (19, 5, 7, 7), "float32")
    kernels, given = scene.kernels(False), (scene.mean, scene.variance, EPSILON)
    scene.y, scene.dx = scene.x, scene.dy
    kernels.backward(
        handle, scene.x, scene.dy, scene.dx, scene.scale, *given, scene.dscale, scene.dbias
    )
    kernels.forward(handle, scene.x, scene.y, scene.scale, scene.bias, *given)
    scene.assert_has({name: values for name, values in scene.expected(False).items() if name != "dz"})


@pytest.fixture(params=["NCHW", "NHWC"])
def deep(handle, tile, request):
    tile(request.param == "NCHW", *SPLIT)
    return Scene(handle, (24, 4, 16, 16), "float32", request.param)


@pytest.mark.parametrize(("mean", "deviation", "corner"), [(1e4, 0.01, 1e4), (100, 1, 0), (0, 1e15, 0)])
def test_a_large_mean_or_an_outlier_costs_no_digits(deep, rng, mean, deviation, corner):
    values = rng.normal(mean, deviation, deep.layout.shape)
    values[0, :, 0, 0] = corner
    deep.put("x", deep.layout, values)
    deep.train()
    expected = deep.expected(True)
    deep.assert_has({name: expected[name] for name in ("y", "saved", "invstd", "mean", "variance")})


def test_nan_stays_in_its_channel_and_two_runs_give_the_same_bits(deep):
    values = deep.first["x"].numpy()
    values[5, 2, 3, 1] = np.nan
    deep.put("x", deep.layout, values)
    runs = []
    for _ in range(2):
        deep.train()
        runs.append(np.stack([deep.y.to_host(), deep.dx.to_host()]))
    np.testing.assert_array_equal(*runs)
    assert np.isnan(runs[0]).mean((0, 1, 3, 4)).tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize("format", ["NCHW", "NHWC"])
def test_all_batch_sizes_share_a_few_sources(format):
    sources = set()
    for images in range(1, 300):
        tensor = Channels.of(Layout.packed("float16", (images, 256, 14, 14), format), False)
        work = Pass(training=True, backward=False)
        tiles = tiling.tiling_for(tiling.cover_for(tensor, True), work, 132)
        sources.add(programs.program(work, tiles, True).source)
    assert len(sources) <= 2

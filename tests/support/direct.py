"""Runs a direct kernel's way on guarded arrays, and compares it with PyTorch."""

import numpy as np

import cydnn
from cydnn.runtime.layouts import Layout
from cydnn.tuning.ways import Terms

MARGIN, PLAIN = 64, Terms()


class Guarded:
    """An array on the device, with NaN on both sides."""

    def __init__(self, handle, layout, values=np.nan):
        self.layout, host = layout, np.full(layout.size + 2 * MARGIN, np.nan, layout.dtype)
        layout.at(host[MARGIN:].ctypes.data)[...] = values
        self.array = cydnn.to_device(host, stream=handle.stream)
        self.address = self.array.ptr + MARGIN * layout.dtype.itemsize

    def values(self):
        host = self.array.to_host()
        assert np.isnan(np.r_[host[:MARGIN], host[-MARGIN:]].astype(float)).all()
        return self.layout.at(host[MARGIN:].ctypes.data).astype(float)


def run(handle, runner, arrays):
    workspace = Guarded(handle, Layout.packed(np.dtype("float32"), (runner.workspace_size // 4 + 1,)))
    runner.run(handle, [array.address for array in arrays], workspace.address)
    assert np.isnan(workspace.values()[-1])
    return arrays[-1].values()


def whole_numbers(rng, layouts):
    """Their sums are exact in float32, in any order."""
    return [rng.integers(-3, 4, layout.shape).astype(float) for layout in layouts]


def by_torch(torch, problem, first, second):
    conv, roles = problem.conv, problem._calls.roles
    given = {roles[0]: first, roles[1]: second, roles[2]: np.zeros(problem.layouts[2].shape)}
    x, w, dy = (torch.tensor(given[role], requires_grad=True) for role in "xwy")
    window = w.flip(list(range(2, w.ndim))) if conv.geometry["flip"] else w
    convolve = torch.conv2d if x.ndim == 4 else torch.conv3d
    y = convolve(x, window, None, conv.stride, conv.padding, conv.dilation, conv.groups)
    y.backward(dy)
    return {"y": y.detach(), "x": x.grad, "w": w.grad}[roles[2]].numpy()


def check(torch, handle, rng, problem, way, terms=PLAIN):
    first, second, before = whole_numbers(rng, problem.layouts)
    values = first, second, before if terms.beta else np.nan
    arrays = [Guarded(handle, *pair) for pair in zip(problem.layouts, values, strict=True)]
    expected = terms.alpha * by_torch(torch, problem, first, second) + terms.beta * before
    got = run(handle, way.runner(terms), arrays)
    np.testing.assert_array_equal(got, expected.astype(problem.x.dtype).astype(float))

"""Recurrent networks. With a = W x + bW and b = R h + bR, split by gate, one step of each cell is

    relu, tanh   h = f(a + b)
    lstm         i, f, o = sigmoid(a + b);  g = tanh(a + b);  c = f c + i g;  h = P (o tanh(c))
    gru          r, z = sigmoid(a + b);  n = tanh(a + r b);  h = (1 - z) n + z h

Weights have PyTorch's names and its order of gates: W is `weight_ih_l0`, R `weight_hh_l0`, P
`weight_hr_l0`, and so on, with `_reverse` for the second direction. A missing bias is zero, a missing
P is the identity, and with no W every gate gets x itself.

Each function returns its results and then its own backward function.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]
Clip = tuple[float, float] | None

# From the gradients by the new h and c, those by a, b, and the old h (other than through b) and c.
StepBack = Callable[[Array, Array], tuple[Array, Array, Array | float, Array]]
Step = tuple[Array, Array, StepBack]


class Gradients(NamedTuple):
    """The gradients of sum(y dy) + sum(hy dhy) + sum(cy dcy)."""

    dx: Array
    dhx: Array
    dcx: Array
    dweights: dict[str, Array]


class Outputs(NamedTuple):
    """`backward(dy, dhy, dcy)` gives the `Gradients`. None stands for zeros."""

    y: Array
    hy: Array
    cy: Array
    backward: Callable[..., Gradients]


def _sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def _clipped(c: Array, clip: Clip) -> tuple[Array, Array | float]:
    """The value, and its derivative."""
    return (c, 1.0) if clip is None else (np.clip(c, *clip), (clip[0] <= c) & (c <= clip[1]))


def _plain(h: Array, c: Array, slope: Array) -> Step:
    return h, c, lambda dh, dc: (dh * slope, dh * slope, 0.0, dc)


def _relu(a: Array, b: Array, h: Array, c: Array, clip: Clip) -> Step:
    return _plain(np.maximum(a + b, 0), c, a + b > 0)


def _tanh(a: Array, b: Array, h: Array, c: Array, clip: Clip) -> Step:
    h = np.tanh(a + b)
    return _plain(h, c, 1 - h * h)


def _lstm(a: Array, b: Array, h: Array, c: Array, clip: Clip) -> Step:
    """As in cuDNN, the cell state is stored as it is, and clipped wherever it is read."""
    i, f, g, o = np.split(a + b, 4, axis=1)
    i, f, g, o = _sigmoid(i), _sigmoid(f), np.tanh(g), _sigmoid(o)
    old, old_slope = _clipped(c, clip)
    c = f * old + i * g
    new, new_slope = _clipped(c, clip)
    squashed = np.tanh(new)

    def back(dh: Array, dc: Array) -> tuple[Array, Array, float, Array]:
        dc = dc + dh * o * (1 - squashed**2) * new_slope
        di, df, dg = dc * g * i * (1 - i), dc * old * f * (1 - f), dc * i * (1 - g * g)
        da = np.hstack([di, df, dg, dh * squashed * o * (1 - o)])
        return da, da, 0.0, dc * f * old_slope

    return o * squashed, c, back


def _gru(a: Array, b: Array, h: Array, c: Array, clip: Clip) -> Step:
    (ar, az, an), (br, bz, bn) = np.split(a, 3, axis=1), np.split(b, 3, axis=1)
    r, z = _sigmoid(ar + br), _sigmoid(az + bz)
    n = np.tanh(an + r * bn)

    def back(dh: Array, dc: Array) -> tuple[Array, Array, Array, Array]:
        dn = dh * (1 - z) * (1 - n * n)
        dr, dz = dn * bn * r * (1 - r), dh * (h - n) * z * (1 - z)
        return np.hstack([dr, dz, dn]), np.hstack([dr, dz, dn * r]), dh * z, dc

    return (1 - z) * n + z * h, c, back


_STEPS = {"relu": _relu, "tanh": _tanh, "lstm": _lstm, "gru": _gru}
GATES = {
    "relu": ("hidden",),
    "tanh": ("hidden",),
    "lstm": ("input", "forget", "cell", "output"),
    "gru": ("reset", "update", "new"),
}


def _outer(gradients: Array, values: Array) -> Array:
    """The sum of outer products over steps and sequences."""
    return np.tensordot(gradients, values, ((0, 1), (0, 1)))


def _sweep(
    cell: str, w: dict[str, Array], x: Array, live: Array, order: range, h: Array, c: Array, clip: Clip
) -> Outputs:
    """One direction of one layer. Where `live` is False, a sequence keeps its states."""
    W, R, P = w.get("weight_ih"), w["weight_hh"], w.get("weight_hr")
    gates = len(GATES[cell])
    a = (np.tile(x, gates) if W is None else np.tensordot(x, W, (2, 1))) + w.get("bias_ih", 0)
    y, before = np.zeros((2, len(x), *h.shape))
    unprojected, backs = np.zeros((len(x), *c.shape)), {}
    for t in order:
        before[t] = h
        unprojected[t], new_c, backs[t] = _STEPS[cell](a[t], h @ R.T + w.get("bias_hh", 0), h, c, clip)
        y[t] = np.where(live[t], unprojected[t] if P is None else unprojected[t] @ P.T, 0)
        h, c = np.where(live[t], y[t], h), np.where(live[t], new_c, c)

    def backward(dy: Array, dh: Array, dc: Array) -> Gradients:
        da, db, dout = np.zeros_like(a), np.zeros_like(a), np.zeros_like(y)
        for t in reversed(order):
            dout[t] = np.where(live[t], dy[t] + dh, 0)
            dnew = dout[t] if P is None else dout[t] @ P
            da[t], db[t], direct, old_dc = backs[t](dnew, np.where(live[t], dc, 0))
            dh, dc = np.where(live[t], db[t] @ R + direct, dh), np.where(live[t], old_dc, dc)
        dw = {
            "weight_ih": _outer(da, x),
            "weight_hh": _outer(db, before),
            "weight_hr": _outer(dout, unprojected),
            "bias_ih": da.sum((0, 1)),
            "bias_hh": db.sum((0, 1)),
        }
        dx = np.stack(np.split(da, gates, axis=2)).sum(0) if W is None else np.tensordot(da, W, 1)
        return Gradients(dx, dh, dc, {name: dw[name] for name in w})

    return Outputs(y, h, c, backward)


def _or_zeros(given: Array | None, shape: tuple[int, ...]) -> Array:
    return np.zeros(shape) if given is None else np.asarray(given, np.float64).reshape(shape)


def forward(
    cell: str,
    weights: Mapping[str, Array],
    x: Array,
    lengths: Sequence[int] | None = None,
    hx: Array | None = None,
    cx: Array | None = None,
    *,
    clip: Clip = None,
    masks: Sequence[Array] | None = None,
) -> Outputs:
    """Run all layers over x (steps, batch, inputs). y has zeros past each sequence's length.

    States are (layers * directions, batch, size), and only an LSTM uses c. `masks` multiply the
    output of each layer but the last, as dropout does. As in cuDNN, an empty sequence ends with
    states of zero, whatever it began with.
    """
    suffixes = ("", "_reverse") if "weight_hh_l0_reverse" in weights else ("",)
    count = sum(name.startswith("weight_hh") for name in weights)
    (steps, batch, _), (rows, outputs) = x.shape, weights["weight_hh_l0"].shape
    hx = _or_zeros(hx, (count, batch, outputs))
    cx = _or_zeros(cx, (count, batch, rows // len(GATES[cell])))
    ends = np.full(batch, steps) if lengths is None else np.asarray(lengths)
    started = (ends > 0)[:, None]
    hx, cx = np.where(started, hx, 0), np.where(started, cx, 0)
    live = (np.arange(steps)[:, None] < ends)[..., None]
    y = np.where(live, np.asarray(x, np.float64), 0)
    layers: list[dict[str, Outputs]] = []
    for layer in range(count // len(suffixes)):
        y = y * masks[layer - 1] if masks and layer else y
        layers.append({})
        for index, suffix in enumerate(suffixes, layer * len(suffixes)):
            end, order = f"_l{layer}{suffix}", range(steps)[:: -1 if suffix else 1]
            named = (name for name in weights if name.endswith(end))
            w = {name.removesuffix(end): np.asarray(weights[name], np.float64) for name in named}
            layers[-1][end] = _sweep(cell, w, y, live, order, hx[index], cx[index], clip)
        y = np.concatenate([sweep.y for sweep in layers[-1].values()], axis=2)

    def backward(dy: Array, dhy: Array | None = None, dcy: Array | None = None) -> Gradients:
        dh, dc = (np.where(started, _or_zeros(d, s.shape), 0) for d, s in ((dhy, hx), (dcy, cx)))
        dw: dict[str, Array] = {}
        for layer, sweeps in reversed(list(enumerate(layers))):
            parts, dxs = np.split(np.asarray(dy, np.float64), len(sweeps), axis=2), []
            for index, (end, part) in enumerate(zip(sweeps, parts, strict=True), layer * len(sweeps)):
                dx, dh[index], dc[index], named = sweeps[end].backward(part, dh[index], dc[index])
                dw |= {name + end: gradient for name, gradient in named.items()}
                dxs.append(dx)
            dy = np.sum(dxs, axis=0) * (masks[layer - 1] if masks and layer else 1)
        return Gradients(dy, dh, dc, dw)

    every = [sweep for sweeps in layers for sweep in sweeps.values()]
    return Outputs(y, np.stack([s.hy for s in every]), np.stack([s.cy for s in every]), backward)

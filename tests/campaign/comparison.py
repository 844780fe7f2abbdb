"""Puts a problem's arrays on the device, and judges what a call leaves there."""

import numpy as np

import cydnn
from cydnn.runtime.arrays import array_at

# For each precision, the tolerance of most ways and that of rough ones: Winograd, FFT, and sums by
# atomic additions, which may round to the output's type at each step.
TOLERANCES = {
    "float64": (1e-10, 1e-8),
    "float32": (1e-4, 5e-3),
    "tf32": (5e-3, 4e-2),
    "float16": (8e-3, 6e-2),
    "bfloat16": (3e-2, 0.12),
}


class Mismatch(Exception):
    """A wrong value, or a write to memory that is no output."""


class Arena:
    """One allocation for all operands, so that a case costs one copy back and one wait."""

    def __init__(self, problem, device):
        self.problem = problem
        blocks = [operand.block for operand in problem.operands]
        self.ends = np.cumsum([len(block) for block in blocks]).tolist()
        self.pristine = cydnn.to_device(np.concatenate(blocks), device=device)
        self.memory = cydnn.empty(self.pristine.shape, "uint8", device=device)
        ordinal = -1 if device == "cpu" else device
        for operand, begin in zip(problem.operands, [0, *self.ends], strict=False):
            address = self.memory.ptr + begin + operand.start
            operand.array = array_at(address, operand.layout, ordinal, self.memory)

    def reset(self):
        self.memory.copy_from(self.pristine)

    def judge(self, returned, rough):
        """The largest error as a part of what is allowed. Raises `Mismatch` if that is over 1."""
        problem, results = self.problem, {}
        blocks = np.split(self.memory.to_host(), self.ends[:-1])
        for operand, block in zip(problem.operands, blocks, strict=True):
            if operand.name in problem.expected:
                results[operand.name] = operand.within(block).astype(np.float64)
                operand.within(block)[...] = operand.within(operand.block)
            _check_unchanged(operand, block)
        for name, array in (returned or {}).items():
            on_host = array.to_host() if isinstance(array, cydnn.DeviceArray) else array
            results[name] = np.asarray(on_host).astype(np.float64)
        spreads = rough and problem.nonfinite
        return max(
            _error(name, results, expected, rough, spreads)
            for name, expected in problem.expected.items()
        )


def _check_unchanged(operand, block):
    changed = np.flatnonzero(block != operand.block)
    if changed.size:
        first = (changed[0] - operand.start) // operand.layout.dtype.itemsize
        raise Mismatch(
            f"stray write: {changed.size} bytes in or around {operand.name} changed, "
            f"the first at element {first} of its memory"
        )


def _error(name, results, expected, rough, spreads):
    got = results[name]
    want = np.asarray(expected.values(results) if callable(expected.values) else expected.values)
    if got.shape != want.shape:
        raise Mismatch(f"wrong shape: {name} is {got.shape}, not {want.shape}")
    tolerance = TOLERANCES[expected.precision][rough]
    with np.errstate(all="ignore"):
        allowed = tolerance * (np.abs(want) + expected.scale) + expected.margin
        errors = np.where(got == want, 0, np.abs(got - want) / allowed)
    # Whether a sum with an infinity is infinite or NaN depends on the method.
    errors = np.where(~np.isfinite(want) & ~np.isfinite(got), 0, errors)
    if spreads:  # a transform mixes each input into a whole tile
        errors = np.where(np.isfinite(got), errors, 0)
    errors = np.where(np.isnan(errors), np.inf, errors)
    if errors.max() > 1:
        at = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
        kind = "NaN or unwritten" if np.isnan(got[at]) else "wrong value"
        raise Mismatch(
            f"{kind}: {name}{list(at)} is {got[at]:.6g}, not {want[at]:.6g}, which is "
            f"{errors[at]:.3g} times the tolerance; {(errors > 1).sum()} of {got.size} are wrong"
        )
    return float(errors.max())

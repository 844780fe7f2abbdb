"""Principal components, one at a time, by power iteration with Gram-Schmidt's correction."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cydnn import blas, ops
from cydnn._calls.gemm import check_types
from cydnn._kernels.arrays import calling, new
from cydnn.runtime.arguments import as_fraction, as_int_in
from cydnn.runtime.arrays import DeviceArray
from cydnn.runtime.errors import ArgumentError
from cydnn.runtime.layouts import as_int
from cydnn.solver._common import LETTERS, check_may_wait, length
from cydnn.typing import Array

if TYPE_CHECKING:
    from cydnn._kernels.symbols import Symbol
    from cydnn.descriptors.handle import Handle


class Progress(NamedTuple):
    """How far a `PCA` has come.

    Parameters
    ----------
    component
        How many components are found.
    iteration
        The steps spent on the next one.
    done
        Whether all of them are found.
    """

    component: int
    iteration: int
    done: bool


@ops.Formula
def _unit(x: Symbol) -> tuple[Symbol, Symbol]:
    size = length(x)
    return x / ops.where(size > 0, size, 1), size


_distance = ops.Formula(lambda a, b: ops.norm(a - b), name="distance")


class PCA:
    """The first principal components of some data, which are found one at a time.

    Nothing is found until `run`. A step takes the loading p to R' R p, where R is `residuals`, and
    keeps p and the score R p orthogonal to those before. When a step moves p by at most `tolerance`, or
    after `max_iterations` steps, the component is stored and taken out of R. At any time

        x = mean + scores @ loadings' + residuals

    with zeros in the columns that are still to come. `singular_values` and `converged` are on the host.

    Parameters
    ----------
    x
        The data (samples, features), in float32 or float64. It is not changed.
    components
        How many to find, from 1 to the smaller side of x.
    max_iterations
        The most steps to spend on one component.
    tolerance
        The distance by which a step may move p if it has converged. By default it is the type's epsilon
        to the power 2/3.
    handle
        The `Handle` on whose stream the work runs. By default it is the thread's own, which follows the
        arrays' stream.
    """

    def __init__(
        self,
        x: Array,
        components: int,
        *,
        max_iterations: int = 1000,
        tolerance: float | None = None,
        handle: Handle | None = None,
    ) -> None:
        self._handle = handle
        with calling("PCA", handle, x=x) as (handle, data):
            check_types(tuple(LETTERS), x=data.layout)
            if len(data.shape) != 2:
                raise ArgumentError(f"x must have the shape (samples, features), not {data.shape}")
            (m, n), k = data.shape, as_int(components, "components")
            if not 0 < k <= min(m, n):
                raise ArgumentError(
                    f"components is {k}, and must be from 1 to the smaller side of x {data.shape}"
                )
            self._limit = as_int_in(max_iterations, "max_iterations", 1)
            epsilon = float(np.finfo(data.dtype).eps)
            tolerance = epsilon ** (2 / 3) if tolerance is None else tolerance
            self._tolerance = as_fraction(tolerance, "tolerance")
            check_may_wait(handle)

            def zeros(*shape: int) -> DeviceArray:
                array: DeviceArray = new(handle, data.dtype, shape).array
                return array.fill(0)

            self.mean: DeviceArray = ops.mean(x, 0, handle=handle)
            self.residuals: DeviceArray = ops.subtract(x, self.mean, out=zeros(m, n), handle=handle)
            self._noise = epsilon * float(length(self.residuals, handle=handle).to_host())
            if not np.isfinite(self._noise):
                raise ArgumentError(f"x holds NaN or an infinity, or its sums overflow {data.dtype}")
        self.loadings: DeviceArray = zeros(k, n).transpose()
        self.scores: DeviceArray = zeros(k, m).transpose()
        self.singular_values: np.ndarray[Any, Any] = np.zeros(k, data.dtype)
        self.converged: np.ndarray[Any, Any] = np.zeros(k, bool)
        self._unit_scores = zeros(k, m).transpose()
        self._p, self._t, self._report = zeros(n), zeros(m), zeros(2)
        self._component = self._iteration = 0

    @property
    def progress(self) -> Progress:
        """Where the next step will go on."""
        return Progress(self._component, self._iteration, self._component == len(self.converged))

    def run(self, steps: int | None = None) -> Progress:
        """Go on finding components, and return the `Progress`. Each step waits for the device.

        Parameters
        ----------
        steps
            The most steps to take in this call. By default it goes on to the end.
        """
        with calling("PCA.run", self._handle, residuals=self.residuals) as (handle, _):
            left = np.inf if steps is None else as_int_in(steps, "steps", 0)
            check_may_wait(handle)
            while left and not self.progress.done:
                self._step()
                left -= 1
        return self.progress

    def _step(self) -> None:
        handle, residuals = self._handle, self.residuals
        if not self._iteration:
            self._p = self._start()
            self._score()
        pulled = blas.matmul(self._t, residuals, handle=handle)
        before, self._p = self._p, self._direction(pulled, self.loadings)
        self._score()
        _distance(self._p, before, out=self._report[1], handle=handle)
        value, moved = self._report.to_host().tolist()
        self._iteration += 1
        if value <= self._noise:  # the data's rank is used up, so any direction that is left will do
            self._p = self._start()
            self._t.fill(0)
            self._store(0.0, True)
        elif moved <= self._tolerance or self._iteration == self._limit:
            self._store(value, moved <= self._tolerance)

    def _start(self) -> DeviceArray:
        """A random loading. A column of the data might be constant, or miss the largest component."""
        draw = np.random.default_rng(self._component).standard_normal(self._p.shape)
        return self._direction(self._p.copy_from(draw), self.loadings)

    def _score(self) -> None:
        """Set t to the direction of R p, and leave the length of that first in the report."""
        pushed = blas.matmul(self.residuals, self._p, handle=self._handle)
        self._t = self._direction(pushed, self._unit_scores)

    def _direction(self, vector: DeviceArray, basis: DeviceArray) -> DeviceArray:
        """The unit vector along what the columns found so far leave of `vector`, which is spoilt."""
        handle, found = self._handle, basis[:, : self._component]
        for _ in range(2 if self._component else 0):  # once leaves rounding errors along the basis
            shares = blas.matmul(vector, found, handle=handle)
            blas.matmul(found, shares, alpha=-1.0, beta=1.0, out=vector, handle=handle)
        _unit(vector, out=(vector, self._report[0]), handle=handle)
        return vector

    def _store(self, value: float, converged: bool) -> None:
        handle, k, loading = self._handle, self._component, self._p.to_host()
        sign = 1.0 if loading[np.abs(loading).argmax()] > 0 else -1.0  # as scikit-learn chooses it
        ops.multiply(self._p, sign, out=self.loadings[:, k], handle=handle)
        ops.multiply(self._t, sign, out=self._unit_scores[:, k], handle=handle)
        ops.multiply(self._t, sign * value, out=self.scores[:, k], handle=handle)
        blas.outer(self._t, self._p, alpha=-value, beta=1.0, out=self.residuals, handle=handle)
        self.singular_values[k], self.converged[k] = value, converged
        self._component, self._iteration = k + 1, 0

"""Our ways to normalise, each a few formulas in turn. All add in a fixed order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from cydnn._calls.runners import Place, Steps
from cydnn._kernels.formula import Formula
from cydnn._kernels.parts import Role
from cydnn.runtime.layouts import Ints, Layout
from cydnn.tuning.norms import formulas

if TYPE_CHECKING:
    from cydnn.tuning.norms.problem import NormalizationProblem

# Axes of a group normalisation, which sees x as (images, groups, members of a group, pixels).
_IMAGES, _MEMBERS, _PIXELS = 0, 2, 3


class _View(NamedTuple):
    """An operand or a temporary, as a formula sees it."""

    place: Place
    layout: Layout
    per_row: bool = False

    @property
    def row_values(self) -> _View:
        """The same, for a formula along whose rows it does not change."""
        return self._replace(per_row=True)


class _Builder:
    """The steps of one way. `views` has the problem's operands by name."""

    def __init__(self, problem: NormalizationProblem, device: int, aligned: bool) -> None:
        self.steps, self.device, self.aligned = Steps(), device, aligned
        self.views = {
            name: _View(Place(number, 0), layout)
            for number, (name, layout) in enumerate(problem._viewed(problem._geometry).items())
        }

    def present(self, *names: str) -> list[_View]:
        return [self.views[name] for name in names if name in self.views]

    def temporaries(self, layout: Layout, count: int) -> list[_View]:
        return [_View(self.steps.temporary(layout.nbytes), layout) for _ in range(count)]

    def add(
        self, formula: Formula[Any], *arguments: object, out: Sequence[_View], axis: Ints | None = None
    ) -> None:
        read = [x for x in arguments if isinstance(x, _View)]
        traced = [Role(x.layout, per_row=x.per_row) if isinstance(x, _View) else x for x in arguments]
        results = [x.layout for x in out]
        runner = formula._runner_of(traced, results, axis, self.device, self.aligned)
        self.steps.add(runner, *(x.place for x in (*read, *out)))


def by_rows(problem: NormalizationProblem, device: int, aligned: bool) -> Steps:
    """One kernel finds the statistics of some elements, and then writes those elements."""
    work, geometry = _Builder(problem, device, aligned), problem._geometry
    x, dy, weight, bias = map(work.views.get, ("x", "dy", "weight", "bias"))
    if problem.direction == "forward":
        settings = problem.epsilon, problem.norm != "rms", problem.statistics
        results = work.present("y", "mean", "invstd")
        work.add(formulas.forward, x, weight, bias, *settings, out=results, axis=geometry.averaged)
        return work.steps
    mean, inverse = work.views.get("mean"), work.views["invstd"]
    statistics = mean and mean.row_values, inverse.row_values
    dx = work.present("dx")
    work.add(formulas.input_gradient, x, dy, weight, *statistics, out=dx, axis=geometry.averaged)
    if gradients := work.present("dweight", "dbias"):
        given = x, dy, *(statistics if problem.norm == "batch" else (mean, inverse)), problem.bias
        work.add(formulas.parameter_gradients, *given, out=gradients, axis=geometry.shared)
    return work.steps


def by_channels(problem: NormalizationProblem, device: int, aligned: bool) -> Steps:
    """Group normalisation from sums over each channel, which take whole vectors in either format."""
    work = _Builder(problem, device, aligned)
    shape = *problem._geometry.shape[:_PIXELS], 1
    channels = Layout.packed(problem._statistic.dtype, shape)
    (_forward if problem.direction == "forward" else _backward)(work, problem, channels)
    return work.steps


def _forward(work: _Builder, problem: NormalizationProblem, channels: Layout) -> None:
    x, weight, bias = map(work.views.get, ("x", "weight", "bias"))
    groups = Layout.packed(channels.dtype, problem._geometry.statistic)
    of_groups = work.present("mean", "invstd") or work.temporaries(groups, 2)
    rough_mean, *of_channels = work.temporaries(channels, 3)
    # In one formula, each block of the second pass would add up all the first's partial sums.
    work.add(formulas.average, x, out=[rough_mean], axis=(_PIXELS,))
    work.add(formulas.moments, x, rough_mean.row_values, out=of_channels, axis=(_PIXELS,))
    work.add(formulas.pooled, *of_channels, problem.epsilon, out=of_groups, axis=(_MEMBERS, _PIXELS))
    work.add(formulas.spread, *of_groups, out=of_channels)
    work.add(formulas.applied, x, *of_channels, weight, bias, out=work.present("y"))


def _backward(work: _Builder, problem: NormalizationProblem, channels: Layout) -> None:
    x, dy, mean, inverse = work.present("x", "dy", "mean", "invstd")
    # With a value for each channel, a vector of neighbouring channels may span several groups.
    if problem.format == "NHWC":
        of_groups, (mean, inverse) = (mean, inverse), work.temporaries(channels, 2)
        work.add(formulas.spread, *of_groups, out=(mean, inverse))
    sums, statistics = work.temporaries(channels, 2), (mean.row_values, inverse.row_values)
    work.add(formulas.parameter_gradients, x, dy, *statistics, True, out=sums, axis=(_PIXELS,))
    coefficients, pixels = work.temporaries(channels, 3), float(x.layout.shape[_PIXELS])
    given = *sums, work.views.get("weight"), inverse, pixels
    work.add(formulas.coefficients, *given, out=coefficients, axis=(_MEMBERS, _PIXELS))
    work.add(formulas.combined, x, dy, mean, *coefficients, out=work.present("dx"))
    if gradients := work.present("dweight", "dbias"):
        work.add(formulas.totals, *sums, problem.bias, out=gradients, axis=(_IMAGES, _PIXELS))

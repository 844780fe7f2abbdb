"""A call of a function of `cydnn.functional`, as a problem."""

import torch

from campaign.problems import FLOATS, FREEDOMS, STRIDED, Operand
from cydnn import functional as F


class Call:
    """Make the inputs, say what the function `gives`, and last what it `takes`."""

    def __init__(self, problem, name):
        self.problem, self.name, self.out, self.names = problem, name, None, []
        self.forward_name = name.removesuffix("_backward")
        self.is_backward = name != self.forward_name
        self.dtype = self.precision = problem.pick(*FLOATS)
        self.format = problem.pick("NCHW", "NHWC")
        problem.describe(name)

    def input(self, name, values, dtype=None):
        return self.problem.input(name, values, dtype or self.dtype, self.format, FREEDOMS)

    def exact(self, name, values, dtype):
        """An input that is not broadcast, so that it keeps each of its values, and may be written."""
        return self.problem.input(name, values, dtype, self.format, STRIDED)

    def gives(self, want, scale=1.0, over=None):
        """The first result. It goes to a new array, to an `out`, or at times `over` an input."""
        problem, name = self.problem, "result"
        if over is not None and not over.layout.overlaps and problem.chance(0.25):
            problem.describe(f"out={over.name}")
            self.out = over
        elif problem.chance(0.75):
            self.out = problem.output("out", want.shape, self.dtype, self.format)
        if self.out:
            name = self.out.name
        problem.expect(name, want, self.precision, scale)
        self.names.append(name)

    def also_gives(self, scale=1.0, **results):
        """The results that follow, in their order."""
        for name, want in results.items():
            self.problem.expect(name, want, self.precision, scale)
            self.names.append(name)

    def takes(self, *arguments, **options):
        settings = [str(value) for value in arguments if not isinstance(value, Operand)]
        named = {key: value for key, value in options.items() if not isinstance(value, Operand)}
        self.problem.describe(*settings, **named)

        def run(handle, way):
            keywords = {key: on_device(value) for key, value in options.items()}
            function, out = getattr(F, self.name), on_device(self.out)
            return self.named(function(*map(on_device, arguments), **keywords, out=out, handle=handle))

        self.problem.run = run

    def named(self, results):
        """The results by name, but for one in `out`, which is read with the other operands."""
        listed = results if isinstance(results, tuple) else [results]
        found = dict(zip(self.names, listed, strict=True))
        if self.out and found.pop(self.out.name) is not self.out.array:
            raise AssertionError("out was not returned")
        return found


def on_device(argument):
    return argument.array if isinstance(argument, Operand) else argument


def gradients(formula, dy, *operands):
    """Autograd's gradients of sum(formula(*operands) * dy)."""
    leaves = [operand.values.requires_grad_() for operand in operands]
    return torch.autograd.grad(formula(*leaves), leaves, dy.values)
